/* The gated delta rule, KDA and Mamba-2: their parameters and gates, on either back end. */
#pragma once

#include <math.h>

#include "contract/ops/gate.h"
#include "contract/ops/state_batch.h"

enum {
    RECUR_MAX_QK_DIM = 256,

    /* The kernel that goes token by token. */
    TOKEN_THREADS = 128,
    TOKEN_BLOCK_CELLS = 8192, /* of a state: 64 in each thread */
    /* It takes requests of up to so many tokens even where the other could. */
    SHORT_TOKENS = 16,

    /* The kernel that goes by chunks. */
    CHUNK_TOKENS = 16,
    CHUNK_QK_DIM = 128,  /* at most */
    CHUNK_CONSUMERS = 8, /* warps, at most */
    CHUNK_FEWEST_CONSUMERS = 2,
    CHUNK_WARP_ROWS = 16,  /* of a state, in each of them */
    CHUNK_MOST_STAGES = 7, /* each takes two of the 16 named barriers, and a producer warp */
    CHUNK_STAGE_BYTES = 16384,
    CHUNK_CHANNEL_STAGE_BYTES = 20480, /* with a decay for each channel */

    /* Its form on wgmma, in which any warp that is no consumer may be a producer. */
    WGMMA_CHUNK_WARPS = 16,
    WGMMA_FEWEST_CONSUMERS = 4,
    WGMMA_MOST_STAGES = WGMMA_CHUNK_WARPS - WGMMA_FEWEST_CONSUMERS
};

/* How the GPU may move a state. A run is four neighbouring cells, aligned to their size. */
enum state_order {
    STATE_STRIDED,
    STATE_RUNS_IN_ROWS,   /* qk_dim is innermost */
    STATE_RUNS_IN_COLUMNS /* v_dim is */
};

/* A state has v_dim rows and qk_dim columns. Its rows never mix, so they are shared out freely. */
struct recur_params {
    struct state_batch batch;
    struct token_view q, k, v, out;
    struct strided_view a, b, a_log, dt_bias, skip, state;
    struct radix heads; /* of v */
    struct radix group; /* those that share a head of q and k */
    int32_t qk_dim, v_dim;
    attn_rule rule;
    attn_decay decay;
    uint32_t flags;      /* ATTN_RECUR_* */
    uint32_t by_channel; /* each column has its own decay */
    float scale, lower_bound, dt_min, dt_max;
    /* For the GPU alone. */
    enum state_order state_order;
    struct radix parts;       /* the token kernel's blocks for each head */
    int32_t requests_at_once; /* that its grid has blocks for */
    uint32_t has_chunks;      /* requests of more than SHORT_TOKENS go by chunks */
    int32_t workers;
    /* A block of the token kernel prefetches for the one so many after it, or for 0 does not. A
     * block's share of a head's state is then so many bytes in a row. */
    int32_t blocks_ahead;
    uint32_t part_bytes;
};

/* The token kernel's columns: qk_dim, rounded up to 64, 128 or 256. */
HOST_DEVICE int32_t token_columns(int32_t qk_dim) {
    if (qk_dim <= 64)
        return 64;
    return qk_dim <= 128 ? 128 : RECUR_MAX_QK_DIM;
}

HOST_DEVICE char *state_cell(const struct recur_params *params, int32_t slot, int32_t head,
                             int32_t row, int32_t column) {
    return strided_at(&params->state, slot, head, row) + column * params->state.strides[3];
}

/* ---- Gates ---- */

/* log(1 + e^x). A small e^x takes a series, since 1 + e^x would round most of it away. */
HOST_DEVICE float softplus(float x) {
    const float e = FAST_EXP2(-LOG2_E * fabsf(x));
    const float series = e * (1.0F + e * (-0.5F + e * (1.0F / 3 + e * (-0.25F + e * 0.2F))));
    return fmaxf(x, 0.0F) + (e < 0.0625F ? series : LN_2 * FAST_LOG2(1.0F + e));
}

/* exp(a_log). */
HOST_DEVICE float decay_rate(const struct recur_params *params, int32_t head) {
    return expf(strided_load(&params->a_log, head, 0, 0));
}

/* g, from a + dt_bias. */
HOST_DEVICE float log_decay(const struct recur_params *params, attn_decay decay, float rate,
                            float biased) {
    if (decay == ATTN_DECAY_SOFTPLUS)
        return -rate * softplus(biased);
    if (decay == ATTN_DECAY_SIGMOID)
        return times_sigmoid(params->lower_bound, rate * biased);
    return decay == ATTN_DECAY_LOG ? biased : logf(biased);
}

struct gates {
    float log_decay;
    float beta; /* the factor of u, which for Mamba-2 is dt */
};

/* The clamp is by comparisons, which keep a NaN. */
HOST_DEVICE struct gates gates_of(const struct recur_params *params, float rate, float biased,
                                  float b) {
    struct gates gates;
    if (params->rule == ATTN_RULE_MAMBA2) {
        const float dt = softplus(biased);
        gates.beta = dt < params->dt_min ? params->dt_min : dt;
        gates.beta = dt > params->dt_max ? params->dt_max : gates.beta;
        gates.log_decay = -rate * gates.beta;
    } else {
        gates.beta = params->flags & ATTN_RECUR_NO_SIGMOID ? b : times_sigmoid(1.0F, b);
        gates.beta *= params->flags & ATTN_RECUR_DOUBLE_BETA ? 2.0F : 1.0F;
        gates.log_decay = log_decay(params, params->decay, rate, biased);
    }
    return gates;
}

/* What a head of q or k is multiplied by, from the sum of its squares. */
HOST_DEVICE float qk_factor(const struct recur_params *params, float squares) {
    if (!(params->flags & ATTN_RECUR_NORM_QK))
        return 1.0F;
#ifdef __CUDACC__
    return rsqrtf(squares + 1e-6F);
#else
    return 1.0F / sqrtf(squares + 1e-6F);
#endif
}

/* ---- Token by token ---- */

/* cell * exp(g) + u * k, given expm1(g). A weak decay moves a cell by about its last bit. Applied
 * alone, it would round the same way at every token, and drift by 0.4% over 128k of them. */
HOST_DEVICE float updated_cell(float cell, float decay_less_one, float u, float k) {
    return cell + (cell * decay_less_one + u * k);
}
