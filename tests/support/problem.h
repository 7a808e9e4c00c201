/* A test of attention, as data. Zero always means the default. */
#pragma once

#include "support/pool.h"

enum option {
    /* What is computed. */
    CAUSAL = 1 << 0,
    SINKS = 1 << 1,
    ALIBI = 1 << 2,
    SYMMETRIC = 1 << 3, /* with ALIBI */
    MASK_TAIL = 1 << 4,
    MASK_BY_HEAD = 1 << 5,
    SCALE_TENSORS = 1 << 6, /* cache.k_scales and v_scales, of one element */
    HEAD_SCALES = 1 << 7,   /* the same, by head */
    BASE2 = 1 << 8,
    NO_LSE = 1 << 9,
    ZERO_PADDING = 1 << 10,
    /* How the tensors lie in memory. */
    FUSED_QKV = 1 << 11,  /* q is a slice of [tokens, q_heads + 2 * kv_heads, dim] */
    HEAD_MAJOR = 1 << 12, /* out and lse are [heads, tokens, ...], as is q unless it is fused */
    GAPS = 1 << 13,       /* see row_pitch */
    SHIFT_Q = 1 << 14,    /* off any 16-byte boundary */
    SHIFT_KV = 1 << 15,
    SHIFT_OUT = 1 << 16,
    NO_SPARE = 1 << 17, /* no row, page, column or capacity that the batches do not need */
    /* How the batch and the cache are described to the library. */
    Q_BY_VALUE = 1 << 18,
    LIVE_REQUESTS = 1 << 19,
    I64_LISTS = 1 << 20,
    STRIDED_LISTS = 1 << 21, /* tables and the tensors of one value a head too */
    INDIRECT = 1 << 22,      /* cache.rows or cache.starts put the requests in another order */
    /* How the plan is made and run. */
    ANNOUNCE_MASK = 1 << 23, /* even without a mask, which rules out the tuned tier */
    CALLER_SCRATCH = 1 << 24,
    NO_DEPENDENT_LAUNCH = 1 << 25,
    /* Requests of equal lengths get equal data, and must give equal bits in every batch. */
    INVARIANT = 1 << 26,
    /* More of what is computed. */
    KEY_RANGES = 1 << 27,
    ROPE_INTERLEAVED = 1 << 28,
    Q_SCALES = 1 << 29,
    NODES_BY_ROW = 1 << 30 /* a TREE without ATTN_PLAN_TREE */
};

/* What batch.positions holds. */
enum placing {
    IN_ORDER,  /* it is not given */
    SCATTERED, /* in any order, a few of them outside the keys */
    FAR,       /* long past the keys, up to ATTN_MAX_KV_LEN */
    TREE       /* the depths of a random tree, whose ancestors a tail mask shows */
};

/* What a mask or bias holds. */
enum mask_pattern {
    MASK_NOISE,
    MASK_OPEN_NOISE,  /* the same, but so few keys are hidden that most blocks have none */
    MASK_BANDS,       /* each row shows one run of keys, with a bias of 0; a few rows have a hole */
    MASK_FINITE_BANDS /* the same, with the lowest finite bias in place of -inf */
};

/* The zeros beside scales by token. */
enum zeros {
    NO_ZEROS,
    ZEROS_APART,
    ZEROS_INTERLEAVED /* (scale, zero) pairs, as Atom keeps them */
};

/* What is done about args.new_k and new_v. */
enum new_keys {
    NO_NEW_KEYS,
    NEW_KEYS_ANNOUNCED, /* and not given */
    /* The target's pool has poison in their slots until the run. The cache must take rows as they
     * are, and have no tail. */
    NEW_KEYS_MOVED
};

/* The fields of attn_batch that give the keys. */
enum kv_form {
    KV_LENS,
    KV_OFFSETS,
    KV_LAST_PAGE,
    KV_BY_VALUE
};

/* The value of all channels of a request's query, key or value `index`, or NAN for noise.
 * `tensor` is 'q', 'k' or 'v'. */
typedef double fill_function(char tensor, int index);

/* Q = 0 and V[j] = j + 1: a row's output is the mean of j + 1 over the keys that it sees. */
fill_function probe;

struct problem {
    /* Requests as "q_len:kv_len", with "*n" for n alike and "*n+s" for n that each have s more
     * keys than the last. "|" starts another batch, which uses the same plan and addresses.
     * "@first,count,keys" is a row of batch.prefixes. */
    const char *batches;
    uint32_t options;
    int q_heads;      /* 8 */
    int kv_heads;     /* 2 if q_heads is 0, else 1 */
    int dim;          /* 128 */
    int v_dim;        /* dim */
    attn_dtype dtype; /* f16 */
    attn_dtype k_dtype;
    attn_dtype v_dtype;
    attn_dtype out_dtype;
    attn_dtype sink_dtype; /* f32 */
    attn_layout layout;
    int page_size; /* 16 */
    enum arrangement pool;
    enum kv_form kv_form;
    int window;
    int window_right;
    int chunk;
    int keep_first;
    enum placing positions;
    enum new_keys new_keys;
    int page_budget; /* of random pages */
    int selection_size;
    bool selects_slots; /* of single keys; the cache then has no pages */
    int rope;           /* the width of fused RoPE */
    int q_tail;         /* channels that lie apart */
    int k_tail;
    attn_dtype tail_dtype;   /* V has the tail too if it lies within K and reaches that far */
    attn_dtype token_scales; /* for whichever of K and V has fewer bits, or both */
    int scale_group; /* makes those scales by group: by default e4m3 for e2m1, or else f32 */
    enum zeros zeros;
    float token_scale; /* multiplies those scales and zeros */
    int scale_octaves; /* by which they fall from a request's middle key to either end */
    attn_dtype mask;   /* random bits or bias */
    enum mask_pattern mask_pattern;
    uint32_t run_flags; /* ATTN_RUN_LITERAL_* and ATTN_RUN_MASK_* */
    float scale;
    float out_scale;
    float soft_cap;
    float k_scale;
    float v_scale;
    int max_q_len; /* it also cuts longer requests' queries short */
    int workers;
    bool short_batches;  /* may go to the decode queue, as they do outside the tests */
    bool expands;        /* may run on an expanded cache, likewise */
    fill_function *fill; /* noise */
    uint64_t seed;       /* harness.seed */
};

/* Batches of every kind. Their lengths lie on both sides of the sizes of pages and blocks. */
#define DECODE "1:1 1:16 1:17 1:63 1:129 1:500"
#define PREFILL "130:130 17:17"
#define APPEND "3:200 40:257 4:4"
#define MIXED "1:300 70:70 0:9 4:131 1:0 33:150 1:17"
#define EACH_KIND DECODE "|" PREFILL "|" APPEND "|" MIXED

/* Batches with both decode and prefill work: too short to be split; long enough to be split; and
 * small enough for a sanitizer. */
#define WHOLE "1:300 70:70 4:131 33:200 3:1 1:0"
#define SPLIT "2:2500 20:1800"
#define SLIGHT "1:33 20:70 2:1 1:0 1:600"

/* Atom's cache: 4-bit codes, with a scale and a zero for each token. */
#define ATOM .k_dtype = ATTN_U4X2, .token_scales = ATTN_F16, .zeros = ZEROS_INTERLEAVED

struct lengths {
    int q;
    int kv;
};

struct prefix {
    int first;
    int count;
    int keys;
};

struct batch {
    const char *text;
    int text_length;
    int requests;
    int tokens;
    int longest_q;
    struct lengths *lengths;
    int groups;
    struct prefix *prefixes;
};

/* A problem's batches, and the most that any of them holds. */
struct batches {
    struct batch each[16];
    int count;
    int requests;
    int tokens;
    int longest_q;
    int groups;
};

struct batches problem_batches(const struct problem *problem);

/* The same problem with its defaults spelled out. */
struct problem problem_resolve(const struct problem *problem);

attn_config problem_config(const struct problem *problem);

/* Sets the variables that the library reads when it makes or describes the problem's plan. */
void problem_set_environment(const struct problem *problem);

/* Whether a resolved problem has scales by group, a tail of its own type, or a grouped format. */
bool problem_is_grouped(const struct problem *problem);

/* The keys that an entry of a resolved problem's selection stands for. */
int problem_selection_size(const struct problem *problem);

bool layout_is_paged(attn_layout layout);

/* All that is not a default, but for the batches. */
const char *problem_describe(const struct problem *problem);

/* Copies of a problem that reach each kernel that the target has for it: as it is, with max_q_len
 * as small as the batches allow, with a mask announced, and with a q that tensor cores cannot read.
 * On sm90 one more lets short batches take the decode loop. On a GPU one more expands the cache, if
 * a plan would. */
struct routes {
    struct problem each[6];
    int count;
};

struct routes problem_routes(const struct problem *problem);

/* Calls `check` for each route, and releases what it acquires. Here one route has its queries cut
 * short if that is what it takes to reach a decode kernel. */
void problem_each_route(const struct problem *problem, void (*check)(const struct problem *));

/* Runs and verifies each batch. On a GPU, one graph must then give the same bits for each. */
void problem_check(const struct problem *problem);
void problem_check_routes(const struct problem *problem);

/* Adds a case, named as the table is, that checks each of its problems on each route. */
#define SUITE_ADD_PROBLEMS(suite, table)                                                           \
    suite_add_problems(suite, #table, table, COUNT(table), false)
#define SUITE_ADD_SANITIZED_PROBLEMS(suite, table)                                                 \
    suite_add_problems(suite, #table, table, COUNT(table), true)
void suite_add_problems(Suite *suite, const char *name, const struct problem *table, int count,
                        bool sanitize);
