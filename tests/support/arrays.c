#include "support/arrays.h"

#include <stdlib.h>
#include <string.h>

enum {
    GUARD = 256, /* also the alignment of buffers in the arena */
    ARENA_BYTES = 256 << 20
};

static attn_tensor_desc describe(attn_device device, uint64_t address, attn_dtype dtype,
                                 struct axes shape) {
    attn_tensor_desc desc = {.struct_size = sizeof desc,
                             .dtype = dtype,
                             .device = device,
                             .rank = shape.rank,
                             .address = address};
    memcpy(desc.shape, shape.at, sizeof shape.at);
    return desc;
}

static void destroy_tensor(void *tensor) {
    attn_tensor_destroy(tensor);
}

uint64_t target_try_alloc(size_t bytes) {
    attn_tensor_desc desc = describe(harness.options.device, 0, ATTN_U8, AXES((int64_t)bytes));
    attn_tensor *tensor = NULL;
    const attn_status status = attn_tensor_alloc(harness.ctx, &desc, &tensor, &call_error);
    if (status == ATTN_OUT_OF_MEMORY)
        return 0;
    require_ok(status, "attn_tensor_alloc");
    scope_defer(destroy_tensor, tensor);
    CALL(attn_tensor_describe, tensor, &desc);
    return desc.address;
}

static void copy(attn_device from_device, uint64_t from, attn_device to_device, uint64_t to,
                 size_t bytes) {
    const attn_tensor_desc from_desc = describe(from_device, from, ATTN_U8, AXES((int64_t)bytes));
    const attn_tensor_desc to_desc = describe(to_device, to, ATTN_U8, AXES((int64_t)bytes));
    attn_tensor *source = NULL;
    attn_tensor *target = NULL;
    CALL(attn_tensor_create, &from_desc, &source);
    CALL(attn_tensor_create, &to_desc, &target);
    CALL(attn_tensor_copy, harness.ctx, source, target, harness.stream);
    attn_tensor_destroy(source);
    attn_tensor_destroy(target);
    harness_sync();
}

/* ---- Buffers ---- */

/* A GPU's allocator takes longer than most tests, so buffers are cut from one allocation. */
static attn_tensor *arena;
static uint64_t arena_next;
static uint64_t arena_end;

void arena_close(void) {
    attn_tensor_destroy(arena);
}

static void arena_open(void) {
    attn_tensor_desc desc = describe(harness.options.device, 0, ATTN_U8, AXES(ARENA_BYTES));
    CALL(attn_tensor_alloc, harness.ctx, &desc, &arena);
    CALL(attn_tensor_describe, arena, &desc);
    arena_next = desc.address;
    arena_end = desc.address + ARENA_BYTES;
}

static void arena_take_back(void *resource) {
    const struct buffer *buffer = resource;
    arena_next = buffer->address - buffer->guard;
}

static size_t span_of(const struct buffer *buffer) {
    return buffer->bytes + 2 * buffer->guard;
}

struct buffer *buffer_new(size_t bytes) {
    struct buffer *buffer = scope_alloc(sizeof *buffer);
    *buffer = (struct buffer){.bytes = bytes, .guard = harness.exact ? 0 : GUARD};
    buffer->host = (char *)scope_alloc(span_of(buffer)) + buffer->guard;
    buffer_poison(buffer);
    if (!harness.exact && !arena)
        arena_open();
    if (harness.exact || span_of(buffer) > arena_end - arena_next) {
        const uint64_t address = target_try_alloc(span_of(buffer));
        if (!address && span_of(buffer))
            give_up("the target has no room for %zu bytes", span_of(buffer));
        buffer->address = address + buffer->guard;
    } else {
        buffer->address = arena_next + buffer->guard;
        arena_next += (span_of(buffer) + GUARD - 1) / GUARD * GUARD;
        scope_defer(arena_take_back, buffer);
    }
    return buffer;
}

void buffer_poison(const struct buffer *buffer) {
    memset(buffer->host - buffer->guard, POISON, span_of(buffer));
}

void buffer_upload(const struct buffer *buffer) {
    copy(ATTN_DEVICE_CPU, (uintptr_t)buffer->host - buffer->guard, harness.options.device,
         buffer->address - buffer->guard, span_of(buffer));
}

void buffer_download(const struct buffer *buffer) {
    copy(harness.options.device, buffer->address - buffer->guard, ATTN_DEVICE_CPU,
         (uintptr_t)buffer->host - buffer->guard, span_of(buffer));
}

/* `got` holds the buffer's bytes from `first` on. */
static void expect_bytes(const struct buffer *buffer, const char *name, int64_t first,
                         const char *got, const char *want, size_t bytes) {
    if (memcmp(got, want, bytes) == 0)
        return;
    size_t at = 0;
    while (got[at] == want[at])
        at++;
    report("%s: byte %lld of %zu is 0x%02x, want 0x%02x", name, (long long)first + (long long)at,
           buffer->bytes, (uint8_t)got[at], (uint8_t)want[at]);
}

static void expect_range(const struct buffer *buffer, const char *name, int64_t first,
                         size_t bytes) {
    const int mark = scope_mark();
    char *got = scope_alloc(bytes);
    copy(harness.options.device, buffer->address + first, ATTN_DEVICE_CPU, (uintptr_t)got, bytes);
    expect_bytes(buffer, name, first, got, buffer->host + first, bytes);
    scope_release(mark);
}

void buffer_expect_host_copy(const struct buffer *buffer, const char *name) {
    expect_range(buffer, name, -(int64_t)buffer->guard, span_of(buffer));
}

void buffer_expect_guards(const struct buffer *buffer, const char *name) {
    expect_range(buffer, name, -(int64_t)buffer->guard, buffer->guard);
    expect_range(buffer, name, (int64_t)buffer->bytes, buffer->guard);
}

void buffer_expect_host_poison(const struct buffer *buffer, const char *name) {
    const int mark = scope_mark();
    const char *poison = memset(scope_alloc(span_of(buffer)), POISON, span_of(buffer));
    expect_bytes(buffer, name, -(int64_t)buffer->guard, buffer->host - buffer->guard, poison,
                 span_of(buffer));
    scope_release(mark);
}

/* ---- Arrays ---- */

attn_tensor *tensor_at(uint64_t address, attn_dtype dtype, struct axes shape, struct axes strides) {
    attn_tensor_desc desc = describe(harness.options.device, address, dtype, shape);
    memcpy(desc.strides, strides.at, sizeof strides.at);
    attn_tensor *tensor = NULL;
    CALL(attn_tensor_create, &desc, &tensor);
    scope_defer(destroy_tensor, tensor);
    return tensor;
}

struct array array_view(struct buffer *buffer, size_t offset, attn_dtype dtype, struct axes shape,
                        struct axes strides) {
    attn_tensor *tensor = tensor_at(buffer->address + offset, dtype, shape, strides);
    return (struct array){buffer, offset, dtype, shape, strides, tensor};
}

static int64_t element_count(struct axes shape) {
    int64_t count = 1;
    for (int axis = 0; axis < shape.rank; axis++)
        count *= shape.at[axis];
    return count;
}

size_t extent_bytes(attn_dtype dtype, struct axes shape, struct axes strides) {
    int64_t last = 0;
    for (int axis = 0; axis < shape.rank; axis++)
        last += (shape.at[axis] - 1) * strides.at[axis];
    return element_count(shape) ? (last + 1) * number_size(dtype) : 0;
}

struct array array_strided(attn_dtype dtype, struct axes shape, struct axes strides, int skip) {
    const size_t offset = skip * number_size(dtype);
    struct buffer *buffer = buffer_new(offset + extent_bytes(dtype, shape, strides));
    return array_view(buffer, offset, dtype, shape, strides);
}

struct array array_new(attn_dtype dtype, struct axes shape) {
    struct axes strides = {.rank = shape.rank};
    int64_t stride = 1;
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        strides.at[axis] = stride;
        stride *= shape.at[axis];
    }
    return array_strided(dtype, shape, strides, 0);
}

static struct axes without_first(struct axes axes) {
    return (struct axes){axes.rank - 1, {axes.at[1], axes.at[2], axes.at[3]}};
}

struct array array_index(const struct array *array, int64_t index) {
    return array_view(array->buffer, AT(array, index) - array->buffer->host, array->dtype,
                      without_first(array->shape), without_first(array->strides));
}

struct array array_prefix(const struct array *array, int64_t count) {
    struct axes shape = array->shape;
    shape.at[0] = count;
    return array_view(array->buffer, array->offset, array->dtype, shape, array->strides);
}

struct array list_new(attn_dtype dtype, int stride, int count, const int64_t *values) {
    const struct array list = array_strided(dtype, AXES(count), AXES(stride), 0);
    for (int i = 0; i < count; i++)
        PUT(values[i], &list, i);
    buffer_upload(list.buffer);
    return list;
}

void array_fill_noise(const struct array *array, uint64_t *random) {
    const int last = array->shape.rank - 1;
    const int64_t run = array->strides.at[last] == 1 ? array->shape.at[last] : 1;
    for (int64_t first = 0; first < element_count(array->shape); first += run) {
        int64_t index[4] = {0};
        int64_t rest = first;
        for (int axis = last; axis >= 0; axis--) {
            index[axis] = rest % array->shape.at[axis];
            rest /= array->shape.at[axis];
        }
        random_noise(random, array->dtype, array_at(array, index), run);
    }
}
