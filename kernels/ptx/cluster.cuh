/* Thread block clusters. Before sm90, and in a launch without them, a block is a cluster of one. */
#pragma once

#include "ptx/shared.cuh"

DEVICE int cluster_size() {
    int blocks = 1;
#if PTX_ARCH >= 900
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
#endif
    return blocks;
}

/* This block's number within its cluster. */
DEVICE int cluster_rank() {
    int rank = 0;
#if PTX_ARCH >= 900
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
#endif
    return rank;
}

/* __syncthreads, for the whole cluster. */
DEVICE void cluster_sync() {
#if PTX_ARCH >= 900
    if (cluster_size() > 1) {
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
        return;
    }
#endif
    __syncthreads();
}

/* Reads the copy of a shared variable that block `rank` has. That block must not have exited. */
DEVICE int2 cluster_load(const int2 &own, int rank) {
#if PTX_ARCH >= 900
    int2 value;
    asm volatile("{.reg .b32 at; mapa.shared::cluster.u32 at, %2, %3;"
                 "ld.shared::cluster.v2.b32 {%0, %1}, [at];}"
                 : "=r"(value.x), "=r"(value.y)
                 : "r"(shared_address(&own)), "r"(rank)
                 : "memory");
    return value;
#else
    return own;
#endif
}
