/* Scales and zeros by token in the wgmma prefill kernel. The K and V warps put each block's into
 * shared memory, and the dequantisers multiply the codes by them.
 *
 * Rounding a key's products would move its scores, the more the larger those are. So each key is
 * divided by a factor (see take_range_factor), which the consumers multiply into the scores in
 * fp32.
 *
 * V's products may lie outside the range of f16. So there a block is divided by a reference, a
 * power of two, which the consumers multiply back into the output accumulator. It never falls
 * within a job, so the accumulator seldom needs rescaling. */
#pragma once

#include "formats/token_scales.cuh"
#include "prefill/wgmma/pipeline.cuh"

namespace prefill {

DEVICE bool has_reference(const slot_scales &slots) {
    return Traits::kConverts && !kBf16 && has_token_scales(slots);
}

template <int kCount>
DEVICE void apply_factors(float (&scores)[kCount], const BlockScales &keys) {
    const uint32_t own = shared_address(keys.factors) + lane_column() * sizeof(float);
#pragma unroll
    for (int first = 0; first < kCount; first += 4) {
        const float2 two = shared_at<float2>(own + fragment_column(first) * sizeof(float));
#pragma unroll
        for (int i = first; i < first + 4; i++)
            scores[i] *= i % 2 ? two.y : two.x;
    }
}

/* How the dequantisers find a row's scale and zero. */
struct Unscaled {
    DEVICE row_scaling of(uint32_t) const {
        return {1.0F, 0.0F};
    }
};

struct Scaled {
    uint32_t rows; /* the shared address of BlockScales::rows */

    DEVICE row_scaling of(uint32_t row) const {
        const float2 both = shared_at<float2>(rows + row * sizeof(float2));
        return {both.x, both.y};
    }
};

/* One loading warp's scales, on their way from global to shared memory. Each lane has a few
 * neighbouring rows. */
class ScaleLoader {
  public:
    DEVICE ScaleLoader(const run_params &params, bool keys)
        : params_(params), slots_(keys ? params.cache.k_slots : params.cache.v_slots),
          largest_code_(largest_code(params.cache.v.dtype)), keys_(keys) {}

    /* Starts the loads for the block at `first_key`. A key that is not live, or whose page is bad,
     * gets a scale and zero of 0. This warp's instructions limit the kernel, so in a block that
     * `is_live`, if a lane's rows share a page, it looks up only the first. */
    DEVICE void fetch(const Job &job, int first_key, bool is_live) {
        if (!has_token_scales(slots_))
            return;
        const int own = first_key + kOwn * fresh_lane();
        if (RARELY(!is_live ||
                   (cache_is_paged(&params_.cache) && params_.cache.page_size % kOwn))) {
#pragma unroll
            for (int i = 0; i < kOwn; i++)
                load<1>(&bits_[i], job,
                        key_place(params_, job.item, job.inputs.source, job.live, own + i));
        } else {
            load<kOwn>(bits_, job,
                       kv_place_of(&params_.cache, &job.inputs.source, own + job.gap()));
        }
    }

    /* Stores what `fetch` brought, once the stage is free, and arrives. */
    template <class Pipe>
    DEVICE void publish(Pipe &pipe, Cursor<kStages> at, bool opens_job) {
        if (has_token_scales(slots_)) {
            float2 rows[kOwn];
#pragma unroll
            for (int i = 0; i < kOwn; i++)
                rows[i] = {scale_number(slots_.dtype, bits_[i].x),
                           scale_number(slots_.dtype, bits_[i].y)};
            BlockScales &scales = pipe.scales[at.stage()];
            if (keys_) {
#pragma unroll
                for (int i = 0; i < kOwn; i++)
                    scales.factors[kOwn * lane_index() + i] = take_range_factor(rows[i]);
            } else if (has_reference(slots_)) {
                divide_by_reference(rows, opens_job);
                if (lane_index() == 0)
                    scales.reference = reference_;
            }
#pragma unroll
            for (int i = 0; i < kOwn; i++)
                scales.rows[kOwn * lane_index() + i] = rows[i];
        }
        pipe.landed(at).arrive();
    }

  private:
    static constexpr int kOwn = kKeys / kWarp;
    static_assert(!Traits::kConverts || (kKeys % kWarp == 0 && 8 % kOwn == 0),
                  "every lane has as many rows, and the first key of a block is a multiple of 8");

    static DEVICE float largest_code(attn_dtype dtype) {
        return format_is_quantised(dtype) ? format_largest(dtype) : 0x1p16F;
    }

    template <int kRows>
    DEVICE void load(uint2 *to, const Job &job, kv_place first) const {
        const bool live =
            first.slot >= 0 && kv_page_is_valid(&params_.cache, first.page, 0, nullptr);
        const char *scales = slot_at(&slots_.scales, first.page, first.slot, job.item.head);
        const char *zeros = slot_at(&slots_.zeros, first.page, first.slot, job.item.head);
        const bool wide = slots_.dtype == ATTN_F32;
#pragma unroll
        for (int i = 0; i < kRows; i++)
            to[i] = {load_number_if(live, scales + i * slots_.scales.slot_stride, wide),
                     load_number_if(live && slots_.has_zeros, zeros + i * slots_.zeros.slot_stride,
                                    wide)};
    }

    /* Chooses the reference so that no channel passes 2^15. Rows that are not finite are left out,
     * so that they spoil no others. */
    DEVICE void divide_by_reference(float2 (&rows)[kOwn], bool opens_job) {
        constexpr float kLeast = 0x1p-110F;
        float largest = opens_job ? kLeast : reference_;
#pragma unroll
        for (const float2 row : rows) {
            const float size =
                fmaf(fabsf(row.x), largest_code_ * 0x1p-31F, fabsf(row.y) * 0x1p-31F);
            largest = size <= FLT_MAX ? fmaxf(largest, fminf(size * 0x1p17F, 0x1p120F)) : largest;
        }
        reference_ = __int_as_float(warp_max(__float_as_int(largest)) & F32_INFINITY);
        const float inverse = power_of_two_reciprocal(reference_);
#pragma unroll
        for (float2 &row : rows)
            row = {row.x * inverse, row.y * inverse};
    }

    const run_params &params_;
    const slot_scales &slots_;
    const float largest_code_; /* of V */
    const bool keys_;
    float reference_ = 1.0F;
    uint2 bits_[kOwn] = {};
};

} // namespace prefill
