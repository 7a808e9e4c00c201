/* Failing as libattn does: with a status, and a message in the caller's attn_error. */
#pragma once

#include <attn.h>
#include <stdio.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        const attn_status tried = (call);                                                          \
        if (tried != ATTN_OK)                                                                      \
            return tried;                                                                          \
    } while (0)

static inline attn_status refuse(attn_error *error, attn_status status, const char *name,
                                 const char *reason) {
    *error = (attn_error){.status = status};
    snprintf(error->message, sizeof error->message, "%s: %s", name, reason);
    return status;
}
