/* trial_open: the plan, and memory that fits every batch of a problem. */
#include <math.h>
#include <stdlib.h>

#include "support/trial.h"

static bool has(const struct trial *trial, uint32_t option) {
    return trial->problem.options & option;
}

static int spare(const struct trial *trial, int count) {
    return has(trial, NO_SPARE) ? 0 : count;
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

/* [rows, columns] of the same kind. */
static struct array tuples_new(const struct trial *trial, int rows, int columns) {
    return array_strided(has(trial, I64_LISTS) ? ATTN_I64 : ATTN_I32, AXES(rows, columns),
                         has(trial, STRIDED_LISTS) ? AXES(1, rows + 1) : AXES(columns, 1), 0);
}

static int token_rows(const struct trial *trial) {
    return trial->batches.tokens + spare(trial, 3);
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
    if (trial->problem.positions)
        trial->positions = lengths_new(trial, token_rows(trial));
    if (has(trial, KEY_RANGES))
        trial->key_ranges = tuples_new(trial, token_rows(trial), 2);
    if (trial->batches.groups)
        trial->prefixes = tuples_new(trial, trial->batches.groups + spare(trial, 1), 3);
    trial->batch = (attn_batch){.struct_size = sizeof(attn_batch),
                                .q_offsets = trial->q_offsets.tensor,
                                .kv_lens = trial->kv_lens.tensor,
                                .kv_offsets = trial->kv_offsets.tensor,
                                .last_page_len = trial->last_page_len.tensor,
                                .live_requests = trial->live_requests.tensor,
                                .positions = trial->positions.tensor,
                                .key_ranges = trial->key_ranges.tensor,
                                .prefixes = trial->prefixes.tensor};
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
    if (trial->starts.tensor && !has(trial, NO_SPARE))
        trial->ends = lengths_new(trial, trial->requests);
}

double noise_scale(attn_dtype dtype) {
    if (dtype == ATTN_U4X2 || dtype == ATTN_E2M1X2)
        return 1.0 / 4;
    return dtype == ATTN_I8 ? 1.0 / I8_NOISE : 1;
}

/* The scale of K or V as a whole. Scales by token include noise_scale already. */
static float cache_scale(const struct trial *trial, attn_dtype dtype, float scale,
                         const struct array *scales) {
    if (noise_scale(dtype) == 1 || trial->problem.fill || scales->shape.rank > 1)
        return scale;
    return (scale != 0 ? scale : 1) * (float)noise_scale(dtype);
}

/* The strides of a row of `pitch` elements for each slot and head, in the pool's order. */
static struct axes slot_strides(const struct trial *trial, int64_t pitch) {
    const struct array *k = &trial->pool.k;
    const int64_t slots = k->shape.at[1];
    const int64_t heads = k->shape.at[2];
    return k->strides.at[2] > k->strides.at[1]
               ? AXES(slots * heads * pitch, pitch, slots * pitch, 1)
               : AXES(slots * heads * pitch, heads * pitch, pitch, 1);
}

static void open_token_scales(const struct trial *trial, struct array *scales,
                              struct array *zeros) {
    const attn_dtype dtype = trial->problem.token_scales;
    const bool paired = trial->problem.zeros == ZEROS_INTERLEAVED;
    struct axes shape = trial->pool.k.shape;
    shape.at[3] = paired ? 2 : 1;
    struct axes strides = slot_strides(trial, shape.at[3]);
    const size_t bytes = extent_bytes(dtype, shape, strides);
    shape.rank = strides.rank = 3;
    shape.at[3] = strides.at[3] = 0;
    *scales = array_view(buffer_new(bytes), 0, dtype, shape, strides);
    if (paired)
        *zeros = array_view(scales->buffer, bytes ? number_size(dtype) : 0, dtype, shape, strides);
    else if (trial->problem.zeros)
        *zeros = array_strided(dtype, shape, strides, 0);
}

/* Each row's scales start on a word. With STRIDED_LISTS they have gaps. */
static struct array group_scales_new(const struct trial *trial, const struct array *codes) {
    const struct problem *p = &trial->problem;
    const int64_t step = has(trial, STRIDED_LISTS) ? 2 : 1;
    struct axes shape = codes->shape;
    shape.at[3] = row_channels(codes->dtype, (int)shape.at[3]) / p->scale_group;
    struct axes strides = slot_strides(trial, (shape.at[3] * step + 3) / 4 * 4);
    strides.at[3] = step;
    return array_strided(p->token_scales, shape, strides, 0);
}

static void open_slot_scales(const struct trial *trial, const struct array *codes,
                             struct array *scales, struct array *zeros) {
    if (trial->problem.scale_group)
        *scales = group_scales_new(trial, codes);
    else
        open_token_scales(trial, scales, zeros);
}

static void open_scales(struct trial *trial) {
    const struct problem *p = &trial->problem;
    const size_t k_bits = row_size(p->k_dtype, GGML_BLOCK);
    const size_t v_bits = row_size(p->v_dtype, GGML_BLOCK);
    if (p->token_scales && k_bits <= v_bits)
        open_slot_scales(trial, &trial->pool.k, &trial->k_scales, &trial->k_zeros);
    if (p->pool == POOL_V_IN_K) {
        trial->v_scales = trial->k_scales;
        trial->v_zeros = trial->k_zeros;
    } else if (p->token_scales && v_bits <= k_bits) {
        open_slot_scales(trial, &trial->pool.v, &trial->v_scales, &trial->v_zeros);
    }
    struct array *const sides[] = {&trial->k_scales, &trial->v_scales};
    for (int i = 0; has(trial, SCALE_TENSORS | HEAD_SCALES) && i < COUNT(sides); i++)
        if (!sides[i]->tensor)
            *sides[i] = vector_new(trial, ATTN_F32, has(trial, HEAD_SCALES) ? p->kv_heads : 1);
}

static void open_k_tail(struct trial *trial) {
    const attn_dtype own = trial->problem.tail_dtype;
    const attn_dtype dtype = own ? own : trial->problem.k_dtype;
    const int elements = row_elements(dtype, trial->problem.k_tail);
    struct axes shape = trial->pool.k.shape;
    shape.at[3] = elements;
    trial->k_tail = array_strided(
        dtype, shape, slot_strides(trial, row_pitch(dtype, elements, has(trial, GAPS))), 0);
}

/* A tensor indexed by page and slot, as the problem's layout takes it: a ragged cache is its first
 * page. */
static const attn_tensor *in_layout(const struct trial *trial, const struct array *array) {
    const bool ragged = trial->problem.layout == ATTN_LAYOUT_RAGGED && array->shape.rank > 1;
    return ragged ? array_index(array, 0).tensor : array->tensor;
}

static void open_cache(struct trial *trial, const struct needs *needs) {
    const struct problem *p = &trial->problem;
    const bool shares_tail = p->tail_dtype && p->pool == POOL_V_IN_K && p->v_dim == p->dim;
    struct pool_shape shape = {
        .arrangement = p->pool,
        .heads = p->kv_heads,
        .k_dim = row_elements(p->k_dtype, p->dim - p->k_tail),
        .v_dim = row_elements(p->v_dtype, p->v_dim - (shares_tail ? p->k_tail : 0)),
        .k_dtype = p->k_dtype,
        .v_dtype = p->v_dtype,
        .gaps = has(trial, GAPS),
        .shifted = has(trial, SHIFT_KV)};
    open_lists(trial, needs, &shape);
    trial->pool = pool_new(&shape);
    open_scales(trial);
    if (p->k_tail)
        open_k_tail(trial);
    if (shares_tail)
        trial->v_tail = trial->k_tail;
    attn_cache *cache = &trial->cache;
    *cache = pool_cache(&trial->pool, p->layout);
    cache->pages = p->selects_slots ? NULL : trial->pages.tensor;
    cache->starts = trial->starts.tensor;
    cache->ends = trial->ends.tensor;
    cache->rows = trial->rows.tensor;
    cache->k_scale = cache_scale(trial, p->k_dtype, p->k_scale, &trial->k_scales);
    cache->v_scale = cache_scale(trial, p->v_dtype, p->v_scale, &trial->v_scales);
    cache->k_scales = in_layout(trial, &trial->k_scales);
    cache->v_scales = in_layout(trial, &trial->v_scales);
    cache->k_zeros = in_layout(trial, &trial->k_zeros);
    cache->v_zeros = in_layout(trial, &trial->v_zeros);
    cache->k_tail = in_layout(trial, &trial->k_tail);
    cache->v_tail = in_layout(trial, &trial->v_tail);
}

/* [tokens, q_heads, dim], where `step` counts rows of channels. */
static struct array rows_new(const struct trial *trial, attn_dtype dtype, int dim, struct axes step,
                             bool shifted) {
    const int64_t pitch = row_pitch(dtype, dim, has(trial, GAPS));
    return array_strided(dtype, AXES(token_rows(trial), trial->problem.q_heads, dim),
                         AXES(step.at[0] * pitch, step.at[1] * pitch, 1), shifted);
}

static void open_rows(struct trial *trial) {
    const struct problem *p = &trial->problem;
    const int64_t tokens = token_rows(trial);
    const int64_t heads = p->q_heads;
    const struct axes step = has(trial, HEAD_MAJOR) ? AXES(1, tokens) : AXES(heads, 1);
    const struct axes q_step = has(trial, FUSED_QKV) ? AXES(heads + 2L * p->kv_heads, 1) : step;
    trial->q = rows_new(trial, p->dtype, p->dim - p->q_tail, q_step, has(trial, SHIFT_Q));
    if (p->q_tail)
        trial->q_tail = rows_new(trial, p->dtype, p->q_tail, AXES(heads, 1), false);
    trial->out = rows_new(trial, p->out_dtype, p->v_dim, step, has(trial, SHIFT_OUT));
    if (!has(trial, NO_LSE))
        trial->lse = array_strided(ATTN_F32, AXES(tokens, heads), step, 0);
}

static void open_selection(struct trial *trial) {
    const int64_t tokens = token_rows(trial);
    const int64_t heads = trial->problem.kv_heads;
    const int64_t budget = trial->problem.page_budget;
    const struct axes strides = has(trial, STRIDED_LISTS) ? AXES(2 * budget, 2 * budget * tokens, 2)
                                                          : AXES(heads * budget, budget, 1);
    trial->selected = array_strided(ATTN_I32, AXES(tokens, heads, budget), strides, 0);
}

/* Rows like those of `pool`, one for each token. */
static struct array new_rows_for(const struct trial *trial, const struct array *pool) {
    const int64_t heads = trial->problem.kv_heads;
    const int64_t pitch = row_pitch(pool->dtype, (int)pool->shape.at[3], has(trial, GAPS));
    return array_strided(pool->dtype, AXES(token_rows(trial), heads, pool->shape.at[3]),
                         AXES(heads * pitch, pitch, 1), 0);
}

static void open_args(struct trial *trial, const struct needs *needs) {
    const struct problem *p = &trial->problem;
    open_rows(trial);
    if (has(trial, CALLER_SCRATCH))
        trial->scratch = array_new(ATTN_U8, AXES((int64_t)trial->support.scratch_bytes));
    if (has(trial, SINKS))
        trial->sinks = vector_new(trial, p->sink_dtype ? p->sink_dtype : ATTN_F32, p->q_heads);
    if (has(trial, Q_SCALES))
        trial->q_scales = vector_new(trial, ATTN_F32, has(trial, SCALE_TENSORS) ? 1 : p->q_heads);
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
    if (p->rope)
        trial->frequencies = array_new(ATTN_F32, AXES(p->rope / 2));
    if (p->page_budget)
        open_selection(trial);
    if (p->new_keys == NEW_KEYS_MOVED)
        trial->new_k = new_rows_for(trial, &trial->pool.k);
    if (p->new_keys == NEW_KEYS_MOVED && p->pool != POOL_V_IN_K)
        trial->new_v = new_rows_for(trial, &trial->pool.v);
    trial->args = (attn_args){.struct_size = sizeof(attn_args),
                              .flags = p->run_flags | (has(trial, BASE2) ? ATTN_RUN_LSE_BASE2 : 0) |
                                       (has(trial, ZERO_PADDING) ? ATTN_RUN_ZERO_PADDING : 0),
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
                              .mask_offsets = trial->mask_offsets.tensor,
                              .q_tail = trial->q_tail.tensor,
                              .rope_frequencies = trial->frequencies.tensor,
                              .selected_pages = trial->selected.tensor,
                              .q_scales = trial->q_scales.tensor,
                              .new_k = trial->new_k.tensor,
                              .new_v = trial->new_v.tensor};
}

static void draw_by_head(struct trial *trial, const struct array *array, double low, double high) {
    for (int head = 0; array->shape.rank == 1 && head < array->shape.at[0]; head++)
        PUT(random_between(&trial->random, low, high), array, head);
}

static void open_reference(struct trial *trial, const struct needs *needs) {
    const struct problem *p = &trial->problem;
    struct reference_layer *layer = &trial->layer;
    layer->scale =
        p->scale != 0 || p->run_flags & ATTN_RUN_LITERAL_SCALE ? p->scale : 1 / sqrt(p->dim);
    layer->out_scale =
        p->out_scale != 0 || p->run_flags & ATTN_RUN_LITERAL_OUT_SCALE ? p->out_scale : 1;
    layer->soft_cap = p->soft_cap;
    layer->mask_dtype = p->mask;
    layer->run_flags = p->run_flags;
    layer->rope_width = p->rope;
    if (has(trial, MASK_BY_HEAD))
        layer->mask_head_bytes = trial->mask.strides.at[0] * number_size(p->mask);

    const size_t keys = (size_t)needs->keys * p->kv_heads;
    trial->reference = scope_alloc(sizeof *trial->reference * trial->requests);
    trial->packed_q = scope_alloc(row_size(p->dtype, p->dim) * p->q_heads * trial->batches.tokens);
    const bool f32 = layer->rows_are_f32 = problem_is_grouped(p);
    trial->packed_k = scope_alloc(row_size(f32 ? ATTN_F32 : p->k_dtype, p->dim) * keys);
    trial->packed_v = scope_alloc(row_size(f32 ? ATTN_F32 : p->v_dtype, p->v_dim) * keys);
    if (has(trial, INVARIANT)) {
        trial->history = scope_alloc(sizeof *trial->history);
        trial->history->count = 0;
    }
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
    problem_set_environment(problem);
    CALL(attn_query, &target, &trial->layer.config, &trial->support);
    trial->plan = plan_new(trial->ctx, &trial->layer.config);

    const struct needs needs = needs_of(trial);
    open_batch(trial);
    open_cache(trial, &needs);
    open_args(trial, &needs);
    open_reference(trial, &needs);
    draw_by_head(trial, &trial->k_scales, 0.5, 1.5);
    draw_by_head(trial, &trial->v_scales, 0.5, 1.5);
    draw_by_head(trial, &trial->q_scales, -1, 2);
    draw_by_head(trial, &trial->sinks, -1, 6);
    draw_by_head(trial, &trial->slopes, 0.002, 0.06);
    for (int pair = 0; pair < problem->rope / 2; pair++)
        PUT(pow(10000, -2.0 * pair / problem->rope), &trial->frequencies, pair);
    CALL(attn_plan_inspect, trial->plan, &trial->cache, &trial->args, &trial->support);
    return trial;
}
