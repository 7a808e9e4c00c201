/* The buffers that one thread needs for one item. A plan holds a set for each thread. */
#pragma once

#include "contract/portable.h"

enum {
    LINE_BYTES = 64,
    LINE_FLOATS = LINE_BYTES / sizeof(float),
    BLOCK_ROWS = 192, /* the most rows that the kernel takes at a time */
    BLOCK_KEYS = 64   /* the most keys in one step of the online softmax */
};

/* Floats from one row of `dim` channels to the next: whole vectors of any instruction set, and an
 * odd number of cache lines, so that a column of rows spreads over all of the cache's sets. */
static inline ptrdiff_t row_pitch(int32_t dim) {
    return (ptrdiff_t)(ceil_div(dim, LINE_FLOATS) | 1) * LINE_FLOATS;
}

/* Each buffer starts on a cache line. */
struct workspace {
    float *queries; /* [BLOCK_ROWS, qk pitch] */
    float *keys;    /* [BLOCK_KEYS, qk pitch] */
    float *outputs; /* [BLOCK_ROWS, v pitch] */
    float *values;  /* [BLOCK_KEYS, v pitch] */
    float *scores;  /* [BLOCK_ROWS, BLOCK_KEYS] */
};

static inline ptrdiff_t workspace_floats(int32_t qk_dim, int32_t v_dim) {
    return (BLOCK_ROWS + BLOCK_KEYS) * (row_pitch(qk_dim) + row_pitch(v_dim)) +
           (ptrdiff_t)BLOCK_ROWS * BLOCK_KEYS;
}

static inline struct workspace workspace_at(float *memory, int32_t qk_dim, int32_t v_dim) {
    struct workspace space;
    space.queries = memory;
    space.keys = space.queries + BLOCK_ROWS * row_pitch(qk_dim);
    space.outputs = space.keys + BLOCK_KEYS * row_pitch(qk_dim);
    space.values = space.outputs + BLOCK_ROWS * row_pitch(v_dim);
    space.scores = space.values + BLOCK_KEYS * row_pitch(v_dim);
    return space;
}
