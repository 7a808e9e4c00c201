/* Writing a row of a grouped cache: one with scales by group, a tail of its own type, or a format
 * of GROUPED_FORMATS. The row is given as fp32, and goes in pieces of LEAST_GROUP channels, each of
 * which finds its group's scale for itself. So a GPU's lanes need no exchange. */
#pragma once

#include "contract/ops/kv_write.h"

/* Of a group's values: the first of the largest magnitude, or NaN if any is. */
HOST_DEVICE float extreme_of(const float *values, int32_t count) {
    float extreme = 0;
    bool has_nan = false;
    for (int32_t i = 0; i < count; i++) {
        extreme = fabsf(values[i]) > fabsf(extreme) ? values[i] : extreme;
        has_nan |= f32_is_nan(values[i]);
    }
    return has_nan ? NAN : extreme;
}

/* The least scale of the type at which no code saturates, as its bits. */
HOST_DEVICE uint32_t group_scale_bits(attn_dtype dtype, attn_dtype format, float extreme) {
    const float wanted = fmaxf(fabsf(extreme) / format_largest(format), FLT_MIN);
    const float least = f32_is_nan(extreme) ? NAN : wanted;
    if (dtype == ATTN_E8M0)
        return e8m0_encode_up(least);
    if (dtype == ATTN_E4M3) {
        const uint8_t code = e4m3_encode(least);
        return code + (code < E4M3_LARGEST && e4m3_decode(code) < least);
    }
    const float scale = f32_is_nan(least) ? least : scaling_round(dtype, least);
    return dtype == ATTN_F32 ? f32_bits(scale) : half_encode(dtype, scale);
}

HOST_DEVICE void scale_bits_store(char *at, attn_dtype dtype, uint32_t bits) {
    if (scale_bytes(dtype) == 4)
        *(uint32_t *)at = bits;
    else if (scale_bytes(dtype) == 2)
        *(uint16_t *)at = (uint16_t)bits;
    else
        *(uint8_t *)at = (uint8_t)bits;
}

/* A whole block by ggml's own rules for its scale and its rounding. */
HOST_DEVICE void write_ggml_block(char *row, attn_dtype dtype, int32_t first, const float *values) {
    uint8_t *codes = (uint8_t *)row + ggml_codes_at(dtype, first);
    const float extreme = extreme_of(values, GGML_CHANNELS);
    const float scale = dtype == ATTN_Q8_0 ? fabsf(extreme) / INT8_MAX : extreme / -Q4_0_OFFSET;
    const float inverse = scale != 0 ? 1.0F / scale : 0.0F;
    *(uint16_t *)(codes - GGML_SCALE_BYTES) = f16_encode(scale);
    const int32_t half = GGML_CHANNELS / 2;
    NO_UNROLL
    for (int32_t i = 0; i < half; i++) {
        const float low = values[i] * inverse;
        const float high = values[i + half] * inverse;
        if (dtype == ATTN_Q8_0) {
            codes[i] = i8_encode(roundf(low));
            codes[i + half] = i8_encode(roundf(high));
        } else {
            codes[i] = (uint8_t)(u4x2_encode(truncf(low + (Q4_0_OFFSET + 0.5F))) |
                                 u4x2_encode(truncf(high + (Q4_0_OFFSET + 0.5F))) << 4);
        }
    }
}

/* Finds the scale of the piece at channel `first`, and stores it if the piece begins its group. */
HOST_DEVICE float write_group_scale(const struct write_side *side, struct kv_place place,
                                    int32_t head, const float *values, int32_t first) {
    const struct slot_scales *slots = &side->slots;
    const int32_t channels = slots->group_shift ? 1 << slots->group_shift : side->to.dim;
    const int32_t group = first / channels;
    const float extreme = extreme_of(values + (ptrdiff_t)group * channels, channels);
    const uint32_t bits = group_scale_bits(slots->dtype, side->to.dtype, extreme);
    if (first == group * channels)
        scale_bits_store(
            group_scale_at(slots, slot_at(&slots->scales, place.page, place.slot, head), first),
            slots->dtype, bits);
    return scale_decode(bits, slots->dtype);
}

HOST_DEVICE uint32_t code_encode(attn_dtype dtype, float value) {
    return dtype == ATTN_E2M1X2 ? e2m1x2_encode(value) : element_encode(dtype, value);
}

/* Stores the piece of a row that begins at channel `first`. `values` is the whole row, already
 * divided by the scale of its tensor or head. */
HOST_DEVICE void write_piece(const struct write_side *side, struct kv_place place, int32_t token,
                             int32_t head, const float *values, int32_t first, uint64_t *fault) {
    const int32_t end = min32(first + LEAST_GROUP, side->dim);
    const attn_dtype dtype = side->to.dtype;
    int32_t channel = first;
    char *row = write_target(side, place, head, &channel);
    if (first >= side->to.dim) {
        NO_UNROLL
        for (int32_t i = first; i < end; i++)
            float_store(row, side->to_tail.dtype, channel++, values[i]);
        return;
    }
    if (format_is_ggml(dtype)) {
        if (first % GGML_CHANNELS == 0)
            write_ggml_block(row, dtype, first, values + first);
        return;
    }
    const float scale = side->slots.dtype ? write_group_scale(side, place, head, values, first) : 1;
    if (!side->slots.dtype && !format_has_nan(dtype) &&
        f32_is_nan(extreme_of(values + first, end - first)))
        fault_report(fault, side->cause, token, head);
    uint32_t even = 0;
    NO_UNROLL
    for (int32_t i = first; i < end; i++) {
        const uint32_t code = code_encode(dtype, write_unscale(values[i], scale));
        if (!format_is_packed(dtype))
            row[i] = (char)code;
        else if (i % 2)
            row[i / 2] = (char)(even | code << 4);
        even = code;
    }
}
