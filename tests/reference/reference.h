/* Attention in fp64, written from the words of attn.h. It shares no code with the library. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "attn.h"

/* ---- Numbers ---- */

size_t number_size(attn_dtype dtype);

double number_load(attn_dtype dtype, const void *at);

/* Rounds to nearest even. The 8-bit types saturate. */
void number_store(attn_dtype dtype, void *at, double value);

void numbers_load(attn_dtype dtype, const void *at, int count, double *values);

/* ---- Attention ---- */

struct reference_layer {
    attn_config config; /* with its head counts, dims and types spelled out */
    double scale;
    double out_scale;
    double soft_cap;        /* 0 is none */
    const double *k_scales; /* [kv_heads] */
    const double *v_scales;
    const double *sinks; /* [q_heads] or NULL */
    const double *slopes;
    attn_dtype mask_dtype; /* 0 is no mask */
    size_t mask_head_bytes;
};

struct reference_request {
    int q_len;
    int kv_len;
    const char *q; /* packed [q_len, q_heads, qk_dim] */
    const char *k; /* packed [kv_len, kv_heads, qk_dim] */
    const char *v; /* packed [kv_len, kv_heads, v_dim] */
    const char *mask;
};

struct reference_row {
    int token;
    int head;
    /* Results. The last two say how far rounding each probability p can move the first two. */
    double out[ATTN_MAX_HEAD_DIM];
    double lse;        /* natural */
    double out_spread; /* sqrt(sum |p v|^2) */
    double lse_spread; /* sqrt(sum p^2) */
};

/* Whether the config's geometry lets a query at `position` see `key`. */
bool reference_sees(const attn_config *config, int64_t position, int64_t key);

/* Computes rows whose heads share one KV head. */
void reference_attend(const struct reference_layer *layer, const struct reference_request *request,
                      struct reference_row *rows, int count);
