/* Attention on mma.sync: both queues, or in a decode kernel the stream queue alone. */
#include "sm80/stream.cuh"
#if VARIANT_TILE_ROWS
#include "sm80/tiles.cuh"
#endif

union Shared {
    stream::Shared stream;
#if VARIANT_TILE_ROWS
    tiles::Shared tiles;
#endif
};

static_assert(sizeof(Shared) <= Traits::kSharedBytes, "the variant's shared memory is too small");

extern "C" __global__ void __launch_bounds__(Traits::kThreads, 1)
    VARIANT_KERNEL(const __grid_constant__ run_params params) {
    extern __shared__ __align__(1024) Shared shared[];
    wait_for_prior_kernel();
    release_next_kernel(); /* only after the wait: see combine.cu */
    prefetch_entries(params);
#if VARIANT_TILE_ROWS
    if (Queues::load(params).starts_on_stream())
        stream::run(params, shared->stream);
    tiles::run(params, shared->tiles, warp_index());
    if (!Queues::load(params).starts_on_stream())
        stream::run(params, shared->stream);
#else
    stream::run(params, shared->stream);
#endif
}
