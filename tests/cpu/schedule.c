/* Choices of the schedule that no result shows, read from a CPU plan's work list. The GPU's
 * schedule makes them with the same code. */
#include <check.h>
#include <stdlib.h>

#include "core/backend.h"

enum {
    WORKERS = 64,
    KV_HEADS = 8,
    PROMPT_TOKENS = 2000
};

static attn_tensor *list_of(const int32_t *numbers, int64_t count) {
    const attn_tensor_desc desc = {.struct_size = sizeof desc,
                                   .dtype = ATTN_I32,
                                   .rank = 1,
                                   .address = (uintptr_t)numbers,
                                   .shape = {count}};
    attn_tensor *tensor = NULL;
    ck_assert_uint_eq(attn_tensor_create(&desc, &tensor, NULL), ATTN_OK);
    return tensor;
}

/* The decode queue of a batch of one chunk of a long prompt, and one decode on so many keys. */
static struct work_queue decodes_beside_a_prompt(int32_t keys) {
    const attn_ctx_options options = {
        .struct_size = sizeof options, .device = ATTN_DEVICE_CPU, .workers = WORKERS};
    const attn_config config = {.struct_size = sizeof config,
                                .flags = ATTN_PLAN_CAUSAL,
                                .q_heads = 4 * KV_HEADS,
                                .kv_heads = KV_HEADS,
                                .qk_dim = 128,
                                .q_dtype = ATTN_BF16,
                                .max_requests = 2,
                                .max_tokens = PROMPT_TOKENS + 1};
    attn_ctx *ctx = NULL;
    attn_plan *plan = NULL;
    ck_assert_uint_eq(attn_ctx_create(&options, &ctx, NULL), ATTN_OK);
    ck_assert_uint_eq(attn_plan_create(ctx, &config, &plan, NULL), ATTN_OK);
    const int32_t offsets[] = {0, 1, 1 + PROMPT_TOKENS};
    const int32_t lengths[] = {keys, 2 * PROMPT_TOKENS};
    attn_tensor *q_offsets = list_of(offsets, 3);
    attn_tensor *kv_lens = list_of(lengths, 2);
    const attn_batch batch = {
        .struct_size = sizeof batch, .q_offsets = q_offsets, .kv_lens = kv_lens};
    ck_assert_uint_eq(attn_plan_schedule(plan, &batch, 0, NULL), ATTN_OK);
    const struct work_header header = *(const struct work_header *)plan->memory;
    attn_tensor_destroy(q_offsets);
    attn_tensor_destroy(kv_lens);
    attn_plan_destroy(plan);
    attn_ctx_destroy(ctx);
    return header.queues[QUEUE_DECODE];
}

START_TEST(a_long_decode_beside_a_prompt_is_split_for_all_workers) {
    const struct work_queue queue = decodes_beside_a_prompt(128000);
    ck_assert_int_lt(queue.workers, WORKERS / 8);
    ck_assert_int_ge(queue.tickets, 4 * WORKERS);
}

START_TEST(a_short_one_is_not_split) {
    ck_assert_int_eq(decodes_beside_a_prompt(200).tickets, KV_HEADS);
}

int main(void) {
    TCase *tests = tcase_create("mixed");
    tcase_add_test(tests, a_long_decode_beside_a_prompt_is_split_for_all_workers);
    tcase_add_test(tests, a_short_one_is_not_split);
    Suite *suite = suite_create("schedule");
    suite_add_tcase(suite, tests);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
