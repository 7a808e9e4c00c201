#include "step.h"

#include "plans.h"
#include "status.h"

/* A model's layers repeat their lengths. If those are numbers, only the first needs a schedule. */
static attn_status schedule(const struct call *call, struct kept_plan *kept, attn_error *error) {
    const attn_batch batch = {.struct_size = sizeof batch,
                              .requests = call->config.max_requests,
                              .q_len = call->q_len,
                              .kv_len = call->kv_len,
                              .q_offsets = call->tensors[ROLE_Q_OFFSETS],
                              .kv_lens = call->tensors[ROLE_KV_LENS],
                              .key_ranges = call->tensors[ROLE_KEY_RANGES]};
    const bool fixed = batch.q_len && !batch.kv_lens && !batch.key_ranges;
    if (fixed && kept->q_len == batch.q_len && kept->kv_len == batch.kv_len)
        return ATTN_OK;
    kept->q_len = fixed ? batch.q_len : 0;
    kept->kv_len = batch.kv_len;
    return attn_plan_schedule(kept->plan, &batch, call->place.stream, error);
}

static attn_cache cache_of(const struct call *call) {
    attn_tensor *const *tensors = call->tensors;
    const bool written = tensors[ROLE_NEW_K];
    return (attn_cache){.struct_size = sizeof(attn_cache),
                        .layout = tensors[ROLE_PAGES] ? ATTN_LAYOUT_TABLE : ATTN_LAYOUT_PADDED,
                        .k = tensors[written ? ROLE_K_AFTER : ROLE_K],
                        .v = tensors[written ? ROLE_V_AFTER : ROLE_V],
                        .pages = tensors[ROLE_PAGES],
                        .k_scale = call->k_scale,
                        .v_scale = call->v_scale};
}

/* XLA is asked to give a pool and its result the same memory, but may not where it slices them out
 * of larger arrays, as in a loop over layers. */
static attn_status copy_if_apart(const struct call *call, attn_ctx *ctx, enum role before,
                                 enum role after, attn_error *error) {
    attn_tensor_desc from = {.struct_size = sizeof from};
    attn_tensor_desc to = from;
    TRY(attn_tensor_describe(call->tensors[before], &from, error));
    TRY(attn_tensor_describe(call->tensors[after], &to, error));
    if (from.address == to.address)
        return ATTN_OK;
    return attn_tensor_copy(ctx, call->tensors[before], call->tensors[after], call->place.stream,
                            error);
}

static attn_status store(const struct call *call, const struct kept_plan *kept,
                         const attn_cache *cache, attn_error *error) {
    const attn_plan_slots_args slots = {.struct_size = sizeof slots,
                                        .slots = call->tensors[ROLE_SLOTS]};
    const attn_kv_write_args write = {.struct_size = sizeof write,
                                      .k = call->tensors[ROLE_NEW_K],
                                      .v = call->tensors[ROLE_NEW_V],
                                      .slots = slots.slots};
    TRY(copy_if_apart(call, kept->ctx, ROLE_K, ROLE_K_AFTER, error));
    TRY(copy_if_apart(call, kept->ctx, ROLE_V, ROLE_V_AFTER, error));
    TRY(attn_plan_slots(kept->plan, cache, &slots, call->place.stream, error));
    return attn_kv_write(kept->ctx, cache, &write, call->place.stream, error);
}

static attn_status queue_work(const struct call *call, struct kept_plan *kept, attn_error *error) {
    attn_tensor *const *tensors = call->tensors;
    const attn_cache cache = cache_of(call);
    const attn_args args = {.struct_size = sizeof args,
                            .flags = call->run_flags,
                            .q = tensors[ROLE_Q],
                            .out = tensors[ROLE_OUT],
                            .lse = tensors[ROLE_LSE],
                            .scratch = kept->has_own_scratch ? NULL : tensors[ROLE_SCRATCH],
                            .scale = call->scale,
                            .soft_cap = call->soft_cap,
                            .sinks = tensors[ROLE_SINKS],
                            .alibi_slopes = tensors[ROLE_ALIBI_SLOPES],
                            .mask = tensors[ROLE_MASK],
                            .mask_offsets = tensors[ROLE_MASK_OFFSETS],
                            .q_scales = tensors[ROLE_Q_SCALES]};
    TRY(schedule(call, kept, error));
    if (tensors[ROLE_NEW_K])
        TRY(store(call, kept, &cache, error));
    return attn_plan_run(kept->plan, &cache, &args, call->place.stream, error);
}

/* Never waits, so on a GPU it finds only the faults of work that has finished. */
static attn_status find_fault(const struct kept_plan *kept, attn_error *error) {
    TRY(attn_plan_status(kept->plan, error));
    return kept->config.page_size ? plans_collect_faults(kept->ctx, error) : ATTN_OK;
}

/* The layers that are still queued have the same bad batch. Their faults are dropped, so that they
 * do not fail a later, good step. */
static void drop_queued_faults(const struct kept_plan *kept) {
    attn_stream_sync(kept->ctx, kept->place.stream, NULL);
    attn_plan_status(kept->plan, NULL);
    if (kept->config.page_size)
        plans_collect_faults(kept->ctx, NULL);
}

attn_status step_run(const struct call *call, attn_error *error) {
    struct kept_plan kept;
    TRY(plans_take(call, &kept, error));
    attn_status status = queue_work(call, &kept, error);
    if (status == ATTN_OK)
        status = find_fault(&kept, error);
    if (status == ATTN_OK)
        return plans_give_back(&kept, error);
    if (status == ATTN_DEVICE_FAULT)
        drop_queued_faults(&kept);
    kept.q_len = 0; /* after a failure, the schedule cannot be trusted */
    plans_give_back(&kept, NULL);
    return status;
}
