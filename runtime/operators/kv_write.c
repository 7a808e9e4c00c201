/* attn_kv_write. */
#include "ops/kv_write.h"

#include <string.h>

#include "core/cache.h"
#include "operators/operator.h"
#include "operators/pools.h"

static void write_rows(const struct write_side *side, int32_t heads, int32_t token,
                       struct kv_place place) {
    if (!side->pieces.per_token)
        return;
    for (int32_t head = 0; head < heads; head++) {
        const char *from = token_at(&side->from, token, head);
        char *to = pool_at(&side->to, place.page, place.slot, head);
        if (side->as_is) {
            memmove(to, from, (size_t)side->to.row_bytes);
            continue;
        }
        const float scale = pool_scale(&side->to, head);
        for (int32_t channel = 0; channel < side->to.dim; channel++)
            write_channel(side, from, to, channel, scale);
    }
}

static void write_token(const void *params, int64_t token) {
    const struct write_params *write = params;
    struct kv_place place;
    if (!write_place(write, (int32_t)token, &place))
        return;
    write_rows(&write->k, write->kv_heads, (int32_t)token, place);
    write_rows(&write->v, write->kv_heads, (int32_t)token, place);
}

static double write_row_ns(const struct write_side *side) {
    return side->as_is ? side->to.row_bytes * COPY_BYTE_NS : side->to.dim * CONVERT_CHANNEL_NS;
}

static void run_on_cpu(const attn_ctx *ctx, const void *data) {
    const struct write_params *params = data;
    for_each_item(ctx, write_token, params, params->slots.ids.count,
                  params->kv_heads * (write_row_ns(&params->k) + write_row_ns(&params->v)));
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    (void)target;
    const struct write_params *params = data;
    launches[0] = launch_over(0, (int64_t)params->slots.ids.count *
                                     (params->k.pieces.per_token + params->v.pieces.per_token));
}

const struct op kv_write_op = {run_on_cpu, plan_launches, {{"attn_kv_write_kernel", 0}}};

/* ---- Arguments ---- */

static attn_status view_write_side(const attn_ctx *ctx, const char *name, const attn_tensor *rows,
                                   int32_t tokens, int32_t heads, const struct pool_view *pool,
                                   struct write_side *side, attn_error *error) {
    const struct tensor_rule rule = {
        TENSOR_CHANNELS, FLOAT_DTYPES | DTYPE_BIT(pool->dtype), 3, {tokens, heads, pool->dim}};
    TRY(view_tokens(ctx, name, rows, &rule, &side->from, error));
    const struct token_view *from = &side->from;
    const bool unscaled = pool->scale == 1.0F && !pool->scales.base;
    side->to = *pool;
    side->as_is = from->dtype == pool->dtype && (unscaled || attn_dtype_size(pool->dtype) == 1);
    side->pieces =
        cut_rows(from->dtype, is_aligned(from->base, from->token_stride | from->head_stride), pool,
                 side->as_is, heads);
    return ATTN_OK;
}

static attn_status view_write_values(const attn_ctx *ctx, const struct cache_view *cache,
                                     const attn_tensor *v, struct write_params *params,
                                     attn_error *error) {
    if (!cache->v.dtype)
        return v ? fail(error, ATTN_INVALID_ARGUMENT, "write.v: is given, and cache.v is NULL")
                 : ATTN_OK;
    const bool in_keys = values_are_in_keys(cache);
    if (!v && in_keys)
        return ATTN_OK;
    if (!v)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "write.v: must not be NULL, since cache.v is not part of cache.k");
    /* An empty pool has no addresses to compare. */
    if (in_keys && cache->page_count && cache->page_size)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "write.v: must be NULL, since cache.v is part of cache.k");
    return view_write_side(ctx, "write.v", v, params->k.from.tokens, cache->kv_heads, &cache->v,
                           &params->v, error);
}

attn_status attn_kv_write(attn_ctx *ctx, const attn_cache *cache, const attn_write *write,
                          attn_stream stream, attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    struct cache_view view;
    TRY(view_cache(ctx, "cache", cache, CACHE_OUTPUT, &view, error));
    attn_write given;
    TRY(STRUCT_READ("write", write, &given, error));
    TRY(check_flags("write.reserved", given.reserved, 0, error));
    TRY(refuse_unbuilt("write.k_tail", given.k_tail, error));

    struct write_params params = {.fault = ctx->device_fault, .kv_heads = view.kv_heads};
    TRY(view_write_side(ctx, "write.k", given.k, ANY_EXTENT, view.kv_heads, &view.k, &params.k,
                        error));
    TRY(view_write_values(ctx, &view, given.v, &params, error));
    TRY(view_places(ctx, "write.slots", given.slots, params.k.from.tokens, &view, &params.slots,
                    error));
    return operate(ctx, &kv_write_op, &params, stream, error);
}
