/* Ordering on a real GPU: with a caller's own contexts and streams, and with a plan's
 * destruction. */
#include <string.h>
#include <time.h>

#include "support/suites.h"
#include "support/trial.h"

/* Calls a driver function whose parameters are all of 64 bits, and gives up if it fails. */
#define DRIVER(name, ...) call_driver(#name, (const uintptr_t[6]){__VA_ARGS__})
#define ADDRESS(pointer) ((uintptr_t)(pointer))

enum {
    NON_BLOCKING = 1, /* CU_STREAM_NON_BLOCKING, and CU_GREEN_CTX_DEFAULT_STREAM */
    SM_RESOURCE = 1,  /* CU_DEV_RESOURCE_TYPE_SM */
    GREEN_SMS = 8
};

static void call_driver(const char *name, const uintptr_t *a) {
    int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t) = NULL;
    *(void **)&function = driver_function(name);
    const int result = function(a[0], a[1], a[2], a[3], a[4], a[5]);
    if (result)
        give_up("%s returned %d", name, result);
}

static bool has_streams(void) {
    if (harness.options.device == ATTN_DEVICE_CPU)
        skip("the CPU has no streams");
    return harness.options.device != ATTN_DEVICE_CPU;
}

static void nap(void *unused) {
    (void)unused;
    nanosleep(&(struct timespec){.tv_nsec = 100000000}, NULL);
}

/* Work that is queued after this cannot start for a tenth of a second. */
static void hold_up(attn_stream stream) {
    DRIVER(cuLaunchHostFunc, stream, ADDRESS(nap));
}

static void leave_context(void *unused) {
    (void)unused;
    DRIVER(cuCtxSetCurrent, 0);
}

static void destroy_context(void *context) {
    DRIVER(cuCtxDestroy_v2, ADDRESS(context));
}

static void destroy_green_context(void *green) {
    DRIVER(cuGreenCtxDestroy, ADDRESS(green));
}

static void destroy_stream(void *stream) {
    DRIVER(cuStreamDestroy_v2, ADDRESS(stream));
}

/* Makes a new CUDA context current until the test ends, as a caller might. Returns a stream in
 * it. A green context has only a few SMs. */
static attn_stream enter_own_context(bool green) {
    void *context = NULL;
    void *stream = NULL;
    if (green) {
        uint64_t all_sms[64] = {0}; /* room for a CUdevResource */
        uint64_t few_sms[64] = {0};
        unsigned groups = 1;
        void *description = NULL;
        void *handle = NULL;
        DRIVER(cuDeviceGetDevResource, 0, ADDRESS(all_sms), SM_RESOURCE);
        DRIVER(cuDevSmResourceSplitByCount, ADDRESS(few_sms), ADDRESS(&groups), ADDRESS(all_sms), 0,
               0, GREEN_SMS);
        DRIVER(cuDevResourceGenerateDesc, ADDRESS(&description), ADDRESS(few_sms), 1);
        DRIVER(cuGreenCtxCreate, ADDRESS(&handle), ADDRESS(description), 0, NON_BLOCKING);
        scope_defer(destroy_green_context, handle);
        DRIVER(cuCtxFromGreenCtx, ADDRESS(&context), ADDRESS(handle));
        DRIVER(cuCtxSetCurrent, ADDRESS(context));
        DRIVER(cuGreenCtxStreamCreate, ADDRESS(&stream), ADDRESS(handle), NON_BLOCKING);
    } else {
        DRIVER(cuCtxCreate_v2, ADDRESS(&context));
        scope_defer(destroy_context, context);
        DRIVER(cuStreamCreate, ADDRESS(&stream), NON_BLOCKING);
    }
    scope_defer(leave_context, NULL);
    scope_defer(destroy_stream, stream);
    return ADDRESS(stream);
}

static const struct problem a_step = {WHOLE, CAUSAL, .q_heads = 4, .dim = 64};

/* On stream 0 of its own context, the caller writes the lengths before the step and overwrites the
 * queries after it. The step must run between the two. */
START_TEST(stream_0_of_a_callers_context) {
    if (!has_streams())
        return;
    struct trial *trial = trial_open(&a_step);
    const uint64_t bits = trial_check(trial, 0);
    const struct buffer *lens = trial->kv_lens.buffer;
    const struct buffer *q = trial->q.buffer;
    struct buffer *good_lens = buffer_new(lens->bytes);
    memcpy(good_lens->host, lens->host, lens->bytes);
    buffer_upload(good_lens);
    buffer_poison(lens);
    buffer_upload(lens);
    trial_clear(trial);
    harness_sync();

    const int mark = scope_mark();
    enter_own_context(_i);
    hold_up(0);
    DRIVER(cuMemcpyAsync, lens->address, good_lens->address, lens->bytes, 0);
    trial_launch(trial, 0);
    DRIVER(cuMemsetD8Async, q->address, POISON, q->bytes, 0);
    DRIVER(cuStreamSynchronize, 0);
    scope_release(mark);
    CALL(attn_plan_status, trial->plan);
    EXPECT(trial_fetch(trial) == bits, "the step ran out of order");
}

START_TEST(a_stream_of_a_callers_context) {
    if (!has_streams())
        return;
    struct trial *trial = trial_open(&a_step);
    const uint64_t bits = trial_check(trial, 0);
    trial_clear(trial);
    harness_sync();
    const int mark = scope_mark();
    const attn_stream stream = enter_own_context(_i);
    if (_i) {
        trial_launch(trial, stream);
        DRIVER(cuStreamSynchronize, stream);
    } else {
        const attn_status status =
            attn_plan_schedule(trial->plan, &trial->batch, stream, &call_error);
        EXPECT(status == ATTN_UNSUPPORTED && strstr(call_error.message, "another CUDA context"),
               "got %s: %s", attn_status_name(status), call_error.message);
    }
    scope_release(mark);
    if (!_i)
        trial_launch(trial, harness.stream);
    EXPECT(trial_fetch(trial) == bits, "the step has other bits");
}

/* Most of a kernel's blocks can start only once others have left. The batches have splits to
 * combine, tickets to take, or both, and each runs twice to show that it resets the counters. */
START_TEST(more_blocks_than_a_green_context_holds) {
    static const struct problem problems[] = {
        {"1:9000 1:70", CAUSAL, .max_q_len = 1},
        {SPLIT, CAUSAL},
        {"1:40*700 1:6000 300:300", CAUSAL, .dim = 64},
        {"1:30*700", CAUSAL | ZERO_PADDING, .max_q_len = 1},
    };
    if (!has_streams())
        return;
    struct trial *trial = trial_open(&problems[_i]);
    const uint64_t bits = trial_check(trial, 0);
    trial_clear(trial);
    harness_sync();
    const int mark = scope_mark();
    const attn_stream stream = enter_own_context(true);
    trial_launch(trial, stream);
    CALL(attn_plan_run, trial->plan, &trial->cache, &trial->args, stream);
    DRIVER(cuStreamSynchronize, stream);
    scope_release(mark);
    EXPECT(trial_fetch(trial) == bits, "the step has other bits");
}

START_TEST(a_run_waits_for_a_schedule_on_another_stream) {
    if (!has_streams())
        return;
    struct trial *trial = trial_open(&a_step);
    trial_load(trial, 0);
    harness_sync();
    const attn_stream other = stream_new();
    hold_up(other);
    CALL(attn_plan_schedule, trial->plan, &trial->batch, other);
    CALL(attn_plan_run, trial->plan, &trial->cache, &trial->args, harness.stream);
    trial_verify(trial);
}

/* The stream is destroyed before the plan, and a new plan then zeroes what may be the same
 * memory. */
START_TEST(a_plan_outlasts_its_queued_work) {
    if (!has_streams())
        return;
    struct trial *trial = trial_open(&a_step);
    const uint64_t bits = trial_check(trial, 0);
    trial_clear(trial);
    harness_sync();
    attn_stream stream = 0;
    CALL(attn_stream_create, trial->ctx, &stream);
    CALL(attn_plan_create, trial->ctx, &trial->layer.config, &trial->plan);
    hold_up(stream);
    trial_launch(trial, stream);
    attn_stream_destroy(trial->ctx, stream);
    attn_plan_destroy(trial->plan);
    trial->plan = plan_new(trial->ctx, &trial->layer.config);
    EXPECT(trial_fetch(trial) == bits, "the queued step has other bits");
}

Suite *streams_suite(void) {
    Suite *suite = suite_create("streams");
    suite_add(suite, stream_0_of_a_callers_context, 2);
    suite_add(suite, a_stream_of_a_callers_context, 2);
    suite_add(suite, more_blocks_than_a_green_context_holds, 4);
    suite_add(suite, a_run_waits_for_a_schedule_on_another_stream, 1);
    suite_add(suite, a_plan_outlasts_its_queued_work, 1);
    return suite;
}
