/* The kernels of attn_recur. Their code is in kernels/recurrent/. */
#include "recurrent/chunks.cuh"
#include "recurrent/tokens.cuh"

#define TOKEN_KERNEL(dim)                                                                          \
    extern "C" __global__ __launch_bounds__(TOKEN_THREADS, 4) void attn_recur_tokens_d##dim(       \
        const __grid_constant__ recur_params params) {                                             \
        recur_by_tokens<dim>(params);                                                              \
    }

TOKEN_KERNEL(64)
TOKEN_KERNEL(128)
TOKEN_KERNEL(256)

/* A kernel that its GPU cannot run is empty, and is never launched. sm75 cannot multiply bf16. */
template <class Kind>
DEVICE void recur_by_chunks(const recur_params &params) {
    if constexpr (Kind::kWgmma && kHasWgmma)
        recur_by_wgmma_chunks<Kind>(params);
    else if constexpr (!Kind::kWgmma && (Kind::kType == ATTN_F16 || PTX_HAS_BF16_CVT))
        recur_by_mma_chunks<Kind>(params);
}

#define CHUNK_KERNEL(name, warps, ...)                                                             \
    extern "C" __global__ __launch_bounds__((warps) * kWarp, 1) void name(                         \
        const __grid_constant__ recur_params params) {                                             \
        recur_by_chunks<chunk_kind<__VA_ARGS__>>(params);                                          \
    }

#define CHUNK_KERNELS(name, type, by_channel)                                                      \
    CHUNK_KERNEL(attn_recur_##name, CHUNK_CONSUMERS + CHUNK_MOST_STAGES, type, by_channel, false)  \
    CHUNK_KERNEL(attn_recur_wgmma_##name, WGMMA_CHUNK_WARPS, type, by_channel, true)

CHUNK_KERNELS(chunks_f16, ATTN_F16, false)
CHUNK_KERNELS(chunks_bf16, ATTN_BF16, false)
CHUNK_KERNELS(channel_chunks_f16, ATTN_F16, true)
CHUNK_KERNELS(channel_chunks_bf16, ATTN_BF16, true)
