/* What a cache copy does with one pair of ids, on either back end. */
#pragma once

#include "ops/places.h"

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
