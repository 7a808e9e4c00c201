/* The checks of attn_index's arguments, and of attn_index_query's. */
#include "core/cache.h"
#include "operators/index.h"
#include "operators/operator.h"

enum {
    SCORED_DTYPES = FLOAT_DTYPES | DTYPE_BIT(ATTN_E4M3)
};

/* The most keys that ATTN_MAX_INDEX_SCORES allows a request. */
static int32_t most_keys(int32_t heads, int32_t block_size) {
    if (!block_size)
        return ATTN_MAX_INDEX_SCORES;
    return (int32_t)min64((int64_t)(ATTN_MAX_INDEX_SCORES / heads) * block_size, ATTN_MAX_KV_LEN);
}

/* ---- A call ---- */

static attn_status view_keys(const attn_ctx *ctx, const attn_cache *given, struct cache_view *view,
                             attn_error *error) {
    attn_cache cache;
    TRY(STRUCT_READ("cache", given, &cache, error));
    if (cache.k_tail || cache.k_zeros)
        return fail(error, ATTN_UNSUPPORTED, "cache.%s: must be NULL for attn_index",
                    cache.k_tail ? "k_tail" : "k_zeros");
    TRY(view_cache(ctx, "cache", given, CACHE_LOOKUP, view, error));
    if (!(DTYPE_BIT(view->k.dtype) & SCORED_DTYPES))
        return fail(error, ATTN_UNSUPPORTED,
                    "cache.k: must be f32, f16, bf16 or e4m3 for attn_index, not %s",
                    attn_dtype_name(view->k.dtype));
    if (view->kv_heads != 1)
        return fail(error, ATTN_INVALID_ARGUMENT, "cache.k: must have 1 head, not %d",
                    view->kv_heads);
    return ATTN_OK;
}

static attn_status view_queries(const attn_ctx *ctx, const attn_index_args *given,
                                struct index_params *params, attn_error *error) {
    const struct tensor_rule rule = {
        TENSOR_CHANNELS, SCORED_DTYPES, 3, {ANY_EXTENT, ANY_EXTENT, params->cache.k.dim}};
    TRY(view_tokens(ctx, "indexing.q", given->q, &rule, &params->q, error));
    params->heads = (int32_t)given->q->desc.shape[1];
    TRY(check_range("indexing.q: shape[0]", params->q.tokens, 0, ATTN_MAX_TOKENS, error));
    TRY(check_range("indexing.q: shape[1]", params->heads, 1, ATTN_MAX_HEADS, error));
    TRY(check_range("indexing.block_size", given->block_size, 0, ATTN_MAX_KV_LEN, error));
    params->by_blocks = given->block_size > 0;
    params->column_keys = radix_of(max32(1, given->block_size));
    params->lists = radix_of(params->by_blocks ? params->heads : 1);
    if (params->by_blocks && given->weights)
        return fail(error, ATTN_INVALID_ARGUMENT, "indexing.weights: must be NULL with block_size");
    const struct tensor_rule weights = {
        TENSOR_OPTIONAL, FLOAT_DTYPES, 2, {params->q.tokens, params->heads}};
    return view_tokens(ctx, "indexing.weights", given->weights, &weights, &params->weights, error);
}

static attn_status view_requests(const attn_ctx *ctx, const attn_index_args *given,
                                 struct index_params *params, attn_error *error) {
    TRY(view_indices(ctx, "indexing.kv_lens", given->kv_lens, ANY_EXTENT, 0, &params->kv_lens,
                     error));
    const int32_t requests = params->kv_lens.count;
    TRY(check_range("indexing.kv_lens: shape[0]", requests, 0, ATTN_MAX_REQUESTS, error));
    return view_offsets(ctx, "indexing.q_offsets", given->q_offsets, requests, params->q.tokens,
                        &params->q_offsets, &params->q_len, error);
}

static attn_status view_visibility(const attn_ctx *ctx, const attn_index_args *given,
                                   struct index_params *params, attn_error *error) {
    const int32_t tokens = params->q.tokens;
    const attn_tensor *ranges = given->key_ranges;
    if (!ranges)
        return view_indices(ctx, "indexing.key_counts", given->key_counts, tokens, TENSOR_OPTIONAL,
                            &params->key_his, error);
    if (given->key_counts)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "indexing.key_counts: must be NULL beside key_ranges");
    const struct tensor_rule rule = {0, INDEX_DTYPES, 2, {tokens, 2}};
    TRY(tensor_check(ctx, "indexing.key_ranges", ranges, &rule, error));
    params->key_los =
        (struct index_view){tensor_base(ranges), ranges->steps[0], tokens, ranges->desc.dtype};
    params->key_his = params->key_los;
    params->key_his.base += ranges->steps[1];
    return ATTN_OK;
}

static attn_status view_lists(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                              attn_dtype dtype, const struct index_params *params,
                              struct lists_view *view, attn_error *error) {
    const uint32_t packed = dtype == ATTN_F32 ? TENSOR_CHANNELS : 0;
    const struct tensor_rule rule = {TENSOR_OPTIONAL | TENSOR_OUTPUT | packed,
                                     DTYPE_BIT(dtype),
                                     3,
                                     {params->q.tokens, params->lists.length, ANY_EXTENT}};
    TRY(view_tokens(ctx, name, tensor, &rule, &view->rows, error));
    view->column_stride = tensor ? tensor->steps[2] : 0;
    view->columns = tensor ? (int32_t)tensor->desc.shape[2] : 0;
    if (view->columns > ATTN_MAX_KV_LEN)
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: has more than 2^30 columns", name);
    return ATTN_OK;
}

static attn_status view_results(const attn_ctx *ctx, const attn_index_args *given,
                                struct index_params *params, attn_error *error) {
    if (!given->selected && !given->scores)
        return fail(error, ATTN_INVALID_ARGUMENT, "indexing.selected: must be given, or scores");
    TRY(view_lists(ctx, "indexing.selected", given->selected, ATTN_I32, params, &params->selected,
                   error));
    TRY(view_lists(ctx, "indexing.scores", given->scores, ATTN_F32, params, &params->scores,
                   error));
    params->as_slots = given->flags & ATTN_INDEX_SLOTS;
    if (params->as_slots && (params->by_blocks || !given->selected))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "indexing.flags: ATTN_INDEX_SLOTS needs `selected`, and no block_size");
    const int64_t slots = (int64_t)params->cache.page_count * params->cache.page_size;
    if (params->as_slots && slots - 1 > INT32_MAX)
        return fail(error, ATTN_UNSUPPORTED,
                    "indexing.selected: cannot number the cache's %" PRId64 " slots", slots);
    return ATTN_OK;
}

static attn_status resolve_max_kv_len(const attn_index_args *given, struct index_params *params,
                                      attn_error *error) {
    const struct cache_view *cache = &params->cache;
    int64_t most = most_keys(params->heads, given->block_size);
    if (given->scores)
        most = min64(most, (int64_t)params->scores.columns * params->column_keys.length);
    TRY(check_range("indexing.max_kv_len", given->max_kv_len, 0, most, error));
    const int64_t listed =
        (int64_t)cache->page_size * (cache_is_paged(cache) ? cache->table_columns : 1);
    params->max_kv_len = (int32_t)min64(given->max_kv_len ? given->max_kv_len : most, listed);
    params->most_columns = ceil_div(params->max_kv_len, params->column_keys.length);
    return ATTN_OK;
}

static attn_status check_scratch(const attn_ctx *ctx, const attn_tensor *scratch,
                                 attn_error *error) {
    const struct tensor_rule rule = {
        TENSOR_OUTPUT | TENSOR_CHANNELS, DTYPE_BIT(ATTN_U8), 1, {ANY_LONG_EXTENT}};
    TRY(check_given("indexing.scratch", scratch, error));
    TRY(tensor_check(ctx, "indexing.scratch", scratch, &rule, error));
    if ((uintptr_t)tensor_base(scratch) % VECTOR_BYTES)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "indexing.scratch: must start on a 16-byte boundary");
    return ATTN_OK;
}

attn_status index_read(const attn_ctx *ctx, const attn_cache *cache,
                       const attn_index_args *indexing, struct index_params *params,
                       const attn_tensor **scratch, attn_error *error) {
    *params = (struct index_params){.fault = ctx->device_fault, .workers = ctx->target.workers};
    TRY(view_keys(ctx, cache, &params->cache, error));
    attn_index_args given;
    TRY(STRUCT_READ("indexing", indexing, &given, error));
    TRY(check_flags("indexing.flags", given.flags, 2 * ATTN_INDEX_SAME_BATCH - 1, error));
    params->keeps_plan = given.flags & ATTN_INDEX_SAME_BATCH;
    TRY(view_queries(ctx, &given, params, error));
    TRY(view_requests(ctx, &given, params, error));
    TRY(view_visibility(ctx, &given, params, error));
    TRY(view_results(ctx, &given, params, error));
    TRY(resolve_max_kv_len(&given, params, error));
    TRY(check_scratch(ctx, given.scratch, error));
    *scratch = given.scratch;
    const struct operand operands[] = {
        {"indexing.selected", given.selected, OPERAND_WRITTEN},
        {"indexing.scores", given.scores, OPERAND_WRITTEN},
        {"indexing.scratch", given.scratch, OPERAND_WRITTEN},
        {"indexing.q_offsets", given.q_offsets, 0},
        {"indexing.kv_lens", given.kv_lens, 0},
        {"indexing.q", given.q, 0},
        {"indexing.weights", given.weights, 0},
        {"indexing.key_counts", given.key_counts, 0},
        {"indexing.key_ranges", given.key_ranges, 0},
    };
    return check_overlaps_with_cache(OPERANDS(operands), cache, CACHE_LOOKUP, error);
}

/* ---- A config ---- */

attn_status index_config_read(const attn_index_config *given, attn_index_config *config,
                              attn_error *error) {
    TRY(STRUCT_READ("config", given, config, error));
    config->k_dtype = config->k_dtype ? config->k_dtype : config->q_dtype;
    TRY(check_range("config.heads", config->heads, 1, ATTN_MAX_HEADS, error));
    TRY(check_range("config.dim", config->dim, 1, ATTN_MAX_HEAD_DIM, error));
    TRY(check_dtype("config.q_dtype", config->q_dtype, SCORED_DTYPES, error));
    TRY(check_dtype("config.k_dtype", config->k_dtype, SCORED_DTYPES, error));
    TRY(check_range("config.block_size", config->block_size, 0, ATTN_MAX_KV_LEN, error));
    TRY(check_range("config.max_tokens", config->max_tokens, 0, ATTN_MAX_TOKENS, error));
    return check_range("config.max_kv_len", config->max_kv_len, 0,
                       most_keys(config->heads, config->block_size), error);
}
