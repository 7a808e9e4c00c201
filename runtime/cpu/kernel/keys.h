/* Finding a block's keys and values in the cache, prefetching them, and dequantising them. */
#pragma once

#include "contract/pages.h"
#include "cpu/kernel/groups.h"
#include "cpu/kernel/job.h"

enum {
    /* How many keys ahead to prefetch. Pages lie anywhere, and a head's rows lie apart, so the
     * hardware's prefetcher cannot predict them. */
    PREFETCH_KEYS = 16
};

/* Zero in every format. It stands for the rows of a bad page, and for those past the last key. */
static const ALIGNED(LINE_BYTES) float zero_row[ATTN_MAX_HEAD_DIM];

/* The rows of some of an item's keys, and of the PREFETCH_KEYS after them. */
struct block {
    struct key_range keys;
    const char *k[BLOCK_KEYS + PREFETCH_KEYS];
    const char *v[BLOCK_KEYS + PREFETCH_KEYS];
    struct kv_place places[BLOCK_KEYS + PREFETCH_KEYS]; /* of the rows that are not zero_row */
    int32_t key_numbers[BLOCK_KEYS + PREFETCH_KEYS];    /* in their request */
};

/* Looks up the rows of the block that starts at key `begin` of the job. A bad page marks the job's
 * item as spoiled. */
static void block_find(struct job *job, int32_t begin, struct block *block) {
    const struct cache_view *cache = &job->params->cache;
    const struct work_item *item = &job->item;
    const int32_t real = min32(item->keys.end - begin, BLOCK_KEYS + PREFETCH_KEYS);
    block->keys = (struct key_range){begin, begin + min32(real, BLOCK_KEYS)};
    const char *zeros = (const char *)zero_row;
    int32_t i = 0;
    while (i < real) {
        const int32_t key = kv_key_of(cache, &job->inputs.source, begin + i, job->params->fault);
        struct kv_place place = {0, 0};
        if (key >= 0)
            place = kv_place_of(cache, &job->inputs.source, key);
        const bool valid =
            key >= 0 && kv_page_is_valid(cache, place.page, item->request, job->params->fault);
        job->item.spoiled |= !valid && key != KEY_UNSEEN;
        const int32_t run = keys_are_renumbered(&job->params->shape)
                                ? 1
                                : min32(real - i, cache->page_size - place.slot);
        for (int32_t step = 0; step < run; step++, place.slot++, i++) {
            block->k[i] = valid ? pool_at(&cache->k, place.page, place.slot, item->head) : zeros;
            block->v[i] = valid ? pool_at(&cache->v, place.page, place.slot, item->head) : zeros;
            block->places[i] = place;
            block->key_numbers[i] = key + step;
        }
    }
    for (; i < BLOCK_KEYS + PREFETCH_KEYS; i++) {
        block->k[i] = zeros;
        block->v[i] = zeros;
    }
}

/* Prefetches into L2, since rows that lie a power of two apart would evict each other from L1. */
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

/* Whether rows of K or V need more than channels_load: they are packed, have scales by token or
 * group or a tail, or are rotated. */
INLINE bool rows_need_assembling(const struct run_params *params, bool values) {
    const struct cache_view *cache = &params->cache;
    if (values)
        return format_is_packed(cache->v.dtype) || cache->v_slots.dtype || cache->v_tail.dim;
    return format_is_packed(cache->k.dtype) || cache->k_slots.dtype || cache->k_tail.dim ||
           params->rope.pairs;
}

/* Decodes a row's front or tail into `to`, after the `done` channels that are there. */
static void part_decode(const struct pool_view *pool, struct kv_place place, int32_t head,
                        int32_t done, float *to) {
    const char *row = pool_at(pool, place.page, place.slot, head);
    if (!format_is_packed(pool->dtype) && done % LANES == 0) {
        WITH_DTYPE(pool->dtype, row_decode, row, pool->dim, to + done);
        return;
    }
    for (int32_t channel = 0; channel < pool->dim; channel++)
        to[done + channel] = element_load(row, pool->dtype, channel);
}

static void row_assemble(const struct job *job, const struct block *block, bool values, int32_t i,
                         float *to) {
    const struct cache_view *cache = &job->params->cache;
    const struct kv_place place = block->places[i];
    const int32_t head = job->item.head;
    const int32_t dim = values ? value_dim(cache) : key_dim(cache);
    const struct pool_view *front = values ? &cache->v : &cache->k;
    const struct pool_view *tail = values ? &cache->v_tail : &cache->k_tail;
    const struct slot_scales *slots = values ? &cache->v_slots : &cache->k_slots;
    const bool is_grouped = rows_are_grouped(front, tail, slots);
    row_clear_end(to, dim);
    if (is_grouped)
        groups_decode(front, slots, place, head, to);
    else
        part_decode(front, place, head, 0, to);
    if (tail->dim)
        part_decode(tail, place, head, front->dim, to);
    if (!is_grouped) {
        const struct row_scaling scaling = row_scaling_of(slots, place, head);
        for (int32_t channel = 0; channel < dim; channel++)
            to[channel] = row_scaled(scaling, to[channel]);
    }
    if (!values)
        rotor_turn(job->rotor, key_position(&job->params->shape, &job->item, block->key_numbers[i]),
                   to);
}

/* Turns a block's first `count` keys or values into fp32 rows of the workspace, a pitch apart. */
static void rows_decode(const struct job *job, const struct block *block, bool values,
                        int32_t count) {
    const struct cache_view *cache = &job->params->cache;
    const struct pool_view *pool = values ? &cache->v : &cache->k;
    const char *const *rows = values ? block->v : block->k;
    float *to = values ? job->space.values : job->space.keys;
    if (!rows_need_assembling(job->params, values)) {
        WITH_DTYPE(pool->dtype, rows_decode_as, pool, rows, count, to);
        return;
    }
    const ptrdiff_t pitch = row_pitch(values ? value_dim(cache) : key_dim(cache));
    for (int32_t i = 0; i < count; i++, to += pitch) {
        row_prefetch(rows[i + PREFETCH_KEYS], pool->row_bytes);
        if (rows[i] == (const char *)zero_row)
            memset(to, 0, (size_t)pitch * sizeof *to);
        else
            row_assemble(job, block, values, i, to);
    }
}
