/* What the other handles need of their context. */
#pragma once

#include "core/backend.h"

/* Takes a reference, which attn_ctx_destroy gives up. */
attn_ctx *ctx_retain(attn_ctx *ctx);

/* Each refuses a handle that is NULL, or of no use in this process. */
attn_status check_ctx(const attn_ctx *ctx, attn_error *error);
attn_status check_plan(const attn_plan *plan, attn_error *error);

/* As check_ctx, and refuses a stream on a device that has none. */
attn_status check_stream(const attn_ctx *ctx, attn_stream stream, attn_error *error);
