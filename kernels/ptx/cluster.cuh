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

/* The two halves of a barrier of the whole cluster, which orders no memory. */
DEVICE void cluster_arrive() {
#if PTX_ARCH >= 900
    if (cluster_size() > 1)
        asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
#endif
}

DEVICE void cluster_wait() {
#if PTX_ARCH >= 900
    if (cluster_size() > 1)
        asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
#endif
}

/* __syncthreads for the whole cluster, as to shared memory. A fence for that memory alone is much
 * quicker than the barrier's own, but needs CUDA 12.8. */
DEVICE void cluster_sync() {
    __syncthreads();
#if PTX_ARCH >= 900
    if (cluster_size() == 1)
        return;
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
#else
    asm volatile("fence.acq_rel.cluster;" ::: "memory");
#endif
    cluster_arrive();
    cluster_wait();
#endif
}

/* If `wanted`, reads the copy of a shared variable that block `rank` has, and otherwise gives
 * zeros. That block must not have exited. */
DEVICE int2 cluster_load(const int2 &own, int rank, bool wanted) {
    int2 value = {};
#if PTX_ARCH >= 900
    asm volatile(
        "{.reg .pred p; .reg .b32 at; setp.ne.b32 p, %4, 0;"
        "mapa.shared::cluster.u32 at, %2, %3; @p ld.shared::cluster.v2.b32 {%0, %1}, [at];}"
        : "+r"(value.x), "+r"(value.y)
        : "r"(shared_address(&own)), "r"(wanted ? rank : 0), "r"(int{wanted})
        : "memory");
#else
    value = wanted ? own : value;
#endif
    return value;
}
