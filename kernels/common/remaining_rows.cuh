/* The rows that no item stores: those of split-KV, which are combined from their splits, and those
 * of padding or a void batch, which are filled. COMBINE_THREADS threads of each block share them.
 */
#pragma once

#include "common/splits.cuh"
#include "contract/launch.h"

class RemainingRows {
  public:
    static constexpr int kWarps = COMBINE_THREADS / kWarp;

    /* Shared memory, through which the warps of a team add up their splits. */
    template <int kWidth>
    struct Sums {
        Channels<kWidth> out[kWarps][kWarp >> kMostGroupShift];
        softmax_state states[kWarps];
    };

    /* `warp` counts among the block's kWarps. */
    DEVICE RemainingRows(const run_results &results, const work_header &header, int warp)
        : results_(results), header_(header), warp_(warp) {}

    /* Combines `count` merges, as block number `rank` of `blocks`. `barrier` is a named barrier for
     * its warps. A lane takes kWidth channels, which must divide the head dim.
     *
     * A task is a slice of one row's channels. The more splits, the narrower the slices, so that a
     * warp loads all the splits at once. Past kWarp splits, a team of warps shares them.
     * Neighbouring tasks go to different blocks, since one SM loads slowly even from L2. */
    template <int kWidth>
    DEVICE void combine(const work_merge *merges, int count, uint32_t rank, uint32_t blocks,
                        Sums<kWidth> &by_warp, int barrier) const {
        const int shift = sharing_shift(count);
        const int group_shift = min(shift, kMostGroupShift);
        const int team_shift = shift - group_shift;
        const int member = warp_ & ((1 << team_shift) - 1);
        const int slice_lanes = kWarp >> group_shift;
        const uint32_t heads = results_.heads;
        const uint32_t slices = ceil_div(results_.dim, slice_lanes * kWidth);
        const uint32_t tasks = count * heads * slices;

#pragma unroll 1
        for (uint32_t first = rank; first < tasks; first += blocks * (kWarps >> team_shift)) {
            const uint32_t task = first + (warp_ >> team_shift) * blocks;
            if (task >= tasks && team_shift == 0)
                break;
            const uint32_t row = min(task, tasks - 1) / slices;
            const work_merge merge = merges[row / heads];
            const int head = row % heads;
            const int channel =
                (task % slices * slice_lanes + (lane_index() & (slice_lanes - 1))) * kWidth;
            const bool stores =
                task < tasks && member == 0 && lane_index() < slice_lanes && channel < results_.dim;
            char *out = token_at(&results_.out, merge.token, head);

            SplitSum<kWidth> total(group_shift);
            add_scratch(total, merge, head, channel, member * kWarp, kLaneSplits << shift,
                        task < tasks && channel < results_.dim);
            if (team_shift > 0)
                add_team(total, by_warp, 1 << team_shift, barrier);
            if (stores) {
                const row_target target =
                    finish_final(&results_, merge.token, head, total.state, channel == 0);
                store({out, target.dtype, target.factor}, channel, total.out.at);
            }
            __syncwarp();
        }
    }

    DEVICE bool needs_filling() const {
        return !list_is_ready(&header_, results_.tokens) || results_.flags & ATTN_RUN_ZERO_PADDING;
    }

    /* Gives padding rows zeros, if the run asks for that. If the run could not go ahead, it gives
     * all rows NaN, and reports why. */
    DEVICE void fill(uint64_t *fault) const {
        if (!RARELY(needs_filling()))
            return;
        const bool ready = list_is_ready(&header_, results_.tokens);
        wait_for_prior_kernel();
        if (blockIdx.x == 0 && warp_ == 0 && lane_index() == 0)
            run_is_ready(&results_, &header_, fault);
        const token_view &out = results_.out, &lse = results_.lse;
#pragma unroll 1
        for (int token = (ready ? header_.tokens : 0) + blockIdx.x;
             token < max(out.tokens, lse.tokens); token += gridDim.x) {
#pragma unroll 1
            for (int head = warp_; head < results_.heads; head += kWarps) {
                if (token < lse.tokens && lane_index() == 0)
                    *reinterpret_cast<float *>(token_at(&lse, token, head)) =
                        ready ? -INFINITY : NAN;
#pragma unroll 1
                for (int channel = lane_index(); token < out.tokens && channel < results_.dim;
                     channel += kWarp)
                    store({token_at(&out, token, head), out.dtype, 1.0F}, channel,
                          {ready ? 0.0F : NAN});
            }
        }
    }

  private:
    static constexpr int kWarpsShift = 3;
    static_assert(1 << kWarpsShift == kWarps && kWarps <= kLaneSplits, "a lane adds up a team");

    /* 1 << shift groups of lanes share a row's splits. More groups load them in fewer rounds, but
     * make more tasks, also of the rows with few splits. This sets the order of the sums, so it
     * depends on the work list alone, and is fixed for the splits of a batch-invariant plan. */
    DEVICE int sharing_shift(int merges) const {
        constexpr int kRowsPerSplit = 128; /* at which halving the rounds just pays */
        const int most = header_.most_splits;
        const int rows = merges * results_.heads * ceil_div(results_.dim, 4 * kWarp);
        int shift = most > kLaneSplits;
#pragma unroll 1
        while (kLaneSplits << shift < most && shift < kMostGroupShift + kWarpsShift &&
               rows << 2 * shift <= kRowsPerSplit * most)
            shift++;
        return shift;
    }

    /* Adds a round of splits from `first` on, and so every `stride` splits. The addresses are made
     * before the wait, which leaves less to do after it. `is_own` says that no other warp needs
     * these channels. */
    template <int kWidth>
    DEVICE void add_scratch(SplitSum<kWidth> &total, const work_merge &merge, int head, int channel,
                            int first, int stride, bool is_own) const {
        const uint32_t heads = results_.heads, dim = results_.dim;
        const uint32_t split_bytes = uniform(heads * dim * sizeof(float));
#pragma unroll 1
        do {
            const uint32_t row = merge.first_partial + first * heads + head;
            const softmax_state *state = results_.partial_states + (row + lane_index() * heads);
            const char *channels = reinterpret_cast<const char *>(
                results_.partial_out +
                ((row + total.first_split() * heads) * dim + min(channel, dim - kWidth)));
            wait_for_prior_kernel_after(state, channels);
            const int count = min(merge.splits - first, min(stride, kWarp));
            total.add(
                count, [&] { return *state; },
                [&](int i) {
                    const char *from = strided_address(channels, i, split_bytes);
                    ASSUME_GLOBAL(from);
                    return *reinterpret_cast<const Channels<kWidth> *>(from);
                });
            /* The lanes that share a line have read it in as many splits as they are. */
            const int split = lane_index() % kLaneSplits;
            discard_line_if(sizeof(Channels<kWidth>) * kLaneSplits == kCacheLineBytes && is_own &&
                                may_discard_partials(results_) &&
                                total.first_split() + split < count,
                            strided_address(channels, split, split_bytes));
            first += stride;
        } while (first < merge.splits);
        total.finish();
    }

    /* Makes the total of a team's first warp that of all its `size` warps. */
    template <int kWidth>
    DEVICE void add_team(SplitSum<kWidth> &total, Sums<kWidth> &by_warp, int size,
                         int barrier) const {
        const int place = lane_index() % (kWarp >> kMostGroupShift);
        if (lane_index() == place)
            by_warp.out[warp_][place] = total.out;
        if (lane_index() == 0)
            by_warp.states[warp_] = total.state;
        barrier_sync(barrier, COMBINE_THREADS);
        total = SplitSum<kWidth>(0);
        total.add(
            warp_ & (size - 1) ? 0 : size, [&] { return by_warp.states[warp_ + lane_index()]; },
            [&](int i) { return by_warp.out[warp_ + i][place]; });
        total.finish();
        barrier_sync(barrier, COMBINE_THREADS);
    }

    /* The output need not be aligned, so this stores single elements. */
    template <int kWidth>
    static DEVICE void store(const row_target &target, int channel, const float (&out)[kWidth]) {
        const auto store_as = [&](attn_dtype dtype) {
#pragma unroll
            for (int i = 0; i < kWidth; i++)
                element_store(target.out, dtype, channel + i, out[i] * target.factor);
        };
        if (target.dtype == ATTN_BF16)
            store_as(ATTN_BF16);
        else if (target.dtype == ATTN_F16)
            store_as(ATTN_F16);
        else if (is_fp8_output(target.dtype))
            store_as(target.dtype);
        else
            store_as(ATTN_F32);
    }

    const run_results &results_;
    const work_header &header_;
    const int warp_;
};
