/* libattn: attention for LLM serving. SPDX-License-Identifier: Apache-2.0
 *
 * A serving step in five calls:
 *
 *     attn_plan_create(ctx, &config, &plan, &error);        once for each kind of layer
 *     attn_plan_schedule(plan, &batch, stream, &error);     once a step
 *     attn_kv_write(ctx, &cache, &write, stream, &error);   each layer
 *     attn_plan_run(plan, &cache, &args, stream, &error);   each layer
 *     attn_plan_status(plan, &error);                       whenever the host likes
 *
 * Errors. A call returns a status and, if it fails and `error` is not NULL, fills `error`. A failed
 * call changes nothing, except that after ATTN_DRIVER_ERROR or ATTN_OUT_OF_MEMORY some of its
 * kernels may have been queued: schedule again before the next run. The library never prints, exits
 * or aborts, and keeps no thread-local state.
 *
 * Structs. Zero a struct, set `struct_size` to its sizeof, and set what you need: zero means the
 * default. Where 0 is also a useful value of a field, a flag named *_LITERAL_FIELD makes it mean 0;
 * set that flag whenever the value is computed. Prepare a struct that a call fills in the same way.
 * Structs only grow at the end. One that is longer than this library knows is accepted if the
 * unknown part is zero, and is ATTN_UNSUPPORTED otherwise. Leave `reserved` fields zero, and do not
 * name them. Calls copy what they need, so structs and tensor handles may be changed or destroyed
 * as soon as a call returns.
 *
 * Overlap. A tensor that a call writes shares no memory with the call's other tensors, unless its
 * field says so, and a call in which it does is refused. Views that interleave share none. An
 * operator also takes the very same view where each result replaces the input it is made from.
 *
 * Names. An operator attn_NAME takes a struct attn_NAME_args, whose flags are ATTN_NAME_*. Later
 * versions add values to enums, so expect statuses, faults, tiers and types that are not here.
 *
 * Streams. On a CUDA context, a call that takes a stream queues work and returns; the memory that
 * its tensors describe must stay valid until that work is done. On the CPU the stream is 0 and the
 * work is done on return. Work runs in the device's primary context. If the thread has another
 * context of that device current, stream 0 is that context's, and the work is ordered with it. A
 * stream of a green context is used as it is; one of a context from cuCtxCreate is refused.
 *
 * Graphs. A call marked "Capturable" only launches kernels: it does not allocate, load code,
 * synchronise or read device memory. A captured graph freezes addresses, shapes and by-value
 * options, and reads the contents of tensors anew at each replay. It keeps the memory of its plans
 * and contexts alive, so they may be destroyed first; the memory of tensors is the caller's to
 * keep.
 *
 * Faults. The host cannot see lengths, tables and slots that live on the device, so kernels check
 * them, and the CPU back end does likewise. A bad value is never followed. The first one is kept
 * for attn_plan_status or attn_ctx_status. Bad query offsets void the batch; a bad length or page
 * id spoils only its own request. A run gives NaN, in the output and the LSE, to every row of a
 * void batch. A spoiled request's rows are NaN too, though one that does not depend on the bad
 * value may be exact instead. The next good batch is exact.
 *
 * Everything here exists since version 1.0 unless it says otherwise. docs/abi.md says what later
 * versions may change. */
#ifndef ATTN_H
#define ATTN_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Version ----------------------------------------------------------------------------------
 */

#define ATTN_VERSION_MAJOR 1
#define ATTN_VERSION_MINOR 2
#define ATTN_VERSION_PATCH 0

/* The loaded library's version: major * 10000 + minor * 100 + patch. Thread-safe. */
uint32_t attn_version(void);

/* ---- Errors -----------------------------------------------------------------------------------
 */

typedef uint32_t attn_status;
enum {
    ATTN_OK = 0,
    ATTN_INVALID_ARGUMENT = 1, /* the call is wrong on any device */
    ATTN_UNSUPPORTED = 2,      /* the call makes sense, but this build or device cannot do it */
    ATTN_OUT_OF_MEMORY = 3,
    ATTN_NO_DEVICE = 4,    /* no driver, one that is too old, or no such device */
    ATTN_DRIVER_ERROR = 5, /* the CUDA driver refused; the message has its error's name */
    ATTN_DEVICE_FAULT = 6  /* a kernel met bad metadata; see attn_error.fault */
};

/* What a kernel found. Each comment gives the meaning of attn_error's index and value. */
typedef uint32_t attn_fault;
enum {
    ATTN_FAULT_NONE = 0,
    ATTN_FAULT_NO_SCHEDULE = 1,   /* a plan was used before its first schedule */
    ATTN_FAULT_REQUEST_COUNT = 2, /* 0, the value of batch.live_requests */
    ATTN_FAULT_Q_OFFSETS = 3,     /* request, the offset that is out of order or of range */
    ATTN_FAULT_TOKEN_COUNT = 4,   /* 0, the batch's tokens: more than a tensor has rows */
    ATTN_FAULT_KV_LEN = 5,        /* request, its length: negative or past the limit */
    ATTN_FAULT_LAST_PAGE_LEN = 6, /* request, its batch.last_page_len */
    ATTN_FAULT_TABLE = 7,         /* request, its length: more keys than the cache lists for it */
    ATTN_FAULT_PAGE_ID = 8,       /* request, the id outside the pool */
    ATTN_FAULT_SLOT = 9,          /* position in the list of slots, the slot outside the pool */
    ATTN_FAULT_MASK = 10,         /* request, the length that args.mask would need */
    ATTN_FAULT_POSITION = 11,     /* token, its position: past ATTN_MAX_KV_LEN either way */
    ATTN_FAULT_PREFIX = 12,       /* a row of batch.prefixes, the keys that it claims are shared */
    ATTN_FAULT_SELECTION = 13,    /* request, the selected page that it does not have */
    ATTN_FAULT_INDEX = 14,        /* position in an operator's list, the index out of range */
    ATTN_FAULT_SEGMENT = 15,      /* segment, the offset that is out of order or of range */
    ATTN_FAULT_NAN = 16           /* token, its head with a NaN that has no code; since 1.1 */
};

/* Owned by the caller. This struct alone has a fixed size. */
typedef struct attn_error {
    attn_status status;
    attn_fault fault;
    int64_t index;     /* exact up to ATTN_MAX_TOKENS; a larger one may saturate */
    int64_t value;     /* exact if it fits 32 bits; a larger one may saturate */
    char message[232]; /* names the argument and the reason; always NUL-terminated */
} attn_error;

/* A status as a static string, such as "invalid argument". Thread-safe. */
const char *attn_status_name(attn_status status);

/* ---- Devices and contexts ---------------------------------------------------------------------
 */

typedef uint32_t attn_device;
enum {
    ATTN_DEVICE_CPU = 0,
    ATTN_DEVICE_CUDA = 1
};

/* A compute capability as major * 10 + minor. GPUs after sm90 run the sm80 kernels. */
typedef uint32_t attn_arch;
enum {
    ATTN_ARCH_CPU = 0,
    ATTN_ARCH_SM75 = 75,
    ATTN_ARCH_SM80 = 80,
    ATTN_ARCH_SM86 = 86,
    ATTN_ARCH_SM89 = 89,
    ATTN_ARCH_SM90 = 90
};

/* A CUstream or cudaStream_t, as an integer. 0 is CUDA's legacy default stream. */
typedef uint64_t attn_stream;

/* All that the choice of kernels depends on. It need not describe a device that is present. */
typedef struct attn_target {
    uint32_t struct_size;
    attn_arch arch;
    int32_t workers; /* SMs, or CPU threads; 0 is a large part of that architecture */
} attn_target;

typedef struct attn_device_info {
    uint32_t struct_size;
    attn_arch arch;
    int32_t workers;        /* SMs, or the CPU threads that this process may use */
    int32_t driver_version; /* the driver's CUDA version as 1000 * major + 10 * minor; CPU: 0 */
    uint64_t memory_bytes;
    char name[96];
} attn_device_info;

/* Counts devices of a kind. Where CUDA cannot be used, it sets `count` to 0 and returns
 * ATTN_NO_DEVICE with the reason. Thread-safe. */
attn_status attn_device_count(attn_device device, int32_t *count, attn_error *error);

/* Describes a device without creating a context on it. Thread-safe. */
attn_status attn_device_describe(attn_device device, int32_t index, attn_device_info *info,
                                 attn_error *error);

/* One device and the kernels loaded on it. Any number of threads may share one.
 *
 * In a forked child of a process that has used CUDA, every call on a CUDA handle gives
 * ATTN_NO_DEVICE, and the handles may still be destroyed. CPU handles go on working. */
typedef struct attn_ctx attn_ctx;

enum {
    /* On sm90, do not let the start of a kernel overlap the end of the one before it. */
    ATTN_CTX_NO_DEPENDENT_LAUNCH = 1
};

typedef struct attn_ctx_options {
    uint32_t struct_size;
    uint32_t flags; /* ATTN_CTX_* */
    attn_device device;
    int32_t device_index; /* the CUDA ordinal */
    int32_t workers;      /* the most CPU threads or SMs that attention may use; 0 is all */
    attn_arch arch_cap;   /* act as this older GPU, in a build that has its kernels for this one */
} attn_ctx_options;

/* Creates a context, which the caller owns. NULL options give the CPU. On CUDA it retains the
 * device's primary context; every call leaves the thread's current context as it found it.
 * Thread-safe. */
attn_status attn_ctx_create(const attn_ctx_options *options, attn_ctx **ctx, attn_error *error);

/* Gives up the caller's reference. Plans, graphs and allocated tensors keep their context alive,
 * so handles may be destroyed in any order. Every destroy call ignores NULL. One that frees device
 * memory may first wait for all the device's queued work, but only attn_plan_destroy is sure to
 * wait, for the plan's own. */
void attn_ctx_destroy(attn_ctx *ctx);

/* The target that this context's plans are made for. Thread-safe. */
attn_status attn_ctx_target(const attn_ctx *ctx, attn_target *target, attn_error *error);

/* Returns and clears the first fault that the context's stateless operators have found. It never
 * blocks, so it knows only of work that has already run. Thread-safe. */
attn_status attn_ctx_status(attn_ctx *ctx, attn_error *error);

/* ---- Tensors ----------------------------------------------------------------------------------
 */

/* Element types. The 8- and 4-bit ones are cache formats: value = code * scale - zero. Queries may
 * be e4m3 or e5m2 too, with their scale in args.scale or args.q_scales. e4m3 queries and keys may
 * be multiplied on fp8 tensor cores, whose sums keep fewer bits than f32: with outlier channels and
 * peaked scores, the output's relative L2 error may then reach 0.005, and the LSE's 0.002. */
typedef uint32_t attn_dtype;
enum {
    ATTN_DTYPE_DEFAULT = 0,
    ATTN_F32 = 1,
    ATTN_F16 = 2,
    ATTN_BF16 = 3,
    ATTN_E4M3 = 4, /* OCP fp8: no infinities, largest value 448 */
    ATTN_E5M2 = 5,
    ATTN_I8 = 6,
    ATTN_U4X2 = 7, /* two codes, the even channel in the low nibble; a row has dim / 2 elements */
    ATTN_U8 = 8,   /* packed mask bits and scratch */
    ATTN_I32 = 9,
    ATTN_I64 = 10,
    /* The rest since 1.1. */
    ATTN_E2M1X2 = 11, /* OCP fp4, largest value 6; two codes, packed as in ATTN_U4X2 */
    ATTN_E8M0 = 12,   /* for scales alone: 2^(byte - 127), and 255 is NaN */
    /* ggml's blocks of 32 channels, which hold their own scale and take no others by token. An
     * element is a byte, and each row starts on an even address. */
    ATTN_Q8_0 = 13, /* 34 bytes: an f16 scale, then i8 codes */
    ATTN_Q4_0 = 14  /* 18 bytes: the scale, then channels i and i + 16 in byte i, each plus 8 */
};

/* The bytes in one element, or 0 if `dtype` is none. Thread-safe. */
uint32_t attn_dtype_size(attn_dtype dtype);

/* A type as a static string, such as "bf16". Thread-safe. */
const char *attn_dtype_name(attn_dtype dtype);

enum {
    ATTN_MAX_RANK = 6
};

/* A view of memory. Threads may share one as long as none sets it. */
typedef struct attn_tensor attn_tensor;

typedef struct attn_tensor_desc {
    uint32_t struct_size;
    attn_dtype dtype;
    attn_device device;
    int32_t device_index;
    int32_t rank;
    uint32_t reserved;
    uint64_t address; /* of element [0, ..., 0], aligned to the element; may be 0 if empty */
    int64_t shape[ATTN_MAX_RANK];
    int64_t strides[ATTN_MAX_RANK]; /* in elements, none negative; all 0 means packed row-major */
} attn_tensor_desc;

/* Creates a tensor that borrows the memory described. The caller owns the handle. Thread-safe. */
attn_status attn_tensor_create(const attn_tensor_desc *desc, attn_tensor **tensor,
                               attn_error *error);

/* Points a borrowing tensor at other memory, without allocating. */
attn_status attn_tensor_set(attn_tensor *tensor, const attn_tensor_desc *desc, attn_error *error);

/* Reads a tensor's description back, with its strides spelled out. */
attn_status attn_tensor_describe(const attn_tensor *tensor, attn_tensor_desc *desc,
                                 attn_error *error);

/* Destroys the handle, and frees the memory if attn_tensor_alloc made it. */
void attn_tensor_destroy(attn_tensor *tensor);

/* ---- What a plan computes ---------------------------------------------------------------------
 *
 * Query i of a request is at position p = kv_len - q_len + i, unless the batch gives positions. It
 * sees the keys j in [0, kv_len) that the config's geometry, or else its key range, allows, and
 * that are then not hidden by args.selected_pages or args.mask, with
 *
 *     score = scale * q.k,  then cap * tanh(score / cap),  then + slope * (j - p),  then + bias.
 *
 * Sums are in fp32, and the same input gives the same bits on every run. A row that sees no key
 * gets output 0 and LSE -inf, or its sink if it has one. Cache slots past a request's length, in
 * pages that are not selected, or, kept keys apart, before the first key that any of its queries'
 * geometry allows, may hold anything. The table entries of pages that hold only such slots are
 * never followed.
 *
 * A build need not offer every combination of options: attn_query says which, and why not. */

/* Kernels by speed. Each reads the same schedule and gives the same results within rounding. */
typedef uint32_t attn_tier;
enum {
    ATTN_TIER_ANY = 0,
    ATTN_TIER_PLAIN = 1,   /* fp32 without tensor cores; the CPU too, which may use AMX for bf16 */
    ATTN_TIER_GENERAL = 2, /* tensor cores, with rare features chosen at run time */
    ATTN_TIER_TUNED = 3    /* what mainstream models need, at full speed */
};

enum {
    ATTN_PLAN_CAUSAL = 1,          /* j <= p */
    ATTN_PLAN_MASK_TAIL = 2,       /* args.mask covers the last q_len keys alone, as for a tree */
    ATTN_PLAN_ALIBI_SYMMETRIC = 4, /* the slope term is -slope * |j - p| */
    ATTN_PLAN_CALLER_SCRATCH = 8,  /* allocate no scratch: every run brings args.scratch */
    /* A request's bits depend on its own data, the kind of device and the config alone, and not on
     * the config's max_requests, max_tokens or max_q_len. */
    ATTN_PLAN_BATCH_INVARIANT = 16,
    /* Fused RoPE pairs channels (2i, 2i + 1), not (i, i + d / 2). */
    ATTN_PLAN_ROPE_INTERLEAVED = 32,
    /* Since 1.1. The queries are the nodes of a tree, whose p is kv_len - q_len plus their depth.
     * Each of a request's last q_len keys has its own query's p in place of j, for the geometry,
     * ALiBi and fused RoPE. Key ranges, masks and selected pages still count keys as they lie. */
    ATTN_PLAN_TREE = 64,
    /* Since 1.1. args.selected_pages holds slots of the pool, which a query sees whatever its
     * request's length. Such a plan has a selection_size of 1, and nothing that depends on a key's
     * position: no geometry, key ranges, ALiBi, mask or fused RoPE. Its cache needs no `pages`. */
    ATTN_PLAN_SELECTED_SLOTS = 128
};

/* Optional inputs that a plan's calls may bring. One that was not announced is refused. */
enum {
    ATTN_INPUT_SOFT_CAP = 1,       /* args.soft_cap */
    ATTN_INPUT_SINKS = 2,          /* args.sinks */
    ATTN_INPUT_ALIBI = 4,          /* args.alibi_slopes */
    ATTN_INPUT_MASK = 8,           /* args.mask, as bits */
    ATTN_INPUT_POSITIONS = 16,     /* batch.positions */
    ATTN_INPUT_KEY_RANGES = 32,    /* batch.key_ranges */
    ATTN_INPUT_PREFIXES = 64,      /* batch.prefixes */
    ATTN_INPUT_TOKEN_SCALES = 128, /* cache scales by token, and cache zeros */
    ATTN_INPUT_SPLIT_QK = 256,     /* args.q_tail and cache.k_tail */
    ATTN_INPUT_ROPE = 512,         /* args.rope_frequencies */
    ATTN_INPUT_BIAS = 1024,        /* args.mask, as a bias */
    ATTN_INPUT_Q_SCALES = 2048,    /* args.q_scales; since 1.1 */
    ATTN_INPUT_NEW_KV = 4096       /* args.new_k and new_v; since 1.2 */
};

/* Limits. Anything larger is refused before memory is allocated. Later versions may raise them. */
enum {
    ATTN_MAX_HEADS = 1024,
    ATTN_MAX_HEAD_DIM = 576,
    ATTN_MAX_REQUESTS = 1048576,
    ATTN_MAX_PREFIXES = 1024,    /* rows of batch.prefixes */
    ATTN_MAX_TOKENS = 16777216,  /* and max_tokens * q_heads is at most 2^30 */
    ATTN_MAX_KV_LEN = 1073741824 /* of one request */
};

/* One kind of layer, and the capacities of its batches. KV length needs no capacity. */
typedef struct attn_config {
    uint32_t struct_size;
    uint32_t flags;  /* ATTN_PLAN_* */
    uint32_t inputs; /* ATTN_INPUT_* */
    int32_t q_heads;
    int32_t kv_heads;   /* divides q_heads; 0 is q_heads */
    int32_t qk_dim;     /* channels of a query or key */
    int32_t v_dim;      /* 0 is qk_dim */
    attn_dtype q_dtype; /* must be given */
    attn_dtype k_dtype; /* 0 is q_dtype */
    attn_dtype v_dtype; /* 0 is k_dtype */
    /* 0 is q_dtype, or bf16 if that has 8 bits. Since 1.1 it may be fp8, which saturates: bring the
     * output into its range with args.out_scale or the cache's v_scales. */
    attn_dtype out_dtype;
    int32_t page_size; /* any size; 0 for a ragged or padded cache */
    int32_t max_requests;
    int32_t max_tokens;   /* queries in one batch */
    int32_t max_q_len;    /* of one request; 0 is max_tokens, and 1 makes a decode-only plan */
    attn_tier min_tier;   /* refuse a plan, or a run, that would get a slower tier */
    int32_t window;       /* j > p - window, so the query counts itself; 0 is no limit */
    int32_t window_right; /* j < p + window_right; 0 is no limit */
    int32_t chunk;        /* j / chunk == p / chunk; 0 is no limit */
    int32_t keep_first;   /* leading keys that `window` and the start of a chunk do not hide */
    int32_t page_budget;  /* if above 0, every run brings args.selected_pages of this width */
    /* The rest since 1.1. */
    attn_dtype tail_dtype; /* of cache.k_tail and v_tail, if their own; 0 is k_dtype */
    /* If above 0, the cache may have a scale for each group of this many channels, which is a
     * power of two from 16 up. */
    int32_t scale_group;
    /* The keys in each entry of args.selected_pages: 1 selects single tokens, and 0 is page_size.
     * It need not divide page_size, and suits every layout. */
    int32_t selection_size;
} attn_config;

typedef struct attn_support {
    uint32_t struct_size;
    attn_tier tier;
    uint64_t state_bytes;   /* device memory for the schedule */
    uint64_t scratch_bytes; /* device memory for partial results */
    char kernel[64];        /* the attention kernel's name, as a profiler shows it */
} attn_support;

/* Says whether a target can run a config, and how. It needs no GPU. A no is ATTN_UNSUPPORTED, with
 * the reason in `error`. `support` may be NULL. Thread-safe. */
attn_status attn_query(const attn_target *target, const attn_config *config, attn_support *support,
                       attn_error *error);

/* One attention kernel of this build. */
typedef struct attn_variant {
    uint32_t struct_size;
    attn_tier tier;
    attn_dtype q_dtype;  /* 0 if it takes any */
    attn_dtype kv_dtype; /* 0 if it takes any */
    int32_t head_dim;    /* the largest qk_dim that it takes */
    int32_t max_rows;    /* the largest max_q_len * q_heads / kv_heads that it takes; 0 is any */
    char kernel[64];
    int32_t v_dim; /* the largest that it takes. Since 1.1. */
    uint32_t reserved;
} attn_variant;

/* Counts the attention kernels that this build holds for a target. Thread-safe. */
attn_status attn_variant_count(const attn_target *target, int32_t *count, attn_error *error);

/* Describes one of them. Thread-safe. */
attn_status attn_variant_describe(const attn_target *target, int32_t index, attn_variant *variant,
                                  attn_error *error);

/* ---- Batches, caches and arguments ------------------------------------------------------------
 *
 * All tensors of a call are on its context's device. Unless a field says otherwise, a tensor of
 * lengths, offsets, rows or slots is i32 or i64, with any strides; a tensor of channels has stride
 * 1 on its last axis and any strides on the others. Tensor cores need the channels of each row to
 * start on a 16-byte boundary: other views may get the plain tier. A row has fewer than 2^30
 * channels.
 */

enum {
    ATTN_BATCH_LITERAL_REQUESTS = 1 /* `requests` of 0 is an empty batch; since 1.1 */
};

/* The lengths of one step. Give the queries by q_offsets or q_len, and the keys by one of kv_lens,
 * kv_offsets and kv_len. Key counts include the step's new tokens. Any length may be 0, and a
 * request may have more queries than keys. */
typedef struct attn_batch {
    uint32_t struct_size;
    int32_t requests;             /* n; 0 is as many as the tensors below describe */
    int32_t q_len;                /* of every request; n * q_len is at most max_tokens */
    int32_t kv_len;               /* of every request */
    const attn_tensor *q_offsets; /* [n + 1], ascending from 0: each request's first row of q */
    const attn_tensor *kv_lens;   /* [n] */
    /* [n + 1], ascending. It counts tokens, or with last_page_len, pages. */
    const attn_tensor *kv_offsets;
    /* [n]: the tokens in each request's last page, 1 to page_size; not read if it has no page. */
    const attn_tensor *last_page_len;
    const attn_tensor *live_requests; /* [1]: use only this many of the n, as read on the device */
    /* [tokens]: each query's p. Key j stays at j, so the nodes of a tree, whose positions are their
     * depths, need ATTN_PLAN_TREE, and a tail mask in place of ATTN_PLAN_CAUSAL. */
    const attn_tensor *positions;
    /* [tokens, 2]: keys [lo, hi) in place of the window, chunk and causality. Either end may lie
     * outside the request's keys. config.keep_first adds back leading keys below hi. */
    const attn_tensor *key_ranges;
    /* [groups, 3], in any order: first request, request count, and how many leading keys they
     * share. Two groups are disjoint, or one lies within the other and shares no fewer keys. A
     * group of no requests is padding. Every request still lists all its pages. The shared keys are
     * read once, through the first request's list, where that saves work and scratch allows;
     * results differ only by rounding. After ATTN_FAULT_PREFIX, each request reads its own. A bad
     * page id among the shared keys of a first request spoils its whole group. */
    const attn_tensor *prefixes;
    uint32_t flags; /* ATTN_BATCH_*; since 1.1 */
    uint32_t reserved;
} attn_batch;

/* How a request finds its keys. */
typedef uint32_t attn_layout;
enum {
    /* k and v are [pool pages, page_size, kv_heads, dim]. Row r of `pages`, an i32 table
     * [rows, columns], lists request r's pages. Spare rows and columns may hold anything. */
    ATTN_LAYOUT_TABLE = 0,
    /* The same pool. `pages` is an i32 list, and request r has its entries [starts[r], ends[r]). */
    ATTN_LAYOUT_CSR = 1,
    /* k and v are [rows, length, kv_heads, dim], and request r has row r. */
    ATTN_LAYOUT_PADDED = 2,
    /* k and v are [tokens, kv_heads, dim], and request r has tokens [starts[r], ends[r]). Without
     * `starts`, each request begins where the one before it in the batch ends, so a bad length
     * spoils all later requests too. */
    ATTN_LAYOUT_RAGGED = 3
};

/* One layer's keys and values, as they lie. K and V may overlap. Strides express NHD and HND
 * pages, K and V interleaved on any axis, and all layers in one pool.
 *
 * A slot numbers a token's place: page * page_size + offset, where a padded cache's rows count as
 * pages and a ragged cache is one page. */
typedef struct attn_cache {
    uint32_t struct_size;
    attn_layout layout;
    const attn_tensor *k;
    const attn_tensor *v;
    const attn_tensor *pages;
    const attn_tensor *starts; /* [n] or longer */
    const attn_tensor *rows;   /* [n] or longer, for a table or padded cache: r uses rows[r] */
    float k_scale;             /* multiplies every key; 0 is 1 */
    float v_scale;
    /* Scales in device memory: f32 [1] or [kv_heads]; or by token, f32, f16 or bf16, with k's shape
     * less its last axis and any strides. A key is k_scale * (code * k_scales - k_zeros).
     *
     * Since 1.1, scales by group have k's rank and any strides, and their last axis counts the
     * groups of channels in k. They may be e4m3 or e8m0 too, and have no zeros. An e8m0 scale
     * above 2^64 may be read as NaN. */
    const attn_tensor *k_scales;
    const attn_tensor *v_scales;
    const attn_tensor *k_zeros; /* by token, beside scales by token of the same type */
    const attn_tensor *v_zeros;
    /* The last channels of each key, if `k` holds only the first. It has k's type and scales. Since
     * 1.1 it may instead be f32, f16 or bf16 beside a quantised `k`, as it must beside scales by
     * group. Then no scale applies to it, and k has no scales but those by token or group. */
    const attn_tensor *k_tail;
    /* Optional, f32, f16 or bf16 [pool pages, kv_heads, dim]: bounds on each channel of a page's
     * keys, which attn_kv_write keeps up and attn_pages_select reads. */
    const attn_tensor *k_min;
    const attn_tensor *k_max;
    /* Since 1.1. With `starts`, [n] or longer; of an indptr, give all but the first entry. A key
     * past its request's end is ATTN_FAULT_TABLE. If it is NULL, nothing but the end of the list or
     * pool stops a request that outgrows its part from using the next request's. */
    const attn_tensor *ends;
    const attn_tensor *v_tail; /* since 1.1: as a k_tail of its own type, for a quantised `v` */
} attn_cache;

enum {
    ATTN_RUN_LSE_BASE2 = 1,    /* LSE is a base-2 logarithm, not a natural one */
    ATTN_RUN_ZERO_PADDING = 2, /* rows past the batch's last token get output 0 and LSE -inf */
    /* The rest since 1.1. */
    ATTN_RUN_LITERAL_SCALE = 4,     /* `scale` of 0 is 0 */
    ATTN_RUN_LITERAL_OUT_SCALE = 8, /* `out_scale` of 0 is 0 */
    ATTN_RUN_MASK_ONE_ROW = 16,     /* a request's mask has one row, which all its queries share */
    ATTN_RUN_MASK_ONE_COLUMN = 32   /* a bias has one column, which all the keys it covers share */
};

/* What differs by layer. q and out need rows for the batch's tokens, not for max_tokens, so one
 * plan can be captured at several sizes. Outputs must not overlap inputs. */
typedef struct attn_args {
    uint32_t struct_size;
    uint32_t flags;         /* ATTN_RUN_* */
    const attn_tensor *q;   /* [tokens, q_heads, qk_dim] */
    const attn_tensor *out; /* [tokens, q_heads, v_dim] */
    const attn_tensor *lse; /* optional, f32 [tokens, q_heads]: the log of the denominator */
    /* Optional, u8 [scratch_bytes or more] on a 16-byte boundary. Its contents never matter, so
     * the plans on one stream may share it. */
    const attn_tensor *scratch;
    float scale;     /* 0 is 1 / sqrt(qk_dim) */
    float out_scale; /* multiplies the output; 0 is 1 */
    float soft_cap;  /* 0 is none */
    uint32_t reserved;
    /* [q_heads]: exp(sink) joins each row's denominator. f32, or since 1.1 f16 or bf16. */
    const attn_tensor *sinks;
    const attn_tensor *alibi_slopes; /* f32 [q_heads] */
    /* Each request's row-major q_len x kv_len matrix (q_len x q_len with ATTN_PLAN_MASK_TAIL), one
     * after another. u8 [bytes] holds bits, least significant first, where 0 hides a key. f32, f16
     * or bf16 [elements] or [q_heads, elements] holds a bias, where -inf hides a key. */
    const attn_tensor *mask;
    const attn_tensor *mask_offsets; /* [n] or longer: where each begins in mask; NULL is all 0 */
    const attn_tensor *q_tail; /* the last channels of each query, if `q` holds only the first */
    /* f32 [width / 2]: rotate the first `width` channels of q by p * frequency, and those of key j,
     * which the cache holds unrotated, by j * frequency. */
    const attn_tensor *rope_frequencies;
    /* i32 [tokens, kv_heads, config.page_budget], with any strides: the places in its request's
     * list of pages that each query may see, all different, in any order. -1 is padding. With
     * config.selection_size, entry e stands for the keys from e * selection_size on. */
    const attn_tensor *selected_pages;
    const attn_tensor *q_scales; /* f32 [1] or [q_heads]: multiplies each query; since 1.1 */
    /* Since 1.2. Optional, [rows of q, kv_heads, dim]: each query's own key and value. The run
     * first stores them as attn_plan_slots and attn_kv_write would, under that call's rules for k
     * and v, and reports its faults to attn_plan_status. No request may have a key in a slot that
     * another request of the batch writes. A spoiled request's rows may or may not be stored. It
     * does not go with ATTN_PLAN_SELECTED_SLOTS. */
    const attn_tensor *new_k;
    const attn_tensor *new_v;
} attn_args;

/* ---- Plans ------------------------------------------------------------------------------------
 */

/* One kind of layer and its current schedule. Use a plan from one thread at a time;
 * attn_plan_status alone may be called from any thread. Outside graphs, a plan's work on one stream
 * waits for its earlier work on another. The order of graphs is the caller's to keep. */
typedef struct attn_plan attn_plan;

/* Creates a plan, which the caller owns: allocates its memory and loads its kernels. Neither this
 * nor attn_plan_destroy disturbs a capture under way. Thread-safe. */
attn_status attn_plan_create(attn_ctx *ctx, const attn_config *config, attn_plan **plan,
                             attn_error *error);

/* Destroys a plan. Work that is already queued or captured still runs correctly. */
void attn_plan_destroy(attn_plan *plan);

/* Divides a step's work among the device's workers, on the device. It copies the lengths, so their
 * tensors may change afterwards. It may be inside the graph that holds the runs, or outside it.
 * Capturable. */
attn_status attn_plan_schedule(attn_plan *plan, const attn_batch *batch, attn_stream stream,
                               attn_error *error);

/* Computes one layer's attention for the scheduled batch. Capturable. */
attn_status attn_plan_run(attn_plan *plan, const attn_cache *cache, const attn_args *args,
                          attn_stream stream, attn_error *error);

/* Checks arguments as attn_plan_run does, and tells which kernel they would get. Runs nothing. */
attn_status attn_plan_inspect(const attn_plan *plan, const attn_cache *cache, const attn_args *args,
                              attn_support *support, attn_error *error);

/* Returns and clears the first fault that the plan's kernels have found. It never blocks, so it
 * knows only of work that has already run. Thread-safe. */
attn_status attn_plan_status(attn_plan *plan, attn_error *error);

/* Outputs of attn_plan_slots, each optional, each [tokens]. Rows past the batch's last token get
 * -1, as does the slot of a token whose position is negative. */
typedef struct attn_plan_slots_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *slots;     /* where each query's own key and value belong in the cache */
    const attn_tensor *positions; /* each query's p */
    const attn_tensor *requests;  /* each query's request */
} attn_plan_slots_args;

/* Finds the scheduled tokens' places. `cache` may be NULL if slots are not wanted. Capturable. */
attn_status attn_plan_slots(attn_plan *plan, const attn_cache *cache,
                            const attn_plan_slots_args *slots, attn_stream stream,
                            attn_error *error);

/* ---- Stateless operators ----------------------------------------------------------------------
 *
 * Each is thread-safe and capturable, and reports faults through attn_ctx_status. */

typedef struct attn_cache_slots_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *requests;  /* [tokens]; -1 gives slot -1 */
    const attn_tensor *positions; /* [tokens]; so does one below 0 */
    const attn_tensor *slots;     /* [tokens], written */
} attn_cache_slots_args;

/* Finds the slots of any keys, with no plan. One that the cache does not list is a fault, and gets
 * -1. A ragged cache needs its `starts`. */
attn_status attn_cache_slots(attn_ctx *ctx, const attn_cache *cache,
                             const attn_cache_slots_args *places, attn_stream stream,
                             attn_error *error);

typedef struct attn_kv_write_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *k;      /* [tokens, kv_heads, dim]: f32, f16, bf16 or the cache's type */
    const attn_tensor *v;      /* likewise; NULL just if cache.v is NULL or lies within cache.k */
    const attn_tensor *slots;  /* [tokens], all different; -1 skips a token */
    const attn_tensor *k_tail; /* the last channels of each key, if `k` holds only the first */
} attn_kv_write_args;

/* Stores new keys and values. It divides them by the cache's scales and rounds to nearest even,
 * saturating in 8- and 4-bit formats; input that already has such a type is copied as it is. The
 * cache's `pages`, `starts`, `ends` and `rows` are not needed.
 *
 * A NaN stays NaN. The integer formats have no code for it, so its row's scale by token becomes
 * NaN; in a cache without such scales it is ATTN_FAULT_NAN.
 *
 * Scales and zeros by token are outputs here: each row gets those that span its values. Those of
 * input that is copied as codes are left to the caller. So are scales by group: each is the least
 * of its type at which no code saturates, or NaN if the group has one. ggml's blocks follow ggml's
 * rules. A cache with a tail of its own type takes no input as codes.
 *
 * k_min and k_max are computed anew for each page written to, over its slots up to the last one
 * written, and rounded outwards. For that, a page's tokens must be neighbours in `slots`, in
 * ascending order, as attn_plan_slots gives them. */
attn_status attn_kv_write(attn_ctx *ctx, const attn_cache *cache, const attn_kv_write_args *write,
                          attn_stream stream, attn_error *error);

enum {
    ATTN_KV_COPY_PAGES = 1 /* the lists hold page ids, not slots */
};

typedef struct attn_kv_copy_args {
    uint32_t struct_size;
    uint32_t flags;             /* ATTN_KV_COPY_* */
    const attn_tensor *sources; /* [count]; -1 on either side skips a pair */
    const attn_tensor *targets; /* [count], all different, and none also a source in one pool */
} attn_kv_copy_args;

/* Copies slots or pages, bit for bit, within a cache or between two of the same types, with their
 * tails, and scales and zeros by token or group. Caches with k_min and k_max are copied by whole
 * pages alone. A page or slot outside its pool is ATTN_FAULT_SLOT. */
attn_status attn_kv_copy(attn_ctx *ctx, const attn_cache *from, const attn_cache *to,
                         const attn_kv_copy_args *copy, attn_stream stream, attn_error *error);

enum {
    ATTN_MERGE_LSE_BASE2 = 1 /* every LSE is a base-2 logarithm, as with ATTN_RUN_LSE_BASE2 */
};

/* A state is an output with its LSE. Merging the states of disjoint sets of keys gives the state
 * of their union. A state whose LSE is -inf is neutral, whatever its output holds. */
typedef struct attn_merge_args {
    uint32_t struct_size;
    uint32_t flags;           /* ATTN_MERGE_* */
    const attn_tensor *a;     /* [tokens, heads, dim], or many: [states, tokens, heads, dim] */
    const attn_tensor *a_lse; /* f32, a's shape less its last axis */
    const attn_tensor *b;     /* optional: one or many more */
    const attn_tensor *b_lse;
    const attn_tensor *out; /* [tokens, heads, dim]; it may be one of the inputs */
    const attn_tensor *lse; /* optional; it may be one of the inputs */
} attn_merge_args;

/* Merges states, in order. Outputs are f32, f16 or bf16, in any mix. */
attn_status attn_merge(attn_ctx *ctx, const attn_merge_args *states, attn_stream stream,
                       attn_error *error);

enum {
    ATTN_BATCH_ADVANCE_LITERAL_Q_LEN = 1 /* `q_len` of 0 adds no tokens; since 1.1 */
};

typedef struct attn_batch_advance_args {
    uint32_t struct_size;
    int32_t q_len;                /* new tokens for each live request; 0 is 1 */
    const attn_tensor *kv_lens;   /* [n], updated */
    const attn_tensor *q_offsets; /* optional, [n + 1], written */
    const attn_tensor *kv_limits; /* optional, [n]: the length at which each request stops */
    const attn_tensor *rejected;  /* optional, [n]: tokens of the last step to drop first */
    uint32_t flags;               /* ATTN_BATCH_ADVANCE_*; since 1.1 */
    uint32_t reserved;
} attn_batch_advance_args;

/* Turns a batch into its next decode step, with no trip to the host. Each request drops its
 * rejected tokens, then gains q_len new ones, or as many as its limit allows. A request of length
 * 0 is padding and gains none; nor does one whose numbers are bad, which is ATTN_FAULT_KV_LEN. */
attn_status attn_batch_advance(attn_ctx *ctx, const attn_batch_advance_args *advance,
                               attn_stream stream, attn_error *error);

enum {
    ATTN_MASK_PACK_HIGH_FIRST = 1 /* fill each byte from its highest bit, unlike args.mask */
};

typedef struct attn_mask_pack_args {
    uint32_t struct_size;
    uint32_t flags;                 /* ATTN_MASK_PACK_* */
    const attn_tensor *cells;       /* u8 [count], with any stride: not 0 gives a bit of 1 */
    const attn_tensor *offsets;     /* optional, [n + 1], ascending: segments of `cells` */
    const attn_tensor *out;         /* u8 [bytes] */
    const attn_tensor *out_offsets; /* with offsets, [n + 1], written: as args.mask_offsets */
} attn_mask_pack_args;

/* Packs a mask into bits. Each segment starts on a byte, and its last byte is filled with 0. One
 * that does not fit `cells` or `out` is ATTN_FAULT_SEGMENT. */
attn_status attn_mask_pack(attn_ctx *ctx, const attn_mask_pack_args *packing, attn_stream stream,
                           attn_error *error);

typedef struct attn_pages_select_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *q;         /* [tokens, q_heads, dim] */
    const attn_tensor *positions; /* [tokens]: each query's newest key; below 0 selects nothing */
    const attn_tensor *requests;  /* optional, [tokens]: each query's request; NULL is 0, 1, ... */
    /* f32 [tokens, kv_heads, the most pages of a request], written as far as each has pages. */
    const attn_tensor *scores;
    const attn_tensor *pages; /* i32 [tokens, kv_heads, budget], written: as args.selected_pages */
} attn_pages_select_args;

/* Selects the pages that may matter most to each query, as Quest does. A page's score is the sum
 * over channels of max(q * k_min, q * k_max), and for a KV head the highest among its query heads.
 * It takes the newest page and the best of the others, the earlier of equals, and lists them in
 * ascending order. The cache is a table or CSR. A request that it lacks, or a position past
 * `scores`, is ATTN_FAULT_INDEX, and selects nothing. */
attn_status attn_pages_select(attn_ctx *ctx, const attn_cache *cache,
                              const attn_pages_select_args *selection, attn_stream stream,
                              attn_error *error);

/* ---- Learned sparse attention -----------------------------------------------------------------
 *
 * Since 1.1. These stateless operators choose the keys of args.selected_pages, and make the entries
 * of a compressed cache. */

/* A row's candidates are its columns from `starts` on, up to `ends` or for `lengths`. Either end
 * may lie outside the row. A chosen column is written as the index column - start + offset, or with
 * `pages`, as the slot pages[index / page_size] * page_size + index % page_size. */
typedef struct attn_top_k_args {
    uint32_t struct_size;
    int32_t page_size;            /* with `pages`; 0 is 1 */
    const attn_tensor *scores;    /* [rows, columns]: f32, f16 or bf16; at most 2^30 columns */
    const attn_tensor *starts;    /* optional, [rows] */
    const attn_tensor *ends;      /* optional, [rows] */
    const attn_tensor *lengths;   /* optional, [rows], in place of `ends` */
    const attn_tensor *offsets;   /* optional, [rows] */
    const attn_tensor *pages;     /* optional, i32 [lists, entries], with any strides */
    const attn_tensor *page_rows; /* optional, [rows]: each one's list; NULL is 0, 1, ... */
    const attn_tensor *indices;   /* i32 or i64 [rows, k], with any strides, written; any k */
    const attn_tensor *values;    /* optional, [rows, k] of the scores' type, likewise */
} attn_top_k_args;

/* Finds the k highest scores of each row, exactly, and lists them by ascending column. Of equals it
 * takes the earlier, and -0 equals 0. NaN ranks below -inf. A row with fewer than k candidates
 * lists them all, and then index -1 with value -inf. An index that `pages` has no entry for, or a
 * negative entry, is ATTN_FAULT_TABLE, and gives -1. */
attn_status attn_top_k(attn_ctx *ctx, const attn_top_k_args *ranking, attn_stream stream,
                       attn_error *error);

enum {
    ATTN_INDEX_SLOTS = 1, /* list slots of the index cache's pool, not keys' numbers */
    /* For a step's later layers, which then need not check and divide the batch again. The last
     * call with this scratch must have had the same shapes, types, alignment and max_kv_len. Its
     * offsets, lengths, key counts or ranges and the cache's lists must be this call's, and neither
     * they nor scratch may have been written since. Otherwise results are wrong, but safe. */
    ATTN_INDEX_SAME_BATCH = 2
};

enum {
    ATTN_MAX_INDEX_SCORES = 33554432 /* of one query: its keys, or its blocks times its heads */
};

/* Query i of a request sees its keys j <= kv_len - q_len + i, unless key_counts or key_ranges says
 * otherwise. Key j scores
 *
 *     the sum over heads h of weights[h] * max(0, q[h].k[j]),   and a query has one list.
 *
 * With block_size, a query has a list for each head instead, of blocks. Block b holds the keys from
 * b * block_size on, and scores the maximum of q[h].k[j] over those that the query sees, leaving
 * out NaNs if it has a number. The block of the last key that it sees is always listed. */
typedef struct attn_index_args {
    uint32_t struct_size;
    uint32_t flags; /* ATTN_INDEX_* */
    /* [n + 1], ascending from 0: each request's first row. NULL divides all the rows equally. */
    const attn_tensor *q_offsets;
    const attn_tensor *kv_lens; /* [n]: each request's keys, those of this step included */
    const attn_tensor *q;       /* [tokens, heads, dim]: f32, f16, bf16 or e4m3 */
    /* Optional, f32, f16 or bf16 [tokens, heads], with any strides; not with block_size. NULL is
     * all 1. Fold the scales of e4m3 queries into them. */
    const attn_tensor *weights;
    /* Optional, [tokens]: a query sees so many leading keys; or [tokens, 2]: the keys [lo, hi).
     * Give at most one. An end may lie outside the request's keys. */
    const attn_tensor *key_counts;
    const attn_tensor *key_ranges;
    /* Optional, i32 [tokens, lists, k], with any strides, written as by attn_top_k: the best keys
     * or blocks in ascending order, then -1. It suits args.selected_pages. */
    const attn_tensor *selected;
    /* Optional, f32 [tokens, lists, columns], written just where a query sees the key or block. */
    const attn_tensor *scores;
    /* u8 on a 16-byte boundary, whose contents matter only with ATTN_INDEX_SAME_BATCH.
     * attn_index_query gives its size. With less, down to the size for one token, a call takes more
     * launches and gives the same bits. */
    const attn_tensor *scratch;
    int32_t block_size; /* 0 scores single keys */
    /* No request is longer. 0 is as many keys as the cache can list for one, `scores` has columns
     * for, and ATTN_MAX_INDEX_SCORES allows. A close bound saves scratch and launches. */
    int32_t max_kv_len;
} attn_index_args;

/* Scores each query's keys as a learned indexer does, and selects the best. The cache has one head
 * of f32, f16, bf16 or e4m3, in any layout, with any scales but those by group, and no zeros or
 * tail. It needs no `v`. A request's results depend on its own data, the kind of device, and the
 * tensors' types and alignment alone. Rows past the last offset select nothing.
 *
 * An offset that is out of range or below an earlier one is ATTN_FAULT_Q_OFFSETS, a length that is
 * negative or past max_kv_len is ATTN_FAULT_KV_LEN, and keys that the cache does not list are
 * ATTN_FAULT_TABLE. The requests concerned select nothing, and their scores are not written. A page
 * outside the pool is ATTN_FAULT_PAGE_ID: its keys score NaN, and their slots are -1. */
attn_status attn_index(attn_ctx *ctx, const attn_cache *cache, const attn_index_args *indexing,
                       attn_stream stream, attn_error *error);

typedef struct attn_index_config {
    uint32_t struct_size;
    int32_t heads;
    int32_t dim;
    attn_dtype q_dtype;
    attn_dtype k_dtype; /* 0 is q_dtype */
    int32_t block_size;
    int32_t max_tokens;
    int32_t max_kv_len; /* 0 for calls that bring `scores`, which need little scratch */
} attn_index_config;

/* attn_query for attn_index. It gives the tier and the kernel that score aligned tensors, and
 * scratch_bytes, which is the same for every target and always below 256 MiB. Thread-safe. */
attn_status attn_index_query(const attn_target *target, const attn_index_config *config,
                             attn_support *support, attn_error *error);

enum {
    ATTN_COMPRESS_OVERLAP = 1 /* x has 2 * dim channels, and an entry spans two groups */
};

typedef struct attn_compress_args {
    uint32_t struct_size;
    uint32_t flags; /* ATTN_COMPRESS_* */
    /* [n + 1], ascending from 0: each request's first row. NULL divides all the rows equally. */
    const attn_tensor *q_offsets;
    const attn_tensor *kv_lens; /* [n]: each request's tokens, those of this step included */
    const attn_tensor *slots;   /* [n], all different: each one's slot of `state`; -1 is padding */
    const attn_tensor *x;       /* [tokens, width]: f32, f16 or bf16 */
    const attn_tensor *gate;    /* x's shape and type */
    const attn_tensor *bias;    /* optional, [ratio, width]: row p mod ratio joins token p's gate */
    /* [slots, rows, 2, width], f32 or x's type, updated: row p mod rows keeps the x and the gate of
     * token p. There are at least as many rows as an entry spans. Each further row allows one more
     * draft token to be taken back, by a shorter length in the next step. */
    const attn_tensor *state;
    const attn_tensor *out; /* [tokens, dim]: the entry that each token completes, or zeros */
    /* Optional, [tokens], written: the number e of that entry, or -1, as for attn_cache_slots. */
    const attn_tensor *entries;
    const attn_tensor *positions; /* likewise, e * ratio or -1, as for attn_rope */
    int32_t ratio;                /* tokens in a group, at least 1 */
    uint32_t reserved;
} attn_compress_args;

/* Pools each group of `ratio` tokens into one entry, as DeepSeek V4 does: for each channel, the sum
 * over the group of softmax(gate + bias) * x. With ATTN_COMPRESS_OVERLAP, one softmax spans the
 * last dim channels of the group and the first dim channels of the group before, if there is one.
 * Rows of padding, and rows past the last offset, complete no entry. `bias` and `out` may each have
 * any of the three types.
 *
 * Bad offsets are ATTN_FAULT_Q_OFFSETS, a length below its request's tokens is ATTN_FAULT_KV_LEN,
 * and a slot outside the pool is ATTN_FAULT_SLOT. All rows in the first case, and otherwise the
 * request's, get NaN and entry -1, and their state is not written. */
attn_status attn_compress(attn_ctx *ctx, const attn_compress_args *compression, attn_stream stream,
                          attn_error *error);

/* ---- The operators around attention -----------------------------------------------------------
 *
 * With a matrix product, these make a whole model. They too are stateless, thread-safe and
 * capturable. Unless a field says otherwise, data is f32, f16 or bf16, one type in a call, and each
 * result is computed in fp32 and rounded once. */

enum {
    ATTN_ROPE_INTERLEAVED = 1, /* pair channels (2i, 2i + 1), not (i, i + width / 2) */
    /* The rest since 1.1. */
    ATTN_ROPE_LITERAL_WIDTH = 2,         /* `width` of 0 turns no channel */
    ATTN_ROPE_LITERAL_LOW_TURNS = 4,     /* `low_turns` of 0 is 0 */
    ATTN_ROPE_TRAILING = 8,              /* turn the last `width` channels, not the first */
    ATTN_ROPE_SECTIONS_INTERLEAVED = 16, /* the axes of `sections` alternate from pair to pair */
    ATTN_ROPE_NORM_Q = 32,               /* norm each head of q, even without q_weight */
    ATTN_ROPE_NORM_K = 64,               /* norm each head of k, even without k_weight */
    ATTN_ROPE_NORM_V = 128,              /* in attn_rope_write, norm each head of write.v */
    ATTN_ROPE_ONE_PLUS_WEIGHT = 256,     /* a norm that has a weight multiplies by 1 + weight */
    ATTN_ROPE_LITERAL_EPSILON = 512      /* `epsilon` of 0 is 0 */
};

/* Pair i turns by position * frequency i. Give `frequencies`, or `table`, or neither: then
 * frequency i is theta^(-2i / width) / factor. */
typedef struct attn_rope_args {
    uint32_t struct_size;
    uint32_t flags; /* ATTN_ROPE_* */
    /* [tokens], or with `sections` [axes, tokens]. A token is padding, and is not turned, if any of
     * its pairs is at -1. */
    const attn_tensor *positions;
    const attn_tensor *q;           /* optional, [tokens, q_heads, dim] */
    const attn_tensor *k;           /* optional, [tokens, kv_heads, dim] */
    const attn_tensor *q_out;       /* NULL rotates in place */
    const attn_tensor *k_out;       /* likewise */
    const attn_tensor *frequencies; /* f32 [width / 2] */
    /* [positions, width], of any of the three types: cosines, then sines. A position past it is
     * ATTN_FAULT_INDEX. */
    const attn_tensor *table;
    int32_t width; /* the leading channels that turn; 0 is what the tensors say */
    float theta;   /* 0 is 10,000 */
    float factor;  /* 0 is 1 */
    /* Llama 3.1's scaling, if original_length is not 0: `factor` applies in full to a pair that
     * turns fewer than low_turns times in that many positions, not at all to one that turns more
     * than high_turns times, and in between by linear interpolation. */
    int32_t original_length;
    float low_turns;  /* 0 is 1 */
    float high_turns; /* 0 is 4 */
    /* Since 1.1. M-RoPE: how many pairs take their position from each of up to 4 axes. They sum to
     * width / 2, and the pairs of axis 0 come first. With ATTN_ROPE_SECTIONS_INTERLEAVED, pair i
     * takes axis a = i mod axes if i < axes * sections[a], and otherwise axis 0. */
    int32_t sections[4];
    /* Since 1.1. Optional, [dim], each of any of the three types. Before a head turns, all of its
     * channels become x / sqrt(mean(x^2) + epsilon) * weight, padding tokens' too. */
    const attn_tensor *q_weight;
    const attn_tensor *k_weight;
    float epsilon; /* 0 is 1e-6; since 1.1 */
    uint32_t reserved;
} attn_rope_args;

/* Rotary position embedding, after an optional RMSNorm of each head. Angles keep their accuracy at
 * any position. */
attn_status attn_rope(attn_ctx *ctx, const attn_rope_args *rotation, attn_stream stream,
                      attn_error *error);

/* attn_rope and attn_kv_write in one pass: norms and rotates rotation.q, if given, and write.k on
 * its way to the cache. rotation.k and k_out must be NULL, and the new rows stay as they are. */
attn_status attn_rope_write(attn_ctx *ctx, const attn_cache *cache, const attn_rope_args *rotation,
                            const attn_kv_write_args *write, attn_stream stream, attn_error *error);

enum {
    ATTN_RMS_NORM_ONE_PLUS_WEIGHT = 1, /* multiply by 1 + weight, as Gemma does */
    ATTN_RMS_NORM_LITERAL_EPSILON = 2, /* `epsilon` of 0 is 0; since 1.1 */
    ATTN_RMS_NORM_F32_SUM = 4,         /* norm x + residual before it is rounded; since 1.1 */
    ATTN_RMS_NORM_GATE_FIRST = 8,      /* norm the gated x, as Mamba-2 does; since 1.1 */
    ATTN_RMS_NORM_GATE_SIGMOID = 16    /* gate by sigmoid(gate), not silu(gate); since 1.1 */
};

typedef struct attn_rms_norm_args {
    uint32_t struct_size;
    uint32_t flags;              /* ATTN_RMS_NORM_* */
    const attn_tensor *x;        /* [rows, width] or [tokens, heads, width] */
    const attn_tensor *weight;   /* [width], or since 1.1 [heads, width] */
    const attn_tensor *residual; /* optional, x's shape: gains x, and is then normed in its place */
    const attn_tensor *out;      /* x's shape; it may be x */
    float epsilon;               /* 0 is 1e-6 */
    uint32_t reserved;
    /* Since 1.1. Optional, x's shape, and not with `residual`: silu(gate) multiplies the result.
     * `out` may be it. */
    const attn_tensor *gate;
} attn_rms_norm_args;

/* out = x / sqrt(mean(x^2) + epsilon) * weight. */
attn_status attn_rms_norm(attn_ctx *ctx, const attn_rms_norm_args *norm, attn_stream stream,
                          attn_error *error);

typedef uint32_t attn_activation;
enum {
    ATTN_ACTIVATION_SILU = 0,
    ATTN_ACTIVATION_GELU = 1,      /* with erf */
    ATTN_ACTIVATION_GELU_TANH = 2, /* its approximation with tanh */
    ATTN_ACTIVATION_SIGMOID = 3    /* since 1.1 */
};

typedef struct attn_gate_args {
    uint32_t struct_size;
    attn_activation activation;
    const attn_tensor *gate; /* up's shape; since 1.1 its width may be 1, for one gate a row */
    const attn_tensor *up;   /* [rows, width], or since 1.1 [tokens, heads, width] */
    const attn_tensor *out;  /* up's shape; it may be gate or up */
} attn_gate_args;

/* out = activation(gate) * up. */
attn_status attn_gate(attn_ctx *ctx, const attn_gate_args *gating, attn_stream stream,
                      attn_error *error);

typedef struct attn_gather_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *table; /* [entries, width], of any type */
    const attn_tensor *ids;   /* [rows] */
    const attn_tensor *out;   /* [rows, width] */
} attn_gather_args;

/* out[i] = table[ids[i]], as for an embedding. An id of -1 gives zeros. So does any other outside
 * the table, which is ATTN_FAULT_INDEX. */
attn_status attn_gather(attn_ctx *ctx, const attn_gather_args *gather, attn_stream stream,
                        attn_error *error);

enum {
    ATTN_SEGMENT_MATMUL_OVERWRITE = 1,    /* replace what `out` holds; skipped segments get zeros */
    ATTN_SEGMENT_MATMUL_LITERAL_SCALE = 2 /* `scale` of 0 adds nothing; since 1.1 */
};

typedef struct attn_segment_matmul_args {
    uint32_t struct_size;
    uint32_t flags;              /* ATTN_SEGMENT_MATMUL_* */
    const attn_tensor *x;        /* [rows, inputs] */
    const attn_tensor *weights;  /* [adapters, inputs, outputs]; either last axis has stride 1 */
    const attn_tensor *offsets;  /* [n + 1], ascending: segments of rows; NULL makes each row one */
    const attn_tensor *adapters; /* [n]: each segment's weights, or -1 to skip; NULL is 0, 1, ... */
    const attn_tensor *out;      /* [rows, outputs] */
    float scale;                 /* 0 is 1 */
    uint32_t reserved;
} attn_segment_matmul_args;

/* out += scale * x.W, where each segment of rows has its own W: the shrink and the expand of LoRA
 * for many tenants. Rows in no segment are left alone. Bad offsets are ATTN_FAULT_SEGMENT, and a
 * bad adapter is ATTN_FAULT_INDEX. */
attn_status attn_segment_matmul(attn_ctx *ctx, const attn_segment_matmul_args *matmul,
                                attn_stream stream, attn_error *error);

enum {
    ATTN_SAMPLE_PROBABILITIES = 1, /* `logits` holds probabilities, which need not sum to 1 */
    ATTN_SAMPLE_JOINT = 2,         /* top_p is of the whole distribution, not of what top_k keeps */
    ATTN_SAMPLE_LITERAL_TOP_P = 4  /* 0 in top_p or top_ps keeps the likeliest token; since 1.1 */
};

/* The filters apply after the temperature, in the order of their fields, and each keeps every token
 * that ties with the last one kept. Each setting comes by value, or as [n] for each request.
 *
 * A draw depends on the request's own row, seed and offset alone, and where `seeds` is [1] on its
 * number too. Nothing advances the offsets: a request's length makes a good one. */
typedef struct attn_sample_args {
    uint32_t struct_size;
    uint32_t flags;             /* ATTN_SAMPLE_* */
    const attn_tensor *logits;  /* [rows, vocabulary]; NaN counts as -inf */
    const attn_tensor *rows;    /* optional, [n]: each request's row of logits; -1 gives token -1 */
    const attn_tensor *seeds;   /* [1] or [n]; may be NULL if nothing is drawn */
    const attn_tensor *offsets; /* optional, [1] or [n] */
    float temperature;          /* 0 is greedy: the first of the most likely tokens */
    int32_t top_k;              /* keeps so many; 0 keeps all */
    float top_p;                /* keeps the fewest that hold this much; 0 keeps all */
    float min_p;                /* keeps those at least this fraction as likely as the first */
    const attn_tensor *temperatures;  /* f32 */
    const attn_tensor *top_ks;        /* i32 or i64 */
    const attn_tensor *top_ps;        /* f32 */
    const attn_tensor *min_ps;        /* f32 */
    const attn_tensor *tokens;        /* optional, [n], written; -1 if no token is possible */
    const attn_tensor *probabilities; /* optional, f32 [n, vocabulary]: what is drawn from */
} attn_sample_args;

/* Draws a token for each request, without sorting. A row outside `logits`, or a setting in a tensor
 * that would be refused by value, is ATTN_FAULT_INDEX, and gives token -1. */
attn_status attn_sample(attn_ctx *ctx, const attn_sample_args *sampling, attn_stream stream,
                        attn_error *error);

typedef struct attn_chain_verify_args {
    uint32_t struct_size;
    uint32_t reserved;
    const attn_tensor *draft_tokens;         /* [n, k] */
    const attn_tensor *draft_probabilities;  /* f32 [n, k, vocabulary]; NULL for a greedy draft */
    const attn_tensor *target_probabilities; /* f32 [n, k + 1, vocabulary] */
    const attn_tensor *seeds;                /* as for attn_sample, whose draws are independent */
    const attn_tensor *offsets;
    const attn_tensor *tokens;   /* [n, k + 1], written: drafts kept, one new token, then -1 */
    const attn_tensor *rejected; /* optional, [n], written: k less the drafts kept */
    const attn_tensor *passed;   /* optional, [n], written: drafts that would be kept if first */
} attn_chain_verify_args;

/* Verifies a chain of speculative tokens by rejection sampling, so that the tokens written follow
 * the target's distribution. A draft of -1 ends its chain. So does any other outside the
 * vocabulary, which is ATTN_FAULT_INDEX. */
attn_status attn_chain_verify(attn_ctx *ctx, const attn_chain_verify_args *chain,
                              attn_stream stream, attn_error *error);

/* ---- Recurrent layers -------------------------------------------------------------------------
 *
 * Since 1.1. These layers keep a state of fixed size for each request, in a slot of the caller's
 * pool. The calls are operators like those above: thread-safe and capturable, with faults reported
 * through attn_ctx_status. */

enum {
    ATTN_STATE_BATCH_SLOT_0_IS_PADDING = 1 /* slot 0 is treated as -1 is, as in vLLM */
};

/* The n requests of one step, and their slots. One batch serves every recurrent call of the step.
 *
 * Requests may read the same slot. A slot that one request writes must not be read or written by
 * another. A request with no tokens is skipped, whatever its other entries hold. One that would
 * read slot -1 is padding: its rows of `out` get 0, and it writes no slot.
 *
 * Bad offsets are ATTN_FAULT_Q_OFFSETS: all of `out` gets NaN, and no slot is written. A slot
 * outside the pool is ATTN_FAULT_SLOT, and a bad entry of `accepted` or `write_after` is
 * ATTN_FAULT_INDEX: that request's rows get NaN, and it writes no slot. */
typedef struct attn_state_batch {
    uint32_t struct_size;
    uint32_t flags; /* ATTN_STATE_BATCH_* */
    /* [n + 1], ascending from 0: each request's first row. Rows of `out` past the last offset are
     * left alone. NULL divides all the rows equally among the requests. */
    const attn_tensor *q_offsets;
    const attn_tensor *read_slots; /* [n], or with `accepted` [n, columns] */
    const attn_tensor *accepted;   /* optional, [n], 1 to columns: read column accepted - 1 */
    /* Optional, u8, i32 or i64 [n]. Where it is 0, the request starts from a state of zeros. Its
     * read slot must still be in the pool, but may hold anything. */
    const attn_tensor *has_state;
    /* [n] or [n, columns]; NULL is read_slots. -1 stores nothing. Without `write_after`, the
     * columns get the states after each of the request's last tokens, in order, and any columns
     * beyond its count of tokens are not used. So one column gets the final state, and with a
     * column for each token, the next step's `accepted` takes back the rejected drafts. */
    const attn_tensor *write_slots;
    /* Optional, the shape of the slots written: after how many of the request's tokens in this step
     * each is stored. From 1 to all of them, never falling along a row; not read beside a -1. */
    const attn_tensor *write_after;
} attn_state_batch;

enum {
    ATTN_CAUSAL_CONV_SILU = 1 /* apply SiLU to the result */
};

typedef struct attn_causal_conv_args {
    uint32_t struct_size;
    uint32_t flags;            /* ATTN_CAUSAL_CONV_* */
    const attn_tensor *x;      /* [tokens, channels] */
    const attn_tensor *weight; /* [channels, width], with any strides; width is 2 to 4 */
    const attn_tensor *bias;   /* optional, [channels] */
    /* [slots, width - 1, channels], with any strides, updated: the latest inputs, oldest first. */
    const attn_tensor *state;
    const attn_tensor *out; /* [tokens, channels] */
} attn_causal_conv_args;

/* A depthwise causal convolution: out[t] = bias + the sum over i of weight[:, i] * x[t - (width -
 * 1) + i], where the inputs before a request's first come from its state. A request's bits do not
 * depend on the other requests, or on how its tokens are divided among steps. */
attn_status attn_causal_conv(attn_ctx *ctx, const attn_state_batch *batch,
                             const attn_causal_conv_args *convolution, attn_stream stream,
                             attn_error *error);

/* What a token adds to a head's state S, a matrix [v_dim, qk_dim]. Under every rule,
 *
 *     S = S * exp(g),  then S = S + u k^T,  then out = scale * S q + skip * v. */
typedef uint32_t attn_rule;
enum {
    ATTN_RULE_DELTA = 0, /* u = sigmoid(b) * (v - S k): the gated delta rule, and KDA */
    ATTN_RULE_MAMBA2 = 1 /* u = dt * v. Mamba's x, B, C and D are v, k, q and skip. */
};

/* How the log decay g comes from `a`. ATTN_RULE_MAMBA2 takes only the first. */
typedef uint32_t attn_decay;
enum {
    ATTN_DECAY_SOFTPLUS = 0, /* g = -exp(a_log) * dt, where dt = softplus(a + dt_bias) */
    ATTN_DECAY_SIGMOID = 1,  /* g = lower_bound * sigmoid(exp(a_log) * (a + dt_bias)) */
    ATTN_DECAY_LOG = 2,      /* g = a, which is at most 0 and may be -inf */
    ATTN_DECAY_FACTOR = 3    /* exp(g) = a, which is from 0 to 1 */
};

enum {
    ATTN_RECUR_NORM_QK = 1,       /* divide each head of q and of k by sqrt(sum(x^2) + 1e-6) */
    ATTN_RECUR_NO_SIGMOID = 2,    /* use b as it is, in place of sigmoid(b) */
    ATTN_RECUR_DOUBLE_BETA = 4,   /* double u, as OLMo Hybrid does */
    ATTN_RECUR_LITERAL_SCALE = 8, /* `scale` of 0 is 0 */
    /* A request's bits depend on its own data, the tokens after which it stores, the kind of
     * device, and the tensors' types, head dims and alignment alone. */
    ATTN_RECUR_BATCH_INVARIANT = 16
};

/* q, k, v and out have one type. Each other tensor has any of the three, and any strides. */
typedef struct attn_recur_args {
    uint32_t struct_size;
    uint32_t flags; /* ATTN_RECUR_* */
    attn_rule rule;
    attn_decay decay;
    const attn_tensor *q; /* [tokens, qk_heads, qk_dim]; qk_dim is at most 256 */
    const attn_tensor *k; /* likewise */
    /* [tokens, v_heads, v_dim]. Head h uses head h / (v_heads / qk_heads) of q and k. */
    const attn_tensor *v;
    /* [tokens, v_heads]; or for KDA, which decays each column of S by itself, [tokens, v_heads,
     * qk_dim]. */
    const attn_tensor *a;
    const attn_tensor *b;       /* [tokens, v_heads], for ATTN_RULE_DELTA alone */
    const attn_tensor *a_log;   /* optional, [v_heads] */
    const attn_tensor *dt_bias; /* optional, a's shape less its first axis */
    const attn_tensor *skip;    /* optional, [v_heads] */
    /* [slots, v_heads, v_dim, qk_dim], updated. Give a pool of the other order as a transposed
     * view. */
    const attn_tensor *state;
    const attn_tensor *out; /* v's shape */
    float scale;            /* 0 is 1 / sqrt(qk_dim), or 1 for ATTN_RULE_MAMBA2 */
    float lower_bound;      /* below 0, for ATTN_DECAY_SIGMOID alone; 0 is -5 */
    float dt_min;           /* for ATTN_RULE_MAMBA2 alone: dt is clamped to these */
    float dt_max;           /* 0 is no limit */
} attn_recur_args;

/* Runs each request's tokens through a recurrent layer. The state is fp32 throughout a call, and is
 * rounded only where it is stored.
 *
 * On a GPU, a long request with 16-bit data may go by chunks on tensor cores, whose operands, the
 * state among them, are rounded to the data's type. With f16 the state must then stay in f16's
 * range, and a NaN may reach its request's earlier rows. */
attn_status attn_recur(attn_ctx *ctx, const attn_state_batch *batch,
                       const attn_recur_args *recurrence, attn_stream stream, attn_error *error);

/* What the choice of attn_recur's kernels depends on, given tensors whose rows are aligned. */
typedef struct attn_recur_config {
    uint32_t struct_size;
    attn_rule rule;
    int32_t qk_dim;
    int32_t v_dim;              /* 0 is qk_dim */
    attn_dtype dtype;           /* of q, k, v and out */
    attn_dtype state_dtype;     /* 0 is f32 */
    attn_dtype channel_a_dtype; /* the type of an `a` of rank 3; 0 is an `a` of rank 2 */
    uint32_t reserved;
} attn_recur_config;

/* attn_query for attn_recur. It gives the tier and the kernel of a long request, where
 * ATTN_TIER_PLAIN goes token by token. Both sizes are 0. Thread-safe. */
attn_status attn_recur_query(const attn_target *target, const attn_recur_config *config,
                             attn_support *support, attn_error *error);

/* ---- For hosts with no CUDA binding -----------------------------------------------------------
 *
 * Thin wrappers over the driver, none of which a program has to use. Each is thread-safe. */

/* Creates a packed tensor that owns new, uninitialised memory on the context's device. It reads
 * dtype, rank and shape; the address and strides must be 0. */
attn_status attn_tensor_alloc(attn_ctx *ctx, const attn_tensor_desc *desc, attn_tensor **tensor,
                              attn_error *error);

/* Copies between packed tensors of one type and element count, each on the CPU or on the context's
 * device. Synchronise the stream before reading a copy on the host. */
attn_status attn_tensor_copy(attn_ctx *ctx, const attn_tensor *from, const attn_tensor *to,
                             attn_stream stream, attn_error *error);

/* Creates a stream that does not synchronise with the default one. On the CPU it gives 0. */
attn_status attn_stream_create(attn_ctx *ctx, attn_stream *stream, attn_error *error);

/* Waits until all work queued on the stream is done. */
attn_status attn_stream_sync(attn_ctx *ctx, attn_stream stream, attn_error *error);

/* Destroys a stream that attn_stream_create made. Do it before destroying the context. */
void attn_stream_destroy(attn_ctx *ctx, attn_stream stream);

/* An instantiated CUDA graph. Launch it from one thread at a time. */
typedef struct attn_graph attn_graph;

/* Starts to record the stream's work instead of running it. The CPU has no graphs. */
attn_status attn_graph_begin(attn_ctx *ctx, attn_stream stream, attn_error *error);

/* Stops recording and gives the graph, which the caller owns. */
attn_status attn_graph_end(attn_ctx *ctx, attn_stream stream, attn_graph **graph,
                           attn_error *error);

/* Queues one replay. */
attn_status attn_graph_launch(attn_graph *graph, attn_stream stream, attn_error *error);

/* Destroys a graph. Replays that are already queued still run. */
void attn_graph_destroy(attn_graph *graph);

#ifdef __cplusplus
}
#endif

#endif
