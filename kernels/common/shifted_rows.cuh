/* Loading rows that start and end on any multiple of 4 bytes, as at dim 72, or where each has its
 * scale beside it. Copies of 4 or 8 bytes would pass through the L1 cache, which holds too few to
 * keep memory busy. So a warp copies the aligned chunks that cover each row, and a lane then shifts
 * the row into place. A row's last few bytes land in a spare chunk. */
#pragma once

#include "common/copy.cuh"

template <class Tile, int kRows>
class ShiftedRows {
  public:
    static constexpr int kSpareBytes = kRows * kChunkBytes;

    /* As copy_rows. `spares` is the shared address of the spare chunks. */
    DEVICE void copy(uint32_t tile, uint32_t spares, const char *own, int row_bytes) {
        const auto copy_part = [&](uint32_t to, const char *row, int at) {
            const int skipped = reinterpret_cast<uintptr_t>(row) % kChunkBytes;
            const int left = row ? skipped + row_bytes - at : 0;
            copy_part_of_chunk(to, row - skipped + at, max(0, min(left, kChunkBytes)));
        };
        for_lane_chunks<Tile, kRows>(
            tile, 0, [&](int row) { return lane_address(own, row); }, copy_part);
        if (lane_index() < kRows)
            copy_part(spares + lane_index() * kChunkBytes, own, Tile::kChunks * kChunkBytes);
        shifts_ |= reinterpret_cast<uintptr_t>(own) / 4 % 4 << pending_;
        pending_ += 2;
    }

    /* Shifts the rows of the oldest copy, for which each lane must have waited. */
    DEVICE void shift(uint32_t tile, uint32_t spares) {
        const bool by_one = shifts_ & 1, by_two = shifts_ & 2;
        shifts_ >>= 2;
        pending_ -= 2;
        __syncwarp();
        if (lane_index() >= kRows)
            return;
        const auto chunk = [&](int index) -> uint4 & {
            return shared_at<uint4>(
                index < Tile::kChunks ? tile + Tile::byte_offset(lane_index(), index * kChunkBytes)
                                      : spares + lane_index() * kChunkBytes);
        };
        uint4 now = chunk(0), next = chunk(1);
#pragma unroll
        for (int index = 0; index < Tile::kChunks; index++) {
            const uint4 later = index + 2 <= Tile::kChunks ? chunk(index + 2) : next;
            const uint32_t words[] = {by_two ? now.z : now.x, by_two ? now.w : now.y,
                                      by_two ? next.x : now.z, by_two ? next.y : now.w,
                                      by_two ? next.z : next.x};
            chunk(index) = by_one ? uint4{words[1], words[2], words[3], words[4]}
                                  : uint4{words[0], words[1], words[2], words[3]};
            now = next;
            next = later;
        }
    }

  private:
    uint32_t shifts_ = 0; /* two bits for each pending copy: the words before this lane's row */
    int pending_ = 0;
};
