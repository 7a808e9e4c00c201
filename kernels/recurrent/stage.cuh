/* One chunk of 16 tokens in shared memory, as a producer warp hands it to the consumers.
 *
 * Let e(i, j) be the decay from just after token j to just after token i, with q and k normed and q
 * scaled. Writing a token's u as beta * w, the chunk's tokens do this to the state S at its start:
 *
 *     A[i][j] = beta_j * sum of k_i k_j e(i, j), for j < i      (0 for Mamba-2)
 *     P[i][j] = beta_j * sum of q_i k_j e(i, j), for j <= i
 *     R_i     = v_i - S (k_i e(i, start))                       (v_i for Mamba-2)
 *     W       = (I + A)^-1 R
 *     out_i   = S (q_i e(i, start)) + (P W)_i + skip * v_i
 *     S       = S e(end, start) + sum over j of beta_j w_j (k_j e(end, j))^T
 *
 * The producer does all that does not depend on S. Every factor that is one number for a token
 * stays out of the tiles, in fp32. So with one decay for a head, q and k reach the tensor cores
 * exactly as the caller gave them. */
#pragma once

#include "common/warp.cuh"
#include "contract/ops/recur.h"
#include "ptx/cvt.cuh"
#include "ptx/shared.cuh"

/* A matrix of 16-bit numbers with a row for each token. The padding puts the eight rows of an
 * ldmatrix in different banks. */
template <int kColumns>
struct alignas(VECTOR_BYTES) token_tile {
    uint16_t at[CHUNK_TOKENS][kColumns + 8];

    /* For ldmatrix of the 16 columns from `column`. The four matrices are tokens 0 to 7 and then 8
     * to 15 of the first eight columns, and the same of the next eight. They are an MMA's A
     * operand, or transposed, the B operands of those two groups of columns. */
    DEVICE uint32_t square(int column, uint32_t lane = lane_index()) const {
        return shared_address(&at[lane % 16][column + lane / 16 * 8]);
    }

    /* The same with the middle two matrices swapped: the B operands of the two groups of tokens. */
    DEVICE uint32_t square_by_tokens(int column, uint32_t lane = lane_index()) const {
        return shared_address(&at[lane % 8 + lane / 16 * 8][column + (lane & 8)]);
    }
};

struct alignas(VECTOR_BYTES) chunk_stage {
    token_tile<CHUNK_QK_DIM> q, k; /* with decays by channel, times e(i, start) */
    token_tile<CHUNK_CONSUMERS * CHUNK_WARP_ROWS> v;
    token_tile<CHUNK_TOKENS> solver;           /* the transpose of (I + A)^-1 - I */
    uint4 scores[kWarp];                       /* each lane's part of P, as an MMA's B operand */
    float mix[CHUNK_TOKENS][CHUNK_TOKENS + 4]; /* A, for the producer alone */
    /* What is left of each token's factors in the last three equations, after the tiles'. */
    float recall_factors[CHUNK_TOKENS], out_factors[CHUNK_TOKENS], update_factors[CHUNK_TOKENS];
    float decays[CHUNK_QK_DIM]; /* e(end, start): for each channel, or in the first for all */
    /* The stage has this only with decays by channel: `a`, which becomes k times e(end, j). */
    token_tile<CHUNK_QK_DIM> late_k;
};

static_assert(sizeof(chunk_stage) == CHUNK_CHANNEL_STAGE_BYTES, "the host's size");
static_assert(offsetof(chunk_stage, late_k) == CHUNK_STAGE_BYTES, "the host's size");

/* In an MMA's 8 x 8 blocks, a lane holds this row, and this column and the next. */
DEVICE int fragment_row(uint32_t lane = lane_index()) {
    return lane / 4;
}

DEVICE int fragment_column(uint32_t lane = lane_index()) {
    return lane % 4 * 2;
}

template <attn_dtype kType>
DEVICE float half_of(uint32_t pair, int half) {
    if constexpr (kType == ATTN_BF16)
        return f32_from_bits(half ? pair & 0xFFFF0000 : pair << 16);
    return f16_decode(half ? pair >> 16 : pair);
}

/* Some rows of one head's state, and the long request that runs through them. */
struct chunk_item {
    state_request request;
    int32_t head;
    int32_t first_row; /* of the state */
    int32_t rows;
};

/* Calls take(first, end) for each span of a request's tokens between two stores of its state, and
 * store(slot) for those. Chunks are counted from a span's start, so its last may be short. */
template <class Take, class Store>
DEVICE void for_each_span(const state_batch &batch, const state_request &request, Take take,
                          Store store) {
    state_write write = write_from(&batch, &request, 0);
#pragma unroll 1
    for (int32_t first = 0, end; first < request.tokens; first = end) {
        end = min(request.tokens, write.after);
        take(first, end);
#pragma unroll 1
        for (; write.after == end; write = write_from(&batch, &request, write.column + 1))
            store(write.slot);
    }
}
