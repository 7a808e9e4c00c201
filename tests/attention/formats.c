/* Caches of 8 and 4 bits with every kind of scale, and queries of 8 bits. */
#include <math.h>
#include <string.h>

#include "support/suites.h"
#include "support/trial.h"

#define SMALL .q_heads = 4, .kv_heads = 2, .dim = 64

static const attn_dtype formats[] = {QUANTISED_TYPE_LIST};
static const attn_dtype byte_formats[] = {BYTE_TYPE_LIST};

static const struct problem scalings[] = {
    {.k_scale = 0.7F, .v_scale = 1.3F},
    {.options = SCALE_TENSORS},
    {.options = HEAD_SCALES | STRIDED_LISTS, .v_scale = 2},
    {.token_scales = ATTN_F32},
    {.token_scales = ATTN_F16, .zeros = ZEROS_INTERLEAVED, .pool = POOL_PAGE_2_HND},
    {.token_scales = ATTN_BF16, .zeros = ZEROS_APART, .k_scale = 0.7F, .v_scale = 1.3F},
};

START_TEST(each_format_with_each_scaling) {
    const int format = _i / COUNT(scalings);
    struct problem problem = scalings[_i % COUNT(scalings)];
    problem.batches = WHOLE;
    problem.options |= CAUSAL;
    problem.k_dtype = formats[format];
    problem.dtype = (_i + format) % 2 ? ATTN_BF16 : ATTN_F16;
    problem_check_routes(&problem);
}

static const struct problem formats_in_each_kind_of_batch[] = {
    {EACH_KIND "|" SPLIT, CAUSAL | HEAD_SCALES, .k_dtype = ATTN_E4M3, .v_scale = 2, SMALL},
    {EACH_KIND "|" SPLIT, CAUSAL, .k_dtype = ATTN_E5M2, .dtype = ATTN_BF16, SMALL},
    {EACH_KIND "|" SPLIT, CAUSAL, .k_dtype = ATTN_I8, .token_scales = ATTN_F32, SMALL},
    {EACH_KIND "|" SPLIT, CAUSAL, ATOM, SMALL},
    {DECODE "|1:3000", CAUSAL, ATOM, .q_heads = 8, .dtype = ATTN_BF16},
};

static const struct problem formats_in_each_shape[] = {
    {WHOLE, CAUSAL, .k_dtype = ATTN_E4M3, .q_heads = 2, .dim = 80, .page_size = 1},
    {WHOLE, CAUSAL | GAPS, .k_dtype = ATTN_E4M3, .q_heads = 2, .dim = 72, .window = 50},
    {WHOLE, CAUSAL, .k_dtype = ATTN_I8, .token_scales = ATTN_F16, .q_heads = 2, .dim = 256},
    {WHOLE, CAUSAL, .k_dtype = ATTN_E5M2, .q_heads = 2, .dim = 256, .page_size = 24},
    {WHOLE, CAUSAL, ATOM, .q_heads = 2, .dim = 256, .page_size = 64},
    {WHOLE, CAUSAL, ATOM, .q_heads = 7, .dim = 96, .page_size = 1, .window = 50},
    {WHOLE, GAPS, ATOM, .q_heads = 2, .dim = 72, .page_size = 3},
    {WHOLE, CAUSAL, ATOM, .q_heads = 2, .dim = 6},
    {WHOLE, CAUSAL, ATOM, .q_heads = 2, .dim = 192, .v_dim = 128, .pool = POOL_LAST_AXIS},
    {WHOLE, CAUSAL | INDIRECT, ATOM, SMALL, .layout = ATTN_LAYOUT_CSR},
    {WHOLE, CAUSAL | INDIRECT, ATOM, SMALL, .layout = ATTN_LAYOUT_PADDED, .pool = POOL_HND},
    {WHOLE, CAUSAL, ATOM, SMALL, .layout = ATTN_LAYOUT_RAGGED},
    {WHOLE, CAUSAL | SINKS | ALIBI, ATOM, SMALL, .soft_cap = 2, .mask = ATTN_U8},
    {WHOLE, CAUSAL, ATOM, SMALL, .dtype = ATTN_F32},
    {WHOLE, CAUSAL, .k_dtype = ATTN_E4M3, .dtype = ATTN_F32, SMALL},
    {WHOLE, CAUSAL | HEAD_SCALES, SMALL},
    {WHOLE, CAUSAL, .token_scales = ATTN_F32, .zeros = ZEROS_APART, SMALL},
};

/* With scales by token, tensor cores take 8-bit rows that start on any word. */
#define ON_WORDS CAUSAL | SHIFT_KV | NO_SPARE, .dtype = ATTN_BF16, .token_scales = ATTN_F32
static const struct problem rows_on_words[] = {
    {SLIGHT, ON_WORDS, .k_dtype = ATTN_I8, SMALL, .page_size = 3},
    {SLIGHT, ON_WORDS, .k_dtype = ATTN_E4M3, .q_heads = 2, .dim = 96, .window = 50},
    {SLIGHT, ON_WORDS, .k_dtype = ATTN_I8, .q_heads = 2, .dim = 256},
    {SLIGHT, ON_WORDS, .k_dtype = ATTN_E5M2, .q_heads = 2, .dim = 72, .rope = 32},
    /* Rows that end within a chunk are shifted likewise, with or without such scales. */
    {SLIGHT, ON_WORDS, .k_dtype = ATTN_I8, .q_heads = 2, .dim = 40},
    {SLIGHT, CAUSAL | NO_SPARE, .k_dtype = ATTN_E4M3, .q_heads = 2, .dim = 120, .v_dim = 72},
};

static const struct problem k_and_v_differ[] = {
    {WHOLE, CAUSAL, .k_dtype = ATTN_I8, .v_dtype = ATTN_E5M2, .pool = POOL_LAST_AXIS, SMALL},
    {WHOLE, CAUSAL, .v_dtype = ATTN_E4M3, SMALL},
    {WHOLE, CAUSAL, .k_dtype = ATTN_E4M3, .v_dtype = ATTN_F16, SMALL},
    {WHOLE "|" SPLIT, CAUSAL | HEAD_SCALES, ATOM, .v_dtype = ATTN_E4M3, SMALL},
    {WHOLE, CAUSAL | HEAD_SCALES, .k_dtype = ATTN_I8, .v_dtype = ATTN_U4X2,
     .token_scales = ATTN_F32, .zeros = ZEROS_APART, .dtype = ATTN_BF16},
    {WHOLE, 0, .v_dtype = ATTN_I8, .token_scales = ATTN_BF16, .dtype = ATTN_BF16, SMALL},
};

static const struct problem fp8_queries[] = {
    {EACH_KIND "|" SPLIT, CAUSAL, .dtype = ATTN_E4M3, .scale = 0.07F, SMALL},
    {WHOLE, CAUSAL | HEAD_SCALES, .dtype = ATTN_E4M3, .out_dtype = ATTN_F16},
    {WHOLE, CAUSAL | FUSED_QKV, .dtype = ATTN_E5M2},
    {WHOLE, HEAD_MAJOR, .dtype = ATTN_E5M2, .k_dtype = ATTN_E4M3, .q_heads = 2, .dim = 256},
    {WHOLE, CAUSAL, .dtype = ATTN_E4M3, .k_dtype = ATTN_BF16, SMALL},
    {WHOLE, CAUSAL, .dtype = ATTN_E4M3, .k_dtype = ATTN_F16, .out_dtype = ATTN_F16, SMALL},
    {WHOLE, CAUSAL | GAPS, .dtype = ATTN_E4M3, .out_dtype = ATTN_F32, .q_heads = 3, .dim = 72},
    {WHOLE, CAUSAL, .dtype = ATTN_E4M3, ATOM, SMALL},
    {"300:700 1:90 150:150", CAUSAL | Q_SCALES | SCALE_TENSORS, .dtype = ATTN_E4M3, .workers = 2},
    {"300:700 1:90 150:150", CAUSAL, .dtype = ATTN_E4M3, .q_heads = 2, .dim = 256, .workers = 2},
    {WHOLE "|" SPLIT, Q_SCALES, .dtype = ATTN_E4M3, .q_heads = 13, .dim = 208, .page_size = 1},
    {WHOLE, CAUSAL | SINKS, .dtype = ATTN_E4M3, .dim = 80, .soft_cap = 2, .window = 90},
};

/* The scale keeps most of the output above the subnormal numbers. */
#define TO_E4M3 .out_dtype = ATTN_E4M3, .out_scale = 16
static const struct problem fp8_output[] = {
    {EACH_KIND "|" SPLIT, CAUSAL | ZERO_PADDING, TO_E4M3, SMALL},
    {WHOLE "|" SPLIT, CAUSAL | SINKS, .dtype = ATTN_BF16, .out_dtype = ATTN_E5M2},
    {WHOLE "|" SPLIT, CAUSAL | SCALE_TENSORS, .dtype = ATTN_E4M3, TO_E4M3},
    {WHOLE, CAUSAL | HEAD_MAJOR, TO_E4M3, .q_heads = 3, .dim = 72},
    {WHOLE, CAUSAL, TO_E4M3, ATOM, .rope = 64},
    {WHOLE, CAUSAL | SHIFT_OUT, TO_E4M3, .dtype = ATTN_F32, .q_heads = 2, .dim = 21},
    {WHOLE "|1:2500", CAUSAL, TO_E4M3, .q_heads = 4, .dim = 576, .v_dim = 512},
    {WHOLE "|1:2500", CAUSAL, TO_E4M3, .dtype = ATTN_E4M3, .q_heads = 4, .dim = 576, .v_dim = 512},
};

/* Several tiles and many blocks for each worker, which converts them as they come. */
#define LONG "300:700 1:90 150:150"
static const struct problem long_conversions[] = {
    {LONG, CAUSAL, ATOM, .workers = 2},
    {LONG, CAUSAL, ATOM, .dtype = ATTN_BF16, .layout = ATTN_LAYOUT_RAGGED, SMALL},
    {LONG, CAUSAL, ATOM, .dtype = ATTN_BF16, .rope = 256, .q_heads = 2, .dim = 256, .workers = 2},
    {LONG, CAUSAL, ATOM, .dim = 80, .page_size = 24},
    {LONG, CAUSAL, .k_dtype = ATTN_I8, .token_scales = ATTN_F32, .page_size = 2, .workers = 2},
    {LONG, CAUSAL | ALIBI, .k_dtype = ATTN_E5M2, .dtype = ATTN_BF16, .dim = 72},
    {LONG, CAUSAL, .rope = 128, .dtype = ATTN_BF16, .workers = 2},
    {LONG, CAUSAL, .rope = 72, .dim = 72, .window = 200, .keep_first = 5},
};

static const struct problem brief_formats[] = {
    {SLIGHT, CAUSAL | NO_SPARE, TO_E4M3, .q_heads = 2, .dim = 72},
    {"40:400", CAUSAL | NO_SPARE, ATOM, .rope = 128, .workers = 1},
    {SLIGHT, CAUSAL | NO_SPARE, ATOM, .page_size = 5},
    {SLIGHT, NO_SPARE, .k_dtype = ATTN_I8, .token_scales = ATTN_F32, .zeros = ZEROS_APART, SMALL,
     .layout = ATTN_LAYOUT_RAGGED},
    {SLIGHT, CAUSAL | NO_SPARE, .dtype = ATTN_E4M3, .v_dtype = ATTN_E5M2, .q_heads = 2, .dim = 80},
};

/* These scores are about four times the usual size. Keys that were rounded to bf16 would move them
 * enough to double the output's error. */
#define SHARP(qk_dim)                                                                              \
    LONG, CAUSAL, .dtype = ATTN_BF16, .token_scales = ATTN_F32, .dim = (qk_dim),                   \
        .scale = (qk_dim) > 128 ? 0.22F : 0.4F
static const struct problem sharp_scores[] = {
    {SHARP(128), .k_dtype = ATTN_E4M3},
    {SHARP(64), .k_dtype = ATTN_I8, .v_dtype = ATTN_E5M2, .page_size = 3},
    {SHARP(192), .k_dtype = ATTN_E4M3, .v_dim = 128, .q_heads = 4},
    {SHARP(256), .k_dtype = ATTN_I8, .q_heads = 4},
    {SHARP(512), .k_dtype = ATTN_E4M3, .q_heads = 2},
};

static void check_fine_keys(const struct problem *problem) {
    struct trial *trial = trial_open(problem);
    trial->has_fine_keys = true;
    trial_check(trial, 0);
}

START_TEST(scales_by_token_keep_sharp_scores_accurate) {
    problem_each_route(&sharp_scores[_i], check_fine_keys);
}

/* With one key, the output is its value: so this decodes every finite code of a format. */
static void check_every_code(const struct problem *problem) {
    struct trial *trial = trial_open(problem);
    trial_load(trial, 0);
    const struct array *v = &trial->pool.v;
    for (int r = 0; r < 2; r++) {
        for (int code = 0; code < 256; code++) {
            char *at = AT(v, trial_slot(trial, r, 0) / v->shape.at[1], 0, code / 128, code % 128);
            *at = (char)code;
            if (!isfinite(number_load(v->dtype, at)))
                *at = 0;
            trial->packed_v[r * 256 + code] = *at;
        }
    }
    buffer_upload(v->buffer);
    trial_launch(trial, harness.stream);
    trial_verify(trial);
    for (int token = 0; token < 2; token++) {
        for (int code = 0; code < 256; code++) {
            const double got = GET(&trial->out, token, code / 128 * 4, code % 128);
            const double want = number_load(v->dtype, &trial->packed_v[code]);
            if (got != want) {
                report("token %d: code 0x%02x gave %g, want %g", token, code, got, want);
                return;
            }
        }
    }
}

START_TEST(every_code_of_a_format) {
    problem_each_route(&(struct problem){"1:1 40:1", .dtype = _i % 2 ? ATTN_BF16 : ATTN_F16,
                                         .k_dtype = byte_formats[_i / 2], .fill = probe},
                       check_every_code);
}

/* Bytes of 0x21, with scale 2 and zero 0.5. */
static void check_nibbles(const struct problem *problem) {
    struct trial *trial = trial_open(problem);
    trial_load(trial, 0);
    memset(trial->pool.v.buffer->host, 0x21, trial->pool.v.buffer->bytes);
    PUT(2, &trial->v_scales, 0);
    PUT(0.5, &trial->v_zeros, 0);
    buffer_upload(trial->pool.v.buffer);
    buffer_upload(trial->v_scales.buffer);
    trial_launch(trial, harness.stream);
    trial_fetch(trial);
    for (int c = 0; c < trial->problem.v_dim; c++)
        EXPECT(GET(&trial->out, 0, 0, c) == (c % 2 ? 3.5 : 1.5), "channel %d is %g", c,
               GET(&trial->out, 0, 0, c));
}

START_TEST(even_channels_are_low_nibbles) {
    problem_each_route(&(struct problem){"20:1", NO_SPARE, ATOM, .q_heads = 2, .fill = probe},
                       check_nibbles);
}

static bool takes_types(attn_dtype q_dtype, attn_dtype kv_dtype) {
    const attn_config config = {sizeof config,      .q_heads = 1,        .qk_dim = 64,
                                .q_dtype = q_dtype, .k_dtype = kv_dtype, .page_size = 16,
                                .max_requests = 1,  .max_tokens = 1};
    attn_support support = {.struct_size = sizeof support};
    return attn_query(&harness.target, &config, &support, NULL) == ATTN_OK;
}

/* So that no format can be added to the library and left untested. */
START_TEST(the_library_takes_the_listed_types_and_no_others) {
    static const attn_dtype query_types[] = {FLOAT_TYPE_LIST, FP8_TYPE_LIST};
    for (attn_dtype dtype = 1; dtype < 2 * DTYPE_LIMIT; dtype++) {
        set_subject("type %u, %s", dtype, attn_dtype_name(dtype));
        bool is_query_type = false;
        for (int i = 0; i < COUNT(query_types); i++)
            is_query_type |= query_types[i] == dtype;
        EXPECT(takes_types(dtype, ATTN_F16) == is_query_type,
               "as queries, the library and the list disagree");
        EXPECT(takes_types(ATTN_F16, dtype) == is_cache_type(dtype),
               "as a cache, the library and the list disagree");
        if (is_cache_type(dtype))
            EXPECT(attn_dtype_size(dtype) == number_size(dtype), "has %u bytes",
                   attn_dtype_size(dtype));
    }
}

Suite *formats_suite(void) {
    Suite *suite = suite_create("formats");
    suite_add(suite, the_library_takes_the_listed_types_and_no_others, 1);
    suite_add(suite, each_format_with_each_scaling, COUNT(formats) * COUNT(scalings));
    SUITE_ADD_PROBLEMS(suite, formats_in_each_kind_of_batch);
    SUITE_ADD_PROBLEMS(suite, formats_in_each_shape);
    SUITE_ADD_SANITIZED_PROBLEMS(suite, rows_on_words);
    SUITE_ADD_PROBLEMS(suite, k_and_v_differ);
    SUITE_ADD_PROBLEMS(suite, fp8_queries);
    SUITE_ADD_PROBLEMS(suite, fp8_output);
    SUITE_ADD_PROBLEMS(suite, long_conversions);
    SUITE_ADD_SANITIZED_PROBLEMS(suite, brief_formats);
    suite_add(suite, scales_by_token_keep_sharp_scores_accurate, COUNT(sharp_scores));
    suite_add(suite, every_code_of_a_format, 2 * COUNT(byte_formats));
    suite_add(suite, even_channels_are_low_nibbles, 1);
    return suite;
}
