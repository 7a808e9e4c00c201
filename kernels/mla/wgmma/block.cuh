/* A thread block of the wgmma MLA kernel: its start, and each warp's role. See pipeline.cuh. */
#pragma once

#include "common/own_code.cuh"
#include "mla/wgmma/producer.cuh"

namespace mla {

constexpr int kLaunchRegisters = 65536 / Traits::kThreads;

static_assert(sizeof(Shared) <= Traits::kSharedBytes, "the variant's shared memory is too small");
static_assert(Traits::kThreads == 4 * kGroupWarps * kWarp, "four warpgroups");

/* setmaxnreg is an illegal instruction if it goes the other way than it says. */
template <int kRegisters>
DEVICE void set_registers() {
    if constexpr (kRegisters < kLaunchRegisters)
        shrink_registers<kRegisters>();
    else
        grow_registers<kRegisters>();
}

/* `maps` are what the loader needs beside the parameters: its tensor maps, or nothing. */
template <class Loader, class QkWarp, class PvWarp, class... Maps>
DEVICE void run_block(const run_params &params, const Maps &...maps) {
    /* With any more, setmaxnreg would wait for registers that the block was not launched with. */
    constexpr int kProducerRegisters =
        4 * kLaunchRegisters - QkWarp::kRegisters - 2 * PvWarp::kRegisters;
    extern __shared__ __align__(1024) Shared shared[];
    const int warp = warp_index();
    release_next_kernel();
    const FirstItem first(params, 0);
    if (warp == 2)
        prefetch_code();
    if (warp == 0)
        shared->queues.load(params);
    if (threadIdx.x == kWarp) {
        shared->init();
        fence_async_proxy();
    }
    __syncthreads();

    /* In this order of tests ptxas lays the producer out first, which saves up to 2%. */
    if (warp >= 2 * kGroupWarps) {
        set_registers<PvWarp::kRegisters>();
        prefetch_start(params, *shared, warp & (kPvWarps - 1));
        PvWarp(params, *shared, warp & (kPvWarps - 1)).run();
    } else if (warp >= kGroupWarps) {
        set_registers<QkWarp::kRegisters>();
        QkWarp(params, *shared, warp & (kGroupWarps - 1)).run();
    } else {
        set_registers<kProducerRegisters>();
        if (warp == 0)
            schedule_jobs(params, first, *shared);
        else if (warp <= kLoaderWarps)
            Loader(params, maps..., *shared, warp - 1).run();
    }
}

} // namespace mla
