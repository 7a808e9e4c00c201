/* The operators on the CPU: loops around the functions that their GPU kernels call. */
#include <string.h>

#include "cpu/cpu.h"
#include "ops/batch_advance.h"
#include "ops/kv_copy.h"
#include "ops/kv_write.h"
#include "ops/merge.h"
#include "ops/plan_slots.h"

/* Rough times on one thread, which decide only how many threads share a call. */
#define COPY_BYTE_NS 0.1
#define CONVERT_CHANNEL_NS 3.0

enum {
    MAX_TASKS = 256
};

typedef void item_function(const void *params, int64_t item);

struct item_job {
    item_function *function;
    const void *params;
    int64_t items;
    int64_t task_items;
};

static void run_items(const void *job, int32_t task, int32_t seat) {
    (void)seat;
    const struct item_job *items = job;
    const int64_t end = min64(items->items, (task + 1) * items->task_items);
    for (int64_t item = task * items->task_items; item < end; item++)
        items->function(items->params, item);
}

/* Calls `function` for items 0 to items - 1, which do not depend on each other. */
static void for_each_item(const attn_ctx *ctx, item_function *function, const void *params,
                          int64_t items, double item_ns) {
    const struct item_job job = {function, params, items, (items + MAX_TASKS - 1) / MAX_TASKS};
    pool_run(cpu_pool(ctx), run_items, &job, (int32_t)min64(items, MAX_TASKS),
             (double)items * item_ns);
}

static void write_rows(const struct write_side *side, int32_t heads, int32_t token,
                       struct kv_place place) {
    if (!side->pieces.per_token)
        return;
    for (int32_t head = 0; head < heads; head++) {
        const char *from = token_at(&side->from, token, head);
        char *to = pool_at(&side->to, place.page, place.slot, head);
        if (side->as_is) {
            memmove(to, from, (size_t)side->to.row_bytes);
            continue;
        }
        const float scale = pool_scale(&side->to, head);
        for (int32_t channel = 0; channel < side->to.dim; channel++)
            write_channel(side, from, to, channel, scale);
    }
}

static void write_token(const void *params, int64_t token) {
    const struct write_params *write = params;
    struct kv_place place;
    if (!write_place(write, (int32_t)token, &place))
        return;
    write_rows(&write->k, write->kv_heads, (int32_t)token, place);
    write_rows(&write->v, write->kv_heads, (int32_t)token, place);
}

static double write_row_ns(const struct write_side *side) {
    return side->as_is ? side->to.row_bytes * COPY_BYTE_NS : side->to.dim * CONVERT_CHANNEL_NS;
}

static void kv_write(const attn_ctx *ctx, const struct write_params *params) {
    for_each_item(ctx, write_token, params, params->slots.ids.count,
                  params->kv_heads * (write_row_ns(&params->k) + write_row_ns(&params->v)));
}

static void copy_rows(const struct copy_params *params, const struct copy_side *side,
                      struct kv_place from, struct kv_place to) {
    if (!side->pieces.per_token)
        return;
    for (int32_t slot = 0; slot < params->pair_slots; slot++)
        for (int32_t head = 0; head < params->kv_heads; head++)
            memmove(pool_at(&side->to, to.page, to.slot + slot, head),
                    pool_at(&side->from, from.page, from.slot + slot, head),
                    (size_t)side->to.row_bytes);
}

static void copy_pair(const void *params, int64_t pair) {
    const struct copy_params *copy = params;
    struct kv_place from;
    struct kv_place to;
    if (!copy_places(copy, (int32_t)pair, &from, &to))
        return;
    copy_rows(copy, &copy->k, from, to);
    copy_rows(copy, &copy->v, from, to);
}

static void kv_copy(const attn_ctx *ctx, const struct copy_params *params) {
    const double head_ns = (params->k.to.row_bytes + params->v.to.row_bytes) * COPY_BYTE_NS;
    for_each_item(ctx, copy_pair, params, params->sources.ids.count,
                  head_ns * params->kv_heads * params->pair_slots);
}

static void merge_one_row(const void *params, int64_t number) {
    const struct merge_params *merge = params;
    const struct merge_row row = merge_weigh(merge, number);
    for (int32_t first = 0; first < merge->dim; first += MERGE_CHANNELS)
        merge_channels(merge, &row, first, 1);
    merge_store_lse(merge, &row);
}

static void merge(const attn_ctx *ctx, const struct merge_params *params) {
    const double states = (double)params->inputs[0].count + params->inputs[1].count;
    for_each_item(ctx, merge_one_row, params, (int64_t)params->out.tokens * params->heads,
                  states * params->dim * CONVERT_CHANNEL_NS);
}

static void plan_slots(const struct slots_params *params) {
    const int32_t tokens = slots_tokens(params);
    for (int32_t row = 0; row < params->most_rows; row++)
        slots_row(params, tokens, row);
}

static void batch_advance(const struct advance_params *params) {
    int32_t tokens = 0;
    if (params->q_offsets.dtype)
        index_store(&params->q_offsets, 0, 0);
    for (int32_t request = 0; request < params->kv_lens.count; request++) {
        tokens += advance_request(params, request);
        if (params->q_offsets.dtype)
            index_store(&params->q_offsets, request + 1, tokens);
    }
}

attn_status cpu_operate(attn_ctx *ctx, attn_plan *plan, enum operator_id id, const void *params,
                        attn_stream stream, attn_error *error) {
    (void)plan;
    (void)stream;
    (void)error;
    switch (id) {
    case OPERATOR_KV_WRITE:
        kv_write(ctx, params);
        break;
    case OPERATOR_KV_COPY:
        kv_copy(ctx, params);
        break;
    case OPERATOR_MERGE:
        merge(ctx, params);
        break;
    case OPERATOR_PLAN_SLOTS:
        plan_slots(params);
        break;
    default:
        batch_advance(params);
    }
    return ATTN_OK;
}
