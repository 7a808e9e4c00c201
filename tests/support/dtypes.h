/* The one list of element types that the tests walk. It is written apart from the library's table,
 * and the formats suite fails if the two differ. Each macro is the inside of an initialiser. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "attn.h"

#define FLOAT_TYPE_LIST ATTN_F32, ATTN_F16, ATTN_BF16
#define FP8_TYPE_LIST ATTN_E4M3, ATTN_E5M2
#define BYTE_TYPE_LIST FP8_TYPE_LIST, ATTN_I8
#define QUANTISED_TYPE_LIST BYTE_TYPE_LIST, ATTN_U4X2
#define CACHE_TYPE_LIST FLOAT_TYPE_LIST, QUANTISED_TYPE_LIST
#define GROUPED_TYPE_LIST ATTN_E2M1X2, ATTN_Q8_0, ATTN_Q4_0

static inline bool is_cache_type(attn_dtype dtype) {
    static const attn_dtype types[] = {CACHE_TYPE_LIST, GROUPED_TYPE_LIST};
    for (size_t i = 0; i < sizeof types / sizeof *types; i++)
        if (types[i] == dtype)
            return true;
    return false;
}
