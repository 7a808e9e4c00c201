/* The producer warpgroup: a warp for each of the four roles in pipeline.cuh. */
#pragma once

#include "common/rows.cuh"
#include "contract/launch.h"
#include "sm90/pipeline.cuh"

namespace tiles {

/* An item with no keys still takes one block, of zeros that no row sees. */
DEVICE void count_blocks(Job &job, const work_shape &shape) {
    const work_item &item = job.item;
    const bool empty = item.keys.begin == item.keys.end;
    job.first_key = item.keys.begin / kKeys * kKeys;
    job.blocks = empty ? 1 : ceil_div(item.keys.end - job.first_key, kKeys);
    job.live = empty ? key_range{0, 0}
                     : keys_of_rows(&shape, &item.lengths, 0, item.lengths.q_len * shape.group);
}

DEVICE void scout(const run_params &params, const Queues &queues, Signals &signals) {
    const work_queue &queue = queues.tile;
    for (uint32_t count = 0;; count++) {
        const int ticket = next_tile_ticket(params, queues, count == 0);
        Job &job = signals.jobs[count % kJobs];
        if (ticket < queue.tickets)
            job.open(params, QUEUE_TILE, queue.entries, ticket);
        if (lane_index() == 0 && ticket < queue.tickets)
            count_blocks(job, params.shape);
        else if (lane_index() == 0)
            job.blocks = 0;
        __syncwarp();
        signals.job_posted[count % kJobs].arrive();
        if (ticket >= queue.tickets)
            return;
        signals.job_wanted.wait(count % 2);
    }
}

/* Fills a tile with cp.async. address(row) is NULL for a row of zeros. */
template <class Tile, int kRows, class Address>
DEVICE void gather(char *tile, Barrier &full, int row_bytes, Address address) {
    constexpr int kAtOnce = kRows % kWarp ? kWarp / 2 : kWarp;
#pragma unroll 1
    for (int first = 0; first < kRows; first += kAtOnce)
        copy_rows<Tile, kAtOnce>(shared_address(tile), first,
                                 address(first + lane_index() % kAtOnce), 0, row_bytes);
    copies_commit();
    copies_wait<0>();
    fence_async_proxy();
    __syncwarp();
    full.arrive();
}

DEVICE void load_queries(const run_params &params, Buffers &buffers, Signals &signals) {
    Cursor<1> at;
    for (uint32_t count = 0;; count++, at = at.next()) {
        const Job &job = signals.job(count);
        if (job.blocks == 0)
            return;
        signals.queries.wait_empty(at);
        gather<QueryTile, Traits::kTileRows>(
            buffers.queries, signals.queries.full[0], 2 * params.cache.k.dim,
            [&](int row) { return query_address(params, job.item, row); });
    }
}

DEVICE void copy_box(uint32_t to, const tensor_map &map, Barrier &full, int channel, int slot,
                     int head, int page) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
                 "l"(&map), "r"(shared_address(&full)), "r"(channel), "r"(slot), "r"(head),
                 "r"(page)
                 : "memory");
}

/* A lane looks up each box. A page outside the pool makes TMA write zeros. */
DEVICE void load_boxes(const run_params &params, const tensor_map &map, int box_keys,
                       const Job &job, int first_key, char *tile, Pipe<kStages> &pipe,
                       Cursor<kStages> at) {
    const int row = lane_index() * box_keys;
    kv_place place = {0, 0};
    if (row < kKeys)
        place = kv_place_of(&params.cache, &job.inputs.source, first_key + row);
    pipe.wait_empty(at);
    if (!kv_page_is_valid(&params.cache, place.page, job.item.request, params.fault))
        place.page = params.cache.page_count;
    pipe.full[at.stage()].arrive_expecting(KvTile::kBytes);
    const int head = uniform(job.item.head);
#pragma unroll 1
    for (int box = 0; box * box_keys < kKeys; box++) {
        const int page = __shfl_sync(kAllLanes, place.page, box);
        const int slot = __shfl_sync(kAllLanes, place.slot, box);
        if (elect_one()) {
#pragma unroll
            for (int slab = 0; slab < KvTile::kSlabs; slab++)
                copy_box(shared_address(tile) + slab * KvTile::kSlabBytes +
                             box * box_keys * KvTile::kLineBytes,
                         map, pipe.full[at.stage()], 64 * slab, slot, head, page);
        }
    }
}

DEVICE void load_blocks(const run_params &params, const cache_maps &maps, bool keys,
                        Buffers &buffers, Signals &signals) {
    const pool_view &pool = keys ? params.cache.k : params.cache.v;
    Pipe<kStages> &pipe = keys ? signals.keys : signals.values;
    Cursor<kStages> at;
    for (uint32_t count = 0;; count++) {
        const Job &job = signals.job(count);
        const int blocks = uniform(job.blocks);
        if (blocks == 0)
            return;
        for (int block = blocks - 1; block >= 0; block--, at = at.next()) {
            /* Any earlier, and jobs would be dealt before it is known who finishes first. */
            if (keys && block == 0)
                signals.job_wanted.arrive();
            const int first_key = job.first_key + block * kKeys;
            char *tile = (keys ? buffers.keys : buffers.values)[at.stage()];
            if (uniform(maps.box_keys && first_key >= job.live.begin &&
                        first_key + kKeys <= job.live.end)) {
                load_boxes(params, keys ? maps.k : maps.v, maps.box_keys, job, first_key, tile,
                           pipe, at);
            } else {
                pipe.wait_empty(at);
                gather<KvTile, kKeys>(tile, pipe.full[at.stage()], pool.row_bytes, [&](int row) {
                    return key_address(
                        params, pool, job.item,
                        key_place(params, job.inputs.source, job.live, first_key + row));
                });
            }
        }
    }
}

DEVICE void produce(const run_params &params, const cache_maps &maps, const Queues &queues,
                    Buffers &buffers, Signals &signals, int warp) {
    if (warp == 0)
        scout(params, queues, signals);
    else if (warp == 1)
        load_queries(params, buffers, signals);
    else
        load_blocks(params, maps, warp == 2, buffers, signals);
}

} // namespace tiles
