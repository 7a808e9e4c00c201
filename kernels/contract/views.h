/* Tensors as kernels see them. Strides are in bytes unless the base pointer has a type. A view of a
 * tensor that was not given is all zero. */
#pragma once

#include "contract/formats/table.h"

/* A list of i32 or i64 metadata. */
struct index_view {
    char *base;
    int64_t stride;
    int32_t count;
    attn_dtype dtype; /* 0 if the list was not given; an empty list may have no base */
};

HOST_DEVICE int64_t index_load(const struct index_view *view, int32_t i) {
    const char *at = view->base + i * view->stride;
    return view->dtype == ATTN_I64 ? *(const int64_t *)at : *(const int32_t *)at;
}

HOST_DEVICE void index_store(const struct index_view *view, int32_t i, int64_t value) {
    char *at = view->base + i * view->stride;
    if (view->dtype == ATTN_I64)
        *(int64_t *)at = value;
    else
        *(int32_t *)at = (int32_t)value;
}

/* [tokens, heads, channels] with packed channels, or [tokens, heads]. */
struct token_view {
    char *base;
    int64_t token_stride;
    int64_t head_stride;
    int32_t tokens;
    attn_dtype dtype;
};

HOST_DEVICE char *token_at(const struct token_view *view, int32_t token, int32_t head) {
    return view->base + token * view->token_stride + head * view->head_stride;
}

/* Every bit that is set in the address of some row, so that several views may be or-ed. */
HOST_DEVICE uint64_t row_address_bits(const struct token_view *view) {
    return (uintptr_t)view->base | (uint64_t)(view->token_stride | view->head_stride);
}

/* One f32 for each head. A stride of 0 gives all heads the same. */
struct head_view {
    const float *base;
    int64_t stride;
};

HOST_DEVICE float head_value(const struct head_view *view, int32_t head, float absent) {
    return view->base ? view->base[head * view->stride] : absent;
}

/* K or V: [pages, page_size, kv_heads, dim]. */
struct pool_view {
    char *base;
    int64_t page_stride;
    int64_t slot_stride;
    int64_t head_stride;
    struct head_view scales;
    float scale;
    attn_dtype dtype;
    int32_t dim;
    int32_t row_bytes; /* the bytes of `dim` channels */
};

/* The address of a row. No index is negative, and an unsigned index times a stride takes only two
 * instructions. */
HOST_DEVICE char *pool_at(const struct pool_view *pool, int32_t page, int32_t slot, int32_t head) {
    return pool->base + (uint32_t)page * pool->page_stride + (uint32_t)slot * pool->slot_stride +
           (uint32_t)head * pool->head_stride;
}

/* The OR of the pool's base and strides, whose low bits give the alignment of every row. */
HOST_DEVICE uint64_t pool_address_bits(const struct pool_view *pool) {
    return (uintptr_t)pool->base |
           (uint64_t)(pool->page_stride | pool->slot_stride | pool->head_stride);
}

HOST_DEVICE float pool_scale(const struct pool_view *pool, int32_t head) {
    return pool->scale * head_value(&pool->scales, head, 1.0F);
}

/* One number for each page, slot and head of a pool. */
struct slot_view {
    char *base;
    int64_t page_stride;
    int64_t slot_stride;
    int64_t head_stride;
};

HOST_DEVICE char *slot_at(const struct slot_view *view, int32_t page, int32_t slot, int32_t head) {
    return view->base + (uint32_t)page * view->page_stride + (uint32_t)slot * view->slot_stride +
           (uint32_t)head * view->head_stride;
}

HOST_DEVICE bool starts_alike(const struct slot_view *a, const struct slot_view *b) {
    return a->base == b->base && a->page_stride == b->page_stride &&
           a->slot_stride == b->slot_stride && a->head_stride == b->head_stride;
}

/* A pool's scales by token or group, and its zero points: a channel is pool_scale * (code * scale -
 * zero). */
struct slot_scales {
    struct slot_view scales;
    struct slot_view zeros;
    attn_dtype dtype; /* of both; 0 if there are none */
    uint32_t has_zeros;
    int32_t group_shift;  /* a group has 1 << group_shift channels; 0 if scales are by token */
    int32_t group_stride; /* 0 if they are */
};

/* The scale of a channel, given that of its row's first. */
HOST_DEVICE char *group_scale_at(const struct slot_scales *slots, char *first, int32_t channel) {
    return first + (int64_t)(channel >> slots->group_shift) * slots->group_stride;
}

/* The KV cache. Every layout is described as pages: a padded cache has one page for each row, and a
 * ragged cache is a single page. */
struct cache_view {
    struct pool_view k, v;
    attn_layout layout;
    int32_t kv_heads;
    int32_t page_count;
    int32_t page_size;
    struct divisor by_page_size; /* by 1 if page_size is 0 */
    const int32_t *table;        /* a CSR list is a table of one row */
    int64_t table_row_stride;
    int64_t table_column_stride;
    int32_t table_rows;
    int32_t table_columns;
    struct index_view starts;
    struct index_view ends;
    struct index_view rows;
    struct pool_view k_tail; /* the later channels of split keys; dim 0 if there are none */
    struct slot_scales k_slots, v_slots;
    struct pool_view v_tail;
    int32_t selection_size; /* the keys that an entry of args.selected_pages stands for */
    struct divisor by_selection_size;
    bool selects_slots; /* ATTN_PLAN_SELECTED_SLOTS: a key's number is its slot */
    bool is_grouped;    /* see FEATURE_GROUPS */
    bool by_words;      /* rows are aligned to 4 bytes, but not to what a kernel would load */
};

/* The channels of a whole key. */
HOST_DEVICE int32_t key_dim(const struct cache_view *cache) {
    return cache->k.dim + cache->k_tail.dim;
}

HOST_DEVICE int32_t value_dim(const struct cache_view *cache) {
    return cache->v.dim + (MAY_HAVE(FEATURE_GROUPS) ? cache->v_tail.dim : 0);
}

/* Whether a tail has a type of its own, and so no scale. */
HOST_DEVICE bool tail_is_own(const struct pool_view *front, const struct pool_view *tail) {
    return tail->dim && tail->dtype != front->dtype;
}

/* Whether K or V needs FEATURE_GROUPS. */
HOST_DEVICE bool rows_are_grouped(const struct pool_view *front, const struct pool_view *tail,
                                  const struct slot_scales *slots) {
    return format_is_grouped(front->dtype) || slots->group_shift || tail_is_own(front, tail);
}
