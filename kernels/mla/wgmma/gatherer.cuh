/* A loader warp for keys that are selected one by one, or that lie in a grouped cache. It takes the
 * place of producer.cuh's, and loads by cp.async alone.
 *
 * The loaders take turns. One finds all of a block's keys, a lane each, and copies them, so it has
 * three blocks' time for its lookups. It tells the QK warpgroup which keys are to be seen. The
 * other loaders only pass the stage's barriers, so that none falls a lap behind. */
#pragma once

#include "mla/wgmma/prefetch.cuh"

namespace mla {

class Gatherer {
  public:
    DEVICE Gatherer(const run_params &params, Shared &shared, int loader)
        : params_(params), shared_(shared),
          separate_values_(!kGrouped && uniform(!values_in_keys(params.cache))), loader_(loader) {}

    DEVICE void run() {
        const work_item *item = &shared_.first_item();
        if (uniform(item->rows) == 0)
            return;
        wait_for_prior_kernel();
        for (uint32_t count = 0;; count++) {
            load_queries(*item);
            load_keys(shared_.jobs.await(count));
            const BlockedJob &after = shared_.jobs.await(count + 1);
            if (uniform(after.blocks) < 0)
                return;
            item = &after.item;
        }
    }

  private:
    static constexpr int kRowsAtOnce = kWarp / kRowLanes;
    static constexpr int kNotice = 6; /* as in Loader */

    DEVICE void load_keys(const BlockedJob &job) {
        const int blocks = uniform(job.blocks);
        if (blocks < kNotice)
            shared_.jobs.ask_for_next();
        int own = loader_; /* the next block that this warp copies */
        kv_place place = find_block(job, own);
#pragma unroll 1
        for (int block = 0; block < blocks; block++) {
            if (blocks - block == kNotice)
                shared_.jobs.ask_for_next();
            load_block(job.item, place, block == own);
            if (block == own)
                place = find_block(job, own += kLoaderWarps);
        }
    }

    DEVICE kv_place find_block(const BlockedJob &job, int block) const {
        const int first_key = job.first_key + block * kKeys;
        prefetch_selection(params_, job, first_key + kLoaderWarps * kKeys);
        return key_place(params_, job.item, job.inputs.source, job.item.keys,
                         first_key + lane_index());
    }

    DEVICE void load_block(const work_item &item, kv_place place, bool is_own) {
        shared_.loaded.wait_empty(at_);
        if (is_own) {
            const uint32_t seen = __ballot_sync(kAllLanes, place.slot >= 0);
            if (lane_index() == 0)
                shared_.seen[at_.stage()] = seen;
            if constexpr (kGrouped)
                copy_groups(item, place);
            else
                copy_rows(key_row(params_, item, place), 0, kRowsAtOnce, key_policy());
        }
        end_stage();
        if (separate_values_) {
            shared_.loaded.wait_empty(at_);
            if (is_own)
                copy_rows(value_row(params_, item, place), 0, kRowsAtOnce, key_policy());
            end_stage();
        }
    }

    /* Other queries select the same keys, and other items have the same query's other heads. */
    static DEVICE NoPolicy key_policy() {
        return {};
    }

    DEVICE void end_stage() {
        (kGrouped ? shared_.landed : shared_.loaded.full)[at_.stage()].arrive_after_copies();
        at_ = at_.next();
    }

    /* All loaders share the rows of Q, for which a job is already waiting. */
    DEVICE void load_queries(const work_item &item) {
#pragma unroll 1
        for (int first = 0; first < kRows; first += kKeys) {
            const Row own = query_row(params_, item, first + lane_index());
            shared_.loaded.wait_empty(at_);
            copy_rows(own, loader_ * kRowsAtOnce, kLoaderWarps * kRowsAtOnce, evict_first());
            end_stage();
        }
    }

    template <class Policy>
    DEVICE void copy_rows(const Row &own, int first, int step, Policy policy) const {
        copy_stage_rows(shared_address(shared_.ring[at_.stage()]), own, first, step, policy);
    }

    DEVICE void copy_groups(const work_item &item, kv_place place) const {
        const Row own = key_row(params_, item, place);
        copy_scales(params_.cache, place, item.head, own.front, 0, 1,
                    shared_.place_of(at_, lane_index()));
#pragma unroll 2
        for (int first = 0; first < kKeys; first += kRowsAtOnce) {
            const int row = first + lane_index() / kRowLanes;
            copy_codes_and_tail(own.of_lane(row), lane_index() % kRowLanes,
                                shared_.place_of(at_, row), key_policy());
        }
    }

    const run_params &params_;
    Shared &shared_;
    const bool separate_values_; /* V does not lie within K, and has stages of its own */
    const int loader_;
    Cursor<kStages> at_;
};

} // namespace mla
