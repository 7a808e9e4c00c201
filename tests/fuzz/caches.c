/* Caches, and the operators that write, copy and search them. */
#include "programs.h"

int64_t elements_of(attn_dtype dtype, int32_t channels) {
    if (is_ggml(dtype))
        return (int64_t)channels / 32 * (dtype == ATTN_Q8_0 ? 34 : 18);
    return dtype == ATTN_U4X2 || dtype == ATTN_E2M1X2 ? channels / 2 : channels;
}

/* A row for each slot and head, or with no channels, one number. */
static attn_tensor *by_slot(const struct pool *pool, attn_dtype dtype, int32_t channels) {
    const int64_t shape[] = {pool->pages, pool->page_size, pool->heads,
                             elements_of(dtype, channels)};
    const int32_t first = pool->layout == ATTN_LAYOUT_RAGGED;
    return tensor(channels ? KIND_ROWS : KIND_GRID, dtype, (channels ? 4 : 3) - first,
                  shape + first);
}

/* Of a K or V that has so many channels of `dtype` before its tail. */
static attn_tensor *scales_of(const struct pool *pool, attn_dtype dtype, int32_t channels) {
    if (pool->group_dtype && takes_groups(dtype)) {
        const int64_t shape[] = {pool->pages, pool->page_size, pool->heads,
                                 channels / pool->scale_group};
        const int32_t first = pool->layout == ATTN_LAYOUT_RAGGED;
        return tensor(KIND_GRID, pool->group_dtype, 4 - first, shape + first);
    }
    if (pool->scale_dtype && !is_ggml(dtype))
        return by_slot(pool, pool->scale_dtype, 0);
    return !pool->tail_dtype && one_in(4) ? GRID(ATTN_F32, one_in(2) ? 1 : pool->heads) : NULL;
}

static attn_tensor *zeros_of(const struct pool *pool) {
    return pool->scale_dtype && pool->has_zeros ? by_slot(pool, pool->scale_dtype, 0) : NULL;
}

static attn_tensor *bounds_of(const struct pool *pool) {
    const int64_t pages = pool->layout == ATTN_LAYOUT_RAGGED ? 1 : pool->pages;
    return pool->bound_dtype ? ROWS(pool->bound_dtype, pages, pool->heads, pool->k_dim) : NULL;
}

static void place_values_in_keys(const struct pool *pool, attn_cache *cache) {
    const int32_t front = pool->v_dim - pool->v_tail_dim;
    const bool by_group = pool->group_dtype && takes_groups(pool->v_dtype);
    cache->v = leading_part(cache->k, elements_of(pool->v_dtype, front));
    cache->v_tail = pool->v_tail_dim ? leading_part(cache->k_tail, pool->v_tail_dim) : NULL;
    cache->v_scales =
        by_group ? leading_part(cache->k_scales, front / pool->scale_group) : cache->k_scales;
    cache->v_zeros = cache->k_zeros;
}

static void place_values_apart(const struct pool *pool, attn_cache *cache) {
    const int32_t front = pool->v_dim - pool->v_tail_dim;
    cache->v = by_slot(pool, pool->v_dtype, front);
    cache->v_tail = pool->v_tail_dim ? by_slot(pool, pool->tail_dtype, pool->v_tail_dim) : NULL;
    cache->v_scales = scales_of(pool, pool->v_dtype, front);
    cache->v_zeros = zeros_of(pool);
}

attn_cache cache_of(const struct pool *pool) {
    const int32_t front = pool->k_dim - pool->tail_dim;
    const attn_dtype tail_dtype = pool->tail_dtype ? pool->tail_dtype : pool->k_dtype;
    attn_cache cache = {.layout = number(pool->layout)};
    cache.k = by_slot(pool, pool->k_dtype, front);
    cache.k_tail = pool->tail_dim ? by_slot(pool, tail_dtype, pool->tail_dim) : NULL;
    cache.k_scale = real(!pool->tail_dtype && one_in(4) ? 0.5F : 0);
    cache.v_scale = real(!pool->tail_dtype && one_in(4) ? 3 : 0);
    cache.k_scales = scales_of(pool, pool->k_dtype, front);
    cache.k_zeros = zeros_of(pool);
    if (pool->v_in_k)
        place_values_in_keys(pool, &cache);
    else if (pool->v_dim)
        place_values_apart(pool, &cache);
    cache.k_min = bounds_of(pool);
    cache.k_max = bounds_of(pool);
    return cache;
}

static struct pool some_pool(attn_layout last_layout) {
    struct pool pool = {.layout = (attn_layout)between(ATTN_LAYOUT_TABLE, (int32_t)last_layout),
                        .pages = extent(6),
                        .page_size = extent(16),
                        .heads = number(between(1, 3)),
                        .k_dim = (int32_t)PICK(2, 6, 16, 22, 64, 80, 576),
                        .k_dtype = cache_dtype(),
                        .scale_dtype = one_in(3) ? float_dtype() : 0,
                        .bound_dtype = one_in(3) ? float_dtype() : 0,
                        .has_zeros = one_in(2),
                        .v_in_k = one_in(4)};
    pool.k_dim += pool.k_dtype != ATTN_U4X2 && pool.k_dim < 64 && one_in(4);
    pool.tail_dim = one_in(3) ? 2 * between(0, (pool.k_dim - 1) / 2) : 0;
    pool.v_dtype = pool.v_in_k || one_in(2) ? pool.k_dtype : cache_dtype();
    pool.v_in_k &= pool.k_dim - pool.tail_dim >= 2;
    pool.v_dim = 2 * between(1, pool.v_in_k ? (pool.k_dim - pool.tail_dim) / 2 : 32);
    return pool;
}

static struct pool some_stored_pool(void) {
    struct pool pool = some_pool(ATTN_LAYOUT_RAGGED);
    if (one_in(2)) {
        choose_grouping(&pool);
        lay_out_groups(&pool);
    }
    return pool;
}

int64_t pages_in(const struct pool *pool) {
    return pool->layout == ATTN_LAYOUT_RAGGED ? 1 : pool->pages;
}

void write_cache(attn_ctx *ctx) {
    const struct pool pool = some_stored_pool();
    const attn_cache cache = cache_of(&pool);
    const int32_t tokens = extent(12);
    const bool rotates = one_in(3);
    const int32_t tail = one_in(3) ? 2 * between(0, (pool.k_dim - 1) / 2) : 0;
    const bool needs_floats = rotates || (is_grouped(&pool) && (tail || pool.tail_dim));
    const attn_dtype k_dtype = needs_floats || one_in(2) ? float_dtype() : pool.k_dtype;
    const attn_dtype v_dtype = pool.v_tail_dim || one_in(2) ? float_dtype() : pool.v_dtype;
    attn_kv_write_args write = {.reserved = number(0)};
    write.k = ROWS(k_dtype, tokens, pool.heads, elements_of(k_dtype, pool.k_dim - tail));
    if (tail)
        write.k_tail = ROWS(k_dtype, tokens, pool.heads, elements_of(k_dtype, tail));
    if (!pool.v_in_k)
        write.v = ROWS(v_dtype, tokens, pool.heads, elements_of(v_dtype, pool.v_dim));
    write.slots = LIST(scattered(-1, pages_in(&pool) * pool.page_size - 1), tokens);
    if (rotates) {
        attn_rope_args rotation = rotation_of(k_dtype, tokens, pool.k_dim);
        choose_norm(&rotation, ATTN_ROPE_NORM_K, &rotation.k_weight, pool.k_dim);
        if (!pool.v_in_k && v_dtype <= ATTN_BF16)
            choose_norm(&rotation, ATTN_ROPE_NORM_V, NULL, pool.v_dim);
        RUN(attn_rope_write(ctx, COPY(cache), COPY(rotation), COPY(write), some_stream(),
                            outcome()));
    } else {
        RUN(attn_kv_write(ctx, COPY(cache), COPY(write), some_stream(), outcome()));
    }
}

void copy_cache(attn_ctx *ctx) {
    struct pool pool = some_stored_pool();
    const bool whole_pages = pool.bound_dtype || one_in(2);
    const int64_t last = pages_in(&pool) * (whole_pages ? 1 : pool.page_size) - 1;
    const attn_cache from = cache_of(&pool);
    pool.v_in_k &= one_in(2);
    pool.page_size += twist();
    const attn_cache to = one_in(3) ? from : cache_of(&pool);
    const int32_t count = extent(9);
    attn_kv_copy_args copy = {.flags = number(whole_pages ? ATTN_KV_COPY_PAGES : 0)};
    copy.sources = LIST(scattered(-1, last), count);
    copy.targets = LIST(scattered(-1, last), count);
    RUN(attn_kv_copy(ctx, COPY(from), COPY(to), COPY(copy), some_stream(), outcome()));
}

void pages_select(attn_ctx *ctx) {
    struct pool pool = some_pool(ATTN_LAYOUT_CSR);
    pool.bound_dtype = float_dtype();
    attn_cache cache = cache_of(&pool);
    const int32_t tokens = extent(5);
    const int64_t columns = extent(20);
    const int64_t *ids = scattered(0, pool.pages - 1);
    if (pool.layout == ATTN_LAYOUT_TABLE) {
        cache.pages = integers(ids, ATTN_I32, SHAPE(tokens, columns));
        cache.rows = one_in(3) ? LIST(scattered(0, tokens - 1), tokens) : NULL;
    } else {
        cache.pages = integers(ids, ATTN_I32, SHAPE(columns + 3));
        cache.starts = LIST(scattered(0, 3), tokens);
    }
    attn_pages_select_args selection = {.reserved = number(0)};
    selection.q = ROWS(float_dtype(), tokens, (int64_t)pool.heads * between(1, 4), pool.k_dim);
    selection.positions = LIST(scattered(-1, columns * pool.page_size - 1), tokens);
    selection.requests = one_in(2) ? LIST(scattered(0, tokens - 1), tokens) : NULL;
    selection.scores = GRID(ATTN_F32, tokens, pool.heads, columns);
    selection.pages = GRID(ATTN_I32, tokens, pool.heads, number(between(1, 8)));
    RUN(attn_pages_select(ctx, COPY(cache), COPY(selection), some_stream(), outcome()));
}
