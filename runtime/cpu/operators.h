/* How an operator shares its work among a context's threads. */
#pragma once

#include "attn.h"

/* Rough times on one thread, which decide only how many threads share a call. */
#define COPY_BYTE_NS 0.1
#define CONVERT_CHANNEL_NS 3.0

typedef void item_function(const void *params, int64_t item);

/* Calls `function` for items 0 to items - 1, which do not depend on each other. */
void for_each_item(const attn_ctx *ctx, item_function *function, const void *params, int64_t items,
                   double item_ns);
