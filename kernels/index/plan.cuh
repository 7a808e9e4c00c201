/* The plan of a round of attn_index, made by one block. It checks the batch, records what each
 * query sees, and for the tensor-core kernels lists the tiles with a running sum of their costs. */
#pragma once

#include "common/warp.cuh"
#include "contract/ops/index.h"
#include "ptx/wgmma.cuh"

/* The cost of a unit of keys, in the times that one group of heads takes to multiply it. Loading
 * the unit takes about five. */
DEVICE int32_t unit_cost(const index_tiling &tiling, const index_tile &tile) {
    return max(index_groups(&tiling, tile.queries, tile.is_wide), 5);
}

/* Two prefix scans in one: a maximum or a count, and a sum. */
template <bool kMaximum>
struct Running {
    int64_t sum;
    int32_t mark;

    DEVICE Running joined(Running other) const {
        return {sum + other.sum, kMaximum ? max(mark, other.mark) : mark + other.mark};
    }

    DEVICE Running of_lane(int lane) const {
        return {__shfl_sync(kAllLanes, sum, lane), __shfl_sync(kAllLanes, mark, lane)};
    }

    DEVICE Running through_lane() const {
        Running value = *this;
#pragma unroll
        for (int step = 1; step < kWarp; step *= 2) {
            const Running earlier = value.of_lane(lane_index() - step);
            value = lane_index() >= step ? value.joined(earlier) : value;
        }
        return value;
    }

    /* Joins `carry` with all earlier threads' values, and then adds the whole block's to `carry`.
     * Only the first `threads` threads have any. */
    DEVICE Running before_thread(Running &carry, int threads) const {
        __shared__ Running warps[kWarp];
        const int warp = warp_index();
        const Running through = through_lane();
        if (lane_index() == kWarp - 1)
            warps[warp] = through;
        __syncthreads();
        const Running earlier = through.of_lane(lane_index() - 1);
        Running before = lane_index() ? carry.joined(earlier) : carry;
#pragma unroll 4
        for (int other = 0; other * kWarp < min(threads, INDEX_PLAN_THREADS); other++) {
            before = other < warp ? before.joined(warps[other]) : before;
            carry = carry.joined(warps[other]);
        }
        __syncthreads();
        return before;
    }
};

/* The first of `count` requests whose rows end after `row`. */
DEVICE const index_request &owner_of(const index_request *requests, int count, int32_t row) {
    int first = 0;
    for (int last = count - 1; first < last;) {
        const int middle = (first + last) / 2;
        if (requests[middle].end_row > row)
            last = middle;
        else
            first = middle + 1;
    }
    return requests[first];
}

DEVICE void record_queries(const index_params &params) {
    __shared__ index_request requests[INDEX_PLAN_THREADS];
    const int32_t round_end = params.first_token + params.tokens;
    Running<true> carry = {}; /* the keys and the rows of the requests so far */
#pragma unroll 1
    for (int32_t first = 0; first < params.kv_lens.count; first += INDEX_PLAN_THREADS) {
        const int32_t count = min(params.kv_lens.count - first, INDEX_PLAN_THREADS);
        const int32_t number = first + threadIdx.x;
        const bool exists = threadIdx.x < count;
        const int64_t kv_len = exists ? index_load(&params.kv_lens, number) : 0;
        const int32_t start = exists ? index_offset(&params, number) : 0;
        const int32_t end = exists ? index_offset(&params, number + 1) : 0;
        const int32_t first_row = max(carry.mark, params.first_token);
        const auto before = Running<true>{index_kv_span(kv_len), end}.before_thread(carry, count);
        if (exists) {
            index_request request = {number, before.mark, max(before.mark, end),
                                     static_cast<int32_t>(min64(before.sum, INT32_MAX)), 0};
            request.kv_len = index_checked_length(&params, &request, start, end, kv_len);
            requests[threadIdx.x] = request;
        }
        __syncthreads();
#pragma unroll 1
        for (int32_t row = first_row + threadIdx.x; row < min(carry.mark, round_end);
             row += INDEX_PLAN_THREADS)
            params.queries[row - params.first_token] =
                index_query_of(&params, &owner_of(requests, count, row), row);
    }
#pragma unroll 1
    for (int32_t row = max(carry.mark, params.first_token) + threadIdx.x; row < round_end;
         row += INDEX_PLAN_THREADS)
        params.queries[row - params.first_token] = {};
}

DEVICE radix full_tile(const index_tiling &tiling) {
    return (kHasWgmma ? tiling.sm90_block : tiling.block).queries;
}

/* Whether a plan could have made the tile, as far as memory safety needs. */
DEVICE bool tile_is_possible(const index_params &params, const index_tile &tile) {
    const index_tiling &tiling = params.tiling;
    const int64_t last_unit = int64_t{tile.first_unit} + tile.units - 1;
    return index_keys_are_possible(&params, tile.request, tile.lo, tile.hi) &&
           tile.common_hi <= tile.hi && tile.queries > 0 &&
           tile.queries <= full_tile(tiling).length && tile.first_query >= 0 &&
           tile.first_query <= params.tokens - tile.queries && tile.is_wide <= tiling.may_be_wide &&
           tile.first_unit >= 0 && tile.units > 0 && last_unit * tiling.unit_keys.length < tile.hi;
}

/* The tile that starts at a query. It has no units if none starts there, or if it sees no key. */
DEVICE index_tile tile_from(const index_params &params, int32_t number) {
    const index_tiling &tiling = params.tiling;
    const index_query head = params.queries[number];
    const radix full = full_tile(tiling);
    if (coordinates_of(head.earlier, full).inner)
        return {};
    index_tile tile = {0,
                       number,
                       static_cast<int16_t>(min(head.later + 1, full.length)),
                       head.is_wide,
                       head.request,
                       head.kv_start,
                       INT32_MAX,
                       0,
                       0,
                       INT32_MAX};
    /* Under causality the ranges only grow, so the first and the last query tell all. */
    const int32_t apart = params.key_his.dtype ? 1 : max(1, tile.queries - 1);
#pragma unroll 2
    for (int32_t i = 0; i < tile.queries; i += apart) {
        const index_query &query = params.queries[number + i];
        tile.lo = query.hi ? min(tile.lo, query.lo) : tile.lo;
        tile.hi = max(tile.hi, query.hi);
        tile.common_lo = max(tile.common_lo, query.lo);
        tile.common_hi = min(tile.common_hi, query.hi);
    }
    if (tile.hi) {
        tile.first_unit = divide(tile.lo, tiling.unit_keys.by);
        tile.units = divide(tile.hi - 1, tiling.unit_keys.by) + 1 - tile.first_unit;
    }
    return tile;
}

DEVICE void list_tiles(const index_params &params) {
    Running<false> carry = {}; /* the cost and the number of the tiles so far */
#pragma unroll 1
    for (int32_t first = 0; first < params.tokens; first += INDEX_PLAN_THREADS) {
        const int32_t number = first + threadIdx.x;
        index_tile tile = number < params.tokens ? tile_from(params, number) : index_tile{};
        const int64_t cost = int64_t{tile.units} * unit_cost(params.tiling, tile);
        const auto before =
            Running<false>{cost, tile.units > 0}.before_thread(carry, params.tokens - first);
        tile.work_before = before.sum;
        if (tile.units)
            params.tiles[before.mark] = tile;
    }
    if (threadIdx.x == 0)
        *params.totals = {carry.sum / params.workers + 1, carry.mark};
}

DEVICE void plan_round(const index_params &params) {
    wait_for_prior_kernel();
    release_next_kernel();
    record_queries(params);
    if (params.tiling.block.threads) {
        __syncthreads();
        list_tiles(params);
    }
}
