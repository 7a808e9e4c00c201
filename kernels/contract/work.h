/* The work list, which a schedule writes once a step and every layer's kernel reads.
 *
 * A request's queries are packed into rows, row = token * group + head within the group, so that
 * the query heads of one KV head read its keys once. There are two kinds of work:
 *
 *   stream  Requests of few rows, which memory bandwidth limits. Their (request, KV head) units are
 *           lined up and cut into spans of equal cost, one span for each of the first workers.
 *   tile    All other requests, which arithmetic limits. A tile is up to tile_rows rows of one KV
 *           head. Workers claim tiles by ticket, once they have finished their span if they have
 * one.
 *
 * Work that covers only some of its rows' keys leaves a partial state in scratch, and a merge job
 * combines those in a fixed order. Nothing here grows with KV length. */
#pragma once

#include "contract/keys.h"

/* What a plan fixes about its work lists. */
struct work_shape {
    struct key_rule rule;
    int32_t kv_heads;
    int32_t group;
    struct divisor by_group;
    int32_t workers;
    int32_t stream_rows; /* a request of at most this many rows is stream work */
    int32_t stream_keys; /* spans are cut at multiples of this, a power of two */
    int32_t tile_rows;
    int32_t tile_keys;  /* tiles are split at multiples of this */
    int32_t tile_slots; /* partial tiles that scratch holds */
    /* The cost model, in nanoseconds. Only the speed depends on it. */
    float stream_step_ns;  /* stream_keys keys of one head, on a worker that has memory to itself */
    float stream_unit_ns;  /* starting and finishing a unit */
    float tile_step_ns;    /* tile_keys keys of one tile */
    float tile_item_ns;    /* starting and finishing a tile */
    float tile_partial_ns; /* writing a partial tile and reading it back */
    float memory_key_ns;   /* one key of one head, at the whole device's bandwidth */
    int32_t cache_keys;    /* keys of one head that the last-level cache holds */
};

/* A request's checked lengths. */
struct work_request {
    ALIGNED(16) int32_t q_start;
    int32_t q_len;
    int32_t kv_len;
    int32_t kv_start; /* the sum of earlier requests' kv_len, saturated at INT32_MAX */
};

/* A request that has queries. */
struct work_entry {
    struct work_request lengths;
    int32_t request;
    int32_t first_ticket;  /* this and the rest are for tile work */
    int32_t splits;        /* parts that each tile's keys are cut into */
    int32_t first_partial; /* in rows of scratch */
};

/* Consecutive stream work: from a key of one unit to a key of the same or a later one. A unit's
 * number is its entry's times kv_heads, plus its head. */
struct work_span {
    struct work_entry entry; /* a copy of the first, which saves a worker one trip to memory */
    int32_t first_unit;
    int32_t first_key;
    int32_t last_unit; /* less than first_unit in an empty span */
    int32_t end_key;
    int32_t
        first_partial; /* the rows of scratch for the first and last unit, or -1 if it is whole */
    int32_t last_partial;
};

/* Partial states to combine: part i of row r is scratch row first_partial + i * stride + r. */
struct work_merge {
    ALIGNED(16) int32_t q_start;
    int32_t head;
    int32_t first_row;
    int32_t rows;
    int32_t first_partial;
    int32_t stride;
    int32_t parts;
};

struct work_header {
    ALIGNED(16) int32_t ready; /* 0 until the first schedule */
    int32_t tokens;
    int32_t spans;
    int32_t tickets;
    int32_t requests;
    int32_t tile_entries;
    int32_t merges;
    int32_t merge_rows;    /* the most rows in any merge job */
    int32_t merge_parts;   /* the most parts in any merge job */
    int32_t tickets_taken; /* counts up during a run, and is 0 between runs */
};

/* A plan's state: one block of memory, zeroed when the plan is made. */
struct work_list {
    struct work_header *header;
    struct work_request *requests;     /* [max_requests] */
    struct work_entry *stream_entries; /* [max_requests], in the batch's order */
    struct work_entry *tile_entries;   /* [max_requests], longest first */
    struct work_span *spans;           /* [workers] */
    struct work_merge *merges;         /* [workers + tile_slots / 2] */
};

/* Rows of scratch: two units for each span, then the partial tiles. */
SHARED int32_t work_partial_rows(const struct work_shape *shape) {
    return 2 * shape->workers * shape->stream_rows + shape->tile_slots * shape->tile_rows;
}

/* What one worker does at a time. Row r is query token (first_row + r) / group of the request, and
 * query head head * group + (first_row + r) % group. */
struct work_item {
    struct work_request lengths;
    int32_t request;
    int32_t head;
    int32_t first_row;
    int32_t rows;
    struct key_range keys; /* each row sees the part of these that keys_of_query gives it */
    int32_t partial;       /* the row of scratch for row 0, or -1 to write the final result */
};
