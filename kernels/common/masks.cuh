/* Which scores of a warp's 16 rows of an MMA accumulator are visible: the rows' key ranges, a mask
 * of bits, and the nodes of a draft tree. */
#pragma once

#include "common/softmax.cuh"
#include "contract/score.h"
#include "ptx/math.cuh"

/* lane_index() for code outside the steady state of a main loop. ptxas would hoist every value
 * derived from lane_index() out of the loop, into registers that the loop needs. */
DEVICE int fresh_lane() {
    return read_lane_id() % static_cast<uint32_t>(kWarp);
}

/* The token and head of one of this lane's two rows. Rows past the item's end repeat its last. */
DEVICE work_row row_of_lane(const run_params &params, const work_item &item, int first_row,
                            int half) {
    return work_row_of(&params.shape, &item,
                       min(first_row + fresh_lane() / 4 + 8 * half, item.rows - 1));
}

/* Whether kept keys have a form that takes a whole block at once. Beside MLA's long products, or
 * with few scores in a lane, it would gain less than its code costs. */
template <int kCount>
constexpr bool kKeptKeysByBlocks = kCount > 16 && Traits::kQkDim <= 256;

/* Which of a lane's columns are visible in a block of up to 128 keys, with a word for each of its
 * two rows. Bit 2j + i stands for column 8j + i + lane_column(). */
struct ColumnMask {
    uint32_t bits[2];

    /* The word for the lane's columns below column `end`. */
    static DEVICE uint32_t before(int end) {
        const uint32_t own = max(end + 6 - fresh_lane() % 4 * 2, 0);
        return __funnelshift_lc(UINT32_MAX, 0, (own + 1) / 8 + own / 8); /* even and odd columns */
    }

    /* Picks this lane's word out of a plain bit mask of the row's 128 keys. Each of the four lanes
     * that share the row passes 32 keys of that mask. */
    static DEVICE uint32_t among(uint32_t keys) {
        uint32_t found = 0;
#pragma unroll
        for (int lane = 0; lane < 4; lane++) {
            const uint32_t pairs = __shfl_sync(kAllLanes, keys, lane, 4) >> fresh_lane() % 4 * 2;
            /* The multiplication moves the low two bits of each byte side by side. */
            found |= (pairs & 0x03030303) * 0x01041040 >> 24 << 8 * lane;
        }
        return found;
    }

    /* Hides, in one row, the keys whose bits are 0 in `keys`, which is as for `among`. */
    DEVICE void keep(int half, uint32_t keys) {
        const uint32_t shown = among(keys);
        bits[0] &= half == 0 ? shown : UINT32_MAX;
        bits[1] &= half == 1 ? shown : UINT32_MAX;
    }

    static DEVICE uint32_t bit_of(int element) {
        return 1U << (element / 4 * 2 + element % 2);
    }

    DEVICE bool has(int element) const {
        return bits[fragment_half(element)] & bit_of(element);
    }

    /* Sets hidden scores to -inf. Adding -inf would not do, since they may be NaN. It goes row by
     * row, because ptxas then turns eight bits at a time into predicates. */
    template <int kCount>
    DEVICE void hide_others(float (&scores)[kCount]) const {
        static_assert(kCount <= 64, "a word covers a row");
        /* With hide_unless, ptxas would interleave the mma.sync loop's PV on 64 keys less well. */
        constexpr bool kIsPlain = !kHasPdl && kCount >= 32;
#pragma unroll
        for (int half = 0; half < 2; half++) {
#pragma unroll
            for (int i = 0; i < kCount; i++) {
                if (fragment_half(i) == half && kIsPlain)
                    scores[i] = has(i) ? scores[i] : -INFINITY;
                else if (fragment_half(i) == half)
                    hide_unless(scores[i], bits[half], bit_of(i));
            }
        }
    }
};

/* Hides the nodes of a draft tree whose positions the causal, window or chunk mask excludes. */
DEVICE void hide_nodes(ColumnMask &seen, const run_params &params, const work_item &item,
                       int first_row, int first_key) {
#pragma unroll 1
    for (int half = 0; half < 2; half++) {
        const work_row row = row_of_lane(params, item, first_row, half);
        const key_range visible =
            nodes_of_query(&params.shape.rule, item.tokens[row.query].position);
        uint32_t shown = 0;
#pragma unroll 1
        for (int key = first_key + fresh_lane() % 4 * 32 + 31, bit = 0; bit < 32; bit++, key--) {
            const int node = key - first_node(&params.shape, &item);
            const bool tested = node >= 0 && key < item.lengths.kv_len;
            shown = 2 * shown + (!tested || key_is_seen(visible, 0, item.tokens[node].position));
        }
        seen.keep(half, shown);
    }
}

/* In an item that numbers its keys to skip those after the kept leading keys, hides the keys that
 * are neither kept nor in a row's window, and those past the row's last. */
DEVICE void hide_outside_windows(ColumnMask &seen, const run_params &params, const work_item &item,
                                 int first_row, int first_key) {
    const int kept = params.shape.rule.keep_first;
    const key_range keys =
        row_interval(&params.shape, &item, row_of_lane(params, item, first_row, lane_index() % 2));
    const auto before = [&](int key, int half) {
        const int number = max(key - item.gap, min(key, kept));
        return ColumnMask::before(shuffle_half(number - first_key, half));
    };
#pragma unroll
    for (int half = 0; half < 2; half++)
        seen.bits[half] &= before(keys.end, half) &
                           (ColumnMask::before(kept - first_key) | ~before(keys.begin, half));
}

/* The visible columns of the block at `first_key`. It leaves a mask over renumbered keys to
 * adjust_scores, and if scores_need_adjusting, the tree to place_in_tree. */
template <int kCount>
DEVICE ColumnMask visible_columns(const run_params &params, const work_item &item,
                                  const item_inputs &inputs, int first_row, int first_key) {
    ColumnMask seen;
    const key_range keys =
        row_keys(&params.shape, &item, row_of_lane(params, item, first_row, lane_index() % 2));
#pragma unroll
    for (int half = 0; half < 2; half++)
        seen.bits[half] = ColumnMask::before(shuffle_half(keys.end - first_key, half)) &
                          ~ColumnMask::before(shuffle_half(keys.begin - first_key, half));
    if (kKeptKeysByBlocks<kCount> && only_kept_keys_adjust(&params))
        hide_outside_windows(seen, params, item, first_row, first_key);
    if (run_has_mask(&params) && !run_has_bias(&params) && !keys_are_renumbered(&params.shape)) {
#pragma unroll 1
        for (int half = 0; half < 2; half++) {
            const mask_row row =
                mask_row_of(&params, &item, &inputs, row_of_lane(params, item, first_row, half));
            seen.keep(half, mask_bits(&row, first_key + fresh_lane() % 4 * 32, item.keys.end));
        }
    }
    if (MAY_HAVE(ATTN_INPUT_POSITIONS) && RARELY(params.shape.tree) &&
        !scores_need_adjusting(&params) && inputs.tests_nodes &&
        first_key + 128 > first_node(&params.shape, &item))
        hide_nodes(seen, params, item, first_row, first_key);
    return seen;
}
