/* One channel of a row, in any format of table.h. No scale is applied. With a constant `dtype`,
 * each function compiles to that format's case alone. */
#pragma once

#include "contract/formats/bf16.h"
#include "contract/formats/e4m3.h"
#include "contract/formats/e5m2.h"
#include "contract/formats/f16.h"
#include "contract/formats/i8.h"
#include "contract/formats/table.h"
#include "contract/formats/u4x2.h"

/* ---- A channel's code, for each width below 32 bits ---- */

HOST_DEVICE uint16_t code16_load(const void *row, int32_t channel) {
    return ((const uint16_t *)row)[channel];
}

HOST_DEVICE uint8_t code8_load(const void *row, int32_t channel) {
    return ((const uint8_t *)row)[channel];
}

HOST_DEVICE int32_t code4_load(const void *row, int32_t channel) {
    return ((const uint8_t *)row)[channel / 2] >> (channel % 2 * 4) & 0xF;
}

/* ---- A channel's value ---- */

HOST_DEVICE float element_load(const void *row, attn_dtype dtype, int32_t channel) {
#define CASE(format, name, bits, ...)                                                              \
    case format:                                                                                   \
        return name##_decode(code##bits##_load(row, channel));
    switch (dtype) {
        NARROW_FORMATS(CASE, )
    default:
        REQUIRE_FORMAT(dtype == ATTN_F32);
        return ((const float *)row)[channel];
    }
#undef CASE
}

/* The code nearest to a value, ties to even. It saturates in the quantised formats. */
HOST_DEVICE uint32_t element_encode(attn_dtype dtype, float value) {
#define CASE(format, name, ...)                                                                    \
    case format:                                                                                   \
        return name##_encode(value);
    switch (dtype) {
        NARROW_FORMATS(CASE, )
    default:
        REQUIRE_FORMAT(dtype == ATTN_F32);
        return f32_bits(value);
    }
#undef CASE
}

/* Stores what element_encode gives. Not for a packed format, in which two threads that stored
 * neighbouring channels would race for their byte. */
HOST_DEVICE void element_store(void *row, attn_dtype dtype, int32_t channel, float value) {
#define CASE(format, name, bits, ...)                                                              \
    case format:                                                                                   \
        if ((bits) == 16)                                                                          \
            ((uint16_t *)row)[channel] = (uint16_t)name##_encode(value);                           \
        else if ((bits) == 8)                                                                      \
            ((uint8_t *)row)[channel] = (uint8_t)name##_encode(value);                             \
        else                                                                                       \
            break;                                                                                 \
        return;
    switch (dtype) {
        NARROW_FORMATS(CASE, )
    default:
        break;
    }
#undef CASE
    REQUIRE_FORMAT(dtype == ATTN_F32);
    ((float *)row)[channel] = value;
}

#ifdef __CUDACC__
/* Two channels of an fp8 format, the first in the low byte. */
HOST_DEVICE uint32_t fp8_pair_encode(attn_dtype dtype, float low, float high) {
#if PTX_HAS_FP8_CVT
    if (dtype == ATTN_E4M3 || dtype == ATTN_E5M2)
        return cvt_to_fp8_pair(dtype == ATTN_E5M2, low, high);
#endif
#define CASE(format, name, bits, code, ...)                                                        \
    if ((code) == CODE_FLOAT && dtype == (format))                                                 \
        return name##_encode(low) | name##_encode(high) << 8;
    QUANTISED_FORMATS(CASE, )
#undef CASE
    return 0;
}
#endif

/* ---- For f32, f16 and bf16 alone, which takes less code ---- */

HOST_DEVICE float half_decode(attn_dtype dtype, uint16_t code) {
    return dtype == ATTN_F16 ? f16_decode(code) : bf16_decode(code);
}

HOST_DEVICE uint16_t half_encode(attn_dtype dtype, float value) {
    return dtype == ATTN_F16 ? f16_encode(value) : bf16_encode(value);
}

HOST_DEVICE float float_load(const void *row, attn_dtype dtype, int32_t channel) {
    return dtype == ATTN_F32 ? ((const float *)row)[channel]
                             : half_decode(dtype, ((const uint16_t *)row)[channel]);
}

HOST_DEVICE void float_store(void *row, attn_dtype dtype, int32_t channel, float value) {
    if (dtype == ATTN_F32)
        ((float *)row)[channel] = value;
    else
        ((uint16_t *)row)[channel] = half_encode(dtype, value);
}

/* The nearest number that the type holds. */
HOST_DEVICE float float_round(attn_dtype dtype, float value) {
    return dtype == ATTN_F32 ? value : half_decode(dtype, half_encode(dtype, value));
}

/* The least number that the type holds and that is not below `value`. */
HOST_DEVICE float float_round_up(attn_dtype dtype, float value) {
    if (dtype == ATTN_F32)
        return value;
    const uint16_t code = half_encode(dtype, value);
    const float nearest = half_decode(dtype, code);
    const uint16_t next = (uint16_t)(value > 0 ? code + 1 : code - 1);
    return nearest < value ? half_decode(dtype, next) : nearest;
}
