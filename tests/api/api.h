/* What the suites of this folder share. They test the API's own rules, on the CPU. */
#pragma once

#include <check.h>
#include <stdbool.h>

#include "attn.h"
#include "heap.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* The error that the calls under test fill. */
extern attn_error error;

/* Says what is wrong with the outcome of a call, or returns NULL. `argument` is what the message
 * must start with, before a colon. */
const char *judge(attn_status status, attn_status wanted, const char *argument);

#define EXPECT(wanted, argument, call) ck_assert_pstr_eq(judge(call, wanted, argument), NULL)
#define OK(call) EXPECT(ATTN_OK, NULL, call)
#define INVALID(argument, call) EXPECT(ATTN_INVALID_ARGUMENT, argument, call)
#define UNSUPPORTED(argument, call) EXPECT(ATTN_UNSUPPORTED, argument, call)

/* A causal f32 layer: 4 query and 2 KV heads of 8 channels, pages of 4, 3 requests, 6 tokens. */
attn_config small_config(void);

/* A packed tensor on the CPU, with no address. */
attn_tensor_desc describe(attn_dtype dtype, int32_t rank, const int64_t *shape);
#define DESC(dtype, ...)                                                                           \
    describe(dtype, COUNT(((int64_t[]){__VA_ARGS__})), (int64_t[]){__VA_ARGS__})

/* Gives the description 4 KB of zeros, at `offset` bytes from a 16-byte boundary. The tensor lasts
 * until free_tensors. */
attn_tensor *zeros_at(attn_tensor_desc desc, int offset);
#define ZEROS(...) zeros_at(DESC(__VA_ARGS__), 0)
void free_tensors(void);

void *data_of(const attn_tensor *tensor);

Suite *structs_suite(void);
Suite *tensors_suite(void);
Suite *queries_suite(void);
Suite *arguments_suite(void);
Suite *overlaps_suite(void);
Suite *handles_suite(void);
