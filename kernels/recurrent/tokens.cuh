/* The recurrence token by token, in fp32: decode, drafts, short appends, and whatever the chunk
 * kernel cannot take. A block holds some rows of one head's state in registers, so a request's
 * state is read once and written once. Each warp stages one token's inputs in shared memory, and
 * then all take those tokens in turn. */
#pragma once

#include "recurrent/batch.cuh"
#include "recurrent/state.cuh"
#include "recurrent/token_work.cuh"

/* kLanes lanes share four rows. A thread has four 4 x 4 squares of them, so it moves four cells at
 * a time whichever axis of the pool is innermost. */
template <int kLanes>
struct token_layout {
    static constexpr int kRows = 4;
    static constexpr int kColumns = 16;
    static constexpr int kRun = 4;
    static constexpr bool kRowsAreRun = true;

    static DEVICE int row(int i) {
        return i;
    }

    static DEVICE int column(int j) {
        return j / kRun * kRun * kLanes + j % kRun;
    }
};

template <int kDim>
struct token_block {
    static constexpr int kLanes = kDim / 16;
    static constexpr int kRows = TOKEN_BLOCK_CELLS / kDim;
    static constexpr int kWarps = TOKEN_THREADS / kWarp;
    using Layout = token_layout<kLanes>;

    struct alignas(VECTOR_BYTES) staged_token {
        float q[kDim], k[kDim]; /* normed, and q scaled */
        float decays[kDim];     /* less one */
        float decayed_k[kDim];
        float v[kRows];
        float beta, skip;
    };

    const recur_params &params;
    const token_work &work, &ahead;
    const state_request &request = work.request;
    const int32_t &head = work.head;
    const int32_t &first_row = work.first_row;

    /* By one warp. */
    DEVICE void stage(int32_t t, staged_token &token) const {
        constexpr int kEach = kDim / kWarp;
        const int32_t qk_head = divide(head, params.group.by);
        const int lane = read_lane_id();
        const attn_dtype dtype = params.q.dtype;
        const char *q_row = token_at(&params.q, t, qk_head);
        const char *k_row = token_at(&params.k, t, qk_head);
        const char *v_row = token_at(&params.v, t, head);
        pending_number q[kEach], k[kEach], a[kEach] = {}, bias[kEach] = {}, v[kRows / kWarp];
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            const int channel = i * kWarp + lane;
            q[i] = start_load(q_row, dtype, channel, channel < params.qk_dim);
            k[i] = start_load(k_row, dtype, channel, channel < params.qk_dim);
        }
#pragma unroll
        for (int i = 0; i < kRows / kWarp; i++) {
            const int32_t row = first_row + i * kWarp + lane;
            v[i] = start_load(v_row, dtype, row, row < params.v_dim);
        }
        const auto load_gate = [&](int i, bool wanted) {
            a[i] = start_load(params.a, t, head, i * kWarp + lane, wanted);
            bias[i] = start_load(params.dt_bias, head, i * kWarp + lane, 0, wanted);
        };
        load_gate(0, !params.by_channel || lane < params.qk_dim);
        if (params.by_channel)
#pragma unroll
            for (int i = 1; i < kEach; i++)
                load_gate(i, i * kWarp + lane < params.qk_dim);
        const pending_number b = start_load(params.b, t, head, 0, true);
        const pending_number skip = start_load(params.skip, head, 0, 0, true);
        const float rate = expf(start_load(params.a_log, head, 0, 0, true).as(params.a_log.dtype));

        float q_squares = 0, k_squares = 0;
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            q_squares += q[i].as(dtype) * q[i].as(dtype);
            k_squares += k[i].as(dtype) * k[i].as(dtype);
        }
        const float q_factor = params.scale * qk_factor(&params, lanes_sum(q_squares));
        const float k_factor = qk_factor(&params, lanes_sum(k_squares));
        const auto biased = [&](int i) {
            return a[i].as(params.a.dtype) + bias[i].as(params.dt_bias.dtype);
        };
        const gates first = gates_of(&params, rate, biased(0), b.as(params.b.dtype));
        if (lane == 0) {
            token.beta = first.beta;
            token.skip = skip.as(params.skip.dtype);
        }
        float decays[kEach];
#pragma unroll
        for (int i = 0; i < kEach; i++)
            decays[i] = expm1f(first.log_decay);
        if (params.by_channel)
#pragma unroll
            for (int i = 1; i < kEach; i++)
                decays[i] = expm1f(log_decay(&params, params.decay, rate, biased(i)));
#pragma unroll
        for (int i = 0; i < kEach; i++) {
            const int channel = i * kWarp + lane;
            const float key = k[i].as(dtype) * k_factor;
            token.q[channel] = q[i].as(dtype) * q_factor;
            token.k[channel] = key;
            token.decays[channel] = decays[i];
            token.decayed_k[channel] = key + key * decays[i];
        }
#pragma unroll
        for (int i = 0; i < kRows / kWarp; i++)
            token.v[i * kWarp + lane] = v[i].as(dtype);
    }

    /* By the block: a token for each warp. `first` is among the request's tokens. */
    DEVICE void stage_from(int32_t first, staged_token (&staged)[kWarps]) const {
        const int warp = read_thread_id() / kWarp;
        if (first + warp < request.tokens)
            stage(request.first_row + first + warp, staged[warp]);
        __syncthreads();
    }

    static DEVICE packed_chunk<ATTN_F32> four_at(const float *from) {
        packed_chunk<ATTN_F32> four;
        four.load(reinterpret_cast<const char *>(from), ATTN_F32, 0);
        return four;
    }

    /* S k, as if S had already decayed. */
    static DEVICE void recall(const staged_token &token, const state_cells<Layout> &state,
                              float (&sums)[Layout::kRows]) {
#pragma unroll
        for (int j = 0; j < Layout::kColumns; j += 4) {
            const auto k = four_at(token.decayed_k + state.first_column + Layout::column(j));
#pragma unroll
            for (int n = 0; n < 4 * Layout::kRows; n++)
                sums[n % 4] += state.at[n % 4][j + n / 4] * k[n / 4];
        }
#pragma unroll
        for (int i = 0; i < Layout::kRows; i++)
            sums[i] = lanes_sum<kLanes>(sums[i]);
    }

    /* Decays the state, adds the token to it, and stores the token's output. */
    DEVICE void take(int32_t t, const staged_token &token, state_cells<Layout> &state) const {
        float u[Layout::kRows] = {};
        if (params.rule == ATTN_RULE_DELTA)
            recall(token, state, u);
        const auto v = four_at(token.v + state.first_row - first_row);
#pragma unroll
        for (int i = 0; i < Layout::kRows; i++)
            u[i] = token.beta * (v[i] - u[i]);
        float out[Layout::kRows] = {};
#pragma unroll
        for (int j = 0; j < Layout::kColumns; j += 4) {
            const int column = state.first_column + Layout::column(j);
            const auto decays = four_at(token.decays + column);
            const auto k = four_at(token.k + column);
            const auto q = four_at(token.q + column);
#pragma unroll
            for (int n = 0; n < 4 * Layout::kRows; n++) {
                float &cell = state.at[n % 4][j + n / 4];
                cell = updated_cell(cell, decays[n / 4], u[n % 4], k[n / 4]);
                out[n % 4] += cell * q[n / 4];
            }
        }
        const int own = state.first_column / Layout::kRun; /* the row that this lane stores */
        float result = 0;
#pragma unroll
        for (int i = 0; i < Layout::kRows; i++) {
            const float sum = lanes_sum<kLanes>(out[i]) + token.skip * v[i];
            result = i == own ? sum : result;
        }
        if (own < Layout::kRows && state.first_row + own < params.v_dim)
            float_store(token_at(&params.out, t, head), params.out.dtype, state.first_row + own,
                        result);
    }

    /* It is called again after tokens are staged, which frees these registers meanwhile. */
    DEVICE void place(state_cells<Layout> &state) const {
        const uint32_t thread = read_thread_id();
        state.head = head;
        state.first_row = first_row + thread / kLanes * Layout::kRows;
        state.first_column = thread % kLanes * Layout::kRun;
    }

    DEVICE void run() const {
        __shared__ staged_token staged[kWarps];
        state_cells<Layout> state;
        place(state);
        state_write write = write_from(&params.batch, &request, 0);
        state.start_loading(params, request.read_slot);
        if (read_thread_id() / kWarp == kWarps - 1)
            ahead.template prefetch<kRows>(params);
        stage_from(0, staged);
        state.finish_loading(params);
#pragma unroll 1
        for (int32_t t = 0; t < request.tokens; t++) {
            if (t > 0 && t % kWarps == 0) {
                __syncthreads();
                stage_from(t, staged);
            }
            place(state);
            take(request.first_row + t, staged[t % kWarps], state);
#pragma unroll 1
            for (; write.after == t + 1;
                 write = write_from(&params.batch, &request, write.column + 1))
                state.store(params, write.slot);
        }
    }

    DEVICE void fill() const {
        const int32_t row = first_row + read_thread_id();
        if (row >= first_row + kRows || row >= params.v_dim)
            return;
#pragma unroll 1
        for (int32_t t = 0; t < request.tokens; t++)
            float_store(token_at(&params.out, request.first_row + t, head), params.out.dtype, row,
                        filler_of(request.is_spoiled));
    }
};

template <int kDim>
DEVICE void recur_by_tokens(const recur_params &params) {
    using Block = token_block<kDim>;
    /* Prefetching for more than one block an SM gains less. */
    if (kHasPdl && threadIdx.x == 2 * kWarp && blockIdx.x < params.workers)
        token_work::prefetch_likely_state(params);
    wait_for_prior_kernel();
    release_next_kernel();
    if (!check_offsets_or_void(params.batch, params.out, params.heads.length, params.v_dim))
        return;
    /* These are in shared memory because the state leaves no registers for them. A spill would be
     * evicted from L1 by the state, and each use of it would then wait for L2. */
    __shared__ token_work works[2]; /* the block's own, and what it prefetches for */
    const Block block = {params, works[0], works[1]};
#pragma unroll 1
    for (int32_t first = 0; first < params.batch.requests; first += params.requests_at_once) {
        __syncthreads();
        const uint32_t thread = read_thread_id();
        if (thread == 0 || thread == kWarp)
            works[thread / kWarp].find<Block::kRows>(
                params, blockIdx.x + (thread ? params.blocks_ahead : 0), first);
        __syncthreads();
        if (!block.request.is_live)
            block.fill();
        else if (block.work.goes_by_tokens(params))
            block.run();
    }
}
