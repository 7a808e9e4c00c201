/* Remembering a warp's first item from one layer to the next.
 *
 * Finding an item takes up to three dependent loads and several hundred instructions, all cold at
 * the start of a launch. But a warp's first item depends only on the work list. So the first run
 * after a schedule stores it, and later runs load it together with the list's header.
 *
 * Under PDL a run may read an item while the run before it still writes it. So each word is stored
 * atomically with the serial number of its list, and an item counts only if all its words have the
 * present one. */
#pragma once

#include "common/warp.cuh"
#include "contract/attention.h"
#include "contract/pages.h"
#include "ptx/global.cuh"

class FirstItem {
  public:
    /* Starts the load. `place` tells apart the warps of a block that find items, and is below the
     * decode queue's `warps`. */
    DEVICE FirstItem(const run_params &params, int place)
        : params_(params), place_(place),
          stored_(load_relaxed(words_of(params, place) + own_word())) {}

    static DEVICE uint64_t *words_of(const run_params &params, int place) {
        const int warp = blockIdx.x * params.shape.queues[QUEUE_DECODE].warps + place;
        return params.list.first_items + warp * FIRST_ITEM_WORDS;
    }

    /* Fills `item`, which is in shared memory, and returns whether it could. A whole warp calls
     * this and `keep`, and both may precede wait_for_prior_kernel. */
    DEVICE bool recall(work_item &item, uint32_t serial) const {
        if (lane_index() < WORK_ITEM_WORDS)
            reinterpret_cast<uint32_t *>(&item)[lane_index()] = static_cast<uint32_t>(stored_);
        __syncwarp();
        return __all_sync(kAllLanes, stored_ >> 32 == serial && serial != LAST_SERIAL);
    }

    DEVICE void keep(const work_item &item, uint32_t serial) const {
        keep(params_, place_, item, serial);
    }

    static DEVICE void keep(const run_params &params, int place, const work_item &item,
                            uint32_t serial) {
        const uint32_t word = reinterpret_cast<const uint32_t *>(&item)[own_word()];
        store_relaxed(words_of(params, place) + own_word(), uint64_t{serial} << 32 | word);
        __syncwarp();
    }

    /* The schedule's way to keep the item of a worker's place 0, in one thread. */
    static DEVICE void keep_for(const work_shape &shape, const work_list &list, int worker,
                                const work_item &item, uint32_t serial) {
        uint32_t words[WORK_ITEM_WORDS];
        memcpy(words, &item, sizeof item);
        uint64_t *to =
            list.first_items + worker * shape.queues[QUEUE_DECODE].warps * FIRST_ITEM_WORDS;
#pragma unroll
        for (int i = 0; i < WORK_ITEM_WORDS; i++)
            to[i] = uint64_t{serial} << 32 | words[i];
    }

  private:
    static_assert(WORK_ITEM_WORDS <= kWarp, "a lane moves each word");

    static DEVICE int own_word() {
        return min(read_lane_id(), WORK_ITEM_WORDS - 1);
    }

    const run_params &params_;
    const int place_;
    const uint64_t stored_;
};

/* Where the first keys of a warp's first item lay in the last run: a place for each lane but the
 * last, which names the page table and the work list. The layers of a step mostly share a table, so
 * a prefetch of those keys need not wait for it. A stale place only wastes that prefetch. */
class FirstKeys {
  public:
    DEVICE FirstKeys(const run_params &params, int place)
        : params_(params), place_(place), stored_(kHasPdl ? load_relaxed(own_word()) : 0) {}

    /* Sets this lane's place, and returns whether it is from the same table and list. A whole warp
     * calls this and `keep`. */
    DEVICE bool recall(const cache_view &cache, uint32_t serial, kv_place &place) const {
        const uint64_t name = __shfl_sync(kAllLanes, stored_, kWarp - 1);
        const uint64_t word = __shfl_sync(kAllLanes, stored_, min(lane_index(), kWarp - 2));
        const uint32_t page = word >> 32;
        const uint32_t slot = word;
        const bool in_pool = page < cache.page_count && slot < cache.page_size;
        place = {static_cast<int32_t>(page), in_pool ? static_cast<int32_t>(slot) : -1};
        return name == name_of(cache, serial);
    }

    DEVICE void keep(const cache_view &cache, uint32_t serial, kv_place place) const {
        const uint64_t word = static_cast<uint64_t>(place.page) << 32 | uint32_t(place.slot);
        store_relaxed(own_word(), lane_index() == kWarp - 1 ? name_of(cache, serial) : word);
    }

  private:
    static DEVICE uint64_t name_of(const cache_view &cache, uint32_t serial) {
        return reinterpret_cast<uint64_t>(cache.table) ^ uint64_t { serial } << 32;
    }

    DEVICE uint64_t *own_word() const {
        return FirstItem::words_of(params_, place_) + kWarp + read_lane_id();
    }

    const run_params &params_;
    const int place_;
    const uint64_t stored_;
};
