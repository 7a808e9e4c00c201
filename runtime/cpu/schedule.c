/* The schedule on the CPU: the steps of kernels/schedule/schedule.cu, one request after another. */
#include <string.h>

#include "contract/balance.h"
#include "contract/entries.h"
#include "contract/lengths.h"
#include "contract/prefixes.h"
#include "core/backend.h"
#include "cpu/cpu.h"

struct balance {
    int32_t requests;
    int32_t tokens;
    int32_t groups; /* the number of rows of batch.prefixes, or 0 if none is used */
    struct queue_load loads[QUEUE_KINDS];
    struct split_trial trials[QUEUE_KINDS][SPLIT_WAYS];
    float density[QUEUE_KINDS];
};

/* Copies the lengths into the list. Returns the number of requests, or -1 if the batch is void. */
static int32_t read_lengths(const struct schedule_params *params) {
    const int32_t count = batch_requests(params);
    int64_t kv_start = 0;
    for (int32_t r = 0; r < count; r++) {
        struct work_request lengths = batch_request(params, r);
        if (lengths.q_len < 0)
            return -1;
        lengths.kv_start = (uint32_t)min64(kv_start, INT32_MAX);
        kv_start += keys_passed(lengths);
        params->list.requests[r] = lengths;
    }
    return count;
}

/* Copies the prefix groups into the list. Returns whether to use them: all are valid, some save
 * work, and their partial rows fit in scratch. */
static bool read_prefixes(const struct schedule_params *params, int32_t requests) {
    const int32_t groups = params->prefixes[0].count;
    for (int32_t group = 0; group < groups; group++)
        if (!prefix_read(params, requests, group))
            return false;
    int64_t rows = 0;
    for (int32_t group = 0; group < groups; group++) {
        if (!prefix_nest(params, group))
            return false;
        rows += prefix_partial_rows(params, group);
    }
    return rows > 0 && rows <= params->shape.reserved_rows;
}

/* Copies the batch into the list. Returns false for a void batch, which is left with no
 * requests. */
static bool read_batch(const struct schedule_params *params, struct work_header *header,
                       struct balance *balance) {
    const int32_t requests = read_lengths(params);
    if (requests <= 0)
        return requests == 0;
    const struct work_request *last = &params->list.requests[requests - 1];
    if (!batch_holds_tokens(params, last->q_start + last->q_len))
        return false;
    header->requests = balance->requests = requests;
    header->tokens = balance->tokens = last->q_start + last->q_len;
    for (int32_t token = 0; params->list.tokens && token < header->tokens; token++)
        params->list.tokens[token] = batch_token(params, requests, token);
    balance->groups = read_prefixes(params, requests) ? params->prefixes[0].count : 0;
    return true;
}

static struct work_entry candidate_of(const struct schedule_params *params,
                                      const struct balance *balance, int32_t index) {
    return entry_unscheduled(&params->list, balance->requests, balance->groups, index);
}

static void try_splits(const struct schedule_params *params, struct balance *balance) {
    const struct work_shape *shape = &params->shape;
    for (int32_t i = 0; i < balance->requests + balance->groups; i++) {
        const struct work_entry entry = candidate_of(params, balance, i);
        if (!entry_has_work(params, &entry))
            continue;
        const struct request_load load = load_of(shape, &entry, balance->tokens);
        balance->loads[load.kind].items += (float)load.items;
        balance->loads[load.kind].keys += load.keys;
        balance->loads[load.kind].read_keys += load.read_keys;
    }
    for (int32_t i = 0; i < balance->requests + balance->groups; i++) {
        const struct work_entry entry = candidate_of(params, balance, i);
        if (!entry_has_work(params, &entry))
            continue;
        const struct request_load load = load_of(shape, &entry, balance->tokens);
        const float unit = split_unit(shape, load.kind, balance->loads);
        for (int32_t way = 0; way < SPLIT_WAYS; way++)
            trial_add(&balance->trials[load.kind][way], &load, split_density(unit, way));
    }
}

/* Picks the way to split that the cost model finds fastest. To the model, a thread is a worker with
 * one warp. */
static const struct split_trial *choose_split(const struct work_shape *shape, enum queue_kind kind,
                                              int32_t decode_workers,
                                              const struct batch_bound *bound,
                                              struct balance *balance) {
    int32_t best = 0;
    float best_ns = INFINITY;
    for (int32_t way = 0; way < SPLIT_WAYS && balance->loads[kind].items > 0.0F; way++) {
        const struct split_trial *trial = &balance->trials[kind][way];
        const float ns = kind == QUEUE_PREFILL
                             ? prefill_ns(shape, balance->loads, bound, trial)
                             : decode_ns(shape, balance->loads, bound, trial, decode_workers, 0);
        if (ns < best_ns) {
            best = way;
            best_ns = ns;
        }
    }
    balance->density[kind] = split_density(split_unit(shape, kind, balance->loads), best);
    return &balance->trials[kind][best];
}

/* A counting sort by length class: the first pass counts, and the second places. */
static void sort_entries(const struct schedule_params *params, const struct balance *balance,
                         struct work_header *header) {
    int32_t next[QUEUE_KINDS][LENGTH_CLASSES + 1] = {{0}};
    for (int32_t pass = 0; pass < 2; pass++) {
        for (int32_t i = 0; i < balance->requests + balance->groups; i++) {
            struct work_entry entry = candidate_of(params, balance, i);
            if (!entry_has_work(params, &entry))
                continue;
            const struct request_load load = load_of(&params->shape, &entry, balance->tokens);
            entry.splits = splits_of(&load, balance->density[load.kind]);
            int32_t *place = &next[load.kind][length_class(&load, entry.splits)];
            if (entry.is_group)
                params->list.prefixes[i - balance->requests].splits = entry.splits;
            if (pass == 0) {
                place[1]++;
                continue;
            }
            entry.first_ticket = load.items * entry.splits;
            entry.earlier_splits = entry_earlier_splits(&params->list, balance->groups, &entry);
            params->list.entries[load.kind][(*place)++] = entry;
        }
        for (int32_t kind = 0; pass == 0 && kind < QUEUE_KINDS; kind++) {
            for (int32_t i = 0; i < LENGTH_CLASSES; i++)
                next[kind][i + 1] += next[kind][i];
            header->queues[kind].entries = next[kind][LENGTH_CLASSES];
        }
    }
}

static void place_entries(const struct schedule_params *params, struct work_header *header) {
    struct entry_extent before = {0, 0, 0};
    for (int32_t kind = 0; kind < QUEUE_KINDS; kind++) {
        before.tickets = 0;
        for (int32_t i = 0; i < header->queues[kind].entries; i++) {
            struct work_entry *entry = &params->list.entries[kind][i];
            const struct entry_extent extent = extent_of(&params->shape, entry);
            entry_place(&params->shape, &params->list, entry, before);
            before.tickets += extent.tickets;
            before.partial_rows += extent.partial_rows;
            before.merges += extent.merges;
            header->most_splits = max32(header->most_splits, merged_splits(entry));
        }
        header->queues[kind].tickets = before.tickets;
    }
    header->merges = before.merges;
}

attn_status cpu_schedule(attn_plan *plan, const struct schedule_params *params, attn_stream stream,
                         attn_error *error) {
    (void)plan, (void)stream, (void)error;
    const struct work_shape *shape = &params->shape;
    struct work_header header = {.has_key_ranges = params->key_ranges[0].dtype != 0};
    struct balance balance;
    memset(&balance, 0, sizeof balance);
    header.state = read_batch(params, &header, &balance) ? LIST_READY : LIST_VOID;
    try_splits(params, &balance);
    const struct batch_bound bound = bound_of(shape, balance.loads);
    const struct split_trial *prefill = choose_split(shape, QUEUE_PREFILL, 0, &bound, &balance);
    header.queues[QUEUE_PREFILL].workers =
        prefill_workers_of(shape, balance.loads, &bound, prefill);
    header.queues[QUEUE_DECODE].workers = shape->workers - header.queues[QUEUE_PREFILL].workers;
    choose_split(shape, QUEUE_DECODE, header.queues[QUEUE_DECODE].workers, &bound, &balance);

    sort_entries(params, &balance, &header);
    place_entries(params, &header);
    *params->list.header = header;
    rounds_clear(params, 0, 1);
    return ATTN_OK;
}
