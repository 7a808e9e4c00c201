/* Loading a job's keys and values into shared memory, for any cache layout and page size.
 *
 * A loader belongs to one warp, and copies that warp's kRows rows of each block of kKeys keys. Its
 * loads alternate: load number `index` is of K if `index` is even, and otherwise of V. Page ids are
 * fetched a block ahead. Every load by cp.async commits one group, even past the item's last key,
 * so a wait for a fixed number of groups always means the same load.
 *
 *   load        issues a whole load
 *   begin, end  issue it in two halves, which go before and after a run of MMAs
 *   finish      follows the wait for a lane's copies, before any other lane reads the tile
 *   close       follows the last load */
#pragma once

#include <type_traits>

#include "common/shifted_rows.cuh"
#include "common/staged_loader.cuh"

/* Whether the kernel gets requests that are taller than a decode item: see queue_of. Where keys are
 * selected, each query of a request has items of its own. */
constexpr bool kTallRequests =
    kHasPdl &&
    (Traits::kTileRows > 0 || kBytesOf<Traits::kKvDtype> == 1 || MAY_HAVE(FEATURE_SELECTED_PAGES));

/* A decode item's keys leave the L2 cache first, unless the request is tall. Its other items then
 * read the same keys, and would often find them gone. */
template <Reuse kReuse>
DEVICE auto policy_of(const run_params &params, const work_item &item) {
    if constexpr (kReuse == Reuse::kLikely)
        return NoPolicy{};
    else if (kTallRequests && uniform(item.rows < item.lengths.q_len * params.shape.group))
        return evict_normal();
    else
        return evict_first();
}

/* Copies rows unchanged. Its fast path is for a run: rows that are all among the item's keys and
 * lie in consecutive slots of one valid page, so that one address and a stride describe them. */
template <class Tile, int kKeys, int kRows, Reuse kReuse>
class RunLoader {
  public:
    static constexpr int kSlotBytes = Tile::kBytes;

    DEVICE RunLoader(const run_params &params, const Job &job, int first_key, int first_row)
        : params_(params), job_(job), first_row_(first_row), first_key_(first_key),
          place_(place_in(first_key)) {}

    DEVICE void load(int index, uint32_t tile) {
        begin(index, tile);
        if (is_run_)
            copy_if_run(index, tile);
        advance(index);
    }

    /* This half has all the branches. It tests for a run, and copies rows that are not one. For
     * those, lanes 0 to 15 hold the addresses of the keys, and lanes 16 to 31 those of the
     * values. */
    DEVICE void begin(int index, uint32_t tile) {
        const cache_view &cache = params_.cache;
        const bool keys = index % 2 == 0;
        if (keys) {
            /* A row that lies in a later page than the first row has a slot below its index. */
            bool in_run =
                (place_.slot >= lane_index() % kRows) &
                (static_cast<uint32_t>(place_.page) < static_cast<uint32_t>(cache.page_count));
            if (keys_are_renumbered(&params_.shape))
                in_run &= (place_.page == uniform(place_.page)) &
                          (place_.slot == uniform(place_.slot) + lane_index() % kRows);
            is_run_ = __all_sync(kAllLanes, in_run);
        }
        if (RARELY(!is_run_) && first_key_ < job_.item.keys.end) {
            if (keys)
                address_ = key_address(params_, lane_index() < kHalf ? cache.k : cache.v, job_.item,
                                       place_);
            copy_rows<Tile, kRows>(tile, first_row_, address_, keys ? 0 : kHalf,
                                   (keys ? cache.k : cache.v).row_bytes, policy_);
        }
    }

    DEVICE void end(int index, uint32_t tile) {
        copy_if_run(index, tile);
        advance(index);
    }

    DEVICE void finish(int, uint32_t, int) const {}

    DEVICE void close() const {}

  private:
    static constexpr int kHalf = kWarp / 2;
    static_assert(kRows <= kHalf, "a lane finds each row");

    DEVICE void copy_if_run(int index, uint32_t tile) {
        const cache_view &cache = params_.cache;
        const auto copy = [&](const char *first, const pool_view &pool) {
            copy_run<Tile, kRows>(is_run_, tile, first_row_, first, pool.slot_stride,
                                  pool.row_bytes, policy_);
        };
        if (index % 2 == 0) {
            const int slot = place_.slot - lane_index() % kRows;
            const char *keys = pool_at(&cache.k, place_.page, slot, job_.item.head);
            const char *values = pool_at(&cache.v, place_.page, slot, job_.item.head);
            copy(keys, cache.k);
            address_ = is_run_ ? values : address_;
        } else {
            copy(address_, cache.v);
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
        return key_place(params_, job_.item, job_.inputs.source, job_.item.keys,
                         first_key + first_row_ + lane_index() % kRows);
    }

    const run_params &params_;
    const Job &job_;
    const std::conditional_t<kReuse == Reuse::kLikely, NoPolicy, L2Policy> policy_ =
        policy_of<kReuse>(params_, job_.item);
    const int first_row_;
    int first_key_;
    kv_place place_;                /* the page and slot of this lane's row in the next load of K */
    const char *address_ = nullptr; /* this lane's row, or the run's first, in the next load of V */
    bool is_run_ = false;
};

/* Whether all rows of K and V start and end on a multiple of 16 bytes. */
DEVICE bool rows_are_chunks(const cache_view &cache) {
    const uint32_t starts = pool_address_bits(&cache.k) | pool_address_bits(&cache.v);
    return (starts | cache.k.row_bytes | cache.v.row_bytes) % kChunkBytes == 0;
}

/* The loader for quantised caches. A slot of the ring holds a tile, and then a row_scaling for each
 * row. If `Format` is narrower than 16 bits, the tile holds its codes as they are stored, and the
 * products dequantise them in registers. Otherwise `finish` converts the tile in place from any
 * format, with per-token scales, split keys and RoPE applied: see ScaleQueue::take_factor.
 *
 * Dequantising leaves no time for branches, so this has no path for runs, and reports a bad page
 * only in `close`. */
template <class Tile, int kKeys, int kRows, class Format>
class CodeLoader {
  public:
    static constexpr bool kMayGoByWords = Format::kPacked == 2 && MAY_HAVE(ATTN_INPUT_TOKEN_SCALES);
    static constexpr int kSparesAt = Tile::kBytes + kKeys * BlockScales<kKeys>::kRowBytes;
    static constexpr int kSlotBytes =
        kSparesAt + (kMayGoByWords ? ShiftedRows<Tile, kRows>::kSpareBytes : 0);

    int lowering = 0; /* see GroupScales */

    DEVICE CodeLoader(const run_params &params, const Job &job, int first_key, int first_row)
        : params_(params), job_(job), first_row_(first_row), head_(job.item.head),
          next_key_(first_key) {
        look_up();
    }

    DEVICE void load(int index, uint32_t tile) {
        const cache_view &cache = params_.cache;
        const pool_view &pool = pool_of(index);
        if (index % 2 == 0)
            place_ = next_place_;
        const bool live = (place_.slot >= 0) & (static_cast<uint32_t>(place_.page) <
                                                static_cast<uint32_t>(cache.page_count));
        const char *row = pool_at(&pool, place_.page, place_.slot, head_);
        if constexpr (kConverts)
            copy_codes<Tile, kRows>(
                tile, first_row_,
                {live ? row : nullptr, pool_at(&cache.k_tail, place_.page, place_.slot, head_)},
                pool.dtype, pool.dim, index % 2 ? pool.dim : key_dim(&cache), cache.by_words);
        else if (RARELY(shifts_rows()))
            shifted_.copy(tile, tile + kSparesAt, live ? row : nullptr, pool.row_bytes);
        else
            copy_rows<Tile, kRows>(tile, first_row_, live ? row : nullptr, 0, pool.row_bytes,
                                   policy_);
        if constexpr (kScalesByGroup)
            GroupScales<kKeys>::fetch(slots_of(index), pool.dim, place_, head_, live,
                                      scales_in(tile));
        else if (has_scales(index))
            scales_.fetch(slots_of(index), place_, head_, live, scales_in(tile));
        copies_commit();
        if (index % 2 == 0) {
            bad_place_ = !live & (place_.slot >= 0) ? place_ : bad_place_;
            look_up();
        }
    }

    DEVICE void begin(int index, uint32_t tile) {
        load(index, tile);
    }

    DEVICE void end(int, uint32_t) const {}

    /* `first_key` is the first key of the block that load `index` brought. */
    DEVICE void finish(int index, uint32_t tile, int first_key) {
        using Nibbles = Codes<ATTN_U4X2>;
        if (RARELY(shifts_rows()))
            shifted_.shift(tile, tile + kSparesAt);
        if constexpr (kScalesByGroup)
            GroupScales<kKeys>::decode(slots_of(index), scales_in(tile), lowering);
        else if (has_scales(index))
            scales_.decode(slots_of(index), has_nibbles(index) ? Nibbles::kOffset : 0,
                           has_nibbles(index) ? Nibbles::kDivisor : 1, scales_in(tile));
        if constexpr (kConverts) {
            const bool has_factors = ScaleCorrection<Format>::applies(slots_of(index));
            const float factor = has_factors ? scales_.take_factor(scales_in(tile)) : 1.0F;
            __syncwarp();
            dequantise_rows<Tile, kRows>(tile, first_row_, pool_of(index).dtype, has_scales(index),
                                         scales_in(tile));
            if (has_factors)
                scales_.leave_factor(factor, scales_in(tile));
            if (index % 2 == 0 && params_.rope.pairs)
                rotate_rows<Tile, kRows>(tile, first_row_, params_.rope,
                                         key_position(&params_.shape, &job_.item,
                                                      key_of(params_, job_.item, job_.inputs.source,
                                                             job_.item.keys, own_key(first_key))));
        }
    }

    DEVICE void close() const {
        key_address(params_, params_.cache.k, job_.item, bad_place_);
        __syncwarp();
    }

  private:
    static constexpr bool kConverts = Format::kPacked == 1;

    DEVICE bool shifts_rows() const {
        const cache_view &cache = params_.cache;
        return kMayGoByWords && (Traits::kConverts ? !rows_are_chunks(cache) : cache.by_words);
    }

    DEVICE const pool_view &pool_of(int index) const {
        return index % 2 ? params_.cache.v : params_.cache.k;
    }

    DEVICE const slot_scales &slots_of(int index) const {
        return index % 2 ? params_.cache.v_slots : params_.cache.k_slots;
    }

    DEVICE bool has_nibbles(int index) const {
        return kConverts ? pool_of(index).dtype == ATTN_U4X2 : Format::kPacked == 4;
    }

    DEVICE bool has_scales(int index) const {
        return has_nibbles(index) || has_token_scales(slots_of(index));
    }

    DEVICE uint32_t scales_in(uint32_t tile) const {
        return tile + Tile::kBytes + first_row_ * sizeof(row_scaling);
    }

    DEVICE int own_key(int first_key) const {
        return first_key + first_row_ + lane_index() % kRows;
    }

    DEVICE void look_up() {
        next_place_ = key_place(params_, job_.item, source_, keys_, own_key(next_key_));
        next_key_ += kKeys;
    }

    const run_params &params_;
    const Job &job_;
    /* The job's fields that every block needs: copies in registers, but at dim 256 or with 32
     * rows of 4-bit codes, where registers are short, references to shared memory. */
    static constexpr bool kIsCramped =
        Traits::kVDim == 256 || (Traits::kDecodeRows > 16 && Format::kPacked > 2);
    template <class T>
    using Held = std::conditional_t<kIsCramped, const T &, const T>;
    Held<kv_source> source_ = job_.inputs.source;
    Held<key_range> keys_ = job_.item.keys;
    const L2Policy policy_ = policy_of<Reuse::kNever>(params_, job_.item);
    const int first_row_;
    Held<int> head_;
    int next_key_;
    kv_place place_ = {}; /* the page and slot of this lane's row in the block being loaded */
    kv_place next_place_; /* the same in the next block */
    kv_place bad_place_ = {0, -1};
    ScaleQueue<kRows> scales_;
    ShiftedRows<Tile, kRows> shifted_;
};
