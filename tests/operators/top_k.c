/* attn_top_k. */
#include <math.h>
#include <string.h>

#include "operators/index_reference.h"
#include "support/suites.h"

enum pattern {
    NOISE,
    FEW_VALUES, /* among them NaN, both infinities and both zeros */
    ALL_EQUAL,
    LAST_BITS, /* scores that differ in their lowest bits alone */
    MOSTLY_NAN,
    ASCENDING,
    PATTERNS
};

static double score_of(enum pattern pattern, int column, uint64_t *random) {
    static const double few[] = {NAN, -NAN, -INFINITY, -1, -0.0, 0.0, 1e-7, 2, INFINITY};
    switch (pattern) {
    case FEW_VALUES:
        return RANDOM_ITEM(random, few);
    case ALL_EQUAL:
        return -3;
    case LAST_BITS:
        return -1 - random_below(random, 3000) * 0x1p-23;
    case MOSTLY_NAN:
        return random_below(random, 50) ? NAN : -INFINITY;
    default:
        return column;
    }
}

/* A call's tensors. Row r of the scores has pattern r mod PATTERNS. */
struct selection {
    struct call *call;
    const struct array *scores, *starts, *ends, *lengths, *offsets, *pages, *page_rows;
    const struct array *indices, *values;
    int page_size;
};

static struct selection selection_new(enum form form, attn_dtype dtype, int rows, int columns,
                                      int k) {
    set_subject("top %d of %s %dx%d", k, attn_dtype_name(dtype), rows, columns);
    struct selection made = {call_new(form)};
    made.scores = operand(made.call, "scores", INPUT, dtype, AXES(rows, columns));
    made.indices = operand(made.call, "indices", OUTPUT | ANY_STRIDES, k % 2 ? ATTN_I64 : ATTN_I32,
                           AXES(rows, k));
    made.values = operand(made.call, "values", OUTPUT | ANY_STRIDES, dtype, AXES(rows, k));
    uint64_t random = harness.seed;
    for (int row = 0; row < rows; row++) {
        for (int column = 0; row % PATTERNS != NOISE && column < columns; column++)
            PUT(score_of(row % PATTERNS, column, &random), made.scores, row, column);
        for (int place = 0; place < k; place++)
            PUT(-2, made.indices, row, place);
    }
    return made;
}

static double slot_of(const struct selection *made, int row, double index) {
    const double list = made->page_rows ? GET(made->page_rows, row) : row;
    const int size = MAX(1, made->page_size);
    const double entry = floor(index / size);
    if (list < 0 || list >= (double)made->pages->shape.at[0] || entry < 0 ||
        entry >= (double)made->pages->shape.at[1])
        return -1;
    const double page = GET(made->pages, (int)list, (int)entry);
    return page < 0 ? -1 : page * size + fmod(index, size);
}

static void expect_row(const struct selection *made, int row) {
    const double columns = (double)made->scores->shape.at[1];
    const int k = (int)made->indices->shape.at[1];
    const double start = made->starts ? GET(made->starts, row) : 0;
    double end = made->ends ? GET(made->ends, row) : columns;
    end = made->lengths ? start + GET(made->lengths, row) : end;
    const int first = (int)fmin(fmax(start, 0), columns);
    const int count = (int)fmax(fmin(end, columns) - first, 0);
    double *scores = scope_alloc((count + 1) * sizeof *scores);
    numbers_load(made->scores->dtype, AT(made->scores, row, first), count, scores);
    const int *chosen = reference_top_k(scores, count, k, false);
    for (int place = 0; place < k; place++) {
        const bool found = chosen[place] >= 0;
        double want = first + chosen[place] - start + (made->offsets ? GET(made->offsets, row) : 0);
        want = made->pages ? slot_of(made, row, want) : want;
        want = found ? want : -1;
        if (GET(made->indices, row, place) != want)
            give_up("row %d: place %d has %.0f, want %.0f", row, place,
                    GET(made->indices, row, place), want);
        if (made->values)
            expect_rounded(made->values, AT(made->values, row, place),
                           found ? scores[chosen[place]] : -INFINITY, 0);
    }
}

static void check_selection(const struct selection *made) {
    const attn_top_k_args ranking = {
        sizeof ranking,           made->page_size,        made->scores->tensor,
        tensor_of(made->starts),  tensor_of(made->ends),  tensor_of(made->lengths),
        tensor_of(made->offsets), tensor_of(made->pages), tensor_of(made->page_rows),
        made->indices->tensor,    tensor_of(made->values)};
    RUN(made->call, attn_top_k, &ranking);
    for (int row = 0; row < made->scores->shape.at[0]; row++)
        expect_row(made, row);
}

static void check_rows(enum form form, attn_dtype dtype, int rows, int columns, int k) {
    const struct selection made = selection_new(form, dtype, rows, columns, k);
    check_selection(&made);
    CALL(attn_ctx_status, harness.ctx);
}

#define ROW_LIST(made, field, ...)                                                                 \
    ((made).field = operand_list((made).call, #field, COUNT(((int64_t[]){__VA_ARGS__})),           \
                                 (int64_t[]){__VA_ARGS__}))

START_TEST(short_rows) {
    static const int shapes[][2] = {{1, 1}, {5, 8}, {33, 32}, {257, 1}, {1500, 301}};
    if (!form_is_possible(_i))
        return;
    for (int i = 0; i < COUNT(shapes); i++)
        check_rows(_i, float_types[(i + _i) % FLOAT_TYPES], PATTERNS, shapes[i][0], shapes[i][1]);
}

/* Rows that one block holds, that a cluster shares, and that must be read again in each pass. */
START_TEST(long_rows) {
    static const int shapes[][3] = {{6, 2049, 2048},  {6, 16400, 2048}, {6, 70001, 5000},
                                    {2, 300000, 512}, {140, 1030, 64},  {70, 33000, 2048}};
    const int *shape = shapes[_i % COUNT(shapes)];
    check_rows(FORM_PACKED, _i < COUNT(shapes) ? ATTN_F32 : float_types[1 + _i % 2], shape[0],
               shape[1], shape[2]);
}

/* So many rows that no cluster shares one, and so long that warps sift their candidates. */
START_TEST(sifted_rows) {
    check_rows(FORM_PACKED, float_types[_i], 72, 40000 + 9001 * _i, 700 + 600 * _i);
}

START_TEST(rows_in_clusters) {
    check_rows(FORM_PACKED, ATTN_F32, 4, 17000, 100);
}

START_TEST(ranges) {
    struct selection made = selection_new(_i, ATTN_F32, 8, 20000, 40);
    ROW_LIST(made, starts, 7, 0, 1001, -5, 19990, 20001, 50, -(1L << 40));
    if (_i == FORM_GAPS)
        ROW_LIST(made, lengths, 19000, 40, 41, 900, 1L << 40, 5, -3, (1L << 40) + 100);
    else
        ROW_LIST(made, ends, 19007, 40, 1042, 895, 1L << 40, 20006, 47, 100);
    ROW_LIST(made, offsets, 0, 100, -1, 5, 1 << 30, 0, 0, -(1L << 40));
    made.values = _i == FORM_SHIFTED ? NULL : made.values;
    check_selection(&made);
    CALL(attn_ctx_status, harness.ctx);
}

static struct selection paged_selection(enum form form, int page_size) {
    struct selection made = selection_new(form, ATTN_BF16, 3, 300, 70);
    const int entries = 320 / MAX(1, page_size);
    made.page_size = page_size;
    made.pages = operand(made.call, "pages", ANY_STRIDES, ATTN_I32, AXES(3, entries));
    uint64_t random = harness.seed;
    for (int i = 0; i < 3 * entries; i++)
        PUT(random_below(&random, 100000), made.pages, i / entries, i % entries);
    ROW_LIST(made, lengths, 300, 50, 200);
    return made;
}

START_TEST(slots_through_pages) {
    if (!form_is_possible(_i))
        return;
    struct selection made = paged_selection(_i, _i % 2 ? 5 : 0);
    if (_i % 2) {
        ROW_LIST(made, page_rows, 2, 2, 0);
        ROW_LIST(made, starts, 0, 10, 30);
        ROW_LIST(made, offsets, 20, 0, 5);
    }
    check_selection(&made);
    CALL(attn_ctx_status, harness.ctx);
}

START_TEST(bad_pages) {
    static const int64_t bad[][2] = {{3, 0},   {-1, 0}, {1L << 32, 0},
                                     {1, 300}, {1, -1}, {1, 1L << 32}};
    for (int i = 0; i <= COUNT(bad); i++) {
        struct selection made = paged_selection(FORM_PACKED, 16);
        if (i < COUNT(bad)) {
            ROW_LIST(made, page_rows, 0, bad[i][0], 2);
            ROW_LIST(made, offsets, 0, bad[i][1], 0);
        } else {
            PUT(-1, made.pages, 1, 2);
        }
        check_selection(&made);
        expect_fault(NULL, ATTN_FAULT_TABLE, 1, ANY, "ranking.pages");
    }
}

START_TEST(nothing_to_select) {
    check_rows(FORM_PACKED, ATTN_F32, 0, 10, 4);
    check_rows(FORM_PACKED, ATTN_F32, 2, 0, 4);
    check_rows(FORM_PACKED, ATTN_F32, 2, 10, 0);
}

START_TEST(bad_calls) {
    attn_top_k_args ranking = {sizeof ranking, .scores = TENSOR(ATTN_F32, 2, 9),
                               .ends = TENSOR(ATTN_I32, 2), .indices = TENSOR(ATTN_I32, 2, 9)};
    EXPECT_REFUSED("ranking", attn_top_k, NULL);
#define REFUSED(field, value) EXPECT_FIELD_REFUSED(ranking, field, value, attn_top_k)
    REFUSED(scores, NULL);
    REFUSED(scores, TENSOR(ATTN_E4M3, 2, 9));
    REFUSED(scores, STRIDED(ATTN_F32, AXES(2, 9), AXES(1, 2)));
    REFUSED(starts, TENSOR(ATTN_I32, 3));
    REFUSED(lengths, TENSOR(ATTN_I32, 2));
    REFUSED(offsets, TENSOR(ATTN_F32, 2));
    REFUSED(pages, TENSOR(ATTN_I64, 2, 9));
    REFUSED(page_rows, TENSOR(ATTN_I32, 2));
    REFUSED(page_size, 16);
    REFUSED(indices, NULL);
    REFUSED(indices, TENSOR(ATTN_I32, 3, 9));
    REFUSED(values, TENSOR(ATTN_F16, 2, 9));
    REFUSED(values, ranking.scores);
#undef REFUSED
}

Suite *top_k_suite(void) {
    Suite *suite = suite_create("top_k");
    suite_add_forms(suite, short_rows);
    suite_add(suite, long_rows, 11);
    suite_add(suite, sifted_rows, FLOAT_TYPES);
    suite_add_sanitized(suite, rows_in_clusters, 1);
    suite_add_range(suite, ranges, FORM_PACKED, FORM_FAR, SANITIZED_BUT_FOR_RACES);
    suite_add_forms(suite, slots_through_pages);
    suite_add_sanitized(suite, bad_pages, 1);
    suite_add(suite, nothing_to_select, 1);
    suite_add(suite, bad_calls, 1);
    return suite;
}
