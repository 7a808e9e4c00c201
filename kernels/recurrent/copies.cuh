/* A warp's copies of a chunk's rows between a tensor and a tile. */
#pragma once

#include "ptx/cp_async.cuh"
#include "recurrent/stage.cuh"

/* A chunk's rows in a tensor of 16-bit numbers. */
struct chunk_rows {
    char *first;
    int64_t stride;
    int32_t channels;
    uint32_t slabs; /* a bit for each of the tile's that is used */

    /* Other tokens and channels become zeros, so nothing of another request is ever multiplied. */
    template <class Tile>
    DEVICE void start_loading(Tile &tile, int first_row, int32_t tokens, uint32_t lane) const {
        for_each_piece(tile, first_row, tokens, lane,
                       [&](uint32_t place, const char *from, int slab, bool exists) {
                           copy_chunk(place, from, exists, NoPolicy{}, slabs >> slab & 1);
                       });
    }

    template <class Tile>
    DEVICE void store(const Tile &tile, int32_t tokens, uint32_t lane) const {
        uint4 pieces[kPieces]; /* all are read before the first is waited for */
        int read = 0, written = 0;
        for_each_piece(tile, 0, tokens, lane, [&](uint32_t place, char *, int, bool exists) {
            pieces[read++] = exists ? shared_at<uint4>(place) : uint4{};
        });
        for_each_piece(tile, 0, tokens, lane, [&](uint32_t, char *to, int, bool exists) {
            const uint4 piece = pieces[written++];
            if (exists)
                *reinterpret_cast<uint4 *>(to) = piece;
        });
    }

    /* Asks L2 for the first of the rows, of which two lanes take a line each. */
    DEVICE void prefetch_first(uint32_t lane) const {
        const int slab = lane % kSlabs;
        if (slabs >> slab & 1 && slab * kCacheLineBytes < 2 * channels)
            prefetch_line(first + slab * kCacheLineBytes);
    }

  private:
    static constexpr int kPieces = CHUNK_TOKENS * CHUNK_QK_DIM * 2 / kChunkBytes / kWarp;

    /* Calls use(place in the tile, address in the tensor, slab, whether the tensor has it) for each
     * of the lane's pieces of 16 bytes. */
    template <class Tile, class Use>
    DEVICE void for_each_piece(const Tile &tile, int first_row, int32_t tokens, uint32_t lane,
                               Use use) const {
        using Layout = typename Tile::Layout;
        constexpr int kRowsAtOnce = kWarp / Layout::kLineChunks;
        const int chunk = lane % Layout::kLineChunks;
        const int own = lane / Layout::kLineChunks;
        char *row = first + own * stride + chunk * kChunkBytes;
#pragma unroll
        for (int t = 0; t < CHUNK_TOKENS; t += kRowsAtOnce, row += kRowsAtOnce * stride) {
            const uint32_t place = shared_address(&tile) + Layout::offset(own + t % 8, chunk);
#pragma unroll
            for (int slab = 0; slab < kSlabs; slab++) {
                const int chunks = slab * Layout::kLineChunks;
                use(Layout::moved(place, first_row + t / 8 * 8, chunks), row + chunks * kChunkBytes,
                    slab, own + t < tokens && 8 * (chunks + chunk) < channels);
            }
        }
    }
};
