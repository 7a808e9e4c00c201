/* Which keys a query sees under the causal, sliding-window and chunk masks. */
#pragma once

#include "contract/portable.h"

/* The config's mask geometry. A causal mask is a window_right of 1. Each limit is 0 if there is
 * none, and at most ATTN_MAX_KV_LEN. */
struct key_rule {
    int32_t window;
    int32_t window_right;
    int32_t chunk;
    int32_t keep_first;
    struct divisor by_chunk; /* by 1 if chunk is 0 */
};

HOST_DEVICE bool rule_hides_keys(const struct key_rule *rule) {
    return rule->window | rule->window_right | rule->chunk;
}

/* Keys [begin, end). */
struct key_range {
    int32_t begin;
    int32_t end;
};

/* The keys that a query at `position` sees. Neither end falls as the position rises. A query before
 * the first key has a negative position. For a position below kv_len, 0 <= begin <= end. */
HOST_DEVICE struct key_range keys_of_query(const struct key_rule *rule, int32_t position,
                                           int32_t kv_len) {
    struct key_range keys = {0, kv_len};
    if (rule->window)
        keys.begin = max32(0, position - rule->window + 1);
    if (rule->window_right)
        keys.end = max32(0, min32(kv_len - rule->window_right, position) + rule->window_right);
    if (rule->chunk) {
        const int32_t first = (position < 0 ? -1 : divide(position, rule->by_chunk)) * rule->chunk;
        keys.begin = max32(keys.begin, first);
        keys.end = min32(keys.end - rule->chunk, first) + rule->chunk;
    }
    return keys;
}

/* The intersection of two ranges, which is empty if end <= begin. */
HOST_DEVICE struct key_range keys_within(struct key_range keys, struct key_range bounds) {
    const struct key_range both = {max32(keys.begin, bounds.begin), min32(keys.end, bounds.end)};
    return both;
}

/* Whether a query whose range is `keys` sees `key`, counting the kept leading keys. A negative
 * `key` is never seen. */
HOST_DEVICE bool key_is_seen(struct key_range keys, int32_t keep_first, int32_t key) {
    return (uint32_t)key < (uint32_t)keys.end && (key >= keys.begin || key < keep_first);
}

/* Bounds on the key ranges of several neighbouring queries. */
struct key_span {
    struct key_range any; /* contains every key that any of them sees */
    struct key_range all; /* keys that all of them see; empty if end <= begin */
};

/* clang-format off */
#define KEY_SPAN_OF_NONE {{INT32_MAX, 0}, {0, INT32_MAX}}
/* clang-format on */

/* Adds a query's own span to that of others, which starts as KEY_SPAN_OF_NONE. */
HOST_DEVICE struct key_span spans_joined(struct key_span span, struct key_span own) {
    span.any.begin = min32(span.any.begin, own.any.begin < own.any.end ? own.any.begin : INT32_MAX);
    span.any.end = max32(span.any.end, own.any.end);
    span.all = keys_within(span.all, own.all);
    return span;
}

/* Joins the spans of a warp's lanes. */
HOST_DEVICE struct key_span span_of_warp(struct key_span span) {
    span.any.end = warp_max(span.any.end);
    span.any.begin = min32(-warp_max(-span.any.begin), span.any.end);
    span.all.begin = warp_max(span.all.begin);
    span.all.end = -warp_max(-span.all.end);
    return span;
}

/* The span of the queries from position `first` to position `last`. */
HOST_DEVICE struct key_span keys_of_queries(const struct key_rule *rule, int32_t first,
                                            int32_t last, int32_t kv_len) {
    const struct key_range top = keys_of_query(rule, first, kv_len);
    const struct key_range bottom = keys_of_query(rule, last, kv_len);
    const struct key_span span = {{top.begin, bottom.end}, {bottom.begin, top.end}};
    return span;
}
