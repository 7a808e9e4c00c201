/* Lengths, heads, dims and types, and the ways in which they divide the work. */
#include "support/problem.h"
#include "support/suites.h"

static const struct problem kinds_of_batch[] = {
    {EACH_KIND, CAUSAL, .dtype = ATTN_BF16},
    {EACH_KIND, BASE2},
    {DECODE, CAUSAL | NO_LSE},
    {"2:2 3:100 4:64 1:9|4:3 2:1 3:0", CAUSAL},
    {"5:90 8:64 9:130 16:16 17:33", CAUSAL, .q_heads = 4},
    {"0:0 0:40 0:0|0:0||200:3 5:0", CAUSAL},
    {"200:3 5:0 1:0", 0, .dtype = ATTN_BF16},
    {"3:0 50:0", NO_SPARE},
};

static const struct problem types[] = {
    {MIXED, CAUSAL, .dtype = ATTN_F32},
    {MIXED, BASE2, .dtype = ATTN_F32, .dim = 64},
    {MIXED, CAUSAL, .out_dtype = ATTN_F32},
    {MIXED, CAUSAL, .out_dtype = ATTN_BF16},
    {MIXED, CAUSAL, .dtype = ATTN_BF16, .out_dtype = ATTN_F16},
    {"1:3000 20:2000", 0, .q_heads = 4, .dtype = ATTN_BF16, .out_dtype = ATTN_F32},
    {MIXED, CAUSAL, .dtype = ATTN_F32, .k_dtype = ATTN_BF16, .out_dtype = ATTN_F16},
    {MIXED, CAUSAL, .k_dtype = ATTN_BF16, .v_dtype = ATTN_F32},
};

/* Each dim packed, then with gaps that align its rows and that a kernel must not read. */
static const int dims[][2] = {{1, 1},     {7, 7},     {8, 8},     {24, 24},   {40, 40},
                              {63, 63},   {100, 100}, {120, 120}, {136, 136}, {192, 128},
                              {64, 256},  {128, 64},  {72, 72},   {96, 88},   {192, 176},
                              {248, 248}, {264, 264}, {512, 512}, {576, 512}, {575, 3}};

START_TEST(head_dims) {
    struct problem problem = {"1:150 35:35 3:70", CAUSAL,
                              .q_heads = 4,       .kv_heads = 2,
                              .dim = dims[_i][0], .v_dim = dims[_i][1]};
    problem_check(&problem);
    problem.options |= GAPS;
    problem.dtype = ATTN_BF16;
    problem_check_routes(&problem);
}

static attn_tier tier_of(const struct problem *problem) {
    const attn_config config = problem_config(problem);
    attn_support support = {.struct_size = sizeof support};
    CALL(attn_query, &harness.target, &config, &support);
    return support.tier;
}

START_TEST(every_multiple_of_8) {
    struct problem problem = {"1:150 35:35 3:70", CAUSAL, .q_heads = 4, .dim = 256,
                              .dtype = _i % 2 ? ATTN_F16 : ATTN_BF16};
    const attn_tier of_256 = tier_of(&problem);
    problem.dim = 8 * (_i + 1);
    EXPECT(tier_of(&problem) >= of_256, "dim %d has a slower tier than 256", problem.dim);
    problem_check_routes(&problem);
}

static const int heads[][2] = {{1, 1},  {3, 3},  {4, 2},  {9, 3},  {5, 1},  {12, 2},
                               {7, 1},  {16, 2}, {9, 1},  {12, 1}, {32, 2}, {17, 1},
                               {32, 1}, {48, 1}, {64, 1}, {71, 1}, {130, 1}};

START_TEST(head_groups) {
    const int tile_and_a_bit = 140 * heads[_i][1] / heads[_i][0] + 1;
    problem_check_routes(&(struct problem){
        text("1:100 1:17 2:65 %d:%d", tile_and_a_bit, tile_and_a_bit + 30), CAUSAL,
        .q_heads = heads[_i][0], .kv_heads = heads[_i][1], .dim = _i % 2 ? 64 : 128});
}

static const int edges[] = {16, 32, 64, 128, 192, 256, 384};

/* With one head, a request's rows are its queries. */
START_TEST(lengths_around_block_edges) {
    const int n = edges[_i];
    const char *batches = text("1:%d*3+1 %d:%d %d:%d %d:%d 20:%d*3+1", n - 1, n - 1, n - 1, n, n,
                               n + 1, n + 1, n - 1);
    problem_check_routes(&(struct problem){batches, CAUSAL, .q_heads = 1});
    problem_check(&(struct problem){batches, 0, .q_heads = 1, .dim = 64});
    problem_check(&(struct problem){batches, CAUSAL, .q_heads = 1, .dim = 256});
}

static const struct problem long_keys_are_split[] = {
    {"1:20000", CAUSAL, .q_heads = 4},
    {"40:9000", CAUSAL, .q_heads = 4, .dtype = ATTN_BF16},
    {"1:20*30+3 1:12001 1:7*30+2", CAUSAL | BASE2, .q_heads = 4, .dim = 64},
    {"3:5000 130:3001 1:4000", NO_LSE, .q_heads = 2, .dim = 64},
    {"1:2500 20:1500", CAUSAL, .q_heads = 6, .kv_heads = 3, .dim = 64},
    {"2:3000 70:2000", CAUSAL, .q_heads = 2, .dim = 256},
    {"1:3000", CAUSAL, .q_heads = 40, .dim = 64},
};

/* A long request gets about one split a worker. So these lie on both sides of the numbers of splits
 * that a lane, a warp and a block add up at once. */
static const int split_workers[] = {2, 8, 9, 16, 17, 32, 33, 65, 0};

START_TEST(numbers_of_splits) {
    static const int dims_in_turn[] = {128, 72, 30};
    problem_check(&(struct problem){"1:40000", CAUSAL | SINKS, .q_heads = 3,
                                    .dim = dims_in_turn[_i % 3], .workers = split_workers[_i]});
}

/* So many rows have a few splits that those of the long request take several rounds. */
START_TEST(many_splits_beside_many_rows) {
    problem_check(&(struct problem){"1:40000 40:1500", CAUSAL, .q_heads = 16, .dim = 264,
                                    .v_dim = 256, .pool = POOL_V_IN_K});
}

static const struct problem more_work_than_workers[] = {
    {"1200:1200", CAUSAL, .q_heads = 16, .kv_heads = 4, .dim = 64},
    {"40:40*150 1:9*100", CAUSAL, .q_heads = 2, .kv_heads = 2, .dim = 64},
    {"1:1*40+1 1:20*1100", CAUSAL, .q_heads = 2, .dim = 64},
    {"600:700 1:300*20+11", CAUSAL, .q_heads = 8, .dtype = ATTN_BF16},
    {"1000:2000 1:6000 1:50", CAUSAL, .q_heads = 4, .dim = 64, .workers = 12},
};

static const struct problem worker_budgets[] = {
    {MIXED " 200:260", CAUSAL, .workers = 1},
    {MIXED " 200:260", CAUSAL, .workers = 3, .dtype = ATTN_BF16},
    {MIXED " 200:260", 0, .workers = 3, .q_heads = 2, .dim = 256},
    {"1:3000 1:40*9+50|30:2500", CAUSAL, .workers = 3, .q_heads = 4, .dim = 64},
    {"1:3000 1:40*40+5 300:400", CAUSAL, .workers = 30, .dim = 64},
};

static const struct problem ways_to_give_a_batch[] = {
    {"1:777|90:90|5:300|0:4|3:0", CAUSAL | Q_BY_VALUE, .kv_form = KV_BY_VALUE, .q_heads = 4,
     .layout = ATTN_LAYOUT_RAGGED},
    {"1:40*5|20:50*3", CAUSAL | Q_BY_VALUE, .kv_form = KV_BY_VALUE, .layout = ATTN_LAYOUT_PADDED},
    {DECODE "|1:80*2", CAUSAL | Q_BY_VALUE | NO_SPARE, .max_q_len = 1},
    {"1:90 50:90 0:90", CAUSAL, .kv_form = KV_BY_VALUE},
    {MIXED, CAUSAL | INDIRECT, .kv_form = KV_OFFSETS},
    {MIXED " 1:32", CAUSAL, .kv_form = KV_LAST_PAGE, .layout = ATTN_LAYOUT_CSR},
    {MIXED, CAUSAL | I64_LISTS | STRIDED_LISTS | INDIRECT},
    {MIXED, I64_LISTS | STRIDED_LISTS, .kv_form = KV_LAST_PAGE, .layout = ATTN_LAYOUT_CSR},
    {MIXED "|1:70 2:129 1:1 2:2|", CAUSAL | LIVE_REQUESTS},
    {"2:50*6+9|2:70", CAUSAL | LIVE_REQUESTS | Q_BY_VALUE | I64_LISTS | ZERO_PADDING},
};

Suite *shapes_suite(void) {
    Suite *suite = suite_create("shapes");
    SUITE_ADD_PROBLEMS(suite, kinds_of_batch);
    SUITE_ADD_PROBLEMS(suite, types);
    suite_add(suite, head_dims, COUNT(dims));
    suite_add(suite, every_multiple_of_8, 256 / 8);
    suite_add(suite, head_groups, COUNT(heads));
    suite_add(suite, lengths_around_block_edges, COUNT(edges));
    SUITE_ADD_PROBLEMS(suite, long_keys_are_split);
    suite_add(suite, numbers_of_splits, COUNT(split_workers));
    suite_add(suite, many_splits_beside_many_rows, 1);
    SUITE_ADD_PROBLEMS(suite, more_work_than_workers);
    SUITE_ADD_PROBLEMS(suite, worker_budgets);
    SUITE_ADD_PROBLEMS(suite, ways_to_give_a_batch);
    return suite;
}
