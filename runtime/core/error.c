#include "core/error.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>

attn_status fail(attn_error *error, attn_status status, const char *format, ...) {
    if (!error)
        return status;
    /* Built aside, so that an argument may be the message that this one replaces. */
    attn_error filled = {.status = status};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(filled.message, sizeof filled.message, format, arguments);
    va_end(arguments);
    *error = filled;
    return status;
}

attn_status fail_within(attn_error *error, attn_status status, const char *parent) {
    if (status == ATTN_OK || !error)
        return status;
    return fail(error, status, "%s.%s", parent, error->message);
}

attn_status fail_no_memory(attn_error *error, const char *name) {
    return fail(error, ATTN_OUT_OF_MEMORY, "%s: no host memory for it", name);
}

attn_status check_flags(const char *name, uint32_t flags, uint32_t known, attn_error *error) {
    if (!(flags & ~known))
        return ATTN_OK;
    return fail(error, ATTN_INVALID_ARGUMENT, "%s: has unknown bits 0x%" PRIx32, name,
                flags & ~known);
}

attn_status resolve_scale(const char *name, float given, float absent, float *scale,
                          attn_error *error) {
    if (!isfinite(given))
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: must be finite, not %g", name, given);
    *scale = given == 0 ? absent : given;
    return ATTN_OK;
}

attn_status resolve_positive(const char *name, float given, float absent, float *value,
                             attn_error *error) {
    TRY(resolve_scale(name, given, absent, value, error));
    if (given < 0)
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: must not be negative, and is %g", name,
                    given);
    return ATTN_OK;
}
