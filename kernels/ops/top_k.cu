/* The kernel of attn_top_k: a block or a cluster for each row. */
#include "index/select.cuh"

extern "C" __global__
__launch_bounds__(SELECT_MOST_THREADS,
                  1) void attn_top_k_kernel(const __grid_constant__ top_k_params params) {
    __shared__ SelectShared shared;
    clear_counts(shared);
    wait_for_prior_kernel();
    release_next_kernel();
    const top_k_row row = top_k_row_of(&params, blockIdx.x / cluster_size());
    select_list(shared, row.candidates, params.indices.columns,
                [&](int32_t place, int32_t chosen) { top_k_store(&params, &row, place, chosen); });
}
