/* KDA's decay, which differs by channel and so must be folded into q and k before they multiply.
 *
 * The usual split of e(i, j), into exp(G_i) and exp(-G_j), overflows under strong decay. Here a
 * pair of tokens is split at the boundary where halving the chunk first parts them: e(i, j) is the
 * decay from j to that boundary times the decay from there to i, and neither is above 1. Level n
 * has the pairs that are parted between neighbouring spans of 2^n tokens. A token is on one side in
 * each level, so a level takes one scaling of q and k, and one product. */
#pragma once

#include "recurrent/products.cuh"

template <attn_dtype kType>
struct channel_decay {
    /* A lane's values in 16 channels: two in each word of a token_tile::square. */
    static constexpr int kValues = 8;
    static constexpr int kInnerLevels = 3; /* those within eight tokens, which span lanes */

    const recur_params &params;
    chunk_stage &stage; /* whose `decays` hold dt_bias at first */
    float rate;
    int32_t tokens;
    float inner[kInnerLevels][2][4] = {};
    float cross[4] = {};

    /* Scales the stage's tiles, sets its decays, and replaces the products off the diagonal. */
    DEVICE void apply(chunk_products<kType> &products) {
#pragma unroll 1
        for (int channel = 0; channel < CHUNK_QK_DIM; channel += 16)
            fold(channel);
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int differing = fragment_row() ^ (fragment_column() + i % 2);
#pragma unroll
            for (int level = 0; level < kInnerLevels; level++) {
                if (differing >> level == 1) {
                    products.with_keys[kEarly][i] = inner[level][kEarly][i];
                    products.with_keys[kLate][i] = inner[level][kLate][i];
                }
            }
            products.with_keys[kCross][i] = cross[i];
        }
    }

  private:
    static DEVICE bool is_late(int value) {
        return value & 2;
    }

    static DEVICE int channel_of(int value) {
        return value / 4 * 8 + fragment_column() + value % 2;
    }

    /* Keys and queries are stacked in one MMA, which gives the order of chunk_products::with_keys.
     */
    static DEVICE void add_block(float (&sums)[4], int block, const uint32_t (&q)[4],
                                 const uint32_t (&k)[4]) {
        const int i = block != kEarly;
        const int j = block == kLate;
        mma<kType>(sums, {k[i], q[i], k[i + 2], q[i + 2]}, k[j], k[j + 2]);
    }

    template <class Factor>
    static DEVICE void scale(uint32_t (&to)[4], const uint32_t (&from)[4], Factor factor) {
#pragma unroll
        for (int word = 0; word < 4; word++)
            to[word] = pack_pair<kType>(half_of<kType>(from[word], 0) * factor(2 * word),
                                        half_of<kType>(from[word], 1) * factor(2 * word + 1));
    }

    template <class Factor>
    static DEVICE void store_scaled(token_tile<CHUNK_QK_DIM> &tile, int channel,
                                    const uint32_t (&from)[4], Factor factor) {
        uint32_t words[4];
        scale(words, from, factor);
#pragma unroll
        for (int word = 0; word < 4; word++)
            reinterpret_cast<uint32_t &>(
                tile.at[fragment_row() + word % 2 * 8][channel + channel_of(2 * word)]) =
                words[word];
    }

    /* exp(g), or 1 past the chunk's last token. */
    DEVICE void load_decays(int channel, float (&decays)[kValues]) const {
        uint32_t a[4];
        load_matrices(a, stage.late_k.square(channel));
        const auto compute = [&](attn_decay form) {
#pragma unroll
            for (int i = 0; i < kValues; i++) {
                const float biased =
                    half_of<kType>(a[i / 2], i % 2) + stage.decays[channel + channel_of(i)];
                const float decay =
                    form == ATTN_DECAY_FACTOR
                        ? biased
                        : approx_exp2(LOG2_E * log_decay(&params, form, rate, biased));
                decays[i] = fragment_row() + 8 * is_late(i) < tokens ? decay : 1.0F;
            }
        };
        if (params.decay == ATTN_DECAY_SOFTPLUS)
            compute(ATTN_DECAY_SOFTPLUS);
        else if (params.decay == ATTN_DECAY_SIGMOID)
            compute(ATTN_DECAY_SIGMOID);
        else if (params.decay == ATTN_DECAY_LOG)
            compute(ATTN_DECAY_LOG);
        else
            compute(ATTN_DECAY_FACTOR);
    }

    DEVICE void fold(int channel) {
        uint32_t q[4], k[4], scaled_q[4], scaled_k[4];
        load_matrices(q, stage.q.square(channel));
        load_matrices(k, stage.k.square(channel));
        /* The decay over a value's span of tokens, from the span's start through the value's own
         * token, and from there to the span's end. Spans begin as one token, and double. */
        float whole[kValues], through[kValues], after[kValues];
        load_decays(channel, whole);
#pragma unroll
        for (int i = 0; i < kValues; i++) {
            through[i] = whole[i];
            after[i] = 1.0F;
        }
#pragma unroll
        for (int level = 0; level < kInnerLevels; level++) {
            const bool is_second = fragment_row() >> level & 1;
            const auto to_boundary = [&](int i) { return is_second ? through[i] : after[i]; };
            scale(scaled_q, q, [&](int i) { return through[i]; }); /* only the second's are used */
            scale(scaled_k, k, to_boundary);
            add_block(inner[level][kEarly], kEarly, scaled_q, scaled_k);
            add_block(inner[level][kLate], kLate, scaled_q, scaled_k);
#pragma unroll
            for (int i = 0; i < kValues; i++) {
                const float neighbour = __shfl_xor_sync(kAllLanes, whole[i], 4 << level);
                if (is_second)
                    through[i] *= neighbour;
                else
                    after[i] *= neighbour;
                whole[i] *= neighbour;
            }
        }
        /* The last level's spans are the chunk's halves. Values i and i ^ 2 are of one channel. */
        scale(scaled_q, q, [&](int i) { return through[i]; });
        scale(scaled_k, k, [&](int i) { return is_late(i) ? through[i] : after[i]; });
        add_block(cross, kCross, scaled_q, scaled_k);

        const auto from_start = [&](int i) {
            return is_late(i) ? through[i] * whole[i ^ 2] : through[i];
        };
        const auto to_end = [&](int i) { return is_late(i) ? after[i] : after[i] * whole[i ^ 2]; };
        __syncwarp(); /* every lane has read what is now replaced */
        store_scaled(stage.q, channel, q, from_start);
        store_scaled(stage.k, channel, k, from_start);
        store_scaled(stage.late_k, channel, k, to_end);
#pragma unroll
        for (int i = 0; i < kValues; i++)
            if (!is_late(i) && fragment_row() == 0)
                stage.decays[channel + channel_of(i)] = whole[i] * whole[i ^ 2];
    }
};
