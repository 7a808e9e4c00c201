/* A producer warp: it loads a chunk and fills its stage, as stage.cuh describes. It needs no other
 * warp to do so, so several prepare their chunks at once, ahead of the serial work on the state. */
#pragma once

#include "ops/chunk.cuh"
#include "recurrent/channel_decay.cuh"
#include "recurrent/copies.cuh"
#include "recurrent/numbers.cuh"
#include "recurrent/ring.cuh"

/* Any stronger decay, as a base-2 logarithm, is 0 in fp32 too. The limit keeps a chunk's running
 * sum small, so that differences of it stay accurate. */
constexpr float kStrongestDecay = -160.0F;

template <class Kind>
struct chunk_producer {
    static constexpr attn_dtype kType = Kind::kType;
    static constexpr bool kByChannel = Kind::kByChannel;
    static constexpr int kBiases = kByChannel ? CHUNK_QK_DIM / kWarp : 1;

    const recur_params &params;
    const chunk_item &item;
    const chunk_ring<Kind> &ring;
    chunk_stage &stage = ring.stage();
    int32_t qk_head = divide(item.head, params.group.by);
    float rate = decay_rate(&params, item.head);
    uint32_t lane = read_lane_id();
    float biases[kBiases]; /* dt_bias: of the head, or of every 32nd channel from the lane's */

    DEVICE void load_biases() {
        pending_number loads[kBiases];
#pragma unroll
        for (int i = 0; i < kBiases; i++) {
            const int channel = kByChannel ? i * kWarp + lane : 0;
            loads[i] = start_load(params.dt_bias, item.head, channel, 0, channel < params.qk_dim);
        }
#pragma unroll
        for (int i = 0; i < kBiases; i++)
            biases[i] = loads[i].as(params.dt_bias.dtype);
    }

    /* `first` is among the request's tokens. */
    DEVICE void produce(int32_t first, int32_t tokens) {
        lane = read_lane_id(); /* what is derived from it would be kept from chunk to chunk */
        const int32_t row = item.request.first_row + first;
        const int t = lane % CHUNK_TOKENS;
        const pending_number a =
            start_load(params.a, row + t, item.head, 0, !kByChannel && t < tokens);
        const pending_number b = start_load(params.b, row + t, item.head, 0, t < tokens);
        for_each_tile(row, [&](auto &tile, int first_row, const chunk_rows &rows) {
            rows.start_loading(tile, first_row, tokens, lane);
        });
        copies_commit();
        if constexpr (kByChannel)
            stage_biases();
        warp_copies_wait<0>();

        const chunk_products<kType> products = multiply(tokens);
        if constexpr (kByChannel)
            lane = read_lane_id();
        const float biased = kByChannel ? 0.0F : a.as(params.a.dtype) + biases[0];
        const gates found = gates_of(&params, rate, biased, b.as(params.b.dtype));
        /* Past the chunk's end they change nothing. */
        const gates own = int(lane % CHUNK_TOKENS) < tokens ? found : gates{0.0F, 0.0F};
        const token_factors factors = {
            params.scale * qk_factor(&params, products.q_squares()),
            qk_factor(&params, products.k_squares()), own.beta,
            kByChannel ? 0.0F : lanes_scan<CHUNK_TOKENS>(limited(LOG2_E * own.log_decay))};
        store_factors(factors);
        store_triangles(products, factors);
        if (params.rule == ATTN_RULE_DELTA)
            store_solver();
    }

    /* Asks L2 for the chunk that probably comes to this warp next. */
    DEVICE void prefetch(int32_t first) const {
        const int32_t t = first + lane / 2;
        if (t >= item.request.tokens)
            return;
        const int32_t row = item.request.first_row + t;
        for_each_tile(row, [&](auto &, int, const chunk_rows &rows) { rows.prefetch_first(lane); });
        const strided_view &gate = lane % 2 && params.b.dtype ? params.b : params.a;
        prefetch_line(strided_at(&gate, row, item.head, 0));
    }

    /* That of the chunk last produced, which wgmma_consumer leaves in the stage. */
    DEVICE void store_output(int32_t first, int32_t tokens) const {
        own_channels(params.out, item.request.first_row + first)
            .store(stage.v, tokens, read_lane_id());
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

    /* A bit for each slab of the channels of q and k that this block prepares. */
    DEVICE uint32_t own_slabs() const {
        return Kind::kMayHavePartner && ring.has_partner ? 1U << cluster_rank() : 0b11;
    }

    /* Those of v or `out` that belong to the item's rows of the state. */
    DEVICE chunk_rows own_channels(const token_view &view, int32_t row) const {
        return {token_at(&view, row, item.head) + 2 * item.first_row, view.token_stride,
                min(item.rows, params.v_dim - item.first_row),
                item.rows > CHUNK_QK_DIM / kSlabs ? 0b11U : 0b01U};
    }

    /* Calls use(tile, first row of the tile, rows) for each tensor's rows from `row` on. */
    template <class Use>
    DEVICE void for_each_tile(int32_t row, Use use) const {
        const auto rows_of = [&](char *first, int64_t stride) {
            return chunk_rows{first, stride, params.qk_dim, own_slabs()};
        };
        use(stage.kq, kKeyRow, rows_of(token_at(&params.k, row, qk_head), params.k.token_stride));
        use(stage.kq, kQueryRow, rows_of(token_at(&params.q, row, qk_head), params.q.token_stride));
        if constexpr (kByChannel)
            use(stage.late_k, 0,
                rows_of(strided_at(&params.a, row, item.head, 0), params.a.strides[0]));
        use(stage.v, 0, own_channels(params.v, row));
    }

    DEVICE void stage_biases() const {
#pragma unroll
        for (int i = 0; i < kBiases; i++)
            if (own_slabs() >> (i * kSlabs / kBiases) & 1)
                stage.decays[i * kWarp + lane] = biases[i];
    }

    /* With decays by channel, each slab has sums of its own, so that the bits are the same whether
     * one block makes both or not. */
    DEVICE chunk_products<kType> multiply(int32_t tokens) const {
        chunk_products<kType> products = {lane};
        if constexpr (!kByChannel) {
            products.multiply(stage, 0);
            products.multiply(stage, 1);
        } else {
#pragma unroll 1
            for (int slab = own_slabs() & 1 ? 0 : 1;; slab++) {
                products = {
                    uint32_t(read_lane_id())}; /* so that nothing is hoisted out of the loop */
                products.multiply(stage, slab);
                fold_channel_decays<Kind>({params, stage, rate, tokens, products.lane}, slab,
                                          products);
                if (own_slabs() >> slab == 1)
                    break;
                products.set_aside(stage, [](float4 *place, float4 sums) { *place = sums; });
            }
            if constexpr (Kind::kMayHavePartner)
                if (ring.has_partner)
                    ring.partner().exchange(products);
            products.add_other(stage);
        }
        return products;
    }

    DEVICE void store_factors(const token_factors &own) const {
        const float at_end = of_token(own.log2_decay, CHUNK_TOKENS - 1);
        const float from_start = approx_exp2(own.log2_decay);
        const int t = lane;
        if (t >= CHUNK_TOKENS)
            return;
        stage.recall_factors.set(t, own.k * from_start);
        stage.out_factors.set(t, own.q * from_start);
        stage.update_factors.set(t, own.beta * own.k * approx_exp2(at_end - own.log2_decay));
        if (!kByChannel && t == CHUNK_TOKENS - 1)
            stage.decays[0] = from_start;
    }

    /* A and P. Of A, only the part below the diagonal has any meaning. */
    DEVICE void store_triangles(const chunk_products<kType> &products,
                                const token_factors &own) const {
        uint32_t scores[kTriangleBlocks];
#pragma unroll
        for (int block = 0; block < kTriangleBlocks; block++) {
            const int i = fragment_row(lane) + (block == kEarly ? 0 : 8);
            const int first_j = fragment_column(lane) + (block == kLate ? 8 : 0);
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
        stage.scores[lane] = {scores[kEarly], 0, scores[kCross], scores[kLate]};
    }

    /* Forward substitution in fp32, with a lane for each column of the inverse. Leaving the
     * identity out lets the consumers add R itself in fp32, and round only its corrections. */
    DEVICE void store_solver() const {
        __syncwarp();
        const int j = lane;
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
            }).store(reinterpret_cast<char *>(stage.solver[j]), kType, first);
    }
};
