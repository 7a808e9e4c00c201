/* A test of one bad field. */
#pragma once

#include <string.h>

#include "support/arrays.h"

/* Calls `function` with a copy of `good` whose `field` is `value`. It must be refused by name. */
#define REFUSES(function, good, name, field, value)                                                \
    do {                                                                                           \
        __typeof__(good) changed = good;                                                           \
        changed.field = value;                                                                     \
        expect_named(function(harness.ctx, &changed, harness.stream, &call_error),                 \
                     #name "." #field);                                                            \
    } while (0)

static inline void expect_named(attn_status status, const char *argument) {
    EXPECT(status != ATTN_OK && strstr(call_error.message, argument), "a bad %s gave: %s", argument,
           status ? call_error.message : "success");
}
