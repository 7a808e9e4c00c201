/* Asking the L2 cache for what a warp's first decode item will read. The requests go out before the
 * item is open, and under PDL before the prior kernel ends, so they trust nothing and report no
 * fault. They have no loops and few branches, each of which would wait for cold code. */
#pragma once

#include <initializer_list>

#include "common/first_item.cuh"
#include "common/rows.cuh"

/* A whole warp calls this. Each lane takes one of the item's rows, and one of its first keys. */
DEVICE void prefetch_item(const run_params &params, const work_item &item, const FirstKeys &first,
                          uint32_t serial) {
    constexpr int kKeyBytes = (Traits::kConverts ? 2 : kBytesOf<Traits::kKvDtype>)*Traits::kQkDim;
    constexpr int kQueryBytes = kBytesOf<Traits::kQDtype>;
    const cache_view &cache = params.cache;
    const work_row query = work_row_of(&params.shape, &item, lane_index());
    prefetch_row_if<kQueryBytes * Traits::kQkDim>(
        lane_index() < item.rows, token_at(&params.q, row_token(&item, query), query.head),
        kQueryBytes * params.q_dim);
    prefetch_page_ids(cache, item);
    kv_place place;
    if (RARELY(!first.recall(cache, serial, place))) {
        place = likely_place(params, item, lane_index());
        first.keep(cache, serial, place);
    }
    for (const pool_view *pool : {&cache.k, &cache.v})
        prefetch_row_if<kKeyBytes>(
            place.slot >= 0, pool_at(pool, place.page, place.slot, item.head), pool->row_bytes);
    __syncwarp();
}
