#include "op.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

/* Parameters 3 and 4 are hints: the least precision, and the most cells that a query sees. */
enum {
    KNOWN_SOURCES = 5,
    KNOWN_PARAMETERS = 5
};

struct op op_of(const struct ggml_tensor *node) {
    float parameters[3];
    memcpy(parameters, node->op_params, sizeof parameters);
    return (struct op){
        .q = node->src[0],
        .k = node->src[1],
        .v = node->src[2],
        .mask = node->src[3],
        .sinks = node->src[4],
        .out = node,
        .scale = parameters[0],
        .max_bias = parameters[1],
        .soft_cap = parameters[2],
    };
}

attn_dtype dtype_of(const struct ggml_tensor *tensor) {
    switch (tensor->type) {
    case GGML_TYPE_F32:
        return ATTN_F32;
    case GGML_TYPE_F16:
        return ATTN_F16;
    case GGML_TYPE_BF16:
        return ATTN_BF16;
    case GGML_TYPE_Q8_0:
        return ATTN_Q8_0;
    case GGML_TYPE_Q4_0:
        return ATTN_Q4_0;
    default:
        return ATTN_DTYPE_DEFAULT;
    }
}

int64_t op_group(const struct op *op) {
    return op->q->ne[HEADS] / op->k->ne[HEADS];
}

float *op_output(const struct op *op, int64_t stream, int64_t query) {
    const int64_t token = stream * op->q->ne[TOKENS] + query;
    return (float *)op->out->data + token * op->q->ne[HEADS] * op->v->ne[CHANNELS];
}

attn_config op_config(const struct op *op, int32_t kv_heads) {
    return (attn_config){
        .struct_size = sizeof(attn_config),
        .inputs = (op->sinks ? ATTN_INPUT_SINKS : 0) | (op->soft_cap > 0 ? ATTN_INPUT_SOFT_CAP : 0),
        .q_heads = kv_heads * op_group(op),
        .kv_heads = kv_heads,
        .qk_dim = op->k->ne[CHANNELS],
        .v_dim = op->v->ne[CHANNELS],
        .q_dtype = ATTN_F32,
        .k_dtype = dtype_of(op->k),
        .v_dtype = dtype_of(op->v),
        .max_requests = 1,
        .max_tokens = PIECE_ROWS,
    };
}

/* ggml gives an op new meanings through further sources and parameters. */
static bool has_unknown_parts(const struct ggml_tensor *node) {
    for (int i = KNOWN_SOURCES; i < GGML_MAX_SRC; i++)
        if (node->src[i])
            return true;
    for (size_t i = KNOWN_PARAMETERS; i < sizeof node->op_params / sizeof *node->op_params; i++)
        if (node->op_params[i])
            return true;
    return false;
}

static bool has_whole_rows(const struct ggml_tensor *tensor) {
    /* A quantised block is aligned as its f16 scale is. */
    const size_t element = ggml_element_size(tensor);
    const size_t alignment = ggml_is_quantized(tensor->type) ? sizeof(ggml_fp16_t) : element;
    const size_t steps = tensor->nb[TOKENS] | tensor->nb[HEADS] | tensor->nb[STREAMS];
    return tensor->nb[CHANNELS] == element && (steps | tensor->view_offs) % alignment == 0;
}

static bool is_too_large(const struct op *op) {
    const int64_t tokens = op->q->ne[TOKENS] * op->q->ne[STREAMS];
    return tokens > ATTN_MAX_TOKENS || ggml_nelements(op->q) > INT32_MAX ||
           op->v->ne[CHANNELS] > INT32_MAX || op->k->ne[TOKENS] > ATTN_MAX_KV_LEN ||
           tokens * op->k->ne[TOKENS] > INT32_MAX; /* the most that the lists of cells can hold */
}

static bool mask_fits(const struct op *op) {
    const struct ggml_tensor *mask = op->mask;
    return mask->type == GGML_TYPE_F16 && ggml_is_contiguous(mask) &&
           mask->ne[CHANNELS] == op->k->ne[TOKENS] && mask->ne[TOKENS] >= op->q->ne[TOKENS] &&
           (mask->ne[HEADS] == 1 || mask->ne[HEADS] == op->q->ne[HEADS]);
}

/* Returns why the op cannot be put to libattn, or NULL. */
static const char *obstacle_in(const struct op *op) {
    const struct ggml_tensor *q = op->q;
    const struct ggml_tensor *k = op->k;
    const struct ggml_tensor *v = op->v;
    if (has_unknown_parts(op->out))
        return "the op has a source or a parameter that this back end does not know";
    if (q->type != GGML_TYPE_F32 || op->out->type != GGML_TYPE_F32)
        return "q and the output must be f32";
    if (!dtype_of(k) || !dtype_of(v))
        return "k and v must be f32, f16, bf16, q8_0 or q4_0";
    if (ggml_is_empty(q) || ggml_is_empty(k) || ggml_is_empty(v))
        return "q, k or v is empty";
    if (!has_whole_rows(q) || !has_whole_rows(k) || !has_whole_rows(v))
        return "the channels of q, k and v must be contiguous and aligned";
    if (k->ne[TOKENS] != v->ne[TOKENS] || k->ne[HEADS] != v->ne[HEADS])
        return "k and v must have the same cells and heads";
    if (q->ne[HEADS] % k->ne[HEADS] != 0)
        return "the heads of k must divide those of q";
    if (k->ne[STREAMS] != q->ne[STREAMS] || v->ne[STREAMS] != q->ne[STREAMS])
        return "q, k and v must have the same streams";
    if (is_too_large(op))
        return "the batch has too many queries or cells";
    if (op->max_bias != 0)
        return "max_bias (ALiBi) must be 0";
    if (!isfinite(op->scale) || !isfinite(op->soft_cap) || op->soft_cap < 0)
        return "the scale must be finite, and the soft cap finite and not negative";
    if (op->mask && !mask_fits(op))
        return "the mask must be contiguous f16 [1 or every head, queries or more, cells]";
    if (op->sinks && !ggml_is_contiguous(op->sinks))
        return "the sinks must be contiguous";
    return NULL;
}

bool op_is_supported(const struct ggml_tensor *node, attn_error *error) {
    const struct op op = op_of(node);
    const char *obstacle = obstacle_in(&op);
    if (obstacle) {
        snprintf(error->message, sizeof error->message, "%s", obstacle);
        return false;
    }
    const attn_target cpu = {.struct_size = sizeof cpu, .arch = ATTN_ARCH_CPU};
    const attn_config config = op_config(&op, op.k->ne[HEADS]);
    return attn_query(&cpu, &config, NULL, error) == ATTN_OK;
}
