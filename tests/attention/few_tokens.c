/* Runs whose tensors have too few rows for any prefill, which on sm90 get a decode-only kernel
 * if one fits their config, though their plan allows prefill. */
#include "support/suites.h"
#include "support/trial.h"

/* The second batch makes the plan and the trial's tensors large. */
#define FEW_THEN_MANY "1:1500 2:70|40:300 1:900"

enum {
    FEW = 3 /* the first batch's tokens */
};

static const struct problem problems[] = {
    {FEW_THEN_MANY, CAUSAL, .dtype = ATTN_BF16},
    {FEW_THEN_MANY, CAUSAL | SINKS, .dim = 80, .window = 700},
    {FEW_THEN_MANY, CAUSAL | INVARIANT, .dim = 64},
    {FEW_THEN_MANY, CAUSAL | INVARIANT, .dtype = ATTN_BF16, .k_dtype = ATTN_E4M3},
    {FEW_THEN_MANY, CAUSAL | INVARIANT, ATOM},
    {FEW_THEN_MANY, CAUSAL, .dtype = ATTN_BF16, .k_dtype = ATTN_E4M3},
    {FEW_THEN_MANY, CAUSAL | ALIBI, .dim = 256},
    {FEW_THEN_MANY, CAUSAL, .rope = 64},
    {FEW_THEN_MANY, CAUSAL, .k_dtype = ATTN_E2M1X2, .scale_group = 16},
    {FEW_THEN_MANY, CAUSAL, .new_keys = NEW_KEYS_MOVED},
};

static attn_args cut_to_few(const struct trial *trial) {
    attn_args args = trial->args;
    args.q = array_prefix(&trial->q, FEW).tensor;
    args.out = array_prefix(&trial->out, FEW).tensor;
    args.lse = array_prefix(&trial->lse, FEW).tensor;
    if (args.new_k) {
        args.new_k = array_prefix(&trial->new_k, FEW).tensor;
        args.new_v = array_prefix(&trial->new_v, FEW).tensor;
    }
    return args;
}

/* Both kernels recall the first items that either has kept. */
START_TEST(layers_of_one_step_may_differ_in_their_rows) {
    struct trial *trial = trial_open(&problems[_i / 2]);
    const attn_args args[] = {trial->args, cut_to_few(trial)};
    trial_load(trial, 0);
    CALL(attn_plan_schedule, trial->plan, &trial->batch, harness.stream);
    for (int layer = _i % 2; layer < 4; layer++) {
        trial_clear(trial);
        CALL(attn_plan_run, trial->plan, &trial->cache, &args[layer % 2], harness.stream);
        trial_verify(trial);
    }
    trial_check(trial, 1);
}

START_TEST(a_larger_batch_is_a_fault_and_leaves_the_plan_usable) {
    struct trial *trial = trial_open(&problems[_i]);
    const attn_args args = cut_to_few(trial);
    trial_load(trial, 1);
    CALL(attn_plan_schedule, trial->plan, &trial->batch, harness.stream);
    CALL(attn_plan_run, trial->plan, &trial->cache, &args, harness.stream);
    trial_fetch(trial);
    expect_fault(trial->plan, ATTN_FAULT_TOKEN_COUNT, 0, 41, "args.q");
    for (int token = 0; token < FEW; token++)
        EXPECT(trial_row_is_nan(trial, token, 0), "token %d is not NaN", token);
    trial_check(trial, 1);
}

Suite *few_tokens_suite(void) {
    Suite *suite = suite_create("few_tokens");
    suite_add(suite, layers_of_one_step_may_differ_in_their_rows, 2 * COUNT(problems));
    suite_add(suite, a_larger_batch_is_a_fault_and_leaves_the_plan_usable, COUNT(problems));
    return suite;
}
