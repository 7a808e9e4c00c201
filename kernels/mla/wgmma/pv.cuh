/* A warp of a PV warpgroup (see pipeline.cuh), for a 16-bit cache. For its 16 rows and half of V's
 * channels, it rescales the output accumulator, adds P V for each block, and runs the epilogue. */
#pragma once

#include "mla/wgmma/roles.cuh"

namespace mla {

class PvWarp : PvRole {
  public:
    static constexpr int kRegisters = kGrouped ? 168 : 160;

    DEVICE PvWarp(const run_params &params, Shared &shared, int warp)
        : PvRole(params, shared), first_row_(warp % kGroupWarps * 16),
          first_channel_(warp / kGroupWarps * kChannels) {}

    DEVICE void run() {
        Carry carry;
        for (uint32_t count = 0;; count++) {
            const BlockedJob &job = shared_.jobs.await(count);
            const int blocks = uniform(job.blocks);
            if (blocks < 0)
                return;
            wait_for_prior_kernel();
#pragma unroll
            for (int stage = 0; stage < kQueryStages; stage++, at_ = at_.next())
                if constexpr (kGrouped)
                    fill_stage(at_, false);
#pragma unroll 1
            for (int block = 0; kGrouped && block < min(blocks, kLead); block++)
                fill_stage(block ? at_.next() : at_, true);
            Accumulator out = {};
#pragma unroll 1
            for (int left = blocks; left > 0;) {
                if (kGrouped && left > kLead)
                    fill_stage(at_.next().next(), true);
                add_block(out, carry, job);
                end_stretch(out, carry, job, --left);
            }
            epilogue(job, out);
        }
    }

  private:
    static constexpr int kChannels = kValueDim / 2;
    /* The channels of one wgmma. ptxas refuses a wider product in a kernel that is launched with
     * 128 registers. */
    static constexpr int kRunDim = 128;

    using Accumulator = float[kChannels / 2];
    using Run = float[kRunDim / 2];

    /* Every stage of a grouped cache passes through these warps, which would otherwise wait for
     * most of each block. They work kLead blocks ahead of their PV. */
    static constexpr int kLead = 2;

    /* Dequantises this warp's four rows, if the stage `has_codes`. A half of the warp has rows that
     * are four apart, whose codes lie in different banks. */
    DEVICE void fill_stage(Cursor<kStages> at, bool has_codes) const {
        const int warp = warp_index() % kPvWarps, lane = fresh_lane();
        const int row = warp / 2 * 8 + warp % 2 * 2 + lane / kRowLanes % 2 * 4 + lane / 16;
        shared_.landed[at.stage()].wait(at.parity());
        if (has_codes)
            dequantise_groups(params_.cache, lane % kRowLanes, shared_.place_of(at, row));
        shared_.loaded.full[at.stage()].arrive();
    }

    DEVICE void add_block(Accumulator &out, Carry &carry, const BlockedJob &job) {
        if (separate_values_)
            at_ = at_.next();
        const float2 factors = await_probs().factors[first_row_ / 2 + lane_row(0)];
        const bool moved = __any_sync(kAllLanes, (factors.x != 1.0F) | (factors.y != 1.0F));
        const Rescale rescale = {moved, {factors.x, factors.y}};
        rescale.apply(out);
        if (RARELY(moved) && job.blocks > kStretch)
            carry.record_rescale(rescale);
        multiply_pv(out);
        shared_.loaded.release(at_);
        at_ = at_.next();
        release_probs();
    }

    DEVICE void multiply_pv(Accumulator &out) const {
        const int first_chunk = probs_at_.stage() * 2 * kKeys / kChunkBytes;
        const Descriptor probs =
            Descriptor::of(ProbTile::moved(shared_address(shared_.probs), 0, first_chunk), 0);
        const Descriptor tile =
            Descriptor::of(shared_address(shared_.ring[at_.stage()]) +
                               first_channel_ / kSlabDim * StageTile::kSlabBytes,
                           StageTile::kSlabBytes);
        pin(out);
        wgmma_fence();
#pragma unroll
        for (int channel = 0; channel < kChannels; channel += kRunDim) {
#pragma unroll
            for (int key = 0; key < kKeys; key += 16)
                wgmma_pv<Traits::kPvType>(reinterpret_cast<Run &>(out[channel / 2]),
                                          probs.at(2 * key),
                                          tile.at(channel / kSlabDim * StageTile::kSlabBytes +
                                                  key * StageTile::kLineBytes));
        }
        wgmma_commit();
        wgmma_wait<0>();
        pin(out);
    }

    DEVICE void epilogue(const BlockedJob &job, const Accumulator &out) {
        const softmax_state *states = await_probs().states + first_row_;
        if (uniform(first_row_ < job.item.rows))
            store_rows(
                out, params_, job.item, first_row_,
                [&](int half) { return states[lane_row(half)]; }, uniform(first_channel_));
        end_job(job);
    }

    const int first_row_; /* this warp's first row of the item */
    const int first_channel_;
};

} // namespace mla
