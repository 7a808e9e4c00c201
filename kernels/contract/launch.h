/* What the host and the kernels must agree on to launch a plan's kernels. */
#pragma once

#include "contract/attention.h"

enum {
    SCHEDULE_THREADS = 512, /* at most; at least a warp for each queue */
    COMBINE_THREADS = 256,  /* one block an SM, which fits beside a decode kernel */
    FOLD_PARTS = 16,        /* that a thread of a folding team loads at once */
    PLAIN_THREADS = 128,
    PLAIN_BLOCKS_PER_SM = 4
};

/* A CUtensorMap, which device code treats as opaque. */
struct tensor_map {
    ALIGNED(128) uint64_t words[16];
};

/* The sm90 kernel's second parameter. Each box is 64 channels wide. */
struct tile_maps {
    struct tensor_map k, v;   /* [page, head, slot, channel], in boxes of box_keys slots */
    struct tensor_map q, out; /* [token, head, channel], in boxes of one tile's rows */
    int32_t box_keys;         /* 0 if TMA cannot read this cache */
    uint32_t has_q;
    uint32_t has_out;
};

/* Both compilers must lay the parameters out alike. */
static_assert(sizeof(struct schedule_params) == 520, "schedule_params");
static_assert(sizeof(struct run_params) == 984, "run_params");
static_assert(sizeof(struct tile_maps) == 640, "tile_maps");
