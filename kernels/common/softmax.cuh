/* Online softmax over a warp's 16 rows of an MMA accumulator.
 *
 * mma.sync and wgmma lay accumulators out alike: four neighbouring lanes share two rows, and a
 * lane's element i is in its row fragment_half(i), at column fragment_column(i) + lane_column(). */
#pragma once

#include "common/traits.cuh"
#include "contract/attention.h"

DEVICE constexpr int fragment_half(int i) {
    return i / 2 % 2;
}

DEVICE constexpr int fragment_column(int i) {
    return i / 4 * 8 + i % 2;
}

DEVICE int lane_row(int half) {
    return lane_index() / 4 + 8 * half;
}

DEVICE int lane_column() {
    return lane_index() % 4 * 2;
}

/* What a step asks of the values accumulated before it. */
struct Rescale {
    bool needed; /* the same for the whole warp */
    float factor[2];

    template <int kCount>
    DEVICE void apply(float (&values)[kCount]) const {
        if (RARELY(needed)) {
#pragma unroll
            for (int i = 0; i < kCount; i++)
                values[i] *= factor[fragment_half(i)];
        }
    }
};

struct Softmax {
    /* A row's reference stays put until a score passes it by this much, so that most steps need no
     * shuffle and no rescaling. Weights then reach 2^8, which f16 holds. */
    static constexpr float kSlack = 8.0F;
    /* Beyond this, score * scale - max as one FMA would differ too much from the rounded product
     * that max was taken from, and could overflow the exponential. */
    static constexpr float kHuge = 1 << 20;

    float max[2] = {-INFINITY, -INFINITY};
    float sum[2] = {0.0F, 0.0F}; /* of this lane's columns */

    /* Turns scores into weights, 2^(score * scale - max), for a positive scale. */
    template <int kCount>
    DEVICE Rescale step(float (&scores)[kCount], float scale) {
        float top[2] = {fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3])};
#pragma unroll
        for (int i = 4; i < kCount; i++)
            top[fragment_half(i)] = fmaxf(top[fragment_half(i)], scores[i]);
        bool stale = false;
#pragma unroll
        for (int half = 0; half < 2; half++) {
            top[half] = __fmul_rn(top[half], scale);
            stale |= top[half] > max[half] + kSlack || fabsf(max[half]) > kHuge;
        }

        Rescale rescale = {__any_sync(kAllLanes, stale) != 0, {1.0F, 1.0F}};
        float base[2] = {max[0], max[1]};
        float scales[2] = {scale, scale};
        /* Each row decides for itself, so that what other rows hold cannot change its bits. */
        if (RARELY(rescale.needed)) {
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const float row_top = lanes_max<4>(top[half]);
                const float raised = row_top > max[half] + kSlack ? row_top : max[half];
                base[half] = raised == -INFINITY ? 0.0F : raised;
                rescale.factor[half] = FAST_EXP2(max[half] - base[half]);
                sum[half] *= rescale.factor[half];
                max[half] = raised;
            }
            const bool huge[2] = {fabsf(base[0]) > kHuge, fabsf(base[1]) > kHuge};
            if (RARELY(__any_sync(kAllLanes, huge[0] || huge[1]))) {
#pragma unroll
                for (int i = 0; i < kCount; i++)
                    scores[i] = __fmul_rn(scores[i], huge[fragment_half(i)] ? scale : 1.0F);
                scales[0] = huge[0] ? 1.0F : scale;
                scales[1] = huge[1] ? 1.0F : scale;
            }
        }
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            const int half = fragment_half(i);
            scores[i] = FAST_EXP2(fmaf(scores[i], scales[half], -base[half]));
            sum[half] += scores[i];
        }
        return rescale;
    }

    DEVICE softmax_state row_state(int half) const {
        return {max[half], lanes_sum<4>(sum[half])};
    }
};

/* Weights as the A operands of P.V, one for every 16 keys. The layouts agree, so no lane trades. */
template <int kSteps>
DEVICE void pack_weights(uint32_t (&operands)[kSteps][4], const float (&weights)[8 * kSteps]) {
#pragma unroll
    for (int i = 0; i < 4 * kSteps; i++)
        operands[i / 4][i % 4] = pack_pair(weights[2 * i], weights[2 * i + 1]);
}
