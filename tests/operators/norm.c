/* attn_rms_norm. */
#include <math.h>
#include <string.h>

#include "operators/call.h"
#include "support/suites.h"

struct setup {
    attn_dtype dtype;
    struct axes shape;
    bool residual;
    bool in_place;
    uint32_t flags;
    float epsilon;
};

/* `input` is what is normed. */
static void expect_row(const struct setup *setup, const double *input, const struct array *weight,
                       const struct array *out, const char *out_row) {
    const int width = (int)weight->shape.at[0];
    const size_t size = number_size(setup->dtype);
    double squares = 0;
    for (int c = 0; c < width; c++)
        squares += input[c] * input[c];
    const bool given = setup->epsilon != 0 || setup->flags & ATTN_RMS_NORM_LITERAL_EPSILON;
    const double root = sqrt(squares / width + (given ? setup->epsilon : 1e-6));
    for (int c = 0; c < width; c++) {
        const double want =
            input[c] / root *
            (GET(weight, c) + (setup->flags & ATTN_RMS_NORM_ONE_PLUS_WEIGHT ? 1 : 0));
        expect_rounded(out, out_row + c * size, want, 1e-6 * fabs(want));
    }
}

static void check_norm(enum form form, const struct setup *setup) {
    const struct axes shape = setup->shape;
    const attn_dtype dtype = setup->dtype;
    const int64_t heads = shape.rank == 3 ? shape.at[1] : 1;
    const int width = (int)shape.at[shape.rank - 1];
    const size_t size = number_size(dtype);
    set_subject("%s rank=%d width=%d residual=%d in_place=%d flags=%u", attn_dtype_name(dtype),
                shape.rank, width, setup->residual, setup->in_place, setup->flags);
    struct call *call = call_new(form);
    const struct array *x = operand(call, "x", setup->in_place, dtype, shape);
    const struct array *weight = operand(call, "weight", INPUT, dtype, AXES(width));
    const struct array *sum =
        setup->residual ? operand(call, "residual", OUTPUT, dtype, shape) : NULL;
    const struct array *out = setup->in_place ? x : operand(call, "out", OUTPUT, dtype, shape);
    for (int c = 0; shape.at[0] > 2 && c < width; c++) {
        /* Squares that f16 cannot hold, and squares that epsilon outweighs. */
        number_store(dtype, AT(x, 1) + c * size, c % 2 ? 3e4 : -300);
        number_store(dtype, AT(x, 2) + c * size, c % 2 ? 1e-4 : 0);
    }
    const attn_rms_norm_args norm = {sizeof norm,    setup->flags, x->tensor,     weight->tensor,
                                     tensor_of(sum), out->tensor,  setup->epsilon};
    RUN(call, attn_rms_norm, &norm);
    double *input = scope_alloc(sizeof *input * width);
    for (int64_t row = 0; row < shape.at[0] * heads; row++) {
        const int64_t at[4] = {row / heads, row % heads};
        numbers_load(dtype, array_at(before(call, x), at), width, input);
        for (int c = 0; sum && c < width; c++) {
            const double want =
                input[c] + number_load(dtype, array_at(before(call, sum), at) + c * size);
            expect_rounded(sum, array_at(sum, at) + c * size, want, 1e-7 * fabs(want));
            input[c] = setup->flags & ATTN_RMS_NORM_F32_SUM
                           ? want
                           : number_load(dtype, array_at(sum, at) + c * size);
        }
        expect_row(setup, input, weight, out, array_at(out, at));
    }
}

START_TEST(norms) {
    /* A lane, part of a warp, a block, and more than a block holds in registers. */
    static const int widths[] = {1, 8, 63, 128, 576, 4096, 9000};
    if (!form_is_possible(_i))
        return;
    for (int type = 0; type < FLOAT_TYPES; type++) {
        for (int i = 0; i < 2 * COUNT(widths); i++) {
            const int width = widths[i / 2];
            const int mix = type + i / 2;
            check_norm(_i,
                       &(struct setup){float_types[type],
                                       width < 1000 && mix % 2 ? AXES(5, 7, width) : AXES(3, width),
                                       .residual = i % 2, .in_place = mix % 3 == 0,
                                       .flags = mix % 4 == 1 ? ATTN_RMS_NORM_ONE_PLUS_WEIGHT : 0,
                                       .epsilon = mix % 3 == 1 ? 1e-3F : 0});
        }
    }
}

START_TEST(sums_in_f32_and_no_epsilon) {
    static const int widths[] = {63, 4096, 9000};
    for (int type = 0; type < FLOAT_TYPES; type++) {
        const struct axes shape = AXES(3, widths[_i]);
        check_norm(FORM_PACKED, &(struct setup){float_types[type], shape, .residual = true,
                                                .in_place = true, .flags = ATTN_RMS_NORM_F32_SUM});
        check_norm(FORM_PACKED, &(struct setup){float_types[type], shape,
                                                .flags = ATTN_RMS_NORM_LITERAL_EPSILON});
    }
}

/* `row` counts tokens and then heads. */
static void expect_gated_row(uint32_t flags, const struct array *x, const struct array *gate,
                             const struct array *weight, const struct array *out, int row) {
    const int heads = (int)x->shape.at[1];
    const int width = (int)x->shape.at[2];
    const int t = row / heads;
    const int h = row % heads;
    double *gated = scope_alloc(sizeof *gated * width);
    double squares = 0;
    for (int c = 0; c < width; c++) {
        const double z = GET(gate, t, h, c);
        gated[c] = GET(x, t, h, c) * (flags & ATTN_RMS_NORM_GATE_SIGMOID ? 1 : z) / (1 + exp(-z));
        const double normed = flags & ATTN_RMS_NORM_GATE_FIRST ? gated[c] : GET(x, t, h, c);
        squares += normed * normed;
    }
    for (int c = 0; c < width; c++) {
        const double factor = weight->shape.rank == 2 ? GET(weight, h, c) : GET(weight, c);
        const double want = gated[c] / sqrt(squares / width + 1e-6) * factor;
        expect_rounded(out, AT(out, t, h, c), want, 2e-6 * fabs(want));
    }
}

START_TEST(gated_norms) {
    static const int widths[] = {128, 63, 1024, 9000};
    if (!form_is_possible(_i))
        return;
    for (int i = 0; i < FLOAT_TYPES * 2 * COUNT(widths); i++) {
        const attn_dtype dtype = float_types[i % FLOAT_TYPES];
        const int width = widths[i / (2 * FLOAT_TYPES)];
        const uint32_t flags =
            (i % 2 ? ATTN_RMS_NORM_GATE_FIRST : 0) | (i % 5 < 2 ? ATTN_RMS_NORM_GATE_SIGMOID : 0);
        set_subject("%s width=%d flags=%u", attn_dtype_name(dtype), width, flags);
        struct call *call = call_new(_i);
        const struct array *x = operand(call, "x", i % 7 == 0, dtype, AXES(2, 3, width));
        const struct array *gate = operand(call, "gate", i % 7 == 1, dtype, x->shape);
        const struct array *weight =
            operand(call, "weight", INPUT, dtype, i % 4 < 2 ? AXES(3, width) : AXES(width));
        const struct array *outs[] = {x, gate, operand(call, "out", OUTPUT, dtype, x->shape)};
        const struct array *out = outs[MIN(i % 7, 2)];
        const attn_rms_norm_args norm = {sizeof norm,        flags,
                                         x->tensor,          weight->tensor,
                                         .out = out->tensor, .gate = gate->tensor};
        RUN(call, attn_rms_norm, &norm);
        for (int row = 0; row < 2 * 3; row++)
            expect_gated_row(flags, before(call, x), before(call, gate), weight, out, row);
    }
}

START_TEST(a_row_does_not_depend_on_the_others) {
    const int width = _i ? 4096 : 128;
    struct call *call = call_new(FORM_PACKED);
    const struct array *x = operand(call, "x", INPUT, ATTN_F32, AXES(70, width));
    const struct array *all = operand(call, "all", OUTPUT, ATTN_F32, x->shape);
    const struct array *one = operand(call, "one", OUTPUT, ATTN_F32, AXES(1, width));
    attn_rms_norm_args norm = {sizeof norm, .x = x->tensor, .out = all->tensor,
                               .weight =
                                   operand(call, "weight", INPUT, ATTN_F32, AXES(width))->tensor};
    RUN(call, attn_rms_norm, &norm);
    norm.x =
        array_view(x->buffer, 69 * array_row_bytes(x), ATTN_F32, one->shape, x->strides).tensor;
    norm.out = one->tensor;
    RUN(call, attn_rms_norm, &norm);
    EXPECT(memcmp(AT(all, 69), AT(one, 0), array_row_bytes(x)) == 0, "the bits differ");
}

START_TEST(nothing_to_norm) {
    check_norm(FORM_PACKED, &(struct setup){ATTN_F16, AXES(0, 64), .residual = true});
    check_norm(FORM_PACKED, &(struct setup){ATTN_F16, AXES(2, 0, 64)});
    check_norm(FORM_PACKED, &(struct setup){ATTN_F16, AXES(2, 0)});
}

START_TEST(bad_norms) {
    attn_rms_norm_args norm = {sizeof norm,
                               0,
                               TENSOR(ATTN_F16, 2, 8),
                               TENSOR(ATTN_F16, 8),
                               TENSOR(ATTN_F16, 2, 8),
                               TENSOR(ATTN_F16, 2, 8)};
    EXPECT_REFUSED("norm", attn_rms_norm, NULL);
    EXPECT_FIELD_REFUSED(norm, flags, 1U << 31, attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, reserved, 1, attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, epsilon, -1e-6F, attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, epsilon, NAN, attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, x, NULL, attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, x, TENSOR(ATTN_F16, 16), attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, x, TENSOR(ATTN_E4M3, 2, 8), attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, weight, TENSOR(ATTN_F32, 8), attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, weight, TENSOR(ATTN_F16, 9), attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, residual, TENSOR(ATTN_F16, 1, 8), attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, weight, TENSOR(ATTN_F16, 2, 8), attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, gate, TENSOR(ATTN_F16, 2, 8), attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, out, norm.residual, attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, out, STRIDED(ATTN_F16, AXES(2, 8), AXES(0, 1)), attn_rms_norm);
    norm.residual = NULL;
    norm.flags = ATTN_RMS_NORM_GATE_FIRST;
    EXPECT_FIELD_REFUSED(norm, gate, NULL, attn_rms_norm);
    EXPECT_FIELD_REFUSED(norm, gate, TENSOR(ATTN_F16, 2, 1), attn_rms_norm);
}

Suite *norm_suite(void) {
    Suite *suite = suite_create("norm");
    suite_add_forms(suite, norms);
    suite_add_forms(suite, gated_norms);
    suite_add(suite, sums_in_f32_and_no_epsilon, 3);
    suite_add(suite, a_row_does_not_depend_on_the_others, 2);
    suite_add(suite, nothing_to_norm, 1);
    suite_add(suite, bad_norms, 1);
    return suite;
}
