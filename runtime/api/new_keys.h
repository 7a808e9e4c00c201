/* Writing args.new_k and new_v to the cache. A kernel with ATTN_INPUT_NEW_KV copies aligned rows
 * itself. Any other run first launches what attn_plan_slots and attn_kv_write would. */
#pragma once

#include "core/backend.h"
#include "operators/kv_write.h"

struct new_keys {
    bool go_first; /* the run must call new_keys_write */
    struct cache_write write;
};

/* Checks the new rows, if there are any, and puts them in `params` if `variant` can write them. */
attn_status new_keys_prepare(const attn_plan *plan, const attn_cache *cache, const attn_args *args,
                             const struct variant *variant, struct run_params *params,
                             struct new_keys *keys, attn_error *error);

attn_status new_keys_write(attn_plan *plan, const struct run_params *params, struct new_keys *keys,
                           attn_stream stream, attn_error *error);
