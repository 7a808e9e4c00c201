/* The expanding kernel: see contract/expansion.h.
 *
 * Attention kernels read their work list before they wait for the prior kernel, so this one
 * releases none before it ends. But once a step's first layer has found nothing to expand, the
 * lists stand, and later layers only pass through. */
#include "expand/lists.cuh"
#include "expand/rows.cuh"

/* The whole block calls this, and learns whether it is the last to finish. */
static DEVICE bool expand(const expansion_params &params, Chosen &chosen) {
    __shared__ uint64_t rates[EXPAND_MOST_DIM / 2];
    expansion_state &state = *params.state;
    find_sources(params, chosen);
    if (threadIdx.x < params.rope.pairs)
        rates[threadIdx.x] = rotation_rate(params.rope.frequencies[threadIdx.x]);
    __syncthreads();
    if (!expand_rows(params, chosen, rates)) {
        atomicExch(&state.has_failed, 1);
        __threadfence();
    }
    __syncthreads();
    const uint32_t last = gridDim.x - 1;
    return __syncthreads_or(threadIdx.x == 0 && atomicInc(&state.finished_blocks, last) == last);
}

extern "C" __global__ void __launch_bounds__(EXPAND_THREADS, EXPAND_BLOCKS_PER_SM)
    attn_expand(const __grid_constant__ expansion_params params) {
    __shared__ work_header header;
    __shared__ uint64_t idle_run;
    __shared__ Chosen chosen;
    expansion_state &state = *params.state;
    if (threadIdx.x < kWarp)
        acquire_header(header, params.list.header);
    if (threadIdx.x == kWarp)
        idle_run = load_relaxed(&state.idle_run);
    __syncthreads();
    const uint64_t this_run = uint64_t{header.serial} << 32 | params.circumstances;
    if (idle_run == this_run) {
        release_next_kernel();
        return wait_for_prior_kernel();
    }
    choose_requests(params, header, chosen);
    wait_for_prior_kernel();

    /* One block writes the lists while the others begin. They are written again if a pass fails. */
    const bool is_last_pass = params.pass == params.long_passes;
    bool concludes = blockIdx.x == gridDim.x - 1;
    if (concludes) {
        ListWriter(params, header, chosen, false).publish();
        __syncthreads();
        const bool stands = is_last_pass && !chosen.count && chosen.long_request < 0 &&
                            list_is_ready(&header, params.tokens) && header.serial != LAST_SERIAL;
        if (threadIdx.x == 0)
            store_relaxed(&state.idle_run, stands ? this_run : 0);
    }
    if (chosen.count)
        concludes = expand(params, chosen);
    if (!concludes)
        return;
    __threadfence();
    if (__syncthreads_or(threadIdx.x == 0 && atomicAnd(&state.has_failed, !is_last_pass)))
        ListWriter(params, header, chosen, true).publish();
}
