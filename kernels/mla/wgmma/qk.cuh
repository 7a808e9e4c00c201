/* A warp of the QK warpgroup (see pipeline.cuh), for a 16-bit cache. For its 16 rows it runs QK,
 * the score policy and the softmax, and passes P to the PV warpgroups through shared memory. */
#pragma once

#include "mla/wgmma/roles.cuh"

namespace mla {

class QkWarp : QkRole {
  public:
    static constexpr int kRegisters = kGrouped ? 144 : kHoldsMore ? 160 : 152;

    using QkRole::QkRole;

    DEVICE void run() {
        for (uint32_t count = 0;; count++) {
            const BlockedJob &job = shared_.jobs.await(count);
            const int blocks = uniform(job.blocks);
            if (blocks < 0)
                return;
            wait_for_prior_kernel();
            take_queries();
            Softmax softmax;
            softmax_blocks(job, blocks, softmax);
            post_states(softmax);
        }
    }

  private:
    using Scores = float[1][kKeys / 2];

    static constexpr int kSteps = kKeyDim / 16;
    static constexpr int kHeldSteps = kHeldDim / 16;
    /* A block's P is posted when QK for the next block has issued this many steps, so that PV runs
     * on the tensor cores during that next block's softmax. */
    static constexpr int kPostStep = 24;

    /* Moves Q out of the ring: kHeldDim channels to registers, and the rest to shared.queries. */
    DEVICE void take_queries() {
        const Cursor<kStages> second = at_.next();
        shared_.loaded.wait_full(at_);
        shared_.loaded.wait_full(second);
        const uint32_t tile =
            shared_address(shared_.ring[(first_row_ < kKeys ? at_ : second).stage()]);
#pragma unroll
        for (int step = kHeldSteps; step < kSteps; step++) {
            uint32_t operand[4];
            load_operand<StageTile>(operand, tile, first_row_ % kKeys, step);
            store_operand<QueryTile>(operand, shared_address(shared_.queries), first_row_,
                                     step - kHeldSteps);
        }
#pragma unroll
        for (int step = 0; step < kHeldSteps; step++)
            load_operand<StageTile>(queries_[step], tile, first_row_ % kKeys, step);
        pin(queries_);
        fence_async_proxy();
        barrier_sync(kQkBarrier, kGroupWarps * kWarp);
#pragma unroll
        for (int stage = 0; stage < kQueryStages; stage++, at_ = at_.next())
            release_stage();
    }

    /* A gathering kernel for a 16-bit cache gets only plans that select. */
    DEVICE bool takes_seen_keys() const {
        return kGathers && (!kGrouped || pages_are_selected(&params_.shape));
    }

    /* The end of the run of unmasked blocks that begins at `block`, or at most `block` if there is
     * none. With selected pages there never is. */
    DEVICE int unmasked_end(const BlockedJob &job, int block) const {
        const bool unmasked = job.first_key + block * kKeys >= job.unmasked.begin &&
                              !pages_are_selected(&params_.shape);
        return uniform(unmasked ? (job.unmasked.end - job.first_key) / kKeys : 0);
    }

    /* Most blocks are unmasked, and go through the inner loop, which has no tests. */
    DEVICE void softmax_blocks(const BlockedJob &job, int blocks, Softmax &softmax) {
        const ScorePolicy policy(params_, job, first_row_);
        int block = 0;
#pragma unroll 1
        for (; takes_seen_keys() && block < blocks; block++)
            step(softmax, block > 0,
                 [&](Scores &scores) { return policy.apply_selected(scores[0], seen_); });
#pragma unroll 1
        while (!takes_seen_keys() && block < blocks) {
            const int key = job.first_key + block * kKeys;
            /* The grouped kernel has no registers for the test of `apply`. */
            step(softmax, block > 0, [&](Scores &scores) {
                return kGrouped ? policy.apply_masked(scores[0], key) : policy.apply(scores, key);
            });
            const int end = unmasked_end(job, ++block);
            policy.with_unmasked_rows([&](auto begin_rows) {
                const auto rows = begin_rows();
#pragma unroll 1
                for (; block < end; block++)
                    step(softmax, true, [&](Scores &scores) {
                        return rows.apply(scores[0], job.first_key + block * kKeys);
                    });
            });
        }
        fence_async_proxy();
        __syncwarp();
        post_if(blocks > 0);
    }

    /* One block: QK, then apply_policy(scores) for the score policy, then the softmax. `has_probs`
     * says that the previous block's P is still to be posted. The proxy fence covers the stores of
     * that P as well as keys that came by cp.async. */
    template <class ApplyPolicy>
    DEVICE void step(Softmax &softmax, bool has_probs, ApplyPolicy apply_policy) {
        Scores scores;
        shared_.loaded.wait_full(at_);
        if constexpr (kGathers)
            seen_ = shared_.seen[at_.stage()];
        fence_async_proxy();
        __syncwarp();
        wgmma_fence();
        issue_qk(scores[0], Descriptor::of(shared_address(shared_.ring[at_.stage()]), 0),
                 has_probs);
        wgmma_commit();
        shared_.scored.wait_empty(probs_at_);
        wgmma_wait<0>();
        pin(scores[0]);
        leave_keys();

        const float scale = apply_policy(scores);
        const Rescale rescale = softmax.step(scores[0], scale);
        store_probs(scores[0], rescale);
        await_values();
    }

    template <int kStep = 0>
    DEVICE void issue_qk(float (&scores)[kKeys / 2], Descriptor keys, bool has_probs) {
        if constexpr (kStep == kPostStep)
            post_if(has_probs);
        const uint64_t key_step = keys.at(step_offset<StageTile>(kStep));
        if constexpr (kStep < kHeldSteps) {
            wgmma_qk<Traits::kQkType, (kStep > 0)>(scores, queries_[kStep], key_step);
        } else {
            const Descriptor queries = Descriptor::of(shared_address(shared_.queries), 0);
            wgmma_qk<Traits::kQkType, true>(
                scores, queries.at(step_offset<QueryTile>(kStep - kHeldSteps)), key_step);
        }
        if constexpr (kStep + 1 < kSteps)
            issue_qk<kStep + 1>(scores, keys, has_probs);
    }

    uint32_t queries_[kHeldSteps][4];
    uint32_t seen_; /* of the present block: see Shared::seen */
};

} // namespace mla
