/* Reading the work list: from a ticket to an item, and from an item to its rows. */
#pragma once

#include "contract/attention.h"
#include "contract/fault.h"

/* Whether a run may go ahead. If not, it writes nothing. */
SHARED bool run_is_ready(const struct run_params *params, const struct work_header *header,
                         uint64_t *fault) {
    if (header->ready && header->tokens <= params->tokens)
        return true;
    fault_report(fault, header->ready ? ATTN_FAULT_TOKEN_COUNT : ATTN_FAULT_NO_SCHEDULE, 0,
                 header->tokens);
    return false;
}

/* The keys that any of `rows` packed rows sees. */
SHARED struct key_range keys_of_rows(const struct work_shape *shape,
                                     const struct work_request *lengths, int32_t first_row,
                                     int32_t rows) {
    const int32_t base = lengths->kv_len - lengths->q_len;
    return keys_of_queries(&shape->rule, base + divide(first_row, shape->by_group),
                           base + divide(first_row + rows - 1, shape->by_group), lengths->kv_len);
}

/* Blocks [begin, end) that hold the keys. They count from the request's first key. */
SHARED struct key_range blocks_of_keys(const struct queue_shape *queue, struct key_range keys) {
    const struct key_range blocks = {
        divide(keys.begin, queue->by_block_keys),
        divide(keys.end + queue->block_keys - 1, queue->by_block_keys)};
    return blocks;
}

/* One of `parts` runs of whole blocks, as equal as can be. It may be empty. */
SHARED struct key_range keys_part(const struct queue_shape *queue, struct key_range keys,
                                  int32_t part, int32_t parts) {
    const struct key_range blocks = blocks_of_keys(queue, keys);
    const int32_t each = (int32_t)((uint32_t)(blocks.end - blocks.begin) / (uint32_t)parts);
    const int32_t spare = blocks.end - blocks.begin - each * parts;
    const int32_t first = blocks.begin + part * each + min32(part, spare);
    const int32_t end = first + each + (part < spare);
    struct key_range cut;
    cut.begin = min32(max32(first * queue->block_keys, keys.begin), keys.end);
    cut.end = max32(min32(end * queue->block_keys, keys.end), cut.begin);
    return cut;
}

/* The item for a ticket of `entry`, which is its queue's last with first_ticket <= ticket.
 *
 * Heads vary fastest, so items that run at the same time read the same pages. A request's tiles go
 * last first, which under a causal mask is longest first, and they go through its heads in sections
 * whose keys stay in cache while every tile reads them. */
SHARED struct work_item work_entry_item(const struct work_shape *shape, enum queue_kind kind,
                                        const struct work_entry *entry, int32_t ticket) {
    const struct queue_shape *queue = &shape->queues[kind];
    const int32_t rows = entry->lengths.q_len * shape->group;
    const int32_t index = ticket - entry->first_ticket;
    struct work_item item = {
        entry->lengths, entry->request, 0, 0, rows, {0, 0}, 0, entry->parts, 0};
    if (kind == QUEUE_STREAM) {
        item.part = divide(index, shape->by_kv_heads);
        item.head = index - item.part * shape->kv_heads;
    } else {
        const struct key_range all = keys_of_rows(shape, &entry->lengths, 0, rows);
        const uint32_t tiles = (uint32_t)ceil_div(rows, queue->rows);
        int32_t shift = 0;
        while (((shape->kv_heads >> shift) & 1) == 0 &&
               all.end - all.begin <= shape->cache_keys >> (shift + 1))
            shift++;
        const uint32_t sweep = ((uint32_t)index >> shift) / tiles;
        const uint32_t section = sweep / (uint32_t)entry->parts;
        item.part = (int32_t)(sweep - section * (uint32_t)entry->parts);
        item.head = (int32_t)(section << shift) + (index & ((1 << shift) - 1));
        item.first_row = ((int32_t)((sweep + 1) * tiles) - 1 - (index >> shift)) * queue->rows;
        item.rows = min32(queue->rows, rows - item.first_row);
    }
    item.keys = keys_of_rows(shape, &item.lengths, item.first_row, item.rows);
    if (item.parts > 1) {
        item.keys = keys_part(queue, item.keys, item.part, item.parts);
        item.first_partial = entry->first_partial + item.part * shape->kv_heads * shape->group;
    }
    return item;
}

/* The item for any ticket below header->queues[kind].tickets. */
SHARED struct work_item work_ticket_item(const struct work_shape *shape,
                                         const struct work_list *list, enum queue_kind kind,
                                         int32_t ticket) {
    const struct work_entry *entry = list->entries[kind];
    for (int32_t count = list->header->queues[kind].entries; count > 1; count -= count / 2)
        if (entry[count / 2].first_ticket <= ticket)
            entry += count / 2;
    return work_entry_item(shape, kind, entry, ticket);
}

/* A row of an item. */
struct work_row {
    int32_t query; /* within its request */
    int32_t head;  /* a query head */
};

SHARED struct work_row work_row_of(const struct work_shape *shape, const struct work_item *item,
                                   int32_t row) {
    const int32_t packed = item->first_row + row;
    const int32_t query = divide(packed, shape->by_group);
    const struct work_row found = {query, packed + (item->head - query) * shape->group};
    return found;
}

/* Its row in q, out and lse. */
SHARED int32_t row_token(const struct work_item *item, struct work_row row) {
    return item->lengths.q_start + row.query;
}

SHARED int32_t row_position(const struct work_item *item, struct work_row row) {
    return item->lengths.kv_len - item->lengths.q_len + row.query;
}

/* The item's keys that it sees, before any explicit mask. There are none if end <= begin. */
SHARED struct key_range row_keys(const struct work_shape *shape, const struct work_item *item,
                                 struct work_row row) {
    struct key_range keys =
        keys_of_query(&shape->rule, row_position(item, row), item->lengths.kv_len);
    keys.begin = max32(keys.begin, item->keys.begin);
    keys.end = min32(keys.end, item->keys.end);
    return keys;
}

/* Its row in scratch, if item->parts > 1. */
SHARED int32_t row_partial(const struct work_shape *shape, const struct work_item *item,
                           struct work_row row) {
    return item->first_partial + row.query * item->parts * shape->kv_heads * shape->group +
           row.head;
}
