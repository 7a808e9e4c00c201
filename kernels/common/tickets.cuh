/* Claiming work. A team that starts on a queue has its first ticket by its place in the grid, and
 * takes all others from a counter, which the combine kernel resets. */
#pragma once

#include "common/warp.cuh"
#include "contract/items.h"

/* Lets the first search for a ticket overlap the load of the header. */
DEVICE void prefetch_entries(const run_params &params) {
    for (const work_entry *entries : params.list.entries)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(entries + lane_index()));
}

/* What a block needs of the header. If the run must not go ahead, every block starts on an
 * empty stream queue, as when a batch has no work. */
struct Queues {
    work_queue stream;
    work_queue tile;

    static DEVICE Queues load(const run_params &params) {
        const work_header header = *params.list.header;
        Queues queues = {header.queues[QUEUE_STREAM], header.queues[QUEUE_TILE]};
        if (!run_is_ready(&params, &header))
            queues = {{0, 0, static_cast<int>(gridDim.x), 0}, {}};
        return queues;
    }

    DEVICE bool starts_on_stream() const {
        return static_cast<int>(blockIdx.x) < stream.workers;
    }
};

/* The next ticket, for one thread of a team to call. `dealt` is the number of starting teams. */
DEVICE int claim_ticket(const run_params &params, queue_kind kind, int tickets, int dealt) {
    return dealt >= tickets ? tickets : dealt + atomicAdd(&params.list.header->claimed[kind], 1);
}

/* The same for a block's next tile, for one whole warp to call. */
DEVICE int next_tile_ticket(const run_params &params, const Queues &queues, bool first) {
    int ticket = static_cast<int>(blockIdx.x) - queues.stream.workers;
    if ((!first || queues.starts_on_stream()) && lane_index() == 0)
        ticket = claim_ticket(params, QUEUE_TILE, queues.tile.tickets, queues.tile.workers);
    return uniform(ticket);
}

/* work_ticket_item for a whole warp, which narrows the search 32-fold with each trip to memory. */
DEVICE work_item find_item(const run_params &params, queue_kind kind, int entries, int ticket) {
    const work_entry *entry = params.list.entries[kind];
    while (entries > 1) {
        const int stride = (entries + kWarp - 1) / kWarp;
        const int probe = lane_index() * stride;
        const bool reached = probe < entries && entry[probe].first_ticket <= ticket;
        const int skipped = (__popc(__ballot_sync(kAllLanes, reached)) - 1) * stride;
        entry += skipped;
        entries = min(stride, entries - skipped);
    }
    const work_entry found = *entry;
    return work_entry_item(&params.shape, kind, &found, ticket);
}
