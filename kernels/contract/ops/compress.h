/* attn_compress, on either back end. A call has two passes over the step's rows. The first pools
 * the entries, and the second keeps the latest tokens in the state. They cannot be one, since a
 * step may overwrite rows of the state that its first entries read. */
#pragma once

#include <math.h>

#include "contract/ops/state_batch.h"

struct compress_params {
    struct index_view q_offsets, kv_lens, slots;
    struct index_view entries, positions;
    struct token_view x, gate, bias, out;
    struct strided_view state; /* [slots, state_rows, 2, width] */
    uint64_t *fault;
    int32_t q_len; /* of every request, if there are no offsets */
    int32_t pool_slots;
    int32_t ratio;
    struct radix state_rows;
    struct radix dim;
    struct radix width; /* 2 * dim if entries overlap, and otherwise dim */
};

enum {
    STATE_X,
    STATE_GATE
};

/* ---- The batch ---- */

/* Checks entry i of the offsets, against the one before it. */
HOST_DEVICE bool compress_offset_is_good(const struct compress_params *params, int32_t i) {
    const int64_t offset = index_load(&params->q_offsets, i);
    const int64_t previous = index_load(&params->q_offsets, max32(i - 1, 0));
    return i ? offset >= previous && offset <= params->x.tokens : offset == 0;
}

/* Reports the first bad offset, and says whether there is one. */
HOST_DEVICE bool compress_report_bad_offset(const struct compress_params *params) {
    NO_UNROLL
    for (int32_t i = 0; i < params->q_offsets.count; i++) {
        if (!compress_offset_is_good(params, i)) {
            fault_report(params->fault, CAUSE_COMPRESSION_Q_OFFSETS, i,
                         index_load(&params->q_offsets, i));
            return true;
        }
    }
    return false;
}

/* A request's first row, or for the count of requests the end of the last. */
HOST_DEVICE int32_t compress_first_row(const struct compress_params *params, int32_t request) {
    return params->q_offsets.dtype ? (int32_t)index_load(&params->q_offsets, request)
                                   : request * params->q_len;
}

/* The request that owns a row, or the count of requests if the row is past the last offset. */
HOST_DEVICE int32_t compress_request_of(const struct compress_params *params, int32_t row) {
    int32_t low = 0;
    int32_t high = params->kv_lens.count;
    while (low < high) {
        const int32_t middle = (low + high) / 2;
        if (compress_first_row(params, middle + 1) > row)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

/* One row of the step. The numbers hold only if it is live. */
struct compress_token {
    int32_t row;
    int32_t position;
    int32_t step_start; /* the position of its request's first token in this step */
    int32_t kv_len;
    int32_t slot;
    bool is_live; /* it belongs to a request that is neither padding nor spoiled */
    bool is_spoiled;
};

/* Checks the length and the slot of the row's request. Bad offsets spoil every row. */
HOST_DEVICE struct compress_token compress_token_of(const struct compress_params *params,
                                                    bool offsets_are_bad, int32_t row) {
    struct compress_token token = {row, 0, 0, 0, NO_SLOT, false, offsets_are_bad};
    if (offsets_are_bad)
        return token;
    const int32_t request = compress_request_of(params, row);
    if (request == params->kv_lens.count)
        return token;
    const int64_t slot = index_load(&params->slots, request);
    if (slot == NO_SLOT)
        return token;
    const int32_t first_row = compress_first_row(params, request);
    const int32_t tokens = compress_first_row(params, request + 1) - first_row;
    const int64_t kv_len = index_load(&params->kv_lens, request);
    if (slot < 0 || slot >= params->pool_slots) {
        fault_report(params->fault, CAUSE_COMPRESSION_SLOTS, request, slot);
        token.is_spoiled = true;
    } else if (kv_len < tokens || kv_len > ATTN_MAX_KV_LEN) {
        fault_report(params->fault, CAUSE_COMPRESSION_KV_LENS, request, kv_len);
        token.is_spoiled = true;
    } else {
        token.kv_len = (int32_t)kv_len;
        token.step_start = token.kv_len - tokens;
        token.position = token.step_start + row - first_row;
        token.slot = (int32_t)slot;
        token.is_live = true;
    }
    return token;
}

/* Where the token's slot keeps the x or the gate of the token at `position`. */
HOST_DEVICE char *compress_kept_row(const struct compress_params *params,
                                    const struct compress_token *token, int32_t position,
                                    int32_t plane) {
    return strided_at(&params->state, token->slot,
                      coordinates_of(position, params->state_rows).inner, plane);
}

/* ---- The first pass ---- */

/* The number of the entry that the token completes, or -1. */
HOST_DEVICE int32_t compress_entry_of(const struct compress_params *params,
                                      const struct compress_token *token) {
    const bool ends_group = token->is_live && (token->position + 1) % params->ratio == 0;
    return ends_group ? token->position / params->ratio : -1;
}

/* One channel of the x or the gate at `position`, which is not after the token's. */
HOST_DEVICE float compress_input(const struct compress_params *params,
                                 const struct compress_token *token, int32_t position,
                                 int32_t plane, int32_t channel) {
    const bool is_kept = position < token->step_start;
    const struct token_view *step = plane == STATE_X ? &params->x : &params->gate;
    const char *row = is_kept ? compress_kept_row(params, token, position, plane)
                              : token_at(step, token->row - (token->position - position), 0);
    return float_load(row, is_kept ? params->state.dtype : step->dtype, channel);
}

/* A softmax over the tokens so far. Both sums are relative to exp(highest). */
struct compress_sums {
    float highest;
    float weights;
    float values;
};

/* Adds one channel of the tokens of a group. */
HOST_DEVICE void compress_add_group(const struct compress_params *params,
                                    const struct compress_token *token, int32_t group,
                                    int32_t channel, struct compress_sums *sums) {
    for (int32_t i = 0; i < params->ratio; i++) {
        const int32_t position = group * params->ratio + i;
        const float x = compress_input(params, token, position, STATE_X, channel);
        float score = compress_input(params, token, position, STATE_GATE, channel);
        if (params->bias.dtype)
            score += float_load(token_at(&params->bias, i, 0), params->bias.dtype, channel);
        if (score > sums->highest) {
            const float rescale = expf(sums->highest - score);
            sums->highest = score;
            sums->weights *= rescale;
            sums->values *= rescale;
        }
        const float weight = expf(score - sums->highest);
        sums->weights += weight;
        sums->values += weight * x;
    }
}

/* Writes one channel of the token's row of `out`, and with channel 0 its entry and position. */
HOST_DEVICE void compress_pool(const struct compress_params *params,
                               const struct compress_token *token, int32_t channel) {
    const int32_t entry = compress_entry_of(params, token);
    float result = filler_of(token->is_spoiled);
    if (entry >= 0) {
        /* `highest` starts at the lowest finite number, so that a gate of -inf weighs 0. */
        struct compress_sums sums = {f32_from_bits(0xFF7FFFFF), 0.0F, 0.0F};
        const int32_t first_own_channel = params->width.length - params->dim.length;
        if (first_own_channel > 0 && entry > 0)
            compress_add_group(params, token, entry - 1, channel, &sums);
        compress_add_group(params, token, entry, first_own_channel + channel, &sums);
        result = sums.values / sums.weights;
    }
    float_store(token_at(&params->out, token->row, 0), params->out.dtype, channel, result);
    if (channel == 0 && params->entries.dtype)
        index_store(&params->entries, token->row, entry);
    if (channel == 0 && params->positions.dtype)
        index_store(&params->positions, token->row, entry < 0 ? -1 : entry * params->ratio);
}

/* ---- The second pass ---- */

/* Whether the token goes into the state: no later one of its step has the same row there. */
HOST_DEVICE bool compress_is_kept(const struct compress_params *params,
                                  const struct compress_token *token) {
    return token->is_live && token->kv_len - token->position <= params->state_rows.length;
}

HOST_DEVICE void compress_keep(const struct compress_params *params,
                               const struct compress_token *token, int32_t channel) {
    for (int32_t plane = STATE_X; plane <= STATE_GATE; plane++)
        float_store(compress_kept_row(params, token, token->position, plane), params->state.dtype,
                    channel, compress_input(params, token, token->position, plane, channel));
}
