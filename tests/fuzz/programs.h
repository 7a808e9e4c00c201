/* Small programs that between them make every call of the ABI. An input picks and steers one. */
#pragma once

#include "memory.h"
#include "verdict.h"

/* Runs the program of the open input. On CUDA, see memory_open. */
void run_program(attn_ctx *ctx, attn_device device);

/* 0, unless it is a twist and the context is the CPU's. */
attn_stream some_stream(void);

/* A cache's geometry, with nothing left to a default. */
struct pool {
    attn_layout layout;
    int64_t pages;
    int64_t page_size; /* the length of a padded row, or of the ragged cache */
    int32_t heads;
    int32_t k_dim;
    int32_t v_dim;
    int32_t tail_dim;   /* of k_dim */
    int32_t v_tail_dim; /* of v_dim */
    int32_t scale_group;
    attn_dtype tail_dtype;  /* 0 is k_dtype */
    attn_dtype group_dtype; /* of scales by group, or 0 */
    attn_dtype k_dtype;
    attn_dtype v_dtype;
    attn_dtype scale_dtype; /* of scales by token, or 0 */
    attn_dtype bound_dtype; /* of k_min and k_max, or 0 */
    bool has_zeros;
    bool v_in_k;
};

/* The elements that hold so many channels. */
int64_t elements_of(attn_dtype dtype, int32_t channels);

/* A ragged cache is one page. */
int64_t pages_in(const struct pool *pool);

/* A cache, but for the lists that lead to its pages. */
attn_cache cache_of(const struct pool *pool);

/* groups.c */
bool is_grouped(const struct pool *pool);
bool takes_groups(attn_dtype dtype); /* its scales by group are a tensor of their own */
/* Chooses what a config says of a grouped cache: the types, the dims and scale_group. */
void choose_grouping(struct pool *pool);
/* Chooses the rest: the tails, the scales, and whether V lies in K. */
void lay_out_groups(struct pool *pool);

/* config.c */
enum {
    MOST_REQUESTS = 6
};
attn_config some_config(void);
uint32_t some_bits(uint32_t highest, int32_t odds);
int32_t at_times(int32_t most); /* mostly 0 */

/* attention.c */
void attend(attn_ctx *ctx);

/* caches.c */
void write_cache(attn_ctx *ctx);
void copy_cache(attn_ctx *ctx);
void pages_select(attn_ctx *ctx);

/* operators.c */
attn_rope_args rotation_of(attn_dtype dtype, int32_t tokens, int32_t dim);
/* At times, norms the heads that `flag` names. `weight` is their field, or NULL if they have none.
 */
void choose_norm(attn_rope_args *rotation, uint32_t flag, const attn_tensor **weight, int32_t dim);
void rotate(attn_ctx *ctx);
void merge_states(attn_ctx *ctx);
void advance_batch(attn_ctx *ctx);
void mask_pack(attn_ctx *ctx);
void norm_rows(attn_ctx *ctx);
void gate_rows(attn_ctx *ctx);
void gather_rows(attn_ctx *ctx);
void multiply_segments(attn_ctx *ctx);
void sample_tokens(attn_ctx *ctx);
void chain_verify(attn_ctx *ctx);

/* sparse.c */
void rank_scores(attn_ctx *ctx);
void index_keys(attn_ctx *ctx);
void compress_tokens(attn_ctx *ctx);

/* recurrent.c */
void convolve_causally(attn_ctx *ctx);
void recur_on_states(attn_ctx *ctx);
