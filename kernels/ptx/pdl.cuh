/* Programmatic dependent launch (PDL): on sm90 a kernel may start while the one before it in the
 * stream still runs. */
#pragma once

#include "ptx/device.cuh"

constexpr bool kHasPdl = PTX_ARCH >= 900;

/* Waits until the prior kernel has finished. A kernel calls this before it writes to global memory
 * or acts on anything that it has read there, except the work list and its first items. At least
 * one block must call it, even in a kernel with no work: otherwise the kernel could finish, and
 * release the next one, ahead of its predecessor. */
DEVICE void wait_for_prior_kernel() {
    if constexpr (kHasPdl)
        asm volatile("griddepcontrol.wait;" ::: "memory");
}

/* The same, once two even addresses are made. ptxas would make them after the wait, but for a test
 * that it does not know to be true. */
DEVICE void wait_for_prior_kernel_after(const void *one, const void *another) {
    if constexpr (kHasPdl)
        asm volatile("{.reg .pred p; .reg .u64 odd; add.u64 odd, %0, 1;"
                     "setp.ne.u64 p, odd, %1; @p griddepcontrol.wait;}" ::"l"(one),
                     "l"(another)
                     : "memory");
}

/* Lets the next kernel's blocks start. Their wait_for_prior_kernel still waits for this kernel. */
DEVICE void release_next_kernel() {
    if constexpr (kHasPdl)
        asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}
