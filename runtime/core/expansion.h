/* Whether a plan and a run may expand their cache, and the parameters of the kernels that then run.
 * kernels/contract/expansion.h says what that is. */
#pragma once

#include "contract/expansion.h"
#include "core/choice.h"

/* The config whose kernel could read an expanded copy of this one's cache. */
attn_config expanded_config(const attn_config *config, const struct variant *first);

/* All zero unless some batch could gain from running `reader` on a copy, in place of `first`. The
 * caller places the copy in scratch. */
struct expansion expansion_of(const attn_target *target, const attn_config *config,
                              const struct variant *first, const struct variant *reader);

/* The bytes of a plan's state that expansion takes. */
size_t expansion_state_bytes(const attn_config *config, const struct choice *choice);

/* The passes that a run of choice->first makes before that kernel, or 0 if it could not gain. */
int32_t expansion_passes(const attn_config *config, const struct choice *choice,
                         const struct run_params *params);

/* The parameters of a pass's two kernels, and the list that the last pass leaves to choice->first.
 */
struct expansion_pass {
    struct expansion_params expanding;
    struct run_params reading;
    struct work_list rest;
};

/* `memory` is the plan's state. */
void expansion_prepare(const attn_config *config, const struct choice *choice, char *memory,
                       const struct run_params *params, int32_t number, int32_t passes,
                       struct expansion_pass *pass);
