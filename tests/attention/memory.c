/* The caller's memory as it lies: pages, pools, layouts and views. */
#include "support/suites.h"
#include "support/trial.h"

#define BOTH "1:290 35:150 2:33"

static const int sizes[] = {1, 2, 3, 4, 8, 16, 24, 32, 48, 64, 128, 256, 272, 1024};

START_TEST(page_sizes) {
    const int size = sizes[_i];
    struct problem problem = {text("1:%d 35:%d 2:33", 2 * size + 150, size + 140), CAUSAL,
                              .q_heads = 4, .kv_heads = 2, .page_size = size};
    problem_check_routes(&problem);
    problem.layout = ATTN_LAYOUT_CSR;
    problem.pool = POOL_HND;
    problem.dim = _i % 2 ? 64 : 256;
    problem.window = 70;
    problem_check(&problem);
}

START_TEST(pools) {
    struct problem problem = {BOTH, CAUSAL, .pool = _i};
    problem_check_routes(&problem);
    problem.k_dtype = ATTN_E4M3;
    problem.page_size = 64;
    problem_check(&problem);
}

static const struct problem layouts[] = {
    {MIXED, CAUSAL | INDIRECT | STRIDED_LISTS},
    {MIXED, CAUSAL | NO_SPARE, .layout = ATTN_LAYOUT_CSR},
    {MIXED, INDIRECT, .layout = ATTN_LAYOUT_CSR, .kv_form = KV_LAST_PAGE},
    {MIXED, CAUSAL, .layout = ATTN_LAYOUT_PADDED},
    {MIXED, INDIRECT | NO_SPARE, .layout = ATTN_LAYOUT_PADDED, .pool = POOL_HND},
    {MIXED, CAUSAL | NO_SPARE, .layout = ATTN_LAYOUT_RAGGED},
    {MIXED, 0, .layout = ATTN_LAYOUT_RAGGED, .kv_form = KV_OFFSETS, .pool = POOL_LAST_AXIS},
    {MIXED, CAUSAL | INDIRECT | I64_LISTS, .layout = ATTN_LAYOUT_RAGGED, .pool = POOL_HND},
    {"1:2000 30:1500", CAUSAL, .q_heads = 4, .layout = ATTN_LAYOUT_RAGGED},
    {"1:0 40:0", NO_SPARE, .layout = ATTN_LAYOUT_RAGGED},
    {"1:0 40:0", NO_SPARE, .layout = ATTN_LAYOUT_PADDED},
    {BOTH, CAUSAL, .q_heads = 16, .dim = 576, .v_dim = 512, .pool = POOL_V_IN_K, .page_size = 64},
};

static const struct problem views[] = {
    {BOTH, CAUSAL | FUSED_QKV},
    {BOTH, CAUSAL | HEAD_MAJOR},
    {BOTH, CAUSAL | GAPS | FUSED_QKV | HEAD_MAJOR, .dtype = ATTN_BF16},
    {"1:2000 30:1500", HEAD_MAJOR | GAPS, .q_heads = 4, .dim = 64},
    {BOTH "|1:9|", CAUSAL | ZERO_PADDING},
    {"1:2000 30:1500|2:2", ZERO_PADDING | HEAD_MAJOR | GAPS | SINKS, .q_heads = 4, .dim = 64},
    {BOTH "|1:9", CAUSAL | ZERO_PADDING | NO_LSE, .out_dtype = ATTN_F32},
};

static const uint32_t shifts[] = {SHIFT_Q, SHIFT_KV, SHIFT_OUT};

START_TEST(unaligned_views_get_the_plain_tier) {
    struct trial *trial = trial_open(&(struct problem){"1:700 20:60", CAUSAL | shifts[_i]});
    EXPECT(trial->support.tier == ATTN_TIER_PLAIN, "got %s", trial->support.kernel);
    trial_check(trial, 0);
}

/* Splits' lines of scratch are discarded once read, but not where rows share a line. */
static const struct problem split[] = {
    {"1:3000 2:2500", CAUSAL | CALLER_SCRATCH},
    {"20:1800", CAUSAL | CALLER_SCRATCH},
    {"1:1000", CALLER_SCRATCH, .dim = 576, .v_dim = 512, .pool = POOL_V_IN_K, .workers = 4},
};

START_TEST(scratch_off_a_cache_line) {
    struct trial *trial = trial_open(&split[_i]);
    const uint64_t bits = trial_check(trial, 0);
    const int64_t bytes = (int64_t)trial->support.scratch_bytes;
    trial->scratch = array_view(buffer_new(bytes + 16), 16, ATTN_U8, AXES(bytes), AXES(1));
    trial->args.scratch = trial->scratch.tensor;
    trial_clear(trial);
    trial_launch(trial, harness.stream);
    EXPECT(trial_verify(trial) == bits, "the bits depend on where scratch lies");
}

/* Requests that share a prefix list the same pages. */
static void check_shared_pages(const struct problem *problem) {
    struct trial *trial = trial_open(problem);
    trial_load(trial, 0);
    for (int column = 0; column < trial->pages.shape.at[1]; column++)
        PUT(GET(&trial->pages, 0, column), &trial->pages, 1, column);
    buffer_upload(trial->pages.buffer);
    trial->reference[1].k = trial->reference[0].k;
    trial->reference[1].v = trial->reference[0].v;
    trial_launch(trial, harness.stream);
    trial_verify(trial);
}

START_TEST(shared_pages) {
    problem_each_route(&(struct problem){"1:100 30:100", CAUSAL}, check_shared_pages);
}

Suite *memory_suite(void) {
    Suite *suite = suite_create("memory");
    suite_add(suite, page_sizes, COUNT(sizes));
    suite_add(suite, pools, POOL_ARRANGEMENTS);
    SUITE_ADD_PROBLEMS(suite, layouts);
    SUITE_ADD_PROBLEMS(suite, views);
    suite_add_sanitized(suite, unaligned_views_get_the_plain_tier, COUNT(shifts));
    suite_add(suite, scratch_off_a_cache_line, COUNT(split));
    suite_add(suite, shared_pages, 1);
    return suite;
}
