/* The fallback's online softmax. It works in shared memory, between the two products, so that one
 * rolled copy of contract/score.h serves every tiling. */
#pragma once

#include "contract/finish.h"
#include "contract/score.h"
#include "fallback/products.cuh"

/* One row of a pass. */
struct SoftmaxRow {
    score_row adjusted;
    key_range keys;
    softmax_state state;
    float scale; /* the factor from q.k to a base-2 exponent */
    float shift; /* the factor that rescales the output to the latest block's maximum */

    /* A row that does not exist sees no key. */
    DEVICE void begin(const run_params &params, const work_item &item, const item_inputs &inputs,
                      bool exists, work_row row) {
        adjusted = score_row_of(&params, &item, &inputs, row);
        keys = exists ? row_keys(&params.shape, &item, row) : key_range{};
        state = {-INFINITY, 0.0F};
        scale = score_scale(&params, item.head) * head_value(&params.q_scales, row.head, 1.0F);
    }

    DEVICE bool sees(int key) const {
        return key >= keys.begin && key < keys.end;
    }

    /* The score of a key that the row sees, with every feature. */
    DEVICE float score_of(const run_params &params, const work_item &item, int key,
                          float dot) const {
        float score = run_has_soft_cap(&params) ? score_capped(dot, scale, params.soft_cap)
                                                : __fmul_rn(dot, scale);
        score = score_adjusted(&params, &adjusted, key, score);
        return params.shape.tree ? score_in_tree(&params, &item, &adjusted, key, score) : score;
    }

    /* Replaces the dot products of 4 keys from `key` on by their probabilities, and moves the row's
     * state on. The 16 neighbouring lanes that hold the row's block call it together. */
    DEVICE void add_block(const run_params &params, const work_item &item, int key, Quad &cell,
                          Quad scores) {
        if (run_has_soft_cap(&params) || scores_need_adjusting(&params) || run_has_mask(&params) ||
            params.shape.tree) {
            cell = scores;
            NO_UNROLL
            for (int j = 0; j < kQuad; j++)
                cell.at[j] =
                    sees(key + j) ? score_of(params, item, key + j, cell.at[j]) : -INFINITY;
            scores = cell;
        } else {
#pragma unroll
            for (int j = 0; j < kQuad; j++)
                scores.at[j] = sees(key + j) ? __fmul_rn(scores.at[j], scale) : -INFINITY;
        }

        const softmax_state before = state;
        float max = before.max;
#pragma unroll
        for (const float score : scores.at)
            max = fmaxf(max, score);
        max = lanes_max<kBandThreads>(max);
        float sum = 0.0F;
#pragma unroll
        for (float &score : scores.at) {
            score = state_shift({score, 1.0F}, max);
            sum += score;
        }
        cell = scores;
        sum = lanes_sum<kBandThreads>(sum);
        __syncwarp();
        if (lane_index() % kBandThreads == 0) {
            shift = state_shift(before, max);
            state = {max, before.sum * shift + sum};
        }
    }
};

/* Turns what store_dots left in `scores` into a line of probabilities for each row. */
DEVICE void softmax_block(const run_params &params, const work_item &item, const Tiling &tiling,
                          SoftmaxRow *rows, Panel &scores, int first_key) {
    const uint32_t thread = read_thread_id();
    const int column = static_cast<int>(thread % kBandThreads);
    NO_UNROLL
    for (int row = static_cast<int>(thread / kBandThreads); row < tiling.rows(); row += kBands) {
        Quad &cell = scores[row][column];
        rows[row].add_block(params, item, first_key + column * kQuad, cell,
                            sum_slices(tiling, &cell, tiling.slices()));
    }
}
