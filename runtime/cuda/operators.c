/* Loading and launching the operators' kernels. */
#include "core/architecture.h"
#include "core/error.h"
#include "cuda/device.h"

attn_status cuda_operator_load(attn_ctx *ctx, const struct op *op, const struct image *image,
                               struct cuda_operator *loaded, attn_error *error) {
    bool sm90 = false; /* known once the first kernel is loaded */
    for (int i = 0; i < OP_MAX_KERNELS && op->kernels[i].name; i++) {
        const struct op_kernel *kernel = &op->kernels[i];
        const int32_t bytes = min32(kernel->shared_bytes, block_shared_bytes(ctx->target.arch));
        if (sm90 || !kernel->needs_sm90)
            TRY(cuda_kernel_load(ctx, image, kernel->name, bytes, &loaded->kernels[i], error));
        sm90 = architecture_of(ctx->target.arch)->kernels == ATTN_ARCH_SM90 &&
               loaded->kernels[0].is_sm90;
    }
    loaded->op = op;
    loaded->plan_launches =
        sm90 && op->plan_sm90_launches ? op->plan_sm90_launches : op->plan_launches;
    return ATTN_OK;
}

/* What a kernel is given: the operator's parameters, then its tensor maps. */
struct arguments {
    struct tensor_map maps[OP_MAX_MAPS];
    void *pointers[1 + OP_MAX_MAPS];
};

static attn_status set_arguments(const struct op_launch *launch, const void *params,
                                 struct arguments *arguments, attn_error *error) {
    arguments->pointers[0] = (void *)params;
    for (int i = 0; i < OP_MAX_MAPS && launch->maps[i].geometry.rank; i++) {
        TRY(tensor_map_encode(&arguments->maps[i], launch->maps[i].base, &launch->maps[i].geometry,
                              error));
        arguments->pointers[1 + i] = &arguments->maps[i];
    }
    return ATTN_OK;
}

/* Every launch is prepared before the first is queued, so that a refusal leaves nothing half done.
 */
static attn_status launch_in_scope(attn_ctx *ctx, attn_plan *plan,
                                   const struct cuda_operator *loaded, const void *params,
                                   attn_stream stream, attn_error *error) {
    struct op_launch wanted[OP_MAX_LAUNCHES] = {0};
    loaded->plan_launches(&ctx->target, params, wanted);

    struct arguments arguments[OP_MAX_LAUNCHES];
    struct cuda_launch launches[OP_MAX_LAUNCHES];
    int count = 0;
    for (const struct op_launch *next = wanted; next < wanted + OP_MAX_LAUNCHES; next++) {
        if (next->blocks == 0)
            continue;
        if (next->blocks > INT32_MAX)
            return fail(
                error, ATTN_UNSUPPORTED,
                "%s: the tensors need more blocks than a grid holds; split the call by rows",
                loaded->op->kernels[next->kernel].name);
        TRY(set_arguments(next, params, &arguments[count], error));
        launches[count] = (struct cuda_launch){.kernel = loaded->kernels[next->kernel],
                                               .blocks = next->blocks,
                                               .threads = next->threads,
                                               .shared_bytes = next->shared_bytes,
                                               .arguments = arguments[count].pointers,
                                               .cluster_blocks = next->cluster_blocks};
        count++;
    }
    struct cuda_queue queue;
    TRY(cuda_queue_open(ctx, plan, stream, &queue, error));
    return cuda_launch(&queue, launches, count, error);
}

attn_status cuda_operator_launch(attn_ctx *ctx, attn_plan *plan, const struct cuda_operator *loaded,
                                 const void *params, attn_stream stream, attn_error *error) {
    struct cuda_scope scope;
    TRY(cuda_enter_stream(ctx->state, stream, &scope, error));
    const attn_status status = launch_in_scope(ctx, plan, loaded, params, stream, error);
    return cuda_leave_stream(ctx->state, &scope, status, error);
}

/* ---- The library's operators ----
 *
 * A context loads them all. Any call may be the first, inside a capture, and loading there could
 * allocate or synchronise the context. */

#define DECLARE(name)                                                                              \
    extern const struct op name##_op;                                                              \
    extern const struct image image_##name;
#define ENTRY(name) {&name##_op, &image_##name},

EACH_OPERATOR(DECLARE)

static const struct {
    const struct op *op;
    const struct image *image;
} operators[OPERATOR_COUNT] = {EACH_OPERATOR(ENTRY)};

attn_status cuda_operators_load(attn_ctx *ctx, attn_error *error) {
    struct cuda_ctx *cuda = ctx->state;
    for (int id = 0; id < OPERATOR_COUNT; id++)
        TRY(cuda_operator_load(ctx, operators[id].op, operators[id].image, &cuda->operators[id],
                               error));
    return ATTN_OK;
}

attn_status cuda_operate(attn_ctx *ctx, attn_plan *plan, const struct op *op, const void *params,
                         attn_stream stream, attn_error *error) {
    const struct cuda_ctx *cuda = ctx->state;
    int id = 0;
    while (id < OPERATOR_COUNT - 1 && operators[id].op != op)
        id++;
    return cuda_operator_launch(ctx, plan, &cuda->operators[id], params, stream, error);
}
