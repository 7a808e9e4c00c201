#include "operators/pools.h"

#include "core/cache.h"
#include "operators/chunks.h"
#include "operators/operator.h"

enum {
    SECTOR_BYTES = 32 /* what a GPU's memory moves at once */
};

static attn_status view_bounds(const attn_ctx *ctx, const attn_cache *cache, uint32_t flags,
                               const struct cache_view *view, struct key_bounds *bounds,
                               attn_error *error) {
    *bounds = (struct key_bounds){0};
    if (!cache->k_min && !cache->k_max)
        return ATTN_OK;
    if (view->is_grouped)
        return fail(error, ATTN_UNSUPPORTED, "k_min: does not go with " GROUPED_CACHES);
    struct tensor_rule rule = {TENSOR_CHANNELS | (flags & CACHE_OUTPUT ? TENSOR_OUTPUT : 0),
                               FLOAT_DTYPES,
                               3,
                               {view->page_count, view->kv_heads, key_dim(view)}};
    TRY(view_tokens(ctx, "k_min", cache->k_min, &rule, &bounds->min, error));
    rule.dtypes = DTYPE_BIT(bounds->min.dtype);
    return view_tokens(ctx, "k_max", cache->k_max, &rule, &bounds->max, error);
}

attn_status view_bounded_cache(const attn_ctx *ctx, const char *name, const attn_cache *given,
                               uint32_t flags, struct cache_view *view, struct key_bounds *bounds,
                               attn_error *error) {
    TRY(view_cache(ctx, name, given, flags, view, error));
    attn_cache cache;
    TRY(STRUCT_READ(name, given, &cache, error));
    return fail_within(error, view_bounds(ctx, &cache, flags, view, bounds, error), name);
}

attn_status view_places(const attn_ctx *ctx, const char *name, const attn_tensor *ids,
                        int32_t count, const struct cache_view *cache, struct place_list *list,
                        attn_error *error) {
    list->page_count = cache->page_count;
    list->id_places = (struct radix){cache->page_size, cache->by_page_size};
    return view_indices(ctx, name, ids, count, 0, &list->ids, error);
}

attn_status check_slots_fit(const char *name, const struct index_view *slots,
                            const struct cache_view *cache, attn_error *error) {
    const int64_t pool_slots = (int64_t)cache->page_count * cache->page_size;
    if (slots->dtype == ATTN_I32 && pool_slots - 1 > INT32_MAX)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: must be i64, since the cache has %" PRId64 " slots", name, pool_slots);
    return ATTN_OK;
}

static bool rows_lie_within(const struct pool_view *v, const struct pool_view *k) {
    return v->page_stride == k->page_stride && v->slot_stride == k->slot_stride &&
           v->head_stride == k->head_stride && (uintptr_t)v->base >= (uintptr_t)k->base &&
           (uintptr_t)v->base + (uintptr_t)v->row_bytes <=
               (uintptr_t)k->base + (uintptr_t)k->row_bytes;
}

bool values_are_in_keys(const struct cache_view *cache) {
    return rows_lie_within(&cache->v, &cache->k) &&
           (!cache->v_tail.dim || rows_lie_within(&cache->v_tail, &cache->k_tail));
}

struct slot_view pool_rows(const struct pool_view *pool, int32_t offset) {
    return (struct slot_view){pool->base ? pool->base + offset : NULL, pool->page_stride,
                              pool->slot_stride, pool->head_stride};
}

uint64_t slot_address_bits(struct slot_view view) {
    return (uintptr_t)view.base |
           (uint64_t)(view.page_stride | view.slot_stride | view.head_stride);
}

static void append_plane(struct copy_params *params, struct copy_plane plane) {
    params->slot_pieces += params->kv_heads * plane.row_pieces.length;
    plane.end_piece = params->slot_pieces;
    params->planes[params->plane_count++] = plane;
}

void copy_add_plane(struct copy_params *params, struct slot_view from, struct slot_view to,
                    int32_t row_bytes, int32_t slots) {
    if (row_bytes <= 0)
        return;
    const int32_t unit =
        common_unit(slot_address_bits(from) | slot_address_bits(to) | (uint64_t)row_bytes);
    /* A thread keeps several loads in flight. Its vectors are strided across the row, so that each
     * load of neighbouring threads still covers whole sectors. */
    int32_t vectors = unit == VECTOR_BYTES ? PIECE_VECTORS : 0;
    while (vectors > 1 && row_bytes % (vectors * SECTOR_BYTES))
        vectors /= 2;
    const int32_t row_pieces = row_bytes / unit / max32(1, vectors);
    append_plane(params, (struct copy_plane){from, to, row_bytes, unit, unit, slots, unit, vectors,
                                             radix_of(row_pieces), 0});
}

void copy_add_groups(struct copy_params *params, const struct slot_scales *from,
                     const struct slot_scales *to, int32_t groups) {
    const int32_t unit = (int32_t)attn_dtype_size(from->dtype);
    append_plane(params,
                 (struct copy_plane){from->scales, to->scales, groups * unit, from->group_stride,
                                     to->group_stride, params->pair_slots.length, unit, 0,
                                     radix_of(groups), 0});
}
