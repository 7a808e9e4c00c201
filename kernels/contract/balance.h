/* Dividing a batch among workers. A schedule sums its requests' loads, takes the way to split
 * prefill that the cost model finds fastest, divides the workers between the queues, and then does
 * the same for decode. */
#pragma once

#include "contract/splitting.h"

enum {
    MOST_BRIEF_KEYS = 8192 /* that loop has no carry */
};

/* These were chosen by hand, like those of splitting.h. */

/* In a mixed batch, the decode queue keeps this multiple of the workers that it needs. */
#define DECODE_WORKERS_MARGIN 1.2F
/* If it gets fewer than that, and under this part of all workers, see late_decode_ns. */
#define LATE_DECODE_WORKERS 0.2F
/* Prefill then aims to end early, but no earlier than this part of the batch's least time. */
#define PREFILL_EARLIEST_END 0.4F
/* If prefill would still end after this part of that time, it gets every worker it can count on. */
#define PREFILL_LATE_END 0.8F
/* How much later the pipelined loop starts than the brief one. */
#define PIPELINE_START_NS 4000.0F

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

/* Whether so few workers start on the decode queue that those from prefill will have to end it. */
HOST_DEVICE bool decode_ends_late(const struct work_shape *shape, const struct batch_bound *bound,
                                  int32_t workers) {
    return (float)workers < LATE_DECODE_WORKERS * (float)shape->workers &&
           (float)workers * bound->ns < DECODE_WORKERS_MARGIN * bound->worker_ns[QUEUE_DECODE];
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

/* When the decode queue ends, if it has only the others until `workers` have done the tiles. */
HOST_DEVICE float starved_decode_ns(const struct work_shape *shape, const struct queue_load *loads,
                                    const struct batch_bound *bound, float workers) {
    const float work_ns = bound->worker_ns[QUEUE_DECODE];
    const float tiles_ns = FAST_DIVIDE(bound->worker_ns[QUEUE_PREFILL], workers);
    const float left = 1.0F - FAST_DIVIDE(((float)shape->workers - workers) * tiles_ns, work_ns);
    return tiles_ns + shape->queues[QUEUE_DECODE].item_ns +
           left * fmaxf(loads[QUEUE_DECODE].read_keys * shape->memory_key_ns,
                        FAST_DIVIDE(work_ns, (float)shape->workers));
}

/* The workers that start on the prefill queue. There are enough to finish its tiles in whole waves,
 * and early, so that all workers end together on the decode queue's smaller items. But the decode
 * queue keeps the workers that it needs unless a further wave of tiles would cost more, and has
 * them all if it runs first. */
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
    const float workers =
        fminf(ceilf(FAST_DIVIDE(items - 0.5F, waves)), (float)(shape->workers - 1));
    const float fair = (float)min32(prefill_workers_at_most(shape, bound), shape->workers - 1);
    /* Decode saturates memory, which slows the tiles' loads too, so tiles need time to spare. */
    if (workers <= fair)
        return (int32_t)(waves * item_ns > PREFILL_LATE_END * bound->ns ? fair : workers);
    const float fair_waves = ceilf(FAST_DIVIDE(items - 0.5F, fair));
    const bool gains = fair_waves > ceilf(FAST_DIVIDE(items - 0.5F, workers)) &&
                       fair_waves * item_ns > starved_decode_ns(shape, loads, bound, workers);
    return (int32_t)(gains ? workers : fair);
}

/* Whether the other queue has work that runs at the same time. */
HOST_DEVICE bool shares_workers(const struct work_shape *shape, enum queue_kind kind,
                                const struct queue_load *loads) {
    return loads[1 - kind].items > 0.0F && !shape->queues_in_turn;
}

/* A queue gains nothing by ending before the batch can, unless the other runs after it. */
HOST_DEVICE float least_ns_of(const struct work_shape *shape, enum queue_kind kind,
                              const struct queue_load *loads, const struct batch_bound *bound) {
    return loads[1 - kind].items > 0.0F && shape->queues_in_turn ? 0.0F : bound->ns;
}

/* What the brief loop's slower steps add to tiles that are split as in `trial`, where memory does
 * not hide them. It is infinite unless they are a single wave, and the whole batch. */
HOST_DEVICE float brief_excess_ns(const struct work_shape *shape, const struct queue_load *loads,
                                  const struct split_trial *trial) {
    const struct queue_shape *queue = &shape->queues[QUEUE_PREFILL];
    const struct queue_load *tiles = &loads[QUEUE_PREFILL];
    const int32_t keys = trial->longest * queue->block_keys;
    const bool is_possible = shape->brief_slowdown > 0.0F && keys > 0 && keys <= MOST_BRIEF_KEYS &&
                             loads[QUEUE_DECODE].items == 0.0F &&
                             tiles->items + (float)trial->extra_items <= (float)shape->workers;
    const float steps_ns = (float)keys * queue->worker_key_ns;
    const float pipelined_ns = fmaxf(steps_ns, tiles->read_keys * shape->memory_key_ns);
    return is_possible ? fmaxf(0.0F, shape->brief_slowdown * steps_ns - pipelined_ns) : INFINITY;
}

HOST_DEVICE bool suits_brief_loop(const struct work_shape *shape, const struct queue_load *loads,
                                  const struct split_trial *trial) {
    return brief_excess_ns(shape, loads, trial) < PIPELINE_START_NS;
}

/* The modelled time of a batch whose tiles are split as in `trial`. */
HOST_DEVICE float prefill_ns(const struct work_shape *shape, const struct queue_load *loads,
                             const struct batch_bound *bound, const struct split_trial *trial) {
    int32_t workers = shape->workers;
    float least_ns = least_ns_of(shape, QUEUE_PREFILL, loads, bound);
    if (shares_workers(shape, QUEUE_PREFILL, loads)) {
        workers = max32(1, prefill_workers_of(shape, loads, bound, trial));
        if (workers > prefill_workers_at_most(shape, bound))
            least_ns = fmaxf(least_ns, starved_decode_ns(shape, loads, bound, (float)workers));
    }
    return queue_ns(shape, QUEUE_PREFILL, &loads[QUEUE_PREFILL], trial, workers, 0, least_ns,
                    false) +
           fminf(brief_excess_ns(shape, loads, trial), PIPELINE_START_NS);
}

/* The same for the decode queue, once prefill has left it so many workers. */
HOST_DEVICE float decode_ns(const struct work_shape *shape, const struct queue_load *loads,
                            const struct batch_bound *bound, const struct split_trial *trial,
                            int32_t workers, int32_t team_shift) {
    const struct queue_load *load = &loads[QUEUE_DECODE];
    if (decode_ends_late(shape, bound, workers))
        return late_decode_ns(shape, load, trial, team_shift);
    return queue_ns(shape, QUEUE_DECODE, load, trial, workers, team_shift,
                    least_ns_of(shape, QUEUE_DECODE, loads, bound),
                    shares_workers(shape, QUEUE_DECODE, loads));
}
