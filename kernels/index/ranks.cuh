/* The ranks of up to 1,024 candidates, in a warp's registers. Lane l has candidates 32 i + l. */
#pragma once

#include "common/warp.cuh"
#include "contract/ops/top_k.h"
#include "ptx/scores.cuh"

constexpr int kRunScores = 8; /* of a lane, which are used or skipped together */

/* The ranks from `least` to least + spread tie for the last places, and `ties` of them fit. */
struct Threshold {
    uint32_t least;
    uint32_t spread;
    int32_t ties;
    int32_t is_exact; /* all of them fit */
};

/* Bit b of lane l is for candidate 32 l + b. */
struct Chosen {
    uint32_t surely;
    uint32_t tied;
};

/* Transposes the warp's 32 x 32 bits, by swapping ever smaller corners. */
DEVICE uint32_t transposed(uint32_t bits) {
    uint32_t low = 0xFFFF;
#pragma unroll
    for (int step = kWarp / 2; step; step /= 2, low ^= low << step) {
        const uint32_t other = __shfl_xor_sync(kAllLanes, bits, step);
        const uint32_t kept = lane_index() & step ? ~low : low;
        bits = (bits & kept) | ((lane_index() & step ? other >> step : other << step) & ~kept);
    }
    return bits;
}

struct HeldRanks {
    uint32_t of[SELECT_LANE_SCORES];
    int32_t count;

    template <class Body>
    DEVICE void for_each(Body body) {
#pragma unroll
        for (int run = 0; run < SELECT_LANE_SCORES; run += kRunScores) {
            if (run * kWarp >= count)
                return;
#pragma unroll
            for (int i = run; i < run + kRunScores; i++)
                body(of[i], i);
        }
    }

    /* Leaves the bits of f32 scores, not yet ranks. Places past `end` hold NaN. They come after
     * every candidate, so they lose every tie. */
    template <bool kMostlyFull>
    DEVICE void load_scores(const candidates &list, int32_t first, int32_t end) {
        count = end - first;
        const int32_t own = first + lane_index();
        if (kMostlyFull && list.dtype == ATTN_F32 && count >= SELECT_WARP_SCORES) {
            const uint32_t *from = reinterpret_cast<const uint32_t *>(list.scores) + own;
            for_each([&](uint32_t &x, int i) { x = __ldcg(from + i * kWarp); });
        } else if (list.dtype == ATTN_F32) {
            const uint32_t *from = reinterpret_cast<const uint32_t *>(list.scores) + own;
            for_each([&](uint32_t &x, int i) { x = load_or_ones(from, i * kWarp, end - own); });
        } else {
            const uint16_t *from = reinterpret_cast<const uint16_t *>(list.scores) + own;
            for_each([&](uint32_t &x, int i) { x = load_or_ones(from, i * kWarp, end - own); });
            for_each([&](uint32_t &x, int) { x = f32_bits(half_decode(list.dtype, x)); });
        }
    }

    DEVICE void rank_scores() {
        for_each([&](uint32_t &x, int) { x = rank_of_bits(canonical_bits(f32_from_bits(x))); });
    }

    /* As `reaching`, but before rank_scores, for a `least` that is no lower than the rank of -inf.
     */
    DEVICE uint32_t scores_reaching(uint32_t least) {
        const uint32_t ordered = least - 1;
        const float bound = f32_from_bits(ordered & F32_SIGN ? ordered ^ F32_SIGN : ~ordered);
        uint32_t mask = 0;
        for_each([&](uint32_t bits, int i) {
            if (f32_from_bits(bits) >= bound)
                mask |= 1U << i;
        });
        return mask;
    }

    /* Loads the candidates first + places[i] instead, at most one run of them. */
    DEVICE void gather(const candidates &list, int32_t first, const uint16_t *places,
                       int32_t wanted) {
        count = wanted;
#pragma unroll
        for (int i = 0; i < kRunScores; i++) {
            const int32_t place = i * kWarp + lane_index();
            const float score =
                place < count ? float_load(list.scores, list.dtype, first + places[place]) : NAN;
            of[i] = rank_of_bits(canonical_bits(score));
        }
    }

    /* Bit i says whether of[i] is at least `least`. */
    DEVICE uint32_t reaching(uint32_t least) {
        uint32_t mask = 0;
        for_each([&](uint32_t rank, int i) {
            if (rank >= least)
                mask |= 1U << i;
        });
        return mask;
    }

    DEVICE Chosen compare(const Threshold &threshold) {
        Chosen chosen = {};
        uint32_t least = threshold.least;
#pragma unroll 1
        for (int turns = threshold.is_exact ? 1 : 2; turns; turns--) {
            const uint32_t mask = transposed(reaching(least));
            chosen = {mask, chosen.surely & ~mask};
            least += threshold.spread + 1;
        }
        return chosen;
    }

    /* The threshold of the k best, for a list that is held whole, by bisection. */
    DEVICE Threshold bisect(int32_t k) {
        Threshold threshold = {0, UINT32_MAX, k, false};
#pragma unroll 1
        while (threshold.spread && !threshold.is_exact) {
            threshold.spread /= 2;
            const uint32_t middle = threshold.least + threshold.spread + 1;
            const int32_t reached = uniform(warp_sum(__popc(reaching(middle))));
            if (reached < k)
                threshold.ties = k - reached;
            else
                threshold.least = middle;
            threshold.is_exact = reached == k;
        }
        return threshold;
    }
};
