/* The fallback kernel's tilings and loaders, which it chooses among at run time. */
#include "support/suites.h"
#include "support/trial.h"

/* With one head, these requests have a pass of each size, whole and in part. */
#define EACH_PASS "1:130 4:64 5:65 9:63 16:200 17:17 33:129 64:64 65:70 150:150"
#define F32 .dtype = ATTN_F32
#define SMALL .q_heads = 2, .dim = 72

/* Each width of a strip of V with one strip and with two, and dims that end within a quad. */
static const int dims[][2] = {{1, 1},     {7, 64},    {64, 65},   {68, 128},  {129, 129},
                              {192, 256}, {260, 257}, {576, 512}, {575, 513}, {4, 576}};

START_TEST(each_tiling) {
    problem_check(&(struct problem){EACH_PASS, _i % 2 ? CAUSAL : 0, F32, .q_heads = 1,
                                    .dim = dims[_i][0], .v_dim = dims[_i][1]});
}

static const attn_dtype formats[] = {ATTN_F32, ATTN_F16, ATTN_BF16, QUANTISED_TYPE_LIST};

/* Aligned rows are loaded four channels at a time, and others channel by channel. */
START_TEST(each_format_at_each_alignment) {
    const attn_dtype format = formats[_i / 3];
    const bool scaled = number_size(format) == 1;
    problem_check(&(struct problem){
        SLIGHT, CAUSAL | (_i % 3 == 1 ? SHIFT_Q | SHIFT_KV | SHIFT_OUT : 0), F32, .q_heads = 2,
        .dim = _i % 3 == 2 ? 70 : 72, .k_dtype = format, .token_scales = scaled ? ATTN_F32 : 0,
        .zeros = scaled ? ZEROS_APART : NO_ZEROS});
}

/* Tails and pairs of RoPE that end within a quad, or reach across panels. */
static const struct problem channel_orders[] = {
    {SLIGHT, CAUSAL, F32, SMALL, .q_tail = 8, .k_tail = 12},
    {SLIGHT, CAUSAL, F32, SMALL, .q_tail = 3, .k_tail = 9},
    {SLIGHT, CAUSAL, F32, SMALL, .rope = 70},
    {SLIGHT, CAUSAL | ROPE_INTERLEAVED, F32, SMALL, .rope = 66},
    {SLIGHT, CAUSAL, F32, SMALL, .rope = 72, .q_tail = 5, .k_tail = 40},
};

/* A faster kernel's tiles take several passes. Few tiles share theirs out among the workers, and
 * many do not. */
START_TEST(tiles_of_other_kernels) {
    static const int tile_dims[] = {64, 128, 256};
    problem_check(&(struct problem){_i < 3 ? "100:130 1:70" : "100:100*9 1:70", CAUSAL | SHIFT_Q,
                                    .q_heads = 4, .dim = tile_dims[_i % 3], .workers = 1});
}

Suite *fallback_suite(void) {
    Suite *suite = suite_create("fallback");
    suite_add_sanitized(suite, each_tiling, COUNT(dims));
    suite_add(suite, each_format_at_each_alignment, 3 * COUNT(formats));
    SUITE_ADD_SANITIZED_PROBLEMS(suite, channel_orders);
    suite_add(suite, tiles_of_other_kernels, 6);
    return suite;
}
