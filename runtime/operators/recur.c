/* attn_recur and attn_recur_query: the choice of kernels, and their launches.
 *
 * A request's own length chooses its kernel, and no kernel's bits depend on how a state's rows are
 * shared out. So every call is batch-invariant, with or without the flag. */
#include "operators/recur.h"

#include <stdio.h>

#include "core/architecture.h"
#include "core/choice.h"
#include "core/config.h"
#include "operators/operator.h"

enum recur_kernel {
    TOKENS_64,
    TOKENS_128,
    TOKENS_256,
    CHUNKS_F16,
    CHUNKS_BF16,
    CHANNEL_CHUNKS_F16,
    CHANNEL_CHUNKS_BF16,
    WGMMA_CHUNKS_F16,
    WGMMA_CHUNKS_BF16,
    WGMMA_CHANNEL_CHUNKS_F16,
    WGMMA_CHANNEL_CHUNKS_BF16
};

enum {
    /* How far ahead the token kernel prefetches, for each SM. On an H100, twice this is slower than
     * no prefetching. */
    PREFETCH_BYTES = 40960,
    MOST_PREFETCH_BLOCKS = 4,
    MOST_TOKEN_BLOCKS = 1 << 16, /* since each checks all the offsets */
    /* A block fills an SM. More waves even out long and short prompts, but a step that has no
     * prompt still pays for each, so a step gets one for each WAVE_ROWS of its rows. */
    MOST_CHUNK_WAVES = 4,
    WAVE_ROWS = 512
};

static enum recur_kernel token_kernel(int32_t qk_dim) {
    return TOKENS_64 + token_columns(qk_dim) / 128;
}

static enum recur_kernel chunk_kernel(attn_dtype dtype, bool by_channel, bool wgmma) {
    if (wgmma)
        return (by_channel ? WGMMA_CHANNEL_CHUNKS_F16 : WGMMA_CHUNKS_F16) + (dtype == ATTN_BF16);
    return (by_channel ? CHANNEL_CHUNKS_F16 : CHUNKS_F16) + (dtype == ATTN_BF16);
}

/* Chunks are made of 16-bit data in whole vectors. */
static bool suits_chunks(const attn_target *target, const attn_recur_config *config) {
    const attn_dtype dtype = config->dtype;
    return target->arch != ATTN_ARCH_CPU &&
           (dtype == ATTN_F16 || (dtype == ATTN_BF16 && architecture_of(target->arch)->bf16_mma)) &&
           (!config->channel_a_dtype || config->channel_a_dtype == dtype) &&
           config->qk_dim <= CHUNK_QK_DIM && (config->qk_dim | config->v_dim) % 8 == 0;
}

/* ---- Launches ---- */

/* The most items that chunk_items can make of a batch. It spreads a head's rows over more blocks
 * only as far as there are SMs. */
static int64_t most_chunk_items(const struct recur_params *params, int32_t fewest_consumers) {
    const struct state_batch *batch = &params->batch;
    const int64_t heads =
        (int64_t)min32(batch->requests, batch->rows / (SHORT_TOKENS + 1)) * params->heads.length;
    const int64_t spread = heads * ceil_div(params->v_dim, fewest_consumers * CHUNK_WARP_ROWS);
    return max64(min64(spread, params->workers),
                 heads * ceil_div(params->v_dim, CHUNK_CONSUMERS * CHUNK_WARP_ROWS));
}

/* Whether a head may be spread over two blocks, which then share the work on its decays. */
static bool may_have_partners(const struct recur_params *params) {
    return params->by_channel &&
           ceil_div(params->v_dim, WGMMA_FEWEST_CONSUMERS * CHUNK_WARP_ROWS) == 2 &&
           2 * params->heads.length <= params->workers;
}

static struct op_launch chunk_launch(const attn_target *target, const struct recur_params *params,
                                     bool wgmma) {
    const struct state_batch *batch = &params->batch;
    const int64_t most_items =
        most_chunk_items(params, wgmma ? WGMMA_FEWEST_CONSUMERS : CHUNK_FEWEST_CONSUMERS);
    const int32_t waves = min32(MOST_CHUNK_WAVES, ceil_div(batch->rows, WAVE_ROWS));
    const int32_t stage_bytes = params->by_channel ? CHUNK_CHANNEL_STAGE_BYTES : CHUNK_STAGE_BYTES;
    const int32_t stages = min32(wgmma ? WGMMA_MOST_STAGES : CHUNK_MOST_STAGES,
                                 block_shared_bytes(target->arch) / stage_bytes);
    const int32_t warps = wgmma ? WGMMA_CHUNK_WARPS : CHUNK_CONSUMERS + stages;
    struct op_launch launch =
        launch_blocks(chunk_kernel(params->q.dtype, params->by_channel, wgmma),
                      min64(most_items, waves * target->workers), warps * WARP_THREADS);
    launch.shared_bytes = (uint32_t)(stages * stage_bytes);
    if (wgmma && may_have_partners(params)) {
        launch.cluster_blocks = 2;
        launch.blocks += launch.blocks % 2;
    }
    return launch;
}

/* The token kernel also fills the rows of every request that is not live, and of a void batch. */
static void plan(const attn_target *target, const struct recur_params *params, bool wgmma,
                 struct op_launch *launches) {
    const struct state_batch *batch = &params->batch;
    if (params->has_chunks && (batch->offsets.dtype || batch->q_len > SHORT_TOKENS))
        launches[0] = chunk_launch(target, params, wgmma);
    const int32_t blocks = params->requests_at_once * params->heads.length * params->parts.length;
    launches[1] = launch_blocks(token_kernel(params->qk_dim),
                                max32(blocks, batch->offsets.count > 0), TOKEN_THREADS);
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    plan(target, data, false, launches);
}

static void plan_sm90_launches(const attn_target *target, const void *data,
                               struct op_launch *launches) {
    plan(target, data, true, launches);
}

#define CHUNK_KERNELS(kernel, suffix, stage_bytes)                                                 \
    [kernel] = {"attn_recur_" suffix, CHUNK_MOST_STAGES * (stage_bytes), false},                   \
    [WGMMA_##kernel] = {"attn_recur_wgmma_" suffix, WGMMA_MOST_STAGES * (stage_bytes), true}

const struct op recur_op = {
    .run_on_cpu = recur_on_cpu,
    .plan_launches = plan_launches,
    .plan_sm90_launches = plan_sm90_launches,
    .kernels =
        {
            [TOKENS_64] = {.name = "attn_recur_tokens_d64"},
            [TOKENS_128] = {.name = "attn_recur_tokens_d128"},
            [TOKENS_256] = {.name = "attn_recur_tokens_d256"},
            CHUNK_KERNELS(CHUNKS_F16, "chunks_f16", CHUNK_STAGE_BYTES),
            CHUNK_KERNELS(CHUNKS_BF16, "chunks_bf16", CHUNK_STAGE_BYTES),
            CHUNK_KERNELS(CHANNEL_CHUNKS_F16, "channel_chunks_f16", CHUNK_CHANNEL_STAGE_BYTES),
            CHUNK_KERNELS(CHANNEL_CHUNKS_BF16, "channel_chunks_bf16", CHUNK_CHANNEL_STAGE_BYTES),
        },
};

/* ---- The calls ---- */

static bool has_runs(const struct strided_view *state, int32_t axis, int32_t extent) {
    const int64_t size = attn_dtype_size(state->dtype);
    uint64_t bits = (uintptr_t)state->base | (uint64_t)(extent * size);
    for (int32_t other = 0; other < 4; other++)
        bits |= other == axis ? 0 : (uint64_t)state->strides[other];
    return state->strides[axis] == size && bits % (uint64_t)(4 * size) == 0;
}

static bool rows_are_aligned(const struct recur_params *params) {
    const struct strided_view *a = &params->a;
    uint64_t bits = row_address_bits(&params->q) | row_address_bits(&params->k) |
                    row_address_bits(&params->v) | row_address_bits(&params->out);
    if (params->by_channel)
        bits |= (uintptr_t)a->base | (uint64_t)(a->strides[0] | a->strides[1]) |
                (a->strides[2] != attn_dtype_size(a->dtype));
    return bits % VECTOR_BYTES == 0;
}

/* The token kernel prefetches states whose heads each lie in one piece. */
static void choose_prefetch(struct recur_params *params) {
    const struct strided_view *state = &params->state;
    const int64_t size = attn_dtype_size(state->dtype);
    const int64_t head_bytes = size * params->v_dim * params->qk_dim;
    const int64_t part_bytes = head_bytes / params->parts.length;
    const bool is_packed =
        (params->state_order == STATE_RUNS_IN_ROWS && state->strides[2] == size * params->qk_dim) ||
        (params->state_order == STATE_RUNS_IN_COLUMNS && state->strides[3] == size * params->v_dim);
    const uint64_t bits =
        (uintptr_t)state->base | (uint64_t)(state->strides[0] | state->strides[1]);
    if (!is_packed || bits % VECTOR_BYTES != 0 || part_bytes < VECTOR_BYTES)
        return;
    params->part_bytes = (uint32_t)(part_bytes - part_bytes % VECTOR_BYTES);
    params->blocks_ahead = (int32_t)min64(params->workers * (int64_t)PREFETCH_BYTES / part_bytes,
                                          params->workers * (int64_t)MOST_PREFETCH_BLOCKS);
}

static void choose_kernels(const attn_target *target, struct recur_params *params) {
    const attn_recur_config config = {.qk_dim = params->qk_dim,
                                      .v_dim = params->v_dim,
                                      .dtype = params->q.dtype,
                                      .channel_a_dtype = params->by_channel ? params->a.dtype : 0};
    params->has_chunks = suits_chunks(target, &config) && rows_are_aligned(params);
    params->workers = target->workers;
    params->parts =
        radix_of(ceil_div(params->v_dim, TOKEN_BLOCK_CELLS / token_columns(params->qk_dim)));
    params->requests_at_once = min32(
        params->batch.requests, MOST_TOKEN_BLOCKS / (params->heads.length * params->parts.length));
    if (has_runs(&params->state, 3, params->qk_dim))
        params->state_order = STATE_RUNS_IN_ROWS;
    else if (has_runs(&params->state, 2, params->v_dim))
        params->state_order = STATE_RUNS_IN_COLUMNS;
    choose_prefetch(params);
}

attn_status attn_recur(attn_ctx *ctx, const attn_state_batch *batch,
                       const attn_recur_args *recurrence, attn_stream stream, attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    struct recur_params params;
    TRY(recur_read(ctx, batch, recurrence, &params, error));
    choose_kernels(&ctx->target, &params);
    return operate(ctx, &recur_op, &params, stream, error);
}

attn_status attn_recur_query(const attn_target *target, const attn_recur_config *config,
                             attn_support *support, attn_error *error) {
    attn_target device;
    attn_recur_config layer;
    TRY(target_read(target, &device, error));
    TRY(recur_config_read(config, &layer, error));
    TRY(check_target_is_built(&device, error));
    if (!support)
        return ATTN_OK;
    const bool by_chunks = suits_chunks(&device, &layer);
    const enum recur_kernel kernel =
        by_chunks ? chunk_kernel(layer.dtype, layer.channel_a_dtype, device.arch == ATTN_ARCH_SM90)
                  : token_kernel(layer.qk_dim);
    attn_support found = {.tier = by_chunks ? ATTN_TIER_TUNED : ATTN_TIER_PLAIN};
    snprintf(found.kernel, sizeof found.kernel, "%s",
             device.arch == ATTN_ARCH_CPU ? "attn_recur_cpu" : recur_op.kernels[kernel].name);
    return STRUCT_WRITE("support", support, &found, error);
}
