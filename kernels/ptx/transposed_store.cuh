/* stmatrix with a transpose, which needs sm90. */
#pragma once

#include "ptx/device.cuh"

/* Lanes 8i to 8i + 7 give the addresses of the rows into which matrix i's columns go. */
DEVICE void store_matrices_transposed(const uint32_t (&from)[4], uint32_t row) {
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(row),
        "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
        : "memory");
}
