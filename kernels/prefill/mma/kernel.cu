/* The kernel for any batch on mma.sync. A thread block works on one queue at a time, so the decode
 * and prefill loops use the same shared memory. */
#include "decode/team.cuh"
#include "prefill/mma/mainloop.cuh"
#include "ptx/opaque.cuh"

struct Shared {
    union {
        decode::Shared decode;
        prefill::Shared prefill;
    };
    Queues queues;
};

static_assert(sizeof(Shared) <= Traits::kSharedBytes, "the variant's shared memory is too small");

/* On sm75 at dim 256, ptxas would spill an address that it hoists out of a loop with one entry. */
static DEVICE decode::Entry late_entry() {
    constexpr int kLate = static_cast<int>(decode::Entry::kLate);
    return static_cast<decode::Entry>(!kHasCpAsync && Traits::kVDim == 256 ? opaque(kLate) : kLate);
}

extern "C" __global__ void __launch_bounds__(Traits::kThreads, 1)
    VARIANT_KERNEL(const __grid_constant__ run_params params) {
    extern __shared__ __align__(1024) Shared shared[];
    const Queues &queues = shared->queues;
    Carry carry;
    release_next_kernel();
    const FirstItem first(params, warp_index() % decode::kWarps);
    const FirstKeys keys(params, warp_index() % decode::kWarps);
    if (threadIdx.x < kWarp)
        shared->queues.load(params);
    __syncthreads();
    const bool started =
        decode::has_this_warp() &&
        decode::start(params, queues, shared->decode, first, keys) == decode::Entry::kFound;
    wait_for_prior_kernel();
    /* A block decodes either before prefill or, if it starts on prefill, after it. Written as a
     * loop, the kernel holds the decode code once, which halves its compile time. That takes
     * registers which the tuned prefill loop needs, so there the loop is unrolled. */
    constexpr int kCopies = VARIANT_TIER == ATTN_TIER_TUNED ? 2 : 1;
#pragma unroll kCopies
    for (int late = 0; late < 2; late++) {
        /* If it knew `late`, the compiler would peel the loop and make two copies after all. */
        if constexpr (kCopies == 1)
            late = opaque(late);
        if (late ? queues.decode_rank < 0 && decode::has_this_warp() : started)
            decode::run(params, queues, shared->decode, carry,
                        late ? late_entry() : decode::Entry::kFound);
        if (!late)
            prefill::run(params, queues, shared->prefill, carry);
    }
}
