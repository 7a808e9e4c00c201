/* Configs and targets: their defaults, their limits, and what this version refuses. */
#pragma once

#include <stdbool.h>

#include "attn.h"
#include "contract/features.h"

enum {
    MAX_WORKERS = 1024
};

/* Reads a config and resolves its defaults. */
attn_status config_read(const attn_config *given, attn_config *config, attn_error *error);

/* Reads a target, and gives it its architecture's workers if it has none. */
attn_status target_read(const attn_target *given, attn_target *target, attn_error *error);

/* Refuses a number that is neither 0 nor a GPU that the library could serve. */
attn_status check_arch(const char *name, attn_arch arch, attn_error *error);

/* Refuses the field `name` if it is used and the config lacks `input`, one ATTN_INPUT_* bit. */
attn_status check_announced(const attn_config *config, uint32_t input, const char *name, bool used,
                            attn_error *error);

/* What a kernel must have for a valid config. */
feature_set config_features(const attn_config *config);

/* What a config calls one of these features, of which there must be some. */
const char *feature_name(feature_set features);

/* The most packed rows, queries times the GQA group, that can attend to the same keys. */
int32_t config_most_rows(const attn_config *config);

/* The bytes in `dim` channels. */
int32_t row_bytes_of(attn_dtype dtype, int32_t dim);

/* The channels in a row of so many elements. */
int64_t channels_in(attn_dtype dtype, int64_t elements);

/* Whether so many channels may share a scale by group. */
bool is_group_size(int64_t channels);
