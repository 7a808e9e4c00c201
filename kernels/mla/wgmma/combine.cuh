/* Combining the splits of a decode item as soon as all are stored: see work_header.early_merges. */
#pragma once

#include "common/epilogue.cuh"
#include "mla/wgmma/partial.cuh"
#include "ptx/global.cuh"

/* Counts this split as stored, and returns whether it was the item's last. One thread of the team
 * calls it, after a barrier that follows the team's stores and before one that precedes its
 * loads. */
DEVICE bool split_came_last(const run_params &params, const work_item &item) {
    const int q_heads = params.shape.kv_heads * params.shape.group;
    uint32_t *arrivals = params.list.arrivals + item.first_partial - item.split * q_heads +
                         item.first_row * params.shape.kv_heads + item.head;
    /* The count wraps to 0 for the next run. */
    return increment_acquire_release(arrivals, item.splits - 1) == item.splits - 1;
}

/* Combines all splits of the item's row `index`, in order, and stores the final output. The lane
 * takes kWidth channels from `channel` on, laid out as in Partial, and loads kAtOnce splits at
 * once. */
template <int kWidth, int kAtOnce, int kPitch>
DEVICE void combine_channels(const run_params &params, const work_item &item, int index,
                             int channel) {
    const int q_heads = params.shape.kv_heads * params.shape.group;
    const work_row row = work_row_of(&params.shape, &item, index);
    const work_merge merge = {
        row_token(&item, row),
        row_partial(&params.shape, &item, {row.query, 0}) - item.split * q_heads, item.splits};
    Partial<kWidth, kPitch> total;
    total.template add_scratch<kAtOnce>(params.results, merge, row.head, channel);
    const row_target target =
        finish_final(&params.results, merge.token, row.head, total.state, channel == 0);
    const float *at = total.out.at;
#pragma unroll
    for (int i = 0; i < kWidth; i += 4, channel += kPitch)
        if (channel < value_dim(&params.cache))
            store_four(target, channel, {at[i], at[i + 1], at[i + 2], at[i + 3]});
    total.discard(params.results, merge, row.head);
}
