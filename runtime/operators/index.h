/* The parts of attn_index. */
#pragma once

#include "contract/ops/index.h"

/* Checks a call's arguments, and fills all of `params` but the round, the tiling and what lies in
 * scratch. `scratch` is then a packed and aligned tensor of bytes. */
attn_status index_read(const attn_ctx *ctx, const attn_cache *cache,
                       const attn_index_args *indexing, struct index_params *params,
                       const attn_tensor **scratch, attn_error *error);

/* Reads a config and resolves its defaults. */
attn_status index_config_read(const attn_index_config *given, attn_index_config *config,
                              attn_error *error);

/* One round. */
void index_on_cpu(const attn_ctx *ctx, const void *data);
