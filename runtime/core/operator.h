/* An operator, as the back ends see it. The one called NAME in kernels/meson.build has three files:
 *
 *     kernels/contract/ops/NAME.h   its parameters, and the arithmetic that both back ends share
 *     kernels/ops/NAME.cu           its kernels
 *     runtime/operators/NAME.c      its public function, and `const struct op NAME_op`
 *
 * A call may not allocate, and threads may call at once on any streams, so a context cannot lend
 * scratch. An operator that needs some takes a tensor for it, like attn_pages_select's `scores`. */
#pragma once

#include "contract/operators.h"
#include "core/map_geometry.h"

enum {
    OP_MAX_KERNELS = 20,
    OP_MAX_LAUNCHES = 4,
    OP_MAX_MAPS = 4
};

struct op_kernel {
    const char *name;
    /* The most dynamic shared memory that any launch of it has. A launch must also keep within its
     * target's block_shared_bytes. */
    int32_t shared_bytes;
    bool needs_sm90; /* it is loaded only where plan_sm90_launches is used */
};

/* A tensor that a kernel reads or writes by TMA. */
struct op_map {
    void *base; /* on a 16-byte boundary */
    struct map_geometry geometry;
};

struct op_launch {
    int32_t kernel; /* its index in op.kernels */
    uint32_t blocks;
    uint32_t threads;
    uint32_t shared_bytes;
    /* The rest is for plan_sm90_launches alone. */
    uint32_t cluster_blocks; /* 0 for no clusters, or up to 8, and a divisor of `blocks` */
    /* After its parameters, the kernel takes a `tensor_map` for each entry before the first of
     * rank 0. */
    struct op_map maps[OP_MAX_MAPS];
};

/* Fills `launches`, which start as zeros and run in order. A launch of no blocks is left out. */
typedef void op_planner(const attn_target *target, const void *params,
                        struct op_launch launches[OP_MAX_LAUNCHES]);

struct op {
    void (*run_on_cpu)(const attn_ctx *ctx, const void *params);
    op_planner *plan_launches;
    /* Optional. It replaces plan_launches where the loaded code has wgmma, TMA and clusters.
     * `target` cannot tell that: an sm90 GPU may be running the sm80 PTX. */
    op_planner *plan_sm90_launches;
    struct op_kernel kernels[OP_MAX_KERNELS]; /* the first must not need sm90 */
};

/* A launch of exactly `blocks` blocks. The back end refuses more than a grid holds. */
static inline struct op_launch launch_blocks(int32_t kernel, int64_t blocks, int32_t threads) {
    return (struct op_launch){.kernel = kernel,
                              .blocks = (uint32_t)min64(blocks, UINT32_MAX),
                              .threads = (uint32_t)threads};
}

/* A launch for a grid-stride loop: a thread for each item, up to OPERATOR_MAX_BLOCKS blocks. */
static inline struct op_launch launch_over(int32_t kernel, int64_t items) {
    const int64_t blocks = (items + OPERATOR_THREADS - 1) / OPERATOR_THREADS;
    return launch_blocks(kernel, min64(blocks, OPERATOR_MAX_BLOCKS), OPERATOR_THREADS);
}
