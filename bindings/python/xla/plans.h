/* The contexts and plans that calls share. Every function is thread-safe.
 *
 * A call takes a plan for itself and gives it back, so calls at the same time have different plans.
 * A plan serves one stream, so streams never wait for each other. */
#pragma once

#include <stdbool.h>

#include "call.h"

enum {
    MOST_IDLE_PLANS = 256
};

struct kept_plan {
    struct place place;
    attn_config config;
    uint64_t offered_scratch;
    attn_ctx *ctx;
    attn_plan *plan;
    bool has_own_scratch;
    /* The lengths of every request in its schedule. q_len is 0 if tensors gave the lengths. */
    int32_t q_len;
    int32_t kv_len;
};

/* Finds an idle plan for the call, or makes one. */
attn_status plans_take(const struct call *call, struct kept_plan *kept, attn_error *error);

/* Makes a plan idle, and destroys the least recently used one if there are then too many. It
 * returns that one's unreported fault. */
attn_status plans_give_back(const struct kept_plan *kept, attn_error *error);

/* Returns one fault of the idle paged plans of `ctx`, or of any context if that is NULL, and clears
 * them all. No other plan gets lengths that could be bad. */
attn_status plans_collect_faults(const attn_ctx *ctx, attn_error *error);

int32_t plans_idle(void);
