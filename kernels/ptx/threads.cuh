/* Thread ids, warp reductions, named barriers and the register budget of a warpgroup. */
#pragma once

#include "ptx/device.cuh"

/* These two read their special register at each call, so that no value derived from the result is
 * hoisted out of a main loop and held in a register. */
DEVICE int32_t read_lane_id() {
    int32_t lane;
    asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
    return lane;
}

DEVICE uint32_t read_thread_id() {
    uint32_t thread;
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

/* Unlike a return, this is not merged with the kernel's other ends. */
DEVICE void end_thread() {
    asm volatile("exit;" ::: "memory");
}

/* Both reductions give their result to every lane. */
DEVICE int32_t warp_max(int32_t value) {
#if PTX_ARCH >= 800
    return __reduce_max_sync(kAllLanes, value);
#else
    for (int step = 1; step < kWarp; step *= 2)
        value = max(value, __shfl_xor_sync(kAllLanes, value, step));
    return value;
#endif
}

DEVICE int32_t warp_sum(int32_t value) {
#if PTX_ARCH >= 800
    return __reduce_add_sync(kAllLanes, value);
#else
#pragma unroll
    for (int step = 1; step < kWarp; step *= 2)
        value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
#endif
}

/* Named barriers. Barrier 0 is __syncthreads. The shorter bar.sync would promise that the whole
 * block runs this very instruction, which warps with different roles do not. */
DEVICE void barrier_sync(int barrier, int threads) {
    asm volatile("barrier.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

DEVICE void barrier_arrive(int barrier, int threads) {
    asm volatile("barrier.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

/* From sm90 on: true in one lane of the warp, in a way that lets ptxas issue TMA copies without a
 * loop. */
DEVICE bool elect_one() {
    uint32_t elected;
    asm volatile("{.reg .pred one; elect.sync _|one, 0xFFFFFFFF; selp.b32 %0, 1, 0, one;}"
                 : "=r"(elected));
    return elected;
}

/* setmaxnreg, from sm90 on: a whole warpgroup lowers or raises its register limit. Raising
 * waits for ever if it asks for more than the block was launched with. */
template <int kRegisters>
DEVICE void shrink_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
DEVICE void grow_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
