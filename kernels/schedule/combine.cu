/* The combine kernel, which ends a run unless the attention kernel does: see common/run_end.cuh. It
 * takes the remaining rows, and resets the counters. Plans without fp8 output get a copy that lacks
 * that code. */
#include "common/remaining_rows.cuh"
#include "common/tickets.cuh"

template <int kWidth>
static DEVICE void combine(const RemainingRows &rows, const work_merge *merges, int count) {
    __shared__ RemainingRows::Sums<kWidth> sums;
    rows.combine<kWidth>(merges, count, blockIdx.x, gridDim.x, sums, 0);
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
    if (list_is_ready(&header, params.results.tokens) && header.merges > done) {
        if (RARELY(params.results.dim % 4 != 0))
            combine<1>(rows, params.merges + done, header.merges - done);
        else
            combine<4>(rows, params.merges + done, header.merges - done);
    }
    rows.fill(params.fault);
    /* Other blocks with nothing to do leave at once, and make room for the next kernel. */
    if (blockIdx.x == 0 && threadIdx.x == 0) {
        wait_for_prior_kernel();
        params.header->counters = {};
    }
}
