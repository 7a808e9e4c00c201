/* Each driver call and each host allocation fails in turn. */
#include "app.h"
#include "contract/schedule_steps.h"
#include "contract/work.h"
#include "heap.h"

static void expect_thread_state(CUcontext context) {
    CUcontext current = NULL;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    fake.api.cuCtxGetCurrent(&current);
    fake.api.cuThreadExchangeStreamCaptureMode(&mode);
    ck_assert_ptr_eq(current, context);
    ck_assert_int_eq(mode, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL);
}

/* Fails the function's first call, then its second, and so on. Returns how many there were. */
static int fail_in_turn(const char *function, attn_status wanted, CUcontext context) {
    fake.only = function;
    for (int turn = 1;; turn++) {
        struct app app = {0};
        fake.countdown = turn;
        fake.failed = NULL;
        const attn_status status = app_run(&app);
        const attn_error error = app.error;
        fake.countdown = 0;
        EXPECT_OK(app, app_run(&app)); /* with the handles that were made before the failure */
        app_close(&app);
        expect_nothing_live();
        expect_thread_state(context);
        if (!fake.failed) {
            EXPECT_OK(app, status);
            return turn - 1;
        }
        EXPECT_ERROR(error, status, wanted, function);
        ck_assert_ptr_nonnull(strstr(error.message, "CUDA_ERROR_"));
    }
}

/* On even runs the thread has no context. On odd ones it has another library's, and the failure is
 * a lack of memory. */
START_TEST(each_call_fails_in_turn) {
    const int id = _i / 2;
    const bool odd = _i % 2;
    CUcontext context = odd ? (CUcontext)&fake : NULL;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
    fake.api.cuCtxSetCurrent(context);
    fake.api.cuThreadExchangeStreamCaptureMode(&mode);
    fake.failure = odd ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_UNKNOWN;
    const attn_status wanted = odd ? ATTN_OUT_OF_MEMORY : ATTN_DRIVER_ERROR;
    const int turns =
        fail_in_turn(fake_names[id], id == CALL_cuInit ? ATTN_NO_DEVICE : wanted, context);
    if (id == CALL_cuLaunchKernelEx)
        ck_assert_int_gt(turns, APP_STEP_CALLS);
}

/* The fake runs no kernel, so the test takes the tickets itself. */
START_TEST(a_run_without_its_combine_kernel_gives_its_tickets_back) {
    struct app app = {0};
    EXPECT_OK(app, app_open(&app));
    struct work_header *header = fake.last_device_block;
    *header = (struct work_header){.counters.claimed = {3, 5}, .state = LIST_READY};
    EXPECT_OK(app, attn_graph_begin(app.ctx, app.stream, &app.error));
    fake.only = "cuLaunchKernelEx";
    fake.countdown = 2;
    EXPECT_ERROR(app.error, app_attend(&app), ATTN_DRIVER_ERROR, "cuLaunchKernelEx");
    const uint32_t *claimed = header->counters.claimed;
    ck_assert_uint_eq(claimed[QUEUE_DECODE] | claimed[QUEUE_PREFILL], 0);
    EXPECT_OK(app, attn_graph_end(app.ctx, app.stream, &app.graph, &app.error));
    ck_assert_int_eq(header->state, LIST_READY);
    app_close(&app);
}

/* A later step would follow what the failed one never wrote. */
START_TEST(a_schedule_in_steps_stops_at_a_failed_launch) {
    const attn_batch batch = {sizeof batch, .requests = ONE_BLOCK_REQUESTS + 1, .q_len = 1};
    struct app app = {0};
    EXPECT_OK(app, app_open(&app));
    attn_plan_destroy(app.plan);
    app.config.max_requests = app.config.max_tokens = batch.requests;
    EXPECT_OK(app, attn_plan_create(app.ctx, &app.config, &app.plan, &app.error));

    forget_calls();
    fake.only = "cuLaunchKernelEx";
    fake.countdown = _i + 1;
    EXPECT_ERROR(app.error, attn_plan_schedule(app.plan, &batch, app.stream, &app.error),
                 ATTN_DRIVER_ERROR, "cuLaunchKernelEx");
    ck_assert_int_eq(fake.calls[CALL_cuLaunchKernelEx], _i + 1);

    forget_calls();
    EXPECT_OK(app, attn_plan_schedule(app.plan, &batch, app.stream, &app.error));
    ck_assert_int_eq(fake.calls[CALL_cuLaunchKernelEx], SCHEDULE_STEPS);
    app_close(&app);
}

START_TEST(each_allocation_fails_in_turn) {
    attn_status status = ATTN_OUT_OF_MEMORY;
    long turn = 1;
    for (; status != ATTN_OK; turn++) {
        struct app app = {0};
        fake.libraries = 0;
        heap = (struct heap){.failing_call = _i + turn};
        status = app_run(&app);
        const attn_error error = app.error;
        const attn_status again = status == ATTN_OK ? ATTN_OK : app_run(&app);
        app_close(&app);
        const struct heap after = heap;
        heap.failing_call = 0;

        EXPECT_OK(app, again);
        ck_assert_int_eq(after.live, fake.libraries); /* each has a place in a list */
        expect_nothing_live();
        if (after.calls >= after.failing_call)
            EXPECT_ERROR(error, status, ATTN_OUT_OF_MEMORY, ": no host memory");
    }
    ck_assert_int_gt(_i + turn, APP_TENSORS);
}

TCase *failure_tests(void) {
    TCase *tests = tcase_create("failures");
    tcase_add_loop_test(tests, each_call_fails_in_turn, 0, 2 * FAKE_FUNCTIONS);
    tcase_add_test(tests, a_run_without_its_combine_kernel_gives_its_tickets_back);
    tcase_add_loop_test(tests, a_schedule_in_steps_stops_at_a_failed_launch, 0, SCHEDULE_STEPS);
    /* Only the first turn of a process loads code, so processes start at different turns. */
    tcase_add_loop_test(tests, each_allocation_fails_in_turn, 0, 64);
    return tests;
}
