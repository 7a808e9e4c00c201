/* Scores, softmax, weighted sum. Keys are the outer loop, so that each is decoded once. */
#include "reference/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

bool reference_sees(const attn_config *config, int64_t position, int64_t key) {
    if (config->flags & ATTN_PLAN_CAUSAL && key > position)
        return false;
    if (config->window && key <= position - config->window)
        return false;
    if (config->window_right && key >= position + config->window_right)
        return false;
    return !config->chunk || (position >= 0 && key / config->chunk == position / config->chunk);
}

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

/* Row [token, head] of a packed tensor. */
static void load_row(const char *tensor, attn_dtype dtype, int heads, int dim, int64_t token,
                     int head, double *row) {
    numbers_load(dtype, tensor + (token * heads + head) * dim * number_size(dtype), dim, row);
}

/* What args.mask adds to a score: -inf if it hides the key. */
static double bias_of(const struct reference_layer *layer, const struct reference_request *request,
                      const struct reference_row *row, int key) {
    const bool tail = layer->config.flags & ATTN_PLAN_MASK_TAIL;
    const int64_t columns = tail ? request->q_len : request->kv_len;
    const int64_t column = key - (request->kv_len - columns);
    if (!layer->mask_dtype || column < 0)
        return 0;
    const int64_t at = row->token * columns + column;
    const char *mask = request->mask + row->head * layer->mask_head_bytes;
    if (layer->mask_dtype == ATTN_U8)
        return (uint8_t)mask[at / 8] >> at % 8 & 1 ? 0 : -INFINITY;
    return number_load(layer->mask_dtype, mask + at * number_size(layer->mask_dtype));
}

static double score_of(const struct reference_layer *layer, int head, double product,
                       double distance) {
    double score = layer->scale * product;
    if (layer->soft_cap != 0)
        score = layer->soft_cap * tanh(score / layer->soft_cap);
    if (layer->config.flags & ATTN_PLAN_ALIBI_SYMMETRIC)
        distance = -fabs(distance);
    return layer->slopes ? score + layer->slopes[head] * distance : score;
}

/* Fills scores[count, kv_len]. */
static void score_keys(const struct reference_layer *layer, const struct reference_request *request,
                       const struct reference_row *rows, int count, int kv_head, double *scores) {
    const attn_config *config = &layer->config;
    const int dim = config->qk_dim;
    double k[ATTN_MAX_HEAD_DIM];
    double *q = malloc(sizeof *q * count * dim);
    for (int64_t r = 0; r < count; r++)
        load_row(request->q, config->q_dtype, config->q_heads, dim, rows[r].token, rows[r].head,
                 q + r * dim);
    for (int key = 0; key < request->kv_len; key++) {
        load_row(request->k, config->k_dtype, config->kv_heads, dim, key, kv_head, k);
        for (int64_t r = 0; r < count; r++) {
            const int position = request->kv_len - request->q_len + rows[r].token;
            double score = -INFINITY;
            if (reference_sees(config, position, key)) {
                const double product = dot(q + r * dim, k, dim) * layer->k_scales[kv_head];
                score = score_of(layer, rows[r].head, product, key - position) +
                        bias_of(layer, request, &rows[r], key);
            }
            scores[r * request->kv_len + key] = score;
        }
    }
    free(q);
}

/* Turns scores into probabilities, and returns their LSE. */
static double softmax(double *scores, int count, double sink) {
    double top = -INFINITY;
    for (int i = 0; i < count; i++)
        top = scores[i] > top ? scores[i] : top;
    if (top == -INFINITY) {
        memset(scores, 0, sizeof *scores * count);
        return sink;
    }
    top = fmax(top, sink);
    double sum = exp(sink - top);
    for (int i = 0; i < count; i++) {
        scores[i] = scores[i] == -INFINITY ? 0 : exp(scores[i] - top);
        sum += scores[i];
    }
    for (int i = 0; i < count; i++)
        scores[i] /= sum;
    return top + log(sum);
}

static void sum_values(const struct reference_layer *layer, const struct reference_request *request,
                       struct reference_row *rows, int count, int kv_head,
                       const double *probabilities) {
    const attn_config *config = &layer->config;
    const int dim = config->v_dim;
    const double scale = layer->v_scales[kv_head] * layer->out_scale;
    double v[ATTN_MAX_HEAD_DIM];
    for (int key = 0; key < request->kv_len; key++) {
        load_row(request->v, config->v_dtype, config->kv_heads, dim, key, kv_head, v);
        const double square = dot(v, v, dim);
        for (int64_t r = 0; r < count; r++) {
            const double p = probabilities[r * request->kv_len + key];
            if (p == 0)
                continue;
            const double weight = p * scale;
#pragma omp simd
            for (int c = 0; c < dim; c++)
                rows[r].out[c] += weight * v[c];
            rows[r].out_spread += weight * weight * square;
            rows[r].lse_spread += p * p;
        }
    }
}

void reference_attend(const struct reference_layer *layer, const struct reference_request *request,
                      struct reference_row *rows, int count) {
    const int kv_head = rows[0].head / (layer->config.q_heads / layer->config.kv_heads);
    double *scores = calloc((size_t)count * request->kv_len + 1, sizeof *scores);
    score_keys(layer, request, rows, count, kv_head, scores);
    for (int64_t r = 0; r < count; r++) {
        struct reference_row *row = &rows[r];
        const double sink = layer->sinks ? layer->sinks[row->head] : -INFINITY;
        row->lse = softmax(scores + r * request->kv_len, request->kv_len, sink);
        memset(row->out, 0, sizeof *row->out * layer->config.v_dim);
        row->out_spread = row->lse_spread = 0;
    }
    sum_values(layer, request, rows, count, kv_head, scores);
    for (int r = 0; r < count; r++) {
        rows[r].out_spread = sqrt(rows[r].out_spread);
        rows[r].lse_spread = sqrt(rows[r].lse_spread);
    }
    free(scores);
}
