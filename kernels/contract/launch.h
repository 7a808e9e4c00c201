/* What the host and the kernels must agree on to launch a plan's kernels. */
#pragma once

#include "contract/attention.h"

enum {
    SCHEDULE_THREADS = 512,    /* at most; at least a warp for each queue */
    COMBINE_THREADS = 256,     /* so few that a block fits on an SM beside a decode kernel */
    COMBINE_BLOCKS_PER_SM = 4, /* that fit on an idle SM */
    MASK_SPAN_THREADS = 256,
    MASK_SPAN_BLOCKS_PER_SM = 4, /* at most */
    FALLBACK_THREADS = 256,
    FALLBACK_BLOCKS_PER_SM = 2, /* that its registers allow */
    MLA_LOAD_KEYS = 32          /* that a warp of the wgmma MLA kernel loads at a time */
};

/* The wgmma prefill kernel holds Q in registers if a key and a value have at most so many channels
 * together. */
enum {
    HELD_QUERIES_MOST_CHANNELS = 320
};

/* A CUtensorMap, which device code treats as opaque. */
struct tensor_map {
    ALIGNED(128) uint64_t words[16];
};

/* The wgmma prefill kernel's second parameter. Each TMA box is 128 bytes wide. */
struct prefill_maps {
    struct tensor_map k, v;   /* [page, head, slot, channel], in boxes of box_keys slots */
    struct tensor_map q, out; /* [token, head, channel], in boxes of one tile's rows */
    int32_t box_keys;         /* 0 if TMA cannot read this cache */
    uint32_t has_q;           /* whether `q` is a map; if not, the kernel copies Q row by row */
    uint32_t has_out;         /* likewise */
    /* K has a tail, or rows are not aligned to 16 bytes, so K and V come 8 channels at a time. */
    uint32_t in_pieces;
};

/* The wgmma MLA kernel's second parameter. Its fields are like k and box_keys above. */
struct mla_maps {
    struct tensor_map k, k_tail, v;
    int32_t box_keys;
};

/* The C compiler and nvcc must lay the parameters out alike. */
static_assert(sizeof(struct prefill_maps) == 640, "prefill_maps");
static_assert(sizeof(struct mla_maps) == 512, "mla_maps");
