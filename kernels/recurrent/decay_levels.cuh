/* Folds decays of any strength into q and k, for channel_decay.cuh.
 *
 * A pair of tokens is split at the boundary where halving the chunk first parts them: e(i, j) is
 * the decay from j to that boundary times the decay from there to i, and neither is above 1. Level
 * n has the pairs that are parted between neighbouring spans of 2^n tokens. A token is on one side
 * in each level, so a level takes one scaling of q and k, and one product. */
#pragma once

#include "recurrent/products.cuh"

/* What a chunk's decays by channel come from. */
struct channel_gates {
    const recur_params &params;
    chunk_stage &stage; /* at first, `late_k` holds `a`, and `decays` hold dt_bias */
    float rate;
    int32_t tokens;
    uint32_t lane;

    /* Calls use(params.decay) with a constant, so that no branch lies among its arithmetic. */
    template <class Use>
    DEVICE void with_form(Use use) const {
        if (params.decay == ATTN_DECAY_SOFTPLUS)
            use(ATTN_DECAY_SOFTPLUS);
        else if (params.decay == ATTN_DECAY_SIGMOID)
            use(ATTN_DECAY_SIGMOID);
        else if (params.decay == ATTN_DECAY_LOG)
            use(ATTN_DECAY_LOG);
        else
            use(ATTN_DECAY_FACTOR);
    }

    /* Those over the whole chunk, of the lane's columns in each eight of a step's channels. */
    DEVICE void store_decays(int step, float2 first, float2 second) const {
        if (fragment_row(lane) == 0)
            reinterpret_cast<sixteen_numbers *>(stage.decays)[step].quads[lane] = {
                first.x, first.y, second.x, second.y};
    }
};

/* stmatrix, or the same by plain stores. */
template <class Kind>
DEVICE void store_fragments(const uint32_t (&from)[4], uint32_t row, uint32_t lane) {
    if constexpr (Kind::kWgmma)
        store_matrices(from, row);
    else
#pragma unroll
        for (int i = 0; i < 4; i++)
            shared_at<uint32_t>(__shfl_sync(kAllLanes, row, 8 * i + fragment_row(lane)) +
                                2 * fragment_column(lane)) = from[i];
}

template <class Kind>
struct decay_levels {
    static constexpr attn_dtype kType = Kind::kType;
    /* A lane's values in 16 channels: two in each word of a token_tile::square. */
    static constexpr int kValues = 8;
    static constexpr int kInnerLevels = 3; /* those within eight tokens, which span lanes */

    const channel_gates &gates;
    uint32_t lane = read_lane_id(); /* so that nothing is hoisted out of the loop over steps */

    /* For a step's channels: scales the stage's tiles, sets its decays, and adds the products below
     * the diagonal to `sums`. */
    DEVICE void fold(int step, float (&sums)[kTriangleBlocks][4]) const {
        chunk_stage &stage = gates.stage;
        uint32_t q[4], k[4], scaled_q[4], scaled_k[4];
        load_matrices(q, stage.kq.square(step, kQueryRow, lane));
        load_matrices(k, stage.kq.square(step, kKeyRow, lane));
        /* The decay over a value's span of tokens, from the span's start through the value's own
         * token, and from there to the span's end. Spans begin as one token, and double. */
        float whole[kValues], through[kValues], after[kValues];
        load_decays(step, whole);
#pragma unroll
        for (int i = 0; i < kValues; i++) {
            through[i] = whole[i];
            after[i] = 1.0F;
        }
#pragma unroll
        for (int level = 0; level < kInnerLevels; level++) {
            const bool is_second = fragment_row(lane) >> level & 1;
            const auto to_boundary = [&](int i) { return is_second ? through[i] : after[i]; };
            scale(scaled_q, q, [&](int i) { return through[i]; }); /* only the second's are used */
            scale(scaled_k, k, to_boundary);
            add_level(sums[kEarly], kEarly, level, scaled_q, scaled_k);
            add_level(sums[kLate], kLate, level, scaled_q, scaled_k);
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
        add_block(sums[kCross], kCross, scaled_q, scaled_k);

        const auto from_start = [&](int i) {
            return is_late(i) ? through[i] * whole[i ^ 2] : through[i];
        };
        const auto to_end = [&](int i) { return is_late(i) ? after[i] : after[i] * whole[i ^ 2]; };
        __syncwarp(); /* every lane has read what is now replaced */
        store_scaled(stage.kq.square(step, kQueryRow, lane), q, from_start);
        store_scaled(stage.kq.square(step, kKeyRow, lane), k, from_start);
        store_scaled(stage.late_k.square(step, 0, lane), k, to_end);
        gates.store_decays(step, {whole[0] * whole[2], whole[1] * whole[3]},
                           {whole[4] * whole[6], whole[5] * whole[7]});
    }

  private:
    static DEVICE bool is_late(int value) {
        return value & 2;
    }

    /* Keys and queries are stacked in one MMA, which gives the order of add_triangle. */
    static DEVICE void add_block(float (&sums)[4], int block, const uint32_t (&q)[4],
                                 const uint32_t (&k)[4]) {
        const int i = block != kEarly;
        const int j = block == kLate;
        mma<kType>(sums, {k[i], q[i], k[i + 2], q[i + 2]}, k[j], k[j + 2]);
    }

    /* The same for those pairs alone that a level parts. */
    DEVICE void add_level(float (&sums)[4], int block, int level, const uint32_t (&q)[4],
                          const uint32_t (&k)[4]) const {
        float all[4] = {};
        add_block(all, block, q, k);
#pragma unroll
        for (int i = 0; i < 4; i++)
            if ((fragment_row(lane) ^ (fragment_column(lane) + i % 2)) >> level == 1)
                sums[i] += all[i];
    }

    template <class Factor>
    static DEVICE void scale(uint32_t (&to)[4], const uint32_t (&from)[4], Factor factor) {
#pragma unroll
        for (int word = 0; word < 4; word++)
            to[word] = pack_pair<kType>(half_of<kType>(from[word], 0) * factor(2 * word),
                                        half_of<kType>(from[word], 1) * factor(2 * word + 1));
    }

    template <class Factor>
    DEVICE void store_scaled(uint32_t square, const uint32_t (&from)[4], Factor factor) const {
        uint32_t words[4];
        scale(words, from, factor);
        store_fragments<Kind>(words, square, lane);
    }

    /* exp(g), or 1 past the chunk's last token. */
    DEVICE void load_decays(int step, float (&decays)[kValues]) const {
        uint32_t a[4];
        load_matrices(a, gates.stage.late_k.square(step, 0, lane));
        gates.with_form([&](attn_decay form) {
#pragma unroll
            for (int i = 0; i < kValues; i++) {
                const int channel = 16 * step + i / 4 * 8 + fragment_column(lane) + i % 2;
                const float biased = half_of<kType>(a[i / 2], i % 2) + gates.stage.decays[channel];
                const float decay =
                    form == ATTN_DECAY_FACTOR
                        ? biased
                        : approx_exp2(LOG2_E * log_decay(&gates.params, form, gates.rate, biased));
                decays[i] = fragment_row(lane) + 8 * is_late(i) < gates.tokens ? decay : 1.0F;
            }
        });
    }
};
