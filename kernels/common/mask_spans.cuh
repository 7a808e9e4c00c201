/* Skipping what an explicit mask hides. Before a masked prefill, schedule/mask_spans.cu reads each
 * query's row of the mask once, and leaves a key_span of it:
 *
 *   any  the mask hides every key outside this range
 *   all  the mask leaves every score in this range as it is; empty unless that is all of `any`
 *
 * So causal, padding and window masks cost little more than the same geometry would. */
#pragma once

#include "common/warp.cuh"
#include "contract/score.h"

/* Narrows a prefill item's keys to those that the mask shows to any of its rows, and sets `clear`
 * to those that need no mask in any row. A whole warp calls it, after wait_for_prior_kernel. */
DEVICE void narrow_to_mask(const run_params &params, work_item &item, key_range &clear) {
    const work_shape &shape = params.shape;
    const int first = divide(item.first_row, shape.by_group);
    const int end = divide(item.first_row + item.rows + shape.group - 1, shape.by_group);
    key_span span = KEY_SPAN_OF_NONE;
#pragma unroll 1
    for (int query = first + lane_index(); query < end; query += kWarp)
        span = spans_joined(span, params.mask_spans[item.lengths.q_start + query]);
    span = span_of_warp(span);
    const key_range keys = keys_within(item.keys, span.any);
    __syncwarp();
    if (lane_index() == 0) {
        item.keys = keys.begin < keys.end ? keys : key_range{0, 0};
        clear = keys_within(span.all, keys);
    }
    __syncwarp();
}
