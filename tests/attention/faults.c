/* Bad metadata, which only a kernel can see. The fault must name it, no other request may be
 * harmed, and the plan's next batch must be right. */
#include <time.h>

#include "support/suites.h"
#include "support/trial.h"

/* Request 1 goes to the decode queue and request 2 to the prefill queue: they are the victims. */
#define BATCH "2:20 1:50 20:40 1:33"
#define LATENT .q_heads = 2, .dim = 576, .v_dim = 512, .pool = POOL_V_IN_K
#define GROUPED .k_dtype = ATTN_E4M3, .scale_group = 128, .k_tail = 64, .tail_dtype = ATTN_F16
#define SMALL .q_heads = 8, .dim = 64

enum {
    DECODE_VICTIM = 1,
    PREFILL_VICTIM = 2,
    PROMPT_SECONDS = 5
};

struct fault {
    attn_fault kind;
    int64_t index;
    int64_t value;
    const char *argument; /* the argument that the message must name */
    int spoiled;
};

struct subject {
    struct trial *trial;
    uint64_t good_bits;
};

static struct subject subject_open(const struct problem *problem) {
    struct trial *trial = trial_open(problem);
    return (struct subject){trial, trial_check(trial, 0)};
}

static void run_into(const struct trial *trial, struct fault fault) {
    set_subject("%s fault %u (%lld, %lld) in \"%s\" %s", trial->support.kernel, fault.kind,
                (long long)fault.index, (long long)fault.value, trial->problem.batches,
                trial->description);
    trial_clear(trial);
    const time_t start = time(NULL);
    trial_launch(trial, harness.stream);
    expect_fault(trial->plan, fault.kind, fault.index, fault.value, fault.argument);
    EXPECT(time(NULL) - start <= PROMPT_SECONDS, "it took over %d s", PROMPT_SECONDS);
    trial_verify_except(trial, fault.spoiled);
    /* A bad page may reach only some rows. Any other fault must make the whole request NaN. */
    if (fault.spoiled < 0 || fault.kind == ATTN_FAULT_PAGE_ID || fault.kind == ATTN_FAULT_SELECTION)
        return;
    int token = 0;
    for (int r = 0; r < fault.spoiled; r++)
        token += trial->reference[r].q_len;
    int others = 0;
    for (int row = 0; row < trial->reference[fault.spoiled].q_len * trial->problem.q_heads; row++)
        others += !trial_row_is_nan(trial, token + row / trial->problem.q_heads,
                                    row % trial->problem.q_heads);
    EXPECT(!others, "%d rows of the spoiled request are not NaN", others);
}

static void expect_recovery(const struct subject *subject) {
    trial_clear(subject->trial);
    trial_launch(subject->trial, harness.stream);
    EXPECT(trial_fetch(subject->trial) == subject->good_bits, "the next good batch has other bits");
    CALL(attn_plan_status, subject->trial->plan);
}

/* Puts `bad` at `at` in the list for one run, and expects `fault`. */
static void plant(const struct subject *subject, const struct array *list, char *at, int64_t bad,
                  struct fault fault) {
    const double good = number_load(list->dtype, at);
    number_store(list->dtype, at, (double)bad);
    buffer_upload(list->buffer);
    run_into(subject->trial, fault);
    number_store(list->dtype, at, good);
    buffer_upload(list->buffer);
    expect_recovery(subject);
}

/* ---- Faults that void the batch ---- */

static void check_no_schedule(const struct problem *problem) {
    struct trial *trial = trial_open(problem);
    trial_load(trial, 0);
    CALL(attn_plan_run, trial->plan, &trial->cache, &trial->args, harness.stream);
    expect_fault(trial->plan, ATTN_FAULT_NO_SCHEDULE, 0, 0, "attn_plan_schedule");
    trial_verify_except(trial, SPOILED_ALL);
    trial_check(trial, 0);
}

START_TEST(no_schedule) {
    problem_each_route(&(struct problem){BATCH, CAUSAL, SMALL}, check_no_schedule);
}

START_TEST(request_count) {
    const struct subject subject =
        subject_open(&(struct problem){BATCH, CAUSAL | LIVE_REQUESTS | NO_SPARE, SMALL});
    const struct array *live = &subject.trial->live_requests;
    const int counts[] = {-1, 5, INT32_MAX};
    for (int i = 0; i < COUNT(counts); i++)
        plant(&subject, live, AT(live, 0), counts[i],
              (struct fault){ATTN_FAULT_REQUEST_COUNT, 0, counts[i], "live_requests", SPOILED_ALL});
}

/* The good offsets are 0, 2, 3, 23, 24. Each case breaks one request alone, since of two faults
 * that are found at once either may be kept. */
START_TEST(q_offsets) {
    static const struct {
        int request;
        int entry;
        int64_t value;
    } cases[] = {
        {0, 0, 1},               /* not from 0 */
        {3, 4, 22},              /* descending */
        {1, 2, -7},              /* negative */
        {2, 3, 24},              /* past max_q_len */
        {3, 4, 25},              /* past max_tokens */
        {3, 4, (1L << 32) + 24}, /* right in its low 32 bits */
    };
    const struct subject subject = subject_open(
        &(struct problem){BATCH, CAUSAL | NO_SPARE | I64_LISTS, .max_q_len = 20, SMALL});
    const struct array *offsets = &subject.trial->q_offsets;
    for (int i = 0; i < COUNT(cases); i++)
        plant(&subject, offsets, AT(offsets, cases[i].entry), cases[i].value,
              (struct fault){ATTN_FAULT_Q_OFFSETS, cases[i].request, cases[i].value, "q_offsets",
                             SPOILED_ALL});
}

/* Several blocks schedule this batch, and one that is neither first nor last finds the fault. */
START_TEST(q_offsets_of_a_large_batch) {
    const struct subject subject =
        subject_open(&(struct problem){"1:2*5000", CAUSAL, .page_size = 2, .q_heads = 1, .dim = 8});
    const struct array *offsets = &subject.trial->q_offsets;
    plant(&subject, offsets, AT(offsets, 2500), -7,
          (struct fault){ATTN_FAULT_Q_OFFSETS, 2499, -7, "q_offsets", SPOILED_ALL});
}

static void check_token_count(const struct problem *problem) {
    const struct subject subject = subject_open(problem);
    struct trial *trial = subject.trial;
    const struct array *arrays[] = {&trial->q, &trial->out, &trial->lse};
    const attn_tensor **fields[] = {&trial->args.q, &trial->args.out, &trial->args.lse};
    const char *names[] = {"args.q", "args.out", "args.lse"};
    for (int i = 0; i < COUNT(arrays); i++) {
        *fields[i] = array_prefix(arrays[i], 3).tensor;
        run_into(trial, (struct fault){ATTN_FAULT_TOKEN_COUNT, 0, 4, names[i], SPOILED_ALL});
        *fields[i] = arrays[i]->tensor;
    }
    expect_recovery(&subject);
}

START_TEST(token_count) {
    problem_each_route(&(struct problem){"1:20*4", CAUSAL, SMALL}, check_token_count);
}

START_TEST(other_tensors_by_token) {
    const struct subject subject = subject_open(&(struct problem){
        "1:20*4", KEY_RANGES, .positions = SCATTERED, .q_tail = 32, .page_budget = 2, SMALL});
    struct trial *trial = subject.trial;
    const struct array *arrays[] = {&trial->positions, &trial->key_ranges, &trial->q_tail,
                                    &trial->selected};
    const attn_tensor **fields[] = {&trial->batch.positions, &trial->batch.key_ranges,
                                    &trial->args.q_tail, &trial->args.selected_pages};
    const char *names[] = {"batch.positions", "batch.key_ranges", "args.q_tail",
                           "args.selected_pages"};
    for (int i = 0; i < COUNT(arrays); i++) {
        *fields[i] = array_prefix(arrays[i], 3).tensor;
        run_into(trial, (struct fault){ATTN_FAULT_TOKEN_COUNT, 0, 4, names[i], SPOILED_ALL});
        *fields[i] = arrays[i]->tensor;
    }
    expect_recovery(&subject);
}

/* ---- Faults that spoil one request ---- */

static void check_lengths(const struct problem *problem) {
    const struct subject subject = subject_open(problem);
    const struct array *lens = &subject.trial->kv_lens;
    const int64_t most = ATTN_MAX_KV_LEN;
    for (int r = DECODE_VICTIM; r <= PREFILL_VICTIM; r++) {
        const int64_t bad = r == DECODE_VICTIM ? -1 : most + 1;
        plant(&subject, lens, AT(lens, r), bad,
              (struct fault){ATTN_FAULT_KV_LEN, r, bad, "kv_lens", r});
        plant(&subject, lens, AT(lens, r), most,
              (struct fault){ATTN_FAULT_TABLE, r, most, "cache.", r});
    }
}

START_TEST(wild_lengths) {
    const struct problem problem = {BATCH, CAUSAL | NO_SPARE | INDIRECT, .layout = _i, SMALL};
    if (_i == ATTN_LAYOUT_TABLE)
        problem_each_route(&problem, check_lengths);
    else
        check_lengths(&problem);
}

/* Without cache.starts, a bad length also loses the starts of all the requests after it. */
START_TEST(a_bad_length_in_a_packed_cache) {
    const struct subject subject =
        subject_open(&(struct problem){BATCH, CAUSAL, .layout = ATTN_LAYOUT_RAGGED, SMALL});
    const struct array *lens = &subject.trial->kv_lens;
    plant(&subject, lens, AT(lens, 1), -1,
          (struct fault){ATTN_FAULT_KV_LEN, 1, -1, "batch.kv_lens", SPOILED_SOME});
}

/* cache.ends stops each victim where the next request's pages or slots begin. */
static void check_ends(const struct problem *problem) {
    const struct subject subject = subject_open(problem);
    const struct trial *trial = subject.trial;
    for (int r = DECODE_VICTIM; r <= PREFILL_VICTIM; r++) {
        const int keys = trial->reference[r].kv_len;
        const int longer = trial_pages_for(trial, keys) * MAX(1, trial->problem.page_size) + 1;
        plant(&subject, &trial->kv_lens, AT(&trial->kv_lens, r), longer,
              (struct fault){ATTN_FAULT_TABLE, r, longer, "cache.ends", r});
        plant(&subject, &trial->ends, AT(&trial->ends, r), INT32_MIN,
              (struct fault){ATTN_FAULT_TABLE, r, keys, "cache.ends", r});
    }
}

START_TEST(a_request_that_outgrows_its_part) {
    problem_each_route(
        _i ? &(struct problem){BATCH, CAUSAL | INDIRECT, .layout = ATTN_LAYOUT_RAGGED, SMALL}
           : &(struct problem){BATCH, CAUSAL, .layout = ATTN_LAYOUT_CSR, SMALL},
        check_ends);
}

START_TEST(a_length_past_32_bits) {
    const struct subject subject = subject_open(&(struct problem){BATCH, I64_LISTS, SMALL});
    const struct array *lens = &subject.trial->kv_lens;
    plant(&subject, lens, AT(lens, 1), (1L << 32) + 50,
          (struct fault){ATTN_FAULT_KV_LEN, 1, (1L << 32) + 50, "kv_lens", 1});
    plant(&subject, lens, AT(lens, 1), -(1L << 50),
          (struct fault){ATTN_FAULT_KV_LEN, 1, -(1L << 33), "kv_lens", 1});
}

START_TEST(last_page_len) {
    const struct subject subject = subject_open(&(struct problem){
        BATCH, CAUSAL | NO_SPARE, .layout = ATTN_LAYOUT_CSR, .kv_form = KV_LAST_PAGE, SMALL});
    const struct array *last = &subject.trial->last_page_len;
    plant(&subject, last, AT(last, 1), 17,
          (struct fault){ATTN_FAULT_LAST_PAGE_LEN, 1, 17, "last_page_len", 1});
    plant(&subject, last, AT(last, 2), 0,
          (struct fault){ATTN_FAULT_LAST_PAGE_LEN, 2, 0, "last_page_len", 2});
}

START_TEST(rows_and_starts) {
    const struct subject subject =
        subject_open(&(struct problem){BATCH, NO_SPARE | INDIRECT, .layout = _i, SMALL});
    const struct trial *trial = subject.trial;
    const struct array *list = trial->rows.tensor ? &trial->rows : &trial->starts;
    const struct axes *room = trial->pages.tensor ? &trial->pages.shape : &trial->pool.k.shape;
    const int64_t end = room->at[_i == ATTN_LAYOUT_RAGGED];
    plant(&subject, list, AT(list, 1), -1, (struct fault){ATTN_FAULT_TABLE, 1, 50, "cache.", 1});
    plant(&subject, list, AT(list, 2), trial->rows.tensor ? end : end - 2,
          (struct fault){ATTN_FAULT_TABLE, 2, 40, "cache.", 2});
}

static void check_short_table(const struct problem *problem) {
    const struct subject subject = subject_open(problem);
    struct trial *trial = subject.trial;
    const struct array *lens = &trial->kv_lens;
    for (int r = DECODE_VICTIM; r <= PREFILL_VICTIM; r++)
        plant(&subject, lens, AT(lens, r), 4 * 16 + 1,
              (struct fault){ATTN_FAULT_TABLE, r, 4 * 16 + 1, "cache.pages", r});
    trial->cache.pages = array_prefix(&trial->pages, 3).tensor;
    run_into(trial, (struct fault){ATTN_FAULT_TABLE, 3, 33, "cache.pages", 3});
}

START_TEST(a_short_table) {
    problem_each_route(&(struct problem){BATCH, CAUSAL | NO_SPARE, SMALL}, check_short_table);
}

static void check_page_ids(const struct problem *problem) {
    const struct subject subject = subject_open(problem);
    const struct array *pages = &subject.trial->pages;
    const int64_t ids[] = {-1, subject.trial->pool.k.shape.at[0], INT32_MAX};
    for (int r = DECODE_VICTIM; r <= PREFILL_VICTIM; r++)
        for (int column = 0; column < COUNT(ids); column++)
            plant(&subject, pages, AT(pages, r, column), ids[column],
                  (struct fault){ATTN_FAULT_PAGE_ID, r, ids[column], "cache.pages", r});
}

START_TEST(page_ids) {
    const struct problem problems[] = {
        {BATCH, CAUSAL | NO_SPARE, SMALL},
        {BATCH, NO_SPARE, .page_size = 3, SMALL},
        {"2:20 1:50 20:300", NO_SPARE, .page_size = 1, SMALL},
        {BATCH, NO_SPARE, .k_dtype = ATTN_E4M3, SMALL},
        {BATCH, NO_SPARE, .k_dtype = ATTN_U4X2, .token_scales = ATTN_F16, .zeros = ZEROS_APART,
         SMALL},
        {BATCH, NO_SPARE, .q_heads = 16, .dim = 576, .v_dim = 512, .k_tail = 64, .q_tail = 64,
         .pool = POOL_V_IN_K},
        {"2:20 1:3000 20:3000", NO_SPARE, .dtype = ATTN_BF16},
        {BATCH, NO_SPARE, .q_heads = 2, .dim = 256},
        {BATCH, NO_SPARE, .q_heads = 16, .dim = 576, .v_dim = 512, .k_dtype = ATTN_E4M3,
         .pool = POOL_V_IN_K},
        {BATCH, NO_SPARE, .k_dtype = ATTN_E2M1X2, .scale_group = 16, SMALL},
        {BATCH, NO_SPARE, .k_dtype = ATTN_Q8_0, SMALL},
        {BATCH, NO_SPARE, LATENT, GROUPED}};
    if (_i == 0)
        problem_each_route(&problems[_i], check_page_ids);
    else
        check_page_ids(&problems[_i]);
}

static void check_short_mask(const struct problem *problem) {
    struct trial *trial = subject_open(problem).trial;
    trial->args.mask =
        array_prefix(&trial->mask,
                     trial_mask_length(trial, (struct lengths){trial->loaded->tokens, 15}))
            .tensor;
    const int64_t need = trial->mask.shape.at[0];
    run_into(trial, (struct fault){ATTN_FAULT_MASK, 0, need, "args.mask", 0});
}

static void check_mask_offsets(const struct problem *problem) {
    const struct subject subject = subject_open(problem);
    const struct trial *trial = subject.trial;
    const struct array *offsets = &trial->mask_offsets;
    const int64_t length = trial->mask.shape.at[0];
    for (int r = DECODE_VICTIM; r <= PREFILL_VICTIM; r++) {
        const int64_t need = trial_mask_length(trial, trial->loaded->lengths[r]);
        plant(&subject, offsets, AT(offsets, r), length - need + 1,
              (struct fault){ATTN_FAULT_MASK, r, length + 1, "args.mask", r});
    }
}

START_TEST(a_short_mask) {
    const attn_dtype mask = _i ? ATTN_F16 : ATTN_U8;
    problem_each_route(&(struct problem){"10:20", NO_SPARE, .mask = mask, SMALL}, check_short_mask);
    problem_each_route(&(struct problem){BATCH, NO_SPARE, .mask = mask, SMALL}, check_mask_offsets);
}

/* Token r + 1 is the first of victim r. */
static void check_positions(const struct problem *problem) {
    const struct subject subject = subject_open(problem);
    const struct array *positions = &subject.trial->positions;
    const int64_t bad[] = {ATTN_MAX_KV_LEN + 1, -ATTN_MAX_KV_LEN - 1, 1L << 32};
    for (int i = 0; i < COUNT(bad); i++) {
        const int r = DECODE_VICTIM + i % 2;
        plant(&subject, positions, AT(positions, r + 1), bad[i],
              (struct fault){ATTN_FAULT_POSITION, r + 1, bad[i], "batch.positions", r});
    }
}

START_TEST(wild_positions) {
    problem_each_route(&(struct problem){BATCH, CAUSAL | NO_SPARE | I64_LISTS, SMALL,
                                         .positions = SCATTERED, .window = 9, .rope = 64},
                       check_positions);
}

/* The victims have 4 and 3 pages, so those are the first page numbers that they lack. */
static void check_selection(const struct problem *problem) {
    const struct subject subject = subject_open(problem);
    const struct array *selected = &subject.trial->selected;
    for (int r = DECODE_VICTIM; r <= PREFILL_VICTIM; r++) {
        const int64_t bad[] = {-2, r == DECODE_VICTIM ? 4 : 3, INT32_MAX};
        for (int i = 0; i < COUNT(bad); i++)
            plant(&subject, selected, AT(selected, r + 1, 0, i), bad[i],
                  (struct fault){ATTN_FAULT_SELECTION, r, bad[i], "args.selected_pages", r});
    }
}

START_TEST(pages_that_a_request_lacks) {
    problem_each_route(&(struct problem){BATCH, NO_SPARE, .page_budget = 3, SMALL},
                       check_selection);
}

/* The first number that is out of range is the victim's length, or the pool's count of slots. */
static void check_selected_keys(const struct problem *problem) {
    const struct subject subject = subject_open(problem);
    const struct trial *trial = subject.trial;
    const int64_t slots = trial->pool.k.shape.at[0] * trial->pool.k.shape.at[1];
    for (int r = DECODE_VICTIM; r <= PREFILL_VICTIM; r++) {
        const int64_t end = problem->selects_slots ? slots : trial->reference[r].kv_len;
        const int64_t bad[] = {-2, end, INT32_MAX};
        for (int i = 0; i < COUNT(bad); i++)
            plant(&subject, &trial->selected, AT(&trial->selected, r + 1, 0, 16 * i), bad[i],
                  (struct fault){ATTN_FAULT_SELECTION, r, bad[i], "args.selected_pages", r});
    }
}

START_TEST(keys_and_slots_out_of_range) {
    static const struct problem problems[] = {{SMALL}, {LATENT}, {LATENT, GROUPED}};
    struct problem problem = problems[_i / 2];
    problem.batches = BATCH;
    problem.options = NO_SPARE;
    problem.page_budget = 40;
    problem.selection_size = 1;
    problem.selects_slots = _i % 2;
    problem_each_route(&problem, check_selected_keys);
}

/* ---- Prefixes ---- */

#define GROUPS "1:600*4+5 3:700 1:580 1:40 @0,6,560 @1,2,590"

/* A bad group is reported, but spoils no result. If two groups conflict, either may be named. */
START_TEST(bad_groups) {
    static const struct {
        int row;
        int column;
        int64_t value;
        bool conflict;
    } cases[] = {
        {1, 0, -1},               /* before the batch */
        {0, 1, 8},                /* past it */
        {1, 1, -2},               /* a negative count */
        {1, 1, INT32_MAX},        /* an end past 32 bits */
        {0, 2, -1},               /* negative keys */
        {0, 2, 581},              /* more than request 5 has */
        {1, 2, (1L << 32) + 590}, /* right in its low 32 bits */
        {1, 2, 559, true},        /* fewer than the group around it */
        {0, 1, 2, true},          /* across the other group */
    };
    const struct subject subject =
        subject_open(&(struct problem){GROUPS, CAUSAL | NO_SPARE | I64_LISTS, SMALL});
    const struct array *groups = &subject.trial->prefixes;
    for (int i = 0; i < COUNT(cases); i++) {
        const int row = cases[i].row;
        const int64_t keys = cases[i].column == 2 ? cases[i].value : (int64_t)GET(groups, row, 2);
        plant(&subject, groups, AT(groups, row, cases[i].column), cases[i].value,
              (struct fault){ATTN_FAULT_PREFIX, cases[i].conflict ? ANY : row,
                             cases[i].conflict ? ANY : keys, "batch.prefixes", SPOILED_NONE});
    }
}

/* A bad page among a member's own spoils that member. A bad page of the shared prefix, which is
 * read through the first member's list, may spoil them all. */
static void check_pages_of_groups(const struct problem *problem) {
    const struct subject subject = subject_open(problem);
    const struct array *pages = &subject.trial->pages;
    plant(&subject, pages, AT(pages, 3, 38), -1,
          (struct fault){ATTN_FAULT_PAGE_ID, 3, -1, "cache.pages", 3});
    plant(&subject, pages, AT(pages, 0, 7), INT32_MAX,
          (struct fault){ATTN_FAULT_PAGE_ID, 0, INT32_MAX, "cache.pages", SPOILED_SOME});
}

START_TEST(page_ids_in_groups) {
    problem_each_route(&(struct problem){GROUPS, CAUSAL | NO_SPARE, SMALL}, check_pages_of_groups);
}

/* ---- The status ---- */

START_TEST(the_first_fault_is_kept) {
    const struct subject subject = subject_open(&(struct problem){BATCH, CAUSAL, SMALL});
    const struct trial *trial = subject.trial;
    for (int length = -1; length >= -2; length--) {
        PUT(length, &trial->kv_lens, 1);
        buffer_upload(trial->kv_lens.buffer);
        trial_launch(trial, harness.stream);
    }
    expect_fault(trial->plan, ATTN_FAULT_KV_LEN, 1, -1, "kv_lens");
    CALL(attn_plan_status, trial->plan);
    CALL(attn_ctx_status, trial->ctx);
}

static void add_memchecked(Suite *suite, const TTest *test, int runs) {
    suite_add_range(suite, test, 0, runs, SANITIZED_BUT_FOR_RACES);
}

Suite *faults_suite(void) {
    Suite *suite = suite_create("faults");
    add_memchecked(suite, no_schedule, 1);
    add_memchecked(suite, request_count, 1);
    add_memchecked(suite, q_offsets, 1);
    add_memchecked(suite, q_offsets_of_a_large_batch, 1);
    add_memchecked(suite, token_count, 1);
    add_memchecked(suite, wild_lengths, ATTN_LAYOUT_RAGGED + 1);
    add_memchecked(suite, a_bad_length_in_a_packed_cache, 1);
    add_memchecked(suite, a_request_that_outgrows_its_part, 2);
    suite_add(suite, a_length_past_32_bits, 1);
    add_memchecked(suite, last_page_len, 1);
    add_memchecked(suite, rows_and_starts, ATTN_LAYOUT_RAGGED + 1);
    add_memchecked(suite, a_short_table, 1);
    add_memchecked(suite, page_ids, 12);
    add_memchecked(suite, a_short_mask, 2);
    add_memchecked(suite, other_tensors_by_token, 1);
    add_memchecked(suite, wild_positions, 1);
    add_memchecked(suite, pages_that_a_request_lacks, 1);
    add_memchecked(suite, keys_and_slots_out_of_range, 6);
    add_memchecked(suite, bad_groups, 1);
    add_memchecked(suite, page_ids_in_groups, 1);
    suite_add(suite, the_first_fault_is_kept, 1);
    return suite;
}
