/* attn_causal_conv. */
#include <math.h>
#include <string.h>

#include "operators/state_steps.h"
#include "support/suites.h"

struct setup {
    attn_dtype dtype;
    int channels;
    int width;
    bool transposed_weight; /* its channels are innermost */
    bool transposed_state;  /* its channels are not */
    bool any_strides;
    bool bias;
    uint32_t flags;
};

struct convolution {
    struct call *call;
    const struct array *x, *bias, *out, *pool;
    struct array weight, state;
    attn_state_batch batch;
    attn_causal_conv_args args;
};

static struct convolution convolution_new(enum form form, const struct setup *setup,
                                          const struct state_step *step) {
    const attn_dtype dtype = setup->dtype;
    const int channels = setup->channels;
    const int width = setup->width;
    const uint32_t strides = setup->any_strides ? ANY_STRIDES : 0;
    struct call *call = call_new(form);
    set_subject("%s channels=%d width=%d transposed=%d/%d use=%d", attn_dtype_name(dtype), channels,
                width, setup->transposed_weight, setup->transposed_state, step->use);
    struct convolution c = {call, .batch = batch_of(call, step)};
    c.x = operand(call, "x", INPUT, dtype, AXES(step->rows, channels));
    c.out = operand(call, "out", OUTPUT, dtype, c.x->shape);
    c.bias = setup->bias ? operand(call, "bias", INPUT, dtype, AXES(channels)) : NULL;
    const struct array *weight =
        operand(call, "weight", strides, dtype,
                setup->transposed_weight ? AXES(width, channels) : AXES(channels, width));
    c.weight = setup->transposed_weight ? transposed_view(weight) : *weight;
    c.pool = operand(call, "state", OUTPUT | strides, dtype,
                     setup->transposed_state ? AXES(step->pool_slots, channels, width - 1)
                                             : AXES(step->pool_slots, width - 1, channels));
    poison_unread_slots(step, c.pool);
    c.state = setup->transposed_state ? transposed_view(c.pool) : *c.pool;
    c.args =
        (attn_causal_conv_args){sizeof c.args,     setup->flags,   c.x->tensor,  c.weight.tensor,
                                tensor_of(c.bias), c.state.tensor, c.out->tensor};
    return c;
}

/* A request's input t, which for t below 0 is in its state. */
static double input_of(const struct convolution *c, const struct course *course, int t,
                       int channel) {
    if (t >= 0)
        return GET(c->x, course->first_row + t, channel);
    struct array old = c->state;
    old.buffer = before(c->call, c->pool)->buffer;
    return course->from_zeros ? 0 : GET(&old, course->read_slot, old.shape.at[1] + t, channel);
}

static void expect_channel(const struct convolution *c, const struct course *course, int channel) {
    const int history = (int)c->state.shape.at[1];
    for (int t = 0; t < course->tokens; t++) {
        double sum = c->bias ? GET(c->bias, channel) : 0;
        double size = fabs(sum);
        for (int i = 0; i <= history; i++) {
            const double term =
                GET(&c->weight, channel, i) * input_of(c, course, t - history + i, channel);
            sum += term;
            size += fabs(term);
        }
        expect_rounded(c->out, AT(c->out, course->first_row + t, channel),
                       c->args.flags & ATTN_CAUSAL_CONV_SILU ? sum / (1 + exp(-sum)) : sum,
                       1e-6 * size);
    }
    for (int store = 0; store < course->stores; store++)
        for (int i = 0; i < history; i++)
            expect_rounded(&c->state, AT(&c->state, course->slots[store], i, channel),
                           input_of(c, course, course->after[store] - history + i, channel), 0);
}

static void check_convolution(enum form form, const struct setup *setup,
                              const struct state_step *step) {
    const struct convolution c = convolution_new(form, setup, step);
    RUN(c.call, attn_causal_conv, &c.batch, &c.args);
    for (int r = 0; r < step->requests; r++) {
        const struct course course = course_of(step, r);
        for (int channel = 0; course.is_live && channel < setup->channels; channel++)
            expect_channel(&c, &course, channel);
    }
    expect_the_rest(c.call, step, c.out, c.pool);
}

START_TEST(convolutions) {
    if (!form_is_possible(_i))
        return;
    uint64_t random = harness.seed;
    for (int i = 0; i < 8 * FLOAT_TYPES; i++) {
        const enum slot_use use = (i + i / 4) % SLOT_USES;
        const struct state_step steps[] = {
            STEP(&random, use, 1, 30, 2, -5, 4), STEP(&random, use, 0, 3, 12, 0),
            STEP(&random, use, 1, 1, 1, -1), STEP(&random, use, 8, 8), STEP(&random, use, 9, 9, 9)};
        const bool usual = i < 4 * FLOAT_TYPES;
        check_convolution(_i,
                          &(struct setup){float_types[i % FLOAT_TYPES],
                                          usual ? 264 : 1 + 11 * (i % 5), usual ? 4 : 2 + i / 4 % 3,
                                          i % 2, i / 2 % 2, !usual, i % 5 < 3,
                                          i % 7 ? ATTN_CAUSAL_CONV_SILU : 0},
                          &steps[(i + _i) % COUNT(steps)]);
    }
}

START_TEST(cuts_do_not_change_the_bits) {
    uint64_t random = harness.seed;
    const struct state_step step = STEP(&random, SLOTS_IN_PLACE, 100);
    const struct convolution c = convolution_new(
        FORM_PACKED,
        &(struct setup){float_types[_i], 64, 4, .bias = true, .flags = ATTN_CAUSAL_CONV_SILU},
        &step);
    const struct array *whole = operand(c.call, "whole", OUTPUT, c.x->dtype, c.x->shape);
    attn_state_batch storing_nothing = c.batch;
    storing_nothing.write_slots = LIST(ATTN_I32, -1).tensor;
    attn_causal_conv_args args = c.args;
    args.out = whole->tensor;
    RUN(c.call, attn_causal_conv, &storing_nothing, &args);
    for (int first = 0, count = 0; first < step.rows; first += count) {
        count = 1 + random_below(&random, MIN(first % 2 ? 2 : 20, step.rows - first));
        args.x = rows_of(c.x, first, count);
        args.out = rows_of(c.out, first, count);
        RUN(c.call, attn_causal_conv, &c.batch, &args);
    }
    EXPECT(memcmp(AT(whole, 0), AT(c.out, 0), step.rows * array_row_bytes(whole)) == 0,
           "the bits differ");
}

START_TEST(corrupted_convolutions) {
    uint64_t random = harness.seed + _i;
    for (int round = 0; round < 16; round++) {
        struct state_step step = STEP(&random, _i, 2, 19, 1, 6);
        const struct step_fault want = corrupt_step(&random, &step);
        check_convolution(FORM_PACKED, &(struct setup){ATTN_BF16, 16 + round % 2, 4}, &step);
        expect_fault(NULL, want.fault, want.index, want.value, want.argument);
    }
}

START_TEST(nothing_to_convolve) {
    uint64_t random = harness.seed;
    struct state_step step = STEP(&random, SLOTS_DRAFTS, 0, 0);
    check_convolution(FORM_PACKED, &(struct setup){ATTN_F16, 8, 4}, &step);
    step = (struct state_step){.rows = 20, .pool_slots = 1};
    check_convolution(FORM_PACKED, &(struct setup){ATTN_F16, 8, 4}, &step);
}

#define EXPECT_CONVOLUTION_REFUSED(field, value)                                                   \
    EXPECT_FIELD_REFUSED(convolution, field, value, attn_causal_conv, &batch)

START_TEST(bad_convolutions) {
    const attn_state_batch batch = {sizeof batch, .read_slots = TENSOR(ATTN_I32, 2)};
    attn_causal_conv_args convolution = {
        sizeof convolution, .x = TENSOR(ATTN_F16, 4, 8), .weight = TENSOR(ATTN_F16, 8, 4),
        .state = TENSOR(ATTN_F16, 2, 3, 8), .out = TENSOR(ATTN_F16, 4, 8)};
    EXPECT_REFUSED("batch", attn_causal_conv, NULL, &convolution);
    EXPECT_REFUSED("convolution", attn_causal_conv, &batch, NULL);
    EXPECT_CONVOLUTION_REFUSED(flags, 2);
    EXPECT_CONVOLUTION_REFUSED(x, TENSOR(ATTN_F16, 4, 0));
    EXPECT_CONVOLUTION_REFUSED(weight, TENSOR(ATTN_F32, 8, 4));
    EXPECT_CONVOLUTION_REFUSED(weight, TENSOR(ATTN_F16, 8, 1));
    EXPECT_CONVOLUTION_REFUSED(bias, TENSOR(ATTN_F16, 7));
    EXPECT_CONVOLUTION_REFUSED(state, TENSOR(ATTN_F16, 2, 4, 8));
    EXPECT_CONVOLUTION_REFUSED(out, convolution.x);
    convolution.weight = TENSOR(ATTN_F16, 8, 5);
    EXPECT(attn_causal_conv(harness.ctx, &batch, &convolution, harness.stream, &call_error) ==
               ATTN_UNSUPPORTED,
           "a width of 5 is not unsupported");
}

Suite *causal_conv_suite(void) {
    Suite *suite = suite_create("causal_conv");
    suite_add_forms(suite, convolutions);
    suite_add(suite, cuts_do_not_change_the_bits, FLOAT_TYPES);
    suite_add_sanitized(suite, corrupted_convolutions, SLOT_USES);
    suite_add(suite, nothing_to_convolve, 1);
    suite_add(suite, bad_convolutions, 1);
    return suite;
}
