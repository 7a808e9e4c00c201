/* Choices of the schedule that no result shows, read from a CPU plan's work list or from the cost
 * model. The GPU's schedule makes them with the same code. */
#include <check.h>
#include <stdlib.h>

#include "contract/balance.h"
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

/* The costs of an H100 with a 16-bit cache of dim 128. The tests below check the model's choices,
 * not their speed. */
static const struct work_shape h100 = {.workers = 132,
                                       .memory_key_ns = 0.1625F,
                                       .combine_ns = 1000,
                                       .queues = {[QUEUE_DECODE] = {.rows = 16,
                                                                    .block_keys = 16,
                                                                    .warps = 8,
                                                                    .partial_rows = 1 << 16,
                                                                    .warp_key_ns = 36.6F,
                                                                    .worker_key_ns = 7.3F,
                                                                    .item_ns = 4500,
                                                                    .partial_ns = 0.41F},
                                                  [QUEUE_PREFILL] = {.rows = 128,
                                                                     .block_keys = 128,
                                                                     .warps = 1,
                                                                     .partial_rows = 1 << 16,
                                                                     .warp_key_ns = 11.5F,
                                                                     .worker_key_ns = 11.5F,
                                                                     .item_ns = 1000,
                                                                     .partial_ns = 0.49F}}};

/* Decodes beside the tiles of one chunk, whose longest has `blocks` of keys. */
static const struct {
    struct queue_load loads[QUEUE_KINDS];
    int32_t blocks;
    int32_t best_splits;
    int32_t most_workers; /* of prefill */
    int32_t least_workers;
} steps[] = {
    /* Decode is limited by memory, and keeps its workers while the tiles take two waves. */
    {{{252, 290e3F, 290e3F}, {113, 266e3F, 3200}}, 25, 1, 90, 57},
    /* Decode is little, and waits for one wave of tiles. */
    {{{136, 140e3F, 140e3F}, {128, 845e3F, 27e3F}}, 53, 1, 131, 128},
    /* Too few tiles for the workers. */
    {{{42, 170e3F, 170e3F}, {15, 128e3F, 8640}}, 68, 4, 90, 60},
};

START_TEST(tiles_are_split_only_if_whole_ones_would_end_late) {
    const struct queue_load *loads = steps[_i].loads;
    const struct batch_bound bound = bound_of(&h100, loads);
    const int32_t tiles = (int32_t)loads[QUEUE_PREFILL].items;
    struct split_trial best = {0, 0, steps[_i].blocks};
    for (int32_t splits = 2; splits <= 4; splits++) {
        const struct split_trial trial = {tiles * (splits - 1), 128 * tiles * splits,
                                          ceil_div(steps[_i].blocks, splits)};
        if (prefill_ns(&h100, loads, &bound, &trial) < prefill_ns(&h100, loads, &bound, &best))
            best = trial;
    }
    ck_assert_int_eq(1 + best.extra_items / tiles, steps[_i].best_splits);
    const int32_t workers = prefill_workers_of(&h100, loads, &bound, &best);
    ck_assert_int_le(workers, steps[_i].most_workers);
    ck_assert_int_ge(workers, steps[_i].least_workers);
}

/* 16 requests of 8 KV heads on 1,024 keys, from a cache whose dequantising limits each worker. */
START_TEST(two_teams_on_a_worker_are_no_faster_than_one) {
    struct work_shape shape = h100;
    shape.memory_key_ns = 0.057F;
    shape.queues[QUEUE_DECODE].warp_key_ns = 32;
    shape.queues[QUEUE_DECODE].worker_key_ns = 8;
    const struct queue_load loads[QUEUE_KINDS] = {{128, 128 * 1024, 128 * 1024}};
    const struct batch_bound bound = bound_of(&shape, loads);
    const struct split_trial whole = {0, 0, 64};
    const struct split_trial halves = {128, 1024, 32};
    ck_assert_float_lt(decode_ns(&shape, loads, &bound, &whole, shape.workers, 3),
                       decode_ns(&shape, loads, &bound, &halves, shape.workers, 2));
}

int main(void) {
    TCase *tests = tcase_create("choices");
    tcase_add_test(tests, a_long_decode_beside_a_prompt_is_split_for_all_workers);
    tcase_add_test(tests, a_short_one_is_not_split);
    tcase_add_loop_test(tests, tiles_are_split_only_if_whole_ones_would_end_late, 0,
                        sizeof steps / sizeof *steps);
    tcase_add_test(tests, two_teams_on_a_worker_are_no_faster_than_one);
    Suite *suite = suite_create("schedule");
    suite_add_tcase(suite, tests);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed ? EXIT_FAILURE : EXIT_SUCCESS;
}
