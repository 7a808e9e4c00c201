/* The work list, which a schedule writes once a step and every layer's kernel reads.
 *
 * For GQA, a request's queries are packed into rows, row = token * group + head within the group,
 * so that the query heads of one KV head read its keys once. The unit of work is an item: some rows
 * of one request and one KV head, against a range of keys. A request joins one of two queues:
 *
 *   decode   Few rows, so memory bandwidth limits it. An item has the rows of one KV head, or as
 *            many of them as fit.
 *   prefill  Many rows, so arithmetic limits it. An item is a tile of up to tile_rows rows.
 *
 * With selected pages each query has keys of its own, so each is a decode item.
 *
 * The list has one entry for each request, longest first, and so does not grow with KV length. A
 * ticket is an item's number in its queue, from which items.h works out the item. Workers (thread
 * blocks, or CPU threads) take tickets from one queue until it is empty and then from the other.
 * Some start on each, so that a mixed batch keeps memory and tensor cores busy together. Within a
 * worker, the warps that share a decode item are a team.
 *
 * Where whole items would leave workers idle, split-KV divides a request's keys into equal ranges,
 * its splits. Each leaves an unnormalised output and a softmax state in scratch. Those are combined
 * in a fixed order, so the result's bits do not depend on which worker took which ticket. */
#pragma once

#include "contract/features.h"
#include "contract/keys.h"

enum queue_kind {
    QUEUE_DECODE,
    QUEUE_PREFILL,
    QUEUE_KINDS
};

/* The sizes and costs of one queue's items, which follow from the plan's kernel. */
struct queue_shape {
    int32_t rows;       /* the most in an item */
    int32_t block_keys; /* keys in a main loop's block; splits are made of whole blocks */
    struct divisor by_rows;
    struct divisor by_block_keys;
    int32_t warps;        /* a worker's warps that can each take their own item: 1, 2, 4 or 8 */
    int32_t partial_rows; /* the partial rows of scratch that this queue may use */
    /* The worker that stores an item's last split combines them all, if that takes at most so many
     * loads, each of two splits of one row. 0 leaves every merge to the end of the run. */
    int32_t combine_loads;
    /* The cost model, in nanoseconds. Only speed depends on it. */
    float warp_key_ns;   /* one key of an item, for a single warp that has memory to itself */
    float worker_key_ns; /* the same when all of a worker's warps work together */
    float item_ns;       /* starting and finishing an item */
    float partial_ns;    /* writing a partial row and reading it back, over the whole device */
};

/* What a plan fixes about its work lists. */
struct work_shape {
    struct key_rule rule;
    int32_t kv_heads;
    int32_t group;
    struct divisor by_kv_heads;
    struct divisor by_group;
    int32_t workers;
    struct divisor by_workers;
    struct queue_shape queues[QUEUE_KINDS];
    float memory_key_ns;   /* one key of one head, at the whole device's bandwidth */
    float combine_ns;      /* the fixed cost of having any splits to combine */
    int32_t cache_keys;    /* keys of one head that the last-level cache can be trusted to hold */
    int32_t selected_keys; /* page_budget * selection_size; 0 unless keys are selected */
    /* In a batch-invariant plan, how many requests' splits fit in scratch; otherwise 0. A larger
     * batch is scheduled and run in rounds, each with a header, entries and merges of its own. */
    int32_t round_requests;
    int32_t reserved_rows; /* partial rows set aside for shared prefixes or invariant splits */
    uint32_t tree;         /* ATTN_PLAN_TREE, in a plan that takes positions */
    int32_t rounds;        /* the number of rounds that the largest batch takes */
    /* Each queue has a kernel of its own, and they run one after the other on all workers. */
    uint32_t queues_in_turn;
    /* A request is decode work if it has at most decode_request_rows, or if its batch's items would
     * then reread fewer than short_batch_keys: see queue_of. */
    int32_t decode_request_rows;
    float short_batch_keys;
    /* How many times as long as the pipelined loop's a step of the brief loop takes, or 0 if the
     * plan has no such loop: see work_header.is_brief. */
    float brief_slowdown;
};

/* A request's checked lengths. */
struct work_request {
    ALIGNED(16) int32_t q_start;
    int32_t q_len;
    int32_t kv_len;
    uint32_t kv_start : 31; /* in an unpaged plan, the sum of earlier kv_len, saturated */
    uint32_t spoiled : 1;   /* its length or a position is bad: see work_item.spoiled */
};

/* One query's position and visible keys, in a plan that has FEATURES_BY_TOKEN. */
struct work_token {
    ALIGNED(16) int32_t position;
    int32_t first_partial; /* as in its work_merge, if it has one */
    struct key_range keys;
};

/* A group of neighbouring requests that share a prefix: one row of batch.prefixes. */
struct work_prefix {
    int32_t first; /* its requests are [first, end) */
    int32_t end;
    int32_t claimed;       /* the length of the prefix, as the caller gave it */
    struct key_range keys; /* the part of the prefix that this group's items read */
    int32_t splits;        /* the number of splits of `keys`; 0 if `keys` is empty */
};

/* A request in a queue, or a group of requests that share a prefix. It stands for all their items,
 * whose tickets are consecutive from first_ticket. */
struct work_entry {
    struct work_request lengths;
    int32_t request;
    int32_t first_ticket;
    int32_t splits;         /* the number of splits of its own keys */
    int32_t first_partial;  /* the first of its [q_len, all splits, q_heads] rows of scratch */
    int32_t first_key;      /* the keys before this one are a prefix, which a group's items read */
    int32_t earlier_splits; /* the number of splits of that prefix */
    bool is_group;
};

/* A token whose splits must be combined. Split i of head h is in scratch at row first_partial + i *
 * q_heads + h. */
struct work_merge {
    ALIGNED(16) int32_t token;
    int32_t first_partial;
    int32_t splits;
};

struct work_queue {
    int32_t entries;
    int32_t tickets;
    int32_t workers;    /* how many workers start on this queue */
    int32_t team_shift; /* a team has 1 << team_shift warps */
};

enum list_state {
    LIST_UNSCHEDULED,
    LIST_READY,
    LIST_VOID /* the batch was bad: the schedule has reported why, and lists no request */
};

/* What the blocks of a kernel count together. Each run leaves these zero. */
struct work_counters {
    /* For each queue, the tickets taken beyond each starting team's first. */
    ALIGNED(16) uint32_t claimed[QUEUE_KINDS];
    uint32_t started; /* these three count blocks: see common/run_end.cuh */
    uint32_t finished;
    uint32_t left;
};

struct work_header {
    struct work_counters counters;
    int32_t state; /* enum list_state */
    int32_t tokens;
    int32_t requests;
    int32_t merges;
    struct work_queue queues[QUEUE_KINDS];
    /* The merges, first in the list, that are done with their items: all of the decode queue's if
     * queue_shape.combine_loads allows, and otherwise none. */
    int32_t early_merges;
    int32_t most_splits;
    /* The batch is one wave of tiles (see suits_brief_loop), and the schedule has kept them as the
     * workers' first items, in the form that the brief loop takes. */
    int32_t is_brief;
    int32_t has_key_ranges; /* batch.key_ranges was given, and replaces the shape's key_rule */
    /* On a GPU, no two lists of a plan have the same serial number, unless that is LAST_SERIAL. */
    uint32_t serial;
};

#define LAST_SERIAL UINT32_MAX

/* A plan's state: one block of memory, zeroed when the plan is made. */
struct work_list {
    struct work_header *header;              /* the headers of later rounds follow it */
    struct work_request *requests;           /* [max_requests] */
    struct work_entry *entries[QUEUE_KINDS]; /* by ascending ticket */
    struct work_merge *merges;               /* one for each token of a split request */
    /* For each split item of the early merges, how many of its splits are stored.
     * There are as many counters as the decode queue has partial_rows, all zero between runs. */
    uint32_t *arrivals;
    struct work_token *tokens;    /* [max_tokens], or NULL */
    struct work_prefix *prefixes; /* [ATTN_MAX_PREFIXES], if the plan takes any */
    /* [workers, the decode queue's warps, FIRST_ITEM_WORDS]: see common/first_item.cuh */
    uint64_t *first_items;
};

HOST_DEVICE bool is_invariant(const struct work_shape *shape) {
    return MAY_HAVE(FEATURE_INVARIANCE) && shape->round_requests;
}

HOST_DEVICE int32_t work_partial_rows(const struct work_shape *shape) {
    return shape->queues[QUEUE_DECODE].partial_rows + shape->queues[QUEUE_PREFILL].partial_rows +
           shape->reserved_rows;
}

/* The unit of work: `rows` packed rows of one request and KV head, from first_row on, against
 * `keys`. items.h maps its rows to tokens and heads. */
struct work_item {
    struct work_request lengths;
    int32_t request;
    int32_t head;
    int32_t first_row;
    int32_t rows;
    /* The keys to go through, in the item's own numbering (see key_order). A row may see only some
     * of them. */
    struct key_range keys;
    /* The keys that lie in every row's range. They are in the item's numbering too, except with
     * selected pages, where they are in the request's. */
    struct key_range common;
    int32_t split;
    int32_t splits;        /* 1 if the item writes its rows' final results, and not to scratch */
    int32_t first_partial; /* if split, the row of scratch for its request's token 0, head 0 */
    int32_t gap;           /* how many keys it skips between the kept leading keys and its window */
    bool is_group;
    /* An item is spoiled once it has met bad metadata, such as a page id outside the pool, and its
     * output and LSE are then NaN. Loading warps set this while other warps read the other
     * fields. */
    MUTABLE bool spoiled;
    const struct work_token *tokens; /* the records of its request's queries, or NULL */
};

enum {
    WORK_ITEM_WORDS = sizeof(struct work_item) / sizeof(uint32_t),
    FIRST_ITEM_WORDS = 64 /* two for each lane of a warp */
};
