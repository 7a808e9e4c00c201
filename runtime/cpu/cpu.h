/* What the files of the CPU back end share. The functions are entries of `struct backend`. */
#pragma once

#include "core/backend.h"
#include "cpu/pool.h"
#include "cpu/workspace.h"

/* An attn_ctx's `state`. */
struct cpu_context {
    struct pool *pool;
    const struct isa *isa;
    uint64_t fault;
};

/* An attn_plan's `state`. */
struct cpu_plan {
    uint64_t fault;
    ALIGNED(LINE_BYTES) float workspaces[]; /* one for each of the pool's seats */
};

static inline struct pool *cpu_pool(const attn_ctx *ctx) {
    return ((const struct cpu_context *)ctx->state)->pool;
}

attn_status cpu_schedule(attn_plan *plan, const struct schedule_params *params, attn_stream stream,
                         attn_error *error);

attn_status cpu_run(attn_plan *plan, const struct variant *variant, const struct run_params *params,
                    attn_stream stream, attn_error *error);

attn_status cpu_operate(attn_ctx *ctx, attn_plan *plan, const struct op *op, const void *params,
                        attn_stream stream, attn_error *error);
