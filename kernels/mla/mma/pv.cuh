/* A PV warp of kernel.cu. For its team's 32 rows and a quarter of V's channels, it rescales the
 * output accumulator, adds P V for each block, and runs the epilogue. It also loads. */
#pragma once

#include "common/epilogue.cuh"
#include "common/mma_products.cuh"
#include "mla/mma/loader.cuh"

namespace mla {

class PvWarp {
  public:
    DEVICE PvWarp(const run_params &params, Shared &shared, int warp)
        : params_(params), shared_(shared), team_(warp / kTeamPvWarps),
          first_channel_(warp % kTeamPvWarps * kChannels) {}

    DEVICE void run(Carry &carry) {
        const Loads loads(params_, shared_.job);
        Loader loader(params_, shared_, loads, team_);
        const int row_blocks = loads.of_queries - team_ * kTeamBlocks;
#pragma unroll 1
        for (int turn = -kTeams; turn <= loads.count; turn++) {
            if (loader.owns(turn + kTeams))
                loader.start(turn + kTeams);
            if (row_blocks > 0 && loads.has_values(turn - 1))
                add_block(loads.block_of(turn - 1), shared_.slot_of(turn - 1), row_blocks > 1);
            if (loader.owns(turn + 1))
                loader.finish(turn + 1);
            /* Apart from `finish`, RoPE's code slows other runs least. */
            if (Traits::kConverts && RARELY(params_.rope.pairs))
                loader.rotate(opaque(turn + 1));
            end_turns();
        }
#pragma unroll
        for (int rows = 0; rows < kTeamBlocks; rows++)
            if (rows < row_blocks)
                finish_rows(rows, handover(loads.block_of(loads.count), rows), carry);
    }

  private:
    static constexpr int kChannels = kValueDim / kTeamPvWarps;

    DEVICE const Handover &handover(uint32_t block, int rows) const {
        return shared_.handovers[block % 2][team_ * kTeamBlocks + rows];
    }

    DEVICE void add_block(int block, uint32_t slot, bool has_all_rows) {
        if (has_all_rows)
            add_to(out_, block, slot);
        else
            add_to(reinterpret_cast<float (&)[1][kChannels / 2]>(out_), block, slot);
    }

    template <int kBlocks>
    DEVICE void add_to(float (&out)[kBlocks][kChannels / 2], int block, uint32_t slot) const {
        uint32_t probs[kBlocks][1][4];
        Rescale rescales[kBlocks];
        bool moved = false;
#pragma unroll
        for (int rows = 0; rows < kBlocks; rows++) {
            const uint4 words = handover(block, rows).probs[lane_index()];
            const float2 factors = handover(block, rows).factors[lane_row(0)];
            memcpy(probs[rows][0], &words, sizeof words);
            rescales[rows] = {true, {factors.x, factors.y}};
            moved |= (factors.x != 1.0F) | (factors.y != 1.0F);
        }
        if (RARELY(__any_sync(kAllLanes, moved))) {
#pragma unroll
            for (int rows = 0; rows < kBlocks; rows++)
                rescales[rows].apply(out[rows]);
        }
        mma_pv<Slice<kChannels / 8>>(out, slot + 2 * first_channel_, probs);
    }

    DEVICE void finish_rows(int rows, const Handover &from, Carry &carry) {
        const float4 numbers = from.softmax[lane_index()];
        Softmax softmax = {{numbers.x, numbers.y}, {numbers.z, numbers.w}};
        if (ScaleCorrection<Codes<>>::applies(params_.cache.v_slots))
            apply_scale(out_[rows], shared_.references[team_ * kTeamBlocks + rows]);
        shared_.job.merge_stretches(carry, out_[rows], softmax, rows);
        store_rows(
            out_[rows], params_, shared_.job.item, 16 * (team_ * kTeamBlocks + rows),
            [&](int half) { return softmax.row_state(half); }, first_channel_);
    }

    const run_params &params_;
    Shared &shared_;
    const int team_;
    const int first_channel_;
    float out_[kTeamBlocks][kChannels / 2] = {};
};

} // namespace mla
