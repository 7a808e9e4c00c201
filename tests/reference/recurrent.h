/* A recurrent layer in fp64, token by token, written from the words of attn.h. */
#pragma once

#include <stdbool.h>

#include "attn.h"

/* One value head, with the defaults of attn_recur_args spelled out. */
struct reference_head {
    uint32_t flags;
    attn_rule rule;
    attn_decay decay;
    int qk_dim;
    int v_dim;
    bool by_channel;
    double scale, lower_bound, dt_min, dt_max, a_log, skip;
    const double *dt_bias; /* [qk_dim] if by_channel, and otherwise [1] */
};

struct reference_token {
    const double *q, *k, *v;
    const double *a; /* like dt_bias */
    double b;
};

enum {
    REFERENCE_MAX_QK_DIM = 256
};

/* Updates `state`, which is [v_dim, qk_dim], and writes `out`. */
void reference_recur(const struct reference_head *head, const struct reference_token *token,
                     double *state, double *out);
