/* The decode loop, for a few rows, which memory bandwidth limits. A vector's lanes hold channels. K
 * and V are converted to fp32 in registers, four keys (a quad) at a time, and each quad serves
 * every row while it is in the L1 cache. */
#pragma once

#include "cpu/kernel/keys.h"

enum {
    DECODE_ROWS = 16,
    QUAD = 4,                 /* keys in registers at a time */
    QUAD_ROWS = REGISTERS / 8 /* query rows in registers at a time */
};

static_assert(2 * DECODE_ROWS <= BLOCK_ROWS, "the workspace holds two outputs for each row");

/* The operands of QK or of PV, other than K and V themselves. */
struct product {
    float *channels; /* [rows, pitch]: Q for QK, or the output accumulator for PV */
    float *scores;   /* [rows, BLOCK_KEYS]: S for QK, or P for PV */
    int32_t rows;
    int32_t dim; /* a multiple of LANES */
    ptrdiff_t pitch;
};

/* Four rows of K or V, from key `first` of the block. */
struct quad_keys {
    const char *rows[QUAD];
    const char *const *later; /* four later rows, to prefetch while these are in use */
    int32_t first;
};

/* Prefetches as many bytes of the later rows as one step over the channels reads. A steady trickle
 * keeps memory busy during the arithmetic, where a burst would stall the core. */
INLINE void quad_prefetch(attn_dtype dtype, const struct quad_keys *keys, size_t channel) {
    const size_t step = channel / LANES;
    const size_t bytes = dtype_bytes(dtype) * QUAD * LANES;
    for (size_t at = 0; at < bytes; at += LINE_BYTES)
        line_prefetch(keys->later[step % QUAD] + step / QUAD * bytes + at);
}

/* S[rows, 4] = Q[rows] K[4]^T, for `rows` rows from `row` on. */
INLINE void quad_qk(attn_dtype dtype, const struct product *product, ptrdiff_t row, int rows,
                    const struct quad_keys *keys) {
    const float *queries = product->channels + row * product->pitch;
    float *scores = product->scores + row * BLOCK_KEYS + keys->first;
    vec sums[QUAD_ROWS][QUAD] = {0};
    for (ptrdiff_t channel = 0; channel < product->dim; channel += LANES) {
        if (row == 0)
            quad_prefetch(dtype, keys, (size_t)channel);
        for (int j = 0; j < QUAD; j++) {
            const vec key = channels_load(dtype, keys->rows[j], channel);
            for (int r = 0; r < rows; r++)
                sums[r][j] =
                    vec_fma(vec_load(queries + r * product->pitch + channel), key, sums[r][j]);
        }
    }
    for (ptrdiff_t r = 0; r < rows; r++) {
        const quad four = vec_sums(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
        memcpy(scores + r * BLOCK_KEYS, &four, sizeof four);
    }
}

/* O[rows] += P[rows, 4] V[4], for `rows` rows from `row` on. */
INLINE void quad_pv(attn_dtype dtype, const struct product *product, ptrdiff_t row, int rows,
                    const struct quad_keys *keys) {
    float *outputs = product->channels + row * product->pitch;
    const float *scores = product->scores + row * BLOCK_KEYS + keys->first;
    vec probs[QUAD_ROWS][QUAD];
    for (int r = 0; r < rows; r++)
        for (int j = 0; j < QUAD; j++)
            probs[r][j] = vec_all(scores[r * BLOCK_KEYS + j]);
    for (ptrdiff_t channel = 0; channel < product->dim; channel += LANES) {
        if (row == 0)
            quad_prefetch(dtype, keys, (size_t)channel);
        vec values[QUAD];
        for (int j = 0; j < QUAD; j++)
            values[j] = channels_load(dtype, keys->rows[j], channel);
        for (int r = 0; r < rows; r++) {
            float *at = outputs + r * product->pitch + channel;
            vec sum = vec_load(at);
            for (int j = 0; j < QUAD; j++)
                sum = vec_fma(probs[r][j], values[j], sum);
            vec_store(at, sum);
        }
    }
}

INLINE void quad_multiply(attn_dtype dtype, bool is_pv, const struct product *product, int32_t row,
                          int rows, const struct quad_keys *keys) {
    if (is_pv)
        quad_pv(dtype, product, row, rows, keys);
    else
        quad_qk(dtype, product, row, rows, keys);
}

INLINE void multiply_as(attn_dtype dtype, bool is_pv, const struct product *product,
                        const char *const *cached, int32_t count) {
    for (int32_t first = 0; first < count; first += QUAD) {
        struct quad_keys keys = {.later = cached + first + PREFETCH_KEYS, .first = first};
        for (int j = 0; j < QUAD; j++)
            keys.rows[j] = cached[first + j];
        int32_t row = 0;
        for (; row + QUAD_ROWS <= product->rows; row += QUAD_ROWS)
            quad_multiply(dtype, is_pv, product, row, QUAD_ROWS, &keys);
        for (; row < product->rows; row++)
            quad_multiply(dtype, is_pv, product, row, 1, &keys);
        /* A row that does not start on a cache line reaches into one more line. */
        for (int j = 0; j < QUAD; j++)
            line_prefetch(keys.later[j] + product->dim * dtype_bytes(dtype) - 1);
    }
}

/* QK or PV for one block. Rows that whole vectors cannot load as stored, or would overrun, are
 * first converted into the workspace, and the block is pointed at those copies. */
INLINE void multiply(bool is_pv, const struct job *job, float *channels, struct block *block) {
    const struct cache_view *cache = &job->params->cache;
    const int32_t dim = is_pv ? value_dim(cache) : key_dim(cache);
    const int32_t count = block->keys.end - block->keys.begin;
    const struct product product = {channels, job->space.scores, job->item.rows,
                                    round_up(dim, LANES), row_pitch(dim)};
    const char **cached = is_pv ? block->v : block->k;
    attn_dtype dtype = is_pv ? cache->v.dtype : cache->k.dtype;
    if (product.dim != dim || rows_need_assembling(job->params, is_pv)) {
        const float *spare = is_pv ? job->space.values : job->space.keys;
        rows_decode(job, block, is_pv, round_up(count, QUAD));
        for (int32_t i = 0; i < round_up(count, QUAD); i++)
            cached[i] = (const char *)(spare + i * product.pitch);
        dtype = ATTN_F32;
    }
    WITH_DTYPE(dtype, multiply_as, is_pv, &product, cached, count);
}

/* The online softmax of one row's `count` scores, in place. Returns the factor by which to rescale
 * the row's output accumulator. */
static float decode_softmax(float *scores, int32_t count, struct softmax_state *state) {
    const int32_t padded = round_up(count, LANES);
    for (int32_t i = count; i < padded; i++)
        scores[i] = -INFINITY;
    vec most = vec_all(state->max);
    for (int32_t i = 0; i < padded; i += LANES)
        most = vec_max(vec_load(scores + i), most);
    most = vec_all(vec_largest(most));
    const vec offset = softmax_offset(most);
    vec sum = vec_all(0);
    for (int32_t i = 0; i < padded; i += LANES) {
        const vec probs = vec_exp2(vec_load(scores + i) - offset);
        vec_store(scores + i, probs);
        sum += probs;
    }
    const float rescale = vec_exp2(state->max - offset)[0];
    state->max = most[0];
    state->sum = state->sum * rescale + vec_sums(sum, sum, sum, sum)[0];
    return rescale;
}

/* For at most DECODE_ROWS rows. */
static void decode_attend(struct job *job) {
    const struct cache_view *cache = &job->params->cache;
    const struct workspace *space = &job->space;
    const int32_t rows = job->item.rows;
    const ptrdiff_t pitch = row_pitch(value_dim(cache));
    /* PV is summed for each block before it joins the output, so that rounding errors grow with the
     * number of blocks and not of keys. */
    float *block_outputs = space->outputs + rows * pitch;
    struct softmax_state states[DECODE_ROWS];
    float rescales[DECODE_ROWS];
    memset(space->outputs, 0, (size_t)(2 * pitch * rows) * sizeof(float));
    for (int32_t row = 0; row < rows; row++) {
        job_load_query(job, row, space->queries + row * row_pitch(key_dim(cache)));
        states[row] = (struct softmax_state){-INFINITY, 0};
    }

    struct block block;
    for (int32_t key = job->item.keys.begin; key < job->item.keys.end; key += BLOCK_KEYS) {
        block_find(job, key, &block);
        const int32_t count = block.keys.end - key;
        multiply(false, job, space->queries, &block);
        for (int32_t row = 0; row < rows; row++) {
            float *scores = space->scores + (ptrdiff_t)row * BLOCK_KEYS;
            job_adjust_scores(job, row, block.keys, scores, 1);
            rescales[row] = decode_softmax(scores, count, &states[row]);
        }
        multiply(true, job, block_outputs, &block);
        for (int32_t row = 0; row < rows; row++) {
            for (ptrdiff_t at = row * pitch; at < row * pitch + value_dim(cache); at += LANES) {
                vec_store(space->outputs + at,
                          vec_fma(vec_load(space->outputs + at), vec_all(rescales[row]),
                                  vec_load(block_outputs + at)));
                vec_store(block_outputs + at, vec_all(0));
            }
        }
    }

    for (int32_t row = 0; row < rows; row++)
        job_finish_row(job, row, states[row], space->outputs + row * pitch);
}
