/* The recurrent layers. */
#include "programs.h"

/* Chooses the rows too. Requests may share the slots that they write, which garbles only states. */
static attn_state_batch some_state_batch(int32_t slots, int64_t *rows) {
    const int64_t n = extent(4);
    const int64_t shape[] = {n, number(between(1, 3))};
    const int32_t q_len = one_in(2) ? between(1, 20) : 0;
    attn_state_batch batch = {.flags = number(one_in(2))};
    *rows = q_len ? n * q_len : extent(40);
    batch.q_offsets = q_len ? NULL : LIST(ascending(n + 1, *rows), n + 1);
    batch.accepted = one_in(3) ? LIST(scattered(1, shape[1]), n) : NULL;
    int32_t rank = batch.accepted ? 2 : 1;
    batch.read_slots = integers(scattered(-1, slots - 1), index_dtype(), rank, shape);
    if (one_in(2))
        batch.has_state = one_in(2) ? GRID(ATTN_U8, n) : LIST(scattered(0, 1), n);
    if (one_in(2)) {
        rank = between(1, 2);
        batch.write_slots = integers(scattered(-1, slots - 1), index_dtype(), rank, shape);
    }
    if (one_in(3)) {
        const int32_t latest = between(1, 4);
        if (latest > 1)
            expect_faults();
        batch.write_after = integers(scattered(1, latest), index_dtype(), rank, shape);
    }
    return batch;
}

void convolve_causally(attn_ctx *ctx) {
    const attn_dtype dtype = float_dtype();
    const int32_t slots = extent(6);
    const int64_t channels = number(between(1, 20) * PICK(1, 8));
    const int64_t width = number(PICK(2, 3, 4, 4));
    int64_t rows = 0;
    attn_state_batch batch = some_state_batch(slots, &rows);
    attn_causal_conv_args convolution = {.flags = number(one_in(2))};
    convolution.x = ROWS(dtype, rows, channels);
    convolution.weight = GRID(dtype, channels, width);
    convolution.bias = one_in(2) ? ROWS(dtype, channels) : NULL;
    convolution.state = one_in(2) ? GRID(dtype, slots, width - 1, channels)
                                  : transposed(ROWS(dtype, slots, channels, width - 1));
    convolution.out = ROWS(dtype, rows, channels);
    RUN(attn_causal_conv(ctx, COPY(batch), COPY(convolution), some_stream(), outcome()));
}

/* `shape` is [rows, v_heads, qk_dim]. */
static void choose_gates(attn_recur_args *recurrence, attn_dtype dtype, const int64_t shape[3]) {
    const bool delta = !one_in(3);
    const attn_decay decay = delta ? (attn_decay)between(0, ATTN_DECAY_FACTOR) : 0;
    const int32_t rank = delta && one_in(2) ? 3 : 2;
    const uint32_t of_delta = ATTN_RECUR_NO_SIGMOID | ATTN_RECUR_DOUBLE_BETA;
    recurrence->flags =
        number(between(0, 2 * ATTN_RECUR_BATCH_INVARIANT - 1) & (delta ? ~0U : ~of_delta));
    recurrence->rule = number(delta ? ATTN_RULE_DELTA : ATTN_RULE_MAMBA2);
    recurrence->decay = number(decay);
    recurrence->a = one_in(2) ? tensor(KIND_ROWS, dtype, rank, shape)
                              : tensor(KIND_GRID, float_dtype(), rank, shape);
    recurrence->b = delta ? tensor(KIND_GRID, float_dtype(), 2, shape) : NULL;
    if (decay <= ATTN_DECAY_SIGMOID && one_in(2)) {
        recurrence->a_log = GRID(float_dtype(), shape[1]);
        recurrence->dt_bias = tensor(KIND_GRID, float_dtype(), rank - 1, shape + 1);
    }
    recurrence->lower_bound = real(decay == ATTN_DECAY_SIGMOID && one_in(2) ? -3 : 0);
    recurrence->dt_min = real(!delta && one_in(2) ? 0.01F : 0);
    recurrence->dt_max = real(!delta && one_in(2) ? 2 : 0);
}

void recur_on_states(attn_ctx *ctx) {
    const attn_dtype dtype = float_dtype();
    const int32_t slots = extent(4);
    const int64_t qk_heads = number(between(1, 2));
    const int64_t v_heads = qk_heads * between(1, 2);
    const int64_t qk_dim = number(one_in(8) ? PICK(128, 256) : PICK(1, 7, 8, 16));
    const int64_t v_dim = number(PICK(1, 5, 8, 40));
    int64_t rows = 0;
    attn_state_batch batch = some_state_batch(slots, &rows);
    attn_recur_args recurrence = {.scale = real(0)};
    choose_gates(&recurrence, dtype, (int64_t[]){rows, v_heads, qk_dim});
    recurrence.q = ROWS(dtype, rows, qk_heads, qk_dim);
    recurrence.k = ROWS(dtype, rows, qk_heads, qk_dim);
    recurrence.v = ROWS(dtype, rows, v_heads, v_dim);
    recurrence.skip = one_in(2) ? GRID(float_dtype(), v_heads) : NULL;
    recurrence.state = GRID(float_dtype(), slots, v_heads, v_dim, qk_dim);
    recurrence.out = ROWS(dtype, rows, v_heads, v_dim);
    RUN(attn_recur(ctx, COPY(batch), COPY(recurrence), some_stream(), outcome()));
}
