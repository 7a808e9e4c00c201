/* The kernels that a run launches on sm90, and the scratch that a plan takes for them. */
#include <stdio.h>

#include "app.h"
#include "contract/attention.h"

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
    {9, 8192, 0},     {2048, 8192, 1},   {2048, 40000, 3},
    {2048, 65536, 5}, {2048, 262144, 5}, {512, 262144, 1},
};

static attn_tensor *tensor_new(struct app *app, enum app_tensor which, attn_tensor_desc desc) {
    desc.struct_size = sizeof desc;
    EXPECT_OK(*app, attn_tensor_alloc(app->ctx, &desc, &app->tensors[which], &app->error));
    return app->tensors[which];
}

static char launched[1024];     /* the attention kernels of the last run */
static struct work_shape shape; /* that the last of them was given */

static void see_launch(CUfunction function, unsigned cluster_blocks, void **arguments) {
    (void)cluster_blocks;
    static const char prefix[] = "attn_sm90_";
    const size_t used = strlen(launched);
    if (strncmp(function->name, prefix, strlen(prefix)) != 0)
        return;
    snprintf(launched + used, sizeof launched - used, "%s ", function->name + strlen(prefix));
    shape = ((const struct run_params *)arguments[0])->shape;
}

/* Makes a plan and runs it once. The cache's rows start `shift` bytes after an aligned place. */
static void run_once(const attn_config *config, int32_t tokens, int32_t longest, int shift) {
    struct app app = {0};
    fake.arch = ATTN_ARCH_SM90;
    fake.sms = 132;
    EXPECT_OK(app, app_open_context(&app));
    EXPECT_OK(app, attn_plan_create(app.ctx, config, &app.plan, &app.error));
    const attn_tensor_desc rows = {.dtype = ATTN_BF16, .rank = 3, .shape = {tokens, HEADS, DIM}};
    const attn_tensor_desc table = {.dtype = ATTN_I32, .rank = 2, .shape = {4, longest / PAGE}};
    attn_tensor_desc pool = {
        .dtype = config->k_dtype,
        .rank = 4,
        .shape = {4, PAGE, KV_HEADS, config->k_dtype == ATTN_U4X2 ? DIM / 2 : DIM}};
    pool.struct_size = sizeof pool;
    EXPECT_OK(app, attn_tensor_describe(tensor_new(&app, APP_K_POOL, pool), &pool, &app.error));
    pool.address += shift;
    pool.shape[0]--;
    EXPECT_OK(app, attn_tensor_create(&pool, &app.tensors[APP_V_POOL], &app.error));
    const attn_cache cache = {.struct_size = sizeof cache,
                              .k = app.tensors[APP_V_POOL],
                              .v = app.tensors[APP_V_POOL],
                              .pages = tensor_new(&app, APP_TABLE, table)};
    const attn_args args = {.struct_size = sizeof args,
                            .q = tensor_new(&app, APP_Q, rows),
                            .out = tensor_new(&app, APP_OUT, rows)};
    forget_calls();
    fake.on_launch = see_launch;
    EXPECT_OK(app, attn_plan_run(app.plan, &cache, &args, app.stream, &app.error));
    app_close(&app);
}

START_TEST(a_run_makes_the_passes_that_its_tensors_could_need) {
    const attn_config config = config_of(ATTN_U4X2, 0, 0);
    run_once(&config, runs[_i].tokens, runs[_i].longest, 0);
    const int own = 3; /* the decoder, the converting kernel and the combine kernel */
    ck_assert_int_eq(fake.calls[CALL_cuLaunchKernelEx], own + 2 * runs[_i].passes);
}

/* Half a tile for each of 132 SMs is 264 tokens. */
START_TEST(only_a_short_run_ends_in_its_attention_kernel) {
    const attn_config config = config_of(ATTN_BF16, 0, 0);
    run_once(&config, 263 + _i, MOST_TOKENS, 0);
    ck_assert_int_eq(fake.calls[CALL_cuLaunchKernelEx], 1 + _i);
}

/* A token is four rows of each KV head. */
static const struct {
    attn_dtype cache;
    uint32_t flags;
    int32_t tokens;
    int shift;
    const char *kernels;
} decodes[] = {
    {ATTN_BF16, 0, 4, 0, "decode_bf16_d128 "},
    {ATTN_BF16, 0, 5, 0, "mixed_bf16_d128 "},
    {ATTN_BF16, ATTN_PLAN_BATCH_INVARIANT, 4, 0, "decode_bf16_d128 "},
    {ATTN_E4M3, 0, 4, 0, "decode_bf16_e4m3_d128 "},
    {ATTN_E4M3, 0, 5, 0, "mixed_bf16_e4m3_d128 "},
    /* The decode-only kernel multiplies in another type, and so gives other bits. */
    {ATTN_E4M3, ATTN_PLAN_BATCH_INVARIANT, 4, 0, "mixed_bf16_e4m3_d128 "},
    {ATTN_U4X2, 0, 8, 0, "decode_bf16_u4x2_d128 "},
    {ATTN_U4X2, 0, 9, 0, "decode_bf16_u4x2_d128 converting_bf16_any_d128 "},
    {ATTN_U4X2, 0, 8, 4, "general_bf16_any_d128 "},
    {ATTN_U4X2, 0, 9, 4, "general_bf16_any_d128 converting_bf16_any_d128 "},
};

START_TEST(decode_gets_the_fastest_kernel_that_the_tensors_allow) {
    const attn_config config = config_of(decodes[_i].cache, 0, decodes[_i].flags);
    run_once(&config, decodes[_i].tokens, PAGE, decodes[_i].shift);
    ck_assert_str_eq(launched, decodes[_i].kernels);
}

static const struct {
    int khz;
    int bits;
    bool is_integrated;
    float bytes_per_ns;
} memories[] = {
    {2619000, 5120, false, 3151}, /* an H100 SXM */
    {3201000, 6016, false, 4525}, /* an H200 */
    {0, 0, false, 3150},          /* these two get the kernel's own rate */
    {1300000, 256, true, 3150},
};

START_TEST(the_schedule_goes_by_the_devices_bandwidth) {
    fake.memory_khz = memories[_i].khz;
    fake.memory_bits = memories[_i].bits;
    fake.is_integrated = memories[_i].is_integrated;
    const attn_config config = config_of(ATTN_BF16, 0, 0);
    run_once(&config, MOST_TOKENS, MOST_TOKENS, 0);
    const float key_bytes = 2 * DIM * sizeof(uint16_t);
    ck_assert_float_eq_tol(key_bytes / shape.memory_key_ns, memories[_i].bytes_per_ns, 0.6F);
}

TCase *launch_tests(void) {
    TCase *tests = tcase_create("launches");
    const attn_config config = config_of(ATTN_BF16, 0, 0);
    if (support_of(&config).tier != ATTN_TIER_TUNED) {
        puts("skipped launches: this build has no sm90 kernels of head dim 128");
        return tests;
    }
    tcase_add_loop_test(tests, only_a_plan_that_may_gain_takes_scratch_for_a_copy, 0,
                        sizeof plans / sizeof *plans);
    tcase_add_loop_test(tests, a_run_makes_the_passes_that_its_tensors_could_need, 0,
                        sizeof runs / sizeof *runs);
    tcase_add_loop_test(tests, only_a_short_run_ends_in_its_attention_kernel, 0, 2);
    tcase_add_loop_test(tests, decode_gets_the_fastest_kernel_that_the_tensors_allow, 0,
                        sizeof decodes / sizeof *decodes);
    tcase_add_loop_test(tests, the_schedule_goes_by_the_devices_bandwidth, 0,
                        sizeof memories / sizeof *memories);
    return tests;
}
