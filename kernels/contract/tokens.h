/* The record of each query, in a plan with explicit positions, key ranges or shared prefixes, where
 * a request's lengths alone do not describe its queries. */
#pragma once

#include "contract/attention.h"
#include "contract/fault.h"

/* The request that owns a token: the last that starts at or before it. Earlier requests with the
 * same start are empty. */
HOST_DEVICE int32_t request_of_token(const struct work_request *requests, int32_t count,
                                     int32_t token) {
    int32_t low = 0;
    int32_t high = count - 1;
    while (low < high) {
        const int32_t middle = (low + high + 1) / 2;
        if (requests[middle].q_start <= token)
            low = middle;
        else
            high = middle - 1;
    }
    return low;
}

/* Whether batch.positions and batch.key_ranges have a row for every token. If not, the batch is
 * void. */
HOST_DEVICE bool batch_holds_tokens(const struct schedule_params *params, int32_t tokens) {
    if (!MAY_HAVE(FEATURES_BY_TOKEN))
        return true;
    const bool few_positions = params->positions.dtype && tokens > params->positions.count;
    if (!few_positions && (!params->key_ranges[0].dtype || tokens <= params->key_ranges[0].count))
        return true;
    fault_report(params->fault, few_positions ? CAUSE_SHORT_POSITIONS : CAUSE_SHORT_KEY_RANGES, 0,
                 tokens);
    return false;
}

HOST_DEVICE int32_t key_bound_load(const struct index_view *bounds, int32_t token, int32_t kv_len) {
    return (int32_t)max64(0, min64(index_load(bounds, token), kv_len));
}

/* Makes a token's record, once the list holds the lengths of all `requests`. A bad position spoils
 * the token's request. */
HOST_DEVICE struct work_token batch_token(const struct schedule_params *params, int32_t requests,
                                          int32_t token) {
    const struct key_rule *rule = &params->shape.rule;
    struct work_request *request =
        &params->list.requests[request_of_token(params->list.requests, requests, token)];
    const struct work_request lengths = *request;
    int64_t position = lengths.kv_len - lengths.q_len + (token - lengths.q_start);
    if (params->positions.dtype)
        position = index_load(&params->positions, token);
    struct work_token found = {0, 0, {0, 0}};
    if (position < -ATTN_MAX_KV_LEN || position > ATTN_MAX_KV_LEN) {
        fault_report(params->fault, CAUSE_BATCH_POSITIONS, token, position);
        request->spoiled = true;
        return found;
    }
    found.position = (int32_t)position;
    found.keys = keys_of_query(rule, found.position, lengths.kv_len);
    if (params->key_ranges[0].dtype) {
        found.keys.begin = key_bound_load(&params->key_ranges[0], token, lengths.kv_len);
        found.keys.end = key_bound_load(&params->key_ranges[1], token, lengths.kv_len);
    } else if (params->shape.tree && position >= lengths.kv_len - lengths.q_len) {
        /* A tree's nodes are not in order of position, so the range takes them all, and the score
         * code tests each one. */
        found.keys.begin = max32(0, min32(found.keys.begin, lengths.kv_len - lengths.q_len));
        found.keys.end = lengths.kv_len;
    }
    if (found.keys.begin >= found.keys.end)
        found.keys.begin = found.keys.end = min32(found.keys.end, rule->keep_first);
    return found;
}

/* The keys seen by tokens `first` to `last`. On a GPU, a whole warp calls it. */
HOST_DEVICE struct key_span keys_of_tokens(const struct work_token *tokens, int32_t first,
                                           int32_t last) {
    struct key_span span = KEY_SPAN_OF_NONE;
    NO_UNROLL
    for (int32_t token = first + WARP_LANE; token <= last; token += WARP_LANES) {
        const struct key_span own = {tokens[token].keys, tokens[token].keys};
        span = spans_joined(span, own);
    }
    return span_of_warp(span);
}
