/* Writing args.new_k and new_v to the cache from within the decode kernel.
 *
 * A warp writes the new keys in its own share of an item's keys, so no warp waits for another. That
 * leaves none out: without positions or key ranges every query sees its own key, whatever the
 * window or chunk. A spoiled item has no keys, and a query before the first key has no place. */
#pragma once

#include "common/job.cuh"
#include "ptx/cp_async.cuh"

namespace decode {

static_assert(!MAY_HAVE(ATTN_INPUT_NEW_KV) || !MAY_HAVE(FEATURES_BY_TOKEN | FEATURES_RENUMBERING),
              "every new key must lie among an item's keys, under its own number");

/* A lane's chunks of a row that kLanes lanes copy together. */
class NewRow {
  public:
    static constexpr int kLanes = 8;

    DEVICE NewRow(const char *from, int row_bytes) {
#pragma unroll
        for (int i = 0; i < kChunks; i++)
            load_or_zero<sizeof(uint4)>(chunks_[i], from + offset(i), offset(i) < row_bytes);
    }

    DEVICE void store(const pool_view &pool, kv_place place, int head) const {
        char *to = pool_at(&pool, place.page, place.slot, head);
#pragma unroll
        for (int i = 0; i < kChunks; i++)
            if (offset(i) < pool.row_bytes)
                *reinterpret_cast<uint4 *>(to + offset(i)) = chunks_[i];
    }

  private:
    static constexpr int kChunks = (Traits::kQkDim / 8 + kLanes - 1) / kLanes;
    static_assert(Traits::kVDim <= Traits::kQkDim, "a row of values must fit too");

    DEVICE static int offset(int i) {
        return (i * kLanes + lane_index() % kLanes) * static_cast<int>(sizeof(uint4));
    }

    uint4 chunks_[kChunks];
};

/* A whole warp calls this between opening a job and its main loop. The rows are loaded along with
 * their page ids. A bad id is left for the main loop to report, which meets it too. */
DEVICE void write_new_keys(const run_params &params, const StretchedJob &job) {
    const work_item &item = job.item;
    const cache_view &cache = params.cache;
    const int first_new = item.lengths.kv_len - item.lengths.q_len;
    const int begin = max(item.keys.begin, first_new);
    if (!params.new_k.dtype || begin >= job.end_key)
        return;
#pragma unroll 1
    for (int key = begin + lane_index() / NewRow::kLanes; key < job.end_key;
         key += kWarp / NewRow::kLanes) {
        const int token = item.lengths.q_start + (key - first_new);
        const NewRow k(token_at(&params.new_k, token, item.head), cache.k.row_bytes);
        const NewRow v(token_at(&params.new_v, token, item.head), cache.v.row_bytes);
        const kv_place place = kv_place_of(&cache, &job.inputs.source, key);
        if (kv_page_is_valid(&cache, place.page, item.request, nullptr)) {
            k.store(cache.k, place, item.head);
            v.store(cache.v, place, item.head);
        }
    }
    __threadfence_block(); /* other lanes load these rows */
    __syncwarp();
}

} // namespace decode
