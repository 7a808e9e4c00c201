/* Writing finished rows: as the query's type, or as f32 to the output or to scratch. */
#pragma once

#include "common/softmax.cuh"
#include "contract/finish.h"

/* Final rows leave the L2 cache early: written back at random later, they would cost the reads of a
 * long kernel far more than their size. */
DEVICE void store_four(const row_target &target, int channel, float4 values) {
    const float factor = target.factor;
    values = {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
    if (target.dtype == ATTN_F32)
        *reinterpret_cast<float4 *>(target.out + 4 * channel) = values;
    else
        __stcs(reinterpret_cast<uint2 *>(target.out + 2 * channel),
               {pack_pair(values.x, values.y), pack_pair(values.z, values.w)});
}

/* With an fp8 cache, accumulator blocks 2i and 2i + 1 hold the even and the odd channels of a run
 * of 16, so a lane has four neighbours: these, from channel 16 * run + 2 * lane_column() on. */
template <int kCount>
DEVICE float4 interleaved_four(const float (&values)[kCount], int half, int run) {
    const int i = 8 * run + 2 * half;
    constexpr float kGain = Traits::kFp8Gain;
    return {values[i] * kGain, values[i + 4] * kGain, values[i + 1] * kGain, values[i + 5] * kGain};
}

/* Transposes a 4 x 4 matrix whose rows lie in four neighbouring lanes. */
DEVICE void transpose_quad(uint32_t (&row)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        const bool upper = lane_index() & bit;
#pragma unroll
        for (int low = 0; low < 4; low++) {
            if (low & bit)
                continue;
            const uint32_t got = __shfl_xor_sync(kAllLanes, upper ? row[low] : row[low + bit], bit);
            row[low] = upper ? got : row[low];
            row[low + bit] = upper ? row[low + bit] : got;
        }
    }
}

/* Stores a warp's 16 rows of a tile straight from its accumulator, in whole 32-byte sectors. That
 * needs no shared memory, so the next tile's loads need not wait for it. */
template <int kCount, class State>
DEVICE void store_rows(const float (&values)[kCount], const run_params &params,
                       const work_item &item, int first_row, State state_of_half) {
    const bool as_f32 = item.parts > 1 || params.out.dtype == ATTN_F32;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = first_row + lane_row(half);
        const int dim = row < item.rows ? params.cache.v.dim : 0;
        const row_target target =
            finish_row(&params, &item, work_row_of(&params.shape, &item, min(row, item.rows - 1)),
                       state_of_half(half), dim > 0 && lane_column() == 0);
        const auto scaled = [&](int block, int i) {
            return values[4 * block + 2 * half + i] * target.factor;
        };
        if constexpr (Traits::kFp8) {
#pragma unroll
            for (int run = 0; run < kCount / 8; run++)
                if (16 * run < dim)
                    store_four(target, 16 * run + 2 * lane_column(),
                               interleaved_four(values, half, run));
        } else if (as_f32) {
            float2 *out = reinterpret_cast<float2 *>(target.out) + lane_index() % 4;
#pragma unroll
            for (int block = 0; block < kCount / 4; block++)
                if (8 * block < dim)
                    out[4 * block] = {scaled(block, 0), scaled(block, 1)};
        } else {
            uint4 *out = reinterpret_cast<uint4 *>(target.out) + lane_index() % 4;
#pragma unroll
            for (int first = 0; first < kCount / 4; first += 4) {
                uint32_t pairs[4];
#pragma unroll
                for (int i = 0; i < 4; i++)
                    pairs[i] = pack_pair(scaled(first + i, 0), scaled(first + i, 1));
                transpose_quad(pairs);
                if (8 * (first + lane_index() % 4) < dim)
                    out[first] = {pairs[0], pairs[1], pairs[2], pairs[3]};
            }
        }
    }
    /* Without this, ptxas must assume that lanes enter the caller's next loop apart, and then keeps
     * none of its state in uniform registers. */
    __syncwarp();
}
