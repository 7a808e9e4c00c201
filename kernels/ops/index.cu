/* The kernels of attn_index. Their code is in kernels/index/. */
#include "index/lists.cuh"
#include "index/plain.cuh"
#include "index/plan.cuh"
#include "index/tiles.cuh"

#define INDEX_KERNEL(name, threads)                                                                \
    extern "C" __global__ __launch_bounds__(threads, 1) void name(                                 \
        const __grid_constant__ index_params params)

INDEX_KERNEL(attn_index_plan, INDEX_PLAN_THREADS) {
    plan_round(params);
}

INDEX_KERNEL(attn_index_plain, OPERATOR_THREADS) {
    score_plainly(params);
}

INDEX_KERNEL(attn_index_shortlists, SELECT_MOST_THREADS) {
    __shared__ SelectShared shared;
    make_shortlists(params, shared);
}

INDEX_KERNEL(attn_index_select, SELECT_MOST_THREADS) {
    __shared__ SelectShared shared;
    select_lists<false>(params, shared);
}

INDEX_KERNEL(attn_index_select_long, SELECT_MOST_THREADS) {
    __shared__ SelectShared shared;
    select_lists<true>(params, shared);
}

/* Where the GPU lacks its instructions, a kernel is empty, and is never launched. */
#define TILE_KERNEL(name, Unit, type, dim, is_possible)                                            \
    INDEX_KERNEL(attn_index_##name##_d##dim,                                                       \
                 INDEX_MOST_THREADS((dim) * ((type) == ATTN_E4M3 ? 1 : 2))) {                      \
        if constexpr (is_possible)                                                                 \
            score_tiles<Unit<type, dim>>(params);                                                  \
    }
#define TILE_KERNELS(name, Unit, type, is_possible)                                                \
    TILE_KERNEL(name, Unit, type, 64, is_possible)                                                 \
    TILE_KERNEL(name, Unit, type, 128, is_possible)                                                \
    TILE_KERNEL(name, Unit, type, 256, is_possible)

TILE_KERNELS(mma_f16, OnMma, ATTN_F16, true)
TILE_KERNELS(mma_bf16, OnMma, ATTN_BF16, PTX_HAS_BF16_CVT)
TILE_KERNELS(wgmma_f16, OnWgmma, ATTN_F16, kHasWgmma)
TILE_KERNELS(wgmma_bf16, OnWgmma, ATTN_BF16, kHasWgmma)
TILE_KERNELS(wgmma_e4m3, OnWgmma, ATTN_E4M3, kHasWgmma)
