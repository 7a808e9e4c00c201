/* The exact top-k of one list, by a warp, a block or a cluster.
 *
 * Each warp owns a segment of the candidates, and holds 1,024 of their ranks in registers. A longer
 * segment is read again in each pass. Up to three passes each count one digit of the ranks, to find
 * the k-th highest. One more counts each warp's chosen candidates, which tells it where in the list
 * to write them, so the list is in ascending order whatever the timing. */
#pragma once

#include "index/ranks.cuh"
#include "ptx/cluster.cuh"
#include "ptx/global.cuh"

constexpr int kStagedPlaces = 128;

struct SelectShared {
    /* Pairs of bins. After them comes a bin for each lane, for ranks that are out of the running.
     */
    int2 counts[RADIX_PASSES][(RADIX_BINS + kWarp) / 2];
    union {
        int2 summed[RADIX_BINS / 2];           /* a pass's counts over the cluster */
        uint16_t staged[kWarp][kStagedPlaces]; /* each warp's next chosen candidates */
    };
    int32_t warp_counts[kWarp];
    int2 warp_chosen[kWarp]; /* the candidates that are surely chosen, and those that tie */
    Threshold threshold;
};

DEVICE void count_digits(SelectShared &shared, HeldRanks &ranks, uint32_t least, int pass) {
    int32_t *counts = &shared.counts[pass][0].x;
    const int shift = digit_shift(pass);
    const uint32_t spare = RADIX_BINS + lane_index();
    ranks.for_each([&](uint32_t rank, int) {
        const uint32_t digit = (rank - least) >> shift;
        atomicAdd(&counts[digit < spare ? digit : spare], 1);
    });
}

/* The sum of a shared variable over the cluster's first `blocks` blocks. */
DEVICE int2 cluster_sum(const int2 &own, int blocks) {
    int2 sum = {};
#pragma unroll
    for (int block = 0; block < SELECT_MOST_BLOCKS; block++) {
        const int2 part = cluster_load(own, block, block < blocks);
        sum = {sum.x + part.x, sum.y + part.y};
    }
    return sum;
}

/* Narrows the threshold to the digit that holds its last place. The whole cluster must call it. */
DEVICE Threshold narrowed(SelectShared &shared, Threshold threshold, int pass) {
    cluster_sync();
    /* Each thread has some neighbouring pairs of bins, and thread 0 the highest. The last digit is
     * a bit shorter than the others, so its upper bins hold ranks above the threshold. */
    const int shift = digit_shift(pass);
    const int used_pairs = (threshold.spread >> shift) / 2 + 1;
    const int pairs = RADIX_BINS / 2 >> (__ffs(blockDim.x) - 1);
    const int top = RADIX_BINS / 2 - 1 - threadIdx.x * pairs;
    int32_t own = 0;
#pragma unroll 1
    for (int pair = top; pair > top - pairs && top < used_pairs; pair--) {
        const int2 &counts = shared.counts[pass][pair];
        const int2 sum = cluster_size() > 1 ? cluster_sum(counts, cluster_size()) : counts;
        shared.summed[pair] = sum;
        own += sum.x + sum.y;
    }
    const int warp = threadIdx.x / kWarp;
    int32_t higher = lanes_scan(own);
    if (lane_index() == kWarp - 1)
        shared.warp_counts[warp] = higher;
    __syncthreads();
    higher += warp_sum(lane_index() < warp ? shared.warp_counts[lane_index()] : 0) - own;
    if (higher < threshold.ties && threshold.ties <= higher + own) {
        const int32_t *bins = &shared.summed[0].x;
        uint32_t digit = 2 * top + 1;
#pragma unroll 1
        for (; higher + bins[digit] < threshold.ties; digit--)
            higher += bins[digit];
        const int32_t ties = threshold.ties - higher;
        shared.threshold = {threshold.least + (digit << shift), (1U << shift) - 1, ties,
                            ties == bins[digit]};
    }
    __syncthreads();
    threshold = shared.threshold;
    threshold.is_exact = uniform(threshold.is_exact);
    return threshold;
}

/* The sums of `own` over all earlier threads' warps. The whole cluster must call it, and then
 * cluster_wait before it exits. */
DEVICE int2 sum_before_warp(SelectShared &shared, int2 own) {
    const int warp = threadIdx.x / kWarp;
    own = {warp_sum(own.x), warp_sum(own.y)};
    if (lane_index() == 0)
        shared.warp_chosen[warp] = own;
    cluster_sync();
    const int2 &of_warp = shared.warp_chosen[lane_index()];
    int2 sum = lane_index() < warp ? of_warp : int2{};
    if (cluster_rank() > 0) {
        const int2 others =
            cluster_sum(of_warp, lane_index() < blockDim.x / kWarp ? cluster_rank() : 0);
        sum = {sum.x + others.x, sum.y + others.y};
    }
    sum = {warp_sum(sum.x), warp_sum(sum.y)};
    cluster_arrive();
    return sum;
}

/* Stores the chosen among a warp's held candidates, and adds them to the counts `before`. They pass
 * through shared memory, so that neighbouring lanes store neighbouring places. */
template <class Store>
DEVICE void store_chosen(uint16_t (&staged)[kStagedPlaces], Chosen chosen, int32_t first,
                         int32_t ties, int2 &before, Store store) {
    const int32_t own = __popc(chosen.surely) | __popc(chosen.tied) << 16;
    const int32_t through = lanes_scan(own);
    const int32_t all = __shfl_sync(kAllLanes, through, kWarp - 1);
    const int32_t start = before.x + min(before.y, ties);
    int32_t ties_before = before.y + ((through - own) >> 16);
    int32_t place = before.x + ((through - own) & 0xFFFF) + min(ties_before, ties);
    before = {before.x + (all & 0xFFFF), before.y + (all >> 16)};
    const int32_t end = before.x + min(before.y, ties);

    uint32_t left = chosen.surely;
#pragma unroll 1
    for (uint32_t tied = chosen.tied; tied && ties_before < ties; tied &= tied - 1, ties_before++)
        left |= tied & -tied;
#pragma unroll 1
    for (int32_t batch = start; uniform(batch < end); batch += kStagedPlaces) {
        const int32_t batch_end = min(batch + kStagedPlaces, end);
#pragma unroll 1
        for (; left && place < batch_end; left &= left - 1)
            staged[place++ - batch] = lane_index() * kWarp + __ffs(left) - 1;
        __syncwarp();
#pragma unroll 1
        for (int32_t at = batch + lane_index(); at < batch_end; at += kWarp)
            store(at, first + staged[at - batch]);
        __syncwarp();
    }
}

/* The threads that share a list. */
struct SelectTeam {
    int32_t list;
    int32_t thread;
    int32_t threads;
};

/* Everything before the PDL wait, and the wait. If no list has more than SELECT_WARP_SCORES
 * candidates, each warp has its own, and the last block may have spare warps. */
DEVICE SelectTeam begin_selection(SelectShared &shared, int32_t most_candidates) {
    SelectTeam team = {static_cast<int32_t>(blockIdx.x * (blockDim.x / kWarp)) + warp_index(),
                       lane_index(), kWarp};
    if (most_candidates > SELECT_WARP_SCORES) {
        team = {static_cast<int32_t>(blockIdx.x / cluster_size()),
                static_cast<int32_t>(cluster_rank() * blockDim.x + threadIdx.x),
                static_cast<int32_t>(cluster_size() * blockDim.x)};
#pragma unroll 1
        for (int i = threadIdx.x; i < RADIX_BINS / 2; i += blockDim.x)
            for (int pass = 0; pass < RADIX_PASSES; pass++)
                shared.counts[pass][i] = {};
        __syncthreads();
    }
    wait_for_prior_kernel();
    release_next_kernel();
    return team;
}

/* Stores the k best of more than k candidates. `ahead` is the distance in bytes to the scores of a
 * list that a later block will take, or 0. */
template <class Store>
DEVICE void store_best(SelectShared &shared, SelectTeam team, const candidates &list, int32_t k,
                       int64_t ahead, Store store) {
    const bool is_alone = list.count <= SELECT_WARP_SCORES;
    /* Segments are whole runs, so that only the list's last run is partly filled. */
    const int32_t runs = (list.count - 1 >> (__ffs(team.threads * kRunScores) - 1)) + 1;
    const int32_t segment = is_alone ? SELECT_WARP_SCORES : runs * kRunScores * kWarp;
    const int32_t start = uniform(team.thread / kWarp * segment);
    const int32_t end = min(start + segment, list.count);
    const bool is_held = segment <= SELECT_WARP_SCORES;
    const int last_pass = list.dtype == ATTN_F32 ? RADIX_PASSES - 1 : 1;

    constexpr int kCounting = RADIX_PASSES, kStoring = kCounting + 1;
    HeldRanks ranks;
    Threshold threshold = {0, UINT32_MAX, k, false};
    Chosen chosen = {};
    int2 before = {};
#pragma unroll 1
    for (int pass = is_alone ? kStoring : 0; pass <= kStoring; pass++) {
#pragma unroll 1
        for (int32_t first = start; first < end; first += SELECT_WARP_SCORES) {
            if (pass == 0 || is_alone || !is_held)
                ranks.load(list, first, end);
            if (pass < kCounting) {
                const int32_t line = first + lane_index() * kWarp;
                if (pass == 0 && ahead && is_held && line < end)
                    prefetch_line(list.scores + ahead + line * (list.dtype == ATTN_F32 ? 4 : 2));
                count_digits(shared, ranks, threshold.least, pass);
                continue;
            }
            if (is_alone)
                threshold = ranks.bisect(k);
            if (pass == kCounting || is_alone || !is_held)
                chosen = ranks.compare(threshold);
            if (pass == kCounting)
                before = {before.x + __popc(chosen.surely), before.y + __popc(chosen.tied)};
            else
                store_chosen(shared.staged[threadIdx.x / kWarp], chosen, first, threshold.ties,
                             before, store);
        }
        if (pass < kCounting) {
            threshold = narrowed(shared, threshold, pass);
            if (pass == last_pass || threshold.is_exact)
                pass = kCounting - 1;
        } else if (pass == kCounting) {
            before = sum_before_warp(shared, before);
        }
    }
    if (!is_alone)
        cluster_wait(); /* others may still be reading this block's counts */
}

/* Calls store(place, candidate) for each of the k places, with -1 for padding. */
template <class Store>
DEVICE void select_list(SelectShared &shared, SelectTeam team, candidates list, int32_t k,
                        int64_t ahead, Store store) {
    const int32_t count = uniform(list.count);
    const bool all_fit = count <= k;
    const int32_t contested = all_fit ? 0 : k - list.forces_last; /* the leading places */
#pragma unroll 1
    for (int32_t place = contested + team.thread; place < k; place += team.threads)
        store(place, !all_fit ? count - 1 : place < count ? place : -1);
    list.count = count - list.forces_last;
    if (contested)
        store_best(shared, team, list, contested, ahead, store);
}
