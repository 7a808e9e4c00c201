/* The products of a warp's keys with a group of heads, on wgmma or on mma.sync. */
#pragma once

#include "index/queries.cuh"
#include "ptx/mbarrier.cuh"
#include "ptx/mma.cuh"
#include "ptx/wgmma.cuh"

/* The accumulator of one tile: two of a lane's keys, by its strip of heads. */
struct Products {
    float sums[2 * INDEX_STRIP_HEADS];

    DEVICE float of(int key, int head) const {
        return sums[head / 2 * 4 + key % 2 * 2 + head % 2];
    }
};

/* Each `multiply` calls use(products, first_key) for the lane's keys 0 and 1, and then 2 and 3. */
template <attn_dtype kOperandType, int kMostDim>
struct OnMma {
    static constexpr attn_dtype kType = kOperandType;
    static constexpr int kDim = kMostDim;
    using Keys = KeyOperands<kType, kDim>;
    using Tile = typename QueryGroups<kType, kDim>::Tile;

    static DEVICE void publish_queries() {
        __syncthreads();
    }

    template <class Use>
    static DEVICE void multiply(Keys &keys, uint32_t group, Use use) {
        const int lane = lane_index();
        const uint32_t place = group + Tile::offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
        Products products[2] = {};
#pragma unroll
        for (int step = 0; step < Keys::kSteps; step++) {
#pragma unroll
            for (int row = 0; row < INDEX_GROUP_HEADS; row += 16) {
                uint32_t b[4];
                load_matrices(b, Tile::moved(place, row, 2 * step));
#pragma unroll
                for (int tile = 0; tile < 2; tile++) {
                    float *sums = products[tile].sums + row / 2;
                    mma<kType>(sums, keys.tiles[tile][step], b[0], b[1]);
                    mma<kType>(sums + 4, keys.tiles[tile][step], b[2], b[3]);
                }
            }
        }
        use(products[0], 0);
        use(products[1], 2);
    }
};

/* The first tile is used while the second is multiplied. The tensor cores' other gaps are filled by
 * the block's other teams. */
template <attn_dtype kOperandType, int kMostDim>
struct OnWgmma {
    static constexpr attn_dtype kType = kOperandType;
    static constexpr int kDim = kMostDim;
    using Keys = KeyOperands<kType, kDim>;
    using Tile = typename QueryGroups<kType, kDim>::Tile;

    static DEVICE void publish_queries() {
        fence_async_proxy();
        __syncthreads();
    }

    template <bool kAdd>
    static DEVICE void issue(Products &products, const uint32_t (&a)[4], uint64_t b) {
        if constexpr (kType == ATTN_E4M3)
            wgmma_qk_e4m3<kAdd>(products.sums, a, b);
        else
            wgmma_qk<kType, kAdd>(products.sums, a, b);
    }

    template <class Use>
    static DEVICE void multiply(Keys &keys, uint32_t group, Use use) {
        const Descriptor b = Descriptor::of(group, Tile::kSlabBytes);
        Products products[2];
        pin(keys.tiles[0]);
        pin(keys.tiles[1]);
        wgmma_fence();
#pragma unroll
        for (int tile = 0; tile < 2; tile++) {
            issue<false>(products[tile], keys.tiles[tile][0], b.at(0));
#pragma unroll
            for (int step = 1; step < Keys::kSteps; step++)
                issue<true>(products[tile], keys.tiles[tile][step], b.at(step_offset<Tile>(step)));
            wgmma_commit();
        }
        wgmma_wait<1>();
        pin(products[0].sums);
        use(products[0], 0);
        wgmma_wait<0>();
        pin(products[1].sums);
        use(products[1], 2);
    }
};
