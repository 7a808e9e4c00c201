/* Prefill on wgmma for any cache format, with scales by token, split keys and fused RoPE. It is
 * kernel.cu's pipeline with other dequantisers, and it takes the prefill queue alone. Decoding any
 * format needs more registers than those leave, so a decode-only kernel runs before this one. */
#include "common/own_code.cuh"
#include "prefill/wgmma/consumer.cuh"
#include "prefill/wgmma/converter.cuh"
#include "prefill/wgmma/producer.cuh"

struct Shared {
    prefill::Buffers buffers;
    prefill::Signals signals;
    Queues queues;
};

/* At dim 256 the consumers need more, or ptxas would serialise their products. */
using Registers = prefill::Registers < 40, Traits::kVDim<256 ? 72 : 56>;

static_assert(sizeof(Shared) <= Traits::kSharedBytes, "the variant's shared memory is too small");

DEFINE_PREFETCH_CODE(const __grid_constant__ run_params params,
                     const __grid_constant__ prefill_maps maps)

extern "C" __global__ void __launch_bounds__(Traits::kThreads, 1)
    VARIANT_KERNEL(const __grid_constant__ run_params params,
                   const __grid_constant__ prefill_maps maps) {
    extern __shared__ __align__(1024) Shared shared[];
    const Queues &queues = shared->queues;
    const int warp = warp_index();
    Carry carry;
    release_next_kernel();
    const FirstItem first(params, 0);
    if (warp == 2)
        prefetch_code();
    if (threadIdx.x < kWarp)
        shared->queues.load_prefill(params);
    if (threadIdx.x == kWarp) {
        shared->signals.init();
        fence_async_proxy();
    }
    __syncthreads();

    if (queues.prefill.tickets <= blockIdx.x) {
        wait_for_prior_kernel(); /* since the combine kernel waits for this one alone */
    } else if (warp < 4) {
        shrink_registers<Registers::kProducer>();
        prefill::produce(params, maps, queues, first, shared->buffers, shared->signals, warp);
    } else if (warp < 8) {
        shrink_registers<Registers::kDequantiser>();
        prefill::Converter(params, maps, shared->buffers, shared->signals, warp - 4).run();
    } else {
        grow_registers<Registers::kConsumer>();
        prefill::Consumer(params, shared->buffers, shared->signals, warp_index() - 8).run(carry);
    }
}
