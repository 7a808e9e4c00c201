#include "plans.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>

#include "status.h"

enum {
    MOST_GPUS = 64
};

/* The CPU's, and then each GPU's. They last as long as the process. */
static _Atomic(attn_ctx *) contexts[1 + MOST_GPUS];

/* Nothing that may wait for a GPU runs under this lock: that GPU may be in a collective, waiting
 * for work that another thread has yet to queue. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct kept_plan idle[MOST_IDLE_PLANS]; /* the least recently used first */
static int32_t idle_count;

static attn_status context_of(struct place place, attn_ctx **ctx, attn_error *error) {
    if (place.index < 0 || place.index >= MOST_GPUS)
        return refuse(error, ATTN_UNSUPPORTED, "device", "is not among the first 64 GPUs");
    _Atomic(attn_ctx *) *shared = &contexts[place.device == ATTN_DEVICE_CUDA ? 1 + place.index : 0];
    *ctx = atomic_load(shared);
    if (*ctx)
        return ATTN_OK;
    const attn_ctx_options options = {
        .struct_size = sizeof options, .device = place.device, .device_index = place.index};
    attn_ctx *made = NULL;
    TRY(attn_ctx_create(&options, &made, error));
    if (atomic_compare_exchange_strong(shared, ctx, made))
        *ctx = made;
    else
        attn_ctx_destroy(made);
    return ATTN_OK;
}

/* XLA's scratch was sized for the devices that the tracing process had. A plan that needs more, as
 * when a program was exported from another machine, allocates its own. */
static attn_status make_plan(const struct call *call, struct kept_plan *kept, attn_error *error) {
    *kept = (struct kept_plan){
        .place = call->place, .config = call->config, .offered_scratch = call->scratch_bytes};
    attn_target target = {.struct_size = sizeof target};
    attn_support support = {.struct_size = sizeof support};
    attn_config config = call->config;
    TRY(context_of(call->place, &kept->ctx, error));
    TRY(attn_ctx_target(kept->ctx, &target, error));
    TRY(attn_query(&target, &config, &support, error));
    kept->has_own_scratch = support.scratch_bytes > call->scratch_bytes;
    if (!kept->has_own_scratch)
        config.flags |= ATTN_PLAN_CALLER_SCRATCH;
    return attn_plan_create(kept->ctx, &config, &kept->plan, error);
}

static bool suits(const struct kept_plan *kept, const struct call *call) {
    return kept->place.device == call->place.device && kept->place.index == call->place.index &&
           kept->place.stream == call->place.stream &&
           kept->offered_scratch == call->scratch_bytes &&
           memcmp(&kept->config, &call->config, sizeof call->config) == 0;
}

static struct kept_plan remove_idle(int32_t index) {
    const struct kept_plan removed = idle[index];
    idle_count--;
    memmove(idle + index, idle + index + 1, (idle_count - index) * sizeof *idle);
    return removed;
}

attn_status plans_take(const struct call *call, struct kept_plan *kept, attn_error *error) {
    pthread_mutex_lock(&lock);
    int32_t index = idle_count - 1;
    while (index >= 0 && !suits(&idle[index], call))
        index--;
    if (index >= 0)
        *kept = remove_idle(index);
    pthread_mutex_unlock(&lock);
    return index >= 0 ? ATTN_OK : make_plan(call, kept, error);
}

attn_status plans_give_back(const struct kept_plan *kept, attn_error *error) {
    struct kept_plan evicted = {0};
    pthread_mutex_lock(&lock);
    if (idle_count == MOST_IDLE_PLANS)
        evicted = remove_idle(0);
    idle[idle_count++] = *kept;
    pthread_mutex_unlock(&lock);
    if (!evicted.plan)
        return ATTN_OK;
    /* Its last run may still be queued. Only the caller's stream is sure to exist. */
    attn_status status = attn_stream_sync(kept->ctx, kept->place.stream, error);
    if (status == ATTN_OK)
        status = attn_plan_status(evicted.plan, error);
    attn_plan_destroy(evicted.plan);
    return status;
}

attn_status plans_collect_faults(const attn_ctx *ctx, attn_error *error) {
    attn_status first = ATTN_OK;
    pthread_mutex_lock(&lock);
    for (int32_t i = 0; i < idle_count; i++) {
        if (!idle[i].config.page_size || (ctx && idle[i].ctx != ctx))
            continue;
        if (first == ATTN_OK)
            first = attn_plan_status(idle[i].plan, error);
        else
            attn_plan_status(idle[i].plan, NULL);
    }
    pthread_mutex_unlock(&lock);
    return first;
}

int32_t plans_idle(void) {
    pthread_mutex_lock(&lock);
    const int32_t count = idle_count;
    pthread_mutex_unlock(&lock);
    return count;
}
