/* What the file of every operator uses. core/operator.h says how one is put together. */
#pragma once

#include "api/context.h"
#include "core/error.h"
#include "core/structs.h"
#include "core/views.h"
#include "cpu/operators.h"

/* Runs an operator whose arguments have been checked. */
static inline attn_status operate(attn_ctx *ctx, const struct op *op, const void *params,
                                  attn_stream stream, attn_error *error) {
    return ctx->backend->operate(ctx, NULL, op, params, stream, ERROR_OR_SPARE(error));
}

/* As resolve_scale, for a number that must not be negative. */
static inline attn_status resolve_positive(const char *name, float given, float absent,
                                           float *value, attn_error *error) {
    TRY(resolve_scale(name, given, absent, value, error));
    if (given < 0)
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: must not be negative, and is %g", name,
                    given);
    return ATTN_OK;
}
