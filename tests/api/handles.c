/* Devices, contexts, and the lifetimes of handles. */
#include <pthread.h>
#include <string.h>

#include "api.h"

static const attn_ctx_options two_workers = {.struct_size = sizeof two_workers, .workers = 2};

START_TEST(the_cpu_is_one_device) {
    int32_t count = 0;
    attn_device_info info = {.struct_size = sizeof info};
    OK(attn_device_count(ATTN_DEVICE_CPU, &count, &error));
    ck_assert_int_eq(count, 1);
    OK(attn_device_describe(ATTN_DEVICE_CPU, 0, &info, &error));
    ck_assert(info.arch == ATTN_ARCH_CPU && info.workers > 0 && info.memory_bytes > 0);
    EXPECT(ATTN_NO_DEVICE, "index", attn_device_describe(ATTN_DEVICE_CPU, 1, &info, &error));
    INVALID("index", attn_device_describe(ATTN_DEVICE_CPU, -1, &info, &error));
    INVALID("device", attn_device_count(ATTN_DEVICE_CUDA + 1, &count, &error));
    INVALID("count", attn_device_count(ATTN_DEVICE_CPU, NULL, &error));
}

START_TEST(a_gpu_past_the_last_is_no_device) {
    int32_t count = -1;
    const attn_status status = attn_device_count(ATTN_DEVICE_CUDA, &count, NULL);
    ck_assert_int_ge(count, 0);
    ck_assert_uint_eq(status, count ? ATTN_OK : ATTN_NO_DEVICE);
    const attn_ctx_options options = {
        .struct_size = sizeof options, .device = ATTN_DEVICE_CUDA, .device_index = count};
    attn_ctx *ctx = NULL;
    attn_error reason = {0};
    ck_assert_uint_eq(attn_ctx_create(&options, &ctx, &reason), ATTN_NO_DEVICE);
    ck_assert_str_ne(reason.message, "");
    ck_assert_ptr_null(ctx);
}

#define CREATE(...)                                                                                \
    attn_ctx_create(&(attn_ctx_options){.struct_size = sizeof two_workers, __VA_ARGS__}, &ctx,     \
                    &error)

START_TEST(bad_options_are_refused) {
    attn_ctx *ctx = NULL;
    INVALID("ctx", attn_ctx_create(NULL, NULL, &error));
    INVALID("options.flags", CREATE(.flags = 2));
    INVALID("options.device", CREATE(.device = 2));
    INVALID("options.device_index", CREATE(.device_index = -1));
    INVALID("options.workers", CREATE(.workers = -1));
    INVALID("options.workers", CREATE(.workers = 1025));
    INVALID("options.arch_cap", CREATE(.arch_cap = ATTN_ARCH_SM80));
    UNSUPPORTED("options.arch_cap", CREATE(.device = ATTN_DEVICE_CUDA, .arch_cap = 70));
    ck_assert_ptr_null(ctx);
}

START_TEST(the_cpu_has_one_stream_and_no_graphs) {
    attn_ctx *ctx = NULL;
    attn_target target = {.struct_size = sizeof target};
    attn_stream stream = 1;
    attn_graph *graph = NULL;
    OK(attn_ctx_create(&two_workers, &ctx, &error));
    OK(attn_ctx_target(ctx, &target, &error));
    ck_assert(target.arch == ATTN_ARCH_CPU && target.workers == 2);
    OK(attn_stream_create(ctx, &stream, &error));
    ck_assert_uint_eq(stream, 0);
    OK(attn_stream_sync(ctx, stream, &error));
    INVALID("stream", attn_stream_sync(ctx, 1, &error));
    UNSUPPORTED("ctx", attn_graph_begin(ctx, stream, &error));
    UNSUPPORTED("ctx", attn_graph_end(ctx, stream, &graph, &error));
    INVALID("graph", attn_graph_launch(graph, stream, &error));
    OK(attn_ctx_status(ctx, &error));
    attn_stream_destroy(ctx, stream);
    attn_ctx_destroy(ctx);
}

struct handles {
    attn_ctx *ctx;
    attn_plan *plan;
    attn_tensor *owner;
    attn_tensor *borrower;
};

/* Creates those that are missing, and stops at the first failure. */
static attn_status create_all(struct handles *handles) {
    const attn_config config = small_config();
    const attn_tensor_desc empty = DESC(ATTN_F32, 0);
    const attn_tensor_desc desc = DESC(ATTN_F32, 100);
    attn_status status = ATTN_OK;
    if (!handles->ctx)
        status = attn_ctx_create(&two_workers, &handles->ctx, &error);
    if (status == ATTN_OK && !handles->plan)
        status = attn_plan_create(handles->ctx, &config, &handles->plan, &error);
    if (status == ATTN_OK && !handles->owner)
        status = attn_tensor_alloc(handles->ctx, &desc, &handles->owner, &error);
    if (status == ATTN_OK && !handles->borrower)
        status = attn_tensor_create(&empty, &handles->borrower, &error);
    return status;
}

static void destroy_all(const struct handles *handles) {
    attn_ctx_destroy(handles->ctx);
    attn_plan_destroy(handles->plan);
    attn_tensor_destroy(handles->owner);
    attn_tensor_destroy(handles->borrower);
    attn_graph_destroy(NULL);
    attn_stream_destroy(NULL, 0);
}

START_TEST(each_allocation_may_fail) {
    attn_status status = ATTN_OUT_OF_MEMORY;
    long failures = 0;
    for (; status == ATTN_OUT_OF_MEMORY; failures++) {
        struct handles handles = {0};
        heap = (struct heap){.failing_call = failures + 1};
        status = create_all(&handles);
        const attn_status again = create_all(&handles);
        destroy_all(&handles);
        const struct heap after = heap;
        heap.failing_call = 0;
        ck_assert_int_eq(after.live, 0);
        ck_assert_uint_eq(status, after.calls > failures ? ATTN_OUT_OF_MEMORY : ATTN_OK);
        ck_assert_uint_eq(again, ATTN_OK);
        ck_assert(error.status == status && (status == ATTN_OK || strstr(error.message, ": ")));
        error = (attn_error){0};
    }
    ck_assert_int_gt(failures, 4);
}

START_TEST(plans_and_tensors_keep_their_context) {
    struct handles handles = {0};
    const attn_batch batch = {.struct_size = sizeof batch, .requests = 2, .q_len = 3, .kv_len = 9};
    heap = (struct heap){0};
    const attn_status created = create_all(&handles);
    const long all = heap.live;
    attn_ctx_destroy(handles.ctx);
    const long after_ctx = heap.live;
    const attn_status scheduled = attn_plan_schedule(handles.plan, &batch, 0, NULL);
    handles.ctx = NULL;
    destroy_all(&handles);
    ck_assert_int_eq(heap.live, 0);
    ck_assert_int_eq(after_ctx, all);
    ck_assert(created == ATTN_OK && scheduled == ATTN_OK);
}

/* Returns NULL if every plan could be made and used. */
static void *churn_plans(void *ctx) {
    const attn_config config = small_config();
    const attn_batch batch = {.struct_size = sizeof batch, .requests = 1, .q_len = 1, .kv_len = 1};
    for (int i = 0; i < 200; i++) {
        attn_plan *plan = NULL;
        if (attn_plan_create(ctx, &config, &plan, NULL) != ATTN_OK ||
            attn_plan_schedule(plan, &batch, 0, NULL) != ATTN_OK)
            return ctx;
        attn_plan_destroy(plan);
    }
    return NULL;
}

START_TEST(threads_share_a_context) {
    attn_ctx *ctx = NULL;
    pthread_t threads[4];
    int started = 0;
    heap = (struct heap){0};
    int failures = attn_ctx_create(&two_workers, &ctx, NULL) != ATTN_OK;
    while (started < COUNT(threads) && !pthread_create(&threads[started], NULL, churn_plans, ctx))
        started++;
    for (int i = 0; i < started; i++) {
        void *failure = NULL;
        failures += pthread_join(threads[i], &failure) != 0 || failure;
    }
    attn_ctx_destroy(ctx);
    ck_assert_int_eq(heap.live, 0);
    ck_assert_int_eq(started, COUNT(threads));
    ck_assert_int_eq(failures, 0);
}

Suite *handles_suite(void) {
    TCase *tests = tcase_create("handles");
    tcase_set_timeout(tests, 60); /* a CUDA driver can be slow to start */
    tcase_add_test(tests, the_cpu_is_one_device);
    tcase_add_test(tests, a_gpu_past_the_last_is_no_device);
    tcase_add_test(tests, bad_options_are_refused);
    tcase_add_test(tests, the_cpu_has_one_stream_and_no_graphs);
    tcase_add_test(tests, each_allocation_may_fail);
    tcase_add_test(tests, plans_and_tensors_keep_their_context);
    tcase_add_test(tests, threads_share_a_context);
    Suite *suite = suite_create("handles");
    suite_add_tcase(suite, tests);
    return suite;
}
