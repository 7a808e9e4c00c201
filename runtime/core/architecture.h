/* What the library knows of each GPU architecture, and of the CPU. */
#pragma once

#include <stdbool.h>

#include "attn.h"
#include "core/cost_model.h"

enum {
    OLDEST_GPU = ATTN_ARCH_SM75,
    DRIVER_SHARED_BYTES = 1024 /* of an SM's shared memory, which CUDA keeps for each block */
};

struct architecture {
    attn_arch arch;
    attn_arch kernels;  /* it runs the variants that are built for this architecture */
    int32_t workers;    /* for a target that gives none: a large part's SMs, or CPU threads */
    int32_t shared_kib; /* shared memory of one SM */
    bool pdl;           /* programmatic dependent launch: both the GPU and its kernels have it */
    bool bf16_mma;      /* its tensor cores multiply bf16 */
    struct rates rates; /* for the variants that have none of their own */
};

/* The row of the CPU, or of any GPU from OLDEST_GPU on. A GPU that has no row gets that of a
 * relative with little shared memory: sm75 if it is older than sm80, sm86 if older than sm90, and
 * otherwise sm120. */
const struct architecture *architecture_of(attn_arch arch);

/* The most dynamic shared memory that a block can have on any GPU of that row. */
int32_t block_shared_bytes(attn_arch arch);
