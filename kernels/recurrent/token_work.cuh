/* What a block of the token kernel works on, and the prefetching of it by an earlier block. */
#pragma once

#include "common/warp.cuh"
#include "contract/ops/recur.h"
#include "ptx/bulk_prefetch.cuh"
#include "ptx/global.cuh"

/* Some rows of one head's state, for one request. */
struct token_work {
    state_request request;
    int32_t head;
    int32_t first_row; /* of the state */

    /* Becomes the work of a block whose grid has reached `first_request`. Past the batch, there is
     * none. */
    template <int kRows>
    DEVICE void find(const recur_params &params, uint32_t block, int32_t first_request) {
        const coordinates part = coordinates_of(block, params.parts);
        const coordinates at = coordinates_of(part.outer, params.heads);
        head = at.inner;
        first_row = part.inner * kRows;
        request = at.outer < params.batch.requests - first_request
                      ? state_request_of(&params.batch, first_request + at.outer)
                      : state_request{};
    }

    /* By one thread, while the prior kernel still runs: asks L2 for the state that this block will
     * probably read. That kernel may yet change the slot, so this trusts it for nothing else, and
     * keeps it out of L1. The low word of an i64 is guess enough. */
    static DEVICE void prefetch_likely_state(const recur_params &params) {
        const state_batch &batch = params.batch;
        const coordinates part = coordinates_of(blockIdx.x, params.parts);
        const coordinates at = coordinates_of(part.outer, params.heads);
        if (!params.blocks_ahead || batch.accepted.dtype || at.outer >= batch.requests)
            return;
        const index_view &slots = batch.read_slots.first_column;
        const int32_t slot =
            __ldcg(reinterpret_cast<const int32_t *>(slots.base + at.outer * slots.stride));
        if (slot >= batch.lowest_slot && slot < batch.pool_slots)
            prefetch_part(params, slot, at.inner, part.inner);
    }

    DEVICE bool goes_by_tokens(const recur_params &params) const {
        return request.is_live && (!params.has_chunks || request.tokens <= SHORT_TOKENS);
    }

    /* By one warp: asks L2 for the state, and for the inputs of the first 16 tokens. A block spends
     * much of its short life on a chain of dependent loads, and memory would idle meanwhile. */
    template <int kRows>
    DEVICE void prefetch(const recur_params &params) const {
        if (!params.blocks_ahead || !goes_by_tokens(params))
            return;
        const int lane = read_lane_id();
        if (lane == 0 && request.read_slot != NO_SLOT)
            prefetch_part(params, request.read_slot, head, first_row / kRows);
        if (lane / 2 >= request.tokens)
            return;
        const int32_t t = request.first_row + lane / 2;
        const int32_t qk_head = divide(head, params.group.by);
        const int half = lane % 2; /* of a row of 16-bit numbers */
        prefetch_line(token_at(&params.q, t, qk_head) + half * params.qk_dim);
        prefetch_line(token_at(&params.k, t, qk_head) + half * params.qk_dim);
        prefetch_line(token_at(&params.v, t, head) + half * params.v_dim);
        prefetch_line(strided_at(&params.a, t, head, half * params.qk_dim / 2));
        if (params.b.dtype)
            prefetch_line(strided_at(&params.b, t, head, 0));
    }

  private:
    static DEVICE void prefetch_part(const recur_params &params, int32_t slot, int32_t head,
                                     int32_t part) {
        prefetch_range(strided_at(&params.state, slot, head, 0) + part * params.part_bytes,
                       params.part_bytes);
    }
};
