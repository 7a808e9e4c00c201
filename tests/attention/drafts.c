/* Plans for 17 to 32 rows a request, which on sm90 have a decode loop with two blocks of rows. */
#include "support/suites.h"
#include "support/trial.h"

/* With four heads to a group: rows on both sides of 16, whole and split, and with no keys. */
#define DRAFTS "5:5|8:70 1:33 4:16 0:9 5:257 7:3 6:0|5:3000 1:700 8:1100|6:40*150+1"
#define UP_TO_8 .max_q_len = 8

static const struct problem drafts[] = {
    {DRAFTS, CAUSAL, UP_TO_8, .dtype = ATTN_BF16},
    {DRAFTS, SINKS | HEAD_SCALES | BASE2, UP_TO_8, .dim = 64, .page_size = 1, .out_scale = 3},
    {DRAFTS, CAUSAL | GAPS | HEAD_MAJOR, UP_TO_8, .dim = 72, .v_dim = 40, .page_size = 24},
    {DRAFTS, CAUSAL | FUSED_QKV, UP_TO_8, .layout = ATTN_LAYOUT_RAGGED, .window = 50},
    {DRAFTS, CAUSAL | ZERO_PADDING, UP_TO_8, .soft_cap = 20, .chunk = 48, .out_dtype = ATTN_F32},
    {DRAFTS, CAUSAL, .max_q_len = 4, .q_heads = 7, .workers = 3},
    {DRAFTS, CAUSAL, .max_q_len = 1, .q_heads = 32},
    {DRAFTS, CAUSAL, UP_TO_8, .dtype = ATTN_BF16, .k_dtype = ATTN_E4M3, .window = 300},
    {DRAFTS, CAUSAL | Q_SCALES, UP_TO_8, .dtype = ATTN_E4M3, .dim = 96},
    {DRAFTS, CAUSAL, UP_TO_8, .k_dtype = ATTN_I8, .token_scales = ATTN_F32, .zeros = ZEROS_APART,
     .scale_octaves = 8},
    {DRAFTS, CAUSAL, UP_TO_8, .dtype = ATTN_BF16, ATOM},
    {DRAFTS, CAUSAL, UP_TO_8, .dtype = ATTN_BF16, .k_dtype = ATTN_E2M1X2, .scale_group = 32,
     .token_scales = ATTN_E8M0},
    /* Each of a worker's eight warps has more keys than a stretch. */
    {"9:270000", CAUSAL, .max_q_len = 9, .q_heads = 2, .dim = 16, .workers = 1},
};

START_TEST(a_bad_page_spoils_one_request) {
    struct trial *trial = trial_open(&(struct problem){"5:50 8:100 2:20", CAUSAL, UP_TO_8,
                                                       .k_dtype = _i ? ATTN_E4M3 : ATTN_F16});
    trial_check(trial, 0);
    PUT(-7, &trial->pages, 1, 2);
    buffer_upload(trial->pages.buffer);
    trial_clear(trial);
    trial_launch(trial, harness.stream);
    expect_fault(trial->plan, ATTN_FAULT_PAGE_ID, 1, -7, "cache.pages");
    trial_verify_except(trial, 1);
    EXPECT(trial_row_is_nan(trial, 12, 0), "the spoiled request's last row is not NaN");
}

Suite *drafts_suite(void) {
    Suite *suite = suite_create("drafts");
    SUITE_ADD_PROBLEMS(suite, drafts);
    suite_add(suite, a_bad_page_spoils_one_request, 2);
    return suite;
}
