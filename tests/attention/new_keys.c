/* Runs that write args.new_k and new_v to the cache. */
#include <math.h>
#include <string.h>

#include "support/suites.h"
#include "support/trial.h"

#define MOVED .new_keys = NEW_KEYS_MOVED
#define ANNOUNCED .new_keys = NEW_KEYS_ANNOUNCED

/* New keys on both sides of the ends of pages, of blocks and of splits, and queries with none. */
#define DRAFTS "4:18 3:65 4:4 4:1 2:0 0:7 4:2050 1:33"
#define SOME "1:17 4:66 3:2 0:5 2:700"

/* ---- Against the reference, with the new keys' slots poisoned ---- */

static const struct problem moved_keys[] = {
    {EACH_KIND, CAUSAL, MOVED},
    {DRAFTS, 0, MOVED, .dtype = ATTN_BF16, .workers = 2},
    {DRAFTS, CAUSAL | SINKS, MOVED, .window = 1, .soft_cap = 2},
    {DRAFTS, CAUSAL, MOVED, .window = 40, .page_size = 1, .dim = 64},
    {DRAFTS, 0, MOVED, .chunk = 16, .window_right = 1, .page_size = 3},
    {DRAFTS, CAUSAL | GAPS | FUSED_QKV, MOVED, .dim = 72, .v_dim = 40, .pool = POOL_LAST_AXIS},
    {DRAFTS, CAUSAL | INDIRECT, MOVED, .dim = 256, .layout = ATTN_LAYOUT_CSR, .pool = POOL_HND},
    {DRAFTS, CAUSAL | INDIRECT, MOVED, .dim = 192, .v_dim = 128, .layout = ATTN_LAYOUT_PADDED},
    {DRAFTS, CAUSAL | ZERO_PADDING, MOVED, .layout = ATTN_LAYOUT_RAGGED},
    {DRAFTS "|1:5000", CAUSAL | INVARIANT, MOVED},
    {"16:40 13:13 16:3 9:1030", CAUSAL, MOVED, .q_heads = 2, .kv_heads = 2},
    {SOME, CAUSAL, MOVED, .k_dtype = ATTN_E4M3},
    {SOME, CAUSAL, MOVED, .dim = 576, .v_dim = 512, .q_heads = 16, .pool = POOL_V_IN_K},
    {SOME, CAUSAL, MOVED, .rope = 32},
    {"4:30 3:70", 0, MOVED, .positions = TREE},
    {"1:530*6+1 @0,6,512", CAUSAL, MOVED, .dim = 64},
};

static const struct problem brief_moved_keys[] = {
    {SOME, CAUSAL | NO_SPARE, MOVED},
};

/* ---- Against attn_plan_slots and attn_kv_write ---- */

enum twist {
    PLAIN,
    UNALIGNED,    /* the new rows */
    KEY_BOUNDS,   /* the cache has k_min and k_max */
    BAD_PAGE,     /* that holds request 1's last key */
    BAD_LENGTH,   /* of request 1 */
    LONG_REQUEST, /* request 1 outgrows its row of the table */
};

static const struct write {
    struct problem problem;
    attn_dtype dtype; /* of the new rows; by default the queries' */
    enum twist twist;
} writes[] = {
    {{DRAFTS, CAUSAL, ANNOUNCED}},
    {{MIXED, CAUSAL, ANNOUNCED, .dtype = ATTN_BF16}},
    {{SOME, CAUSAL, ANNOUNCED}, ATTN_F32},
    {{SOME, CAUSAL, ANNOUNCED}, ATTN_BF16},
    {{SOME, CAUSAL, ANNOUNCED, .k_scale = 0.5F}},
    {{SOME, CAUSAL, ANNOUNCED, .v_scale = 3}},
    {{SOME, CAUSAL | HEAD_SCALES, ANNOUNCED}},
    {{SOME, CAUSAL | SHIFT_KV, ANNOUNCED}},
    {{MIXED, CAUSAL | HEAD_SCALES, ANNOUNCED, .k_dtype = ATTN_E4M3}},
    {{MIXED, CAUSAL, ANNOUNCED, ATOM}},
    {{SOME, CAUSAL, ANNOUNCED, .k_dtype = ATTN_E2M1X2, .scale_group = 16}},
    {{SOME, CAUSAL, ANNOUNCED, .k_tail = 32}},
    {{SOME, CAUSAL, ANNOUNCED}, .twist = UNALIGNED},
    {{SOME, CAUSAL, ANNOUNCED}, .twist = KEY_BOUNDS},
    {{SOME, CAUSAL, ANNOUNCED}, .twist = BAD_PAGE},
    {{SOME, CAUSAL, ANNOUNCED}, .twist = BAD_LENGTH},
    {{SOME, CAUSAL, ANNOUNCED}, .twist = LONG_REQUEST},
};

struct step {
    struct trial *trial;
    struct array k, v, k_min, k_max;
};

static struct array noise_rows(struct trial *trial, attn_dtype dtype, int dim, bool shifted) {
    const int64_t heads = trial->problem.kv_heads;
    const struct array rows = array_strided(dtype, AXES(trial->q.shape.at[0], heads, dim),
                                            AXES(heads * dim, dim, 1), shifted);
    array_fill_noise(&rows, &trial->random);
    buffer_upload(rows.buffer);
    return rows;
}

static void give_bounds(struct step *step) {
    const struct axes pool = step->trial->pool.k.shape;
    step->k_min = array_new(ATTN_F32, AXES(pool.at[0], pool.at[2], pool.at[3]));
    step->k_max = array_new(ATTN_F32, step->k_min.shape);
    buffer_upload(step->k_min.buffer);
    buffer_upload(step->k_max.buffer);
    step->trial->cache.k_min = step->k_min.tensor;
    step->trial->cache.k_max = step->k_max.tensor;
}

static void spoil(const struct trial *trial, enum twist twist) {
    if (twist == BAD_PAGE)
        PUT(1 << 20, &trial->pages, 1, trial_pages_for(trial, trial->loaded->lengths[1].kv) - 1);
    if (twist == BAD_LENGTH || twist == LONG_REQUEST)
        PUT(twist == BAD_LENGTH ? -1 : 5000, &trial->kv_lens, 1);
    buffer_upload(trial->pages.buffer);
    buffer_upload(trial->kv_lens.buffer);
}

/* A scheduled batch, and new rows that its cache does not yet hold. */
static struct step step_new(const struct problem *problem, attn_dtype dtype, enum twist twist) {
    struct trial *trial = trial_open(problem);
    const struct problem *p = &trial->problem;
    struct step step = {trial};
    trial_load(trial, 0);
    step.k = noise_rows(trial, dtype ? dtype : p->dtype, p->dim, false);
    step.v = noise_rows(trial, step.k.dtype, p->v_dim, twist == UNALIGNED);
    if (twist == KEY_BOUNDS)
        give_bounds(&step);
    spoil(trial, twist);
    CALL(attn_plan_schedule, trial->plan, &trial->batch, harness.stream);
    return step;
}

static attn_args args_of(const struct step *step) {
    attn_args args = step->trial->args;
    args.new_k = step->k.tensor;
    args.new_v = step->v.tensor;
    return args;
}

static void write_then_run(const struct step *step) {
    const struct trial *trial = step->trial;
    const attn_tensor *slots = array_new(ATTN_I64, AXES(step->k.shape.at[0])).tensor;
    const attn_plan_slots_args find = {sizeof find, .slots = slots};
    const attn_kv_write_args write = {sizeof write, .k = step->k.tensor, .v = step->v.tensor,
                                      .slots = slots};
    CALL(attn_plan_slots, trial->plan, &trial->cache, &find, harness.stream);
    CALL(attn_kv_write, trial->ctx, &trial->cache, &write, harness.stream);
    CALL(attn_plan_run, trial->plan, &trial->cache, &trial->args, harness.stream);
}

/* On a GPU it goes through a graph, which shows that every way of writing can be captured. */
static void run_writing(const struct step *step) {
    const struct trial *trial = step->trial;
    const attn_args args = args_of(step);
    const bool captures = harness.options.device != ATTN_DEVICE_CPU;
    const attn_stream stream = captures ? graph_begin(trial->ctx) : harness.stream;
    CALL(attn_plan_run, trial->plan, &trial->cache, &args, stream);
    if (captures)
        CALL(attn_graph_launch, graph_end(trial->ctx, stream), harness.stream);
}

static void expect_same_bytes(const struct array *got, const struct array *want, const char *name) {
    EXPECT(!want->buffer == !got->buffer, "only one of the steps has %s", name);
    if (!want->buffer || !got->buffer)
        return;
    buffer_download(want->buffer);
    memcpy(got->buffer->host, want->buffer->host, want->buffer->bytes);
    buffer_expect_host_copy(got->buffer, name);
}

static attn_fault take_fault(const struct trial *trial) {
    attn_error error = {0};
    attn_plan_status(trial->plan, &error);
    return error.fault;
}

static const struct write *current;

static void compare_with_two_calls(const struct problem *problem) {
    const struct step one = step_new(problem, current->dtype, current->twist);
    const struct step two = step_new(problem, current->dtype, current->twist);
    run_writing(&one);
    write_then_run(&two);
    EXPECT(trial_fetch(one.trial) == trial_fetch(two.trial), "the outputs' bits differ");
#define SAME(array) expect_same_bytes(&one.array, &two.array, #array)
    SAME(trial->pool.k);
    SAME(trial->pool.v);
    SAME(trial->k_tail);
    SAME(trial->k_scales);
    SAME(trial->v_scales);
    SAME(k_min);
    SAME(k_max);
#undef SAME
    const attn_fault got = take_fault(one.trial);
    const attn_fault want = take_fault(two.trial);
    EXPECT(got == want && (got != ATTN_FAULT_NONE) == (current->twist >= BAD_PAGE),
           "got fault %u, and two calls gave %u", got, want);
}

START_TEST(one_call_does_what_two_do) {
    current = &writes[_i];
    problem_each_route(&current->problem, compare_with_two_calls);
}

/* ---- Faults, refusals and the choice of kernel ---- */

static void check_void_batch(const struct problem *problem) {
    const struct step step = step_new(problem, 0, PLAIN);
    struct trial *trial = step.trial;
    trial->args.out = array_prefix(&trial->out, trial->loaded->tokens - 1).tensor;
    run_writing(&step);
    expect_fault(trial->plan, ATTN_FAULT_TOKEN_COUNT, 0, trial->loaded->tokens, "args.out");
    pool_expect_host_copy(&trial->pool);
}

START_TEST(a_void_batch_writes_nothing) {
    problem_each_route(&(struct problem){SOME, CAUSAL, ANNOUNCED}, check_void_batch);
}

START_TEST(a_nan_with_no_code_is_the_plans_fault) {
    const struct step step =
        step_new(&(struct problem){SOME, CAUSAL, ANNOUNCED, .k_dtype = ATTN_I8}, 0, PLAIN);
    PUT(NAN, &step.v, 2, 1, 5);
    buffer_upload(step.v.buffer);
    run_writing(&step);
    expect_fault(step.trial->plan, ATTN_FAULT_NAN, 2, 1, "write.v");
}

static void expect_refusal(const struct trial *trial, attn_args args, const char *argument) {
    attn_error error = {0};
    const attn_status status =
        attn_plan_run(trial->plan, &trial->cache, &args, harness.stream, &error);
    EXPECT(status == ATTN_INVALID_ARGUMENT && strstr(error.message, argument),
           "got \"%s\", want a refusal that names %s", error.message, argument);
    pool_expect_host_copy(&trial->pool);
}

START_TEST(bad_new_rows_are_refused) {
    const struct step step = step_new(&(struct problem){SOME, CAUSAL, ANNOUNCED}, 0, PLAIN);
    struct trial *trial = step.trial;
    const struct axes shape = step.k.shape;
    const struct axes strides = step.k.strides;
#define REFUSED(field, tensor, argument)                                                           \
    do {                                                                                           \
        attn_args args = args_of(&step);                                                           \
        args.field = (tensor);                                                                     \
        expect_refusal(trial, args, argument);                                                     \
    } while (0)
    REFUSED(new_k, NULL, "args.new_v: needs args.new_k");
    REFUSED(new_v, NULL, "args.new_v");
    REFUSED(new_k, array_prefix(&step.k, shape.at[0] - 1).tensor, "args.new_k");
    REFUSED(new_v, array_prefix(&step.v, shape.at[0] - 1).tensor, "args.new_v");
    REFUSED(new_k, trial->q.tensor, "args.new_k");
    REFUSED(new_k, noise_rows(trial, ATTN_F16, 64, false).tensor, "args.new_k");
    REFUSED(new_v, array_new(ATTN_I32, shape).tensor, "args.new_v");
    REFUSED(new_k, tensor_at(trial->pool.v.buffer->address, ATTN_F16, shape, strides),
            "args.new_k");
    REFUSED(new_v, tensor_at(trial->out.buffer->address, ATTN_F16, shape, strides), "args.new_v");
    REFUSED(q, tensor_at(trial->pool.k.buffer->address, ATTN_F16, trial->q.shape, trial->q.strides),
            "args.q");
    REFUSED(out, NULL, "args.out");
#undef REFUSED
    const struct step unannounced = step_new(&(struct problem){SOME, CAUSAL}, 0, PLAIN);
    expect_refusal(unannounced.trial, args_of(&unannounced), "ATTN_INPUT_NEW_KV");
}

START_TEST(selected_slots_have_no_place_for_new_keys) {
    const attn_config config = problem_config(
        &(struct problem){SOME, 0, ANNOUNCED, .page_budget = 8, .selects_slots = true});
    attn_error error = {0};
    EXPECT(attn_query(&harness.target, &config, NULL, &error) == ATTN_INVALID_ARGUMENT &&
               strstr(error.message, "ATTN_INPUT_NEW_KV"),
           "got \"%s\"", error.message);
}

static void check_same_kernel(const struct problem *problem) {
    attn_config config = problem_config(problem);
    attn_support with = {.struct_size = sizeof with};
    attn_support without = with;
    CALL(attn_query, &harness.target, &config, &with);
    config.inputs &= ~ATTN_INPUT_NEW_KV;
    CALL(attn_query, &harness.target, &config, &without);
    const bool writes_itself =
        strstr(with.kernel, "_writing_") && strstr(without.kernel, "_decode_");
    EXPECT(writes_itself || strcmp(with.kernel, without.kernel) == 0, "got %s in place of %s",
           with.kernel, without.kernel);
    EXPECT(with.scratch_bytes == without.scratch_bytes, "%s has other scratch", with.kernel);
}

START_TEST(announcing_them_costs_no_kernel) {
    problem_each_route(&moved_keys[_i], check_same_kernel);
}

Suite *new_keys_suite(void) {
    Suite *suite = suite_create("new_keys");
    SUITE_ADD_PROBLEMS(suite, moved_keys);
    SUITE_ADD_SANITIZED_PROBLEMS(suite, brief_moved_keys);
    suite_add(suite, one_call_does_what_two_do, COUNT(writes));
    suite_add(suite, a_void_batch_writes_nothing, 1);
    suite_add(suite, a_nan_with_no_code_is_the_plans_fault, 1);
    suite_add(suite, bad_new_rows_are_refused, 1);
    suite_add(suite, selected_slots_have_no_place_for_new_keys, 1);
    suite_add(suite, announcing_them_costs_no_kernel, COUNT(moved_keys));
    return suite;
}
