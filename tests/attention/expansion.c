/* Prefill on a copy of the cache that is dequantised once. Other suites reach that by one of their
 * routes. These tests check which runs make a copy, by what they leave in the caller's scratch. */
#include <math.h>

#include "support/suites.h"
#include "support/trial.h"

#define EXPANDS .expands = true, .workers = 2
#define BYTES .k_dtype = ATTN_I8, .token_scales = ATTN_F32

static bool has_expansion(void) {
    if (harness.options.device == ATTN_DEVICE_CPU)
        skip("the CPU back end expands no cache");
    return harness.options.device != ATTN_DEVICE_CPU;
}

/* So few workers keep their splits at the start of scratch, far before the copy of V. */
static bool has_made_a_copy(const struct trial *trial) {
    const struct buffer *scratch = trial->scratch.buffer;
    buffer_download(scratch);
    for (size_t at = (size_t)32 << 20; at < scratch->bytes; at += 16)
        if ((unsigned char)scratch->host[at] != POISON)
            return true;
    return false;
}

static const struct {
    bool copies;
    struct problem problem;
} choices[] = {
    {true, {WHOLE, CAUSAL, ATOM}},
    {true, {WHOLE, CAUSAL, .rope = 64, .q_tail = 16, .k_tail = 16}},
    {true,
     {WHOLE, CAUSAL, .k_dtype = ATTN_I8, .v_dtype = ATTN_E5M2, .dtype = ATTN_E4M3,
      .out_dtype = ATTN_F16}},
    {true, {WHOLE, CAUSAL, .k_dtype = ATTN_E4M3, .dim = 72}},
    {true, {"300:9000", CAUSAL, .q_heads = 24, .kv_heads = 24, ATOM}},
    {true, {"900:900 1:70", CAUSAL, .k_dtype = ATTN_E4M3, .dim = 64}},
    {true, {WHOLE, CAUSAL, BYTES, .dtype = ATTN_BF16}},
    {false, {DECODE "|" PREFILL, CAUSAL, ATOM}},
    {false, {WHOLE, CAUSAL | INVARIANT, ATOM}},
    {false, {WHOLE, CAUSAL, .rope = 40}},
    {false, {WHOLE, CAUSAL, .rope = 128, .out_dtype = ATTN_F32}},
    {false, {"40:9000", CAUSAL, .window = 50, .q_heads = 64, .kv_heads = 32, ATOM}},
};

START_TEST(which_runs_copy) {
    if (!has_expansion())
        return;
    struct problem problem = choices[_i].problem;
    problem.options |= CALLER_SCRATCH;
    problem.expands = true;
    problem.workers = 2;
    struct trial *trial = trial_open(&problem);
    if (trial->support.tier == ATTN_TIER_PLAIN) {
        skip("this build has no tensor-core kernel for the problem");
        return;
    }
    trial_check(trial, 0);
    EXPECT(has_made_a_copy(trial) == choices[_i].copies, "the run made %s copy",
           choices[_i].copies ? "no" : "a");
}

static double queries_past_f16(char tensor, int index) {
    return tensor == 'q' ? 1e6 / (1 + index % 4) : NAN;
}

static const struct problem beside_others[] = {
    /* The copy has room for only some requests: the first is too long, and the rest too many. */
    {"20:9000 1:70 20:3000*4 30:100", CAUSAL, .window = 40, .q_heads = 64, .kv_heads = 32, ATOM,
     EXPANDS},
    /* A request that is too long goes in passes, beside short ones. Then its values do not fit f16.
     */
    {"1:70 300:9000 30:100|200:12000", CAUSAL | HEAD_SCALES, .q_heads = 24, .kv_heads = 24,
     .rope = 64, BYTES, EXPANDS},
    {"300:9000 30:100", CAUSAL, .q_heads = 24, .kv_heads = 24, BYTES, .token_scale = 1e7F,
     .scale = 1e-8F, .out_dtype = ATTN_F32, EXPANDS},
    /* Under bf16 queries this copy is f16. Then the queries do not fit that. */
    {"1:70 300:9000 30:100", CAUSAL, .q_heads = 24, .kv_heads = 24, .dtype = ATTN_BF16, BYTES,
     EXPANDS},
    {WHOLE, CAUSAL, .dtype = ATTN_BF16, .rope = 64, BYTES, EXPANDS},
    {WHOLE, CAUSAL, .dtype = ATTN_BF16, .fill = queries_past_f16, .scale = 1e-7F, BYTES, EXPANDS},
    /* More requests than the expanding kernel lists. */
    {"9:20*600 1:5", CAUSAL, .dim = 64, BYTES, EXPANDS},
    /* Tiles of the copy have more rows than those of the work list, and are split. */
    {"100:6000|" WHOLE, CAUSAL | HEAD_SCALES, .dim = 80, .dtype = ATTN_BF16, .rope = 32, ATOM,
     .expands = true, .workers = 30},
    {WHOLE, CAUSAL | ROPE_INTERLEAVED, .window = 20, .keep_first = 4, .rope = 48, .dim = 72, BYTES,
     .q_heads = 15, .kv_heads = 5, EXPANDS},
};

START_TEST(copies_beside_other_work) {
    if (has_expansion())
        problem_check(&beside_others[_i]);
}

START_TEST(slight_copies) {
    static const struct problem problems[] = {
        {SLIGHT, CAUSAL | NO_SPARE, .rope = 128, ATOM, EXPANDS},
        {SLIGHT, CAUSAL | NO_SPARE, .dim = 72, BYTES, EXPANDS},
    };
    if (has_expansion())
        problem_check(&problems[_i]);
}

/* The plan's own kernel must take over for one run, and name the fault. */
START_TEST(a_bad_page_spoils_one_request) {
    if (!has_expansion())
        return;
    const struct problem problem = {WHOLE, CAUSAL | CALLER_SCRATCH, .layout = ATTN_LAYOUT_TABLE,
                                    ATOM, EXPANDS};
    struct trial *trial = trial_open(&problem);
    const uint64_t bits = trial_check(trial, 0);
    EXPECT(has_made_a_copy(trial) || trial->support.tier == ATTN_TIER_PLAIN,
           "the run made no copy");
    const double page = GET(&trial->pages, 1, 2);
    PUT(-7, &trial->pages, 1, 2);
    buffer_upload(trial->pages.buffer);
    trial_clear(trial);
    trial_launch(trial, harness.stream);
    expect_fault(trial->plan, ATTN_FAULT_PAGE_ID, 1, -7, "cache.pages");
    trial_verify_except(trial, 1);

    PUT(page, &trial->pages, 1, 2);
    buffer_upload(trial->pages.buffer);
    trial_clear(trial);
    trial_launch(trial, harness.stream);
    EXPECT(trial_verify(trial) == bits, "the next good run has other bits");
}

/* A step's layers follow one schedule. The first run of the second batch finds nothing to expand,
 * and leaves its lists to the next. */
START_TEST(layers_share_a_schedule) {
    if (!has_expansion())
        return;
    const struct problem problem = {WHOLE "|1:40*60+9|" WHOLE, CAUSAL, ATOM, EXPANDS};
    struct trial *trial = trial_open(&problem);
    for (int batch = 0; batch < trial->batches.count; batch++) {
        const uint64_t bits = trial_check(trial, batch);
        for (int layer = 1; layer < 3; layer++) {
            trial_clear(trial);
            CALL(attn_plan_run, trial->plan, &trial->cache, &trial->args, harness.stream);
            EXPECT(trial_verify(trial) == bits, "layer %d has other bits", layer);
        }
    }
}

Suite *expansion_suite(void) {
    Suite *suite = suite_create("expansion");
    suite_add(suite, which_runs_copy, COUNT(choices));
    suite_add(suite, copies_beside_other_work, COUNT(beside_others));
    suite_add_sanitized(suite, slight_copies, 2);
    suite_add(suite, layers_share_a_schedule, 1);
    suite_add(suite, a_bad_page_spoils_one_request, 1);
    return suite;
}
