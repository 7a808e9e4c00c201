/* The rows that no item stores: those of split-KV, which are combined from their splits, and those
 * of padding or a void batch, which are filled. COMBINE_THREADS threads of each block share them.
 */
#pragma once

#include "common/splits.cuh"

class RemainingRows {
  public:
    static constexpr int kWarps = COMBINE_THREADS / kWarp;

    /* Shared memory, through which warps add up their splits. */
    template <int kWidth>
    using Sums = Partial<kWidth>[kWarps][kWarp];

    /* `warp` counts among the block's kWarps. */
    DEVICE RemainingRows(const run_results &results, const work_header &header, int warp)
        : results_(results), header_(header), warp_(warp) {}

    /* Combines `count` merges, as block number `rank` of `blocks`. `barrier` is a named barrier for
     * its warps. A task is 32 * kWidth channels of one row. 1 << shift warps share its splits,
     * enough that each warp has about one round of loads. */
    template <int kWidth>
    DEVICE void combine(const work_merge *merges, int count, uint32_t rank, uint32_t blocks,
                        Sums<kWidth> &by_warp, int barrier) const {
        const uint32_t q_heads = results_.heads;
        const uint32_t slices = ceil_div(results_.dim, kWarp * kWidth);
        const uint32_t tasks = count * q_heads * slices;
        int shift = 0;
        while (1 << shift < kWarps && kInFlight << shift < header_.most_splits)
            shift++;
        const int member = warp_ & ((1 << shift) - 1);

        for (uint32_t first = rank * (kWarps >> shift); first < tasks;
             first += blocks * (kWarps >> shift)) {
            const uint32_t task = min(first + (warp_ >> shift), tasks - 1);
            const work_merge merge = merges[task / slices / q_heads];
            const int head = task / slices % q_heads;
            const int channel = (task % slices * kWarp + lane_index()) * kWidth;
            wait_for_prior_kernel();

            Partial<kWidth> total;
            total.template add_scratch<kInFlight>(results_, merge, head, channel,
                                                  member * kInFlight, kInFlight << shift);
            if (shift > 0) {
                by_warp[warp_][lane_index()] = total;
                barrier_sync(barrier, COMBINE_THREADS);
                if (member == 0)
                    total.template add<kWarps - 1>((1 << shift) - 1, [&](int i) {
                        return by_warp[warp_ + 1 + i][lane_index()];
                    });
                barrier_sync(barrier, COMBINE_THREADS);
            }
            if (member == 0 && channel < results_.dim && first + (warp_ >> shift) < tasks)
                store(finish_final(&results_, merge.token, head, total.state, channel == 0),
                      channel, total.out.at);
        }
    }

    /* Gives padding rows zeros, if the run asks for that. If the run could not go ahead, it gives
     * all rows NaN, and reports why. */
    DEVICE void fill(uint64_t *fault) const {
        const bool ready = list_is_ready(&header_, results_.tokens);
        if (!RARELY(!ready || results_.flags & ATTN_RUN_ZERO_PADDING))
            return;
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
    static constexpr int kInFlight = 8; /* splits that a warp loads at once */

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
