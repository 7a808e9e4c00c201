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
        const cache_view &cache = params_.cache;
        const bool keys = index % 2 == 0;
        if (first_key_ < job_.item.keys.end) {
            if (keys) {
                address_ = key_address(params_, lane_index() < kHalf ? cache.k : cache.v, job_.item,
                                       place_);
                place_ = place_in(first_key_ + kKeys);
            }
            copy_rows<Tile, kRows, kReuse>(tile, first_row_, address_, keys ? 0 : kHalf,
                                           (keys ? cache.k : cache.v).row_bytes);
            first_key_ += keys ? 0 : kKeys;
        }
        copies_commit();
    }

  private:
    static constexpr int kHalf = kWarp / 2;
    static_assert(kRows <= kHalf, "a lane finds each row");

    DEVICE kv_place place_in(int first_key) const {
        return key_place(params_, job_.inputs.source, job_.item.keys,
                         first_key + first_row_ + lane_index() % kRows);
    }

    const run_params &params_;
    const Job &job_;
    const int first_row_;
    int first_key_;
    kv_place place_; /* in the block of the next load of keys */
    const char *address_ = nullptr;
};
