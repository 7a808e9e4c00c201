/* Every kernel that the build lists for the target is reached, and is right. */
#include <string.h>

#include "support/suites.h"
#include "support/trial.h"

enum {
    GROUP = 4,
    ODD_GROUP = 13 /* leaves so many of a tile's rows unused that TMA does not load its queries */
};

static attn_variant variant_at(int index) {
    attn_variant variant = {.struct_size = sizeof variant};
    CALL(attn_variant_describe, &harness.target, index, &variant);
    return variant;
}

static bool reaches(const struct problem *problem, const attn_variant *variant) {
    const attn_config config = problem_config(problem);
    attn_support support = {.struct_size = sizeof support};
    CALL(attn_query, &harness.target, &config, &support);
    return strcmp(support.kernel, variant->kernel) == 0;
}

/* Gives `problem` the variant's shape, and two KV heads. */
static struct problem shaped_for(const attn_variant *variant, struct problem problem) {
    const int group = problem.q_heads ? problem.q_heads / 2 : GROUP;
    problem.q_heads = 2 * group;
    problem.kv_heads = 2;
    problem.dim = variant->head_dim;
    problem.v_dim = variant->v_dim;
    problem.max_q_len = variant->max_rows / group;
    if (variant->tier != ATTN_TIER_PLAIN && variant->head_dim == ATTN_MAX_HEAD_DIM)
        problem.pool = problem.pool ? problem.pool : POOL_V_IN_K;
    if (problem.k_dtype == ATTN_E2M1X2)
        problem.scale_group = 16;
    if (strstr(variant->kernel, "_mla_grouped_")) {
        problem.scale_group = 128;
        problem.k_tail = 64;
        problem.tail_dtype = variant->q_dtype;
        problem.pool = POOL_V_IN_K;
    }
    if (problem.scale_group) /* only the plain tier takes groups' scales that are not packed */
        problem.options &= ~STRIDED_LISTS;
    if (strstr(variant->kernel, "_mla_sparse_")) {
        problem.page_budget = 250;
        problem.selection_size = 1;
    }
    if (strstr(variant->kernel, "_windowed_")) /* four blocks, with a tile's tokens */
        problem.window = 320 - 192 / group;
    if (problem.k_dtype == ATTN_U4X2) {
        problem.token_scales = ATTN_F16;
        problem.zeros = ZEROS_INTERLEAVED;
    }
    return problem;
}

/* Asks for rarer and rarer features, until no faster kernel takes the problem. */
static struct problem steered_to(const attn_variant *variant, struct problem problem) {
    if (variant->tier == ATTN_TIER_PLAIN && !reaches(&problem, variant)) {
        problem.options |= SHIFT_Q;
        return problem;
    }
    if (strstr(variant->kernel, "_to_f16_"))
        problem.out_dtype = ATTN_F16;
    if (strstr(variant->kernel, "_narrowing_"))
        problem.out_dtype = ATTN_E5M2;
    if (strstr(variant->kernel, "_capped_"))
        problem.soft_cap = 30;
    if (strstr(variant->kernel, "_alibi_"))
        problem.options |= ALIBI;
    if (strstr(variant->kernel, "_writing_"))
        problem.new_keys = NEW_KEYS_MOVED;
    if (strstr(variant->kernel, "_ranged_"))
        problem.options |= KEY_RANGES;
    if (strstr(variant->kernel, "_biased_"))
        problem.mask = ATTN_F32;
    if (!reaches(&problem, variant))
        problem.positions = SCATTERED;
    if (!reaches(&problem, variant)) {
        problem.positions = IN_ORDER;
        problem.options |= ANNOUNCE_MASK;
    }
    if (!reaches(&problem, variant) && !problem.token_scales)
        problem.token_scales = ATTN_F32;
    if (!reaches(&problem, variant))
        problem.rope = 32;
    return problem;
}

static void check_on(const attn_variant *variant, struct problem problem) {
    problem = steered_to(variant, shaped_for(variant, problem));
    const int mark = scope_mark();
    struct trial *trial = trial_open(&problem);
    EXPECT(strcmp(trial->support.kernel, variant->kernel) == 0, "got %s, want %s",
           trial->support.kernel, variant->kernel);
    for (int batch = 0; batch < trial->batches.count; batch++)
        trial_check(trial, batch);
    scope_release(mark);
}

static attn_dtype first_q_dtype(const attn_variant *variant) {
    if (variant->q_dtype)
        return variant->q_dtype;
    return variant->tier == ATTN_TIER_PLAIN ? ATTN_F32 : ATTN_F16;
}

/* One batch with whole and split work, of each kind that the variant takes. */
static const char *mixed_batch(const attn_variant *variant) {
    const int longest = variant->max_rows ? variant->max_rows / GROUP : 35;
    return text("1:33 %d:%d 0:5 1:1100 %d:150", longest, longest, longest);
}

START_TEST(each_variant_once) {
    const attn_variant variant = variant_at(_i);
    check_on(&variant,
             (struct problem){mixed_batch(&variant), CAUSAL | NO_SPARE,
                              .dtype = first_q_dtype(&variant), .k_dtype = variant.kv_dtype});
}

/* First, two workers take many items each, from both queues, so that their rings of jobs and of
 * blocks wrap around. Then four workers split a request into few enough splits for an MLA kernel to
 * combine them early, and take one wave of tiles. A bf16 variant shares its code with the f16 one,
 * so it is given the rarer paths: rows copied one by one, and V apart from K. */
START_TEST(each_variant_on_few_workers) {
    const attn_variant variant = variant_at(_i);
    const int many = variant.tier == ATTN_TIER_TUNED ? 9 : 3; /* only those have a ring of jobs */
    struct problem problem = {text("1:200 1:3*%d+4 9:9*%d+3 9:400 48:50", many, many), CAUSAL,
                              .workers = 2, .dtype = first_q_dtype(&variant),
                              .k_dtype = variant.kv_dtype};
    if (strstr(variant.kernel, "bf16")) {
        problem.batches = text("1:200 1:3*%d+4 3:5*%d+3 3:400 15:50", many, many);
        problem.q_heads = 2 * ODD_GROUP;
        problem.page_size = 1;
        problem.pool = POOL_HND;
    }
    check_on(&variant, problem);
    problem.batches = variant.max_rows ? "1:1000" : "1:1000|40:300";
    problem.q_heads = 2;
    problem.workers = 4;
    check_on(&variant, problem);
}

START_TEST(each_variant_on_each_kind_of_batch) {
    const attn_variant variant = variant_at(_i);
    const int most = variant.max_rows / GROUP;
    const char *batches =
        most ? text(DECODE "|%d:%d 1:1|%d:257 %d:64", most, most, most, (most + 1) / 2)
             : DECODE "|" PREFILL "|" APPEND "|20:2100";
    check_on(&variant, (struct problem){batches, CAUSAL, .dtype = first_q_dtype(&variant),
                                        .k_dtype = variant.kv_dtype});
}

/* A KV head's rows take several decode items: whole, then in a few splits, and then in more. */
START_TEST(each_variant_on_a_short_batch) {
    const attn_variant variant = variant_at(_i);
    check_on(&variant,
             (struct problem){"35:35 1:9 5:40|9:900|5:4000", CAUSAL, .short_batches = true,
                              .dtype = first_q_dtype(&variant), .k_dtype = variant.kv_dtype});
}

/* The types that a variant chooses among at run time, and no causal mask. */
START_TEST(each_variant_on_its_other_types) {
    static const attn_dtype formats[] = {QUANTISED_TYPE_LIST};
    const attn_variant variant = variant_at(_i);
    for (int i = 0; i < (variant.kv_dtype ? 1 : COUNT(formats)); i++) {
        const attn_dtype any_q = i % 2 ? ATTN_BF16 : ATTN_F16;
        check_on(&variant,
                 (struct problem){mixed_batch(&variant), .page_size = 32, .pool = POOL_HND,
                                  .dtype = variant.q_dtype ? variant.q_dtype : any_q,
                                  .k_dtype = variant.kv_dtype ? variant.kv_dtype : formats[i]});
    }
}

/* Whole blocks of pages this small have a loader of their own. */
START_TEST(each_variant_on_small_pages) {
    const attn_variant variant = variant_at(_i);
    check_on(&variant,
             (struct problem){variant.max_rows ? "2:300" : "1:70 35:420",
                              CAUSAL | (_i % 2 ? STRIDED_LISTS : 0), .page_size = 1 << _i % 3,
                              .dtype = first_q_dtype(&variant), .k_dtype = variant.kv_dtype});
}

START_TEST(a_schedule_of_many_requests) {
    trial_check(trial_open(&(struct problem){"1:20 0:1*4200 5:20", CAUSAL, .workers = 2}), 0);
}

START_TEST(a_plain_variant_backs_the_others) {
    int32_t count = 0;
    CALL(attn_variant_count, &harness.target, &count);
    bool plain = false;
    for (int i = 0; i < count; i++)
        plain |= variant_at(i).tier == ATTN_TIER_PLAIN;
    EXPECT(plain, "none of the %d variants is plain", count);
}

/* Whether to run a variant under racecheck. One head dim stands for the others, except in tuned
 * prefill and MLA kernels, whose synchronisation differs by the slabs in a row. There e4m3 stands
 * for the other formats of 8 bits. */
static bool stands_for_a_family(int index) {
    attn_variant variant = {.struct_size = sizeof variant};
    attn_variant_describe(&harness.target, index, &variant, NULL);
    if (variant.tier == ATTN_TIER_TUNED && !variant.max_rows)
        return variant.head_dim % 64 == 0 && variant.kv_dtype != ATTN_E5M2 &&
               variant.kv_dtype != ATTN_I8;
    return variant.head_dim == 128 || variant.head_dim == ATTN_MAX_HEAD_DIM;
}

Suite *variants_suite(void) {
    int32_t count = 0; /* if the call fails, so does the last test */
    attn_variant_count(&harness.target, &count, NULL);
    Suite *suite = suite_create("variants");
    suite_add_range(suite, each_variant_once, 0, count, SANITIZED_BUT_FOR_RACES);
    for (int i = 0; i < count; i++)
        suite_add_range(suite, each_variant_on_few_workers, i, i + 1,
                        stands_for_a_family(i) ? SANITIZED : SANITIZED_BUT_FOR_RACES);
    if (harness.target.arch == ATTN_ARCH_SM90)
        suite_add_range(suite, each_variant_on_a_short_batch, 0, count, SANITIZED_BUT_FOR_RACES);
    suite_add_sanitized(suite, a_schedule_of_many_requests, 1);
    suite_add(suite, each_variant_on_each_kind_of_batch, count);
    suite_add(suite, each_variant_on_its_other_types, count);
    suite_add(suite, each_variant_on_small_pages, count);
    suite_add(suite, a_plain_variant_backs_the_others, 1);
    return suite;
}
