/* Devices, and the device resources of contexts and plans. */
#include <stdlib.h>

#include "core/error.h"
#include "cuda/device.h"

enum {
    SCRATCH_ALIGNMENT = 256
};

attn_status cuda_device_count(int32_t *count, attn_error *error) {
    *count = 0;
    TRY(driver_open(error));
    TRY(DRIVER(error, cuDeviceGetCount, count));
    if (*count == 0)
        return fail(error, ATTN_NO_DEVICE, "CUDA: the driver finds no GPU");
    return ATTN_OK;
}

/* `argument` is what the caller calls the index. */
static attn_status find_device(int32_t index, const char *argument, CUdevice *device,
                               attn_error *error) {
    int32_t count = 0;
    TRY(cuda_device_count(&count, error));
    if (index < 0 || index >= count)
        return fail(error, ATTN_NO_DEVICE, "%s: there is no CUDA device %d; the driver finds %d",
                    argument, index, count);
    return DRIVER(error, cuDeviceGet, device, index);
}

static attn_status describe(CUdevice device, attn_device_info *info, attn_error *error) {
    int major = 0;
    int minor = 0;
    size_t bytes = 0;
    TRY(DRIVER(error, cuDeviceGetAttribute, &major, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
               device));
    TRY(DRIVER(error, cuDeviceGetAttribute, &minor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
               device));
    TRY(DRIVER(error, cuDeviceGetAttribute, &info->workers,
               CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device));
    TRY(DRIVER(error, cuDeviceGetName, info->name, sizeof info->name, device));
    TRY(DRIVER(error, cuDeviceTotalMem, &bytes, device));
    info->name[sizeof info->name - 1] = '\0';
    info->arch = (attn_arch)(major * 10 + minor);
    info->driver_version = driver.version;
    info->memory_bytes = bytes;
    return ATTN_OK;
}

attn_status cuda_device_describe(int32_t index, attn_device_info *info, attn_error *error) {
    CUdevice device = 0;
    TRY(find_device(index, "index", &device, error));
    return describe(device, info, error);
}

static attn_status find_target(attn_ctx *ctx, CUdevice device, attn_error *error) {
    const attn_ctx_options *options = &ctx->options;
    attn_device_info info = {0};
    TRY(describe(device, &info, error));
    if (info.arch < ATTN_ARCH_SM75)
        return fail(error, ATTN_UNSUPPORTED,
                    "options.device_index: device %d, %s, is sm%u; the kernels need sm75 or later",
                    options->device_index, info.name, info.arch);
    ctx->target = (attn_target){
        .struct_size = sizeof(attn_target),
        .arch = options->arch_cap && options->arch_cap < info.arch ? options->arch_cap : info.arch,
        .workers = options->workers ? min32(options->workers, info.workers) : info.workers,
    };
    return ATTN_OK;
}

static void *pointer_to(CUdeviceptr address) {
    return (void *)(uintptr_t)address;
}

/* A zeroed word of host memory that kernels can write. If `*host` is set, the caller frees it. */
static attn_status map_fault_word(uint64_t **host, uint64_t **device, attn_error *error) {
    void *word = NULL;
    CUdeviceptr address = 0;
    TRY(DRIVER(error, cuMemHostAlloc, &word, sizeof **host, CU_MEMHOSTALLOC_DEVICEMAP));
    *host = word;
    **host = 0;
    TRY(DRIVER(error, cuMemHostGetDevicePointer, &address, word, 0));
    *device = pointer_to(address);
    return ATTN_OK;
}

/* The driver's frees wait for queued kernels, so those never lose their memory. Where the context
 * cannot be entered, as in a forked child, there is nothing of it that could be freed. */
static void destroy_ctx(struct lifetime *lifetime) {
    struct cuda_ctx *cuda = (struct cuda_ctx *)lifetime;
    struct cuda_scope scope;
    if (cuda_enter_relaxed(cuda, &scope, NULL) == ATTN_OK) {
        if (cuda->fault)
            driver.cuMemFreeHost(cuda->fault);
        if (cuda->stream)
            driver.cuStreamDestroy(cuda->stream);
        cuda_leave(&scope);
    }
    if (driver_check_process(NULL) == ATTN_OK)
        driver.cuDevicePrimaryCtxRelease(cuda->device);
    free(cuda);
}

static void destroy_plan(struct lifetime *lifetime) {
    struct cuda_plan *state = (struct cuda_plan *)lifetime;
    struct cuda_scope scope;
    if (cuda_enter_relaxed(state->owner, &scope, NULL) == ATTN_OK) {
        if (state->memory)
            driver.cuMemFree(state->memory);
        if (state->fault)
            driver.cuMemFreeHost(state->fault);
        cuda_leave(&scope);
    }
    lifetime_release(&state->owner->lifetime);
    free(state);
}

static_assert(offsetof(struct cuda_ctx, lifetime) == 0, "destroy_ctx casts from it");
static_assert(offsetof(struct cuda_plan, lifetime) == 0, "destroy_plan casts from it");

static attn_status fill_ctx(attn_ctx *ctx, attn_error *error) {
    struct cuda_ctx *cuda = ctx->state;
    TRY(DRIVER(error, cuStreamCreate, &cuda->stream, CU_STREAM_NON_BLOCKING));
    TRY(map_fault_word(&cuda->fault, &ctx->device_fault, error));
    ctx->fault = cuda->fault;
    return cuda_operators_load(ctx, error);
}

attn_status cuda_open(attn_ctx *ctx, attn_error *error) {
    CUdevice device = 0;
    CUcontext context = NULL;
    TRY(find_device(ctx->options.device_index, "options.device_index", &device, error));
    TRY(find_target(ctx, device, error));
    TRY(DRIVER(error, cuDevicePrimaryCtxRetain, &context, device));
    lifetime_collect(); /* only now, so that it cannot take the primary context down and up again */

    struct cuda_ctx *cuda = calloc(1, sizeof *cuda);
    if (!cuda) {
        driver.cuDevicePrimaryCtxRelease(device);
        return fail_no_memory(error, "ctx");
    }
    lifetime_init(&cuda->lifetime, destroy_ctx);
    cuda->device = device;
    cuda->context = context;
    ctx->state = cuda;

    struct cuda_scope scope;
    attn_status status = cuda_enter_relaxed(cuda, &scope, error);
    if (status == ATTN_OK) {
        status = fill_ctx(ctx, error);
        cuda_leave(&scope);
    }
    if (status != ATTN_OK)
        cuda_close(ctx);
    return status;
}

void cuda_close(attn_ctx *ctx) {
    lifetime_collect();
    lifetime_release(&((struct cuda_ctx *)ctx->state)->lifetime);
}

static attn_status fill_plan(attn_plan *plan, attn_error *error) {
    struct cuda_plan *state = plan->state;
    const uint64_t state_bytes = plan->choice.state_bytes;
    const uint64_t scratch_start =
        (state_bytes + SCRATCH_ALIGNMENT - 1) / SCRATCH_ALIGNMENT * SCRATCH_ALIGNMENT;
    const bool own_scratch = !(plan->config.flags & ATTN_PLAN_CALLER_SCRATCH);
    TRY(cuda_attention_load(plan, error));
    TRY(map_fault_word(&state->fault, &plan->device_fault, error));
    TRY(DRIVER(error, cuMemAlloc, &state->memory,
               scratch_start + (own_scratch ? plan->choice.scratch_bytes : 0)));
    plan->fault = state->fault;
    plan->memory = pointer_to(state->memory);
    plan->scratch = own_scratch ? pointer_to(state->memory + scratch_start) : NULL;

    /* The plan may be used on any stream next, so the zeros must be there on return. */
    TRY(DRIVER(error, cuMemsetD8Async, state->memory, 0, state_bytes, state->owner->stream));
    return DRIVER(error, cuStreamSynchronize, state->owner->stream);
}

attn_status cuda_plan_open(attn_plan *plan, attn_error *error) {
    lifetime_collect();
    struct cuda_plan *state = calloc(1, sizeof *state);
    if (!state)
        return fail_no_memory(error, "plan");
    lifetime_init(&state->lifetime, destroy_plan);
    state->owner = plan->ctx->state;
    lifetime_retain(&state->owner->lifetime);
    plan->state = state;

    struct cuda_scope scope;
    attn_status status = cuda_enter_relaxed(state->owner, &scope, error);
    if (status == ATTN_OK) {
        status = fill_plan(plan, error);
        cuda_leave(&scope);
    }
    if (status != ATTN_OK)
        cuda_plan_close(plan);
    return status;
}

void cuda_plan_close(attn_plan *plan) {
    lifetime_collect();
    lifetime_release(&((struct cuda_plan *)plan->state)->lifetime);
}
