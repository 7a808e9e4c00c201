/* A forked child cannot use CUDA, and must hear so at once. */
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

#include "app.h"

static struct app app;
static int child_status = -1;

/* Runs `child` in a child that is killed if it hangs, and notes how that ends. */
static void fork_to(bool (*child)(void)) {
    const pid_t id = fork();
    if (id == 0) {
        signal(SIGALRM, SIG_DFL);
        alarm(20);
        _exit(child() ? 0 : 1);
    }
    waitpid(id, &child_status, 0);
}

static bool is_refused(attn_status status) {
    const bool right = status == ATTN_NO_DEVICE && strstr(app.error.message, "forked");
    app.error = (attn_error){0};
    return right;
}

static bool cannot_start_anew(void) {
    int32_t count = 0;
    attn_device_info info = {.struct_size = sizeof info};
    const attn_ctx_options options = {.struct_size = sizeof options, .device = ATTN_DEVICE_CUDA};
    attn_ctx *ctx = NULL;
    return is_refused(attn_device_count(ATTN_DEVICE_CUDA, &count, &app.error)) &&
           is_refused(attn_device_describe(ATTN_DEVICE_CUDA, 0, &info, &app.error)) &&
           is_refused(attn_ctx_create(&options, &ctx, &app.error));
}

/* The refusal comes before any other argument is looked at. */
static bool cannot_use_the_context(attn_ctx *ctx, attn_error *error) {
    return is_refused(attn_ctx_status(ctx, error)) &&
           is_refused(attn_ctx_target(ctx, NULL, error)) &&
           is_refused(attn_plan_create(ctx, NULL, NULL, error)) &&
           is_refused(attn_tensor_alloc(ctx, NULL, NULL, error)) &&
           is_refused(attn_tensor_copy(ctx, NULL, NULL, 0, error)) &&
           is_refused(attn_stream_create(ctx, NULL, error)) &&
           is_refused(attn_stream_sync(ctx, 0, error)) &&
           is_refused(attn_graph_begin(ctx, 0, error)) &&
           is_refused(attn_graph_end(ctx, 0, NULL, error));
}

static bool cannot_use_operators(attn_ctx *ctx, attn_error *error) {
    return is_refused(attn_cache_slots(ctx, NULL, NULL, 0, error)) &&
           is_refused(attn_kv_write(ctx, NULL, NULL, 0, error)) &&
           is_refused(attn_kv_copy(ctx, NULL, NULL, NULL, 0, error)) &&
           is_refused(attn_merge(ctx, NULL, 0, error)) &&
           is_refused(attn_batch_advance(ctx, NULL, 0, error)) &&
           is_refused(attn_mask_pack(ctx, NULL, 0, error)) &&
           is_refused(attn_pages_select(ctx, NULL, NULL, 0, error)) &&
           is_refused(attn_top_k(ctx, NULL, 0, error)) &&
           is_refused(attn_index(ctx, NULL, NULL, 0, error)) &&
           is_refused(attn_compress(ctx, NULL, 0, error)) &&
           is_refused(attn_rope(ctx, NULL, 0, error)) &&
           is_refused(attn_rope_write(ctx, NULL, NULL, NULL, 0, error)) &&
           is_refused(attn_rms_norm(ctx, NULL, 0, error)) &&
           is_refused(attn_gate(ctx, NULL, 0, error)) &&
           is_refused(attn_gather(ctx, NULL, 0, error)) &&
           is_refused(attn_segment_matmul(ctx, NULL, 0, error)) &&
           is_refused(attn_causal_conv(ctx, NULL, NULL, 0, error)) &&
           is_refused(attn_recur(ctx, NULL, NULL, 0, error)) &&
           is_refused(attn_sample(ctx, NULL, 0, error)) &&
           is_refused(attn_chain_verify(ctx, NULL, 0, error));
}

static bool cannot_use_the_plan(attn_plan *plan, attn_error *error) {
    return is_refused(attn_plan_status(plan, error)) &&
           is_refused(attn_plan_schedule(plan, NULL, 0, error)) &&
           is_refused(attn_plan_run(plan, NULL, NULL, 0, error)) &&
           is_refused(attn_plan_inspect(plan, NULL, NULL, NULL, error)) &&
           is_refused(attn_plan_slots(plan, NULL, NULL, 0, error));
}

static bool is_refused_everything(void) {
    attn_ctx *cpu = NULL;
    forget_calls();
    bool right = cannot_start_anew() && cannot_use_the_context(app.ctx, &app.error) &&
                 cannot_use_operators(app.ctx, &app.error) &&
                 cannot_use_the_plan(app.plan, &app.error) &&
                 is_refused(attn_graph_launch(app.graph, 0, &app.error));
    app_close(&app);
    for (int id = 0; id < FAKE_FUNCTIONS; id++)
        right &= fake.calls[id] == 0;
    return right && attn_ctx_create(NULL, &cpu, NULL) == ATTN_OK &&
           attn_ctx_status(cpu, NULL) == ATTN_OK;
}

START_TEST(a_child_touches_neither_the_driver_nor_its_memory) {
    EXPECT_OK(app, app_run(&app));
    fork_to(is_refused_everything);
    ck_assert_int_eq(child_status, 0);
    EXPECT_OK(app, app_run(&app));
    app_close(&app);
}

static void fork_a_newcomer(void) {
    fork_to(cannot_start_anew);
}

START_TEST(a_child_forked_while_the_driver_starts_does_not_hang) {
    fake.during_init = fork_a_newcomer;
    EXPECT_OK(app, app_open_context(&app));
    ck_assert_int_eq(child_status, 0);
    app_close(&app);
}

static bool can_start(void) {
    fake.devices = 1;
    return app_run(&app) == ATTN_OK;
}

START_TEST(a_child_may_start_the_driver_if_its_parent_could_not) {
    fake.devices = 0;
    ck_assert_uint_eq(app_open_context(&app), ATTN_NO_DEVICE);
    fork_to(can_start);
    ck_assert_int_eq(child_status, 0);
}

TCase *fork_tests(void) {
    TCase *tests = tcase_create("forks");
    tcase_add_test(tests, a_child_touches_neither_the_driver_nor_its_memory);
    tcase_add_test(tests, a_child_forked_while_the_driver_starts_does_not_hang);
    tcase_add_test(tests, a_child_may_start_the_driver_if_its_parent_could_not);
    return tests;
}
