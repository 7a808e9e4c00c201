/* attn_rms_norm. */
#include "contract/ops/rms_norm.h"

#include "contract/formats/element.h"
#include "operators/chunks.h"
#include "operators/operator.h"

static int64_t row_count(const struct norm_params *params) {
    return params->width ? (int64_t)params->x.tokens * params->heads.length : 0;
}

/* A channel of what is to be normed. `residual` and `gate` may be NULL. */
static float norm_input(const struct norm_params *params, const char *x, const char *residual,
                        const char *gate, int32_t channel) {
    const attn_dtype dtype = params->x.dtype;
    if (gate && params->gate_first)
        return norm_gated(params, float_load(x, dtype, channel), float_load(gate, dtype, channel));
    if (!residual)
        return float_load(x, dtype, channel);
    const float sum = float_load(x, dtype, channel) + float_load(residual, dtype, channel);
    return params->f32_sum ? sum : float_round(dtype, sum);
}

static void norm_row(const void *data, int64_t row) {
    const struct norm_params *params = data;
    const attn_dtype dtype = params->x.dtype;
    const struct coordinates at = coordinates_of((int32_t)row, params->heads);
    const char *x = token_at(&params->x, at.outer, at.inner);
    char *residual =
        params->residual.dtype ? token_at(&params->residual, at.outer, at.inner) : NULL;
    const char *gate = params->gate.dtype ? token_at(&params->gate, at.outer, at.inner) : NULL;
    const char *weight = token_at(&params->weight, 0, at.inner);
    double squares = 0; /* one long chain of fp32 sums would lose what the GPU's tree keeps */
    for (int32_t i = 0; i < params->width; i++) {
        const float input = norm_input(params, x, residual, gate, i);
        squares += input * input;
    }
    const float factor = norm_factor((float)squares, params->width, params->epsilon);
    char *out = token_at(&params->out, at.outer, at.inner);
    for (int32_t i = 0; i < params->width; i++) {
        const float input = norm_input(params, x, residual, gate, i);
        if (residual)
            float_store(residual, dtype, i, input);
        float result = norm_result(params, input, factor, float_load(weight, dtype, i));
        if (gate && !params->gate_first)
            result = norm_gated(params, result, float_load(gate, dtype, i));
        float_store(out, dtype, i, result);
    }
}

static void run_on_cpu(const attn_ctx *ctx, const void *data) {
    const struct norm_params *params = data;
    for_each_item(ctx, norm_row, params, row_count(params), CONVERT_CHANNEL_NS * params->width);
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    (void)target;
    const struct norm_params *params = data;
    const int32_t lanes = params->lanes.length;
    const int32_t rows = lanes > WARP_THREADS ? 1 : OPERATOR_THREADS / lanes;
    const int32_t kernel = params->kernel + (params->gate.dtype ? TYPED_KERNEL_COUNT : 0);
    launches[0] = launch_blocks(kernel, (row_count(params) + rows - 1) / rows, rows * lanes);
}

const struct op rms_norm_op = {
    .run_on_cpu = run_on_cpu,
    .plan_launches = plan_launches,
    .kernels = {TYPED_KERNEL_NAMES("attn_rms_norm"), TYPED_KERNEL_NAMES("attn_gated_norm")},
};

static void choose_kernel(struct norm_params *params) {
    params->kernel =
        typed_kernel(params->x.dtype,
                     row_address_bits(&params->x) | row_address_bits(&params->residual) |
                         row_address_bits(&params->gate) | row_address_bits(&params->out) |
                         row_address_bits(&params->weight),
                     params->width);
    const int32_t wanted =
        ceil_div(params->width, NORM_HELD_CHUNKS * chunk_channels(params->kernel));
    /* A second warp that is mostly idle costs more than reading a few chunks twice. */
    const int32_t warps = ceil_div(min32(wanted, NORM_MAX_THREADS), WARP_THREADS);
    params->lanes =
        radix_of(wanted < 3 * WARP_THREADS / 2 ? lanes_for(wanted) : warps * WARP_THREADS);
}

/* ---- Arguments ---- */

static attn_status view_tensors(const attn_ctx *ctx, const attn_rms_norm_args *given,
                                struct norm_params *params, attn_error *error) {
    TRY(view_rows_or_heads(ctx, "norm.x", given->x, &params->x, &params->heads, error));
    struct tensor_rule rule = rule_like(given->x, TENSOR_OUTPUT);
    params->width = rule.shape[rule.rank - 1];
    TRY(view_rows(ctx, "norm.out", given->out, &rule, &params->out, error));
    rule.flags |= TENSOR_OPTIONAL;
    TRY(view_rows(ctx, "norm.residual", given->residual, &rule, &params->residual, error));
    rule = rule_like(given->x, TENSOR_OPTIONAL);
    TRY(view_rows(ctx, "norm.gate", given->gate, &rule, &params->gate, error));

    rule = (struct tensor_rule){TENSOR_CHANNELS, rule.dtypes, 1, {params->width}};
    if (given->weight && given->weight->desc.rank == 2)
        rule = (struct tensor_rule){
            TENSOR_CHANNELS, rule.dtypes, 2, {params->heads.length, params->width}};
    TRY(view_rows(ctx, "norm.weight", given->weight, &rule, &params->weight, error));
    params->weight.head_stride = params->weight.token_stride; /* its rows are heads */
    return ATTN_OK;
}

static attn_status read_gating(const attn_rms_norm_args *given, struct norm_params *params,
                               attn_error *error) {
    params->gate_first = given->flags & ATTN_RMS_NORM_GATE_FIRST;
    params->gate_sigmoid = given->flags & ATTN_RMS_NORM_GATE_SIGMOID;
    if (!given->gate && (params->gate_first || params->gate_sigmoid))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "norm.gate: must not be NULL with an ATTN_RMS_NORM_GATE_* flag");
    if (given->gate && given->residual)
        return fail(error, ATTN_INVALID_ARGUMENT, "norm.gate: must be NULL with a residual");
    return ATTN_OK;
}

attn_status attn_rms_norm(attn_ctx *ctx, const attn_rms_norm_args *norm, attn_stream stream,
                          attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    attn_rms_norm_args given;
    TRY(STRUCT_READ("norm", norm, &given, error));
    TRY(check_flags("norm.flags", given.flags, 2 * ATTN_RMS_NORM_GATE_SIGMOID - 1, error));
    TRY(check_flags("norm.reserved", given.reserved, 0, error));

    struct norm_params params = {.weight_offset =
                                     given.flags & ATTN_RMS_NORM_ONE_PLUS_WEIGHT ? 1.0F : 0.0F,
                                 .f32_sum = given.residual && given.flags & ATTN_RMS_NORM_F32_SUM};
    TRY(resolve_positive("norm.epsilon", given.epsilon,
                         zero_means(1e-6F, given.flags, ATTN_RMS_NORM_LITERAL_EPSILON),
                         &params.epsilon, error));
    TRY(read_gating(&given, &params, error));
    TRY(view_tensors(ctx, &given, &params, error));
    const struct operand operands[] = {
        {"norm.out", given.out, OPERAND_WRITTEN | OPERAND_IN_PLACE},
        {"norm.residual", given.residual, OPERAND_WRITTEN | OPERAND_ALSO_IN_PLACE},
        {"norm.x", given.x, OPERAND_IN_PLACE | OPERAND_ALSO_IN_PLACE},
        {"norm.gate", given.gate, OPERAND_IN_PLACE},
        {"norm.weight", given.weight, 0},
    };
    TRY(check_overlaps(OPERANDS(operands), error));
    choose_kernel(&params);
    return operate(ctx, &rms_norm_op, &params, stream, error);
}
