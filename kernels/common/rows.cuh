/* The addresses of an item's queries, keys and values. NULL stands for a row of zeros. */
#pragma once

#include "contract/score.h"
#include "ptx/global.cuh"
#include "ptx/pdl.cuh"

DEVICE const char *query_address(const run_params &params, const work_item &item, int row) {
    if (row >= item.rows)
        return nullptr;
    const work_row found = work_row_of(&params.shape, &item, row);
    return token_at(&params.q, row_token(&item, found), found.head);
}

/* Marks an item as having met bad metadata, which makes its rows NaN. The warps that finish the
 * item see the mark once they have waited for the block being loaded. */
DEVICE void spoil(const work_item &item) {
    item.spoiled = true;
    __threadfence_block();
}

/* The request's key that an item's key `number` stands for. It is negative if the key must not be
 * read: it is outside `keys`, or in a selected page and not visible. */
DEVICE int key_of(const run_params &params, const work_item &item, const kv_source &source,
                  key_range keys, int number) {
    if (number < keys.begin || number >= keys.end)
        return KEY_UNSEEN;
    __builtin_assume(number >= 0);
    if (!keys_are_renumbered(&params.shape))
        return number;
    const int key = kv_key_of(&params.cache, &source, number, params.fault);
    if (MAY_HAVE(FEATURE_SELECTED_PAGES) && RARELY(key == KEY_MISSING))
        spoil(item);
    return key;
}

/* The page and slot of a result of key_of. For a key that must not be read, the slot is -1 and the
 * page table is not touched. Nothing uses the page id until key_address, so an early call hides the
 * load's latency. */
DEVICE kv_place place_of_key(const run_params &params, const kv_source &source, int key) {
    return key < 0 ? kv_place{0, -1} : kv_place_of(&params.cache, &source, key);
}

DEVICE kv_place key_place(const run_params &params, const work_item &item, const kv_source &source,
                          key_range keys, int number) {
    return place_of_key(params, source, key_of(params, item, source, keys, number));
}

/* Checks a page id. A bad one is reported, and spoils the item. */
DEVICE bool page_is_valid(const run_params &params, const work_item &item, int page) {
    const bool valid = kv_page_is_valid(&params.cache, page, item.request, params.fault);
    if (RARELY(!valid))
        spoil(item);
    return valid;
}

DEVICE const char *key_address(const run_params &params, const pool_view &pool,
                               const work_item &item, kv_place place) {
    if (place.slot < 0 || !page_is_valid(params, item, place.page))
        return nullptr;
    return pool_at(&pool, place.page, place.slot, item.head);
}

/* The page and slot of an item's `index`th key, or slot -1, for a prefetch before
 * wait_for_prior_kernel. The prior kernel may still be writing the page table. That can only waste
 * the prefetch, so no fault is reported. */
DEVICE kv_place likely_place(const run_params &params, const work_item &item, int index) {
    const cache_view &cache = params.cache;
    const kv_source source = kv_source_until(&cache, item.request, item.lengths.kv_len,
                                             item.lengths.kv_start, INT32_MAX, nullptr);
    const int key = item.keys.begin + index;
    if (key >= min(item.keys.end, source.length) || keys_are_renumbered(&params.shape))
        return {0, -1};
    const kv_place place = kv_place_of(&cache, &source, key);
    return kv_page_is_valid(&cache, place.page, item.request, nullptr) ? place : kv_place{0, -1};
}

template <int kMostBytes>
DEVICE void prefetch_row_if(bool wanted, const char *row, int bytes) {
#pragma unroll
    for (int at = 0; at < kMostBytes; at += kCacheLineBytes)
        prefetch_line_if(wanted & (at < bytes), row + at);
}

/* Asks the L2 cache for the page ids of an item's first keys, if a table has them in its request's
 * own row. It may precede wait_for_prior_kernel. */
DEVICE void prefetch_page_ids(const cache_view &cache, const work_item &item) {
    const int column = divide(item.keys.begin, cache.by_page_size);
    prefetch_line_if((cache.layout == ATTN_LAYOUT_TABLE) & (item.request < cache.table_rows) &
                         (column < cache.table_columns),
                     cache.table + item.request * cache.table_row_stride +
                         column * cache.table_column_stride);
}
