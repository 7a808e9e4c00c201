/* Claiming tickets, the numbers of a queue's items. A team that starts on a queue gets its first
 * ticket from its place in the grid, with no atomic. It takes all later ones from the queue's
 * counter, which the combine kernel resets. */
#pragma once

#include "common/warp.cuh"
#include "contract/items.h"
#include "ptx/global.cuh"

/* Reads the work list's header. After this, the whole list may be read before
 * wait_for_prior_kernel, since the schedule releases no kernel until it has published the list. The
 * whole launch waits for the header, so its loads go to the L2 cache together, with the acquiring
 * one last. */
DEVICE work_header acquire_header(const work_header *published) {
    uint4 words[sizeof(work_header) / sizeof(uint4)];
    const uint4 *from = reinterpret_cast<const uint4 *>(published);
#pragma unroll
    for (uint4 &word : words)
        word = load_relaxed(from++);
    work_header header;
    memcpy(&header, words, sizeof header);
    header.state = load_acquire(&published->state);
    return header;
}

/* What a thread block needs of the work list's header. It is kept in shared memory. */
struct Queues {
    work_queue decode;
    work_queue prefill;
    int decode_rank; /* this block's index among those that start on each queue, or -1 */
    int prefill_rank;
    uint32_t serial;

    /* One thread calls this. If the run must not go ahead, both queues are left empty, and the
     * combine kernel reports why. Blocks that start on decode are spread evenly among the others,
     * because neighbours in the grid tend to share a path to memory. */
    DEVICE void load(const run_params &params) {
        const work_header header = acquire_header(params.list.header);
        const bool ready = run_is_ready(&params.results, &header, nullptr);
        decode = ready ? header.queues[QUEUE_DECODE] : work_queue{};
        prefill = ready ? header.queues[QUEUE_PREFILL] : work_queue{};
        serial = header.serial;
        const int before = ceil_div(blockIdx.x * decode.workers, gridDim.x);
        const bool decodes = ceil_div((blockIdx.x + 1) * decode.workers, gridDim.x) > before;
        decode_rank = decodes ? before : -1;
        prefill_rank = decodes || prefill.tickets == 0 ? -1 : static_cast<int>(blockIdx.x) - before;
    }

    /* The same for a kernel that has one queue to itself: see work_shape.queues_in_turn. */
    DEVICE void load_alone(const run_params &params, queue_kind kind) {
        load(params);
        const bool decodes = kind == QUEUE_DECODE;
        (decodes ? prefill : decode) = {};
        (decodes ? decode : prefill).workers = gridDim.x;
        (decodes ? prefill_rank : decode_rank) = -1;
        (decodes ? decode_rank : prefill_rank) = blockIdx.x;
    }
};

/* The next ticket, which is `tickets` or more once the queue is empty. One thread of a team calls
 * it. `dealt` is the number of starting teams, whose first tickets do not come from the counter. */
DEVICE int claim_ticket(const run_params &params, queue_kind kind, int tickets, int dealt) {
    return dealt >= tickets
               ? tickets
               : dealt +
                     static_cast<int>(atomicInc(&params.list.header->claimed[kind], UINT32_MAX));
}

/* A thread block's next prefill ticket. One whole warp calls it. */
DEVICE int next_prefill_ticket(const run_params &params, const Queues &queues, bool first) {
    int ticket = queues.prefill_rank;
    if ((!first || ticket < 0) && lane_index() == 0)
        ticket =
            claim_ticket(params, QUEUE_PREFILL, queues.prefill.tickets, queues.prefill.workers);
    return uniform(ticket);
}

/* work_ticket_item for a whole warp: a 32-way search of the entries, with one load in each lane. */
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
    return work_entry_item(&params.shape, &params.list, kind, &found, ticket);
}
