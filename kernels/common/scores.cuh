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

/* A lane's columns of a block of up to 128 keys, for each of its two rows. Bit 2j + i stands for
 * column 8j + i + lane_column(). */
struct Columns {
    uint32_t bits[2];

    static DEVICE uint32_t before(int end) {
        const uint32_t own = max(end - lane_column(), 0);
        return __funnelshift_lc(UINT32_MAX, 0, own / 8 * 2 + min(own % 8, 2U));
    }

    /* From a bit for every key, of which the four lanes that share a row each give 32. */
    static DEVICE uint32_t among(uint32_t keys) {
        uint32_t found = 0;
#pragma unroll
        for (int lane = 0; lane < 4; lane++) {
            const uint32_t pairs = __shfl_sync(kAllLanes, keys, lane, 4) >> lane_column();
            found |= (pairs & 0x03030303) * 0x01041040 >> 24 << 8 * lane; /* side by side */
        }
        return found;
    }

    DEVICE bool has(int element) const {
        return bits[fragment_half(element)] & 1U << (element / 4 * 2 + element % 2);
    }

    /* Hidden scores are replaced, not added to, since they may be NaN. Row by row, since ptxas
     * then turns eight bits at a time into predicates. */
    template <int kCount>
    DEVICE void hide_others(float (&scores)[kCount]) const {
        static_assert(kCount <= 64, "a word covers a row");
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int i = 0; i < kCount; i++)
                if (fragment_half(i) == half)
                    scores[i] = has(i) ? scores[i] : -INFINITY;
        }
    }
};

/* The columns that a lane's rows see, unless score_adjusted hides them. */
DEVICE Columns seen_columns(const run_params &params, const work_item &item,
                            const item_inputs &inputs, int first_row, int first_key) {
    Columns seen;
    const key_range keys =
        row_keys(&params.shape, &item, row_of_lane(params, item, first_row, lane_index() % 2));
#pragma unroll
    for (int half = 0; half < 2; half++)
        seen.bits[half] = Columns::before(of_half(keys.end - first_key, half)) &
                          ~Columns::before(of_half(keys.begin - first_key, half));
    if (run_has_mask(&params) && !scores_need_adjusting(&params)) {
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            const mask_row row =
                mask_row_of(&params, &item, &inputs, row_of_lane(params, item, first_row, half));
            const uint32_t shown =
                Columns::among(mask_bits(&row, first_key + lane_index() % 4 * 32, item.keys.end));
            seen.bits[0] &= half == 0 ? shown : UINT32_MAX;
            seen.bits[1] &= half == 1 ? shown : UINT32_MAX;
        }
    }
    return seen;
}

/* Applies the cap, and the scale if Softmax::step cannot. Returns the scale that is left. */
template <int kCount>
DEVICE float scale_scores(float (&scores)[kCount], const run_params &params, float scale) {
    if (scale_suffices(params, scale) && !scores_need_adjusting(&params))
        return scale;
    if (params.soft_cap != 0.0F) {
#pragma unroll
        for (int i = 0; i < kCount; i++)
            scores[i] = score_capped(scores[i], scale, params.soft_cap);
    } else {
#pragma unroll
        for (int i = 0; i < kCount; i++)
            scores[i] = __fmul_rn(scores[i], scale);
    }
    return 1.0F;
}

/* Readies a block that is not plain for Softmax::step, and returns the scale that is left. */
template <int kCount>
DEVICE float prepare_scores(float (&scores)[kCount], const run_params &params,
                            const work_item &item, const item_inputs &inputs, float scale,
                            int first_row, int first_key) {
    scale = scale_scores(scores, params, scale);
    const Columns seen = seen_columns(params, item, inputs, first_row, first_key);
    if (scores_need_adjusting(&params)) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const score_row row =
                score_row_of(&params, &item, &inputs, row_of_lane(params, item, first_row, half));
#pragma unroll
            for (int i = 0; i < kCount; i++)
                if (fragment_half(i) == half && seen.has(i))
                    scores[i] = score_adjusted(
                        &params, &row, first_key + lane_column() + fragment_column(i), scores[i]);
        }
    }
    seen.hide_others(scores);
    return scale;
}
