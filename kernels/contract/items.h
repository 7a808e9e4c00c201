/* Reading the work list: from a ticket to an item, and from an item to its rows. */
#pragma once

#include "contract/attention.h"
#include "contract/fault.h"
#include "contract/tokens.h"

/* Whether the work list is valid, and has at most so many tokens. */
HOST_DEVICE bool list_is_ready(const struct work_header *header, int32_t tokens) {
    return header->state == LIST_READY && header->tokens <= tokens;
}

/* Whether that holds for the run's tensors. If not, the run fills every row with NaN. */
HOST_DEVICE bool run_is_ready(const struct run_results *results, const struct work_header *header,
                              uint64_t *fault) {
    if (list_is_ready(header, results->tokens))
        return true;
    if (header->state != LIST_VOID)
        fault_report(fault, header->state == LIST_READY ? results->shortest : CAUSE_NO_SCHEDULE, 0,
                     header->tokens);
    return false;
}

/* The keys seen by `rows` packed rows, where positions follow from the request's lengths. */
HOST_DEVICE struct key_span keys_of_rows(const struct work_shape *shape,
                                         const struct work_request *lengths, int32_t first_row,
                                         int32_t rows) {
    const int32_t base = lengths->kv_len - lengths->q_len;
    return keys_of_queries(&shape->rule, base + divide(first_row, shape->by_group),
                           base + divide(first_row + rows - 1, shape->by_group), lengths->kv_len);
}

HOST_DEVICE bool item_has_tokens(const struct work_item *item) {
    return MAY_HAVE(FEATURES_BY_TOKEN) && RARELY(item->tokens != NULL);
}

HOST_DEVICE bool pages_are_selected(const struct work_shape *shape) {
    return MAY_HAVE(FEATURE_SELECTED_PAGES) && shape->selected_keys;
}

/* Whether items number only the keys that they need, skipping the others: see key_order. */
HOST_DEVICE bool keys_are_renumbered(const struct work_shape *shape) {
    return pages_are_selected(shape) || (MAY_HAVE(FEATURE_KEPT_KEYS) && shape->rule.keep_first);
}

/* The keys seen by `rows` of an item's rows, from `first` on. On a GPU, a whole warp calls it. */
HOST_DEVICE struct key_span item_span(const struct work_shape *shape, const struct work_item *item,
                                      int32_t first, int32_t rows) {
    first += item->first_row;
    if (item_has_tokens(item))
        return keys_of_tokens(item->tokens, divide(first, shape->by_group),
                              divide(first + rows - 1, shape->by_group));
    return keys_of_rows(shape, &item->lengths, first, rows);
}

/* The live keys of a prefill item, in its own numbering: those that hold real data and so are safe
 * to load. They include the item's own keys, and may include more. */
HOST_DEVICE struct key_range item_live_keys(const struct work_shape *shape,
                                            const struct work_item *item) {
    if (item_has_tokens(item))
        return item->keys;
    struct key_range keys =
        keys_of_rows(shape, &item->lengths, 0, item->lengths.q_len * shape->group).any;
    if (keys_are_renumbered(shape)) {
        keys.begin = 0;
        keys.end -= item->gap;
    }
    return keys;
}

/* The blocks [begin, end) that cover `keys`. Block 0 begins at the request's first key. */
HOST_DEVICE struct key_range blocks_of_keys(const struct queue_shape *queue,
                                            struct key_range keys) {
    const struct key_range blocks = {
        divide(keys.begin, queue->by_block_keys),
        divide(keys.end + queue->block_keys - 1, queue->by_block_keys)};
    return blocks;
}

/* The keys of split number `split` of `splits`. Splits are whole blocks, as equal in number as they
 * can be, so a split may be empty. */
HOST_DEVICE struct key_range keys_of_split(const struct queue_shape *queue, struct key_range keys,
                                           int32_t split, int32_t splits) {
    const struct key_range blocks = blocks_of_keys(queue, keys);
    const int32_t each = (int32_t)((uint32_t)(blocks.end - blocks.begin) / (uint32_t)splits);
    const int32_t spare = blocks.end - blocks.begin - each * splits;
    const int32_t first = blocks.begin + split * each + min32(split, spare);
    const int32_t end = first + each + (split < spare);
    struct key_range cut;
    cut.begin = min32(max32(first * queue->block_keys, keys.begin), keys.end);
    cut.end = max32(min32(end * queue->block_keys, keys.end), cut.begin);
    return cut;
}

/* The items that a KV head's `rows` take, before any splitting. */
HOST_DEVICE int32_t row_items(const struct queue_shape *queue, int32_t rows) {
    return divide(rows - 1, queue->by_rows) + 1;
}

/* With selected pages, the number of decode items that one query's GQA group needs. */
HOST_DEVICE int32_t items_per_token(const struct work_shape *shape) {
    return ceil_div(shape->group, shape->queues[QUEUE_DECODE].rows);
}

/* Sets the KV head, rows and split of item number `index` of a decode entry. Rows vary fastest and
 * then heads, so that items that run at the same time read the same keys and pages. */
HOST_DEVICE void decode_item_place(const struct work_shape *shape, int32_t index,
                                   struct work_item *item) {
    const int32_t most = shape->queues[QUEUE_DECODE].rows;
    if (!pages_are_selected(shape) && RARELY(item->rows > most)) {
        const uint32_t items = (uint32_t)row_items(&shape->queues[QUEUE_DECODE], item->rows);
        item->first_row = (int32_t)((uint32_t)index % items) * most;
        item->rows = min32(most, item->rows - item->first_row);
        index = (int32_t)((uint32_t)index / items);
    }
    item->split = divide(index, shape->by_kv_heads);
    item->head = index - item->split * shape->kv_heads;
    if (pages_are_selected(shape)) {
        const int32_t run = item->split / item->splits;
        const int32_t within = run % items_per_token(shape) * most;
        item->split %= item->splits;
        item->first_row = run / items_per_token(shape) * shape->group + within;
        item->rows = min32(most, shape->group - within);
    }
}

/* The same for a prefill entry. Tiles of rows go last first, which under a causal mask is longest
 * first. KV heads go in sections of 1 << shift heads, few enough that their keys stay in the
 * last-level cache while every tile reads them. */
HOST_DEVICE void prefill_item_place(const struct work_shape *shape, int32_t index,
                                    struct work_item *item) {
    const int32_t most = shape->queues[QUEUE_PREFILL].rows;
    const struct key_range all = keys_of_rows(shape, &item->lengths, 0, item->rows).any;
    const uint32_t tiles = (uint32_t)row_items(&shape->queues[QUEUE_PREFILL], item->rows);
    int32_t shift = 0;
    while (((shape->kv_heads >> shift) & 1) == 0 &&
           all.end - all.begin <= shape->cache_keys >> (shift + 1))
        shift++;
    const uint32_t sweep = ((uint32_t)index >> shift) / tiles;
    const uint32_t section = item->splits > 1 ? sweep / (uint32_t)item->splits : sweep;
    item->split = (int32_t)(sweep - section * (uint32_t)item->splits);
    item->head = (int32_t)(section << shift) + (index & ((1 << shift) - 1));
    item->first_row = ((int32_t)((sweep + 1) * tiles) - 1 - (index >> shift)) * most;
    item->rows = min32(most, item->rows - item->first_row);
}

/* Sets the keys of an item from its rows, before split-KV. Keys before `first_key` are a shared
 * prefix, which other items read. */
HOST_DEVICE void item_take_keys(const struct work_shape *shape, int32_t first_key,
                                struct work_item *item) {
    const struct key_span span = item_span(shape, item, 0, item->rows);
    item->keys = span.any;
    item->common = span.all;
    if (pages_are_selected(shape)) {
        item->keys.begin = 0;
        item->keys.end = shape->selected_keys;
    } else if (keys_are_renumbered(shape)) {
        item->gap = max32(0, span.any.begin - shape->rule.keep_first);
        item->keys.begin = 0;
        item->keys.end -= item->gap;
        item->common.begin -= item->gap;
        item->common.end -= item->gap;
    } else if (item_has_tokens(item)) {
        item->keys.end = max32(first_key, min32(span.any.end, item->lengths.kv_len));
        item->keys.begin = min32(max32(span.any.begin, first_key), item->keys.end);
    }
}

/* The item for `ticket`. `entry` is the last in its queue with first_ticket <= ticket. On a GPU, a
 * whole warp calls it. */
HOST_DEVICE struct work_item work_entry_item(const struct work_shape *shape,
                                             const struct work_list *list, enum queue_kind kind,
                                             const struct work_entry *entry, int32_t ticket) {
    struct work_item item = {entry->lengths,
                             entry->request,
                             0,
                             0,
                             entry->lengths.q_len * shape->group,
                             {0, 0},
                             {0, 0},
                             0,
                             entry->splits,
                             0,
                             0,
                             false,
                             entry->lengths.spoiled != 0,
                             NULL};
    if (MAY_HAVE(FEATURES_BY_TOKEN) && RARELY(list->tokens != NULL))
        item.tokens = list->tokens + entry->lengths.q_start;
    if (kind == QUEUE_DECODE)
        decode_item_place(shape, ticket - entry->first_ticket, &item);
    else
        prefill_item_place(shape, ticket - entry->first_ticket, &item);
    item_take_keys(shape, entry->first_key, &item);
    if (item.splits > 1)
        item.keys = keys_of_split(&shape->queues[kind], item.keys, item.split, item.splits);
    if (MAY_HAVE(ATTN_INPUT_PREFIXES)) {
        item.is_group = entry->is_group;
        item.split += entry->earlier_splits;
        /* A group's splits are never final, since each member adds at least one of its own. */
        item.splits += entry->earlier_splits + entry->is_group;
    }
    item.first_partial = entry->first_partial + item.split * shape->kv_heads * shape->group;
    return item;
}

/* The item for any ticket below header->queues[kind].tickets. */
HOST_DEVICE struct work_item work_ticket_item(const struct work_shape *shape,
                                              const struct work_list *list, enum queue_kind kind,
                                              int32_t ticket) {
    const struct work_entry *entry = list->entries[kind];
    for (int32_t count = list->header->queues[kind].entries; count > 1; count -= count / 2)
        if (entry[count / 2].first_ticket <= ticket)
            entry += count / 2;
    return work_entry_item(shape, list, kind, entry, ticket);
}

/* The query token and head that a packed row stands for. */
struct work_row {
    int32_t query; /* the token's index within its request */
    int32_t head;  /* a query head */
};

HOST_DEVICE struct work_row work_row_of(const struct work_shape *shape,
                                        const struct work_item *item, int32_t row) {
    const int32_t packed = item->first_row + row;
    const int32_t query = divide(packed, shape->by_group);
    const struct work_row found = {query, packed + (item->head - query) * shape->group};
    return found;
}

/* The row's token in q, out and lse. */
HOST_DEVICE int32_t row_token(const struct work_item *item, struct work_row row) {
    return item->lengths.q_start + row.query;
}

HOST_DEVICE int32_t row_position(const struct work_item *item, struct work_row row) {
    return item_has_tokens(item) ? item->tokens[row.query].position
                                 : item->lengths.kv_len - item->lengths.q_len + row.query;
}

/* The first key that is a node of a draft tree, or kv_len if the request has no tree. */
HOST_DEVICE int32_t first_node(const struct work_shape *shape, const struct work_item *item) {
    const bool tree = MAY_HAVE(ATTN_INPUT_POSITIONS) && shape->tree && !item->is_group;
    return item->lengths.kv_len - (tree ? item->lengths.q_len : 0);
}

/* The position of a request's key, which differs from its index only for a tree's node. A `key`
 * outside the request is returned unchanged. */
HOST_DEVICE int32_t key_position(const struct work_shape *shape, const struct work_item *item,
                                 int32_t key) {
    const int32_t first = first_node(shape, item);
    const bool is_node = key >= max32(first, 0) && key < item->lengths.kv_len;
    return is_node ? item->tokens[key - first].position : key;
}

/* The range of its request's keys that a row sees, whatever keys the item has. */
HOST_DEVICE struct key_range row_interval(const struct work_shape *shape,
                                          const struct work_item *item, struct work_row row) {
    return item_has_tokens(item)
               ? item->tokens[row.query].keys
               : keys_of_query(&shape->rule, row_position(item, row), item->lengths.kv_len);
}

/* The item's keys that a row sees, before score_adjusted hides any. Empty if end <= begin. */
HOST_DEVICE struct key_range row_keys(const struct work_shape *shape, const struct work_item *item,
                                      struct work_row row) {
    return keys_are_renumbered(shape) ? item->keys
                                      : keys_within(row_interval(shape, item, row), item->keys);
}

/* The row's place in scratch, if item->splits > 1. A prefix group writes among the splits of its
 * members' rows. */
HOST_DEVICE int32_t row_partial(const struct work_shape *shape, const struct work_item *item,
                                struct work_row row) {
    const int32_t q_heads = shape->kv_heads * shape->group;
    if (MAY_HAVE(ATTN_INPUT_PREFIXES) && RARELY(item->is_group))
        return item->tokens[row.query].first_partial + item->split * q_heads + row.head;
    return item->first_partial + row.query * item->splits * q_heads + row.head;
}
