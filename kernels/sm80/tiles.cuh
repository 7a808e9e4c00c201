/* The tile queue on mma.sync. Each warp owns 16 or 32 rows of the tile. Blocks of keys and of
 * values pass in turn through a small ring; a second block on the SM covers the waits that remain.
 */
#pragma once

#include "common/epilogue.cuh"
#include "common/job.cuh"
#include "sm80/loader.cuh"
#include "sm80/mma.cuh"

namespace tiles {

constexpr int kWarps = Traits::kThreads / kWarp;
constexpr int kKeys = Traits::kTileKeys;
constexpr int kWarpRows = Traits::kTileRows / kWarps;
constexpr int kBlocks = kWarpRows / 16;
constexpr int kWarpKeys = kKeys / kWarps; /* that a warp loads */
using Format = Codes<Traits::kKvDtype>;
using QueryTile = SharedTile<Traits::kTileRows, Traits::kQRowBytes>;
using KvTile = SharedTile<kKeys, Traits::kKvRowBytes>;

constexpr int kSlots = QueryTile::kBytes + 3 * KvTile::kBytes < Traits::kSharedBytes ? 3 : 2;

struct Shared {
    char queries[QueryTile::kBytes];
    char slots[kSlots][KvTile::kBytes];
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
            const auto run = reinterpret_cast<const QueryRun<2> *>(fours)[lane_index() % 2];
            operand[half] = run.pair(0);
            operand[half + 2] = run.pair(1);
        }
    } else {
        load_operand<QueryTile>(operand, shared_address(shared.queries), first_row, step);
    }
}

DEVICE void attend(const run_params &params, Shared &shared, int warp) {
    const work_item &item = shared.job.item;
    const int first_row = warp * kWarpRows;
    const int first_key = item.keys.begin & -kKeys;
    Loader<KvTile, kKeys, kWarpKeys, Reuse::kLikely> loader(params, shared.job, first_key,
                                                            warp * kWarpKeys);
    copy_rows<QueryTile, kWarpRows>(shared_address(shared.queries), first_row,
                                    query_address(params, item, first_row + lane_index()), 0,
                                    2 * params.cache.k.dim);
#pragma unroll
    for (int slot = 0; slot < kSlots - 1; slot++)
        loader.load(slot, shared_address(shared.slots[slot]));

    /* Waits for load `index` and uses it, while starting a later one in the slot that all warps
     * have finished with. */
    int slot = 0;
    const auto with_slot = [&](int index, auto use) {
        const uint32_t free = shared_address(shared.slots[slot ? slot - 1 : kSlots - 1]);
        copies_wait<kSlots - 2>();
        __syncthreads();
        loader.begin(index + kSlots - 1, free);
        use(shared_address(shared.slots[slot]));
        loader.end(index + kSlots - 1, free);
        slot = slot + 1 < kSlots ? slot + 1 : 0;
    };

    Softmax softmax[kBlocks];
    float values[kBlocks][Traits::kDim / 2] = {};
#pragma unroll 1
    for (int key = first_key; key < item.keys.end; key += kKeys) {
        float scores[kBlocks][kKeys / 2];
        with_slot(0, [&](uint32_t keys) {
            multiply_keys<KvTile, Format>(
                scores, keys, [&](uint32_t (&operand)[4], int block, int step) {
                    load_query_operand(operand, shared, first_row + 16 * block, step);
                });
        });
        const float scale = shared.job.prepare(scores, params, first_row, key);
        Rescale rescales[kBlocks];
        bool stale = false;
#pragma unroll
        for (int block = 0; block < kBlocks; block++) {
            stale |= softmax[block].may_be_stale(scores[block], scale);
            rescales[block] = softmax[block].unchanged();
        }
        if (RARELY(__any_sync(kAllLanes, stale))) {
#pragma unroll
            for (int block = 0; block < kBlocks; block++) {
                rescales[block] = softmax[block].settle(scores[block], scale);
                rescales[block].apply(values[block]);
            }
        }
        /* No branch in here, so the exponentials fill the gaps between the MMAs. */
        with_slot(1, [&](uint32_t tile) {
            uint32_t weights[kBlocks][kKeys / 16][4];
#pragma unroll
            for (int block = 0; block < kBlocks; block++) {
                softmax[block].weigh(scores[block], scale, rescales[block]);
                pack_weights(weights[block], scores[block]);
            }
            multiply_values<KvTile, Format>(values, tile, weights);
        });
    }
    copies_wait<0>();
#pragma unroll
    for (int block = 0; block < kBlocks; block++)
        store_rows<Format>(values[block], params, item, first_row + 16 * block,
                           [&](int half) { return softmax[block].row_state(half); });
}

/* Works until the queue is empty. The whole block calls it. */
DEVICE void run(const run_params &params, const Queues &queues, Shared &shared, int warp) {
    for (bool first = true;; first = false) {
        __syncthreads();
        if (warp == 0) {
            const int ticket = next_tile_ticket(params, queues, first);
            if (lane_index() == 0)
                shared.done = ticket >= queues.tile.tickets;
            if (ticket < queues.tile.tickets) {
                shared.job.find(params, QUEUE_TILE, queues.tile.entries, ticket);
                shared.job.open(params);
            }
        }
        __syncthreads();
        if (shared.done)
            break;
        attend(params, shared, warp);
    }
    __syncthreads();
}

} // namespace tiles
