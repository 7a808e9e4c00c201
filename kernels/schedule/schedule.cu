/* The schedule kernel turns a batch's lengths into the work list, with a thread for each request.
 * The decisions are in contract/balance.h; this file makes them in parallel.
 *
 * A usual batch has too few threads to hide any latency, so its time is the length of its path
 * through this code. That is why the kernel is also built without FEATURES_SCHEDULED. */
#include "common/first_item.cuh"
#include "schedule/batch.cuh"

static_assert(SPLIT_WAYS * TEAM_SHIFTS == kWarp, "a lane models each way to run a queue");
static_assert(LENGTH_CLASSES == 2 * kWarp, "a lane sums two length classes");

constexpr int kStagedEntries = 384;

/* With OneBlock, the first entries of each queue are sorted and placed here, in shared memory, and
 * only then copied to the work list. */
__shared__ work_entry staged[QUEUE_KINDS][kStagedEntries];

struct Shared {
    Tally tally;
    int32_t entries[QUEUE_KINDS];
    uint32_t serial;
};

/* The serial number of the list being made. The first round's goes up by the number of rounds, and
 * the later rounds take the numbers between. */
static DEVICE uint32_t next_serial(const schedule_params &params) {
    const uint32_t step = params.round ? params.round : params.shape.rounds;
    return min(params.list.header[-params.round].serial, LAST_SERIAL - step) + step;
}

template <class Blocks>
static DEVICE void sum_loads(const Batch<Blocks> &batch, Tally &tally) {
    float sums[3 * QUEUE_KINDS] = {};
    batch.for_each([&](int, const work_entry &, const request_load &load) {
#pragma unroll
        for (int kind = 0; kind < QUEUE_KINDS; kind++) {
            sums[3 * kind] += load.kind == kind ? static_cast<float>(load.items) : 0.0F;
            sums[3 * kind + 1] += load.kind == kind ? load.keys : 0.0F;
            sums[3 * kind + 2] += load.kind == kind ? load.read_keys : 0.0F;
        }
    });
    block_sum(sums, reinterpret_cast<float *>(tally.loads));
}

/* The cost model's inputs that follow from the queues' loads, before any way to split is tried. */
struct Model {
    queue_load loads[QUEUE_KINDS];
    batch_bound bound;
    float units[QUEUE_KINDS];

    DEVICE Model(const work_shape &shape, const Tally &tally)
        : loads{tally.loads[QUEUE_DECODE], tally.loads[QUEUE_PREFILL]},
          bound(bound_of(&shape, loads)),
          units{split_unit(&shape, QUEUE_DECODE, loads), split_unit(&shape, QUEUE_PREFILL, loads)} {
    }
};

static DEVICE void add_to_trial(split_trial &trial, const request_load &load, float density) {
    split_trial own = {};
    trial_add(&own, &load, density);
    atomicAdd(&trial.extra_items, own.extra_items);
    atomicAdd(&trial.partial_rows, own.partial_rows);
    atomicMax(&trial.longest, own.longest);
}

/* Adds each request to the trial of every way to split. Most requests of a large batch are too
 * short for any way to split them, and are added just once, to the extra trial that all ways
 * share. */
template <class Blocks>
static DEVICE void try_splits(const Batch<Blocks> &batch, const Model &model, Tally &tally) {
    batch.for_each([&](int, const work_entry &, const request_load &load) {
#pragma unroll
        for (int kind = 0; kind < QUEUE_KINDS; kind++) {
            if (load.kind != kind)
                continue;
            const float unit = model.units[kind];
            if (splits_of(&load, split_density(unit, SPLIT_WAYS - 1)) == splits_of(&load, 0.0F)) {
                add_to_trial(tally.trials[kind][SPLIT_WAYS], load, 0.0F);
                continue;
            }
#pragma unroll
            for (int way = 0; way < SPLIT_WAYS; way++)
                add_to_trial(tally.trials[kind][way], load, split_density(unit, way));
        }
    });
    __syncthreads();
}

static DEVICE split_trial trial_of(const Tally &tally, queue_kind kind, int way) {
    return tally.trials[kind][way] + tally.trials[kind][SPLIT_WAYS];
}

struct Choice {
    int way;
    int team_shift;
};

/* Each lane models one way to split and one size of team. Among the fastest, the choice is the one
 * with the fewest splits and then the largest teams. */
template <class NsOf>
static DEVICE Choice choose_split(queue_kind kind, const Model &model, const Tally &tally,
                                  NsOf ns_of) {
    if (model.loads[kind].items == 0.0F)
        return {0, 0};
    const auto choice_of = [](int lane) {
        return Choice{lane / TEAM_SHIFTS, TEAM_SHIFTS - 1 - lane % TEAM_SHIFTS};
    };
    const Choice own = choice_of(lane_index());
    const float ns = ns_of(trial_of(tally, kind, own.way), own.team_shift);
    const int speed = -__float_as_int(ns); /* positive floats order as their bits do */
    return choice_of(__ffs(__ballot_sync(kAllLanes, speed == warp_max(speed))) - 1);
}

struct Decision {
    float decode_density;
    float prefill_density;
    int decode_workers; /* the most workers that may start on the decode queue */
    int team_shift;
    bool is_brief;

    DEVICE int splits(const request_load &load) const {
        return splits_of(&load, load.kind == QUEUE_DECODE ? decode_density : prefill_density);
    }
};

/* Every warp computes the same decision, so none has to wait for another. */
static DEVICE Decision decide(const work_shape &shape, const Model &model, const Tally &tally) {
    const Choice prefill =
        choose_split(QUEUE_PREFILL, model, tally, [&](const split_trial &trial, int) {
            return prefill_ns(&shape, model.loads, &model.bound, &trial);
        });
    const split_trial prefill_trial = trial_of(tally, QUEUE_PREFILL, prefill.way);
    const int workers =
        shape.workers - prefill_workers_of(&shape, model.loads, &model.bound, &prefill_trial);
    const Choice decode =
        choose_split(QUEUE_DECODE, model, tally, [&](const split_trial &trial, int team_shift) {
            return decode_ns(&shape, model.loads, &model.bound, &trial, workers, team_shift);
        });
    return {split_density(model.units[QUEUE_DECODE], decode.way),
            split_density(model.units[QUEUE_PREFILL], prefill.way), workers, decode.team_shift,
            suits_brief_loop(&shape, model.loads, &prefill_trial) &&
                shape.workers <= kStagedEntries};
}

template <class Blocks>
static DEVICE void count_classes(const work_list &list, const Batch<Blocks> &batch,
                                 const Decision &decision, Tally &tally) {
    batch.for_each([&](int index, const work_entry &entry, const request_load &load) {
        const int splits = decision.splits(load);
        if (entry.is_group)
            list.prefixes[index - batch.count()].splits = splits;
        atomicAdd(&tally.classes[load.kind][length_class(&load, splits)], 1);
    });
    __syncthreads();
}

/* The counting sort's prefix sum: replaces the size of each length class by the index of this
 * block's first entry in that class. */
template <class Blocks>
static DEVICE void start_classes(const Blocks &blocks, Shared &shared) {
    if (const int kind = threadIdx.x / kWarp; kind < QUEUE_KINDS) {
        int32_t *pair = &shared.tally.classes[kind][2 * lane_index()];
        const int through = lanes_scan(pair[0] + pair[1]);
        pair[1] = through - pair[1];
        pair[0] = pair[1] - pair[0];
        if constexpr (!Blocks::kAlone) {
            pair[0] += blocks.earlier.classes[kind][2 * lane_index()];
            pair[1] += blocks.earlier.classes[kind][2 * lane_index() + 1];
        }
        if (lane_index() == kWarp - 1)
            shared.entries[kind] = through;
    }
    __syncthreads();
}

template <class Blocks>
static DEVICE work_entry &sorted_entry(const work_list &list, int kind, int index) {
    return Blocks::kAlone && index < kStagedEntries ? staged[kind][index]
                                                    : list.entries[kind][index];
}

/* A counting sort by length class. The order within a class varies, which changes no result. */
template <class Blocks>
static DEVICE void sort_entries(const schedule_params &params, const Batch<Blocks> &batch,
                                const Decision &decision, Tally &tally) {
    const work_shape &shape = params.shape;
    batch.for_each([&](int, work_entry entry, const request_load &load) {
        entry.splits = decision.splits(load);
        entry.first_ticket = load.items * entry.splits;
        entry.earlier_splits = entry_earlier_splits(&params.list, batch.groups(), &entry);
        const int index =
            atomicAdd(&tally.classes[load.kind][length_class(&load, entry.splits)], 1);
        sorted_entry<Blocks>(params.list, load.kind, index) = entry;
        if (merged_splits(&entry) <= 1)
            return;
        atomicMax(&tally.peaks.splits, merged_splits(&entry));
        const queue_shape &queue = shape.queues[QUEUE_DECODE];
        if (load.kind == QUEUE_DECODE)
            atomicMax(&tally.peaks.combine_loads,
                      min(entry.lengths.q_len * shape.group, queue.rows) *
                          ceil_div(entry.splits, 2));
    });
    __syncthreads();
}

/* Sums the extents of this block's entries, so that in the next launch each block knows where its
 * tickets, scratch and merges start. */
static DEVICE void measure_entries(const schedule_params &params, Shared &shared) {
    for (int kind = 0; kind < QUEUE_KINDS; kind++) {
        const Slice slice = ManyBlocks::slice(shared.entries[kind]);
        entry_extent own = {};
        for (int index = slice.begin + threadIdx.x; index < slice.end; index += blockDim.x)
            own = own + extent_of(&params.shape, &params.list.entries[kind][index]);
        atomicAdd(&shared.tally.extents[kind].tickets, own.tickets);
        atomicAdd(&shared.tally.extents[kind].partial_rows, own.partial_rows);
        atomicAdd(&shared.tally.extents[kind].merges, own.merges);
    }
}

/* Gives each entry its tickets, scratch and merges by a prefix sum. The prefill queue's scratch and
 * merges follow the decode queue's. */
template <class Blocks>
static DEVICE void place_entries(const schedule_params &params, const Blocks &blocks,
                                 Shared &shared) {
    entry_extent decoded = {};
#pragma unroll
    for (int kind = 0; kind < QUEUE_KINDS; kind++) {
        const Slice slice = Blocks::slice(shared.entries[kind]);
        entry_extent earlier = {};
        if constexpr (!Blocks::kAlone)
            earlier = blocks.earlier.extents[kind];
        int32_t totals[3] = {earlier.tickets, earlier.partial_rows, earlier.merges};
        for (int first = slice.begin; first < slice.end; first += blockDim.x) {
            const int index = first + threadIdx.x;
            work_entry entry =
                index < slice.end ? sorted_entry<Blocks>(params.list, kind, index) : work_entry{};
            const entry_extent extent = extent_of(&params.shape, &entry);
            int32_t before[3] = {extent.tickets, extent.partial_rows, extent.merges};
            block_scan(before, totals);
            entry_place(&params.shape, &params.list, &entry,
                        {before[0], decoded.partial_rows + before[1], decoded.merges + before[2]});
            if (index < slice.end) {
                work_entry &placed = sorted_entry<Blocks>(params.list, kind, index);
                placed.first_ticket = entry.first_ticket;
                placed.first_partial = entry.first_partial;
            }
        }
        decoded = Blocks::kAlone ? entry_extent{totals[0], totals[1], totals[2]}
                                 : shared.tally.extents[kind];
        if (Blocks::kAlone && threadIdx.x == 0)
            shared.tally.extents[kind] = decoded;
    }
}

/* Copies the staged entries to the work list. Every warp but the first calls this. Neighbouring
 * threads store neighbouring pieces, which fills whole sectors, as a thread for each entry would
 * not. */
static DEVICE void copy_staged(const work_list &list, const Shared &shared) {
    constexpr int kPieces = sizeof(work_entry) / sizeof(int4);
#pragma unroll
    for (int kind = 0; kind < QUEUE_KINDS; kind++) {
        const int pieces = min(shared.entries[kind], kStagedEntries) * kPieces;
        int4 *to = reinterpret_cast<int4 *>(list.entries[kind]);
#pragma unroll 1
        for (int i = threadIdx.x - kWarp; i < pieces; i += blockDim.x - kWarp)
            to[i] = reinterpret_cast<const int4 *>(staged[kind])[i];
    }
}

/* Keeps the tiles of a brief batch as the workers' first items. Its entries are all staged, since
 * there are no more than workers. If there are workers enough, each takes only one warpgroup's rows
 * of a tile, and so need not share its SM's tensor cores and loads. */
static DEVICE void keep_brief_items(const schedule_params &params, const Shared &shared) {
    constexpr int kGroupRows = 64;
    const work_shape &shape = params.shape;
    const int tickets = shared.tally.extents[QUEUE_PREFILL].tickets;
    const int groups = ceil_div(shape.queues[QUEUE_PREFILL].rows, kGroupRows);
    const bool divides = tickets * groups <= shape.workers;
    const work_entry *entry = staged[QUEUE_PREFILL];
    const work_entry *last = entry + shared.entries[QUEUE_PREFILL] - 1;
#pragma unroll 1
    for (int ticket = threadIdx.x; ticket < tickets; ticket += blockDim.x) {
        while (entry < last && entry[1].first_ticket <= ticket)
            entry++;
        work_item item = work_entry_item(&shape, &params.list, QUEUE_PREFILL, entry, ticket);
#pragma unroll 1
        for (int worker = ticket, left = item.rows; left > 0; worker += tickets) {
            item.rows = divides ? min(left, kGroupRows) : left;
            FirstItem::keep_for(shape, params.list, worker, item, shared.serial);
            item.first_row += item.rows;
            left -= item.rows;
        }
    }
}

template <class Blocks>
static DEVICE work_header header_of(const schedule_params &params, const Batch<Blocks> &batch,
                                    const Decision &decision, const Shared &shared) {
    const work_shape &shape = params.shape;
    const Tally &tally = shared.tally;
    const queue_shape &queue = shape.queues[QUEUE_DECODE];
    const entry_extent decode = tally.extents[QUEUE_DECODE];
    const entry_extent prefill = tally.extents[QUEUE_PREFILL];
    const bool combines = tally.peaks.combine_loads <= queue.combine_loads && !tally.groups &&
                          !is_invariant(&shape) && !pages_are_selected(&shape);
    const int workers =
        min(decision.decode_workers, ceil_div(decode.tickets, queue.warps >> decision.team_shift));
    work_header header = {};
    header.state = batch.is_void() ? LIST_VOID : LIST_READY;
    header.requests = batch.count();
    header.tokens = batch.count() ? tally.read.tokens : 0;
    header.merges = decode.merges + prefill.merges;
    header.queues[QUEUE_DECODE] = {shared.entries[QUEUE_DECODE], decode.tickets, workers,
                                   decision.team_shift};
    header.queues[QUEUE_PREFILL] = {shared.entries[QUEUE_PREFILL], prefill.tickets,
                                    shape.workers - workers};
    header.early_merges = combines ? decode.merges : 0;
    /* most_splits sets the order in which splits are added, so an invariant plan fixes it. */
    header.most_splits = is_invariant(&shape) ? INVARIANT_SPLITS : tally.peaks.splits;
    header.is_brief = Blocks::kAlone && decision.is_brief;
    header.has_key_ranges = params.key_ranges[0].dtype != 0;
    header.serial = shared.serial;
    return header;
}

/* With ManyBlocks, every launch runs this whole function, but only one of the steps in it. The code
 * between the steps always runs, on zeros where the step before it has not had its launch yet. */
template <class Blocks>
static DEVICE void schedule(const schedule_params &params, const Blocks &blocks, Shared &shared) {
    const work_shape &shape = params.shape;
    Tally &tally = shared.tally;
    for (int i = threadIdx.x; i < sizeof shared / sizeof(int32_t); i += blockDim.x)
        reinterpret_cast<int32_t *>(&shared)[i] = 0;
    __syncthreads();
    wait_for_prior_kernel();
    blocks.begin(params.list.header);
    if (threadIdx.x == blockDim.x - 1 && blockIdx.x == 0)
        shared.serial = next_serial(params);

    const Batch batch(params, blocks);
    blocks.run(STEP_SUM_LOADS, &Tally::loads, [&] { sum_loads(batch, tally); });
    const Model model(shape, tally);
    blocks.run(STEP_TRY_SPLITS, &Tally::trials, [&] { try_splits(batch, model, tally); });
    const Decision decision = decide(shape, model, tally);
    blocks.run(STEP_COUNT_CLASSES, &Tally::classes,
               [&] { count_classes(params.list, batch, decision, tally); });
    start_classes(blocks, shared);
    blocks.run(STEP_SORT_ENTRIES, &Tally::peaks,
               [&] { sort_entries(params, batch, decision, tally); });
    if constexpr (!Blocks::kAlone)
        blocks.run(STEP_MEASURE_ENTRIES, &Tally::extents, [&] { measure_entries(params, shared); });
    if (!blocks.is_last())
        return;
    place_entries(params, blocks, shared);
    __syncthreads();
    if (threadIdx.x < kWarp) {
        if (blockIdx.x == 0 && threadIdx.x == 0)
            *params.list.header = header_of(params, batch, decision, shared);
        if (blockIdx.x == 0)
            rounds_clear(&params, threadIdx.x, kWarp);
    } else if constexpr (Blocks::kAlone) {
        copy_staged(params.list, shared);
    }
    if (Blocks::kAlone && RARELY(decision.is_brief))
        keep_brief_items(params, shared);

    /* Under PDL, later kernels read the work list before they wait for this one. They start only
     * when every block has released them, so each block first makes its writes visible. */
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        release_next_kernel();
    }
}

extern "C" __global__ void __launch_bounds__(SCHEDULE_THREADS, 1)
    attn_schedule(const __grid_constant__ schedule_params params) {
    __shared__ Shared shared;
    schedule(params, OneBlock{shared.tally}, shared);
}

extern "C" __global__ void __launch_bounds__(SCHEDULE_THREADS, 1)
    attn_schedule_step(const __grid_constant__ schedule_params params, Tally *tallies,
                       schedule_step step) {
    __shared__ Shared shared;
    __shared__ Tally earlier;
    schedule(params, ManyBlocks{shared.tally, earlier, tallies, step}, shared);
}
