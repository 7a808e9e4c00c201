/* The score stage and the mask, on a warp's 16 rows of an MMA accumulator. */
#pragma once

#include "common/softmax.cuh"
#include "contract/score.h"

/* Whether scores need no more than the scale that Softmax::step applies. */
DEVICE bool scale_suffices(const run_params &params, float scale) {
    return scale > 0.0F && params.soft_cap == 0.0F &&
           !(Traits::kAdjustsScores && scores_need_adjusting(&params));
}

/* The keys that every row of an item sees. */
DEVICE key_range plain_keys(const work_shape &shape, const work_item &item) {
    return {row_keys(&shape, &item, work_row_of(&shape, &item, item.rows - 1)).begin,
            row_keys(&shape, &item, work_row_of(&shape, &item, 0)).end};
}

/* Readies a block that is not plain for Softmax::step, and returns the scale that is left to apply.
 * Hidden keys are replaced, not added to, since their scores may be NaN. Rows past the item's last
 * act as that row does. */
template <int kCount>
DEVICE float prepare_scores(float (&scores)[kCount], const run_params &params,
                            const work_item &item, int64_t mask_start, float scale, int first_row,
                            int first_key) {
    if (params.soft_cap != 0.0F) {
#pragma unroll
        for (int i = 0; i < kCount; i++)
            scores[i] = score_capped(scores[i], scale, params.soft_cap);
        scale = 1.0F;
    } else if (!scale_suffices(params, scale)) {
#pragma unroll
        for (int i = 0; i < kCount; i++)
            scores[i] = __fmul_rn(scores[i], scale);
        scale = 1.0F;
    }

    const int lane_key = first_key + lane_column();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const work_row row =
            work_row_of(&params.shape, &item, min(first_row + lane_row(half), item.rows - 1));
        const key_range keys = row_keys(&params.shape, &item, row);
        const int begin = keys.begin - lane_key;
        const int end = keys.end - lane_key;
        const auto for_each_score = [&](auto change) {
#pragma unroll
            for (int i = 0; i < kCount; i++)
                if (fragment_half(i) == half)
                    scores[i] = change(scores[i], fragment_column(i));
        };
        if (Traits::kAdjustsScores && scores_need_adjusting(&params)) {
            const score_row adjusted = score_row_of(&params, &item, mask_start, row);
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
