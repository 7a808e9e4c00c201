/* The kernels of attn_index. Their code is in kernels/index/. */
#include "index/plain.cuh"
#include "index/plan.cuh"
#include "index/select.cuh"

#define INDEX_KERNEL(name, threads)                                                                \
    extern "C" __global__ __launch_bounds__(threads, 1) void name(                                 \
        const __grid_constant__ index_params params)

INDEX_KERNEL(attn_index_plan, INDEX_PLAN_THREADS) {
    plan_round(params);
}

INDEX_KERNEL(attn_index_score_plain, OPERATOR_THREADS) {
    score_plainly(params);
}

INDEX_KERNEL(attn_index_select, SELECT_MOST_THREADS) {
    __shared__ SelectShared shared;
    clear_counts(shared);
    wait_for_prior_kernel();
    release_next_kernel();
    const index_list list = index_list_of(&params, blockIdx.x / cluster_size());
    select_list(
        shared, list.candidates, params.selected.columns,
        [&](int32_t place, int32_t chosen) { index_list_store(&params, &list, place, chosen); });
}
