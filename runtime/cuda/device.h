/* What the files of the CUDA back end share. */
#pragma once

#include "core/backend.h"
#include "cuda/driver.h"
#include "cuda/lifetime.h"
#include "cuda/tensor_map.h"
#include "operators/list.h"

struct cuda_kernel {
    CUfunction function;
    /* The driver loaded code that was compiled for sm90, and not an older GPU's PTX. Only such code
     * has the wait that PDL needs, or wgmma and TMA. */
    bool is_sm90;
};

/* An operator's kernels, as one context has loaded them. */
struct cuda_operator {
    const struct op *op;
    op_planner *plan_launches; /* the one of the operator's two that suits this code */
    struct cuda_kernel kernels[OP_MAX_KERNELS];
};

/* An attn_ctx's state. It outlives the handle while a plan's state or a graph needs it. */
struct cuda_ctx {
    struct lifetime lifetime;
    CUdevice device;
    CUcontext context; /* the device's primary one */
    CUstream stream;   /* for zeroing new memory without touching the caller's streams */
    struct cuda_operator operators[OPERATOR_COUNT];
};

/* An attn_plan's state. It outlives the handle while a graph needs it. */
struct cuda_plan {
    struct lifetime lifetime;
    struct cuda_ctx *owner;
    CUdeviceptr block; /* the work list, then the scratch */
    uint64_t *fault;   /* a word of host memory that kernels can write */
    CUevent idle;      /* recorded after the last uncaptured work that uses `block` or `fault` */
    CUstream stream;   /* that work's stream, which may be destroyed, so it is only compared */
    /* Set by cuda_attention_load. */
    struct cuda_kernel schedule;
    struct cuda_kernel schedule_step;
    struct cuda_kernel mask_spans;
    struct cuda_kernel combine;
    struct cuda_kernel expand;
    struct cuda_kernel reader;      /* of an expanded cache */
    struct cuda_kernel decoder;     /* the choice's */
    struct cuda_kernel any_decoder; /* that choice.first names */
    struct cuda_kernel first;
    struct cuda_kernel fallback;
    struct known_maps maps;
    struct known_maps reader_maps;
};

static inline CUstream cuda_stream(attn_stream stream) {
    return (CUstream)(uintptr_t)stream;
}

/* ---- scope.c: borrowing the calling thread ---- */

/* What cuda_leave must put back. */
struct cuda_scope {
    bool switched;
    bool relaxed;
    bool bridged; /* `stream` is a default stream of `context`, and is ordered with the primary's */
    CUstream stream;
    CUcontext context;
    CUstreamCaptureMode mode;
};

/* Makes the context current, if it is not. Scopes nest. A failed entry needs no cuda_leave. */
attn_status cuda_enter(const struct cuda_ctx *cuda, struct cuda_scope *scope, attn_error *error);

/* Also lets the thread allocate, free and wait without breaking anyone's capture. */
attn_status cuda_enter_relaxed(const struct cuda_ctx *cuda, struct cuda_scope *scope,
                               attn_error *error);

void cuda_leave(const struct cuda_scope *scope);

/* A scope for queuing work on a caller's stream. Leaving it takes that work's status, and returns
 * the status of the whole call. */
attn_status cuda_enter_stream(const struct cuda_ctx *cuda, attn_stream stream,
                              struct cuda_scope *scope, attn_error *error);
attn_status cuda_enter_stream_relaxed(const struct cuda_ctx *cuda, attn_stream stream,
                                      struct cuda_scope *scope, attn_error *error);
attn_status cuda_leave_stream(const struct cuda_ctx *cuda, const struct cuda_scope *scope,
                              attn_status status, attn_error *error);

/* ---- fault_words.c: where the stateless operators report ---- */

/* Gives a zeroed word of host memory that the device's kernels can write for as long as its primary
 * context lasts. Call it within a relaxed scope. */
attn_status cuda_fault_word(CUdevice device, uint64_t **word, attn_error *error);

/* ---- launch.c: loading and launching kernels ---- */

/* Loads a kernel completely, so that its first launch has nothing left to do. `shared_bytes` is
 * the most dynamic shared memory that any plan will launch it with, since all share one function.
 * Call it within a relaxed scope. */
attn_status cuda_kernel_load(attn_ctx *ctx, const struct image *image, const char *name,
                             int32_t shared_bytes, struct cuda_kernel *kernel, attn_error *error);

struct cuda_launch {
    struct cuda_kernel kernel;
    uint32_t blocks;
    uint32_t threads;
    uint32_t shared_bytes;
    void **arguments;
    /* NULL, or the work list's ticket counters, if an earlier launch has taken tickets. Should this
     * launch fail, a memset resets them in place of the combine kernel. */
    uint32_t *tickets;
    uint32_t cluster_blocks; /* in each thread-block cluster, or 0 */
};

/* A caller's stream, for the launches of one call. */
struct cuda_queue {
    attn_ctx *ctx;
    struct cuda_plan *plan; /* or NULL */
    CUstream stream;
    bool is_captured;
};

/* Call it within a scope. If the stream is being captured, the graph then keeps the state of `ctx`
 * alive, and that of `plan` unless it is NULL. */
attn_status cuda_queue_open(attn_ctx *ctx, attn_plan *plan, attn_stream stream,
                            struct cuda_queue *queue, attn_error *error);

/* Launches kernels in order. */
attn_status cuda_launch(const struct cuda_queue *queue, const struct cuda_launch *launches,
                        int count, attn_error *error);

/* Both of those, in a scope of their own. */
attn_status cuda_submit(attn_ctx *ctx, attn_plan *plan, const struct cuda_launch *launches,
                        int count, attn_stream stream, attn_error *error);

/* ---- devices.c: the GPUs that the driver finds ---- */

attn_status cuda_device_count(int32_t *count, attn_error *error);
attn_status cuda_device_describe(int32_t index, attn_device_info *info, attn_error *error);

/* Finds the device that ctx->options name, and sets ctx->target. */
attn_status cuda_find_target(attn_ctx *ctx, CUdevice *device, attn_error *error);

/* ---- handles.c: the device resources of contexts and plans ---- */

attn_status cuda_open(attn_ctx *ctx, attn_error *error);
void cuda_close(attn_ctx *ctx);
attn_status cuda_plan_open(attn_plan *plan, attn_error *error);
void cuda_plan_close(attn_plan *plan);

/* ---- attention.c: a plan's kernels ---- */

/* Fills the functions of plan->state. It is called within a relaxed scope. */
attn_status cuda_attention_load(attn_plan *plan, attn_error *error);

/* These two are called outside any scope, and cuTensorMapEncodeTiled needs one. */
attn_status cuda_schedule(attn_plan *plan, const struct schedule_params *params, attn_stream stream,
                          attn_error *error);
attn_status cuda_run(attn_plan *plan, const struct variant *variant,
                     const struct run_params *params, attn_stream stream, attn_error *error);

/* ---- operators.c: the stateless operators' kernels ---- */

/* Loads those of an operator's kernels that the context can run. Call it within a relaxed scope. */
attn_status cuda_operator_load(attn_ctx *ctx, const struct op *op, const struct image *image,
                               struct cuda_operator *loaded, attn_error *error);

/* Queues one call of a loaded operator, in a scope of its own. `plan` is as for cuda_launch. */
attn_status cuda_operator_launch(attn_ctx *ctx, attn_plan *plan, const struct cuda_operator *loaded,
                                 const void *params, attn_stream stream, attn_error *error);

/* Loads every operator of the library into ctx->state. Call it within a relaxed scope. */
attn_status cuda_operators_load(attn_ctx *ctx, attn_error *error);
attn_status cuda_operate(attn_ctx *ctx, attn_plan *plan, const struct op *op, const void *params,
                         attn_stream stream, attn_error *error);
