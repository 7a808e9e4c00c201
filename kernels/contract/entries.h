/* Listing a batch's entries once they are split: their order, tickets, scratch and merges. */
#pragma once

#include "contract/loads.h"

enum {
    LENGTH_CLASSES = 64
};

/* Sorting by this, ascending, puts longer items first, to within a quarter of an octave. */
HOST_DEVICE int32_t length_class(const struct request_load *load, int32_t splits) {
    const float blocks = FAST_DIVIDE((float)load->blocks, (float)splits);
    return max32(0, LENGTH_CLASSES - 1 - (int32_t)(4.0F * FAST_LOG2(blocks + 1.0F)));
}

/* How many of its queue's tickets, rows of scratch and places in the merge list an entry takes. */
struct entry_extent {
    int32_t tickets;
    int32_t partial_rows;
    int32_t merges;
};

/* The splits that each of a request's rows is combined from, those of shared prefixes included. A
 * group that shares a prefix has none: its splits count among its members'. */
HOST_DEVICE int32_t merged_splits(const struct work_entry *entry) {
    if (!MAY_HAVE(ATTN_INPUT_PREFIXES))
        return entry->splits;
    return entry->is_group ? 0 : entry->earlier_splits + entry->splits;
}

/* Until an entry has its place, its first_ticket holds the number of its tickets. */
HOST_DEVICE struct entry_extent extent_of(const struct work_shape *shape,
                                          const struct work_entry *entry) {
    const int32_t merges = merged_splits(entry) > 1 ? entry->lengths.q_len : 0;
    const struct entry_extent extent = {
        entry->first_ticket, merges * merged_splits(entry) * shape->kv_heads * shape->group,
        merges};
    return extent;
}

/* Gives an entry its tickets, scratch and merges, after entries whose extents sum to `before`. */
HOST_DEVICE void entry_place(const struct work_shape *shape, const struct work_list *list,
                             struct work_entry *entry, struct entry_extent before) {
    entry->first_ticket = before.tickets;
    entry->first_partial = before.partial_rows;
    const int32_t splits = merged_splits(entry);
    for (int32_t query = 0; splits > 1 && query < entry->lengths.q_len; query++) {
        const struct work_merge merge = {
            entry->lengths.q_start + query,
            before.partial_rows + query * splits * shape->kv_heads * shape->group, splits};
        list->merges[before.merges + query] = merge;
        if (MAY_HAVE(ATTN_INPUT_PREFIXES) && list->tokens)
            list->tokens[merge.token].first_partial = merge.first_partial;
    }
}
