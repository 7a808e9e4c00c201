#include "support/pool.h"

const char *const arrangement_names[] = {"NHD",           "HND",           "[pages,2,NHD]",
                                         "[pages,2,HND]", "[2,pages]",     "last-axis",
                                         "layers",        "packed-layers", "V-in-K"};

int64_t row_pitch(attn_dtype dtype, int dim, bool gaps) {
    const int64_t line = 16 / (int64_t)number_size(dtype);
    return gaps ? (dim / line + 1) * line : dim;
}

/* Where K or V lies, in bytes. */
struct placement {
    int64_t offset;
    int64_t page;
    int64_t row;
};

static int64_t row_bytes(const struct pool_shape *shape, attn_dtype dtype, int dim) {
    const int64_t bytes = row_pitch(dtype, dim, shape->gaps) * (int64_t)number_size(dtype);
    return shape->k_dtype == shape->v_dtype ? bytes : (bytes + 3) / 4 * 4;
}

static void place(const struct pool_shape *shape, struct placement *k, struct placement *v) {
    const int64_t rows = (int64_t)shape->page_size * shape->heads;
    k->row = row_bytes(shape, shape->k_dtype, shape->k_dim);
    v->row = row_bytes(shape, shape->v_dtype, shape->v_dim);
    k->page = rows * k->row;
    v->page = rows * v->row;
    switch (shape->arrangement) {
    case POOL_PAGE_2_NHD:
    case POOL_PAGE_2_HND:
        v->offset = k->page;
        k->page = v->page = k->page + v->page;
        break;
    case POOL_2_PAGE:
        v->offset = shape->pages * k->page;
        break;
    case POOL_LAST_AXIS:
        v->offset = k->row;
        k->row = v->row = k->row + v->row;
        k->page = v->page = rows * k->row;
        break;
    case POOL_LAYERS:
        k->offset = k->page + v->page;
        v->offset = k->offset + k->page;
        k->page = v->page = 3 * k->offset;
        break;
    case POOL_PACKED_LAYERS:
        k->offset = k->page + v->page;
        v->offset = k->offset + k->row;
        k->row = v->row = k->row + v->row;
        k->page = v->page = 3 * k->offset;
        break;
    case POOL_V_IN_K:
        *v = *k;
        break;
    default:
        break;
    }
}

/* An array that has no buffer yet. */
static struct array outline(const struct pool_shape *shape, const struct placement *at,
                            attn_dtype dtype, int dim) {
    const int64_t size = (int64_t)number_size(dtype);
    const int64_t row = at->row / size;
    const bool hnd = shape->arrangement == POOL_HND || shape->arrangement == POOL_PAGE_2_HND;
    return (struct array){.offset = at->offset + (shape->shifted ? 4 : 0),
                          .dtype = dtype,
                          .shape = AXES(shape->pages, shape->page_size, shape->heads, dim),
                          .strides = AXES(at->page / size, hnd ? row : row * shape->heads,
                                          hnd ? row * shape->page_size : row, 1)};
}

static size_t end_of(const struct array *array) {
    return array->offset + extent_bytes(array->dtype, array->shape, array->strides);
}

struct pool pool_new(const struct pool_shape *shape) {
    struct placement k_at = {0};
    struct placement v_at = {0};
    place(shape, &k_at, &v_at);
    const struct array k = outline(shape, &k_at, shape->k_dtype, shape->k_dim);
    const struct array v = outline(shape, &v_at, shape->v_dtype, shape->v_dim);
    const bool apart = shape->arrangement == POOL_NHD || shape->arrangement == POOL_HND;
    struct buffer *k_buffer = buffer_new(apart ? end_of(&k) : MAX(end_of(&k), end_of(&v)));
    struct buffer *v_buffer = apart ? buffer_new(end_of(&v)) : k_buffer;
    return (struct pool){array_view(k_buffer, k.offset, k.dtype, k.shape, k.strides),
                         array_view(v_buffer, v.offset, v.dtype, v.shape, v.strides)};
}

void pool_each_buffer(const struct pool *pool, void (*action)(const struct buffer *)) {
    action(pool->k.buffer);
    if (pool->v.buffer != pool->k.buffer)
        action(pool->v.buffer);
}

void pool_expect_host_copy(const struct pool *pool) {
    buffer_expect_host_copy(pool->k.buffer, "cache.k");
    if (pool->v.buffer != pool->k.buffer)
        buffer_expect_host_copy(pool->v.buffer, "cache.v");
}

attn_cache pool_cache(const struct pool *pool, attn_layout layout) {
    const bool ragged = layout == ATTN_LAYOUT_RAGGED;
    return (attn_cache){.struct_size = sizeof(attn_cache),
                        .layout = layout,
                        .k = ragged ? array_index(&pool->k, 0).tensor : pool->k.tensor,
                        .v = ragged ? array_index(&pool->v, 0).tensor : pool->v.tensor};
}
