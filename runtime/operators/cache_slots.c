/* attn_cache_slots. */
#include "contract/ops/cache_slots.h"

#include "core/cache.h"
#include "operators/operator.h"
#include "operators/pools.h"

static void run_on_cpu(const attn_ctx *ctx, const void *data) {
    (void)ctx;
    const struct places_params *params = data;
    for (int32_t token = 0; token < params->slots.count; token++)
        index_store(&params->slots, token, slot_of_token(params, token));
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    (void)target;
    const struct places_params *params = data;
    launches[0] = launch_over(0, params->slots.count);
}

const struct op cache_slots_op = {
    .run_on_cpu = run_on_cpu,
    .plan_launches = plan_launches,
    .kernels = {{.name = "attn_cache_slots_kernel"}},
};

/* ---- Arguments ---- */

attn_status attn_cache_slots(attn_ctx *ctx, const attn_cache *cache,
                             const attn_cache_slots_args *places, attn_stream stream,
                             attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    struct places_params params = {.fault = ctx->device_fault};
    TRY(view_cache(ctx, "cache", cache, CACHE_LOOKUP | CACHE_GROUPS, &params.cache, error));
    if (params.cache.layout == ATTN_LAYOUT_RAGGED && !params.cache.starts.dtype)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "cache.starts: must be given, since no batch says where requests begin");
    attn_cache_slots_args given;
    TRY(STRUCT_READ("places", places, &given, error));
    TRY(check_flags("places.reserved", given.reserved, 0, error));

    TRY(view_indices(ctx, "places.requests", given.requests, ANY_EXTENT, 0, &params.requests,
                     error));
    const int32_t tokens = params.requests.count;
    TRY(view_indices(ctx, "places.positions", given.positions, tokens, 0, &params.positions,
                     error));
    TRY(view_indices(ctx, "places.slots", given.slots, tokens, TENSOR_OUTPUT, &params.slots,
                     error));
    TRY(check_slots_fit("places.slots", &params.slots, &params.cache, error));
    const struct operand operands[] = {
        {"places.slots", given.slots, OPERAND_WRITTEN | OPERAND_IN_PLACE},
        {"places.requests", given.requests, OPERAND_IN_PLACE},
        {"places.positions", given.positions, OPERAND_IN_PLACE},
    };
    TRY(check_overlaps_with_cache(OPERANDS(operands), cache, CACHE_LOOKUP, error));
    return operate(ctx, &cache_slots_op, &params, stream, error);
}
