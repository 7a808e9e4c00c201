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

#include "common/shared_tile.cuh"
#include "contract/ops/recur.h"
#include "ptx/cvt.cuh"
#include "ptx/mbarrier.cuh"

/* What a chunk kernel is compiled for. */
template <attn_dtype kDataType, bool kHasChannelDecays, bool kUsesWgmma>
struct chunk_kind {
    static constexpr attn_dtype kType = kDataType;
    static constexpr bool kByChannel = kHasChannelDecays;
    static constexpr bool kWgmma = kUsesWgmma;
    static constexpr bool kMayHavePartner = kByChannel && kWgmma; /* as in partners.cuh */
};

constexpr int kChannelSteps = CHUNK_QK_DIM / 16;
constexpr int kSlabs = 2; /* of a tile: its rows' first 128 bytes, and their second */
constexpr int kSlabSteps = kChannelSteps / kSlabs;

/* A matrix of 16-bit numbers with a row for each token, swizzled as wgmma reads it. Its methods
 * give a lane's address for ldmatrix or stmatrix, of the 16 channels from 16 * step. */
template <int kRows>
struct token_tile {
    using Layout = SharedTile<kRows, 2 * CHUNK_QK_DIM>;

    uint4 chunks[Layout::kBytes / kChunkBytes];

    /* The four matrices are tokens 0 to 7 and then 8 to 15 of the first eight channels, and the
     * same of the next eight. They are an MMA's A operand, or transposed, the B operands of those
     * two groups of channels. */
    DEVICE uint32_t square(int step, int first_row, uint32_t lane) const {
        return at(lane % 16, lane / 16, first_row, step);
    }

    /* The same with the middle two matrices swapped: the B operands of the two groups of tokens. */
    DEVICE uint32_t square_by_tokens(int step, int first_row, uint32_t lane) const {
        return at(lane % 8 + lane / 16 * 8, lane / 8 % 2, first_row, step);
    }

    /* An A operand of the keys of tokens 8 * half to 8 * half + 7, above their queries. */
    DEVICE uint32_t keys_over_queries(int step, int half, uint32_t lane) const {
        return at(lane % 8 + (lane & 8) * 2, lane / 16, 8 * half, step);
    }

  private:
    DEVICE uint32_t at(int row, int chunk, int first_row, int step) const {
        const uint32_t place = shared_address(this) + Layout::offset(row, chunk);
        return Layout::moved(place, first_row, 2 * uint32_t(step) % Layout::kLineChunks) +
               uint32_t(step) / kSlabSteps * Layout::kSlabBytes;
    }
};

constexpr int kKeyRow = 0; /* the first of chunk_stage::kq that has a key */
constexpr int kQueryRow = CHUNK_TOKENS;

/* A number for each of an MMA's 16 columns, so ordered that a lane loads its four at once. */
struct sixteen_numbers {
    float4 quads[4];

    DEVICE void set(int column, float value) {
        reinterpret_cast<float *>(quads)[column % 8 / 2 * 4 + column / 8 * 2 + column % 2] = value;
    }

    /* Those of fragment_column(lane) and the next column, and the same of the later eight. */
    DEVICE float4 of_lane(uint32_t lane) const {
        return quads[lane % 4];
    }
};

struct alignas(1024) chunk_stage {
    token_tile<2 * CHUNK_TOKENS> kq; /* with decays by channel, times e(i, start) */
    token_tile<CHUNK_TOKENS> v;      /* in the wgmma kernels, it becomes the output */
    union {
        struct {
            /* The transpose of (I + A)^-1 - I. The padding puts its rows in different banks. */
            uint16_t solver[CHUNK_TOKENS][CHUNK_TOKENS + 8];
            uint4 scores[kWarp]; /* each lane's part of P, as an MMA's B operand */
            float mix[CHUNK_TOKENS][CHUNK_TOKENS + 4]; /* A, for the producer alone */
        };
        float4 other_products[4][kWarp]; /* before those: one slab's, while the other's are made */
    };
    /* What is left of each token's factors in the last three equations, after the tiles'. */
    sixteen_numbers recall_factors, out_factors, update_factors;
    /* e(end, start): in the first for all channels, or as sixteen_numbers for each. */
    float decays[CHUNK_QK_DIM];
    Barrier full, products_sent, partner_empty; /* of the wgmma kernels */
    /* The stage has this only with decays by channel: `a`, which becomes k times e(end, j). */
    alignas(1024) token_tile<CHUNK_TOKENS> late_k;
};

static_assert(CHUNK_CONSUMERS * CHUNK_WARP_ROWS == CHUNK_QK_DIM, "v's tile is as wide as k's");
static_assert(sizeof(chunk_stage) == CHUNK_CHANNEL_STAGE_BYTES, "the host's size");
static_assert(offsetof(chunk_stage, late_k) == CHUNK_STAGE_BYTES, "the host's size");

/* In an MMA's 8 x 8 blocks, a lane holds this row, and this column and the next. */
DEVICE int fragment_row(uint32_t lane) {
    return lane / 4;
}

DEVICE int fragment_column(uint32_t lane) {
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
