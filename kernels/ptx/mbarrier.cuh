/* sm90's mbarriers, and the fence between its generic and async proxies. */
#pragma once

#include "ptx/shared.cuh"

/* An mbarrier that counts whole warps. Every lane arrives for itself, and so releases its own
 * accesses to shared memory. */
struct Barrier {
    uint64_t word;

    DEVICE void init(int warps) {
        asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(warps * kWarp)
                     : "memory");
    }

    DEVICE void arrive() {
        asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
    }

    /* A predicated arrival. It has no branch, so it may come between the wgmmas of one group. */
    DEVICE void arrive_if(bool wanted) {
        asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0;"
                     "@p mbarrier.arrive.shared.b64 _, [%0];}" ::"r"(shared_address(this)),
                     "r"(int{wanted})
                     : "memory");
    }

    /* The warp arrives, and the phase does not complete until TMA has also delivered `bytes`. */
    DEVICE void arrive_expecting(int bytes) {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes / kWarp)
            : "memory");
    }

    /* The phase does not complete until the warp's cp.async copies have landed. The warp must still
     * arrive. */
    DEVICE void expect_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    DEVICE void arrive_after_copies() {
        expect_copies();
        arrive();
    }

    /* One lane arrives for the warp. That is quicker, but releases no other lane's accesses. */
    DEVICE void arrive_for_warp() {
        asm volatile("{.reg .pred one; elect.sync _|one, 0xFFFFFFFF;"
                     "@one mbarrier.arrive.shared.b64 _, [%0], %1;}" ::"r"(shared_address(this)),
                     "n"(kWarp)
                     : "memory");
    }

    /* Waits until the phase of this parity is over. The spin is inside one asm block, so that
     * ptxas sees no branch while a wgmma is in flight. */
    DEVICE void wait(uint32_t parity) {
        asm volatile("{.reg .pred over; AGAIN: mbarrier.try_wait.parity.shared.b64 over, [%0], %1;"
                     "@!over bra AGAIN;}" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

/* Orders this thread's ordinary accesses to shared memory, and those of others that it has waited
 * for, before later ones by TMA or wgmma. cp.async counts as ordinary. */
DEVICE void fence_async_proxy() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
