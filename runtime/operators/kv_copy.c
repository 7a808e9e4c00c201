/* attn_kv_copy. */
#include "ops/kv_copy.h"

#include <string.h>

#include "core/cache.h"
#include "operators/operator.h"
#include "operators/pools.h"

static void copy_rows(const struct copy_params *params, const struct copy_side *side,
                      struct kv_place from, struct kv_place to) {
    if (!side->pieces.per_token)
        return;
    for (int32_t slot = 0; slot < params->pair_slots; slot++)
        for (int32_t head = 0; head < params->kv_heads; head++)
            memmove(pool_at(&side->to, to.page, to.slot + slot, head),
                    pool_at(&side->from, from.page, from.slot + slot, head),
                    (size_t)side->to.row_bytes);
}

static void copy_pair(const void *params, int64_t pair) {
    const struct copy_params *copy = params;
    struct kv_place from;
    struct kv_place to;
    if (!copy_places(copy, (int32_t)pair, &from, &to))
        return;
    copy_rows(copy, &copy->k, from, to);
    copy_rows(copy, &copy->v, from, to);
}

static void run_on_cpu(const attn_ctx *ctx, const void *data) {
    const struct copy_params *params = data;
    const double head_ns = (params->k.to.row_bytes + params->v.to.row_bytes) * COPY_BYTE_NS;
    for_each_item(ctx, copy_pair, params, params->sources.ids.count,
                  head_ns * params->kv_heads * params->pair_slots);
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    (void)target;
    const struct copy_params *params = data;
    launches[0] =
        launch_over(0, min64((int64_t)params->sources.ids.count * params->pair_slots, INT32_MAX) *
                           (params->k.pieces.per_token + params->v.pieces.per_token));
}

const struct op kv_copy_op = {run_on_cpu, plan_launches, {{"attn_kv_copy_kernel", 0}}};

/* ---- Arguments ---- */

static attn_status check_same_rows(const char *field, const struct pool_view *from,
                                   const struct pool_view *to, attn_error *error) {
    if (!from->dtype != !to->dtype)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "to.%s: must be given if, and only if, from.%s is", field, field);
    if (from->dtype != to->dtype || from->dim != to->dim)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "to.%s: has %d channels of %s, and from.%s has %d of %s", field, to->dim,
                    attn_dtype_name(to->dtype), field, from->dim, attn_dtype_name(from->dtype));
    return ATTN_OK;
}

static attn_status check_same_caches(const struct cache_view *from, const struct cache_view *to,
                                     bool whole_pages, attn_error *error) {
    if (from->kv_heads != to->kv_heads)
        return fail(error, ATTN_INVALID_ARGUMENT, "to.k: has %d heads, and from.k has %d",
                    to->kv_heads, from->kv_heads);
    if (whole_pages && from->page_size != to->page_size)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "to.k: has pages of %d tokens, and ATTN_COPY_PAGES needs the %d of from.k",
                    to->page_size, from->page_size);
    TRY(check_same_rows("k", &from->k, &to->k, error));
    return check_same_rows("v", &from->v, &to->v, error);
}

static struct copy_side copy_side_of(const struct pool_view *from, const struct pool_view *to,
                                     int32_t heads) {
    return (struct copy_side){*from, *to,
                              cut_rows(from->dtype, pool_is_aligned(from), to, true, heads)};
}

static bool keys_carry_values(const struct cache_view *from, const struct cache_view *to) {
    return values_are_in_keys(from) && values_are_in_keys(to) &&
           from->v.base - from->k.base == to->v.base - to->k.base;
}

attn_status attn_kv_copy(attn_ctx *ctx, const attn_cache *from, const attn_cache *to,
                         const attn_copy *copy, attn_stream stream, attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    struct cache_view source;
    struct cache_view target;
    TRY(view_cache(ctx, "from", from, 0, &source, error));
    TRY(view_cache(ctx, "to", to, CACHE_OUTPUT, &target, error));
    attn_copy given;
    TRY(STRUCT_READ("copy", copy, &given, error));
    TRY(check_flags("copy.flags", given.flags, ATTN_COPY_PAGES, error));
    const bool whole_pages = given.flags & ATTN_COPY_PAGES;
    TRY(check_same_caches(&source, &target, whole_pages, error));

    struct copy_params params = {.k = copy_side_of(&source.k, &target.k, source.kv_heads),
                                 .fault = ctx->device_fault,
                                 .kv_heads = source.kv_heads,
                                 .whole_pages = whole_pages,
                                 .pair_slots = whole_pages ? source.page_size : 1};
    if (source.v.dtype && !keys_carry_values(&source, &target))
        params.v = copy_side_of(&source.v, &target.v, source.kv_heads);
    TRY(view_places(ctx, "copy.sources", given.sources, ANY_EXTENT, &source, &params.sources,
                    error));
    TRY(view_places(ctx, "copy.targets", given.targets, params.sources.ids.count, &target,
                    &params.targets, error));
    return operate(ctx, &kv_copy_op, &params, stream, error);
}
