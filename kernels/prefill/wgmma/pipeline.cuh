/* What the warps of the wgmma prefill kernel share. One warpgroup produces and two or three
 * consume:
 *
 *   scheduler     claims the next tile and posts it as a job
 *   Q warp        loads the tile's queries, and stores its output from the same buffer
 *   K and V warps load its blocks, last first: by TMA if all of a block's keys are live and the
 *                 page size allows, and otherwise row by row, with zeros for the other keys
 *   dequantisers  a second producer warpgroup converts in place each tile that wgmma does not take
 *                 as it is stored: dequantiser.cuh for one format, converter.cuh for any
 *   consumers     take 64 rows each through QK, softmax and PV */
#pragma once

#include <algorithm>

#include "common/job_ring.cuh"
#include "common/mask_spans.cuh"
#include "common/pipe.cuh"
#include "contract/launch.h"
#include "formats/group_scales.cuh"

namespace prefill {

constexpr int kKeys = Traits::kTileKeys; /* keys in a block */
constexpr int kGroupThreads = 128;
constexpr int kConsumers = Traits::kTileRows / 64; /* warpgroups */
constexpr int kConsumerWarps = 4 * kConsumers;
constexpr bool kDequantises = Traits::kConverts || kBytesOf<Traits::kKvDtype> == 1;
constexpr bool kConvertsQueries = Traits::kConverts || Traits::kQDtype != Traits::kQkType;
constexpr bool kConvertsKeys = Traits::kKvDtype != Traits::kQkType;
constexpr int kProducers = 1 + kDequantises; /* warpgroups */
/* With Q in registers, QK reads a third less shared memory, and Q's buffer is free at once. */
constexpr bool kQueriesInRegisters = Traits::kQkDim + Traits::kVDim <= HELD_QUERIES_MOST_CHANNELS;

/* Rows of kDim channels of a type, padded to whole lines. */
template <int kRows, int kDim, attn_dtype kType>
struct TileOf : SharedTile<kRows, (kDim * kBytesOf<kType> + 127) / 128 * 128> {
    static constexpr int kLineChannels = 128 / kBytesOf<kType>;
};

using QueryTile = TileOf<Traits::kTileRows, Traits::kQkDim, Traits::kQkType>;
using OutputTile = TileOf<Traits::kTileRows, Traits::kVDim, Traits::kOutDtype>;
using KeyTile = TileOf<kKeys, Traits::kQkDim, Traits::kQkType>;
using ValueTile = TileOf<kKeys, Traits::kVDim, Traits::kPvType>;

/* The part of each tile that its copy from memory fills. That is all of it, or if the tile is
 * dequantised, its last slabs: so each row's codes lie within that row's own lines. A kernel for
 * any format uses the first slabs instead, as many as the run's format needs. A row's scales by
 * group land in its first chunk. */
constexpr attn_dtype kLandingType = Traits::kConverts ? Traits::kQkType : Traits::kKvDtype;
using QueryLanding = TileOf<Traits::kTileRows, Traits::kQkDim, Traits::kQDtype>;
constexpr int kLandingCodes = kScalesByGroup ? 2 : 1; /* in an element */
using KeyLanding = TileOf<kKeys, Traits::kQkDim / kLandingCodes, kLandingType>;
using ValueLanding = TileOf<kKeys, Traits::kVDim / kLandingCodes, kLandingType>;

/* The slabs of a landing that rows of `dtype` fill, and the elements in each line of them. */
struct Lines {
    int slabs;
    int elements;
};

template <class Landing>
DEVICE Lines lines_of(attn_dtype dtype) {
    if (!Traits::kConverts || dtype == Traits::kQkType)
        return {Landing::kSlabs, Landing::kLineChannels};
    return {max(Landing::kSlabs / 2 / channels_per_element(dtype), 1), Landing::kLineBytes};
}

/* QK takes 32 bytes of each row in a step. */
constexpr int kQkSteps = Traits::kQkDim * kBytesOf<Traits::kQkType> / 32;
constexpr int kQueryBytes =
    QueryTile::kBytes > OutputTile::kBytes ? QueryTile::kBytes : OutputTile::kBytes;

/* An f16 kernel that reads an expanded cache may be given bf16 queries, which the expanding kernel
 * has found to fit f16. This converts a lane's, once they are in registers. */
template <int kSteps>
DEVICE void queries_to_f16(uint32_t (&queries)[kSteps][4], const run_params &params) {
    if (Traits::kKvDtype == ATTN_F16 && RARELY(params.q.dtype == ATTN_BF16)) {
#pragma unroll
        for (int i = 0; i < 4 * kSteps; i++) {
            uint32_t &pair = queries[i / 4][i % 4];
            pair = pack_pair<ATTN_F16>(bf16_decode(pair), bf16_decode(pair >> 16));
        }
    }
}

constexpr int kStageBytes = KeyTile::kBytes + ValueTile::kBytes;
constexpr int kSignalBytes = Traits::kConverts ? 16384 : 2048; /* at most */
/* Converting takes so long that a fourth stage pays. */
constexpr int kStages = std::min(Traits::kConverts ? 4 : 3,
                                 (Traits::kSharedBytes - kQueryBytes - kSignalBytes) / kStageBytes);

static_assert(Traits::kThreads == (kProducers + kConsumers) * kGroupThreads, "whole warpgroups");
static_assert(Traits::kQkDim % 16 == 0 && Traits::kVDim % 16 == 0, "rows are whole steps");
static_assert(!MAY_HAVE(FEATURE_SELECTED_PAGES), "selected pages are decode work");

/* The registers of a thread in each kind of warpgroup. They must add up to no more than the block
 * was launched with, or setmaxnreg waits for ever. */
template <int kOfProducer, int kOfDequantiser>
struct Registers {
    static constexpr int kInAll = 65536 / Traits::kThreads / 8 * 8 * (kProducers + kConsumers);
    static constexpr int kProducer = kOfProducer;
    static constexpr int kDequantiser = kOfDequantiser;
    static constexpr int kConsumer = (kInAll - kProducer - kDequantiser) / kConsumers / 8 * 8;
};

constexpr bool kMayHaveMask = MAY_HAVE(ATTN_INPUT_MASK | ATTN_INPUT_BIAS);

struct JobMask {
    key_range clear; /* see narrow_to_mask */
    BiasForm bias;   /* that the job's unmasked blocks still need */

    DEVICE void narrow(const run_params &params, work_item &item) {
        if (run_has_mask_spans(&params))
            narrow_to_mask(params, item, clear);
    }
};

struct NoJobMask {
    DEVICE void narrow(const run_params &, work_item &) {}
};

struct Job : ::Job {
    static constexpr bool kPipelined = true; /* see ScorePolicy */

    key_range live; /* keys that hold real data, and so are safe to load even if not needed */
    int first_key;  /* the first key of block 0 */
    int blocks;     /* at least 1; 0 marks the end of the queue */
    key_range unmasked_blocks; /* the blocks that lie wholly within `unmasked` */
    float tanh_scale;          /* see ScorePolicy::tanh_scale */
    float value_scale;
    bool all_boxes; /* TMA loads all its blocks, so consumers need no proxy fence */
    bool staged;    /* its output goes through shared memory and TMA, not straight from registers */
    std::conditional_t<kMayHaveMask, JobMask, NoJobMask> mask;

    DEVICE void open(const run_params &params) {
        mask.narrow(params, item);
        ::Job::open(params);
    }

    DEVICE int key_of_block(int block) const {
        return first_key + block * kKeys;
    }

    /* What to add to the number of a key after the kept leading keys, to get its index. */
    DEVICE int gap() const {
        return MAY_HAVE(FEATURE_KEPT_KEYS) ? item.gap : 0;
    }

    /* Whether all of a block's keys are live, and lie after any gap. */
    DEVICE bool is_live(int block) const {
        return key_of_block(block) >= (gap() ? inputs.source.order.kept : live.begin) &&
               key_of_block(block + 1) <= live.end;
    }
};

/* The scheduler is at most one job ahead of the K warp, which is at most kStages blocks ahead of
 * the consumers, which still need the job before theirs. */
constexpr int kJobs = 8;
static_assert(kJobs >= kStages + 4, "a job could be overwritten while in use");

struct Buffers {
    char queries[kQueryBytes]; /* and, if Q is in registers, the output */
    char keys[kStages][KeyTile::kBytes];
    char values[kStages][ValueTile::kBytes];

    /* The shared address of a stage's KeyLanding or ValueLanding. */
    DEVICE uint32_t landing(bool of_keys, int stage) {
        const uint32_t first = of_keys ? shared_address(keys[1]) - KeyLanding::kBytes
                                       : shared_address(values[1]) - ValueLanding::kBytes;
        return first + stage * (of_keys ? KeyTile::kBytes : ValueTile::kBytes);
    }
};

constexpr int kDequantisers = 4; /* warps */

/* A ring of tiles, which pass through the dequantisers if kHasCodes. */
template <int kCount, bool kHasCodes>
struct TilePipe : Pipe<kCount> {
    Barrier codes[kHasCodes ? kCount : 1];

    DEVICE void init(int landing_arrivals = 1) {
        Pipe<kCount>::init(kHasCodes ? kDequantisers : landing_arrivals, kConsumerWarps);
        for (int stage = 0; kHasCodes && stage < kCount; stage++)
            codes[stage].init(landing_arrivals);
    }

    /* The barrier that a tile's copies complete. */
    DEVICE Barrier &landed(Cursor<kCount> at = {}) {
        return kHasCodes ? codes[at.stage()] : this->full[at.stage()];
    }
};

/* A block's scales by token. A channel is code * scale - zero, times its key's factor in K, and
 * times the reference in V: see block_scales.cuh. */
struct BlockScales {
    float2 rows[kKeys]; /* scale and zero */
    float factors[kKeys];
    float reference;
};

/* The loading warp arrives twice for each block: for its codes, and for its scales. */
struct ScaledPipe : TilePipe<kStages, true> {
    BlockScales scales[kStages];

    DEVICE void init() {
        TilePipe::init(2);
    }

    /* Each consumer lane may have read the factors or the reference. */
    DEVICE void release(Cursor<kStages> at) {
        empty[at.stage()].arrive();
    }
};

using BlockPipe =
    std::conditional_t<Traits::kConverts, ScaledPipe, TilePipe<kStages, kDequantises>>;

struct Signals {
    TilePipe<1, kConvertsQueries> queries;
    BlockPipe keys;
    BlockPipe values;
    JobRing<Job, kJobs> jobs;

    DEVICE void init() {
        queries.init();
        keys.init();
        values.init();
        jobs.init(1);
        /* The two warm-up jobs, with no rows and no keys: the scheduler's, and the consumers',
         * which they find in the place before job 0. */
        jobs.jobs[jobs.kSpare].item = {};
        Job &before_first = jobs.jobs[kJobs - 1];
        before_first = {};
        before_first.scale = 1.0F;
    }

    /* Keys that wgmma takes as they are stored do not pass through the dequantisers. */
    DEVICE void await_keys(Cursor<kStages> at) {
        (kConvertsKeys ? keys.full[at.stage()] : keys.landed(at)).wait(at.parity());
    }
};

} // namespace prefill
