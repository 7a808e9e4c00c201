/* Loading a job's keys and values with cp.async, for any layout and page size. */
#pragma once

#include "common/copy.cuh"
#include "common/job.cuh"
#include "common/rows.cuh"

/* One warp's kRows rows of each block of kKeys, as keys and as values in turn, from page ids
 * fetched a block ahead. Load number `index` is of keys if it is even. Each load is one group of
 * copies, past the end too, so a count of groups tells what has arrived.
 *
 * Most often the rows are a run: all live and whole, and consecutive slots of one valid page. */
template <class Tile, int kKeys, int kRows, Reuse kReuse>
class Loader {
  public:
    DEVICE Loader(const run_params &params, const Job &job, int first_key, int first_row)
        : params_(params), job_(job), first_row_(first_row), first_key_(first_key),
          place_(place_in(first_key)) {}

    DEVICE void load(int index, uint32_t tile) {
        begin(index, tile);
        if (is_run_)
            copy_if_run(index, tile);
        advance(index);
    }

    /* A load in two halves, to go before and after a run of MMAs. The first holds the branches, and
     * copies rows that are not a run. Lanes 0 to 15 find their keys and the others their values. */
    DEVICE void begin(int index, uint32_t tile) {
        const cache_view &cache = params_.cache;
        const bool keys = index % 2 == 0;
        if (keys) {
            /* A row in a later page would have a slot below its own number. */
            bool in_run =
                (place_.slot >= lane_index() % kRows) &
                (static_cast<uint32_t>(place_.page) < static_cast<uint32_t>(cache.page_count)) &
                (cache.k.row_bytes + cache.v.row_bytes == 2 * Tile::kBytes / kKeys);
            if (keys_are_renumbered(&params_.shape))
                in_run &= (place_.page == uniform(place_.page)) &
                          (place_.slot == uniform(place_.slot) + lane_index() % kRows);
            is_run_ = __all_sync(kAllLanes, in_run);
        }
        if (RARELY(!is_run_) && first_key_ < job_.item.keys.end) {
            if (keys)
                address_ = key_address(params_, lane_index() < kHalf ? cache.k : cache.v, job_.item,
                                       place_);
            copy_rows<Tile, kRows, kReuse>(tile, first_row_, address_, keys ? 0 : kHalf,
                                           (keys ? cache.k : cache.v).row_bytes);
        }
    }

    DEVICE void end(int index, uint32_t tile) {
        copy_if_run(index, tile);
        advance(index);
    }

  private:
    static constexpr int kHalf = kWarp / 2;
    static_assert(kRows <= kHalf, "a lane finds each row");

    DEVICE void copy_if_run(int index, uint32_t tile) {
        const cache_view &cache = params_.cache;
        if (index % 2 == 0) {
            const int slot = place_.slot - lane_index() % kRows;
            const char *keys = pool_at(&cache.k, place_.page, slot, job_.item.head);
            const char *values = pool_at(&cache.v, place_.page, slot, job_.item.head);
            copy_run<Tile, kRows, kReuse>(is_run_, tile, first_row_, keys, cache.k.slot_stride);
            address_ = is_run_ ? values : address_;
        } else {
            copy_run<Tile, kRows, kReuse>(is_run_, tile, first_row_, address_, cache.v.slot_stride);
        }
    }

    DEVICE void advance(int index) {
        copies_commit();
        if (index % 2 == 0)
            place_ = place_in(first_key_ + kKeys);
        else
            first_key_ += kKeys;
    }

    DEVICE kv_place place_in(int first_key) const {
        return key_place(params_, job_.inputs.source, job_.item.keys,
                         first_key + first_row_ + lane_index() % kRows);
    }

    const run_params &params_;
    const Job &job_;
    const int first_row_;
    int first_key_;
    kv_place place_;                /* of this lane's row in the next load of keys */
    const char *address_ = nullptr; /* of its row, or the run, in the next load of values */
    bool is_run_ = false;
};
