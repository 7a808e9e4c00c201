/* What the decode and prefill loops share: loading a row's query, its score policy and its
 * epilogue. */
#pragma once

#include "contract/dequantise.h"
#include "contract/finish.h"
#include "contract/score.h"
#include "cpu/kernel/convert.h"
#include "cpu/kernel/rotate.h"
#include "cpu/workspace.h"

/* An item, or up to BLOCK_ROWS rows of one, with what one thread needs to compute it. */
struct job {
    const struct run_params *params;
    struct work_item item;
    struct item_inputs inputs;
    struct workspace space;
    struct rotor *rotor;
};

INLINE struct work_row job_row(const struct job *job, int32_t row) {
    return work_row_of(&job->params->shape, &job->item, row);
}

INLINE const char *job_query(const struct job *job, int32_t row) {
    const struct work_row place = job_row(job, row);
    return token_at(&job->params->q, row_token(&job->item, place), place.head);
}

/* Loads a row's query in fp32, with RoPE and the score scale applied, so that its product with a
 * key is a base-2 exponent. */
static void job_load_query(const struct job *job, int32_t row, float *query) {
    const struct run_params *params = job->params;
    const struct work_row place = job_row(job, row);
    const int32_t dim = key_dim(&params->cache);
    row_clear_end(query, dim);
    WITH_DTYPE(params->q.dtype, row_decode, job_query(job, row), params->q_dim, query);
    for (int32_t channel = params->q_dim; channel < dim; channel++)
        query[channel] = query_channel(params, row_token(&job->item, place), place.head, channel);
    rotor_turn(job->rotor, row_position(&job->item, place), query);
    const float scale =
        score_scale(params, job->item.head) * head_value(&params->q_scales, place.head, 1.0F);
    for (int32_t channel = 0; channel < dim; channel += LANES)
        vec_store(query + channel, vec_load(query + channel) * scale);
}

/* The score policy: applies the soft cap, ALiBi, bias and masks to a row's scores for `keys`, which
 * lie `stride` floats apart. Hidden scores become -inf, even if they were NaN. */
INLINE void job_adjust_scores(const struct job *job, int32_t row, struct key_range keys,
                              float *scores, ptrdiff_t stride) {
    const struct run_params *params = job->params;
    const struct work_row place = job_row(job, row);
    const struct key_range seen = row_keys(&params->shape, &job->item, place);
    const int32_t count = keys.end - keys.begin;
    const int32_t begin = max32(0, min32(seen.begin - keys.begin, count));
    const int32_t end = max32(begin, min32(seen.end - keys.begin, count));
    for (int32_t i = 0; i < begin; i++)
        scores[i * stride] = -INFINITY;
    for (int32_t i = end; i < count; i++)
        scores[i * stride] = -INFINITY;
    if (params->soft_cap != 0) {
        for (int32_t i = begin; i < end; i++)
            scores[i * stride] = score_capped(scores[i * stride], 1.0F, params->soft_cap);
    }
    if (scores_need_adjusting(params) || run_has_mask(params) || run_tests_nodes(params)) {
        const struct score_row terms = score_row_of(params, &job->item, &job->inputs, place);
        for (int32_t key = keys.begin + begin; key < keys.begin + end; key++) {
            float *score = &scores[(key - keys.begin) * stride];
            *score = score_adjusted(params, &terms, key, *score);
        }
        for (int32_t i = begin; params->shape.tree && i < end; i++)
            scores[i * stride] =
                score_in_tree(params, &job->item, &terms, keys.begin + i, scores[i * stride]);
    }
}

/* What the softmax subtracts from scores: their maximum, or 0 while that is -inf and would give
 * NaN. */
INLINE vec softmax_offset(vec max) {
    return (vec)((vec_bits)max & (vec_bits)(max != -INFINITY));
}

static void job_finish_row(const struct job *job, int32_t row, struct softmax_state state,
                           const float *output) {
    const struct row_target target =
        finish_row(job->params, &job->item, job_row(job, row), state, true);
    row_encode(target.dtype, output, target.factor, value_dim(&job->params->cache), target.out);
}
