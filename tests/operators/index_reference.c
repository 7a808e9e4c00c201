#include "operators/index_reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

enum {
    MAX_REPORTS = 5
};

/* ---- Selection ---- */

struct entry {
    double score;
    int place;
};

static int by_place(const void *a, const void *b) {
    return ((const struct entry *)a)->place - ((const struct entry *)b)->place;
}

static int by_preference(const void *a, const void *b) {
    const double x = ((const struct entry *)a)->score;
    const double y = ((const struct entry *)b)->score;
    if (!isnan(x) != !isnan(y))
        return isnan(x) ? 1 : -1;
    if (x < y || x > y)
        return x < y ? 1 : -1;
    return by_place(a, b);
}

int *reference_top_k(const double *scores, int count, int k, bool forces_last) {
    struct entry *entries = scope_alloc((count + 1) * sizeof *entries);
    for (int i = 0; i < count; i++)
        entries[i] = (struct entry){scores[i], i};
    const int taken = MIN(k, count);
    const int forced = forces_last && taken > 0;
    qsort(entries, count - forced, sizeof *entries, by_preference);
    if (forced)
        entries[taken - 1] = entries[count - 1];
    qsort(entries, taken, sizeof *entries, by_place);
    int *chosen = scope_alloc((k + 1) * sizeof *chosen);
    for (int i = 0; i < k; i++)
        chosen[i] = i < taken ? entries[i].place : -1;
    return chosen;
}

/* ---- Scores ---- */

/* A number, and the sum of the magnitudes of its terms. */
struct sum {
    double value;
    double magnitude;
};

/* The error allowed for each unit of magnitude. fp8 tensor cores keep about 13 bits of a sum. */
static double precision_of(const struct index_case *spec) {
    if (spec->integers)
        return 0;
    const bool in_fp8 = spec->q_dtype == ATTN_E4M3 && index_k_dtype(spec) == ATTN_E4M3 &&
                        harness.target.arch == ATTN_ARCH_SM90;
    return in_fp8 ? 0x1p-11 : 0x1p-19;
}

/* All of a request's keys, scaled. Those on a bad page are NaN. */
static const double *keys_of(const struct index_problem *problem, int request) {
    const struct index_case *spec = &problem->spec;
    const int length = spec->requests[request].kv_len;
    double *keys = scope_alloc(((size_t)length * spec->dim + 1) * sizeof *keys);
    for (int number = 0; number < length; number++) {
        double *key = keys + (size_t)number * spec->dim;
        const int slot = index_slot(problem, request, number);
        double scale = slot < 0 ? NAN : problem->k_scale;
        if (slot >= 0 && spec->scales)
            scale *= number_load(spec->scales, index_slot_at(problem, problem->k_scales, slot));
        numbers_load(problem->k->dtype, index_slot_at(problem, problem->k, MAX(slot, 0)), spec->dim,
                     key);
        for (int i = 0; i < spec->dim; i++)
            key[i] *= scale;
    }
    return keys;
}

static struct sum product_of(const double *q, const double *key, int dim) {
    struct sum sum = {0, 0};
    for (int i = 0; i < dim; i++) {
        sum.value += q[i] * key[i];
        sum.magnitude += fabs(q[i] * key[i]);
    }
    return sum;
}

struct query {
    const struct index_case *spec;
    const double *keys;
    double *q; /* [heads, dim] */
    double *weights;
    struct index_range seen;
};

static struct sum key_score(const struct query *query, int key) {
    const size_t dim = query->spec->dim;
    struct sum score = {0, 0};
    for (int head = 0; head < query->spec->heads; head++) {
        const struct sum product =
            product_of(query->q + head * dim, query->keys + key * dim, (int)dim);
        score.value += query->weights[head] * (product.value < 0 ? 0 : product.value);
        score.magnitude += fabs(query->weights[head]) * product.magnitude;
    }
    return score;
}

static struct sum block_score(const struct query *query, int head, int block) {
    const size_t dim = query->spec->dim;
    const int size = query->spec->block_size;
    struct sum score = {NAN, 0};
    for (int key = MAX(block * size, query->seen.lo); key < MIN((block + 1) * size, query->seen.hi);
         key++) {
        const struct sum product =
            product_of(query->q + head * dim, query->keys + key * dim, (int)dim);
        score.value = fmax(score.value, product.value);
        score.magnitude = fmax(score.magnitude, product.magnitude);
    }
    return score;
}

/* ---- Verdicts ---- */

static void expect_unwritten(const struct index_problem *problem, int row, int list, int first,
                             int end) {
    for (int column = first; column < end && harness.failures < MAX_REPORTS; column++)
        EXPECT(GET(problem->scores, row, list, column) == UNWRITTEN_SCORE,
               "row %d: the score of column %d was written", row, column);
}

static void expect_list(const struct index_problem *problem, const struct query *query, int request,
                        int row, int list) {
    const struct index_case *spec = &problem->spec;
    const int size = MAX(1, spec->block_size);
    const int first = query->seen.lo / size;
    const int count = query->seen.hi ? (query->seen.hi - 1) / size + 1 - first : 0;
    double *scores = scope_alloc((count + 1) * sizeof *scores);
    for (int i = 0; i < count; i++) {
        const struct sum want =
            spec->block_size ? block_score(query, list, first + i) : key_score(query, first + i);
        expect_rounded(problem->scores, AT(problem->scores, row, list, first + i), want.value,
                       precision_of(spec) * want.magnitude);
        scores[i] = GET(problem->scores, row, list, first + i);
    }
    expect_unwritten(problem, row, list, 0, first);
    expect_unwritten(problem, row, list, first + count, (int)problem->scores->shape.at[2]);

    const int *chosen = reference_top_k(scores, count, spec->k, spec->block_size > 0);
    for (int place = 0; place < spec->k && harness.failures < MAX_REPORTS; place++) {
        int want = chosen[place] < 0 ? -1 : first + chosen[place];
        if (want >= 0 && (spec->flags & ATTN_INDEX_SLOTS))
            want = index_slot(problem, request, want);
        const int got = (int)GET(problem->selected, row, list, place);
        EXPECT(got == want, "row %d, list %d: place %d has %d, want %d", row, list, place, got,
               want);
    }
}

void expect_indexed(const struct index_problem *problem, int request) {
    const struct index_case *spec = &problem->spec;
    const int mark = scope_mark();
    struct query query = {spec, keys_of(problem, request),
                          scope_alloc(sizeof(double) * spec->heads * spec->dim),
                          scope_alloc(sizeof(double) * spec->heads)};
    for (int row = problem->first_rows[request]; row < problem->first_rows[request + 1]; row++) {
        const int row_mark = scope_mark();
        for (int head = 0; head < spec->heads; head++) {
            numbers_load(spec->q_dtype, AT(problem->q, row, head), spec->dim,
                         query.q + (size_t)head * spec->dim);
            query.weights[head] = problem->weights ? GET(problem->weights, row, head) : 1;
        }
        query.seen = index_seen(problem, request, row);
        for (int list = 0; list < problem->lists; list++)
            expect_list(problem, &query, request, row, list);
        scope_release(row_mark);
    }
    scope_release(mark);
}

void expect_nothing_indexed(const struct index_problem *problem, int first, int end) {
    for (int row = first; row < end; row++) {
        for (int list = 0; list < problem->lists; list++) {
            expect_unwritten(problem, row, list, 0, (int)problem->scores->shape.at[2]);
            for (int place = 0; place < problem->spec.k && harness.failures < MAX_REPORTS; place++)
                EXPECT(GET(problem->selected, row, list, place) == -1,
                       "row %d selects something at place %d", row, place);
        }
    }
}
