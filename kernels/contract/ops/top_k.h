/* attn_top_k, and the selection that attn_index shares with it. A row's k-th highest score is found
 * by a radix select on ranks, and then the row is read once more in order to list the chosen. */
#pragma once

#include "contract/fault.h"
#include "contract/formats/element.h"
#include "contract/operators.h"

enum {
    RADIX_BITS = 11, /* of a rank, that one pass decides */
    RADIX_BINS = 1 << RADIX_BITS,
    RADIX_PASSES = 3,
    SELECT_LANE_SCORES = 32, /* that a thread holds in registers */
    SELECT_WARP_SCORES = SELECT_LANE_SCORES * WARP_THREADS,
    SELECT_MOST_THREADS = 1024,
    SELECT_MOST_BLOCKS = 8 /* in a cluster that shares a list */
};

#define CANONICAL_NAN 0x7FFFFFFFU

/* Maps the bits of a score to an unsigned number of the same order. -0 must have become 0, and a
 * NaN must have become CANONICAL_NAN, whose rank wraps around to 0, below that of -inf. */
HOST_DEVICE uint32_t rank_of_bits(uint32_t bits) {
    return (bits ^ ((uint32_t)((int32_t)bits >> 31) | F32_SIGN)) + 1;
}

/* The bits of a rank below the digit of a pass.  */
HOST_DEVICE int32_t digit_shift(int32_t pass) {
    return max32(0, 32 - RADIX_BITS * (pass + 1));
}

/* The scores among which one list is chosen. */
struct candidates {
    const char *scores; /* packed */
    attn_dtype dtype;
    int32_t count;
    bool forces_last; /* the last is chosen whatever its score */
};

/* [rows, columns], with any strides. */
struct matrix_view {
    char *base;
    int64_t row_stride;
    int64_t column_stride;
    int32_t rows;
    int32_t columns;
    attn_dtype dtype;
};

HOST_DEVICE char *matrix_at(const struct matrix_view *view, int32_t row, int32_t column) {
    return view->base + row * view->row_stride + column * view->column_stride;
}

struct top_k_params {
    struct matrix_view scores, indices, values, pages;
    struct index_view starts, ends, lengths, offsets, page_rows;
    struct radix page_size;
    int32_t workers;
    uint64_t *fault;
};

struct top_k_row {
    struct candidates candidates;
    int32_t number;
    int64_t first_index; /* that of the first candidate */
    int64_t page_row;
};

/* A row's entry of an optional list, saturated so that a sum of three cannot overflow. */
HOST_DEVICE int64_t row_entry(const struct index_view *list, int32_t row, int64_t absent) {
    const int64_t limit = (int64_t)1 << 61;
    return list->dtype ? max64(-limit, min64(index_load(list, row), limit)) : absent;
}

HOST_DEVICE struct top_k_row top_k_row_of(const struct top_k_params *params, int32_t number) {
    const int32_t columns = params->scores.columns;
    const int64_t start = row_entry(&params->starts, number, 0);
    const int64_t end = params->lengths.dtype ? start + row_entry(&params->lengths, number, 0)
                                              : row_entry(&params->ends, number, columns);
    const int32_t first = (int32_t)max64(0, min64(start, columns));
    const int32_t count = (int32_t)max64(0, min64(end, columns) - first);
    const struct top_k_row row = {
        {matrix_at(&params->scores, number, first), params->scores.dtype, count, false},
        number,
        first - start + row_entry(&params->offsets, number, 0),
        row_entry(&params->page_rows, number, number)};
    return row;
}

HOST_DEVICE int64_t top_k_slot(const struct top_k_params *params, const struct top_k_row *row,
                               int64_t index) {
    const struct matrix_view *pages = &params->pages;
    if (row->page_row >= 0 && row->page_row < pages->rows && index >= 0 && index <= INT32_MAX) {
        const struct coordinates at = coordinates_of((int32_t)index, params->page_size);
        const int32_t page =
            at.outer < pages->columns
                ? *(const int32_t *)matrix_at(pages, (int32_t)row->page_row, at.outer)
                : -1;
        if (page >= 0)
            return (int64_t)page * params->page_size.length + at.inner;
    }
    fault_report(params->fault, CAUSE_RANKING_PAGES, row->number, index);
    return -1;
}

/* Writes a candidate, or padding for -1, at `place` of the row's list. */
HOST_DEVICE void top_k_store(const struct top_k_params *params, const struct top_k_row *row,
                             int32_t place, int32_t candidate) {
    int64_t index = candidate < 0 ? -1 : row->first_index + candidate;
    if (candidate >= 0 && params->pages.dtype)
        index = top_k_slot(params, row, index);
    const struct index_view list = {matrix_at(&params->indices, row->number, place), 0, 1,
                                    params->indices.dtype};
    index_store(&list, 0, index);
    const attn_dtype dtype = params->values.dtype;
    if (dtype)
        float_store(matrix_at(&params->values, row->number, place), dtype, 0,
                    candidate < 0 ? f32_from_bits(0xFF800000)
                                  : float_load(row->candidates.scores, dtype, candidate));
}
