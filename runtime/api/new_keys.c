#include "api/new_keys.h"

#include "core/error.h"
#include "operators/plan_slots.h"

enum {
    CHUNK_BYTES = 16
};

/* The cache's own rows are aligned, or the run would have got the fallback. */
static bool kernel_writes(const struct variant *variant, const struct cache_write *write) {
    const uint64_t bits =
        row_address_bits(&write->params.k.from) | row_address_bits(&write->params.v.from);
    return variant->features & ATTN_INPUT_NEW_KV && write_only_copies(write) &&
           bits % CHUNK_BYTES == 0;
}

attn_status new_keys_prepare(const attn_plan *plan, const attn_cache *cache, const attn_args *args,
                             const struct variant *variant, struct run_params *params,
                             struct new_keys *keys, attn_error *error) {
    keys->go_first = false;
    if (!args->new_k && args->new_v)
        return fail(error, ATTN_INVALID_ARGUMENT, "args.new_v: needs args.new_k");
    if (!args->new_k)
        return ATTN_OK;
    TRY(view_run_write(plan->ctx, cache, args, params->q.tokens, &keys->write, error));
    if (kernel_writes(variant, &keys->write)) {
        params->new_k = keys->write.params.k.from;
        params->new_v = keys->write.params.v.from;
    } else {
        keys->go_first = true;
    }
    return ATTN_OK;
}

/* A batch with more tokens than the run's tensors have rows gets no slots, so writes nothing. */
attn_status new_keys_write(attn_plan *plan, const struct run_params *params, struct new_keys *keys,
                           attn_stream stream, attn_error *error) {
    attn_ctx *ctx = plan->ctx;
    const struct index_view slots = {.base = plan->memory + plan->choice.state.slots,
                                     .stride = sizeof(int64_t),
                                     .count =
                                         min32(params->results.tokens, plan->config.max_tokens),
                                     .dtype = ATTN_I64};
    const struct slots_params finding = {.list = params->list,
                                         .fault = params->fault,
                                         .cache = params->cache,
                                         .slots = slots,
                                         .fewest_rows = slots.count,
                                         .most_rows = slots.count,
                                         .shortest = params->results.shortest};
    TRY(ctx->backend->operate(ctx, plan, &plan_slots_op, &finding, stream, ERROR_OR_SPARE(error)));
    keys->write.params.slots.ids = slots;
    keys->write.params.fault = params->fault;
    return launch_write(ctx, &keys->write, stream, error);
}
