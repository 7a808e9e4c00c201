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

/* The name of the lowest ATTN_INPUT_* that is set. */
const char *input_name(uint32_t inputs);

/* What a kernel must have for a valid config: see contract/features.h. */
uint32_t config_features(const attn_config *config);

/* The most packed rows that can share keys. */
int32_t config_most_rows(const attn_config *config);

/* The bytes in `dim` channels. */
int32_t row_bytes_of(attn_dtype dtype, int32_t dim);
