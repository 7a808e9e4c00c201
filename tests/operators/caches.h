/* A cache with any of its optional tensors, as operands of a call. */
#pragma once

#include "operators/call.h"

struct cache_shape {
    attn_dtype dtype;
    int dim;
    int tail;          /* of those channels, in k_tail */
    attn_dtype scales; /* by token; 0 is none */
    bool zeros;
    attn_dtype bounds; /* 0 is none */
    float scale;
    int pages;
    int page_size;
    int heads;
};

enum part {
    PART_K,
    PART_V,
    PART_K_SCALES,
    PART_V_SCALES,
    PART_K_ZEROS,
    PART_V_ZEROS,
    PART_K_TAIL,
    PART_K_MIN,
    PART_K_MAX,
    PART_COUNT
};

struct whole_cache {
    struct cache_shape shape;
    attn_cache cache; /* a table, without its pages */
    const struct array *parts[PART_COUNT];
};

struct whole_cache whole_cache_new(struct call *call, uint32_t role, struct cache_shape shape);

/* Whether a part has the same bytes at two places. The slots of k_min and k_max are ignored. */
bool same_slot(enum part part, const struct array *a, int64_t a_slot, const struct array *b,
               int64_t b_slot, int page_size);
