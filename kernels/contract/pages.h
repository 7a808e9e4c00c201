/* The page walk: from a request's key to its place in the pool, for every layout. */
#pragma once

#include "contract/fault.h"
#include "contract/features.h"
#include "contract/keys.h"
#include "contract/views.h"

/* How an item's key numbers map to its request's keys. Kept leading keys and selected pages leave
 * holes among the keys that an item needs. The item then numbers just those keys, from 0, so that
 * main loops and split-KV still see one range. */
struct key_order {
    const char *selected; /* the item's list of selected pages, or NULL */
    int32_t stride;       /* of that list, in bytes */
    int32_t kept;
    int32_t gap;           /* without a list, how many keys are skipped after the kept ones */
    struct key_range seen; /* with a list, the range of keys that the query sees */
    int32_t request;
};

/* Where one request's keys are. */
struct kv_source {
    const int32_t *pages; /* its page ids, or NULL if its keys are consecutive slots of `page` */
    int32_t page;
    int32_t first_slot;
    int32_t length; /* how many keys may be looked up: kv_len, or 0 if they do not fit the cache */
    struct key_order order;
};

HOST_DEVICE bool cache_is_paged(const struct cache_view *cache) {
    return cache->layout == ATTN_LAYOUT_TABLE || cache->layout == ATTN_LAYOUT_CSR;
}

HOST_DEVICE bool slots_are_selected(const struct cache_view *cache) {
    return MAY_HAVE(FEATURE_SELECTED_PAGES) && cache->selects_slots;
}

/* A list's entry for a request, `absent` if there is no list, or -1 if the list is too short. */
HOST_DEVICE int64_t request_entry(const struct index_view *list, int32_t request, int64_t absent) {
    if (!list->dtype)
        return absent;
    return request < list->count ? index_load(list, request) : -1;
}

/* The same, saturated to 32 bits. No row, start or end that fits a cache needs more. */
HOST_DEVICE int32_t request_index(const struct index_view *list, int32_t request, int32_t absent) {
    const int64_t entry = request_entry(list, request, absent);
    const int32_t limit = entry < 0 ? -1 : INT32_MAX;
    return entry == (int32_t)entry ? (int32_t)entry : limit;
}

/* The tensor to blame if a request's keys do not fit the cache. `entry` is the request's row or
 * start, and `end` its entry of cache->ends. The page table or pool has `rows` rows of `room`. */
HOST_DEVICE enum fault_cause misfit_cause(const struct cache_view *cache, int32_t entry,
                                          int32_t rows, int32_t end, int32_t room) {
    const bool bad_row = (cache->rows.dtype != 0) & ((uint32_t)entry >= (uint32_t)rows);
    const bool bad_start = (cache->starts.dtype != 0) & ((uint32_t)entry > (uint32_t)room);
    const enum fault_cause pool = cache_is_paged(cache) ? CAUSE_CACHE_PAGES : CAUSE_CACHE_K;
    const enum fault_cause small = end < room ? CAUSE_CACHE_ENDS : pool;
    const enum fault_cause list = bad_row ? CAUSE_CACHE_ROWS : CAUSE_CACHE_STARTS;
    return bad_row || bad_start ? list : small;
}

/* kv_source_of for a request whose entry of cache->ends is `end`. */
HOST_DEVICE struct kv_source kv_source_until(const struct cache_view *cache, int32_t request,
                                             int32_t kv_len, int32_t kv_start, int32_t end,
                                             uint64_t *fault) {
    struct kv_source source = {NULL, 0, 0, 0, {NULL, 0, 0, 0, {0, 0}, 0}};
    if (kv_len == 0)
        return source;
    const bool by_row = cache->layout == ATTN_LAYOUT_TABLE || cache->layout == ATTN_LAYOUT_PADDED;
    const int32_t entry =
        request_index(by_row ? &cache->rows : &cache->starts, request, by_row ? request : kv_start);
    const int32_t row = by_row ? entry : 0;
    const int32_t start = by_row ? 0 : entry;
    const bool paged = cache_is_paged(cache);
    const int32_t rows = paged ? cache->table_rows : cache->page_count;
    const int32_t room = paged ? cache->table_columns : cache->page_size;
    const int32_t need = paged ? divide(kv_len - 1, cache->by_page_size) + 1 : kv_len;
    if (RARELY(entry < 0 || row >= rows || start > max32(0, min32(end, room)) - need)) {
        fault_report(fault, misfit_cause(cache, entry, rows, end, room), request, kv_len);
        return source;
    }
    if (paged) {
        source.pages = cache->table + (int64_t)row * cache->table_row_stride +
                       (int64_t)start * cache->table_column_stride;
    } else {
        source.page = row;
        source.first_slot = start;
    }
    source.length = kv_len;
    return source;
}

/* Finds a request's keys, and reports a fault if they do not fit the cache. `kv_start` is the sum
 * of the lengths of the requests before this one. */
HOST_DEVICE struct kv_source kv_source_of(const struct cache_view *cache, int32_t request,
                                          int32_t kv_len, int32_t kv_start, uint64_t *fault) {
    return kv_source_until(cache, request, kv_len, kv_start,
                           request_index(&cache->ends, request, INT32_MAX), fault);
}

enum {
    KEY_UNSEEN = -1, /* the query does not see the key, so it must not be read */
    KEY_MISSING = -2 /* the key is in a selected page that the request does not have */
};

/* The request's key that an item's key `number` stands for, or KEY_UNSEEN or KEY_MISSING. */
HOST_DEVICE int32_t kv_key_of(const struct cache_view *cache, const struct kv_source *source,
                              int32_t number, uint64_t *fault) {
    const struct key_order *order = &source->order;
    if (!MAY_HAVE(FEATURE_SELECTED_PAGES) || !order->selected)
        return MAY_HAVE(FEATURE_KEPT_KEYS) && number >= order->kept ? number + order->gap : number;
    const int32_t place = divide(number, cache->by_selection_size);
    const int32_t column = *(const int32_t *)(order->selected + (int64_t)place * order->stride);
    if ((uint64_t)(uint32_t)column * (uint32_t)cache->selection_size >= (uint32_t)source->length) {
        if (column == -1)
            return KEY_UNSEEN;
        fault_report(fault, CAUSE_SELECTED_PAGES, order->request, column);
        return KEY_MISSING;
    }
    const int32_t key = number + (column - place) * cache->selection_size;
    return key_is_seen(order->seen, order->kept, key) ? key : KEY_UNSEEN;
}

struct kv_place {
    int32_t page;
    int32_t slot;
};

/* The page and slot of a key, for 0 <= key < source->length. The page id is unchecked:
 * kv_page_is_valid is a separate step, so that a kernel can load page ids long before it uses
 * them. */
HOST_DEVICE struct kv_place kv_place_of(const struct cache_view *cache,
                                        const struct kv_source *source, int32_t key) {
    struct kv_place place = {source->page, source->first_slot + key};
    if (source->pages) {
        ASSUME_GLOBAL(source->pages);
        const int32_t column = divide(key, cache->by_page_size);
        place.page = source->pages[(uint32_t)column * cache->table_column_stride];
        place.slot = key - column * cache->page_size;
    } else if (slots_are_selected(cache)) {
        place.page = divide(key, cache->by_page_size);
        place.slot = key - place.page * cache->page_size;
    }
    return place;
}

/* Checks a page id, and reports one outside the pool. The caller then uses zeros for its K and
 * V. */
HOST_DEVICE bool kv_page_is_valid(const struct cache_view *cache, int32_t page, int32_t request,
                                  uint64_t *fault) {
    if ((uint32_t)page < (uint32_t)cache->page_count)
        return true;
    fault_report(fault, CAUSE_PAGE_ID, request, page);
    return false;
}
