/* The schedule: one block turns a batch's lengths into the work list, with a thread for each
 * request. The decisions are in contract/balance.h; this file makes them in parallel.
 *
 * Its time is mostly that of fetching its code, so it is also built without FEATURES_SCHEDULED. */
#include "contract/balance.h"
#include "contract/lengths.h"
#include "contract/prefixes.h"
#include "schedule/block.cuh"

static_assert(SPLIT_WAYS * TEAM_SHIFTS == kWarp, "a lane models each way to run a queue");
static_assert(LENGTH_CLASSES == 2 * kWarp, "a lane sums two length classes");

constexpr int kStagedEntries = 384;

struct Shared {
    BlockSums<int64_t, 1> starts;
    BlockSums<float, 3 * QUEUE_KINDS> loads;
    BlockSums<int32_t, 3> extents;
    split_trial trials[QUEUE_KINDS][SPLIT_WAYS];
    int32_t next_entry[QUEUE_KINDS][LENGTH_CLASSES];
    int32_t fold_loads;  /* the most rounds of loads, over its rows, that a stream item needs */
    int32_t prefix_rows; /* of scratch */
    work_header header;
};

/* Entries that are sorted but have no tickets yet. A usual batch's wait in shared memory. */
static DEVICE work_entry *unplaced_entry(const work_list &list, int kind, int index) {
    __shared__ work_entry staged[QUEUE_KINDS][kStagedEntries];
    return index < kStagedEntries ? &staged[kind][index] : &list.entries[kind][index];
}

/* A thread's first entry stays in registers, so a usual batch is read from memory only once. */
class Batch {
  public:
    /* Copies the batch into the list. A void one is left with no requests. */
    DEVICE Batch(const schedule_params &params, Shared &shared)
        : params_(params), count_(max(batch_requests(&params), 0)) {
        if (__syncthreads_or(!read_lengths(shared)) ||
            !batch_holds_tokens(&params, shared.header.tokens))
            count_ = own_.lengths.q_len = 0;
        if (MAY_HAVE(FEATURES_BY_TOKEN) && params.list.tokens && count_ > 0) {
            for (int token = threadIdx.x; token < shared.header.tokens; token += blockDim.x)
                params.list.tokens[token] = batch_token(&params, count_, token);
            read_prefixes(shared);
        }
        if (own_.lengths.q_len > 0)
            own_load_ = load_of(&params.shape, &own_);
    }

    DEVICE int count() const {
        return count_;
    }

    /* Of the rows of batch.prefixes: all, or 0 if none is used. */
    DEVICE int groups() const {
        return groups_;
    }

    /* visit(index, entry, load), for this thread's entry_drafts that have queries. */
    template <class Visit>
    DEVICE void for_each(Visit visit) const {
        if (own_.lengths.q_len > 0)
            visit(threadIdx.x, own_, own_load_);
        for (int index = threadIdx.x + blockDim.x; RARELY(index < count_ + groups_);
             index += blockDim.x) {
            const work_entry entry = entry_draft(&params_.list, count_, groups_, index);
            if (entry.lengths.q_len > 0)
                visit(index, entry, load_of(&params_.shape, &entry));
        }
    }

  private:
    /* Says whether this thread's are good. */
    DEVICE bool read_lengths(Shared &shared) {
        bool good = true;
        int64_t keys_before[1] = {0};
        for (int first = 0; first < count_; first += blockDim.x) {
            const int request = first + threadIdx.x;
            work_request lengths =
                request < count_ ? batch_request(&params_, request) : work_request{};
            good &= lengths.q_len >= 0;
            if (params_.page_size == 0) {
                int64_t start[1] = {lengths.kv_len};
                shared.starts.scan(start, keys_before);
                lengths.kv_start = static_cast<int32_t>(min64(start[0], INT32_MAX));
            }
            if (request < count_)
                params_.list.requests[request] = lengths;
            if (request == count_ - 1)
                shared.header.tokens = lengths.q_start + lengths.q_len;
            if (first == 0)
                own_ = {lengths, request};
        }
        return good;
    }

    DEVICE void read_prefixes(Shared &shared) {
        const int groups = params_.prefixes[0].count;
        const auto holds_for_all = [&](auto step) {
            bool good = true;
            for (int group = threadIdx.x; group < groups; group += blockDim.x)
                good &= step(group);
            return __syncthreads_and(good);
        };
        const auto fits = [&](int group) {
            const int rows = prefix_partial_rows(&params_, group);
            return static_cast<uint32_t>(atomicAdd(&shared.prefix_rows, rows)) + rows <=
                   params_.shape.reserved_rows;
        };
        if (holds_for_all([&](int group) { return prefix_read(&params_, count_, group); }) &&
            holds_for_all([&](int group) { return prefix_nest(&params_, group); }) &&
            holds_for_all(fits) && shared.prefix_rows > 0) {
            groups_ = groups;
            if (threadIdx.x < count_ + groups_)
                own_ = entry_draft(&params_.list, count_, groups_, threadIdx.x);
        }
    }

    const schedule_params &params_;
    int count_;
    int groups_ = 0;
    work_entry own_ = {};
    request_load own_load_ = {};
};

static DEVICE void sum_loads(const Batch &batch, Shared &shared, queue_load (&loads)[QUEUE_KINDS]) {
    float sums[3 * QUEUE_KINDS] = {};
    batch.for_each([&](int, const work_entry &, const request_load &load) {
#pragma unroll
        for (int kind = 0; kind < QUEUE_KINDS; kind++) {
            sums[3 * kind] += load.kind == kind ? static_cast<float>(load.items) : 0.0F;
            sums[3 * kind + 1] += load.kind == kind ? load.keys : 0.0F;
            sums[3 * kind + 2] += load.kind == kind ? load.read_keys : 0.0F;
        }
    });
    shared.loads.sum(sums);
#pragma unroll
    for (int kind = 0; kind < QUEUE_KINDS; kind++)
        loads[kind] = {sums[3 * kind], sums[3 * kind + 1], sums[3 * kind + 2]};
}

static DEVICE void try_splits(const work_shape &shape, const Batch &batch, Shared &shared,
                              const queue_load (&loads)[QUEUE_KINDS]) {
#pragma unroll
    for (int kind = 0; kind < QUEUE_KINDS; kind++) {
        if (loads[kind].items == 0.0F)
            continue;
        const float unit = split_unit(&shape, static_cast<queue_kind>(kind), loads);
        split_trial own[SPLIT_WAYS] = {};
        bool any = false;
        batch.for_each([&](int, const work_entry &, const request_load &load) {
            if (load.kind != kind)
                return;
            any = true;
#pragma unroll
            for (int way = 0; way < SPLIT_WAYS; way++)
                trial_add(&own[way], &load, split_density(unit, way));
        });
        if (!any)
            continue;
#pragma unroll
        for (int way = 0; way < SPLIT_WAYS; way++) {
            atomicAdd(&shared.trials[kind][way].extra_items, own[way].extra_items);
            atomicAdd(&shared.trials[kind][way].partial_rows, own[way].partial_rows);
            atomicMax(&shared.trials[kind][way].longest, own[way].longest);
        }
    }
    __syncthreads();
}

struct Choice {
    int way;
    int team_shift;
};

/* Every warp finds the same: of the fastest ways, the one with the fewest parts and largest teams.
 */
static DEVICE Choice choose_split(const work_shape &shape, queue_kind kind,
                                  const queue_load (&loads)[QUEUE_KINDS], const Shared &shared,
                                  int workers, float bound_ns) {
    if (loads[kind].items == 0.0F)
        return {0, 0};
    const auto choice_of = [](int lane) {
        return Choice{lane / TEAM_SHIFTS, TEAM_SHIFTS - 1 - lane % TEAM_SHIFTS};
    };
    const Choice own = choice_of(lane_index());
    const float ns = queue_ns(&shape, kind, &loads[kind], &shared.trials[kind][own.way], workers,
                              own.team_shift, bound_ns, loads[1 - kind].items > 0.0F);
    return choice_of(__ffs(__ballot_sync(kAllLanes, -ns == lanes_max(-ns))) - 1);
}

/* A counting sort by length class. The order within a class varies, which changes no result. */
static DEVICE void sort_entries(const schedule_params &params, const Batch &batch, Shared &shared,
                                float stream_density, float tile_density) {
    const auto parts_for = [&](const request_load &load) {
        return parts_of(&load, load.kind == QUEUE_STREAM ? stream_density : tile_density);
    };
    batch.for_each([&](int index, const work_entry &entry, const request_load &load) {
        const int parts = parts_for(load);
        if (entry.is_group)
            params.list.prefixes[index - batch.count()].parts = parts;
        atomicAdd(&shared.next_entry[load.kind][length_class(&load, parts)], 1);
        if (parts > 1 && load.kind == QUEUE_STREAM)
            atomicMax(&shared.fold_loads,
                      entry.lengths.q_len * params.shape.group *
                          ceil_div(parts, params.shape.queues[QUEUE_STREAM].fold_parts));
    });
    __syncthreads();
    if (const int kind = threadIdx.x / kWarp; kind < QUEUE_KINDS) {
        int32_t *pair = &shared.next_entry[kind][2 * lane_index()];
        const int through = lanes_scan(pair[0] + pair[1]);
        pair[1] = through - pair[1];
        pair[0] = pair[1] - pair[0];
        if (lane_index() == kWarp - 1)
            shared.header.queues[kind].entries = through;
    }
    __syncthreads();
    batch.for_each([&](int, work_entry entry, const request_load &load) {
        entry.parts = parts_for(load);
        entry.first_ticket = load.items * entry.parts;
        entry.earlier_parts = entry_earlier_parts(&params.list, batch.groups(), &entry);
        if (merged_parts(&entry) > 1)
            atomicMax(&shared.header.most_parts, merged_parts(&entry));
        const int index =
            atomicAdd(&shared.next_entry[load.kind][length_class(&load, entry.parts)], 1);
        *unplaced_entry(params.list, load.kind, index) = entry;
    });
    __syncthreads();
}

static DEVICE void place_entries(const schedule_params &params, Shared &shared) {
    int32_t totals[3] = {};
    for (int kind = 0; kind < QUEUE_KINDS; kind++) {
        const int entries = shared.header.queues[kind].entries;
        totals[0] = 0;
        for (int first = 0; first < entries; first += blockDim.x) {
            const int index = first + threadIdx.x;
            work_entry entry =
                index < entries ? *unplaced_entry(params.list, kind, index) : work_entry{};
            const entry_extent extent = extent_of(&params.shape, &entry);
            int32_t before[3] = {extent.tickets, extent.partial_rows, extent.merges};
            shared.extents.scan(before, totals);
            entry_place(&params.shape, &params.list, &entry, {before[0], before[1], before[2]});
            if (index < entries)
                params.list.entries[kind][index] = entry;
        }
        if (threadIdx.x == 0) {
            shared.header.queues[kind].tickets = totals[0];
            shared.header.merges = totals[2];
            shared.header.queues[kind].folds = kind == QUEUE_STREAM ? totals[2] : 0;
        }
    }
}

extern "C" __global__ void __launch_bounds__(SCHEDULE_THREADS)
    attn_schedule(const __grid_constant__ schedule_params params) {
    __shared__ Shared shared;
    for (int i = threadIdx.x; i < sizeof shared / sizeof(int32_t); i += blockDim.x)
        reinterpret_cast<int32_t *>(&shared)[i] = 0;
    __syncthreads();
    wait_for_prior_kernel();

    const work_shape &shape = params.shape;
    const Batch batch(params, shared);
    queue_load loads[QUEUE_KINDS];
    sum_loads(batch, shared, loads);
    try_splits(shape, batch, shared, loads);

    const batch_bound bound = bound_of(&shape, loads);
    const Choice tile = choose_split(shape, QUEUE_TILE, loads, shared,
                                     tile_workers_at_most(&shape, &bound), bound.ns);
    const int tile_workers =
        tile_workers_of(&shape, loads, &bound, &shared.trials[QUEUE_TILE][tile.way]);
    const Choice stream =
        choose_split(shape, QUEUE_STREAM, loads, shared, shape.workers - tile_workers, bound.ns);

    sort_entries(params, batch, shared,
                 split_density(split_unit(&shape, QUEUE_STREAM, loads), stream.way),
                 split_density(split_unit(&shape, QUEUE_TILE, loads), tile.way));
    place_entries(params, shared);

    /* Later kernels read the list before they wait, so none may start until it is visible. */
    __syncthreads();
    if (threadIdx.x == 0) {
        work_header header = shared.header;
        header.ready = 1;
        header.requests = batch.count();
        header.tokens = batch.count() ? header.tokens : 0;
        if (shared.fold_loads > shape.queues[QUEUE_STREAM].fold_loads << stream.team_shift ||
            batch.groups() || shape.invariant_parts || shape.selected_keys)
            header.queues[QUEUE_STREAM].folds = 0;
        header.most_parts = max(header.most_parts, shape.invariant_parts); /* it orders the sums */
        header.queues[QUEUE_STREAM].team_shift = stream.team_shift;
        header.queues[QUEUE_STREAM].workers =
            min(shape.workers - tile_workers,
                ceil_div(header.queues[QUEUE_STREAM].tickets,
                         shape.queues[QUEUE_STREAM].lanes >> stream.team_shift));
        header.queues[QUEUE_TILE].workers = shape.workers - header.queues[QUEUE_STREAM].workers;
        *params.list.header = header;
        __threadfence();
        release_next_kernel();
    }
}
