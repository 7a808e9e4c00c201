/* What the other handles need of their context. */
#pragma once

#include "core/backend.h"

/* Takes a reference, which attn_ctx_destroy gives up. */
attn_ctx *ctx_retain(attn_ctx *ctx);

/* Refuses a NULL context, and a stream on a device that has none. */
attn_status check_stream(const attn_ctx *ctx, attn_stream stream, attn_error *error);
