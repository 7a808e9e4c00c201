/* Computes one piece of an op with libattn, on the calling thread. */
#ifndef GGML_ATTN_WORKER_H
#define GGML_ATTN_WORKER_H

#include "split.h"

enum {
    KEPT_PLANS = 8
};

/* What one thread keeps. All zeros is empty. */
struct worker {
    attn_ctx *ctx;
    struct {
        attn_config config;
        attn_plan *plan;
    } plans[KEPT_PLANS];
    int oldest_plan;
    attn_status status; /* after a failure, it computes nothing until this is reset */
    attn_error error;
};

/* `lists` are those that `split` was made from. */
void worker_compute(struct worker *worker, const struct op *op, const struct cell_lists *lists,
                    const struct split *split, const struct piece *piece);

void worker_clear(struct worker *worker);

#endif
