/* The kernels of the stateless operators. */
#include "core/error.h"
#include "cuda/device.h"

extern const struct image image_kv_write;
extern const struct image image_kv_copy;
extern const struct image image_merge;
extern const struct image image_plan_slots;
extern const struct image image_batch_advance;

static const struct {
    const char *name;
    const struct image *image;
} kernels[OPERATOR_COUNT] = {
    [OPERATOR_KV_WRITE] = {"attn_kv_write_kernel", &image_kv_write},
    [OPERATOR_KV_COPY] = {"attn_kv_copy_kernel", &image_kv_copy},
    [OPERATOR_MERGE] = {"attn_merge_kernel", &image_merge},
    [OPERATOR_PLAN_SLOTS] = {"attn_plan_slots_kernel", &image_plan_slots},
    [OPERATOR_BATCH_ADVANCE] = {"attn_batch_advance_kernel", &image_batch_advance},
};

attn_status cuda_operators_load(attn_ctx *ctx, attn_error *error) {
    struct cuda_ctx *cuda = ctx->state;
    for (int id = 0; id < OPERATOR_COUNT; id++)
        TRY(cuda_kernel_load(ctx, kernels[id].image, kernels[id].name, 0, &cuda->operators[id],
                             error));
    return ATTN_OK;
}

attn_status cuda_operate(attn_ctx *ctx, attn_plan *plan, enum operator_id id, const void *params,
                         attn_stream stream, attn_error *error) {
    const struct cuda_ctx *cuda = ctx->state;
    void *arguments[] = {(void *)params};
    const struct cuda_launch launch = {
        .function = cuda->operators[id],
        .blocks = operator_blocks(id, params),
        .threads = OPERATOR_THREADS,
        .arguments = arguments,
    };
    return cuda_submit(ctx, plan, &launch, 1, stream, error);
}
