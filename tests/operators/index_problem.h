/* A call of attn_index with random data, made from a short description. */
#pragma once

#include "operators/call.h"

#define UNWRITTEN_SCORE 0x1p100

enum visibility {
    SEEN_CAUSALLY,
    SEEN_BY_COUNTS,
    SEEN_BY_RANGES
};

/* Its queries, keys and ranges depend on these two numbers alone, and not on its neighbours. */
struct index_lengths {
    int q_len;
    int kv_len;
};

struct index_case {
    attn_dtype q_dtype;
    attn_dtype k_dtype; /* 0 is q_dtype */
    attn_dtype scales;  /* by token, of either sign; 0 is one for the tensor */
    attn_dtype weights; /* 0 is none */
    int heads;
    int dim;
    int k;
    int block_size;
    attn_layout layout;
    int page_size; /* of a table or CSR cache */
    enum visibility visibility;
    uint32_t flags;
    bool integers;   /* small ones, so that scores are exact and many tie */
    bool no_offsets; /* all requests have one q_len */
    int spare_rows;  /* after the last offset */
    int count;
    const struct index_lengths *requests;
};

#define REQUESTS(...)                                                                              \
    .count = COUNT(((struct index_lengths[]){__VA_ARGS__})),                                       \
    .requests = (struct index_lengths[]) {                                                         \
        __VA_ARGS__                                                                                \
    }

/* Slots of the cache that hold no key are NaN. */
struct index_problem {
    struct index_case spec;
    struct call *call;
    attn_cache cache;
    attn_index_args args;
    const struct array *k, *k_scales, *pages, *starts, *rows;
    const struct array *q_offsets, *kv_lens, *q, *weights, *limits, *selected, *scores;
    struct array scratch; /* of the last call */
    double k_scale;
    int *first_rows; /* [count + 1] */
    int *first_ids;  /* [count + 1]: where each request starts in a CSR list or a ragged pool */
    int tokens;
    int lists;
    int longest;
    int pool_pages;
    int page_size; /* a padded cache's rows, or a whole ragged one, count as pages */
};

/* Releases the problem before it. */
struct index_problem *index_problem_new(enum form form, const struct index_case *spec);

attn_dtype index_k_dtype(const struct index_case *spec);

/* The slot of a request's key, by the tensors as they now are, or -1 on a bad page. */
int index_slot(const struct index_problem *problem, int request, int key);

/* A slot's place in `k` or `k_scales`. */
char *index_slot_at(const struct index_problem *problem, const struct array *pool, int slot);

struct index_range {
    int lo;
    int hi;
};

/* The keys that a row sees, or {0, 0}. */
struct index_range index_seen(const struct index_problem *problem, int request, int row);

/* Calls attn_index with fresh outputs, and with scratch as the last call left it. */
void index_run_again(struct index_problem *problem);

/* Calls attn_index with fresh outputs, and with the scratch that attn_index_query asks for so many
 * tokens. */
void index_run(struct index_problem *problem, bool with_scores, int round_tokens);
