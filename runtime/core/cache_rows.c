#include "core/cache_rows.h"

#include "contract/formats/groups.h"
#include "core/cache.h"
#include "core/config.h"
#include "core/error.h"
#include "core/views.h"

/* A tensor of the cache, with the name of its field. */
struct field {
    const char *name;
    const attn_tensor *tensor;
};

/* What turns the codes of K or V into values. */
struct scaling {
    const char *scale_name;
    float scale;
    struct field scales;
    struct field zeros;
};

/* Views a tensor with one number for each slot and head. `rule` is the pool's, less the axis of
 * channels. */
static attn_status view_slots(const attn_ctx *ctx, struct field field,
                              const struct tensor_rule *rule, struct slot_view *view,
                              attn_error *error) {
    TRY(tensor_check(ctx, field.name, field.tensor, rule, error));
    const int64_t *steps = field.tensor->steps;
    *view = (struct slot_view){tensor_base(field.tensor), rule->rank == 3 ? steps[0] : 0,
                               steps[rule->rank - 2], steps[rule->rank - 1]};
    return ATTN_OK;
}

/* `rule` is the one that the pool was checked against. */
static attn_status view_groups(const attn_ctx *ctx, struct field field, struct tensor_rule rule,
                               const struct pool_view *pool, struct slot_scales *slots,
                               attn_error *error) {
    const int32_t last = rule.rank - 1;
    rule.dtypes = GROUP_SCALE_DTYPES;
    TRY(tensor_check(ctx, field.name, field.tensor, &rule, error));
    const int64_t *steps = field.tensor->steps;
    const int64_t groups = field.tensor->desc.shape[last];
    const int64_t channels = groups && pool->dim % groups == 0 ? pool->dim / groups : 0;
    if (!format_is_quantised(pool->dtype) || format_is_unsigned(pool->dtype))
        return fail(error, ATTN_UNSUPPORTED, "%s: by group, it does not go with a cache of %s",
                    field.name, attn_dtype_name(pool->dtype));
    if (!is_group_size(channels))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: %" PRId64 " groups of a power of two from %d up do not make %d channels",
                    field.name, groups, LEAST_GROUP, pool->dim);
    if (steps[last] > INT32_MAX)
        return fail(error, ATTN_UNSUPPORTED, "%s: the stride of its last axis passes 2 GiB",
                    field.name);
    slots->scales = (struct slot_view){tensor_base(field.tensor), last == 3 ? steps[0] : 0,
                                       steps[last - 2], steps[last - 1]};
    slots->dtype = field.tensor->desc.dtype;
    slots->group_shift = __builtin_ctzll((uint64_t)channels);
    slots->group_stride = (int32_t)steps[last];
    return ATTN_OK;
}

static struct slot_scales ggml_scales(const struct pool_view *pool) {
    return (struct slot_scales){
        .scales = {pool->base, pool->page_stride, pool->slot_stride, pool->head_stride},
        .dtype = ATTN_F16,
        .group_shift = __builtin_ctz(GGML_CHANNELS),
        .group_stride = ggml_block_bytes(pool->dtype)};
}

/* Views the scales and zeros of K or V. `rule` is the one that its pool was checked against. */
static attn_status view_scales(const attn_ctx *ctx, const struct scaling *given,
                               struct tensor_rule rule, struct pool_view *pool,
                               struct slot_scales *slots, attn_error *error) {
    const attn_tensor *scales = given->scales.tensor;
    TRY(resolve_scale(given->scale_name, given->scale, 1.0F, &pool->scale, error));
    const bool by_group = scales && scales->desc.rank == rule.rank;
    if (given->zeros.tensor && (by_group || !scales_are_by_slot(scales)))
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: needs %s by token", given->zeros.name,
                    given->scales.name);
    if (format_is_ggml(pool->dtype)) {
        if (scales_are_by_slot(scales))
            return fail(error, ATTN_INVALID_ARGUMENT, "%s: must have rank 1 beside %s",
                        given->scales.name, attn_dtype_name(pool->dtype));
        *slots = ggml_scales(pool);
    }
    if (!scales_are_by_slot(scales)) {
        const int32_t heads = scales && scales->elements == 1 ? 1 : rule.shape[rule.rank - 2];
        return view_heads(ctx, given->scales.name, scales, heads, &pool->scales, error);
    }
    rule.flags &= TENSOR_OUTPUT;
    if (by_group)
        return view_groups(ctx, given->scales, rule, pool, slots, error);
    rule.dtypes = FLOAT_DTYPES;
    rule.rank--;
    TRY(view_slots(ctx, given->scales, &rule, &slots->scales, error));
    slots->dtype = scales->desc.dtype;
    slots->has_zeros = given->zeros.tensor != NULL;
    rule.dtypes = DTYPE_BIT(slots->dtype);
    return slots->has_zeros ? view_slots(ctx, given->zeros, &rule, &slots->zeros, error) : ATTN_OK;
}

/* Views a pool whose heads may have up to `most` channels. */
static attn_status view_pool(const attn_ctx *ctx, struct field field,
                             const struct tensor_rule *rule, int32_t most, struct pool_view *view,
                             attn_error *error) {
    const attn_tensor *tensor = field.tensor;
    TRY(check_given(field.name, tensor, error));
    TRY(tensor_check(ctx, field.name, tensor, rule, error));
    const attn_dtype dtype = tensor->desc.dtype;
    const int32_t last = rule->rank - 1;
    const int32_t heads = (int32_t)tensor->desc.shape[last - 1];
    const int64_t elements = tensor->desc.shape[last];
    const int64_t dim = channels_in(dtype, elements);
    if (format_is_ggml(dtype) && elements % ggml_block_bytes(dtype))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: a row of %s has whole blocks of %d bytes, not %" PRId64 " bytes",
                    field.name, attn_dtype_name(dtype), ggml_block_bytes(dtype), elements);
    if (heads < 1 || heads > ATTN_MAX_HEADS || dim < 1 || dim > most)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: must have 1 to %d heads of 1 to %d channels, not %d of %" PRId64,
                    field.name, ATTN_MAX_HEADS, most, heads, dim);
    *view = (struct pool_view){.base = tensor_base(tensor),
                               .page_stride = last == 3 ? tensor->steps[0] : 0,
                               .slot_stride = tensor->steps[last - 2],
                               .head_stride = tensor->steps[last - 1],
                               .dtype = dtype,
                               .dim = (int32_t)dim,
                               .row_bytes = (int32_t)(elements * attn_dtype_size(dtype))};
    if (format_is_ggml(dtype) && pool_address_bits(view) % GGML_SCALE_BYTES)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: each row of %s must start on an even address", field.name,
                    attn_dtype_name(dtype));
    return ATTN_OK;
}

static attn_status view_tail(const attn_ctx *ctx, struct field tail, struct tensor_rule rule,
                             const struct pool_view *front, struct pool_view *view,
                             attn_error *error) {
    if (!tail.tensor)
        return ATTN_OK;
    TRY(view_pool(ctx, tail, &rule, ATTN_MAX_HEAD_DIM - front->dim, view, error));
    view->scale = front->scale;
    view->scales = front->scales;
    return ATTN_OK;
}

/* K or V: the caller's fields, and their views. */
struct side {
    struct field codes, tail;
    struct scaling scaling;
    uint32_t same_tail_dtypes; /* all, if its tail may have its own format, and otherwise none */
    struct pool_view *pool, *tail_pool;
    struct slot_scales *slots;
};

/* Refuses what has no meaning, or no kernel, in a grouped cache. */
static attn_status check_grouped(const struct side *side, attn_error *error) {
    const struct pool_view *pool = side->pool;
    if (side->slots->has_zeros)
        return fail(error, ATTN_UNSUPPORTED, "%s: does not go with " GROUPED_CACHES,
                    side->scaling.zeros.name);
    if (!side->tail_pool->dim)
        return ATTN_OK;
    if (!tail_is_own(pool, side->tail_pool))
        return fail(error, ATTN_UNSUPPORTED,
                    "%s: must be f32, f16 or bf16 beside scales by group, e2m1x2, q8_0 or q4_0",
                    side->tail.name);
    if (pool->dim % LEAST_GROUP)
        return fail(error, ATTN_UNSUPPORTED,
                    "%s: has %d channels, and needs a multiple of %d before a tail of another type",
                    side->codes.name, pool->dim, LEAST_GROUP);
    if (pool->scale != 1.0F || pool->scales.base)
        return fail(error, ATTN_UNSUPPORTED,
                    "%s: beside a tail of another type, scales must be by token or by group",
                    pool->scales.base ? side->scaling.scales.name : side->scaling.scale_name);
    return ATTN_OK;
}

/* Views the rest of a side whose pool has been viewed. */
static attn_status view_side(const attn_ctx *ctx, const struct side *side, struct tensor_rule rule,
                             struct cache_view *view, attn_error *error) {
    const attn_dtype dtype = side->pool->dtype;
    TRY(view_scales(ctx, &side->scaling, rule, side->pool, side->slots, error));
    rule.dtypes = (DTYPE_BIT(dtype) & side->same_tail_dtypes) |
                  (format_is_quantised(dtype) ? FLOAT_DTYPES : 0);
    if (side->tail.tensor && !rule.dtypes)
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: needs a quantised %s", side->tail.name,
                    side->codes.name);
    TRY(view_tail(ctx, side->tail, rule, side->pool, side->tail_pool, error));
    const bool is_grouped = rows_are_grouped(side->pool, side->tail_pool, side->slots);
    view->is_grouped |= is_grouped;
    return is_grouped ? check_grouped(side, error) : ATTN_OK;
}

static attn_status view_sides(const attn_ctx *ctx, const attn_cache *cache, uint32_t flags,
                              struct cache_view *view, attn_error *error) {
    const bool ragged = cache->layout == ATTN_LAYOUT_RAGGED;
    struct tensor_rule rule = {TENSOR_CHANNELS | (flags & CACHE_OUTPUT ? TENSOR_OUTPUT : 0),
                               CACHE_DTYPES,
                               ragged ? 3 : 4,
                               {ANY_EXTENT, ANY_EXTENT, ANY_EXTENT, ANY_EXTENT}};
    const struct side k = {
        {"k", cache->k},
        {"k_tail", cache->k_tail},
        {"k_scale", cache->k_scale, {"k_scales", cache->k_scales}, {"k_zeros", cache->k_zeros}},
        CACHE_DTYPES,
        &view->k,
        &view->k_tail,
        &view->k_slots};
    const struct side v = {
        {"v", cache->v},
        {"v_tail", cache->v_tail},
        {"v_scale", cache->v_scale, {"v_scales", cache->v_scales}, {"v_zeros", cache->v_zeros}},
        0,
        &view->v,
        &view->v_tail,
        &view->v_slots};
    TRY(view_pool(ctx, k.codes, &rule, ATTN_MAX_HEAD_DIM, &view->k, error));

    for (int32_t axis = 0; axis < rule.rank - 1; axis++)
        rule.shape[axis] = (int32_t)cache->k->desc.shape[axis];
    view->page_count = ragged ? 1 : rule.shape[0];
    view->page_size = rule.shape[rule.rank - 3];
    view->by_page_size = divisor_of(max32(1, view->page_size));
    view->kv_heads = rule.shape[rule.rank - 2];
    TRY(view_side(ctx, &k, rule, view, error));
    if (!cache->v && !cache->v_tail)
        return ATTN_OK;
    TRY(view_pool(ctx, v.codes, &rule, ATTN_MAX_HEAD_DIM, &view->v, error));
    return view_side(ctx, &v, rule, view, error);
}

attn_status view_pools(const attn_ctx *ctx, const attn_cache *cache, uint32_t flags,
                       struct cache_view *view, attn_error *error) {
    TRY(view_sides(ctx, cache, flags, view, error));
    if (view->is_grouped && !(flags & CACHE_GROUPS))
        return fail(error, ATTN_UNSUPPORTED, "k: this call takes no cache with " GROUPED_CACHES);
    return ATTN_OK;
}
