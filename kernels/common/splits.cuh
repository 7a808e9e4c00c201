/* Adding up the splits of a split-KV row, in a warp.
 *
 * Every split run ends with this, so the chain from the loads to the sum is short. Each lane loads
 * the softmax state of one split, and finds that split's weight. The lanes also form 1, 2 or 4
 * groups, each of which loads the channels of kLaneSplits splits. */
#pragma once

#include "common/warp.cuh"
#include "contract/finish.h"
#include "ptx/global.cuh"

constexpr int kLaneSplits = 8;
constexpr int kMostGroupShift = 2;

static_assert(kLaneSplits << kMostGroupShift == kWarp, "a lane loads each split's state");

/* Neighbouring channels of a row's unnormalised output. */
template <int kWidth>
struct alignas(sizeof(float) * kWidth) Channels {
    float at[kWidth];
};

/* A partial row is read once. Its lines are then discarded, or the L2 cache would write them to
 * memory while the next kernel runs. That needs each line to lie within one row. */
DEVICE bool may_discard_partials(const run_results &results) {
    const uint32_t bits = reinterpret_cast<uint64_t>(results.partial_out) | results.dim * 4;
    return bits % kCacheLineBytes == 0;
}

/* The largest of the lanes' numbers. A lane with NaN may make it NaN. */
DEVICE float largest_of_lanes(float own) {
    const auto flip_negative = [](int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); };
    return __int_as_float(flip_negative(warp_max(flip_negative(__float_as_int(own)))));
}

template <int kWidth>
class SplitSum {
  public:
    Channels<kWidth> out = {};
    softmax_state state = {-INFINITY, 0.0F};

    DEVICE explicit SplitSum(int group_shift) : group_shift_(group_shift) {}

    /* This lane's first split, within a round of kLaneSplits for each group. */
    DEVICE int first_split() const {
        return (lane_index() >> (5 - group_shift_)) * kLaneSplits;
    }

    /* Adds a round of `count` splits. own_state() gives the state of the split with this lane's
     * number, and channels(i) this lane's channels of split first_split() + i. */
    template <class State, class Load>
    DEVICE void add(int count, State own_state, Load channels) {
        softmax_state own = {-INFINITY, 0.0F};
        if (lane_index() < count)
            own = own_state();
        Channels<kWidth> splits[kLaneSplits] = {};
#pragma unroll
        for (int i = 0; i < kLaneSplits; i++)
            if (i < count - first_split())
                splits[i] = channels(i);
        __syncwarp(); /* or ptxas would wait for the state before it had issued those loads */

        const float max = fmaxf(state.max, largest_of_lanes(own.max));
        const float weight = state_shift(own, max);
        if (state.max != -INFINITY) {
            const float earlier = state_shift(state, max);
            state.sum *= earlier;
#pragma unroll
            for (int channel = 0; channel < kWidth; channel++)
                out.at[channel] *= earlier;
        }
        state = {max, fmaf(own.sum, weight, state.sum)};
#pragma unroll
        for (int i = 0; i < kLaneSplits; i++) {
            const float of_split = __shfl_sync(kAllLanes, weight, first_split() + i);
#pragma unroll
            for (int channel = 0; channel < kWidth; channel++)
                out.at[channel] = fmaf(splits[i].at[channel], of_split, out.at[channel]);
        }
    }

    /* Follows the last round, and gives every group the sums of all. */
    DEVICE void finish() {
        state.sum = lanes_sum(state.sum);
#pragma unroll
        for (int shift = 1; shift <= kMostGroupShift; shift++) {
#pragma unroll
            for (int channel = 0; channel < kWidth; channel++) {
                const float other = __shfl_xor_sync(kAllLanes, out.at[channel], kWarp >> shift);
                out.at[channel] += shift <= group_shift_ ? other : 0.0F;
            }
        }
    }

  private:
    int group_shift_;
};
