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

template <attn_dtype kType>
struct chunk_products {
    /* A lane's k_i k_j for its two columns of each block, and then its q_i k_j. */
    float with_keys[kTriangleBlocks][4];
    float with_queries[2][4] = {}; /* q_i q_j for j below 8 and from 8, for the diagonal alone */

    /* Of the tiles as the caller gave them. */
    DEVICE void multiply(const chunk_stage &stage) {
        float of_keys[2][4] = {}, of_queries[2][4] = {};
#pragma unroll
        for (int channel = 0; channel < CHUNK_QK_DIM; channel += 16) {
            uint32_t q[4], k[4], q_columns[4], k_columns[4];
            load_matrices(q, stage.q.square(channel));
            load_matrices(k, stage.k.square(channel));
            load_matrices(q_columns, stage.q.square_by_tokens(channel));
            load_matrices(k_columns, stage.k.square_by_tokens(channel));
#pragma unroll
            for (int j = 0; j < 2; j++) {
                mma<kType>(of_keys[j], k, k_columns[2 * j], k_columns[2 * j + 1]);
                mma<kType>(of_queries[j], q, k_columns[2 * j], k_columns[2 * j + 1]);
                mma<kType>(with_queries[j], q, q_columns[2 * j], q_columns[2 * j + 1]);
            }
        }
#pragma unroll
        for (int block = 0; block < kTriangleBlocks; block++) {
#pragma unroll
            for (int n = 0; n < 2; n++) {
                const int place = block == kEarly ? n : 2 + n;
                with_keys[block][n] = of_keys[block == kLate][place];
                with_keys[block][2 + n] = of_queries[block == kLate][place];
            }
        }
    }

    /* The sums of squares of token lane % 16. */
    DEVICE float k_squares() const {
        return diagonal(with_keys[kEarly], with_keys[kLate]);
    }

    DEVICE float q_squares() const {
        return diagonal(with_queries[0], with_queries[1] + 2);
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
