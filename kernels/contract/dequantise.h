/* The definition of dequantising: one channel of a query, key or value as fp32, in any format.
 * Scales by tensor or head are left to score_scale and value_scale, and RoPE to the caller. */
#pragma once

#include "contract/attention.h"
#include "contract/formats/groups.h"
#include "contract/pages.h"

HOST_DEVICE float query_channel(const struct run_params *params, int32_t token, int32_t head,
                                int32_t channel) {
    const bool in_tail = channel >= params->q_dim;
    return element_load(token_at(in_tail ? &params->q_tail : &params->q, token, head),
                        params->q.dtype, channel - (in_tail ? params->q_dim : 0));
}

/* The scale and zero of one token and head. A channel's value is code * scale - zero. */
struct row_scaling {
    float scale;
    float zero;
};

HOST_DEVICE float row_scaled(struct row_scaling row, float code) {
    return code * row.scale - row.zero;
}

/* `place` must lie in the pool. A cache with no scales by token gives scale 1 and zero 0. */
HOST_DEVICE struct row_scaling row_scaling_of(const struct slot_scales *slots,
                                              struct kv_place place, int32_t head) {
    struct row_scaling row = {1.0F, 0.0F};
    if (slots->dtype)
        row.scale =
            element_load(slot_at(&slots->scales, place.page, place.slot, head), slots->dtype, 0);
    if (slots->has_zeros)
        row.zero =
            element_load(slot_at(&slots->zeros, place.page, place.slot, head), slots->dtype, 0);
    return row;
}

/* A channel of the codes of a grouped cache, which has no zeros. `scales` is the address of its
 * row's first scale, if the cache has any. */
HOST_DEVICE float grouped_channel(const char *codes, attn_dtype dtype,
                                  const struct slot_scales *slots, char *scales, int32_t channel) {
    const float code = code_load(codes, dtype, channel);
    return slots->dtype ? code * scale_load(group_scale_at(slots, scales, channel), slots->dtype)
                        : code;
}

HOST_DEVICE float pool_channel(const struct pool_view *pool, struct kv_place place, int32_t head,
                               struct row_scaling row, int32_t channel) {
    const char *codes = pool_at(pool, place.page, place.slot, head);
    return row_scaled(row, element_load(codes, pool->dtype, channel));
}

HOST_DEVICE float key_channel(const struct cache_view *cache, struct kv_place place, int32_t head,
                              struct row_scaling row, int32_t channel) {
    const bool in_tail = channel >= cache->k.dim;
    return pool_channel(in_tail ? &cache->k_tail : &cache->k, place, head, row,
                        channel - (in_tail ? cache->k.dim : 0));
}
