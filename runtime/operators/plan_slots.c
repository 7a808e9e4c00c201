/* attn_plan_slots. */
#include "operators/plan_slots.h"

#include "core/cache.h"
#include "core/choice_memory.h"
#include "operators/operator.h"
#include "operators/pools.h"

static void run_on_cpu(const attn_ctx *ctx, const void *data) {
    (void)ctx;
    const struct slots_params *params = data;
    const int32_t tokens = slots_tokens(params);
    for (int32_t row = 0; row < params->most_rows; row++)
        slots_row(params, tokens, row);
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    (void)target;
    const struct slots_params *params = data;
    launches[0] = launch_over(0, max32(1, params->most_rows));
}

const struct op plan_slots_op = {
    .run_on_cpu = run_on_cpu,
    .plan_launches = plan_launches,
    .kernels = {{.name = "attn_plan_slots_kernel"}},
};

/* ---- Arguments ---- */

static attn_status view_slots_output(const attn_ctx *ctx, const char *name,
                                     enum fault_cause if_short, const attn_tensor *tensor,
                                     struct index_view *view, struct slots_params *params,
                                     attn_error *error) {
    TRY(view_indices(ctx, name, tensor, ANY_EXTENT, TENSOR_OPTIONAL | TENSOR_OUTPUT, view, error));
    if (tensor && view->count < params->fewest_rows) {
        params->fewest_rows = view->count;
        params->shortest = if_short;
    }
    params->most_rows = max32(params->most_rows, view->count);
    return ATTN_OK;
}

attn_status attn_plan_slots(attn_plan *plan, const attn_cache *cache,
                            const attn_plan_slots_args *slots, attn_stream stream,
                            attn_error *error) {
    TRY(check_given("plan", plan, error));
    attn_ctx *ctx = plan->ctx;
    TRY(check_stream(ctx, stream, error));
    attn_plan_slots_args given;
    TRY(STRUCT_READ("slots", slots, &given, error));
    TRY(check_flags("slots.reserved", given.reserved, 0, error));

    struct slots_params params = {.list = choice_work_list(&plan->choice, plan->memory, 0),
                                  .fault = plan->device_fault,
                                  .fewest_rows = INT32_MAX};
    TRY(view_slots_output(ctx, "slots.slots", CAUSE_SHORT_SLOTS, given.slots, &params.slots,
                          &params, error));
    TRY(view_slots_output(ctx, "slots.positions", CAUSE_SHORT_SLOT_POSITIONS, given.positions,
                          &params.positions, &params, error));
    TRY(view_slots_output(ctx, "slots.requests", CAUSE_SHORT_SLOT_REQUESTS, given.requests,
                          &params.requests, &params, error));
    if (cache || given.slots)
        TRY(view_plan_cache(plan, cache, CACHE_LOOKUP, &params.cache, error));
    TRY(check_slots_fit("slots.slots", &params.slots, &params.cache, error));
    const struct operand operands[] = {
        {"slots.slots", given.slots, OPERAND_WRITTEN},
        {"slots.positions", given.positions, OPERAND_WRITTEN},
        {"slots.requests", given.requests, OPERAND_WRITTEN},
    };
    TRY(cache ? check_overlaps_with_cache(OPERANDS(operands), cache, CACHE_LOOKUP, error)
              : check_overlaps(OPERANDS(operands), error));
    return ctx->backend->operate(ctx, plan, &plan_slots_op, &params, stream, ERROR_OR_SPARE(error));
}
