/* One call of an operator, in each of the forms that every operator must take:
 *
 *     struct call *call = call_new(form);
 *     const struct array *x = operand(call, "norm.x", INPUT, dtype, shape);   then fill it
 *     RUN(call, attn_rms_norm, &norm);
 *     expect_rounded(...);
 */
#pragma once

#include "support/arrays.h"

enum form {
    FORM_PACKED,
    FORM_GAPS,     /* rows are aligned and apart, and lists are strided */
    FORM_SHIFTED,  /* every tensor starts one element past a 16-byte boundary */
    FORM_FAR,      /* a first axis of 2 to 17 entries reaches past 2^32 bytes */
    FORM_CAPTURED, /* recorded in a graph before any data is on the device */
    FORM_COUNT
};

/* Runs a test with _i as each form. The first three are sanitized. */
void suite_add_forms(Suite *suite, const TTest *test);

/* Comes first in such a test, and skips it if the target has no graphs or no room. */
bool form_is_possible(enum form form);

struct call;

/* Releases the call before it in this test, with all that has been made since. */
struct call *call_new(enum form form);

enum {
    INPUT = 0,
    OUTPUT = 1,
    ANY_STRIDES = 2 /* its last axis need not be packed */
};

/* It starts as noise, or as poison if it holds integers. `role` is of the flags above. */
const struct array *operand(struct call *call, const char *name, uint32_t role, attn_dtype dtype,
                            struct axes shape);

/* An input list: i64 with FORM_GAPS or where a value needs it, and i32 otherwise. */
const struct array *operand_list(struct call *call, const char *name, int count,
                                 const int64_t *values);

/* NULL for NULL. */
const attn_tensor *tensor_of(const struct array *array);

/* Uploads the operands, calls, and downloads them. It reports any change to an input, or to what
 * lies around an output's elements. */
#define RUN(call, function, ...)                                                                   \
    (CALL(function, harness.ctx, __VA_ARGS__, call_begin(call)), call_end(call))
attn_stream call_begin(struct call *call);
void call_end(struct call *call);

/* An operand as it was before the latest RUN. */
const struct array *before(const struct call *call, const struct array *array);

/* Expects the element at `at` to be a number within `slack` of `want`, rounded once. Only the first
 * few failures of a test are reported. */
void expect_rounded(const struct array *array, const char *at, double want, double slack);

/* Expects ATTN_INVALID_ARGUMENT, with a message that starts with the argument's name. */
#define EXPECT_REFUSED(argument, function, ...)                                                    \
    expect_refusal(function(harness.ctx, __VA_ARGS__, harness.stream, &call_error), argument)
void expect_refusal(attn_status status, const char *argument);

/* The same for a copy of the struct `good` with one field changed. It is the last argument. */
#define EXPECT_FIELD_REFUSED(good, field, value, ...)                                              \
    do {                                                                                           \
        __typeof__(good) changed = (good);                                                         \
        changed.field = (value);                                                                   \
        EXPECT_REFUSED(#good "." #field, __VA_ARGS__, &changed);                                   \
    } while (0)

/* Tensors for such calls: packed, and with the strides given. */
#define TENSOR(dtype, ...) array_new(dtype, AXES(__VA_ARGS__)).tensor
#define STRIDED(dtype, shape, strides) array_strided(dtype, shape, strides, 0).tensor

enum {
    FLOAT_TYPES = 3
};
extern const attn_dtype float_types[FLOAT_TYPES];
