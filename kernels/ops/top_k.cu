/* The kernels of attn_top_k. */
#include "index/select.cuh"

template <bool kSifts>
static DEVICE void select_rows(const top_k_params &params) {
    __shared__ SelectShared shared;
    const matrix_view &scores = params.scores;
    const SelectTeam team = begin_selection(shared, scores.columns);
    if (team.list >= scores.rows)
        return;
    const top_k_row row = top_k_row_of(&params, team.list);
    const int64_t ahead =
        team.list < scores.rows - params.workers ? params.workers * scores.row_stride : 0;
    select_list<kSifts>(
        shared, team, row.candidates, params.indices.columns, ahead,
        [&](int32_t place, int32_t chosen) { top_k_store(&params, &row, place, chosen); });
}

#define TOP_K_KERNEL(name)                                                                         \
    extern "C" __global__ __launch_bounds__(SELECT_MOST_THREADS, 1) void name(                     \
        const __grid_constant__ top_k_params params)

TOP_K_KERNEL(attn_top_k_kernel) {
    select_rows<false>(params);
}

TOP_K_KERNEL(attn_top_k_long) {
    select_rows<true>(params);
}
