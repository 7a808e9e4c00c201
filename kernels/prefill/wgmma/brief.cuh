/* The main loop for a brief batch: see work_header.is_brief.
 *
 * Such a run is too short for the start of pipeline.cuh, whose code lies past what comes with the
 * launch: see own_code.cuh. The producer warps copy K and V by cp.async, the dequantisers convert
 * any codes, and the consumers load their own Q. */
#pragma once

#include "common/epilogue.cuh"
#include "common/first_item.cuh"
#include "common/mma_products.cuh"
#include "prefill/wgmma/consumers.cuh"
#include "prefill/wgmma/dequantiser.cuh"
#include "prefill/wgmma/loader.cuh"
#include "ptx/opaque.cuh"
#include "ptx/wgmma.cuh"

namespace prefill::brief {

constexpr int kKeys = 64;
constexpr int kLoaders = 4; /* warps */

/* Blocks of K and of V take the slots in turn. Codes land in a slot's last slabs. */
using Slot = SharedTile<kKeys, 2 * kSlotDim>;
using Landing = TileOf<kKeys, kSlotDim, Traits::kKvDtype>;
using KeySlot = std::conditional_t<kConvertsKeys, Slot, Landing>;
constexpr int kLandingAt = Slot::kBytes - Landing::kBytes;
constexpr int kSlots = kSlotDim <= 128 ? 8 : 4;

static_assert(
    !Traits::kHasBriefLoop || (!kConvertsQueries && !MAY_HAVE(FEATURES_BY_TOKEN)),
    "this loop converts no queries, and has no carry for more keys than the schedule knows");

struct Buffers {
    char queries[kQueryBytes];
    char slots[kSlots][Slot::kBytes];
};

struct Signals {
    Barrier queries;
    TilePipe<kSlots, kDequantises> slots;
    ::Job job;
    bool has_job;
    bool takes_run;
    bool leaves_rows; /* for this kernel to combine or fill: see run_end.cuh */

    /* The warp of place 0 calls this once it has loaded the queues. */
    DEVICE void recall(const run_params &params, const Queues &queues, const FirstItem &first) {
        const work_header &header = queues.header;
        const bool recalled = first.recall(job.item, header.serial);
        if (lane_index() == 0) {
            has_job = recalled;
            takes_run = queues.is_ready & (header.is_brief != 0) & (header.serial != LAST_SERIAL);
            leaves_rows = params.ends_run & ((header.merges > 0) |
                                             (params.results.flags & ATTN_RUN_ZERO_PADDING) != 0);
        }
    }

    DEVICE void await_keys(Cursor<kSlots> at) {
        (kConvertsKeys ? slots.full[at.stage()] : slots.landed(at)).wait(at.parity());
    }

    DEVICE void init() {
        queries.init(kConsumerWarps);
        slots.init(kLoaders);
    }
};

DEVICE int first_key_of(const work_item &item) {
    return uniform(item.keys.begin);
}

/* An item with no keys still gets one block, of zeros that are all masked. */
DEVICE int blocks_of(const work_item &item) {
    return uniform(ceil_div(max(item.keys.end - item.keys.begin, 1), kKeys));
}

/* A producer warp copies 16 rows of each block, with zeros for keys outside the item. Lanes 0 to 15
 * find the keys, and the others the values. While it waits for the page table, the warp prefetches
 * its first rows from where they lay in the last run. */
DEVICE void load_blocks(const run_params &params, Buffers &buffers, Signals &signals,
                        const FirstKeys &first, uint32_t serial, int warp) {
    constexpr int kRows = kKeys / kLoaders;
    const int first_row = warp * kRows;
    const ::Job &job = signals.job;
    const cache_view &cache = params.cache;
    const pool_view &pool = lane_index() < kRows ? cache.k : cache.v;
    kv_place place;
    const bool recalled = first.recall(cache, serial, place);
    prefetch_row_if<kBytesOf<Traits::kKvDtype> * kSlotDim>(
        recalled & (place.slot >= 0), pool_at(&pool, place.page, place.slot, job.item.head),
        pool.row_bytes);
    prefetch_page_ids(cache, job.item);
    const work_request &lengths = job.item.lengths;
    const kv_source source =
        kv_source_of(&cache, job.item.request, lengths.kv_len, lengths.kv_start, params.fault);
    const key_range keys = keys_within(job.item.keys, {0, source.length});
    if (RARELY(source.length < lengths.kv_len))
        spoil(job.item);
    int key = first_key_of(job.item) + first_row + lane_index() % kRows;
    const auto next_place = [&] { return key_place(params, job.item, source, keys, key); };
    place = next_place();
    if (!recalled)
        first.keep(cache, serial, place);
    Cursor<kSlots> at;
#pragma unroll 1
    for (int left = blocks_of(job.item); left > 0; left--) {
        const char *address = key_address(params, pool, job.item, place);
        key += kKeys;
        place = next_place();
        const uint32_t present = __ballot_sync(kAllLanes, address != nullptr) >> lane_line();
#pragma unroll
        for (int first_lane = 0; first_lane < kWarp; first_lane += kRows, at = at.next()) {
            signals.slots.wait_empty(at);
            /* At dim 256, addresses that ptxas could derive before the loop would spill. */
            const int from_row = kSlotDim > 192 ? uniform(first_row) : first_row;
            copy_lines<Landing, kRows>(
                shared_address(buffers.slots[at.stage()]) + kLandingAt, from_row,
                (first_lane ? cache.v : cache.k).row_bytes,
                [&](int row) {
                    return lane_address(address, first_lane + row + lane_line()) +
                           lane_chunk() * kChunkBytes;
                },
                [&](int row) { return present >> row & 1; }, evict_first());
            signals.slots.landed(at).arrive_after_copies();
        }
    }
    copies_commit();
    copies_wait<0>();
}

/* Keys that wgmma takes as they are stored do not pass through the dequantisers. */
DEVICE void dequantise_blocks(Buffers &buffers, Signals &signals, int warp) {
    const TileDequantiser tiles(warp);
    Cursor<kSlots> at;
#pragma unroll 1
    for (int left = blocks_of(signals.job.item); left > 0; left--, at = at.next()) {
        if constexpr (kConvertsKeys)
            tiles.convert<Slot, Landing, Traits::kQkType>(buffers.slots[at.stage()], signals.slots,
                                                          at);
        at = at.next();
        tiles.convert<Slot, Landing, Traits::kPvType>(buffers.slots[at.stage()], signals.slots, at);
    }
}

class Consumer {
  public:
    DEVICE Consumer(const run_params &params, Buffers &buffers, Signals &signals, int warp)
        : params_(params), buffers_(buffers), signals_(signals), first_row_(16 * warp) {}

    /* Precedes `run`. While the copies are under way, one thread gives the job its scale. */
    DEVICE void copy_queries() {
        const uint32_t tile = shared_address(buffers_.queries);
        const char *row = query_address(params_, signals_.job.item, first_row_ + lane_index());
        copy_rows<QueryTile, 16>(tile, first_row_, row, 0,
                                 kBytesOf<Traits::kQDtype> * params_.cache.k.dim);
        if (first_row_ == 0 && lane_index() == 0) {
            ::Job &job = signals_.job;
            job.find_scale(params_);
            ScorePolicy<::Job>::begin_job(params_, job);
        }
        __syncwarp();
        signals_.queries.arrive_after_copies();
    }

    /* As in prefill::Consumer, a step issues one block's QK with the PV of the block before, and
     * the warpgroups take turns. The first step's PV runs on whatever its slot holds, and is
     * overwritten. A warp that has stored final rows exits, unless the run leaves others. */
    DEVICE void run() {
        const Turns turns = {first_row_ / 64};
        turns.begin();
        await_queries();
        const work_item &item = signals_.job.item;
        const ScorePolicy<::Job> policy(params_, signals_.job, first_row_);
        const int first_key = first_key_of(item);
        const int blocks = blocks_of(item);
        if (uniform(first_row_ / 64 * 64 >= item.rows))
            return pass_turns(turns, blocks);
        Softmax softmax;
        float out[Traits::kVDim / 2] = {};
        uint32_t probs[kKeys / 16][4] = {};
        Cursor<kSlots> keys;
#pragma unroll 1
        for (int block = 0;; block++, keys = keys.next().next()) {
            const Cursor<kSlots> values = keys.previous();
            if (block < blocks)
                signals_.await_keys(keys);
            if (block > 0)
                signals_.slots.wait_full(values);
            fence_async_proxy();
            pin(out);
            pin(probs);
            turns.await();
            float scores[1][kKeys / 2];
            wgmma_fence();
            issue_qk(scores[0], shared_address(buffers_.slots[keys.stage()]));
            wgmma_commit();
            wgmma_fence();
            const uint32_t slot = shared_address(buffers_.slots[values.stage()]);
            issue_pv<Slot>(out, probs, Descriptor::of(slot, Slot::kSlabBytes), block > 1);
            wgmma_commit();
            turns.pass();
            wgmma_wait<1>();
            pin(scores[0]);
            Rescale rescale = {false};
            if (block < blocks) {
                signals_.slots.release(keys);
                rescale = softmax.step(scores[0], policy.apply(scores, first_key + block * kKeys));
            }
            wgmma_wait<0>();
            pin(out);
            pin(probs);
            if (block == blocks)
                break;
            if (block > 0)
                signals_.slots.release(values);
            pack_probs<Traits::kPvType>(probs, scores[0]);
            rescale.apply(out);
        }
        Turns::end();
        if (uniform(item.splits) == 1) {
            store_staged(out, softmax);
            if (!signals_.leaves_rows)
                end_thread();
        }
        /* As a second test, this lies after the code above, which then runs without a jump. */
        if (opaque(item.splits) > 1)
            store_split(out, softmax);
    }

  private:
    /* For a warpgroup with no rows. The first warpgroup has waited for a step's slots by the time
     * that this one has its turn. */
    DEVICE void pass_turns(Turns turns, int blocks) const {
        Cursor<kSlots> keys;
#pragma unroll 1
        for (int block = 0; block <= blocks; block++, keys = keys.next().next()) {
            turns.await();
            turns.pass();
            if (block < blocks)
                signals_.slots.release(keys);
            if (block > 0)
                signals_.slots.release(keys.previous());
        }
    }

    DEVICE void await_queries() {
        const uint32_t tile = shared_address(buffers_.queries);
        signals_.queries.wait(0);
#pragma unroll
        for (int step = 0; kQueriesInRegisters && step < kQkSteps; step++)
            load_operand<QueryTile>(queries_[step], tile, first_row_, step);
    }

    /* Stores the warp's rows by way of its queries' place. */
    DEVICE void store_staged(const float (&out)[Traits::kVDim / 2], const Softmax &softmax) const {
        const work_item &item = signals_.job.item;
        const uint32_t tile = shared_address(buffers_.queries);
        const char *own = stage_rows(out, params_, item, first_row_,
                                     value_scale(&params_, item.head), lane_state(softmax), tile);
        __syncwarp();
        constexpr int kLanes = kSlotDim / 8; /* to a row */
        const int at = lane_index() % kLanes * kChunkBytes;
        const bool has_channels = at < 2 * params_.results.dim;
        const int rows = item.rows - first_row_;
#pragma unroll
        for (int first = 0; first < 16; first += kWarp / kLanes) {
            const int row = first + lane_index() / kLanes;
            const uint4 chunk = shared_at<uint4>(
                tile + OutputTile::byte_offset(first_row_ + row, at % (2 * Traits::kVDim)));
            store_streaming_if(has_channels & (row < rows),
                               lane_address(own, row % 8 * 4 + row / 8) + at, chunk);
        }
    }

    /* Stores the warp's rows in scratch, straight from the accumulator. */
    DEVICE void store_split(const float (&out)[Traits::kVDim / 2], const Softmax &softmax) const {
        const work_item &item = signals_.job.item;
        const int lane = fresh_lane();
        const int rows = item.rows - first_row_ - lane / 4;
        const row_target own = finish_split(
            &params_, &item, row_of_lane(params_, item, first_row_, lane % 2),
            item_state(&item, lane_state(softmax)), lane % 4 < 2 && lane % 2 * 8 < rows);
        const float factor = value_scale(&params_, item.head);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const auto row = reinterpret_cast<uint64_t>(own.out);
            float2 *to =
                reinterpret_cast<float2 *>(__shfl_sync(kAllLanes, row, half, 4)) + lane % 4;
            ASSUME_GLOBAL(to);
            const int dim = 8 * half < rows ? params_.results.dim : 0;
#pragma unroll
            for (int block = 0; block < Traits::kVDim / 8; block++)
                if (8 * block < dim)
                    to[4 * block] = {out[4 * block + 2 * half] * factor,
                                     out[4 * block + 2 * half + 1] * factor};
        }
    }

    template <int kStep = 0>
    DEVICE void issue_qk(float (&scores)[kKeys / 2], uint32_t slot) const {
        const uint64_t keys = Descriptor::of(slot + Slot::kBytes - KeySlot::kBytes, 0)
                                  .at(step_offset<KeySlot>(kStep));
        if constexpr (Traits::kQkType == ATTN_E4M3) {
            wgmma_qk_e4m3<(kStep > 0)>(scores, queries_[kStep], keys);
        } else if constexpr (kQueriesInRegisters) {
            wgmma_qk<Traits::kQkType, (kStep > 0)>(scores, queries_[kStep], keys);
        } else {
            const Descriptor queries = Descriptor::of(
                shared_address(buffers_.queries) + first_row_ / 64 * 64 * QueryTile::kLineBytes, 0);
            wgmma_qk<Traits::kQkType, (kStep > 0)>(scores,
                                                   queries.at(step_offset<QueryTile>(kStep)), keys);
        }
        if constexpr (kStep + 1 < kQkSteps)
            issue_qk<kStep + 1>(scores, slot);
    }

    const run_params &params_;
    Buffers &buffers_;
    Signals &signals_;
    const int first_row_; /* this warp's first row of the tile */
    uint32_t queries_[kQueriesInRegisters ? kQkSteps : 1][4];
};

} // namespace prefill::brief
