/* mma.sync on fp32 operands, of whose mantissas it reads the first 10 bits. It needs sm80. */
#pragma once

#include "ptx/device.cuh"

/* sums[0..3] += a (16 x 8) times b (8 x 8). Lane 4i + j has rows i and i + 8 of column j of `a`,
 * and then of column j + 4. Of column i of `b`, it has rows j and j + 4. */
DEVICE void mma_tf32(float *sums, const float (&a)[4], float b0, float b1) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
          "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}
