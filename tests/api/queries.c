/* Configs, and what each target answers without a device. */
#include <stddef.h>
#include <stdio.h>
#include <string.h>

#include "api.h"

static const attn_target cpu = {sizeof cpu, ATTN_ARCH_CPU, 0};

/* Each with its default workers. */
static const attn_target targets[] = {
    {sizeof cpu, ATTN_ARCH_CPU, 64},
    {sizeof cpu, ATTN_ARCH_SM75, 40},
    {sizeof cpu, ATTN_ARCH_SM80, 108},
    {sizeof cpu, ATTN_ARCH_SM86, 84},
    {sizeof cpu, ATTN_ARCH_SM89, 142},
    {sizeof cpu, ATTN_ARCH_SM90, 132},
    {sizeof cpu, 87, 16},
    {sizeof cpu, 100, 148},
    {sizeof cpu, 103, 160},
    {sizeof cpu, 120, 170},
    {sizeof cpu, 121, 48},
    {sizeof cpu, 990, 170},
};

/* Every field of a config has 32 bits. */
#define FIELD(name) "config." #name, offsetof(attn_config, name)

static const struct {
    const char *argument;
    size_t offset;
    int32_t value;
    attn_status status;
} refusals[] = {
    {FIELD(flags), 1 << 30, ATTN_INVALID_ARGUMENT},
    {FIELD(inputs), 1 << 30, ATTN_INVALID_ARGUMENT},
    {FIELD(q_heads), 0, ATTN_INVALID_ARGUMENT},
    {FIELD(q_heads), ATTN_MAX_HEADS + 2, ATTN_INVALID_ARGUMENT},
    {FIELD(kv_heads), 3, ATTN_INVALID_ARGUMENT},
    {FIELD(kv_heads), -2, ATTN_INVALID_ARGUMENT},
    {FIELD(qk_dim), 0, ATTN_INVALID_ARGUMENT},
    {FIELD(qk_dim), ATTN_MAX_HEAD_DIM + 1, ATTN_INVALID_ARGUMENT},
    {FIELD(v_dim), -1, ATTN_INVALID_ARGUMENT},
    {FIELD(q_dtype), 0, ATTN_INVALID_ARGUMENT},
    {FIELD(q_dtype), ATTN_I8, ATTN_INVALID_ARGUMENT},
    {FIELD(k_dtype), ATTN_I32, ATTN_INVALID_ARGUMENT},
    {FIELD(v_dtype), 99, ATTN_INVALID_ARGUMENT},
    {FIELD(out_dtype), ATTN_I8, ATTN_INVALID_ARGUMENT},
    {FIELD(page_size), -1, ATTN_INVALID_ARGUMENT},
    {FIELD(max_requests), 0, ATTN_INVALID_ARGUMENT},
    {FIELD(max_requests), ATTN_MAX_REQUESTS + 1, ATTN_INVALID_ARGUMENT},
    {FIELD(max_tokens), 0, ATTN_INVALID_ARGUMENT},
    {FIELD(max_tokens), ATTN_MAX_TOKENS + 1, ATTN_INVALID_ARGUMENT},
    {FIELD(max_q_len), -1, ATTN_INVALID_ARGUMENT},
    {FIELD(min_tier), ATTN_TIER_TUNED + 1, ATTN_INVALID_ARGUMENT},
    {FIELD(v_dim), ATTN_MAX_HEAD_DIM + 1, ATTN_INVALID_ARGUMENT},
    {FIELD(page_size), ATTN_MAX_KV_LEN + 1, ATTN_INVALID_ARGUMENT},
    {FIELD(max_q_len), ATTN_MAX_TOKENS + 1, ATTN_INVALID_ARGUMENT},
    {FIELD(page_budget), ATTN_MAX_KV_LEN, ATTN_INVALID_ARGUMENT},
    {FIELD(window), -1, ATTN_INVALID_ARGUMENT},
    {FIELD(window_right), -1, ATTN_INVALID_ARGUMENT},
    {FIELD(chunk), -1, ATTN_INVALID_ARGUMENT},
    {FIELD(keep_first), -1, ATTN_INVALID_ARGUMENT},
    {FIELD(min_tier), ATTN_TIER_GENERAL, ATTN_UNSUPPORTED},
    {FIELD(page_budget), -1, ATTN_INVALID_ARGUMENT},
};

START_TEST(a_query_and_a_plan_refuse_alike_before_allocating) {
    attn_config config = small_config();
    memcpy((char *)&config + refusals[_i].offset, &refusals[_i].value, sizeof(int32_t));
    attn_ctx *ctx = NULL;
    attn_plan *plan = NULL;
    OK(attn_ctx_create(NULL, &ctx, &error));
    EXPECT(refusals[_i].status, refusals[_i].argument, attn_query(&cpu, &config, NULL, &error));
    heap.calls = 0;
    const attn_status status = attn_plan_create(ctx, &config, &plan, &error);
    ck_assert_int_eq(heap.calls, 0);
    EXPECT(refusals[_i].status, refusals[_i].argument, status);
    ck_assert_ptr_null(plan);
    attn_ctx_destroy(ctx);
}

START_TEST(the_rows_of_a_kv_head_are_limited) {
    attn_config config = small_config();
    config.q_heads = 128;
    config.kv_heads = 1;
    config.max_tokens = (1 << 30) / 128;
    OK(attn_query(&cpu, &config, NULL, &error));
    config.max_tokens++;
    INVALID("config.max_tokens", attn_query(&cpu, &config, NULL, &error));
}

START_TEST(bad_targets_are_refused) {
    const attn_config config = small_config();
    attn_target target = {sizeof target, 70, 0};
    UNSUPPORTED("target.arch", attn_query(&target, &config, NULL, &error));
    target = (attn_target){sizeof target, ATTN_ARCH_CPU, 1024};
    OK(attn_query(&target, &config, NULL, &error));
    target.workers++;
    INVALID("target.workers", attn_query(&target, &config, NULL, &error));
    target.workers = -1;
    INVALID("target.workers", attn_query(&target, &config, NULL, &error));
}

static attn_variant variant_of(const attn_target *target, int32_t index) {
    attn_variant variant = {.struct_size = sizeof variant};
    OK(attn_variant_describe(target, index, &variant, &error));
    return variant;
}

static int32_t count_of(const attn_target *target) {
    int32_t count = -1;
    OK(attn_variant_count(target, &count, &error));
    return count;
}

/* A layer that the variant says it takes, and no slower tier may have. */
static attn_config config_for(const attn_variant *variant) {
    attn_config config = small_config();
    config.kv_heads = config.q_heads;
    config.qk_dim = variant->head_dim;
    config.v_dim = variant->v_dim;
    config.q_dtype = variant->q_dtype ? variant->q_dtype : ATTN_F32;
    config.k_dtype = variant->kv_dtype;
    config.scale_group = variant->kv_dtype == ATTN_E2M1X2 ? 16 : 0; /* its kernels need scales */
    config.page_size = 16;
    config.max_tokens = 2048;
    config.max_q_len = variant->max_rows;
    config.min_tier = variant->tier;
    return config;
}

START_TEST(each_listed_variant_answers_for_its_layer) {
    const attn_target *target = &targets[_i];
    const int32_t count = count_of(target);
    for (int32_t i = 0; i < count; i++) {
        const attn_variant variant = variant_of(target, i);
        const attn_config config = config_for(&variant);
        attn_support support = {.struct_size = sizeof support};
        OK(attn_query(target, &config, &support, &error));
        ck_assert_uint_ge(support.tier, variant.tier);
        ck_assert_uint_gt(support.state_bytes, 0);
        int32_t named = 0;
        for (int32_t other = 0; other < count; other++)
            named += strcmp(variant_of(target, other).kernel, support.kernel) == 0;
        ck_assert_int_eq(named, 1);
    }
    attn_variant variant = {.struct_size = sizeof variant};
    INVALID("index", attn_variant_describe(target, count, &variant, &error));
    INVALID("index", attn_variant_describe(target, -1, &variant, &error));
}

/* Layers whose tuned kernel on sm90 is one made for them. */
static const struct {
    attn_dtype k_dtype;
    int32_t qk_dim;
    int32_t v_dim;
    uint32_t inputs;
    int32_t max_q_len;
    const char *kernel;
} choices[] = {
    {ATTN_BF16, 192, 128, 0, 0, "attn_sm90_mixed_bf16_d192v128"},
    {ATTN_BF16, 160, 96, ATTN_INPUT_SINKS, 0, "attn_sm90_mixed_bf16_d192v128"},
    {ATTN_BF16, 72, 72, 0, 0, "attn_sm90_mixed_bf16_d80"},
    {ATTN_BF16, 96, 96, 0, 0, "attn_sm90_mixed_bf16_d96"},
    {ATTN_BF16, 192, 192, 0, 0, "attn_sm90_mixed_bf16_d192"},
    {ATTN_BF16, 200, 128, 0, 0, "attn_sm90_mixed_bf16_d256"},
    {ATTN_BF16, 192, 128, 0, 1, "attn_sm90_decode_bf16_d256"},
    {ATTN_BF16, 128, 128, ATTN_INPUT_PREFIXES, 0, "attn_sm90_ranged_bf16_d128"},
    {ATTN_BF16, 128, 128, ATTN_INPUT_ALIBI, 0, "attn_sm90_alibi_bf16_d128"},
    {ATTN_BF16, 64, 64, ATTN_INPUT_ALIBI | ATTN_INPUT_SOFT_CAP, 0, "attn_sm90_alibi_bf16_d64"},
    {ATTN_BF16, 128, 128, ATTN_INPUT_ALIBI | ATTN_INPUT_MASK, 0, "attn_sm90_biased_bf16_d128"},
    {ATTN_BF16, 256, 256, ATTN_INPUT_BIAS, 0, "attn_sm90_biased_bf16_d256"},
    {ATTN_I8, 128, 128, ATTN_INPUT_MASK, 0, "attn_sm90_masked_bf16_i8_d128"},
    {ATTN_E5M2, 128, 128, ATTN_INPUT_ALIBI, 0, "attn_sm90_alibi_bf16_e5m2_d128"},
    {ATTN_BF16, 576, 512, 0, 0, "attn_sm90_mla_bf16_d576"},
    {ATTN_BF16, 576, 512, ATTN_INPUT_MASK, 0, "attn_sm90_mla_masked_bf16_d576"},
    {ATTN_U4X2, 512, 512, ATTN_INPUT_TOKEN_SCALES, 0, "attn_sm90_mla_general_bf16_any_d576"},
    {ATTN_BF16, 80, 80, ATTN_INPUT_ALIBI, 0, "attn_sm90_alibi_bf16_d80"},
    {ATTN_BF16, 576, 520, 0, 0, "attn_fallback"},
};

/* Runs outside any test, so it must not use Check's assertions. */
static bool is_built(const attn_target *target, const char *kernel) {
    attn_variant variant = {.struct_size = sizeof variant};
    for (int32_t i = 0; attn_variant_describe(target, i, &variant, NULL) == ATTN_OK; i++)
        if (strcmp(variant.kernel, kernel) == 0)
            return true;
    return false;
}

static const attn_target sm90 = {sizeof sm90, ATTN_ARCH_SM90, 0};

START_TEST(a_layer_gets_the_kernel_that_is_made_for_it) {
    attn_config config = small_config();
    config.q_dtype = ATTN_BF16;
    config.k_dtype = choices[_i].k_dtype;
    config.qk_dim = choices[_i].qk_dim;
    config.v_dim = choices[_i].v_dim;
    config.inputs = choices[_i].inputs;
    config.max_tokens = 2048;
    config.max_q_len = choices[_i].max_q_len;
    attn_support support = {.struct_size = sizeof support};
    OK(attn_query(&sm90, &config, &support, &error));
    ck_assert_str_eq(support.kernel, choices[_i].kernel);
}

/* GPUs that run an older one's kernels, and the blocks of a general mma.sync kernel that their
 * shared memory holds for each SM. The last four have no row in the library's table. */
static const struct {
    attn_arch arch;
    attn_arch runs_as;
    int32_t blocks_per_sm;
} relatives[] = {
    {80, 80, 2},  {86, 86, 1},  {87, 80, 2}, {89, 86, 1}, {100, 80, 2}, {103, 80, 2},
    {120, 86, 1}, {121, 86, 1}, {76, 75, 1}, {88, 86, 1}, {91, 86, 1},  {990, 86, 1},
};

START_TEST(a_gpu_lists_the_kernels_of_its_relative) {
    const attn_target target = {sizeof target, relatives[_i].arch, 0};
    const attn_target relative = {sizeof relative, relatives[_i].runs_as, 0};
    ck_assert_int_eq(count_of(&target), count_of(&relative));
    for (int32_t i = 0; i < count_of(&target); i++) {
        const attn_variant own = variant_of(&target, i);
        const attn_variant wanted = variant_of(&relative, i);
        ck_assert_str_eq(own.kernel, wanted.kernel);
    }
}

static uint64_t scratch_on(attn_arch arch, int32_t sms, uint32_t inputs, const char *kernel) {
    const attn_target target = {sizeof target, arch, sms};
    attn_config config = small_config();
    config.q_dtype = ATTN_F16;
    config.qk_dim = config.v_dim = 128;
    config.inputs = inputs;
    config.max_tokens = 2048;
    attn_support support = {.struct_size = sizeof support};
    OK(attn_query(&target, &config, &support, &error));
    ck_assert_str_eq(support.kernel, kernel);
    return support.scratch_bytes;
}

static const char *general_kernel_of(attn_arch arch) {
    return arch < ATTN_ARCH_SM80 ? "attn_sm75_general_f16_d128" : "attn_sm80_general_f16_d128";
}

static uint64_t general_scratch_on(attn_arch arch, int32_t sms) {
    return scratch_on(arch, sms, ATTN_INPUT_ALIBI, general_kernel_of(arch));
}

/* A plan's scratch grows with its blocks, and sm75 and sm86 have one for each SM. */
START_TEST(shared_memory_sets_the_blocks_of_an_sm) {
    const attn_arch single = relatives[_i].runs_as == 75 ? ATTN_ARCH_SM75 : ATTN_ARCH_SM86;
    ck_assert_uint_gt(general_scratch_on(single, 20), general_scratch_on(single, 10));
    ck_assert_uint_eq(general_scratch_on(relatives[_i].arch, 10),
                      general_scratch_on(single, 10 * relatives[_i].blocks_per_sm));
}

START_TEST(a_small_sm_holds_two_blocks_of_the_compact_kernel) {
    ck_assert_uint_eq(scratch_on(ATTN_ARCH_SM86, 10, 0, "attn_sm80_compact_f16_d128"),
                      scratch_on(ATTN_ARCH_SM80, 10, 0, "attn_sm80_mixed_f16_d128"));
}

/* At the largest capacities, where each way of splitting would take the most. */
static void expect_bounded_scratch(const attn_target *target, attn_config config) {
    attn_support support = {.struct_size = sizeof support};
    for (config.max_requests = 1; config.max_requests <= ATTN_MAX_REQUESTS;
         config.max_requests *= 2) {
        OK(attn_query(target, &config, &support, &error));
        ck_assert_uint_le(support.scratch_bytes, 128 << 20);
    }
}

START_TEST(scratch_stays_within_128_mib) {
    const attn_target target = {sizeof target, targets[_i].arch, 1024};
    for (int32_t i = 0; i < count_of(&target); i++) {
        const attn_variant variant = variant_of(&target, i);
        attn_config config = config_for(&variant);
        config.min_tier = ATTN_TIER_ANY;
        config.kv_heads = 1;
        for (config.q_heads = 1; config.q_heads <= ATTN_MAX_HEADS; config.q_heads *= 32) {
            config.max_tokens = config.q_heads > 64 ? (1 << 30) / config.q_heads : ATTN_MAX_TOKENS;
            attn_config invariant = config;
            attn_config shared = config;
            invariant.flags |= ATTN_PLAN_BATCH_INVARIANT;
            shared.inputs |= ATTN_INPUT_PREFIXES;
            expect_bounded_scratch(&target, config);
            expect_bounded_scratch(&target, invariant);
            expect_bounded_scratch(&target, shared);
        }
    }
}

START_TEST(a_target_runs_f32_exactly_if_the_build_has_kernels_for_it) {
    const attn_config config = small_config();
    const attn_target by_default = {sizeof by_default, targets[_i].arch, 0};
    attn_support given = {.struct_size = sizeof given};
    attn_support found = {.struct_size = sizeof found};
    if (count_of(&by_default) == 0) {
        ck_assert_uint_ne(by_default.arch, ATTN_ARCH_CPU);
        ck_assert_uint_eq(attn_query(&by_default, &config, &found, &error), ATTN_UNSUPPORTED);
        ck_assert_str_ne(error.message, "");
        error = (attn_error){0};
        return;
    }
    OK(attn_query(&by_default, &config, &found, &error));
    OK(attn_query(&targets[_i], &config, &given, &error));
    ck_assert_uint_eq(found.tier, ATTN_TIER_PLAIN);
    ck_assert_mem_eq(&found, &given, sizeof found);
}

Suite *queries_suite(void) {
    TCase *tests = tcase_create("queries");
    tcase_add_loop_test(tests, a_query_and_a_plan_refuse_alike_before_allocating, 0,
                        COUNT(refusals));
    tcase_add_test(tests, the_rows_of_a_kv_head_are_limited);
    tcase_add_test(tests, bad_targets_are_refused);
    tcase_add_loop_test(tests, each_listed_variant_answers_for_its_layer, 0, COUNT(targets));
    for (int i = 0; i < COUNT(choices); i++) {
        if (is_built(&sm90, choices[i].kernel))
            tcase_add_loop_test(tests, a_layer_gets_the_kernel_that_is_made_for_it, i, i + 1);
        else
            printf("skipped: this build has no %s\n", choices[i].kernel);
    }
    tcase_add_loop_test(tests, a_gpu_lists_the_kernels_of_its_relative, 0, COUNT(relatives));
    for (int i = 0; i < COUNT(relatives); i++) {
        const attn_target relative = {sizeof relative, relatives[i].runs_as, 0};
        if (is_built(&relative, general_kernel_of(relative.arch)))
            tcase_add_loop_test(tests, shared_memory_sets_the_blocks_of_an_sm, i, i + 1);
        else
            printf("skipped: this build has no %s\n", general_kernel_of(relative.arch));
    }
    const attn_target sm80 = {sizeof sm80, ATTN_ARCH_SM80, 0};
    if (is_built(&sm80, general_kernel_of(sm80.arch)))
        tcase_add_test(tests, a_small_sm_holds_two_blocks_of_the_compact_kernel);
    tcase_add_loop_test(tests, scratch_stays_within_128_mib, 0, COUNT(targets));
    tcase_add_loop_test(tests, a_target_runs_f32_exactly_if_the_build_has_kernels_for_it, 0,
                        COUNT(targets));
    Suite *suite = suite_create("queries");
    suite_add_tcase(suite, tests);
    return suite;
}
