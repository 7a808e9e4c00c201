/* The producer warpgroup of pipeline.cuh: the scheduler warp and the loader warps. */
#pragma once

#include "mla/claims.cuh"
#include "mla/wgmma/prefetch.cuh"

namespace mla {

DEVICE void schedule_jobs(const run_params &params, const FirstItem &first, Shared &shared) {
    Claims claims(shared.queues);
    claims.recall(first, shared.jobs.jobs[0]);
    const auto claim = [&](BlockedJob &job, uint32_t count) {
        const bool found = claims.next(params, job);
        if (count == 0) {
            if (lane_index() == 0)
                shared.first = found ? job.item : work_item{};
            __syncwarp();
            shared.first_found.arrive();
        }
        return found;
    };
    const auto plan = [&](BlockedJob &job, bool found) {
        const key_range keys = job.item.keys;
        job.first_key = keys.begin & -kKeys;
        job.combines =
            job.item.splits > 1 && claims.decodes() && shared.queues.header.early_merges > 0;
        job.blocks = found ? ceil_div(keys.end - job.first_key, kKeys) : -1;
    };
    const auto prefetch = [&](const BlockedJob &job, uint32_t count) {
        if (count == 0)
            return;
#pragma unroll 1
        for (int block = 0; kGathers && block < kLoaderWarps; block++)
            prefetch_selection(params, job, job.first_key + block * kKeys);
        if (kQueryStages == 0 || kGathers)
            prefetch_queries(params, job.item);
    };
    shared.jobs.schedule(params, false, claim, plan, prefetch);
}

/* A loader warp. A lane finds each of its 32 keys of a block. Its peers are the loaders that have
 * the same keys, and they divide the slabs or the rows of those among them. */
class Loader {
  public:
    DEVICE Loader(const run_params &params, const mla_maps &maps, Shared &shared, int loader)
        : params_(params), maps_(maps), shared_(shared),
          separate_values_(uniform(!values_in_keys(params.cache))),
          first_row_(kPeers == 1 ? loader * kWarp : 0), peer_(kPeers == 1 ? 0 : loader) {}

    DEVICE void run() {
        if (maps_.box_keys)
            prefetch_map(maps_.k);
        const work_item *item = &shared_.first_item();
        if (uniform(item->rows) == 0)
            return;
        wait_for_prior_kernel();
        for (uint32_t count = 0;; count++) {
            if constexpr (kQueryStages > 0)
                load_queries(*item);
            const BlockedJob &job = shared_.jobs.await(count);
            const int blocks = uniform(job.blocks);
            kv_place next = place_in(job, 0);
            if (blocks < kNotice)
                shared_.jobs.ask_for_next();
#pragma unroll 1
            for (int block = 0; block < blocks; block++) {
                if (blocks - block == kNotice)
                    shared_.jobs.ask_for_next();
                const kv_place place = next;
                const bool boxes = fills_boxes(place);
                next = place_in(job, block + 1);
                prefetch_selection(params_, job, job.first_key + (block + 3) * kKeys + first_row_);
                await_turn(block);
                load_block(job.item, place, boxes);
            }
            const BlockedJob &after = shared_.jobs.await(count + 1);
            if (uniform(after.blocks) < 0)
                return;
            item = &after.item;
        }
    }

  private:
    static constexpr int kPeers = kLoaderWarps * kWarp / kKeys;
    static constexpr int kSlabs = StageTile::kSlabs / kPeers;
    static_assert(MLA_LOAD_KEYS == kWarp && (kPeers == 1 || kPeers == kLoaderWarps), "see above");
    /* The loaders ask for the next job this many blocks before the end of the current one, which is
     * about as long as the scheduler takes to find it. */
    static constexpr int kNotice = 6;
    /* The most stages with loads in flight. More would only lengthen the memory system's queues,
     * which then serves SMs less fairly. With separate stages for V, only the ring sets a limit. */
    static constexpr int kInFlight = kHasCodes ? 2 : 3;

    DEVICE kv_place place_in(const BlockedJob &job, int block) const {
        return key_place(params_, job.item, job.inputs.source, job.item.keys,
                         job.first_key + block * kKeys + first_row_ + lane_index());
    }

    /* Whether TMA can load the block, given each lane's key: all the keys are to be read, and the
     * keys of each box lie in consecutive slots of one valid page. */
    DEVICE bool fills_boxes(kv_place place) const {
        const int row = lane_index() & (maps_.box_keys - 1);
        const int page = __shfl_sync(kAllLanes, place.page, lane_index() - row);
        const int slot = __shfl_sync(kAllLanes, place.slot, lane_index() - row);
        return __all_sync(kAllLanes, (maps_.box_keys > 0) & (slot >= 0) & (place.page == page) &
                                         (place.slot == slot + row) &
                                         (static_cast<uint32_t>(page) < params_.cache.page_count));
    }

    /* Keeps to kInFlight. A job's first blocks do not wait for its Q, which would delay a short
     * job. */
    DEVICE void await_turn(int block) {
        if (block >= kInFlight && !separate_values_)
            shared_.loaded.wait_full(landed_);
    }

    DEVICE uint32_t await_stage() {
        landed_ = landed_.next();
        shared_.loaded.wait_empty(at_);
        return shared_address(shared_.ring[at_.stage()]) + first_row_ * StageTile::kLineBytes;
    }

    /* Fills this loader's rows of a stage with cp.async. Lane i passes the row of its key. */
    DEVICE void load_rows(const Row &own) {
        constexpr int kRowsAtOnce = kWarp / StageTile::kLineChunks;
        copy_stage_rows(await_stage(), own, peer_ * kRowsAtOnce, kPeers * kRowsAtOnce,
                        evict_first());
        shared_.loaded.full[at_.stage()].arrive_after_copies();
        at_ = at_.next();
    }

    DEVICE void load_queries(const work_item &item) {
#pragma unroll 1
        for (int first = 0; first < kRows; first += kKeys)
            load_rows(query_row(params_, item, first + lane_index()));
    }

    /* Fills this loader's slabs of a stage by TMA. Channels past a tensor's end arrive as zeros. */
    DEVICE void load_boxes(const work_item &item, kv_place place, bool keys) {
        const uint32_t slabs = await_stage() + peer_ * kSlabs * StageTile::kSlabBytes;
        Barrier &full = shared_.loaded.full[at_.stage()];
        full.arrive_expecting(kSlabs * kWarp * StageTile::kLineBytes);
        const int head = uniform(item.head);
        const int front_dim = keys && params_.cache.k_tail.dim ? params_.cache.k.dim : kKeyDim;
#pragma unroll 1
        for (int row = 0; row < kWarp; row += maps_.box_keys) {
            const int page = __shfl_sync(kAllLanes, place.page, row);
            const int slot = __shfl_sync(kAllLanes, place.slot, row);
            if (elect_one()) {
#pragma unroll
                for (int slab = 0; slab < kSlabs; slab++) {
                    const int channel = (peer_ * kSlabs + slab) * kSlabDim;
                    const bool in_tail = channel >= front_dim;
                    load_box<Reuse::kNever>(
                        slabs + slab * StageTile::kSlabBytes + row * StageTile::kLineBytes,
                        in_tail ? maps_.k_tail : (keys ? maps_.k : maps_.v), full,
                        in_tail ? channel - front_dim : channel, slot, head, page);
                }
            }
            __syncwarp();
        }
        at_ = at_.next();
    }

    DEVICE void load_block(const work_item &item, kv_place place, bool boxes) {
        if (boxes) {
            load_boxes(item, place, true);
            if (separate_values_)
                load_boxes(item, place, false);
        } else {
            load_rows(key_row(params_, item, place));
            if (separate_values_)
                load_rows(value_row(params_, item, place));
        }
    }

    const run_params &params_;
    const mla_maps &maps_;
    Shared &shared_;
    const bool separate_values_; /* V does not lie within K, and has stages of its own */
    const int first_row_;        /* of a stage */
    const int peer_;
    Cursor<kStages> at_;
    /* The stage that must have landed before the next load starts, kInFlight stages behind at_. It
     * starts in the lap before the first, whose stages count as landed. */
    Cursor<kStages> landed_ = {8 + kStages - kInFlight};
};

} // namespace mla
