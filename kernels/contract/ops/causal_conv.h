/* The causal convolution before a recurrent layer, on either back end. */
#pragma once

#include "contract/ops/gate.h"
#include "contract/ops/state_batch.h"

enum {
    CONV_TAPS = 4, /* a narrower convolution lacks the first, oldest ones */
    CONV_HISTORY = CONV_TAPS - 1,
    CONV_TILE_TOKENS = 8
};

struct conv_params {
    struct state_batch batch;
    struct token_view x, out, bias;
    struct strided_view weight; /* [channels, width] */
    struct strided_view state;  /* [slots, width - 1, channels] */
    int32_t channels;
    int32_t first_tap; /* CONV_TAPS - width */
    uint32_t silu;
    /* A request's leading tokens that are computed from its state. No later one needs that. */
    int32_t leading_tokens;
    int32_t kernel;
    struct radix chunks; /* of a row */
};

/* One channel of one token. inputs[CONV_HISTORY] is the token's own. */
HOST_DEVICE float conv_result(const struct conv_params *params, int32_t first_tap, float bias,
                              const float weights[CONV_TAPS], const float inputs[CONV_TAPS]) {
    float sum = bias;
    for (int32_t tap = 0; tap < CONV_TAPS; tap++)
        if (tap >= first_tap)
            sum += weights[tap] * inputs[tap];
    return params->silu ? times_sigmoid(sum, sum) : sum;
}

/* The tiles of rows that can hold a token past its request's leading ones. */
HOST_DEVICE int32_t conv_tiles(const struct conv_params *params) {
    const struct state_batch *batch = &params->batch;
    if (!batch->offsets.dtype && batch->q_len <= params->leading_tokens)
        return 0;
    return ceil_div(max32(0, batch->rows - CONV_HISTORY), CONV_TILE_TOKENS);
}
