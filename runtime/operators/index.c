/* attn_index and attn_index_query: scratch, rounds, the choice of kernels, and their launches. */
#include "operators/index.h"

#include <stdio.h>

#include "core/architecture.h"
#include "core/choice.h"
#include "core/config.h"
#include "operators/operator.h"
#include "operators/top_k.h"

enum index_kernel {
    KERNEL_PLAN,
    KERNEL_SELECT,
    KERNEL_PLAIN
};

/* ---- Scratch ----
 *
 * It holds the totals, then for each query of a round a tile and a record, and then their scores,
 * unless the caller has a tensor for those. */

enum {
    MOST_SCRATCH_BYTES = 192 << 20,
    MOST_ROUND_TOKENS = 16384, /* since one block plans a round */
    RECORD_BYTES = 80          /* for each query */
};

static_assert(sizeof(struct index_tile) + sizeof(struct index_query) <= RECORD_BYTES &&
                  RECORD_BYTES % VECTOR_BYTES == 0,
              "scores must start on a vector");

static int64_t list_bytes(int32_t columns) {
    return (int64_t)ceil_div(columns, VECTOR_BYTES / sizeof(float)) * VECTOR_BYTES;
}

static int64_t query_bytes(int32_t lists, int32_t columns) {
    return RECORD_BYTES + lists * list_bytes(columns);
}

/* The queries in each of the fewest equal rounds that `bytes` allows, or 0 if it holds none. */
static int32_t round_tokens(int32_t tokens, int64_t each, int64_t bytes) {
    const int64_t room = bytes - (int64_t)sizeof(struct index_totals);
    const int32_t most = (int32_t)min64(room / each, MOST_ROUND_TOKENS);
    return most > 0 && tokens > 0 ? ceil_div(tokens, ceil_div(tokens, most)) : 0;
}

static int32_t most_columns(const struct index_params *params) {
    return ceil_div(params->max_kv_len, params->column_keys.length);
}

static attn_status divide_scratch(const attn_tensor *scratch, struct index_params *params,
                                  attn_error *error) {
    const int32_t lists = params->lists.length;
    const int32_t columns = params->scores.rows.dtype ? 0 : most_columns(params);
    const int64_t each = query_bytes(lists, columns);
    params->tokens = round_tokens(params->q.tokens, each, scratch->elements);
    if (params->tokens == 0)
        return fail(
            error, ATTN_INVALID_ARGUMENT,
            "indexing.scratch: has %" PRId64 " bytes, and one query on %d keys needs %" PRId64,
            scratch->elements, params->max_kv_len, each + (int64_t)sizeof(struct index_totals));
    params->totals = (struct index_totals *)tensor_base(scratch);
    params->tiles = (struct index_tile *)(params->totals + 1);
    params->queries = (struct index_query *)(params->tiles + params->tokens);
    if (!params->scores.rows.dtype)
        params->scores.rows = (struct token_view){.base = (char *)params->tiles +
                                                          (int64_t)params->tokens * RECORD_BYTES,
                                                  .token_stride = lists * list_bytes(columns),
                                                  .head_stride = list_bytes(columns)};
    return ATTN_OK;
}

/* ---- Launches ---- */

static void plan_round(const attn_target *target, bool is_sm90, const struct index_params *params,
                       struct op_launch *launches) {
    const int64_t lists = (int64_t)params->tokens * params->lists.length;
    launches[0] = launch_blocks(KERNEL_PLAN, 1, INDEX_PLAN_THREADS);
    launches[1] = launch_over(KERNEL_PLAIN, max64(1, lists * most_columns(params)));
    if (params->selected.columns)
        launches[2] = select_launch(target, is_sm90, KERNEL_SELECT, lists, most_columns(params));
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    plan_round(target, false, data, launches);
}

static void plan_sm90_launches(const attn_target *target, const void *data,
                               struct op_launch *launches) {
    plan_round(target, true, data, launches);
}

const struct op index_op = {
    .run_on_cpu = index_on_cpu,
    .plan_launches = plan_launches,
    .plan_sm90_launches = plan_sm90_launches,
    .kernels =
        {
            [KERNEL_PLAN] = {.name = "attn_index_plan"},
            [KERNEL_SELECT] = {.name = "attn_index_select"},
            [KERNEL_PLAIN] = {.name = "attn_index_score_plain"},
        },
};

/* ---- The calls ---- */

attn_status attn_index(attn_ctx *ctx, const attn_cache *cache, const attn_index_args *indexing,
                       attn_stream stream, attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    struct index_params params;
    const attn_tensor *scratch;
    TRY(index_read(ctx, cache, indexing, &params, &scratch, error));
    if (params.q.tokens == 0)
        return ATTN_OK;
    TRY(divide_scratch(scratch, &params, error));
    const struct token_view scores = params.scores.rows;
    for (; params.first_token < params.q.tokens; params.first_token += params.tokens) {
        params.tokens = min32(params.tokens, params.q.tokens - params.first_token);
        if (scores.dtype)
            params.scores.rows.base = token_at(&scores, params.first_token, 0);
        TRY(operate(ctx, &index_op, &params, stream, error));
    }
    return ATTN_OK;
}

static uint64_t scratch_bytes(const attn_index_config *config) {
    const int64_t each = query_bytes(config->block_size ? config->heads : 1,
                                     ceil_div(config->max_kv_len, max32(1, config->block_size)));
    const int32_t tokens = round_tokens(config->max_tokens, each, MOST_SCRATCH_BYTES);
    return sizeof(struct index_totals) + (uint64_t)(max32(1, tokens) * each);
}

attn_status attn_index_query(const attn_target *target, const attn_index_config *config,
                             attn_support *support, attn_error *error) {
    attn_target device;
    attn_index_config layer;
    TRY(target_read(target, &device, error));
    TRY(index_config_read(config, &layer, error));
    if (!variant_at(device.arch, 0))
        return fail(error, ATTN_UNSUPPORTED, "target.arch: this build has no kernels for sm%u",
                    device.arch);
    if (!support)
        return ATTN_OK;
    attn_support found = {.tier = ATTN_TIER_PLAIN, .scratch_bytes = scratch_bytes(&layer)};
    snprintf(found.kernel, sizeof found.kernel, "%s",
             device.arch == ATTN_ARCH_CPU ? "attn_index_cpu" : index_op.kernels[KERNEL_PLAIN].name);
    return STRUCT_WRITE("support", support, &found, error);
}
