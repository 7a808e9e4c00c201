/* The two passes of attn_compress: one thread for each channel of a row. */
#include "contract/ops/compress.h"
#include "ops/grid.cuh"

/* The whole block checks all the offsets, so that none is followed unless all are good. */
DEVICE bool block_finds_bad_offset(const compress_params &params) {
    bool is_bad = false;
#pragma unroll 1
    for (int32_t i = threadIdx.x; i < params.q_offsets.count; i += OPERATOR_THREADS)
        is_bad |= !compress_offset_is_good(&params, i);
    return __syncthreads_or(is_bad);
}

/* body(token, channel) for each of so many channels of every row. */
template <class Body>
DEVICE void for_each_channel(const compress_params &params, bool offsets_are_bad, radix channels,
                             Body body) {
    const int64_t items = (int64_t)params.x.tokens * channels.length;
#pragma unroll 1
    for (int64_t item = grid_thread(); item < items; item += grid_threads()) {
        const coordinates at = long_coordinates_of(item, channels);
        body(compress_token_of(&params, offsets_are_bad, at.outer), at.inner);
    }
}

OPERATOR_KERNEL attn_compress_pool(const __grid_constant__ compress_params params) {
    wait_for_prior_kernel();
    release_next_kernel();
    const bool offsets_are_bad = block_finds_bad_offset(params);
    if (offsets_are_bad && grid_thread() == 0)
        compress_report_bad_offset(&params);
    for_each_channel(params, offsets_are_bad, params.dim,
                     [&](const compress_token &token, int32_t channel) {
                         compress_pool(&params, &token, channel);
                     });
}

OPERATOR_KERNEL attn_compress_keep(const __grid_constant__ compress_params params) {
    wait_for_prior_kernel();
    release_next_kernel();
    for_each_channel(params, block_finds_bad_offset(params), params.width,
                     [&](const compress_token &token, int32_t channel) {
                         if (compress_is_kept(&params, &token))
                             compress_keep(&params, &token, channel);
                     });
}
