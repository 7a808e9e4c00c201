/* What a QK warp and a PV warp of pipeline.cuh do whatever the cache's format: they pass through
 * the two rings, and end a job. */
#pragma once

#include "common/carry.cuh"
#include "mla/wgmma/combine.cuh"
#include "mla/wgmma/pipeline.cuh"

namespace mla {

class QkRole {
  public:
    DEVICE QkRole(const run_params &params, Shared &shared, int warp)
        : params_(params), shared_(shared),
          separate_values_(uniform(!values_in_keys(params.cache))), first_row_(16 * warp) {}

  protected:
    /* Frees a stage that the PV warps do not read. Its barrier expects their arrivals, so each QK
     * warp arrives for two of them. */
    DEVICE void release_stage() {
#pragma unroll
        for (int i = 0; i < kPvWarps / kGroupWarps; i++)
            shared_.loaded.empty[at_.stage()].arrive();
    }

    /* Follows a block's QK. */
    DEVICE void leave_keys() {
        if (separate_values_)
            release_stage();
        at_ = at_.next();
    }

    /* A block's P is posted only once its V has landed, so PV never stalls on a load. */
    DEVICE void await_values() {
        if (separate_values_) {
            shared_.loaded.wait_full(at_);
            at_ = at_.next();
        }
    }

    DEVICE void store_probs(const float (&probs)[kKeys / 2], const Rescale &rescale) {
        uint32_t operands[kKeys / 16][4];
        pack_probs(operands, probs);
#pragma unroll
        for (int step = 0; step < kKeys / 16; step++)
            store_operand<ProbTile>(operands[step], shared_address(shared_.probs), first_row_,
                                    probs_at_.stage() * kKeys / 16 + step);
        if (lane_column() == 0)
            shared_.stats[probs_at_.stage()].factors[first_row_ / 2 + lane_row(0)] = {
                rescale.factor[0], rescale.factor[1]};
    }

    DEVICE void post_if(bool wanted) {
        shared_.scored.full[probs_at_.stage()].arrive_if(wanted);
        probs_at_ = wanted ? probs_at_.next() : probs_at_;
    }

    DEVICE void post_states(const Softmax &softmax) {
        shared_.scored.wait_empty(probs_at_);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const softmax_state state = softmax.row_state(half);
            if (lane_column() == 0)
                shared_.stats[probs_at_.stage()].states[first_row_ + lane_row(half)] = state;
        }
        __syncwarp();
        post_if(true);
    }

    const run_params &params_;
    Shared &shared_;
    const bool separate_values_; /* V does not lie within K, and has stages of its own */
    const int first_row_;        /* this warp's first row of the item */
    Cursor<kStages> at_;
    Cursor<kProbStages> probs_at_;
};

class PvRole {
  protected:
    static constexpr int kStretch = kStretchKeys / kKeys; /* blocks in a stretch: see carry.cuh */

    DEVICE PvRole(const run_params &params, Shared &shared)
        : params_(params), shared_(shared),
          separate_values_(uniform(!values_in_keys(params.cache))) {}

    DEVICE const RowStats &await_probs() const {
        shared_.scored.wait_full(probs_at_);
        return shared_.stats[probs_at_.stage()];
    }

    DEVICE void release_probs() {
        shared_.scored.empty[probs_at_.stage()].arrive();
        probs_at_ = probs_at_.next();
    }

    /* A stretch ends where the blocks that are `left` are a multiple of kStretch. */
    template <int kCount>
    DEVICE void end_stretch(float (&out)[kCount], Carry &carry, const BlockedJob &job, int left) {
        if (RARELY(left % kStretch == 0 && uniform(job.blocks) > kStretch))
            carry.end_stretch(out, job.blocks - left <= kStretch, left == 0);
    }

    /* Follows the stores of the output. */
    DEVICE void end_job(const BlockedJob &job) {
        if (uniform(job.combines))
            combine_if_last(job.item);
        release_probs();
    }

    /* The thread block that stores an item's last split combines all the splits. */
    DEVICE void combine_if_last(const work_item &item) {
        constexpr int kThreads = kPvWarps * kWarp;
        const int warp = warp_index() % kPvWarps;
        barrier_sync(kPvBarrier, kThreads);
        if (warp == 0 && lane_index() == 0)
            shared_.came_last = split_came_last(params_, item);
        barrier_sync(kPvBarrier, kThreads);
        const int rows = shared_.came_last ? item.rows : 0;
#pragma unroll 1
        for (int row = warp; row < rows; row += kPvWarps)
            combine_channels<kValueDim / kWarp, 2, 4 * kWarp>(params_, item, row, 4 * lane_index());
        __syncwarp();
    }

    const run_params &params_;
    Shared &shared_;
    const bool separate_values_; /* V does not lie within K, and has stages of its own */
    Cursor<kStages> at_;
    Cursor<kProbStages> probs_at_;
};

} // namespace mla
