/* Cuts an op into pieces that threads compute apart. A piece has some queries of one request, and
 * either some of the KV heads or one slice of the keys. */
#ifndef GGML_ATTN_SPLIT_H
#define GGML_ATTN_SPLIT_H

#include "mask.h"
#include "op.h"

struct piece {
    int32_t stream;
    int32_t first_query; /* in the stream */
    int32_t queries;
    int32_t first_kv_head;
    int32_t kv_heads;
    int32_t request;   /* of the lists of cells, if the op has them */
    int32_t first_key; /* an entry of that request's list, or else a cell */
    int32_t keys;
    /* With more than one slice of keys, each leaves a partial result: its output
     * [queries, heads, channels], and then its LSE [queries, heads]. They lie one after another. */
    int32_t slice;
    int32_t slices;
    int64_t first_partial; /* the float at which slice 0 starts */
};

/* All zeros is empty. The arrays are kept from op to op. */
struct split {
    struct piece *pieces;
    int64_t count;
    int64_t capacity;
    float *partials;
    int64_t partial_floats;
    int64_t partial_capacity;
};

/* `lists` is NULL if every query reads every cell. Returns false if memory runs out. */
bool split_op(struct split *split, const struct op *op, const struct cell_lists *lists,
              int threads);

/* Where a slice leaves its partial result. */
float *split_partial(const struct split *split, const struct op *op, const struct piece *piece,
                     int32_t slice);

/* Once all slices are computed, this merges the piece's share of their rows into the output. */
void split_merge(const struct split *split, const struct op *op, const struct piece *piece);

void split_clear(struct split *split);

#endif
