/* A recurrent layer with random data, and the judgement of attn_recur's results on it. */
#pragma once

#include "operators/state_steps.h"

enum model {
    MODEL_GDN,
    MODEL_KDA,
    MODEL_MAMBA2,
    MODELS
};

enum pool_order {
    POOL_QK_INNERMOST,
    POOL_V_INNERMOST,
    POOL_ANY_STRIDES, /* in FORM_GAPS neither axis is packed, nor is any of `a` */
    POOL_ORDERS
};

enum decay_strength {
    DECAY_USUAL,
    DECAY_STRONG, /* from none at all to exp(-inf), from one token or channel to the next */
    DECAY_WEAK    /* the same tiny one at every token */
};

struct layer_setup {
    enum model model;
    attn_dtype dtype;
    attn_dtype state_dtype;
    int qk_heads, v_heads, qk_dim, v_dim;
    enum pool_order order;
    attn_decay decay;
    enum decay_strength strength;
    attn_dtype gate_dtype; /* of `a` and `b`; 0 is dtype */
    uint32_t flags;        /* ATTN_RECUR_NORM_QK is toggled for the delta rule */
    bool bare;             /* without the optional tensors */
    bool similar_keys;     /* which make a chunk's tokens depend most on each other */
    float scale, lower_bound, dt_min, dt_max;
};

struct layer {
    struct layer_setup setup;
    const struct state_step *step;
    struct call *call;
    bool may_use_chunks;
    const struct array *q, *k, *v, *a, *b, *a_log, *dt_bias, *skip, *out;
    const struct array *pool; /* as it lies */
    struct array state;       /* the pool as the call takes it */
    struct array first_state; /* a copy from before any call */
    attn_state_batch batch;
    attn_recur_args args;
};

/* It lasts until the next call_new. */
struct layer *layer_new(enum form form, const struct layer_setup *setup,
                        const struct state_step *step);

/* The layer's arguments for some of its rows. */
attn_recur_args layer_rows(const struct layer *layer, int first, int count);

/* One request by the reference. */
struct outcome {
    double *out;                  /* [tokens, v_heads, v_dim] */
    double *states[STEP_COLUMNS]; /* [v_heads, v_dim, qk_dim], for each store */
};

/* With `rounds_state`, the state is rounded to the pool's type after every token. */
struct outcome expected_outcome(const struct layer *layer, const struct course *course,
                                bool rounds_state);
struct outcome actual_outcome(const struct layer *layer, const struct course *course);

double relative_error(const double *got, const double *want, int64_t count);

/* Judges all that the step wrote. Where tensor cores cannot have been used, each element must be
 * the reference's within fp32's error, rounded once. */
void expect_layer(const struct layer *layer);

/* Makes a layer, runs its step in one call, and judges it. */
void check_layer(enum form form, const struct layer_setup *setup, const struct state_step *step);
