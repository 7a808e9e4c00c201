/* The operators that make a step's metadata on the device: attn_plan_slots and
 * attn_batch_advance. */
#include <inttypes.h>

#include "api/context.h"
#include "core/cache.h"
#include "core/error.h"
#include "core/structs.h"
#include "core/views.h"

static attn_status view_slots_output(const attn_ctx *ctx, const char *name,
                                     const attn_tensor *tensor, struct index_view *view,
                                     struct slots_params *params, attn_error *error) {
    TRY(view_indices(ctx, name, tensor, ANY_EXTENT, TENSOR_OPTIONAL | TENSOR_OUTPUT, view, error));
    if (tensor) {
        params->fewest_rows = min32(params->fewest_rows, view->count);
        params->most_rows = max32(params->most_rows, view->count);
    }
    return ATTN_OK;
}

static attn_status check_slots_fit(const struct slots_params *params, attn_error *error) {
    const int64_t pool_slots = (int64_t)params->cache.page_count * params->cache.page_size;
    if (params->slots.dtype == ATTN_I32 && pool_slots - 1 > INT32_MAX)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "slots.slots: must be i64, since the cache has %" PRId64 " slots", pool_slots);
    return ATTN_OK;
}

attn_status attn_plan_slots(attn_plan *plan, const attn_cache *cache, const attn_slots *slots,
                            attn_stream stream, attn_error *error) {
    TRY(check_given("plan", plan, error));
    attn_ctx *ctx = plan->ctx;
    TRY(check_stream(ctx, stream, error));
    attn_slots given;
    TRY(STRUCT_READ("slots", slots, &given, error));
    TRY(check_flags("slots.reserved", given.reserved, 0, error));

    struct slots_params params = {
        .list = choice_work_list(&plan->choice, plan->config.max_requests, plan->memory),
        .fault = plan->device_fault,
        .fewest_rows = INT32_MAX};
    TRY(view_slots_output(ctx, "slots.slots", given.slots, &params.slots, &params, error));
    TRY(view_slots_output(ctx, "slots.positions", given.positions, &params.positions, &params,
                          error));
    TRY(view_slots_output(ctx, "slots.requests", given.requests, &params.requests, &params, error));
    if (cache || given.slots)
        TRY(view_plan_cache(plan, cache, &params.cache, error));
    TRY(check_slots_fit(&params, error));
    return ctx->backend->operate(ctx, plan, OPERATOR_PLAN_SLOTS, &params, stream,
                                 ERROR_OR_SPARE(error));
}

attn_status attn_batch_advance(attn_ctx *ctx, const attn_advance *advance, attn_stream stream,
                               attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    attn_advance given;
    TRY(STRUCT_READ("advance", advance, &given, error));
    TRY(check_range("advance.q_len", given.q_len, 0, ATTN_MAX_TOKENS, error));

    struct advance_params params = {.fault = ctx->device_fault, .q_len = max32(1, given.q_len)};
    TRY(view_indices(ctx, "advance.kv_lens", given.kv_lens, ANY_EXTENT, TENSOR_OUTPUT,
                     &params.kv_lens, error));
    const int32_t requests = params.kv_lens.count;
    if ((int64_t)requests * params.q_len >= INT32_MAX)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "advance.q_len: %d for each of %d requests makes too many tokens for an i32",
                    params.q_len, requests);
    TRY(view_indices(ctx, "advance.q_offsets", given.q_offsets, requests + 1,
                     TENSOR_OPTIONAL | TENSOR_OUTPUT, &params.q_offsets, error));
    TRY(view_indices(ctx, "advance.kv_limits", given.kv_limits, requests, TENSOR_OPTIONAL,
                     &params.kv_limits, error));
    TRY(view_indices(ctx, "advance.rejected", given.rejected, requests, TENSOR_OPTIONAL,
                     &params.rejected, error));
    return ctx->backend->operate(ctx, NULL, OPERATOR_BATCH_ADVANCE, &params, stream,
                                 ERROR_OR_SPARE(error));
}
