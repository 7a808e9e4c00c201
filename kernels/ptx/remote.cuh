/* Writing to the shared memory of another block of the cluster, from sm90 on. Addresses are those
 * of this block's own copies. The other block must not have exited. */
#pragma once

#include "ptx/mbarrier.cuh"

struct RemoteBlock {
    int rank;

    /* The warp arrives on the block's barrier. */
    DEVICE void arrive(const Barrier &barrier) const {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address(&barrier))
                     : "memory");
    }

    /* These two count their bytes on the block's barrier, which must expect them. */
    DEVICE void store(const float4 *to, float4 value, const Barrier &barrier) const {
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 "
                     "[%0], {%1, %2, %3, %4}, [%5];" ::"r"(address(to)),
                     "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(address(&barrier))
                     : "memory");
    }

    /* One lane copies a range to the same place there. It is read by the async proxy. */
    DEVICE void copy(const void *range, int bytes, const Barrier &barrier) const {
        asm volatile("cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes "
                     "[%0], [%1], %2, [%3];" ::"r"(address(range)),
                     "r"(shared_address(range)), "r"(bytes), "r"(address(&barrier))
                     : "memory");
    }

  private:
    DEVICE uint32_t address(const void *own) const {
        uint32_t remote;
        asm("mapa.shared::cluster.u32 %0, %1, %2;"
            : "=r"(remote)
            : "r"(shared_address(own)), "r"(rank));
        return remote;
    }
};

/* Comes between the initialising of barriers and the cluster_sync after which others use them. */
DEVICE void fence_barrier_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
