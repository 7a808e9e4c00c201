/* Scales and zeros by token in the wgmma prefill kernel. The K and V warps put each block's into
 * shared memory, and the dequantisers multiply the codes by them.
 *
 * The products may lie outside the range of f16. So there a block is divided by a reference, a
 * power of two, which the consumers multiply back in fp32: K's into the scores, and V's into the
 * output accumulator. V's never falls within a job, so the accumulator seldom needs rescaling. */
#pragma once

#include "formats/token_scales.cuh"
#include "prefill/wgmma/pipeline.cuh"

namespace prefill {

DEVICE bool has_reference(const slot_scales &slots) {
    return Traits::kConverts && !kBf16 && has_token_scales(slots);
}

/* One loading warp's scales, on their way from global to shared memory. Lane i has rows i, i + 32
 * and so on. */
class ScaleLoader {
  public:
    DEVICE ScaleLoader(const run_params &params, bool keys)
        : params_(params), slots_(keys ? params.cache.k_slots : params.cache.v_slots),
          dtype_((keys ? params.cache.k : params.cache.v).dtype), keys_(keys) {}

    /* Starts the loads for the block at `first_key`. A key that is not live, or whose page is bad,
     * gets a scale and zero of 0. */
    DEVICE void fetch(const Job &job, int first_key) {
        if (!has_token_scales(slots_))
            return;
#pragma unroll
        for (int i = 0; i < kOwn; i++) {
            const kv_place place = key_place(params_, job.item, job.inputs.source, job.live,
                                             first_key + i * kWarp + lane_index());
            const bool live =
                place.slot >= 0 && kv_page_is_valid(&params_.cache, place.page, 0, nullptr);
            const auto load = [&](const slot_view &view, bool wanted) {
                return load_number_if(wanted, slot_at(&view, place.page, place.slot, job.item.head),
                                      slots_.dtype == ATTN_F32);
            };
            bits_[i] = {load(slots_.scales, live), load(slots_.zeros, live && slots_.has_zeros)};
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
            if (has_reference(slots_))
                divide_by_reference(rows, opens_job);
            if (lane_index() == 0)
                scales.reference = reference_;
#pragma unroll
            for (int i = 0; i < kOwn; i++)
                scales.rows[i * kWarp + lane_index()] = rows[i];
        }
        pipe.landed(at).arrive();
    }

  private:
    static constexpr int kOwn = kKeys / kWarp;
    static_assert(!Traits::kConverts || kKeys % kWarp == 0, "every lane has as many rows");

    /* Chooses the reference so that no channel passes 2^15, which leaves room for a rotation. Rows
     * that are not finite are left out, so that they spoil no others. */
    DEVICE void divide_by_reference(float2 (&rows)[kOwn], bool opens_job) {
        constexpr float kLeast = 0x1p-110F;
        const float codes = format_is_quantised(dtype_) ? format_largest(dtype_) : 0x1p16F;
        float largest = keys_ || opens_job ? kLeast : reference_;
#pragma unroll
        for (const float2 row : rows) {
            const float size = fmaf(fabsf(row.x), codes * 0x1p-31F, fabsf(row.y) * 0x1p-31F);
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
    const attn_dtype dtype_;
    const bool keys_;
    float reference_ = 1.0F;
    uint2 bits_[kOwn] = {};
};

} // namespace prefill
