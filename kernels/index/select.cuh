/* The exact top-k of one list, by a block or a cluster.
 *
 * Each warp owns a segment of the candidates, and holds 1,024 of their ranks in registers. A longer
 * segment is read again in each pass. Up to three passes each count one digit of the ranks, to find
 * the k-th highest. One more counts each warp's chosen candidates, which tells it where in the list
 * to write them, so the list is in ascending order whatever the timing. */
#pragma once

#include "common/warp.cuh"
#include "contract/ops/top_k.h"
#include "ptx/cluster.cuh"

constexpr int kHeldScores = kWarp * SELECT_LANE_SCORES;
constexpr int kRunScores = 8; /* of a lane, which are used or skipped together */

/* The ranks from `least` to least + spread may tie for the last places, and `ties` of them fit. */
struct Threshold {
    uint32_t least;
    uint32_t spread;
    int32_t ties;
    int32_t tied; /* how many candidates have such a rank */
};

struct SelectShared {
    int2 counts[RADIX_PASSES][RADIX_BINS / 2];
    int2 summed[RADIX_BINS / 2]; /* a pass's counts over the cluster */
    int32_t warp_counts[kWarp];
    int2 warp_chosen[kWarp]; /* the candidates above the threshold, and those that tie */
    Threshold threshold;
};

/* Up to kHeldScores candidates from `first` on. Lane l has candidates first + 32 i + l. */
struct HeldRanks {
    uint32_t of[SELECT_LANE_SCORES];
    int32_t count;

    template <class Body>
    DEVICE void for_each(Body body) {
#pragma unroll
        for (int run = 0; run < SELECT_LANE_SCORES; run += kRunScores) {
            if (run * kWarp < count) {
#pragma unroll
                for (int i = run; i < run + kRunScores; i++)
                    body(of[i], i);
            }
        }
    }

    DEVICE void load(const candidates &list, int32_t first, int32_t end) {
        count = min(end - first, kHeldScores);
        const int32_t own = first + lane_index();
        const int32_t left = end - own;
        if (list.dtype == ATTN_F32) {
            const uint32_t *from = reinterpret_cast<const uint32_t *>(list.scores) + own;
            for_each(
                [&](uint32_t &x, int i) { x = i * kWarp < left ? __ldcg(from + i * kWarp) : 0; });
        } else {
            const uint16_t *from = reinterpret_cast<const uint16_t *>(list.scores) + own;
            for_each(
                [&](uint32_t &x, int i) { x = i * kWarp < left ? __ldcg(from + i * kWarp) : 0; });
            for_each([&](uint32_t &x, int) { x = f32_bits(half_decode(list.dtype, x)); });
        }
        for_each([&](uint32_t &x, int) { x = rank_of(f32_from_bits(x)); });
        if (end == list.count && end - first <= kHeldScores) {
            const int32_t forced = list.forces_last ? left - 1 : -1;
            for_each([&](uint32_t &x, int i) {
                x = i * kWarp == forced ? RANK_FORCED : i * kWarp < left ? x : RANK_ABSENT;
            });
        }
    }

    /* Bit b of lane l's masks is for candidate first + 32 l + b. */
    DEVICE void compare(const Threshold &threshold, uint32_t &above, uint32_t &tied) {
        above = tied = 0;
        for_each([&](uint32_t rank, int i) {
            above |= rank > threshold.least + threshold.spread ? 1U << i : 0;
            tied |= rank >= threshold.least ? 1U << i : 0;
        });
        above = transposed(above);
        tied = transposed(tied) & ~above;
    }

    /* Transposes the warp's 32 x 32 bits, by swapping ever smaller corners. */
    static DEVICE uint32_t transposed(uint32_t bits) {
        uint32_t low = 0xFFFF;
#pragma unroll
        for (int step = kWarp / 2; step; step /= 2, low ^= low << step) {
            const uint32_t other = __shfl_xor_sync(kAllLanes, bits, step);
            bits = lane_index() & step ? (bits & ~low) | (other >> step & low)
                                       : (bits & low) | (other << step & ~low);
        }
        return bits;
    }
};

/* Narrows the threshold to the digit that holds its last place. The whole cluster must call it. */
DEVICE Threshold narrowed(SelectShared &shared, Threshold threshold, int pass) {
    cluster_sync();
    /* Each thread has some neighbouring pairs of bins, and thread 0 the highest. */
    const int pairs = RADIX_BINS / 2 / blockDim.x;
    const int top = RADIX_BINS / 2 - 1 - threadIdx.x * pairs;
    int32_t own = 0;
#pragma unroll 1
    for (int pair = top; pair > top - pairs; pair--) {
        int2 sum = shared.counts[pass][pair];
        if (cluster_size() > 1) {
            sum = {};
#pragma unroll
            for (int block = 0; block < SELECT_MOST_BLOCKS; block++) {
                const int2 part = block < cluster_size()
                                      ? cluster_load(shared.counts[pass][pair], block)
                                      : int2{};
                sum = {sum.x + part.x, sum.y + part.y};
            }
        }
        shared.summed[pair] = sum;
        own += sum.x + sum.y;
    }
    const int warp = warp_index();
    int32_t higher = lanes_scan(own);
    if (lane_index() == kWarp - 1)
        shared.warp_counts[warp] = higher;
    __syncthreads();
    higher +=
        warp_sum(lane_index() < warp ? shared.warp_counts[lane_index()] : 0) - own;
    if (higher < threshold.ties && threshold.ties <= higher + own) {
        const int32_t *bins = &shared.summed[0].x;
        uint32_t digit = 2 * top + 1;
        for (; higher + bins[digit] < threshold.ties; digit--)
            higher += bins[digit];
        const int shift = digit_shift(pass);
        shared.threshold = {threshold.least | digit << shift, (1U << shift) - 1,
                            threshold.ties - higher, bins[digit]};
    }
    __syncthreads();
    return shared.threshold;
}

/* The sums of `own` over all earlier warps of the cluster, which must all call it. */
DEVICE int2 sum_before_warp(SelectShared &shared, int2 own) {
    const int warp = warp_index();
    if (lane_index() == 0)
        shared.warp_chosen[warp] = own;
    cluster_sync();
    int2 sum = lane_index() < warp ? shared.warp_chosen[lane_index()] : int2{};
#pragma unroll
    for (int block = 0; block < SELECT_MOST_BLOCKS - 1; block++) {
        if (block < cluster_rank() && lane_index() < blockDim.x / kWarp) {
            const int2 part = cluster_load(shared.warp_chosen[lane_index()], block);
            sum = {sum.x + part.x, sum.y + part.y};
        }
    }
    return {warp_sum(sum.x), warp_sum(sum.y)};
}

/* Stores the chosen among a warp's held candidates, and adds them to the counts `before`. */
template <class Store>
DEVICE void store_chosen(uint32_t above, uint32_t tied, int32_t first, int32_t ties, int2 &before,
                         Store store) {
    const int32_t own = __popc(above) | __popc(tied) << 16;
    const int32_t through = lanes_scan(own);
    int32_t ties_before = before.y + ((through - own) >> 16);
    int32_t place = before.x + ((through - own) & 0xFFFF) + min(ties_before, ties);
    for (; tied && ties_before < ties; tied &= tied - 1, ties_before++)
        above |= tied & -tied;
#pragma unroll 1
    for (; above; above &= above - 1)
        store(place++, first + lane_index() * kWarp + __ffs(above) - 1);
    const int32_t all = __shfl_sync(kAllLanes, through, kWarp - 1);
    before = {before.x + (all & 0xFFFF), before.y + (all >> 16)};
}

/* Needs no input, so it may come before the PDL wait. */
DEVICE void clear_counts(SelectShared &shared) {
#pragma unroll 1
    for (int i = threadIdx.x; i < RADIX_BINS / 2; i += blockDim.x)
        for (int pass = 0; pass < RADIX_PASSES; pass++)
            shared.counts[pass][i] = {};
    __syncthreads();
}

/* Calls store(place, candidate) for each of the k places, with -1 for padding. The block's threads
 * are a power of two, and its counts are clear. */
template <class Store>
DEVICE void select_list(SelectShared &shared, const candidates &list, int32_t k, Store store) {
    const int32_t threads = cluster_size() * blockDim.x;
    const int32_t thread = cluster_rank() * blockDim.x + threadIdx.x;
    if (list.count <= k) {
#pragma unroll 1
        for (int32_t place = thread; place < k; place += threads)
            store(place, place < list.count ? place : -1);
        return;
    }
    /* Segments are whole runs, so that only the list's last run has absent candidates. */
    const int32_t segment = ceil_div(list.count, threads * kRunScores) * kRunScores * kWarp;
    const int32_t start = uniform(thread / kWarp * segment);
    const int32_t end = min(start + segment, list.count);
    const bool is_held = segment <= kHeldScores;
    const int last_pass = list.dtype == ATTN_F32 ? RADIX_PASSES - 1 : 1;

    constexpr int kCounting = RADIX_PASSES, kStoring = kCounting + 1;
    HeldRanks ranks;
    Threshold threshold = {0, UINT32_MAX, k, list.count};
    uint32_t above = 0, tied = 0;
    int2 chosen = {};
#pragma unroll 1
    for (int pass = 0; pass <= kStoring; pass++) {
#pragma unroll 1
        for (int32_t first = start; first < end; first += kHeldScores) {
            if (pass == 0 || !is_held)
                ranks.load(list, first, end);
            if (pass < kCounting) {
                int32_t *counts = &shared.counts[pass][0].x;
                const int shift = digit_shift(pass);
                ranks.for_each([&](uint32_t rank, int) {
                    if (rank - threshold.least <= threshold.spread)
                        atomicAdd(&counts[(rank >> shift) % RADIX_BINS], 1);
                });
                continue;
            }
            if (pass == kCounting || !is_held)
                ranks.compare(threshold, above, tied);
            if (pass == kCounting)
                chosen = {chosen.x + __popc(above), chosen.y + __popc(tied)};
            else
                store_chosen(above, tied, first, threshold.ties, chosen, store);
        }
        if (pass < kCounting) {
            threshold = narrowed(shared, threshold, pass);
            if (pass == last_pass || threshold.ties == threshold.tied)
                pass = kCounting - 1;
        } else if (pass == kCounting) {
            chosen = sum_before_warp(shared, {warp_sum(chosen.x), warp_sum(chosen.y)});
        }
    }
    if (cluster_size() > 1)
        cluster_sync(); /* others may still be reading this block's counts */
}
