/* The parameters of the kernels that expand a cache and read the copy, and the state that they use.
 */
#pragma once

#include "core/expansion.h"

/* The bytes of a plan's state that expansion takes. */
size_t expansion_state_bytes(const attn_config *config, const struct choice *choice);

struct expansion_pass {
    struct expansion_params expanding;
    struct run_params reading;
    struct work_list rest; /* that the last pass leaves to choice->first */
};

/* `memory` is the plan's state. */
void expansion_prepare(const attn_config *config, const struct choice *choice, char *memory,
                       const struct run_params *params, const struct expanding_run *run,
                       int32_t number, struct expansion_pass *pass);
