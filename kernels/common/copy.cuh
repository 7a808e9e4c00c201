/* Copying rows from anywhere in global memory to a SharedTile. */
#pragma once

#include "common/shared_tile.cuh"
#include "ptx/cp_async.cuh"

/* Divides kCount rows of a tile, from `first_row` on, among a warp's lanes. `first_row` is a
 * multiple of 8, unless kCount is 4. For each 16-byte chunk of this lane it calls copy(to, from,
 * at): `to` is the chunk's shared address, `from` is row_of(the row's index among the kCount), and
 * `at` the chunk's byte offset in the row. */
template <class Tile, int kCount, class RowOf, class Copy>
DEVICE void for_lane_chunks(uint32_t tile, int first_row, RowOf row_of, Copy copy) {
    const int chunk = lane_index() % Tile::kLineChunks;
#pragma unroll
    for (int rows = 0; rows < kCount; rows += kWarp / Tile::kLineChunks) {
        const int row = rows + lane_index() / Tile::kLineChunks;
        const auto from = row_of(row);
        const uint32_t to = kCount < 8 ? tile + Tile::offset(first_row + row, chunk)
                                       : tile + (first_row + rows / 8 * 8) * Tile::kLineBytes +
                                             Tile::offset(row - rows / 8 * 8, chunk);
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; slab++)
            copy(to + slab * Tile::kSlabBytes, from, chunk * kChunkBytes + slab * Tile::kLineBytes);
    }
}

DEVICE const char *lane_address(const char *own, int lane) {
    return reinterpret_cast<const char *>(
        __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(own), lane));
}

/* A warp copies kCount rows to a tile with cp.async. Lane first_lane + i holds the address of row
 * i, or NULL for a row of zeros. Bytes from `row_bytes` on become zeros too. */
template <class Tile, int kCount, class Policy = NoPolicy>
DEVICE void copy_rows(uint32_t tile, int first_row, const char *address, int first_lane,
                      int row_bytes, Policy policy = {}) {
    for_lane_chunks<Tile, kCount>(
        tile, first_row, [&](int row) { return lane_address(address, first_lane + row); },
        [&](uint32_t to, const char *from, int at) {
            copy_chunk(to, from + at, from && at < row_bytes, policy);
        });
}

/* If `wanted`, a warp copies kCount rows that lie `stride` bytes apart. It has no branch, so its
 * address arithmetic can fill the gaps between the MMAs around it. */
template <class Tile, int kCount, class Policy>
DEVICE void copy_run(bool wanted, uint32_t tile, int first_row, const char *first, int64_t stride,
                     int row_bytes, Policy policy) {
    for_lane_chunks<Tile, kCount>(
        tile, first_row, [&](int row) { return first + static_cast<uint32_t>(row) * stride; },
        [&](uint32_t to, const char *from, int at) {
            copy_chunk(to, from + at, at < row_bytes, policy, wanted);
        });
}
