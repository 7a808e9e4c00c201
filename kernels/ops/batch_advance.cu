/* Advances a batch by one decode step: one block, which takes OPERATOR_THREADS requests at a time
 * and carries the sum of their new tokens forward. */
#include "ops/batch_advance.h"
#include "ops/grid.cuh"

constexpr int WARPS = OPERATOR_THREADS / 32;

/* The sum of `value` over this thread and those before it, plus `carry`, which then grows by the
 * whole block's sum. */
DEVICE int32_t running_sum(int32_t value, int32_t &carry) {
    __shared__ int32_t warp_sums[WARPS];
    const int lane = threadIdx.x % 32;
    const int warp = threadIdx.x / 32;
    for (int distance = 1; distance < 32; distance *= 2) {
        const int32_t before = __shfl_up_sync(~0U, value, distance);
        value += lane >= distance ? before : 0;
    }
    if (lane == 31)
        warp_sums[warp] = value;
    __syncthreads();
    value += carry;
    for (int other = 0; other < WARPS; other++) {
        value += other < warp ? warp_sums[other] : 0;
        carry += warp_sums[other];
    }
    __syncthreads();
    return value;
}

OPERATOR_KERNEL attn_batch_advance_kernel(const __grid_constant__ advance_params params) {
    const int32_t requests = params.kv_lens.count;
    wait_for_prior_kernel();
    release_next_kernel();
    if (params.q_offsets.dtype && threadIdx.x == 0)
        index_store(&params.q_offsets, 0, 0);
    int32_t tokens = 0;
    for (int64_t first = 0; first < requests; first += OPERATOR_THREADS) {
        const int64_t request = first + threadIdx.x;
        const bool present = request < requests;
        const int32_t gain = present ? advance_request(&params, (int32_t)request) : 0;
        const int32_t end = running_sum(gain, tokens);
        if (params.q_offsets.dtype && present)
            index_store(&params.q_offsets, (int32_t)request + 1, end);
    }
}
