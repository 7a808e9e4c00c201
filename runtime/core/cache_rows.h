/* The part of a cache_view that holds numbers: its pools, with their tails and scales. Messages
 * start with a field's name, and view_cache puts the cache's name before it. */
#pragma once

#include "contract/views.h"
#include "core/tensor.h"

/* Whether a cache's k_scales or v_scales are by token or by group. */
static inline bool scales_are_by_slot(const attn_tensor *scales) {
    return scales && scales->desc.rank > 1;
}

/* Takes view_cache's flags. */
attn_status view_pools(const attn_ctx *ctx, const attn_cache *cache, uint32_t flags,
                       struct cache_view *view, attn_error *error);
