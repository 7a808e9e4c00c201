/* Whether a plan and a run may expand their cache, and the parameters of the kernels that then run.
 * kernels/contract/expansion.h says what that is. */
#pragma once

#include "contract/expansion.h"
#include "core/choice.h"

/* The config whose kernel could read an expanded copy of this one's cache. */
attn_config expanded_config(const attn_config *config, const struct variant *first);

/* Whether any batch of the config could gain from running `reader` on a copy, in place of `first`.
 */
bool expansion_may_pay(const attn_target *target, const attn_config *config,
                       const struct variant *first, const struct variant *reader);

/* The bytes of a plan's state that expansion takes. */
size_t expansion_state_bytes(const attn_config *config, const struct choice *choice);

/* Three kernels run in this order. */
struct expanded_run {
    struct expansion_params expanding;
    struct run_params reading; /* for choice.expansion.reader */
    struct run_params rest;    /* for choice.first */
};

/* Fills `run` and returns true, if a run of choice->first with these parameters may gain. */
bool expansion_prepare(const attn_config *config, const struct choice *choice, char *memory,
                       const struct run_params *params, struct expanded_run *run);
