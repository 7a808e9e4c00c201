/* Computes FLASH_ATTN_EXT nodes, and keeps what one layer can reuse from another.
 *
 * The work runs on the OpenMP threads that ggml computes its own ops with. Those spin for
 * milliseconds after each op, so a pool of libattn's would have to compete with them for cores. */
#ifndef GGML_ATTN_RUNNER_H
#define GGML_ATTN_RUNNER_H

#include "worker.h"

enum {
    KEPT_MASKS = 2 /* a model may alternate between full and sliding-window layers */
};

/* Zero it before its first use, and use it from one thread at a time. */
struct runner {
    int threads; /* 0 is all */
    struct worker *workers;
    int worker_count;
    struct split split;
    struct cell_lists masks[KEPT_MASKS];
    int oldest_mask;
    int64_t runs;        /* nodes computed */
    int64_t listed_runs; /* those whose mask became lists of cells */
};

/* The node must be one that op_is_supported accepts. */
attn_status runner_compute(struct runner *runner, const struct ggml_tensor *node,
                           attn_error *error);

void runner_clear(struct runner *runner);

#endif
