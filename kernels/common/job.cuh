/* An item and what it reads. Tensor-core kernels keep it in shared memory, since a main loop needs
 * little of it and has no registers for the rest. */
#pragma once

#include "common/scores.cuh"
#include "common/tickets.cuh"

struct Job {
    work_item item;
    item_inputs inputs;
    ScoreRule rule;

    /* A whole warp calls this, and may read the job on return. It takes part `part` of `parts` of
     * the item's keys. */
    DEVICE void open(const run_params &params, queue_kind kind, int entries, int ticket,
                     int part = 0, int parts = 1) {
        work_item found = find_item(params, kind, entries, ticket);
        const item_inputs found_inputs = item_open(&params, &found);
        if (parts > 1)
            found.keys = keys_part(&params.shape.queues[kind], found.keys, part, parts);
        const ScoreRule found_rule = ScoreRule::of(params, found);
        if (lane_index() == 0)
            *this = {found, found_inputs, found_rule};
        __syncwarp();
    }

    /* Readies a block of scores for Softmax::step, and returns the scale that is left to apply. */
    template <int kCount>
    DEVICE float prepare(float (&scores)[kCount], const run_params &params, int first_row,
                         int first_key) const {
        if (RARELY(!rule.is_plain(first_key, 2 * kCount)))
            return prepare_scores(scores, params, item, inputs.mask_start, rule.scale, first_row,
                                  first_key);
        return rule.scale;
    }
};
