/* QK and PV on mma.sync, for one warp: kBlocks blocks of 16 rows against a tile of keys or values
 * in shared memory. A quantised tile is dequantised in registers. */
#pragma once

#include "common/shared_tile.cuh"
#include "formats/group_scales.cuh"
#include "ptx/mma.cuh"

/* The loops on mma.sync pass K and V through the same slots of shared memory, so a slot's rows have
 * the QK dim, rounded up to a power of two. */
constexpr int kSlotDim = Traits::kQkDim <= 64 ? 64 : Traits::kQkDim <= 128 ? 128 : 256;

/* The first kDim channels of each row of a tile, so that a product skips the rest of the slot. */
template <class Tile, class Format, int kDim>
struct LeadingChannels : Tile {
    static constexpr int kChunks = kDim / 8 / Format::kPacked;
    static_assert(kChunks <= Tile::kChunks && kChunks % 2 == 0, "products read two chunks at once");
};

/* S = Q K^T. query(operand, block, step) must give the A operand for channels [16 * step, 16 * step
 * + 16) of a block of rows. For quantised keys, whose channels come out reordered, it gives pairs 2
 * * step and 2 * step + 1 of the lane's QueryChannels instead. */
template <class Tile, class Format = Codes<>, int kBlocks, int kCount, class Query,
          class Scales = NoGroupScales>
DEVICE void mma_qk(float (&scores)[kBlocks][kCount], uint32_t tile, Query query,
                   Scales scales = Scales()) {
    constexpr int kPacked = Format::kPacked; /* also the MMA steps that two chunks of a key feed */
    const int lane = lane_index();
    const uint32_t place = tile + Tile::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kBlocks * kCount; i++)
        scores[i / kCount][i % kCount] = 0.0F;
#pragma unroll
    for (int load = 0; load < Tile::kChunks / 2; load++) {
        uint32_t q[kBlocks][kPacked][4];
#pragma unroll
        for (int i = 0; i < kBlocks * kPacked; i++)
            query(q[i / kPacked][i % kPacked], i / kPacked, load * kPacked + i % kPacked);
#pragma unroll
        for (int keys = 0; keys < 2 * kCount; keys += 16) {
            uint32_t k[4]; /* two chunks of 8 keys, then the same chunks of the next 8 keys */
            load_matrices(k, Tile::moved(place, keys, 2 * load));
#pragma unroll
            for (int step = 0; step < kPacked; step++) {
#pragma unroll
                for (int eight = 0; eight < 2; eight++) {
                    const auto pair = [&](int i) {
                        return Scales::template pair<Format>(
                            k[2 * eight + i / kPacked], i % kPacked,
                            scales.of_keys(keys + 8 * eight, 2 * load + i / kPacked));
                    };
                    const uint32_t b0 = pair(2 * step);
                    const uint32_t b1 = pair(2 * step + 1);
#pragma unroll
                    for (int block = 0; block < kBlocks; block++)
                        mma<kOperandType>(&scores[block][keys / 2 + 4 * eight], q[block][step], b0,
                                          b1);
                }
            }
        }
    }
}

/* O += P V. Quantised values leave the channels of O reordered: see `accumulator_index`. */
template <class Tile, class Format = Codes<>, int kBlocks, int kCount, int kSteps,
          class Scales = NoGroupScales>
DEVICE void mma_pv(float (&out)[kBlocks][kCount], uint32_t tile,
                   const uint32_t (&probs)[kBlocks][kSteps][4], Scales scales = Scales()) {
    constexpr int kPacked = Format::kPacked;
    const uint32_t place = tile + Tile::offset(lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
#pragma unroll
        for (int chunks = 0; chunks < Tile::kChunks; chunks += 2) {
            uint32_t v[4]; /* one chunk of 16 keys, then the next chunk of the same keys */
            load_matrices_transposed(v, Tile::moved(place, 16 * step, chunks));
#pragma unroll
            for (int i = 0; i < 2 * kPacked; i++) {
                const auto pair = [&](int eight) {
                    return Scales::template pair<Format>(
                        v[i / kPacked * 2 + eight], i % kPacked,
                        scales.of_values(16 * step + 8 * eight, chunks + i / kPacked));
                };
                const uint32_t early = pair(0);
                const uint32_t late = pair(1);
#pragma unroll
                for (int block = 0; block < kBlocks; block++)
                    mma<kOperandType>(&out[block][4 * (chunks * kPacked + i)], probs[block][step],
                                      early, late);
            }
        }
    }
}
