/* What the consumers of both wgmma prefill loops share: their turns on the tensor cores, PV, and
 * staging their output. */
#pragma once

#include "common/epilogue.cuh"
#include "prefill/wgmma/pipeline.cuh"
#include "ptx/wgmma.cuh"

namespace prefill {

/* Those from 8 on are the decode teams'. */
enum NamedBarrier {
    kHandoverBarrier = 1,
    kFirstTurnBarrier,
    kFirstEndBarrier = kFirstTurnBarrier + 3
};

/* The ping-pong order: each warpgroup has a named barrier, on which the one before arrives. */
struct Turns {
    int group;

    DEVICE void begin() const {
        if (group == kConsumers - 1)
            pass();
    }

    DEVICE void await() const {
        barrier_sync(kFirstTurnBarrier + group, 2 * kGroupThreads);
    }

    DEVICE void pass() const {
        barrier_arrive(kFirstTurnBarrier + (group + 1) % kConsumers, 2 * kGroupThreads);
    }

    /* Group 0 consumes the last pass, so that the barrier ends with no arrival pending. Testing
     * `group` instead would hold a register until here. */
    static DEVICE void end() {
        if (warp_index() / 4 == kProducers)
            barrier_sync(kFirstTurnBarrier, 2 * kGroupThreads);
    }
};

/* Issues out = P V, or adds that to `out`. `values` is a Tile. */
template <class Tile, int kSteps>
DEVICE void issue_pv(float (&out)[Traits::kVDim / 2], const uint32_t (&probs)[kSteps][4],
                     Descriptor values, bool adds) {
    /* ptxas refuses more than 128 channels in a kernel that is launched with 128 registers. */
    constexpr int kAtOnce = kDequantises && Traits::kVDim > 128 ? 128 : Traits::kVDim;
#pragma unroll
    for (int channel = 0; channel < Traits::kVDim; channel += kAtOnce) {
#pragma unroll
        for (int step = 0; step < kSteps; step++)
            wgmma_pv<Traits::kPvType>(reinterpret_cast<float (&)[kAtOnce / 2]>(out[channel / 2]),
                                      probs[step],
                                      values.at(2 * channel / Tile::kLineBytes * Tile::kSlabBytes +
                                                16 * step * Tile::kLineBytes),
                                      step > 0 || adds);
    }
}

/* The state of an even lane's first row, or of an odd lane's second: see shuffle_half. */
DEVICE softmax_state lane_state(const Softmax &softmax) {
    const softmax_state states[2] = {softmax.row_state(0), softmax.row_state(1)};
    return lane_index() % 2 ? states[1] : states[0];
}

/* Normalises a warp's 16 rows of an unsplit item, writes their LSE, and puts them in the OutputTile
 * at `tile`. Returns the address in the output of the row whose lane_state is `ended`. */
DEVICE char *stage_rows(const float (&out)[Traits::kVDim / 2], const run_params &params,
                        const work_item &item, int first_row, float value_scale,
                        softmax_state ended, uint32_t tile) {
    const int lane = fresh_lane();
    const int half = lane % 2;
    const work_row row = row_of_lane(params, item, first_row, half);
    const bool writes = lane % 4 < 2 && first_row + lane / 4 + 8 * half < item.rows;
    const row_target target = finish_final(&params.results, row_token(&item, row), row.head,
                                           item_state(&item, ended), writes);
    const float factor = value_scale * target.factor;
    __syncwarp();
    const float factors[2] = {shuffle_half(factor, 0), shuffle_half(factor, 1)};
#pragma unroll
    for (int step = 0; step < Traits::kVDim / 16; step++) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++)
            pairs[i] = pack_output(params.results.out.dtype, out[8 * step + 2 * i] * factors[i % 2],
                                   out[8 * step + 2 * i + 1] * factors[i % 2]);
        store_operand<OutputTile>(pairs, tile, first_row, step);
    }
    return target.out;
}

} // namespace prefill
