/* Rows of channels to and from fp32, a vector at a time. Each lane gets what element_load or
 * element_store would give it. */
#pragma once

#include "cpu/kernel/vector.h"

/* Calls `function` with `dtype` as a constant first argument, so that it is specialised for each
 * format. Not for a packed format, whose rows are decoded channel by channel. */
#define WITH_DTYPE(dtype, function, ...)                                                           \
    (REQUIRE_FORMAT(format_bits(dtype) >= 8),                                                      \
     NARROW_FORMATS(CALL_IF_FORMAT, dtype, function, __VA_ARGS__) function(ATTN_F32, __VA_ARGS__))
#define CALL_IF_FORMAT(format, name, bits, code, largest, dtype, function, ...)                    \
    (bits) >= 8 && (dtype) == (format) ? function(format, __VA_ARGS__):

/* The bytes of a channel, in a format that is not packed. */
INLINE size_t dtype_bytes(attn_dtype dtype) {
    return (size_t)format_bits(dtype) / 8;
}

INLINE vec_halves halves_load(const char *row, ptrdiff_t channel) {
    vec_halves codes;
    memcpy(&codes, (const uint16_t *)row + channel, sizeof codes);
    return codes;
}

/* Shifted into an f16, an e4m3 code has 2^-8 of its value. Adding 1 to the code carries into the
 * top bit of the f16's exponent only for the NaN, and setting that bit makes the f16 a NaN too. */
INLINE vec vec_from_e4m3(vec_halves codes) {
    const vec_halves half = (codes << 7) & 0xBFFF;
    return vec_from_f16(half | ((half + 0x80) & 0x4000)) * 256.0F;
}

INLINE vec_halves vec_to_bf16(vec a) {
    const vec_bits bits = (vec_bits)a;
    const vec_bits nan = (vec_bits)((bits & ~F32_SIGN) > F32_INFINITY);
    const vec_bits rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector((rounded & ~nan) | (nan & 0x7FFF), vec_halves);
}

/* For a format that has no vector code. */
INLINE vec channels_load_singly(attn_dtype dtype, const char *row, ptrdiff_t channel) {
    vec values = {0};
    for (int lane = 0; lane < LANES; lane++)
        values[lane] = element_load(row, dtype, (int32_t)channel + lane);
    return values;
}

/* LANES channels of a row, from `channel` on. */
INLINE vec channels_load(attn_dtype dtype, const char *row, ptrdiff_t channel) {
    switch (dtype) {
    case ATTN_F32:
        return vec_load((const float *)row + channel);
    case ATTN_F16:
        return vec_from_f16(halves_load(row, channel));
    case ATTN_BF16:
        return (vec)((vec_bits)halves_widen(halves_load(row, channel)) << 16);
    case ATTN_E4M3:
        return vec_from_e4m3(halves_of_bytes(row + channel));
    case ATTN_E5M2:
        return vec_from_f16(halves_of_bytes(row + channel) << 8);
    case ATTN_I8:
        return __builtin_convertvector(halves_widen(halves_of_bytes(row + channel)), vec);
    default:
        return channels_load_singly(dtype, row, channel);
    }
}

/* Fills the last vector of `to` with zeros. */
INLINE void row_decode(attn_dtype dtype, const char *row, int32_t dim, float *to) {
    int32_t channel = 0;
    for (; channel + LANES <= dim; channel += LANES)
        vec_store(to + channel, channels_load(dtype, row, channel));
    if (channel < dim)
        vec_store(to + channel, vec_all(0));
    for (; channel < dim; channel++)
        to[channel] = element_load(row, dtype, channel);
}

/* Zeroes the vector that a row of `dim` channels ends in. */
INLINE void row_clear_end(float *row, int32_t dim) {
    vec_store(row + (dim - 1) - (dim - 1) % LANES, vec_all(0));
}

/* For f32, f16 and bf16. */
static inline void row_encode(attn_dtype dtype, const float *from, float factor, int32_t dim,
                              char *row) {
    int32_t channel = 0;
    for (; channel + LANES <= dim && !format_is_quantised(dtype); channel += LANES) {
        const vec a = vec_load(from + channel) * factor;
        if (dtype == ATTN_F32) {
            vec_store((float *)row + channel, a);
        } else {
            const vec_halves codes = dtype == ATTN_F16 ? vec_to_f16(a) : vec_to_bf16(a);
            memcpy((uint16_t *)row + channel, &codes, sizeof codes);
        }
    }
    for (; channel < dim; channel++)
        element_store(row, dtype, channel, from[channel] * factor);
}
