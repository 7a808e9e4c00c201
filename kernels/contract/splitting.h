/* The ways to split a queue's keys (split-KV), and the time that the cost model gives each. Its
 * costs come from runtime/core/cost_model.c. */
#pragma once

#include <math.h>

#include "contract/loads.h"

enum {
    SPLIT_WAYS = 8, /* see split_density */
    TEAM_SHIFTS = 4 /* teams of 1, 2, 4 and 8 warps */
};

/* The cost model's corrections for what rates alone do not explain. Each was chosen by hand, most
 * of them while the sm90 kernels were being tuned, and the same values serve every device. None
 * comes from a fit, and `./dev bench refit` does not measure them: judge a change by
 * `./dev bench --baseline` and `./dev bench sweep`. */

/* After so many full waves, decode teams have drifted so far apart that waves no longer show. That
 * happens sooner in a mixed batch, whose prefill workers join the decode queue one by one. */
#define WAVES_TO_BLUR 3.0F
#define WAVES_TO_BLUR_MIXED 1.0F
/* The part of an item's time by which the last team then outlasts the others. It is more in a mixed
 * batch, where those late workers find no item left to help with. */
#define STRAGGLER_SHARE 0.1F
#define STRAGGLER_SHARE_MIXED 0.4F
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
 * slow as memory, as one item alone, or as the items that share a worker, whichever is slowest.
 * `mixed` says that both queues have work. */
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
    const float worker_items = fminf(items, (float)(queue->warps >> team_shift));
    const float alone_ns = team_item_ns(queue, team_shift) +
                           fmaxf(mean_keys, (float)(queue->block_keys << team_shift)) *
                               fmaxf(key_ns, worker_items * queue->worker_key_ns);
    const float memory_ns = FAST_DIVIDE(load->read_keys, items) * shape->memory_key_ns;
    const float waves = FAST_DIVIDE(items, teams);
    const float full_waves = floorf(waves - FAST_DIVIDE(0.5F, teams));
    const float wave_ns = fmaxf(teams * memory_ns, alone_ns);
    const float longest_ns = fmaxf(0.0F, longest_keys - (full_waves + 1.0F) * mean_keys) * key_ns;
    float ns = 0.0F;
    if (kind == QUEUE_DECODE && full_waves >= (mixed ? WAVES_TO_BLUR_MIXED : WAVES_TO_BLUR)) {
        ns = fmaxf(waves * wave_ns + longest_ns, bound_ns) +
             (mixed ? STRAGGLER_SHARE_MIXED : STRAGGLER_SHARE) * alone_ns;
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

/* The modelled time that a decode queue which ends late adds to its batch: its work, spread over
 * all workers, and its longest item, which may start last. So its items must be short, and large
 * teams take them. */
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
