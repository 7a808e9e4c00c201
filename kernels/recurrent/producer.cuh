/* A producer warp: it loads a chunk and fills its stage, as stage.cuh describes. It needs no other
 * warp to do so, so several prepare their chunks at once, ahead of the serial work on the state. */
#pragma once

#include "ops/chunk.cuh"
#include "ptx/cp_async.cuh"
#include "recurrent/channel_decay.cuh"
#include "recurrent/numbers.cuh"

/* Any stronger decay, as a base-2 logarithm, is 0 in fp32 too. The limit keeps a chunk's running
 * sum small, so that differences of it stay accurate. */
constexpr float kStrongestDecay = -160.0F;

template <attn_dtype kType, bool kByChannel>
struct chunk_producer {
    const recur_params &params;
    const chunk_item &item;
    chunk_stage &stage;
    int32_t qk_head = divide(item.head, params.group.by);
    float rate = decay_rate(&params, item.head);

    /* `first` is among the request's tokens. */
    DEVICE void produce(int32_t first, int32_t tokens) const {
        const int32_t row = item.request.first_row + first;
        for_each_tile(row, [&](auto &tile, const char *from, int64_t stride, int32_t channels) {
            start_copy(tile, from, stride, tokens, channels);
        });
        copies_commit();
        const gates own = load_gates(row, tokens);
        warp_copies_wait<0>();

        chunk_products<kType> products;
        products.multiply(stage);
        const token_factors factors = {
            params.scale * qk_factor(&params, products.q_squares()),
            qk_factor(&params, products.k_squares()), own.beta,
            kByChannel ? 0.0F : lanes_scan<CHUNK_TOKENS>(limited(LOG2_E * own.log_decay))};
        if constexpr (kByChannel)
            channel_decay<kType>{params, stage, rate, tokens}.apply(products);
        store_factors(factors);
        store_triangles(products, factors);
        if (params.rule == ATTN_RULE_DELTA)
            store_solver();
    }

    /* Asks L2 for the chunk that probably comes to this warp next. */
    DEVICE void prefetch(int32_t first) const {
        const int32_t t = first + lane_index() / 2;
        if (t >= item.request.tokens)
            return;
        const int32_t row = item.request.first_row + t;
        const int offset = lane_index() % 2 * kCacheLineBytes;
        for_each_tile(row, [&](auto &, const char *from, int64_t, int32_t channels) {
            if (offset < 2 * channels)
                prefetch_line(from + offset);
        });
        const strided_view &gate = lane_index() % 2 && params.b.dtype ? params.b : params.a;
        prefetch_line(strided_at(&gate, row, item.head, 0));
    }

  private:
    /* Those of token lane % 16. */
    struct token_factors {
        float q, k, beta;
        float log2_decay; /* from the chunk's start; 0 with decays by channel */
    };

    static DEVICE float limited(float log2_decay) {
        return log2_decay < kStrongestDecay ? kStrongestDecay : log2_decay; /* NaN stays */
    }

    static DEVICE float of_token(float value, int token) {
        return __shfl_sync(kAllLanes, value, token);
    }

    /* Calls use(tile, the address of its part of `row`, the stride of rows, its channels). */
    template <class Use>
    DEVICE void for_each_tile(int32_t row, Use use) const {
        use(stage.q, token_at(&params.q, row, qk_head), params.q.token_stride, params.qk_dim);
        use(stage.k, token_at(&params.k, row, qk_head), params.k.token_stride, params.qk_dim);
        use(stage.v, token_at(&params.v, row, item.head) + 2 * item.first_row,
            params.v.token_stride, min(item.rows, params.v_dim - item.first_row));
        if constexpr (kByChannel)
            use(stage.late_k, strided_at(&params.a, row, item.head, 0), params.a.strides[0],
                params.qk_dim);
    }

    /* Other tokens and channels become zeros, so nothing of another request is ever multiplied. */
    static DEVICE void start_copy(token_tile<CHUNK_QK_DIM> &tile, const char *from, int64_t stride,
                                  int32_t tokens, int32_t channels) {
        const int channel = lane_index() % 16 * 8;
        const int first = lane_index() / 16;
        const int32_t wanted = channel < channels ? tokens - first : 0;
        from += first * stride + 2 * channel;
#pragma unroll
        for (int t = 0; t < CHUNK_TOKENS; t += 2, from += 2 * stride)
            copy_chunk(shared_address(&tile.at[first + t][channel]), from, t < wanted);
    }

    /* Gives those of token lane % 16, which past the chunk's end change nothing. With decays by
     * channel it gives only beta, and puts dt_bias in the stage. */
    DEVICE gates load_gates(int32_t row, int32_t tokens) const {
        const int t = lane_index() % CHUNK_TOKENS;
        const pending_number a =
            start_load(params.a, row + t, item.head, 0, !kByChannel && t < tokens);
        const pending_number b = start_load(params.b, row + t, item.head, 0, t < tokens);
        constexpr int kBiases = kByChannel ? CHUNK_QK_DIM / kWarp : 1;
        pending_number biases[kBiases];
#pragma unroll
        for (int i = 0; i < kBiases; i++) {
            const int channel = kByChannel ? i * kWarp + lane_index() : 0;
            biases[i] = start_load(params.dt_bias, item.head, channel, 0, channel < params.qk_dim);
        }
        if constexpr (kByChannel)
#pragma unroll
            for (int i = 0; i < kBiases; i++)
                stage.decays[i * kWarp + lane_index()] = biases[i].as(params.dt_bias.dtype);
        const float biased = a.as(params.a.dtype) + biases[0].as(params.dt_bias.dtype);
        const gates found = gates_of(&params, rate, biased, b.as(params.b.dtype));
        return t < tokens ? found : gates{0.0F, 0.0F};
    }

    DEVICE void store_factors(const token_factors &own) const {
        const float at_end = of_token(own.log2_decay, CHUNK_TOKENS - 1);
        const float from_start = approx_exp2(own.log2_decay);
        const int t = lane_index();
        if (t >= CHUNK_TOKENS)
            return;
        stage.recall_factors[t] = own.k * from_start;
        stage.out_factors[t] = own.q * from_start;
        stage.update_factors[t] = own.beta * own.k * approx_exp2(at_end - own.log2_decay);
        if (!kByChannel && t == CHUNK_TOKENS - 1)
            stage.decays[0] = from_start;
    }

    /* A and P. Of A, only the part below the diagonal has any meaning. */
    DEVICE void store_triangles(const chunk_products<kType> &products,
                                const token_factors &own) const {
        uint32_t scores[kTriangleBlocks];
#pragma unroll
        for (int block = 0; block < kTriangleBlocks; block++) {
            const int i = fragment_row() + (block == kEarly ? 0 : 8);
            const int first_j = fragment_column() + (block == kLate ? 8 : 0);
            const float q_i = of_token(own.q, i);
            const float k_i = of_token(own.k, i);
            const float decay_i = kByChannel ? 0.0F : of_token(own.log2_decay, i);
            float mix[2], score[2];
#pragma unroll
            for (int n = 0; n < 2; n++) {
                const int j = first_j + n;
                float factor = of_token(own.beta * own.k, j);
                if constexpr (!kByChannel)
                    factor *= approx_exp2(decay_i - of_token(own.log2_decay, j));
                mix[n] = products.with_keys[block][n] * k_i * factor;
                score[n] = j <= i ? products.with_keys[block][2 + n] * q_i * factor : 0.0F;
            }
            reinterpret_cast<float2 &>(stage.mix[i][first_j]) = {mix[0], mix[1]};
            scores[block] = pack_pair<kType>(score[0], score[1]);
        }
        stage.scores[lane_index()] = {scores[kEarly], 0, scores[kCross], scores[kLate]};
    }

    /* Forward substitution in fp32, with a lane for each column of the inverse. Leaving the
     * identity out lets the consumers add R itself in fp32, and round only its corrections. */
    DEVICE void store_solver() const {
        __syncwarp();
        const int j = lane_index();
        if (j >= CHUNK_TOKENS)
            return;
        float column[CHUNK_TOKENS];
#pragma unroll
        for (int i = 0; i < CHUNK_TOKENS; i++) {
            column[i] = i == j ? 1.0F : 0.0F;
#pragma unroll
            for (int m = 0; m < i; m++)
                column[i] -= stage.mix[i][m] * column[m];
        }
#pragma unroll
        for (int first = 0; first < CHUNK_TOKENS; first += 8)
            packed_chunk<kType>::of(kType, [&](int n) {
                return first + n == j ? 0.0F : column[first + n];
            }).store(reinterpret_cast<char *>(stage.solver.at[j]), kType, first);
    }
};
