/* The entry points of libattn_jax.so: XLA's handlers, and what attn.jax calls itself. */
#include <stdio.h>

#include "plans.h"
#include "step.h"

#define EXPORTED __attribute__((visibility("default")))

EXPORTED struct xla_error *attn_jax_on_cpu(struct xla_frame *frame);
EXPORTED struct xla_error *attn_jax_on_cuda(struct xla_frame *frame);
EXPORTED attn_status attn_jax_status(attn_error *error);
EXPORTED int32_t attn_jax_idle_plans(void);

/* XLA asks a handler about itself when it is registered.
 *
 * No trait is claimed, so XLA keeps these calls out of its command buffers. In one, independent
 * calls that share a plan could run at the same time, and no replay would report a fault. */
static bool answer_query(const struct xla_frame *frame) {
    const struct xla_extension *extension = frame->head.extension;
    if (!extension || extension->kind != XLA_METADATA_QUERY)
        return false;
    extension->metadata->version =
        (struct xla_version){{sizeof(struct xla_version), NULL}, XLA_MAJOR, XLA_MINOR};
    extension->metadata->traits = 0;
    return true;
}

static enum xla_code code_of(attn_status status) {
    switch (status) {
    case ATTN_INVALID_ARGUMENT:
    case ATTN_DEVICE_FAULT:
        return XLA_INVALID_ARGUMENT;
    case ATTN_UNSUPPORTED:
        return XLA_UNIMPLEMENTED;
    case ATTN_OUT_OF_MEMORY:
        return XLA_RESOURCE_EXHAUSTED;
    case ATTN_NO_DEVICE:
        return XLA_FAILED_PRECONDITION;
    default:
        return XLA_INTERNAL;
    }
}

static struct xla_error *report(const struct xla_api *api, const attn_error *error) {
    char message[sizeof error->message + 64];
    snprintf(message, sizeof message, "libattn: %s: %s", attn_status_name(error->status),
             error->message);
    struct xla_error_request request = {{sizeof request, NULL}, message, code_of(error->status)};
    return api->make_error(&request);
}

static struct xla_error *execute(const struct xla_frame *frame, struct place place) {
    struct call call = {.place = place};
    attn_error error;
    attn_status status = call_read(frame, &call, &error);
    if (status == ATTN_OK)
        status = step_run(&call, &error);
    call_close(&call);
    return status == ATTN_OK ? NULL : report(frame->api, &error);
}

struct xla_error *attn_jax_on_cpu(struct xla_frame *frame) {
    return answer_query(frame) ? NULL : execute(frame, (struct place){.device = ATTN_DEVICE_CPU});
}

struct xla_error *attn_jax_on_cuda(struct xla_frame *frame) {
    if (answer_query(frame))
        return NULL;
    struct xla_stream_request stream = {{sizeof stream, NULL}, frame->execution, NULL};
    struct xla_device_request device = {{sizeof device, NULL}, frame->execution, 0};
    struct xla_error *failure = frame->api->get_stream(&stream);
    if (!failure)
        failure = frame->api->get_device(&device);
    if (failure)
        return failure;
    return execute(frame,
                   (struct place){ATTN_DEVICE_CUDA, device.ordinal, (uintptr_t)stream.stream});
}

attn_status attn_jax_status(attn_error *error) {
    return plans_collect_faults(NULL, error);
}

int32_t attn_jax_idle_plans(void) {
    return plans_idle();
}
