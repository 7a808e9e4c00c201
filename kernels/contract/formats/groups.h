/* The codes and scales of a cache whose scales go by groups of channels.
 *
 * ggml's formats are such caches too. Each block of 32 channels starts with its f16 scale, so the
 * runtime views those scales as a tensor by group that lies within the pool. */
#pragma once

#include "contract/formats/e2m1x2.h"
#include "contract/formats/e8m0.h"
#include "contract/formats/element.h"

enum {
    LEAST_GROUP = 16, /* channels */
    GGML_SCALE_BYTES = 2,
    Q4_0_OFFSET = 8
};

/* Where the codes of a channel's block begin in a row of a ggml format. */
HOST_DEVICE int32_t ggml_codes_at(attn_dtype dtype, int32_t channel) {
    return channel / GGML_CHANNELS * ggml_block_bytes(dtype) + GGML_SCALE_BYTES;
}

/* element_load for the grouped formats as well. */
HOST_DEVICE float code_load(const void *row, attn_dtype dtype, int32_t channel) {
    if (dtype == ATTN_E2M1X2)
        return e2m1x2_decode(code4_load(row, channel));
    if (!format_is_ggml(dtype))
        return element_load(row, dtype, channel);
    const uint8_t *codes = (const uint8_t *)row + ggml_codes_at(dtype, channel);
    const int32_t index = channel % GGML_CHANNELS;
    if (dtype == ATTN_Q8_0)
        return i8_decode(codes[index]);
    const int32_t half = GGML_CHANNELS / 2;
    return (float)((codes[index % half] >> (index / half * 4) & 0xF) - Q4_0_OFFSET);
}

HOST_DEVICE int32_t scale_bytes(attn_dtype dtype) {
    const int32_t narrow = dtype == ATTN_F16 || dtype == ATTN_BF16 ? 2 : 1;
    return dtype == ATTN_F32 ? 4 : narrow;
}

/* A scale of f32, f16, bf16, e4m3 or e8m0, from the low bits of a word. */
HOST_DEVICE float scale_decode(uint32_t bits, attn_dtype dtype) {
    if (scale_bytes(dtype) == 1)
        return dtype == ATTN_E8M0 ? e8m0_decode((uint8_t)bits) : e4m3_decode((uint8_t)bits);
    return dtype == ATTN_F32 ? f32_from_bits(bits) : half_decode(dtype, (uint16_t)bits);
}

HOST_DEVICE float scale_load(const void *at, attn_dtype dtype) {
    if (dtype == ATTN_F32)
        return *(const float *)at;
    return scale_decode(scale_bytes(dtype) == 1 ? code8_load(at, 0) : code16_load(at, 0), dtype);
}
