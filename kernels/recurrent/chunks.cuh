/* The recurrence by chunks of 16 tokens on tensor cores, for long requests.
 *
 * A block's first eight warps are consumers, which share the rows of one head's state. Each later
 * warp is the producer of one stage of a ring, so it prepares every nth chunk. Each warp finds the
 * block's items and their chunks for itself, and warps meet only at the ring's barriers. */
#pragma once

#include "recurrent/batch.cuh"
#include "recurrent/consumer.cuh"
#include "recurrent/producer.cuh"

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
    int32_t long_heads = count_long_requests(params.batch) * params.heads.length;
    int32_t consumers = choose_consumers();

    DEVICE int32_t parts_with(int32_t warps) const {
        return ceil_div(params.v_dim, warps * CHUNK_WARP_ROWS);
    }

    DEVICE int32_t choose_consumers() const {
        int32_t warps = CHUNK_CONSUMERS;
#pragma unroll 1
        while (warps > CHUNK_FEWEST_CONSUMERS &&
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

/* Each stage has a named barrier for "full" and one for "empty", which its producer shares with all
 * the consumers. The ring runs on from one item to the next. */
template <bool kByChannel>
struct chunk_ring {
    int32_t threads; /* at a barrier */
    int32_t stages = blockDim.x / kWarp - CHUNK_CONSUMERS;
    int32_t current = 0;

    static DEVICE chunk_stage &stage(int32_t index) {
        extern __shared__ uint4 ring_memory[];
        constexpr int kBytes = kByChannel ? CHUNK_CHANNEL_STAGE_BYTES : CHUNK_STAGE_BYTES;
        return shared_at<chunk_stage>(shared_address(ring_memory) + index * kBytes);
    }

    DEVICE int full() const {
        return 1 + current;
    }

    DEVICE int empty() const {
        return 1 + CHUNK_MOST_STAGES + current;
    }

    DEVICE void advance() {
        current = current + 1 == stages ? 0 : current + 1;
    }
};

template <attn_dtype kType, bool kByChannel>
DEVICE void produce_chunks(const recur_params &params, const chunk_item &item,
                           chunk_ring<kByChannel> &ring, int32_t own_stage) {
    const chunk_producer<kType, kByChannel> producer = {params, item, ring.stage(own_stage)};
    const auto take = [&](int32_t first, int32_t end) {
#pragma unroll 1
        for (; first < end; first += CHUNK_TOKENS, ring.advance()) {
            if (ring.current != own_stage)
                continue;
            producer.produce(first, min(CHUNK_TOKENS, end - first));
            __syncwarp();
            barrier_arrive(ring.full(), ring.threads);
            producer.prefetch(first + ring.stages * CHUNK_TOKENS);
            __syncwarp();
            barrier_sync(ring.empty(), ring.threads);
        }
    };
    for_each_span(params.batch, item.request, take, [](int32_t) {});
}

template <bool kDelta, class Consumer, class Ring>
DEVICE void consume_span(Consumer &consumer, Ring &ring, int32_t tokens) {
#pragma unroll 1
    for (; tokens > 0; tokens -= CHUNK_TOKENS, ring.advance()) {
        barrier_sync(ring.full(), ring.threads);
        consumer.template consume<kDelta>(ring.stage(ring.current), min(tokens, CHUNK_TOKENS));
        barrier_arrive(ring.empty(), ring.threads);
    }
}

template <attn_dtype kType, bool kByChannel>
DEVICE void consume_chunks(const recur_params &params, const chunk_item &item,
                           chunk_ring<kByChannel> &ring, int32_t warp) {
    chunk_consumer<kType, kByChannel> consumer = {params, item, warp * CHUNK_WARP_ROWS};
    consumer.load_state();
    const auto take = [&](int32_t first, int32_t end) {
        consumer.start_span(first);
        if (kByChannel || params.rule == ATTN_RULE_DELTA)
            consume_span<true>(consumer, ring, end - first);
        else
            consume_span<false>(consumer, ring, end - first);
    };
    for_each_span(params.batch, item.request, take,
                  [&](int32_t slot) { consumer.state.store(params, slot); });
}

template <attn_dtype kType, bool kByChannel>
DEVICE void recur_by_chunks(const recur_params &params) {
    wait_for_prior_kernel();
    release_next_kernel();
    if (!block_finds_offsets_good(params.batch))
        return;
    const chunk_items items = {params};
    chunk_ring<kByChannel> ring = {(items.consumers + 1) * kWarp};
    const int warp = warp_index();
    if (warp >= CHUNK_CONSUMERS)
        items.for_each([&](const chunk_item &item) {
            produce_chunks<kType>(params, item, ring, warp - CHUNK_CONSUMERS);
        });
    else if (warp < items.consumers)
        items.for_each(
            [&](const chunk_item &item) { consume_chunks<kType>(params, item, ring, warp); });
}
