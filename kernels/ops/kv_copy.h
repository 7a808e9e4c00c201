/* What a cache copy does with one pair of ids, on either back end. */
#pragma once

#include "ops/places.h"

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

/* The first slots that a pair reads and writes. False if it is skipped, or if an id is bad. */
SHARED bool copy_places(const struct copy_params *params, int32_t pair, struct kv_place *from,
                        struct kv_place *to) {
    const int64_t source = index_load(&params->sources.ids, pair);
    const int64_t target = index_load(&params->targets.ids, pair);
    if (source == SKIPPED_ID || target == SKIPPED_ID)
        return false;
    if (params->whole_pages)
        return place_of_page(&params->sources, pair, source, params->fault, from) &&
               place_of_page(&params->targets, pair, target, params->fault, to);
    return place_of_slot(&params->sources, pair, source, params->fault, from) &&
           place_of_slot(&params->targets, pair, target, params->fault, to);
}
