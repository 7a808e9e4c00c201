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

constexpr int kMostChunkThreads = (CHUNK_CONSUMERS + CHUNK_MOST_STAGES) * kWarp;

/* sm75 cannot multiply bf16, so there those kernels are empty, and are never launched. */
#define CHUNK_KERNEL(name, type, by_channel)                                                       \
    extern "C" __global__ __launch_bounds__(kMostChunkThreads, 1) void name(                       \
        const __grid_constant__ recur_params params) {                                             \
        if constexpr (type == ATTN_F16 || PTX_HAS_BF16_CVT)                                        \
            recur_by_chunks<type, by_channel>(params);                                             \
    }

CHUNK_KERNEL(attn_recur_chunks_f16, ATTN_F16, false)
CHUNK_KERNEL(attn_recur_chunks_bf16, ATTN_BF16, false)
CHUNK_KERNEL(attn_recur_channel_chunks_f16, ATTN_F16, true)
CHUNK_KERNEL(attn_recur_channel_chunks_bf16, ATTN_BF16, true)
