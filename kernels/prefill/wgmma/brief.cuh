/* The main loop for a brief batch: see work_header.is_brief.
 *
 * Such a run is too short for the start of pipeline.cuh, whose code lies past what comes with the
 * launch: see own_code.cuh. The producer warps copy K and V by cp.async, and the consumers load
 * their own Q. */
#pragma once

#include "common/epilogue.cuh"
#include "common/first_item.cuh"
#include "common/mma_products.cuh"
#include "prefill/wgmma/consumers.cuh"
#include "prefill/wgmma/loader.cuh"
#include "ptx/wgmma.cuh"

namespace prefill::brief {

constexpr int kKeys = 64;
constexpr int kLoaders = 4; /* warps */

/* Blocks of K and of V take the slots in turn. */
using Slot = SharedTile<kKeys, 2 * kSlotDim>;
constexpr int kSlots = kSlotDim <= 128 ? 8 : 4;

static_assert(!Traits::kHasBriefLoop || (!kDequantises && !MAY_HAVE(FEATURES_BY_TOKEN)),
              "this loop converts nothing, and has no carry for more keys than the schedule knows");

struct Buffers {
    char queries[QueryTile::kBytes];
    char slots[kSlots][Slot::kBytes];
};

struct Signals {
    Barrier queries;
    Pipe<kSlots> slots;
    ::Job job;
    bool has_job;
    bool takes_run;

    /* The warp of place 0 calls this once it has loaded the queues. The loop has no code for other
     * types of output, or for rows that are to be filled. */
    DEVICE void recall(const run_params &params, const Queues &queues, const FirstItem &first) {
        const run_results &results = params.results;
        const work_header &header = queues.header;
        const bool has_padding = (results.flags & ATTN_RUN_ZERO_PADDING) &&
                                 header.tokens < max(results.out.tokens, results.lse.tokens);
        const bool recalled = first.recall(job.item, header.serial);
        if (lane_index() == 0) {
            has_job = recalled;
            takes_run = queues.is_ready & (header.is_brief != 0) & (header.serial != LAST_SERIAL) &
                        !has_padding & (results.out.dtype == Traits::kOutDtype);
        }
    }

    DEVICE void init() {
        queries.init(kConsumerWarps);
        slots.init(kLoaders, kConsumerWarps);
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
    prefetch_row_if<2 * kSlotDim>(recalled & (place.slot >= 0),
                                  pool_at(&pool, place.page, place.slot, job.item.head),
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
            copy_lines<Slot, kRows>(
                shared_address(buffers.slots[at.stage()]), first_row,
                (first_lane ? cache.v : cache.k).row_bytes,
                [&](int row) {
                    return lane_address(address, first_lane + row + lane_line()) +
                           lane_chunk() * kChunkBytes;
                },
                [&](int row) { return present >> row & 1; });
            signals.slots.full[at.stage()].arrive_after_copies();
        }
    }
    copies_commit();
    copies_wait<0>();
}

class Consumer {
  public:
    DEVICE Consumer(const run_params &params, Buffers &buffers, Signals &signals, int warp)
        : params_(params), buffers_(buffers), signals_(signals), first_row_(16 * warp) {}

    /* As in prefill::Consumer, a step issues one block's QK with the PV of the block before, and
     * the warpgroups take turns. The first step's PV runs on whatever its slot holds, and is
     * overwritten. */
    DEVICE void run() {
        const Turns turns = {first_row_ / 64};
        turns.begin();
        load_queries();
        const work_item &item = signals_.job.item;
        const ScorePolicy<::Job> policy(params_, signals_.job, first_row_);
        const int first_key = first_key_of(item);
        const int blocks = blocks_of(item);
        Softmax softmax;
        float out[Traits::kVDim / 2] = {};
        uint32_t probs[kKeys / 16][4] = {};
        Cursor<kSlots> keys;
#pragma unroll 1
        for (int block = 0;; block++, keys = keys.next().next()) {
            const Cursor<kSlots> values = keys.previous();
            if (block < blocks)
                signals_.slots.wait_full(keys);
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
            issue_pv(out, probs, shared_address(buffers_.slots[values.stage()]), block > 1);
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
            pack_probs(probs, scores[0]);
            rescale.apply(out);
        }
        Turns::end();
        store_staged(out, softmax);
    }

  private:
    /* Meanwhile, one thread gives the job its scale. */
    DEVICE void load_queries() {
        const uint32_t tile = shared_address(buffers_.queries);
        const char *row = query_address(params_, signals_.job.item, first_row_ + lane_index());
        copy_rows<QueryTile, 16>(tile, first_row_, row, 0, 2 * params_.cache.k.dim);
        if (first_row_ == 0 && lane_index() == 0) {
            ::Job &job = signals_.job;
            job.scale = score_scale(&params_, job.item.head);
            ScorePolicy<::Job>::begin_job(params_, job);
        }
        __syncwarp();
        signals_.queries.arrive_after_copies();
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

    template <int kStep = 0>
    DEVICE void issue_qk(float (&scores)[kKeys / 2], uint32_t slot) const {
        const uint64_t keys = Descriptor::of(slot, 0).at(step_offset<Slot>(kStep));
        if constexpr (kQueriesInRegisters) {
            wgmma_qk<Traits::kMmaType, (kStep > 0)>(scores, queries_[kStep], keys);
        } else {
            const Descriptor queries = Descriptor::of(
                shared_address(buffers_.queries) + first_row_ / 64 * 64 * QueryTile::kLineBytes, 0);
            wgmma_qk<Traits::kMmaType, (kStep > 0)>(
                scores, queries.at(step_offset<QueryTile>(kStep)), keys);
        }
        if constexpr (kStep + 1 < kQkSteps)
            issue_qk<kStep + 1>(scores, slot);
    }

    static DEVICE void issue_pv(float (&out)[Traits::kVDim / 2],
                                const uint32_t (&probs)[kKeys / 16][4], uint32_t slot, bool adds) {
        const Descriptor values = Descriptor::of(slot, Slot::kSlabBytes);
#pragma unroll
        for (int step = 0; step < kKeys / 16; step++)
            wgmma_pv<Traits::kMmaType>(out, probs[step], values.at(16 * step * Slot::kLineBytes),
                                       step > 0 || adds);
    }

    const run_params &params_;
    Buffers &buffers_;
    Signals &signals_;
    const int first_row_; /* this warp's first row of the tile */
    uint32_t queries_[kQueriesInRegisters ? kQkSteps : 1][4];
};

} // namespace prefill::brief
