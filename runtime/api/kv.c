/* The operators that change a cache: attn_kv_write and attn_kv_copy. */
#include "api/context.h"
#include "core/cache.h"
#include "core/error.h"
#include "core/structs.h"
#include "core/views.h"

/* ---- Pieces of rows ---- */

enum {
    SECTOR_BYTES = 32 /* what a GPU's memory moves at once */
};

static bool is_aligned(const char *base, int64_t strides) {
    return ((uintptr_t)base | (uint64_t)strides) % VECTOR_BYTES == 0;
}

static bool pool_is_aligned(const struct pool_view *pool) {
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

static struct pieces cut_rows(attn_dtype from, bool from_is_aligned, const struct pool_view *to,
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
static bool values_are_in_keys(const struct cache_view *cache) {
    const struct pool_view *k = &cache->k;
    const struct pool_view *v = &cache->v;
    return v->page_stride == k->page_stride && v->slot_stride == k->slot_stride &&
           v->head_stride == k->head_stride && (uintptr_t)v->base >= (uintptr_t)k->base &&
           (uintptr_t)v->base + (uintptr_t)v->row_bytes <=
               (uintptr_t)k->base + (uintptr_t)k->row_bytes;
}

static attn_status view_places(const attn_ctx *ctx, const char *name, const attn_tensor *ids,
                               int32_t count, const struct cache_view *cache,
                               struct place_list *list, attn_error *error) {
    list->page_count = cache->page_count;
    list->page_size = cache->page_size;
    list->by_page_size = cache->by_page_size;
    return view_indices(ctx, name, ids, count, 0, &list->ids, error);
}

/* ---- Writing ---- */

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
    return ctx->backend->operate(ctx, NULL, OPERATOR_KV_WRITE, &params, stream,
                                 ERROR_OR_SPARE(error));
}

/* ---- Copying ---- */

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
    return ctx->backend->operate(ctx, NULL, OPERATOR_KV_COPY, &params, stream,
                                 ERROR_OR_SPARE(error));
}
