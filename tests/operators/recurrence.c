#include "operators/recurrence.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

#include "reference/recurrent.h"

enum {
    LONGEST_EXACT = 16 /* tokens that a GPU always takes one by one */
};

/* ---- Data ---- */

/* In the ranges of trained models, unless the strength says otherwise. */
static double random_a(const struct layer_setup *setup, uint64_t *random) {
    static const double strong_logs[] = {0, 0, -1e-3, -0.5, -6, -30, -200, -6e4, -INFINITY};
    static const double strong_inputs[] = {-6e4, -30, -30, -8, 0, 6, 30, 200, 6e4};
    const int strong = random_below(random, COUNT(strong_logs));
    if (setup->decay == ATTN_DECAY_LOG || setup->decay == ATTN_DECAY_FACTOR) {
        const double logs[] = {-exp(random_between(random, -7, 0)), strong_logs[strong], -1.5e-7};
        return setup->decay == ATTN_DECAY_LOG ? logs[setup->strength] : exp(logs[setup->strength]);
    }
    if (setup->strength == DECAY_STRONG) /* Mamba-2 also multiplies v by it */
        return fmin(strong_inputs[strong], setup->model == MODEL_MAMBA2 ? 30 : INFINITY);
    return setup->strength == DECAY_WEAK ? -15.75 : random_between(random, -5, 1);
}

static void fill_token(const struct layer *layer, int t, uint64_t *random) {
    const struct layer_setup *setup = &layer->setup;
    for (int h = 0; h < setup->v_heads; h++) {
        for (int c = 0; c < (setup->model == MODEL_KDA ? setup->qk_dim : 1); c++)
            PUT(random_a(setup, random), layer->a, t, h, c);
        if (layer->b && setup->flags & ATTN_RECUR_NO_SIGMOID)
            PUT(random_between(random, 0, 1), layer->b, t, h);
    }
    /* The delta rule diverges on keys that are longer than 1. */
    const bool shrinks = setup->model != MODEL_MAMBA2 && !(layer->args.flags & ATTN_RECUR_NORM_QK);
    for (int h = 0; (shrinks || setup->similar_keys) && h < setup->qk_heads; h++)
        for (int c = 0; c < setup->qk_dim; c++)
            PUT((GET(layer->k, t, h, c) + (setup->similar_keys ? 1 : 0)) *
                    (shrinks ? 0.6 / sqrt(setup->qk_dim) : 1),
                layer->k, t, h, c);
}

static void add_gates(struct layer *layer) {
    const struct layer_setup *setup = &layer->setup;
    struct call *call = layer->call;
    const int rows = layer->step->rows;
    const int heads = setup->v_heads;
    const attn_dtype dtype = setup->gate_dtype ? setup->gate_dtype : setup->dtype;
    const bool kda = setup->model == MODEL_KDA;
    layer->a = operand(call, "a", kda && setup->order != POOL_ANY_STRIDES ? INPUT : ANY_STRIDES,
                       dtype, kda ? AXES(rows, heads, setup->qk_dim) : AXES(rows, heads));
    if (setup->model != MODEL_MAMBA2)
        layer->b = operand(call, "b", ANY_STRIDES, dtype, AXES(rows, heads));
    if (!setup->bare && setup->decay <= ATTN_DECAY_SIGMOID) {
        layer->a_log = operand(call, "a_log", ANY_STRIDES, ATTN_F32, AXES(heads));
        layer->dt_bias = operand(call, "dt_bias", ANY_STRIDES, setup->state_dtype,
                                 kda ? AXES(heads, setup->qk_dim) : AXES(heads));
    }
    if (!setup->bare && (setup->model == MODEL_MAMBA2 || setup->scale != 0))
        layer->skip = operand(call, "skip", ANY_STRIDES, setup->dtype, AXES(heads));
}

static void add_pool(struct layer *layer) {
    const struct layer_setup *setup = &layer->setup;
    const bool swapped = setup->order == POOL_V_INNERMOST;
    layer->pool = operand(
        layer->call, "state", OUTPUT | (setup->order == POOL_ANY_STRIDES ? ANY_STRIDES : 0),
        setup->state_dtype,
        AXES(layer->step->pool_slots, setup->v_heads, swapped ? setup->qk_dim : setup->v_dim,
             swapped ? setup->v_dim : setup->qk_dim));
    poison_unread_slots(layer->step, layer->pool);
    layer->state = swapped ? transposed_view(layer->pool) : *layer->pool;

    struct buffer *copy = scope_alloc(sizeof *copy);
    *copy = *layer->pool->buffer;
    copy->host = memcpy(scope_alloc(copy->bytes), copy->host, copy->bytes);
    layer->first_state = layer->state;
    layer->first_state.buffer = copy;
}

static bool may_use_chunks(enum form form, const struct layer *layer) {
    const struct layer_setup *setup = &layer->setup;
    const attn_recur_config config = {sizeof config,
                                      layer->args.rule,
                                      setup->qk_dim,
                                      setup->v_dim,
                                      setup->dtype,
                                      setup->state_dtype,
                                      setup->model == MODEL_KDA ? layer->a->dtype : 0};
    attn_support support = {.struct_size = sizeof support};
    CALL(attn_recur_query, &harness.target, &config, &support);
    return support.tier != ATTN_TIER_PLAIN && form != FORM_SHIFTED;
}

struct layer *layer_new(enum form form, const struct layer_setup *setup,
                        const struct state_step *step) {
    struct call *call = call_new(form);
    set_subject("model=%d %s state=%s heads=%d/%d dims=%d/%d order=%d decay=%u/%d flags=%u use=%d",
                setup->model, attn_dtype_name(setup->dtype), attn_dtype_name(setup->state_dtype),
                setup->qk_heads, setup->v_heads, setup->qk_dim, setup->v_dim, setup->order,
                setup->decay, setup->strength, setup->flags, step->use);
    struct layer *layer = scope_alloc(sizeof *layer);
    *layer = (struct layer){*setup, step, call, .batch = batch_of(call, step)};
    const struct axes qk_shape = AXES(step->rows, setup->qk_heads, setup->qk_dim);
    const struct axes v_shape = AXES(step->rows, setup->v_heads, setup->v_dim);
    layer->q = operand(call, "q", INPUT, setup->dtype, qk_shape);
    layer->k = operand(call, "k", INPUT, setup->dtype, qk_shape);
    layer->v = operand(call, "v", INPUT, setup->dtype, v_shape);
    layer->out = operand(call, "out", OUTPUT, setup->dtype, v_shape);
    add_gates(layer);
    add_pool(layer);
    const bool delta = setup->model != MODEL_MAMBA2;
    layer->args = (attn_recur_args){sizeof layer->args,
                                    setup->flags ^ (delta ? ATTN_RECUR_NORM_QK : 0),
                                    delta ? ATTN_RULE_DELTA : ATTN_RULE_MAMBA2,
                                    setup->decay,
                                    .a_log = tensor_of(layer->a_log),
                                    .dt_bias = tensor_of(layer->dt_bias),
                                    .skip = tensor_of(layer->skip),
                                    .state = layer->state.tensor,
                                    .scale = setup->scale,
                                    .lower_bound = setup->lower_bound,
                                    .dt_min = setup->dt_min,
                                    .dt_max = setup->dt_max};
    layer->args = layer_rows(layer, 0, step->rows);
    layer->may_use_chunks = may_use_chunks(form, layer);
    uint64_t random = harness.seed;
    for (int t = 0; t < step->rows; t++)
        fill_token(layer, t, &random);
    return layer;
}

attn_recur_args layer_rows(const struct layer *layer, int first, int count) {
    attn_recur_args args = layer->args;
    args.q = rows_of(layer->q, first, count);
    args.k = rows_of(layer->k, first, count);
    args.v = rows_of(layer->v, first, count);
    args.a = rows_of(layer->a, first, count);
    args.b = rows_of(layer->b, first, count);
    args.out = rows_of(layer->out, first, count);
    return args;
}

/* ---- Outcomes ---- */

static int64_t head_cells(const struct layer_setup *setup) {
    return (int64_t)setup->v_dim * setup->qk_dim;
}

static struct outcome outcome_new(const struct layer_setup *setup, const struct course *course) {
    struct outcome outcome = {
        scope_alloc(sizeof(double) * course->tokens * setup->v_heads * setup->v_dim)};
    for (int i = 0; i < course->stores; i++)
        outcome.states[i] = scope_alloc(sizeof(double) * setup->v_heads * head_cells(setup));
    return outcome;
}

static void load_head_state(const struct array *state, int slot, int head, double *cells) {
    for (int r = 0; r < state->shape.at[2]; r++)
        for (int c = 0; c < state->shape.at[3]; c++)
            *cells++ = GET(state, slot, head, r, c);
}

static struct reference_head head_of(const struct layer *layer, int h, double *dt_bias) {
    const attn_recur_args *args = &layer->args;
    const struct layer_setup *setup = &layer->setup;
    const bool by_channel = setup->model == MODEL_KDA;
    for (int c = 0; c < (by_channel ? setup->qk_dim : 1); c++)
        dt_bias[c] = layer->dt_bias ? GET(layer->dt_bias, h, c) : 0;
    const double usual_scale = args->rule == ATTN_RULE_DELTA ? 1 / sqrt(setup->qk_dim) : 1;
    const bool has_scale = args->scale != 0 || args->flags & ATTN_RECUR_LITERAL_SCALE;
    return (struct reference_head){args->flags,
                                   args->rule,
                                   args->decay,
                                   setup->qk_dim,
                                   setup->v_dim,
                                   by_channel,
                                   has_scale ? args->scale : usual_scale,
                                   args->lower_bound != 0 ? args->lower_bound : -5,
                                   args->dt_min,
                                   args->dt_max != 0 ? args->dt_max : INFINITY,
                                   layer->a_log ? GET(layer->a_log, h) : 0,
                                   layer->skip ? GET(layer->skip, h) : 0,
                                   dt_bias};
}

static void take_token(const struct layer *layer, const struct reference_head *head, int row, int h,
                       double *cells, double *out) {
    const struct layer_setup *setup = &layer->setup;
    double q[REFERENCE_MAX_QK_DIM];
    double k[REFERENCE_MAX_QK_DIM];
    double a[REFERENCE_MAX_QK_DIM];
    double v[ATTN_MAX_HEAD_DIM];
    const int qk_head = h / (setup->v_heads / setup->qk_heads);
    numbers_load(setup->dtype, AT(layer->q, row, qk_head), setup->qk_dim, q);
    numbers_load(setup->dtype, AT(layer->k, row, qk_head), setup->qk_dim, k);
    numbers_load(setup->dtype, AT(layer->v, row, h), setup->v_dim, v);
    for (int c = 0; c < (head->by_channel ? setup->qk_dim : 1); c++)
        a[c] = GET(layer->a, row, h, c);
    const struct reference_token token = {q, k, v, a, layer->b ? GET(layer->b, row, h) : 0};
    reference_recur(head, &token, cells, out);
}

static double rounded_to(attn_dtype dtype, double value) {
    int64_t element = 0;
    number_store(dtype, &element, value);
    return number_load(dtype, &element);
}

struct outcome expected_outcome(const struct layer *layer, const struct course *course,
                                bool rounds_state) {
    const struct layer_setup *setup = &layer->setup;
    const struct outcome outcome = outcome_new(setup, course);
    const int64_t count = head_cells(setup);
    double *cells = scope_alloc(sizeof *cells * count);
    for (int h = 0; h < setup->v_heads; h++) {
        double dt_bias[REFERENCE_MAX_QK_DIM];
        const struct reference_head head = head_of(layer, h, dt_bias);
        memset(cells, 0, sizeof *cells * count);
        if (!course->from_zeros)
            load_head_state(&layer->first_state, course->read_slot, h, cells);
        for (int t = 0, store = 0; t < course->tokens; t++) {
            take_token(layer, &head, course->first_row + t, h, cells,
                       outcome.out + (t * setup->v_heads + h) * setup->v_dim);
            for (int64_t i = 0; rounds_state && i < count; i++)
                cells[i] = rounded_to(setup->state_dtype, cells[i]);
            for (; store < course->stores && course->after[store] == t + 1; store++)
                memcpy(outcome.states[store] + h * count, cells, sizeof *cells * count);
        }
    }
    return outcome;
}

struct outcome actual_outcome(const struct layer *layer, const struct course *course) {
    const struct layer_setup *setup = &layer->setup;
    const struct outcome outcome = outcome_new(setup, course);
    for (int h = 0; h < setup->v_heads; h++) {
        for (int t = 0; t < course->tokens; t++)
            numbers_load(setup->dtype, AT(layer->out, course->first_row + t, h), setup->v_dim,
                         outcome.out + (t * setup->v_heads + h) * setup->v_dim);
        for (int i = 0; i < course->stores; i++)
            load_head_state(&layer->state, course->slots[i], h,
                            outcome.states[i] + h * head_cells(setup));
    }
    return outcome;
}

/* ---- Verdicts ---- */

double relative_error(const double *got, const double *want, int64_t count) {
    double error = 0;
    double size = 0;
    for (int64_t i = 0; i < count; i++) {
        error += (got[i] - want[i]) * (got[i] - want[i]);
        size += want[i] * want[i];
    }
    return error == 0 ? 0 : sqrt(error / size);
}

static void expect_exact(const char *name, attn_dtype dtype, const double *got, const double *want,
                         int64_t count, int tokens) {
    double largest = 0;
    for (int64_t i = 0; i < count; i++)
        largest = fmax(largest, fabs(want[i]));
    const double slack = largest * (1e-5 + 1e-7 * sqrt(tokens)); /* roundings add up at random */
    for (int64_t i = 0; i < count; i++) {
        if (!(got[i] >= rounded_to(dtype, want[i] - slack) &&
              got[i] <= rounded_to(dtype, want[i] + slack))) {
            report("%s: element %d is %.9g, want %.9g within %.3g", name, (int)i, got[i], want[i],
                   slack);
            return;
        }
    }
}

static void expect_close(const struct layer *layer, const struct course *course, const char *name,
                         attn_dtype dtype, const double *got, const double *want, int64_t count) {
    name = text("%s of %d tokens from row %d", name, course->tokens, course->first_row);
    if (!layer->may_use_chunks || course->tokens <= LONGEST_EXACT) {
        expect_exact(name, dtype, got, want, count, course->tokens);
        return;
    }
    const double bound = layer->setup.dtype == ATTN_BF16 || dtype == ATTN_BF16 ? 0.006 : 0.001;
    const double error = relative_error(got, want, count);
    if (harness.trace)
        printf("%s: relative error %.2g\n", name, error);
    EXPECT(error <= bound, "%s: the relative error is %.3g, above %g", name, error, bound);
}

void expect_layer(const struct layer *layer) {
    const struct layer_setup *setup = &layer->setup;
    for (int r = 0; r < layer->step->requests; r++) {
        const struct course course = course_of(layer->step, r);
        if (!course.is_live)
            continue;
        const struct outcome want = expected_outcome(layer, &course, false);
        const struct outcome got = actual_outcome(layer, &course);
        expect_close(layer, &course, "out", setup->dtype, got.out, want.out,
                     (int64_t)course.tokens * setup->v_heads * setup->v_dim);
        for (int i = 0; i < course.stores; i++)
            expect_close(layer, &course, "state", setup->state_dtype, got.states[i], want.states[i],
                         setup->v_heads * head_cells(setup));
    }
    expect_the_rest(layer->call, layer->step, layer->out, layer->pool);
}

void check_layer(enum form form, const struct layer_setup *setup, const struct state_step *step) {
    const struct layer *layer = layer_new(form, setup, step);
    RUN(layer->call, attn_recur, &layer->batch, &layer->args);
    expect_layer(layer);
}
