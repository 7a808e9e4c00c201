/* What models ask of attention, alone and combined. */
#include <math.h>

#include "support/suites.h"
#include "support/trial.h"

#define SMALL .q_heads = 4, .kv_heads = 2, .dim = 64

static const struct problem windows[] = {
    {WHOLE, CAUSAL, .window = 1},
    {WHOLE, CAUSAL, .window = 37},
    {"400:400 1:128*3+1 150:500", CAUSAL, .window = 128, .q_heads = 1},
    {WHOLE, 0, .window = 50, SMALL},
    {WHOLE, 0, .window_right = 20, SMALL},
    {"300:300 40:10 2:200", 0, .window = 65, .window_right = 65, .q_heads = 1},
    {WHOLE, CAUSAL, .window = ATTN_MAX_KV_LEN, .window_right = ATTN_MAX_KV_LEN, SMALL},
    {WHOLE, CAUSAL, .window = 45, .layout = ATTN_LAYOUT_RAGGED},
    {WHOLE, CAUSAL, .window = 45, .page_size = 256},
    {SPLIT, CAUSAL, .window = 1500, SMALL},
    {WHOLE " 300:500", CAUSAL, .window = 37, .q_heads = 1, .dtype = ATTN_BF16},
    {WHOLE, 0, .window = 150, .window_right = 20, .dtype = ATTN_BF16, SMALL},
};

static const struct problem chunks[] = {
    {WHOLE, CAUSAL, .chunk = 64},
    {WHOLE, 0, .chunk = 50},
    {WHOLE, CAUSAL, .chunk = 1, SMALL},
    {"400:400 4:258 150:500", CAUSAL, .chunk = 128, .window = 100, .q_heads = 1},
    {"4:2002 20:3010", CAUSAL, .chunk = 1000, SMALL},
    {WHOLE " 300:500", 0, .chunk = 50, .q_heads = 1, .dtype = ATTN_BF16},
};

static const struct problem scales_and_soft_caps[] = {
    {WHOLE, CAUSAL, .scale = 0.5F},
    {WHOLE, CAUSAL, .scale = -0.1F, SMALL},
    {WHOLE, CAUSAL, .out_scale = 0.3F, SMALL},
    {SPLIT, CAUSAL, .out_scale = -3, .k_scale = 1.5F, .v_scale = 0.25F, SMALL},
    {WHOLE "|" SPLIT, CAUSAL | Q_SCALES, .dtype = ATTN_E4M3},
    {WHOLE, Q_SCALES | SCALE_TENSORS | STRIDED_LISTS, .soft_cap = 2, SMALL},
    {WHOLE, CAUSAL | Q_SCALES, .dtype = ATTN_BF16, .page_budget = 4, SMALL},
    {WHOLE, CAUSAL, .soft_cap = 1.5F},
    {WHOLE, BASE2, .soft_cap = 50, .scale = 1, .q_heads = 2, .dim = 256},
    {SPLIT, CAUSAL, .soft_cap = 30, .scale = 0.5F, .dtype = ATTN_BF16, SMALL},
};

static const struct problem sinks[] = {
    {WHOLE, CAUSAL | SINKS},
    {WHOLE, SINKS | BASE2 | STRIDED_LISTS, .dtype = ATTN_BF16, SMALL},
    {SPLIT, CAUSAL | SINKS, .scale = 0.01F, SMALL},
    {WHOLE "|" SPLIT, CAUSAL | SINKS | STRIDED_LISTS, .sink_dtype = ATTN_BF16, SMALL},
    {WHOLE, SINKS, .dtype = ATTN_BF16, .sink_dtype = ATTN_F16, SMALL},
};

static const struct problem alibi[] = {
    {WHOLE, CAUSAL | ALIBI},
    {WHOLE, ALIBI | STRIDED_LISTS, .dtype = ATTN_BF16, SMALL},
    {WHOLE, ALIBI | SYMMETRIC, SMALL},
    {SPLIT, CAUSAL | ALIBI, SMALL},
    /* Long runs of unmasked blocks, with each scale and cap that changes their code. */
    {"700:700 130:900", CAUSAL | ALIBI, .q_heads = 2, .kv_heads = 2, .dtype = ATTN_BF16},
    {"500:700", ALIBI | SYMMETRIC, .q_heads = 3, .dim = 128},
    {"200:700", ALIBI | SYMMETRIC, .soft_cap = 2, SMALL},
    {"200:700", CAUSAL | ALIBI, .soft_cap = 2, .window = 500},
    {"200:700", CAUSAL | ALIBI, .soft_cap = 100, SMALL},
    {"200:700 1:300", CAUSAL | ALIBI, .scale = -0.1F, SMALL},
    {"300:700 1:300", CAUSAL | ALIBI, .q_heads = 2, .dim = 80},
    {"300:700 3:500", CAUSAL | ALIBI, .q_heads = 2, .dim = 96, .k_dtype = ATTN_E4M3, .window = 401},
};

static const struct problem masks[] = {
    {WHOLE, 0, .mask = ATTN_U8},
    {WHOLE, CAUSAL | I64_LISTS | STRIDED_LISTS, .mask = ATTN_U8, SMALL},
    {WHOLE, 0, .mask = ATTN_F32, SMALL},
    {WHOLE, CAUSAL | MASK_BY_HEAD, .mask = ATTN_F16, SMALL},
    {"40:90", MASK_BY_HEAD | NO_SPARE, .mask = ATTN_BF16, .dtype = ATTN_BF16},
    {SPLIT, 0, .mask = ATTN_U8, SMALL},
    {SPLIT, CAUSAL, .mask = ATTN_BF16, SMALL},
    {"7:300 13:13 64:200 9:4 1:50", MASK_TAIL, .mask = ATTN_U8},
    {WHOLE, CAUSAL | MASK_TAIL | MASK_BY_HEAD, .mask = ATTN_F32, SMALL},
    {SPLIT, CAUSAL | MASK_TAIL, .mask = ATTN_U8, SMALL},
    {WHOLE "|" SPLIT, CAUSAL | NO_SPARE, .mask = ATTN_U8, .run_flags = ATTN_RUN_MASK_ONE_ROW},
    {WHOLE, MASK_BY_HEAD | NO_SPARE, .mask = ATTN_F16, .run_flags = ATTN_RUN_MASK_ONE_ROW, SMALL},
    {WHOLE, SINKS | NO_SPARE, .mask = ATTN_F32, .run_flags = ATTN_RUN_MASK_ONE_COLUMN, SMALL},
    {WHOLE, MASK_TAIL | MASK_BY_HEAD | NO_SPARE, .mask = ATTN_BF16,
     .run_flags = ATTN_RUN_MASK_ONE_ROW | ATTN_RUN_MASK_ONE_COLUMN, SMALL},
};

/* Long runs of blocks whose bias is loaded in pairs, as single 16-bit cells, or as f32. */
#define OPEN .mask_pattern = MASK_OPEN_NOISE
static const struct problem long_biases[] = {
    {"150:700", 0, .mask = ATTN_BF16, .dtype = ATTN_BF16},
    {"150:701 70:600", CAUSAL, .mask = ATTN_F16},
    {"150:700 1:90", CAUSAL | MASK_BY_HEAD, .mask = ATTN_F32, SMALL},
    {"70:700", NO_SPARE, .mask = ATTN_F16, .run_flags = ATTN_RUN_MASK_ONE_ROW, .window = 500},
    {"70:700 70:501", CAUSAL, .mask = ATTN_F16, .q_heads = 2, .dim = 256},
    {"70:700 70:501", CAUSAL | HEAD_SCALES, .mask = ATTN_F16, .k_dtype = ATTN_I8},
    {"70:700", CAUSAL | INVARIANT, .mask = ATTN_F16, .positions = SCATTERED, SMALL},
    /* A block in which no key is hidden has a shorter path, in prefill and in decode. */
    {"150:700 1:600 3:501", CAUSAL, .mask = ATTN_BF16, .dtype = ATTN_BF16, OPEN},
    {"150:701 1:600 3:501", CAUSAL | MASK_BY_HEAD, .mask = ATTN_F16, .k_dtype = ATTN_E4M3, OPEN,
     SMALL},
    {"70:700 2:900", CAUSAL, .mask = ATTN_F32, .window = 333, .scale = -0.1F, OPEN},
    {"70:700 1:500", 0, .mask = ATTN_F16, .k_dtype = ATTN_U4X2, .token_scales = ATTN_F16, OPEN},
    {"70:700", CAUSAL, .mask = ATTN_F16, .q_heads = 2, .dim = 256, OPEN},
    /* With a soft cap or ALiBi. */
    {"150:700 70:601", CAUSAL, .mask = ATTN_BF16, .dtype = ATTN_BF16, .soft_cap = 2, OPEN},
    {"70:700", 0, .mask = ATTN_F16, .q_heads = 2, .dim = 256, .soft_cap = 2},
    {"70:700 1:500", 0, .mask = ATTN_F32, .k_dtype = ATTN_I8, .soft_cap = 2, SMALL},
    {"150:700 3:501", CAUSAL | ALIBI, .mask = ATTN_F16, .soft_cap = 2},
    {"150:700 3:501", CAUSAL | ALIBI, .mask = ATTN_F16, .k_dtype = ATTN_I8, OPEN},
    {"40:700", ALIBI, .mask = ATTN_BF16, .dtype = ATTN_BF16, .dim = 256, .positions = SCATTERED},
    {"150:700 3:501", ALIBI | SYMMETRIC | MASK_BY_HEAD, .mask = ATTN_F32, OPEN, SMALL},
};

/* Masks that hide whole blocks, and leave others clear. See is_outside_band for the lengths. */
#define BANDS "300:600 200:901 150:1302 140:703 1:500 3:401"
#define FILLED_BANDS "300:600 200:901 150:1302 1:500"
static const struct problem banded_masks[] = {
    {BANDS "|40:5000 40:4001", 0, .mask = ATTN_U8, .mask_pattern = MASK_BANDS, SMALL},
    {BANDS, CAUSAL | SINKS, .mask = ATTN_U8, .mask_pattern = MASK_BANDS, .soft_cap = 2},
    {BANDS, 0, .mask = ATTN_U8, .mask_pattern = MASK_BANDS, .k_dtype = ATTN_E4M3, .window = 450},
    {BANDS "|40:5000 40:4001", 0, .mask = ATTN_F16, .mask_pattern = MASK_BANDS, SMALL},
    {BANDS, CAUSAL | ALIBI, .mask = ATTN_U8, .mask_pattern = MASK_BANDS},
    {BANDS, ALIBI, .mask = ATTN_F32, .mask_pattern = MASK_BANDS, SMALL},
    {BANDS, KEY_RANGES, .mask = ATTN_F32, .mask_pattern = MASK_BANDS, .scale = -0.1F, SMALL},
    {BANDS, Q_SCALES, .mask = ATTN_U8, .mask_pattern = MASK_BANDS, .rope = 32, SMALL},
    {BANDS, 0, .mask = ATTN_U8, .mask_pattern = MASK_BANDS, .run_flags = ATTN_RUN_MASK_ONE_ROW},
    {FILLED_BANDS, 0, .mask = ATTN_BF16, .mask_pattern = MASK_FINITE_BANDS, .dtype = ATTN_BF16},
    {FILLED_BANDS, 0, .mask = ATTN_F16, .mask_pattern = MASK_FINITE_BANDS, .q_heads = 2,
     .dim = 256},
};

static const struct problem brief_masks[] = {
    {"40:200 70:301", NO_SPARE, .mask = ATTN_U8, .mask_pattern = MASK_BANDS, SMALL},
    {"40:200 70:301", NO_SPARE, .mask = ATTN_F16, .mask_pattern = MASK_BANDS, SMALL},
    {"70:300 40:301", NO_SPARE, .mask = ATTN_F16, SMALL},
};

/* In the last rows every key has the lowest finite bias, so all 703 share the weight. */
START_TEST(a_row_of_lowest_biases_is_not_skipped) {
    struct trial *trial = trial_open(&(struct problem){
        "300:703", .mask = ATTN_F32, .mask_pattern = MASK_FINITE_BANDS, .fill = probe, SMALL});
    trial_load(trial, 0);
    trial_launch(trial, harness.stream);
    trial_fetch(trial);
    trial_expect_value(trial, trial->loaded->tokens - 1, (1 + 703) / 2.0);
}

static const struct problem combinations[] = {
    {WHOLE "|" SPLIT, CAUSAL | SINKS, .window = 128, .q_heads = 8, .dim = 64, .dtype = ATTN_BF16},
    {WHOLE, CAUSAL, .window = 100, .soft_cap = 2, .q_heads = 2, .dim = 256, .k_dtype = ATTN_E4M3,
     .k_scale = 2},
    {WHOLE "|" SPLIT, CAUSAL | SINKS | ALIBI | HEAD_SCALES | BASE2 | ZERO_PADDING, .window = 1200,
     .chunk = 2048, .soft_cap = 2, .mask = ATTN_F16, .out_scale = 2, .k_dtype = ATTN_E5M2,
     .out_dtype = ATTN_F32, SMALL},
    {WHOLE, SINKS | ALIBI | SYMMETRIC | MASK_TAIL, .window_right = 9, .mask = ATTN_U8,
     .soft_cap = 3, .q_heads = 3, .dim = 192, .v_dim = 128, .k_dtype = ATTN_I8},
};

/* The running maximum moves in every block, or never after the first. */
static double rising_scores(char tensor, int index) {
    if (tensor == 'v')
        return NAN;
    return tensor == 'q' ? 1 : index / 128.0;
}

static double falling_scores(char tensor, int index) {
    return tensor == 'q' ? -1 : rising_scores(tensor, index);
}

static const struct problem steep_scores[] = {
    {WHOLE "|" SPLIT, CAUSAL, .fill = rising_scores, SMALL},
    {WHOLE "|" SPLIT, CAUSAL, .fill = falling_scores, SMALL},
    {WHOLE, CAUSAL, .scale = 4, .dtype = ATTN_BF16},
};

static void check_extreme_sinks(const struct problem *problem) {
    static const double values[] = {-INFINITY, -200, 0, 30};
    struct trial *trial = trial_open(problem);
    for (int head = 0; head < COUNT(values); head++)
        PUT(values[head], &trial->sinks, head);
    trial_check(trial, 0);
}

START_TEST(extreme_sinks) {
    problem_each_route(&(struct problem){WHOLE, CAUSAL | SINKS, SMALL}, check_extreme_sinks);
}

/* A layer need not bring an input that its plan announced. */
START_TEST(announced_inputs_are_optional) {
    struct trial *trial = trial_open(&(struct problem){WHOLE, CAUSAL, SMALL});
    attn_config config = trial->layer.config;
    config.inputs = ATTN_INPUT_SOFT_CAP | ATTN_INPUT_SINKS | (_i ? ATTN_INPUT_ALIBI : 0);
    trial->plan = plan_new(trial->ctx, &config);
    CALL(attn_plan_inspect, trial->plan, &trial->cache, &trial->args, &trial->support);
    trial_check(trial, 0);
}

Suite *features_suite(void) {
    Suite *suite = suite_create("features");
    SUITE_ADD_PROBLEMS(suite, windows);
    SUITE_ADD_PROBLEMS(suite, chunks);
    SUITE_ADD_PROBLEMS(suite, scales_and_soft_caps);
    SUITE_ADD_PROBLEMS(suite, sinks);
    SUITE_ADD_PROBLEMS(suite, alibi);
    SUITE_ADD_PROBLEMS(suite, masks);
    SUITE_ADD_PROBLEMS(suite, long_biases);
    SUITE_ADD_PROBLEMS(suite, banded_masks);
    SUITE_ADD_SANITIZED_PROBLEMS(suite, brief_masks);
    SUITE_ADD_PROBLEMS(suite, combinations);
    SUITE_ADD_PROBLEMS(suite, steep_scores);
    suite_add(suite, extreme_sinks, 1);
    suite_add(suite, a_row_of_lowest_biases_is_not_skipped, 1);
    suite_add(suite, announced_inputs_are_optional, 2);
    return suite;
}
