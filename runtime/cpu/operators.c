#include "cpu/operators.h"

#include "cpu/cpu.h"

enum {
    MAX_TASKS = 256
};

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

void for_each_item(const attn_ctx *ctx, item_function *function, const void *params, int64_t items,
                   double item_ns) {
    const struct item_job job = {function, params, items, (items + MAX_TASKS - 1) / MAX_TASKS};
    pool_run(cpu_pool(ctx), run_items, &job, (int32_t)min64(items, MAX_TASKS),
             (double)items * item_ns);
}

attn_status cpu_operate(attn_ctx *ctx, attn_plan *plan, const struct op *op, const void *params,
                        attn_stream stream, attn_error *error) {
    (void)plan;
    (void)stream;
    (void)error;
    op->run_on_cpu(ctx, params);
    return ATTN_OK;
}
