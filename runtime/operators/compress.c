/* attn_compress. */
#include "contract/ops/compress.h"

#include "operators/chunks.h"
#include "operators/operator.h"
#include "operators/state_batch.h"

/* ---- On the CPU ---- */

struct pass {
    const struct compress_params *params;
    bool offsets_are_bad;
};

static void pool_row(const void *data, int64_t row) {
    const struct pass *pass = data;
    const struct compress_params *params = pass->params;
    const struct compress_token token =
        compress_token_of(params, pass->offsets_are_bad, (int32_t)row);
    for (int32_t channel = 0; channel < params->dim.length; channel++)
        compress_pool(params, &token, channel);
}

static void keep_row(const void *data, int64_t row) {
    const struct pass *pass = data;
    const struct compress_params *params = pass->params;
    const struct compress_token token =
        compress_token_of(params, pass->offsets_are_bad, (int32_t)row);
    if (!compress_is_kept(params, &token))
        return;
    for (int32_t channel = 0; channel < params->width.length; channel++)
        compress_keep(params, &token, channel);
}

static void run_on_cpu(const attn_ctx *ctx, const void *data) {
    const struct compress_params *params = data;
    const struct pass pass = {params, compress_report_bad_offset(params)};
    /* On average a row has `width` channels of x and of the gate to read, in either pass. */
    const double row_ns = 2.0 * CONVERT_CHANNEL_NS * params->width.length;
    for_each_item(ctx, pool_row, &pass, params->x.tokens, row_ns);
    for_each_item(ctx, keep_row, &pass, params->x.tokens, row_ns);
}

/* ---- On a GPU ---- */

enum {
    KERNEL_POOL,
    KERNEL_KEEP
};

enum {
    /* Each block checks all the offsets, so there are not many. The number is prime, so that the
     * rows that end a group do not all fall to the same few. */
    MOST_BLOCKS = 4093
};

static struct op_launch launch_pass(int32_t kernel, int64_t items) {
    return launch_over(kernel, min64(items, (int64_t)MOST_BLOCKS * OPERATOR_THREADS));
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    (void)target;
    const struct compress_params *params = data;
    const int64_t rows = params->x.tokens;
    /* Offsets are checked even if there is no row. */
    launches[0] =
        launch_pass(KERNEL_POOL, max64(rows * params->dim.length, params->q_offsets.count));
    launches[1] = launch_pass(KERNEL_KEEP, rows * params->width.length);
}

const struct op compress_op = {
    .run_on_cpu = run_on_cpu,
    .plan_launches = plan_launches,
    .kernels =
        {
            [KERNEL_POOL] = {.name = "attn_compress_pool"},
            [KERNEL_KEEP] = {.name = "attn_compress_keep"},
        },
};

/* ---- Arguments ---- */

/* The groups that an entry spans. */
static int32_t groups_of(const attn_compress_args *given) {
    return given->flags & ATTN_COMPRESS_OVERLAP ? 2 : 1;
}

static attn_status view_inputs(const attn_ctx *ctx, const attn_compress_args *given,
                               struct compress_params *params, attn_error *error) {
    struct tensor_rule rule = {TENSOR_CHANNELS, FLOAT_DTYPES, 2, {ANY_EXTENT, ANY_EXTENT}};
    TRY(view_rows(ctx, "compression.x", given->x, &rule, &params->x, error));
    const int32_t width = (int32_t)given->x->desc.shape[1];
    if (params->x.tokens > ATTN_MAX_TOKENS || width == 0)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "compression.x: must have some channels, and at most ATTN_MAX_TOKENS rows");
    if (width % groups_of(given))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "compression.x: must have an even width with ATTN_COMPRESS_OVERLAP, not %d",
                    width);
    params->width = radix_of(width);
    params->dim = radix_of(width / groups_of(given));
    rule = rule_like(given->x, 0);
    TRY(view_rows(ctx, "compression.gate", given->gate, &rule, &params->gate, error));
    rule = (struct tensor_rule){
        TENSOR_CHANNELS | TENSOR_OPTIONAL, FLOAT_DTYPES, 2, {given->ratio, width}};
    return view_rows(ctx, "compression.bias", given->bias, &rule, &params->bias, error);
}

static attn_status view_state(const attn_ctx *ctx, const attn_compress_args *given,
                              struct compress_params *params, attn_error *error) {
    const struct tensor_rule rule = {TENSOR_CHANNELS | TENSOR_OUTPUT,
                                     DTYPE_BIT(ATTN_F32) | DTYPE_BIT(params->x.dtype),
                                     4,
                                     {ANY_EXTENT, ANY_EXTENT, 2, params->width.length}};
    TRY(view_strided(ctx, "compression.state", given->state, &rule, &params->state, error));
    const int64_t rows = given->state->desc.shape[1];
    const int64_t span = (int64_t)groups_of(given) * given->ratio;
    if (rows < span)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "compression.state: has %" PRId64 " rows in a slot, and an entry spans %" PRId64
                    " tokens",
                    rows, span);
    params->pool_slots = (int32_t)given->state->desc.shape[0];
    params->state_rows = radix_of((int32_t)rows);
    return ATTN_OK;
}

static attn_status view_requests(const attn_ctx *ctx, const attn_compress_args *given,
                                 struct compress_params *params, attn_error *error) {
    TRY(view_indices(ctx, "compression.kv_lens", given->kv_lens, ANY_EXTENT, 0, &params->kv_lens,
                     error));
    const int32_t requests = params->kv_lens.count;
    TRY(check_range("compression.kv_lens: shape[0]", requests, 0, ATTN_MAX_REQUESTS, error));
    TRY(view_indices(ctx, "compression.slots", given->slots, requests, 0, &params->slots, error));
    return view_offsets(ctx, "compression.q_offsets", given->q_offsets, requests, params->x.tokens,
                        &params->q_offsets, &params->q_len, error);
}

static attn_status view_results(const attn_ctx *ctx, const attn_compress_args *given,
                                struct compress_params *params, attn_error *error) {
    const int32_t tokens = params->x.tokens;
    const struct tensor_rule rule = {
        TENSOR_CHANNELS | TENSOR_OUTPUT, FLOAT_DTYPES, 2, {tokens, params->dim.length}};
    const uint32_t list = TENSOR_OPTIONAL | TENSOR_OUTPUT;
    TRY(view_rows(ctx, "compression.out", given->out, &rule, &params->out, error));
    TRY(view_indices(ctx, "compression.entries", given->entries, tokens, list, &params->entries,
                     error));
    return view_indices(ctx, "compression.positions", given->positions, tokens, list,
                        &params->positions, error);
}

attn_status attn_compress(attn_ctx *ctx, const attn_compress_args *compression, attn_stream stream,
                          attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    attn_compress_args given;
    TRY(STRUCT_READ("compression", compression, &given, error));
    TRY(check_flags("compression.flags", given.flags, ATTN_COMPRESS_OVERLAP, error));
    TRY(check_flags("compression.reserved", given.reserved, 0, error));
    TRY(check_range("compression.ratio", given.ratio, 1, ATTN_MAX_KV_LEN, error));

    struct compress_params params = {.fault = ctx->device_fault, .ratio = given.ratio};
    TRY(view_inputs(ctx, &given, &params, error));
    TRY(view_state(ctx, &given, &params, error));
    TRY(view_requests(ctx, &given, &params, error));
    TRY(view_results(ctx, &given, &params, error));
    const struct operand operands[] = {
        {"compression.out", given.out, OPERAND_WRITTEN},
        {"compression.entries", given.entries, OPERAND_WRITTEN},
        {"compression.positions", given.positions, OPERAND_WRITTEN},
        {"compression.state", given.state, OPERAND_WRITTEN},
        {"compression.q_offsets", given.q_offsets, 0},
        {"compression.kv_lens", given.kv_lens, 0},
        {"compression.slots", given.slots, 0},
        {"compression.x", given.x, 0},
        {"compression.gate", given.gate, 0},
        {"compression.bias", given.bias, 0},
    };
    TRY(check_overlaps(OPERANDS(operands), error));
    return operate(ctx, &compress_op, &params, stream, error);
}
