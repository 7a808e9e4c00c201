/* What the warps that work on tiles share. One warpgroup produces and two consume:
 *
 *   scout     claims a ticket just before it is needed, and posts the job
 *   queries   loads the job's packed rows, and stores its output from the same buffer
 *   keys      load its blocks, last first, by TMA where a block is all live and the pages allow,
 *   values    and otherwise row by row with zeros for the rest
 *   consumers take 64 rows each through QK, softmax and PV */
#pragma once

#include "common/job.cuh"
#include "sm90/barrier.cuh"

namespace tiles {

constexpr int kDim = Traits::kDim;
constexpr int kKeys = Traits::kTileKeys;
constexpr int kGroupThreads = 128;
constexpr int kConsumers = Traits::kTileRows / 64; /* warpgroups */
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr int kStages = kDim == 256 ? 2 : 3;
/* Queries in registers spare shared memory a third of QK's reads, and free their buffer at once. */
constexpr bool kQueriesInRegisters = kDim <= 128;

using QueryTile = SharedTile<Traits::kTileRows, Traits::kQRowBytes>;
using KvTile = SharedTile<kKeys, Traits::kQRowBytes>;

struct Job : ::Job {
    key_range live; /* keys that are safe to load, though the item may not need them all */
    int first_key;  /* where its first block begins */
    int blocks;     /* at least 1; 0 says that the queue is empty */
    bool staged;    /* its output goes through shared memory and TMA, not straight from registers */
};

/* The scout is at most one job ahead of the keys, which are at most kStages blocks ahead of the
 * consumers, which still need the job before theirs. So no job is overwritten while in use. */
constexpr int kJobs = 8;
static_assert(kJobs >= kStages + 4, "see above");
static_assert(Traits::kThreads == (1 + kConsumers) * kGroupThreads, "one producer warpgroup");

struct Buffers {
    char queries[QueryTile::kBytes];
    char keys[kStages][KvTile::kBytes];
    char values[kStages][KvTile::kBytes];
};

struct Signals {
    Pipe<1> queries;
    Pipe<kStages> keys;
    Pipe<kStages> values;
    Barrier job_wanted;
    Barrier job_posted[kJobs];
    Job jobs[kJobs];
    softmax_state parked[Traits::kTileRows];

    DEVICE void init() {
        queries.init(kConsumerWarps);
        keys.init(kConsumerWarps);
        values.init(kConsumerWarps);
        job_wanted.init(1);
        for (Barrier &posted : job_posted)
            posted.init(1);
        jobs[kJobs - 1] = {}; /* job -1, for the consumers' rehearsal */
        jobs[kJobs - 1].scale = 1.0F;
    }

    /* Job number `count`, once it is posted. */
    DEVICE const Job &job(uint32_t count) {
        job_posted[count % kJobs].wait(count / kJobs % 2);
        return jobs[count % kJobs];
    }
};

} // namespace tiles
