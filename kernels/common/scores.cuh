/* The score features, each applied to a warp's 16 rows of an MMA accumulator. score_policy.cuh puts
 * them in order. */
#pragma once

#include "common/masks.cuh"
#include "ptx/global.cuh"

/* Whether scaling can be left to the softmax's FMA: there is no soft cap, and the scale is
 * positive, so that the largest raw score is also the largest scaled one. */
DEVICE bool scale_suffices(const run_params &params, float scale) {
    return scale > 0.0F && !run_has_soft_cap(&params);
}

/* Up to this cap, score_under_small_cap moves a probability less than rounding it to f16 does. */
constexpr float kSmallCaps = 256.0F;

/* A soft cap above kSmallCaps. No model is known to need one, and every launch pays to fetch the
 * instructions around this code, so it is small: each turn caps the first few scores and rotates
 * the array, and the loop need not be unrolled. */
template <int kCount>
DEVICE void apply_large_cap(float (&scores)[kCount], float scale, float soft_cap) {
    constexpr int kAtOnce = kCount > 16 ? 4 : 1;
#pragma unroll 1
    for (int turn = 0; turn < kCount / kAtOnce; turn++) {
        float capped[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; i++)
            capped[i] = score_capped(scores[i], scale, soft_cap);
#pragma unroll
        for (int i = 0; i < kCount; i++)
            scores[i] = i + kAtOnce < kCount ? scores[i + kAtOnce] : capped[i % kAtOnce];
    }
}

/* On Hopper tanh.approx is within 1.1e-5 of its result, measured over every binade. Up to this cap,
 * that moves a probability about as little as rounding it to f16 does. */
constexpr float kTanhCaps = 64.0F;

/* The soft cap by tanh.approx. The multiplication by the cap is left to the softmax's scale. */
template <int kCount>
DEVICE void apply_tanh_cap(float (&scores)[kCount], float tanh_scale) {
#pragma unroll
    for (int i = 0; i < kCount; i++)
        scores[i] = approx_tanh(scores[i] * tanh_scale);
}

template <int kCount>
DEVICE void apply_scale(float (&scores)[kCount], float scale) {
#pragma unroll
    for (int i = 0; i < kCount; i++)
        scores[i] = __fmul_rn(scores[i], scale);
}

/* Applies the soft cap, and the scale too unless the softmax can. Returns the scale that is
 * left. */
template <int kCount>
DEVICE float scale_scores(float (&scores)[kCount], const run_params &params, float scale) {
    if (scale_suffices(params, scale) && !scores_need_adjusting(&params))
        return scale;
    if (MAY_HAVE(ATTN_INPUT_SOFT_CAP) && RARELY(params.soft_cap > kSmallCaps)) {
        apply_large_cap(scores, scale, params.soft_cap);
    } else if (run_has_soft_cap(&params)) {
#pragma unroll
        for (int i = 0; i < kCount; i++)
            scores[i] = score_under_small_cap(scores[i], scale, params.soft_cap);
    } else {
        apply_scale(scores, scale);
    }
    return 1.0F;
}

/* Applies score_in_tree to a block that may hold a draft tree's nodes. Few runs need it, so its
 * code is small rather than quick. */
template <int kCount>
DEVICE void place_in_tree(float (&scores)[kCount], const run_params &params, const work_item &item,
                          const item_inputs &inputs, int first_row, int first_key) {
    const bool has_nodes = pages_are_selected(&params.shape) ||
                           first_key + 2 * kCount + item.gap > first_node(&params.shape, &item);
    if (!has_nodes || !(inputs.tests_nodes || scores_have_terms(&params)))
        return;
#pragma unroll 1
    for (int i = 0; i < kCount; i++) {
        const int key = first_key + fresh_lane() % 4 * 2 + fragment_column(i);
        if (key < item.keys.begin || key >= item.keys.end)
            continue;
        const score_row row = score_row_of(&params, &item, &inputs,
                                           row_of_lane(params, item, first_row, fragment_half(i)));
        const float shift = score_in_tree(&params, &item, &row, key, 0.0F);
#pragma unroll
        for (int own = 0; own < kCount; own++)
            if (own == i)
                scores[own] = shift == -INFINITY ? shift : scores[own] + shift;
    }
}

/* Adds a bias of kType to scaled scores. It has no branch, so that a row's loads are in flight
 * together. It also prefetches the bias of the block `ahead` keys further on. */
template <attn_dtype kType, int kCount>
DEVICE void add_bias(float (&scores)[kCount], const run_params &params, const work_item &item,
                     const item_inputs &inputs, ColumnMask seen, int first_row, int first_key,
                     int ahead) {
    constexpr int kBytes = kType == ATTN_F32 ? 4 : 2;
    constexpr int kKeys = 2 * kCount;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const mask_row row =
            mask_row_of(&params, &item, &inputs, row_of_lane(params, item, first_row, half));
        const int quarter = fresh_lane() % 4;
        const char *cells = row.base + (row.key0_cell + first_key + 2 * quarter) * kBytes;
        ASSUME_GLOBAL(cells);
        seen.bits[half] &= ~ColumnMask::before(row.first_key - first_key);
        const int next = ahead + quarter * (kKeys - 1) / 3;
        if (first_key + next >= max(row.first_key, item.keys.begin) &&
            first_key + next < item.keys.end)
            prefetch_to_l1(cells + (next - 2 * quarter) * kBytes);
#pragma unroll
        for (int i = 0; i < kCount; i++)
            if (fragment_half(i) == half)
                scores[i] = score_biased(
                    scores[i], seen.has(i) ? element_load(cells, kType, fragment_column(i)) : 0.0F);
    }
}

/* ALiBi for blocks in which each key's position is its index. It holds the slopes and
 * positions of a lane's two rows, so that a score costs two FMAs. A run without slopes gets 0. */
class AlibiRows {
  public:
    AlibiRows() = default;

    DEVICE AlibiRows(const run_params &params, const work_item &item, int first_row) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const work_row row = row_of_lane(params, item, first_row, half);
            slopes_[half] = head_value(&params.slopes, row.head, 0.0F) * LOG2_E;
            offsets_[half] = fresh_lane() % 4 * 2 - row_position(&item, row);
        }
    }

    /* Makes each score scale * score + slope * distance. */
    template <int kCount>
    DEVICE void apply(float (&scores)[kCount], float scale, int first_key, bool symmetric) const {
        const float distances[2] = {static_cast<float>(first_key + offsets_[0]),
                                    static_cast<float>(first_key + offsets_[1])};
        const auto add = [&](auto term) {
#pragma unroll
            for (int i = 0; i < kCount; i++)
                scores[i] = fmaf(scores[i], scale,
                                 term(slopes_[fragment_half(i)], distances[fragment_half(i)],
                                      static_cast<float>(fragment_column(i))));
        };
        if (symmetric)
            add([](float slope, float first, float column) {
                return slope * -fabsf(first + column);
            });
        else
            add([](float slope, float first, float column) {
                return fmaf(slope, column, slope * first);
            });
    }

  private:
    float slopes_[2]; /* times log2(e) */
    int offsets_[2];  /* the lane's first column minus the row's position */
};

/* Adds ALiBi and the bias to scaled scores. It also hides what visible_columns left to it:
 * renumbered keys that lie under the explicit mask or outside a row's range. The loop's next block
 * is `ahead` keys further on. */
template <int kCount>
DEVICE void adjust_scores(float (&scores)[kCount], const run_params &params, const work_item &item,
                          const item_inputs &inputs, const ColumnMask &seen, int first_row,
                          int first_key, int ahead) {
    if (!scores_need_adjusting(&params) ||
        (kKeptKeysByBlocks<kCount> && only_kept_keys_adjust(&params)))
        return;
    const attn_dtype bias = run_has_bias(&params) ? params.mask.dtype : ATTN_DTYPE_DEFAULT;
    if (terms_go_by_blocks(&params) && (!bias || bias == ATTN_F32 || bias == Traits::kOutDtype)) {
        if (scores_have_terms(&params))
            AlibiRows(params, item, first_row)
                .apply(scores, 1.0F, first_key, params.symmetric_slopes);
        if (bias == ATTN_F32)
            add_bias<ATTN_F32>(scores, params, item, inputs, seen, first_row, first_key, ahead);
        else if (bias)
            add_bias<Traits::kOutDtype>(scores, params, item, inputs, seen, first_row, first_key,
                                        ahead);
        return;
    }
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
