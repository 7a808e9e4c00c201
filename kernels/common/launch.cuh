/* Dependent launch: on sm90 a kernel may start while the one before it in the stream still runs. */
#pragma once

#define DEVICE __device__ __forceinline__

/* Every kernel calls this before its first access to global memory, an idle block too: otherwise
 * the kernel could finish, and release the next one, ahead of its predecessor. */
DEVICE void wait_for_prior_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

/* Lets the next kernel's blocks take their places. They still wait for this kernel to finish. */
DEVICE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}
