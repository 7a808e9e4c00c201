/* The epilogue: storing finished rows, in fp8, 16 bits or f32 to the output, or in f32 to scratch.
 */
#pragma once

#include "common/softmax.cuh"
#include "contract/expansion.h"
#include "contract/finish.h"
#include "ptx/cp_async.cuh"
#include "ptx/cvt.cuh"

DEVICE uint32_t pack_fp8(attn_dtype dtype, float4 values) {
    return fp8_pair_encode(dtype, values.x, values.y) | fp8_pair_encode(dtype, values.z, values.w)
                                                            << 16;
}

/* Scales and stores four channels. A 16-bit store is marked to leave the L2 cache early: written
 * back later at random moments, output would slow a long kernel's reads out of all proportion to
 * its size. */
DEVICE void store_four(const row_target &target, int channel, float4 values) {
    const float factor = target.factor;
    values = {values.x * factor, values.y * factor, values.z * factor, values.w * factor};
    if (target.dtype == ATTN_F32)
        *reinterpret_cast<float4 *>(target.out + 4 * channel) = values;
    else if (is_fp8_output(target.dtype))
        __stcs(reinterpret_cast<uint32_t *>(target.out + channel), pack_fp8(target.dtype, values));
    else
        __stcs(reinterpret_cast<uint2 *>(target.out + 2 * channel),
               {pack_pair<Traits::kOutDtype>(values.x, values.y),
                pack_pair<Traits::kOutDtype>(values.z, values.w)});
}

/* On sm75 at dim 256, and in f16 with three consumers, whatever ptxas derives from lane_index()
 * before the main loop would spill. */
DEVICE int storing_lane() {
    constexpr bool kIsCramped = (!kHasCpAsync && Traits::kVDim == 256) ||
                                (Traits::kTileRows == 192 && Traits::kKvDtype == ATTN_F16);
    return kIsCramped ? read_lane_id() % uint32_t{kWarp} : lane_index();
}

/* Transposes a 4 x 4 matrix whose rows lie in four neighbouring lanes. */
DEVICE void transpose_quad(uint32_t (&row)[4]) {
#pragma unroll
    for (int bit = 1; bit <= 2; bit *= 2) {
        const bool upper = storing_lane() & bit;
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

/* Two channels of a tile's 16-bit output. An f16 kernel that can read an expanded cache writes
 * either type, since the copy for bf16 queries may be f16. */
DEVICE uint32_t pack_output(attn_dtype dtype, float low, float high) {
    if constexpr (PTX_HAS_BF16_CVT && Traits::kKvDtype == ATTN_F16 && Traits::kTileRows > 0 &&
                  Traits::kQkDim <= EXPAND_MOST_DIM)
        return cvt_to_16_bit_pair(dtype == ATTN_BF16, low, high);
    else
        return pack_pair<Traits::kOutDtype>(low, high);
}

/* Normalises a warp's 16 rows and stores them straight from the output accumulator, in whole
 * 32-byte sectors. That needs no shared memory, so the next tile's loads need not wait for it.
 * state_of_half(half) gives the softmax state of each of the lane's two rows. */
template <int kCount, class State>
DEVICE void store_rows(const float (&out)[kCount], const run_params &params, const work_item &item,
                       int first_row, State state_of_half, int first_channel = 0) {
    const bool as_f32 = item.splits > 1 || params.results.out.dtype == ATTN_F32;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const int row = first_row + storing_lane() / 4 + 8 * half;
        const int dim = row < item.rows ? value_dim(&params.cache) - first_channel : 0;
        row_target target =
            finish_row(&params, &item, work_row_of(&params.shape, &item, min(row, item.rows - 1)),
                       state_of_half(half), dim > 0 && first_channel + lane_column() == 0);
        target.out += first_channel * (as_f32 ? 4 : is_fp8_output(target.dtype) ? 1 : 2);
        const auto scaled = [&](int block, int i) {
            return out[4 * block + 2 * half + i] * target.factor;
        };
        if (as_f32) {
            float2 *to = reinterpret_cast<float2 *>(target.out) + storing_lane() % 4;
#pragma unroll
            for (int block = 0; block < kCount / 4; block++)
                if (8 * block < dim)
                    to[4 * block] = {scaled(block, 0), scaled(block, 1)};
        } else if (is_fp8_output(target.dtype)) {
            uint16_t *to = reinterpret_cast<uint16_t *>(target.out) + storing_lane() % 4;
#pragma unroll
            for (int block = 0; block < kCount / 4; block++)
                if (8 * block < dim)
                    to[4 * block] =
                        fp8_pair_encode(target.dtype, scaled(block, 0), scaled(block, 1));
        } else {
            uint4 *to = reinterpret_cast<uint4 *>(target.out) + storing_lane() % 4;
#pragma unroll
            for (int first = 0; first < kCount / 4; first += 4) {
                uint32_t pairs[4] = {};
#pragma unroll
                for (int i = 0; i < 4 && first + i < kCount / 4; i++)
                    pairs[i] = pack_output(params.results.out.dtype, scaled(first + i, 0),
                                           scaled(first + i, 1));
                transpose_quad(pairs);
                if (8 * (first + storing_lane() % 4) < dim)
                    to[first] = {pairs[0], pairs[1], pairs[2], pairs[3]};
            }
        }
    }
    /* Without this, ptxas must assume that the lanes enter the caller's next loop diverged, and
     * then keeps none of that loop's state in uniform registers. */
    __syncwarp();
}
