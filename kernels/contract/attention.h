/* The parameters of a plan's three kernels: schedule, attention and combine. */
#pragma once

#include "contract/fault.h"
#include "contract/rotation.h"
#include "contract/views.h"
#include "contract/work.h"

struct schedule_params {
    struct work_shape shape;
    struct work_list list;
    uint64_t *fault;
    struct index_view q_offsets;
    struct index_view kv_lens;
    struct index_view kv_offsets;
    struct index_view last_page_len;
    struct index_view live_requests;
    int32_t requests; /* every list above has entries for this many requests */
    int32_t q_len;    /* used without q_offsets */
    int32_t kv_len;   /* used without kv_lens and kv_offsets */
    int32_t page_size;
    int32_t max_tokens;
    int32_t max_q_len;
    /* A mask or tree may cover a request's last q_len keys, so none is shared. */
    uint32_t masks_tail;
    int32_t round; /* see work_shape.round_requests */
    struct index_view positions;
    struct index_view key_ranges[2]; /* a view of each column, and likewise for prefixes */
    struct index_view prefixes[3];
};

struct mask_view {
    const char *base;
    int64_t length;      /* in elements, which are packed */
    int64_t head_stride; /* in bytes */
    struct index_view offsets;
    attn_dtype dtype; /* 0: no mask; ATTN_U8: bits; otherwise a bias */
    bool tail;        /* the mask covers only the last q_len keys */
    bool one_row;     /* one row serves all of a request's queries */
    bool one_column;  /* one column serves all the keys that it covers; only for a bias */
};

/* A row's online-softmax state, in base 2: its denominator is sum * 2^max. It is not stored as an
 * LSE, because one float cannot hold both a huge max and the logarithm of the sum. A row with no
 * keys has {-inf, 0}. */
struct softmax_state {
    ALIGNED(8) float max;
    float sum;
};

/* Where results go, and what else it takes to finish a row. */
struct run_results {
    struct token_view out;
    struct token_view lse;
    /* Scratch for split-KV. A partial row is the sum of 2^(score - max) * value over one split,
     * with every scale applied but not yet divided by the state's sum. The sink is added only at
     * the end. */
    float *partial_out;                   /* [work_partial_rows, dim] */
    struct softmax_state *partial_states; /* [work_partial_rows] */
    const char *sinks;                    /* one for each head, or NULL */
    int64_t sink_stride;
    attn_dtype sink_dtype;
    int32_t heads;
    int32_t dim;
    uint32_t flags;            /* ATTN_RUN_* */
    int32_t tokens;            /* the length of the shortest tensor that has a row for each token */
    enum fault_cause shortest; /* which tensor that is, to blame if the batch has more tokens */
};

/* The attention kernel's parameters. The runtime has resolved the defaults and checked the
 * flags. */
struct run_params {
    struct work_shape shape;
    struct work_list list;
    uint64_t *fault;
    struct cache_view cache;
    struct token_view q;
    struct run_results results;
    struct head_view slopes;
    struct mask_view mask;
    float scale;
    float out_scale;
    float soft_cap;
    uint32_t symmetric_slopes;
    int32_t q_dim;              /* the channels in q; the rest are in q_tail */
    int32_t selected_stride;    /* of the last axis of `selected` */
    struct token_view selected; /* i32 [tokens, kv_heads, budget] */
    struct token_view q_tail;
    struct rope_view rope;
    struct head_view q_scales;
    struct key_span *mask_spans; /* [tokens], or NULL: see common/mask_spans.cuh */
    bool ends_run;               /* no combine kernel follows: see common/run_end.cuh */
    /* Given only if the kernel is to write them: see decode/new_keys.cuh. */
    struct token_view new_k;
    struct token_view new_v;
};

/* The combine kernel's parameters. */
struct combine_params {
    struct run_results results;
    struct work_header *header;
    const struct work_merge *merges;
    uint64_t *fault;
    uint32_t after_early_merges; /* the attention kernel has done those */
};

/* The C compiler and nvcc must lay the parameters out alike. */
static_assert(sizeof(struct schedule_params) == 592, "schedule_params");
static_assert(sizeof(struct run_params) == 1280, "run_params");
static_assert(sizeof(struct combine_params) == 152, "combine_params");
