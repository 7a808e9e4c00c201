/* Expansion: dequantising a request's keys and values once, for all of its prefill tiles.
 *
 * A kernel that dequantises as it loads does so anew for each tile. Where many tiles read the same
 * keys, it is faster to write those to scratch in 16 bits, and run the 16-bit kernel on the copy.
 * The expanding kernel chooses the requests, since lengths live on the device. It divides the work
 * list into two: one for the 16-bit kernel, and one with the rest for the plan's own.
 *
 * One request that is too long for the copy may go first, in *passes* of a few KV heads each. Every
 * pass launches both kernels. The last takes all heads of the requests that fit. */
#pragma once

#include "contract/attention.h"
#include "contract/operators.h"

enum {
    EXPAND_THREADS = 256,
    EXPAND_MOST_REQUESTS = 512,
    EXPAND_BLOCKS_PER_SM = 4,
    EXPAND_MOST_DIM = 256,
    EXPAND_CHUNK = 8 /* channels. Dims are multiples of this, and so is the count of RoPE's pairs */
};

enum expanded_tensor {
    EXPANDED_K,
    EXPANDED_V,
    EXPANDED_Q, /* only if the 16-bit kernel cannot read the queries as they are */
    EXPANDED_TENSORS
};

enum expansion_list {
    LIST_OF_EXPANDED,
    LIST_OF_REST,
    EXPANSION_LISTS
};

/* Rows to expand. Queries are described as a pool of one page, whose slots are tokens. */
struct expansion_rows {
    struct pool_view front, tail;
    struct slot_scales slots;
    struct token_view to; /* with no base, the rows are only checked to fit its type */
    int32_t first_head;
    struct radix heads; /* none for queries that are read as they are */
    struct radix parts; /* of a row: its chunks, by twos */
    int32_t pairs;      /* that RoPE turns */
};

/* In nanoseconds. Only speed, and the last bits of a result, depend on them. */
struct expansion_costs {
    float tile_key_ns; /* one key of a tile, for one worker of the 16-bit kernel */
    float tile_ns;     /* starting and finishing the tile */
    float slowdown;    /* of both, in the plan's own kernel */
    float key_ns;      /* expanding one key of one KV head, over the whole device */
    float row_ns;      /* and one row of queries */
};

/* The head of the expanding kernel's part of a plan's state. */
struct expansion_state {
    struct work_header headers[EXPANSION_LISTS];
    /* If the last run expanded nothing: its work list's serial number in the high half, and its
     * `circumstances`. The lists then hold for the next such run too. Otherwise 0. */
    uint64_t idle_run;
    /* Both are zero between runs. A failure lasts through a run's passes. */
    uint32_t finished_blocks;
    /* A page id was bad, or a value has no place in f16. The plan's own kernel then takes every
     * request, since it can name the fault, and has the range. */
    uint32_t has_failed;
};

struct expansion_params {
    struct work_shape shape;
    struct work_list list;
    struct cache_view cache;
    struct rope_view rope;
    struct expansion_rows rows[EXPANDED_TENSORS];
    struct expansion_costs costs;
    struct expansion_state *state;
    struct work_entry *entries[EXPANSION_LISTS]; /* of their prefill queues */
    int32_t tokens;                              /* as in run_results */
    int32_t slots;                               /* the keys that the copy holds in the last pass */
    int32_t long_passes;                         /* before the last; they divide the KV heads */
    int32_t pass;
    uint32_t circumstances; /* differs between a plan's runs if their costs or passes do */
    /* Of the 16-bit kernel. */
    int32_t tile_rows;
    int32_t workers;
};

/* The C compiler and nvcc must lay the parameters out alike. */
static_assert(sizeof(struct expansion_params) == 1760, "expansion_params");
