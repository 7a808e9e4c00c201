/* attn_index's scores on tensor cores.
 *
 * Each block takes an equal share of the plan's work, which is a run of units of keys in one or
 * more tiles. It keeps a tile's queries in shared memory. Its teams of four warps take the units in
 * turn, and each warp multiplies 32 keys at a time by all the tile's groups of heads. */
#pragma once

#include "index/plan.cuh"
#include "index/scores.cuh"

/* The units [first, end) of a tile. The whole block must call it. */
template <class Unit>
DEVICE void score_units(const index_params &params, const index_tile &tile, int32_t first,
                        int32_t end) {
    extern __shared__ __align__(1024) char shared[];
    const uint32_t stages = uniform(shared_address(shared));
    const int32_t stage_bytes = params.tiling.stage_bytes;
    const int32_t warps = blockDim.x / kWarp;
    const int warp = warp_index();
    const QueryGroups<Unit::kType, Unit::kDim> groups = {
        params, stages + warps * stage_bytes,
        uniform(index_groups(&params.tiling, tile.queries, tile.is_wide)),
        uniform(tile.is_wide) != 0};
    const int32_t unit_keys = params.tiling.unit_keys.length;
    const int32_t span = unit_keys / INDEX_TEAM_WARPS;
    const int32_t stride = warps * span;
    const int32_t end_key = end * unit_keys;
    StepCursor step = {first * unit_keys + warp * span, 0};

    const kv_source source = index_source(&params, tile.request, tile.kv_start, tile.hi);
    /* Keys that a few queries read once should not push their scores out of L2. */
    typename Unit::Keys::Stream stream = {params,
                                          stages + warp * stage_bytes,
                                          tile.queries < INDEX_WIDE_QUERIES ? evict_first()
                                                                            : evict_normal(),
                                          source,
                                          tile.request,
                                          tile.lo,
                                          min(source.length, end_key),
                                          span,
                                          stride,
                                          step};
    stream.find_page();
    wait_for_prior_kernel();
    release_next_kernel();
    const float scale = pool_scale(&params.cache.k, 0);
    __syncthreads(); /* the tile before is done with */
    groups.copy_rows(tile);
    copies_commit();
    stream.start_copies(stream.locate());
    if (!params.by_blocks)
        groups.store_weights(tile);
    copies_wait<1>();
    if constexpr (Unit::kType != ATTN_E4M3) {
        if (stream.is_widened()) {
            __syncthreads();
            groups.permute_rows();
        }
    }
    Unit::publish_queries();

    /* end_key is a whole number of units, so a team's warps all take as many steps. */
#pragma unroll 1
    for (; uniform(step.first < end_key); step.advance(span, stride)) {
        typename Unit::Keys keys;
        keys.load(stream, scale);
        const StepScorer<Unit> scorer = {params, tile, groups, keys, step.first};
        if (params.by_blocks)
            scorer.score_maxima(step.within);
        else
            scorer.score_sums();
    }
    copies_wait<0>(); /* of a step past the end, which has no keys */
}

/* The last tile that starts at or before `work`. The whole block must call it. Each of its steps
 * samples as many tiles as there are threads. */
DEVICE int32_t tile_at(const index_params &params, int64_t work, int32_t tiles) {
    int32_t first = 0;
#pragma unroll 1
    for (int32_t count = tiles; count > 1;) {
        const int32_t apart = count <= blockDim.x ? 1 : ceil_div(count, blockDim.x);
        const int32_t own = first + threadIdx.x * apart;
        const bool is_before = own < tiles && params.tiles[own].work_before <= work;
        first += max(__syncthreads_count(is_before) - 1, 0) * apart;
        count = apart;
    }
    return first;
}

/* The first of a tile's units that starts at or after `work`. */
DEVICE int32_t unit_from(const index_params &params, const index_tile &tile, int64_t work) {
    const int32_t cost = unit_cost(params.tiling, tile);
    const int32_t within = max64(0, min64(work - tile.work_before, tile.units * cost));
    return tile.first_unit + ceil_div(within, cost);
}

/* A kept plan, and the lists that it was made from, are older than the prior kernel. The call that
 * made the plan released no kernel until it had waited for it. */
template <class Unit>
DEVICE void score_tiles(const index_params &params) {
    if (!params.keeps_plan)
        wait_for_prior_kernel();
    /* The first tiles come into L1 along with the totals. */
    if (threadIdx.x < params.tokens)
        prefetch_to_l1(&params.tiles[threadIdx.x]);
    const index_totals totals = *params.totals;
    const int32_t tiles = uniform(min(totals.tiles, params.tokens));
    const int64_t start = blockIdx.x * totals.share;
#pragma unroll 1
    for (int32_t number = tile_at(params, start, tiles); uniform(number < tiles); number++) {
        const index_tile tile = params.tiles[number];
        if (uniform(tile.work_before >= start + totals.share || !tile_is_possible(params, tile)))
            break;
        const int32_t first = uniform(unit_from(params, tile, start));
        const int32_t end = uniform(unit_from(params, tile, start + totals.share));
        if (first < end)
            score_units<Unit>(params, tile, first, end);
    }
    wait_for_prior_kernel();
}
