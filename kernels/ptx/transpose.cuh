/* movmatrix: transposing an MMA's fragments without shared memory. */
#pragma once

#include "ptx/device.cuh"

/* Of an 8 x 8 matrix of 16-bit elements, of which lanes 4i to 4i + 3 hold row i. */
DEVICE uint32_t transposed_matrix(uint32_t pair) {
    uint32_t transposed;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(pair));
    return transposed;
}
