/* A call borrows its thread's current context and capture mode, and puts both back. */
#include "core/error.h"
#include "cuda/device.h"

attn_status cuda_enter(const struct cuda_ctx *cuda, struct cuda_scope *scope, attn_error *error) {
    *scope = (struct cuda_scope){0};
    TRY(driver_check_process(error));
    TRY(DRIVER(error, cuCtxGetCurrent, &scope->context));
    if (scope->context == cuda->context)
        return ATTN_OK;
    TRY(DRIVER(error, cuCtxSetCurrent, cuda->context));
    scope->switched = true;
    return ATTN_OK;
}

attn_status cuda_enter_relaxed(const struct cuda_ctx *cuda, struct cuda_scope *scope,
                               attn_error *error) {
    TRY(cuda_enter(cuda, scope, error));
    scope->mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    const attn_status status = DRIVER(error, cuThreadExchangeStreamCaptureMode, &scope->mode);
    if (status == ATTN_OK)
        scope->relaxed = true;
    else
        cuda_leave(scope);
    return status;
}

void cuda_leave(const struct cuda_scope *scope) {
    CUstreamCaptureMode mode = scope->mode;
    if (scope->relaxed)
        driver.cuThreadExchangeStreamCaptureMode(&mode);
    if (scope->switched)
        driver.cuCtxSetCurrent(scope->context);
}
