/* The expanding kernel: see contract/expansion.h.
 *
 * Attention kernels read their work list before they wait for the prior kernel. So this one
 * releases none before it ends, and the last block to finish writes the lists. */
#include "expand/lists.cuh"
#include "expand/rows.cuh"

static DEVICE bool expand(const expansion_params &params, const Chosen &chosen, int tensor,
                          const uint64_t *rates) {
#define CASE(format, ...)                                                                          \
    case format:                                                                                   \
        return expand_rows<format>(params, chosen, tensor, rates);
    switch (params.rows[tensor].front.dtype) {
        NARROW_FORMATS(CASE, )
        CASE(ATTN_E2M1X2)
    default:
        return true; /* queries that are read as they are */
    }
#undef CASE
}

extern "C" __global__ void __launch_bounds__(EXPAND_THREADS, EXPAND_BLOCKS_PER_SM)
    attn_expand(const __grid_constant__ expansion_params params) {
    __shared__ work_header header;
    __shared__ Chosen chosen;
    __shared__ uint64_t rates[EXPAND_MOST_DIM / 2];
    if (threadIdx.x == 0)
        header = acquire_header(params.list.header);
    __syncthreads();
    choose_requests(params, header, chosen);

    expansion_state &state = *params.state;
    bool publishes = blockIdx.x == 0;
    if (chosen.count) {
        if (threadIdx.x < params.rope.pairs)
            rates[threadIdx.x] = rotation_rate(params.rope.frequencies[threadIdx.x]);
        __syncthreads();
        /* Keys go last, so that they are the likeliest to stay in the L2 cache. */
#pragma unroll 1
        for (int tensor = EXPANDED_TENSORS - 1; tensor >= 0; tensor--)
            if (!expand(params, chosen, tensor, rates))
                atomicExch(&state.has_failed, 1);
        __threadfence();
        __syncthreads();
        const uint32_t last = gridDim.x - 1;
        publishes =
            __syncthreads_or(threadIdx.x == 0 && atomicInc(&state.finished_blocks, last) == last);
        __threadfence();
    }
    if (!publishes)
        return;
    const bool is_last = params.pass == params.long_passes;
    const bool has_failed =
        __syncthreads_or(threadIdx.x == 0 && atomicAnd(&state.has_failed, !is_last));
    ListWriter(params, header, chosen, has_failed).publish();
}
