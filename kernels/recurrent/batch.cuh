/* The check of a batch's offsets that every block makes, so that bad ones void the whole call. */
#pragma once

#include "common/warp.cuh"
#include "contract/ops/state_batch.h"

/* The whole block must call it. */
DEVICE bool block_finds_offsets_good(const state_batch &batch) {
    if (!batch.offsets.dtype)
        return true;
    bool good = true;
#pragma unroll 4
    for (int32_t i = threadIdx.x; i < batch.offsets.count; i += blockDim.x)
        good &= state_offset_is_good(&batch, i);
    return __syncthreads_and(good);
}

/* The same, and for a void batch the grid reports the fault and fills the output with NaN. */
DEVICE bool check_offsets_or_void(const state_batch &batch, const token_view &out, int32_t heads,
                                  int32_t channels) {
    if (block_finds_offsets_good(batch))
        return true;
    if (blockIdx.x == 0 && threadIdx.x == 0)
        report_bad_offset(&batch);
#pragma unroll 1
    for (int32_t row = blockIdx.x; row < batch.rows; row += gridDim.x)
#pragma unroll 1
        for (int32_t head = 0; head < heads; head++)
#pragma unroll 1
            for (int32_t channel = threadIdx.x; channel < channels; channel += blockDim.x)
                float_store(token_at(&out, row, head), out.dtype, channel, filler_of(true));
    return false;
}
