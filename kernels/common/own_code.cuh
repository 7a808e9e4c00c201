/* Prefetching a kernel's own code into the L2 cache.
 *
 * A layer's matrix products evict the code. On sm90 the launch itself fetches a kernel's first
 * 64 KiB, within which a jump costs little. A short decode whose code lies past those takes about
 * 6 microseconds longer, or 1 with this prefetch. */
#pragma once

#include "common/warp.cuh"
#include "contract/launch.h"
#include "ptx/global.cuh"

/* One warp of each block calls this, and takes its share of the lines from `first` to `end`. */
DEVICE void prefetch_lines(const char *first, const char *end) {
    const char *line = first + (lane_index() * gridDim.x + blockIdx.x) * kCacheLineBytes;
#pragma unroll 1
    for (; line < end; line += kWarp * gridDim.x * kCacheLineBytes)
        prefetch_line(line);
    __syncwarp();
}

/* The same for the kernel's code. */
DEVICE void prefetch_code();

/* Takes the kernel's parameters, and defines prefetch_code. code_bounds is the code's first byte
 * and its end, or 0 unless code_bounds.py has rewritten it. */
#define DEFINE_PREFETCH_CODE(...)                                                                  \
    extern "C" {                                                                                   \
    __global__ void VARIANT_KERNEL(__VA_ARGS__);                                                   \
    __constant__ decltype(&VARIANT_KERNEL) code_bounds[2] = {VARIANT_KERNEL, VARIANT_KERNEL};      \
    }                                                                                              \
    DEVICE void prefetch_code() {                                                                  \
        prefetch_lines(reinterpret_cast<const char *>(code_bounds[0]),                             \
                       reinterpret_cast<const char *>(code_bounds[1]));                            \
    }
