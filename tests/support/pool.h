/* The ways in which engines lay out a pool of keys and values. */
#pragma once

#include "support/arrays.h"

enum arrangement {
    POOL_NHD,           /* two of [pages, slots, heads, dim] */
    POOL_HND,           /* two of [pages, heads, slots, dim] */
    POOL_PAGE_2_NHD,    /* [pages, 2, slots, heads, dim] */
    POOL_PAGE_2_HND,    /* [pages, 2, heads, slots, dim] */
    POOL_2_PAGE,        /* [2, pages, slots, heads, dim] */
    POOL_LAST_AXIS,     /* [pages, slots, heads, k dim + v dim] */
    POOL_LAYERS,        /* the middle layer of [pages, 3, 2, slots, heads, dim] */
    POOL_PACKED_LAYERS, /* the middle layer of [pages, 3, slots, heads, k dim + v dim] */
    POOL_V_IN_K,        /* values are the first channels of keys */
    POOL_ARRANGEMENTS
};

extern const char *const arrangement_names[POOL_ARRANGEMENTS];

struct pool_shape {
    enum arrangement arrangement;
    int pages;
    int page_size;
    int heads;
    int k_dim;
    int v_dim;
    attn_dtype k_dtype;
    attn_dtype v_dtype;
    bool gaps;    /* see row_pitch */
    bool shifted; /* off any 16-byte boundary */
};

/* Both are [pages, page_size, heads, dim], and they may share a buffer. */
struct pool {
    struct array k;
    struct array v;
};

/* The elements from one row to the next. With gaps, every row of any dim starts on a 16-byte
 * boundary and has poison after it. */
int64_t row_pitch(attn_dtype dtype, int dim, bool gaps);

struct pool pool_new(const struct pool_shape *shape);

/* Calls `action` once for each buffer. */
void pool_each_buffer(const struct pool *pool, void (*action)(const struct buffer *));

void pool_expect_host_copy(const struct pool *pool);

/* A cache with only its layout, k and v set. A ragged one is the pool's first page. */
attn_cache pool_cache(const struct pool *pool, attn_layout layout);
