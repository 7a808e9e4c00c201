/* Finishing a row: its normalisation, attention sink and LSE, and where its output goes. */
#pragma once

#include <math.h>

#include "contract/formats/element.h"
#include "contract/items.h"

/* 2^(state.max - max): the factor that rescales a softmax state's sum and output to a new `max`,
 * which is no lower than the state's own. */
HOST_DEVICE float state_shift(struct softmax_state state, float max) {
    return state.max == -INFINITY ? 0.0F : FAST_EXP2(state.max - max);
}

/* Where a row of the output accumulator is stored, and the factor to multiply it by first. */
struct row_target {
    char *out;
    attn_dtype dtype;
    float factor;
};

HOST_DEVICE bool is_fp8_output(attn_dtype dtype) {
    return MAY_HAVE(FEATURE_FP8_OUTPUT) && RARELY(format_is_quantised(dtype));
}

HOST_DEVICE float sink_of(const struct run_results *results, int32_t head) {
    return float_load(results->sinks + head * results->sink_stride, results->sink_dtype, 0);
}

/* The target in the caller's output, for a row whose accumulator lacks only the division by the
 * softmax sum. If `write_lse`, this also writes the row's LSE; only one of the threads that share a
 * row should ask for that. */
HOST_DEVICE struct row_target finish_final(const struct run_results *results, int32_t token,
                                           int32_t head, struct softmax_state state,
                                           bool write_lse) {
    float shift = 1.0F;
    if (results->sinks) {
        const struct softmax_state sink = {sink_of(results, head) * LOG2_E, 1.0F};
        const float max = fmaxf(state.max, sink.max);
        shift = state_shift(state, max);
        state.sum = state.sum * shift + state_shift(sink, max);
        state.max = max;
    }
    if (write_lse && results->lse.base)
        *(float *)token_at(&results->lse, token, head) =
            (state.max + FAST_LOG2(state.sum)) *
            (results->flags & ATTN_RUN_LSE_BASE2 ? 1.0F : LN_2);
    const struct row_target target = {token_at(&results->out, token, head), results->out.dtype,
                                      state.sum == 0.0F ? 0.0F : FAST_DIVIDE(shift, state.sum)};
    return target;
}

/* A row's softmax state, with a sum of NaN if the item is spoiled. That NaN passes through every
 * later combine into the output and the LSE. */
HOST_DEVICE struct softmax_state item_state(const struct work_item *item,
                                            struct softmax_state state) {
    state.sum = item->spoiled ? NAN : state.sum;
    return state;
}

/* The factor from an accumulator of V's stored codes to the output: V's scale and out_scale. */
HOST_DEVICE float value_scale(const struct run_params *params, int32_t kv_head) {
    return params->out_scale * pool_scale(&params->cache.v, kv_head);
}

/* The target in scratch, for a row of a split. If `write_state`, this also writes its state. */
HOST_DEVICE struct row_target finish_split(const struct run_params *params,
                                           const struct work_item *item, struct work_row row,
                                           struct softmax_state state, bool write_state) {
    const struct run_results *results = &params->results;
    const int32_t partial = row_partial(&params->shape, item, row);
    const struct row_target target = {
        (char *)(results->partial_out + (int64_t)partial * results->dim), ATTN_F32, 1.0F};
    if (write_state)
        results->partial_states[partial] = state;
    return target;
}

/* The target of an item's row, whose accumulator still lacks value_scale: the caller's output, or
 * scratch if the item is a split. If `write_state`, this also writes the LSE or the split's
 * state. */
HOST_DEVICE struct row_target finish_row(const struct run_params *params,
                                         const struct work_item *item, struct work_row row,
                                         struct softmax_state state, bool write_state) {
    struct row_target target;
    state = item_state(item, state);
    if (item->splits == 1)
        target = finish_final(&params->results, row_token(item, row), row.head, state, write_state);
    else
        target = finish_split(params, item, row, state, write_state);
    target.factor *= value_scale(params, item->head);
    return target;
}
