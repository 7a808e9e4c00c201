/* The producer warps, whose roles are in pipeline.cuh. */
#pragma once

#include "common/first_item.cuh"
#include "prefill/wgmma/loader.cuh"

namespace prefill {

/* Where blocks must begin to cover the keys from `begin` on. The later that is, the fewer blocks a
 * short window needs. But no TMA box may straddle a page, and a batch-invariant plan must give a
 * row the same blocks in whichever tile it lies. */
DEVICE int first_key_of(const run_params &params, const prefill_maps &maps, uint32_t begin) {
    const int step = max(cache_is_paged(&params.cache) ? maps.box_keys : 0, 8);
    return begin - begin % (is_invariant(&params.shape) ? kKeys : step);
}

/* Fills in the fields that this kernel adds to a job. An item with no keys still gets one block, of
 * zeros that are all masked, so that the pipeline needs no case for it. */
DEVICE void plan_job(Job &job, const run_params &params, const prefill_maps &maps) {
    const work_item &item = job.item;
    const bool empty = item.keys.begin == item.keys.end;
    const int index = item.keys.begin + job.gap();
    job.first_key = index ? first_key_of(params, maps, index) - job.gap() : 0;
    job.blocks = empty ? 1 : ceil_div(item.keys.end - job.first_key, kKeys);
    job.live = empty ? key_range{0, 0} : item_live_keys(&params.shape, &item);
    job.staged = kQueriesInRegisters && maps.has_out && item.splits == 1 &&
                 item.rows == params.shape.queues[QUEUE_PREFILL].rows;
    job.all_boxes = maps.box_keys && job.is_live(0) && job.is_live(job.blocks - 1);
    job.value_scale = value_scale(&params, item.head);
    ScorePolicy<Job>::begin_pipelined_job(params, job);
    job.unmasked_blocks = {ceil_div(max(job.unmasked.begin - job.first_key, 0), kKeys),
                           max(job.unmasked.end - job.first_key, 0) / kKeys};
}

/* In one lane, calls copy(offset in the tile, channel, head, token) for each TMA box of a job's Q
 * or output. There is one box for each slab. */
template <class Tile, class Copy>
DEVICE void for_row_boxes(const run_params &params, const Job &job, attn_dtype dtype, Copy copy) {
    const Lines lines = lines_of<Tile>(dtype);
    const work_row row = work_row_of(&params.shape, &job.item, 0);
    const int head = uniform(row.head);
    const int token = uniform(row_token(&job.item, row));
    if (elect_one()) {
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs && slab < lines.slabs; slab++)
            copy(slab * Tile::kSlabBytes, lines.elements * slab, head, token);
    }
    __syncwarp();
}

DEVICE void schedule_jobs(const run_params &params, const prefill_maps &maps, const Queues &queues,
                          const FirstItem &first, Signals &signals, bool warms_up) {
    const auto claim = [&](Job &job, uint32_t count) {
        const int ticket = next_prefill_ticket(params, queues, count == 0);
        const bool found = ticket < queues.prefill.tickets;
        const bool is_first = count == 0 && queues.prefill_rank >= 0;
        if (found && !(is_first && first.recall(job.item, queues.header.serial))) {
            job.find(params, QUEUE_PREFILL, queues.prefill.entries, ticket);
            if (is_first)
                first.keep(job.item, queues.header.serial);
        }
        return found;
    };
    const auto plan = [&](Job &job, bool found) {
        if (found)
            plan_job(job, params, maps);
        else
            job.blocks = 0;
    };
    /* Prefetches the job's Q into the L2 cache. Q's buffer is not free yet, and after a short job
     * there would be no time to fetch Q from memory. */
    const auto prefetch = [&](const Job &job, uint32_t count) {
        if (maps.has_q && count > 0)
            for_row_boxes<QueryLanding>(params, job, params.q.dtype,
                                        [&](uint32_t, int channel, int head, int token) {
                                            prefetch_box(maps.q, channel, head, token);
                                        });
    };
    signals.jobs.schedule(params, warms_up, claim, plan, prefetch);
}

/* A TMA box is always a whole tile, so it may bring rows of the next request too. Their results are
 * never stored. */
DEVICE void load_queries(const run_params &params, const prefill_maps &maps, const Job &job,
                         char *buffer, Barrier &full) {
    const uint32_t tile = shared_address(buffer) + QueryTile::kBytes - QueryLanding::kBytes;
    if (maps.has_q) {
        full.arrive_expecting(params.shape.queues[QUEUE_PREFILL].rows *
                              lines_of<QueryLanding>(params.q.dtype).slabs *
                              QueryLanding::kLineBytes);
        for_row_boxes<QueryLanding>(params, job, params.q.dtype,
                                    [&](uint32_t offset, int channel, int head, int token) {
                                        load_box(tile + offset, maps.q, full, channel, head, token);
                                    });
        return;
    }
#pragma unroll 1
    for (int first = 0; first < Traits::kTileRows; first += kWarp) {
        if constexpr (Traits::kConverts)
            QueryConverter<QueryLanding, kWarp>(params, job.item, tile, first).copy();
        else
            copy_rows<QueryLanding, kWarp>(tile, first,
                                           query_address(params, job.item, first + lane_index()), 0,
                                           kBytesOf<Traits::kQDtype> * params.cache.k.dim);
    }
    full.arrive_after_copies();
}

DEVICE void store_output(const run_params &params, const prefill_maps &maps, const Job &job,
                         char *tile) {
    if (!uniform(job.staged))
        return;
    for_row_boxes<OutputTile>(
        params, job, Traits::kOutDtype, [&](uint32_t offset, int channel, int head, int token) {
            store_box(shared_address(tile) + offset, maps.out, channel, head, token);
        });
    stores_wait();
    __syncwarp();
}

/* The Q warp's loop: it loads each job's Q, and stores staged output from the same buffer. By the
 * time that the consumers release a job's Q, they have put the previous job's output there. The end
 * of the queue counts as one more job, with no Q, so that the last output is stored too. */
DEVICE void move_rows(const run_params &params, const prefill_maps &maps, Buffers &buffers,
                      Signals &signals) {
    if (maps.has_q)
        prefetch_map(maps.q);
    if (maps.has_out)
        prefetch_map(maps.out);
    wait_for_prior_kernel();
    Barrier &full = signals.queries.landed();
    for (uint32_t count = 0;; count++) {
        const Job &job = signals.jobs.await(count);
        const bool ended = uniform(job.blocks) == 0;
        if (ended && (count == 0 || !kQueriesInRegisters))
            return;
        if (ended)
            full.arrive();
        else
            load_queries(params, maps, job, buffers.queries, full);
        signals.queries.empty[0].wait(count % 2);
        if (kQueriesInRegisters && count > 0)
            store_output(params, maps, signals.jobs[count - 1], buffers.queries);
        if (ended)
            return;
    }
}

/* Gives each warp of the first warpgroup its role. The Q warp first warms up the scheduler's code.
 * Where K and V have tiles of one type, their two warps run the same code, which is then fetched
 * only once. */
DEVICE void produce(const run_params &params, const prefill_maps &maps, const Queues &queues,
                    const FirstItem &first, Buffers &buffers, Signals &signals, int warp) {
    constexpr int kQWarp = 1;
    constexpr int kKWarp = 2;
    if (warp <= kQWarp)
        schedule_jobs(params, maps, queues, first, signals, warp == kQWarp);
    if (warp == 0)
        return;
    if (warp == kQWarp)
        move_rows(params, maps, buffers, signals);
    else if (!std::is_same_v<KeyLanding, ValueLanding> && warp != kKWarp)
        load_blocks<ValueLanding>(params, maps, queues, false, buffers, signals);
    else
        load_blocks<KeyLanding>(params, maps, queues, warp == kKWarp, buffers, signals);
}

} // namespace prefill
