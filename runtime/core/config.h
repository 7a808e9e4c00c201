/* Configs and targets: their defaults, their limits, and what this version refuses. */
#pragma once

#include <stdbool.h>

#include "attn.h"

enum {
    MAX_WORKERS = 1024
};

/* Reads a config and resolves its defaults. */
attn_status config_read(const attn_config *given, attn_config *config, attn_error *error);

/* Reads a target and resolves its default. */
attn_status target_read(const attn_target *given, attn_target *target, attn_error *error);

/* Refuses a number that is neither 0 nor a GPU that the library could serve. */
attn_status check_arch(const char *name, attn_arch arch, attn_error *error);

/* Refuses the field `name` if it is used and the config lacks `input`, one ATTN_INPUT_* bit. */
attn_status check_announced(const attn_config *config, uint32_t input, const char *name, bool used,
                            attn_error *error);
