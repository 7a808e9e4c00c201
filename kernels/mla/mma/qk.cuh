/* A QK warp of kernel.cu. For its 16 rows it runs QK, the score policy and the softmax. */
#pragma once

#include "mla/mma/block.cuh"
#include "ptx/mma.cuh"

namespace mla {

class QkWarp {
  public:
    DEVICE QkWarp(const run_params &params, Shared &shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    DEVICE void run() {
        const Loads loads(params_, shared_.job);
        if (warp_ >= loads.of_queries)
            return end_turns(kTeams + loads.count + 1);
        end_turns(kTeams + warp_);
        take_queries(shared_.slot_of(warp_));
        end_turns(loads.of_queries - warp_);

        const cache_view &cache = params_.cache;
        Correction correction;
        Softmax softmax;
        int block = 0;
#pragma unroll 1
        for (int load = loads.of_queries; load < loads.count; load += 1 + loads.shift, block++) {
            float scores[kKeys / 2];
            const bool is_unmasked = shared_.is_unmasked[load % kListedLoads][lane_index() % kKeys];
            float scale = shared_.job.scale;
            multiply(scores, shared_.slot_of(load));
            if (Correction::applies(cache.k_slots))
                correction.apply_to_scores(scores, factors_of(load, 0));
            if (RARELY(!__all_sync(kAllLanes, is_unmasked)))
                scale = ScorePolicy(params_, shared_.job, 16 * warp_)
                            .apply_masked(scores, Loads::first_key(shared_.job) + block * kKeys);
            Rescale rescale = softmax.step(scores, scale);
            if (Correction::applies(cache.v_slots)) /* the PV warps rescale by these factors */
                correction.apply_to_probs(scores, rescale.factor, Rescale{rescale},
                                          factors_of(load, 1));
            hand_over(block, scores, rescale);
            end_turns();
            if (loads.shift)
                end_turns();
        }
        shared_.handovers[block % 2][warp_].softmax[lane_index()] = {
            softmax.max[0], softmax.max[1], softmax.sum[0], softmax.sum[1]};
        if (Correction::applies(cache.v_slots)) {
            float reference[1] = {1.0F};
            correction.finish(reference);
            if (lane_index() == 0)
                shared_.references[warp_] = reference[0];
        }
        end_turns();
    }

  private:
    using Correction = ScaleCorrection<Codes<>>;

    DEVICE uint32_t factors_of(uint32_t load, int tensor) const {
        return shared_address(shared_.factors[Traits::kConverts ? load % 2 : 0][tensor]);
    }

    DEVICE void take_queries(uint32_t slot) {
#pragma unroll
        for (int step = kHeldSteps; step < kSteps; step++) {
            uint32_t operand[4];
            load_operand<Slot>(operand, slot, 0, step);
            unheld(step) = {operand[0], operand[1], operand[2], operand[3]};
        }
#pragma unroll
        for (int step = 0; step < kHeldSteps; step++)
            load_operand<Slot>(queries_[step], slot, 0, step);
    }

    DEVICE uint4 &unheld(int step) const {
        return shared_.queries[warp_][step - kHeldSteps][lane_index()];
    }

    /* The steps that are not held are spread among the others, which hide their loads. */
    static DEVICE constexpr int step_at(int i) {
        constexpr int kUnheld = kSteps - kHeldSteps;
        const int earlier = i * kUnheld / kSteps;
        return (i + 1) * kUnheld / kSteps > earlier ? kHeldSteps + earlier : i - earlier;
    }

    /* Odd and even steps have sums of their own, or each MMA would wait for the last but one. */
    DEVICE void multiply(float (&scores)[kKeys / 2], uint32_t slot) const {
        const int lane = lane_index();
        const uint32_t place = slot + Slot::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
        float sums[2][kKeys / 2] = {};
#pragma unroll
        for (int i = 0; i < kSteps; i++) {
            const int step = step_at(i);
            uint32_t q[4], k[4];
            if (step < kHeldSteps) {
                memcpy(q, queries_[step], sizeof q);
            } else {
                const uint4 words = unheld(step);
                memcpy(q, &words, sizeof q);
            }
            load_matrices(k, Slot::moved(place, 0, 2 * step));
            mma<kOperandType>(sums[i % 2], q, k[0], k[1]);
            mma<kOperandType>(sums[i % 2] + 4, q, k[2], k[3]);
        }
#pragma unroll
        for (int i = 0; i < kKeys / 2; i++)
            scores[i] = sums[0][i] + sums[1][i];
    }

    DEVICE void hand_over(int block, const float (&probs)[kKeys / 2],
                          const Rescale &rescale) const {
        Handover &handover = shared_.handovers[block % 2][warp_];
        uint32_t words[1][4];
        pack_probs(words, probs);
        handover.probs[lane_index()] = {words[0][0], words[0][1], words[0][2], words[0][3]};
        if (lane_column() == 0)
            handover.factors[lane_row(0)] = {rescale.factor[0], rescale.factor[1]};
    }

    const run_params &params_;
    Shared &shared_;
    const int warp_;
    uint32_t queries_[kHeldSteps][4];
};

} // namespace mla
