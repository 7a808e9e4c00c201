/* attn_index and attn_index_query. */
#include <math.h>
#include <string.h>

#include "operators/index_reference.h"
#include "support/suites.h"

/* A copy of the elements of some rows of `selected` or `scores`, as bits. */
struct rows {
    uint32_t *bits;
    size_t count;
};

static struct rows rows_of(const struct array *lists, int first, int end, int columns) {
    const size_t most = (size_t)(end - first) * lists->shape.at[1] * columns;
    struct rows rows = {scope_alloc((most + 1) * sizeof(uint32_t)), 0};
    for (int row = first; row < end; row++)
        for (int list = 0; list < lists->shape.at[1]; list++)
            for (int column = 0; column < columns; column++)
                memcpy(&rows.bits[rows.count++], AT(lists, row, list, column), sizeof(uint32_t));
    return rows;
}

static uint64_t digest_of(struct rows rows) {
    uint64_t digest = 0;
    for (size_t i = 0; i < rows.count; i++)
        digest = random_bits(&(uint64_t){digest + rows.bits[i]});
    return digest;
}

/* Checks a call that brings `scores`, and then that one in rounds, without them, selects alike. */
static void check_problem(struct index_problem *problem) {
    const int tokens = problem->tokens;
    index_run(problem, true, tokens);
    for (int request = 0; request < problem->spec.count; request++)
        expect_indexed(problem, request);
    expect_nothing_indexed(problem, problem->first_rows[problem->spec.count], tokens);
    const struct rows want = rows_of(problem->selected, 0, tokens, problem->spec.k);
    index_run(problem, false, (tokens + 1) / 2);
    const struct rows got = rows_of(problem->selected, 0, tokens, problem->spec.k);
    EXPECT(memcmp(got.bits, want.bits, got.count * sizeof *got.bits) == 0,
           "rounds in scratch select other keys");
}

static void check_case(enum form form, const struct index_case *spec) {
    check_problem(index_problem_new(form, spec));
    CALL(attn_ctx_status, harness.ctx);
}

/* Decode, drafts, a prompt, requests of no queries or no keys, and more queries than keys. */
#define MIXED_STEP REQUESTS({1, 300}, {3, 129}, {0, 7}, {11, 40}, {1, 0}, {4, 2})

static const struct index_case deepseek = {ATTN_E4M3, 0,  ATTN_F32,        ATTN_F32,  64,
                                           128,       20, .page_size = 64, MIXED_STEP};

static const struct index_case minimax = {ATTN_BF16,
                                          .heads = 4,
                                          .dim = 128,
                                          .k = 3,
                                          .block_size = 128,
                                          .page_size = 128,
                                          REQUESTS({1, 900}, {3, 513}, {20, 140}, {2, 1})};

START_TEST(mixed_steps) {
    if (!form_is_possible(_i))
        return;
    struct index_case spec = deepseek;
    spec.spare_rows = 2;
    check_case(_i, &spec);
    check_case(_i, &minimax);
    spec = (struct index_case){ATTN_F16,
                               0,
                               0,
                               ATTN_BF16,
                               16,
                               64,
                               9,
                               .layout = ATTN_LAYOUT_CSR,
                               .page_size = 16,
                               .visibility = SEEN_BY_RANGES,
                               .flags = ATTN_INDEX_SLOTS,
                               .no_offsets = true,
                               REQUESTS({2, 150}, {2, 5}, {2, 33})};
    check_case(_i, &spec);
}

static const attn_dtype type_pairs[][2] = {
    {ATTN_E4M3, ATTN_E4M3}, {ATTN_F16, ATTN_F16}, {ATTN_BF16, ATTN_BF16}, {ATTN_F16, ATTN_E4M3},
    {ATTN_BF16, ATTN_E4M3}, {ATTN_F32, ATTN_F32}, {ATTN_E4M3, ATTN_BF16}};

/* Each shape takes the next layout, visibility and type of scales, in cycles of different lengths.
 */
static struct index_case varied(int types, int turn, int heads, int dim) {
    static const attn_dtype scalars[] = {ATTN_F32, 0, ATTN_F16, ATTN_F32, ATTN_BF16};
    static const int page_sizes[] = {1, 7, 16, 64, 200};
    turn += types;
    return (struct index_case){.q_dtype = type_pairs[types][0],
                               .k_dtype = type_pairs[types][1],
                               .scales = scalars[turn % 5],
                               .weights = scalars[(turn + 2) % 5],
                               .heads = heads,
                               .dim = dim,
                               .k = 12,
                               .layout = turn % 4,
                               .page_size = page_sizes[turn % 5],
                               .visibility = turn % 3,
                               .integers = turn % 7 < 3};
}

START_TEST(sums_of_every_shape) {
    static const int shapes[][2] = {{64, 128}, {32, 128}, {16, 64},  {4, 256}, {1, 16},
                                    {24, 96},  {40, 192}, {130, 32}, {3, 5},   {8, 576}};
    static const struct index_lengths requests[] = {{1, 270}, {2, 130}, {37, 45}};
    for (int i = 0; i < COUNT(shapes); i++) {
        struct index_case spec = varied(_i, i, shapes[i][0], shapes[i][1]);
        spec.flags = i % 2 ? ATTN_INDEX_SLOTS : 0;
        spec.requests = requests;
        spec.count = COUNT(requests);
        check_case(FORM_PACKED, &spec);
    }
}

START_TEST(maxima_of_every_shape) {
    static const int shapes[][3] = {{4, 128, 128}, {1, 64, 32}, {3, 48, 96}, {8, 256, 64},
                                    {70, 16, 256}, {2, 32, 1},  {4, 32, 50}};
    static const struct index_lengths requests[] = {{1, 1100}, {3, 400}, {35, 200}};
    for (int i = 0; i < COUNT(shapes); i++) {
        struct index_case spec = varied(_i, i, shapes[i][0], shapes[i][1]);
        spec.block_size = shapes[i][2];
        spec.weights = 0;
        spec.k = 1 + i;
        spec.requests = requests;
        spec.count = COUNT(requests);
        check_case(FORM_PACKED, &spec);
    }
}

START_TEST(long_requests) {
    struct index_case spec = {ATTN_E4M3,
                              0,
                              ATTN_F32,
                              ATTN_F32,
                              2,
                              16,
                              2048,
                              .page_size = 64,
                              .integers = _i,
                              .flags = _i ? ATTN_INDEX_SLOTS : 0,
                              REQUESTS({1, 140000}, {2, 2049})};
    check_case(FORM_PACKED, &spec);
}

/* Without clusters these have shortlists, of which the last part must keep the forced block. */
START_TEST(long_lists_of_blocks) {
    const struct index_case spec = {ATTN_F16,        .heads = 2,
                                    .dim = 16,       .k = 300,
                                    .block_size = 2, .page_size = 64,
                                    .integers = _i,  REQUESTS({1, 90001}, {1, 40000}, {1, 500})};
    check_case(FORM_PACKED, &spec);
}

/* More requests, queries and tiles than a block has threads. */
START_TEST(large_batches) {
    enum {
        MANY = 1100
    };
    struct index_lengths requests[MANY];
    uint64_t random = harness.seed;
    for (int i = 0; i < MANY; i++)
        requests[i] = (struct index_lengths){random_below(&random, 3), random_below(&random, 20)};
    requests[600] = (struct index_lengths){600, 640};
    const struct index_case spec = {ATTN_F16,
                                    0,
                                    0,
                                    _i ? 0 : ATTN_F16,
                                    2,
                                    16,
                                    5,
                                    _i ? 32 : 0,
                                    _i ? ATTN_LAYOUT_TABLE : ATTN_LAYOUT_RAGGED,
                                    16,
                                    .count = MANY,
                                    .requests = requests};
    check_case(FORM_PACKED, &spec);
}

START_TEST(nan_keys_come_last) {
    struct index_case spec = _i ? minimax : deepseek;
    struct index_problem *problem = index_problem_new(FORM_PACKED, &spec);
    const int keys = spec.requests[0].kv_len;
    for (int key = 0; key < keys - 10; key++) {
        char *row = index_slot_at(problem, problem->k, index_slot(problem, 0, key));
        if (key != 5)
            number_store(problem->k->dtype, row + key % 128 * number_size(problem->k->dtype), NAN);
    }
    check_problem(problem);
    EXPECT(isnan(GET(problem->scores, 0, 0, 1)) && !isnan(GET(problem->scores, 0, 0, _i ? 0 : 5)),
           "the keys with a NaN were not the ones that scored NaN");
}

/* The scores and the lists of a case's last request. */
static uint64_t last_digest(const struct index_case *spec, int round_tokens) {
    struct index_problem *problem = index_problem_new(FORM_PACKED, spec);
    index_run(problem, true, round_tokens);
    const int first = problem->first_rows[spec->count - 1];
    const int columns = spec->requests[spec->count - 1].kv_len / MAX(1, spec->block_size);
    return digest_of(rows_of(problem->scores, first, problem->tokens, columns)) +
           digest_of(rows_of(problem->selected, first, problem->tokens, spec->k));
}

START_TEST(neighbours_do_not_matter) {
    static const struct index_lengths requests[] = {{5, 3000}, {1, 10}, {30, 200}, {13, 1280}};
    struct index_case spec = _i == 3 ? minimax : deepseek;
    spec.heads >>= _i % 3;
    spec.requests = requests + 3;
    spec.count = 1;
    const uint64_t alone = last_digest(&spec, 13);
    spec.requests = requests;
    spec.count = 4;
    EXPECT(last_digest(&spec, 49) == alone, "the request's bits depend on its neighbours");
    EXPECT(last_digest(&spec, 5) == alone, "the request's bits depend on the rounds");
}

/* The second call stands for another layer, by its other queries. It takes one round, or two. */
START_TEST(same_batch) {
    struct index_problem *problem = index_problem_new(FORM_PACKED, _i % 2 ? &minimax : &deepseek);
    index_run(problem, true, _i / 2 ? (problem->tokens + 1) / 2 : problem->tokens);
    for (int row = 0; row < problem->tokens; row++)
        for (int i = 0; i < problem->spec.dim; i++)
            PUT(-GET(problem->q, row, 0, i), problem->q, row, 0, i);
    problem->args.flags |= ATTN_INDEX_SAME_BATCH;
    index_run_again(problem);
    for (int request = 0; request < problem->spec.count; request++)
        expect_indexed(problem, request);
}

/* ---- DeepSeek's pages ---- */

/* A page is 64 rows of 128 codes, then 64 f32 scales. attn_kv_write fills it, with no `v`. */
START_TEST(pages_of_8448_bytes) {
    enum {
        PAGE_BYTES = 8448,
        SCALES_AT = 8192,
        KEYS = 200
    };
    struct index_case spec = {ATTN_E4M3, 0,  ATTN_F32,        ATTN_F32,           64,
                              128,       50, .page_size = 64, REQUESTS({3, KEYS})};
    struct index_problem *problem = index_problem_new(FORM_PACKED, &spec);
    const int pages = problem->pool_pages;
    struct buffer *pool = buffer_new((size_t)pages * PAGE_BYTES);
    const struct array k =
        array_view(pool, 0, ATTN_E4M3, AXES(pages, 64, 1, 128), AXES(PAGE_BYTES, 128, 128, 1));
    const struct array scales =
        array_view(pool, SCALES_AT, ATTN_F32, AXES(pages, 64, 1), AXES(PAGE_BYTES / 4, 1, 1));
    problem->k = &k;
    problem->k_scales = &scales;
    problem->k_scale = problem->cache.k_scale = 1;
    problem->cache.k = k.tensor;
    problem->cache.k_scales = scales.tensor;

    const struct array *rows = operand(problem->call, "rows", INPUT, ATTN_BF16, AXES(KEYS, 1, 128));
    int64_t slots[KEYS];
    for (int key = 0; key < KEYS; key++)
        slots[key] = index_slot(problem, 0, key);
    const attn_kv_write_args write = {
        sizeof write, .k = rows->tensor,
        .slots = operand_list(problem->call, "slots", KEYS, slots)->tensor};
    buffer_upload(pool);
    RUN(problem->call, attn_kv_write, &problem->cache, &write);
    buffer_download(pool);
    for (int key = 0; key < KEYS; key++) {
        const double scale = GET(&scales, slots[key] / 64, slots[key] % 64);
        for (int i = 0; i < 128; i++) {
            const double want = GET(rows, key, 0, i);
            const double got = GET(&k, slots[key] / 64, slots[key] % 64, 0, i) * scale;
            if (!(fabs(got - want) <= fabs(want) / 16 + scale / 1024))
                give_up("key %d, channel %d: holds %g, want %g", key, i, got, want);
        }
    }
    check_problem(problem);
}

/* ---- Faults ---- */

static struct index_problem *problem_to_spoil(enum form form, bool by_blocks) {
    static const struct index_lengths requests[] = {{2, 70}, {3, 200}, {1, 64}, {4, 30}};
    struct index_case spec = by_blocks ? minimax : deepseek;
    spec.flags = by_blocks ? 0 : ATTN_INDEX_SLOTS;
    spec.k = 150;
    spec.page_size = 64;
    spec.requests = requests;
    spec.count = COUNT(requests);
    return index_problem_new(form, &spec);
}

/* Runs, and expects just the requests [first, end) to be spoiled. */
static void expect_spoiled(struct index_problem *problem, int first, int end) {
    index_run(problem, true, problem->tokens);
    expect_nothing_indexed(problem, problem->first_rows[first], problem->first_rows[end]);
    for (int request = 0; request < problem->spec.count; request++)
        if (request < first || request >= end)
            expect_indexed(problem, request);
}

START_TEST(bad_offsets) {
    static const int64_t bad[][2] = {{2, -1}, {2, 11}, {2, 1}, {2, (1L << 32) + 5},
                                     {0, 1},  {4, 99}};
    for (int i = 0; i < COUNT(bad); i++) {
        struct index_problem *problem = problem_to_spoil(FORM_GAPS, false);
        const int entry = (int)bad[i][0];
        PUT(bad[i][1], problem->q_offsets, entry);
        expect_spoiled(problem, MAX(entry - 1, 0), MIN(entry + 1, 4));
        expect_fault(NULL, ATTN_FAULT_Q_OFFSETS, entry, bad[i][1], "indexing.q_offsets");
    }
}

START_TEST(bad_lengths) {
    static const int64_t bad[] = {-1, 201, INT32_MAX, (1L << 32) + 5, 257};
    for (int i = 0; i < COUNT(bad); i++) {
        struct index_problem *problem = problem_to_spoil(FORM_GAPS, _i);
        PUT(bad[i], problem->kv_lens, 1);
        expect_spoiled(problem, 1, 2);
        if (bad[i] == 257)
            expect_fault(NULL, ATTN_FAULT_TABLE, 1, bad[i], "cache.pages");
        else
            expect_fault(NULL, ATTN_FAULT_KV_LEN, 1, bad[i], "indexing.kv_lens");
    }
}

/* Without `starts`, a ragged cache has no place for any request after a bad length. */
START_TEST(bad_rows_and_starts) {
    static const int bad[] = {-1, 1000, INT32_MAX};
    static const attn_layout layouts[] = {ATTN_LAYOUT_CSR, ATTN_LAYOUT_PADDED, ATTN_LAYOUT_RAGGED};
    for (int i = 0; i < COUNT(bad); i++) {
        const struct index_case spec = {ATTN_BF16,
                                        ATTN_E4M3,
                                        ATTN_F32,
                                        ATTN_F32,
                                        32,
                                        64,
                                        9,
                                        .layout = layouts[_i],
                                        .page_size = 16,
                                        .flags = ATTN_INDEX_SLOTS,
                                        REQUESTS({9, 70}, {3, 200}, {1, 64})};
        struct index_problem *problem = index_problem_new(FORM_PACKED, &spec);
        if (spec.layout == ATTN_LAYOUT_RAGGED) {
            PUT(bad[i], problem->kv_lens, 1);
            expect_spoiled(problem, 1, 3);
            harness_sync();
            EXPECT(attn_ctx_status(harness.ctx, &call_error) == ATTN_DEVICE_FAULT, "no fault");
        } else {
            PUT(bad[i], problem->rows ? problem->rows : problem->starts, 1);
            expect_spoiled(problem, 1, 2);
            expect_fault(NULL, ATTN_FAULT_TABLE, 1, 200,
                         problem->rows ? "cache.rows" : "cache.starts");
        }
    }
}

START_TEST(bad_pages) {
    static const int bad[] = {-1, 9, INT32_MAX, INT32_MIN};
    for (int i = 0; i < COUNT(bad); i++) {
        struct index_problem *problem = problem_to_spoil(FORM_PACKED, _i);
        PUT(bad[i], problem->pages, 1, 1);
        check_problem(problem);
        expect_fault(NULL, ATTN_FAULT_PAGE_ID, 1, bad[i], "cache.pages");
    }
}

/* Several entries at once, so that one fault may hide another. The next call must be right. */
START_TEST(corrupted_batches) {
    static const int64_t bad[] = {INT32_MIN, -1, 0, 2, 7, 65, 255, 1 << 20, INT32_MAX};
    struct index_problem *problem = problem_to_spoil(FORM_PACKED, _i);
    const struct array *lists[] = {problem->q_offsets, problem->kv_lens, problem->pages};
    uint64_t random = harness.seed;
    for (int trial = 0; trial < 10; trial++) {
        int64_t places[COUNT(lists)][2];
        double was[COUNT(lists)];
        for (int i = 0; i < COUNT(lists); i++) {
            places[i][0] = random_below(&random, (int)lists[i]->shape.at[0]);
            places[i][1] = lists[i]->shape.rank > 1 ? random_below(&random, 4) : 0;
            was[i] = GET(lists[i], places[i][0], places[i][1]);
            PUT(bad[random_below(&random, COUNT(bad))], lists[i], places[i][0], places[i][1]);
        }
        index_run(problem, trial % 2, problem->tokens);
        const attn_status status = attn_ctx_status(harness.ctx, &call_error);
        EXPECT(status == ATTN_OK || (status == ATTN_DEVICE_FAULT && call_error.fault),
               "got %s, with no named fault", attn_status_name(status));
        for (int i = 0; i < COUNT(lists); i++)
            PUT(was[i], lists[i], places[i][0], places[i][1]);
        check_problem(problem);
        CALL(attn_ctx_status, harness.ctx);
    }
}

/* Whatever a kept plan holds, nothing is written outside the tensors, and the next call is right.
 */
START_TEST(damaged_plans) {
    static const int32_t bad[] = {-1, 0, 3, 199, 1 << 16, 0x10001, INT32_MAX, INT32_MIN};
    struct index_problem *problem = problem_to_spoil(FORM_PACKED, _i);
    const uint32_t flags = problem->args.flags;
    uint64_t random = harness.seed;
    for (int trial = 0; trial < 20; trial++) {
        index_run(problem, true, problem->tokens);
        const struct array *scratch = &problem->scratch;
        buffer_download(scratch->buffer);
        for (int i = 0; i < 3 * trial; i++)
            memcpy(AT(scratch, 4 * random_below(&random, (int)scratch->shape.at[0] / 4)),
                   &bad[random_below(&random, COUNT(bad))], sizeof *bad);
        buffer_upload(scratch->buffer);
        problem->args.flags = flags | ATTN_INDEX_SAME_BATCH;
        index_run_again(problem);
        problem->args.flags = flags;
    }
    check_problem(problem);
    attn_ctx_status(harness.ctx, NULL); /* a damaged plan may lead to a page that is not valid */
}

/* ---- Refusals and queries ---- */

static void expect_unsupported(const attn_cache *cache, const attn_index_args *indexing,
                               const char *argument) {
    const attn_status status =
        attn_index(harness.ctx, cache, indexing, harness.stream, &call_error);
    EXPECT(status == ATTN_UNSUPPORTED && strstr(call_error.message, argument) == call_error.message,
           "got %s, want %s to be unsupported", attn_status_name(status), argument);
}

START_TEST(bad_calls) {
    const attn_cache cache = {sizeof cache, ATTN_LAYOUT_PADDED, TENSOR(ATTN_F16, 2, 40, 1, 32)};
    attn_index_args indexing = {sizeof indexing,
                                .kv_lens = LIST(ATTN_I32, 0, 0).tensor,
                                .q = TENSOR(ATTN_F16, 6, 4, 32),
                                .key_ranges = TENSOR(ATTN_I32, 6, 2),
                                .selected = TENSOR(ATTN_I32, 6, 1, 8),
                                .scratch = TENSOR(ATTN_U8, 1024)};
    CALL(attn_index, harness.ctx, &cache, &indexing, harness.stream);
    harness_sync();
    EXPECT_REFUSED("cache", attn_index, NULL, &indexing);
    EXPECT_REFUSED("indexing", attn_index, &cache, NULL);
#define REFUSED(field, value) EXPECT_FIELD_REFUSED(indexing, field, value, attn_index, &cache)
    REFUSED(q_offsets, TENSOR(ATTN_I32, 2));
    REFUSED(kv_lens, NULL);
    REFUSED(q, TENSOR(ATTN_F16, 6, 4, 16));
    REFUSED(q, TENSOR(ATTN_E5M2, 6, 4, 32));
    REFUSED(q, TENSOR(ATTN_F16, 6, 0, 32));
    REFUSED(weights, TENSOR(ATTN_F32, 6, 3));
    REFUSED(key_counts, TENSOR(ATTN_I32, 6));
    REFUSED(key_ranges, TENSOR(ATTN_I32, 6, 3));
    REFUSED(selected, NULL);
    REFUSED(selected, TENSOR(ATTN_I32, 6, 4, 8));
    REFUSED(scores, TENSOR(ATTN_F16, 6, 1, 40));
    REFUSED(scratch, NULL);
    REFUSED(scratch, TENSOR(ATTN_U8, 200));
    REFUSED(scratch, array_strided(ATTN_U8, AXES(1024), AXES(1), 4).tensor);
    REFUSED(block_size, -1);
    REFUSED(max_kv_len, -1);
    REFUSED(max_kv_len, ATTN_MAX_INDEX_SCORES + 1);

    attn_cache other = cache;
    other.k = TENSOR(ATTN_F16, 2, 40, 2, 32);
    EXPECT_REFUSED("cache.k", attn_index, &other, &indexing);
    other.k = TENSOR(ATTN_I8, 2, 40, 1, 32);
    expect_unsupported(&other, &indexing, "cache.k:");
    other.k = TENSOR(ATTN_E4M3, 2, 40, 1, 32);
    other.k_scales = TENSOR(ATTN_F32, 2, 40, 1, 2);
    expect_unsupported(&other, &indexing, "cache.k:");
    other.k_scales = other.k_zeros = TENSOR(ATTN_F32, 2, 40, 1);
    expect_unsupported(&other, &indexing, "cache.k_zeros:");
    other = cache;
    other.k_tail = cache.k;
    expect_unsupported(&other, &indexing, "cache.k_tail:");

    indexing.scores = TENSOR(ATTN_F32, 6, 1, 30);
    REFUSED(max_kv_len, 31);
    indexing.scores = NULL;
    indexing.block_size = 8;
    indexing.selected = TENSOR(ATTN_I32, 6, 4, 2);
    REFUSED(weights, TENSOR(ATTN_F32, 6, 4));
    REFUSED(flags, ATTN_INDEX_SLOTS);
#undef REFUSED
}

START_TEST(scratch_is_bounded) {
    attn_index_config config = {sizeof config, 64, 128, ATTN_E4M3};
    attn_support support = {sizeof support};
    for (config.block_size = 0; config.block_size <= 64; config.block_size += 64) {
        for (config.max_tokens = 1; config.max_tokens <= ATTN_MAX_TOKENS; config.max_tokens *= 8) {
            for (int shift = 0; shift <= 26; shift++) {
                config.max_kv_len = ATTN_MAX_INDEX_SCORES >> shift;
                CALL(attn_index_query, &harness.target, &config, &support);
                EXPECT(support.scratch_bytes > 4U * config.max_kv_len &&
                           support.scratch_bytes < 256U << 20,
                       "%d tokens on %d keys take %llu bytes", config.max_tokens, config.max_kv_len,
                       (unsigned long long)support.scratch_bytes);
            }
        }
    }
    config = (attn_index_config){sizeof config, 64, 128, ATTN_E4M3,
                                 .max_kv_len = ATTN_MAX_INDEX_SCORES + 1};
    expect_refusal(attn_index_query(&harness.target, &config, NULL, &call_error),
                   "config.max_kv_len");
}

START_TEST(kernels_by_target) {
    static const struct {
        attn_arch arch;
        attn_dtype dtype;
        int dim;
        int block_size;
        const char *kernel;
    } rows[] = {{90, ATTN_E4M3, 128, 0, "wgmma_e4m3_d128"},
                {90, ATTN_BF16, 192, 128, "wgmma_bf16_d256"},
                {80, ATTN_E4M3, 64, 0, "mma_f16_d64"},
                {86, ATTN_BF16, 256, 0, "mma_bf16_d256"},
                {75, ATTN_F16, 128, 0, "mma_f16_d128"},
                {75, ATTN_BF16, 128, 0, "plain"},
                {90, ATTN_F32, 128, 0, "plain"},
                {90, ATTN_F16, 128, 48, "plain"}};
    for (int i = 0; i < COUNT(rows); i++) {
        const attn_target target = {sizeof target, rows[i].arch};
        const attn_index_config config = {sizeof config, 64, rows[i].dim, rows[i].dtype,
                                          .block_size = rows[i].block_size};
        attn_support support = {sizeof support};
        int32_t variants;
        CALL(attn_variant_count, &target, &variants);
        if (variants == 0) {
            const attn_status status = attn_index_query(&target, &config, &support, &call_error);
            EXPECT(status == ATTN_UNSUPPORTED && strstr(call_error.message, "target.arch"),
                   "row %d is answered by a build without its kernels", i);
            continue;
        }
        CALL(attn_index_query, &target, &config, &support);
        const bool is_plain = strcmp(rows[i].kernel, "plain") == 0;
        EXPECT(strcmp(support.kernel, text("attn_index_%s", rows[i].kernel)) == 0 &&
                   support.tier == (is_plain ? ATTN_TIER_PLAIN : ATTN_TIER_TUNED),
               "row %d gets %s at tier %u", i, support.kernel, support.tier);
    }
}

Suite *index_suite(void) {
    Suite *suite = suite_create("index");
    suite_add_forms(suite, mixed_steps);
    suite_add_range(suite, sums_of_every_shape, 0, COUNT(type_pairs), UNSANITIZED);
    suite_add_range(suite, maxima_of_every_shape, 0, COUNT(type_pairs), UNSANITIZED);
    suite_add(suite, long_requests, 2);
    suite_add(suite, long_lists_of_blocks, 2);
    suite_add_sanitized(suite, large_batches, 2);
    suite_add(suite, nan_keys_come_last, 2);
    suite_add(suite, neighbours_do_not_matter, 4);
    suite_add(suite, same_batch, 4);
    suite_add_sanitized(suite, pages_of_8448_bytes, 1);
    suite_add_range(suite, bad_offsets, 0, 1, SANITIZED_BUT_FOR_RACES);
    suite_add_range(suite, bad_lengths, 0, 2, SANITIZED_BUT_FOR_RACES);
    suite_add_sanitized(suite, bad_rows_and_starts, 3);
    suite_add_range(suite, bad_pages, 0, 2, SANITIZED_BUT_FOR_RACES);
    suite_add_range(suite, corrupted_batches, 0, 2, SANITIZED_BUT_FOR_RACES);
    suite_add_range(suite, damaged_plans, 0, 2, SANITIZED_BUT_FOR_RACES);
    suite_add(suite, bad_calls, 1);
    suite_add(suite, scratch_is_bounded, 1);
    suite_add(suite, kernels_by_target, 1);
    return suite;
}
