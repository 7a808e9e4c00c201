/* The values of a chunk's codes, from the words that hold them. */
#pragma once

#include "contract/expansion.h"
#include "contract/formats/groups.h"
#include "ptx/cvt.cuh"

template <attn_dtype kFormat>
constexpr int kChunkWords = EXPAND_CHUNK * format_bits(kFormat) / 32;

/* Byte `index` of a word, by way of the mantissa of a number whose last place is 1. */
DEVICE float byte_value(uint32_t word, int index, float offset) {
    constexpr float kBase = 0x1p23F;
    return f32_from_bits(__byte_perm(word, f32_bits(kBase), 0x7440 + index)) - (kBase + offset);
}

/* The first cases give what the last would, in fewer instructions. */
template <attn_dtype kFormat>
DEVICE float channel_value(const uint32_t (&words)[kChunkWords<kFormat>], int channel) {
    constexpr int kBits = format_bits(kFormat), kCodes = 32 / kBits;
    const uint32_t word = words[channel / kCodes];
    const int i = channel % kCodes;
    if constexpr (kFormat == ATTN_U4X2)
        return byte_value(word >> i % 2 * 4 & 0x0F0F0F0F, i / 2, 0.0F);
    if constexpr (kFormat == ATTN_I8)
        return byte_value(word ^ 0x80808080, i, 128.0F);
    if constexpr (kFormat == ATTN_E2M1X2) {
        const uint32_t pair = word >> i % 4 * 4;
        const uint32_t halves = (pair & 0x00080008) << 12 | (pair & 0x00070007) << 9;
        return f16_decode(halves >> i / 4 * 16) * 0x1p14F;
    }
#if PTX_HAS_FP8_CVT
    if constexpr (kFormat == ATTN_E4M3)
        return f16_decode(cvt_e4m3_half_to_f16(word, i / 2) >> i % 2 * 16);
#endif
    const uint16_t code = word >> i * kBits;
    return code_load(&code, kFormat, 0);
}
