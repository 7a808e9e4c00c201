/* What the warps of kernel.cu share: the ring, the probabilities, and the count of turns. */
#pragma once

#include "mla/groups.cuh"

namespace mla {

constexpr int kKeys = Traits::kTileKeys;
constexpr int kSteps = kKeyDim / 16; /* of QK */

/* A team takes 32 rows. It has a QK warp for each 16 of them, and PV warps that divide the
 * channels. */
constexpr int kTeamBlocks = 2;
constexpr int kTeamPvWarps = 4;
constexpr int kTeams = Traits::kTileRows / (16 * kTeamBlocks);
constexpr int kQkWarps = kTeams * kTeamBlocks;

static_assert(Traits::kThreads == (kQkWarps + kTeams * kTeamPvWarps) * kWarp, "see above");
static_assert(kKeys == 16 && kKeys * kRowLanes == kTeamPvWarps * kWarp, "a team loads a slot");

/* QK reads one slot, PV reads the one before, and each team is loading another. */
constexpr int kSlots = 2 + kTeams;

/* The loaders test keys for the score policy, up to this many loads ahead. */
constexpr uint32_t kListedLoads = 32;

/* The steps of Q that a QK warp has registers for. */
constexpr int kHeldSteps = kTeams > 1 ? 26 : 32;

/* The first kCount chunks of each row of a slot, with the interface of a SharedTile. One chunk of
 * padding after each row frees ldmatrix of bank conflicts, and needs no address but the first. */
template <int kCount>
struct Slice {
    static constexpr int kChunks = kCount;
    static constexpr int kPitch = 2 * kKeyDim + kChunkBytes;

    static DEVICE uint32_t offset(int row, int chunk) {
        return row * kPitch + chunk * kChunkBytes;
    }

    static DEVICE uint32_t moved(uint32_t place, int rows, int chunks) {
        return place + offset(rows, chunks);
    }
};

using Slot = Slice<2 * kSteps>;

/* What a QK warp leaves for the PV warps. They lay out rows as it does, so each lane has its own
 * entry. */
union Handover {
    struct {
        uint4 probs[kWarp];        /* an A operand */
        float2 factors[kWarp / 4]; /* of a Rescale */
    };
    float4 softmax[kWarp]; /* after the last block: the maxima and the sums */
};

struct Shared {
    alignas(kChunkBytes) char slots[kSlots][kKeys * Slot::kPitch];
    uint4 queries[kQkWarps][kSteps - kHeldSteps][kWarp]; /* the steps that are not held */
    Handover handovers[2][kQkWarps];                     /* for even and odd blocks */
    bool is_unmasked[kListedLoads][kKeys];
    /* In a converting kernel: the factors of K and of V for even and odd loads, and what each QK
     * warp's rows of output are to be multiplied by in the end. See ScaleCorrection. */
    alignas(16) row_scaling factors[Traits::kConverts ? 2 : 1][2][kKeys];
    float references[kQkWarps];
    StretchedJob job;
    Queues queues;
    bool has_job;

    DEVICE uint32_t slot_of(uint32_t load) const {
        return shared_address(slots[load % kSlots]);
    }
};

static_assert(sizeof(Shared) <= Traits::kSharedBytes, "too little shared memory");

/* Whether converting K's first channels gives V, if V lies within K. */
DEVICE bool values_convert_as_keys(const run_params &params) {
    const cache_view &cache = params.cache;
    const slot_scales &k = cache.k_slots, &v = cache.v_slots;
    return !Traits::kConverts ||
           (!params.rope.pairs && cache.k.dtype == cache.v.dtype && k.dtype == v.dtype &&
            starts_alike(&k.scales, &v.scales) && starts_alike(&k.zeros, &v.zeros));
}

/* A job's loads, of 16 rows each: first its queries, and then each block of K, followed by the
 * block of V unless V lies within K.
 *
 *     in turn t    load t + kTeams starts, QK reads load t, and PV reads load t - 1
 *
 * The turns are -kTeams to `count`, and all warps end each one together. */
struct Loads {
    int of_queries;
    int shift; /* 1 if a block takes two loads */
    int count;

    DEVICE Loads(const run_params &params, const Job &job)
        : of_queries(uniform(ceil_div(job.item.rows, 16))),
          shift(uniform(!values_in_keys(params.cache) || !values_convert_as_keys(params))),
          count(uniform(of_queries +
                        (ceil_div(max(0, job.item.keys.end - first_key(job)), kKeys) << shift))) {}

    static DEVICE int first_key(const Job &job) {
        return job.item.keys.begin & -kKeys;
    }

    DEVICE int block_of(int load) const {
        return (load - of_queries) >> shift;
    }

    DEVICE bool has_values(int load) const {
        return load >= of_queries && ((load - of_queries) & shift) == shift;
    }
};

DEVICE void end_turns(int count = 1) {
#pragma unroll 1
    for (int turn = 0; turn < count; turn++)
        barrier_sync(1, Traits::kThreads);
}

} // namespace mla
