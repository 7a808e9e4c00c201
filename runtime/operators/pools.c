#include "operators/pools.h"

#include "core/views.h"

/* ---- Pieces of rows ---- */

enum {
    SECTOR_BYTES = 32 /* what a GPU's memory moves at once */
};

bool is_aligned(const char *base, int64_t strides) {
    return ((uintptr_t)base | (uint64_t)strides) % VECTOR_BYTES == 0;
}

bool pool_is_aligned(const struct pool_view *pool) {
    return is_aligned(pool->base,
                      pool->page_stride | pool->slot_stride | pool->head_stride | pool->row_bytes);
}

/* Pieces of `channels` neighbouring channels. */
static struct pieces cut_channels(attn_dtype from, const struct pool_view *to, int32_t channels) {
    const int32_t from_step = channels * (int32_t)attn_dtype_size(from);
    return (struct pieces){.vectors = from_step / VECTOR_BYTES,
                           .vector_gap = VECTOR_BYTES,
                           .from_step = from_step,
                           .to_step = channels * (int32_t)attn_dtype_size(to->dtype),
                           .per_row = to->dim / channels};
}

/* A thread keeps several loads in flight. They are spread over the row, so that with its
 * neighbours' each still covers whole sectors. */
static struct pieces cut_vectors(int32_t row_bytes) {
    int32_t vectors = PIECE_VECTORS;
    while (vectors > 1 && row_bytes % (vectors * SECTOR_BYTES))
        vectors /= 2;
    return (struct pieces){.vectors = vectors,
                           .vector_gap = row_bytes / vectors,
                           .from_step = VECTOR_BYTES,
                           .to_step = VECTOR_BYTES,
                           .per_row = row_bytes / vectors / VECTOR_BYTES};
}

struct pieces cut_rows(attn_dtype from, bool from_is_aligned, const struct pool_view *to,
                       bool as_is, int32_t heads) {
    const bool aligned = from_is_aligned && pool_is_aligned(to);
    const bool convertible = aligned && to->dim % CONVERT_CHANNELS == 0;
    struct pieces pieces = aligned && as_is
                               ? cut_vectors(to->row_bytes)
                               : cut_channels(from, to, convertible ? CONVERT_CHANNELS : 1);
    pieces.by_row = divisor_of(pieces.per_row);
    pieces.per_token = heads * pieces.per_row;
    return pieces;
}

/* ---- Caches and their lists ---- */

/* Whether each row of V lies within that of K, as in a latent cache. */
bool values_are_in_keys(const struct cache_view *cache) {
    const struct pool_view *k = &cache->k;
    const struct pool_view *v = &cache->v;
    return v->page_stride == k->page_stride && v->slot_stride == k->slot_stride &&
           v->head_stride == k->head_stride && (uintptr_t)v->base >= (uintptr_t)k->base &&
           (uintptr_t)v->base + (uintptr_t)v->row_bytes <=
               (uintptr_t)k->base + (uintptr_t)k->row_bytes;
}

attn_status view_places(const attn_ctx *ctx, const char *name, const attn_tensor *ids,
                        int32_t count, const struct cache_view *cache, struct place_list *list,
                        attn_error *error) {
    list->page_count = cache->page_count;
    list->page_size = cache->page_size;
    list->by_page_size = cache->by_page_size;
    return view_indices(ctx, name, ids, count, 0, &list->ids, error);
}
