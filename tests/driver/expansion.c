/* Which plans and runs expand their cache, as their scratch and their launches show. */
#include <stdio.h>

#include "app.h"

enum {
    HEADS = 32,
    KV_HEADS = 8,
    DIM = 128,
    PAGE = 16,
    MOST_TOKENS = 4096,
    MIB = 1 << 20
};

static attn_config config_of(attn_dtype cache, int32_t max_q_len, uint32_t flags) {
    return (attn_config){.struct_size = sizeof(attn_config),
                         .q_dtype = ATTN_BF16,
                         .k_dtype = cache,
                         .q_heads = HEADS,
                         .kv_heads = KV_HEADS,
                         .qk_dim = DIM,
                         .page_size = PAGE,
                         .max_requests = 4,
                         .max_tokens = MOST_TOKENS,
                         .max_q_len = max_q_len,
                         .flags = ATTN_PLAN_CAUSAL | flags};
}

static const struct {
    attn_dtype cache;
    int32_t max_q_len;
    uint32_t flags;
    bool expands;
} plans[] = {
    {ATTN_U4X2, 0, 0, true},   {ATTN_I8, 0, 0, true},
    {ATTN_BF16, 0, 0, false},  {ATTN_E4M3, 0, 0, false},
    {ATTN_U4X2, 16, 0, false}, {ATTN_U4X2, 0, ATTN_PLAN_BATCH_INVARIANT, false},
};

static attn_support support_of(const attn_config *config) {
    const attn_target sm90 = {sizeof sm90, ATTN_ARCH_SM90, 0};
    attn_support support = {.struct_size = sizeof support};
    attn_query(&sm90, config, &support, NULL);
    return support;
}

START_TEST(only_a_plan_that_may_gain_takes_scratch_for_a_copy) {
    const attn_config config = config_of(plans[_i].cache, plans[_i].max_q_len, plans[_i].flags);
    const uint64_t bytes = support_of(&config).scratch_bytes;
    ck_assert_uint_le(bytes, 128 * MIB);
    ck_assert_int_eq(bytes > 127 * MIB, plans[_i].expands);
}

/* The copy holds about 24,000 keys of all heads, and 2,048 tokens make four waves of tiles. */
static const struct {
    int32_t tokens;
    int32_t longest;
    int passes;
} runs[] = {
    {8, 8192, 0},     {2048, 8192, 1},   {2048, 40000, 3},
    {2048, 65536, 5}, {2048, 262144, 5}, {512, 262144, 1},
};

static attn_tensor *tensor_new(struct app *app, enum app_tensor which, attn_tensor_desc desc) {
    desc.struct_size = sizeof desc;
    EXPECT_OK(*app, attn_tensor_alloc(app->ctx, &desc, &app->tensors[which], &app->error));
    return app->tensors[which];
}

START_TEST(a_run_makes_the_passes_that_its_tensors_could_need) {
    struct app app = {0};
    fake.arch = ATTN_ARCH_SM90;
    fake.sms = 132;
    EXPECT_OK(app, app_open_context(&app));
    const attn_config config = config_of(ATTN_U4X2, 0, 0);
    EXPECT_OK(app, attn_plan_create(app.ctx, &config, &app.plan, &app.error));
    const attn_tensor_desc rows = {
        .dtype = ATTN_BF16, .rank = 3, .shape = {runs[_i].tokens, HEADS, DIM}};
    const attn_tensor_desc pool = {
        .dtype = ATTN_U4X2, .rank = 4, .shape = {4, PAGE, KV_HEADS, DIM / 2}};
    const attn_tensor_desc table = {
        .dtype = ATTN_I32, .rank = 2, .shape = {4, runs[_i].longest / PAGE}};
    const attn_cache cache = {.struct_size = sizeof cache,
                              .k = tensor_new(&app, APP_K_POOL, pool),
                              .v = tensor_new(&app, APP_V_POOL, pool),
                              .pages = tensor_new(&app, APP_TABLE, table)};
    const attn_args args = {.struct_size = sizeof args,
                            .q = tensor_new(&app, APP_Q, rows),
                            .out = tensor_new(&app, APP_OUT, rows)};
    forget_calls();
    EXPECT_OK(app, attn_plan_run(app.plan, &cache, &args, app.stream, &app.error));
    const int own = 3; /* the decoder, the converting kernel and the combine kernel */
    ck_assert_int_eq(fake.calls[CALL_cuLaunchKernelEx], own + 2 * runs[_i].passes);
    app_close(&app);
}

TCase *expansion_tests(void) {
    TCase *tests = tcase_create("expansion");
    const attn_config config = config_of(ATTN_BF16, 0, 0);
    if (support_of(&config).tier != ATTN_TIER_TUNED) {
        puts("skipped expansion: this build has no sm90 kernels of head dim 128");
        return tests;
    }
    tcase_add_loop_test(tests, only_a_plan_that_may_gain_takes_scratch_for_a_copy, 0,
                        sizeof plans / sizeof *plans);
    tcase_add_loop_test(tests, a_run_makes_the_passes_that_its_tensors_could_need, 0,
                        sizeof runs / sizeof *runs);
    return tests;
}
