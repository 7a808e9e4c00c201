/* KDA's decay, which differs by channel and so must be folded into q and k before they multiply.
 * A warp takes 16 channels at a time, in one of two ways.
 *
 * Let G_i be the log decay from the chunk's start through token i. The quick way splits e(i, j)
 * into exp(G_i) and exp(-G_j). The second overflows f16 under any real decay, and bf16 under a
 * strong one. Those channels go the slower way of decay_levels.cuh. */
#pragma once

#include "ptx/mma_tf32.cuh"
#include "recurrent/decay_levels.cuh"

template <class Kind>
struct decay_quotients {
    static constexpr attn_dtype kType = Kind::kType;
    /* The base-2 logarithm of the strongest decay over a chunk that is taken. It leaves 26 bits of
     * bf16's exponent, either way, for the sizes of q and k. */
    static constexpr float kLimit = -100.0F;
    static constexpr int kStepsAtOnce = 2; /* whose gates are in flight together */

    const channel_gates &gates;
    uint32_t lane = gates.lane;

    /* G in base 2, as the accumulators of a step's two groups of eight channels. */
    using running_sums = float[2][4];

    /* Does what decay_levels::fold does for a slab's steps, but for those with too strong a decay,
     * for which it returns a bit each. */
    DEVICE uint32_t fold_slab(int slab, float (&sums)[kTriangleBlocks][4]) const {
        uint32_t refused = 0;
#pragma unroll 1
        for (int first = 0; first < kSlabSteps; first += kStepsAtOnce) {
            running_sums totals[kStepsAtOnce] = {};
            gates.with_form([&](attn_decay form) {
#pragma unroll
                for (int i = 0; i < kStepsAtOnce; i++)
                    sum_log_decays(form, slab * kSlabSteps + first + i, totals[i]);
            });
#pragma unroll
            for (int i = 0; i < kStepsAtOnce; i++)
                if (!fold(slab * kSlabSteps + first + i, totals[i], sums))
                    refused |= 1U << (first + i);
        }
        return refused;
    }

  private:
    DEVICE bool fold(int step, const running_sums &totals,
                     float (&sums)[kTriangleBlocks][4]) const {
        chunk_stage &stage = gates.stage;
        /* G only falls, so the later tokens tell. A NaN fails too. */
        if (!__all_sync(kAllLanes, totals[0][2] > kLimit && totals[0][3] > kLimit &&
                                       totals[1][2] > kLimit && totals[1][3] > kLimit))
            return false;

        uint32_t left[2][4], right[4], late[4];
        load_matrices(left[0], stage.kq.keys_over_queries(step, 0, lane));
        load_matrices(left[1], stage.kq.keys_over_queries(step, 1, lane));
        float2 whole[2];
#pragma unroll
        for (int group = 0; group < 2; group++) {
#pragma unroll
            for (int half = 1; half >= 0; half--) {
                const float *total = &totals[group][2 * half];
                const float2 decay = {approx_exp2(total[0]), approx_exp2(total[1])};
                if (half)
                    whole[group] = {of_last_token(decay.x), of_last_token(decay.y)};
                uint32_t &k = left[half][2 * group];
                uint32_t &q = left[half][2 * group + 1];
                const float2 grown = times(k, {approx_exp2(-total[0]), approx_exp2(-total[1])});
                right[2 * half + group] = packed(grown);
                late[2 * group + half] =
                    packed({grown.x * whole[group].x, grown.y * whole[group].y});
                k = packed(times(k, decay));
                q = packed(times(q, decay));
            }
        }
        add_triangle<kType>(sums, left, right);

        __syncwarp(); /* every lane has read what is now replaced */
        store_fragments<Kind>(left[0], stage.kq.keys_over_queries(step, 0, lane), lane);
        store_fragments<Kind>(left[1], stage.kq.keys_over_queries(step, 1, lane), lane);
        store_fragments<Kind>(late, stage.late_k.square(step, 0, lane), lane);
        gates.store_decays(step, whole[0], whole[1]);
        return true;
    }

    DEVICE float of_last_token(float late_value) const {
        return __shfl_sync(kAllLanes, late_value, kWarp - 4 + lane % 4);
    }

    static DEVICE float2 times(uint32_t pair, float2 factors) {
        return {half_of<kType>(pair, 0) * factors.x, half_of<kType>(pair, 1) * factors.y};
    }

    static DEVICE uint32_t packed(float2 pair) {
        return pack_pair<kType>(pair.x, pair.y);
    }

    /* log2(1 + 2^x), about as exact as tf32. It overflows above 128. */
    static DEVICE float softplus_in_base_2(float x) {
        const float e = approx_exp2(x);
        return e < 1.0F / 2048 ? LOG2_E * e : FAST_LOG2(1.0F + e);
    }

    /* A running sum is a product with a triangle of ones, which also transposes. tf32 changes a
     * token's log decay by under 0.1%, and alike in G_i and G_j. */
    DEVICE void sum_log_decays(attn_decay form, int step, running_sums &totals) const {
        uint32_t a[4];
        load_matrices_transposed(a, gates.stage.late_k.square(step, 0, lane));
        float logs[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const float bias = gates.stage.decays[16 * step + i / 4 * 8 + fragment_row(lane)];
            const float given = half_of<kType>(a[i / 2], i % 2);
            logs[i] = form == ATTN_DECAY_SOFTPLUS
                          ? -gates.rate * softplus_in_base_2(LOG2_E * given + LOG2_E * bias)
                          : LOG2_E * log_decay(&gates.params, form, gates.rate, given + bias);
        }
#pragma unroll
        for (int half = 0; half < 2; half++) {
            float ones[4];
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const int token = 8 * half + fragment_column(lane) + n / 2;
                ones[n] = token <= fragment_row(lane) + n % 2 * 8 && token < gates.tokens;
            }
#pragma unroll
            for (int group = 0; group < 2; group++)
                mma_tf32(totals[group], ones, logs[4 * group + 2 * half],
                         logs[4 * group + 2 * half + 1]);
        }
    }
};

/* For a slab: scales the stage's tiles, sets its decays, and replaces the products off the
 * diagonal. */
template <class Kind>
DEVICE void fold_channel_decays(const channel_gates &gates, int slab,
                                chunk_products<Kind::kType> &products) {
    float sums[kTriangleBlocks][4] = {};
    uint32_t steps_left = (1U << kSlabSteps) - 1;
    if constexpr (Kind::kType == ATTN_BF16)
        steps_left = decay_quotients<Kind>{gates}.fold_slab(slab, sums);
#pragma unroll 1
    for (; steps_left; steps_left &= steps_left - 1)
        decay_levels<Kind>{gates}.fold(slab * kSlabSteps + __ffs(steps_left) - 1, sums);
#pragma unroll
    for (int block = 0; block < kTriangleBlocks; block++)
#pragma unroll
        for (int i = 0; i < 4; i++)
            if (block == kCross || fragment_row(gates.lane) != fragment_column(gates.lane) + i % 2)
                products.with_keys[block][i] = sums[block][i];
}
