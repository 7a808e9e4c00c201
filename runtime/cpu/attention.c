/* A run on the CPU: threads claim the work list's items, and then combine the split-KV rows. */
#include <string.h>

#include "contract/formats/element.h"
#include "contract/items.h"
#include "contract/loads.h"
#include "cpu/cpu.h"
#include "cpu/isa.h"

/* The rough time to combine one channel of one split. It decides only the number of threads. */
static const double merge_channel_ns = 0.2;

struct run {
    const struct run_params *params;
    const struct isa *isa;
    float *workspaces;
    atomic_llong *claimed; /* [QUEUE_KINDS] ticket counters */
};

static float *workspace_of(const struct run *run, int32_t seat) {
    const struct cache_view *cache = &run->params->cache;
    return run->workspaces + seat * workspace_floats(key_dim(cache), value_dim(cache));
}

static void empty_queue(const struct run *run, enum queue_kind kind, int32_t seat) {
    const struct run_params *params = run->params;
    for (;;) {
        const long long ticket = atomic_fetch_add(&run->claimed[kind], 1);
        if (ticket >= params->list.header->queues[kind].tickets)
            return;
        const struct work_item item =
            work_ticket_item(&params->shape, &params->list, kind, (int32_t)ticket);
        run->isa->attend(params, &item, workspace_of(run, seat));
    }
}

static void work(const void *job, int32_t worker, int32_t seat) {
    const struct run *run = job;
    const bool decodes = worker < run->params->list.header->queues[QUEUE_DECODE].workers;
    empty_queue(run, decodes ? QUEUE_DECODE : QUEUE_PREFILL, seat);
    empty_queue(run, decodes ? QUEUE_PREFILL : QUEUE_DECODE, seat);
}

static void merge(const void *job, int32_t index, int32_t seat) {
    const struct run *run = job;
    run->isa->merge(run->params, &run->params->list.merges[index], workspace_of(run, seat));
}

/* The time that one thread would take over all items, by the schedule's cost model. */
static double work_ns(const struct run_params *params) {
    double ns = 0;
    for (int32_t kind = 0; kind < QUEUE_KINDS; kind++) {
        const struct queue_shape *queue = &params->shape.queues[kind];
        for (int32_t i = 0; i < params->list.header->queues[kind].entries; i++) {
            const struct work_entry *entry = &params->list.entries[kind][i];
            const struct request_load load =
                load_of(&params->shape, entry, params->list.header->tokens);
            /* The model prices whole tiles, but the kernel computes only the rows in use. */
            const int32_t rows = min32(entry->lengths.q_len * params->shape.group, queue->rows);
            const double fill = kind == QUEUE_PREFILL ? (double)rows / queue->rows : 1;
            ns += fill * load.keys * queue->worker_key_ns + (double)load.items * queue->item_ns;
        }
    }
    return ns;
}

/* Fills the output and LSE of every token from `first` on with constants. */
static void fill_rows(const struct run_results *results, int32_t first, float out, float lse) {
    const size_t row_bytes = (size_t)results->dim * attn_dtype_size(results->out.dtype);
    float row[ATTN_MAX_HEAD_DIM] = {0};
    for (int32_t channel = 0; channel < results->dim; channel++)
        element_store((char *)row, results->out.dtype, channel, out);
    for (int32_t token = first; token < results->out.tokens; token++)
        for (int32_t head = 0; head < results->heads; head++)
            memcpy(token_at(&results->out, token, head), row, row_bytes);
    for (int32_t token = first; token < results->lse.tokens; token++)
        for (int32_t head = 0; head < results->heads; head++)
            *(float *)token_at(&results->lse, token, head) = lse;
}

attn_status cpu_run(attn_plan *plan, const struct variant *variant, const struct run_params *params,
                    attn_stream stream, attn_error *error) {
    (void)variant, (void)stream, (void)error;
    const struct work_header *header = params->list.header;
    const struct run_results *results = &params->results;
    if (!run_is_ready(results, header, params->fault)) {
        fill_rows(results, 0, NAN, NAN);
        return ATTN_OK;
    }

    const struct cpu_context *context = plan->ctx->state;
    struct cpu_plan *own = plan->state;
    atomic_llong claimed[QUEUE_KINDS] = {0, 0};
    const struct run run = {params, context->isa, own->workspaces, claimed};
    const int64_t items =
        (int64_t)header->queues[QUEUE_DECODE].tickets + header->queues[QUEUE_PREFILL].tickets;
    pool_run(context->pool, work, &run, (int32_t)min64(items, params->shape.workers),
             work_ns(params));

    const double merge_ns = merge_channel_ns * header->most_splits * results->heads * results->dim;
    pool_run(context->pool, merge, &run, header->merges, header->merges * merge_ns);
    if (results->flags & ATTN_RUN_ZERO_PADDING)
        fill_rows(results, header->tokens, 0, -INFINITY);
    return ATTN_OK;
}
