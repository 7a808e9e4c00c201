/* The two ways in which the QK warpgroup multiplies Q by a block of 8-bit keys. The whole warpgroup
 * makes one for each job, which brings Q into shared memory. `multiply` then gives each warp the
 * scores of its 16 rows, from first_row on, in the layout of softmax.cuh. */
#pragma once

#include "formats/query_range.cuh"
#include "mla/wgmma/codes/transposed.cuh"

namespace mla {

using BlockScores = float[kKeys / 2];

DEVICE void sync_qk_warps() {
    barrier_sync(kQkBarrier, kGroupWarps * kWarp);
}

/* For e4m3 queries and keys: S = Q K^T on the codes as they are. An fp8 wgmma keeps only about 14
 * bits of its running sum, so one large channel would cost all later ones their low bits. The
 * channels therefore go in pieces, which are added in fp32. */
class Fp8Product {
  public:
    DEVICE Fp8Product(const run_params &params, Shared &shared, const work_item &item, int,
                      int first_row)
        : queries_(shared_address(shared.queries)) {
        const Row own = query_row(params, item, first_row + lane_index() % 16);
        for_lane_chunks<QueryTile, 16>(
            queries_, first_row, [&](int row) { return own.of_lane(row); },
            [](uint32_t to, const Row &row, int at) { row.copy(to, at); });
        copies_commit();
        copies_wait<0>();
        fence_async_proxy();
        sync_qk_warps();
    }

    /* The first piece goes into `scores`, and registers allow two more at a time. */
    DEVICE void multiply(BlockScores &scores, uint32_t keys) const {
        fence_async_proxy(); /* for keys that came by cp.async */
        __syncwarp();
#pragma unroll
        for (int piece = 1; piece < kPieces; piece += 2) {
            BlockScores pieces[2];
            wgmma_fence();
            if (piece == 1)
                issue(scores, keys, 0);
            issue(pieces[0], keys, piece);
            issue(pieces[1], keys, piece + 1);
            wgmma_commit();
            wgmma_wait<0>();
            pin(scores);
            pin(pieces[0]);
            pin(pieces[1]);
#pragma unroll
            for (int i = 0; i < kKeys / 2; i++)
                scores[i] += pieces[0][i] + pieces[1][i];
            pin(scores);
        }
    }

  private:
    static constexpr int kSteps = kKeyDim / 32;
    static constexpr int kPieceSteps = 4;
    static constexpr int kPieces = (kSteps + kPieceSteps - 1) / kPieceSteps;
    static_assert(kPieces % 2 == 1, "see multiply");

    DEVICE void issue(BlockScores &sums, uint32_t keys, int piece) const {
#pragma unroll
        for (int i = 0; i < kPieceSteps; i++) {
            const int step = piece * kPieceSteps + i;
            const uint64_t a = Descriptor::of(queries_, 0).at(step_offset<QueryTile>(step));
            const uint64_t b = Descriptor::of(keys, 0).at(step_offset<StageTile>(step));
            if (i == 0)
                wgmma_qk_e4m3<false>(sums, a, b);
            else if (step < kSteps)
                wgmma_qk_e4m3<true>(sums, a, b);
        }
    }

    const uint32_t queries_;
};

/* For all other types: S^T = K Q^T in f16 (see transposed.cuh), which each warp computes for 16
 * keys, and which is turned back through shared memory.
 *
 * ldmatrix gives a lane four neighbouring codes of a key, which stand in A's columns 2i, 2i + 1,
 * 2i + 8 and 2i + 9. Each 16 channels of Q are stored in that order too. */
class DequantisingProduct {
  public:
    DEVICE DequantisingProduct(const run_params &params, Shared &shared, const work_item &item,
                               int rows, int first_row)
        : shared_(shared), rows_(rows), first_row_(first_row) {
#pragma unroll 1
        for (int first = 0; first < rows; first += 16)
            load_query(params, item, first + first_row / 4 + fresh_lane() / kRowLanes);
        fence_async_proxy();
        sync_qk_warps();
        if (kScalesQueries && first_row < rows)
            unscale_ = {true,
                        {shared.query_factors[first_row + lane_row(0)],
                         shared.query_factors[first_row + lane_row(1)]}};
    }

    DEVICE void multiply(BlockScores &scores, uint32_t keys) const {
        with_columns(rows_, [&](auto columns) { multiply_transposed<columns>(keys); });
        sync_qk_warps();
#pragma unroll
        for (int eight = 0; eight < kKeys / 8; eight++) {
            uint32_t words[4];
            load_operand<ScoreTile>(words, shared_address(shared_.scores), first_row_, eight);
#pragma unroll
            for (int i = 0; i < 4; i++) {
                scores[4 * eight + i] = __uint_as_float(words[i % 2 * 2 + i / 2]);
                if constexpr (kScalesQueries)
                    scores[4 * eight + i] *= unscale_.factor[fragment_half(i)];
            }
        }
    }

  private:
    static constexpr int kRowLanes = 8;
    static constexpr int kSlabs = kKeyDim / 64; /* of Q, in each of which a lane has 8 channels */

    /* Eight lanes load a row. */
    DEVICE void load_query(const run_params &params, const work_item &item, int index) const {
        const Row row = query_row(params, item, index);
        const int own = fresh_lane() % kRowLanes;
        uint32_t pairs[kSlabs][4];
        float factor = 1.0F;
        if (queries_are_fp8(params)) {
#pragma unroll
            for (int slab = 0; slab < kSlabs; slab++) {
                const uint2 codes = row.read<uint2>(64 * slab + 8 * own);
#pragma unroll
                for (int i = 0; i < 4; i++)
                    pairs[slab][i] = dequantised_queries(params, i / 2 ? codes.y : codes.x,
                                                         i % 2 * 2, i % 2 * 2 + 1);
            }
        } else {
#pragma unroll
            for (int slab = 0; slab < kSlabs; slab++) {
                const uint4 words = row.read<uint4>(2 * (64 * slab + 8 * own));
                memcpy(pairs[slab], &words, sizeof words);
            }
            if constexpr (kScalesQueries)
                factor = scale_to_f16<kRowLanes, 4 * kSlabs>(
                    [&](int i) -> uint32_t & { return pairs[i / 4][i % 4]; });
        }
        if (kScalesQueries && own == 0)
            shared_.query_factors[index] = factor;
#pragma unroll
        for (int odd = 0; odd < 2; odd++) {
            const uint32_t to = shared_address(shared_.queries) +
                                QueryTile::offset(index, own / 2 * 2 + odd) + own % 2 * 8;
#pragma unroll
            for (int slab = 0; slab < kSlabs; slab++)
                shared_at<uint2>(to + slab * QueryTile::kSlabBytes) = {pairs[slab][odd],
                                                                       pairs[slab][odd + 2]};
        }
    }

    /* Each 64 channels are dequantised while those before them are multiplied. */
    template <int kColumns>
    DEVICE void multiply_transposed(uint32_t keys) const {
        const Descriptor queries = Descriptor::of(shared_address(shared_.queries), 0);
        BlockScores sums;
        uint32_t codes[2][4];
        const auto load_codes = [&](int slab) {
#pragma unroll
            for (int i = 0; i < 2; i++)
                load_operand<StageTile>(codes[i], keys, first_row_, 2 * slab + i);
        };
        load_codes(0);
#pragma unroll
        for (int slab = 0; slab < kSlabs; slab++) {
            uint32_t operands[4][4];
#pragma unroll
            for (int i = 0; i < 16; i++)
                operands[i / 4][i % 4] =
                    dequantised_half(codes[i / 8][i / 4 % 2 * 2 + i % 2], i % 4 / 2);
            if (slab + 1 < kSlabs)
                load_codes(slab + 1);
            pin(operands);
            wgmma_fence();
#pragma unroll
            for (int step = 0; step < 4; step++) {
                const uint64_t b = queries.at(step_offset<QueryTile>(4 * slab + step));
                if (slab + step == 0)
                    wgmma_narrow<kColumns, false>(sums, operands[step], b);
                else
                    wgmma_narrow<kColumns, true>(sums, operands[step], b);
            }
            wgmma_commit();
            wgmma_wait<1>();
        }
        sync_qk_warps(); /* all have read the last block's scores */
        wgmma_wait<0>();
        pin(reinterpret_cast<float (&)[kColumns / 2]>(sums));
        store_transposed<kColumns>(sums);
    }

    /* In a row of the ScoreTile, each eight keys lie as a chunk of the even ones and a chunk of the
     * odd ones, which is the order in which ldmatrix deals them to an accumulator's lanes. */
    template <int kColumns>
    DEVICE void store_transposed(const BlockScores &sums) const {
        const int lane = fresh_lane();
        const int key = first_row_ + lane / 4;
        const uint32_t first =
            shared_address(shared_.scores) +
            ScoreTile::byte_offset(lane % 4 * 2, 4 * (key / 8 * 8 + key % 2 * 4 + key % 8 / 2));
#pragma unroll
        for (int i = 0; i < kColumns / 2; i++)
            shared_at<float>((first ^ i % 4 * kChunkBytes) +
                             fragment_column(i) * ScoreTile::kLineBytes) = sums[i];
    }

    Shared &shared_;
    const int rows_;
    const int first_row_; /* also the warp's first key of a block */
    Rescale unscale_ = {};
};

using ScoreProduct = std::conditional_t<kFp8Qk, Fp8Product, DequantisingProduct>;

} // namespace mla
