/* Which driver calls the library makes. */
#include <pthread.h>

#include "app.h"
#include "contract/fault.h"

enum {
    THREADS = 16
};

/* This is the first step, for which nothing may be left to load. */
START_TEST(a_step_only_launches) {
    struct app app = {0};
    CUcontext primary = NULL;
    EXPECT_OK(app, app_open(&app));
    fake.api.cuDevicePrimaryCtxRetain(&primary, 0);
    fake.api.cuCtxSetCurrent(primary);
    forget_calls();
    EXPECT_OK(app, app_step(&app));
    EXPECT_OK(app, attn_plan_status(app.plan, &app.error));
    EXPECT_OK(app, attn_ctx_status(app.ctx, &app.error));

    ck_assert_int_ge(fake.calls[CALL_cuLaunchKernelEx], APP_STEP_CALLS);
    for (int id = 0; id < FAKE_FUNCTIONS; id++)
        if (id != CALL_cuLaunchKernelEx && id != CALL_cuCtxGetCurrent &&
            id != CALL_cuStreamGetCaptureInfo && id != CALL_cuTensorMapEncodeTiled &&
            id != CALL_cuTensorMapReplaceAddress && id != CALL_cuEventRecord &&
            id != CALL_cuStreamWaitEvent)
            ck_assert_msg(fake.calls[id] == 0, "a step called %s", fake_names[id]);
    app_close(&app);
    fake.api.cuDevicePrimaryCtxRelease(0);
}

START_TEST(outside_a_graph_a_run_on_sm90_is_one_launch) {
    struct app app = {0};
    EXPECT_OK(app, app_open(&app));
    forget_calls();
    EXPECT_OK(app, app_attend(&app));
    ck_assert_int_eq(fake.calls[CALL_cuLaunchKernelEx], fake.arch == ATTN_ARCH_SM90 ? 1 : 2);

    EXPECT_OK(app, attn_graph_begin(app.ctx, app.stream, &app.error));
    forget_calls();
    EXPECT_OK(app, app_attend(&app));
    ck_assert_int_eq(fake.calls[CALL_cuLaunchKernelEx], 2);
    EXPECT_OK(app, attn_graph_end(app.ctx, app.stream, &app.graph, &app.error));
    app_close(&app);
}

static const struct {
    int arch;
    attn_ctx_options options;
    int dependent;
    int compiled_for;
} launches[] = {
    {90, {0}, 1, 0},
    {90, {.flags = ATTN_CTX_NO_DEPENDENT_LAUNCH}, 0, 0},
    {90, {.arch_cap = ATTN_ARCH_SM80}, 0, 0},
    {90, {0}, 0, 80},
    {89, {0}, 0, 0},
    {100, {0}, 0, 0},
};

START_TEST(only_sm90_kernels_start_early) {
    struct app app = {.options = launches[_i].options};
    const attn_tensor_desc desc = {
        .struct_size = sizeof desc, .dtype = ATTN_I32, .rank = 1, .shape = {4}};
    fake.arch = launches[_i].arch;
    fake.compiled_for = launches[_i].compiled_for;
    EXPECT_OK(app, app_open_context(&app));
    EXPECT_OK(app, attn_tensor_alloc(app.ctx, &desc, &app.tensors[APP_LENS], &app.error));
    const attn_batch_advance_args advance = {.struct_size = sizeof advance,
                                             .kv_lens = app.tensors[APP_LENS]};
    EXPECT_OK(app, attn_batch_advance(app.ctx, &advance, 0, &app.error));
    ck_assert_int_eq(fake.calls[CALL_cuLaunchKernelEx], 1);
    ck_assert_int_eq(fake.dependent_launches, launches[_i].dependent);
    app_close(&app);
}

START_TEST(a_new_plan_is_zeroed_and_sized_as_the_query_says) {
    struct app app = {0};
    attn_target target = {.struct_size = sizeof target};
    attn_support support = {.struct_size = sizeof support};
    attn_plan *lean = NULL;
    EXPECT_OK(app, app_open(&app));
    ck_assert_int_eq(fake.calls[CALL_cuMemsetD8Async], 1);
    ck_assert_int_eq(fake.unfinished_fills, 0);
    EXPECT_OK(app, attn_ctx_target(app.ctx, &target, &app.error));
    EXPECT_OK(app, attn_query(&target, &app.config, &support, &app.error));
    ck_assert_uint_lt(fake.last_device_bytes - support.state_bytes - support.scratch_bytes, 256);

    app.config.flags |= ATTN_PLAN_CALLER_SCRATCH;
    EXPECT_OK(app, attn_plan_create(app.ctx, &app.config, &lean, &app.error));
    ck_assert_uint_lt(fake.last_device_bytes - support.state_bytes, 256);
    attn_plan_destroy(lean);
    app_close(&app);
}

static uint64_t maps_of_a_run(struct app *app) {
    forget_calls();
    fake.map_digest = 0;
    EXPECT_OK(*app, app_attend(app));
    return fake.map_digest;
}

/* How a layer's tensor may differ from that of the layer before. */
static const struct {
    enum app_tensor tensor;
    int moved_bytes;
    int lost_rows;
    int first_stride_divisor;
    int encodes;
} layers[] = {
    {APP_K_POOL, 16, 0, 1, 0}, {APP_V_POOL, 16, 0, 1, 0}, {APP_Q, 16, 0, 1, 0},
    {APP_OUT, 16, 0, 1, 0},    {APP_K_POOL, 0, 0, 2, 1},  {APP_V_POOL, 0, 0, 2, 1},
    {APP_Q, 0, 1, 1, 1},       {APP_OUT, 0, 1, 1, 1},
};

START_TEST(a_used_plan_makes_the_maps_that_a_new_one_does) {
    struct app app = {0};
    EXPECT_OK(app, app_open(&app));
    const uint64_t before = maps_of_a_run(&app);
    const bool has_maps = fake.calls[CALL_cuTensorMapEncodeTiled] > 0;
    ck_assert_int_eq(has_maps, fake.arch == ATTN_ARCH_SM90);

    attn_tensor **tensor = &app.tensors[layers[_i].tensor];
    attn_tensor *owner = *tensor;
    attn_tensor_desc desc = {.struct_size = sizeof desc};
    EXPECT_OK(app, attn_tensor_describe(owner, &desc, &app.error));
    desc.address += layers[_i].moved_bytes;
    desc.shape[0] -= layers[_i].lost_rows;
    desc.strides[0] /= layers[_i].first_stride_divisor;
    EXPECT_OK(app, attn_tensor_create(&desc, tensor, &app.error));
    const uint64_t after = maps_of_a_run(&app);
    ck_assert_int_eq(after != before, has_maps);
    ck_assert_int_eq(fake.calls[CALL_cuTensorMapEncodeTiled], has_maps ? layers[_i].encodes : 0);

    attn_plan_destroy(app.plan);
    EXPECT_OK(app, attn_plan_create(app.ctx, &app.config, &app.plan, &app.error));
    ck_assert_uint_eq(maps_of_a_run(&app), after);
    attn_tensor_destroy(owner);
    app_close(&app);
}

START_TEST(a_fault_in_mapped_memory_reaches_the_status_call) {
    struct app app = {0};
    EXPECT_OK(app, app_open(&app));
    fault_report(fake.last_host_block, CAUSE_PAGE_ID, 1, -5);
    EXPECT_OK(app, attn_ctx_status(app.ctx, &app.error));
    ck_assert_uint_eq(attn_plan_status(app.plan, &app.error), ATTN_DEVICE_FAULT);
    ck_assert_int_eq(app.error.value, -5);
    EXPECT_OK(app, attn_plan_status(app.plan, &app.error));
    app_close(&app);
}

START_TEST(streams_of_an_applications_own_context) {
    struct app app = {0};
    CUstream own = NULL;
    CUcontext after = NULL;
    EXPECT_OK(app, app_open(&app));
    const attn_stream given = app.stream;
    fake.api.cuCtxSetCurrent(fake_own_context);
    app.stream = 0;
    EXPECT_OK(app, app_step(&app));
    ck_assert_int_eq(fake.waits_across_contexts % 2, 0); /* there and back */
    ck_assert_int_ge(fake.waits_across_contexts, 2L * APP_STEP_CALLS);

    fake.api.cuStreamCreate(&own, CU_STREAM_NON_BLOCKING);
    app.stream = (uintptr_t)own;
    EXPECT_ERROR(app.error, app_attend(&app), ATTN_UNSUPPORTED, "stream: belongs to another");
    fake.api.cuCtxGetCurrent(&after);
    ck_assert_ptr_eq(after, fake_own_context);
    attn_stream_destroy(app.ctx, app.stream);
    app.stream = given;
    app_close(&app);
}

START_TEST(the_default_stream_cannot_be_captured) {
    struct app app = {0};
    EXPECT_OK(app, app_open_context(&app));
    EXPECT_ERROR(app.error, attn_graph_begin(app.ctx, (attn_stream)_i, &app.error),
                 ATTN_INVALID_ARGUMENT, "stream: ");
    app_close(&app);
}

static void *open_and_step(void *argument) {
    struct app *app = argument;
    if (app_open(app) == ATTN_OK)
        app_step(app);
    app_close(app);
    return NULL;
}

START_TEST(threads_load_each_image_once) {
    struct app apps[THREADS] = {0};
    pthread_t threads[THREADS];
    for (int i = 0; i < THREADS; i++)
        ck_assert_int_eq(pthread_create(&threads[i], NULL, open_and_step, &apps[i]), 0);
    for (int i = 0; i < THREADS; i++) {
        pthread_join(threads[i], NULL);
        EXPECT_OK(apps[i], apps[i].error.status);
    }
    ck_assert_int_eq(fake.calls[CALL_cuInit], 1);
    ck_assert_int_le(fake.calls[CALL_cuLibraryLoadData],
                     fake.calls[CALL_cuModuleGetFunction] / THREADS);
}

TCase *call_tests(void) {
    TCase *tests = tcase_create("calls");
    tcase_add_test(tests, a_step_only_launches);
    tcase_add_test(tests, outside_a_graph_a_run_on_sm90_is_one_launch);
    tcase_add_loop_test(tests, only_sm90_kernels_start_early, 0,
                        sizeof launches / sizeof *launches);
    tcase_add_test(tests, a_new_plan_is_zeroed_and_sized_as_the_query_says);
    tcase_add_loop_test(tests, a_used_plan_makes_the_maps_that_a_new_one_does, 0,
                        sizeof layers / sizeof *layers);
    tcase_add_test(tests, a_fault_in_mapped_memory_reaches_the_status_call);
    tcase_add_loop_test(tests, the_default_stream_cannot_be_captured, 0, 2);
    tcase_add_test(tests, streams_of_an_applications_own_context);
    tcase_add_test(tests, threads_load_each_image_once);
    return tests;
}
