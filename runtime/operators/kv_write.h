/* A cache write in two steps, for attn_plan_run, which checks everything before it launches. */
#pragma once

#include "contract/ops/kv_groups.h"
#include "contract/ops/places.h"

struct cache_write {
    struct cache_view cache;
    struct key_bounds bounds;
    struct write_params params;
};

/* Checks args.new_k and new_v, of `tokens` rows, against the cache. The caller sets
 * params.slots.ids. */
attn_status view_run_write(const attn_ctx *ctx, const attn_cache *cache, const attn_args *args,
                           int32_t tokens, struct cache_write *write, attn_error *error);

/* Whether a write does nothing but copy each row of K and of V, bit for bit. */
bool write_only_copies(const struct cache_write *write);

/* It writes as many tokens as params.slots has ids. */
attn_status launch_write(attn_ctx *ctx, struct cache_write *write, attn_stream stream,
                         attn_error *error);
