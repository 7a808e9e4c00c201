/* Dividing a batch among workers. A schedule sums its requests' loads, tries a few ways to split
 * each queue's keys (split-KV), takes the way that the cost model finds fastest, and lists the
 * requests. The model's costs come from runtime/core/cost_model.c. */
#pragma once

#include <math.h>

#include "contract/loads.h"

enum {
    SPLIT_WAYS = 8,        /* see split_density */
    TEAM_SHIFTS = 4,       /* teams of 1, 2, 4 and 8 warps */
    LENGTH_CLASSES = 64,   /* see length_class */
    MOST_BRIEF_KEYS = 8192 /* that loop has no carry */
};

/* The cost model's corrections for what rates alone do not explain. Each was chosen by hand, most
 * of them while the sm90 kernels were being tuned, and the same values serve every device. None
 * comes from a fit, and `./dev bench refit` does not measure them: judge a change by
 * `./dev bench --baseline` and `./dev bench sweep`. */

/* After so many full waves, decode teams have drifted so far apart that waves no longer show. That
 * happens sooner in a mixed batch, whose prefill workers join the decode queue one by one. */
#define WAVES_TO_BLUR 3.0F
#define WAVES_TO_BLUR_MIXED 1.0F
/* The part of an item's time by which the last team then outlasts the others. */
#define STRAGGLER_SHARE 0.1F
/* Bandwidth is shared unevenly among SMs, so a wave that leaves teams idle does not get all of it.
 * An idle team costs this part of a busy one. */
#define IDLE_TEAM_SHARE 0.06F
/* The part of item_ns that is lost between two distinct waves of decode items. */
#define WAVE_GAP_SHARE 0.3F
/* The part of an item's time that is added so that, of two equal ways, shorter items win. */
#define TIE_BREAK_SHARE 0.01F
/* Combining takes combine_ns times the first, plus the second for each doubling of the items. */
#define COMBINE_FIXED_SHARE 0.6F
#define COMBINE_DOUBLING_SHARE 0.4F
/* In a mixed batch, the decode queue keeps this multiple of the workers that it needs. */
#define DECODE_WORKERS_MARGIN 1.2F
/* If it gets fewer than that, and under this part of all workers, see late_decode_ns. */
#define LATE_DECODE_WORKERS 0.2F
/* Prefill then aims to end early, but no earlier than this part of the batch's least time. */
#define PREFILL_EARLIEST_END 0.4F
/* If prefill would still end after this part of that time, it gets every worker it can count on. */
#define PREFILL_LATE_END 0.8F
/* How much longer than the pipelined loop's a step of the brief loop takes. */
#define BRIEF_SLOWDOWN 1.3F

/* These two are not tuned. They keep a quotient that should be whole, and that floats have rounded,
 * from being cut down or raised to the next integer. */
#define FLOOR_GUARD 1.0001F
#define CEIL_GUARD 0.001F

/* The sums over a queue's requests. */
struct queue_load {
    float items;
    float keys;
    float read_keys;
};

/* A request's splits are its blocks of keys times the queue's density. `unit` is the density that
 * makes one item for each worker. Way 0 splits nothing, and the others aim at 1/2, 1, 2, 3, 4, 8
 * and 16 items for each worker. */
HOST_DEVICE float split_density(float unit, int32_t way) {
    if (way < 2)
        return 0.5F * unit * (float)way;
    return unit * (float)(way < 6 ? way - 1 : 8 << (way - 6));
}

/* Rounding down keeps a queue within the number of items that its density aims at. */
HOST_DEVICE int32_t splits_of(const struct request_load *load, float density) {
    const float splits = fminf((float)load->blocks * density * FLOOR_GUARD, (float)load->blocks);
    return load->fixed_splits ? load->fixed_splits : max32(1, (int32_t)splits);
}

/* What one way of splitting makes of a queue. */
struct split_trial {
    int32_t extra_items;  /* beyond those of the unsplit queue */
    int32_t partial_rows; /* of scratch */
    int32_t longest;      /* the longest item's blocks of keys */
};

/* Adds a request. Only requests of few items are ever split, so the sums stay small. */
HOST_DEVICE void trial_add(struct split_trial *trial, const struct request_load *load,
                           float density) {
    const int32_t splits = splits_of(load, density);
    trial->extra_items += load->items * (splits - 1);
    trial->partial_rows += splits > 1 && !load->fixed_splits ? load->out_rows * splits : 0;
    trial->longest =
        max32(trial->longest,
              (int32_t)ceilf(FAST_DIVIDE((float)load->blocks, (float)splits) - CEIL_GUARD));
}

/* A lower bound on a batch's time, however it is divided. */
struct batch_bound {
    float ns; /* by memory bandwidth or by the workers' speed, whichever is slower */
    float worker_ns[QUEUE_KINDS]; /* what each queue would take one worker */
};

HOST_DEVICE struct batch_bound bound_of(const struct work_shape *shape,
                                        const struct queue_load *loads) {
    struct batch_bound bound;
    for (int32_t kind = 0; kind < QUEUE_KINDS; kind++) {
        const struct queue_shape *queue = &shape->queues[kind];
        bound.worker_ns[kind] =
            loads[kind].keys * queue->worker_key_ns +
            FAST_DIVIDE(loads[kind].items * queue->item_ns, (float)queue->warps);
    }
    bound.ns = fmaxf((loads[QUEUE_DECODE].read_keys + loads[QUEUE_PREFILL].read_keys) *
                         shape->memory_key_ns,
                     FAST_DIVIDE(bound.worker_ns[QUEUE_DECODE] + bound.worker_ns[QUEUE_PREFILL],
                                 (float)shape->workers));
    return bound;
}

/* Whether a queue can be split as in `trial`, and run by teams of 1 << team_shift warps. */
HOST_DEVICE bool can_run(const struct work_shape *shape, const struct queue_shape *queue,
                         const struct split_trial *trial, int32_t team_shift) {
    return trial->partial_rows <= queue->partial_rows && queue->warps >> team_shift > 0 &&
           (!is_invariant(shape) || 1 << team_shift == min32(queue->warps, INVARIANT_TEAM));
}

/* One key of an item, for a team that has memory to itself. */
HOST_DEVICE float team_key_ns(const struct queue_shape *queue, int32_t team_shift) {
    return fmaxf(queue->warp_key_ns * (float)(8 >> team_shift) / 8.0F, queue->worker_key_ns);
}

/* Starting and finishing an item. A warp alone takes as long again to store 32 rows. */
HOST_DEVICE float team_item_ns(const struct queue_shape *queue, int32_t team_shift) {
    const bool is_tall = queue->warps > 1 && queue->rows > 16;
    return queue->item_ns * (1.0F + (is_tall ? (float)(8 >> team_shift) / 8.0F : 0.0F));
}

HOST_DEVICE float combining_ns(const struct work_shape *shape, const struct queue_shape *queue,
                               const struct queue_load *load, const struct split_trial *trial) {
    if (!trial->partial_rows)
        return 0.0F;
    const float doublings =
        FAST_LOG2(FAST_DIVIDE(load->items + (float)trial->extra_items, load->items));
    return shape->combine_ns * (COMBINE_FIXED_SHARE + COMBINE_DOUBLING_SHARE * doublings) +
           (float)trial->partial_rows * queue->partial_ns;
}

/* The modelled time of a queue that is split as in `trial` and run by teams of 1 << team_shift
 * warps, or infinity if it cannot run so. Items run in waves of one for each team. A wave is as
 * slow as memory or as one item alone, whichever is slower. `mixed` says that both queues have
 * work. */
HOST_DEVICE float queue_ns(const struct work_shape *shape, enum queue_kind kind,
                           const struct queue_load *load, const struct split_trial *trial,
                           int32_t workers, int32_t team_shift, float bound_ns, bool mixed) {
    const struct queue_shape *queue = &shape->queues[kind];
    if (!can_run(shape, queue, trial, team_shift))
        return INFINITY;
    const float items = load->items + (float)trial->extra_items;
    const float teams = (float)(workers * (queue->warps >> team_shift));
    const float key_ns = team_key_ns(queue, team_shift);
    const float mean_keys = FAST_DIVIDE(load->keys, items);
    const float longest_keys = (float)trial->longest * (float)queue->block_keys;
    const float alone_ns = team_item_ns(queue, team_shift) +
                           fmaxf(mean_keys, (float)(queue->block_keys << team_shift)) * key_ns;
    const float memory_ns = FAST_DIVIDE(load->read_keys, items) * shape->memory_key_ns;
    const float waves = FAST_DIVIDE(items, teams);
    const float full_waves = floorf(waves - FAST_DIVIDE(0.5F, teams));
    const float wave_ns = fmaxf(teams * memory_ns, alone_ns);
    const float longest_ns = fmaxf(0.0F, longest_keys - (full_waves + 1.0F) * mean_keys) * key_ns;
    float ns = 0.0F;
    if (kind == QUEUE_DECODE && full_waves >= (mixed ? WAVES_TO_BLUR_MIXED : WAVES_TO_BLUR)) {
        ns = fmaxf(waves * wave_ns + longest_ns, bound_ns) + STRAGGLER_SHARE * alone_ns;
    } else {
        const float rest = items - full_waves * teams;
        const float last_ns =
            fmaxf((rest + IDLE_TEAM_SHARE * (teams - rest)) * memory_ns, alone_ns);
        ns = fmaxf(full_waves * wave_ns + last_ns + longest_ns, bound_ns);
        if (kind == QUEUE_DECODE)
            ns += WAVE_GAP_SHARE * full_waves * queue->item_ns + TIE_BREAK_SHARE * alone_ns;
    }
    return ns + combining_ns(shape, queue, load, trial);
}

/* Whether so few workers start on the decode queue that those from prefill will have to end it. */
HOST_DEVICE bool decode_ends_late(const struct work_shape *shape, const struct batch_bound *bound,
                                  int32_t workers) {
    return (float)workers < LATE_DECODE_WORKERS * (float)shape->workers &&
           (float)workers * bound->ns < DECODE_WORKERS_MARGIN * bound->worker_ns[QUEUE_DECODE];
}

/* The modelled time that such a queue adds to its batch: its work, spread over all workers, and its
 * longest item, which may start last. So its items must be short, and large teams take them. */
HOST_DEVICE float late_decode_ns(const struct work_shape *shape, const struct queue_load *load,
                                 const struct split_trial *trial, int32_t team_shift) {
    const struct queue_shape *queue = &shape->queues[QUEUE_DECODE];
    if (!can_run(shape, queue, trial, team_shift))
        return INFINITY;
    const float items = load->items + (float)trial->extra_items;
    const float teams = (float)(shape->workers * (queue->warps >> team_shift));
    const float key_ns = team_key_ns(queue, team_shift);
    return FAST_DIVIDE(items * queue->item_ns + load->keys * key_ns, teams) +
           (float)trial->longest * (float)queue->block_keys * key_ns +
           combining_ns(shape, queue, load, trial);
}

/* The workers that prefill can count on, once the decode queue has what it needs. */
HOST_DEVICE int32_t prefill_workers_at_most(const struct work_shape *shape,
                                            const struct batch_bound *bound) {
    const float needed = FAST_DIVIDE(bound->worker_ns[QUEUE_DECODE], fmaxf(bound->ns, 1.0F));
    return shape->queues_in_turn ? shape->workers : max32(1, shape->workers - (int32_t)needed);
}

/* The density that gives one item to each worker that a queue can count on. */
HOST_DEVICE float split_unit(const struct work_shape *shape, enum queue_kind kind,
                             const struct queue_load *loads) {
    const struct batch_bound bound = bound_of(shape, loads);
    const int32_t workers =
        kind == QUEUE_PREFILL ? prefill_workers_at_most(shape, &bound) : shape->workers;
    return FAST_DIVIDE((float)(workers * shape->queues[kind].block_keys),
                       fmaxf(loads[kind].keys, 1.0F));
}

/* The workers that start on the prefill queue. There are enough to finish its tiles in whole waves,
 * and early, so that all workers end together on the decode queue's smaller items. But the decode
 * queue keeps the workers that it needs, and has them all if it runs first. */
HOST_DEVICE int32_t prefill_workers_of(const struct work_shape *shape,
                                       const struct queue_load *loads,
                                       const struct batch_bound *bound,
                                       const struct split_trial *trial) {
    if (loads[QUEUE_PREFILL].items == 0.0F)
        return 0;
    if (loads[QUEUE_DECODE].items == 0.0F)
        return shape->workers;
    if (shape->queues_in_turn)
        return 0;
    const float items = loads[QUEUE_PREFILL].items + (float)trial->extra_items;
    const float decoding =
        DECODE_WORKERS_MARGIN * FAST_DIVIDE(bound->worker_ns[QUEUE_DECODE], bound->ns);
    const float spare = fmaxf(1.0F, (float)shape->workers - decoding);
    const float early_ns = fmaxf(PREFILL_EARLIEST_END * bound->ns,
                                 FAST_DIVIDE(bound->worker_ns[QUEUE_PREFILL], spare));
    const float item_ns = FAST_DIVIDE(bound->worker_ns[QUEUE_PREFILL], items);
    const float waves =
        fmaxf(1.0F, floorf(FAST_DIVIDE(fminf(early_ns + item_ns, bound->ns), item_ns)));
    float workers = ceilf(FAST_DIVIDE(items - 0.5F, waves));
    /* Decode saturates memory, which slows the tiles' loads too, so tiles need time to spare. */
    if (waves * item_ns > PREFILL_LATE_END * bound->ns)
        workers = fmaxf(workers, (float)prefill_workers_at_most(shape, bound));
    return (int32_t)fminf(workers, (float)(shape->workers - 1));
}

/* Whether the batch would be brief if its tiles, of at most `keys` each, were not split. Longer
 * ones than brief_keys suit that loop only if memory hides its slower steps. */
HOST_DEVICE bool suits_brief_loop(const struct work_shape *shape, const struct queue_load *loads,
                                  int32_t keys) {
    const struct queue_load *tiles = &loads[QUEUE_PREFILL];
    const float steps_ns =
        BRIEF_SLOWDOWN * (float)keys * shape->queues[QUEUE_PREFILL].worker_key_ns;
    const bool is_hidden =
        keys <= MOST_BRIEF_KEYS && steps_ns <= tiles->read_keys * shape->memory_key_ns;
    return shape->brief_keys > 0 && keys > 0 && (keys <= shape->brief_keys || is_hidden) &&
           loads[QUEUE_DECODE].items == 0.0F && tiles->items <= (float)shape->workers;
}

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
