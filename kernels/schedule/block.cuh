/* Sums and prefix sums over the schedule kernel's one block, of several values at a time. */
#pragma once

#include "common/warp.cuh"
#include "contract/launch.h"

constexpr int kScheduleWarps = SCHEDULE_THREADS / kWarp;

template <class T, int kCount>
struct BlockSums {
    T by_warp[kCount][kScheduleWarps];

    /* Replaces each value by its sum over the block, with the same bits in every thread. */
    DEVICE void sum(T (&values)[kCount]) {
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            const T total = lanes_sum(values[i]);
            if (lane_index() == 0)
                by_warp[i][threadIdx.x / kWarp] = total;
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kCount; i++)
            values[i] = lanes_sum<kScheduleWarps>(by_warp[i][lane_index() % kScheduleWarps]);
    }

    /* Replaces each value by `carry` plus the sum over earlier threads, and adds the block's sum to
     * `carry`. */
    DEVICE void scan(T (&values)[kCount], T (&carry)[kCount]) {
        const int warp = threadIdx.x / kWarp;
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            const T through = lanes_scan<kWarp>(values[i]);
            if (lane_index() == kWarp - 1)
                by_warp[i][warp] = through;
            values[i] = through - values[i];
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            const T own = by_warp[i][lane_index() % kScheduleWarps];
            const T through = lanes_scan<kScheduleWarps>(own);
            values[i] += carry[i] + __shfl_sync(kAllLanes, through - own, warp);
            carry[i] += __shfl_sync(kAllLanes, through, kScheduleWarps - 1);
        }
    }
};
