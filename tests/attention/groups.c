/* Grouped caches: scales by group, tails of their own type, e2m1, and ggml's blocks. */
#include <string.h>

#include "support/suites.h"
#include "support/trial.h"

#define BF16 .dtype = ATTN_BF16
#define FP4 .k_dtype = ATTN_E2M1X2
#define NVFP4 FP4, .scale_group = 16
#define MXFP4 FP4, .scale_group = 32, .token_scales = ATTN_E8M0
#define LATENT .pool = POOL_V_IN_K, .k_dtype = ATTN_E4M3, .k_tail = 64, .v_dim = 512
#define V3_ROWS LATENT, .dim = 576, .scale_group = 128, .tail_dtype = ATTN_BF16, BF16
#define V4_ROWS                                                                                    \
    LATENT, .dim = 512, .scale_group = 64, .token_scales = ATTN_E8M0, .tail_dtype = ATTN_BF16, BF16
#define SHORT "1:300 9:70 0:9 4:131 1:0 1:17"

static const struct problem fp4_rows[] = {
    {EACH_KIND "|" SPLIT, CAUSAL, NVFP4, BF16, .k_scale = 0.7F, .v_scale = 1.3F},
    {WHOLE, CAUSAL | SINKS | HEAD_SCALES, NVFP4, .soft_cap = 2, .window = 90, .pool = POOL_HND},
    {WHOLE "|" SPLIT, CAUSAL, MXFP4, BF16, .page_size = 1},
    {WHOLE, CAUSAL, MXFP4},
    /* Scales on both sides of 2^64, and far above it. */
    {WHOLE "|" SPLIT, CAUSAL, MXFP4, BF16, .k_scale = 0x1p-66F, .v_scale = 0x1p-66F},
    {WHOLE, CAUSAL, MXFP4, BF16, .dim = 256, .k_scale = 0x1p-100F},
    {WHOLE, CAUSAL, FP4, .scale_group = 16, .token_scales = ATTN_E8M0, BF16, .dim = 64},
    {WHOLE, CAUSAL, FP4, .scale_group = 32, .q_heads = 2, .dim = 256, .page_size = 24},
    {WHOLE, CAUSAL | GAPS, NVFP4, BF16, .q_heads = 3, .dim = 192, .v_dim = 96},
    {WHOLE, INVARIANT, NVFP4, BF16, .layout = ATTN_LAYOUT_RAGGED},
    {WHOLE, CAUSAL | STRIDED_LISTS, NVFP4, .layout = ATTN_LAYOUT_PADDED},
    {WHOLE, CAUSAL, NVFP4, .token_scales = ATTN_F32, .rope = 64},
    {WHOLE, CAUSAL, FP4, .dim = 6},
    {WHOLE, CAUSAL, FP4, .token_scales = ATTN_BF16, .dim = 72},
};

static const struct problem latent_rows[] = {
    {SHORT "|1:2500", CAUSAL, V3_ROWS, .q_heads = 16, .page_size = 64},
    {SHORT, CAUSAL, V3_ROWS, .q_heads = 128, .page_budget = 70, .selection_size = 1},
    {SHORT, 0, V3_ROWS, .q_heads = 8, .page_budget = 200, .selects_slots = true, .q_tail = 64},
    {SHORT, CAUSAL | SINKS, V4_ROWS, .q_heads = 64, .window = 128},
    {SHORT, KEY_RANGES | SINKS, V4_ROWS, .q_heads = 8, .page_size = 2},
    {SHORT, SINKS, V4_ROWS, .q_heads = 8, .page_budget = 40, .selection_size = 1, .soft_cap = 3},
    {"1:90*20+7", INVARIANT, V3_ROWS, .q_heads = 4, .workers = 2, .layout = ATTN_LAYOUT_RAGGED},
    {SHORT, CAUSAL, LATENT, .dim = 576, .scale_group = 256, .token_scales = ATTN_F16,
     .tail_dtype = ATTN_F16, .q_heads = 4},
    {SHORT, CAUSAL, .pool = POOL_V_IN_K, .k_dtype = ATTN_E4M3, .dim = 512, .scale_group = 64,
     .token_scales = ATTN_BF16, BF16, .q_heads = 4, .k_scale = 0.7F, .v_scale = 1.3F},
    {SHORT, CAUSAL, .k_dtype = ATTN_E4M3, .dim = 512, .scale_group = 128, BF16, .q_heads = 4},
};

static const struct problem other_groups[] = {
    {WHOLE "|" SPLIT, CAUSAL, .k_dtype = ATTN_Q8_0},
    {WHOLE, CAUSAL | HEAD_SCALES, .k_dtype = ATTN_Q4_0, .dtype = ATTN_F32, .dim = 96},
    {WHOLE, CAUSAL, .k_dtype = ATTN_Q8_0, .v_dtype = ATTN_Q4_0, .layout = ATTN_LAYOUT_PADDED},
    {WHOLE, CAUSAL, .k_dtype = ATTN_Q8_0, .v_dtype = ATTN_F16, .mask = ATTN_F16, .rope = 32},
    {WHOLE, CAUSAL, .k_dtype = ATTN_E4M3, .scale_group = 32, .token_scales = ATTN_E8M0},
    {WHOLE, ALIBI, .k_dtype = ATTN_I8, .scale_group = 64, .v_dtype = ATTN_BF16, BF16},
    {WHOLE, CAUSAL, .k_dtype = ATTN_E5M2, .k_tail = 16, .tail_dtype = ATTN_F32, .dim = 80},
    {WHOLE, CAUSAL | ROPE_INTERLEAVED, .k_dtype = ATTN_I8, .token_scales = ATTN_F32, .k_tail = 10,
     .tail_dtype = ATTN_F16, .dim = 42, .rope = 42},
};

static const struct problem brief_groups[] = {
    {SLIGHT, CAUSAL | NO_SPARE, NVFP4, .dim = 96},
    {"1:33 2:70 1:0 1:200", CAUSAL | NO_SPARE, V4_ROWS, .q_heads = 4, .workers = 2},
    {"1:33 2:70", NO_SPARE, V3_ROWS, .q_heads = 4, .page_budget = 40, .selects_slots = true},
    {"1:33 20:70", CAUSAL | NO_SPARE, .k_dtype = ATTN_Q4_0, .dim = 32},
};

static void expect_refusal(attn_status status, const attn_error *error, const char *argument) {
    EXPECT(status != ATTN_OK && strstr(error->message, argument) == error->message,
           "want a refusal of %s, got \"%s\"", argument, status ? error->message : "");
}

START_TEST(bad_configs) {
    static const struct {
        struct problem problem;
        const char *argument;
    } cases[] = {
        {{DECODE, NVFP4, .dim = 7}, "config.qk_dim"},
        {{DECODE, .k_dtype = ATTN_Q8_0, .v_dim = 48}, "config.v_dim"},
        {{DECODE, FP4, .scale_group = 8}, "config.scale_group"},
        {{DECODE, FP4, .scale_group = 48}, "config.scale_group"},
        {{DECODE, .scale_group = 16}, "config.scale_group"},
        {{DECODE, .tail_dtype = ATTN_BF16}, "config.tail_dtype"},
        {{DECODE, FP4, .tail_dtype = ATTN_E4M3}, "config.tail_dtype"},
        {{DECODE, .k_dtype = ATTN_E8M0}, "config.k_dtype"},
        {{DECODE, .dtype = ATTN_E2M1X2}, "config.q_dtype"},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        const attn_config config = problem_config(&cases[i].problem);
        attn_error error;
        expect_refusal(attn_query(&harness.target, &config, NULL, &error), &error,
                       cases[i].argument);
    }
}

static void expect_cache_refused(const struct trial *trial, attn_cache cache,
                                 const char *argument) {
    attn_error error;
    expect_refusal(attn_plan_inspect(trial->plan, &cache, &trial->args, NULL, &error), &error,
                   argument);
}

START_TEST(bad_caches) {
    const struct trial *trial = trial_open(&(struct problem){"1:20", V3_ROWS, .q_heads = 4});
    struct axes shape = trial->k_scales.shape;
    attn_cache cache = trial->cache;
    for (shape.at[3] = 3; shape.at[3] <= 8; shape.at[3] += 5) {
        cache.k_scales = array_new(ATTN_F32, shape).tensor;
        expect_cache_refused(trial, cache, "cache.k_scales");
    }
    cache = trial->cache;
    cache.k_scale = 2;
    expect_cache_refused(trial, cache, "cache.k_scale");
    cache = trial->cache;
    cache.k_zeros = cache.k_scales;
    expect_cache_refused(trial, cache, "cache.k_zeros");
    static const attn_dtype other_tails[] = {ATTN_F16, ATTN_E4M3};
    for (int i = 0; i < COUNT(other_tails); i++) {
        cache = trial->cache;
        cache.k_tail = array_new(other_tails[i], trial->k_tail.shape).tensor;
        expect_cache_refused(trial, cache, "cache.k_tail");
    }
}

START_TEST(bad_ggml_rows) {
    const struct trial *trial = trial_open(&(struct problem){"1:20", .k_dtype = ATTN_Q8_0});
    const struct array *k = &trial->pool.k;
    struct axes shape = k->shape;
    attn_cache cache = trial->cache;
    cache.k = array_strided(ATTN_Q8_0, shape, k->strides, 1).tensor;
    expect_cache_refused(trial, cache, "cache.k: each row");
    shape.at[3] = 128;
    cache.k = array_new(ATTN_Q8_0, shape).tensor;
    expect_cache_refused(trial, cache, "cache.k: a row");
}

Suite *groups_suite(void) {
    Suite *suite = suite_create("groups");
    SUITE_ADD_PROBLEMS(suite, fp4_rows);
    SUITE_ADD_PROBLEMS(suite, latent_rows);
    SUITE_ADD_PROBLEMS(suite, other_groups);
    SUITE_ADD_SANITIZED_PROBLEMS(suite, brief_groups);
    suite_add(suite, bad_configs, 1);
    suite_add(suite, bad_caches, 1);
    suite_add(suite, bad_ggml_rows, 1);
    return suite;
}
