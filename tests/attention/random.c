/* Random problems. Each is a function of its seed alone, so one that fails runs again with
 * ATTN_TEST_SEED=<its seed> ATTN_TEST_ROUNDS=1 CK_RUN_SUITE=random. */
#include <math.h>

#include "support/problem.h"
#include "support/suites.h"

/* Limits that keep a round to a few milliseconds. */
enum {
    Q_NUMBERS = 150000,
    K_NUMBERS = 500000,
    MASK_CELLS = 100000
};

static bool one_in(uint64_t *random, int chances) {
    return random_below(random, chances) == 0;
}

static uint32_t sometimes(uint64_t *random, int chances, uint32_t option) {
    return one_in(random, chances) ? option : 0;
}

/* From 0 to `most`: small ones and those next to a multiple of 16 or 64 are likelier. */
static int draw_length(uint64_t *random, int most) {
    int length = (int)exp(random_between(random, 0, log(most + 1.0)));
    if (one_in(random, 2))
        length = random_below(random, most + 1);
    if (one_in(random, 3)) {
        const int block = one_in(random, 2) ? 16 : 64;
        length = (length / block + 1) * block - 1 + random_below(random, 3);
    }
    return one_in(random, 20) ? 0 : MIN(length, most);
}

static void draw_types(uint64_t *random, struct problem *p) {
    static const attn_dtype floats[] = {ATTN_F16, ATTN_BF16, ATTN_F32};
    /* The commonest two are drawn twice as often. */
    static const attn_dtype formats[] = {ATTN_E4M3, QUANTISED_TYPE_LIST, ATTN_U4X2, ATTN_F16};
    p->dtype = floats[random_below(random, one_in(random, 6) ? 3 : 2)];
    p->out_dtype = one_in(random, 8) ? RANDOM_ITEM(random, floats) : p->dtype;
    if (one_in(random, 12))
        p->dtype = one_in(random, 3) ? ATTN_E5M2 : ATTN_E4M3;
    p->k_dtype = one_in(random, 3) ? RANDOM_ITEM(random, formats) : p->dtype;
    p->v_dtype = one_in(random, 12) ? RANDOM_ITEM(random, formats) : p->k_dtype;
    if (one_in(random, number_size(p->k_dtype) == 1 ? 2 : 20)) {
        p->token_scales = RANDOM_ITEM(random, floats);
        p->zeros = random_below(random, ZEROS_INTERLEAVED + 1);
    }
}

static void draw_shape(uint64_t *random, struct problem *p) {
    static const int groups[] = {1, 1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 12, 16, 29};
    static const int buckets[] = {64, 64, 128, 128, 128, 128, 256, 256, 512, 576};
    const bool in_pairs = p->k_dtype == ATTN_U4X2 || p->v_dtype == ATTN_U4X2;
    p->kv_heads = 1 + random_below(random, 4);
    p->q_heads = p->kv_heads * RANDOM_ITEM(random, groups);
    p->dim = one_in(random, 4) ? 8 * (1 + random_below(random, 32)) : RANDOM_ITEM(random, buckets);
    if (one_in(random, 12))
        p->dim = 1 + random_below(random, ATTN_MAX_HEAD_DIM);
    p->dim += in_pairs ? p->dim % 2 : 0;
    p->v_dim = one_in(random, 8) ? 16 * (1 + random_below(random, 16)) : MIN(p->dim, 512);
    const int tail = p->dim > 64 ? 64 : p->dim / 4 * 2;
    if (one_in(random, p->dim > 512 ? 2 : 10)) {
        p->q_tail = one_in(random, 5) ? 0 : tail;
        p->k_tail = one_in(random, 5) ? 0 : tail;
    }
}

static void draw_memory(uint64_t *random, struct problem *p) {
    static const int sizes[] = {1, 2, 3, 8, 16, 16, 16, 24, 32, 48, 64, 128, 256, 300};
    static const uint32_t common[] = {FUSED_QKV, HEAD_MAJOR, GAPS,          NO_SPARE,
                                      INDIRECT,  I64_LISTS,  STRIDED_LISTS, LIVE_REQUESTS,
                                      BASE2,     NO_LSE,     ZERO_PADDING};
    static const uint32_t rare[] = {SHIFT_Q, SHIFT_KV, SHIFT_OUT, CALLER_SCRATCH};
    p->layout = random_below(random, ATTN_LAYOUT_RAGGED + 1);
    p->page_size = RANDOM_ITEM(random, sizes);
    p->pool = random_below(random, POOL_ARRANGEMENTS);
    if (p->dim > 512 && !one_in(random, 4))
        p->pool = POOL_V_IN_K;
    if (p->pool == POOL_V_IN_K && (p->v_dim > p->dim - p->k_tail || p->v_dtype != p->k_dtype))
        p->pool = POOL_NHD;
    p->kv_form = random_below(random, layout_is_paged(p->layout) ? KV_BY_VALUE : KV_LAST_PAGE);
    for (int i = 0; i < COUNT(common); i++)
        p->options |= sometimes(random, 5, common[i]);
    for (int i = 0; i < COUNT(rare); i++)
        p->options |= sometimes(random, 40, rare[i]);
}

static void draw_features(uint64_t *random, struct problem *p) {
    static const attn_dtype masks[] = {ATTN_U8, ATTN_U8, ATTN_F32, ATTN_F16, ATTN_BF16};
    p->options |= one_in(random, 4) ? 0 : CAUSAL;
    p->options |= sometimes(random, 5, SINKS) | sometimes(random, 12, Q_SCALES);
    p->options |= sometimes(random, 8, one_in(random, 2) ? SCALE_TENSORS : HEAD_SCALES);
    if (one_in(random, 10))
        p->options |= ALIBI | sometimes(random, 2, SYMMETRIC);
    p->window = one_in(random, 4) ? draw_length(random, 500) : 0;
    p->window_right = one_in(random, 8) ? draw_length(random, 200) : 0;
    p->chunk = one_in(random, 8) ? draw_length(random, 500) : 0;
    p->soft_cap = one_in(random, 6) ? (float)random_between(random, 1, 30) : 0;
    p->scale = one_in(random, 4) ? (float)(random_between(random, 0.2, 3) / sqrt(p->dim)) : 0;
    p->out_scale = one_in(random, 8) ? (float)random_between(random, 0.1, 4) : 0;
    p->k_scale = one_in(random, 8) ? (float)random_between(random, 0.5, 2) : 0;
    p->v_scale = one_in(random, 8) ? (float)random_between(random, 0.1, 4) : 0;
    if (one_in(random, 8)) {
        p->mask = RANDOM_ITEM(random, masks);
        p->options |= sometimes(random, 3, MASK_TAIL);
        p->options |= p->mask == ATTN_U8 ? 0 : sometimes(random, 3, MASK_BY_HEAD);
        p->run_flags |= sometimes(random, 4, ATTN_RUN_MASK_ONE_ROW);
        p->run_flags |= p->mask == ATTN_U8 ? 0 : sometimes(random, 6, ATTN_RUN_MASK_ONE_COLUMN);
    }
}

static void draw_masks(uint64_t *random, struct problem *p) {
    p->options |= sometimes(random, 10, KEY_RANGES) | sometimes(random, 8, INVARIANT);
    if (one_in(random, p->window || p->chunk || p->options & KEY_RANGES ? 3 : 30))
        p->keep_first = draw_length(random, 100);
    if (one_in(random, 6))
        p->positions = SCATTERED + random_below(random, TREE);
    if (p->positions == FAR &&
        p->options & ALIBI) /* ALiBi at such positions would leave fp32 no digits for q.k */
        p->positions = SCATTERED;
    if (one_in(random, 8) && p->dim > 1) {
        p->rope = 2 * (one_in(random, 2) ? p->dim / 2 : 1 + random_below(random, p->dim / 2));
        p->options |= sometimes(random, 2, ROPE_INTERLEAVED);
    }
    if (one_in(random, 5) && layout_is_paged(p->layout))
        p->page_budget = draw_length(random, 40);
    if (p->page_budget && one_in(random, 2))
        p->selection_size = one_in(random, 2) ? 1 : 1 + draw_length(random, 130);
}

/* Turns the cache into a grouped one, of one of the two kinds that tensor cores take, or any. */
static void draw_grouping(uint64_t *random, struct problem *p) {
    static const attn_dtype formats[] = {BYTE_TYPE_LIST, GROUPED_TYPE_LIST, ATTN_E2M1X2};
    static const attn_dtype scales[] = {FLOAT_TYPE_LIST, ATTN_E4M3, ATTN_E8M0, 0, 0};
    const bool latent = one_in(random, 3);
    p->k_dtype = p->v_dtype = latent ? ATTN_E4M3 : RANDOM_ITEM(random, formats);
    p->dim = latent ? 512 + 64 * random_below(random, 2) : 32 << random_below(random, 4);
    p->v_dim = MIN(p->dim, 512);
    p->pool = latent ? POOL_V_IN_K : p->pool;
    p->q_tail = 0;
    p->k_tail = 0;
    p->tail_dtype = 0;
    p->zeros = NO_ZEROS;
    p->rope = MIN(p->rope, p->dim);
    const bool ggml = is_ggml_type(p->k_dtype);
    p->token_scales = ggml ? 0 : RANDOM_ITEM(random, scales);
    p->scale_group = ggml || latent ? 0 : 16 << random_below(random, 2);
    if (latent) {
        p->k_tail = 64;
        p->tail_dtype = number_size(p->dtype) == 1 ? ATTN_BF16 : p->dtype;
        p->scale_group = ggml ? 0 : 64;
        p->k_scale = p->v_scale = 0;
    }
}

static bool may_share(const struct problem *problem) {
    const struct problem p = problem_resolve(problem);
    return !problem_is_grouped(&p) && !(p.options & INVARIANT) && !p.page_budget && !p.keep_first &&
           (!p.mask || p.options & MASK_TAIL);
}

/* Up to three groups, each within the one before, in any order. */
static const char *draw_groups(uint64_t *random, const struct lengths *lengths, int requests) {
    const char *groups = "";
    struct prefix group = {0, requests, 0};
    for (int depth = random_below(random, 3); depth >= 0; depth--) {
        const int skipped = random_below(random, (group.count + 1) / 2);
        group.first += skipped;
        group.count -= skipped + (group.count > skipped + 1 && one_in(random, 2));
        int most = INT32_MAX;
        for (int r = group.first; r < group.first + group.count; r++)
            most = MIN(most, lengths[r].kv);
        group.keys = most - draw_length(random, (most - group.keys) / 2);
        const char *row = text(" @%d,%d,%d", group.first, group.count, group.keys);
        groups = one_in(random, 2) ? text("%s%s", groups, row) : text("%s%s", row, groups);
    }
    return groups;
}

static struct lengths draw_lengths(uint64_t *random, const struct problem *p, int requests,
                                   bool sharing) {
    const int most_q = MAX(2, MIN(400, Q_NUMBERS / (p->q_heads * p->dim * requests)));
    const int mask_rows = p->options & MASK_BY_HEAD ? p->q_heads : 1;
    const int q = one_in(random, 2) ? 1 + random_below(random, 2) : draw_length(random, most_q);
    int most_kv = MIN(5000, K_NUMBERS / (p->kv_heads * MAX(p->dim, p->v_dim) * requests));
    if (p->mask && !(p->options & MASK_TAIL))
        most_kv = MIN(most_kv, MASK_CELLS / (MAX(1, q) * mask_rows * requests));
    const int kv =
        (one_in(random, 8) ? 0 : q) + (one_in(random, 6) ? 0 : draw_length(random, most_kv));
    return (struct lengths){q, sharing ? kv + most_kv : kv};
}

static const char *draw_batch(uint64_t *random, const struct problem *p, bool uniform,
                              bool sharing) {
    struct lengths lengths[6];
    const int requests = 1 + random_below(random, COUNT(lengths));
    const char *batch = "";
    for (int r = 0; r < requests; r++) {
        lengths[r] = uniform && r ? lengths[0] : draw_lengths(random, p, requests, sharing);
        batch = text("%s%s%d:%d", batch, r ? " " : "", lengths[r].q, lengths[r].kv);
    }
    return sharing ? text("%s%s", batch, draw_groups(random, lengths, requests)) : batch;
}

START_TEST(random_problems) {
    static const int budgets[] = {0, 0, 0, 1, 3, 30};
    struct problem problem = {
        .seed = harness.seed + _i, .short_batches = _i % 2, .expands = _i / 2 % 2};
    uint64_t random = ~problem.seed;
    draw_types(&random, &problem);
    draw_shape(&random, &problem);
    draw_memory(&random, &problem);
    draw_features(&random, &problem);
    draw_masks(&random, &problem);
    if (one_in(&random, 10))
        draw_grouping(&random, &problem);
    const bool sharing = may_share(&problem) && one_in(&random, 4);
    problem.workers = RANDOM_ITEM(&random, budgets);
    problem.options |= sometimes(&random, 8, NO_DEPENDENT_LAUNCH);
    problem.max_q_len = one_in(&random, 4) ? 1 + random_below(&random, 3) : 0;
    const bool uniform = one_in(&random, 8);
    if (uniform) {
        problem.options |= sometimes(&random, 2, Q_BY_VALUE);
        problem.kv_form = one_in(&random, 2) ? KV_BY_VALUE : problem.kv_form;
    }
    const char *first = draw_batch(&random, &problem, uniform, sharing);
    const char *second = draw_batch(&random, &problem, uniform, sharing);
    if (problem.options & INVARIANT) /* the same requests, with neighbours */
        problem.batches = text("%s|%s %s", first, uniform ? first : second, first);
    else
        problem.batches = one_in(&random, 3) ? text("%s|%s", first, second) : first;
    problem_check(&problem);
}

Suite *random_suite(void) {
    Suite *suite = suite_create("random");
    suite_add(suite, random_problems, harness.rounds);
    return suite;
}
