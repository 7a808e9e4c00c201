/* Attention in fp32 without tensor cores, for every type, head dim and alignment. It follows
 * whatever work list the plan's first choice of kernel has. A warp takes one row at a time: each
 * lane scores a key, and then each adds up its own channels. */
#include "common/rows.cuh"
#include "common/tickets.cuh"
#include "contract/finish.h"
#include "contract/launch.h"

constexpr int kWarps = PLAIN_THREADS / kWarp;

static DEVICE float score_of(const run_params &params, const float *query, const char *key) {
    float dot = 0.0F;
    for (int channel = 0; key && channel < params.cache.k.dim; channel++)
        dot += query[channel] * element_load(key, params.cache.k.dtype, channel);
    return dot;
}

static DEVICE void add_value(float *sums, const pool_view &pool, const char *value, float weight) {
    for (int channel = lane_index(); value && channel < pool.dim; channel += kWarp)
        sums[channel] += weight * element_load(value, pool.dtype, channel);
}

/* `query` and `sums` are this warp's shared memory. */
static DEVICE void attend(const run_params &params, const work_item &item,
                          const item_inputs &inputs, int index, float *query, float *sums) {
    const cache_view &cache = params.cache;
    const work_row row = work_row_of(&params.shape, &item, index);
    const key_range keys = row_keys(&params.shape, &item, row);
    const score_row adjusted = score_row_of(&params, &item, inputs.mask_start, row);
    const float scale = score_scale(&params, item.head);
    __syncwarp();
    for (int channel = lane_index(); channel < cache.k.dim; channel += kWarp)
        query[channel] = element_load(query_address(params, item, index), params.q.dtype, channel);
    for (int channel = lane_index(); channel < cache.v.dim; channel += kWarp)
        sums[channel] = 0.0F;
    __syncwarp();

    softmax_state state = {-INFINITY, 0.0F};
    for (int first = keys.begin; first < keys.end; first += kWarp) {
        const int key = first + lane_index();
        const kv_place place = key_place(params, inputs.source, keys, key);
        float score = -INFINITY;
        if (key < keys.end) {
            const float dot = score_of(params, query, key_address(params, cache.k, item, place));
            score = params.soft_cap != 0.0F ? score_capped(dot, scale, params.soft_cap)
                                            : __fmul_rn(dot, scale);
            score = score_adjusted(&params, &adjusted, key, score);
        }
        const float max = fmaxf(state.max, lanes_max(score));
        const float shift = state_shift(state, max);
        const float weight = state_shift({score, 1.0F}, max);
        state = {max, state.sum * shift + lanes_sum(weight)};

        for (int channel = lane_index(); channel < cache.v.dim; channel += kWarp)
            sums[channel] *= shift;
        const uint64_t value =
            reinterpret_cast<uint64_t>(key_address(params, cache.v, item, place));
        for (int lane = 0; lane < min(kWarp, keys.end - first); lane++)
            add_value(sums, cache.v, reinterpret_cast<char *>(__shfl_sync(kAllLanes, value, lane)),
                      __shfl_sync(kAllLanes, weight, lane));
    }

    const row_target target = finish_row(&params, &item, row, state, lane_index() == 0);
    for (int channel = lane_index(); channel < cache.v.dim; channel += kWarp)
        element_store(target.out, target.dtype, channel, sums[channel] * target.factor);
}

extern "C" __global__ void __launch_bounds__(PLAIN_THREADS)
    attn_plain(const __grid_constant__ run_params params) {
    __shared__ float queries[kWarps][ATTN_MAX_HEAD_DIM];
    __shared__ float sums[kWarps][ATTN_MAX_HEAD_DIM];
    const int warp = warp_index();
    release_next_kernel();
    wait_for_prior_kernel();
    Queues queues;
    queues.load(params);
#pragma unroll 1
    for (int kind = 0; kind < QUEUE_KINDS; kind++) {
        const work_queue queue = kind == QUEUE_STREAM ? queues.stream : queues.tile;
        for (int ticket = blockIdx.x; ticket < queue.tickets; ticket += gridDim.x) {
            work_item item =
                find_item(params, static_cast<queue_kind>(kind), queue.entries, ticket);
            const item_inputs inputs = item_open(&params, &item);
            for (int row = warp; row < item.rows; row += kWarps)
                attend(params, item, inputs, row, queries[warp], sums[warp]);
        }
    }
}
