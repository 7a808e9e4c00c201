/* Memory on the target with a copy on the host, and strided views of both.
 *
 * A buffer starts as bytes of POISON, which are NaN in every floating-point type and -1 in every
 * integer. Guards of the same lie on both sides, unless harness.exact leaves that to a sanitizer.
 */
#pragma once

#include <assert.h>

#include "reference/reference.h"
#include "support/harness.h"

enum {
    POISON = 0xFF
};

struct buffer {
    char *host;
    uint64_t address;
    size_t bytes;
    size_t guard;
};

/* The address of an allocation that has no copy on the host, or 0 if there is no room. */
uint64_t target_try_alloc(size_t bytes);

/* Frees the memory that buffers are cut from. */
void arena_close(void);

struct buffer *buffer_new(size_t bytes);
void buffer_poison(const struct buffer *buffer); /* on the host */
void buffer_upload(const struct buffer *buffer);
void buffer_download(const struct buffer *buffer);

/* These report the first byte that is not as expected. Guards count. */
void buffer_expect_host_copy(const struct buffer *buffer, const char *name);
void buffer_expect_guards(const struct buffer *buffer, const char *name);
void buffer_expect_host_poison(const struct buffer *buffer, const char *name);

struct axes {
    int rank;
    int64_t at[4];
};

#define AXES(...) ((struct axes){COUNT(((int64_t[]){__VA_ARGS__})), {__VA_ARGS__}})

/* A zeroed array stands for a tensor that is not given. */
struct array {
    struct buffer *buffer;
    size_t offset; /* in bytes */
    attn_dtype dtype;
    struct axes shape;
    struct axes strides;
    attn_tensor *tensor;
};

/* From a view's first element to the end of its last. */
size_t extent_bytes(attn_dtype dtype, struct axes shape, struct axes strides);

/* A tensor over the target's memory. */
attn_tensor *tensor_at(uint64_t address, attn_dtype dtype, struct axes shape, struct axes strides);

struct array array_view(struct buffer *buffer, size_t offset, attn_dtype dtype, struct axes shape,
                        struct axes strides);

/* In a buffer of its own, which ends with its last element. `skip` elements come before it. */
struct array array_strided(attn_dtype dtype, struct axes shape, struct axes strides, int skip);
struct array array_new(attn_dtype dtype, struct axes shape);

/* array[index] and array[:count] */
struct array array_index(const struct array *array, int64_t index);
struct array array_prefix(const struct array *array, int64_t count);

/* A list that is already uploaded. */
struct array list_new(attn_dtype dtype, int stride, int count, const int64_t *values);
#define LIST(dtype, ...)                                                                           \
    list_new(dtype, 1, COUNT(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

/* Fills the elements on the host, and leaves the gaps between them. */
void array_fill_noise(const struct array *array, uint64_t *random);

/* Elements on the host. Indices that are left out are 0. */
#define AT(array, ...) array_at(array, (const int64_t[4]){__VA_ARGS__})
#define GET(array, ...) number_load((array)->dtype, AT(array, __VA_ARGS__))
#define PUT(value, array, ...) number_store((array)->dtype, AT(array, __VA_ARGS__), (double)(value))

static inline char *array_at(const struct array *array, const int64_t index[4]) {
    int64_t element = 0;
    for (int axis = 0; axis < 4; axis++)
        element += index[axis] * array->strides.at[axis];
    return array->buffer->host + array->offset + element * number_size(array->dtype);
}

/* Of the last axis. */
static inline size_t array_row_bytes(const struct array *array) {
    assert(array->shape.rank > 0);
    return array->shape.at[array->shape.rank - 1] * number_size(array->dtype);
}
