/* Tensor handles, and the memory of those that own it. */
#include "core/tensor.h"

#include <inttypes.h>
#include <stdlib.h>

#include "api/context.h"
#include "core/error.h"
#include "core/structs.h"

static uint64_t packed_bytes(const attn_tensor *tensor) {
    return (uint64_t)tensor->elements * attn_dtype_size(tensor->desc.dtype);
}

attn_status attn_tensor_create(const attn_tensor_desc *desc, attn_tensor **tensor,
                               attn_error *error) {
    attn_tensor value;
    TRY(check_given("tensor", tensor, error));
    TRY(tensor_init(&value, desc, error));
    attn_tensor *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory(error, "tensor");
    *made = value;
    *tensor = made;
    return ATTN_OK;
}

attn_status attn_tensor_set(attn_tensor *tensor, const attn_tensor_desc *desc, attn_error *error) {
    attn_tensor value;
    TRY(check_given("tensor", tensor, error));
    if (tensor->owner)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "tensor: owns its memory; only one from attn_tensor_create can be set");
    TRY(tensor_init(&value, desc, error));
    *tensor = value;
    return ATTN_OK;
}

attn_status attn_tensor_describe(const attn_tensor *tensor, attn_tensor_desc *desc,
                                 attn_error *error) {
    TRY(check_given("tensor", tensor, error));
    return STRUCT_WRITE("desc", desc, &tensor->desc, error);
}

void attn_tensor_destroy(attn_tensor *tensor) {
    if (tensor && tensor->owner) {
        tensor->owner->backend->release(tensor->owner, tensor->desc.address);
        attn_ctx_destroy(tensor->owner);
    }
    free(tensor);
}

/* A packed tensor on the context's device, with no address yet. */
static attn_status init_to_alloc(attn_tensor *tensor, const attn_ctx *ctx,
                                 const attn_tensor_desc *given, attn_error *error) {
    attn_tensor_desc desc;
    TRY(STRUCT_READ("desc", given, &desc, error));
    if (desc.address)
        return fail(error, ATTN_INVALID_ARGUMENT, "desc.address: must be 0 for new memory");
    for (int32_t axis = 0; axis < ATTN_MAX_RANK; axis++)
        if (desc.strides[axis])
            return fail(error, ATTN_INVALID_ARGUMENT, "desc.strides: must be 0 for new memory");
    desc.device = ctx->options.device;
    desc.device_index = ctx->options.device_index;
    return tensor_init_shape(tensor, &desc, error);
}

attn_status attn_tensor_alloc(attn_ctx *ctx, const attn_tensor_desc *desc, attn_tensor **tensor,
                              attn_error *error) {
    attn_tensor value = {0};
    TRY(check_ctx(ctx, error));
    TRY(check_given("tensor", tensor, error));
    TRY(init_to_alloc(&value, ctx, desc, error));
    attn_tensor *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory(error, "tensor");
    const attn_status status =
        ctx->backend->alloc(ctx, packed_bytes(&value), &value.desc.address, ERROR_OR_SPARE(error));
    if (status != ATTN_OK) {
        free(made);
        return status;
    }
    value.owner = ctx_retain(ctx);
    *made = value;
    *tensor = made;
    return ATTN_OK;
}

static attn_status check_copied(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                                attn_error *error) {
    TRY(check_given(name, tensor, error));
    if (tensor->desc.device != ATTN_DEVICE_CPU)
        TRY(tensor_check_device(ctx, name, tensor, error));
    if (!tensor_is_packed(tensor))
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: must be packed in row-major order", name);
    return ATTN_OK;
}

attn_status attn_tensor_copy(attn_ctx *ctx, const attn_tensor *from, const attn_tensor *to,
                             attn_stream stream, attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    TRY(check_copied(ctx, "from", from, error));
    TRY(check_copied(ctx, "to", to, error));
    TRY(check_dtype("to", to->desc.dtype, DTYPE_BIT(from->desc.dtype), error));
    if (to->elements != from->elements)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "to: has %" PRId64 " elements, and from has %" PRId64, to->elements,
                    from->elements);
    return ctx->backend->copy(ctx, from->desc.address, to->desc.address, packed_bytes(from), stream,
                              ERROR_OR_SPARE(error));
}
