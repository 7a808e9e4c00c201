/* attn_index's scores in fp32, a thread for each, for what tensor cores do not take. */
#pragma once

#include "contract/ops/index.h"
#include "ops/grid.cuh"

DEVICE float plain_product(const index_params &params, int32_t token, int32_t head, index_key key) {
    const char *q = token_at(&params.q, token, head);
    const pool_view &pool = params.cache.k;
    float sum = 0;
#pragma unroll 1
    for (int32_t channel = 0; key.row && channel < pool.dim; channel++)
        sum +=
            index_channel(q, params.q.dtype, channel) * index_channel(key.row, pool.dtype, channel);
    return sum * key.scale;
}

/* A sum spans one key and every head, and a maximum spans a block of keys and one head. */
DEVICE float plain_score(const index_params &params, const index_query &query, int32_t token,
                         int32_t list, int32_t column) {
    const kv_source source = index_source(&params, query.request, query.kv_start, query.hi);
    const int32_t start = column * params.column_keys.length;
    const int32_t end = start + min(params.column_keys.length, query.hi - start);
    float score = params.by_blocks ? NAN : 0.0F;
#pragma unroll 1
    for (int32_t number = max(start, query.lo); number < end; number++) {
        const index_key key =
            index_key_at(&params, kv_place_of(&params.cache, &source, number), query.request);
#pragma unroll 1
        for (int32_t head = list; head < (params.by_blocks ? list + 1 : params.heads); head++) {
            const float product = plain_product(params, token, head, key);
            score = params.by_blocks
                        ? fmaxf(score, product)
                        : score + index_weight(&params, token, head) * rectified(product);
        }
    }
    return score;
}

DEVICE void score_plainly(const index_params &params) {
    const radix columns = radix_of(params.most_columns);
    for_each_in_grid(params.tokens * params.lists.length, columns, [&](coordinates score) {
        const coordinates at = coordinates_of(score.outer, params.lists);
        const index_query query = params.queries[at.outer];
        const key_range seen = index_columns(&params, &query);
        if (score.inner >= seen.begin && score.inner < seen.end)
            index_scores(&params, at.outer, at.inner)[score.inner] =
                plain_score(params, query, params.first_token + at.outer, at.inner, score.inner);
    });
}
