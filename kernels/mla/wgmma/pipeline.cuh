/* What the four warpgroups of the wgmma MLA kernel share. An item's 64 rows of output alone fill
 * half of an SM's registers, so the warpgroups divide the steps and not the rows:
 *
 *   producer  one scheduler warp posts jobs, and loader warps each fill a part of a stage
 *   QK        holds Q, and takes each block of keys through QK, the score policy and the softmax
 *   PV (two)  each multiplies P by 256 channels of V, and holds that half of the output
 *
 * A job's blocks of K pass through a ring of loaded stages, each followed by the block of V unless
 * V lies within K. P goes from the QK warpgroup to the PV warpgroups through a second ring.
 *
 * qk.cuh and pv.cuh are for a 16-bit cache, and those in codes/ for an 8-bit one. */
#pragma once

#include "common/job_ring.cuh"
#include "common/pipe.cuh"
#include "mla/groups.cuh"
#include "ptx/tma.cuh"
#include "ptx/wgmma.cuh"

namespace mla {

/* Whether stages hold codes. Those of a grouped cache are dequantised by the PV warps. */
constexpr bool kHasCodes = kBytesOf<Traits::kKvDtype> == 1 && !kGrouped;
/* Whether the loaders are gatherer.cuh's. */
constexpr bool kGathers = !kHasCodes && ScorePolicy<Job>::kTakesSeenKeys;
constexpr bool kFp8Qk = Traits::kQkType == ATTN_E4M3;
constexpr bool kDequantisesKeys = kHasCodes && !kFp8Qk;

constexpr int kRows = Traits::kTileRows;
constexpr int kKeys = Traits::kTileKeys;
constexpr int kSlabDim = kHasCodes ? 128 : 64;
constexpr int kGroupWarps = 4;
constexpr int kLoaderWarps = kHasCodes ? 2 : 3;
constexpr int kPvWarps = 2 * kGroupWarps;
constexpr int kStages = !kHasCodes ? 5 : kFp8Qk ? 4 : 3; /* as many as fit */
constexpr int kProbStages = kHasCodes ? 2 : 4;
/* With a 16-bit cache, Q comes through the ring, in this many stages before a job's first block. */
constexpr int kQueryStages = kHasCodes ? 0 : kRows / kKeys;
/* This many channels of Q stay in the QK warpgroup's registers, and the rest in shared memory. That
 * makes room for the ring, and saves reads of shared memory that would otherwise limit QK. Masks
 * and scales by group need some of those registers. */
constexpr bool kHoldsMore = !kGrouped && !MAY_HAVE(ATTN_INPUT_MASK);
constexpr int kHeldDim = kHasCodes ? 0 : kHoldsMore ? 448 : 384;
/* The bytes of a key's slabs. 576 codes leave half of the last one empty. */
constexpr int kStageRowBytes = (kKeyDim + kSlabDim - 1) / kSlabDim * 128;

using StageTile = SharedTile<kKeys, kStageRowBytes>;
using QueryTile = SharedTile<kRows, kFp8Qk ? kStageRowBytes : 2 * (kKeyDim - kHeldDim)>;
using ProbTile = SharedTile<kRows, 2 * kKeys * kProbStages>; /* P's stages, side by side in a row */
using ScoreTile = SharedTile<kRows, 4 * kKeys>;              /* see codes/scores.cuh */

static_assert(kRows == 64, "one wgmma of rows");

enum NamedBarrier {
    kQkBarrier = 1,
    kPvBarrier
};

struct BlockedJob : Job {
    int first_key; /* the first key of block 0, a multiple of kKeys */
    int blocks;    /* -1 marks the end of the work */
    bool combines; /* see work_header.early_merges */
};

/* The scheduler is at most one job ahead of the loaders. They are at most kStages ahead of the QK
 * warpgroup, which is at most kProbStages ahead of the PV warpgroups. Every job takes at least
 * kQueryStages stages of the first ring and one of the second. Where kQueryStages is 0, the
 * scheduler waits for a QK warp to ask as well, and so is at most one job ahead of that too. */
constexpr int kAskingWarps = kLoaderWarps + (kQueryStages == 0);
constexpr int kJobs = kQueryStages ? 16 : 4;
static_assert(kJobs >= kProbStages + 2 + (kQueryStages ? kStages : 0), "see above");

/* What the QK warpgroup sends with a stage of P: the factors by which to rescale the output. A job
 * ends with one more stage, which has no P and brings the rows' final softmax states. */
union RowStats {
    float2 factors[kRows / 2]; /* Rescale::factor, for each lane's two rows */
    softmax_state states[kRows];
};

/* A lane's addresses in one row of a stage, as groups.cuh wants them. */
struct RowPlace {
    uint32_t row; /* of chunk 0, which the swizzle has moved */

    DEVICE uint32_t operator()(int line, int byte = lane_index() % kRowLanes * kChunkBytes) const {
        return (row ^ byte) + line * StageTile::kSlabBytes;
    }
};

struct Shared {
    char ring[kStages][StageTile::kBytes];
    char queries[QueryTile::kBytes];
    char probs[ProbTile::kBytes];
    char scores[kDequantisesKeys ? ScoreTile::kBytes : kChunkBytes];
    float query_factors[kDequantisesKeys ? kRows : 4]; /* see DequantisingProduct */
    RowStats stats[kProbStages];
    Pipe<kStages> loaded;
    Pipe<kProbStages> scored;
    Barrier landed[kStages]; /* if kGrouped: the PV warps may take a stage, and make it full */
    uint32_t seen[kStages];  /* if kGathers: a bit for each of a stage's keys that the query sees */
    JobRing<BlockedJob, kJobs> jobs;
    Queues queues;
    Barrier first_found;
    work_item first; /* see first_item */
    bool came_last;  /* this block stored the last of its item's splits */

    DEVICE void init() {
        for (int stage = 0; stage < kStages; stage++) {
            loaded.full[stage].init(kGrouped ? kPvWarps : kLoaderWarps);
            loaded.empty[stage].init(kPvWarps);
            if constexpr (kGrouped)
                landed[stage].init(kLoaderWarps);
        }
        for (int stage = 0; stage < kProbStages; stage++) {
            scored.full[stage].init(kGroupWarps);
            scored.empty[stage].init(kPvWarps);
        }
        first_found.init(1);
        jobs.init(kAskingWarps);
    }

    DEVICE RowPlace place_of(Cursor<kStages> at, int row) const {
        return {shared_address(ring[at.stage()]) + StageTile::offset(row, 0)};
    }

    /* The item of job 0, which is known before the prior kernel ends and so can be prefetched. It
     * has no rows if there is no job. */
    DEVICE const work_item &first_item() {
        first_found.wait(0);
        return first;
    }
};

/* Copies rows of a stage by cp.async, eight lanes to a row: four rows from `first` on, and so on in
 * steps of `step`. Lane i passes row i. */
template <class Policy>
DEVICE void copy_stage_rows(uint32_t stage, const Row &own, uint32_t first, int step,
                            Policy policy) {
    constexpr int kLast = StageTile::kSlabs - 1;
    const int chunk = lane_index() % StageTile::kLineChunks;
#pragma unroll 1
    for (; first < kWarp; first += step) {
        const int number = first + lane_index() / StageTile::kLineChunks;
        const Row row = own.of_lane(number);
        const uint32_t to = stage + StageTile::offset(number, chunk);
        const auto copy = [&](int slab) {
            row.copy(to + slab * StageTile::kSlabBytes,
                     slab * StageTile::kLineBytes + chunk * kChunkBytes, policy);
        };
        /* Usually all slabs but the last lie in the row's first piece, and need no test. */
        if (own.front_bytes >= kLast * StageTile::kLineBytes) {
#pragma unroll
            for (int slab = 0; slab < kLast; slab++)
                copy_chunk(to + slab * StageTile::kSlabBytes,
                           row.front + chunk * kChunkBytes + slab * StageTile::kLineBytes,
                           row.front, policy);
        } else {
#pragma unroll 2
            for (int slab = 0; slab < kLast; slab++)
                copy(slab);
        }
        copy(kLast);
    }
}

} // namespace mla
