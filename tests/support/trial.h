/* A problem made real: its plan, its memory on the target, and the structs that describe them.
 *
 * trial_check is load, launch and verify. A test that needs more takes those steps itself, and may
 * change the arrays or the structs in between. */
#pragma once

#include "support/problem.h"

/* The hashes of the requests verified so far. */
struct history {
    int count;
    struct {
        struct lengths lengths;
        uint64_t bits;
    } each[256];
};

struct trial {
    struct problem problem; /* resolved */
    struct batches batches;
    const char *description;
    uint64_t random;
    attn_ctx *ctx;
    attn_plan *plan;
    attn_support support;

    attn_batch batch;
    attn_cache cache;
    attn_args args;

    /* Sized for the largest batch. */
    int requests;
    struct array q_offsets, kv_lens, kv_offsets, last_page_len, live_requests;
    struct array positions, key_ranges, prefixes;
    struct pool pool;
    struct array pages, starts, ends, rows, k_tail, v_tail, k_scales, v_scales, k_zeros, v_zeros;
    struct array q, q_tail, out, lse, scratch, sinks, slopes, mask, mask_offsets;
    struct array frequencies, selected, q_scales, new_k, new_v;

    /* The batch that is loaded, as the reference reads it. */
    const struct batch *loaded;
    struct reference_layer layer;
    struct reference_request *reference; /* [requests] */
    char *packed_q, *packed_k, *packed_v;

    struct history *history; /* if INVARIANT */
    double tolerance;        /* if larger, replaces the relative error that the types allow */
    bool has_fine_keys;      /* keys with scales by token may be rounded to f16, but not to bf16 */
};

enum {
    SPOILED_NONE = -1,
    SPOILED_SOME = -2, /* any requests */
    SPOILED_ALL = -3   /* the batch is void */
};

struct trial *trial_open(const struct problem *problem);

/* Fills the inputs with one of the problem's batches, poisons the outputs, and uploads. Sinks,
 * slopes and scales keep the values that they have on the host. */
void trial_load(struct trial *trial, int batch);

/* Poisons outputs and the caller's scratch on the target. */
void trial_clear(const struct trial *trial);

/* Queues the schedule and the run. */
void trial_launch(const struct trial *trial, attn_stream stream);

/* Waits, downloads the outputs, and returns a hash of their bits. */
uint64_t trial_fetch(const struct trial *trial);

/* Fetches, and expects no fault, right rows, and all other memory as it was. */
uint64_t trial_verify(const struct trial *trial);

/* The same after a fault, which the caller has read: some rows of request `spoiled` must be NaN,
 * and the others right. */
uint64_t trial_verify_except(const struct trial *trial, int spoiled);

uint64_t trial_check(struct trial *trial, int batch);

/* Expects a value, known without the reference, in every head and channel of a fetched token. */
void trial_expect_value(const struct trial *trial, int token, double value);

/* Whether the run wrote NaN to all of a fetched row, and to its LSE. */
bool trial_row_is_nan(const struct trial *trial, int token, int head);

/* Expects output 0 and LSE -inf. */
void trial_expect_empty(const struct trial *trial, int token);

/* The slot of a loaded request's key, by the host's copy of the cache's lists. */
int64_t trial_slot(const struct trial *trial, int request, int key);

/* The rows and columns of a request's mask. */
struct lengths trial_mask_shape(const struct trial *trial, struct lengths lengths);

/* The elements of args.mask that a request needs. */
int64_t trial_mask_length(const struct trial *trial, struct lengths lengths);

/* The pages that hold `keys` keys. A padded or ragged cache counts in tokens. */
int trial_pages_for(const struct trial *trial, int keys);

/* The scale that makes a format's random codes about as large as noise in a float type. */
double noise_scale(attn_dtype dtype);

/* Calls `action` for each input that the trial has, but for the pool. */
void trial_each_input(const struct trial *trial,
                      void (*action)(const struct buffer *, const char *name));

/* The relative L2 error allowed in a whole output that was rounded to `dtype`. */
double tolerance_of(attn_dtype dtype);

/* The absolute error allowed besides, in a type whose subnormal numbers are within reach. */
double subnormal_step(attn_dtype dtype);
