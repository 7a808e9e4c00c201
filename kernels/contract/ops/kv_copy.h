/* Copying bytes into a cache unchanged: attn_kv_copy, or an attn_kv_write that converts nothing. */
#pragma once

#include "contract/ops/places.h"

enum {
    COPY_MAX_PLANES = 10, /* two each of codes, tails, scales, zeros and bounds */
    PIECE_VECTORS = 4
};

/* A plane is one tensor of the cache, seen as a row of bytes for each slot and head. A GPU thread
 * moves one piece of a row: up to PIECE_VECTORS 16-byte vectors or, if the rows are not aligned for
 * that, one smaller unit. */
struct copy_plane {
    struct slot_view from, to;
    int32_t row_bytes;
    /* From one unit of a row to the next. Only scales by group may have gaps between those. */
    int32_t from_step, to_step;
    int32_t slots; /* moved for each pair of a source id and a target id */
    int32_t unit;
    int32_t vectors; /* in a piece; 0 if `unit` is less than a vector */
    struct radix row_pieces;
    int32_t end_piece; /* the pieces of one slot, over all heads, in this plane and those before */
};

struct copy_params {
    /* Without a list of sources, pair i reads slot i of page 0. */
    struct place_list sources, targets;
    uint64_t *fault;
    int32_t kv_heads;
    struct radix pair_slots; /* the largest `slots` of any plane */
    int32_t slot_pieces;
    int32_t plane_count;
    struct copy_plane planes[COPY_MAX_PLANES];
};

/* Finds the first slot that a pair reads. False if its `target` or its source is skipped, or if its
 * source is out of range. */
HOST_DEVICE bool copy_source(const struct copy_params *params, int32_t pair, int64_t target,
                             struct kv_place *from) {
    from->page = 0;
    from->slot = pair;
    if (!params->sources.ids.dtype)
        return true;
    const int64_t source = index_load(&params->sources.ids, pair);
    return target != SKIPPED_ID && place_of(&params->sources, pair, source, params->fault, from);
}
