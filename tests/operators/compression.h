/* Requests that go through attn_compress step by step, beside their whole histories. */
#pragma once

#include "operators/call.h"

enum {
    COMPRESSOR_SLOTS = 4,
    MOST_PARTS = 320
};

struct compressor_setup {
    attn_dtype dtype;
    int dim;
    int ratio;
    bool overlap;
    int spare_rows; /* of a slot's state, past those that an entry spans */
    bool f32_state;
    attn_dtype bias_dtype; /* 0 for no bias */
    attn_dtype out_dtype;  /* 0 is `dtype` */
    int most_tokens;       /* in a slot's history */
};

/* It must be made before the test's first call_new. */
struct compressor {
    struct compressor_setup setup;
    uint64_t random;
    struct array history; /* [slots, most_tokens, 2, width]: each token's x and gate */
    struct array bias;
    struct array state; /* as the latest step left it */
    struct array made;  /* [slots, entries, dim]: the entries that the steps gave */
};

struct compressor *compressor_new(const struct compressor_setup *setup);

/* Gives a slot other tokens from `position` on, as after drafts are taken back. */
void compressor_redraw(struct compressor *compressor, int slot, int position);

/* One request's part of a step. */
struct part {
    int64_t slot;
    int64_t kv_len;
    int tokens;
};

struct compressor_step {
    int requests;
    struct part parts[MOST_PARTS];
    int rows_after; /* past the last offset */
    bool without_offsets;
    bool without_lists; /* no entries or positions */
    /* If has_bad_offset, entry bad_offset_at of the offsets is replaced. */
    bool has_bad_offset;
    int bad_offset_at;
    int64_t bad_offset;
};

/* Runs the step, and checks every result and the whole state against the histories. */
void compressor_check(struct compressor *compressor, enum form form,
                      const struct compressor_step *step);
