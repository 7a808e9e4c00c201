/* Keeping memory busy from the prior kernel's last loads to this one's first, some microseconds in
 * which the adders have nothing else to do. */
#pragma once

#include "wide/pipeline.cuh"

namespace wide {

/* Two threads share a row. Its loop is the same for all lanes, or ptxas would keep none of the
 * adders' state in uniform registers. */
DEVICE void prefetch_row(const Row &row) {
#pragma unroll 1
    for (int first = 0; first < row.bytes; first += 2 * StageTile::kLineBytes) {
        const int at = first + threadIdx.x % 2 * StageTile::kLineBytes;
        if (row.head && at < row.bytes)
            asm volatile("prefetch.global.L2 [%0];" ::"l"(row.address(at)));
    }
}

/* Asks the L2 cache for an item's queries and first keys. The table may still be changing, which
 * can only waste the hint, so nothing is reported. */
DEVICE void prefetch_start(const run_params &params, const work_item &item, int warp) {
    const cache_view &cache = params.cache;
    const int index = (warp * kWarp + lane_index()) / 2;
    prefetch_row(query_row(params, item, index));
    const kv_source source =
        kv_source_of(&cache, item.request, item.lengths.kv_len, item.lengths.kv_start, nullptr);
    const int key = item.keys.begin + index;
    kv_place place = {0, -1};
    if (key < min(item.keys.end, source.length) && !keys_are_renumbered(&params.shape))
        place = kv_place_of(&cache, &source, key);
    if (!kv_page_is_valid(&cache, place.page, item.request, nullptr))
        place.slot = -1;
    __syncwarp();
    prefetch_row(key_row(params, item, place));
    __syncwarp();
}

} // namespace wide
