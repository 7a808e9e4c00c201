/* Prefetching the first item under PDL. It keeps memory busy for the few microseconds between the
 * prior kernel's last loads and this one's first, when the PV warpgroups have nothing else to
 * do. */
#pragma once

#include "mla/wgmma/pipeline.cuh"

namespace mla {

/* Two threads share a row. The loop's bounds are the same in all lanes, or ptxas would keep none of
 * the PV loop's state in uniform registers. */
DEVICE void prefetch_row(const Row &row) {
#pragma unroll 1
    for (int first = 0; first < row.bytes; first += 2 * kCacheLineBytes) {
        const int at = first + threadIdx.x % 2 * kCacheLineBytes;
        if (row.front && at < row.bytes)
            prefetch_line(row.address(at));
    }
}

/* Prefetches the Q of a later job, for a QK warpgroup that reads it from global memory itself. */
DEVICE void prefetch_queries(const run_params &params, const work_item &item) {
#pragma unroll 1
    for (int first = 0; first < item.rows; first += kWarp / 2)
        prefetch_row(query_row(params, item, first + lane_index() / 2));
    __syncwarp();
}

/* Prefetches the first item's Q and first 128 keys into the L2 cache. All PV warps call it. Keys
 * that are renumbered can be found only once the job is open. */
DEVICE void prefetch_start(const run_params &params, Shared &shared, int warp) {
    const work_item &item = shared.first_item();
    const int index = (warp * kWarp + lane_index()) / 2;
    prefetch_row(query_row(params, item, index));
    kv_place place = likely_place(params, item, index);
    if (keys_are_renumbered(&params.shape) && uniform(item.rows) > 0) {
        const Job &job = shared.jobs.await(0);
        wait_for_prior_kernel();
        place = key_place(params, job.item, job.inputs.source, job.item.keys,
                          job.item.keys.begin + index);
        if (static_cast<uint32_t>(place.page) >= params.cache.page_count)
            place.slot = -1;
    }
    __syncwarp();
    prefetch_row(key_row(params, item, place));
    __syncwarp();
}

} // namespace mla
