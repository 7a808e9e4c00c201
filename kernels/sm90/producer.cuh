/* The producer warps, whose roles are in pipeline.cuh. */
#pragma once

#include "common/rows.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/tma.cuh"
#include "sm90/widener.cuh"

namespace tiles {

/* On Hopper tanh.approx is within 1.1e-5 of its result, measured over every binade. Up to this cap,
 * that moves a weight about as little as rounding it to f16 does. */
constexpr float kQuickCaps = 64.0F;

/* An item with no keys still takes one block, of zeros that no row sees. */
DEVICE void plan_job(Job &job, const run_params &params, const tile_maps &maps) {
    const work_item &item = job.item;
    const bool empty = item.keys.begin == item.keys.end;
    job.first_key = item.keys.begin / kKeys * kKeys;
    job.blocks = empty ? 1 : ceil_div(item.keys.end - job.first_key, kKeys);
    job.live = empty ? key_range{0, 0} : item_live_keys(&params.shape, &item);
    job.staged = kQueriesInRegisters && maps.has_out && item.parts == 1 &&
                 item.rows == params.shape.queues[QUEUE_TILE].rows;
    job.all_boxes = maps.box_keys && job.is_live(0) && job.is_live(job.blocks - 1);
    job.value_scale = value_scale(&params, item.head);
    job.tanh_scale = 0.0F;
    if (params.soft_cap != 0.0F && params.soft_cap <= kQuickCaps && job.scale > 0.0F) {
        job.tanh_scale = __fdividef(job.scale, params.soft_cap * LOG2_E);
        job.scale = params.soft_cap * LOG2_E;
        job.plain = item_plain_keys(&params, &item);
    }
    job.plain_blocks = {ceil_div(max(job.plain.begin - job.first_key, 0), kKeys),
                        max(job.plain.end - job.first_key, 0) / kKeys};
}

/* Calls copy(offset in a tile, channel, head, token) in one lane, for the boxes of a job's rows. */
template <class Copy>
DEVICE void for_row_boxes(const run_params &params, const Job &job, Copy copy) {
    const work_row row = work_row_of(&params.shape, &job.item, 0);
    const int head = uniform(row.head);
    const int token = uniform(row_token(&job.item, row));
    if (elect_one()) {
#pragma unroll
        for (int slab = 0; slab < QueryTile::kSlabs; slab++)
            copy(slab * QueryTile::kSlabBytes, 64 * slab, head, token);
    }
    __syncwarp();
}

/* Code that runs for the first time must be fetched, and all else waits for the first job. So while
 * the scout finds that, a second warp `rehearses` opening it, on a spare job with no keys. */
DEVICE void scout(const run_params &params, const tile_maps &maps, const Queues &queues,
                  Signals &signals, bool rehearses) {
    for (uint32_t count = 0;; count++) {
        Job &job = signals.jobs[rehearses ? kJobs - 2 : count % kJobs];
        bool found = true;
        if (!rehearses) {
            const int ticket = next_tile_ticket(params, queues, count == 0);
            found = ticket < queues.tile.tickets;
            if (found)
                job.find(params, QUEUE_TILE, queues.tile.entries, ticket);
            wait_for_prior_kernel();
        }
        if (found)
            job.open(params);
        if (lane_index() == 0 && found)
            plan_job(job, params, maps);
        else if (lane_index() == 0)
            job.blocks = 0;
        __syncwarp();
        if (rehearses)
            return;
        signals.job_posted[count % kJobs].arrive();
        if (!found)
            return;
        /* The queries' buffer is not free yet, and after a short job there is no time to spare. */
        if (maps.has_q && count > 0)
            for_row_boxes(params, job, [&](uint32_t, int channel, int head, int token) {
                prefetch_box(maps.q, channel, head, token);
            });
        signals.job_wanted.wait(count % 2);
    }
}

/* A box may bring rows of the next request too. Their results are never stored. */
DEVICE void load_queries(const run_params &params, const tile_maps &maps, const Job &job,
                         char *tile, Barrier &full) {
    if (maps.has_q) {
        full.arrive_expecting(params.shape.queues[QUEUE_TILE].rows * Traits::kQRowBytes);
        for_row_boxes(params, job, [&](uint32_t offset, int channel, int head, int token) {
            load_box(shared_address(tile) + offset, maps.q, full, channel, head, token);
        });
        return;
    }
#pragma unroll 1
    for (int first = 0; first < Traits::kTileRows; first += kWarp)
        copy_rows<QueryTile, kWarp>(shared_address(tile), first,
                                    query_address(params, job.item, first + lane_index()), 0,
                                    2 * params.cache.k.dim);
    full.arrive_after_copies();
}

DEVICE void store_output(const run_params &params, const tile_maps &maps, const Job &job,
                         char *tile) {
    if (!uniform(job.staged))
        return;
    for_row_boxes(params, job, [&](uint32_t offset, int channel, int head, int token) {
        store_box(shared_address(tile) + offset, maps.out, channel, head, token);
    });
    stores_wait();
    __syncwarp();
}

/* When consumers release a job's queries, the buffer may hold the output of the job before. The end
 * of the queue counts as a job with no queries, which brings the last output. */
DEVICE void move_rows(const run_params &params, const tile_maps &maps, Buffers &buffers,
                      Signals &signals) {
    if (maps.has_q)
        prefetch_map(maps.q);
    if (maps.has_out)
        prefetch_map(maps.out);
    wait_for_prior_kernel();
    Barrier &full = signals.queries.full[0];
    for (uint32_t count = 0;; count++) {
        const Job &job = signals.job(count);
        const bool ended = uniform(job.blocks) == 0;
        if (ended && (count == 0 || !kQueriesInRegisters))
            return;
        if (ended)
            full.arrive();
        else
            load_queries(params, maps, job, buffers.queries, full);
        signals.queries.empty[0].wait(count % 2);
        if (kQueriesInRegisters && count > 0)
            store_output(params, maps, signals.jobs[(count - 1) % kJobs], buffers.queries);
        if (ended)
            return;
    }
}

/* A lane looks up each box. A page outside the pool makes TMA write zeros. */
DEVICE void load_boxes(const run_params &params, const tensor_map &map, int box_keys,
                       const Job &job, int first_key, uint32_t tile, BlockPipe &pipe,
                       Cursor<kStages> at) {
    const int row = lane_index() * box_keys;
    kv_place place = {0, 0};
    if (row < kKeys)
        place = kv_place_of(&params.cache, &job.inputs.source, first_key + row);
    pipe.wait_empty(at);
    if (!kv_page_is_valid(&params.cache, place.page, job.item.request, params.fault))
        place.page = params.cache.page_count;
    __syncwarp();
    pipe.landed(at).arrive_expecting(CacheTile::kBytes);
    const int head = uniform(job.item.head);
#pragma unroll 2
    for (int box = 0; box * box_keys < kKeys; box++) {
        const int page = __shfl_sync(kAllLanes, place.page, box);
        const int slot = __shfl_sync(kAllLanes, place.slot, box);
        if (elect_one()) {
#pragma unroll
            for (int slab = 0; slab < CacheTile::kSlabs; slab++)
                load_box(tile + slab * CacheTile::kSlabBytes +
                             box * box_keys * CacheTile::kLineBytes,
                         map, pipe.landed(at), 64 * slab, slot, head, page);
        }
        __syncwarp();
    }
}

/* Like copy_rows, but slab by slab, which gives each row's address a register of its own. A copy
 * holds that until it has left the warp, so copies that share one would wait for each other. */
template <int kCount>
DEVICE void copy_round(uint32_t tile, int first_row, const char *address, int row_bytes) {
    constexpr int kRowsAtOnce = kWarp / CacheTile::kLineChunks;
    const int chunk = lane_index() % CacheTile::kLineChunks;
    const int lane_row = lane_index() / CacheTile::kLineChunks;
    const uint32_t present = __ballot_sync(kAllLanes, address != nullptr) >> lane_row;
#pragma unroll
    for (int first = 0; first < kCount; first += 4 * kRowsAtOnce) {
        const char *from[4];
#pragma unroll
        for (int i = 0; i < 4 * CacheTile::kSlabs; i++) {
            const int slab = i / 4;
            const int row = first + i % 4 * kRowsAtOnce;
            if (slab == 0)
                from[i] = lane_address(address, row + lane_row) + chunk * kChunkBytes;
            const int at = slab * CacheTile::kLineBytes;
            copy_chunk<Reuse::kLikely>(tile + slab * CacheTile::kSlabBytes +
                                           (first_row + row / 8 * 8) * CacheTile::kLineBytes +
                                           CacheTile::offset(row % 8 + lane_row, chunk),
                                       from[i % 4] + at,
                                       present >> row & 1 && at + chunk * kChunkBytes < row_bytes);
        }
    }
}

/* Row by row with cp.async, each round's page ids fetched during the round before. */
DEVICE void load_rows(const run_params &params, const pool_view &pool, const Job &job,
                      int first_key, uint32_t tile, BlockPipe &pipe, Cursor<kStages> at) {
    constexpr int kRound = kKeys % kWarp ? kWarp / 2 : kWarp;
    const auto place_of = [&](int first_row) {
        return key_place(params, job.inputs.source, job.live,
                         first_key + first_row + lane_index() % kRound);
    };
    kv_place place = place_of(0);
    pipe.wait_empty(at);
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kRound) {
        const char *address = key_address(params, pool, job.item, place);
        place = place_of(first + kRound < kKeys ? first + kRound : -kKeys);
        copy_round<kRound>(tile, first, address, pool.row_bytes);
    }
    pipe.landed(at).arrive_after_copies();
}

DEVICE void load_blocks(const run_params &params, const tile_maps &maps, bool keys,
                        Buffers &buffers, Signals &signals) {
    const tensor_map &map = keys ? maps.k : maps.v;
    BlockPipe &pipe = keys ? signals.keys : signals.values;
    if (maps.box_keys)
        prefetch_map(map);
    wait_for_prior_kernel();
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
            const uint32_t tile =
                shared_address((keys ? buffers.keys : buffers.values)[at.stage()]) + kCacheOffset;
            const int first_key = job.key_of_block(block);
            if (uniform(maps.box_keys && job.is_live(block)))
                load_boxes(params, map, maps.box_keys, job, first_key, tile, pipe, at);
            else
                load_rows(params, keys ? params.cache.k : params.cache.v, job, first_key, tile,
                          pipe, at);
        }
    }
}

DEVICE void produce(const run_params &params, const tile_maps &maps, const Queues &queues,
                    Buffers &buffers, Signals &signals, int warp) {
    if (warp < 2)
        scout(params, maps, queues, signals, warp == 1);
    if (warp == 0)
        return;
    if (warp == 1)
        move_rows(params, maps, buffers, signals);
    else if (!kWidens || warp < 4)
        load_blocks(params, maps, warp == 2, buffers, signals);
    else
        widen_blocks(warp < 6, warp % BlockPipe::kWideners, buffers, signals);
}

} // namespace tiles
