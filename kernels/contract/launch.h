/* What the host and the kernels must agree on to launch a plan's kernels. */
#pragma once

#include "contract/attention.h"

enum {
    SCHEDULE_THREADS = 512,
    COMBINE_THREADS = 256,
    PLAIN_THREADS = 128
};

/* A CUtensorMap, which device code treats as opaque. */
struct tensor_map {
    ALIGNED(128) uint64_t words[16];
};

/* The sm90 kernel's second parameter: K and V as [page, head, slot, channel], in boxes of
 * box_keys slots by 64 channels. */
struct cache_maps {
    struct tensor_map k, v;
    int32_t box_keys; /* 0 if TMA cannot read this cache */
};

/* Both compilers must lay the parameters out alike. */
static_assert(sizeof(struct schedule_params) == 328, "schedule_params");
static_assert(sizeof(struct run_params) == 640, "run_params");
static_assert(sizeof(struct cache_maps) == 384, "cache_maps");
