/* Messages here start with a field's name, and view_cache puts the cache's name before it. */
#include "core/cache.h"

#include "contract/pages.h"
#include "core/backend.h"
#include "core/cache_rows.h"
#include "core/config.h"
#include "core/error.h"
#include "core/structs.h"
#include "core/views.h"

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
        TRY(refuse_unused("ends", cache->ends, cache->layout, error));
        return view_indices(ctx, "rows", cache->rows, ANY_EXTENT, TENSOR_OPTIONAL, &view->rows,
                            error);
    }
    TRY(refuse_unused("rows", cache->rows, cache->layout, error));
    if (cache->ends && !cache->starts)
        return fail(error, ATTN_INVALID_ARGUMENT, "starts: must be given beside ends");
    TRY(view_indices(ctx, "ends", cache->ends, ANY_EXTENT, TENSOR_OPTIONAL, &view->ends, error));
    return view_indices(ctx, "starts", cache->starts, ANY_EXTENT,
                        cache->layout == ATTN_LAYOUT_RAGGED ? TENSOR_OPTIONAL : 0, &view->starts,
                        error);
}

/* ---- A whole cache ---- */

static attn_status view_fields(const attn_ctx *ctx, const attn_cache *cache, uint32_t flags,
                               struct cache_view *view, attn_error *error) {
    TRY(check_range("layout", cache->layout, ATTN_LAYOUT_TABLE, ATTN_LAYOUT_RAGGED, error));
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

static bool scales_are_by_token(const attn_cache *cache, const attn_tensor *scales) {
    return scales_are_by_slot(scales) && !(cache->k && scales->desc.rank == cache->k->desc.rank);
}

static attn_status check_announced_fields(const attn_config *config, const attn_cache *cache,
                                          attn_error *error) {
    const uint32_t by_token = ATTN_INPUT_TOKEN_SCALES;
    TRY(check_announced(config, by_token, "k_scales", scales_are_by_token(cache, cache->k_scales),
                        error));
    TRY(check_announced(config, by_token, "v_scales", scales_are_by_token(cache, cache->v_scales),
                        error));
    TRY(check_announced(config, by_token, "k_zeros", cache->k_zeros, error));
    TRY(check_announced(config, by_token, "v_zeros", cache->v_zeros, error));
    return check_announced(config, ATTN_INPUT_SPLIT_QK, "k_tail", cache->k_tail, error);
}

static attn_status view_plan_fields(const attn_plan *plan, const attn_cache *cache, uint32_t flags,
                                    struct cache_view *view, attn_error *error) {
    const attn_config *config = &plan->config;
    TRY(check_announced_fields(config, cache, error));
    TRY(view_fields(plan->ctx, cache, flags | CACHE_GROUPS, view, error));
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

attn_status view_plan_cache(const attn_plan *plan, const attn_cache *given, uint32_t flags,
                            struct cache_view *view, attn_error *error) {
    attn_cache cache;
    TRY(STRUCT_READ("cache", given, &cache, error));
    return fail_within(error, view_plan_fields(plan, &cache, flags, view, error), "cache");
}

attn_status check_overlaps_with_cache(const struct operand *operands, size_t count,
                                      const attn_cache *given, uint32_t flags, attn_error *error) {
    attn_cache cache;
    TRY(STRUCT_READ("cache", given, &cache, error));
    const uint32_t stored = flags & CACHE_OUTPUT ? OPERAND_WRITTEN : 0;
    const struct operand own[] = {
        {"cache.k", cache.k, stored},
        {"cache.v", cache.v, stored},
        {"cache.k_tail", cache.k_tail, stored},
        {"cache.v_tail", cache.v_tail, stored},
        {"cache.k_scales", cache.k_scales, scales_are_by_slot(cache.k_scales) ? stored : 0},
        {"cache.v_scales", cache.v_scales, scales_are_by_slot(cache.v_scales) ? stored : 0},
        {"cache.k_zeros", cache.k_zeros, stored},
        {"cache.v_zeros", cache.v_zeros, stored},
        {"cache.k_min", cache.k_min, stored},
        {"cache.k_max", cache.k_max, stored},
        {"cache.pages", flags & CACHE_LOOKUP ? cache.pages : NULL, 0},
        {"cache.starts", flags & CACHE_LOOKUP ? cache.starts : NULL, 0},
        {"cache.ends", flags & CACHE_LOOKUP ? cache.ends : NULL, 0},
        {"cache.rows", flags & CACHE_LOOKUP ? cache.rows : NULL, 0},
    };
    TRY(check_overlaps(operands, count, error));
    return check_overlaps_between(operands, count, OPERANDS(own), error);
}
