/* Normalises rows: a block for each wide row, and part of a warp for each narrow one. */
#include "common/copy.cuh"
#include "contract/ops/rms_norm.h"
#include "ops/chunk.cuh"
#include "ops/reduce.cuh"

/* A chunk of x and the same chunk of the residual or the gate, if there is one. */
template <class Chunk>
struct norm_input {
    Chunk x, residual, gate;
};

template <class Chunk, bool kGated>
struct norm_row {
    const norm_params &params;
    const char *x;
    char *residual;   /* or NULL */
    const char *gate; /* or NULL */
    char *out;

    DEVICE Chunk load(const char *row, int32_t channel) const {
        Chunk chunk = {};
        if (row)
            chunk.load(row, params.x.dtype, channel);
        return chunk;
    }

    DEVICE norm_input<Chunk> load_input(int32_t channel) const {
        return {load(x, channel), load(residual, channel), load(gate, channel)};
    }

    DEVICE Chunk rounded_sum(const norm_input<Chunk> &input) const {
        return Chunk::of(params.x.dtype, [&](int i) { return input.x[i] + input.residual[i]; });
    }

    /* Calls use(value), where value(i) is the chunk's channel i of x + residual: in fp32 with
     * f32_sum, and otherwise rounded to the data's type. With gate_first it is of the gated x. */
    template <class Use>
    DEVICE void with_values(const norm_input<Chunk> &input, Use use) const {
        if (kGated && params.gate_first) {
            use([&](int i) { return norm_gated(&params, input.x[i], input.gate[i]); });
        } else if (!kGated && params.f32_sum) {
            use([&](int i) { return input.x[i] + input.residual[i]; });
        } else {
            const Chunk stored = residual ? rounded_sum(input) : input.x;
            use([&](int i) { return stored[i]; });
        }
    }

    DEVICE float add_squares(float sum, const norm_input<Chunk> &input) const {
        with_values(input, [&](auto value) {
#pragma unroll
            for (int i = 0; i < Chunk::kChannels; i++)
                sum += value(i) * value(i);
        });
        return sum;
    }

    DEVICE void store_residual(const norm_input<Chunk> &input, int32_t channel) const {
        if (residual)
            rounded_sum(input).store(residual, params.x.dtype, channel);
    }

    DEVICE void finish(const norm_input<Chunk> &input, const Chunk &weight, float factor,
                       int32_t channel) const {
        with_values(input, [&](auto value) {
            Chunk::of(params.x.dtype, [&](int i) {
                const float result = norm_result(&params, value(i), factor, weight[i]);
                return kGated && !params.gate_first ? norm_gated(&params, result, input.gate[i])
                                                    : result;
            }).store(out, params.x.dtype, channel);
        });
    }
};

DEVICE float row_sum(float value, int32_t lanes) {
    __shared__ float warp_sums[NORM_MAX_THREADS / kWarp];
    if (lanes <= kWarp)
        return group_sum(value, lanes);
    value = lanes_sum(value);
    if (lane_index() == 0)
        warp_sums[threadIdx.x / kWarp] = value;
    __syncthreads();
    const int warp = lane_index() % (NORM_MAX_THREADS / kWarp);
    return lanes_sum<NORM_MAX_THREADS / kWarp>(warp * kWarp < lanes ? warp_sums[warp] : 0.0F);
}

template <class Chunk, bool kGated = false>
DEVICE void norm_rows(const norm_params &params) {
    const coordinates thread = coordinates_of(threadIdx.x, params.lanes);
    const uint32_t number = blockIdx.x * divide(blockDim.x, params.lanes.by) + thread.outer;
    const bool present = number < (uint32_t)params.x.tokens * params.heads.length;
    const coordinates at = coordinates_of(present ? number : 0, params.heads);
    const norm_row<Chunk, kGated> row = {
        params, token_at(&params.x, at.outer, at.inner),
        kGated ? nullptr : token_at(&params.residual, at.outer, at.inner),
        kGated ? token_at(&params.gate, at.outer, at.inner) : nullptr,
        token_at(&params.out, at.outer, at.inner)};
    const char *weight_row = token_at(&params.weight, 0, at.inner);
    const uint32_t width = present ? params.width : 0;
    const uint32_t step = params.lanes.length * Chunk::kChannels;
    const uint32_t first = thread.inner * Chunk::kChannels;
    const uint32_t first_unheld = first + NORM_HELD_CHUNKS * step;
    wait_for_prior_kernel();
    release_next_kernel();

    norm_input<Chunk> held[NORM_HELD_CHUNKS];
    Chunk weights[NORM_HELD_CHUNKS];
#pragma unroll
    for (uint32_t i = 0, channel = first; i < NORM_HELD_CHUNKS; i++, channel += step) {
        if (channel < width) {
            held[i] = row.load_input(channel);
            weights[i].load(weight_row, params.x.dtype, channel);
        }
    }
    if constexpr (Chunk::kChannels > 1)
#pragma unroll 1
        for (uint32_t channel = first_unheld + step; channel < width; channel += step)
            prefetch_line(row.x + (size_t)channel / Chunk::kChannels * VECTOR_BYTES);
    float squares = 0;
#pragma unroll 1
    for (uint32_t channel = first_unheld; channel < width; channel += step)
        squares = row.add_squares(squares, row.load_input(channel));
#pragma unroll
    for (uint32_t i = 0, channel = first; i < NORM_HELD_CHUNKS; i++, channel += step) {
        if (channel < width) {
            row.store_residual(held[i], channel);
            squares = row.add_squares(squares, held[i]);
        }
    }

    const float factor =
        norm_factor(row_sum(squares, params.lanes.length), params.width, params.epsilon);
#pragma unroll
    for (uint32_t i = 0, channel = first; i < NORM_HELD_CHUNKS; i++, channel += step)
        if (channel < width)
            row.finish(held[i], weights[i], factor, channel);
#pragma unroll 1
    for (uint32_t channel = first_unheld; channel < width; channel += step) {
        const norm_input<Chunk> input = row.load_input(channel);
        const Chunk weight = row.load(weight_row, channel);
        row.store_residual(input, channel);
        row.finish(input, weight, factor, channel);
    }
}

template <class Chunk>
DEVICE void norm_gated_rows(const norm_params &params) {
    norm_rows<Chunk, true>(params);
}

#define NORM_KERNEL extern "C" __global__ __launch_bounds__(NORM_MAX_THREADS, 2) void

TYPED_KERNELS(NORM_KERNEL, attn_rms_norm, norm_params, norm_rows)
TYPED_KERNELS(NORM_KERNEL, attn_gated_norm, norm_params, norm_gated_rows)
