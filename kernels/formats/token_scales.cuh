/* Scales and zeros by token: loading them into shared memory, and applying them to the scores and
 * probabilities so that K and V need no scaling. */
#pragma once

#include <cfloat>

#include "common/copy.cuh"
#include "common/softmax.cuh"
#include "contract/dequantise.h"
#include "formats/codes.cuh"
#include "formats/row_numbers.cuh"
#include "ptx/mma.cuh"

DEVICE bool has_token_scales(const slot_scales &slots) {
    return MAY_HAVE(ATTN_INPUT_TOKEN_SCALES) && slots.dtype;
}

/* The reciprocal of the power of two at or below a positive number. */
DEVICE float power_of_two_reciprocal(float number) {
    return __uint_as_float(0x7F000000 - (__float_as_uint(number) & F32_INFINITY));
}

/* A scaled row may lie outside the range of f16, and has more bits than bf16. So before a row is
 * converted, this divides its scale and zero by a factor near the scale, and returns that factor.
 * Codes with no zero then stay exact. They shrink at least fourfold, which leaves room for the zero
 * and for a rotation. */
DEVICE float take_range_factor(float2 &row) {
    const float factor = 4.0F * fmaxf(fabsf(row.x), fabsf(row.y) * 0x1p-14F);
    if (factor >= FLT_MIN)
        row = {__fdividef(row.x, factor), __fdividef(row.y, factor)};
    return factor;
}

/* Loads a warp's scales and zeros in the same cp.async group as their rows. Each row's go to its
 * row_scaling in shared memory, where the lane that copied them later converts them to f32.
 * cp.async moves no less than an aligned 32-bit word, so for a 16-bit number the queue remembers
 * which half of the word holds it. */
template <int kRows>
class ScaleQueue {
  public:
    /* Lane i passes the place of row i, and `rows` is the shared address of the row_scalings. A row
     * that is not `live`, or a scale or zero that the cache lacks, reads as 0. */
    DEVICE void fetch(const slot_scales &slots, kv_place place, int head, bool live,
                      uint32_t rows) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uintptr_t at = reinterpret_cast<uintptr_t>(
                slot_at(i ? &slots.zeros : &slots.scales, place.page, place.slot, head));
            copy_word(own_row(rows) + 4 * i, reinterpret_cast<const char *>(at & ~uintptr_t{3}),
                      !(at & 2) & (slots.dtype != ATTN_F32),
                      live & ((i ? slots.has_zeros : slots.dtype) != 0), has_row());
            upper_halves_ |= static_cast<uint32_t>(at & 2) << pending_++;
        }
    }

    /* Converts the oldest fetch, which must have arrived, to f32. The row_scaling that results
     * applies to (code - offset) / divisor, which is what Codes::pair gives. */
    DEVICE void decode(const slot_scales &slots, float offset, float divisor, uint32_t rows) {
        const uint2 words = has_row() ? shared_at<uint2>(own_row(rows)) : uint2{};
        const float given = scale_number(slots.dtype, words.x >> 8 * (upper_halves_ & 2));
        const float zero = scale_number(slots.dtype, words.y >> 4 * (upper_halves_ & 4));
        const float scale = slots.dtype ? given : 1.0F;
        upper_halves_ >>= 2;
        pending_ -= 2;
        if (has_row())
            shared_at<float2>(own_row(rows)) = {divisor * scale, zero - offset * scale};
    }

    /* take_range_factor for this lane's row. */
    DEVICE float take_factor(uint32_t rows) const {
        return has_row() ? take_range_factor(shared_at<float2>(own_row(rows))) : 0.0F;
    }

    /* Once the rows are converted, leaves each one's factor as its scale, for ScaleCorrection. */
    DEVICE void leave_factor(float factor, uint32_t rows) const {
        __syncwarp();
        if (has_row())
            shared_at<float2>(own_row(rows)) = {factor, 0.0F};
    }

  private:
    static DEVICE bool has_row() {
        return lane_index() < kRows;
    }

    static DEVICE uint32_t own_row(uint32_t rows) {
        return rows + lane_index() * sizeof(row_scaling);
    }

    /* From bit 1 up: whether each pending number is in the upper half of its word. */
    uint32_t upper_halves_ = 0;
    int pending_ = 0;
};

/* Lets QK and PV run on unscaled codes, by correcting the scores, the probabilities p and the
 * output in fp32. `keys` is the shared address of a block's decoded row_scalings.
 *
 *   q.k = scale * q.code - zero * sum(q)
 *   sum(p * v) = sum(p * scale * code) - sum(p * zero) */
template <class Format>
class ScaleCorrection {
  public:
    static DEVICE bool applies(const slot_scales &slots) {
        return Format::kOffset || has_token_scales(slots);
    }

    /* For converted rows, whose zeros are already subtracted, so that sum(q) is not needed. */
    ScaleCorrection() = default;

    template <int kSteps>
    DEVICE explicit ScaleCorrection(const uint32_t (&q)[kSteps][4]) {
#pragma unroll
        for (int step = 0; step < kSteps && Format::kPacked > 1; step++)
            mma<kOperandType>(query_sums_, q[step], power_of_two_pair(0), power_of_two_pair(0));
    }

    template <int kCount>
    DEVICE void apply_to_scores(float (&scores)[kCount], uint32_t keys) const {
        for_each_score<kCount>(keys, [&](int i, row_scaling key) {
            scores[i] = scores[i] * key.scale - key.zero * query_sums_[2 * fragment_half(i)];
        });
    }

    /* `rescale` is the softmax's rescaling for this block, which `out` has already had. */
    template <int kCount, int kOut>
    DEVICE void apply_to_probs(float (&probs)[kCount], float (&out)[kOut], const Rescale &rescale,
                               uint32_t keys) {
#pragma unroll
        for (int first = 0; !kBf16 && first < 2 * kCount; first += kWarp) {
            const int key = (first + lane_index()) % (2 * kCount);
            raise_reference(out, fabsf(shared_at<float2>(keys + key * sizeof(row_scaling)).x));
        }
#pragma unroll
        for (int half = 0; half < 2; half++)
            zero_sums_[half] *= rescale.factor[half];
        for_each_score<kCount>(keys, [&](int i, row_scaling key) {
            zero_sums_[fragment_half(i)] += probs[i] * key.zero;
            probs[i] *= kBf16 ? key.scale : key.scale * inverse_reference_;
        });
    }

    template <int kCount>
    DEVICE void finish(float (&out)[kCount]) const {
        const float zeros[2] = {lanes_sum<4>(zero_sums_[0]), lanes_sum<4>(zero_sums_[1])};
        const float reference = kBf16 ? 1.0F : power_of_two_reciprocal(inverse_reference_);
#pragma unroll
        for (int i = 0; i < kCount; i++)
            out[i] = out[i] * reference - zeros[fragment_half(i)];
    }

  private:
    /* A scale may exceed the reference scale by this factor. Probabilities reach 2^8, so their
     * products stay below f16's largest number. */
    static constexpr float kSlack = 64.0F;

    template <int kCount, class Change>
    static DEVICE void for_each_score(uint32_t keys, Change change) {
#pragma unroll
        for (int first = 0; first < kCount; first += 4) {
            const float4 two = shared_at<float4>(keys + (fragment_column(first) + lane_column()) *
                                                            sizeof(row_scaling));
#pragma unroll
            for (int i = first; i < first + 4; i++)
                change(i, i % 2 ? row_scaling{two.z, two.w} : row_scaling{two.x, two.y});
        }
    }

    /* f16 lacks the range for p * scale. So scales are divided by a reference scale, a power of two
     * near the largest so far, and `finish` multiplies it back. When the reference rises, the
     * output accumulator is rescaled, as it is for a new maximum in the softmax. */
    template <int kCount>
    DEVICE void raise_reference(float (&out)[kCount], float scale) {
        if (RARELY(__any_sync(kAllLanes, scale * inverse_reference_ > kSlack))) {
            const float raised = power_of_two_reciprocal(lanes_max(scale));
            const float factor = raised * power_of_two_reciprocal(inverse_reference_);
#pragma unroll
            for (int i = 0; i < kCount; i++)
                out[i] *= factor;
            inverse_reference_ = raised;
        }
    }

    float query_sums_[4] = {};
    float zero_sums_[2] = {}; /* sum(p * zero) over this lane's columns, for each of its two rows */
    float inverse_reference_ = 0x1p126F;
};
