/* ggml describes a batch by a dense mask alone: a row for each query, and a column for each cell of
 * the cache. This turns a mask of 0 and -inf into requests, each with a list of cells of which
 * every query sees one range. libattn then reads no cell that is unused or another sequence's. */
#ifndef GGML_ATTN_MASK_H
#define GGML_ATTN_MASK_H

#include <stdbool.h>
#include <stdint.h>

/* The sizes of an f16 mask [matrices, rows, cells], and of the batch that it serves. */
struct mask_shape {
    int64_t matrices; /* stream s uses matrix s % matrices */
    int64_t rows;
    int64_t cells;
    int64_t streams;
    int64_t queries; /* of each stream; further rows are padding */
};

struct key_range {
    int32_t begin;
    int32_t end;
};

/* All zeros is empty. */
struct cell_lists {
    struct mask_shape shape;
    uint16_t *mask; /* a copy, by which later layers know that the lists are theirs too */
    bool is_bias;   /* the mask has other values than 0 and -inf, so there are no lists */
    int32_t requests;
    int32_t *q_offsets;       /* [requests + 1] */
    int32_t *starts;          /* [requests + 1]: each request's part of `cells` */
    struct key_range *ranges; /* [streams * queries], from the start of the query's request */
    int32_t *cells;           /* counted from the first of the request's stream */
    int64_t capacity;         /* of `cells` */
};

bool cell_lists_match(const struct cell_lists *lists, const struct mask_shape *shape,
                      const uint16_t *mask, int threads);

/* `lists` must be empty. Returns false, and leaves it so, if memory runs out. */
bool cell_lists_build(struct cell_lists *lists, const struct mask_shape *shape,
                      const uint16_t *mask);

void cell_lists_clear(struct cell_lists *lists);

#endif
