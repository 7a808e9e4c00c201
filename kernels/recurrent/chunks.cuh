/* The recurrence by chunks of 16 tokens on tensor cores, for long requests.
 *
 * A block's first warps are consumers, which share the rows of one head's state. Each later warp is
 * the producer of one stage of a ring, so it prepares every nth chunk. Each warp finds the
 * block's items and their chunks for itself, and warps meet only at the ring's barriers. */
#pragma once

#include "recurrent/batch.cuh"
#include "recurrent/mma_consumer.cuh"
#include "recurrent/producer.cuh"
#include "recurrent/wgmma_consumer.cuh"

/* A bit for each of the 32 requests from `first` that is too long for the token kernel. */
DEVICE uint32_t long_requests_from(const state_batch &batch, int32_t first) {
    const int32_t request = first + lane_index();
    return __ballot_sync(kAllLanes,
                         request < batch.requests &&
                             request_start(&batch, request + 1) - request_start(&batch, request) >
                                 SHORT_TOKENS);
}

DEVICE int32_t count_long_requests(const state_batch &batch) {
    int32_t count = 0;
#pragma unroll 1
    for (int32_t first = 0; first < batch.requests; first += kWarp)
        count += __popc(long_requests_from(batch, first));
    return count;
}

/* The one with `rank` others before it, which must exist. */
DEVICE int32_t find_long_request(const state_batch &batch, int32_t rank) {
#pragma unroll 1
    for (int32_t first = 0;; first += kWarp) {
        const uint32_t found = long_requests_from(batch, first);
        if (rank < __popc(found))
            return first + __fns(found, 0, rank + 1);
        rank -= __popc(found);
    }
}

/* How the step's long requests are cut into items. A head's chunks are serial, so if there are too
 * few heads to fill the GPU, their rows are spread over more blocks of fewer consumers. */
struct chunk_items {
    const recur_params &params;
    int32_t fewest_consumers;
    int32_t long_heads = count_long_requests(params.batch) * params.heads.length;
    int32_t consumers = choose_consumers();

    DEVICE int32_t parts_with(int32_t warps) const {
        return ceil_div(params.v_dim, warps * CHUNK_WARP_ROWS);
    }

    DEVICE int32_t choose_consumers() const {
        int32_t warps = CHUNK_CONSUMERS;
#pragma unroll 1
        while (warps > fewest_consumers &&
               (parts_with(warps / 2) == 1 ||
                int64_t{long_heads} * parts_with(warps / 2) <= params.workers))
            warps /= 2;
        return warps;
    }

    /* Calls work(item) for each of this block's items whose request is live. */
    template <class Work>
    DEVICE void for_each(Work work) const {
        const int32_t rows = consumers * CHUNK_WARP_ROWS;
        const radix parts = radix_of(parts_with(consumers));
#pragma unroll 1
        for (int64_t i = blockIdx.x; i < int64_t{long_heads} * parts.length; i += gridDim.x) {
            const coordinates part = long_coordinates_of(i, parts);
            const coordinates head = coordinates_of(part.outer, params.heads);
            const chunk_item item = {
                state_request_of(&params.batch, find_long_request(params.batch, head.outer)),
                head.inner, part.inner * rows, rows};
            if (item.request.is_live)
                work(item);
        }
    }
};

template <class Kind>
DEVICE void produce_chunks(const chunk_items &items, chunk_ring<Kind> ring, int32_t own_stage) {
    const recur_params &params = items.params;
    const int32_t lap = ring.stages * CHUNK_TOKENS;
    int32_t ahead = own_stage * CHUNK_TOKENS; /* of the next span's start, to this warp's chunk */
    ring.current = own_stage;
    items.for_each([&](const chunk_item &item) {
        chunk_producer<Kind> producer = {params, item, ring};
        producer.load_biases();
        const auto take = [&](int32_t first, int32_t end) {
            int32_t left = end - first - ahead;
#pragma unroll 1
            for (; left > 0; left -= lap) {
                producer.produce(end - left, min(CHUNK_TOKENS, left));
                ring.publish();
                if (!Kind::kMayHavePartner || !ring.has_partner) /* partners are faster without */
                    producer.prefetch(end - left + lap);
                ring.wait_empty([&] {
                    if constexpr (Kind::kWgmma)
                        producer.store_output(end - left, min(CHUNK_TOKENS, left));
                });
            }
            ahead = -left / CHUNK_TOKENS * CHUNK_TOKENS;
        };
        for_each_span(params.batch, item.request, take, [](int32_t) {});
    });
}

template <class Consumer, class Kind>
DEVICE void consume_chunks(const chunk_items &items, chunk_ring<Kind> ring, int32_t warp) {
    const recur_params &params = items.params;
    items.for_each([&](const chunk_item &item) {
        Consumer consumer = {{params, item, warp}};
        consumer.load_state();
        const auto take = [&](int32_t first, int32_t end) {
            if (Kind::kByChannel || params.rule == ATTN_RULE_DELTA)
                consumer.template consume_span<true>(ring, first, end - first);
            else
                consumer.template consume_span<false>(ring, first, end - first);
        };
        for_each_span(params.batch, item.request, take,
                      [&](int32_t slot) { consumer.store_state(slot); });
    });
}

/* The first CHUNK_CONSUMERS warps are consumers or idle, and the block has a warp for each stage.
 */
template <class Kind>
DEVICE void recur_by_mma_chunks(const recur_params &params) {
    wait_for_prior_kernel();
    release_next_kernel();
    if (!block_finds_offsets_good(params.batch))
        return;
    const chunk_items items = {params, CHUNK_FEWEST_CONSUMERS};
    const chunk_ring<Kind> ring = {items.consumers, int32_t(blockDim.x / kWarp) - CHUNK_CONSUMERS};
    const int warp = warp_index();
    if (warp >= CHUNK_CONSUMERS)
        produce_chunks(items, ring, warp - CHUNK_CONSUMERS);
    else if (warp < items.consumers)
        consume_chunks<mma_consumer<Kind>>(items, ring, warp);
}

/* One or two warpgroups are consumers. The other warps are producers, as far as there are stages.
 */
template <class Kind>
DEVICE void recur_by_wgmma_chunks(const recur_params &params) {
    constexpr int kConsumerRegisters = 152;
    constexpr int kProducerRegisters = 2 * 128 - kConsumerRegisters;
    const int32_t most_stages = dynamic_shared_bytes() / chunk_ring<Kind>::kStageBytes;
    chunk_ring<Kind>::prepare(most_stages);
    wait_for_prior_kernel();
    release_next_kernel();
    if (!block_finds_offsets_good(params.batch))
        return;
    const chunk_items items = {params, WGMMA_FEWEST_CONSUMERS};
    const chunk_ring<Kind> ring = {items.consumers,
                                   min(most_stages, WGMMA_CHUNK_WARPS - items.consumers),
                                   cluster_size() > 1 && items.consumers == WGMMA_FEWEST_CONSUMERS};
    const int warp = warp_index();
    if (warp < items.consumers) {
        grow_registers<kConsumerRegisters>();
        consume_chunks<wgmma_consumer<Kind>>(items, ring, warp);
    } else {
        shrink_registers<kProducerRegisters>();
        if (warp - items.consumers < ring.stages)
            produce_chunks(items, ring, warp - items.consumers);
    }
}
