/* Scores, softmax, weighted sum. Keys are the outer loop, so that each is decoded once. */
#include "reference/reference.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

static int64_t least(int64_t a, int64_t b) {
    return a < b ? a : b;
}

static int64_t most(int64_t a, int64_t b) {
    return a > b ? a : b;
}

static int64_t position_of(const struct reference_request *request, int token) {
    return request->positions ? request->positions[token]
                              : request->kv_len - request->q_len + token;
}

/* The token whose key this is, in a tree; otherwise below 0. */
static int node_of(const attn_config *config, const struct reference_request *request, int key) {
    return config->flags & ATTN_PLAN_TREE ? key - (request->kv_len - request->q_len) : -1;
}

static int64_t key_position(const attn_config *config, const struct reference_request *request,
                            int key) {
    const int node = node_of(config, request, key);
    return node < 0 ? key : position_of(request, node);
}

static struct reference_range geometry_at(const attn_config *config, int64_t position) {
    struct reference_range range = {0, INT64_MAX};
    if (config->flags & ATTN_PLAN_CAUSAL)
        range.hi = position + 1;
    if (config->window)
        range.lo = position - config->window + 1;
    if (config->window_right)
        range.hi = least(range.hi, position + config->window_right);
    if (config->chunk) {
        const int64_t start = (int64_t)floor((double)position / config->chunk) * config->chunk;
        range.lo = most(range.lo, start);
        range.hi = least(range.hi, start + config->chunk);
    }
    return range;
}

struct reference_range reference_range(const attn_config *config,
                                       const struct reference_request *request, int token) {
    const struct reference_range range =
        request->ranges ? request->ranges[token] : geometry_at(config, position_of(request, token));
    return (struct reference_range){most(range.lo, 0), least(range.hi, request->kv_len)};
}

static double dot(const double *a, const double *b, int count) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static attn_dtype stored_as(const struct reference_layer *layer, attn_dtype dtype) {
    return layer->rows_are_f32 ? ATTN_F32 : dtype;
}

/* Row [token, head] of a packed tensor. */
static void load_row(const char *tensor, const struct reference_scaling *scaling, attn_dtype dtype,
                     int heads, int dim, int64_t token, int head, double *row) {
    const int64_t index = token * heads + head;
    numbers_load(dtype, tensor + index * row_size(dtype, dim), dim, row);
    for (int c = 0; scaling && c < dim; c++)
        row[c] = row[c] * scaling[index].scale - scaling[index].zero;
}

static void rotate(const struct reference_layer *layer, int64_t position, double *row) {
    const bool interleaved = layer->config.flags & ATTN_PLAN_ROPE_INTERLEAVED;
    const int pairs = layer->rope_width / 2;
    for (int64_t i = 0; i < pairs; i++) {
        double *first = row + (interleaved ? 2 * i : i);
        double *second = first + (interleaved ? 1 : pairs);
        const double angle = (double)position * layer->frequencies[i];
        const double x = *first;
        const double y = *second;
        *first = x * cos(angle) - y * sin(angle);
        *second = x * sin(angle) + y * cos(angle);
    }
}

/* What args.mask adds to a score: -inf if it hides the key. */
static double bias_of(const struct reference_layer *layer, const struct reference_request *request,
                      const struct reference_row *row, int key) {
    const bool tail = layer->config.flags & ATTN_PLAN_MASK_TAIL;
    const int64_t columns = tail ? request->q_len : request->kv_len;
    const int64_t column = key - (request->kv_len - columns);
    if (!layer->mask_dtype || column < 0)
        return 0;
    const int64_t line = layer->run_flags & ATTN_RUN_MASK_ONE_ROW ? 0 : row->token;
    const int64_t at = layer->run_flags & ATTN_RUN_MASK_ONE_COLUMN ? line : line * columns + column;
    const char *mask = request->mask + row->head * layer->mask_head_bytes;
    if (layer->mask_dtype == ATTN_U8)
        return (uint8_t)mask[at / 8] >> at % 8 & 1 ? 0 : -INFINITY;
    return number_load(layer->mask_dtype, mask + at * number_size(layer->mask_dtype));
}

static double score_of(const struct reference_layer *layer, int head, double product,
                       double distance) {
    double score = layer->scale * layer->q_scales[head] * product;
    if (layer->soft_cap != 0)
        score = layer->soft_cap * tanh(score / layer->soft_cap);
    if (layer->config.flags & ATTN_PLAN_ALIBI_SYMMETRIC)
        distance = -fabs(distance);
    return layer->slopes ? score + layer->slopes[head] * distance : score;
}

/* Fills a row's scores[kv_len] with its bias, or -inf for a key that it does not see. */
static void bias_keys(const struct reference_layer *layer, const struct reference_request *request,
                      const struct reference_row *row, int kv_head, double *scores) {
    const attn_config *config = &layer->config;
    const struct reference_range range = reference_range(config, request, row->token);
    const int64_t list = ((int64_t)row->token * config->kv_heads + kv_head) * config->page_budget;
    const bool by_position =
        !request->ranges && (config->flags & ATTN_PLAN_CAUSAL || config->window ||
                             config->window_right || config->chunk);
    const int by_slots = config->flags & ATTN_PLAN_SELECTED_SLOTS ? 1 : config->page_size;
    const int size = config->selection_size ? config->selection_size : by_slots;
    bool selected = true;
    for (int key = 0; key < request->kv_len; key++) {
        if (request->selected && key % size == 0) {
            selected = false;
            for (int i = 0; i < config->page_budget; i++)
                selected |= request->selected[list + i] == key / size;
        }
        const int64_t j = by_position ? key_position(config, request, key) : key;
        const bool allowed = j >= 0 && j < range.hi && (j >= range.lo || j < config->keep_first);
        scores[key] = allowed && selected ? bias_of(layer, request, row, key) : -INFINITY;
    }
}

/* Whether a key's column of table[count, kv_len] holds anything but `blank`. */
static bool is_used(const double *table, int count, int kv_len, int key, double blank) {
    for (int64_t r = 0; r < count; r++)
        if (table[r * kv_len + key] != blank)
            return true;
    return false;
}

/* Adds to scores[count, kv_len]. */
static void score_keys(const struct reference_layer *layer, const struct reference_request *request,
                       struct reference_row *rows, int count, int kv_head, double *scores) {
    const attn_config *config = &layer->config;
    const int dim = config->qk_dim;
    const double k_scale = layer->k_scales[kv_head];
    double k[ATTN_MAX_HEAD_DIM];
    double *q = malloc(sizeof *q * count * dim);
    for (int64_t r = 0; r < count; r++) {
        load_row(request->q, NULL, config->q_dtype, config->q_heads, dim, rows[r].token,
                 rows[r].head, q + r * dim);
        rotate(layer, position_of(request, rows[r].token), q + r * dim);
    }
    double k_square = 0;
    for (int key = 0; key < request->kv_len; key++) {
        if (!is_used(scores, count, request->kv_len, key, -INFINITY))
            continue;
        load_row(request->k, request->k_scaling, stored_as(layer, config->k_dtype),
                 config->kv_heads, dim, key, kv_head, k);
        const int64_t position = key_position(config, request, key);
        rotate(layer, position, k);
        k_square = fmax(k_square, dot(k, k, dim));
        for (int64_t r = 0; r < count; r++) {
            double *score = &scores[r * request->kv_len + key];
            if (*score != -INFINITY)
                *score += score_of(layer, rows[r].head, dot(q + r * dim, k, dim) * k_scale,
                                   (double)(position - position_of(request, rows[r].token)));
        }
    }
    for (int64_t r = 0; r < count; r++)
        rows[r].score_spread = fabs(layer->scale * layer->q_scales[rows[r].head] * k_scale) *
                               sqrt(dot(q + r * dim, q + r * dim, dim) * k_square / dim);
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
        if (!is_used(probabilities, count, request->kv_len, key, 0))
            continue;
        load_row(request->v, request->v_scaling, stored_as(layer, config->v_dtype),
                 config->kv_heads, dim, key, kv_head, v);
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
    for (int64_t r = 0; r < count; r++)
        bias_keys(layer, request, &rows[r], kv_head, scores + r * request->kv_len);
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
