#include "operators/compression.h"

#include <math.h>
#include <string.h>

static int width_of(const struct compressor_setup *setup) {
    return setup->overlap ? 2 * setup->dim : setup->dim;
}

struct compressor *compressor_new(const struct compressor_setup *setup) {
    const int width = width_of(setup);
    const int state_rows = (setup->overlap ? 2 : 1) * setup->ratio + setup->spare_rows;
    struct compressor *c = scope_alloc(sizeof *c);
    *c = (struct compressor){*setup, harness.seed};
    c->history = array_new(setup->dtype, AXES(COMPRESSOR_SLOTS, setup->most_tokens, 2, width));
    array_fill_noise(&c->history, &c->random);
    if (setup->bias_dtype) {
        c->bias = array_new(setup->bias_dtype, AXES(setup->ratio, width));
        array_fill_noise(&c->bias, &c->random);
    }
    /* It starts as NaN, which shows any use of a row that no token has filled. */
    c->state = array_new(setup->f32_state ? ATTN_F32 : setup->dtype,
                         AXES(COMPRESSOR_SLOTS, state_rows, 2, width));
    c->made = array_new(setup->out_dtype ? setup->out_dtype : setup->dtype,
                        AXES(COMPRESSOR_SLOTS, setup->most_tokens / setup->ratio, setup->dim));
    return c;
}

void compressor_redraw(struct compressor *c, int slot, int position) {
    random_noise(&c->random, c->history.dtype, AT(&c->history, slot, position),
                 (size_t)(c->setup.most_tokens - position) * 2 * width_of(&c->setup));
}

/* ---- The reference ---- */

/* One channel of an entry, from the history alone. `size` is the same mean of |x|. */
static double pooled(const struct compressor *c, int slot, int entry, int channel, double *size) {
    const int ratio = c->setup.ratio;
    const int own = entry * ratio;
    const int first = c->setup.overlap ? MAX(0, own - ratio) : own;
    double weights = 0;
    double sum = 0;
    *size = 0;
    for (int p = first; p < own + ratio; p++) {
        const int at = c->setup.overlap && p >= own ? c->setup.dim + channel : channel;
        const double x = GET(&c->history, slot, p, 0, at);
        const double weight = exp(GET(&c->history, slot, p, 1, at) +
                                  (c->bias.dtype ? GET(&c->bias, p % ratio, at) : 0));
        weights += weight;
        sum += weight * x;
        *size += weight * fabs(x);
    }
    *size /= weights;
    return sum / weights;
}

enum fate {
    LIVE,
    IDLE,
    SPOILED
};

static enum fate fate_of(const struct compressor_step *step, const struct part *part) {
    if (step->has_bad_offset)
        return SPOILED;
    if (part->slot == -1)
        return IDLE;
    const bool is_good = part->slot >= 0 && part->slot < COMPRESSOR_SLOTS &&
                         part->kv_len >= part->tokens && part->kv_len <= ATTN_MAX_KV_LEN;
    return is_good ? LIVE : SPOILED;
}

/* What a row of the step is. */
struct row {
    enum fate fate;
    int slot;
    int position;
};

static struct row *rows_in(const struct compressor_step *step, int *count) {
    *count = step->rows_after;
    for (int r = 0; r < step->requests; r++)
        *count += step->parts[r].tokens;
    struct row *rows = scope_alloc((*count + 1) * sizeof *rows);
    struct row *next = rows;
    for (const struct part *part = step->parts; part < step->parts + step->requests; part++)
        for (int t = 0; t < part->tokens; t++)
            *next++ = (struct row){fate_of(step, part), (int)part->slot,
                                   (int)(part->kv_len - part->tokens + t)};
    while (next < rows + *count)
        *next++ = (struct row){step->has_bad_offset ? SPOILED : IDLE};
    return rows;
}

/* ---- A step ---- */

struct tensors {
    const struct array *x, *gate, *bias, *state, *out, *entries, *positions;
};

/* Copies between arrays of one shape and type, of rank 2 or 4. */
static void copy_rows(const struct array *to, const struct array *from) {
    const int64_t *n = from->shape.at;
    const bool is_state = from->shape.rank == 4;
    for (int64_t i = 0; i < n[0]; i++)
        for (int64_t j = 0; j < (is_state ? n[1] : 1); j++)
            for (int64_t k = 0; k < (is_state ? n[2] : 1); k++)
                memcpy(AT(to, i, j, k), AT(from, i, j, k), array_row_bytes(from));
}

static struct tensors tensors_new(struct call *call, const struct compressor *c,
                                  const struct compressor_step *step, const struct row *rows,
                                  int count) {
    struct tensors t = {0};
    t.x = operand(call, "x", INPUT, c->setup.dtype, AXES(count, width_of(&c->setup)));
    t.gate = operand(call, "gate", INPUT, c->setup.dtype, t.x->shape);
    for (int i = 0; i < count; i++)
        for (int plane = 0; rows[i].fate == LIVE && plane < 2; plane++)
            memcpy(AT(plane ? t.gate : t.x, i),
                   AT(&c->history, rows[i].slot, rows[i].position, plane), array_row_bytes(t.x));
    if (c->bias.dtype) {
        t.bias = operand(call, "bias", INPUT, c->bias.dtype, c->bias.shape);
        copy_rows(t.bias, &c->bias);
    }
    t.state = operand(call, "state", OUTPUT, c->state.dtype, c->state.shape);
    copy_rows(t.state, &c->state);
    t.out = operand(call, "out", OUTPUT, c->made.dtype, AXES(count, c->setup.dim));
    if (step->without_lists)
        return t;
    t.entries = operand(call, "entries", OUTPUT | ANY_STRIDES, ATTN_I32, AXES(count));
    t.positions = operand(call, "positions", OUTPUT | ANY_STRIDES, ATTN_I64, AXES(count));
    /* Poison is -1, which would pass for a result. */
    for (int i = 0; i < count; i++) {
        PUT(-7, t.entries, i);
        PUT(-7, t.positions, i);
    }
    return t;
}

static void add_batch(struct call *call, const struct compressor_step *step,
                      attn_compress_args *args) {
    int64_t offsets[MOST_PARTS + 1] = {0};
    int64_t kv_lens[MOST_PARTS] = {0};
    int64_t slots[MOST_PARTS] = {0};
    for (int r = 0; r < step->requests; r++) {
        offsets[r + 1] = offsets[r] + step->parts[r].tokens;
        kv_lens[r] = step->parts[r].kv_len;
        slots[r] = step->parts[r].slot;
    }
    if (step->has_bad_offset)
        offsets[step->bad_offset_at] = step->bad_offset;
    if (!step->without_offsets)
        args->q_offsets = operand_list(call, "q_offsets", step->requests + 1, offsets)->tensor;
    args->kv_lens = operand_list(call, "kv_lens", step->requests, kv_lens)->tensor;
    args->slots = operand_list(call, "slots", step->requests, slots)->tensor;
}

static void expect_row(const struct compressor *c, const struct tensors *t, struct row row, int i) {
    const int ratio = c->setup.ratio;
    const bool completes = row.fate == LIVE && row.position % ratio == ratio - 1;
    const double filler = row.fate == SPOILED ? NAN : 0;
    const int entry = completes ? row.position / ratio : -1;
    for (int channel = 0; channel < c->setup.dim; channel++) {
        double size = 0;
        const double want = completes ? pooled(c, row.slot, entry, channel, &size) : filler;
        expect_rounded(t->out, AT(t->out, i, channel), want, 2e-6 * size);
    }
    if (completes)
        memcpy(AT(&c->made, row.slot, entry), AT(t->out, i), array_row_bytes(t->out));
    if (!t->entries)
        return;
    expect_rounded(t->entries, AT(t->entries, i), entry, 0);
    expect_rounded(t->positions, AT(t->positions, i), completes ? entry * ratio : -1, 0);
}

/* Passes the tokens through c->state one at a time, and expects the library's state to equal it. */
static void expect_state(const struct compressor *c, const struct array *state,
                         const struct row *rows, int count) {
    const int64_t *n = state->shape.at;
    for (const struct row *row = rows; row < rows + count; row++)
        for (int i = 0; row->fate == LIVE && i < 2 * n[3]; i++)
            PUT(GET(&c->history, row->slot, row->position, i % 2, i / 2), &c->state, row->slot,
                row->position % n[1], i % 2, i / 2);
    for (int64_t i = 0; i < n[0] * n[1] * 2; i++) {
        const int64_t at[4] = {i / 2 / n[1], i / 2 % n[1], i % 2};
        if (memcmp(array_at(state, at), array_at(&c->state, at), array_row_bytes(state)) != 0)
            give_up("state[%d, %d, %d] is wrong", (int)at[0], (int)at[1], (int)at[2]);
    }
}

void compressor_check(struct compressor *c, enum form form, const struct compressor_step *step) {
    struct call *call = call_new(form);
    int count = 0;
    const struct row *rows = rows_in(step, &count);
    set_subject("%s dim=%d ratio=%d overlap=%d requests=%d rows=%d",
                attn_dtype_name(c->setup.dtype), c->setup.dim, c->setup.ratio, c->setup.overlap,
                step->requests, count);
    const struct tensors t = tensors_new(call, c, step, rows, count);
    attn_compress_args args = {sizeof args,
                               c->setup.overlap ? ATTN_COMPRESS_OVERLAP : 0,
                               .x = t.x->tensor,
                               .gate = t.gate->tensor,
                               .bias = tensor_of(t.bias),
                               .state = t.state->tensor,
                               .out = t.out->tensor,
                               .entries = tensor_of(t.entries),
                               .positions = tensor_of(t.positions),
                               .ratio = c->setup.ratio};
    add_batch(call, step, &args);
    RUN(call, attn_compress, &args);
    for (int i = 0; i < count; i++)
        expect_row(c, &t, rows[i], i);
    expect_state(c, t.state, rows, count);
}
