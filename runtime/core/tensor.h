/* A tensor handle, and the check of one against what a call needs. */
#pragma once

#include <stdbool.h>

#include "attn.h"
#include "contract/formats/table.h"

/* The offset of every element fits int64_t. */
struct attn_tensor {
    attn_tensor_desc desc; /* with its strides spelled out */
    /* Strides in bytes. They are 0 on an axis of one element, and on all axes if it is empty. */
    int64_t steps[ATTN_MAX_RANK];
    int64_t elements;
    int64_t reach;          /* in bytes, from its address to the end of its last element */
    int64_t channel_stride; /* of the last axis, in elements; 1 if that axis has one element */
    bool overlaps_itself;
    attn_ctx *owner; /* the context that allocated its memory, or NULL if it borrows */
};

/* Checks a description and makes a borrowing tensor of it. */
attn_status tensor_init(attn_tensor *tensor, const attn_tensor_desc *desc, attn_error *error);

/* The same for a description without memory, whose address the caller then sets. */
attn_status tensor_init_shape(attn_tensor *tensor, const attn_tensor_desc *desc, attn_error *error);

/* The address of the first element. Even for an empty tensor it is not NULL, since in a view NULL
 * means that no tensor was given, and C allows no offset from NULL. */
static inline char *tensor_base(const attn_tensor *tensor) {
    const uintptr_t unmapped = 256;
    return (char *)(tensor->elements ? (uintptr_t)tensor->desc.address : unmapped);
}

bool tensor_is_packed(const attn_tensor *tensor);

/* Sets of element types. */
#define DTYPE_BIT(dtype) (1U << (dtype))
#define OR_FORMAT(format, ...) | DTYPE_BIT(format)
#define OR_FLOAT_CODE(format, name, bits, code, ...)                                               \
    | ((code) == CODE_FLOAT ? DTYPE_BIT(format) : 0)
enum {
    FLOAT_DTYPES = 0 FLOAT_FORMATS(OR_FORMAT, ),
    QUERY_DTYPES = 0 FORMATS(OR_FLOAT_CODE, ),
    CACHE_DTYPES = 0 FORMATS(OR_FORMAT, ) GROUPED_FORMATS(OR_FORMAT, ),
    GROUP_SCALE_DTYPES = FLOAT_DTYPES | DTYPE_BIT(ATTN_E4M3) | DTYPE_BIT(ATTN_E8M0),
    INDEX_DTYPES = DTYPE_BIT(ATTN_I32) | DTYPE_BIT(ATTN_I64),
    ALL_DTYPES = CACHE_DTYPES | GROUP_SCALE_DTYPES | INDEX_DTYPES | DTYPE_BIT(ATTN_U8)
};
#undef OR_FORMAT
#undef OR_FLOAT_CODE

/* Refuses a type that is not in the set `dtypes`. */
attn_status check_dtype(const char *name, attn_dtype dtype, uint32_t dtypes, attn_error *error);

enum {
    TENSOR_OPTIONAL = 1, /* it may be NULL */
    TENSOR_OUTPUT = 2,   /* its elements must not share memory */
    TENSOR_CHANNELS = 4  /* its last axis must be packed */
};

enum {
    ANY_EXTENT = -1,     /* that fits int32_t */
    ANY_LONG_EXTENT = -2 /* that fits int64_t */
};

struct tensor_rule {
    uint32_t flags; /* TENSOR_* */
    uint32_t dtypes;
    int32_t rank;
    int32_t shape[4];
};

/* Checks that a tensor is on the context's device and follows the rule. */
attn_status tensor_check(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                         const struct tensor_rule *rule, attn_error *error);

/* Checks only the device, of a tensor that is not NULL. */
attn_status tensor_check_device(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                                attn_error *error);
