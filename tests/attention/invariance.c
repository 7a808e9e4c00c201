/* A request's bits do not depend on its neighbours. With INVARIANT, the harness compares the bits
 * of all requests of equal lengths, wherever their rows and pages lie. */
#include "support/suites.h"
#include "support/trial.h"

#define SMALL .q_heads = 4, .kv_heads = 2, .dim = 64

/* Each long request alone, then together with the others, then among many short ones. */
#define DECODES "1:3000|1:70|1:70 1:3000 1:900 1:3000|1:20*40+7 1:3000 1:70"
#define EACH_ALONE                                                                                 \
    "1:2500|3:1700|20:1800|150:150|150:150 1:2500 0:9 20:1800 3:1700|"                             \
    "1:30*20+9 20:1800 7:7 150:150 3:1700 1:2500"

static const struct problem alone_and_among_others[] = {
    {DECODES, INVARIANT | CAUSAL, .q_heads = 4, .dtype = ATTN_BF16},
    {EACH_ALONE, INVARIANT | CAUSAL, SMALL},
    {EACH_ALONE, INVARIANT, .q_heads = 7, .dtype = ATTN_BF16},
    {EACH_ALONE, INVARIANT | CAUSAL, .q_heads = 2, .dim = 256},
    {EACH_ALONE, INVARIANT | CAUSAL | INDIRECT, .layout = ATTN_LAYOUT_RAGGED, .q_heads = 2},
    {"1:20000|1:100*9+50 1:20000", INVARIANT | CAUSAL, .q_heads = 4, .dim = 64},
    /* With few heads, a request has more splits than one round of their sum takes. */
    {"1:90000|20:9000|20:9000 1:100*9+50 1:90000", INVARIANT | CAUSAL, .q_heads = 4, .dim = 32},
    /* More splits than scratch can hold. */
    {"1:3000|1:3000*40|20:3000|20:3000*12", INVARIANT | CAUSAL, .workers = 1, .q_heads = 4,
     .dim = 32},
    {"1:1100|1:1100*300", INVARIANT | CAUSAL, .q_heads = 2, .dim = 16},
};

static const struct problem invariance_with_others[] = {
    {EACH_ALONE, INVARIANT | CAUSAL | SINKS, .window = 1200, .keep_first = 4, .soft_cap = 2, SMALL},
    {EACH_ALONE, INVARIANT | ALIBI, .positions = TREE, SMALL},
    {EACH_ALONE, INVARIANT | KEY_RANGES, SMALL},
    {EACH_ALONE, INVARIANT | CAUSAL, .page_budget = 64, SMALL},
    {EACH_ALONE, INVARIANT | CAUSAL | HEAD_SCALES, .k_dtype = ATTN_E4M3, SMALL},
    {DECODES, INVARIANT | CAUSAL, .k_dtype = ATTN_U4X2, .token_scales = ATTN_F16,
     .zeros = ZEROS_INTERLEAVED, .rope = 16, SMALL},
};

static const struct problem brief_invariance[] = {
    {"1:1100|20:70 1:1100 1:33", INVARIANT | CAUSAL | NO_SPARE, .q_heads = 4, .dim = 64},
};

START_TEST(a_long_append_beside_63_decodes) {
    problem_check(&(struct problem){"512:4096|1:100*30+9 512:4096 1:50*33+5", INVARIANT | CAUSAL});
}

static void check_worker_budgets(const struct problem *problem) {
    static const int budgets[] = {0, 1, 3, 30};
    struct trial *trial = trial_open(problem);
    for (int i = 0; i < COUNT(budgets); i++) {
        trial->plan = plan_new(harness_context(budgets[i], 0), &trial->layer.config);
        trial_check(trial, 0);
    }
}

START_TEST(any_number_of_workers) {
    problem_each_route(&(struct problem){"1:2500 3:1700 20:1800 70:70", INVARIANT | CAUSAL, SMALL},
                       check_worker_budgets);
}

static void check_capacities(const struct problem *problem) {
    static const int32_t requests[] = {1100, 100000};
    struct trial *trial = trial_open(problem);
    trial_check(trial, 0);
    for (int i = 0; i < COUNT(requests); i++) {
        attn_config config = trial->layer.config;
        config.max_requests = requests[i];
        config.max_tokens = 4 * requests[i];
        config.max_q_len = i ? 0 : trial->loaded->longest_q;
        trial->plan = plan_new(trial->ctx, &config);
        trial_check(trial, 0);
    }
}

START_TEST(any_capacities) {
    static const struct problem problems[] = {
        {"1:20000", INVARIANT | CAUSAL, .q_heads = 32, .kv_heads = 2, .dtype = ATTN_BF16},
        {"2:9000 1:70", INVARIANT | CAUSAL | SINKS, .soft_cap = 3, SMALL},
        {"2:9000 1:70", INVARIANT | CAUSAL | ALIBI, SMALL},
        {"2:9000 1:70", INVARIANT | CAUSAL, .k_dtype = ATTN_E4M3, .dtype = ATTN_BF16},
        {"2:9000 1:70", INVARIANT | CAUSAL, .k_dtype = ATTN_E5M2, .dtype = ATTN_BF16, SMALL},
        {"2:9000 1:70", INVARIANT | CAUSAL, .dtype = ATTN_E4M3},
        /* 28 rows are a tile, though a decode-only kernel could take them. */
        {"7:9000 1:70", INVARIANT | CAUSAL, .k_dtype = ATTN_E5M2},
        {"7:9000 1:70", INVARIANT | CAUSAL, ATOM},
        {"7:9000 1:70", INVARIANT | CAUSAL, .k_dtype = ATTN_E2M1X2, .scale_group = 16},
        {"7:9000 1:70", INVARIANT | CAUSAL, .k_dtype = ATTN_I8, .token_scales = ATTN_F32},
        {"2:9000 1:70", INVARIANT | CAUSAL, .k_dtype = ATTN_I8, .token_scales = ATTN_F32},
        {"2:9000 1:70", INVARIANT | CAUSAL, .k_dtype = ATTN_U4X2, .token_scales = ATTN_F16,
         .zeros = ZEROS_APART, .dtype = ATTN_BF16},
    };
    check_capacities(&problems[_i]);
}

/* With this many heads, scratch holds the splits of 23 requests, so a large batch takes several
 * rounds. A small batch follows it, and must not run the large one's later rounds again. */
START_TEST(a_batch_of_several_rounds) {
    problem_check(&(struct problem){"1:2100|1:3*20 1:2100 0:5*30 2:3*30 1:2100|1:2100 1:3",
                                    INVARIANT | CAUSAL | ZERO_PADDING, .q_heads = 256,
                                    .kv_heads = 16, .dim = 8, .v_dim = 256});
}

Suite *invariance_suite(void) {
    Suite *suite = suite_create("invariance");
    SUITE_ADD_PROBLEMS(suite, alone_and_among_others);
    SUITE_ADD_PROBLEMS(suite, invariance_with_others);
    SUITE_ADD_SANITIZED_PROBLEMS(suite, brief_invariance);
    suite_add(suite, a_long_append_beside_63_decodes, 1);
    suite_add(suite, any_number_of_workers, 1);
    suite_add(suite, any_capacities, 12);
    suite_add_range(suite, a_batch_of_several_rounds, 0, 1, SANITIZED_BUT_FOR_RACES);
    return suite;
}
