/* Root-mean-square normalisation, on either back end. */
#pragma once

#include <math.h>

#include "contract/ops/gate.h"

enum {
    NORM_MAX_THREADS = 512,
    NORM_HELD_CHUNKS = 2 /* chunks kept in a thread's registers; any more are read twice */
};

struct norm_params {
    struct token_view x, residual, gate, out, weight;
    struct radix heads;
    int32_t width;
    float epsilon;
    float weight_offset;
    uint32_t f32_sum; /* x + residual is normed before it is rounded */
    uint32_t gate_first;
    uint32_t gate_sigmoid;
    int32_t kernel;
    /* The threads that share a row: part of a warp, or a whole block. They depend on the width and
     * the kernel alone, so that a row's bits do not depend on the other rows. */
    struct radix lanes;
};

/* 1 / sqrt(mean(x^2) + epsilon), from the sum of a row's squares. */
HOST_DEVICE float norm_factor(float squares, int32_t width, float epsilon) {
    const float mean = FAST_DIVIDE(squares, (float)width) + epsilon;
#ifdef __CUDACC__
    return rsqrtf(mean);
#else
    return 1.0F / sqrtf(mean);
#endif
}

HOST_DEVICE float norm_gated(const struct norm_params *params, float value, float gate) {
    return value * times_sigmoid(params->gate_sigmoid ? 1.0F : gate, gate);
}

HOST_DEVICE float norm_result(const struct norm_params *params, float x, float factor,
                              float weight) {
    return x * factor * (weight + params->weight_offset);
}
