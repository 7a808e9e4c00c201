/* The handles behind the public API, and the table of functions that each back end provides.
 *
 * The API layer checks every argument and turns it into the parameters in kernels/contract, so a
 * back end sees only valid calls. `error` is never NULL here. */
#pragma once

#include <stdatomic.h>

#include "attn.h"
#include "contract/attention.h"
#include "core/choice.h"
#include "core/operator.h"

struct attn_ctx {
    const struct backend *backend;
    atomic_int references;
    attn_ctx_options options;
    /* Set by the back end's `open`. */
    attn_target target; /* after the cap and the budget */
    float peak_memory;  /* the device's bandwidth in bytes a nanosecond, or 0 if unknown */
    uint64_t *fault;    /* as the host sees it */
    uint64_t *device_fault;
    void *state;
};

struct attn_plan {
    attn_ctx *ctx;
    attn_config config; /* with its defaults resolved */
    struct choice choice;
    /* Set by the back end's `plan_open`. */
    char *memory;  /* choice.state_bytes on the device, zeroed */
    char *scratch; /* choice.scratch_bytes, or NULL with ATTN_PLAN_CALLER_SCRATCH */
    uint64_t *fault;
    uint64_t *device_fault;
    void *state;
};

struct attn_graph {
    attn_ctx *ctx;
    void *state;
};

/* The ABI and the driver hold addresses as integers. */
static inline void *pointer_to(uint64_t address) {
    return (void *)(uintptr_t)address;
}

struct backend {
    attn_status (*device_count)(int32_t *count, attn_error *error);
    attn_status (*device_describe)(int32_t index, attn_device_info *info, attn_error *error);

    /* Fails in a forked child that cannot use its parent's handles. NULL if it can. */
    attn_status (*check_process)(attn_error *error);

    /* An `open` that fails leaves nothing to close. */
    attn_status (*open)(attn_ctx *ctx, attn_error *error);
    void (*close)(attn_ctx *ctx);
    attn_status (*plan_open)(attn_plan *plan, attn_error *error);
    void (*plan_close)(attn_plan *plan);

    attn_status (*schedule)(attn_plan *plan, const struct schedule_params *params,
                            attn_stream stream, attn_error *error);
    /* `variant` is the plan's first choice or its fallback. */
    attn_status (*run)(attn_plan *plan, const struct variant *variant,
                       const struct run_params *params, attn_stream stream, attn_error *error);
    /* `params` is the operator's struct. `plan` is the plan whose memory it reads, or NULL. */
    attn_status (*operate)(attn_ctx *ctx, attn_plan *plan, const struct op *op, const void *params,
                           attn_stream stream, attn_error *error);

    attn_status (*alloc)(attn_ctx *ctx, uint64_t bytes, uint64_t *address, attn_error *error);
    void (*release)(attn_ctx *ctx, uint64_t address);
    attn_status (*copy)(attn_ctx *ctx, uint64_t from, uint64_t to, uint64_t bytes,
                        attn_stream stream, attn_error *error);

    /* A back end without streams and graphs leaves these NULL. */
    attn_status (*stream_create)(attn_ctx *ctx, attn_stream *stream, attn_error *error);
    attn_status (*stream_sync)(attn_ctx *ctx, attn_stream stream, attn_error *error);
    void (*stream_destroy)(attn_ctx *ctx, attn_stream stream);
    attn_status (*graph_begin)(attn_ctx *ctx, attn_stream stream, attn_error *error);
    attn_status (*graph_end)(attn_graph *graph, attn_stream stream, attn_error *error);
    attn_status (*graph_launch)(attn_graph *graph, attn_stream stream, attn_error *error);
    void (*graph_close)(attn_graph *graph);
};

extern const struct backend cpu_backend;
extern const struct backend cuda_backend; /* only in builds that define ATTN_WITH_CUDA */
