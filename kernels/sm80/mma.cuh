/* Attention's two products on mma.sync, for one warp: kBlocks blocks of 16 rows against a tile of
 * keys or values in shared memory. An e4m3 tile is widened in registers, exactly. */
#pragma once

#include "common/shared_tile.cuh"
#include "common/traits.cuh"

/* sums[at..at + 3] += a (16 x 16) times b (16 x 8). */
template <int kCount>
DEVICE void mma(float (&sums)[kCount], int at, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32." MMA_TYPE "." MMA_TYPE ".f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#else
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
#endif
        : "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

/* Bytes kFirst and kFirst + 2 of `codes` as two values of the query's type, too small by the
 * difference in exponent bias: see Traits::kFp8Gain. Each byte is extended by its sign, and its
 * exponent and mantissa move to the low end of the wider exponent, which suits subnormals too. The
 * NaN code becomes 480. */
template <int kFirst>
DEVICE uint32_t widen(uint32_t codes) {
    constexpr int kShift = Traits::kQDtype == ATTN_BF16 ? 4 : 7;
    uint32_t pair;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(codes), "n"(0xA280 + 0x1111 * kFirst));
    return pair << kShift & (0x80008000 | 0x007F007F << kShift);
}

/* The other operand of a product with widened codes. In bf16 it makes up 2^40 of their 2^-120, so
 * that the product stays well within fp32. */
DEVICE uint32_t lift(uint32_t pair) {
    if constexpr (Traits::kFp8 && Traits::kQDtype == ATTN_BF16)
        asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x53805380), "r"(0x80008000));
    return pair;
}

/* Against e4m3 keys, a lane's part of a query operand is four neighbouring channels of each of its
 * two rows, even ones first: the order in which the keys widen. */
DEVICE void order_for_fp8(uint32_t (&operand)[4], int half, uint2 channels) {
    operand[half] = lift(__byte_perm(channels.x, channels.y, 0x5410));
    operand[half + 2] = lift(__byte_perm(channels.x, channels.y, 0x7632));
}

/* scores = Q.K^T. query(operand, block, step) gives channels 16 * step on of a block of rows. */
template <class Tile, int kBlocks, int kCount, class Query>
DEVICE void multiply_keys(float (&scores)[kBlocks][kCount], uint32_t tile, Query query) {
    constexpr int kStepsALoad = Traits::kFp8 ? 2 : 1;
    const int lane = lane_index();
    const uint32_t place = tile + Tile::offset(lane % 8 + lane / 16 * 8, lane / 8 % 2);
#pragma unroll
    for (int i = 0; i < kBlocks * kCount; i++)
        scores[i / kCount][i % kCount] = 0.0F;
#pragma unroll
    for (int load = 0; load < Traits::kDim / 16 / kStepsALoad; load++) {
        uint32_t q[kBlocks][kStepsALoad][4];
#pragma unroll
        for (int i = 0; i < kBlocks * kStepsALoad; i++)
            query(q[i / kStepsALoad][i % kStepsALoad], i / kStepsALoad,
                  load * kStepsALoad + i % kStepsALoad);
#pragma unroll
        for (int keys = 0; keys < 2 * kCount; keys += 16) {
            uint32_t k[4]; /* two chunks of 8 keys, then of the next 8 */
            load_matrices(k, Tile::moved(place, keys, 2 * load));
#pragma unroll
            for (int step = 0; step < kStepsALoad; step++) {
#pragma unroll
                for (int eight = 0; eight < 2; eight++) {
                    const uint32_t codes = k[2 * eight + step];
                    const uint32_t b0 = Traits::kFp8 ? widen<0>(codes) : codes;
                    const uint32_t b1 = Traits::kFp8 ? widen<1>(codes) : k[2 * eight + 1];
#pragma unroll
                    for (int block = 0; block < kBlocks; block++)
                        mma(scores[block], keys / 2 + 4 * eight, q[block][step], b0, b1);
                }
            }
        }
    }
}

/* values += P.V. For the order of channels that e4m3 gives, see interleaved_four. */
template <class Tile, int kBlocks, int kSteps>
DEVICE void multiply_values(float (&values)[kBlocks][Traits::kDim / 2], uint32_t tile,
                            const uint32_t (&weights)[kBlocks][kSteps][4]) {
    const uint32_t place = tile + Tile::offset(lane_index() % 16, lane_index() / 16);
#pragma unroll
    for (int step = 0; step < kSteps; step++) {
#pragma unroll
        for (int chunks = 0; chunks < Traits::kKvRowBytes / kChunkBytes; chunks += 2) {
            uint32_t v[4]; /* 16 keys of one chunk, then of the next */
            load_matrices_transposed(v, Tile::moved(place, 16 * step, chunks));
#pragma unroll
            for (int i = 0; i < 2 * kBlocks; i++) {
                auto &sums = values[i % kBlocks];
                const auto &w = weights[i % kBlocks][step];
                const uint32_t p[4] = {lift(w[0]), lift(w[1]), lift(w[2]), lift(w[3])};
                const int chunk = chunks + i / kBlocks;
                const uint32_t early = v[i / kBlocks * 2];
                const uint32_t late = v[i / kBlocks * 2 + 1];
                if constexpr (Traits::kFp8) {
                    mma(sums, 8 * chunk, p, widen<0>(early), widen<0>(late));
                    mma(sums, 8 * chunk + 4, p, widen<1>(early), widen<1>(late));
                } else {
                    mma(sums, 4 * chunk, p, early, late);
                }
            }
        }
    }
}
