/* A round of attn_index on the CPU. */
#include <math.h>
#include <string.h>

#include "cpu/operators.h"
#include "operators/index.h"
#include "operators/top_k.h"

enum {
    BATCH_KEYS = 16, /* whose products are summed side by side, so that the sums vectorise */
    ITEM_KEYS = 1024 /* roughly, that a thread takes at a time */
};

#define PRODUCT_CHANNEL_NS 0.3

/* ---- The plan ---- */

static void plan_round(const struct index_params *params) {
    const int32_t first = params->first_token;
    const int32_t end = first + params->tokens;
    for (int32_t query = 0; query < params->tokens; query++)
        params->queries[query] = (struct index_query){0};
    struct index_request request = {0};
    for (; request.number < params->kv_lens.count; request.number++) {
        const int32_t next = index_offset(params, request.number + 1);
        const int64_t kv_len = index_load(&params->kv_lens, request.number);
        request.first_row = request.end_row;
        request.end_row = max32(request.end_row, next);
        request.kv_len = index_checked_length(params, &request,
                                              index_offset(params, request.number), next, kv_len);
        for (int32_t row = max32(first, request.first_row); row < min32(end, request.end_row);
             row++)
            params->queries[row - first] = index_query_of(params, &request, row);
        request.kv_start = (int32_t)min64(request.kv_start + index_kv_span(kv_len), INT32_MAX);
    }
}

/* ---- Scores ---- */

struct key_batch {
    float channels[ATTN_MAX_HEAD_DIM][BATCH_KEYS];
    float scales[BATCH_KEYS];
    int32_t first;
    int32_t count;
};

/* Keys past the batch's count, and those on a bad page, are zeros with a NaN scale. */
static void load_keys(const struct index_params *params, const struct kv_source *source,
                      int32_t request, struct key_batch *keys) {
    const struct cache_view *cache = &params->cache;
    memset(keys->channels, 0, (size_t)cache->k.dim * sizeof keys->channels[0]);
    for (int32_t i = 0; i < BATCH_KEYS; i++) {
        keys->scales[i] = NAN;
        if (i >= keys->count)
            continue;
        const struct kv_place place = kv_place_of(cache, source, keys->first + i);
        if (!kv_page_is_valid(cache, place.page, request, params->fault))
            continue;
        const struct index_key key = index_key_at(params, place, request);
        keys->scales[i] = key.scale;
        for (int32_t channel = 0; channel < cache->k.dim; channel++)
            keys->channels[channel][i] = index_channel(key.row, cache->k.dtype, channel);
    }
}

struct products {
    float of[BATCH_KEYS];
};

static struct products multiply(const struct index_params *params, int32_t token, int32_t head,
                                const struct key_batch *keys) {
    const char *q = token_at(&params->q, token, head);
    struct products products = {{0}};
    for (int32_t channel = 0; channel < params->cache.k.dim; channel++) {
        const float factor = index_channel(q, params->q.dtype, channel);
        for (int32_t i = 0; i < BATCH_KEYS; i++)
            products.of[i] += factor * keys->channels[channel][i];
    }
    for (int32_t i = 0; i < BATCH_KEYS; i++)
        products.of[i] *= keys->scales[i];
    return products;
}

static void store_sums(const struct index_params *params, int32_t query,
                       const struct key_batch *keys) {
    const int32_t token = params->first_token + query;
    float sums[BATCH_KEYS] = {0};
    for (int32_t head = 0; head < params->heads; head++) {
        const struct products products = multiply(params, token, head, keys);
        const float weight = index_weight(params, token, head);
        for (int32_t i = 0; i < BATCH_KEYS; i++)
            sums[i] += weight * rectified(products.of[i]);
    }
    for (int32_t i = 0; i < keys->count; i++)
        index_scores(params, query, 0)[keys->first + i] = sums[i];
}

/* A block's keys come in order, and its first visible one starts the maximum. */
static void raise_maxima(const struct index_params *params, int32_t query,
                         const struct key_batch *keys) {
    for (int32_t head = 0; head < params->heads; head++) {
        const struct products products = multiply(params, params->first_token + query, head, keys);
        float *scores = index_scores(params, query, head);
        for (int32_t i = 0; i < keys->count; i++) {
            const struct coordinates at = coordinates_of(keys->first + i, params->column_keys);
            const bool is_first = at.inner == 0 || keys->first + i == params->queries[query].lo;
            scores[at.outer] = is_first ? products.of[i] : fmaxf(scores[at.outer], products.of[i]);
        }
    }
}

/* An item is some whole columns of one query. */
struct score_job {
    const struct index_params *params;
    int32_t item_keys;
    int32_t query_items;
};

static void score_item(const void *data, int64_t item) {
    const struct score_job *job = data;
    const struct index_params *params = job->params;
    const int32_t number = (int32_t)(item / job->query_items);
    const struct index_query *query = &params->queries[number];
    const int32_t start = (int32_t)(item % job->query_items) * job->item_keys;
    const int32_t end = (int32_t)min64((int64_t)start + job->item_keys, query->hi);
    const struct kv_source source =
        index_source(params, query->request, query->kv_start, query->hi);
    struct key_batch keys;
    for (keys.first = max32(start, query->lo); keys.first < end; keys.first += BATCH_KEYS) {
        keys.count = min32(BATCH_KEYS, end - keys.first);
        load_keys(params, &source, query->request, &keys);
        (params->by_blocks ? raise_maxima : store_sums)(params, number, &keys);
    }
}

/* ---- Selection ---- */

struct list_job {
    const struct index_params *params;
    struct index_list list;
};

static void store_in_list(const void *data, int32_t place, int32_t candidate) {
    const struct list_job *job = data;
    index_list_store(job->params, &job->list, place, candidate);
}

static void select_list(const void *data, int64_t number) {
    const struct list_job job = {data, index_list_of(data, (int32_t)number)};
    select_on_cpu(&job.list.candidates, job.params->selected.columns, store_in_list, &job);
}

void index_on_cpu(const attn_ctx *ctx, const void *data) {
    const struct index_params *params = data;
    plan_round(params);
    int32_t longest = 0;
    for (int32_t query = 0; query < params->tokens; query++)
        longest = max32(longest, params->queries[query].hi);

    const int32_t column_keys = params->column_keys.length;
    const int32_t item_keys = ceil_div(ITEM_KEYS, column_keys) * column_keys;
    const struct score_job job = {params, item_keys, ceil_div(longest, item_keys)};
    for_each_item(ctx, score_item, &job, (int64_t)params->tokens * job.query_items,
                  PRODUCT_CHANNEL_NS * min32(item_keys, longest) * params->heads *
                      params->cache.k.dim);
    if (params->selected.columns)
        for_each_item(ctx, select_list, params, (int64_t)params->tokens * params->lists.length,
                      SELECT_SCORE_NS * longest / column_keys);
}
