/* The products of a chunk's keys and queries with its keys, from which A and P are made. */
#pragma once

#include "ptx/mma.cuh"
#include "recurrent/stage.cuh"

/* The three 8 x 8 blocks of a lower triangle of tokens (i, j). */
enum triangle_block {
    kEarly, /* i and j below 8 */
    kLate,  /* i and j from 8 */
    kCross, /* i from 8, and j below */
    kTriangleBlocks
};

/* Adds 16 channels' products. `left` has keys_over_queries of each half of the tokens, and `right`
 * the keys by tokens. A lane's sums are k_i k_j for its two columns of a block, and then q_i k_j.
 */
template <attn_dtype kType>
DEVICE void add_triangle(float (&sums)[kTriangleBlocks][4], const uint32_t (&left)[2][4],
                         const uint32_t (&right)[4]) {
    mma<kType>(sums[kEarly], left[0], right[0], right[1]);
    mma<kType>(sums[kLate], left[1], right[2], right[3]);
    mma<kType>(sums[kCross], left[1], right[0], right[1]);
}

template <attn_dtype kType>
struct chunk_products {
    uint32_t lane;
    float with_keys[kTriangleBlocks][4] = {}; /* as add_triangle gives them */
    float with_queries[2][4] = {};            /* of kEarly and kLate, for the diagonal alone */

    /* Adds those of a slab of the tiles as the caller gave them. */
    DEVICE void multiply(const chunk_stage &stage, int slab) {
#pragma unroll
        for (int i = 0; i < kSlabSteps; i++) {
            const int step = slab * kSlabSteps + i;
            uint32_t left[2][4], k[4], q[4];
            load_matrices(left[0], stage.kq.keys_over_queries(step, 0, lane));
            load_matrices(left[1], stage.kq.keys_over_queries(step, 1, lane));
            load_matrices(k, stage.kq.square_by_tokens(step, kKeyRow, lane));
            load_matrices(q, stage.kq.square_by_tokens(step, kQueryRow, lane));
            add_triangle<kType>(with_keys, left, k);
            mma<kType>(with_queries[kEarly], left[0], q[0], q[1]);
            mma<kType>(with_queries[kLate], left[1], q[2], q[3]);
        }
    }

    /* Calls put(place, sums) for the lane's places in the stage's other_products. */
    template <class Put>
    DEVICE void set_aside(chunk_stage &stage, Put put) const {
#pragma unroll
        for (int block = 0; block < kTriangleBlocks; block++) {
            const float *sums = with_keys[block];
            put(&stage.other_products[block][lane], {sums[0], sums[1], sums[2], sums[3]});
        }
        put(&stage.other_products[kTriangleBlocks][lane],
            {with_queries[kEarly][2], with_queries[kEarly][3], with_queries[kLate][2],
             with_queries[kLate][3]});
    }

    DEVICE void add_other(const chunk_stage &stage) {
        const auto add = [](float *sums, float first, float second) {
            sums[0] += first;
            sums[1] += second;
        };
#pragma unroll
        for (int block = 0; block < kTriangleBlocks; block++) {
            const float4 other = stage.other_products[block][lane];
            add(with_keys[block], other.x, other.y);
            add(with_keys[block] + 2, other.z, other.w);
        }
        const float4 other = stage.other_products[kTriangleBlocks][lane];
        add(with_queries[kEarly] + 2, other.x, other.y);
        add(with_queries[kLate] + 2, other.z, other.w);
        __syncwarp(); /* their memory is used again */
    }

    /* The sums of squares of token lane % 16. */
    DEVICE float k_squares() const {
        return diagonal(with_keys[kEarly], with_keys[kLate]);
    }

    DEVICE float q_squares() const {
        return diagonal(with_queries[kEarly] + 2, with_queries[kLate] + 2);
    }

  private:
    DEVICE float diagonal(const float *early, const float *late) const {
        const int row = lane % 8;
        const int holder = 4 * row + row / 2;
        const bool odd = fragment_row(lane) % 2;
        const float of_early = __shfl_sync(kAllLanes, odd ? early[1] : early[0], holder);
        const float of_late = __shfl_sync(kAllLanes, odd ? late[1] : late[0], holder);
        return lane & 8 ? of_late : of_early;
    }
};
