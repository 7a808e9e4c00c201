/* The K warp and the V warp, which load blocks into the pipeline's stages in these ways:
 *
 *   load_boxes        TMA, for a live block (see Job::live) if the page size allows
 *   load_small_pages  cp.async, for a live block of pages with 1, 2 or 4 keys
 *   load_rows         cp.async, for any block, with zeros for the keys that are not live
 *
 * A kernel for any format also has load_pieces, for rows that 16-byte copies cannot take. */
#pragma once

#include "common/copy.cuh"
#include "common/rows.cuh"
#include "formats/convert.cuh"
#include "prefill/wgmma/block_scales.cuh"
#include "ptx/tma.cuh"

namespace prefill {

/* 128 bytes of each row of a block. Key and value tiles differ only in their number of slabs. */
using Slab = SharedTile<kKeys, 128>;

/* Loads a block by TMA, in boxes of `box_keys` keys. Lane i looks up the page of box i. A bad page
 * id is replaced by one just outside the pool, for which TMA writes zeros. */
template <class Tile, Reuse kReuse>
DEVICE void load_boxes(const run_params &params, const tensor_map &map, int box_keys, Lines lines,
                       const Job &job, int first_key, uint32_t tile, BlockPipe &pipe,
                       Cursor<kStages> at) {
    const int row = lane_index() * box_keys;
    kv_place place = {0, 0};
    if (row < kKeys)
        place = kv_place_of(&params.cache, &job.inputs.source, first_key + row);
    pipe.wait_empty(at);
    if (!page_is_valid(params, job.item, place.page))
        place.page = params.cache.page_count;
    __syncwarp();
    pipe.landed(at).arrive_expecting(lines.slabs * Tile::kSlabBytes);
    const int head = uniform(job.item.head);
#pragma unroll 2
    for (int box = 0; box * box_keys < kKeys; box++) {
        const int page = __shfl_sync(kAllLanes, place.page, box);
        const int slot = __shfl_sync(kAllLanes, place.slot, box);
        if (elect_one()) {
#pragma unroll
            for (int slab = 0; slab < Tile::kSlabs && slab < lines.slabs; slab++)
                load_box<kReuse>(tile + slab * Tile::kSlabBytes + box * box_keys * Slab::kLineBytes,
                                 map, pipe.landed(at), lines.elements * slab, slot, head, page);
        }
        __syncwarp();
    }
}

/* One cp.async of a warp copies a 128-byte line of each of four rows, with eight lanes to a
 * line. */
constexpr int kLinesAtOnce = kWarp / Slab::kLineChunks;

DEVICE int lane_line() {
    return lane_index() / Slab::kLineChunks;
}

DEVICE int lane_chunk() {
    return lane_index() % Slab::kLineChunks;
}

/* The offset, in a tile's first slab, of this lane's chunk of row first_row + row + lane_line(). */
DEVICE uint32_t chunk_place(int first_row, int row) {
    return (first_row + row / 8 * 8) * Slab::kLineBytes +
           Slab::offset(row % 8 + lane_line(), lane_chunk());
}

/* Copies rows [first_row, first_row + kCount), four at a time. row_of(row) gives the address of the
 * lane's chunk of row `first_row + row + lane_line()`, and has(row) is false if that row is to be
 * zeros. A batch of rows goes slab by slab, so that successive copies use different address
 * registers. A cp.async holds its register until it has left the warp, so copies that shared one
 * would wait for each other. */
template <class Tile, int kCount, class RowOf, class Has, class Policy = NoPolicy>
DEVICE void copy_lines(uint32_t tile, int first_row, int row_bytes, RowOf row_of, Has has,
                       Policy policy = {}) {
    constexpr int kBatch = Traits::kQkDim == 192 ? 2 : 4; /* at 192, four would make ptxas spill */
#pragma unroll
    for (int first = 0; first < kCount; first += kBatch * kLinesAtOnce) {
        const char *from[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch * Tile::kSlabs; i++) {
            const int slab = i / kBatch;
            const int row = first + i % kBatch * kLinesAtOnce;
            if (slab == 0)
                from[i] = row_of(row);
            const int at = slab * Slab::kLineBytes;
            copy_chunk(tile + slab * Tile::kSlabBytes + chunk_place(first_row, row),
                       from[i % kBatch] + at,
                       has(row) && at + lane_chunk() * kChunkBytes < row_bytes, policy);
        }
    }
}

/* Loads any block with cp.async, in rounds of kRound rows with a lane to look up each. A round's
 * page ids are fetched during the round before. */
template <class Tile>
DEVICE void load_rows(const run_params &params, const pool_view &pool, const Job &job,
                      int first_key, uint32_t tile, BlockPipe &pipe, Cursor<kStages> at) {
    constexpr int kRound = kKeys % kWarp ? kWarp / 2 : kWarp;
    const auto place_of = [&](int first_row) {
        return key_place(params, job.item, job.inputs.source, job.live,
                         first_key + first_row + lane_index() % kRound);
    };
    kv_place place = place_of(0);
    pipe.wait_empty(at);
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kRound) {
        const char *address = key_address(params, pool, job.item, place);
        place = place_of(first + kRound < kKeys ? first + kRound : -kKeys);
        const uint32_t present = __ballot_sync(kAllLanes, address != nullptr) >> lane_line();
        copy_lines<Tile, kRound>(
            tile, first, pool.row_bytes,
            [&](int row) {
                return lane_address(address, row + lane_line()) + lane_chunk() * kChunkBytes;
            },
            [&](int row) { return present >> row & 1; });
    }
    pipe.landed(at).arrive_after_copies();
}

/* Loads any block 8 channels at a time, with a lane to look up each row. */
template <class Tile>
DEVICE void load_pieces(const run_params &params, bool keys, const Job &job, int first_key,
                        uint32_t tile, BlockPipe &pipe, Cursor<kStages> at) {
    const cache_view &cache = params.cache;
    const pool_view &pool = keys ? cache.k : cache.v;
    const auto place_of = [&](int first_row) {
        return key_place(params, job.item, job.inputs.source, job.live,
                         first_key + first_row + lane_index());
    };
    kv_place place = place_of(0);
    pipe.wait_empty(at);
#pragma unroll 1
    for (int first = 0; first < kKeys; first += kWarp) {
        const SplitRow own = {key_address(params, pool, job.item, place),
                              pool_at(&cache.k_tail, place.page, place.slot, job.item.head)};
        place = place_of(first + kWarp < kKeys ? first + kWarp : -kKeys);
        copy_codes<Tile, kWarp>(tile, first, own, pool.dtype, pool.dim,
                                keys ? key_dim(&cache) : pool.dim, cache.by_words);
    }
    pipe.landed(at).arrive_after_copies();
}

DEVICE bool has_small_pages(const cache_view &cache, const pool_view &pool) {
    return cache_is_paged(&cache) && cache.page_size <= kLinesAtOnce && cache.page_size != 3 &&
           pool.page_stride <= UINT32_MAX;
}

/* Loads a live block of pages that hold 1, 2 or 4 keys. Returns false, with nothing loaded, if a
 * page id is bad. Beside the consumers a warp issues only one instruction in about seven cycles, so
 * load_rows cannot keep up with them. Here a lane copies the same slot of every page, so an address
 * takes just a shuffle and a multiplication. */
template <class Tile>
DEVICE bool load_small_pages(const run_params &params, const pool_view &pool, const Job &job,
                             int first_key, uint32_t tile, BlockPipe &pipe, Cursor<kStages> at) {
    const cache_view &cache = params.cache;
    const int32_t *ids = job.inputs.source.pages;
    ASSUME_GLOBAL(ids);
    const auto id_of = [&](uint32_t key) {
        return ids + (key >> cache.page_size / 2) * cache.table_column_stride;
    };
    uint32_t pages[(kKeys + kWarp - 1) / kWarp];
    bool valid = true;
#pragma unroll
    for (int first = 0; first < kKeys; first += kWarp) {
        const int row = min(first + kLinesAtOnce * lane_chunk() + lane_line(), kKeys - 1);
        pages[first / kWarp] = *id_of(first_key + row);
        valid &= pages[first / kWarp] < static_cast<uint32_t>(cache.page_count);
    }
    /* The next block's page ids, which lie before these because blocks go last first. */
    prefetch_global_to_l1(id_of(max(first_key - 1 - 4 * lane_index(), 0)));
    if (!__all_sync(kAllLanes, valid))
        return false;

    const char *base = pool_at(&pool, 0, lane_line() & (cache.page_size - 1), job.item.head) +
                       lane_chunk() * kChunkBytes;
    const uint32_t page_stride = pool.page_stride;
    const auto row_of = [&](int row) {
        const uint32_t page = __shfl_sync(kAllLanes, pages[row / kWarp], row % kWarp / kLinesAtOnce,
                                          Slab::kLineChunks);
        return strided_address(base, page, page_stride);
    };
    pipe.wait_empty(at);
    copy_lines<Tile, kKeys>(tile, 0, pool.row_bytes, row_of, [](int) { return true; });
    pipe.landed(at).arrive_after_copies();
    return true;
}

/* Loads a block's scales by group, before its codes. A key that is not live, or whose page is bad,
 * gets scales of 0. Each lane has a few neighbouring rows, and if the block comes `in_boxes` those
 * share a page, so it looks up only the first. */
DEVICE void load_group_scales(const run_params &params, bool keys, const Job &job, int first_key,
                              bool in_boxes, uint32_t tile, BlockPipe &pipe, Cursor<kStages> at) {
    constexpr int kOwn = kKeys > 2 * kWarp ? 4 : 2;
    const cache_view &cache = params.cache;
    const slot_scales &slots = keys ? cache.k_slots : cache.v_slots;
    const int first = kOwn * lane_index();
    const auto copy = [&](int row, int rows) {
        const kv_place place = key_place(params, job.item, job.inputs.source, job.live,
                                         first_key + min(row, kKeys - 1));
        pipe.wait_empty(at);
        const bool live = place.slot >= 0 && kv_page_is_valid(&cache, place.page, 0, nullptr);
        const int bytes = live ? (keys ? cache.k : cache.v).dim >> slots.group_shift : 0;
        const char *from = slot_at(&slots.scales, place.page, place.slot, job.item.head);
#pragma unroll
        for (int i = 0; i < kOwn; i++, from += slots.scales.slot_stride)
            if (i < rows && row < kKeys)
                copy_scale_bytes<Traits::kQkDim / LEAST_GROUP>(tile + Slab::offset(row + i, 0),
                                                               from, bytes);
    };
    const int rows = in_boxes ? kOwn : 1;
#pragma unroll 1
    for (int done = 0; done < kOwn; done += rows)
        copy(first + done, rows);
    __syncwarp();
    pipe.landed(at).expect_copies();
}

/* The K warp asks for the next job when so many blocks remain after the one that it loads. Finding
 * a job takes the scheduler about as long as they do. */
constexpr int kNotice = 2;
constexpr int kShortJob = 8; /* blocks */

/* The K warp's loop if `keys`, and otherwise the V warp's. */
template <class Tile>
DEVICE void load_blocks(const run_params &params, const prefill_maps &maps, const Queues &queues,
                        bool keys, Buffers &buffers, Signals &signals) {
    const tensor_map &map = keys ? maps.k : maps.v;
    const pool_view &pool = keys ? params.cache.k : params.cache.v;
    BlockPipe &pipe = keys ? signals.keys : signals.values;
    /* If all items run in one wave, or a request is one tile, no key is read again later. K and V
     * are then marked to leave the L2 cache first, or they would push out the kernel's code and the
     * partial rows. */
    const bool one_wave = uniform(queues.prefill.tickets <= queues.prefill.workers);
    /* Both maps by name: given `map` here, the ptxas of CUDA 12.4 drops its base address. */
    if (maps.box_keys) {
        prefetch_map(maps.k);
        prefetch_map(maps.v);
    }
    wait_for_prior_kernel();
    const Lines lines = lines_of<Tile>(pool.dtype);
    ScaleLoader scales(params, keys);
    Cursor<kStages> at;
    for (uint32_t count = 0;; count++) {
        const Job &job = signals.jobs.await(count);
        const int blocks = uniform(job.blocks);
        if (blocks == 0)
            return;
        /* A request that fits one tile is limited by memory, unless its keys are dequantised. */
        const bool is_alone =
            !kDequantises && uniform(job.item.rows == job.item.lengths.q_len * params.shape.group);
        for (int block = blocks - 1; block >= 0; block--, at = at.next()) {
            if (keys && block == min(blocks - 1, kNotice))
                signals.jobs.ask_for_next();
            const uint32_t tile = buffers.landing(keys, at.stage());
            const int number = job.key_of_block(block);
            const int first_key = number + job.gap();
            const bool live = uniform(job.is_live(block));
            if constexpr (Traits::kConverts)
                scales.fetch(job, number, live);
            if constexpr (kScalesByGroup)
                load_group_scales(params, keys, job, number, live && maps.box_keys,
                                  tile + Tile::kBytes - KeyTile::kBytes, pipe, at);
            if (Traits::kConverts && RARELY(maps.in_pieces)) {
                load_pieces<Tile>(params, keys, job, number, tile, pipe, at);
            } else if (RARELY(!live || !maps.box_keys)) {
                if (!live || !has_small_pages(params.cache, pool) ||
                    !load_small_pages<Tile>(params, pool, job, first_key, tile, pipe, at))
                    load_rows<Tile>(params, pool, job, number, tile, pipe, at);
            } else if (RARELY(one_wave || is_alone)) {
                load_boxes<Tile, Reuse::kNever>(params, map, maps.box_keys, lines, job, first_key,
                                                tile, pipe, at);
            } else {
                load_boxes<Tile, Reuse::kLikely>(params, map, maps.box_keys, lines, job, first_key,
                                                 tile, pipe, at);
            }
            if constexpr (Traits::kConverts)
                scales.publish(pipe, at, block == blocks - 1);
            /* One block in flight then nearly saturates memory, and more would delay the first. A
             * long job gains more from a second. */
            if (one_wave && is_alone) {
                const auto awaited = blocks > kShortJob && block < blocks - 1 ? at.previous() : at;
                pipe.landed(awaited).wait(awaited.parity());
            }
        }
    }
}

} // namespace prefill
