/* What the operators that change a cache share. */
#pragma once

#include "ops/places.h"

bool is_aligned(const char *base, int64_t strides);
bool pool_is_aligned(const struct pool_view *pool);
struct pieces cut_rows(attn_dtype from, bool from_is_aligned, const struct pool_view *to,
                       bool as_is, int32_t heads);
bool values_are_in_keys(const struct cache_view *cache);
attn_status view_places(const attn_ctx *ctx, const char *name, const attn_tensor *ids,
                        int32_t count, const struct cache_view *cache, struct place_list *list,
                        attn_error *error);
