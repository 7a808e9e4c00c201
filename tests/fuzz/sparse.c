/* The operators of learned sparse attention. */
#include "programs.h"

/* The table has an entry for each index up to `last`. */
static void choose_numbering(attn_top_k_args *ranking, int64_t rows, int64_t last) {
    const int32_t page_size = (int32_t)PICK(0, 1, 3, 64);
    const bool listed = one_in(2);
    const int64_t lists = listed ? extent(3) : rows;
    const int64_t entries = last / (page_size ? page_size : 1) + 1;
    ranking->page_size = number(page_size);
    ranking->pages = integers(scattered(0, 1000), ATTN_I32, SHAPE(lists, entries));
    ranking->page_rows = listed ? LIST(scattered(0, lists - 1), rows) : NULL;
}

void rank_scores(attn_ctx *ctx) {
    const attn_dtype dtype = float_dtype();
    const int64_t rows = extent(5);
    const int64_t columns = extent(one_in(8) ? 3000 : 100);
    const int64_t k = extent(one_in(8) ? 2100 : 40);
    attn_top_k_args ranking = {.page_size = number(0), .scores = ROWS(dtype, rows, columns)};
    ranking.starts = one_in(2) ? LIST(scattered(-2, columns + 2), rows) : NULL;
    ranking.ends = one_in(3) ? LIST(scattered(-2, columns + 2), rows) : NULL;
    if (ranking.ends ? twist() : one_in(2))
        ranking.lengths = LIST(scattered(-2, columns + 2), rows);
    ranking.offsets = one_in(2) ? LIST(scattered(0, 9), rows) : NULL;
    if (one_in(2))
        choose_numbering(&ranking, rows, columns + 11);
    ranking.indices = GRID(index_dtype(), rows, k);
    ranking.values = one_in(2) ? GRID(dtype, rows, k) : NULL;
    RUN(attn_top_k(ctx, COPY(ranking), some_stream(), outcome()));
}

/* Chooses the rows too. */
static attn_tensor *some_q_offsets(int64_t requests, int32_t most_rows, int64_t *rows) {
    const bool is_uniform = one_in(2);
    *rows = is_uniform ? requests * between(0, most_rows / 4) : extent(most_rows);
    return is_uniform ? NULL : LIST(ascending(requests + 1, *rows), requests + 1);
}

static attn_dtype scored_dtype(void) {
    return (attn_dtype)between(ATTN_F32, ATTN_E4M3);
}

/* It has room for `keys` keys of each request. */
static attn_cache some_index_cache(int32_t dim, int64_t requests, int64_t keys) {
    struct pool pool = {.layout = (attn_layout)between(ATTN_LAYOUT_TABLE, ATTN_LAYOUT_RAGGED),
                        .pages = requests,
                        .page_size = keys,
                        .heads = number(1),
                        .k_dim = dim,
                        .k_dtype = scored_dtype(),
                        .scale_dtype = one_in(2) ? float_dtype() : 0};
    if (pool.layout == ATTN_LAYOUT_RAGGED)
        pool.page_size *= requests;
    if (pool.layout <= ATTN_LAYOUT_CSR) {
        pool.pages = extent(5);
        pool.page_size = PICK(1, 3, 16, 64);
    }
    attn_cache cache = cache_of(&pool);
    if (pool.layout > ATTN_LAYOUT_CSR)
        return cache;
    const int64_t columns = (keys + pool.page_size - 1) / pool.page_size;
    const int64_t *ids = scattered(0, pool.pages - 1);
    if (pool.layout == ATTN_LAYOUT_TABLE) {
        cache.pages = integers(ids, ATTN_I32, SHAPE(requests, columns));
        cache.rows = one_in(3) ? LIST(scattered(0, requests - 1), requests) : NULL;
    } else {
        cache.pages = integers(ids, ATTN_I32, SHAPE(columns + 3));
        cache.starts = LIST(scattered(0, 3), requests);
        cache.ends = one_in(2) ? LIST(scattered(columns + 3, columns + 5), requests) : NULL;
    }
    return cache;
}

/* What attn_index_query asks for, for some or all of the tokens. */
static attn_tensor *index_scratch(attn_ctx *ctx, attn_index_config config) {
    enum {
        MOST_SCRATCH_BYTES = 4 << 20
    };
    attn_target target = {.struct_size = sizeof target};
    attn_support support = {.struct_size = sizeof support};
    config.struct_size = sizeof config;
    config.max_tokens = one_in(2) ? config.max_tokens : between(1, 3);
    ACCEPTED(attn_ctx_target(ctx, &target, outcome()));
    if (attn_index_query(&target, &config, &support, NULL) != ATTN_OK ||
        (target.arch == ATTN_ARCH_CPU && support.scratch_bytes > MOST_SCRATCH_BYTES)) {
        demand(is_excused() || target.arch != ATTN_ARCH_CPU, "attn_index_query refused a layer");
        excuse();
        return scratch(4096);
    }
    return scratch(support.scratch_bytes);
}

void index_keys(attn_ctx *ctx) {
    const int64_t requests = extent(3);
    const int32_t keys = extent(one_in(8) ? 600 : 70);
    const int32_t heads = number(PICK(1, 3, 4, 16, 64, 70));
    const int32_t dim = number(PICK(1, 7, 16, 64, 128, 128, 256));
    const int32_t block = one_in(3) ? (int32_t)PICK(1, 4, 5, 128) : 0;
    const int64_t lists = block ? heads : 1;
    const attn_dtype q_dtype = scored_dtype();
    const attn_cache cache = some_index_cache(dim, requests, keys);
    int64_t rows = 0;
    attn_index_args indexing = {.block_size = number(block)};
    indexing.q_offsets = some_q_offsets(requests, 12, &rows);
    indexing.kv_lens = LIST(scattered(0, keys), requests);
    indexing.q = ROWS(q_dtype, rows, heads, dim);
    indexing.weights = !block && one_in(2) ? GRID(float_dtype(), rows, heads) : NULL;
    indexing.key_counts = one_in(4) ? LIST(scattered(-2, keys + 2LL), rows) : NULL;
    if (indexing.key_counts ? twist() : one_in(3))
        indexing.key_ranges = LIST(scattered(-2, keys + 2LL), rows, 2);
    if (one_in(3))
        indexing.scores = ROWS(ATTN_F32, rows, lists, block ? (keys - 1) / block + 1 : keys);
    if (!indexing.scores || one_in(2))
        indexing.selected = GRID(ATTN_I32, rows, lists, extent(40));
    indexing.flags = number(indexing.selected && !block && one_in(2) ? ATTN_INDEX_SLOTS : 0) |
                     (one_in(4) ? ATTN_INDEX_SAME_BATCH : 0);
    indexing.max_kv_len = number(one_in(2) ? keys : 0);
    /* Without max_kv_len, a call makes room for all the keys that the cache can list. */
    const int64_t bound = indexing.max_kv_len ? keys : 3LL * keys + 4LL * 64;
    indexing.scratch =
        index_scratch(ctx, (attn_index_config){.heads = heads,
                                               .dim = dim,
                                               .q_dtype = q_dtype,
                                               .block_size = block,
                                               .max_tokens = (int32_t)rows,
                                               .max_kv_len = indexing.scores ? 0 : (int32_t)bound});
    RUN(attn_index(ctx, COPY(cache), COPY(indexing), some_stream(), outcome()));
}

/* Requests may share a slot, which garbles only their entries. */
void compress_tokens(attn_ctx *ctx) {
    const attn_dtype dtype = float_dtype();
    const int64_t requests = extent(4);
    const int64_t slots = extent(4);
    const int64_t ratio = number(one_in(8) ? 128 : between(1, 6));
    const int64_t dim = number(between(1, 24));
    const int64_t groups = between(1, 2);
    const int64_t width = groups * dim;
    int64_t rows = 0;
    attn_compress_args compression = {.flags = number(groups == 2 ? ATTN_COMPRESS_OVERLAP : 0),
                                      .ratio = number(ratio),
                                      .reserved = number(0)};
    compression.q_offsets = some_q_offsets(requests, 40, &rows);
    const int64_t least = one_in(8) ? ATTN_MAX_KV_LEN - 200 : rows;
    compression.kv_lens = LIST(scattered(least, least + 200), requests);
    compression.slots = LIST(scattered(-1, slots - 1), requests);
    compression.x = ROWS(dtype, rows, width);
    compression.gate = ROWS(dtype, rows, width);
    compression.bias = one_in(2) ? ROWS(float_dtype(), ratio, width) : NULL;
    compression.state =
        ROWS(one_in(2) ? ATTN_F32 : dtype, slots, groups * ratio + at_times(3), 2, width);
    compression.out = ROWS(float_dtype(), rows, dim);
    compression.entries = one_in(2) ? GRID(index_dtype(), rows) : NULL;
    compression.positions = one_in(2) ? GRID(index_dtype(), rows) : NULL;
    RUN(attn_compress(ctx, COPY(compression), some_stream(), outcome()));
}
