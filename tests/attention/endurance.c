/* Long runs: corrupted batches between good ones, and replays of one graph. The suite runs about
 * ten corrupted batches and ten replays for each of ATTN_TEST_ROUNDS. */
#include <string.h>
#include <sys/resource.h>

#include "support/suites.h"
#include "support/trial.h"

#define BATCH "2:20 1:50 5:40 1:600"
#define SMALL .q_heads = 4, .dim = 64

static int steps_for_each(int tests) {
    return (10 * harness.rounds + tests - 1) / tests;
}

/* ---- Corrupted batches ---- */

enum {
    MOST_CHANGES = 4
};

/* Every request has queries and keys, so the kernels read every entry of its lists. */
static const struct problem targets[] = {
    {BATCH, CAUSAL | NO_SPARE | LIVE_REQUESTS, SMALL},
    {"1:20 1:50 2:40 1:600", NO_SPARE | I64_LISTS | INDIRECT, SMALL, .max_q_len = 2},
    {BATCH, NO_SPARE, SMALL, .layout = ATTN_LAYOUT_CSR, .kv_form = KV_LAST_PAGE, .mask = ATTN_U8},
    {BATCH, NO_SPARE | INDIRECT, SMALL, .layout = ATTN_LAYOUT_RAGGED, .mask = ATTN_F16},
    {BATCH, NO_SPARE | SHIFT_Q | I64_LISTS, SMALL, .page_size = 3},
    {BATCH, NO_SPARE | KEY_RANGES, SMALL, .positions = SCATTERED, .keep_first = 3},
    {BATCH " @0,4,16 @2,2,32", CAUSAL | NO_SPARE, SMALL},
    {BATCH, CAUSAL | NO_SPARE, SMALL, .page_budget = 3},
    {BATCH, NO_SPARE, SMALL, .k_dtype = ATTN_U4X2, .token_scales = ATTN_F16, .rope = 64},
    {"2:20 1:300", NO_SPARE, .q_heads = 4, .dim = 576, .v_dim = 512, .pool = POOL_V_IN_K},
    {BATCH, CAUSAL | NO_SPARE, SMALL, .k_dtype = ATTN_E2M1X2, .scale_group = 16},
    {"2:20 1:300", NO_SPARE, .q_heads = 4, .dim = 576, .v_dim = 512, .pool = POOL_V_IN_K,
     .page_budget = 400, .selection_size = 1},
};

/* A value that is out of range for every list of these problems, except for key ranges. */
static int64_t wild_value(uint64_t *random, attn_dtype dtype) {
    static const int64_t values[] = {INT32_MIN,
                                     -ATTN_MAX_KV_LEN - 1,
                                     ATTN_MAX_KV_LEN + 1,
                                     INT32_MAX,
                                     (1L << 32) + 1,
                                     -(1L << 32),
                                     1L << 62,
                                     INT64_MIN};
    return values[random_below(random, dtype == ATTN_I64 ? COUNT(values) : 4)];
}

/* A value that is often in range, and then only makes a different valid batch. */
static int64_t near_value(uint64_t *random) {
    static const int limits[] = {4, 40, 700, 1 << 20, ATTN_MAX_KV_LEN};
    return random_below(random, RANDOM_ITEM(random, limits)) - 2;
}

static const struct array *random_list(struct trial *trial) {
    const struct array *lists[] = {
        &trial->q_offsets,     &trial->kv_lens,   &trial->kv_offsets, &trial->last_page_len,
        &trial->live_requests, &trial->positions, &trial->key_ranges, &trial->prefixes,
        &trial->pages,         &trial->starts,    &trial->rows,       &trial->mask_offsets,
        &trial->selected};
    for (;;) {
        const struct array *list = RANDOM_ITEM(&trial->random, lists);
        if (list->tensor)
            return list;
    }
}

static bool entry_is_checked(const struct trial *trial, const struct array *list, double good) {
    if (list == &trial->pages)
        return good >= 0 && !trial->selected.tensor && !trial->prefixes.tensor &&
               !trial->key_ranges.tensor;
    return list != &trial->key_ranges;
}

static void expect_named(attn_status status, bool must_fault) {
    EXPECT(status == ATTN_DEVICE_FAULT || (status == ATTN_OK && !must_fault), "the status is %s",
           attn_status_name(status));
    EXPECT(status == ATTN_OK || (call_error.fault && strstr(call_error.message, ": ")),
           "\"%s\" names no argument", call_error.message);
}

static void run_and_judge(const struct trial *trial, bool must_fault) {
    trial_launch(trial, harness.stream);
    harness_sync();
    expect_named(attn_plan_status(trial->plan, &call_error), must_fault);
}

/* Sets an entry of a list, and returns its old value. */
static double entry_exchange(const struct array *list, char *at, double value) {
    const double before = number_load(list->dtype, at);
    number_store(list->dtype, at, value);
    buffer_upload(list->buffer);
    return before;
}

/* Corrupts `count` entries of the lists for one run. Where there are several, one fault may hide
 * another. */
static void run_with_bad_entries(struct trial *trial, int count) {
    struct {
        const struct array *list;
        char *at;
        double good;
    } changes[MOST_CHANGES];
    bool must_fault = count == 1;
    for (int i = 0; i < count; i++) {
        const struct array *list = changes[i].list = random_list(trial);
        int64_t index[4] = {0};
        for (int axis = 0; axis < list->shape.rank; axis++)
            index[axis] = random_below(&trial->random, (int)list->shape.at[axis]);
        const bool wild = random_below(&trial->random, 2);
        const int64_t bad =
            wild ? wild_value(&trial->random, list->dtype) : near_value(&trial->random);
        changes[i].at = array_at(list, index);
        changes[i].good = entry_exchange(list, changes[i].at, (double)bad);
        must_fault &= wild && entry_is_checked(trial, list, changes[i].good);
    }
    run_and_judge(trial, must_fault);
    for (int i = count - 1; i >= 0; i--)
        entry_exchange(changes[i].list, changes[i].at, changes[i].good);
}

static void run_with_short_tensor(struct trial *trial) {
    const struct array *arrays[] = {&trial->q, &trial->out, &trial->lse, &trial->mask};
    struct trial cut = *trial;
    const attn_tensor **fields[] = {&cut.args.q, &cut.args.out, &cut.args.lse, &cut.args.mask};
    const int i = random_below(&trial->random, COUNT(arrays) - !trial->mask.tensor);
    *fields[i] =
        array_prefix(arrays[i], random_below(&trial->random, (int)arrays[i]->shape.at[0])).tensor;
    run_and_judge(&cut, true);
}

static void run_before_schedule(struct trial *trial) {
    attn_plan *plan = plan_new(trial->ctx, &trial->layer.config);
    CALL(attn_plan_run, plan, &trial->cache, &trial->args, harness.stream);
    expect_fault(plan, ATTN_FAULT_NO_SCHEDULE, 0, 0, "attn_plan_schedule");
}

static void write_to_wild_slot(struct trial *trial) {
    const struct problem *p = &trial->problem;
    const attn_kv_write_args write = {
        .struct_size = sizeof write,
        .k = array_new(p->dtype, AXES(1, p->kv_heads, p->dim)).tensor,
        .v = p->pool == POOL_V_IN_K ? NULL
                                    : array_new(p->dtype, AXES(1, p->kv_heads, p->v_dim)).tensor,
        .slots = LIST(ATTN_I64, wild_value(&trial->random, ATTN_I64)).tensor};
    CALL(attn_kv_write, trial->ctx, &trial->cache, &write, harness.stream);
    harness_sync();
    expect_named(attn_ctx_status(trial->ctx, &call_error), true);
}

static void run_corrupted(struct trial *trial) {
    const int kind = random_below(&trial->random, 100);
    if (kind == 0)
        run_before_schedule(trial);
    else if (kind < 10)
        write_to_wild_slot(trial);
    else if (kind < 20)
        run_with_short_tensor(trial);
    else
        run_with_bad_entries(trial, kind < 40 ? MOST_CHANGES : 1);
}

START_TEST(corrupted_batches) {
    struct trial *trial = trial_open(&targets[_i]);
    const uint64_t good_bits = trial_check(trial, 0);
    const int mark = scope_mark();
    for (int step = 0; step < steps_for_each(COUNT(targets)) && !harness.failures; step++) {
        set_subject("%s, step %d of %s", trial->support.kernel, step, trial->description);
        run_corrupted(trial);
        scope_release(mark);
        trial_launch(trial, harness.stream);
        EXPECT(trial_fetch(trial) == good_bits, "the next good batch has other bits");
    }
    trial_verify(trial); /* damage to a guard or the pool would last, so one check is enough */
}

/* ---- Replays ---- */

enum {
    SHAPES = 32,
    RESIDENT_SLACK_KIB = 4096
};

/* Divides the loaded batch's queries among its requests in a new way, and shortens their keys. */
static void reshape(const struct trial *trial, uint64_t shape) {
    const struct batch *batch = trial->loaded;
    int start = 0;
    for (int r = 0; r < batch->requests; r++) {
        PUT(start, &trial->q_offsets, r);
        PUT(random_below(&shape, batch->lengths[r].kv + 1), &trial->kv_lens, r);
        start += random_below(&shape, MIN(batch->tokens - start, r % 2 ? 2 : 8) + 1);
    }
    buffer_upload(trial->q_offsets.buffer);
    buffer_upload(trial->kv_lens.buffer);
}

static long resident_kib(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

/* The GPU's free memory. Other processes change it too, so only a long run asserts on it. */
static long free_device_kib(void) {
    int (*retain)(void **, int) = NULL;
    int (*push)(void *) = NULL;
    int (*ask)(size_t *, size_t *) = NULL;
    int (*pop)(void **) = NULL;
    int (*release)(int) = NULL;
    *(void **)&retain = driver_function("cuDevicePrimaryCtxRetain");
    *(void **)&push = driver_function("cuCtxPushCurrent_v2");
    *(void **)&ask = driver_function("cuMemGetInfo_v2");
    *(void **)&pop = driver_function("cuCtxPopCurrent_v2");
    *(void **)&release = driver_function("cuDevicePrimaryCtxRelease_v2");
    void *context = NULL;
    size_t unused = 0;
    size_t total = 0;
    if (retain(&context, 0) || push(context) || ask(&unused, &total) || pop(&context) || release(0))
        give_up("the driver does not tell its free memory");
    return (long)(unused / 1024);
}

/* Replays with PDL must give the bits of eager runs without it, and the other way round. */
START_TEST(replays_of_changing_batches) {
    if (!has_graphs())
        return;
    struct problem problem = {"3:3000 3:50 3:700 3:2000 3:130", CAUSAL | NO_SPARE, SMALL};
    struct trial *trials[2];
    for (int i = 0; i < COUNT(trials); i++, problem.options |= NO_DEPENDENT_LAUNCH) {
        trials[i] = trial_open(&problem);
        trial_check(trials[i], 0);
    }
    uint64_t bits[SHAPES];
    for (int shape = 0; shape < SHAPES; shape++) {
        reshape(trials[1 - _i], shape);
        trial_launch(trials[1 - _i], harness.stream);
        bits[shape] = trial_fetch(trials[1 - _i]);
    }

    struct trial *trial = trials[_i];
    const attn_stream stream = graph_begin(trial->ctx);
    trial_launch(trial, stream);
    CALL(attn_plan_run, trial->plan, &trial->cache, &trial->args, stream); /* a second layer */
    attn_graph *graph = graph_end(trial->ctx, stream);
    CALL(attn_graph_launch, graph, harness.stream); /* the first one uploads the graph */
    harness_sync();
    const long resident = resident_kib();
    const long free_before = free_device_kib();
    for (int step = 0; step < steps_for_each(COUNT(trials)) && !harness.failures; step++) {
        const int shape = random_below(&trial->random, SHAPES);
        reshape(trial, shape);
        CALL(attn_graph_launch, graph, harness.stream);
        EXPECT(trial_fetch(trial) == bits[shape], "replay %d has other bits", step);
    }
    CALL(attn_plan_status, trial->plan);
    EXPECT(resident_kib() - resident <= RESIDENT_SLACK_KIB, "the process grew by %ld KiB",
           resident_kib() - resident);
    const long taken = free_before - free_device_kib();
    EXPECT(!harness.long_run || taken <= 0, "the device lost %ld KiB", taken);
}

Suite *endurance_suite(void) {
    Suite *suite = suite_create("endurance");
    suite_add(suite, corrupted_batches, COUNT(targets));
    suite_add(suite, replays_of_changing_batches, 2);
    return suite;
}
