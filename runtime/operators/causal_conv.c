/* attn_causal_conv. */
#include "contract/ops/causal_conv.h"

#include <string.h>

#include "operators/chunks.h"
#include "operators/operator.h"
#include "operators/state_batch.h"

/* ---- On the CPU ---- */

enum {
    CPU_CHANNELS = 128 /* of one request, in each item */
};

/* Some channels of one request, as its tokens pass. */
struct window {
    int32_t first_channel;
    int32_t channels;
    float biases[CPU_CHANNELS];
    float weights[CPU_CHANNELS][CONV_TAPS];
    float inputs[CPU_CHANNELS][CONV_TAPS]; /* the latest is last */
};

/* Where a slot keeps inputs[][tap], for a tap after the first. */
static char *history_at(const struct conv_params *params, int32_t slot, int32_t tap,
                        int32_t channel) {
    return strided_at(&params->state, slot, tap - params->first_tap - 1, channel);
}

static void open_window(const struct conv_params *params, int32_t slot, struct window *window) {
    const attn_dtype dtype = params->x.dtype;
    for (int32_t i = 0; i < window->channels; i++) {
        const int32_t channel = window->first_channel + i;
        if (params->bias.dtype)
            window->biases[i] = float_load(params->bias.base, dtype, channel);
        for (int32_t tap = params->first_tap; tap < CONV_TAPS; tap++) {
            window->weights[i][tap] =
                strided_load(&params->weight, channel, tap - params->first_tap, 0);
            if (slot != NO_SLOT && tap > params->first_tap)
                window->inputs[i][tap] =
                    float_load(history_at(params, slot, tap, channel), dtype, 0);
        }
    }
}

static void store_window(const struct conv_params *params, int32_t slot,
                         const struct window *window) {
    for (int32_t tap = params->first_tap + 1; tap < CONV_TAPS; tap++)
        for (int32_t i = 0; i < window->channels; i++)
            float_store(history_at(params, slot, tap, window->first_channel + i), params->x.dtype,
                        0, window->inputs[i][tap]);
}

static void convolve_token(const struct conv_params *params, int32_t row, struct window *window) {
    const attn_dtype dtype = params->x.dtype;
    for (int32_t i = 0; i < window->channels; i++) {
        const int32_t channel = window->first_channel + i;
        float *inputs = window->inputs[i];
        memmove(inputs, inputs + 1, sizeof(float[CONV_HISTORY]));
        inputs[CONV_HISTORY] = float_load(token_at(&params->x, row, 0), dtype, channel);
        float_store(
            token_at(&params->out, row, 0), dtype, channel,
            conv_result(params, params->first_tap, window->biases[i], window->weights[i], inputs));
    }
}

static void convolve_item(const void *data, int64_t item) {
    const struct conv_params *params = data;
    const struct state_batch *batch = &params->batch;
    const struct state_request request = state_request_of(batch, (int32_t)(item % batch->requests));
    struct window window = {.first_channel = (int32_t)(item / batch->requests) * CPU_CHANNELS};
    window.channels = min32(CPU_CHANNELS, params->channels - window.first_channel);
    if (!request.is_live) {
        for (int32_t t = 0; t < request.tokens; t++)
            for (int32_t i = 0; i < window.channels; i++)
                float_store(token_at(&params->out, request.first_row + t, 0), params->x.dtype,
                            window.first_channel + i, filler_of(request.is_spoiled));
        return;
    }
    open_window(params, request.read_slot, &window);
    struct state_write write = write_from(batch, &request, 0);
    for (int32_t t = 0; t < request.tokens; t++) {
        convolve_token(params, request.first_row + t, &window);
        for (; write.after == t + 1; write = write_from(batch, &request, write.column + 1))
            store_window(params, write.slot, &window);
    }
}

static void run_on_cpu(const attn_ctx *ctx, const void *data) {
    const struct conv_params *params = data;
    const struct state_batch *batch = &params->batch;
    if (!offsets_are_good(batch, &params->out, 1, params->channels) || batch->requests == 0)
        return;
    const double tokens = CONV_TAPS + (double)batch->rows / batch->requests;
    for_each_item(ctx, convolve_item, params,
                  (int64_t)batch->requests * ceil_div(params->channels, CPU_CHANNELS),
                  CONVERT_CHANNEL_NS * CPU_CHANNELS * tokens);
}

/* ---- On a GPU ---- */

enum {
    MOST_BLOCKS = 8192 /* of the second launch, since each checks all the offsets */
};

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    (void)target;
    const struct conv_params *params = data;
    const int64_t chunks = params->chunks.length;
    launches[0] = launch_over(params->kernel, conv_tiles(params) * chunks);
    /* Offsets are checked even if there is no request. */
    launches[1] = launch_over(TYPED_KERNEL_COUNT + params->kernel,
                              max64(params->batch.requests * chunks, params->batch.offsets.count));
    launches[1].blocks = (uint32_t)min64(launches[1].blocks, MOST_BLOCKS);
}

const struct op causal_conv_op = {
    .run_on_cpu = run_on_cpu,
    .plan_launches = plan_launches,
    .kernels = {TYPED_KERNEL_NAMES("attn_conv_rows"), TYPED_KERNEL_NAMES("attn_conv_requests")},
};

/* The address bits of `taps` values for each channel. Vectors can move them if the channels are
 * packed, or if each channel's taps are, with no gaps between channels. */
static uint64_t panel_bits(int64_t channel_stride, int64_t tap_stride, int32_t taps, int64_t size) {
    if (channel_stride == size)
        return (uint64_t)tap_stride;
    return tap_stride == size && channel_stride == taps * size ? 0 : 1;
}

static void choose_kernel(struct conv_params *params) {
    const struct strided_view *weight = &params->weight;
    const struct strided_view *state = &params->state;
    const int64_t size = attn_dtype_size(params->x.dtype);
    const uint64_t bits = row_address_bits(&params->x) | row_address_bits(&params->out) |
                          row_address_bits(&params->bias) | (uintptr_t)weight->base |
                          (uintptr_t)state->base | (uint64_t)state->strides[0] |
                          panel_bits(weight->strides[0], weight->strides[1], CONV_TAPS, size) |
                          panel_bits(state->strides[2], state->strides[1], CONV_HISTORY, size);
    params->kernel =
        params->first_tap ? KERNEL_ANY : typed_kernel(params->x.dtype, bits, params->channels);
    params->chunks = radix_of(params->channels / chunk_channels(params->kernel));
    /* A step of a few tokens for each request is not worth a second launch. */
    const bool is_short = !params->batch.offsets.dtype && params->batch.q_len <= CONV_TILE_TOKENS;
    params->leading_tokens = is_short ? CONV_TILE_TOKENS : CONV_HISTORY;
}

/* ---- Arguments ---- */

static attn_status view_tensors(const attn_ctx *ctx, const attn_causal_conv_args *given,
                                struct conv_params *params, attn_error *error) {
    struct tensor_rule rule = {TENSOR_CHANNELS, FLOAT_DTYPES, 2, {ANY_EXTENT, ANY_EXTENT}};
    TRY(view_rows(ctx, "convolution.x", given->x, &rule, &params->x, error));
    params->channels = (int32_t)given->x->desc.shape[1];
    if (params->x.tokens > ATTN_MAX_TOKENS || params->channels == 0)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "convolution.x: must have some channels, and at most ATTN_MAX_TOKENS rows");
    rule = rule_like(given->x, TENSOR_OUTPUT);
    TRY(view_rows(ctx, "convolution.out", given->out, &rule, &params->out, error));

    const uint32_t dtypes = rule.dtypes;
    rule = (struct tensor_rule){TENSOR_CHANNELS | TENSOR_OPTIONAL, dtypes, 1, {params->channels}};
    TRY(view_rows(ctx, "convolution.bias", given->bias, &rule, &params->bias, error));
    rule = (struct tensor_rule){0, dtypes, 2, {params->channels, ANY_EXTENT}};
    TRY(view_strided(ctx, "convolution.weight", given->weight, &rule, &params->weight, error));
    const int32_t width = (int32_t)given->weight->desc.shape[1];
    if (width < 2 || width > CONV_TAPS)
        return fail(error, width < 2 ? ATTN_INVALID_ARGUMENT : ATTN_UNSUPPORTED,
                    "convolution.weight: its width must be from 2 to %d, not %d", CONV_TAPS, width);
    params->first_tap = CONV_TAPS - width;
    rule =
        (struct tensor_rule){TENSOR_OUTPUT, dtypes, 3, {ANY_EXTENT, width - 1, params->channels}};
    return view_strided(ctx, "convolution.state", given->state, &rule, &params->state, error);
}

attn_status attn_causal_conv(attn_ctx *ctx, const attn_state_batch *batch,
                             const attn_causal_conv_args *convolution, attn_stream stream,
                             attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    attn_causal_conv_args given;
    TRY(STRUCT_READ("convolution", convolution, &given, error));
    TRY(check_flags("convolution.flags", given.flags, ATTN_CAUSAL_CONV_SILU, error));

    struct conv_params params = {.silu = given.flags & ATTN_CAUSAL_CONV_SILU};
    TRY(view_tensors(ctx, &given, &params, error));
    const struct operand operands[] = {
        {"convolution.out", given.out, OPERAND_WRITTEN},
        {"convolution.state", given.state, OPERAND_WRITTEN},
        {"convolution.x", given.x, 0},
        {"convolution.weight", given.weight, 0},
        {"convolution.bias", given.bias, 0},
    };
    TRY(check_overlaps(OPERANDS(operands), error));
    TRY(state_batch_read(ctx, batch, params.x.tokens, (int32_t)given.state->desc.shape[0],
                         OPERANDS(operands), &params.batch, error));
    choose_kernel(&params);
    return operate(ctx, &causal_conv_op, &params, stream, error);
}
