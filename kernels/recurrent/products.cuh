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

/* Keys and queries are stacked in one MMA, so a lane's sums are k_i k_j for its two columns of the
 * block, and then q_i k_j. `q` and `k` are the fragments of 16 channels, from token_tile::square.
 */
template <attn_dtype kType>
DEVICE void add_block(float (&sums)[4], int block, const uint32_t (&q)[4], const uint32_t (&k)[4],
                      const uint32_t (&columns)[4]) {
    const int i = block != kEarly;
    const int j = block == kLate;
    mma<kType>(sums, {k[i], q[i], k[i + 2], q[i + 2]}, columns[j], columns[j + 2]);
}

template <attn_dtype kType>
struct chunk_products {
    float with_keys[kTriangleBlocks][4] = {};
    float with_queries[2][4] = {}; /* only for the diagonal of q_i q_j */

    /* Of the tiles as the caller gave them. */
    DEVICE void multiply(const chunk_stage &stage) {
#pragma unroll
        for (int channel = 0; channel < CHUNK_QK_DIM; channel += 16) {
            uint32_t q[4], k[4];
            load_matrices(q, stage.q.square(channel));
            load_matrices(k, stage.k.square(channel));
#pragma unroll
            for (int block = 0; block < kTriangleBlocks; block++)
                add_block<kType>(with_keys[block], block, q, k, k);
            add_block<kType>(with_queries[kEarly], kEarly, q, k, q);
            add_block<kType>(with_queries[kLate], kLate, q, k, q);
        }
    }

    /* The sums of squares of token lane % 16. */
    DEVICE float k_squares() const {
        return diagonal(with_keys[kEarly], with_keys[kLate]);
    }

    DEVICE float q_squares() const {
        return diagonal(with_queries[kEarly] + 2, with_queries[kLate] + 2);
    }

  private:
    static DEVICE float diagonal(const float *early, const float *late) {
        const int row = lane_index() % 8;
        const int holder = 4 * row + row / 2;
        const bool odd = fragment_row() % 2;
        const float of_early = __shfl_sync(kAllLanes, odd ? early[1] : early[0], holder);
        const float of_late = __shfl_sync(kAllLanes, odd ? late[1] : late[0], holder);
        return lane_index() & 8 ? of_late : of_early;
    }
};
