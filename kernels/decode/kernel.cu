/* The decode-only kernel, for a run in which every request fits the decode queue. It also takes
 * that queue of other runs, before prefill/wgmma/converting.cu. */
#include "common/own_code.cuh"
#include "common/run_end.cuh"
#include "decode/team.cuh"

struct Shared {
    union {
        decode::Shared decode;
        RunEndShared end;
    };
    Queues queues;
};

using End = RunEnd<decode::kWarps>;

static_assert(sizeof(Shared) <= Traits::kSharedBytes, "the variant's shared memory is too small");

/* Under PDL, the combine kernel can start early only if a quarter of the SM's registers are free.
 * 8-bit decode and 32 rows would just miss that, so they are capped. 4-bit and converting decode
 * need all the registers, and so do a bias and 32 rows of long 8-bit keys. */
#if VARIANT_DECODE_KEYS == 32 || VARIANT_DECODE_ROWS == 32
constexpr bool kNeedsAll = format_is_packed(Traits::kKvDtype) || MAY_HAVE(ATTN_INPUT_BIAS) ||
                           (decode::kMostBlocks > 1 && decode::kHasCodes && Traits::kVDim > 64);
#define BOUNDS __maxnreg__(kNeedsAll ? 255 : 192)
#else
#define BOUNDS __launch_bounds__(Traits::kThreads, 1)
#endif

/* With 32 rows of 4-bit codes, ptxas would spill what the run's end shares with its beginning. So
 * the end gets the parameters by an index that ptxas cannot know to be 0. */
static DEVICE const run_params &for_end(const run_params &params) {
    constexpr bool kIsCramped = format_is_packed(Traits::kKvDtype) && decode::kMostBlocks > 1;
    return (&params)[kIsCramped ? read_lane_id() / kWarp : 0];
}

DEFINE_PREFETCH_CODE(const __grid_constant__ run_params params)

extern "C" __global__ void BOUNDS VARIANT_KERNEL(const __grid_constant__ run_params params) {
    extern __shared__ __align__(1024) Shared shared[];
    const Queues &queues = shared->queues;
    Carry carry;
    release_next_kernel();
    const FirstItem first(params, warp_index());
    const FirstKeys keys(params, warp_index());
    if (warp_index() == 2)
        prefetch_code();
    if (threadIdx.x < kWarp)
        shared->queues.load(params);
    __syncthreads();
    const decode::Entry entry = decode::start(params, queues, shared->decode, first, keys);
    wait_for_prior_kernel();
    if constexpr (!Traits::kConverts)
        End::begin(params, queues);
    if (entry != decode::Entry::kNone)
        decode::run(params, queues, shared->decode, carry, entry);
    if constexpr (!Traits::kConverts)
        End::end(for_end(params), queues, shared->end, 1);
}
