/* Allocating a trial's memory, and running it. */
#include "support/trial.h"

#include <math.h>

static bool has(const struct trial *trial, uint32_t option) {
    return trial->problem.options & option;
}

static int spare(const struct trial *trial, int count) {
    return has(trial, NO_SPARE) ? 0 : count;
}

int trial_pages_for(const struct trial *trial, int keys) {
    const int page_size = MAX(1, trial->problem.page_size);
    return (keys + page_size - 1) / page_size;
}

int64_t trial_mask_length(const struct trial *trial, struct lengths lengths) {
    const int64_t cells = (int64_t)lengths.q * (has(trial, MASK_TAIL) ? lengths.q : lengths.kv);
    return trial->problem.mask == ATTN_U8 ? (cells + 7) / 8 : cells;
}

/* The most that any batch needs. */
struct needs {
    int keys;
    int pages;
    int request_pages;
    int64_t mask;
};

static struct needs needs_of(const struct trial *trial) {
    struct needs most = {0};
    for (int b = 0; b < trial->batches.count; b++) {
        const struct batch *batch = &trial->batches.each[b];
        struct needs sum = {0};
        for (int r = 0; r < batch->requests; r++) {
            const int pages = trial_pages_for(trial, batch->lengths[r].kv);
            sum.keys += batch->lengths[r].kv;
            sum.pages += pages;
            sum.mask += trial_mask_length(trial, batch->lengths[r]);
            most.request_pages = MAX(most.request_pages, pages);
        }
        most.keys = MAX(most.keys, sum.keys);
        most.pages = MAX(most.pages, sum.pages);
        most.mask = MAX(most.mask, sum.mask);
    }
    return most;
}

static struct array vector_new(const struct trial *trial, attn_dtype dtype, int count) {
    return array_strided(dtype, AXES(count), AXES(has(trial, STRIDED_LISTS) ? 2 : 1), 0);
}

static struct array lengths_new(const struct trial *trial, int count) {
    return vector_new(trial, has(trial, I64_LISTS) ? ATTN_I64 : ATTN_I32, count);
}

static void open_batch(struct trial *trial) {
    const enum kv_form form = trial->problem.kv_form;
    if (!has(trial, Q_BY_VALUE))
        trial->q_offsets = lengths_new(trial, trial->requests + 1);
    if (form == KV_LENS)
        trial->kv_lens = lengths_new(trial, trial->requests);
    if (form == KV_OFFSETS || form == KV_LAST_PAGE)
        trial->kv_offsets = lengths_new(trial, trial->requests + 1);
    if (form == KV_LAST_PAGE)
        trial->last_page_len = lengths_new(trial, trial->requests);
    if (has(trial, LIVE_REQUESTS))
        trial->live_requests = lengths_new(trial, 1);
    trial->batch = (attn_batch){.struct_size = sizeof(attn_batch),
                                .q_offsets = trial->q_offsets.tensor,
                                .kv_lens = trial->kv_lens.tensor,
                                .kv_offsets = trial->kv_offsets.tensor,
                                .last_page_len = trial->last_page_len.tensor,
                                .live_requests = trial->live_requests.tensor};
}

/* Makes the lists that find a request's keys, and sets the pool's pages and page size. */
static void open_lists(struct trial *trial, const struct needs *needs, struct pool_shape *pool) {
    const attn_layout layout = trial->problem.layout;
    const int rows = trial->requests + spare(trial, 1);
    const int columns = needs->request_pages + spare(trial, 2);
    /* load.c leaves one entry free before each request that is out of order. */
    const int entries = needs->pages + (has(trial, INDIRECT) ? trial->requests : 0);
    const int stride = has(trial, STRIDED_LISTS) ? 2 : 1;
    pool->pages = needs->pages + spare(trial, 3);
    pool->page_size = trial->problem.page_size;
    if (layout == ATTN_LAYOUT_TABLE) {
        const int row_stride = columns * stride + (has(trial, STRIDED_LISTS) ? 3 : 0);
        trial->pages = array_strided(ATTN_I32, AXES(rows, columns), AXES(row_stride, stride), 0);
    } else if (layout == ATTN_LAYOUT_CSR) {
        trial->pages = vector_new(trial, ATTN_I32, entries + spare(trial, 2));
    } else if (layout == ATTN_LAYOUT_PADDED) {
        pool->pages = rows;
        pool->page_size = columns;
    } else {
        pool->pages = 1;
        pool->page_size = entries + spare(trial, 2);
    }
    const bool by_row = layout == ATTN_LAYOUT_TABLE || layout == ATTN_LAYOUT_PADDED;
    if (has(trial, INDIRECT) || layout == ATTN_LAYOUT_CSR)
        *(by_row ? &trial->rows : &trial->starts) = lengths_new(trial, trial->requests);
}

/* Noise in i8 is made as large as in other types by the scale that comes with it. */
static float cache_scale(const struct trial *trial, attn_dtype dtype, float scale) {
    if (dtype != ATTN_I8 || trial->problem.fill)
        return scale;
    return (scale != 0 ? scale : 1) / I8_NOISE;
}

static void open_cache(struct trial *trial, const struct needs *needs) {
    const struct problem *p = &trial->problem;
    struct pool_shape shape = {.arrangement = p->pool,
                               .heads = p->kv_heads,
                               .k_dim = p->dim,
                               .v_dim = p->v_dim,
                               .k_dtype = p->k_dtype,
                               .v_dtype = p->v_dtype,
                               .gaps = has(trial, GAPS),
                               .shifted = has(trial, SHIFT_KV)};
    open_lists(trial, needs, &shape);
    trial->pool = pool_new(&shape);
    if (has(trial, SCALE_TENSORS | HEAD_SCALES)) {
        const int count = has(trial, HEAD_SCALES) ? p->kv_heads : 1;
        trial->k_scales = vector_new(trial, ATTN_F32, count);
        trial->v_scales = vector_new(trial, ATTN_F32, count);
    }
    attn_cache *cache = &trial->cache;
    *cache = pool_cache(&trial->pool, p->layout);
    cache->pages = trial->pages.tensor;
    cache->starts = trial->starts.tensor;
    cache->rows = trial->rows.tensor;
    cache->k_scale = cache_scale(trial, p->k_dtype, p->k_scale);
    cache->v_scale = cache_scale(trial, p->v_dtype, p->v_scale);
    cache->k_scales = trial->k_scales.tensor;
    cache->v_scales = trial->v_scales.tensor;
}

static void open_rows(struct trial *trial) {
    const struct problem *p = &trial->problem;
    const int64_t tokens = trial->batches.tokens + spare(trial, 3);
    const int64_t heads = p->q_heads;
    const int64_t q_pitch = row_pitch(p->dtype, p->dim, has(trial, GAPS));
    const int64_t out_pitch = row_pitch(p->out_dtype, p->v_dim, has(trial, GAPS));
    /* In rows of channels. */
    const struct axes step = has(trial, HEAD_MAJOR) ? AXES(1, tokens) : AXES(heads, 1);
    const struct axes q_step = has(trial, FUSED_QKV) ? AXES(heads + 2L * p->kv_heads, 1) : step;
    trial->q =
        array_strided(p->dtype, AXES(tokens, heads, p->dim),
                      AXES(q_step.at[0] * q_pitch, q_step.at[1] * q_pitch, 1), has(trial, SHIFT_Q));
    trial->out = array_strided(p->out_dtype, AXES(tokens, heads, p->v_dim),
                               AXES(step.at[0] * out_pitch, step.at[1] * out_pitch, 1),
                               has(trial, SHIFT_OUT));
    if (!has(trial, NO_LSE))
        trial->lse = array_strided(ATTN_F32, AXES(tokens, heads), step, 0);
}

static void open_args(struct trial *trial, const struct needs *needs) {
    const struct problem *p = &trial->problem;
    open_rows(trial);
    if (has(trial, CALLER_SCRATCH))
        trial->scratch = array_new(ATTN_U8, AXES((int64_t)trial->support.scratch_bytes));
    if (has(trial, SINKS))
        trial->sinks = vector_new(trial, ATTN_F32, p->q_heads);
    if (has(trial, ALIBI))
        trial->slopes = vector_new(trial, ATTN_F32, p->q_heads);
    if (p->mask) {
        trial->mask = has(trial, MASK_BY_HEAD)
                          ? array_strided(p->mask, AXES(p->q_heads, needs->mask),
                                          AXES(needs->mask + spare(trial, 3), 1), 0)
                          : array_new(p->mask, AXES(needs->mask));
    }
    if (p->mask && trial->requests > 1)
        trial->mask_offsets = lengths_new(trial, trial->requests);
    trial->args = (attn_args){.struct_size = sizeof(attn_args),
                              .flags = (has(trial, BASE2) ? ATTN_LSE_BASE2 : 0) |
                                       (has(trial, ZERO_PADDING) ? ATTN_ZERO_PADDING : 0),
                              .q = trial->q.tensor,
                              .out = trial->out.tensor,
                              .lse = trial->lse.tensor,
                              .scratch = trial->scratch.tensor,
                              .scale = p->scale,
                              .out_scale = p->out_scale,
                              .soft_cap = p->soft_cap,
                              .sinks = trial->sinks.tensor,
                              .alibi_slopes = trial->slopes.tensor,
                              .mask = trial->mask.tensor,
                              .mask_offsets = trial->mask_offsets.tensor};
}

static void draw_by_head(struct trial *trial, const struct array *array, double low, double high) {
    for (int head = 0; head < array->shape.at[0]; head++)
        PUT(random_between(&trial->random, low, high), array, head);
}

static void open_reference(struct trial *trial, const struct needs *needs) {
    const struct problem *p = &trial->problem;
    struct reference_layer *layer = &trial->layer;
    layer->scale = p->scale != 0 ? p->scale : 1 / sqrt(p->dim);
    layer->out_scale = p->out_scale != 0 ? p->out_scale : 1;
    layer->soft_cap = p->soft_cap;
    layer->mask_dtype = p->mask;
    if (has(trial, MASK_BY_HEAD))
        layer->mask_head_bytes = trial->mask.strides.at[0] * number_size(p->mask);

    const size_t keys = (size_t)needs->keys * p->kv_heads;
    trial->reference = scope_alloc(sizeof *trial->reference * trial->requests);
    trial->packed_q = scope_alloc(array_row_bytes(&trial->q) * p->q_heads * trial->batches.tokens);
    trial->packed_k = scope_alloc(array_row_bytes(&trial->pool.k) * keys);
    trial->packed_v = scope_alloc(array_row_bytes(&trial->pool.v) * keys);
}

struct trial *trial_open(const struct problem *problem) {
    struct trial *trial = scope_alloc(sizeof *trial);
    *trial = (struct trial){.problem = problem_resolve(problem),
                            .batches = problem_batches(problem),
                            .description = problem_describe(problem),
                            .support.struct_size = sizeof trial->support,
                            .layer.config = problem_config(problem)};
    set_subject("opening \"%s\" %s", problem->batches, trial->description);
    trial->random = trial->problem.seed;
    trial->requests = trial->batches.requests + (has(trial, LIVE_REQUESTS) ? spare(trial, 2) : 0);
    trial->ctx = harness_context(
        problem->workers, has(trial, NO_DEPENDENT_LAUNCH) ? ATTN_CTX_NO_DEPENDENT_LAUNCH : 0);

    attn_target target = {.struct_size = sizeof target};
    CALL(attn_ctx_target, trial->ctx, &target);
    CALL(attn_query, &target, &trial->layer.config, &trial->support);
    trial->plan = plan_new(trial->ctx, &trial->layer.config);

    const struct needs needs = needs_of(trial);
    open_batch(trial);
    open_cache(trial, &needs);
    open_args(trial, &needs);
    open_reference(trial, &needs);
    draw_by_head(trial, &trial->k_scales, 0.5, 1.5);
    draw_by_head(trial, &trial->v_scales, 0.5, 1.5);
    draw_by_head(trial, &trial->sinks, -1, 6);
    draw_by_head(trial, &trial->slopes, 0.002, 0.06);
    CALL(attn_plan_inspect, trial->plan, &trial->cache, &trial->args, &trial->support);
    return trial;
}

void trial_each_input(const struct trial *trial,
                      void (*action)(const struct buffer *, const char *name)) {
#define INPUT(name)                                                                                \
    {                                                                                              \
        trial->name.buffer, #name                                                                  \
    }
    const struct {
        const struct buffer *buffer;
        const char *name;
    } inputs[] = {INPUT(q_offsets),     INPUT(kv_lens),  INPUT(kv_offsets),  INPUT(last_page_len),
                  INPUT(live_requests), INPUT(pages),    INPUT(starts),      INPUT(rows),
                  INPUT(k_scales),      INPUT(v_scales), INPUT(q),           INPUT(sinks),
                  INPUT(slopes),        INPUT(mask),     INPUT(mask_offsets)};
#undef INPUT
    for (int i = 0; i < COUNT(inputs); i++)
        if (inputs[i].buffer)
            action(inputs[i].buffer, inputs[i].name);
}

void trial_clear(const struct trial *trial) {
    const struct buffer *outputs[] = {trial->out.buffer, trial->lse.buffer, trial->scratch.buffer};
    for (int i = 0; i < COUNT(outputs); i++) {
        if (outputs[i]) {
            buffer_poison(outputs[i]);
            buffer_upload(outputs[i]);
        }
    }
}

void trial_launch(const struct trial *trial, attn_stream stream) {
    CALL(attn_plan_schedule, trial->plan, &trial->batch, stream);
    CALL(attn_plan_run, trial->plan, &trial->cache, &trial->args, stream);
}

uint64_t trial_check(struct trial *trial, int batch) {
    trial_load(trial, batch);
    trial_launch(trial, harness.stream);
    return trial_verify(trial);
}
