/* Which keys a query sees, beyond a window: kept keys, positions, key ranges and trees. */
#include "support/suites.h"
#include "support/trial.h"

#define SMALL .q_heads = 4, .kv_heads = 2, .dim = 64

static const struct problem kept_keys[] = {
    {EACH_KIND "|" SPLIT, CAUSAL, .window = 37, .keep_first = 4, SMALL},
    {WHOLE, CAUSAL | SINKS, .window = 20, .keep_first = 64, .dtype = ATTN_BF16},
    {"400:400 1:130*5+1 150:900", CAUSAL, .window = 128, .keep_first = 3, .q_heads = 1},
    {"2:4000 20:3000", CAUSAL, .window = 1100, .keep_first = 1000, SMALL},
    {WHOLE, CAUSAL, .chunk = 50, .keep_first = 19, .page_size = 1, SMALL},
    {WHOLE, 0, .chunk = 8, .keep_first = 30, SMALL},
    {WHOLE, 0, .window = 9, .window_right = 5, .keep_first = 20, .page_size = 256, SMALL},
    {WHOLE, CAUSAL, .window = 1, .keep_first = ATTN_MAX_KV_LEN, SMALL},
    {WHOLE, CAUSAL, .keep_first = 4, SMALL},
    {"150:1500", CAUSAL, .window = 600, .keep_first = 5, .q_heads = 2, .page_size = 64},
    {"150:1500", CAUSAL, .window = 500, .keep_first = 200, .q_heads = 2, .page_size = 2},
    {"150:1500", CAUSAL, .window = 400, .keep_first = 7, SMALL, .layout = ATTN_LAYOUT_RAGGED},
    {WHOLE, ALIBI, .window = 45, .keep_first = 5, .mask = ATTN_U8, .layout = ATTN_LAYOUT_RAGGED},
    {WHOLE, CAUSAL, .window = 45, .keep_first = 5, .k_dtype = ATTN_E4M3, .q_heads = 2, .dim = 256},
};

static const struct problem positions[] = {
    {EACH_KIND "|" SPLIT, CAUSAL, .positions = SCATTERED, SMALL},
    {WHOLE " 200:301", CAUSAL, .positions = SCATTERED, .window = 30, .dtype = ATTN_BF16},
    {WHOLE, I64_LISTS | STRIDED_LISTS, .positions = SCATTERED, .chunk = 50, SMALL},
    {WHOLE, NO_SPARE, .positions = SCATTERED, .window = 20, .window_right = 9, .keep_first = 3},
    {WHOLE, ALIBI | SYMMETRIC, .positions = SCATTERED, SMALL},
    {WHOLE, CAUSAL | ALIBI, .positions = SCATTERED, .mask = ATTN_F16, SMALL},
    {WHOLE, CAUSAL, .positions = FAR, SMALL},
    {WHOLE, 0, .positions = FAR, .window = 15900, .window_right = ATTN_MAX_KV_LEN, SMALL},
    {WHOLE, CAUSAL, .positions = FAR, .chunk = 1 << 14, .keep_first = 7, SMALL},
};

static const struct problem key_ranges[] = {
    {EACH_KIND "|" SPLIT, KEY_RANGES, SMALL},
    {WHOLE " 150:150", KEY_RANGES | I64_LISTS | STRIDED_LISTS, .dtype = ATTN_BF16},
    {"300:300 200:301 150:302", KEY_RANGES | NO_SPARE, .q_heads = 1},
    {WHOLE, KEY_RANGES | CAUSAL, .window = 5, .chunk = 8, SMALL},
    {WHOLE "|" SPLIT, KEY_RANGES, .keep_first = 18, SMALL},
    {WHOLE, KEY_RANGES | ALIBI | SINKS, .positions = SCATTERED, .mask = ATTN_U8, SMALL},
};

#define TREES "16:500 4:4 7:131 1:50 64:200 9:4"

static const struct problem trees[] = {
    {EACH_KIND "|" TREES "|16:2500 3:1800", 0, .positions = TREE, SMALL},
    {TREES, 0, .positions = TREE, .dtype = ATTN_BF16},
    {TREES " 150:260", NO_SPARE, .positions = TREE, .q_heads = 1},
    {TREES, SINKS, .positions = TREE, .window = 40, .soft_cap = 2, .q_heads = 2, .dim = 256},
    {TREES, ALIBI | MASK_BY_HEAD, .positions = TREE, .mask = ATTN_F32, SMALL},
    {TREES, HEAD_SCALES, .positions = TREE, .k_dtype = ATTN_E4M3, .page_size = 1},
    /* Geometry that cuts into the tree, on tuned kernels and on general ones. */
    {TREES " 150:260", CAUSAL, .positions = TREE, .window = 3, SMALL},
    {TREES, 0, .positions = TREE, .chunk = 8, .dtype = ATTN_BF16},
    {TREES, 0, .positions = TREE, .window = 4, .q_heads = 4, .dim = 576, .v_dim = 512},
    {TREES, ALIBI, .positions = TREE, .window = 5, .keep_first = 2, .rope = 32, SMALL},
    {TREES, KEY_RANGES, .positions = TREE, .window = 3, SMALL},
    {TREES, NODES_BY_ROW | ALIBI, .positions = TREE, .window = 5, .rope = 32, SMALL},
};

static const struct problem brief_masks[] = {
    {SLIGHT, CAUSAL | NO_SPARE, .window = 20, .keep_first = 4, SMALL},
    {SLIGHT, CAUSAL | NO_SPARE, .positions = SCATTERED, .window = 20, SMALL},
    {SLIGHT, KEY_RANGES | NO_SPARE, SMALL},
    {SLIGHT, NO_SPARE, .positions = TREE, SMALL},
};

/* The last query sees keys 0, 1, 6 and 7, whose values 1, 2, 7 and 8 have a mean of 4.5. */
static void check_kept_keys(const struct problem *problem) {
    struct trial *trial = trial_open(problem);
    trial_check(trial, 0);
    trial_expect_value(trial, trial->loaded->tokens - 1, 4.5);
}

START_TEST(kept_keys_join_the_window) {
    problem_each_route(
        &(struct problem){"8:8", CAUSAL, .window = 2, .keep_first = 2, .fill = probe},
        check_kept_keys);
}

static void overwrite(const struct array *list) {
    buffer_poison(list->buffer);
    buffer_upload(list->buffer);
}

START_TEST(the_schedule_copies_what_goes_by_token) {
    struct trial *trial =
        trial_open(&(struct problem){WHOLE, KEY_RANGES | ALIBI, .positions = SCATTERED, SMALL});
    trial_load(trial, 0);
    CALL(attn_plan_schedule, trial->plan, &trial->batch, harness.stream);
    overwrite(&trial->positions);
    overwrite(&trial->key_ranges);
    CALL(attn_plan_run, trial->plan, &trial->cache, &trial->args, harness.stream);
    trial_verify(trial);
}

/* Nodes of one depth share a position, and each has its own slot. */
START_TEST(slots_report_the_given_positions) {
    struct trial *trial = trial_open(&(struct problem){TREES, .positions = TREE, SMALL});
    trial_load(trial, 0);
    const struct array slots = array_new(ATTN_I64, AXES(trial->loaded->tokens + 2));
    const struct array found = array_new(ATTN_I32, slots.shape);
    buffer_upload(slots.buffer);
    buffer_upload(found.buffer);
    const attn_plan_slots_args outputs = {sizeof outputs, .slots = slots.tensor,
                                          .positions = found.tensor};
    CALL(attn_plan_schedule, trial->plan, &trial->batch, harness.stream);
    CALL(attn_plan_slots, trial->plan, &trial->cache, &outputs, harness.stream);
    for (int r = 0, token = 0; r < trial->loaded->requests; r++) {
        const struct reference_request *request = &trial->reference[r];
        for (int i = 0; i < request->q_len; i++, token++) {
            const int key = request->kv_len - request->q_len + i;
            PUT(key < 0 ? -1 : trial_slot(trial, r, key), &slots, token);
            PUT(request->positions[i], &found, token);
        }
    }
    buffer_expect_host_copy(slots.buffer, "slots.slots");
    buffer_expect_host_copy(found.buffer, "slots.positions");
}

Suite *masks_suite(void) {
    Suite *suite = suite_create("masks");
    SUITE_ADD_PROBLEMS(suite, kept_keys);
    SUITE_ADD_PROBLEMS(suite, positions);
    SUITE_ADD_PROBLEMS(suite, key_ranges);
    SUITE_ADD_PROBLEMS(suite, trees);
    SUITE_ADD_SANITIZED_PROBLEMS(suite, brief_masks);
    suite_add(suite, kept_keys_join_the_window, 1);
    suite_add(suite, the_schedule_copies_what_goes_by_token, 1);
    suite_add(suite, slots_report_the_given_positions, 1);
    return suite;
}
