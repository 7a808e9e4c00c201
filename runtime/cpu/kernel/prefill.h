/* The prefill loop, for many rows, which arithmetic limits. A vector's lanes hold rows, so the
 * softmax needs no reduction across lanes. QK and PV are then one routine, which broadcasts single
 * elements of K or V and needs neither transposed. A block of keys is converted to fp32 once, and
 * then serves each strip of rows in turn. */
#pragma once

#include "cpu/kernel/keys.h"

enum {
    STRIP_VECTORS = 3,
    STRIP_ROWS = STRIP_VECTORS * LANES,
    /* A product keeps PATCH x STRIP_VECTORS sums in registers. Rows are padded only to LANES. */
    PATCH = REGISTERS / 4 < LANES ? REGISTERS / 4 : LANES
};

static_assert(BLOCK_ROWS % STRIP_ROWS == 0, "the workspace holds whole strips");
static_assert(BLOCK_KEYS % PATCH == 0 && LANES % PATCH == 0, "a padded block holds whole patches");

/* A strip: the up to STRIP_ROWS rows that one step takes. Lanes past the last row have a query of
 * zeros, and are never stored. */
struct strip {
    vec max[STRIP_VECTORS];
    vec sum[STRIP_VECTORS];
    float *queries; /* [qk_dim, STRIP_ROWS] */
    float *outputs; /* [v_dim, STRIP_ROWS] */
    int32_t first_row;
    int32_t rows;
    struct key_range keys;     /* the keys that any of its rows sees */
    struct key_range unmasked; /* the keys whose scores can skip job_adjust_scores */
};

/* An implementation of QK and PV, on vectors or on AMX, with its own layout of Q, K and V. */
struct products {
    void (*load_queries)(const struct job *job, const struct strip *strip);
    void (*load_block)(const struct job *job, const struct block *block);
    /* QK, softmax and PV for `keys`, which begin at row `first` of the loaded block. */
    void (*step)(const struct job *job, struct strip *strip, struct key_range keys, int32_t first);
    int32_t alignment; /* `first` must be a multiple of this */
};

/* Element (i, j) is at[i * down + j * across]. */
struct matrix {
    const float *at;
    ptrdiff_t down;
    ptrdiff_t across;
};

/* to[PATCH, rows] = to * rescale + left[PATCH, depth] x right[depth, rows]. If `rescale` is NULL,
 * `to` is overwritten. */
INLINE void patch_multiply(int vectors, struct matrix left, const float *right, int32_t depth,
                           const vec *rescale, float *to) {
    vec sums[PATCH][STRIP_VECTORS] = {0};
    for (ptrdiff_t j = 0; j < depth; j++) {
        vec lanes[STRIP_VECTORS];
        for (ptrdiff_t v = 0; v < vectors; v++)
            lanes[v] = vec_load(right + j * STRIP_ROWS + v * LANES);
        for (int i = 0; i < PATCH; i++) {
            const vec element = vec_all(left.at[i * left.down + j * left.across]);
            for (int v = 0; v < vectors; v++)
                sums[i][v] = vec_fma(element, lanes[v], sums[i][v]);
        }
    }
    for (ptrdiff_t i = 0; i < PATCH; i++) {
        for (ptrdiff_t v = 0; v < vectors; v++) {
            float *at = to + i * STRIP_ROWS + v * LANES;
            vec_store(at, rescale ? vec_fma(vec_load(at), rescale[v], sums[i][v]) : sums[i][v]);
        }
    }
}

INLINE void strip_adjust_scores(const struct job *job, const struct strip *strip,
                                struct key_range keys, float *scores) {
    if (strip->unmasked.begin <= keys.begin && keys.end <= strip->unmasked.end)
        return;
    for (int32_t row = 0; row < strip->rows; row++)
        job_adjust_scores(job, strip->first_row + row, keys, scores + row, STRIP_ROWS);
}

/* The online softmax of a strip's scores for `count` keys, in place. `rescale` receives the factors
 * for the output accumulator. */
INLINE void strip_softmax(int vectors, struct strip *strip, float *scores, int32_t count,
                          vec *rescale) {
    vec most[STRIP_VECTORS];
    for (int v = 0; v < vectors; v++)
        most[v] = strip->max[v];
    for (ptrdiff_t key = 0; key < count; key++) {
        for (ptrdiff_t v = 0; v < vectors; v++)
            most[v] = vec_max(vec_load(scores + key * STRIP_ROWS + v * LANES), most[v]);
    }
    for (ptrdiff_t v = 0; v < vectors; v++) {
        const vec offset = softmax_offset(most[v]);
        vec sum = vec_all(0);
        for (ptrdiff_t key = 0; key < count; key++) {
            float *at = scores + key * STRIP_ROWS + v * LANES;
            const vec probs = vec_exp2(vec_load(at) - offset);
            vec_store(at, probs);
            sum += probs;
        }
        rescale[v] = vec_exp2(strip->max[v] - offset);
        strip->max[v] = most[v];
        strip->sum[v] = vec_fma(strip->sum[v], rescale[v], sum);
    }
}

INLINE void strip_step_as(int vectors, const struct job *job, struct strip *strip,
                          struct key_range keys, int32_t first) {
    const int32_t qk_dim = key_dim(&job->params->cache);
    const int32_t v_dim = value_dim(&job->params->cache);
    const int32_t count = keys.end - keys.begin;
    float *scores = job->space.scores; /* [count, STRIP_ROWS] */
    for (ptrdiff_t key = 0; key < count; key += PATCH) {
        const struct matrix k = {job->space.keys + (first + key) * row_pitch(qk_dim),
                                 row_pitch(qk_dim), 1};
        patch_multiply(vectors, k, strip->queries, qk_dim, NULL, scores + key * STRIP_ROWS);
    }
    strip_adjust_scores(job, strip, keys, scores);
    vec rescale[STRIP_VECTORS];
    strip_softmax(vectors, strip, scores, count, rescale);
    for (ptrdiff_t channel = 0; channel < v_dim; channel += PATCH) {
        const struct matrix v = {job->space.values + first * row_pitch(v_dim) + channel, 1,
                                 row_pitch(v_dim)};
        patch_multiply(vectors, v, scores, count, rescale, strip->outputs + channel * STRIP_ROWS);
    }
}

static void strip_step(const struct job *job, struct strip *strip, struct key_range keys,
                       int32_t first) {
    if (strip->rows > 2 * LANES)
        strip_step_as(3, job, strip, keys, first);
    else if (strip->rows > LANES)
        strip_step_as(2, job, strip, keys, first);
    else
        strip_step_as(1, job, strip, keys, first);
}

static void strip_load_queries(const struct job *job, const struct strip *strip) {
    const int32_t qk_dim = key_dim(&job->params->cache);
    if (strip->rows < STRIP_ROWS)
        memset(strip->queries, 0, (size_t)qk_dim * STRIP_ROWS * sizeof(float));
    float *query = job->space.keys; /* borrowed, since no block is loaded yet */
    for (int32_t row = 0; row < strip->rows; row++) {
        job_load_query(job, strip->first_row + row, query);
        for (ptrdiff_t channel = 0; channel < qk_dim; channel++)
            strip->queries[channel * STRIP_ROWS + row] = query[channel];
    }
}

static void block_decode(const struct job *job, const struct block *block) {
    const int32_t count = block->keys.end - block->keys.begin;
    rows_decode(job, block, false, round_up(count, PATCH));
    rows_decode(job, block, true, count);
}

static void strip_find_keys(const struct job *job, struct strip *strip) {
    const struct run_params *params = job->params;
    struct work_item own = job->item;
    strip->keys = own.keys;
    if (!keys_are_renumbered(&params->shape)) {
        const struct key_span span = item_span(&params->shape, &own, strip->first_row, strip->rows);
        strip->keys = span.any;
        own.common = span.all;
    }
    strip->unmasked =
        params->soft_cap == 0 ? item_uniform_keys(params, &own) : (struct key_range){0, 0};
}

static void strip_start(const struct job *job, int32_t first_row, struct strip *strip) {
    const int32_t qk_dim = key_dim(&job->params->cache);
    const int32_t v_dim = value_dim(&job->params->cache);
    strip->first_row = first_row;
    strip->rows = min32(STRIP_ROWS, job->item.rows - first_row);
    strip_find_keys(job, strip);
    strip->queries = job->space.queries + first_row * row_pitch(qk_dim);
    strip->outputs = job->space.outputs + first_row * row_pitch(v_dim);
    for (int v = 0; v < STRIP_VECTORS; v++) {
        strip->max[v] = vec_all(-INFINITY);
        strip->sum[v] = vec_all(0);
    }
    memset(strip->outputs, 0, (size_t)round_up(v_dim, LANES) * STRIP_ROWS * sizeof(float));
}

static void strip_finish(const struct job *job, const struct strip *strip) {
    float *output = job->space.values; /* borrowed, since the last block is done */
    for (int32_t row = 0; row < strip->rows; row++) {
        for (ptrdiff_t channel = 0; channel < value_dim(&job->params->cache); channel++)
            output[channel] = strip->outputs[channel * STRIP_ROWS + row];
        const struct softmax_state state = {strip->max[row / LANES][row % LANES],
                                            strip->sum[row / LANES][row % LANES]};
        job_finish_row(job, strip->first_row + row, state, output);
    }
}

/* For at most BLOCK_ROWS rows. */
INLINE void prefill_attend_with(const struct products *products, struct job *job) {
    const int32_t count = ceil_div(job->item.rows, STRIP_ROWS);
    struct strip strips[BLOCK_ROWS / STRIP_ROWS];
    for (int32_t i = 0; i < count; i++) {
        strip_start(job, i * STRIP_ROWS, &strips[i]);
        products->load_queries(job, &strips[i]);
    }

    struct block block;
    for (int32_t key = job->item.keys.begin; key < job->item.keys.end; key += BLOCK_KEYS) {
        block_find(job, key, &block);
        products->load_block(job, &block);
        for (struct strip *strip = strips; strip < strips + count; strip++) {
            const int32_t unseen = max32(0, strip->keys.begin - key);
            const int32_t first = unseen - unseen % products->alignment;
            const struct key_range keys = {key + first, min32(block.keys.end, strip->keys.end)};
            if (keys.begin < keys.end)
                products->step(job, strip, keys, first);
        }
    }

    for (int32_t i = 0; i < count; i++)
        strip_finish(job, &strips[i]);
}

static void prefill_attend(struct job *job) {
    static const struct products products = {strip_load_queries, block_decode, strip_step, PATCH};
    prefill_attend_with(&products, job);
}
