/* Bounds the pages that a write has touched: a few blocks for each token, and a thread for each
 * channel. */
#include "ops/grid.cuh"
#include "ops/kv_bounds.h"

OPERATOR_KERNEL attn_kv_bounds_kernel(const __grid_constant__ bounds_params params) {
    const coordinates block = coordinates_of(blockIdx.x, params.token_blocks);
    const int32_t channels = params.cache.kv_heads * params.dim.length;
    wait_for_prior_kernel();
    release_next_kernel();
    kv_place last;
    if (!ends_page(&params.slots, block.outer, &last))
        return;
#pragma unroll 1
    for (int32_t number = block.inner * OPERATOR_THREADS + threadIdx.x; number < channels;
         number += params.token_blocks.length * OPERATOR_THREADS)
        bound_channel(&params, last, number);
}
