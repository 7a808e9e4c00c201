/* The dequantiser warps, which convert tiles of 8-bit or e2m1 codes to 16 bits in place. Warp w
 * takes the rows w, w + 4, w + 8 and so on. Every eighth row is swizzled alike, so a lane then
 * needs only one address to read from and one to write to, and constant offsets. */
#pragma once

#include "formats/codes.cuh"
#include "prefill/wgmma/pipeline.cuh"

namespace prefill {

static_assert(!kDequantises || Traits::kQkDim == Traits::kVDim, "one layout serves every tile");

/* One warp's part in converting a tile that has landed. */
class TileDequantiser {
  public:
    DEVICE explicit TileDequantiser(int warp)
        : row_(warp + kDequantisers * (lane_index() / kLanes)), chunk_(lane_index() % kLanes) {}

    /* The results overwrite the codes of the same rows, so the warp reads those first. */
    template <class Tile, class Landing, attn_dtype kType, class Pipe, class At>
    DEVICE void convert(char *tile, Pipe &pipe, At at) const {
        constexpr int kPieces = 4;
        constexpr int kRowsAtOnce = kPieces / Landing::kSlabs * kPitch;
        constexpr int kRows = Tile::kSlabBytes / Tile::kLineBytes;
        static_assert(!kDequantises || kRows % kRowsAtOnce == 0, "whole batches of pieces");
        const char *from =
            tile + Tile::kBytes - Landing::kBytes + Landing::byte_offset(row_, 8 * chunk_);
        char *to = tile + Tile::byte_offset(row_, kChunkBytes * chunk_);
        pipe.landed(at).wait(at.parity());
#pragma unroll
        for (int first = 0; first < kRows; first += kRowsAtOnce) {
            const auto offset = [&](int piece, int slabs) {
                return (first + piece / Landing::kSlabs * kPitch) * Tile::kLineBytes +
                       piece % Landing::kSlabs * slabs * Tile::kSlabBytes;
            };
            uint2 codes[kPieces];
#pragma unroll
            for (int i = 0; i < kPieces; i++)
                codes[i] = *reinterpret_cast<const uint2 *>(from + offset(i, 1));
            __syncwarp();
#pragma unroll
            for (int i = 0; i < kPieces; i++)
                *reinterpret_cast<uint4 *>(to + offset(i, 2)) = {
                    pair<kType>(codes[i].x, 0), pair<kType>(codes[i].x, 1),
                    pair<kType>(codes[i].y, 0), pair<kType>(codes[i].y, 1)};
        }
        fence_async_proxy();
        __syncwarp();
        pipe.full[at.stage()].arrive();
    }

    /* The same for e2m1, where the two words of a lane share a scale. */
    DEVICE void convert_groups(char *tile, const slot_scales &slots, BlockPipe &pipe,
                               Cursor<kStages> at) const {
        pipe.landed(at).wait(at.parity());
        if (!kBf16 || slots.dtype == ATTN_E4M3)
            scale_rows<ATTN_E4M3>(shared_address(tile), slots.group_shift);
        else
            scale_rows<ATTN_E8M0>(shared_address(tile), slots.group_shift);
        fence_async_proxy();
        __syncwarp();
        pipe.full[at.stage()].arrive();
    }

  private:
    /* A piece is what the warp converts at once: 8 bytes of codes in each lane, and at most 128
     * codes in each row. Pieces lie kPitch rows apart. */
    static constexpr int kLanes = std::min(Traits::kVDim, 128) / 8 / kLandingCodes; /* to a row */
    static constexpr int kPitch = kDequantisers * kWarp / kLanes;

    /* Codes 2i and 2i + 1 of a word, as a pair of kType. */
    template <attn_dtype kType>
    static DEVICE uint32_t pair(uint32_t codes, int i) {
        constexpr attn_dtype kFormat =
            kDequantises && !kScalesByGroup ? Traits::kKvDtype : ATTN_E4M3;
        return Codes<kFormat, kType>::dequantised(codes, 2 * i, 2 * i + 1);
    }

    /* Lanes that would meet in a bank take their two words in opposite orders. */
    template <attn_dtype kScale>
    DEVICE void scale_rows(uint32_t tile, int group_shift) const {
        constexpr int kPieces = 2;
        constexpr int kRowPieces = (Traits::kVDim + 127) / 128;
        constexpr int kBytesAtOnce = kPieces / kRowPieces * kPitch * KeyTile::kLineBytes;
        const int word = 2 * chunk_ + (chunk_ / 4 + row_ / 8) % 2;
        const uint32_t codes_at =
            KeyTile::kBytes - KeyLanding::kBytes + KeyLanding::byte_offset(row_, 4 * word);
        const uint32_t scale_at = KeyTile::offset(row_, 0) + (16 * chunk_ >> group_shift);
        const uint32_t to = KeyTile::byte_offset(row_, kChunkBytes * word);
#pragma unroll 1
        for (const uint32_t end = tile + KeyTile::kSlabBytes; tile < end; tile += kBytesAtOnce) {
            const auto rows = [&](int i) {
                return tile + i / kRowPieces * kPitch * KeyTile::kLineBytes;
            };
            uint32_t codes[kPieces][2], scales[kPieces];
#pragma unroll
            for (int i = 0; i < kPieces; i++) {
#pragma unroll
                for (int j = 0; j < 2; j++)
                    codes[i][j] =
                        shared_at<uint32_t>(rows(i) + (codes_at ^ i % kRowPieces * 64 ^ 4 * j));
                scales[i] =
                    shared_at<uint8_t>(rows(i) + scale_at + (i % kRowPieces * 128 >> group_shift));
            }
            __syncwarp();
#pragma unroll
            for (int i = 0; i < kPieces; i++) {
#pragma unroll
                for (int j = 0; j < 2; j++)
                    shared_at<uint4>(rows(i) + (to ^ kChunkBytes * j) +
                                     i % kRowPieces * 2 * KeyTile::kSlabBytes) =
                        scaled_e2m1(codes[i][j], kScale, scales[i]);
            }
        }
    }

    const int row_;   /* the lane's first */
    const int chunk_; /* the lane's place in its row */
};

/* The warp's loop in the pipeline. */
class Dequantiser {
  public:
    DEVICE Dequantiser(const run_params &params, Buffers &buffers, Signals &signals, int warp)
        : params_(params), buffers_(buffers), signals_(signals), tiles_(warp) {}

    DEVICE void run() {
        Cursor<kStages> at;
        for (uint32_t count = 0;; count++) {
            const int blocks = uniform(signals_.jobs.await(count).blocks);
            if (blocks == 0)
                return;
            if constexpr (kConvertsQueries)
                tiles_.convert<QueryTile, QueryLanding, Traits::kQkType>(
                    buffers_.queries, signals_.queries, Cursor<1>{count % 2 * 8});
            for (int left = blocks; left > 0; left--, at = at.next()) {
                if constexpr (kScalesByGroup) {
                    tiles_.convert_groups(buffers_.keys[at.stage()], params_.cache.k_slots,
                                          signals_.keys, at);
                    tiles_.convert_groups(buffers_.values[at.stage()], params_.cache.v_slots,
                                          signals_.values, at);
                } else {
                    if constexpr (kConvertsKeys)
                        tiles_.convert<KeyTile, KeyLanding, Traits::kQkType>(
                            buffers_.keys[at.stage()], signals_.keys, at);
                    tiles_.convert<ValueTile, ValueLanding, Traits::kPvType>(
                        buffers_.values[at.stage()], signals_.values, at);
                }
            }
        }
    }

  private:
    const run_params &params_;
    Buffers &buffers_;
    Signals &signals_;
    const TileDequantiser tiles_;
};

} // namespace prefill
