#include "worker.h"

#include <string.h>

enum {
    MOST_TENSORS = 8 /* q, out, lse, sinks, k, v, and either a bias or cells and key ranges */
};

/* One run of a plan. After an error, the steps that build it do no harm, so the worker's status is
 * checked only before the run. */
struct call {
    struct worker *worker;
    const struct op *op;
    const struct piece *piece;
    int64_t first_head; /* of q */
    attn_config config;
    attn_batch batch;
    attn_cache cache;
    attn_args args;
    attn_tensor *tensors[MOST_TENSORS];
    int tensor_count;
    struct key_range ranges[PIECE_ROWS];
};

static const attn_tensor *view(struct call *call, attn_dtype dtype, const void *data,
                               attn_tensor_desc desc) {
    attn_tensor **tensor = &call->tensors[call->tensor_count++];
    desc.struct_size = sizeof desc;
    desc.dtype = dtype;
    desc.address = (uintptr_t)data;
    if (call->worker->status == ATTN_OK)
        call->worker->status = attn_tensor_create(&desc, tensor, &call->worker->error);
    return *tensor;
}

/* In libattn's elements, which in a quantised tensor are bytes. */
static int64_t stride(const struct ggml_tensor *tensor, int axis) {
    return tensor->nb[axis] / attn_dtype_size(dtype_of(tensor));
}

static int64_t row_elements(const struct ggml_tensor *tensor) {
    return ggml_row_size(tensor->type, tensor->ne[CHANNELS]) / attn_dtype_size(dtype_of(tensor));
}

/* A mask may have fewer streams and heads than q, and then repeats. */
static const void *row_at(const struct ggml_tensor *tensor, int64_t stream, int64_t head,
                          int64_t token) {
    return (const char *)tensor->data + stream % tensor->ne[STREAMS] * tensor->nb[STREAMS] +
           head % tensor->ne[HEADS] * tensor->nb[HEADS] + token * tensor->nb[TOKENS];
}

/* Views q, k or v as [tokens, heads, channels], from the row at `data` on. */
static const attn_tensor *rows(struct call *call, const struct ggml_tensor *tensor,
                               const void *data, int64_t tokens, int64_t heads) {
    const attn_tensor_desc desc = {
        .rank = 3,
        .shape = {tokens, heads, row_elements(tensor)},
        .strides = {stride(tensor, TOKENS), stride(tensor, HEADS), 1},
    };
    return view(call, dtype_of(tensor), data, desc);
}

static void describe_queries(struct call *call) {
    const struct op *op = call->op;
    const struct piece *piece = call->piece;
    const void *data = row_at(op->q, piece->stream, call->first_head, piece->first_query);
    call->args.q = rows(call, op->q, data, piece->queries, call->config.q_heads);
    call->args.flags = ATTN_RUN_LITERAL_SCALE;
    call->args.scale = op->scale;
    call->args.soft_cap = op->soft_cap;
    /* A sink joins the denominator once, however many slices there are. */
    if (op->sinks && piece->slice == 0)
        call->args.sinks = view(call, ATTN_F32, (const float *)op->sinks->data + call->first_head,
                                (attn_tensor_desc){.rank = 1, .shape = {call->config.q_heads}});
    else
        call->config.inputs &= ~ATTN_INPUT_SINKS;
}

static void describe_results(struct call *call, const struct split *split) {
    const struct op *op = call->op;
    const struct piece *piece = call->piece;
    const int64_t heads = op->q->ne[HEADS];
    const int64_t dim = op->v->ne[CHANNELS];
    float *out = op_output(op, piece->stream, piece->first_query) + call->first_head * dim;
    if (piece->slices > 1) {
        out = split_partial(split, op, piece, piece->slice);
        call->args.lse = view(call, ATTN_F32, out + piece->queries * heads * dim,
                              (attn_tensor_desc){.rank = 2, .shape = {piece->queries, heads}});
    }
    const attn_tensor_desc desc = {
        .rank = 3,
        .shape = {piece->queries, call->config.q_heads, dim},
        .strides = {heads * dim, dim, 1},
    };
    call->args.out = view(call, ATTN_F32, out, desc);
}

static void describe_consecutive_cells(struct call *call, int64_t first_cell) {
    const struct op *op = call->op;
    const struct piece *piece = call->piece;
    const void *k = row_at(op->k, piece->stream, piece->first_kv_head, first_cell);
    const void *v = row_at(op->v, piece->stream, piece->first_kv_head, first_cell);
    call->cache.layout = ATTN_LAYOUT_RAGGED;
    call->cache.k = rows(call, op->k, k, piece->keys, piece->kv_heads);
    call->cache.v = rows(call, op->v, v, piece->keys, piece->kv_heads);
}

/* Views the piece's stream of k or v with each cell as a page of one token. */
static const attn_tensor *pool(struct call *call, const struct ggml_tensor *cache) {
    const struct piece *piece = call->piece;
    const attn_tensor_desc desc = {
        .rank = 4,
        .shape = {cache->ne[TOKENS], 1, piece->kv_heads, row_elements(cache)},
        .strides = {stride(cache, TOKENS), stride(cache, TOKENS), stride(cache, HEADS), 1},
    };
    return view(call, dtype_of(cache), row_at(cache, piece->stream, piece->first_kv_head, 0), desc);
}

static void describe_scattered_cells(struct call *call, const int32_t *cells) {
    const attn_tensor_desc table = {.rank = 2, .shape = {1, call->piece->keys}};
    call->config.page_size = 1;
    call->cache.layout = ATTN_LAYOUT_TABLE;
    call->cache.k = pool(call, call->op->k);
    call->cache.v = pool(call, call->op->v);
    call->cache.pages = view(call, ATTN_I32, cells, table);
}

static bool are_consecutive(const int32_t *cells, int32_t count) {
    int32_t differences = 0;
    for (int32_t i = 0; i < count; i++)
        differences |= (cells[i] - i) ^ cells[0];
    return differences == 0;
}

static void describe_listed_cells(struct call *call, const struct cell_lists *lists) {
    const struct piece *piece = call->piece;
    const int32_t *cells = lists->cells + lists->starts[piece->request] + piece->first_key;
    if (are_consecutive(cells, piece->keys))
        describe_consecutive_cells(call, piece->keys ? cells[0] : 0);
    else
        describe_scattered_cells(call, cells);
    if (piece->queries == 1) /* it sees all the piece's keys */
        return;

    const struct key_range *ranges =
        lists->ranges + piece->stream * lists->shape.queries + piece->first_query;
    for (int32_t i = 0; i < piece->queries; i++)
        call->ranges[i] = (struct key_range){ranges[i].begin - piece->first_key,
                                             ranges[i].end - piece->first_key};
    call->config.inputs |= ATTN_INPUT_KEY_RANGES;
    call->batch.key_ranges = view(call, ATTN_I32, call->ranges,
                                  (attn_tensor_desc){.rank = 2, .shape = {piece->queries, 2}});
}

static void describe_bias(struct call *call) {
    const struct ggml_tensor *mask = call->op->mask;
    const struct piece *piece = call->piece;
    const uint16_t *row = row_at(mask, piece->stream, call->first_head, piece->first_query);
    const attn_tensor_desc by_head = {
        .rank = 2,
        .shape = {call->config.q_heads, (int64_t)piece->queries * piece->keys},
        .strides = {mask->ne[HEADS] == 1 ? 0 : stride(mask, HEADS), 1},
    };
    call->config.inputs |= ATTN_INPUT_BIAS;
    call->args.mask = view(call, ATTN_F16, row + piece->first_key, by_head);
}

static attn_status find_plan(struct worker *worker, const attn_config *config, attn_plan **plan) {
    for (int i = 0; i < KEPT_PLANS; i++) {
        *plan = worker->plans[i].plan;
        if (*plan && memcmp(&worker->plans[i].config, config, sizeof *config) == 0)
            return ATTN_OK;
    }
    const attn_ctx_options options = {.struct_size = sizeof options, .workers = 1};
    attn_error *error = &worker->error;
    attn_status status = worker->ctx ? ATTN_OK : attn_ctx_create(&options, &worker->ctx, error);
    if (status == ATTN_OK)
        status = attn_plan_create(worker->ctx, config, plan, error);
    if (status != ATTN_OK)
        return status;
    attn_plan_destroy(worker->plans[worker->oldest_plan].plan);
    worker->plans[worker->oldest_plan].plan = *plan;
    worker->plans[worker->oldest_plan].config = *config;
    worker->oldest_plan = (worker->oldest_plan + 1) % KEPT_PLANS;
    return ATTN_OK;
}

static attn_status run(const struct call *call) {
    attn_error *error = &call->worker->error;
    attn_plan *plan = NULL;
    attn_status status = call->worker->status;
    if (status == ATTN_OK)
        status = find_plan(call->worker, &call->config, &plan);
    if (status == ATTN_OK)
        status = attn_plan_schedule(plan, &call->batch, 0, error);
    if (status == ATTN_OK)
        status = attn_plan_run(plan, &call->cache, &call->args, 0, error);
    return status == ATTN_OK ? attn_plan_status(plan, error) : status;
}

void worker_compute(struct worker *worker, const struct op *op, const struct cell_lists *lists,
                    const struct split *split, const struct piece *piece) {
    struct call call = {
        .worker = worker,
        .op = op,
        .piece = piece,
        .first_head = piece->first_kv_head * op_group(op),
        .config = op_config(op, piece->kv_heads),
        .batch = {.struct_size = sizeof(attn_batch),
                  .requests = 1,
                  .q_len = piece->queries,
                  .kv_len = piece->keys},
        .cache = {.struct_size = sizeof(attn_cache)},
        .args = {.struct_size = sizeof(attn_args)},
    };
    describe_queries(&call);
    describe_results(&call, split);
    if (lists) {
        describe_listed_cells(&call, lists);
    } else {
        describe_consecutive_cells(&call, piece->first_key);
        if (op->mask)
            describe_bias(&call);
    }
    worker->status = run(&call);
    for (int i = 0; i < call.tensor_count; i++)
        attn_tensor_destroy(call.tensors[i]);
}

void worker_clear(struct worker *worker) {
    for (int i = 0; i < KEPT_PLANS; i++)
        attn_plan_destroy(worker->plans[i].plan);
    attn_ctx_destroy(worker->ctx);
    *worker = (struct worker){0};
}
