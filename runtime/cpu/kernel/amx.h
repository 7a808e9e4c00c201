/* QK and PV for prefill.h on Intel's AMX, in bf16. AMX takes its operands as 32-bit pairs of
 * elements that are neighbours along the summed axis: channels for QK, and keys for PV. */
#pragma once

#include "cpu/kernel/prefill.h"

enum {
    AMX_DEPTH = 2 * LANES, /* a tile register is LANES lines of LANES pairs, or of LANES sums */
    BLOCK_PAIRS = BLOCK_KEYS / 2
};

static_assert(STRIP_VECTORS == 3, "amx_multiply names a register for each vector");
static_assert(BLOCK_KEYS % AMX_DEPTH == 0, "a padded block holds whole registers");

static const ALIGNED(LINE_BYTES) struct {
    uint8_t palette;
    uint8_t reserved[15];
    uint16_t line_bytes[16];
    uint8_t lines[16];
} amx_shapes = {
    .palette = 1,
    .line_bytes = {64, 64, 64, 64, 64, 64, 64},
    .lines = {16, 16, 16, 16, 16, 16, 16},
};

/* Whether a run may use AMX. P is rounded to bf16, so the output must be no finer than that. */
static bool amx_suits(const struct run_params *params) {
    return params->q.dtype == ATTN_BF16 && params->cache.k.dtype == ATTN_BF16 &&
           params->cache.v.dtype == ATTN_BF16 && params->results.out.dtype == ATTN_BF16 &&
           !params->q_tail.dtype && !params->q_scales.base &&
           !rows_need_assembling(params, false) && !rows_need_assembling(params, true);
}

/* AMX_DEPTH channels of a row, from `channel` on, with zeros past its end. */
INLINE vec pairs_load(const char *row, int32_t dim, int32_t channel) {
    const __mmask32 present = UINT32_MAX >> max32(0, channel + AMX_DEPTH - dim);
    return (vec)_mm512_maskz_loadu_epi16(present, (const uint16_t *)row + channel);
}

/* Each lane of the result pairs the low 16 bits of that lane of `first` and of `second`.
 * pairs_of_high does the same with the high 16 bits. */
INLINE vec pairs_of_low(vec_bits first, vec_bits second) {
    return (vec)((first & 0xFFFF) | second << 16);
}

INLINE vec pairs_of_high(vec_bits first, vec_bits second) {
    return (vec)(first >> 16 | (second & 0xFFFF0000));
}

/* Lane j of to[i] is pair i, counted from `channel`, of rows[j * step]. */
INLINE void pairs_transpose(const char *const *rows, ptrdiff_t step, int32_t dim, int32_t channel,
                            vec *to) {
    const vec_ints zip = {0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23};
    for (int j = 0; j < LANES; j++)
        to[j] = pairs_load(rows[j * step], dim, channel);
    for (int width = 1; width < LANES; width *= 2) {
        vec zipped[LANES];
        for (int j = 0; j < LANES; j++)
            zipped[j] = _mm512_permutex2var_ps(to[j / 2], (__m512i)(zip + j % 2 * LANES / 2),
                                               to[j / 2 + LANES / 2]);
        for (int j = 0; j < LANES; j++)
            to[j] = zipped[j];
    }
}

/* Transposes a strip's Q to [pairs of channels, STRIP_ROWS]. The scale is applied after QK. */
static void amx_load_queries(const struct job *job, const struct strip *strip) {
    const int32_t dim = job->params->cache.k.dim;
    const char *rows[STRIP_ROWS];
    for (int32_t row = 0; row < STRIP_ROWS; row++)
        rows[row] =
            row < strip->rows ? job_query(job, strip->first_row + row) : (const char *)zero_row;
    for (int32_t row = 0; row < STRIP_ROWS; row += LANES) {
        for (int32_t channel = 0; channel < dim; channel += AMX_DEPTH) {
            vec pairs[LANES];
            pairs_transpose(rows + row, 1, dim, channel, pairs);
            for (ptrdiff_t i = 0; i < LANES; i++)
                vec_store(strip->queries + (channel / 2 + i) * STRIP_ROWS + row, pairs[i]);
        }
    }
}

/* Repacks K as [keys, pairs of channels] and V as [channels, BLOCK_PAIRS], padded with zeros. */
static void amx_load_block(const struct job *job, const struct block *block) {
    const struct pool_view *k = &job->params->cache.k;
    const struct pool_view *v = &job->params->cache.v;
    const int32_t count = round_up(block->keys.end - block->keys.begin, AMX_DEPTH);
    for (int32_t key = 0; key < count; key++) {
        row_prefetch(block->k[key + PREFETCH_KEYS], k->row_bytes);
        row_prefetch(block->v[key], v->row_bytes);
        for (int32_t channel = 0; channel < k->dim; channel += AMX_DEPTH)
            vec_store(job->space.keys + key * row_pitch(k->dim) + channel / 2,
                      pairs_load(block->k[key], k->dim, channel));
    }
    for (int32_t key = 0; key < count; key += AMX_DEPTH) {
        for (int32_t channel = 0; channel < v->dim; channel += AMX_DEPTH) {
            vec even[LANES];
            vec odd[LANES];
            pairs_transpose(block->v + key, 2, v->dim, channel, even);
            pairs_transpose(block->v + key + 1, 2, v->dim, channel, odd);
            for (ptrdiff_t i = 0; i < LANES; i++) {
                float *to = job->space.values + (channel + 2 * i) * BLOCK_PAIRS + key / 2;
                vec_store(to, pairs_of_low((vec_bits)even[i], (vec_bits)odd[i]));
                vec_store(to + BLOCK_PAIRS, pairs_of_high((vec_bits)even[i], (vec_bits)odd[i]));
            }
        }
    }
}

/* to[LANES, STRIP_ROWS] = left[LANES, pairs] x right[pairs, STRIP_ROWS], plus `to` if `add`. */
INLINE void amx_multiply(const float *left, ptrdiff_t pitch, const float *right, int32_t pairs,
                         bool add, float *to) {
    const size_t stride = STRIP_ROWS * sizeof(float);
    __asm__ volatile("" ::: "memory"); /* GCC's tile loads do not say that they read memory */
    if (add) {
        _tile_loadd(0, to, stride);
        _tile_loadd(1, to + LANES, stride);
        _tile_loadd(2, to + 2L * LANES, stride);
    } else {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
    }
    for (ptrdiff_t j = 0; j < pairs; j += LANES) {
        _tile_loadd(3, left + j, pitch * sizeof(float));
        _tile_loadd(4, right + j * STRIP_ROWS, stride);
        _tile_dpbf16ps(0, 3, 4);
        _tile_loadd(5, right + j * STRIP_ROWS + LANES, stride);
        _tile_dpbf16ps(1, 3, 5);
        _tile_loadd(6, right + j * STRIP_ROWS + 2L * LANES, stride);
        _tile_dpbf16ps(2, 3, 6);
    }
    _tile_stored(0, to, stride);
    _tile_stored(1, to + LANES, stride);
    _tile_stored(2, to + 2L * LANES, stride);
}

/* Multiplies each line of [lines, STRIP_ROWS] by a factor for each row. */
INLINE void lines_scale(float *at, int32_t lines, const vec *factors) {
    for (int32_t line = 0; line < lines; line++)
        for (int v = 0; v < STRIP_VECTORS; v++, at += LANES)
            vec_store(at, vec_load(at) * factors[v]);
}

/* Rounds P from fp32 [count, STRIP_ROWS] to bf16 [pairs, STRIP_ROWS] in place, padded with zeros.
 * The rounding may lose a NaN, but the row's softmax sum keeps it. */
INLINE void probs_pack(float *probs, int32_t count, int32_t pairs) {
    const uint32_t half = 0x8000;
    memset(probs + (ptrdiff_t)count * STRIP_ROWS, 0,
           (size_t)(2 * pairs - count) * STRIP_ROWS * sizeof(float));
    for (ptrdiff_t pair = 0; pair < pairs; pair++) {
        for (ptrdiff_t row = 0; row < STRIP_ROWS; row += LANES) {
            const float *from = probs + 2 * pair * STRIP_ROWS + row;
            vec_store(probs + pair * STRIP_ROWS + row,
                      pairs_of_high((vec_bits)vec_load(from) + half,
                                    (vec_bits)vec_load(from + STRIP_ROWS) + half));
        }
    }
}

static void amx_step(const struct job *job, struct strip *strip, struct key_range keys,
                     int32_t first) {
    const int32_t qk_dim = job->params->cache.k.dim;
    const int32_t v_dim = value_dim(&job->params->cache);
    const int32_t count = keys.end - keys.begin;
    const int32_t pairs = round_up(count, AMX_DEPTH) / 2;
    const vec scale = vec_all(score_scale(job->params, job->item.head));
    float *scores = job->space.scores;
    for (ptrdiff_t key = 0; key < count; key += LANES)
        amx_multiply(job->space.keys + (first + key) * row_pitch(qk_dim), row_pitch(qk_dim),
                     strip->queries, ceil_div(qk_dim, 2), false, scores + key * STRIP_ROWS);
    lines_scale(scores, count, (const vec[]){scale, scale, scale});
    strip_adjust_scores(job, strip, keys, scores);
    vec rescale[STRIP_VECTORS];
    strip_softmax(STRIP_VECTORS, strip, scores, count, rescale);
    probs_pack(scores, count, pairs);
    lines_scale(strip->outputs, v_dim, rescale);
    for (ptrdiff_t channel = 0; channel < v_dim; channel += LANES)
        amx_multiply(job->space.values + channel * BLOCK_PAIRS + first / 2, BLOCK_PAIRS, scores,
                     pairs, true, strip->outputs + channel * STRIP_ROWS);
}

static void amx_attend(struct job *job) {
    static const struct products products = {amx_load_queries, amx_load_block, amx_step, AMX_DEPTH};
    _tile_loadconfig(&amx_shapes);
    prefill_attend_with(&products, job);
    _tile_release();
}
