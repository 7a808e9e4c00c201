/* The parameters of the operators' kernels, and the grids that they are launched on. The kernel of
 * the public function attn_NAME is attn_NAME_kernel, in kernels/ops/NAME.cu. It takes its struct by
 * value. */
#pragma once

#include "contract/views.h"
#include "contract/work.h"

enum operator_id {
    OPERATOR_KV_WRITE,      /* struct write_params */
    OPERATOR_KV_COPY,       /* struct copy_params */
    OPERATOR_MERGE,         /* struct merge_params */
    OPERATOR_PLAN_SLOTS,    /* struct slots_params */
    OPERATOR_BATCH_ADVANCE, /* struct advance_params */
    OPERATOR_COUNT
};

enum {
    OPERATOR_THREADS = 256,        /* in a block of any operator */
    OPERATOR_MAX_BLOCKS = 1 << 20, /* more than the pieces of any one token need */
    MERGE_LANES = 32,              /* threads that share a row */
    VECTOR_BYTES = 16,
    PIECE_VECTORS = 4,
    CONVERT_CHANNELS = 16 /* in an aligned piece that changes format: whole vectors in any */
};

/* How one token's K or V is cut into pieces, each of which one GPU thread moves: a few vectors
 * where the views are aligned, and otherwise one element. */
struct pieces {
    int32_t vectors;    /* that a piece reads; 0 if it is one element */
    int32_t vector_gap; /* in bytes, as are the next two */
    int32_t from_step;  /* between the starts of neighbouring pieces */
    int32_t to_step;
    int32_t per_row;
    struct divisor by_row;
    int32_t per_token; /* 0 if this side is left alone */
};

/* A list of slots or pages, and the size of the pool that it points into. */
struct place_list {
    struct index_view ids;
    int32_t page_count;
    int32_t page_size;
    struct divisor by_page_size;
};

struct write_side {
    struct token_view from;
    struct pool_view to;
    struct pieces pieces;
    uint32_t as_is; /* the bits are copied: same type, and no scale applies */
};

struct write_params {
    struct write_side k, v;
    struct place_list slots; /* one for each token */
    uint64_t *fault;
    int32_t kv_heads;
};

struct copy_side {
    struct pool_view from, to;
    struct pieces pieces;
};

struct copy_params {
    struct copy_side k, v;
    struct place_list sources, targets; /* of one length */
    uint64_t *fault;
    int32_t kv_heads;
    uint32_t whole_pages; /* the ids are pages, and both pools have one page size */
    int32_t pair_slots;   /* slots that one pair of ids moves */
};

/* `count` states. The views are of the first. */
struct state_stack {
    struct token_view out;
    struct token_view lse;
    int64_t out_stride; /* in bytes, from one state to the next */
    int64_t lse_stride;
    int32_t count;
};

struct merge_params {
    struct state_stack inputs[2];
    struct token_view out;
    struct token_view lse;
    int32_t heads;
    int32_t dim;
    uint32_t base2;
};

struct slots_params {
    struct work_list list;
    uint64_t *fault;
    struct cache_view cache; /* set if slots are wanted */
    struct index_view slots;
    struct index_view positions;
    struct index_view requests;
    int32_t fewest_rows; /* of the outputs that were given */
    int32_t most_rows;
};

struct advance_params {
    uint64_t *fault;
    struct index_view kv_lens; /* one for each request */
    struct index_view q_offsets;
    struct index_view kv_limits;
    struct index_view rejected;
    int32_t q_len; /* its product with the requests fits an i32 */
};

#ifndef __CUDACC__

/* The GPU threads that an operator could keep busy, or more than any grid has. It depends on shapes
 * alone. */
static inline int64_t operator_width(enum operator_id id, const void *params) {
    const struct write_params *write = params;
    const struct copy_params *copy = params;
    const struct merge_params *merge = params;
    const struct slots_params *slots = params;
    switch (id) {
    case OPERATOR_KV_WRITE:
        return (int64_t)write->slots.ids.count *
               (write->k.pieces.per_token + write->v.pieces.per_token);
    case OPERATOR_KV_COPY:
        return min64((int64_t)copy->sources.ids.count * copy->pair_slots, INT32_MAX) *
               (copy->k.pieces.per_token + copy->v.pieces.per_token);
    case OPERATOR_MERGE:
        return (int64_t)merge->out.tokens * merge->heads * MERGE_LANES;
    case OPERATOR_PLAN_SLOTS:
        return slots->most_rows;
    default:
        return OPERATOR_THREADS;
    }
}

/* The blocks of OPERATOR_THREADS threads to launch: at least 1. No operator takes dynamic shared
 * memory. */
static inline uint32_t operator_blocks(enum operator_id id, const void *params) {
    const int64_t blocks = (operator_width(id, params) + OPERATOR_THREADS - 1) / OPERATOR_THREADS;
    return (uint32_t)max64(1, min64(blocks, OPERATOR_MAX_BLOCKS));
}

#endif
