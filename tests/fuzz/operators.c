/* The operators that need no cache. */
#include "programs.h"

static void choose_angles(attn_rope_args *rotation, int32_t width, int32_t positions) {
    if (one_in(3))
        rotation->frequencies = ROWS(ATTN_F32, width / 2);
    else if (one_in(2))
        rotation->table = ROWS(float_dtype(), positions, width);
    const bool computed = !rotation->frequencies && !rotation->table;
    const bool ramped = computed && one_in(2);
    rotation->width = number(computed || one_in(2) ? width : 0);
    rotation->theta = real(computed && one_in(2) ? 5e5F : 0);
    rotation->factor = real(computed && one_in(2) ? 8 : 0);
    rotation->original_length = number(ramped ? 64 : 0);
    rotation->low_turns = real(ramped && one_in(2) ? 2 : 0);
    rotation->high_turns = real(ramped && one_in(2) ? 9 : 0);
}

static void choose_positions(attn_rope_args *rotation, int32_t pairs, int32_t tokens,
                             int32_t positions) {
    const int64_t *values = scattered(-1, positions - 1);
    if (!one_in(3)) {
        rotation->positions = LIST(values, tokens);
        return;
    }
    const int32_t axes = between(1, 4);
    for (int32_t axis = 0; axis < axes; axis++) {
        const int32_t section = axis == axes - 1 ? pairs : between(0, pairs);
        rotation->sections[axis] = number(section);
        pairs -= section;
    }
    rotation->flags |= one_in(2) ? ATTN_ROPE_SECTIONS_INTERLEAVED : 0;
    rotation->positions = LIST(values, axes, tokens);
}

void choose_norm(attn_rope_args *rotation, uint32_t flag, const attn_tensor **weight, int32_t dim) {
    if (!one_in(3))
        return;
    const bool weighted = weight && one_in(2);
    if (weighted)
        *weight = ROWS(float_dtype(), dim);
    rotation->flags |= !weighted || one_in(2) ? flag : 0;
    rotation->flags |= weighted && one_in(2) ? ATTN_ROPE_ONE_PLUS_WEIGHT : 0;
    rotation->epsilon = real(one_in(2) ? 1e-5F : 0);
}

/* It turns q, and has no k. */
attn_rope_args rotation_of(attn_dtype dtype, int32_t tokens, int32_t dim) {
    const int32_t heads = extent(4);
    const int32_t positions = extent(30);
    const int32_t pairs = between(1, dim / 2);
    attn_rope_args rotation = {.flags = number(PICK(0, ATTN_ROPE_INTERLEAVED, ATTN_ROPE_TRAILING,
                                                    ATTN_ROPE_INTERLEAVED | ATTN_ROPE_TRAILING)),
                               .reserved = number(0)};
    choose_angles(&rotation, 2 * pairs, positions);
    choose_positions(&rotation, pairs, tokens, positions);
    choose_norm(&rotation, ATTN_ROPE_NORM_Q, &rotation.q_weight, dim);
    rotation.q = twist() ? NULL : ROWS(dtype, tokens, heads, dim);
    rotation.q_out = one_in(2) ? ROWS(dtype, tokens, heads, dim) : NULL;
    return rotation;
}

void rotate(attn_ctx *ctx) {
    const attn_dtype dtype = float_dtype();
    const int32_t tokens = extent(9);
    const int32_t heads = extent(3);
    const int32_t dim = number(PICK(2, 7, 16, 40, 64, ATTN_MAX_HEAD_DIM));
    attn_rope_args rotation = rotation_of(dtype, tokens, dim);
    if (one_in(2)) {
        rotation.k = ROWS(dtype, tokens, heads, dim);
        rotation.k_out = one_in(2) ? ROWS(dtype, tokens, heads, dim) : NULL;
        choose_norm(&rotation, ATTN_ROPE_NORM_K, &rotation.k_weight, dim);
    }
    RUN(attn_rope(ctx, COPY(rotation), some_stream(), outcome()));
}

/* One state, or a stack of them. Says which. */
static bool choose_states(const int64_t shape[3], const attn_tensor **out,
                          const attn_tensor **lse) {
    const int64_t stack[] = {extent(5), shape[0], shape[1], shape[2]};
    const bool one = one_in(2);
    *out = tensor(KIND_ROWS, float_dtype(), 4 - one, stack + one);
    *lse = tensor(KIND_GRID, ATTN_F32, 3 - one, stack + one);
    return one;
}

void merge_states(attn_ctx *ctx) {
    const int64_t shape[] = {extent(6), number(between(1, 3)), number(between(1, 140))};
    attn_merge_args states = {.flags = number(one_in(2))};
    const bool in_place = choose_states(shape, &states.a, &states.a_lse) && one_in(2);
    if (one_in(2))
        choose_states(shape, &states.b, &states.b_lse);
    states.out = in_place ? states.a : tensor(KIND_ROWS, float_dtype(), 3, shape);
    if (one_in(2))
        states.lse = in_place ? states.a_lse : tensor(KIND_GRID, ATTN_F32, 2, shape);
    RUN(attn_merge(ctx, COPY(states), some_stream(), outcome()));
}

void advance_batch(attn_ctx *ctx) {
    const int64_t n = extent(40);
    attn_batch_advance_args advance = {.q_len = number(between(0, 4)), .flags = number(one_in(2))};
    advance.kv_lens = LIST(scattered(3, 50), n);
    advance.kv_limits = one_in(2) ? LIST(scattered(0, 60), n) : NULL;
    advance.rejected = one_in(2) ? LIST(scattered(0, 3), n) : NULL;
    advance.q_offsets = one_in(2) ? GRID(index_dtype(), n + 1) : NULL;
    RUN(attn_batch_advance(ctx, COPY(advance), some_stream(), outcome()));
}

void mask_pack(attn_ctx *ctx) {
    const int64_t cells = extent(200);
    const int64_t segments = one_in(3) ? 0 : extent(6);
    attn_mask_pack_args packing = {.flags = number(one_in(2)), .cells = GRID(ATTN_U8, cells)};
    if (segments) {
        packing.offsets = LIST(ascending(segments + 1, cells), segments + 1);
        packing.out_offsets = GRID(index_dtype(), segments + 1);
    }
    packing.out = ROWS(ATTN_U8, (cells + 7) / 8 + segments);
    RUN(attn_mask_pack(ctx, COPY(packing), some_stream(), outcome()));
}

void norm_rows(attn_ctx *ctx) {
    const attn_dtype dtype = float_dtype();
    const int64_t shape[] = {extent(4), extent(4), extent(130)};
    const bool flat = one_in(2);
    const bool gated = one_in(3);
    attn_rms_norm_args norm = {
        .flags = number(between(0, gated ? 31 : 7)), .epsilon = real(0), .reserved = number(0)};
    norm.x = tensor(KIND_ROWS, dtype, 3 - flat, shape + flat);
    norm.weight = !flat && one_in(3) ? ROWS(dtype, shape[1], shape[2]) : ROWS(dtype, shape[2]);
    norm.gate = gated ? tensor(KIND_ROWS, dtype, 3 - flat, shape + flat) : NULL;
    norm.residual = !gated && one_in(2) ? tensor(KIND_ROWS, dtype, 3 - flat, shape + flat) : NULL;
    norm.out = one_in(3) ? norm.x : tensor(KIND_ROWS, dtype, 3 - flat, shape + flat);
    RUN(attn_rms_norm(ctx, COPY(norm), some_stream(), outcome()));
}

void gate_rows(attn_ctx *ctx) {
    const attn_dtype dtype = float_dtype();
    const int64_t shape[] = {extent(4), extent(6), extent(130)};
    const int64_t gate_shape[] = {shape[0], shape[1], one_in(4) ? 1 : shape[2]};
    const bool flat = one_in(2);
    attn_gate_args gating = {.activation = number(between(0, ATTN_ACTIVATION_SIGMOID))};
    gating.gate = tensor(KIND_ROWS, dtype, 3 - flat, gate_shape + flat);
    gating.up = tensor(KIND_ROWS, dtype, 3 - flat, shape + flat);
    gating.out = one_in(3) ? gating.up : tensor(KIND_ROWS, dtype, 3 - flat, shape + flat);
    RUN(attn_gate(ctx, COPY(gating), some_stream(), outcome()));
}

void gather_rows(attn_ctx *ctx) {
    const attn_dtype dtype = (attn_dtype)between(ATTN_F32, LAST_DTYPE);
    const int32_t entries = extent(9);
    const int32_t rows = extent(9);
    const int32_t width = extent(70);
    attn_gather_args gather = {.reserved = number(0), .table = ROWS(dtype, entries, width)};
    gather.ids = LIST(scattered(-1, entries - 1), rows);
    gather.out = ROWS(dtype, rows, width);
    RUN(attn_gather(ctx, COPY(gather), some_stream(), outcome()));
}

void multiply_segments(attn_ctx *ctx) {
    const attn_dtype dtype = float_dtype();
    const int32_t multiple = (int32_t)PICK(1, 8);
    const int32_t rows = extent(40);
    const int64_t inputs = (int64_t)extent(40) * multiple;
    const int64_t outputs = (int64_t)extent(40 / multiple) * multiple;
    const int32_t adapters = extent(4);
    const bool by_row = one_in(3);
    const int64_t segments = by_row ? rows : extent(5);
    attn_segment_matmul_args matmul = {
        .flags = number(between(0, 3)), .scale = real(0), .reserved = number(0)};
    matmul.x = ROWS(dtype, rows, inputs);
    matmul.weights = ROWS(dtype, adapters, inputs, outputs);
    if (one_in(2))
        matmul.weights = transposed(ROWS(dtype, adapters, outputs, inputs));
    matmul.offsets = by_row ? NULL : LIST(ascending(segments + 1, rows), segments + 1);
    if (segments > adapters || one_in(2))
        matmul.adapters = LIST(scattered(-1, adapters - 1), segments);
    matmul.out = ROWS(dtype, rows, outputs);
    RUN(attn_segment_matmul(ctx, COPY(matmul), some_stream(), outcome()));
}

static attn_tensor *counters(int64_t requests) {
    return LIST(scattered(INT32_MIN, INT32_MAX), one_in(2) ? 1 : requests);
}

/* A setting comes by value, or for each request, or not at all. */
static void choose_fraction(int64_t requests, float *value, const attn_tensor **list) {
    *list = one_in(3) ? FRACTIONS(requests) : NULL;
    *value = real(*list || one_in(3) ? 0 : (float)between(0, 8) / 8);
}

void sample_tokens(attn_ctx *ctx) {
    const int32_t rows = extent(4);
    const int32_t vocabulary = number(between(1, one_in(8) ? 5000 : 200));
    const bool listed = one_in(2);
    const int64_t n = listed ? extent(4) : rows;
    attn_sample_args sampling = {.flags = number(between(0, 7))};
    sampling.logits = GRID(float_dtype(), rows, vocabulary);
    sampling.rows = listed ? LIST(scattered(-1, rows - 1), n) : NULL;
    sampling.seeds = counters(n);
    sampling.offsets = one_in(2) ? counters(n) : NULL;
    choose_fraction(n, &sampling.temperature, &sampling.temperatures);
    choose_fraction(n, &sampling.top_p, &sampling.top_ps);
    choose_fraction(n, &sampling.min_p, &sampling.min_ps);
    sampling.top_ks = one_in(3) ? LIST(scattered(0, 50), n) : NULL;
    sampling.top_k = number(sampling.top_ks ? 0 : between(0, 50));
    sampling.probabilities = one_in(2) ? GRID(ATTN_F32, n, vocabulary) : NULL;
    sampling.tokens = sampling.probabilities && one_in(2) ? NULL : GRID(index_dtype(), n);
    RUN(attn_sample(ctx, COPY(sampling), some_stream(), outcome()));
}

void chain_verify(attn_ctx *ctx) {
    const int64_t n = extent(4);
    const int64_t steps = extent(4);
    const int64_t vocabulary = number(between(1, 200));
    attn_chain_verify_args chain = {.reserved = number(0)};
    chain.draft_tokens = LIST(scattered(-1, vocabulary - 1), n, steps);
    chain.draft_probabilities = one_in(2) ? FRACTIONS(n, steps, vocabulary) : NULL;
    chain.target_probabilities = FRACTIONS(n, steps + 1, vocabulary);
    chain.seeds = counters(n);
    chain.offsets = one_in(2) ? counters(n) : NULL;
    chain.tokens = GRID(index_dtype(), n, steps + 1);
    chain.rejected = one_in(2) ? GRID(index_dtype(), n) : NULL;
    chain.passed = one_in(2) ? GRID(index_dtype(), n) : NULL;
    RUN(attn_chain_verify(ctx, COPY(chain), some_stream(), outcome()));
}
