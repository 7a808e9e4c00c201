/* The score stage and the mask, on a warp's 16 rows of an MMA accumulator. */
#pragma once

#include "common/softmax.cuh"
#include "contract/score.h"

/* Whether Softmax::step can apply the scale, since nothing must come after it. */
DEVICE bool scale_suffices(const run_params &params, float scale) {
    return scale > 0.0F && params.soft_cap == 0.0F;
}

/* Rows past the item's last act as that row does. */
DEVICE work_row row_of_lane(const run_params &params, const work_item &item, int first_row,
                            int half) {
    return work_row_of(&params.shape, &item, min(first_row + lane_row(half), item.rows - 1));
}

/* Hides the keys that a mask of bits hides. The four lanes that share a row each fetch 32 bits. */
template <int kCount>
DEVICE void apply_mask_bits(float (&scores)[kCount], const run_params &params,
                            const work_item &item, const item_inputs &inputs, int first_row,
                            int first_key) {
    static_assert(kCount <= 64, "four words cover the block");
#pragma unroll 1
    for (int half = 0; half < 2; half++) {
        const mask_row row =
            mask_row_of(&params, &item, &inputs, row_of_lane(params, item, first_row, half));
        const uint32_t own = mask_bits(&row, first_key + lane_index() % 4 * 32, item.keys.end);
#pragma unroll
        for (int first = 0; first < kCount; first += 16) {
            const uint32_t hidden = ~__shfl_sync(kAllLanes, own, first / 16, 4) >> lane_column();
#pragma unroll
            for (int i = first; i < first + 16; i++)
                if (i < kCount &&
                    (fragment_half(i) == half ? hidden : 0) >> fragment_column(i) % 32 & 1)
                    scores[i] = -INFINITY;
        }
    }
}

/* Readies a block that is not plain for Softmax::step, and returns the scale that is left to apply.
 * Hidden keys are replaced, not added to, since their scores may be NaN. */
template <int kCount>
DEVICE float prepare_scores(float (&scores)[kCount], const run_params &params,
                            const work_item &item, const item_inputs &inputs, float scale,
                            int first_row, int first_key) {
    if (params.soft_cap != 0.0F) {
#pragma unroll
        for (int i = 0; i < kCount; i++)
            scores[i] = score_capped(scores[i], scale, params.soft_cap);
        scale = 1.0F;
    } else if (!scale_suffices(params, scale) || scores_need_adjusting(&params)) {
#pragma unroll
        for (int i = 0; i < kCount; i++)
            scores[i] = __fmul_rn(scores[i], scale);
        scale = 1.0F;
    }

    if (run_has_mask(&params) && !scores_need_adjusting(&params))
        apply_mask_bits(scores, params, item, inputs, first_row, first_key);

    const int lane_key = first_key + lane_column();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const work_row row = row_of_lane(params, item, first_row, half);
        const key_range keys = row_keys(&params.shape, &item, row);
        const int begin = keys.begin - lane_key;
        const int end = keys.end - lane_key;
        const auto for_each_score = [&](auto change) {
#pragma unroll
            for (int i = 0; i < kCount; i++)
                if (fragment_half(i) == half)
                    scores[i] = change(scores[i], fragment_column(i));
        };
        if (scores_need_adjusting(&params)) {
            const score_row adjusted = score_row_of(&params, &item, &inputs, row);
            for_each_score([&](float score, int column) {
                return column >= begin && column < end
                           ? score_adjusted(&params, &adjusted, lane_key + column, score)
                           : score;
            });
        }
        for_each_score([&](float score, int column) { return column < end ? score : -INFINITY; });
        if (__any_sync(kAllLanes, begin > 0))
            for_each_score(
                [&](float score, int column) { return column >= begin ? score : -INFINITY; });
    }
    return scale;
}
