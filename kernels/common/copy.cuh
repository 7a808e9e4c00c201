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

/* Copies 8 rows of a tile that lie `stride` bytes apart, kBytes to a lane. `top` is the shared
 * address of the first, whose index is a multiple of 8. */
template <class Tile, int kBytes>
DEVICE void copy_eight_rows(uint32_t top, const char *first, int64_t stride, int row_bytes) {
    constexpr int kLanes = Tile::kLineBytes / kBytes; /* to a line */
    const int at = lane_index() % kLanes * kBytes;
    first += lane_index() / kLanes * stride + at;
#pragma unroll
    for (int rows = 0; rows < 8; rows += kWarp / kLanes, first += kWarp / kLanes * stride) {
#pragma unroll
        for (int line = 0; line < Tile::kSlabs * Tile::kLineBytes; line += Tile::kLineBytes)
            copy_small<kBytes>(top + Tile::byte_offset(rows + lane_index() / kLanes, line + at),
                               first + line, line + at < row_bytes);
    }
}

/* copy_rows for rows that start on any multiple of 4 bytes. Mostly each eight of them lie `stride`
 * bytes apart, and then one address serves them all. */
template <class Tile, int kCount>
DEVICE void copy_rows_by_words(uint32_t tile, const char *address, int64_t stride, int row_bytes) {
    const char *first = lane_address(address, lane_index() & -8);
    const bool in_runs = __all_sync(kAllLanes, first && address == first + lane_index() % 8 * stride);
    const bool by_eight_bytes = __all_sync(kAllLanes, reinterpret_cast<uintptr_t>(address) % 8 == 0);
#pragma unroll 1
    for (int row = 0; in_runs && row < kCount; row += 8) {
        const uint32_t top = tile + row * Tile::kLineBytes;
        if (by_eight_bytes)
            copy_eight_rows<Tile, 8>(top, lane_address(address, row), stride, row_bytes);
        else
            copy_eight_rows<Tile, 4>(top, lane_address(address, row), stride, row_bytes);
    }
#pragma unroll 1
    for (int row = 0; !in_runs && row < kCount; row++) {
        const char *from = lane_address(address, row);
        for (int at = 4 * lane_index(); at < Tile::kChunks * kChunkBytes; at += 4 * kWarp)
            copy_small<4>(tile + Tile::byte_offset(row, at), from + at, from && at < row_bytes);
        __syncwarp();
    }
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
