/* Attention in fp64, written from the words of attn.h. It shares no code with the library. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "attn.h"

/* ---- Numbers ---- */

enum {
    DTYPE_LIMIT = 32, /* above every attn_dtype */
    GGML_BLOCK = 32   /* channels */
};

bool is_ggml_type(attn_dtype dtype);

size_t number_size(attn_dtype dtype);

double number_load(attn_dtype dtype, const void *at);

/* Rounds to nearest even. The 8-bit types saturate. */
void number_store(attn_dtype dtype, void *at, double value);

/* The elements that hold a row of `channels`, and their bytes. */
int row_elements(attn_dtype dtype, int channels);
size_t row_size(attn_dtype dtype, int channels);
int row_channels(attn_dtype dtype, int elements);

/* Loads `count` channels. Those of ggml's types are multiplied by their blocks' scales. */
void numbers_load(attn_dtype dtype, const void *at, int count, double *values);

/* ---- Attention ---- */

struct reference_layer {
    attn_config config; /* with its head counts, dims and types spelled out */
    bool rows_are_f32;  /* each request's k and v, whatever the config's types */
    double scale;
    double out_scale;
    double soft_cap;        /* 0 is none */
    uint32_t run_flags;     /* ATTN_RUN_MASK_* */
    const double *q_scales; /* [q_heads] */
    const double *k_scales; /* [kv_heads] */
    const double *v_scales;
    const double *sinks; /* [q_heads] or NULL */
    const double *slopes;
    attn_dtype mask_dtype; /* 0 is no mask */
    size_t mask_head_bytes;
    const double *frequencies; /* [rope_width / 2] */
    int rope_width;
};

/* Of one token and head: value = code * scale - zero. */
struct reference_scaling {
    double scale;
    double zero;
};

/* Keys [lo, hi). */
struct reference_range {
    int64_t lo;
    int64_t hi;
};

struct reference_request {
    int q_len;
    int kv_len;
    const char *q; /* packed [q_len, q_heads, qk_dim] */
    const char *k; /* packed [kv_len, kv_heads, qk_dim] */
    const char *v; /* packed [kv_len, kv_heads, v_dim] */
    /* The rest may be NULL. */
    const char *mask;
    const struct reference_scaling *k_scaling; /* [kv_len, kv_heads] */
    const struct reference_scaling *v_scaling;
    const int64_t *positions;             /* [q_len] */
    const struct reference_range *ranges; /* [q_len] */
    const int32_t *selected;              /* [q_len, kv_heads, page_budget], and never slots */
};

struct reference_row {
    int token;
    int head;
    /* Results. The spreads say how far rounding probabilities p, or keys, can move the first two.
     */
    double out[ATTN_MAX_HEAD_DIM];
    double lse;          /* natural */
    double out_spread;   /* sqrt(sum |p v|^2) */
    double lse_spread;   /* sqrt(sum p^2) */
    double score_spread; /* the largest scale * |q| * |k| / sqrt(qk_dim): a typical score's size */
};

/* The request's keys that a query's geometry or key range allows, kept keys apart. */
struct reference_range reference_range(const attn_config *config,
                                       const struct reference_request *request, int token);

/* Computes rows whose heads share one KV head. */
void reference_attend(const struct reference_layer *layer, const struct reference_request *request,
                      struct reference_row *rows, int count);
