/* How the operators' kernels share out their work. */
#pragma once

#include "common/launch.cuh"
#include "contract/operators.h"

/* Four blocks fill an sm75 SM. Without that figure, ptxas spills to make room for more. */
#define OPERATOR_KERNEL extern "C" __global__ __launch_bounds__(OPERATOR_THREADS, 4) void

/* A grid may be narrower than its work, so each thread takes every grid_threads()-th item. */
DEVICE uint32_t grid_thread() {
    return blockIdx.x * OPERATOR_THREADS + threadIdx.x;
}

DEVICE uint32_t grid_threads() {
    return gridDim.x * OPERATOR_THREADS;
}
