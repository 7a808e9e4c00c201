/* Filling the caller's attn_error. */
#pragma once

#include "attn.h"

/* Fills `error`, if there is one, and returns `status`. A message starts with the argument that it
 * is about, as the header spells it: "cache.k: ...". */
__attribute__((format(printf, 3, 4))) attn_status fail(attn_error *error, attn_status status,
                                                       const char *format, ...);

/* Returns from the calling function if `call` fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        const attn_status try_status = (call);                                                     \
        if (try_status != ATTN_OK)                                                                 \
            return try_status;                                                                     \
    } while (0)
