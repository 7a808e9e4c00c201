/* A thread's part in bringing a row of any format into a slot, for a kernel of the general tier. As
 * in formats/convert.cuh, the codes of each 8 channels land at the start of their own chunk, and
 * the thread that copied them converts them in place, with the row's scale and zero. */
#pragma once

#include "mla/mma/block.cuh"

namespace mla {

class RowConverter {
  public:
    /* `first` is the shared address of the thread's first chunk, which is chunk `lane` of the row.
     */
    static DEVICE void copy(const Row &row, attn_dtype dtype, bool by_words, uint32_t first,
                            int lane) {
        const int bytes = piece_bytes(dtype);
#pragma unroll
        for (int line = 0; line < kLines; line++) {
            const int at = (line * kRowLanes + lane) * bytes;
            const uint32_t to = first + line * kLineBytes;
            const bool read = row.front && at < row.bytes;
            copy_piece(to, row.address(at), by_words ? 4 : bytes, read);
            copy_word(to + 4, row.address(at) + 4, false, read, by_words);
        }
    }

    static DEVICE void convert(attn_dtype dtype, bool has_scales, float2 scaling, uint32_t first) {
        const auto convert_as = [&](auto format) {
#pragma unroll
            for (int line = 0; line < kLines; line++) {
                uint4 &chunk = shared_at<uint4>(first + line * kLineBytes);
                chunk = scaled_codes<decltype(format)>(chunk, scaling.x, scaling.y);
            }
        };
        if (dtype == kOperandType && has_scales)
            convert_as(Codes<>{});
        with_codes(dtype, convert_as);
    }

    /* Starts the loads of a key's scales and zeros, both of K and of V. */
    DEVICE void fetch_scales(const cache_view &cache, kv_place place, int head, bool live) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const slot_scales &slots = i ? cache.v_slots : cache.k_slots;
            const auto load = [&](bool exists, const slot_view &view) {
                return load_number_if(live && exists, slot_at(&view, place.page, place.slot, head),
                                      slots.dtype == ATTN_F32);
            };
            bits_[i] = {load(slots.dtype, slots.scales), load(slots.has_zeros, slots.zeros)};
        }
    }

    /* Converts the row of K, or of V, whose scales were fetched last. It divides the row by a
     * factor: see take_range_factor. A row of K sets the factors of both. */
    DEVICE void convert_key(const cache_view &cache, bool is_value, uint32_t first,
                            row_scaling (&factors)[2][kKeys], int row) const {
        float2 scalings[2];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const slot_scales &slots = i ? cache.v_slots : cache.k_slots;
            scalings[i] = {slots.dtype ? scale_number(slots.dtype, bits_[i].x) : 1.0F,
                           scale_number(slots.dtype, bits_[i].y)};
            if (ScaleCorrection<Codes<>>::applies(slots)) {
                const float factor = take_range_factor(scalings[i]);
                if (!is_value && threadIdx.x % kRowLanes == 0)
                    factors[i][row] = {factor, 0.0F};
            }
        }
        convert((is_value ? cache.v : cache.k).dtype,
                (is_value ? cache.v_slots : cache.k_slots).dtype,
                is_value ? scalings[1] : scalings[0], first);
    }

  private:
    static constexpr int kLines = kKeyDim / kLineDim;

    uint2 bits_[2];
};

} // namespace mla
