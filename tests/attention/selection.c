/* Sparse attention: pages or keys selected for each query and head, and patterns of blocks. */
#include <string.h>

#include "support/suites.h"
#include "support/trial.h"

#define SMALL .q_heads = 4, .kv_heads = 2, .dim = 64

static const struct problem selected_pages[] = {
    {EACH_KIND "|" SPLIT, CAUSAL, .page_budget = 6, SMALL},
    {WHOLE, CAUSAL | NO_SPARE, .page_budget = 4, .dtype = ATTN_BF16},
    {WHOLE, STRIDED_LISTS | INDIRECT, .page_budget = 1, SMALL},
    {WHOLE, CAUSAL, .page_budget = 70, SMALL},
    {"1:9000|1:5000 2:3000 1:40", CAUSAL, .page_budget = 256, .q_heads = 4, .dim = 64},
    {"1:100*90+3 300:300", CAUSAL, .page_budget = 3, .workers = 3, SMALL},
    {"1:300 5:200 2:1", CAUSAL, .page_budget = 5, .q_heads = 17},
    {"1:1300 5:200 2:1", CAUSAL, .page_budget = 40, .q_heads = 142, .kv_heads = 2, .dim = 64},
    {WHOLE, CAUSAL, .page_budget = 5, .q_heads = 2, .kv_heads = 2, .dim = 256},
};

static const int page_sizes[] = {1, 3, 8, 24, 64, 300};

START_TEST(selected_pages_of_any_size) {
    const int size = page_sizes[_i];
    problem_check_routes(
        &(struct problem){text("1:%d 20:%d 3:%d", 7 * size + 100, 4 * size + 21, size), CAUSAL,
                          SMALL, .layout = _i % 2 ? ATTN_LAYOUT_CSR : ATTN_LAYOUT_TABLE,
                          .page_size = size, .page_budget = 3 + 50 / size});
}

#define TOKENS .selection_size = 1
#define SLOTS .selects_slots = true
#define MLA .dim = 576, .v_dim = 512, .pool = POOL_V_IN_K
#define FEW "1:300 9:70 0:9 4:131 1:0 1:17"

/* Tokens, slots, and blocks that are smaller or larger than a page, or need none. */
static const struct problem selected_keys[] = {
    {EACH_KIND "|" SPLIT, CAUSAL, .page_budget = 70, TOKENS, SMALL, .page_size = 64},
    {WHOLE, STRIDED_LISTS, .page_budget = 70, SLOTS, SMALL, .page_size = 24},
    {WHOLE, SINKS | INVARIANT, .page_budget = 40, SLOTS, SMALL, .layout = ATTN_LAYOUT_PADDED},
    {WHOLE, 0, .page_budget = 40, SLOTS, .k_dtype = ATTN_I8, .token_scales = ATTN_F32},
    {WHOLE, CAUSAL, .page_budget = 40, TOKENS, SMALL, .layout = ATTN_LAYOUT_RAGGED},
    {WHOLE, CAUSAL, .page_budget = 20, .selection_size = 4, .q_heads = 8, .dim = 256},
    {WHOLE "|" SPLIT, CAUSAL, .page_budget = 3, .selection_size = 128, .q_heads = 16},
    {WHOLE, CAUSAL | ALIBI, .page_budget = 5, .selection_size = 23, SMALL, .window = 90},
    {FEW "|1:5000", CAUSAL, .page_budget = 700, TOKENS, MLA, .q_heads = 16, .page_size = 64},
    {FEW, SINKS, .page_budget = 100, SLOTS, MLA, .q_heads = 128, .dtype = ATTN_BF16},
    {FEW, KEY_RANGES, .page_budget = 33, TOKENS, MLA, .q_heads = 8, .q_tail = 64, .k_tail = 64},
    {FEW, CAUSAL, .page_budget = 70, TOKENS, .dim = 320, .q_heads = 8, .soft_cap = 2, .workers = 2},
    {FEW, 0, .page_budget = 70, SLOTS, MLA, .q_heads = 8, .k_dtype = ATTN_E4M3},
};

START_TEST(bad_selection_configs) {
    static const struct {
        struct problem problem;
        const char *words;
    } cases[] = {
        {{DECODE, .layout = ATTN_LAYOUT_RAGGED, .page_budget = 4}, "config.page_budget"},
        {{DECODE, TOKENS}, "config.selection_size"},
        {{DECODE, .page_budget = 4, .selection_size = -1}, "config.selection_size"},
        {{DECODE, SLOTS}, "page_budget"},
        {{DECODE, CAUSAL, SLOTS, .page_budget = 4}, "ATTN_PLAN_CAUSAL"},
        {{DECODE, ALIBI, SLOTS, .page_budget = 4}, "ATTN_INPUT_ALIBI"},
        {{DECODE, SLOTS, .page_budget = 4, .window = 9}, "window"},
        {{DECODE, SLOTS, .page_budget = 4, .selection_size = 2}, "selection_size"},
    };
    for (int i = 0; i < COUNT(cases); i++) {
        const attn_config config = problem_config(&cases[i].problem);
        attn_error error = {0};
        EXPECT(attn_query(&harness.target, &config, NULL, &error) == ATTN_INVALID_ARGUMENT &&
                   strstr(error.message, cases[i].words),
               "want \"%s\", got \"%s\"", cases[i].words, error.message);
    }
}

static const struct problem selection_with_others[] = {
    {WHOLE, CAUSAL | SINKS | BASE2, .page_budget = 8, .window = 70, .soft_cap = 2, SMALL},
    {WHOLE, CAUSAL | ALIBI, .page_budget = 8, .window = 70, .keep_first = 20, SMALL},
    {WHOLE, 0, .page_budget = 8, .mask = ATTN_U8, SMALL},
    {WHOLE, MASK_BY_HEAD, .page_budget = 8, .mask = ATTN_F16, .chunk = 100, SMALL},
    {WHOLE, 0, .page_budget = 8, .positions = TREE, SMALL},
    {WHOLE, KEY_RANGES, .page_budget = 8, SMALL},
    {WHOLE, CAUSAL | HEAD_SCALES, .page_budget = 8, .k_dtype = ATTN_E4M3},
    {WHOLE, CAUSAL, .page_budget = 8, .k_dtype = ATTN_U4X2, .token_scales = ATTN_F16,
     .zeros = ZEROS_INTERLEAVED},
};

static const struct problem brief_selection[] = {
    {SLIGHT, CAUSAL | NO_SPARE, .page_budget = 30, SMALL},
    {SLIGHT, NO_SPARE, .page_budget = 7, .page_size = 5, .q_heads = 20, .dim = 64},
};

/* ---- Block-sparse patterns ----
 *
 * Each row of blocks is a request, whose CSR list has the row's visible blocks as its pages. The
 * reference takes the same pattern as the mask of a single request. */

enum {
    BLOCK_ROWS = 6,
    BLOCK_COLUMNS = 9
};

static bool has_block(int row, int column) {
    return row != 2 && (column == 0 || column == row || (3 * row + column) % 4 == 1);
}

static void mask_blocks(const struct trial *trial, int height) {
    const int keys = trial->reference->kv_len;
    uint8_t *bits = (uint8_t *)AT(&trial->mask, 0);
    memset(bits, 0, trial->mask.buffer->bytes);
    for (int at = 0; at < trial->loaded->tokens * keys; at++)
        bits[at / 8] |= has_block(at / keys / height, at % keys / trial->problem.page_size)
                        << at % 8;
    buffer_upload(trial->mask.buffer);
}

static const int block_shapes[][2] = {{1, 1}, {4, 16}, {16, 8}, {64, 64}};

START_TEST(block_sparse_rows_as_requests) {
    const int height = block_shapes[_i][0];
    const int width = block_shapes[_i][1];
    struct trial *trial =
        trial_open(&(struct problem){text("%d:%d", BLOCK_ROWS * height, BLOCK_COLUMNS * width),
                                     .page_size = width, .mask = ATTN_U8, SMALL});
    trial_load(trial, 0);
    mask_blocks(trial, height);

    int64_t offsets[BLOCK_ROWS + 1] = {0};
    int64_t pages[BLOCK_ROWS * BLOCK_COLUMNS];
    int count = 0;
    for (int row = 0; row < BLOCK_ROWS; offsets[++row] = count)
        for (int column = 0; column < BLOCK_COLUMNS; column++)
            if (has_block(row, column))
                pages[count++] = (int64_t)GET(&trial->pages, 0, column);
    const attn_tensor *starts = list_new(ATTN_I32, 1, COUNT(offsets), offsets).tensor;
    const struct array full = LIST(ATTN_I32, width, width, width, width, width, width);
    trial->batch = (attn_batch){sizeof trial->batch, .q_len = height, .kv_offsets = starts,
                                .last_page_len = full.tensor};
    trial->cache.layout = ATTN_LAYOUT_CSR;
    trial->cache.pages = list_new(ATTN_I32, 1, count, pages).tensor;
    trial->cache.starts = starts;
    trial->args.mask = NULL;

    attn_config config = trial->layer.config;
    config.inputs = 0;
    config.max_requests = BLOCK_ROWS;
    trial->plan = plan_new(trial->ctx, &config);
    trial_launch(trial, harness.stream);
    trial_verify(trial);
}

Suite *selection_suite(void) {
    Suite *suite = suite_create("selection");
    SUITE_ADD_PROBLEMS(suite, selected_pages);
    suite_add(suite, selected_pages_of_any_size, COUNT(page_sizes));
    SUITE_ADD_PROBLEMS(suite, selection_with_others);
    SUITE_ADD_SANITIZED_PROBLEMS(suite, brief_selection);
    SUITE_ADD_PROBLEMS(suite, selected_keys);
    suite_add(suite, bad_selection_configs, 1);
    suite_add(suite, block_sparse_rows_as_requests, COUNT(block_shapes));
    return suite;
}
