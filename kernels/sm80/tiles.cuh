/* The tile queue on mma.sync. Each warp owns 16 or 32 rows of the tile. Keys and values have one
 * buffer each and load in turn, each behind the other's product; a second block on the SM covers
 * the waits that remain. */
#pragma once

#include "common/epilogue.cuh"
#include "common/job.cuh"
#include "common/rows.cuh"
#include "sm80/mma.cuh"

namespace tiles {

constexpr int kWarps = Traits::kThreads / kWarp;
constexpr int kKeys = Traits::kTileKeys;
constexpr int kWarpRows = Traits::kTileRows / kWarps;
constexpr int kBlocks = kWarpRows / 16;
constexpr int kWarpKeys = kKeys / kWarps; /* that a warp loads */
using QueryTile = SharedTile<Traits::kTileRows, Traits::kQRowBytes>;
using KvTile = SharedTile<kKeys, Traits::kKvRowBytes>;

struct Shared {
    char queries[QueryTile::kBytes];
    char keys[KvTile::kBytes];
    char values[KvTile::kBytes];
    Job job;
    bool done;
};

static_assert(kWarpRows % 16 == 0 && kWarpRows <= kWarp && kWarpKeys % 8 == 0, "see copy_rows");

DEVICE void load_query_operand(uint32_t (&operand)[4], const Shared &shared, int first_row,
                               int step) {
    if constexpr (Traits::kFp8) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const uint32_t place =
                QueryTile::offset(first_row + lane_row(half), lane_index() / 2 % 2);
            const char *fours = shared.queries + QueryTile::moved(place, 0, 2 * step);
            order_for_fp8(operand, half, reinterpret_cast<const uint2 *>(fours)[lane_index() % 2]);
        }
    } else {
        load_operand<QueryTile>(operand, shared_address(shared.queries), first_row, step);
    }
}

DEVICE void attend(const run_params &params, Shared &shared, int warp) {
    const work_item &item = shared.job.item;
    const int first_row = warp * kWarpRows;
    const auto place_in = [&](int first_key) {
        return key_place(params, shared.job.inputs.source, item.keys,
                         first_key + warp * kWarpKeys + lane_index() % kWarpKeys);
    };
    const auto load = [&](char *tile, const pool_view &pool, kv_place place) {
        copy_rows<KvTile, kWarpKeys>(shared_address(tile), warp * kWarpKeys,
                                     key_address(params, pool, item, place), 0, pool.row_bytes);
        copies_commit();
    };
    const auto await_load = [] {
        copies_wait<0>();
        __syncthreads();
    };

    int key = item.keys.begin & -kKeys;
    kv_place place = place_in(key);
    copy_rows<QueryTile, kWarpRows>(shared_address(shared.queries), first_row,
                                    query_address(params, item, first_row + lane_index()), 0,
                                    2 * params.cache.k.dim);
    load(shared.keys, params.cache.k, place);

    Softmax softmax[kBlocks];
    float values[kBlocks][Traits::kDim / 2] = {};
#pragma unroll 1
    for (; key < item.keys.end; key += kKeys) {
        await_load();
        load(shared.values, params.cache.v, place);
        place = place_in(key + kKeys);
        float scores[kBlocks][kKeys / 2];
        multiply_keys<KvTile>(scores, shared_address(shared.keys),
                              [&](uint32_t (&operand)[4], int block, int step) {
                                  load_query_operand(operand, shared, first_row + 16 * block, step);
                              });

        await_load();
        if (key + kKeys < item.keys.end)
            load(shared.keys, params.cache.k, place);
        uint32_t weights[kBlocks][kKeys / 16][4];
#pragma unroll
        for (int block = 0; block < kBlocks; block++) {
            const float scale =
                shared.job.prepare(scores[block], params, first_row + 16 * block, key);
            softmax[block].step(scores[block], scale).apply(values[block]);
            pack_weights(weights[block], scores[block]);
        }
        multiply_values<KvTile>(values, shared_address(shared.values), weights);
    }
    copies_wait<0>();
#pragma unroll
    for (int block = 0; block < kBlocks; block++)
        store_rows(values[block], params, item, first_row + 16 * block,
                   [&](int half) { return softmax[block].row_state(half); });
}

/* Works until the queue is empty. The whole block calls it. */
DEVICE void run(const run_params &params, Shared &shared, int warp) {
    for (bool first = true;; first = false) {
        __syncthreads();
        if (warp == 0) {
            const Queues queues = Queues::load(params);
            const int ticket = next_tile_ticket(params, queues, first);
            if (lane_index() == 0)
                shared.done = ticket >= queues.tile.tickets;
            if (ticket < queues.tile.tickets)
                shared.job.open(params, QUEUE_TILE, queues.tile.entries, ticket);
        }
        __syncthreads();
        if (shared.done)
            break;
        attend(params, shared, warp);
    }
    __syncthreads();
}

} // namespace tiles
