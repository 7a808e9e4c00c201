/* How TMA sees a tensor, in terms that need no CUDA header. */
#pragma once

#include <stdint.h>

#include "contract/pages.h"

enum {
    FEWEST_BOX_KEYS = 8, /* the rows of one swizzle pattern */
    TMA_ALIGNMENT = 16   /* of addresses and strides */
};

/* Whether a cache's rows have a tail or are not aligned for TMA, and so are loaded in pieces. */
static inline bool rows_load_in_pieces(const struct cache_view *cache) {
    const uint64_t bits = pool_address_bits(&cache->k) | pool_address_bits(&cache->v) |
                          (uint64_t)(cache->k.row_bytes | cache->v.row_bytes);
    return cache->k_tail.dim || bits % TMA_ALIGNMENT;
}

/* All that a tensor map holds but its address, with the innermost axis first. It has no padding,
 * so that memcmp can compare two. */
struct map_geometry {
    uint64_t sizes[4];   /* in elements */
    uint64_t strides[3]; /* of axes 1 and up, in bytes: multiples of 16, below 2^40 */
    uint32_t box[4];     /* that one copy moves, swizzled; at most 128 bytes along axis 0 */
    uint32_t rank;
    uint32_t element_bytes; /* 1 or 2 */
};
