/* The rows of Q, K and V that MLA kernels read. A query or key may lie in two tensors, as MLA's
 * latent and RoPE channels do. */
#pragma once

#include "common/copy.cuh"
#include "common/job.cuh"
#include "formats/codes.cuh"

namespace mla {

constexpr int kKeyDim = Traits::kQkDim;
constexpr int kValueDim = Traits::kVDim;

/* A row of `bytes` bytes, whose first `front_bytes` are in one tensor and the rest in another. */
struct Row {
    const char *front; /* NULL for a row of zeros */
    const char *tail;  /* the second piece's address minus front_bytes, so one offset serves both */
    int front_bytes;
    int bytes;

    /* The row that another lane holds, which must be of the same tensors. */
    DEVICE Row of_lane(int lane) const {
        return {lane_address(front, lane), lane_address(tail, lane), front_bytes, bytes};
    }

    DEVICE const char *address(int at) const {
        return (at < front_bytes ? front : tail) + at;
    }

    /* `read` and `copy` take the bytes at offset `at`, or zeros past the row's end. */
    template <class T>
    DEVICE T read(int at) const {
        return front && at < bytes ? *reinterpret_cast<const T *>(address(at)) : T{};
    }

    template <class Policy = L2Policy>
    DEVICE void copy(uint32_t to, int at, Policy policy = evict_first()) const {
        copy_chunk(to, address(at), front && at < bytes, policy);
    }
};

/* The type of the run's queries, which is a constant unless the variant takes several. */
DEVICE attn_dtype query_dtype(const run_params &params) {
    constexpr bool kVaries = MAY_HAVE(FEATURE_FP8_QUERIES) && Traits::kQDtype != ATTN_E4M3;
    return kVaries ? params.q.dtype : Traits::kQDtype;
}

DEVICE bool queries_are_fp8(const run_params &params) {
    return query_dtype(params) == ATTN_E4M3 || query_dtype(params) == ATTN_E5M2;
}

/* Bytes `low` and `high` of a word of fp8 queries, as one MMA register. */
DEVICE uint32_t dequantised_queries(const run_params &params, uint32_t word, int low, int high) {
    return query_dtype(params) == ATTN_E4M3 ? Codes<ATTN_E4M3>::dequantised(word, low, high)
                                            : Codes<ATTN_E5M2>::dequantised(word, low, high);
}

DEVICE Row query_row(const run_params &params, const work_item &item, int index) {
    const work_row row = work_row_of(&params.shape, &item, index);
    const int size = queries_are_fp8(params) ? 1 : 2;
    return {query_address(params, item, index),
            token_at(&params.q_tail, row_token(&item, row), row.head) - size * params.q_dim,
            size * params.q_dim, size * key_dim(&params.cache)};
}

DEVICE Row key_row(const run_params &params, const work_item &item, kv_place place) {
    const cache_view &cache = params.cache;
    return {key_address(params, cache.k, item, place),
            pool_at(&cache.k_tail, place.page, place.slot, item.head) - cache.k.row_bytes,
            cache.k.row_bytes, cache.k.row_bytes + cache.k_tail.row_bytes};
}

DEVICE Row value_row(const run_params &params, const work_item &item, kv_place place) {
    const pool_view &pool = params.cache.v;
    return {key_address(params, pool, item, place), nullptr, pool.row_bytes, pool.row_bytes};
}

/* Brings the selected pages of 32 keys into the L1 cache. A loader cannot ask for a key's page id
 * until it has read that entry. */
DEVICE void prefetch_selection(const run_params &params, const Job &job, int first_key) {
    const key_order &order = job.inputs.source.order;
    const int key = first_key + lane_index();
    if (pages_are_selected(&params.shape) && key < job.item.keys.end)
        prefetch_to_l1(order.selected +
                       int64_t{divide(key, params.cache.by_selection_size)} * order.stride);
}

/* Whether V is the first channels of K, as in MLA, so that one load brings both. The runtime
 * has seen to that for a grouped cache. */
DEVICE bool values_in_keys(const cache_view &cache) {
    if (MAY_HAVE(FEATURE_GROUPS))
        return true;
    return cache.v.base == cache.k.base && cache.v.page_stride == cache.k.page_stride &&
           cache.v.slot_stride == cache.k.slot_stride &&
           cache.v.head_stride == cache.k.head_stride && cache.v.dim <= cache.k.dim;
}

} // namespace mla
