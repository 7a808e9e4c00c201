/* The schedule on the CPU: the steps of kernels/schedule/schedule.cu, one request after another. */
#include <string.h>

#include "contract/balance.h"
#include "contract/lengths.h"
#include "core/backend.h"
#include "cpu/cpu.h"

struct balance {
    struct queue_load loads[QUEUE_KINDS];
    struct split_trial trials[QUEUE_KINDS][SPLIT_WAYS];
    float density[QUEUE_KINDS];
};

/* Copies the lengths into the list. Returns the number of requests, which is 0 in a void batch. */
static int32_t read_lengths(const struct schedule_params *params) {
    const int32_t count = batch_requests(params);
    int64_t kv_start = 0;
    for (int32_t r = 0; r < count; r++) {
        struct work_request lengths = batch_request(params, r);
        if (lengths.q_len < 0)
            return 0;
        lengths.kv_start = (int32_t)min64(kv_start, INT32_MAX);
        kv_start += lengths.kv_len;
        params->list.requests[r] = lengths;
    }
    return max32(count, 0);
}

static void try_splits(const struct schedule_params *params, int32_t count,
                       struct balance *balance) {
    const struct work_shape *shape = &params->shape;
    const struct work_request *requests = params->list.requests;
    for (int32_t r = 0; r < count; r++) {
        if (requests[r].q_len == 0)
            continue;
        const struct request_load load = load_of(shape, &requests[r]);
        balance->loads[load.kind].items += (float)load.items;
        balance->loads[load.kind].keys += load.keys;
        balance->loads[load.kind].read_keys += load.read_keys;
    }
    for (int32_t r = 0; r < count; r++) {
        if (requests[r].q_len == 0)
            continue;
        const struct request_load load = load_of(shape, &requests[r]);
        const float unit = split_unit(shape, load.kind, balance->loads[load.kind].keys);
        for (int32_t way = 0; way < SPLIT_WAYS; way++)
            trial_add(&balance->trials[load.kind][way], &load, split_density(unit, way));
    }
}

/* Threads are teams of one lane. */
static const struct split_trial *choose_split(const struct work_shape *shape, enum queue_kind kind,
                                              int32_t workers, float bound_ns,
                                              struct balance *balance) {
    const bool shared = balance->loads[1 - kind].items > 0.0F;
    int32_t best = 0;
    float best_ns = INFINITY;
    for (int32_t way = 0; way < SPLIT_WAYS && balance->loads[kind].items > 0.0F; way++) {
        const float ns = queue_ns(shape, kind, &balance->loads[kind], &balance->trials[kind][way],
                                  workers, 0, bound_ns, shared);
        if (ns < best_ns) {
            best = way;
            best_ns = ns;
        }
    }
    balance->density[kind] =
        split_density(split_unit(shape, kind, balance->loads[kind].keys), best);
    return &balance->trials[kind][best];
}

/* A counting sort by length class: the first pass counts, and the second places. */
static void sort_entries(const struct schedule_params *params, int32_t count, const float *density,
                         struct work_header *header) {
    int32_t next[QUEUE_KINDS][LENGTH_CLASSES + 1] = {{0}};
    for (int32_t pass = 0; pass < 2; pass++) {
        for (int32_t r = 0; r < count; r++) {
            const struct work_request *lengths = &params->list.requests[r];
            if (lengths->q_len == 0)
                continue;
            const struct request_load load = load_of(&params->shape, lengths);
            const int32_t parts = parts_of(&load, density[load.kind]);
            int32_t *place = &next[load.kind][length_class(&load, parts)];
            if (pass == 0)
                place[1]++;
            else
                params->list.entries[load.kind][(*place)++] =
                    (struct work_entry){*lengths, r, load.items * parts, parts, 0};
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
            entry_place(&params->shape, entry, before, params->list.merges);
            before.tickets += extent.tickets;
            before.partial_rows += extent.partial_rows;
            before.merges += extent.merges;
            header->most_parts = max32(header->most_parts, entry->parts);
        }
        header->queues[kind].tickets = before.tickets;
    }
    header->merges = before.merges;
}

attn_status cpu_schedule(attn_plan *plan, const struct schedule_params *params, attn_stream stream,
                         attn_error *error) {
    (void)plan, (void)stream, (void)error;
    const struct work_shape *shape = &params->shape;
    struct work_header header = {.ready = 1, .requests = read_lengths(params)};
    if (header.requests > 0) {
        const struct work_request *last = &params->list.requests[header.requests - 1];
        header.tokens = last->q_start + last->q_len;
    }

    struct balance balance;
    memset(&balance, 0, sizeof balance);
    try_splits(params, header.requests, &balance);
    const struct batch_bound bound = bound_of(shape, balance.loads);
    const struct split_trial *tiles =
        choose_split(shape, QUEUE_TILE, tile_workers_at_most(shape, &bound), bound.ns, &balance);
    header.queues[QUEUE_TILE].workers = tile_workers_of(shape, balance.loads, &bound, tiles);
    header.queues[QUEUE_STREAM].workers = shape->workers - header.queues[QUEUE_TILE].workers;
    choose_split(shape, QUEUE_STREAM, header.queues[QUEUE_STREAM].workers, bound.ns, &balance);

    sort_entries(params, header.requests, balance.density, &header);
    place_entries(params, &header);
    *params->list.header = header;
    return ATTN_OK;
}
