/* The tensors and structs of one input. Each has a block of memory of just its size, so that a
 * sanitizer sees any access past it. A twist makes one unfit for its call, but never a lie. */
#pragma once

#include "attn.h"
#include "input.h"

enum {
    LAST_DTYPE = ATTN_Q4_0,
    MOST_VALUES = 4096 /* that are chosen for a tensor of integers; the rest are 0 */
};

/* On CUDA the driver must be one that runs no kernel: there, tensors may be of any size. */
void memory_open(attn_device device);
void memory_close(void);

enum tensor_kind {
    KIND_ROWS,     /* the last axis has stride 1 */
    KIND_GRID,     /* any strides */
    KIND_FRACTIONS /* any strides, and values from 0 to 1 */
};

/* It may be NULL after a twist, or if it would be too large. */
attn_tensor *tensor(enum tensor_kind kind, attn_dtype dtype, int32_t rank, const int64_t *shape);
#define SHAPE(...) COUNT(__VA_ARGS__), ((int64_t[]){__VA_ARGS__})
#define ROWS(dtype, ...) tensor(KIND_ROWS, dtype, SHAPE(__VA_ARGS__))
#define GRID(dtype, ...) tensor(KIND_GRID, dtype, SHAPE(__VA_ARGS__))
#define FRACTIONS(...) tensor(KIND_FRACTIONS, ATTN_F32, SHAPE(__VA_ARGS__))

/* Holds `values`, of which there are MOST_VALUES, in row-major order. At times some are wild. */
attn_tensor *integers(const int64_t *values, attn_dtype dtype, int32_t rank, const int64_t *shape);
#define LIST(values, ...) integers(values, index_dtype(), SHAPE(__VA_ARGS__))

/* Values for it, which last until the next call of either. */
const int64_t *scattered(int64_t least, int64_t most);
const int64_t *ascending(int64_t count, int64_t last); /* from 0 */

/* Views of a tensor, which may be NULL. */
attn_tensor *leading_part(const attn_tensor *whole, int64_t channels); /* of each row */
attn_tensor *transposed(const attn_tensor *whole);                     /* in axes 1 and 2 */

/* `bytes` of memory on a 16-byte boundary, all 0xFF. */
attn_tensor *scratch(uint64_t bytes);

attn_dtype index_dtype(void);
attn_dtype float_dtype(void);
attn_dtype cache_dtype(void); /* of a cache that is not grouped */
bool is_ggml(attn_dtype dtype);

/* A copy of a struct, with its struct_size. After a twist it is of another size, or NULL. */
void *sized(const void *value, size_t size);
#define SIZED(type, ...) ((type *)sized(&(type){.struct_size = 0, __VA_ARGS__}, sizeof(type)))
#define COPY(value) sized(&(value), sizeof(value))
