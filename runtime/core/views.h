/* From the caller's tensors to the views of contract/views.h. Each function checks its tensor, and
 * gives a view of all zeros for an optional one that is NULL. */
#pragma once

#include "contract/views.h"
#include "core/tensor.h"

/* An i32 or i64 list of `count` entries, or of ANY_EXTENT. `flags` are TENSOR_*. */
attn_status view_indices(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                         int32_t count, uint32_t flags, struct index_view *view, attn_error *error);

/* The optional offsets of `requests` requests among `tokens` rows. Without them, each request has
 * q_len rows. */
attn_status view_offsets(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                         int32_t requests, int32_t tokens, struct index_view *view, int32_t *q_len,
                         attn_error *error);

/* For a rule whose first two axes are tokens and heads. */
attn_status view_tokens(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                        const struct tensor_rule *rule, struct token_view *view, attn_error *error);

/* A checked tensor whose tokens are on `axis`, with its heads on the next. */
struct token_view token_view_of(const attn_tensor *tensor, int32_t axis);

/* An optional f32 [heads]. */
attn_status view_heads(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                       int32_t heads, struct head_view *view, attn_error *error);
