/* From an attn_batch to the parameters of the schedule. */
#include <inttypes.h>

#include "api/context.h"
#include "core/choice_memory.h"
#include "core/config.h"
#include "core/error.h"
#include "core/structs.h"
#include "core/views.h"

static attn_status check_announced_fields(const attn_config *config, const attn_batch *batch,
                                          attn_error *error) {
    TRY(check_announced(config, ATTN_INPUT_POSITIONS, "batch.positions", batch->positions, error));
    TRY(check_announced(config, ATTN_INPUT_KEY_RANGES, "batch.key_ranges", batch->key_ranges,
                        error));
    return check_announced(config, ATTN_INPUT_PREFIXES, "batch.prefixes", batch->prefixes, error);
}

/* A batch can give its query and KV lengths in several forms, and must use only one of each. */
static attn_status check_forms(const attn_config *config, const attn_batch *batch,
                               attn_error *error) {
    const attn_status invalid = ATTN_INVALID_ARGUMENT;
    if (batch->q_offsets && batch->q_len)
        return fail(error, invalid, "batch.q_len: must be 0 if q_offsets is given");
    if (batch->kv_lens && batch->kv_offsets)
        return fail(error, invalid, "batch.kv_offsets: must be NULL if kv_lens is given");
    if ((batch->kv_lens || batch->kv_offsets) && batch->kv_len)
        return fail(error, invalid, "batch.kv_len: must be 0 if kv_lens or kv_offsets is given");
    if (batch->last_page_len && !batch->kv_offsets)
        return fail(error, invalid, "batch.last_page_len: needs kv_offsets, counted in pages");
    if (batch->last_page_len && !config->page_size)
        return fail(error, invalid, "batch.last_page_len: needs config.page_size above 0");
    return ATTN_OK;
}

/* Makes views of the per-request lists, and finds the number of requests, on which they must
 * agree. */
static attn_status view_lists(const attn_plan *plan, const attn_batch *batch,
                              struct schedule_params *params, attn_error *error) {
    const struct {
        const char *name;
        const attn_tensor *tensor;
        struct index_view *view;
        int32_t extra; /* its entries beyond one for each request */
    } lists[] = {
        {"batch.q_offsets", batch->q_offsets, &params->q_offsets, 1},
        {"batch.kv_lens", batch->kv_lens, &params->kv_lens, 0},
        {"batch.kv_offsets", batch->kv_offsets, &params->kv_offsets, 1},
        {"batch.last_page_len", batch->last_page_len, &params->last_page_len, 0},
    };
    const bool counted = batch->requests || batch->flags & ATTN_BATCH_LITERAL_REQUESTS;
    const char *counted_by = counted ? "batch.requests" : NULL;
    params->requests = batch->requests;
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        if (!lists[i].tensor)
            continue;
        TRY(view_indices(plan->ctx, lists[i].name, lists[i].tensor, ANY_EXTENT, 0, lists[i].view,
                         error));
        const int32_t described = lists[i].view->count - lists[i].extra;
        if (described < 0)
            return fail(error, ATTN_INVALID_ARGUMENT,
                        "%s: is empty; it needs one entry more than there are requests",
                        lists[i].name);
        if (!counted_by) {
            counted_by = lists[i].name;
            params->requests = described;
        }
        if (counted ? described < batch->requests : described != params->requests)
            return fail(error, ATTN_INVALID_ARGUMENT, "%s: describes %d requests, and %s gives %d",
                        lists[i].name, described, counted_by, params->requests);
    }
    if (params->requests > plan->config.max_requests)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: gives %d requests, and config.max_requests is %d", counted_by,
                    params->requests, plan->config.max_requests);
    return ATTN_OK;
}

/* Views an optional [rows, count] tensor as one list for each column. */
static attn_status view_columns(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                                int32_t count, struct index_view *views, attn_error *error) {
    const struct tensor_rule rule = {TENSOR_OPTIONAL, INDEX_DTYPES, 2, {ANY_EXTENT, count}};
    TRY(tensor_check(ctx, name, tensor, &rule, error));
    for (int32_t column = 0; tensor && column < count; column++)
        views[column] = (struct index_view){.base = tensor_base(tensor) + column * tensor->steps[1],
                                            .stride = tensor->steps[0],
                                            .count = (int32_t)tensor->desc.shape[0],
                                            .dtype = tensor->desc.dtype};
    return ATTN_OK;
}

static attn_status view_options(const attn_ctx *ctx, const attn_batch *batch,
                                struct schedule_params *params, attn_error *error) {
    TRY(view_indices(ctx, "batch.live_requests", batch->live_requests, 1, TENSOR_OPTIONAL,
                     &params->live_requests, error));
    TRY(view_indices(ctx, "batch.positions", batch->positions, ANY_EXTENT, TENSOR_OPTIONAL,
                     &params->positions, error));
    TRY(view_columns(ctx, "batch.key_ranges", batch->key_ranges, 2, params->key_ranges, error));
    TRY(view_columns(ctx, "batch.prefixes", batch->prefixes, 3, params->prefixes, error));
    if (params->prefixes[0].count > ATTN_MAX_PREFIXES)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "batch.prefixes: has %d rows, and the limit is %d", params->prefixes[0].count,
                    ATTN_MAX_PREFIXES);
    return ATTN_OK;
}

static attn_status check_uniform_queries(const struct schedule_params *params, attn_error *error) {
    const int64_t tokens = (int64_t)params->requests * params->q_len;
    if (params->q_len > params->max_q_len)
        return fail(error, ATTN_INVALID_ARGUMENT, "batch.q_len: is %d, and config.max_q_len is %d",
                    params->q_len, params->max_q_len);
    if (tokens > params->max_tokens)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "batch.q_len: gives %" PRId64 " tokens in all, and config.max_tokens is %d",
                    tokens, params->max_tokens);
    return ATTN_OK;
}

static attn_status make_params(const attn_plan *plan, const attn_batch *given,
                               struct schedule_params *params, attn_error *error) {
    const attn_config *config = &plan->config;
    attn_batch batch;
    TRY(STRUCT_READ("batch", given, &batch, error));
    TRY(check_flags("batch.flags", batch.flags, ATTN_BATCH_LITERAL_REQUESTS, error));
    TRY(check_flags("batch.reserved", batch.reserved, 0, error));
    TRY(check_range("batch.requests", batch.requests, 0, INT32_MAX, error));
    TRY(check_range("batch.q_len", batch.q_len, 0, INT32_MAX, error));
    TRY(check_range("batch.kv_len", batch.kv_len, 0, ATTN_MAX_KV_LEN, error));
    TRY(check_announced_fields(config, &batch, error));
    TRY(check_forms(config, &batch, error));
    *params = (struct schedule_params){
        .shape = plan->choice.shape,
        .list = choice_work_list(&plan->choice, plan->memory, 0),
        .fault = plan->device_fault,
        .q_len = batch.q_len,
        .kv_len = batch.kv_len,
        .page_size = config->page_size,
        .max_tokens = config->max_tokens,
        .max_q_len = config->max_q_len,
        .masks_tail =
            config->inputs & (ATTN_INPUT_MASK | ATTN_INPUT_BIAS) || plan->choice.shape.tree,
    };
    TRY(view_lists(plan, &batch, params, error));
    TRY(view_options(plan->ctx, &batch, params, error));
    return check_uniform_queries(params, error);
}

attn_status attn_plan_schedule(attn_plan *plan, const attn_batch *batch, attn_stream stream,
                               attn_error *error) {
    struct schedule_params params;
    TRY(check_given("plan", plan, error));
    TRY(check_stream(plan->ctx, stream, error));
    TRY(make_params(plan, batch, &params, error));
    const int32_t rounds = choice_rounds(&plan->choice, params.requests);
    for (;;) {
        TRY(plan->ctx->backend->schedule(plan, &params, stream, ERROR_OR_SPARE(error)));
        if (++params.round == rounds)
            return ATTN_OK;
        params.list = choice_work_list(&plan->choice, plan->memory, params.round);
        params.fault = NULL; /* the first round has already reported any fault */
    }
}
