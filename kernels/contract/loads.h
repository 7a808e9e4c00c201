/* The work of one entry of a batch: its round, its queue, and its items and keys before any
 * splitting. balance.h divides these loads among workers. */
#pragma once

#include <string.h>

#include "contract/items.h"

/* In a batch-invariant plan, nothing that orders a sum may depend on the batch. */
enum {
    INVARIANT_SPLITS = 16, /* of a decode, for each of so many heads: see invariant_splits */
    INVARIANT_HEADS = 32,
    MOST_INVARIANT_SPLITS = 64,
    INVARIANT_SPLIT_KEYS = 2048,
    INVARIANT_TEAM = 4
};

/* The partial rows that a request may have for each head. With fewer heads, the same scratch holds
 * more splits, and a long request needs more to fill the device. */
HOST_DEVICE int32_t invariant_splits(const struct work_shape *shape) {
    const int32_t splits =
        divide(divide(INVARIANT_SPLITS * INVARIANT_HEADS, shape->by_group), shape->by_kv_heads);
    return min32(max32(splits, INVARIANT_SPLITS), MOST_INVARIANT_SPLITS);
}

/* In a short batch, the L2 cache serves each key so many times while memory brings it once. And
 * starting and finishing a decode item costs as much as reading so many keys. Both were set by
 * hand, with a variant's short_batch_kib, from timings of both queues on an H100. */
#define SHORT_FREE_READS 1.6F
#define SHORT_ITEM_KEYS 64
/* Stands for the tokens of a batch that is not to count as short. */
#define MANY_TOKENS INT32_MAX

/* Whether an entry has queries, and belongs to the round being scheduled. Rounds divide the
 * requests by the lesser of a request's index and its first token's. Both rise from one request
 * with queries to the next, so a round holds at most round_requests of those; and a run, which
 * knows only how many tokens its tensors hold, can bound the number of rounds. */
HOST_DEVICE bool entry_has_work(const struct schedule_params *params,
                                const struct work_entry *entry) {
    const int32_t size = params->shape.round_requests;
    const int32_t place = min32(entry->request, entry->lengths.q_start) - params->round * size;
    return entry->lengths.q_len > 0 &&
           (!is_invariant(&params->shape) || (place >= 0 && place < size));
}

/* The first round's schedule empties the later rounds' lists, since a small batch will not schedule
 * those rounds. */
HOST_DEVICE void rounds_clear(const struct schedule_params *params, int32_t first, int32_t step) {
    if (!is_invariant(&params->shape) || params->round > 0)
        return;
    for (int32_t round = 1 + first; round < params->shape.rounds; round += step) {
        memset(&params->list.header[round], 0, sizeof(struct work_header));
        params->list.header[round].state = LIST_READY;
    }
}

/* One entry's work, for an entry that has queries. */
struct request_load {
    enum queue_kind kind;
    int32_t items;        /* before any splitting */
    int32_t blocks;       /* of keys, in its longest item */
    int32_t out_rows;     /* q_len * q_heads */
    int32_t fixed_splits; /* in a batch-invariant plan; 0 if the schedule may choose */
    float keys;           /* over all its items, in whole blocks */
    float read_keys;      /* that must come from memory: each KV head's, once */
};

/* The blocks of keys that a range of an entry's rows reads. It is an estimate, which ignores the
 * queries' own positions and key ranges. */
HOST_DEVICE int32_t blocks_of_rows(const struct work_shape *shape, const struct queue_shape *queue,
                                   const struct work_entry *entry, int32_t first_row,
                                   int32_t rows) {
    struct key_range keys = keys_of_rows(shape, &entry->lengths, first_row, rows).any;
    keys.begin = min32(max32(keys.begin - shape->rule.keep_first, entry->first_key), keys.end);
    const struct key_range blocks = blocks_of_keys(queue, keys);
    return blocks.end - blocks.begin;
}

/* A request of few rows is decode work, and so is a taller one in a short batch. Each of its
 * items then reads the keys anew, but they spread over all workers, and start microseconds
 * sooner than a tile. The batch's `tokens` are taken to cost as much each as this request's. */
HOST_DEVICE enum queue_kind queue_of(const struct work_shape *shape, const struct work_entry *entry,
                                     int32_t tokens) {
    const struct queue_shape *queue = &shape->queues[QUEUE_DECODE];
    const int32_t rows = entry->lengths.q_len * shape->group;
    if (rows <= shape->decode_request_rows || pages_are_selected(shape))
        return QUEUE_DECODE;
    const float reads = (float)shape->kv_heads * ((float)row_items(queue, rows) - SHORT_FREE_READS);
    const int32_t keys = blocks_of_rows(shape, queue, entry, 0, rows) * queue->block_keys;
    const bool is_short = reads * (float)(keys + SHORT_ITEM_KEYS) * (float)tokens <
                          shape->short_batch_keys * (float)entry->lengths.q_len;
    return is_short ? QUEUE_DECODE : QUEUE_PREFILL;
}

/* The tiles that a request adds to each KV head of a brief batch. One that is always decode work
 * counts as too many. */
HOST_DEVICE int32_t brief_tiles_of(const struct work_shape *shape, int32_t q_len) {
    const int32_t rows = q_len * shape->group;
    if (rows <= shape->decode_request_rows)
        return q_len > 0 ? shape->workers + 1 : 0;
    return row_items(&shape->queues[QUEUE_PREFILL], rows);
}

HOST_DEVICE struct request_load load_of(const struct work_shape *shape,
                                        const struct work_entry *entry, int32_t tokens) {
    const int32_t q_len = entry->lengths.q_len;
    const int32_t rows = q_len * shape->group;
    const enum queue_kind kind = queue_of(shape, entry, tokens);
    const struct queue_shape *queue = &shape->queues[kind];
    struct request_load load = {kind,
                                shape->kv_heads,
                                blocks_of_rows(shape, queue, entry, 0, rows),
                                rows * shape->kv_heads,
                                0,
                                0.0F,
                                0.0F};
    if (pages_are_selected(shape)) {
        load.items *= q_len * items_per_token(shape);
        load.blocks = ceil_div(shape->selected_keys, queue->block_keys);
    }
    load.keys = load.read_keys = (float)(load.blocks * queue->block_keys) * (float)load.items;
    if (rows > queue->rows && !pages_are_selected(shape)) {
        const int32_t first = blocks_of_rows(shape, queue, entry, 0, queue->rows);
        const int32_t last = blocks_of_rows(shape, queue, entry, rows - queue->rows, queue->rows);
        load.items *= row_items(queue, rows);
        load.blocks = max32(first, last);
        load.keys = 0.5F * (float)(first + last) * (float)queue->block_keys * (float)load.items;
    }
    if (is_invariant(shape))
        load.fixed_splits =
            max32(1, min32(invariant_splits(shape) / q_len,
                           ceil_div(load.blocks * queue->block_keys, INVARIANT_SPLIT_KEYS)));
    return load;
}
