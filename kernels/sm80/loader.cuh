/* Loading a job's keys and values with cp.async, for any layout and page size. */
#pragma once

#include "common/job.cuh"
#include "common/rows.cuh"
#include "common/shared_tile.cuh"

/* One warp's kRows rows of each block of kKeys, as keys and as values in turn. Lanes 0 to 15 find
 * the keys and the others the values, from page ids fetched a block ahead. Each load is one group
 * of copies, past the end too, so a count of groups tells what has arrived. */
template <class Tile, int kKeys, int kRows, Reuse kReuse>
class Loader {
  public:
    DEVICE Loader(const run_params &params, const Job &job, int first_key, int first_row)
        : params_(params), job_(job), first_row_(first_row), first_key_(first_key),
          place_(place_in(first_key)) {}

    /* Load number `index` is of keys if it is even. */
    DEVICE void load(int index, uint32_t tile) {
        if (index % 2 == 0)
            load_keys(tile);
        else
            load_values(tile);
        copies_commit();
    }

  private:
    static constexpr int kHalf = kWarp / 2;
    static_assert(kRows <= kHalf, "a lane finds each row");

    /* Whether the warp's rows are all live and whole, and consecutive slots of one valid page. A
     * row in a later page would have a slot below its own number. */
    DEVICE bool rows_are_a_run() const {
        const cache_view &cache = params_.cache;
        return __all_sync(
            kAllLanes,
            (place_.slot >= lane_index() % kRows) &
                (static_cast<uint32_t>(place_.page) < static_cast<uint32_t>(cache.page_count)) &
                (cache.k.row_bytes + cache.v.row_bytes == 2 * Tile::kBytes / kKeys));
    }

    DEVICE void load_keys(uint32_t tile) {
        const cache_view &cache = params_.cache;
        const kv_place place = place_;
        is_run_ = rows_are_a_run();
        if (is_run_) {
            const int slot = place.slot - lane_index() % kRows;
            copy_run<Tile, kRows, kReuse>(tile, first_row_,
                                          pool_at(&cache.k, place.page, slot, job_.item.head),
                                          cache.k.slot_stride);
            address_ = pool_at(&cache.v, place.page, slot, job_.item.head);
        } else if (first_key_ < job_.item.keys.end) {
            address_ =
                key_address(params_, lane_index() < kHalf ? cache.k : cache.v, job_.item, place);
            copy_rows<Tile, kRows, kReuse>(tile, first_row_, address_, 0, cache.k.row_bytes);
        }
        place_ = place_in(first_key_ + kKeys);
    }

    DEVICE void load_values(uint32_t tile) {
        const pool_view &pool = params_.cache.v;
        if (is_run_)
            copy_run<Tile, kRows, kReuse>(tile, first_row_, address_, pool.slot_stride);
        else if (first_key_ < job_.item.keys.end)
            copy_rows<Tile, kRows, kReuse>(tile, first_row_, address_, kHalf, pool.row_bytes);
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
    kv_place place_;                /* in the block of the next load of keys */
    const char *address_ = nullptr; /* of the values that the next load takes */
    bool is_run_ = false;
};
