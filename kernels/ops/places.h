/* From a caller's slots and page ids to places in a pool. */
#pragma once

#include "contract/operators.h"
#include "contract/pages.h"

enum {
    SKIPPED_ID = -1,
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

/* Finds `slot`, which is entry `index` of the list, or reports it and returns false. */
SHARED bool place_of_slot(const struct place_list *list, int32_t index, int64_t slot,
                          uint64_t *fault, struct kv_place *place) {
    if (slot < 0 || slot >= (int64_t)list->page_count * list->page_size) {
        fault_report(fault, ATTN_FAULT_SLOT, index, slot);
        return false;
    }
    place->page = slot <= INT32_MAX ? divide((int32_t)slot, list->by_page_size)
                                    : (int32_t)(slot / list->page_size);
    place->slot = (int32_t)(slot - (int64_t)place->page * list->page_size);
    return true;
}

/* Likewise for the first slot of a page. */
SHARED bool place_of_page(const struct place_list *list, int32_t index, int64_t page,
                          uint64_t *fault, struct kv_place *place) {
    if (page < 0 || page >= list->page_count) {
        fault_report(fault, ATTN_FAULT_SLOT, index, page);
        return false;
    }
    place->page = (int32_t)page;
    place->slot = 0;
    return true;
}
