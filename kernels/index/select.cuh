/* The exact top-k of one list, by a warp, a block or a cluster.
 *
 * Each warp owns a segment of the candidates, and holds 1,024 of their ranks in registers. A longer
 * segment is read again in each pass, until so few are still in the running that the warp can sift
 * them out and hold them. Up to three passes each count one digit of the ranks, to find the k-th
 * highest. One more counts each warp's chosen candidates, which tells it where in the list to write
 * them, so the list is in ascending order whatever the timing. */
#pragma once

#include "index/ranks.cuh"
#include "ptx/cluster.cuh"
#include "ptx/global.cuh"

constexpr int kStagedPlaces = kRunScores * kWarp;
constexpr int kMostSifted = UINT16_MAX + 1; /* candidates in a segment */

/* The bins are searched by 32 bands, and then within one, by 32 pairs. */
static_assert(RADIX_BINS == 2 * kWarp * kWarp);

struct SelectShared {
    /* Pairs of bins. After them comes a bin for each lane, for ranks that are out of the running.
     */
    int2 counts[RADIX_PASSES][(RADIX_BINS + kWarp) / 2];
    int2 band_counts[RADIX_PASSES][kWarp]; /* of the lower and the upper bins of their pairs */
    int2 warp_chosen[kWarp]; /* the candidates that are surely chosen, and those that tie */
    int2 before_warp[kWarp]; /* those of all earlier warps */
    uint16_t staged[kWarp][kStagedPlaces]; /* each warp's next chosen, or sifted, candidates */
    Threshold threshold;
};

/* A long list repays a shorter loop for the first pass, in which every rank is in the running. */
template <bool kIsLong>
DEVICE void count_digits(SelectShared &shared, HeldRanks &ranks, uint32_t least, int pass) {
    int32_t *counts = &shared.counts[pass][0].x;
    if (kIsLong && pass == 0)
        return ranks.for_each(
            [&](uint32_t rank, int) { atomicAdd(&counts[rank >> digit_shift(0)], 1); });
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
    if (cluster_size() == 1)
        return blocks ? own : sum;
#pragma unroll
    for (int block = 0; block < SELECT_MOST_BLOCKS; block++) {
        const int2 part = cluster_load(own, block, block < blocks);
        sum = {sum.x + part.x, sum.y + part.y};
    }
    return sum;
}

/* The lanes hold counts by descending rank. Gives the lane that holds the last of `places`, and
 * takes away the places that earlier lanes fill. */
DEVICE int lane_of_last(int32_t count, int32_t &places) {
    const int32_t through = lanes_scan(count);
    const int lane = __popc(__ballot_sync(kAllLanes, through < places));
    places -= __shfl_sync(kAllLanes, through - count, lane);
    return lane;
}

/* Narrows the threshold to the digit that holds its last place, by the cluster's counts. The last
 * digit is a bit shorter than the others, so its upper bins hold ranks above the threshold. */
DEVICE Threshold narrowed_by_warp(const SelectShared &shared, Threshold threshold, int pass) {
    const int shift = digit_shift(pass);
    const int own = kWarp - 1 - lane_index();
    const bool is_used = 2 * kWarp * own <= threshold.spread >> shift;
    int32_t ties = threshold.ties;
    const int2 bands = cluster_sum(shared.band_counts[pass][own], is_used ? cluster_size() : 0);
    const int band = kWarp - 1 - lane_of_last(bands.x + bands.y, ties);
    const int2 pairs = cluster_sum(shared.counts[pass][band * kWarp + own], cluster_size());
    const int lane = lane_of_last(pairs.x + pairs.y, ties);
    const int32_t lower = __shfl_sync(kAllLanes, pairs.x, lane);
    const int32_t upper = __shfl_sync(kAllLanes, pairs.y, lane);
    const bool is_upper = ties <= upper;
    const uint32_t digit = 2 * (band * kWarp + kWarp - 1 - lane) + is_upper;
    ties -= is_upper ? 0 : upper;
    return {threshold.least + (digit << shift), (1U << shift) - 1, ties,
            ties == (is_upper ? upper : lower)};
}

/* The whole cluster must call it, once it has counted the pass's digits. */
DEVICE Threshold narrowed(SelectShared &shared, Threshold threshold, int pass) {
    const int warp = warp_index();
    __syncthreads();
#pragma unroll 1
    for (int band = warp; band < kWarp; band += blockDim.x / kWarp) {
        const int2 pair = shared.counts[pass][band * kWarp + lane_index()];
        const int2 sums = {warp_sum(pair.x), warp_sum(pair.y)};
        if (lane_index() == 0)
            shared.band_counts[pass][band] = sums;
    }
    cluster_sync();
    if (warp == 0) {
        threshold = narrowed_by_warp(shared, threshold, pass);
        if (lane_index() == 0)
            shared.threshold = threshold;
    }
    __syncthreads();
    threshold = shared.threshold;
    threshold.is_exact = uniform(threshold.is_exact);
    return threshold;
}

/* The sums of `own` over all earlier threads' warps. The whole cluster must call it, and then
 * cluster_wait before it exits. */
DEVICE int2 sum_before_warp(SelectShared &shared, int2 own) {
    const int warp = warp_index();
    own = {warp_sum(own.x), warp_sum(own.y)};
    if (lane_index() == 0)
        shared.warp_chosen[warp] = own;
    cluster_sync();
    if (warp == 0) {
        const bool exists = lane_index() < blockDim.x / kWarp;
        const int2 &of_warp = shared.warp_chosen[lane_index()];
        const int2 others = cluster_sum(of_warp, exists ? cluster_rank() : 0);
        own = exists ? of_warp : int2{};
        shared.before_warp[lane_index()] = {warp_sum(others.x) + lanes_scan(own.x) - own.x,
                                            warp_sum(others.y) + lanes_scan(own.y) - own.y};
    }
    __syncthreads();
    cluster_arrive();
    return shared.before_warp[warp];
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

/* Lists those of the candidates [start, end) whose ranks reach `least`, and returns whether they
 * fit. If so, `ranks` then holds them. It must hold the first of all on entry. */
DEVICE bool sift(uint16_t (&sifted)[kStagedPlaces], HeldRanks &ranks, const candidates &list,
                 int32_t start, int32_t end, uint32_t least) {
    int32_t count = 0;
    uint32_t reached = ranks.reaching(least);
#pragma unroll 1
    for (int32_t first = start;;) {
        uint32_t mask = transposed(reached);
        const int32_t through = count + lanes_scan(__popc(mask));
        count = __shfl_sync(kAllLanes, through, kWarp - 1);
        if (uniform(count > kStagedPlaces))
            return false;
#pragma unroll 1
        for (int32_t place = through - __popc(mask); mask; mask &= mask - 1)
            sifted[place++] = first - start + lane_index() * kWarp + __ffs(mask) - 1;
        first += SELECT_WARP_SCORES;
        if (first >= end)
            break;
        ranks.load_scores<true>(list, first, end);
        reached = ranks.scores_reaching(least);
    }
    __syncwarp();
    ranks.gather(list, start, sifted, count);
    return true;
}

/* store_chosen for `count` sifted candidates. */
template <class Store>
DEVICE void store_sifted(const uint16_t (&sifted)[kStagedPlaces], int32_t count, Chosen chosen,
                         int32_t first, int32_t ties, int2 before, Store store) {
    const uint32_t own = 1U << lane_index();
#pragma unroll 1
    for (int word = 0; word * kWarp < count; word++) {
        const uint32_t surely = __shfl_sync(kAllLanes, chosen.surely, word);
        const uint32_t tied = __shfl_sync(kAllLanes, chosen.tied, word);
        const int32_t ties_before = before.y + __popc(tied & own - 1);
        if (surely & own || (tied & own && ties_before < ties))
            store(before.x + __popc(surely & own - 1) + min(ties_before, ties),
                  first + sifted[word * kWarp + lane_index()]);
        before = {before.x + __popc(surely), before.y + __popc(tied)};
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

/* Which candidates of its segment a warp keeps in registers from pass to pass. */
enum class Holding {
    kNone,
    kSifted,
    kAll
};

/* Stores the k best of more than k candidates. `ahead` is the distance in bytes to the scores of a
 * list that a later block will take, or 0. Sifting takes registers, so only kernels for long lists
 * have it. */
template <bool kSifts, class Store>
DEVICE void store_best(SelectShared &shared, SelectTeam team, const candidates &list, int32_t k,
                       int64_t ahead, Store store) {
    const bool is_alone = list.count <= SELECT_WARP_SCORES;
    /* Segments are whole runs, so that only the list's last run is partly filled. */
    const int32_t runs = (list.count - 1 >> (__ffs(team.threads * kRunScores) - 1)) + 1;
    const int32_t segment = is_alone ? SELECT_WARP_SCORES : runs * kRunScores * kWarp;
    const int32_t start = uniform(team.thread / kWarp * segment);
    int32_t end = min(start + segment, list.count);
    const int last_pass = list.dtype == ATTN_F32 ? RADIX_PASSES - 1 : 1;
    const int score_bytes = list.dtype == ATTN_F32 ? 4 : 2;
    auto &staged = shared.staged[threadIdx.x / kWarp];

    constexpr int kCounting = RADIX_PASSES, kStoring = kCounting + 1;
    Holding holding = segment <= SELECT_WARP_SCORES ? Holding::kAll : Holding::kNone;
    HeldRanks ranks;
    Threshold threshold = {0, UINT32_MAX, k, false};
    Chosen chosen = {};
    int2 before = {};
#pragma unroll 1
    for (int pass = is_alone ? kStoring : 0; pass <= kStoring; pass++) {
        /* Digits are counted from the segment's end, so that sifting finds its start in registers.
         */
        const bool falls = kSifts && pass < kCounting && holding == Holding::kNone;
#pragma unroll 1
        for (int32_t done = 0; start + done < end; done += SELECT_WARP_SCORES) {
            const int32_t first =
                start + (falls ? (end - 1 - start & -SELECT_WARP_SCORES) - done : done);
            const int32_t line = first + lane_index() * kWarp;
            if (pass == 0 || is_alone || holding == Holding::kNone) {
                ranks.load_scores<kSifts>(list, first, end);
                if (falls && pass == 0 && first > start)
                    prefetch_line(list.scores + int64_t{line - SELECT_WARP_SCORES} * score_bytes);
                ranks.rank_scores();
            }
            if (pass < kCounting) {
                if (pass == 0 && ahead && holding == Holding::kAll && line < end)
                    prefetch_line(list.scores + ahead + line * score_bytes);
                count_digits<kSifts>(shared, ranks, threshold.least, pass);
                continue;
            }
            if (is_alone)
                threshold = ranks.bisect(k);
            if (pass == kCounting || is_alone || holding == Holding::kNone)
                chosen = ranks.compare(threshold);
            if (pass == kCounting)
                before = {before.x + __popc(chosen.surely), before.y + __popc(chosen.tied)};
            else if (kSifts && holding == Holding::kSifted)
                store_sifted(staged, ranks.count, chosen, first, threshold.ties, before, store);
            else
                store_chosen(staged, chosen, first, threshold.ties, before, store);
        }
        if (pass < kCounting) {
            threshold = narrowed(shared, threshold, pass);
            if (pass == last_pass || threshold.is_exact)
                pass = kCounting - 1;
            /* The padding of held ranks is 0, and must be out of the running. */
            if (kSifts && holding == Holding::kNone && segment <= kMostSifted && start < end &&
                uniform(threshold.least > 0) &&
                sift(staged, ranks, list, start, end, threshold.least)) {
                holding = Holding::kSifted;
                end = start + 1;
            }
        } else if (pass == kCounting) {
            before = sum_before_warp(shared, before);
        }
    }
    if (!is_alone)
        cluster_wait(); /* others may still be reading this block's counts */
}

/* Calls store(place, candidate) for each of the k places, with -1 for padding. */
template <bool kSifts, class Store>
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
        store_best<kSifts>(shared, team, list, contested, ahead, store);
}
