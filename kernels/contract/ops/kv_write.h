/* The parameters and arithmetic of a cache write that norms, rotates, scales or quantises. Both
 * back ends use them. */
#pragma once

#include <float.h>

#include "contract/dequantise.h"
#include "contract/ops/places.h"
#include "contract/ops/rope.h"

/* The write of K or of V. Both the new rows and the pool may keep a row's last channels apart, in a
 * tail, and they need not split it at the same channel. */
struct write_side {
    struct token_view from, from_tail;
    struct pool_view to, to_tail;
    struct slot_scales slots;
    int32_t from_dim; /* the channels in `from` */
    int32_t dim;
    int32_t heads;          /* 0 if this write skips the side */
    bool is_grouped;        /* see kv_groups.h */
    enum fault_cause cause; /* the fault for a NaN that the format cannot store */
};

struct write_params {
    struct place_list slots; /* one for each token */
    uint64_t *fault;
    /* The launch on a GPU, whose kernel and block size are those of `rope`. Each token has
     * `token_blocks` blocks. The first ones rotate q, and the others give each row of K and V
     * `lanes` threads. */
    struct radix lanes;
    struct radix token_blocks;
    struct write_side k, v;
    struct rope_params rope;
};

/* Returns the new row, or the tail, that holds `channel`, and makes `channel` an index into it. */
HOST_DEVICE const char *write_source(const struct write_side *side, int32_t token, int32_t head,
                                     int32_t *channel) {
    const bool in_tail = *channel >= side->from_dim;
    *channel -= in_tail ? side->from_dim : 0;
    return token_at(in_tail ? &side->from_tail : &side->from, token, head);
}

/* The same for the pool. */
HOST_DEVICE char *write_target(const struct write_side *side, struct kv_place place, int32_t head,
                               int32_t *channel) {
    const bool in_tail = *channel >= side->to.dim;
    *channel -= in_tail ? side->to.dim : 0;
    return pool_at(in_tail ? &side->to_tail : &side->to, place.page, place.slot, head);
}

/* value / scale, as a true division: multiplying by the reciprocal alone would round some values to
 * the wrong code. On a GPU, a row's channels share one reciprocal, and each quotient is corrected
 * by its remainder. */
HOST_DEVICE float write_unscale(float value, float scale) {
#ifdef __CUDACC__
    const float reciprocal = __frcp_rn(scale);
    const float quotient = value * reciprocal;
    const float remainder = fmaf(-quotient, scale, value);
    return remainder != 0 && isfinite(remainder) ? fmaf(remainder, reciprocal, quotient) : quotient;
#else
    return value / scale;
#endif
}

/* Rounds up to a finite number of the type. */
HOST_DEVICE float scaling_round(attn_dtype dtype, float value) {
    const float largest = dtype == ATTN_F16 ? 65504.0F : 0x1.FEp127F;
    return float_round_up(dtype, fmaxf(-largest, fminf(value, largest)));
}

/* The scale and zero that map a row's values, which lie in [low, high], onto the format's whole
 * range of codes. The zero is rounded to its type first. The scale is then rounded up, so that no
 * code saturates. */
HOST_DEVICE struct row_scaling scaling_to_span(const struct write_side *side, float low,
                                               float high) {
    struct row_scaling row = {1.0F, 0.0F};
    const float largest = format_largest(side->to.dtype);
    if (largest == 0)
        return row;
    const bool is_signed = !format_is_unsigned(side->to.dtype);
    if (side->slots.has_zeros)
        row.zero = scaling_round(side->slots.dtype, is_signed ? -(low / 2 + high / 2) : -low);
    const float reach = fmaxf(high + row.zero, is_signed ? -(low + row.zero) : 0.0F);
    if (reach > 0)
        row.scale = scaling_round(side->slots.dtype, fmaxf(reach / largest, FLT_MIN));
    return row;
}

HOST_DEVICE void scaling_store(const struct slot_scales *slots, struct kv_place place, int32_t head,
                               struct row_scaling row) {
    float_store(slot_at(&slots->scales, place.page, place.slot, head), slots->dtype, 0, row.scale);
    if (slots->has_zeros)
        float_store(slot_at(&slots->zeros, place.page, place.slot, head), slots->dtype, 0,
                    row.zero);
}

/* Integer codes cannot hold a NaN. So a row that has one gets a NaN scale, or without scales by
 * token, reports a fault. Call this after scaling_store. */
HOST_DEVICE void write_nan(const struct write_side *side, struct kv_place place, int32_t token,
                           int32_t head, uint64_t *fault) {
    if (side->slots.dtype)
        float_store(slot_at(&side->slots.scales, place.page, place.slot, head), side->slots.dtype,
                    0, NAN);
    else
        fault_report(fault, side->cause, token, head);
}

HOST_DEVICE float scaling_apply(struct row_scaling row, float value) {
    return write_unscale(value + row.zero, row.scale);
}

/* Stores one element: two channels in a packed format, and otherwise one. */
HOST_DEVICE void write_element(const struct write_side *side, struct kv_place place, int32_t head,
                               int32_t channel, const float *values) {
    char *row = write_target(side, place, head, &channel);
    const attn_dtype dtype = side->to.dtype;
    if (format_is_packed(dtype))
        row[channel / 2] =
            (char)(element_encode(dtype, values[0]) | element_encode(dtype, values[1]) << 4);
    else
        element_store(row, dtype, channel, values[0]);
}
