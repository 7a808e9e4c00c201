/* Batches that are one wave of short tiles, which on sm90 have a main loop of their own. */
#include "support/suites.h"
#include "support/trial.h"

/* Lengths on both sides of a block of 64 keys and of a tile, and enough keys to wrap the ring. Some
 * queries come before their first key, and one request has no keys. */
#define PROMPTS "5:5|63:63|65:65|128:128|70:250|40:3 9:0 33:64 0:7 31:129"
/* A tile for each of four workers, which is therefore not split. */
#define ONE_EACH "32:600 32:513"
/* Few tiles of many keys, which are split. They have rows for one, two and three warpgroups. */
#define DRAFTS "5:4099|16:3000 17:130|33:2500|40:700 9:1300 5:0"
#define FP8 .dtype = ATTN_E4M3
#define FP8_CACHE .dtype = ATTN_BF16, .k_dtype = ATTN_E4M3

static const struct problem prompts[] = {
    {PROMPTS, CAUSAL, .dtype = ATTN_BF16},
    {PROMPTS, SINKS | HEAD_SCALES | BASE2, .dim = 64, .page_size = 1, .out_scale = 3},
    {PROMPTS, CAUSAL | GAPS | HEAD_MAJOR, .dim = 72, .page_size = 24, .q_heads = 7},
    {PROMPTS, CAUSAL | FUSED_QKV, .dim = 96, .layout = ATTN_LAYOUT_RAGGED, .window = 50},
    {PROMPTS, CAUSAL | INDIRECT, .dim = 192, .v_dim = 128, .layout = ATTN_LAYOUT_CSR},
    {PROMPTS, CAUSAL | NO_LSE, .dim = 192, .layout = ATTN_LAYOUT_PADDED, .chunk = 48},
    {PROMPTS, CAUSAL | STRIDED_LISTS | INDIRECT, .dim = 256, .dtype = ATTN_BF16, .soft_cap = 20},
    {PROMPTS, CAUSAL, .dim = 64, .q_heads = 8, .kv_heads = 1, .window = 128, .v_dim = 40},
    {PROMPTS, CAUSAL, .soft_cap = 20},
    {ONE_EACH, CAUSAL, .workers = 4},
    {ONE_EACH, 0, .workers = 4, .dim = 256},
    {"5:1500*60+7", CAUSAL, .dtype = ATTN_BF16}, /* long, but limited by memory */
    {PROMPTS, CAUSAL | ZERO_PADDING},
    {PROMPTS, CAUSAL | HEAD_SCALES, FP8_CACHE},
    {PROMPTS, CAUSAL | Q_SCALES | SCALE_TENSORS, FP8, .page_size = 24},
    {PROMPTS, CAUSAL | Q_SCALES | HEAD_SCALES, FP8, .dim = 96},
    {PROMPTS, CAUSAL | SINKS, .k_dtype = ATTN_E4M3, .window = 50},
    {DRAFTS, CAUSAL | SINKS | HEAD_SCALES, .dtype = ATTN_BF16, .out_scale = 3},
    {DRAFTS, CAUSAL | ZERO_PADDING | HEAD_MAJOR, .dim = 64},
    {DRAFTS, CAUSAL | CALLER_SCRATCH, .dim = 72, .q_heads = 7, .page_size = 1},
    {DRAFTS, CAUSAL, .dim = 192, .v_dim = 128, .window = 1000},
    {DRAFTS, 0, .dim = 256, .soft_cap = 20, .workers = 24},
    {DRAFTS, CAUSAL | HEAD_SCALES, FP8_CACHE},
    {DRAFTS, CAUSAL | Q_SCALES | SCALE_TENSORS, FP8},
    /* The pipelined loop takes these. */
    {PROMPTS, CAUSAL, .out_dtype = ATTN_F32},
    {DRAFTS, CAUSAL, .out_dtype = ATTN_F32},
};

START_TEST(prompts_match_the_reference) {
    struct problem problem = prompts[_i];
    problem_check(&problem);
    problem.short_batches = true;
    problem_check(&problem);
}

static const struct problem wrapping[] = {
    {"32:330", CAUSAL | NO_SPARE, .workers = 2, .dim = 64},
    {"32:330", CAUSAL | NO_SPARE, .workers = 2},
    {"32:330", CAUSAL | NO_SPARE, .workers = 2, .dim = 256},
    /* These are split, with a warpgroup and a worker idle. */
    {"5:640", CAUSAL | NO_SPARE, .workers = 5},
    {"5:640", CAUSAL | NO_SPARE, .workers = 5, FP8_CACHE},
    {"5:640", CAUSAL | NO_SPARE, .workers = 5, FP8},
};

START_TEST(a_ring_that_wraps) {
    problem_check(&wrapping[_i]);
}

/* The items that one batch leaves must not serve the next, nor change between layers. */
START_TEST(layers_and_batches_in_turn) {
    struct trial *trial =
        trial_open(&(struct problem){"100:100|20:30|" MIXED "|9:3000|60:90", CAUSAL});
    for (int batch = 0; batch < trial->batches.count; batch++) {
        const uint64_t bits = trial_check(trial, batch);
        trial_clear(trial);
        CALL(attn_plan_run, trial->plan, &trial->cache, &trial->args, harness.stream);
        EXPECT(trial_verify(trial) == bits, "the next layer has other bits");
    }
}

/* A bad page id, and then a request that lies outside the table. Tiles are whole, and then split.
 */
START_TEST(bad_metadata_spoils_one_request) {
    const bool is_outside = _i % 2;
    struct trial *trial = trial_open(
        &(struct problem){_i < 2 ? "30:50 40:100 20:20" : "30:50 40:3000 20:2000",
                          CAUSAL | (is_outside ? INDIRECT : 0), .layout = ATTN_LAYOUT_TABLE});
    trial_check(trial, 0);
    if (is_outside)
        PUT(-7, &trial->rows, 1);
    else
        PUT(-7, &trial->pages, 1, 2);
    buffer_upload(is_outside ? trial->rows.buffer : trial->pages.buffer);
    trial_clear(trial);
    trial_launch(trial, harness.stream);
    if (is_outside)
        expect_fault(trial->plan, ATTN_FAULT_TABLE, 1, _i < 2 ? 100 : 3000, "cache.rows");
    else
        expect_fault(trial->plan, ATTN_FAULT_PAGE_ID, 1, -7, "cache.pages");
    trial_verify_except(trial, 1);
    EXPECT(trial_row_is_nan(trial, 69, 0), "the spoiled request's last row is not NaN");
}

Suite *brief_suite(void) {
    Suite *suite = suite_create("brief");
    suite_add(suite, prompts_match_the_reference, COUNT(prompts));
    suite_add_sanitized(suite, a_ring_that_wraps, COUNT(wrapping));
    suite_add(suite, layers_and_batches_in_turn, 1);
    suite_add(suite, bad_metadata_spoils_one_request, 4);
    return suite;
}
