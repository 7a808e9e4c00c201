/* Finding a block's keys and values in the cache, and bringing them close. */
#pragma once

#include "contract/pages.h"
#include "cpu/kernel/convert.h"
#include "cpu/kernel/job.h"

enum {
    /* Pages lie anywhere, and a head's rows lie apart, so the hardware cannot guess what comes. */
    PREFETCH_KEYS = 16
};

/* Zero in every format. It stands for the rows of a bad page, and for those past the last key. */
static const ALIGNED(LINE_BYTES) float zero_row[ATTN_MAX_HEAD_DIM];

/* The rows of some consecutive keys, and of the PREFETCH_KEYS after them. */
struct block {
    struct key_range keys;
    const char *k[BLOCK_KEYS + PREFETCH_KEYS];
    const char *v[BLOCK_KEYS + PREFETCH_KEYS];
};

/* The block that starts at one of the job's keys. */
static void block_find(const struct job *job, int32_t begin, struct block *block) {
    const struct cache_view *cache = &job->params->cache;
    const struct work_item *item = &job->item;
    const int32_t real = min32(item->keys.end - begin, BLOCK_KEYS + PREFETCH_KEYS);
    block->keys = (struct key_range){begin, begin + min32(real, BLOCK_KEYS)};
    const char *zeros = (const char *)zero_row;
    int32_t i = 0;
    while (i < real) {
        const struct kv_place place = kv_place_of(cache, &job->inputs.source, begin + i);
        const bool valid = kv_page_is_valid(cache, place.page, item->request, job->params->fault);
        const int32_t run = min32(real - i, cache->page_size - place.slot);
        for (int32_t slot = place.slot; slot < place.slot + run; slot++, i++) {
            block->k[i] = valid ? pool_at(&cache->k, place.page, slot, item->head) : zeros;
            block->v[i] = valid ? pool_at(&cache->v, place.page, slot, item->head) : zeros;
        }
    }
    for (; i < BLOCK_KEYS + PREFETCH_KEYS; i++) {
        block->k[i] = zeros;
        block->v[i] = zeros;
    }
}

/* Into the second-level cache: rows that lie a power of two apart would evict each other from the
 * first. */
INLINE void line_prefetch(const char *address) {
    __builtin_prefetch(address, 0, 2);
}

INLINE void row_prefetch(const char *row, int32_t bytes) {
    for (int32_t at = 0; at < bytes; at += LINE_BYTES)
        line_prefetch(row + at);
    line_prefetch(row + bytes - 1);
}

INLINE void rows_decode_as(attn_dtype dtype, const struct pool_view *pool, const char *const *rows,
                           int32_t count, float *to) {
    for (int32_t i = 0; i < count; i++) {
        row_prefetch(rows[i + PREFETCH_KEYS], pool->row_bytes);
        row_decode(dtype, rows[i], pool->dim, to + i * row_pitch(pool->dim));
    }
}

/* Turns a block's first `count` rows of K or V into fp32 rows, a pitch apart. */
static void rows_decode(const struct pool_view *pool, const char *const *rows, int32_t count,
                        float *to) {
    WITH_DTYPE(pool->dtype, rows_decode_as, pool, rows, count, to);
}
