/* What a FLASH_ATTN_EXT node of ggml asks for, and whether libattn can compute it. */
#ifndef GGML_ATTN_OP_H
#define GGML_ATTN_OP_H

#include <attn.h>
#include <ggml.h>

/* ggml lists a tensor's axes from the innermost. A stream is a batch with a cache of its own. The
 * output is [streams, queries, heads, channels]; q, k, v and the mask have these axes. */
enum {
    CHANNELS, /* of the mask: cells */
    TOKENS,
    HEADS,
    STREAMS
};

enum {
    PIECE_ROWS = 96 /* the most queries, times the heads of a group, that a thread takes at once */
};

struct op {
    const struct ggml_tensor *q;
    const struct ggml_tensor *k;
    const struct ggml_tensor *v;
    const struct ggml_tensor *mask;  /* optional */
    const struct ggml_tensor *sinks; /* optional */
    const struct ggml_tensor *out;
    float scale;
    float max_bias; /* ALiBi */
    float soft_cap;
};

struct op op_of(const struct ggml_tensor *node);

/* libattn's name for a type, or ATTN_DTYPE_DEFAULT if it has none. */
attn_dtype dtype_of(const struct ggml_tensor *tensor);

/* How many heads of q share one of k. */
int64_t op_group(const struct op *op);

/* A query's output, [heads, channels]. Those of the later queries follow it. */
float *op_output(const struct op *op, int64_t stream, int64_t query);

/* The config for a piece with so many KV heads, without the part that depends on the mask. */
attn_config op_config(const struct op *op, int32_t kv_heads);

/* Decides from types, shapes and parameters alone: a node has no data yet when ggml asks. If the
 * answer is no, `error` has the reason. */
bool op_is_supported(const struct ggml_tensor *node, attn_error *error);

#endif
