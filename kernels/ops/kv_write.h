/* What a cache write does with one token and one channel, on either back end. */
#pragma once

#include "formats/element.h"
#include "ops/places.h"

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

/* Where a token goes. False if it is skipped, or if its slot is bad. */
SHARED bool write_place(const struct write_params *params, int32_t token, struct kv_place *place) {
    const int64_t slot = index_load(&params->slots.ids, token);
    return slot != SKIPPED_ID && place_of_slot(&params->slots, token, slot, params->fault, place);
}

/* A true division: multiplying by the reciprocal would round some values to the other code. */
SHARED float write_unscale(float value, float scale) {
    return value / scale;
}

SHARED void write_channel(const struct write_side *side, const void *from, void *to,
                          int32_t channel, float scale) {
    const float value = element_load(from, side->from.dtype, channel);
    element_store(to, side->to.dtype, channel, write_unscale(value, scale));
}
