/* Latent attention, head dims above 256, and queries and keys that come in two tensors. */
#include "support/suites.h"
#include "support/trial.h"

#define MLA .dim = 576, .v_dim = 512, .pool = POOL_V_IN_K
#define APART .q_tail = 64, .k_tail = 64
#define FEW "1:300 2:65 1:0 9:140 3:1"

/* Batches of one query for each request, of two, of many, and of all kinds. The longest are
 * split. */
#define QUERIES "1:1 1:64 1:65 1:0 1:1500|2:2 2:129 2:900|%d:150|1:300 5:5 0:9 2:1 3:700"

START_TEST(latent_attention) {
    const int heads = _i & 1 ? 128 : 16;
    const int tail = _i & 2 ? 64 : 0;
    problem_check_routes(&(struct problem){
        text(QUERIES, heads == 16 ? 37 : 7), CAUSAL, MLA, .q_heads = heads, .q_tail = tail,
        .k_tail = tail, .page_size = 64, .dtype = _i % 3 ? ATTN_F16 : ATTN_BF16});
}

static const struct problem latent_shapes[] = {
    {FEW, CAUSAL, MLA, .q_heads = 1},
    {FEW, CAUSAL, MLA, .q_heads = 20, .page_size = 1, .dtype = ATTN_BF16},
    {FEW, CAUSAL | INDIRECT, MLA, APART, .q_heads = 64, .page_size = 1, .layout = ATTN_LAYOUT_CSR},
    {FEW, 0, MLA, .q_heads = 16, .kv_heads = 2, .page_size = 24},
    {FEW, CAUSAL | HEAD_MAJOR | GAPS, MLA, APART, .q_heads = 32, .page_size = 128},
    {FEW, CAUSAL, MLA, .q_tail = 64, .q_heads = 16, .layout = ATTN_LAYOUT_RAGGED},
    {FEW, CAUSAL, MLA, .k_tail = 64, .q_heads = 16, .layout = ATTN_LAYOUT_PADDED},
    {FEW, CAUSAL, .dim = 576, .v_dim = 512, .q_heads = 16},
    {FEW, CAUSAL, .dim = 320, .v_dim = 256, .pool = POOL_V_IN_K, APART, .q_heads = 16},
    {"1:20*150+1|1:4000", CAUSAL, MLA, .q_heads = 16, .page_size = 64, .dtype = ATTN_BF16},
    {FEW " 1:1200", CAUSAL, MLA, .q_heads = 16, .workers = 3},
};

static const struct problem latent_with_others[] = {
    {FEW, CAUSAL | SINKS | BASE2 | ZERO_PADDING, MLA, .q_heads = 16, .window = 50, .soft_cap = 2},
    {FEW, CAUSAL | NO_LSE, MLA, .q_heads = 16, .k_scale = 0.5F, .v_scale = 2,
     .out_dtype = ATTN_F32},
    {FEW, CAUSAL | SCALE_TENSORS, MLA, .q_heads = 16, .k_dtype = ATTN_E4M3, .dtype = ATTN_BF16},
    {FEW, CAUSAL, MLA, APART, .q_heads = 16, .dtype = ATTN_E4M3},
    {FEW, CAUSAL, MLA, APART, .q_heads = 16, .k_dtype = ATTN_I8, .token_scales = ATTN_F32},
    {FEW, 0, MLA, .q_heads = 16, .positions = TREE},
    {FEW, CAUSAL | NO_SPARE, MLA, .q_heads = 16, .mask = ATTN_F16},
    {FEW, CAUSAL | ALIBI | MASK_TAIL | MASK_BY_HEAD, MLA, .q_heads = 16, .mask = ATTN_F32},
    {FEW, CAUSAL | ALIBI, MLA, .q_heads = 16, .mask = ATTN_F16, .window = 50, .keep_first = 3},
    {FEW, KEY_RANGES, MLA, .q_heads = 16},
    {FEW, CAUSAL, MLA, .q_heads = 64, .page_size = 1, .page_budget = 48, .dtype = ATTN_BF16},
    {"1:600*5+9 2:600 @0,6,520", CAUSAL, MLA, .q_heads = 16, .page_size = 64},
    {"1:1500|2:40 1:1500 1:90*9+7", CAUSAL | INVARIANT, MLA, .q_heads = 16, .page_size = 64},
};

/* ---- An 8-bit cache ---- */

#define CODES .k_dtype = ATTN_E4M3
#define FP8 .dtype = ATTN_E4M3

static const attn_dtype query_types[] = {ATTN_E4M3, ATTN_BF16, ATTN_F16, ATTN_E5M2};

/* On sm90, items of up to 16, 32 and 64 rows have products of their own. */
START_TEST(latent_attention_on_codes) {
    static const int heads[] = {8, 20, 128};
    const int tail = _i % 2 ? 64 : 0;
    problem_check_routes(&(struct problem){text(QUERIES, _i / 4 == 2 ? 3 : 21), CAUSAL, MLA, CODES,
                                           .q_heads = heads[_i / 4], .q_tail = tail, .k_tail = tail,
                                           .page_size = 64, .dtype = query_types[_i % 4]});
}

static const struct problem latent_codes[] = {
    {FEW, CAUSAL | Q_SCALES | HEAD_SCALES, MLA, FP8, .q_heads = 16, .kv_heads = 2},
    {FEW, CAUSAL | Q_SCALES, MLA, CODES, .q_heads = 24, .dtype = ATTN_BF16, .page_size = 24},
    {FEW, CAUSAL | SINKS, MLA, FP8, .q_heads = 16, .soft_cap = 2, .out_dtype = ATTN_F16},
    {FEW, CAUSAL | GAPS, MLA, FP8, .q_heads = 16, .window = 50, .out_dtype = ATTN_F32},
    {FEW, CAUSAL, MLA, FP8, .q_heads = 16, .layout = ATTN_LAYOUT_RAGGED},
    {FEW, CAUSAL, MLA, FP8, .q_heads = 16, .q_tail = 96, .k_tail = 48},
    {FEW, CAUSAL | GAPS, MLA, FP8, .q_heads = 4, .q_tail = 8, .k_tail = 24},
    {FEW, CAUSAL, MLA, FP8, .q_heads = 16, .k_dtype = ATTN_BF16},
    {FEW, CAUSAL | GAPS, .dim = 520, .v_dim = 512, FP8, .q_tail = 8, .k_dtype = ATTN_BF16},
    {FEW, CAUSAL, .dim = 512, FP8, .q_heads = 8, .page_size = 32},
    {FEW, CAUSAL, .dim = 272, .v_dim = 144, CODES, .q_heads = 8, .page_size = 5},
    {FEW, CAUSAL, MLA, APART, .q_heads = 16, .k_dtype = ATTN_I8, .dtype = ATTN_BF16},
    {FEW, CAUSAL, MLA, .q_heads = 16, .dtype = ATTN_E5M2},
    {FEW, 0, MLA, FP8, .q_heads = 16, .positions = TREE},
    {FEW, NO_SPARE, MLA, FP8, .q_heads = 16, .mask = ATTN_F32},
    {FEW, CAUSAL | ALIBI, MLA, FP8, .q_heads = 16, .mask = ATTN_F16, .window = 50, .keep_first = 3},
    {FEW, CAUSAL, MLA, FP8, .q_heads = 64, .page_size = 1, .page_budget = 80},
    {FEW, CAUSAL, MLA, CODES, .q_heads = 16, .page_size = 16, .page_budget = 9},
    {"1:600*5+9 2:600 @0,6,520", CAUSAL, MLA, FP8, .q_heads = 16, .page_size = 64},
    {"1:1500|2:40 1:1500 1:90*9+7", CAUSAL | INVARIANT, MLA, FP8, .q_heads = 16},
    {"1:0*30 1:70*9+7 1:0*30", CAUSAL, MLA, FP8, .q_heads = 16, .workers = 1},
    {"1:70000", CAUSAL, MLA, FP8, .q_heads = 20, .workers = 1, .scale = 0.2F},
};

/* ---- Other dims ---- */

static const struct problem dim_512[] = {
    {EACH_KIND, CAUSAL, .dim = 512, .q_heads = 4, .kv_heads = 2, .dtype = ATTN_BF16},
    {"1:2000 20:900", CAUSAL, .dim = 512, .q_heads = 8},
    {FEW, CAUSAL, .dim = 512, .q_heads = 8, .pool = POOL_V_IN_K},
    {FEW, CAUSAL, .dim = 512, .q_heads = 8, .k_dtype = ATTN_E4M3, .window = 50},
    {FEW, 0, .dim = 384, .q_heads = 3, .page_size = 5, .pool = POOL_HND},
};

/* Caches that only the converting kernel takes on tensor cores. */
static const struct problem converted_rows[] = {
    {EACH_KIND "|" SPLIT, CAUSAL, .dim = 512, .q_heads = 4, .kv_heads = 2, ATOM},
    {FEW, CAUSAL | SINKS, .dim = 328, .q_heads = 8, .dtype = ATTN_BF16, ATOM, .page_size = 3},
    {FEW, CAUSAL | SHIFT_KV, .dim = 512, .q_heads = 8, CODES, .token_scales = ATTN_F32},
    {FEW, CAUSAL, .dim = 512, .q_heads = 8, .v_dtype = ATTN_I8, .token_scales = ATTN_BF16},
    {FEW, CAUSAL | Q_SCALES, MLA, FP8, .q_heads = 16, .k_dtype = ATTN_I8, .token_scales = ATTN_F32},
    {FEW, CAUSAL, MLA, APART, .q_heads = 16, .token_scales = ATTN_F32, .zeros = ZEROS_APART},
    {"1:600*5+9 2:600 @0,6,520", CAUSAL, .dim = 512, .q_heads = 8, ATOM},
};

static const struct problem dims_192_and_128[] = {
    {EACH_KIND "|" SPLIT, CAUSAL, .dim = 192, .v_dim = 128, .q_heads = 2, .kv_heads = 2,
     .layout = ATTN_LAYOUT_RAGGED, .dtype = ATTN_BF16},
    {WHOLE " 300:300", CAUSAL, .dim = 192, .v_dim = 128, APART, .q_heads = 2, .kv_heads = 2},
    {WHOLE " 400:500", CAUSAL | SINKS, .dim = 192, .v_dim = 128, .soft_cap = 2, .workers = 2},
    {WHOLE " 300:300", 0, .dim = 136, .v_dim = 40, .page_size = 64, .out_dtype = ATTN_F32},
    {WHOLE " 300:300", CAUSAL, .dim = 160, .v_dim = 64, .page_size = 2, .window = 250},
};

static const struct problem split_queries_and_keys[] = {
    {EACH_KIND "|" SPLIT, CAUSAL, .q_tail = 32, .k_tail = 32, .q_heads = 4, .dim = 64},
    {WHOLE, CAUSAL | FUSED_QKV, .q_tail = 64, .dtype = ATTN_BF16},
    {WHOLE, CAUSAL, .k_tail = 8, .pool = POOL_HND},
    {WHOLE, GAPS, .q_tail = 16, .k_tail = 40, .q_heads = 2, .dim = 96},
    {WHOLE, CAUSAL, .q_tail = 3, .k_tail = 3, .q_heads = 2, .dim = 64},
    {WHOLE, CAUSAL | HEAD_SCALES, APART, .k_dtype = ATTN_E4M3},
    {WHOLE, CAUSAL, APART, .k_dtype = ATTN_U4X2, .token_scales = ATTN_F16, .zeros = ZEROS_APART},
};

static const struct problem brief_mla[] = {
    {"1:33 5:70 1:0 1:400", CAUSAL | NO_SPARE, MLA, APART, .q_heads = 16, .page_size = 5},
    {"1:33 5:70 1:0 1:400", CAUSAL | NO_SPARE, MLA, APART, FP8, .q_heads = 16, .page_size = 5},
    {"1:33 5:70 1:0 1:400", CAUSAL | NO_SPARE, .dim = 512, .q_heads = 4},
    {"1:33 5:70 1:0 1:400", CAUSAL | NO_SPARE, .dim = 328, .q_heads = 4, ATOM},
    {SLIGHT, NO_SPARE, .dim = 192, .v_dim = 128, APART, .q_heads = 2, .layout = ATTN_LAYOUT_RAGGED},
};

Suite *mla_suite(void) {
    Suite *suite = suite_create("mla");
    suite_add(suite, latent_attention, 4);
    SUITE_ADD_PROBLEMS(suite, latent_shapes);
    SUITE_ADD_PROBLEMS(suite, latent_with_others);
    suite_add(suite, latent_attention_on_codes, 12);
    SUITE_ADD_PROBLEMS(suite, latent_codes);
    SUITE_ADD_PROBLEMS(suite, dim_512);
    SUITE_ADD_PROBLEMS(suite, converted_rows);
    SUITE_ADD_PROBLEMS(suite, dims_192_and_128);
    SUITE_ADD_PROBLEMS(suite, split_queries_and_keys);
    SUITE_ADD_SANITIZED_PROBLEMS(suite, brief_mla);
    return suite;
}
