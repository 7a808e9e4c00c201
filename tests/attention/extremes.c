/* Extreme numbers: zeros, huge caps, tiny and huge scales, very long sums, outliers and NaN. */
#include <float.h>
#include <math.h>

#include "support/suites.h"
#include "support/trial.h"

#define SMALL .q_heads = 4, .kv_heads = 2, .dim = 64
#define MLA .q_heads = 4, .dim = 576, .v_dim = 512, .pool = POOL_V_IN_K

static const struct problem literal_zeros[] = {
    {WHOLE "|" SPLIT, CAUSAL, .run_flags = ATTN_RUN_LITERAL_SCALE, SMALL},
    {WHOLE, CAUSAL | SINKS, .soft_cap = 5, .run_flags = ATTN_RUN_LITERAL_SCALE, MLA},
    {WHOLE "|" SPLIT, CAUSAL, .run_flags = ATTN_RUN_LITERAL_OUT_SCALE, SMALL},
    {WHOLE, CAUSAL, .scale = 0.2F, .out_scale = 3,
     .run_flags = ATTN_RUN_LITERAL_SCALE | ATTN_RUN_LITERAL_OUT_SCALE, SMALL},
};

static const struct problem huge_caps[] = {
    {WHOLE, CAUSAL, .soft_cap = 65, .scale = 1, SMALL},
    {WHOLE, CAUSAL, .soft_cap = 1e3F, SMALL},
    {WHOLE, CAUSAL, .soft_cap = 300, .scale = 2, SMALL},
    {WHOLE, CAUSAL, .soft_cap = 1e6F, .dtype = ATTN_BF16},
    {WHOLE, CAUSAL, .soft_cap = 1e9F, SMALL},
    {WHOLE, CAUSAL, .soft_cap = 1e9F, MLA},
    {WHOLE, CAUSAL, .soft_cap = FLT_MAX, SMALL},
};

/* Keys and values whose per-token scales take them outside f16's range. The softmax scale cancels
 * K's, so the scores are ordinary. */
#define SCALED(size)                                                                               \
    .token_scales = ATTN_F32, .token_scale = (size), .scale = 0.125F / (size), .out_dtype = ATTN_F32

static const struct problem scales_past_f16[] = {
    {WHOLE "|" SPLIT, CAUSAL, .k_dtype = ATTN_I8, SCALED(1e-6F), SMALL},
    {WHOLE "|" SPLIT, CAUSAL, .k_dtype = ATTN_I8, .zeros = ZEROS_APART, SCALED(1e7F), SMALL},
    {WHOLE, CAUSAL, .k_dtype = ATTN_U4X2, .zeros = ZEROS_APART, .rope = 64, SCALED(1e-7F), SMALL},
    {WHOLE, CAUSAL, .k_dtype = ATTN_E4M3, .v_dtype = ATTN_E5M2, SCALED(1e6F), SMALL},
    {WHOLE, CAUSAL, .k_dtype = ATTN_E4M3, .token_scales = ATTN_F32, .token_scale = 1e-6F,
     .scale = 1e6F / 16, .out_dtype = ATTN_F32, .q_heads = 2, .dim = 256},
    /* Scales that change much within a request, and from one stretch of a long sum to the next. */
    {"150:900 70:300 2:700", CAUSAL, .k_dtype = ATTN_I8, SCALED(1e7F), .scale_octaves = 30},
    {"150:900 70:300", CAUSAL, .k_dtype = ATTN_U4X2, .zeros = ZEROS_APART, SCALED(1e-6F),
     .scale_octaves = 12, .q_heads = 2, .dim = 256, .workers = 1},
    {"16:100000", INVARIANT, .k_dtype = ATTN_I8, SCALED(1e-6F), .scale_octaves = 6, .q_heads = 2,
     .dim = 32},
    {"9:900 1:40000", CAUSAL, .k_dtype = ATTN_I8, .token_scales = ATTN_F32, .token_scale = 1e7F,
     .scale = 1e-7F / 24, .out_dtype = ATTN_F32, .scale_octaves = 20, .q_heads = 2, .dim = 512,
     .workers = 1},
};

static double huge_queries(char tensor, int index) {
    return tensor == 'q' ? 1e30 / (1 + index) : NAN;
}

static double tiny_queries(char tensor, int index) {
    return tensor == 'q' ? 1e-30 / (1 + index) : NAN;
}

/* Kernels for an 8-bit cache may convert bf16 queries to f16. */
#define ON_CODES .dtype = ATTN_BF16, .k_dtype = ATTN_E4M3
static const struct problem queries_past_f16[] = {
    {WHOLE, CAUSAL, ON_CODES, .scale = 1e-31F, .fill = huge_queries},
    {WHOLE, CAUSAL, ON_CODES, .scale = 1e29F, .fill = tiny_queries},
    {"1:70 3:40", CAUSAL, ON_CODES, MLA, .scale = 4e-32F, .fill = huge_queries},
    {"1:70 3:40", CAUSAL, ON_CODES, MLA, .scale = 4e28F, .fill = tiny_queries},
};

/* ---- Long sums ---- */

/* Terms of one sign and size, whose rounding errors cannot cancel. */
static double even_terms(char tensor, int index) {
    if (tensor == 'k')
        return NAN;
    return tensor == 'q' ? 0 : 1 + (index * 37 % 64) / 1024.0;
}

/* Scores that rise to the middle key and then fall, so that a row's maximum differs from one
 * stretch to the next (see kernels/common/carry.cuh). */
static double hill(char tensor, int index) {
    if (tensor == 'v')
        return NAN;
    return tensor == 'q' ? 1 : 3 - fabs(index - 50000.0) / 12000;
}

/* Requests that stay in one item, since a plan of one worker never splits a request, and nor does
 * an invariant plan if the request has 16 queries or more. */
static const struct problem stretches[] = {
    {"16:98305 1:100 16:32769", INVARIANT | CAUSAL, .q_heads = 2, .dim = 64, .fill = hill},
    {"70:70000", CAUSAL | INVARIANT, .q_heads = 2, .dtype = ATTN_BF16, .window = 40000},
    {"16:140000", INVARIANT | CAUSAL, .q_heads = 1, .dim = 32, .fill = hill},
    {"16:140000", INVARIANT, .q_heads = 1, .dim = 32, .k_dtype = ATTN_I8, .token_scales = ATTN_F16,
     .zeros = ZEROS_APART},
    {"16:70000", INVARIANT | CAUSAL, .q_heads = 2, .dim = 64, .k_dtype = ATTN_E4M3},
    {"16:70000", INVARIANT | CAUSAL, .q_heads = 2, .dim = 144, .v_dim = 16, .fill = hill},
    {"16:70000", INVARIANT | CAUSAL, .q_heads = 2, .dim = 272, .v_dim = 16, .scale = 0.04F,
     .fill = hill},
};

static void check_long_sum(const struct problem *problem) {
    struct trial *trial = trial_open(problem);
    trial_load(trial, 0);
    trial_launch(trial, harness.stream);
    trial_fetch(trial);
    const int keys = trial->loaded->lengths[0].kv;
    double mean = 0;
    for (int key = 0; key < keys; key++)
        mean += even_terms('v', key) / keys;
    for (int token = 0; token < trial->loaded->tokens; token++) {
        const double got = GET(&trial->out, token, 0, 0);
        EXPECT(fabs(got - mean) <= tolerance_of(ATTN_F16) * mean, "out[%d] is %.7g, want %.7g",
               token, got, mean);
    }
}

START_TEST(a_million_keys_in_one_sum) {
    const struct problem problem = {_i ? "16:1048576" : "32:1048576",
                                    INVARIANT,
                                    .q_heads = 1,
                                    .dim = 16,
                                    .out_dtype = ATTN_F32,
                                    .page_size = 256,
                                    .fill = even_terms};
    const struct routes routes = problem_routes(&problem);
    for (int i = 0, mark = scope_mark(); i < routes.count; i++, scope_release(mark))
        check_long_sum(&routes.each[i]);
}

/* ---- Outliers ---- */

enum {
    OUTLIER_PITCH = 100, /* channels from one outlier channel to the next */
    OUTLIER_SIZE = 8
};

#define LONG_E4M3 .batches = "24:20000 1:20000", .k_dtype = ATTN_E4M3, .page_size = 64
/* The bound on an LSE assumes scores with fp32's bits. */
#define FP8_QUERIES .dtype = ATTN_E4M3, .options = NO_LSE

static const struct problem with_outliers[] = {
    {LONG_E4M3, FP8_QUERIES, .q_heads = 4, .dim = 128},
    {LONG_E4M3, FP8_QUERIES, .q_heads = 4, .dim = 256},
    {LONG_E4M3, FP8_QUERIES, MLA},
    {LONG_E4M3, .dtype = ATTN_BF16, MLA},
    {LONG_E4M3, .dtype = ATTN_F16, MLA},
};

/* The relative error that fp8 queries may reach on such data. */
static const double fp8_outlier_tolerance = 0.005;

static void enlarge_outliers(attn_dtype dtype, char *row, int channels) {
    for (int channel = 5; channel < channels; channel += OUTLIER_PITCH) {
        char *at = row + channel * number_size(dtype);
        number_store(dtype, at, OUTLIER_SIZE * number_load(dtype, at));
    }
}

/* A few channels of Q and K are far larger than the rest. That makes scores peaked, and costs a sum
 * with few bits, such as that of Hopper's fp8 MMA, the low bits of all other channels. */
START_TEST(a_long_context_with_outliers) {
    struct trial *trial = trial_open(&with_outliers[_i]);
    const struct problem *p = &trial->problem;
    trial->tolerance = p->dtype == ATTN_E4M3 ? fp8_outlier_tolerance : 0;
    trial_load(trial, 0);
    for (int row = 0; row < trial->loaded->tokens * p->q_heads; row++) {
        enlarge_outliers(p->dtype, trial->packed_q + row * row_size(p->dtype, p->dim), p->dim);
        enlarge_outliers(p->dtype, AT(&trial->q, row / p->q_heads, row % p->q_heads), p->dim);
    }
    ptrdiff_t row = 0;
    for (int r = 0; r < trial->loaded->requests; r++) {
        for (int key = 0; key < trial->reference[r].kv_len; key++, row++) {
            const int64_t slot = trial_slot(trial, r, key);
            enlarge_outliers(p->k_dtype,
                             AT(&trial->pool.k, slot / p->page_size, slot % p->page_size), p->dim);
            enlarge_outliers(p->k_dtype, trial->packed_k + row * p->dim, p->dim);
            if (p->pool == POOL_V_IN_K)
                enlarge_outliers(p->k_dtype, trial->packed_v + row * p->v_dim, p->v_dim);
        }
    }
    buffer_upload(trial->q.buffer);
    buffer_upload(trial->pool.k.buffer);
    trial_launch(trial, harness.stream);
    trial_verify(trial);
}

/* ---- NaN ---- */

/* A NaN in a request's key 5, or in its value, must reach every row that sees that key. */
static void check_nan(const struct problem *problem) {
    for (int values = 0; values < 2; values++) {
        struct trial *trial = trial_open(problem);
        const struct array *pool = values ? &trial->pool.v : &trial->pool.k;
        trial_load(trial, 0);
        for (int r = 0; r < trial->loaded->requests; r++) {
            const int64_t slot = trial_slot(trial, r, 5);
            PUT(r % 2 ? NAN : -NAN, pool, slot / 16, slot % 16, 0, r);
        }
        buffer_upload(pool->buffer);
        trial_launch(trial, harness.stream);
        trial_fetch(trial);
        for (int r = 0, token = 0; r < trial->loaded->requests; r++)
            for (int i = 0; i < trial->reference[r].q_len; i++, token++)
                EXPECT(isnan(GET(&trial->out, token, 0, r)), "a NaN in %s gave %g in token %d",
                       values ? "V" : "K", GET(&trial->out, token, 0, r), token);
    }
}

START_TEST(a_nan_in_an_fp8_cache) {
    static const int dims[] = {64, 128, 256, 512};
    problem_each_route(&(struct problem){"1:40 2:700 20:50 1:9", CAUSAL, .q_heads = 2,
                                         .dim = dims[_i / 4], .soft_cap = _i % 3 ? 0 : 30,
                                         .dtype = _i % 2 ? ATTN_BF16 : ATTN_F16,
                                         .k_dtype = _i / 2 % 2 ? ATTN_E5M2 : ATTN_E4M3},
                       check_nan);
}

START_TEST(a_nan_under_fp8_queries) {
    problem_each_route(&(struct problem){"1:40 2:700 20:50 1:9", CAUSAL, .q_heads = 2, .dim = 512,
                                         .dtype = ATTN_E4M3},
                       check_nan);
}

/* ---- An idle step ---- */

/* A batch of no requests writes nothing, though its lists still hold the last step's lengths. */
START_TEST(no_requests_over_a_stale_buffer) {
    struct trial *trial = trial_open(&(struct problem){"1:20*4", CAUSAL | Q_BY_VALUE, SMALL});
    trial_check(trial, 0);
    trial_clear(trial);
    trial->batch.requests = 0;
    trial->batch.flags = ATTN_BATCH_LITERAL_REQUESTS;
    trial_launch(trial, harness.stream);
    const struct array slots = LIST(ATTN_I32, 7, 7, 7, 7);
    CALL(attn_plan_slots, trial->plan, &trial->cache,
         &(attn_plan_slots_args){sizeof(attn_plan_slots_args), .slots = slots.tensor},
         harness.stream);
    trial_fetch(trial);
    CALL(attn_plan_status, trial->plan);
    buffer_expect_host_poison(trial->out.buffer, "out");
    buffer_poison(slots.buffer); /* poison reads as slot -1 */
    buffer_expect_host_copy(slots.buffer, "slots.slots");
}

Suite *extremes_suite(void) {
    Suite *suite = suite_create("extremes");
    SUITE_ADD_PROBLEMS(suite, literal_zeros);
    SUITE_ADD_PROBLEMS(suite, huge_caps);
    SUITE_ADD_PROBLEMS(suite, scales_past_f16);
    SUITE_ADD_PROBLEMS(suite, queries_past_f16);
    SUITE_ADD_PROBLEMS(suite, stretches);
    suite_add(suite, a_million_keys_in_one_sum, 2);
    suite_add(suite, a_long_context_with_outliers, COUNT(with_outliers));
    suite_add(suite, a_nan_in_an_fp8_cache, 16);
    suite_add(suite, a_nan_under_fp8_queries, 1);
    suite_add(suite, no_requests_over_a_stale_buffer, 1);
    return suite;
}
