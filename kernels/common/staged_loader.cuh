/* The loader of kv_loader.cuh's kind that passes rows through registers. */
#pragma once

#include "common/job.cuh"
#include "formats/convert.cuh"
#include "formats/group_scales.cuh"
#include "ptx/opaque.cuh"

/* Stages rows in registers: `load` starts ordinary loads, and `finish` stores what they brought,
 * dequantised from `Format`. That overlaps loads with MMAs on sm75, which has no cp.async. It also
 * lets prefill dequantise a code once, and not in every warp that multiplies by it.
 *
 * One load of K and one of V may be under way, and neither touches its tile before `finish`. Those
 * are too few bytes to keep memory busy, so rows that no other block reads (Reuse::kNever) are also
 * prefetched into the L2 cache, a block ahead. */
template <class Tile, int kKeys, int kRows, Reuse kReuse, class Format = Codes<>>
class StagedLoader {
  public:
    static constexpr int kSlotBytes = Tile::kBytes;

    DEVICE StagedLoader(const run_params &params, const Job &job, int first_key, int first_row)
        : params_(params), job_(job), first_row_(first_row), next_key_(first_key) {
        if constexpr (kPrefetches)
            later_place_ = next_place();
        look_up();
    }

    DEVICE void load(int index, uint32_t tile) {
        begin(index, tile);
        end(index, tile);
    }

    DEVICE void begin(int index, uint32_t) {
        const cache_view &cache = params_.cache;
        const char *own = value_address_;
        if (index % 2 == 0) {
            const bool live = place_.slot >= 0 && page_is_valid(params_, job_.item, place_.page);
            const auto row_in = [&](const pool_view &pool) {
                const char *row = pool_at(&pool, place_.page, place_.slot, job_.item.head);
                return live ? row : nullptr;
            };
            own = row_in(cache.k);
            value_address_ = row_in(cache.v);
            if constexpr (kScalesByGroup)
                scales_place_ = place_;
        }
        if constexpr (kScalesByGroup)
            return begin_groups(index, own);
        const int row_bytes = (index % 2 ? cache.v : cache.k).row_bytes;
        uint4 *chunk = chunks_[index % 2];
        for_lane_chunks<Tile, kRows>(
            0, 0, [&](int row) { return lane_address(own, row); },
            [&](uint32_t, const char *from, uint32_t in_tile) {
                const int at = in_tile / Format::kPacked;
                load_or_zero<kChunkBytes / Format::kPacked>(*chunk++, from + at,
                                                            (from != nullptr) & (at < row_bytes));
            });
    }

    DEVICE void end(int index, uint32_t) {
        if (index % 2 == 0)
            look_up();
    }

    DEVICE void finish(int index, uint32_t tile, int) const {
        const uint4 *chunk = chunks_[index % 2];
        /* Opaque, or the addresses would be hoisted into registers. */
        const int first_row = opaque(first_row_);
        for_lane_chunks<Tile, kRows>(
            tile, first_row, [](int row) { return row; },
            [&](uint32_t to, int, int) {
                if constexpr (Format::kPacked == 1)
                    shared_at<uint4>(to) = *chunk;
                else if constexpr (kScalesByGroup)
                    shared_at<uint4>(to) = scaled_e2m1(chunk->x, slots_of(index).dtype, chunk->y);
                else
                    shared_at<uint4>(to) = dequantised<Format>(*chunk);
                chunk++;
            });
    }

    DEVICE void close() const {}

  private:
    static constexpr bool kPrefetches = kReuse == Reuse::kNever;

    DEVICE const slot_scales &slots_of(int index) const {
        return index % 2 ? params_.cache.v_slots : params_.cache.k_slots;
    }

    /* A chunk's codes take its first word, and the byte of their scale goes in the second. */
    DEVICE void begin_groups(int index, const char *own) {
        const slot_scales &slots = slots_of(index);
        const int dim = (index % 2 ? params_.cache.v : params_.cache.k).dim;
        const char *scales =
            slot_at(&slots.scales, scales_place_.page, scales_place_.slot, job_.item.head);
        uint4 *chunk = chunks_[index % 2];
        for_lane_chunks<Tile, kRows>(
            0, 0,
            [&](int row) { return SplitRow{lane_address(own, row), lane_address(scales, row)}; },
            [&](uint32_t, SplitRow row, uint32_t in_tile) {
                const int channel = in_tile / 2;
                const bool read = (row.front != nullptr) & (channel < dim);
                uint4 scale;
                load_or_zero<4>(*chunk, row.front + channel / 2, read);
                load_or_zero<1>(scale, row.tail + (channel >> slots.group_shift), read);
                chunk++->y = scale.x;
            });
    }

    DEVICE kv_place next_place() {
        const int key = next_key_ + first_row_ + lane_index() % kRows;
        next_key_ += kKeys;
        return key_place(params_, job_.item, job_.inputs.source, job_.item.keys, key);
    }

    DEVICE void look_up() {
        if constexpr (kPrefetches) {
            place_ = later_place_;
            if (place_.slot >= 0 && kv_page_is_valid(&params_.cache, place_.page, 0, nullptr)) {
                prefetch_row(params_.cache.k);
                prefetch_row(params_.cache.v);
            }
            later_place_ = next_place();
        } else {
            place_ = next_place();
        }
    }

    /* The lanes that share a row take its lines in turn. */
    DEVICE void prefetch_row(const pool_view &pool) const {
        const char *row = pool_at(&pool, place_.page, place_.slot, job_.item.head);
#pragma unroll
        for (int line = 0; line < Tile::kSlabs; line += kWarp / kRows) {
            const int at = (line + lane_index() / kRows) * kCacheLineBytes;
            if (at < pool.row_bytes)
                prefetch_line(row + at);
        }
    }

    const run_params &params_;
    const Job &job_;
    const int first_row_;
    int next_key_;
    kv_place place_;             /* the page and slot of this lane's row in the next load of K */
    kv_place later_place_ = {};  /* the same in the load after that, if kPrefetches */
    kv_place scales_place_ = {}; /* the same in the block being loaded, if kScalesByGroup */
    const char *value_address_ = nullptr;            /* this lane's row in the next load of V */
    uint4 chunks_[2][kRows * Tile::kChunks / kWarp]; /* this lane's, of K and of V */
};
