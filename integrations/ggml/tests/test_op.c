/* Loads the back end as a program does, and compares FLASH_ATTN_EXT with an fp64 reference. ggml's
 * own CPU back end is held to the same reference, to show that it has ggml's meaning. */
#include <check.h>
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))

/* Outputs are at most 1. ggml rounds q to k's type, and may sum in f16. */
static const double our_tolerance = 1e-5;
static const double ggml_tolerance = 2e-2;

enum {
    BLOCK = 32 /* the channels that share a scale in q8_0 and q4_0 */
};

enum pattern {
    CAUSAL,
    EVERYTHING,
    RING_WINDOW, /* a sliding window, with positions scattered over the cells */
    CHUNKS,
    SEQUENCES,   /* several in one cache, with a shared prefix and interleaved cells */
    ALTERNATING, /* cells leave the view and come back */
    RANDOM,
    EMPTY_ROWS,
    NOTHING,
    BIAS,
    LATE_BIAS, /* one value, in the last row */
    NO_MASK,
    PATTERNS
};

enum layout {
    BY_TOKEN, /* llama.cpp's */
    BY_HEAD,
    GAPS, /* streams are no whole number of tokens apart */
    LAYOUTS
};

struct problem {
    int queries, cells, streams, heads, kv_heads, qk_dim, v_dim;
    int mask_heads, mask_streams, mask_padding;
    enum ggml_type q_type, k_type, v_type;
    enum layout q_layout, kv_layout;
    enum pattern pattern;
    float scale, max_bias, soft_cap;
    bool sinks, v_in_k;
};

static const struct problem usual = {
    .queries = 37,
    .cells = 150,
    .streams = 1,
    .heads = 6,
    .kv_heads = 2,
    .qk_dim = 64,
    .v_dim = 64,
    .mask_heads = 1,
    .mask_streams = 1,
    .k_type = GGML_TYPE_F16,
    .v_type = GGML_TYPE_F16,
    .scale = 0.5F,
};

static const char *library;
static ggml_backend_t ours;
static ggml_backend_t cpu;
static struct ggml_context *context;
static char last_log[512];
static uint32_t random_state = 1;

static void keep_log(enum ggml_log_level level, const char *text, void *unused) {
    (void)level, (void)unused;
    snprintf(last_log, sizeof last_log, "%s", text);
}

static void set_threads(int threads) {
    ggml_backend_reg_t entry = ggml_backend_dev_backend_reg(ggml_backend_get_device(ours));
    const void *function = ggml_backend_reg_get_proc_address(entry, "ggml_backend_set_n_threads");
    ((ggml_backend_set_n_threads_t)(uintptr_t)function)(ours, threads);
}

static void set_up(void) {
    ck_assert_ptr_nonnull(ggml_backend_load(library));
    ours = ggml_backend_init_by_name("ATTN", NULL);
    cpu = ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL);
    ck_assert(ours && cpu);
    context = ggml_init((struct ggml_init_params){.mem_size = 1 << 24, .no_alloc = true});
    ggml_log_set(keep_log, NULL);
    set_threads(3);
}

static void tear_down(void) {
    ggml_backend_free(ours);
    ggml_backend_free(cpu);
    ggml_free(context);
}

/* In [-1, 1). */
static float random_value(void) {
    random_state = random_state * 1664525 + 1013904223;
    return (float)(random_state >> 8) / (1 << 23) - 1;
}

static void *address(const struct ggml_tensor *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    return (char *)t->data + i0 * t->nb[0] + i1 * t->nb[1] + i2 * t->nb[2] + i3 * t->nb[3];
}

static double load(const struct ggml_tensor *t, int64_t i0, int64_t i1, int64_t i2, int64_t i3) {
    if (ggml_is_quantized(t->type)) {
        float block[BLOCK];
        ggml_get_type_traits(t->type)->to_float(address(t, i0 / BLOCK, i1, i2, i3), block, BLOCK);
        return block[i0 % BLOCK];
    }
    const void *at = address(t, i0, i1, i2, i3);
    if (t->type == GGML_TYPE_F32)
        return *(const float *)at;
    return t->type == GGML_TYPE_F16 ? ggml_fp16_to_fp32(*(const ggml_fp16_t *)at)
                                    : ggml_bf16_to_fp32(*(const ggml_bf16_t *)at);
}

static void store(const struct ggml_tensor *t, const int64_t i[4], float value) {
    void *at = address(t, i[0], i[1], i[2], i[3]);
    if (t->type == GGML_TYPE_F32)
        *(float *)at = value;
    else if (t->type == GGML_TYPE_F16)
        *(ggml_fp16_t *)at = ggml_fp32_to_fp16(value);
    else
        *(ggml_bf16_t *)at = ggml_fp32_to_bf16(value);
}

static void unravel(const struct ggml_tensor *t, int64_t element, int64_t index[4]) {
    ggml_unravel_index(t, element, &index[0], &index[1], &index[2], &index[3]);
}

static bool sees(const struct problem *p, int query, int cell, int stream) {
    const int position = p->cells - p->queries - 9 + query - stream;
    const int scattered = cell * 7 % p->cells;
    switch (p->pattern) {
    case EVERYTHING:
        return true;
    case RING_WINDOW:
        return scattered <= position && scattered > position - 20;
    case CHUNKS:
        return cell <= position && cell / 16 == position / 16;
    case SEQUENCES:
        return cell < 10 || (cell % 3 == query / 5 % 3 && cell <= position);
    case ALTERNATING:
        return cell % 3 != query % 3;
    case RANDOM:
    case BIAS:
        return random_value() < 0.5F;
    case EMPTY_ROWS:
        return query % 4 != 0 && cell <= position;
    case NOTHING:
        return false;
    default:
        return cell <= position;
    }
}

static void fill_mask(const struct problem *p, const struct ggml_tensor *mask) {
    for (int64_t element = 0, i[4]; element < ggml_nelements(mask); element++) {
        unravel(mask, element, i);
        const bool is_late = i[0] == 1 && i[1] == p->queries - 1 && i[3] == p->mask_streams - 1;
        float value = p->pattern == BIAS ? 2 * random_value() : 0;
        if (p->pattern == LATE_BIAS && is_late)
            value = 4;
        store(mask, i, sees(p, i[1], i[0], i[3] + i[2]) ? value : -INFINITY);
    }
}

/* The block that starts at an element. Blocks differ in size, so that a wrong scale shows. */
static void store_random_block(const struct ggml_tensor *t, const int64_t i[4]) {
    const float size = random_value();
    float block[BLOCK];
    for (int c = 0; c < BLOCK; c++)
        block[c] = size * random_value();
    ggml_quantize_chunk(t->type, block, address(t, i[0] / BLOCK, i[1], i[2], i[3]), 0, 1, BLOCK,
                        NULL);
}

static void fill(const struct problem *p, const struct ggml_tensor *node) {
    for (int source = 0; source < 5; source++) {
        const struct ggml_tensor *t = node->src[source];
        for (int64_t element = 0, i[4]; t && element < ggml_nelements(t); element++) {
            unravel(t, element, i);
            if (!ggml_is_quantized(t->type))
                store(t, i, random_value());
            else if (i[0] % BLOCK == 0)
                store_random_block(t, i);
        }
    }
    if (node->src[3])
        fill_mask(p, node->src[3]);
}

/* A view [streams, heads, tokens, dim] of a larger tensor. */
static struct ggml_tensor *operand(enum ggml_type type, enum layout layout, int dim, int tokens,
                                   int heads, int streams) {
    const size_t row = ggml_row_size(type, dim);
    const size_t stream = row * tokens * heads + (layout == GAPS ? ggml_type_size(type) * 3 : 0);
    struct ggml_tensor *all =
        ggml_new_tensor_1d(context, type, 2L * dim * tokens * heads * streams);
    return ggml_view_4d(context, all, dim, tokens, heads, streams,
                        layout == BY_HEAD ? row : row * heads,
                        layout == BY_HEAD ? row * tokens : row, stream, row);
}

static struct ggml_tensor *node_for(const struct problem *p) {
    struct ggml_tensor *q =
        operand(p->q_type, p->q_layout, p->qk_dim, p->queries, p->heads, p->streams);
    struct ggml_tensor *k =
        operand(p->k_type, p->kv_layout, p->qk_dim, p->cells, p->kv_heads, p->streams);
    struct ggml_tensor *v =
        p->v_in_k ? ggml_view_4d(context, k, p->v_dim, p->cells, p->kv_heads, p->streams, k->nb[1],
                                 k->nb[2], k->nb[3], 0)
                  : operand(p->v_type, p->kv_layout, p->v_dim, p->cells, p->kv_heads, p->streams);
    struct ggml_tensor *mask = NULL;
    if (p->pattern != NO_MASK)
        mask = ggml_new_tensor_4d(context, GGML_TYPE_F16, p->cells, p->queries + p->mask_padding,
                                  p->mask_heads, p->mask_streams);
    struct ggml_tensor *node =
        ggml_flash_attn_ext(context, q, k, v, mask, p->scale, p->max_bias, p->soft_cap);
    if (p->sinks)
        ggml_flash_attn_ext_add_sinks(node, ggml_new_tensor_1d(context, GGML_TYPE_F32, p->heads));
    return node;
}

/* Scores are small here, so the softmax subtracts no maximum. */
static void reference_row(const struct problem *p, const struct ggml_tensor *node, int head,
                          int query, int stream, double *row) {
    struct ggml_tensor *const *in = node->src;
    const int kv_head = head / (p->heads / p->kv_heads);
    double sum = p->sinks ? exp(load(in[4], head, 0, 0, 0)) : 0;
    for (int cell = 0; cell < p->cells; cell++) {
        const double bias =
            in[3] ? load(in[3], cell, query, head % p->mask_heads, stream % p->mask_streams) : 0;
        if (bias == -INFINITY)
            continue;
        double score = 0;
        for (int c = 0; c < p->qk_dim; c++)
            score += load(in[0], c, query, head, stream) * load(in[1], c, cell, kv_head, stream);
        score *= p->scale;
        const double weight =
            exp(bias + (p->soft_cap > 0 ? p->soft_cap * tanh(score / p->soft_cap) : score));
        sum += weight;
        for (int c = 0; c < p->v_dim; c++)
            row[c] += weight * load(in[2], c, cell, kv_head, stream);
    }
    for (int c = 0; sum > 0 && c < p->v_dim; c++)
        row[c] /= sum;
}

static enum ggml_status compute(ggml_backend_t backend, struct ggml_tensor *node) {
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, 32, false);
    ggml_build_forward_expand(graph, node);
    return ggml_backend_graph_compute(backend, graph);
}

static void compare(ggml_backend_t backend, struct ggml_tensor *node, const double *expected,
                    double tolerance) {
    memset(node->data, 0xFF, ggml_nbytes(node)); /* NaN */
    ck_assert_msg(compute(backend, node) == GGML_STATUS_SUCCESS, "%s", last_log);
    const float *found = node->data;
    for (int64_t i = 0; i < ggml_nelements(node); i++)
        if (!(fabs(found[i] - expected[i]) <= tolerance))
            ck_abort_msg("%s: element %d is %g, not %g", ggml_backend_name(backend), (int)i,
                         found[i], expected[i]);
}

static void check_node(const struct problem *p, struct ggml_tensor *node, bool with_ggml) {
    double *expected = calloc(ggml_nelements(node), sizeof *expected);
    for (int row = 0; row < ggml_nrows(node); row++)
        reference_row(p, node, row % p->heads, row / p->heads % p->queries,
                      row / p->heads / p->queries, expected + row * p->v_dim);
    ck_assert_msg(ggml_backend_supports_op(ours, node), "%s", last_log);
    compare(ours, node, expected, our_tolerance);
    if (with_ggml)
        compare(cpu, node, expected, ggml_tolerance);
    free(expected);
}

static void check(const struct problem *p) {
    struct ggml_tensor *node = node_for(p);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, cpu);
    ggml_backend_buffer_clear(buffer, 0xFF);
    fill(p, node);
    check_node(p, node, true);
    ggml_backend_buffer_free(buffer);
}

START_TEST(masks) {
    struct problem p = usual;
    p.pattern = _i % PATTERNS;
    p.queries = _i / PATTERNS % 2 ? 1 : 70;
    p.streams = p.mask_streams = _i / PATTERNS / 2 ? 3 : 1;
    check(&p);
    const bool is_listed = p.pattern != BIAS && p.pattern != LATE_BIAS && p.pattern != NO_MASK;
    ggml_backend_free(ours);
    ours = NULL;
    ck_assert_str_eq(last_log, is_listed ? "libattn: 1 runs, 1 on lists of cells\n"
                                         : "libattn: 1 runs, 0 on lists of cells\n");
}
END_TEST

static const enum pattern paths[] = {SEQUENCES, BIAS, NO_MASK};

START_TEST(types) {
    const enum ggml_type all[] = {GGML_TYPE_F32, GGML_TYPE_F16, GGML_TYPE_BF16, GGML_TYPE_Q8_0,
                                  GGML_TYPE_Q4_0};
    struct problem p = usual;
    p.k_type = all[_i % 5];
    p.v_type = all[_i / 5 % 5];
    p.pattern = paths[_i / 25];
    check(&p);
}
END_TEST

START_TEST(strides) {
    struct problem p = usual;
    p.q_layout = _i % LAYOUTS;
    p.kv_layout = _i / LAYOUTS % LAYOUTS;
    p.pattern = paths[_i / LAYOUTS / LAYOUTS];
    p.streams = 4;
    p.mask_streams = 2;
    p.mask_padding = 3;
    for (p.queries = 1; p.queries < 10; p.queries += 8)
        check(&p);
}
END_TEST

/* In each layout, with keys cut into slices, and with V as a view of K. */
static void check_as_mla(struct problem p) {
    p.heads = 16;
    p.kv_heads = 1;
    p.qk_dim = 576;
    p.v_dim = 512;
    p.v_in_k = true;
    p.scale = 0.1F;
    check(&p);
}

START_TEST(quantised_caches) {
    struct problem p = usual;
    p.k_type = p.v_type = _i % 2 ? GGML_TYPE_Q4_0 : GGML_TYPE_Q8_0;
    p.kv_layout = _i / 2 % LAYOUTS;
    p.pattern = paths[_i / 2 / LAYOUTS];
    p.streams = p.mask_streams = 2;
    p.queries = 9;
    p.qk_dim = 96;
    check(&p);
    p.queries = 1;
    check_as_mla(p);
}
END_TEST

START_TEST(sinks_and_soft_caps) {
    struct problem p = usual;
    p.pattern = _i / 3 ? BIAS : EMPTY_ROWS;
    p.sinks = _i % 3 != 0;
    p.soft_cap = _i % 3 != 1 ? 1.5F : 0;
    check(&p);
}
END_TEST

START_TEST(scales) {
    struct problem p = usual;
    p.scale = _i ? -0.25F : 0;
    check(&p);
}
END_TEST

START_TEST(masks_by_head) {
    struct problem p = usual;
    p.pattern = _i % 2 ? BIAS : CAUSAL;
    p.q_layout = _i / 2 ? BY_HEAD : BY_TOKEN;
    p.mask_heads = p.heads;
    p.streams = p.mask_streams = 2;
    check(&p);
}
END_TEST

START_TEST(head_dims) {
    const int dims[][2] = {{40, 40}, {80, 80}, {128, 128}, {192, 128}, {256, 256}};
    struct problem p = usual;
    p.qk_dim = dims[_i][0];
    p.v_dim = dims[_i][1];
    p.kv_heads = p.heads;
    check(&p);
}
END_TEST

START_TEST(mla) {
    struct problem p = usual;
    p.queries = _i % 2 ? 1 : 7;
    p.pattern = paths[_i / 2];
    p.streams = 2;
    check_as_mla(p);
}
END_TEST

START_TEST(a_long_decode_is_split) {
    struct problem p = usual;
    p.queries = 1;
    p.cells = 20000;
    p.v_type = GGML_TYPE_F32;
    p.k_type = GGML_TYPE_F32;
    p.sinks = true;
    check(&p);
}
END_TEST

/* Sixteen threads are more than these blocks of queries, so their keys are cut into slices. */
START_TEST(slices_of_keys) {
    struct problem p = usual;
    p.pattern = _i % PATTERNS;
    p.queries = _i / PATTERNS % 2 ? 1 : 35;
    p.sinks = _i / PATTERNS / 2;
    p.cells = 900;
    p.streams = p.mask_streams = 2;
    p.k_type = p.v_type = GGML_TYPE_F32;
    set_threads(16);
    check(&p);
}
END_TEST

START_TEST(heads_that_threads_cannot_share_evenly) {
    struct problem p = usual;
    p.pattern = paths[_i];
    p.queries = 1;
    p.heads = 22;
    p.kv_heads = 11;
    p.mask_heads = p.pattern == BIAS ? p.heads : 1;
    p.sinks = true;
    p.cells = 300;
    check(&p);
}
END_TEST

START_TEST(a_group_of_more_heads_than_a_piece_has_rows) {
    struct problem p = usual;
    p.queries = 3;
    p.heads = 128;
    p.kv_heads = 1;
    check(&p);
}
END_TEST

START_TEST(cells_that_no_query_sees_are_not_read) {
    struct ggml_tensor *node = node_for(&usual);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, cpu);
    fill(&usual, node);
    for (int source = 1; source <= 2; source++)
        store(node->src[source], (int64_t[]){0, usual.cells - 1, 0, 0}, NAN);
    check_node(&usual, node, false);
    ggml_backend_buffer_free(buffer);
}
END_TEST

START_TEST(a_mask_may_change_in_place) {
    struct problem p = usual;
    p.cells = _i ? 1000 : p.cells; /* threads compare a large mask together */
    struct ggml_tensor *node = node_for(&p);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, cpu);
    const enum pattern steps[] = {CAUSAL, CHUNKS, CAUSAL, LATE_BIAS, CHUNKS, RANDOM, CAUSAL};
    for (int step = 0; step < COUNT(steps); step++) {
        p.pattern = steps[step];
        fill(&p, node);
        set_threads(1 + step / 3);
        check_node(&p, node, false);
    }
    ggml_backend_buffer_free(buffer);
}
END_TEST

START_TEST(more_shapes_than_kept_plans) {
    struct problem p = usual;
    p.queries = 2;
    for (int step = 0; step < 24; step++) {
        p.heads = 2 + step % 12 * 2;
        check(&p);
    }
}
END_TEST

static void check_declined(struct ggml_tensor *node, const char *reason) {
    ck_assert(!ggml_backend_supports_op(ours, node));
    ck_assert_int_eq(compute(ours, node), GGML_STATUS_FAILED);
    ck_assert_msg(strstr(last_log, reason), "'%s' lacks '%s'", last_log, reason);
}

START_TEST(declines) {
    struct problem p[] = {usual, usual, usual, usual, usual, usual, usual, usual, usual};
    p[0].k_type = GGML_TYPE_Q5_0;
    p[1].v_type = GGML_TYPE_Q4_1;
    p[2].q_type = GGML_TYPE_F16;
    p[3].max_bias = 8;
    p[4].mask_heads = 2;
    p[5].qk_dim = 640;
    p[6].scale = NAN;
    p[7].soft_cap = -1;
    p[8].queries = p[8].cells = 1 << 16;
    const char *reasons[] = {"k and v must", "k and v must", "q and the", "ALiBi",   "the mask",
                             "qk_dim",       "the scale",    "soft cap",  "too many"};
    for (int i = 0; i < COUNT(p); i++)
        check_declined(node_for(&p[i]), reasons[i]);

    struct ggml_tensor *node = node_for(&usual);
    node->src[2] = ggml_transpose(context, operand(GGML_TYPE_F16, BY_HEAD, usual.cells, 64, 2, 1));
    check_declined(node, "contiguous");
    node->src[2] = operand(GGML_TYPE_F16, BY_HEAD, 64, usual.cells, 1, 1);
    check_declined(node, "same cells and heads");
    node = node_for(&usual);
    node->src[5] = node->src[3];
    check_declined(node, "does not know");
    node = node_for(&usual);
    node->op_params[5] = 1;
    check_declined(node, "does not know");
    check_declined(ggml_sqr(context, node->src[0]), "not FLASH_ATTN_EXT");
}
END_TEST

int main(int count, char **arguments) {
    if (count != 2) {
        fprintf(stderr, "usage: test-op PATH/libggml-attn.so\n");
        return 2;
    }
    library = arguments[1];
    TCase *tests = tcase_create("op");
    tcase_set_timeout(tests, 120);
    tcase_add_checked_fixture(tests, set_up, tear_down);
    tcase_add_loop_test(tests, masks, 0, 4 * PATTERNS);
    tcase_add_loop_test(tests, types, 0, 25 * COUNT(paths));
    tcase_add_loop_test(tests, strides, 0, LAYOUTS * LAYOUTS * COUNT(paths));
    tcase_add_loop_test(tests, quantised_caches, 0, 2 * LAYOUTS * COUNT(paths));
    tcase_add_loop_test(tests, sinks_and_soft_caps, 0, 6);
    tcase_add_loop_test(tests, scales, 0, 2);
    tcase_add_loop_test(tests, masks_by_head, 0, 4);
    tcase_add_loop_test(tests, head_dims, 0, 5);
    tcase_add_loop_test(tests, mla, 0, 2 * COUNT(paths));
    tcase_add_test(tests, a_long_decode_is_split);
    tcase_add_loop_test(tests, slices_of_keys, 0, 4 * PATTERNS);
    tcase_add_loop_test(tests, heads_that_threads_cannot_share_evenly, 0, COUNT(paths));
    tcase_add_test(tests, a_group_of_more_heads_than_a_piece_has_rows);
    tcase_add_test(tests, cells_that_no_query_sees_are_not_read);
    tcase_add_loop_test(tests, a_mask_may_change_in_place, 0, 2);
    tcase_add_test(tests, more_shapes_than_kept_plans);
    tcase_add_test(tests, declines);
    Suite *suite = suite_create("ggml");
    suite_add_tcase(suite, tests);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
