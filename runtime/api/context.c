/* Devices and contexts. */
#include "api/context.h"

#include <stdlib.h>

#include "core/config.h"
#include "core/error.h"
#include "core/fault.h"
#include "core/structs.h"

static attn_status find_backend(const char *name, attn_device device,
                                const struct backend **backend, attn_error *error) {
    TRY(check_range(name, device, ATTN_DEVICE_CPU, ATTN_DEVICE_CUDA, error));
#ifdef ATTN_WITH_CUDA
    *backend = device == ATTN_DEVICE_CUDA ? &cuda_backend : &cpu_backend;
#else
    *backend = &cpu_backend;
    if (device == ATTN_DEVICE_CUDA)
        return fail(error, ATTN_NO_DEVICE, "%s: this library was built without CUDA", name);
#endif
    return ATTN_OK;
}

attn_status attn_device_count(attn_device device, int32_t *count, attn_error *error) {
    TRY(check_given("count", count, error));
    const struct backend *backend = NULL;
    *count = 0;
    TRY(find_backend("device", device, &backend, error));
    return backend->device_count(count, ERROR_OR_SPARE(error));
}

attn_status attn_device_describe(attn_device device, int32_t index, attn_device_info *info,
                                 attn_error *error) {
    const struct backend *backend = NULL;
    attn_device_info found = {0};
    TRY(check_range("index", index, 0, INT32_MAX, error));
    TRY(find_backend("device", device, &backend, error));
    TRY(backend->device_describe(index, &found, ERROR_OR_SPARE(error)));
    return STRUCT_WRITE("info", info, &found, error);
}

static attn_status read_options(const attn_ctx_options *given, attn_ctx_options *options,
                                attn_error *error) {
    *options = (attn_ctx_options){.struct_size = sizeof *options};
    if (!given)
        return ATTN_OK;
    TRY(STRUCT_READ("options", given, options, error));
    TRY(check_flags("options.flags", options->flags, ATTN_CTX_NO_DEPENDENT_LAUNCH, error));
    TRY(check_range("options.device_index", options->device_index, 0, INT32_MAX, error));
    TRY(check_range("options.workers", options->workers, 0, MAX_WORKERS, error));
    if (options->device == ATTN_DEVICE_CPU && options->arch_cap)
        return fail(error, ATTN_INVALID_ARGUMENT, "options.arch_cap: must be 0 on the CPU");
    return check_arch("options.arch_cap", options->arch_cap, error);
}

attn_status attn_ctx_create(const attn_ctx_options *options, attn_ctx **ctx, attn_error *error) {
    attn_ctx_options checked;
    const struct backend *backend = NULL;
    TRY(check_given("ctx", ctx, error));
    TRY(read_options(options, &checked, error));
    TRY(find_backend("options.device", checked.device, &backend, error));

    attn_ctx *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory(error, "ctx");
    *made = (attn_ctx){.backend = backend, .references = 1, .options = checked};
    const attn_status status = backend->open(made, ERROR_OR_SPARE(error));
    if (status != ATTN_OK) {
        free(made);
        return status;
    }
    *ctx = made;
    return ATTN_OK;
}

attn_ctx *ctx_retain(attn_ctx *ctx) {
    atomic_fetch_add(&ctx->references, 1);
    return ctx;
}

void attn_ctx_destroy(attn_ctx *ctx) {
    if (!ctx || atomic_fetch_sub(&ctx->references, 1) != 1)
        return;
    ctx->backend->close(ctx);
    free(ctx);
}

attn_status attn_ctx_target(const attn_ctx *ctx, attn_target *target, attn_error *error) {
    TRY(check_ctx(ctx, error));
    return STRUCT_WRITE("target", target, &ctx->target, error);
}

attn_status attn_ctx_status(attn_ctx *ctx, attn_error *error) {
    TRY(check_ctx(ctx, error));
    return fault_take(ctx->fault, error);
}

attn_status check_ctx(const attn_ctx *ctx, attn_error *error) {
    TRY(check_given("ctx", ctx, error));
    return ctx->backend->check_process ? ctx->backend->check_process(error) : ATTN_OK;
}

attn_status check_plan(const attn_plan *plan, attn_error *error) {
    TRY(check_given("plan", plan, error));
    return check_ctx(plan->ctx, error);
}

attn_status check_stream(const attn_ctx *ctx, attn_stream stream, attn_error *error) {
    TRY(check_ctx(ctx, error));
    if (stream && !ctx->backend->stream_create)
        return fail(error, ATTN_INVALID_ARGUMENT, "stream: must be 0 on the CPU");
    return ATTN_OK;
}
