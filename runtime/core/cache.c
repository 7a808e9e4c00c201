/* Messages here start with a field's name, and view_cache puts the cache's name before it. */
#include "core/cache.h"

#include "contract/pages.h"
#include "core/backend.h"
#include "core/config.h"
#include "core/error.h"
#include "core/structs.h"
#include "core/views.h"

/* ---- Keys and values ---- */

/* K or V, with the names of its fields. */
struct pool {
    const char *name;
    const attn_tensor *tensor;
    const char *scale_name;
    float scale;
    const char *scales_name;
    const attn_tensor *scales;
};

static bool scales_are_by_token(const attn_tensor *scales) {
    return scales && scales->desc.rank > 1;
}

static attn_status view_scales(const attn_ctx *ctx, const struct pool *pool, int32_t heads,
                               struct pool_view *view, attn_error *error) {
    TRY(resolve_scale(pool->scale_name, pool->scale, 1.0F, &view->scale, error));
    if (scales_are_by_token(pool->scales))
        return fail_unbuilt(error, pool->scales_name, "a scale for each token");
    const bool by_tensor = pool->scales && pool->scales->elements == 1;
    return view_heads(ctx, pool->scales_name, pool->scales, by_tensor ? 1 : heads, &view->scales,
                      error);
}

static attn_status view_pool(const attn_ctx *ctx, const struct pool *pool,
                             const struct tensor_rule *rule, struct pool_view *view,
                             attn_error *error) {
    const attn_tensor *tensor = pool->tensor;
    TRY(check_given(pool->name, tensor, error));
    TRY(tensor_check(ctx, pool->name, tensor, rule, error));
    if (tensor->desc.dtype == ATTN_U4X2)
        return fail_unbuilt(error, pool->name, "u4x2");
    const int32_t last = rule->rank - 1;
    const int32_t heads = (int32_t)tensor->desc.shape[last - 1];
    const int32_t dim = (int32_t)tensor->desc.shape[last];
    if (heads < 1 || heads > ATTN_MAX_HEADS || dim < 1 || dim > ATTN_MAX_HEAD_DIM)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: must have 1 to %d heads of 1 to %d channels, not %d of %d", pool->name,
                    ATTN_MAX_HEADS, ATTN_MAX_HEAD_DIM, heads, dim);
    *view = (struct pool_view){.base = tensor_base(tensor),
                               .page_stride = last == 3 ? tensor->steps[0] : 0,
                               .slot_stride = tensor->steps[last - 2],
                               .head_stride = tensor->steps[last - 1],
                               .dtype = tensor->desc.dtype,
                               .dim = dim,
                               .row_bytes = dim * (int32_t)attn_dtype_size(tensor->desc.dtype)};
    return view_scales(ctx, pool, heads, view, error);
}

static attn_status view_pools(const attn_ctx *ctx, const attn_cache *cache, uint32_t flags,
                              struct cache_view *view, attn_error *error) {
    const bool ragged = cache->layout == ATTN_LAYOUT_RAGGED;
    struct tensor_rule rule = {TENSOR_CHANNELS | (flags & CACHE_OUTPUT ? TENSOR_OUTPUT : 0),
                               CACHE_DTYPES,
                               ragged ? 3 : 4,
                               {ANY_EXTENT, ANY_EXTENT, ANY_EXTENT, ANY_EXTENT}};
    const struct pool k = {"k", cache->k, "k_scale", cache->k_scale, "k_scales", cache->k_scales};
    const struct pool v = {"v", cache->v, "v_scale", cache->v_scale, "v_scales", cache->v_scales};
    TRY(view_pool(ctx, &k, &rule, &view->k, error));

    for (int32_t axis = 0; axis < rule.rank - 1; axis++)
        rule.shape[axis] = (int32_t)cache->k->desc.shape[axis];
    view->page_count = ragged ? 1 : rule.shape[0];
    view->page_size = rule.shape[rule.rank - 3];
    view->by_page_size = divisor_of(max32(1, view->page_size));
    view->kv_heads = rule.shape[rule.rank - 2];
    return cache->v ? view_pool(ctx, &v, &rule, &view->v, error) : ATTN_OK;
}

/* ---- How requests find their keys ---- */

static const char *layout_name(attn_layout layout) {
    static const char *const names[] = {"ATTN_LAYOUT_TABLE", "ATTN_LAYOUT_CSR",
                                        "ATTN_LAYOUT_PADDED", "ATTN_LAYOUT_RAGGED"};
    return names[layout];
}

static attn_status refuse_unused(const char *name, const attn_tensor *tensor, attn_layout layout,
                                 attn_error *error) {
    if (!tensor)
        return ATTN_OK;
    return fail(error, ATTN_INVALID_ARGUMENT, "%s: must be NULL with %s", name,
                layout_name(layout));
}

static attn_status view_table(const attn_ctx *ctx, const attn_cache *cache, struct cache_view *view,
                              attn_error *error) {
    const attn_tensor *pages = cache->pages;
    if (!cache_is_paged(view))
        return refuse_unused("pages", pages, cache->layout, error);
    const bool dense = cache->layout == ATTN_LAYOUT_TABLE;
    const struct tensor_rule rule = {
        0, DTYPE_BIT(ATTN_I32), dense ? 2 : 1, {ANY_EXTENT, ANY_EXTENT}};
    TRY(tensor_check(ctx, "pages", pages, &rule, error));
    const int64_t id_bytes = sizeof(int32_t);
    view->table = (const int32_t *)tensor_base(pages);
    view->table_rows = dense ? (int32_t)pages->desc.shape[0] : 1;
    view->table_row_stride = dense ? pages->steps[0] / id_bytes : 0;
    view->table_columns = (int32_t)pages->desc.shape[rule.rank - 1];
    view->table_column_stride = pages->steps[rule.rank - 1] / id_bytes;
    return ATTN_OK;
}

static attn_status view_lookup(const attn_ctx *ctx, const attn_cache *cache,
                               struct cache_view *view, attn_error *error) {
    TRY(view_table(ctx, cache, view, error));
    if (cache->layout == ATTN_LAYOUT_TABLE || cache->layout == ATTN_LAYOUT_PADDED) {
        TRY(refuse_unused("starts", cache->starts, cache->layout, error));
        return view_indices(ctx, "rows", cache->rows, ANY_EXTENT, TENSOR_OPTIONAL, &view->rows,
                            error);
    }
    TRY(refuse_unused("rows", cache->rows, cache->layout, error));
    return view_indices(ctx, "starts", cache->starts, ANY_EXTENT,
                        cache->layout == ATTN_LAYOUT_RAGGED ? TENSOR_OPTIONAL : 0, &view->starts,
                        error);
}

/* ---- A whole cache ---- */

static attn_status view_fields(const attn_ctx *ctx, const attn_cache *cache, uint32_t flags,
                               struct cache_view *view, attn_error *error) {
    TRY(check_range("layout", cache->layout, ATTN_LAYOUT_TABLE, ATTN_LAYOUT_RAGGED, error));
    TRY(refuse_unbuilt("k_zeros", cache->k_zeros, error));
    TRY(refuse_unbuilt("v_zeros", cache->v_zeros, error));
    TRY(refuse_unbuilt("k_tail", cache->k_tail, error));
    *view = (struct cache_view){.layout = cache->layout};
    TRY(view_pools(ctx, cache, flags, view, error));
    return flags & CACHE_LOOKUP ? view_lookup(ctx, cache, view, error) : ATTN_OK;
}

attn_status view_cache(const attn_ctx *ctx, const char *name, const attn_cache *given,
                       uint32_t flags, struct cache_view *view, attn_error *error) {
    attn_cache cache;
    TRY(STRUCT_READ(name, given, &cache, error));
    return fail_within(error, view_fields(ctx, &cache, flags, view, error), name);
}

static attn_status check_announced_fields(const attn_config *config, const attn_cache *cache,
                                          attn_error *error) {
    const uint32_t by_token = ATTN_INPUT_TOKEN_SCALES;
    TRY(check_announced(config, by_token, "k_scales", scales_are_by_token(cache->k_scales), error));
    TRY(check_announced(config, by_token, "v_scales", scales_are_by_token(cache->v_scales), error));
    TRY(check_announced(config, by_token, "k_zeros", cache->k_zeros, error));
    TRY(check_announced(config, by_token, "v_zeros", cache->v_zeros, error));
    return check_announced(config, ATTN_INPUT_SPLIT_QK, "k_tail", cache->k_tail, error);
}

static attn_status view_plan_fields(const attn_plan *plan, const attn_cache *cache,
                                    struct cache_view *view, attn_error *error) {
    const attn_config *config = &plan->config;
    TRY(check_announced_fields(config, cache, error));
    TRY(view_fields(plan->ctx, cache, CACHE_LOOKUP, view, error));
    if (cache_is_paged(view) != (config->page_size > 0))
        return fail(error, ATTN_INVALID_ARGUMENT, "layout: %s needs config.page_size %s, not %d",
                    layout_name(view->layout), cache_is_paged(view) ? "above 0" : "0",
                    config->page_size);
    if (cache_is_paged(view) && view->page_size != config->page_size)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "k: has pages of %d tokens, and config.page_size is %d", view->page_size,
                    config->page_size);
    if (view->kv_heads != config->kv_heads)
        return fail(error, ATTN_INVALID_ARGUMENT, "k: has %d heads, and config.kv_heads is %d",
                    view->kv_heads, config->kv_heads);
    return ATTN_OK;
}

attn_status view_plan_cache(const attn_plan *plan, const attn_cache *given, struct cache_view *view,
                            attn_error *error) {
    attn_cache cache;
    TRY(STRUCT_READ("cache", given, &cache, error));
    return fail_within(error, view_plan_fields(plan, &cache, view, error), "cache");
}
