/* Prefetching a range of global memory with one instruction, from sm90 on. */
#pragma once

#include "ptx/device.cuh"

/* Into the L2 cache. The address and the size are multiples of 16. Older GPUs do nothing. */
DEVICE void prefetch_range(const char *from, uint32_t bytes) {
    if constexpr (PTX_ARCH >= 900)
        asm volatile(
            "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(from)),
            "r"(bytes));
}
