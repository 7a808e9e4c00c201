/* Claiming tickets, the numbers of a queue's items. A team that starts on a queue gets its first
 * ticket from its place in the grid, with no atomic. It takes all later ones from the queue's
 * counter, which is reset as the run ends. */
#pragma once

#include "common/warp.cuh"
#include "contract/items.h"
#include "ptx/global.cuh"

/* A whole warp copies the work list's header to shared memory. After this, the whole list may be
 * read before wait_for_prior_kernel, since the schedule releases no kernel until it has published
 * the list. The whole launch waits for the header, so it comes by one instruction. */
DEVICE void acquire_header(work_header &to, const work_header *published) {
    constexpr int kWords = sizeof(work_header) / sizeof(uint32_t);
    static_assert(kWords <= kWarp, "a lane loads each word");
    if (lane_index() < kWords)
        reinterpret_cast<uint32_t *>(&to)[lane_index()] =
            load_acquire(reinterpret_cast<const uint32_t *>(published) + lane_index());
    __syncwarp();
}

/* The work list's header and a thread block's place in the queues, in shared memory. */
struct Queues {
    work_header header;
    work_queue decode; /* the header's, or empty if the run must not go ahead */
    work_queue prefill;
    int decode_rank; /* this block's index among those that start on each queue, or -1 */
    int prefill_rank;
    bool is_ready;

    /* One whole warp calls this. Blocks that start on decode are spread evenly among the others,
     * because neighbours in the grid tend to share a path to memory. */
    DEVICE void load(const run_params &params) {
        load_queues(params, [&](const work_queue &decoding, const work_queue &prefilling) {
            const auto among = [&](int blocks) {
                return divide(blocks * decoding.workers + params.shape.workers - 1,
                              params.shape.by_workers);
            };
            const int before = among(blockIdx.x);
            const bool decodes = among(blockIdx.x + 1) > before;
            decode_rank = decodes ? before : -1;
            prefill_rank =
                decodes || prefilling.tickets == 0 ? -1 : static_cast<int>(blockIdx.x) - before;
        });
    }

    /* The same for a kernel that takes the prefill queue alone: see work_shape.queues_in_turn. */
    DEVICE void load_prefill(const run_params &params) {
        load_queues(params, [&](work_queue &decoding, work_queue &prefilling) {
            decoding = {};
            prefilling.workers = gridDim.x;
            decode_rank = -1;
            prefill_rank = blockIdx.x;
        });
    }

  private:
    template <class Place>
    DEVICE void load_queues(const run_params &params, Place place) {
        acquire_header(header, params.list.header);
        if (lane_index() == 0) {
            const bool ready = list_is_ready(&header, params.results.tokens);
            work_queue decoding = ready ? header.queues[QUEUE_DECODE] : work_queue{};
            work_queue prefilling = ready ? header.queues[QUEUE_PREFILL] : work_queue{};
            place(decoding, prefilling);
            decode = decoding;
            prefill = prefilling;
            is_ready = ready;
        }
        __syncwarp();
    }
};

/* The next ticket, which is `tickets` or more once the queue is empty. One thread of a team calls
 * it. `dealt` is the number of starting teams, whose first tickets do not come from the counter. */
DEVICE int claim_ticket(const run_params &params, queue_kind kind, int tickets, int dealt) {
    uint32_t *claimed = &params.list.header->counters.claimed[kind];
    return dealt >= tickets ? tickets : dealt + static_cast<int>(atomicInc(claimed, UINT32_MAX));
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
