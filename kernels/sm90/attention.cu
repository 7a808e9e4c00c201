/* Attention on Hopper, for any batch: tiles on wgmma and TMA, and the stream queue on the consumer
 * warps. A block works on one queue at a time, and both use the same shared memory. */
#include "sm80/stream.cuh"
#include "sm90/consumer.cuh"
#include "sm90/producer.cuh"

struct Shared {
    union {
        stream::Shared stream;
        tiles::Buffers buffers;
    };
    tiles::Signals signals;
    Queues queues;
};

constexpr int kHandoverBarrier = 1;
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

static_assert(sizeof(Shared) <= Traits::kSharedBytes, "the variant's shared memory is too small");
static_assert(stream::kWarps == tiles::kConsumerWarps, "the consumers run the stream queue");
static_assert(kProducerRegisters + tiles::kConsumers * kConsumerRegisters <= 3 * 168,
              "setmaxnreg would wait for registers that the block was not launched with");

/* Between the queues, so that neither writes to memory that the other still reads. */
static DEVICE void hand_over() {
    fence_async_proxy();
    barrier_sync(kHandoverBarrier, Traits::kThreads);
}

extern "C" __global__ void __launch_bounds__(Traits::kThreads, 1)
    VARIANT_KERNEL(const __grid_constant__ run_params params,
                   const __grid_constant__ tile_maps maps) {
    extern __shared__ __align__(1024) Shared shared[];
    const Queues &queues = shared->queues;
    const int warp = warp_index();
    release_next_kernel();
    if (threadIdx.x == 0)
        shared->queues.load(params);
    if (threadIdx.x == kWarp) {
        shared->signals.init();
        fence_async_proxy();
    }
    __syncthreads();

    if (warp < 4) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
        if (queues.tile.tickets == 0)
            return;
        if (queues.tile_rank < 0)
            hand_over();
        tiles::produce(params, maps, queues, shared->buffers, shared->signals, warp);
        if (queues.tile_rank >= 0)
            hand_over();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
        const bool started = stream::start(params, queues, shared->stream);
        if (queues.tile_rank < 0)
            wait_for_prior_kernel();
        if (started)
            stream::run(params, queues, shared->stream, true);
        if (queues.tile.tickets == 0)
            return;
        if (queues.tile_rank < 0)
            hand_over();
        tiles::Consumer(params, shared->buffers, shared->signals, warp_index() - 4).run();
        if (queues.tile_rank >= 0) {
            hand_over();
            stream::run(params, queues, shared->stream, false);
        }
    }
}
