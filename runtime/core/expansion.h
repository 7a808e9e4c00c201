/* Whether a plan and a run may expand their cache. kernels/contract/expansion.h says what that is.
 */
#pragma once

#include "contract/expansion.h"
#include "core/choice.h"

enum {
    EXPANDED_BYTES = 2 /* of a channel */
};

/* The config whose kernel could read an expanded copy of this one's cache. */
attn_config expanded_config(const attn_config *config, const struct variant *first);

/* All zero unless some batch could gain from running `reader` on a copy, in place of `first`. The
 * caller places the copy in scratch. */
struct expansion expansion_of(const attn_target *target, const attn_config *config,
                              const struct variant *first, const struct variant *reader);

/* What the expanding kernel does with the queries. */
enum query_pass {
    QUERIES_UNTOUCHED,
    QUERIES_CHECKED, /* bf16 ones, to fit f16, to which the reader converts them */
    QUERIES_EXPANDED
};

/* What the passes of one run share. */
struct expanding_run {
    int32_t passes;
    enum query_pass queries;
    uint32_t circumstances;
    struct expansion_costs costs;
    struct work_shape reading; /* of the reader */
};

/* Fills `run` and returns true, if a run of choice->first with these parameters may gain. */
bool expansion_for_run(const attn_config *config, const struct choice *choice,
                       const struct run_params *params, struct expanding_run *run);
