/* Which keys a query sees, before any explicit mask. */
#pragma once

#include "contract/portable.h"

/* The config's mask geometry. Causality is a right window of 1. Each is 0 for no limit, and at
 * most ATTN_MAX_KV_LEN. */
struct key_rule {
    int32_t window;
    int32_t window_right;
    int32_t chunk;
};

/* Keys [begin, end), with 0 <= begin <= end. */
struct key_range {
    int32_t begin;
    int32_t end;
};

/* Both ends ascend with the position, which is negative for a query before the first key. */
SHARED struct key_range keys_of_query(const struct key_rule *rule, int32_t position,
                                      int32_t kv_len) {
    struct key_range keys = {0, kv_len};
    if (rule->window)
        keys.begin = max32(0, position - rule->window + 1);
    if (rule->window_right)
        keys.end = max32(0, min32(kv_len, position + rule->window_right));
    if (rule->chunk) {
        const int32_t first = position < 0 ? -rule->chunk : position - position % rule->chunk;
        keys.begin = max32(keys.begin, first);
        keys.end = min32(keys.end, first + rule->chunk);
    }
    return keys;
}

/* The keys that any query from position `first` to position `last` sees. */
SHARED struct key_range keys_of_queries(const struct key_rule *rule, int32_t first, int32_t last,
                                        int32_t kv_len) {
    const struct key_range keys = {keys_of_query(rule, first, kv_len).begin,
                                   keys_of_query(rule, last, kv_len).end};
    return keys;
}
