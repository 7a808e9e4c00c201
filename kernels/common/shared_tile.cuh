/* Rows of channels in shared memory, and copying them there from anywhere in global memory. */
#pragma once

#include "common/warp.cuh"

constexpr int kChunkBytes = 16;

DEVICE uint32_t shared_address(const void *pointer) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* Rows are cut into slabs of 128 bytes, and chunk c of row r lies at c ^ (r % 8) within its slab.
 * That is TMA's and wgmma's 128-byte swizzle, and it frees ldmatrix of bank conflicts. Rows of 64
 * bytes are swizzled in pairs. A tile starts on a multiple of 128 bytes, or for TMA and wgmma
 * 1,024. */
template <int kRows, int kRowBytes>
struct SharedTile {
    static constexpr int kBytes = kRows * kRowBytes;
    static constexpr int kLineBytes = kRowBytes < 128 ? kRowBytes : 128;
    static constexpr int kLineChunks = kLineBytes / kChunkBytes;
    static constexpr int kSlabs = kRowBytes / kLineBytes;
    static constexpr int kSlabBytes = kRows * kLineBytes;

    /* For a chunk of the first slab. */
    static DEVICE uint32_t offset(int row, int chunk) {
        return row * kLineBytes + (chunk ^ row / (8 / kLineChunks) % kLineChunks) * kChunkBytes;
    }

    /* The place `rows` (a multiple of 8) and `chunks` further on, if no carry joins `chunks` to the
     * chunk that `place` has. Unrolled loops then need a few XORs and otherwise constant offsets.
     */
    static DEVICE uint32_t moved(uint32_t place, int rows, int chunks) {
        return (place ^ chunks % kLineChunks * kChunkBytes) + chunks / kLineChunks * kSlabBytes +
               rows * kLineBytes;
    }
};

/* What the L2 cache should do with a copy. */
enum class Reuse {
    kLikely,
    kNever
};

/* Copies 16 bytes, or writes zeros and reads nothing. It is asynchronous from sm80 on. */
template <Reuse kReuse>
DEVICE void copy_chunk(uint32_t to, const char *from, bool read) {
#if __CUDA_ARCH__ >= 800
    if constexpr (kReuse == Reuse::kNever) {
        uint64_t policy;
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(to),
                     "l"(from), "r"(read ? 16 : 0), "l"(policy));
    } else {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                     "r"(read ? 16 : 0));
    }
#else
    const uint4 chunk = read ? __ldcg(reinterpret_cast<const uint4 *>(from)) : uint4{};
    *static_cast<uint4 *>(__cvta_shared_to_generic(to)) = chunk;
#endif
}

/* Ends a group of copies, which may be empty. */
DEVICE void copies_commit() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/* Waits until at most kPending of this warp's groups are still under way. */
template <int kPending>
DEVICE void copies_wait() {
#if __CUDA_ARCH__ >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
    __syncwarp();
}

/* A warp copies kCount rows to a tile, from row `first_row` (a multiple of 8) on. Several lanes
 * share a row, and address_of(row) gives each the same address, or NULL for a row of zeros.
 * Channels from `row_bytes` on become zeros too. */
template <class Tile, int kCount, Reuse kReuse, class Address>
DEVICE void copy_rows_at(uint32_t tile, int first_row, int row_bytes, Address address_of) {
    const int chunk = lane_index() % Tile::kLineChunks;
#pragma unroll
    for (int rows = 0; rows < kCount; rows += kWarp / Tile::kLineChunks) {
        const int row = rows + lane_index() / Tile::kLineChunks;
        const char *from = address_of(row);
        const uint32_t to = tile + (first_row + rows / 8 * 8) * Tile::kLineBytes +
                            Tile::offset(row - rows / 8 * 8, chunk);
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; slab++) {
            const int at = chunk * kChunkBytes + slab * Tile::kLineBytes;
            copy_chunk<kReuse>(to + slab * Tile::kSlabBytes, from + at, from && at < row_bytes);
        }
    }
}

/* The same where lane first_lane + i holds the address of row i. */
template <class Tile, int kCount, Reuse kReuse = Reuse::kLikely>
DEVICE void copy_rows(uint32_t tile, int first_row, const char *address, int first_lane,
                      int row_bytes) {
    copy_rows_at<Tile, kCount, kReuse>(tile, first_row, row_bytes, [&](int row) {
        return reinterpret_cast<const char *>(
            __shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(address), first_lane + row));
    });
}

/* The same for whole rows that are `stride` bytes apart, which needs no shuffle and no test. */
template <class Tile, int kCount, Reuse kReuse>
DEVICE void copy_run(uint32_t tile, int first_row, const char *first, int64_t stride) {
    copy_rows_at<Tile, kCount, kReuse>(tile, first_row, INT32_MAX, [&](int row) {
        const char *address = first + row * stride;
        __builtin_assume(address != nullptr);
        return address;
    });
}

/* Four 8 x 8 matrices of 16-bit elements. Lanes 8i to 8i + 7 give the rows of matrix i. */
DEVICE void load_matrices(uint32_t (&to)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row));
}

DEVICE void load_matrices_transposed(uint32_t (&to)[4], uint32_t row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(row));
}

/* 16 rows from `first_row` on and 16 channels from 16 * step on, as an MMA's A operand. */
template <class Tile>
DEVICE void load_operand(uint32_t (&to)[4], uint32_t tile, int first_row, int step) {
    const uint32_t place = tile + Tile::offset(first_row + lane_index() % 16, lane_index() / 16);
    load_matrices(to, Tile::moved(place, 0, 2 * step));
}

/* The reverse, from sm90 on. */
template <class Tile>
DEVICE void store_operand(const uint32_t (&from)[4], uint32_t tile, int first_row, int step) {
    const uint32_t place = tile + Tile::offset(first_row + lane_index() % 16, lane_index() / 16);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     Tile::moved(place, 0, 2 * step)),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3]));
}
