/* The page walk: from a request's key to its place in the pool, for every layout. */
#pragma once

#include "contract/fault.h"
#include "contract/views.h"

/* Where one request's keys are. */
struct kv_source {
    const int32_t *pages; /* its page ids, or NULL if its keys are consecutive slots of `page` */
    int32_t page;
    int32_t first_slot;
    int32_t length; /* keys that may be looked up: kv_len, or 0 if the cache cannot hold them */
};

SHARED bool cache_is_paged(const struct cache_view *cache) {
    return cache->layout == ATTN_LAYOUT_TABLE || cache->layout == ATTN_LAYOUT_CSR;
}

/* A list's entry for a request, `absent` if there is no list, or -1 if the list is too short. */
SHARED int64_t request_entry(const struct index_view *list, int32_t request, int64_t absent) {
    if (!list->dtype)
        return absent;
    return request < list->count ? index_load(list, request) : -1;
}

/* `kv_start` is the sum of the lengths of the requests before this one. */
SHARED struct kv_source kv_source_of(const struct cache_view *cache, int32_t request,
                                     int32_t kv_len, int32_t kv_start, uint64_t *fault) {
    struct kv_source source = {NULL, 0, 0, 0};
    if (kv_len == 0)
        return source;
    const bool by_row = cache->layout == ATTN_LAYOUT_TABLE || cache->layout == ATTN_LAYOUT_PADDED;
    const int64_t entry =
        request_entry(by_row ? &cache->rows : &cache->starts, request, by_row ? request : kv_start);
    const int64_t row = by_row ? entry : 0;
    const int64_t start = by_row ? 0 : entry;
    const bool paged = cache_is_paged(cache);
    const int32_t rows = paged ? cache->table_rows : cache->page_count;
    const int32_t room = paged ? cache->table_columns : cache->page_size;
    const int32_t need = paged ? divide(kv_len - 1, cache->by_page_size) + 1 : kv_len;
    if (entry < 0 || row >= rows || start > room - need) {
        fault_report(fault, ATTN_FAULT_TABLE, request, kv_len);
        return source;
    }
    if (paged) {
        source.pages =
            cache->table + row * cache->table_row_stride + start * cache->table_column_stride;
    } else {
        source.page = (int32_t)row;
        source.first_slot = (int32_t)start;
    }
    source.length = kv_len;
    return source;
}

struct kv_place {
    int32_t page;
    int32_t slot;
};

/* For 0 <= key < source->length. The page is as the table has it: see kv_page_is_valid. The two
 * steps are apart so that a kernel can fetch page ids long before it needs them. */
SHARED struct kv_place kv_place_of(const struct cache_view *cache, const struct kv_source *source,
                                   int32_t key) {
    struct kv_place place = {source->page, source->first_slot + key};
    if (source->pages) {
        ASSUME_GLOBAL(source->pages);
        const int32_t column = divide(key, cache->by_page_size);
        place.page = source->pages[(uint32_t)column * cache->table_column_stride];
        place.slot = key - column * cache->page_size;
    }
    return place;
}

/* Reports a page outside the pool. The caller reads its keys and values as zeros. */
SHARED bool kv_page_is_valid(const struct cache_view *cache, int32_t page, int32_t request,
                             uint64_t *fault) {
    if ((uint32_t)page < (uint32_t)cache->page_count)
        return true;
    fault_report(fault, ATTN_FAULT_PAGE_ID, request, page);
    return false;
}
