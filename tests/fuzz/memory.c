#include "memory.h"

#include <stdlib.h>
#include <string.h>

#include "../support/dtypes.h"
#include "verdict.h"

enum {
    MOST_HANDLES = 256,
    MOST_BLOCKS = 512,
    /* These two bound the time that the CPU may rightly take. */
    MOST_BYTES = 256 * 1024,
    MOST_EXTENT = 8192
};

struct block {
    char *start;
    size_t bytes;
};

static struct memory {
    attn_device device;
    attn_tensor *handles[MOST_HANDLES];
    struct block blocks[MOST_BLOCKS];
    char *shared;         /* a block of MOST_BYTES that a twist gives to two tensors */
    int32_t until_shared; /* counts the tensors down to the second */
    int32_t handle_count;
    int32_t block_count;
} memory;

static int64_t listed[MOST_VALUES];

void memory_open(attn_device device) {
    memory = (struct memory){.device = device};
}

void memory_close(void) {
    for (int32_t i = 0; i < memory.handle_count; i++)
        attn_tensor_destroy(memory.handles[i]);
    for (int32_t i = 0; i < memory.block_count; i++)
        free(memory.blocks[i].start);
}

static struct block new_block(size_t bytes) {
    const struct block block = {calloc(1, bytes ? bytes : 1), bytes};
    demand(block.start && memory.block_count < MOST_BLOCKS, "the fuzzer has no room for a block");
    memory.blocks[memory.block_count++] = block;
    return block;
}

void *sized(const void *value, size_t size) {
    const bool twisted = twist();
    const uint32_t claimed = (uint32_t)(twisted ? wild((int64_t)size) : (int64_t)size);
    if (twisted && one_in(8))
        return NULL;
    /* A size that no struct can have was never set, and says nothing of the memory. */
    const size_t bytes = claimed < sizeof claimed || claimed > 4096 ? sizeof claimed : claimed;
    char *copy = new_block(bytes).start;
    memcpy(copy, value, bytes < size ? bytes : size);
    if (bytes > size)
        copy[bytes - 1] = (char)one_in(2);
    memcpy(copy, &claimed, sizeof claimed);
    return copy;
}

/* ---- Descriptions ---- */

/* The elements that the start of a row must be a multiple of. */
static int32_t grain_of(attn_dtype dtype) {
    return is_ggml(dtype) ? 2 : 1;
}

/* Orders and pads the axes. Products may wrap: the description is then bad, or too large. */
static void choose_strides(attn_tensor_desc *desc, enum tensor_kind kind) {
    if (desc->rank == 0 || !one_in(3))
        return;
    const int32_t last = desc->rank - 1;
    const int32_t innermost = kind == KIND_ROWS ? last : between(0, last);
    const bool reversed = one_in(2);
    desc->strides[innermost] = kind == KIND_ROWS ? 1 : between(1, 2);
    uint64_t next = (uint64_t)desc->strides[innermost] * (uint64_t)desc->shape[innermost];
    for (int32_t i = 0; i <= last; i++) {
        const int32_t axis = reversed ? i : last - i;
        if (axis == innermost)
            continue;
        next += (uint64_t)PICK(0, 0, grain_of(desc->dtype), 16);
        desc->strides[axis] = (int64_t)next;
        next *= (uint64_t)desc->shape[axis];
    }
}

static void twist_shape(attn_tensor_desc *desc) {
    const int32_t axis = between(0, desc->rank - 1);
    if (one_in(4))
        desc->dtype = (attn_dtype)between(0, LAST_DTYPE + 1);
    else if (one_in(4))
        desc->rank = between(0, ATTN_MAX_RANK);
    else
        desc->shape[axis] = wild(desc->shape[axis]);
}

static void twist_layout(attn_tensor_desc *desc) {
    const int32_t axis = between(0, desc->rank - 1);
    if (!one_in(4))
        desc->strides[axis] = one_in(2) ? 0 : wild(desc->strides[axis]);
    else if (one_in(2))
        desc->device = !desc->device;
    else if (one_in(2))
        desc->device_index = (int32_t)wild(0);
    else
        desc->reserved = (uint32_t)wild(0);
}

static bool is_packed(const attn_tensor_desc *desc) {
    for (int32_t axis = 0; axis < desc->rank; axis++)
        if (desc->strides[axis])
            return false;
    return true;
}

/* The bytes that a description reaches, or -1 if the CPU should not be given it. */
static double bytes_reached(const attn_tensor_desc *desc) {
    double elements = 1;
    double reach = 1;
    bool modest = true;
    for (int32_t axis = 0; axis < desc->rank; axis++) {
        elements *= (double)desc->shape[axis];
        reach += ((double)desc->shape[axis] - 1) * (double)desc->strides[axis];
        modest &= desc->shape[axis] <= MOST_EXTENT || desc->rank == 1;
    }
    const double bytes = (is_packed(desc) ? elements : reach) * attn_dtype_size(desc->dtype);
    if (elements == 0)
        return 0;
    return modest && bytes > 0 && bytes <= MOST_BYTES ? bytes : -1;
}

/* ---- Contents ---- */

/* Floats are any bits, or else are from 1/8 to 2, and fractions from 1/32 to 1/2. */
static void fill(struct block block, enum tensor_kind kind, attn_dtype dtype) {
    uint32_t kept = dtype == ATTN_F16 ? 0x8FFF8FFF : 0x81FF81FF;
    uint32_t set = dtype == ATTN_F16 ? 0x30003000 : 0x3E003E00;
    if (kind == KIND_FRACTIONS) {
        kept = 0x00FFFFFF;
        set = one_in(2) ? 0x3D000000 : 0x3E000000;
    }
    if (dtype > ATTN_BF16 || one_in(8)) {
        kept = dtype == ATTN_I32 || dtype == ATTN_I64 ? 0 : UINT32_MAX;
        set = 0;
        if (kind == KIND_FRACTIONS)
            expect_faults();
    }
    uint32_t words[67];
    for (size_t i = 0; i < sizeof words / sizeof *words; i++)
        words[i] = ((uint32_t)noise() & kept) | set;
    for (size_t at = 0; at < block.bytes; at += sizeof words)
        memcpy(block.start + at, words,
               block.bytes - at < sizeof words ? block.bytes - at : sizeof words);
}

static attn_tensor *handle_of(const attn_tensor_desc *desc) {
    attn_tensor *made = NULL;
    if (!ACCEPTED(attn_tensor_create(desc, &made, outcome())))
        return NULL;
    demand(memory.handle_count < MOST_HANDLES, "the fuzzer has no room for a handle");
    memory.handles[memory.handle_count++] = made;
    return made;
}

static attn_tensor *place(attn_tensor_desc *desc, enum tensor_kind kind, bool overlaps) {
    const double bytes = bytes_reached(desc);
    if (bytes < 0) {
        excuse();
        desc->address = 4096;
        attn_tensor *untrue = handle_of(desc);
        if (untrue && memory.device == ATTN_DEVICE_CPU)
            attn_tensor_destroy(memory.handles[--memory.handle_count]);
        return memory.device == ATTN_DEVICE_CPU ? NULL : untrue;
    }
    if (overlaps) {
        memory.shared = new_block(MOST_BYTES + sizeof(int64_t)).start;
        memory.until_shared = 1 + between(1, 1 << between(0, 4));
    }
    const size_t skew = one_in(8) ? grain_of(desc->dtype) * attn_dtype_size(desc->dtype) : 0;
    const bool is_second = --memory.until_shared == 0;
    char *start =
        skew + (overlaps || is_second ? memory.shared : new_block(skew + (size_t)bytes).start);
    if (!is_second)
        fill((struct block){start, (size_t)bytes}, kind, desc->dtype);
    desc->address = bytes == 0 && one_in(2) ? 0 : (uintptr_t)start;
    return handle_of(desc);
}

attn_tensor *tensor(enum tensor_kind kind, attn_dtype dtype, int32_t rank, const int64_t *shape) {
    attn_tensor_desc desc = {
        .struct_size = sizeof desc, .dtype = dtype, .device = memory.device, .rank = rank};
    for (int32_t axis = 0; axis < ATTN_MAX_RANK; axis++)
        desc.shape[axis] = axis < rank ? shape[axis] : 1;
    enum {
        NONE,
        ABSENT,
        ANOTHER,
        OVERLAPS,
        LAYOUT,
        SHAPE
    };
    const int64_t way =
        twist() ? PICK(ABSENT, ANOTHER, OVERLAPS, OVERLAPS, LAYOUT, SHAPE, SHAPE) : NONE;
    if (way == ABSENT)
        return NULL;
    if (way == ANOTHER)
        return memory.handle_count ? memory.handles[between(0, memory.handle_count - 1)] : NULL;
    if (way == SHAPE)
        twist_shape(&desc);
    choose_strides(&desc, kind);
    if (way == LAYOUT)
        twist_layout(&desc);
    return place(&desc, kind, way == OVERLAPS);
}

static attn_tensor_desc description(const attn_tensor *made) {
    attn_tensor_desc desc = {.struct_size = sizeof desc};
    demand(attn_tensor_describe(made, &desc, NULL) == ATTN_OK && desc.rank <= ATTN_MAX_RANK,
           "a tensor has no description");
    return desc;
}

/* Stores an element by its place in row-major order, and says whether there is such a one. */
static bool store(const attn_tensor_desc *desc, int64_t place, int64_t value) {
    int64_t offset = 0;
    for (int32_t axis = desc->rank; axis-- > 0;) {
        offset += place % desc->shape[axis] * desc->strides[axis];
        place /= desc->shape[axis];
    }
    if (place == 0 && desc->dtype == ATTN_I64)
        ((int64_t *)(uintptr_t)desc->address)[offset] = value;
    if (place == 0 && desc->dtype == ATTN_I32)
        ((int32_t *)(uintptr_t)desc->address)[offset] = (int32_t)value;
    return place == 0;
}

attn_tensor *integers(const int64_t *values, attn_dtype dtype, int32_t rank, const int64_t *shape) {
    attn_tensor *made = tensor(KIND_GRID, dtype, rank, shape);
    if (!made || memory.device != ATTN_DEVICE_CPU)
        return made;
    const attn_tensor_desc desc = description(made);
    int32_t count = 0;
    while (bytes_reached(&desc) > 0 && count < MOST_VALUES && store(&desc, count, values[count]))
        count++;
    if (count == MOST_VALUES)
        expect_faults();
    for (int32_t left = count && one_in(12) ? between(1, 3) : 0; left > 0; left--) {
        const int32_t at = between(0, count - 1);
        store(&desc, at, wild(values[at]));
        expect_faults();
    }
    return made;
}

const int64_t *scattered(int64_t least, int64_t most) {
    enum {
        PERIOD = MOST_VALUES / 32
    };
    if (most < least)
        expect_faults();
    for (int32_t i = 0; i < PERIOD; i++)
        listed[i] = least + (most < least ? 0 : (int64_t)(noise() % (uint64_t)(most - least + 1)));
    for (int32_t i = PERIOD; i < MOST_VALUES; i += PERIOD)
        memcpy(&listed[i], listed, PERIOD * sizeof *listed);
    return listed;
}

const int64_t *ascending(int64_t count, int64_t last) {
    listed[0] = 0;
    for (int32_t i = 1; i < count && i < MOST_VALUES; i++)
        listed[i] = listed[i - 1] + between(0, (int32_t)(last - listed[i - 1]));
    return listed;
}

attn_tensor *leading_part(const attn_tensor *whole, int64_t channels) {
    if (!whole)
        return NULL;
    attn_tensor_desc desc = description(whole);
    if (desc.rank > 0 && channels < desc.shape[desc.rank - 1])
        desc.shape[desc.rank - 1] = channels;
    return handle_of(&desc);
}

attn_tensor *transposed(const attn_tensor *whole) {
    if (!whole)
        return NULL;
    const attn_tensor_desc given = description(whole);
    attn_tensor_desc desc = given;
    for (int32_t axis = 1; axis <= 2 && desc.rank > 2; axis++) {
        desc.shape[axis] = given.shape[3 - axis];
        desc.strides[axis] = given.strides[3 - axis];
    }
    return handle_of(&desc);
}

attn_tensor *scratch(uint64_t bytes) {
    bytes -= bytes && twist();
    /* No kernel runs on the fake GPU, so its scratch need only lie apart from all else. */
    const uint64_t address = memory.device == ATTN_DEVICE_CPU
                                 ? (uintptr_t)memset(new_block(bytes).start, 0xFF, bytes)
                                 : (uint64_t)1 << 56;
    return handle_of(&(attn_tensor_desc){.struct_size = sizeof(attn_tensor_desc),
                                         .dtype = ATTN_U8,
                                         .device = memory.device,
                                         .rank = 1,
                                         .address = address,
                                         .shape = {(int64_t)bytes}});
}

bool is_ggml(attn_dtype dtype) {
    return dtype == ATTN_Q8_0 || dtype == ATTN_Q4_0;
}

attn_dtype index_dtype(void) {
    return one_in(2) ? ATTN_I64 : ATTN_I32;
}

attn_dtype float_dtype(void) {
    return (attn_dtype)between(ATTN_F32, ATTN_BF16);
}

attn_dtype cache_dtype(void) {
    static const attn_dtype types[] = {CACHE_TYPE_LIST};
    return types[between(0, sizeof types / sizeof *types - 1)];
}
