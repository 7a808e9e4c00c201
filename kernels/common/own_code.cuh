/* Prefetching a kernel's own code into the L2 cache.
 *
 * A layer's matrix products evict the code, and the wgmma prefill kernels have over 200 KB of it.
 * Fetched as it runs, each jump to a cold line would wait for memory. */
#pragma once

#include "common/warp.cuh"
#include "contract/launch.h"
#include "ptx/global.cuh"

extern "C" __global__ void VARIANT_KERNEL(const __grid_constant__ run_params params,
                                          const __grid_constant__ prefill_maps maps);

/* The code's first byte and its end. Both are 0 unless code_bounds.py has rewritten them. */
extern "C" {
__constant__ decltype(&VARIANT_KERNEL) code_bounds[2] = {VARIANT_KERNEL, VARIANT_KERNEL};
}

/* One warp of each block calls this, and takes its share. */
DEVICE void prefetch_code() {
    const char *end = reinterpret_cast<const char *>(code_bounds[1]);
    const char *line = reinterpret_cast<const char *>(code_bounds[0]) +
                       (lane_index() * gridDim.x + blockIdx.x) * kCacheLineBytes;
#pragma unroll 1
    for (; line < end; line += kWarp * gridDim.x * kCacheLineBytes)
        prefetch_line(line);
    __syncwarp();
}
