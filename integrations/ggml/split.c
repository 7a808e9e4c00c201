#include "split.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

/* Work is counted in multiply-adds. */
enum {
    LOAD_ROWS = 4,        /* loading a key costs about as much as using it for so many rows */
    LEAST_WORK = 1 << 18, /* a few microseconds, which is what a piece costs to set up */
    LEAST_SLICE_KEYS = 32
};

static int64_t smaller(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static double work_of(const struct op *op, const struct piece *block) {
    return (double)block->keys * block->kv_heads * (block->queries * op_group(op) + LOAD_ROWS) *
           (op->k->ne[CHANNELS] + op->v->ne[CHANNELS]);
}

static int64_t rows_of(const struct op *op, const struct piece *piece) {
    return piece->queries * op->q->ne[HEADS];
}

static int64_t partial_floats_of(const struct op *op, const struct piece *piece) {
    return rows_of(op, piece) * (op->v->ne[CHANNELS] + 1);
}

/* Walks an op's blocks: the queries that share a piece, with all their heads and keys. It goes from
 * the last to the first, so that under a causal mask the longest start first. */
struct walk {
    const struct op *op;
    const struct cell_lists *lists;
    int32_t end; /* the token after the next block */
    int32_t request;
};

static struct walk walk_over(const struct op *op, const struct cell_lists *lists) {
    const int32_t tokens = op->q->ne[STREAMS] * op->q->ne[TOKENS];
    return (struct walk){op, lists, tokens, lists ? lists->requests - 1 : 0};
}

static bool next_block(struct walk *walk, struct piece *block) {
    if (walk->end == 0)
        return false;
    const struct op *op = walk->op;
    const struct cell_lists *lists = walk->lists;
    const int32_t last = walk->end - 1;
    const int32_t each_stream = op->q->ne[TOKENS];
    if (lists && lists->q_offsets[walk->request] > last)
        walk->request--;
    const int32_t start = lists ? lists->q_offsets[walk->request] : last - last % each_stream;
    const int32_t most = op_group(op) < PIECE_ROWS ? PIECE_ROWS / op_group(op) : 1;
    const int32_t first = last - (last - start) % most;
    *block = (struct piece){
        .stream = first / each_stream,
        .first_query = first % each_stream,
        .queries = walk->end - first,
        .kv_heads = op->k->ne[HEADS],
        .request = walk->request,
        .first_key = lists ? lists->ranges[first].begin : 0,
        .keys = lists ? lists->ranges[last].end - lists->ranges[first].begin : op->k->ne[TOKENS],
        .slices = 1,
    };
    walk->end = first;
    return true;
}

static bool add_piece(struct split *split, const struct piece *piece) {
    if (split->count == split->capacity) {
        const int64_t capacity = 2 * split->capacity + 16;
        struct piece *pieces = realloc(split->pieces, capacity * sizeof *pieces);
        if (!pieces)
            return false;
        split->pieces = pieces;
        split->capacity = capacity;
    }
    split->pieces[split->count++] = *piece;
    return true;
}

static bool cut_keys(struct split *split, const struct op *op, const struct piece *block,
                     int64_t slices) {
    struct piece piece = *block;
    piece.slices = slices;
    piece.first_partial = split->partial_floats;
    split->partial_floats += slices * partial_floats_of(op, block);
    for (; piece.slice < slices; piece.slice++, piece.first_key += piece.keys) {
        piece.keys = ((int64_t)block->keys + piece.slice) / slices;
        if (!add_piece(split, &piece))
            return false;
    }
    return true;
}

static bool cut_heads(struct split *split, const struct piece *block, int64_t parts) {
    struct piece piece = *block;
    for (int64_t part = 0; part < parts; part++, piece.first_kv_head += piece.kv_heads) {
        piece.kv_heads = (block->kv_heads + part) / parts;
        if (!add_piece(split, &piece))
            return false;
    }
    return true;
}

static bool reserve_partials(struct split *split) {
    if (split->partial_floats == 0 || split->partial_floats <= split->partial_capacity)
        return true;
    free(split->partials);
    split->partials = malloc(split->partial_floats * sizeof *split->partials);
    split->partial_capacity = split->partials ? split->partial_floats : 0;
    return split->partials != NULL;
}

bool split_op(struct split *split, const struct op *op, const struct cell_lists *lists,
              int threads) {
    struct piece block;
    double total = 0;
    for (struct walk walk = walk_over(op, lists); next_block(&walk, &block);)
        total += work_of(op, &block);

    split->count = split->partial_floats = 0;
    for (struct walk walk = walk_over(op, lists); next_block(&walk, &block);) {
        const double work = work_of(op, &block);
        const int64_t most = threads > 1 && work > LEAST_WORK ? (int64_t)(work / LEAST_WORK) : 1;
        const int64_t share = work > 0 ? (int64_t)(threads * (work / total)) : 0;
        const int64_t slices = smaller(smaller(most, share), block.keys / LEAST_SLICE_KEYS);
        /* libattn takes a bias as whole rows, so only that of a single query can be sliced. */
        const bool can_slice = lists || !op->mask || block.queries == 1;
        /* Heads need no merge, but spread evenly only where each thread gets several. */
        const bool has_room = can_slice && slices > 1 && 2 * slices > block.kv_heads
                                  ? cut_keys(split, op, &block, slices)
                                  : cut_heads(split, &block, smaller(most, block.kv_heads));
        if (!has_room)
            return false;
    }
    return reserve_partials(split);
}

float *split_partial(const struct split *split, const struct op *op, const struct piece *piece,
                     int32_t slice) {
    return split->partials + piece->first_partial + slice * partial_floats_of(op, piece);
}

static void merge_row(const struct split *split, const struct op *op, const struct piece *piece,
                      int64_t row, float *restrict out) {
    const int64_t dim = op->v->ne[CHANNELS];
    const int64_t lse = rows_of(op, piece) * dim + row;
    float largest = -INFINITY;
    for (int32_t slice = 0; slice < piece->slices; slice++)
        largest = fmaxf(largest, split_partial(split, op, piece, slice)[lse]);
    memset(out, 0, dim * sizeof *out);
    float sum = 0;
    for (int32_t slice = 0; slice < piece->slices; slice++) {
        const float *partial = split_partial(split, op, piece, slice);
        const float weight = partial[lse] == -INFINITY ? 0 : expf(partial[lse] - largest);
        sum += weight;
        for (int64_t channel = 0; channel < dim; channel++)
            out[channel] += weight * partial[row * dim + channel];
    }
    for (int64_t channel = 0; sum > 0 && channel < dim; channel++)
        out[channel] /= sum;
}

void split_merge(const struct split *split, const struct op *op, const struct piece *piece) {
    float *out = op_output(op, piece->stream, piece->first_query);
    for (int64_t row = piece->slice; piece->slices > 1 && row < rows_of(op, piece);
         row += piece->slices)
        merge_row(split, op, piece, row, out + row * op->v->ne[CHANNELS]);
}

void split_clear(struct split *split) {
    free(split->pieces);
    free(split->partials);
    *split = (struct split){0};
}
