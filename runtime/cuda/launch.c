/* Loading kernels from the embedded images, and launching them. */
#include <pthread.h>
#include <stdlib.h>

#include "core/architecture.h"
#include "core/error.h"
#include "cuda/device.h"

/* A CUDA library belongs to no context, and puts its code on a device when a context first asks.
 * Each stays loaded for the life of the process: unloading would have to know that no queued work
 * needs it, and can break a capture. Its code leaves a device with that device's context. */
struct library {
    const struct image *image;
    CUlibrary handle;
    struct library *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct library *libraries; /* guarded by `lock` */

/* Explains a load that failed for lack of code for this GPU. Which driver call reports that depends
 * on CUDA_MODULE_LOADING, so each of them is checked here. */
static attn_status check_load(const attn_ctx *ctx, const char *kernel, CUresult result,
                              const char *function, attn_error *error) {
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU)
        return fail(error, ATTN_UNSUPPORTED,
                    "device %d: this build has no code of %s that runs on this GPU as sm%u; see "
                    "the build options architectures and older_on_sm90",
                    ctx->options.device_index, kernel, ctx->target.arch);
    if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
        return fail(error, ATTN_UNSUPPORTED,
                    "device %d: this GPU needs %s compiled from PTX, which takes a driver for "
                    "CUDA %d.%d or later",
                    ctx->options.device_index, kernel, CUDA_VERSION / 1000,
                    CUDA_VERSION % 1000 / 10);
    return driver_check(result, function, error);
}

static attn_status library_of(const attn_ctx *ctx, const struct image *image, const char *kernel,
                              CUlibrary *handle, attn_error *error) {
    for (const struct library *known = libraries; known; known = known->next) {
        if (known->image == image) {
            *handle = known->handle;
            return ATTN_OK;
        }
    }
    struct library *added = malloc(sizeof *added);
    if (!added)
        return fail_no_memory(error, kernel);
    const CUresult result =
        driver.cuLibraryLoadData(handle, image->bytes, NULL, NULL, 0, NULL, NULL, 0);
    if (result != CUDA_SUCCESS) {
        free(added);
        return check_load(ctx, kernel, result, "cuLibraryLoadData", error);
    }
    *added = (struct library){.image = image, .handle = *handle, .next = libraries};
    libraries = added;
    return ATTN_OK;
}

/* A function's limit is never lowered, since all contexts on a device share it, and under another
 * arch_cap the fallback is launched with more. The caller holds `lock`. */
static attn_status allow_shared_bytes(CUfunction function, int32_t bytes, attn_error *error) {
    const CUfunction_attribute limit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
    int allowed = 0;
    TRY(DRIVER(error, cuFuncGetAttribute, &allowed, limit, function));
    return bytes > allowed ? DRIVER(error, cuFuncSetAttribute, function, limit, bytes) : ATTN_OK;
}

attn_status cuda_kernel_load(attn_ctx *ctx, const struct image *image, const char *name,
                             int32_t shared_bytes, struct cuda_kernel *kernel, attn_error *error) {
    CUlibrary library = NULL;
    pthread_mutex_lock(&lock);
    attn_status status = library_of(ctx, image, name, &library, error);
    pthread_mutex_unlock(&lock);
    TRY(status);

    /* Under lazy loading, cuModuleGetFunction is the call that is defined to load a kernel. */
    CUmodule module = NULL;
    CUresult result = driver.cuLibraryGetModule(&module, library);
    TRY(check_load(ctx, name, result, "cuLibraryGetModule", error));
    result = driver.cuModuleGetFunction(&kernel->function, module, name);
    TRY(check_load(ctx, name, result, "cuModuleGetFunction", error));

    int compiled_for = 0;
    TRY(DRIVER(error, cuFuncGetAttribute, &compiled_for, CU_FUNC_ATTRIBUTE_PTX_VERSION,
               kernel->function));
    kernel->is_sm90 = compiled_for >= ATTN_ARCH_SM90;

    pthread_mutex_lock(&lock);
    status = allow_shared_bytes(kernel->function, shared_bytes, error);
    pthread_mutex_unlock(&lock);
    TRY(status);
    /* Every kernel prefers the largest shared-memory carve-out, even one that uses little. An SM
     * must drain to change its carve-out, which would keep an attention kernel from starting beside
     * a small one by PDL. */
    return DRIVER(error, cuFuncSetAttribute, kernel->function,
                  CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT,
                  CU_SHAREDMEM_CARVEOUT_MAX_SHARED);
}

enum {
    MAX_ATTRIBUTES = 2
};

/* Returns how many it has set. `overlaps` says whether the context uses PDL. */
static unsigned set_attributes(const struct cuda_launch *launch, bool overlaps,
                               CUlaunchAttribute attributes[MAX_ATTRIBUTES]) {
    unsigned count = 0;
    if (overlaps && launch->kernel.is_sm90)
        attributes[count++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                .value.programmaticStreamSerializationAllowed = 1};
    if (launch->cluster_blocks)
        attributes[count++] =
            (CUlaunchAttribute){.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                                .value.clusterDim = {launch->cluster_blocks, 1, 1}};
    return count;
}

static attn_status launch_all(const attn_ctx *ctx, const struct cuda_launch *launches, int count,
                              CUstream stream, attn_error *error) {
    const bool overlaps = architecture_of(ctx->target.arch)->pdl &&
                          !(ctx->options.flags & ATTN_CTX_NO_DEPENDENT_LAUNCH);
    for (const struct cuda_launch *launch = launches; launch < launches + count; launch++) {
        CUlaunchAttribute attributes[MAX_ATTRIBUTES];
        const CUlaunchConfig config = {
            .gridDimX = launch->blocks,
            .gridDimY = 1,
            .gridDimZ = 1,
            .blockDimX = launch->threads,
            .blockDimY = 1,
            .blockDimZ = 1,
            .sharedMemBytes = launch->shared_bytes,
            .hStream = stream,
            .attrs = attributes,
            .numAttrs = set_attributes(launch, overlaps, attributes),
        };
        const attn_status status = DRIVER(error, cuLaunchKernelEx, &config, launch->kernel.function,
                                          launch->arguments, NULL);
        if (status != ATTN_OK && launch->tickets)
            driver.cuMemsetD8Async((uintptr_t)launch->tickets, 0, sizeof(uint32_t[QUEUE_KINDS]),
                                   stream);
        TRY(status);
    }
    return ATTN_OK;
}

attn_status cuda_queue_open(attn_ctx *ctx, attn_plan *plan, attn_stream stream,
                            struct cuda_queue *queue, attn_error *error) {
    struct cuda_plan *state = plan ? plan->state : NULL; /* which holds its context's */
    struct lifetime *used = state ? &state->lifetime : &((struct cuda_ctx *)ctx->state)->lifetime;
    *queue = (struct cuda_queue){ctx, state, cuda_stream(stream), false};
    return lifetime_join_capture(used, queue->stream, &queue->is_captured, error);
}

attn_status cuda_launch(const struct cuda_queue *queue, const struct cuda_launch *launches,
                        int count, attn_error *error) {
    struct cuda_plan *plan = queue->plan;
    CUstream stream = queue->stream;
    if (!plan || queue->is_captured)
        return launch_all(queue->ctx, launches, count, stream, error);

    if (plan->stream != stream)
        TRY(DRIVER(error, cuStreamWaitEvent, stream, plan->idle, 0));
    plan->stream = stream;
    const attn_status status = launch_all(queue->ctx, launches, count, stream, error);
    const CUresult result = driver.cuEventRecord(plan->idle, stream);
    if (result != CUDA_SUCCESS) /* nothing else would keep the plan's memory for this work */
        driver.cuStreamSynchronize(stream);
    return status == ATTN_OK ? driver_check(result, "cuEventRecord", error) : status;
}

attn_status cuda_submit(attn_ctx *ctx, attn_plan *plan, const struct cuda_launch *launches,
                        int count, attn_stream stream, attn_error *error) {
    struct cuda_scope scope;
    TRY(cuda_enter_stream(ctx->state, stream, &scope, error));
    struct cuda_queue queue;
    attn_status status = cuda_queue_open(ctx, plan, stream, &queue, error);
    if (status == ATTN_OK)
        status = cuda_launch(&queue, launches, count, error);
    return cuda_leave_stream(ctx->state, &scope, status, error);
}
