/* attn_index. A call goes in rounds, each of as many queries as scratch holds the scores of. A
 * round has three steps: a plan checks the batch and records what each query sees, then all the
 * scores are computed, and then each list is selected as by attn_top_k.
 *
 * A "column" of a list's scores is a key, or with block_size a block of keys. */
#pragma once

#include "contract/ops/places.h"
#include "contract/ops/top_k.h"

enum {
    INDEX_PLAN_THREADS = 512,
    /* On tensor cores, a warp multiplies a step of keys by a group of query heads at a time. */
    INDEX_WARP_KEYS = 32,
    INDEX_GROUP_HEADS = 64,
    INDEX_STRIP_HEADS = 16, /* of a group, whose products one lane holds */
    INDEX_TEAM_WARPS = 4,
    INDEX_WIDE_QUERIES = 8 /* a request with so many has wide tiles, where the tiling has any */
};

/* A warp keeps its keys in registers, so wider ones leave room for fewer teams. */
#define INDEX_MOST_THREADS(row_bytes) ((row_bytes) <= 128 ? 384 : 256)

/* What the plan records of a query. It sees the keys [lo, hi), and none if it is spoiled. */
struct index_query {
    ALIGNED(8) int32_t lo;
    int32_t hi;
    int32_t request;
    int32_t kv_start; /* as for kv_source_of */
    int32_t earlier;  /* queries of its request before it in this round */
    int32_t later;    /* and after it */
    bool is_wide;
};

/* Neighbouring queries of one request, which tensor cores score together. */
struct index_tile {
    ALIGNED(16) int64_t work_before; /* the cost of all earlier tiles */
    int32_t first_query;             /* within the round */
    int16_t queries;
    uint8_t is_wide; /* see index/queries.cuh */
    int32_t request;
    int32_t kv_start;
    int32_t lo, hi;               /* the keys that any of its queries sees */
    int32_t common_lo, common_hi; /* those that all see */
    int32_t first_unit;           /* a team takes a unit of keys at a time */
    int32_t units;
};

struct index_totals {
    ALIGNED(16) int64_t share; /* of the work, that each block takes */
    int32_t tiles;
};

/* [tokens, lists, columns]. */
struct lists_view {
    struct token_view rows;
    int64_t column_stride;
    int32_t columns;
};

/* A thread block of a tensor-core kernel. */
struct index_block {
    struct radix queries; /* of a full tile */
    int32_t threads;
};

/* How the tensor-core kernels divide the work. For the plain kernel, its blocks have no threads. */
struct index_tiling {
    /* The second is for code that was compiled for sm90. An sm90 GPU may be running other code, and
     * the tiling is chosen before that is known. */
    struct index_block block, sm90_block;
    struct radix unit_keys;   /* a multiple of INDEX_TEAM_WARPS * INDEX_WARP_KEYS */
    struct radix query_heads; /* the heads of a query, with those that pad it */
    int32_t stage_bytes;      /* of a warp's keys */
    bool may_be_wide;
    bool scores_are_aligned; /* to 16 bytes */
};

/* Without clusters, one block would read a long list again in each pass. So blocks first each keep
 * the k best of one part of it. The list's k best are among those, which are its shortlist. */
struct index_shortlists {
    float *scores;       /* [lists, parts, k], in scratch */
    int32_t *candidates; /* likewise */
    int32_t parts;       /* of the longest list; 0 if there are no shortlists */
    int32_t least_part;  /* more than k */
};

struct index_params {
    struct index_view q_offsets, kv_lens;
    struct index_view key_los, key_his; /* key_counts is key_his alone */
    struct token_view q, weights;
    struct lists_view selected;
    struct lists_view scores; /* its row 0 is the round's first query */
    /* In scratch. */
    struct index_totals *totals;
    struct index_tile *tiles;
    struct index_query *queries;
    struct index_shortlists shortlists;
    uint64_t *fault;
    int32_t first_token; /* of the round */
    int32_t tokens;      /* in the round */
    int32_t q_len;       /* of every request, if there are no offsets */
    int32_t max_kv_len;
    int32_t most_columns; /* of a list */
    int32_t workers;
    int32_t heads;
    struct radix lists;
    struct radix column_keys; /* block_size, or 1 */
    bool by_blocks;
    bool as_slots;
    /* The plan is an earlier call's. Scratch may then hold anything, so tiles and queries are
     * checked as they are read. */
    bool keeps_plan;
    struct index_tiling tiling;
    struct cache_view cache;
};

/* ---- The plan ---- */

/* Entry i of the offsets, or -1 if it is out of range. */
HOST_DEVICE int32_t index_offset(const struct index_params *params, int32_t i) {
    if (!params->q_offsets.dtype)
        return i * params->q_len;
    const int64_t offset = index_load(&params->q_offsets, i);
    return offset >= 0 && offset <= (i ? params->q.tokens : 0) ? (int32_t)offset : -1;
}

/* What a request adds to the kv_start of later ones. A bad length leaves them no room. */
HOST_DEVICE int64_t index_kv_span(int64_t kv_len) {
    return kv_len >= 0 && kv_len <= ATTN_MAX_KV_LEN ? kv_len : INT32_MAX;
}

/* A request owns the rows from the highest offset up to its own, to the highest up to the next. So
 * no two requests share a row, whatever the offsets hold. */
struct index_request {
    int32_t number;
    int32_t first_row;
    int32_t end_row;
    int32_t kv_start;
    int32_t kv_len; /* 0 if it is spoiled */
};

/* Checks a request whose rows are known, and gives its length. `start` and `end` are its own
 * index_offsets. */
HOST_DEVICE int32_t index_checked_length(const struct index_params *params,
                                         const struct index_request *request, int32_t start,
                                         int32_t end, int64_t kv_len) {
    if (RARELY(start != request->first_row || end != request->end_row)) {
        const int32_t bad = request->number + (start == request->first_row);
        fault_report(params->fault, CAUSE_INDEXING_Q_OFFSETS, bad,
                     index_load(&params->q_offsets, bad));
        return 0;
    }
    if (start == end)
        return 0;
    if (index_kv_span(kv_len) == kv_len && kv_len <= ATTN_MAX_KV_LEN) {
        const struct kv_source source = kv_source_of(
            &params->cache, request->number, (int32_t)kv_len, request->kv_start, params->fault);
        if (source.length <= params->max_kv_len)
            return source.length;
    }
    fault_report(params->fault, CAUSE_INDEXING_KV_LENS, request->number, kv_len);
    return 0;
}

HOST_DEVICE struct index_query index_query_of(const struct index_params *params,
                                              const struct index_request *request, int32_t token) {
    const int32_t causal_hi = request->kv_len - (request->end_row - 1 - token);
    const int64_t hi = min64(row_entry(&params->key_his, token, causal_hi), request->kv_len);
    const int64_t lo = max64(row_entry(&params->key_los, token, 0), 0);
    const struct index_query query = {
        lo < hi ? (int32_t)lo : 0,
        lo < hi ? (int32_t)hi : 0,
        request->number,
        request->kv_start,
        token - max32(request->first_row, params->first_token),
        min32(request->end_row, params->first_token + params->tokens) - 1 - token,
        params->tiling.may_be_wide && request->end_row - request->first_row >= INDEX_WIDE_QUERIES};
    return query;
}

HOST_DEVICE bool index_keys_are_possible(const struct index_params *params, int32_t request,
                                         int32_t lo, int32_t hi) {
    return request >= 0 && request < params->kv_lens.count && lo >= 0 && lo < hi &&
           hi <= params->max_kv_len;
}

/* The groups of heads that so many queries of a tile fill. */
HOST_DEVICE int32_t index_groups(const struct index_tiling *tiling, int32_t queries, bool is_wide) {
    const int32_t strips = INDEX_GROUP_HEADS / INDEX_STRIP_HEADS;
    queries = is_wide ? ceil_div(queries, strips) * strips : queries;
    return ceil_div(queries * tiling->query_heads.length, INDEX_GROUP_HEADS);
}

/* ---- Scores ---- */

/* The keys of a query's request, as far as `hi`. The plan has reported it if they do not fit the
 * cache. */
HOST_DEVICE struct kv_source index_source(const struct index_params *params, int32_t request,
                                          int32_t kv_start, int32_t hi) {
    return kv_source_of(&params->cache, request, hi, kv_start, NULL);
}

/* A key's channels and the factor of them all. A key on a bad page has no row, and a NaN scale. */
struct index_key {
    const char *row;
    float scale;
};

HOST_DEVICE struct index_key index_key_at(const struct index_params *params, struct kv_place place,
                                          int32_t request) {
    const struct cache_view *cache = &params->cache;
    struct index_key key = {NULL, f32_from_bits(0x7FC00000)};
    if (!kv_page_is_valid(cache, place.page, request, params->fault))
        return key;
    key.row = pool_at(&cache->k, place.page, place.slot, 0);
    key.scale = pool_scale(&cache->k, 0);
    if (cache->k_slots.dtype)
        key.scale *= float_load(slot_at(&cache->k_slots.scales, place.page, place.slot, 0),
                                cache->k_slots.dtype, 0);
    return key;
}

HOST_DEVICE float index_channel(const char *row, attn_dtype dtype, int32_t channel) {
    return dtype == ATTN_E4M3 ? e4m3_decode(code8_load(row, channel))
                              : float_load(row, dtype, channel);
}

HOST_DEVICE float index_weight(const struct index_params *params, int32_t token, int32_t head) {
    const struct token_view *weights = &params->weights;
    return weights->dtype ? float_load(token_at(weights, token, head), weights->dtype, 0) : 1.0F;
}

/* Unlike fmaxf, this keeps a NaN. */
HOST_DEVICE float rectified(float product) {
    return product < 0 ? 0.0F : product;
}

HOST_DEVICE float *index_scores(const struct index_params *params, int32_t query, int32_t list) {
    return (float *)token_at(&params->scores.rows, query, list);
}

/* The columns [lo, hi) that hold the keys which a query sees. */
HOST_DEVICE struct key_range index_columns(const struct index_params *params,
                                           const struct index_query *query) {
    const struct divisor by = params->column_keys.by;
    const struct key_range columns = {divide(query->lo, by),
                                      query->hi ? divide(query->hi - 1, by) + 1 : 0};
    return columns;
}

/* ---- Selection ---- */

struct index_list {
    struct candidates candidates;
    int32_t first_column;
    int32_t request;
    struct kv_source source; /* for slots alone */
    char *selected;
};

/* List `number` of the round. */
HOST_DEVICE struct index_list index_list_of(const struct index_params *params, int32_t number) {
    const struct coordinates at = coordinates_of(number, params->lists);
    struct index_query query = params->queries[at.outer];
    if (RARELY(!index_keys_are_possible(params, query.request, query.lo, query.hi)))
        query.request = query.lo = query.hi = 0;
    const struct key_range columns = index_columns(params, &query);
    const struct index_list list = {
        {(const char *)(index_scores(params, at.outer, at.inner) + columns.begin), ATTN_F32,
         columns.end - columns.begin, params->by_blocks},
        columns.begin,
        query.request,
        index_source(params, query.request, query.kv_start, params->as_slots ? query.hi : 0),
        token_at(&params->selected.rows, params->first_token + at.outer, at.inner)};
    return list;
}

/* Writes a candidate, or padding for -1, at `place` of the list. */
HOST_DEVICE void index_list_store(const struct index_params *params, const struct index_list *list,
                                  int32_t place, int32_t candidate) {
    int32_t entry = candidate < 0 ? -1 : list->first_column + candidate;
    if (candidate >= 0 && params->as_slots) {
        const struct cache_view *cache = &params->cache;
        const struct kv_place at = kv_place_of(cache, &list->source, entry);
        entry = kv_page_is_valid(cache, at.page, list->request, params->fault)
                    ? at.page * cache->page_size + at.slot
                    : -1;
    }
    *(int32_t *)(list->selected + place * params->selected.column_stride) = entry;
}
