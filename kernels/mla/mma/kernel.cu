/* Attention at head dims above 256 on mma.sync.
 *
 * Q and the output of 16 such rows do not fit one warp's registers together. So QK warps hold Q,
 * and PV warps hold the output and load the ring. While the first score a block of keys, the others
 * add the block before. block.cuh has the turns that they take. */
#include "mla/claims.cuh"
#include "mla/mma/pv.cuh"
#include "mla/mma/qk.cuh"

using namespace mla;

extern "C" __global__ void __launch_bounds__(Traits::kThreads, 1)
    VARIANT_KERNEL(const __grid_constant__ run_params params) {
    extern __shared__ __align__(1024) char memory[];
    Shared *shared = &shared_at<Shared>(uniform(shared_address(memory))); /* or it is reread */
    const int warp = warp_index();
    release_next_kernel();
    if (warp == 0)
        shared->queues.load(params);
    Claims claims(shared->queues);
    Carry carry;
    for (bool first = true;; first = false) {
        __syncthreads();
        if (warp == 0 && (first || !shared->job.next_stretch())) {
            __syncwarp(); /* every lane has read the last job */
            if (first)
                claims.recall(FirstItem(params, 0), shared->job);
            const bool found = claims.next(params, shared->job);
            wait_for_prior_kernel();
            if (found)
                shared->job.open(params);
            if (lane_index() == 0)
                shared->has_job = found;
        }
        wait_for_prior_kernel();
        __syncthreads();
        if (!shared->has_job)
            return;
        if (warp < kQkWarps)
            QkWarp(params, *shared, warp).run();
        else
            PvWarp(params, *shared, warp - kQkWarps).run(carry);
    }
}
