/* A decode warp's queries, from global memory to the A operands of QK. */
#pragma once

#include <algorithm>

#include "common/copy.cuh"
#include "common/mma_products.cuh"
#include "common/rows.cuh"
#include "formats/query_range.cuh"

namespace decode {

constexpr int kSteps = Traits::kQkDim / 16;
constexpr int kMostBlocks = Traits::kDecodeRows / 16; /* of rows, each that of one MMA */

static_assert(kMostBlocks == 1 || kMostBlocks == 2, "registers hold no more rows of output");

/* Loaded straight into operands, Q takes the L1 cache a cycle for every 16 to 64 bytes, in each
 * warp and ahead of the first keys: a microsecond for 16 rows. So where shared memory has room,
 * whole rows come by cp.async. */
constexpr bool kStagesQueries = kHasPdl && !Traits::kConverts;

using QueryTile = SharedTile<16, 2 * kSlotDim>;

/* kBlocks blocks of rows, in the channel order that suits keys of kPacked codes to 16 bits. They
 * may use kRoom bytes of shared memory. The whole warp calls each function, in their order here. */
template <int kPacked, int kBlocks, int kRoom>
class Queries {
  public:
    uint32_t held[kBlocks][kSteps][4];

    DEVICE explicit Queries(uint32_t room) : room_(room) {}

    /* Its copies join the next group. A converting kernel has put Q in a QueryTile at `converted`.
     */
    DEVICE void begin(const run_params &params, const work_item &item, uint32_t converted) {
        if constexpr (kStagesQueries) {
            const char *own = query_address(params, item, lane_index());
#pragma unroll
            for (int block = 0; block < kBlocks; block++)
                copy_rows<Staged, 16>(tile(block), 0, own, 16 * block,
                                      kQueryBytes * params.cache.k.dim, ThroughL1{});
        } else if constexpr (Traits::kConverts) {
            read_tile<QueryTile, kOperandType>(0, converted);
            __syncwarp();
        } else {
            read_global(params, item);
        }
    }

    /* kPending groups of copies have followed that one. */
    template <int kPending>
    DEVICE void finish() {
        if constexpr (kStagesQueries) {
            warp_copies_wait<kPending>();
#pragma unroll
            for (int block = 0; block < kBlocks; block++) {
#pragma unroll
                for (int step = 0; kStagedAsOperands && step < kSteps; step++)
                    if (block * kSteps + step >= kParked)
                        load_operand<Staged>(held[block][step], tile(block), 0, step);
                if constexpr (!kStagedAsOperands)
                    read_tile<Staged, Traits::kQDtype>(block, tile(block));
            }
            __syncwarp();
        }
    }

    /* If kScalesQueries, converts a block to f16. The result is to be applied to all its scores. */
    DEVICE Rescale convert(int block) {
        Rescale unscale = {kScalesQueries};
#pragma unroll
        for (int half = 0; kScalesQueries && half < 2; half++)
            unscale.factor[half] = scale_to_f16<4, 2 * kSteps>(
                [&](int i) -> uint32_t & { return held[block][i / 2][i % 2 * 2 + half]; });
        return unscale;
    }

    /* Moves the operands for which the main loop has no registers to shared memory. */
    DEVICE void park() const {
#pragma unroll
        for (int i = 0; !kStagedAsOperands && i < kParked; i++)
            parked(i) = operand(i);
    }

    DEVICE void get(uint32_t (&to)[4], int block, int step) const {
        const int i = block * kSteps + step;
        if (kStagedAsOperands && i < kParked)
            return load_operand<Staged>(to, tile(block), 0, step);
        const uint4 from = i < kParked ? parked(i) : operand(i);
        memcpy(to, &from, sizeof to);
    }

  private:
    using Run = QueryChannels<kPacked>;
    static constexpr int kQueryBytes = kBytesOf<Traits::kQDtype>;
    using Staged = SharedTile<16, kQueryBytes * kSlotDim>;
    static constexpr bool kStagedAsOperands = kStagesQueries && kPacked == 1;
    static constexpr int kOperandBytes = kWarp * sizeof(uint4);
    static constexpr bool kIsCramped =
        Traits::kQkDim == 256 || (kBlocks > 1 && Traits::kQkDim > 64);
    static constexpr int kParked =
        kIsCramped ? std::min(kBlocks * kSteps, kRoom / kOperandBytes) : 0;

    static_assert(kStagesQueries ? kBlocks * Staged::kBytes <= kRoom : kBlocks == 1, "no room");

    DEVICE uint32_t tile(int block) const {
        return room_ + block * Staged::kBytes;
    }

    DEVICE uint4 &parked(int i) const {
        return shared_at<uint4>(room_ + i * kOperandBytes + lane_index() * sizeof(uint4));
    }

    DEVICE uint4 operand(int i) const {
        const uint32_t (&words)[4] = held[i / kSteps][i % kSteps];
        return {words[0], words[1], words[2], words[3]};
    }

    /* Takes run_at(chunk) for the lane's row `half`, which is its run of that chunk of a key. */
    template <class RunAt>
    DEVICE void read_row(int block, int half, RunAt run_at) {
#pragma unroll
        for (int chunk = 0; chunk < Traits::kQkDim / 8 / kPacked; chunk++) {
            const Run run = run_at(chunk);
#pragma unroll
            for (int i = chunk * kPacked; i < (chunk + 1) * kPacked; i++)
                held[block][i / 2][half + i % 2 * 2] = run.pair(i % kPacked);
        }
    }

    template <class Tile, attn_dtype kStored>
    DEVICE void read_tile(int block, uint32_t from) {
        constexpr int kRunBytes = 2 * kPacked * kBytesOf<kStored>;
#pragma unroll
        for (int half = 0; half < 2; half++)
            read_row(block, half, [&](int chunk) {
                const int at = (4 * chunk + lane_index() % 4) * kRunBytes;
                return Run::template load<kStored>(
                    &shared_at<char>(from + Tile::byte_offset(lane_row(half), at)), 0);
            });
    }

    DEVICE void read_global(const run_params &params, const work_item &item) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const char *row = query_address(params, item, lane_row(half));
            const int dim = row ? params.cache.k.dim : 0;
            read_row(0, half, [&](int chunk) {
                Run run = {};
                if (8 * kPacked * chunk < dim)
                    run = Run::template load<Traits::kQDtype>(row, 4 * chunk + lane_index() % 4);
                return run;
            });
        }
    }

    const uint32_t room_;
};

} // namespace decode
