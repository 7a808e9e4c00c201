/* The combine kernel, which ends a run unless the attention kernel does: see common/run_end.cuh. It
 * takes the remaining rows, and resets the counters. Plans with no fp8 output, and a head dim that
 * is a multiple of 4, get a copy that lacks the code for those. */
#include "common/remaining_rows.cuh"
#include "common/tickets.cuh"

constexpr bool kTakesAnyOutput = MAY_HAVE(FEATURE_FP8_OUTPUT);

template <int kWidth>
static DEVICE void combine(const RemainingRows &rows, const work_merge *merges, int count) {
    __shared__ RemainingRows::Sums<kWidth> sums;
    rows.combine<kWidth>(merges, count, blockIdx.x, gridDim.x, sums, 0);
}

/* Other blocks with nothing to do leave at once, and make room for the next kernel. */
static DEVICE void reset_counters(const combine_params &params) {
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        wait_for_prior_kernel();
        params.header->counters = {};
    }
}

extern "C" __global__ void __launch_bounds__(COMBINE_THREADS, COMBINE_BLOCKS_PER_SM)
    attn_combine(const __grid_constant__ combine_params params) {
    release_next_kernel();
    __shared__ work_header header;
    if (threadIdx.x < kWarp)
        acquire_header(header, params.header);
    __syncthreads();
    const RemainingRows rows(params.results, header, warp_index());
    const int done = params.after_early_merges ? header.early_merges : 0;
    const bool merges = list_is_ready(&header, params.results.tokens) && header.merges > done;
    if (!merges && !rows.needs_filling()) { /* as in most runs, whose code thus lies first */
        reset_counters(params);
        end_thread();
    }
    if (kTakesAnyOutput && merges && params.results.dim % 4 != 0)
        combine<1>(rows, params.merges + done, header.merges - done);
    else if (merges)
        combine<4>(rows, params.merges + done, header.merges - done);
    rows.fill(params.fault);
    reset_counters(params);
}
