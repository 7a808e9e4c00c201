/* Bringing a key of a grouped cache into a slot of shared memory as 16-bit values. Such a key has
 * 448 or 512 e4m3 codes, a scale for every 64 or more of them, and perhaps a 16-bit tail, as in
 * DeepSeek's rows. The runtime sends any other grouped cache to the fallback.
 *
 * Eight lanes share a row. They copy its tail to where it belongs, and its codes and scales to the
 * start of the row. Once those have landed, they dequantise the codes in place, last line first.
 * `place(line)` must give the shared address of the lane's own chunk in a line of the row, and
 * `place(line, byte)` that of any byte. */
#pragma once

#include "formats/convert.cuh"
#include "mla/rows.cuh"

namespace mla {

constexpr bool kGrouped = MAY_HAVE(FEATURE_GROUPS);
constexpr int kRowLanes = 8;
constexpr int kLineBytes = kRowLanes * kChunkBytes;
constexpr int kLineDim = kLineBytes / 2;
constexpr int kCodeLines = 4;
constexpr int kScaleLine = kCodeLines;
constexpr int kFirstTailLine = 2 * kCodeLines - 1;

/* Where a key is. With a null `codes` it is a row of zeros. */
struct GroupedRow {
    const char *codes;
    const char *tail;
    const char *scales;

    static DEVICE GroupedRow at(const cache_view &cache, kv_place place, int head) {
        return {place.slot < 0 ? nullptr : pool_at(&cache.k, place.page, place.slot, head),
                pool_at(&cache.k_tail, place.page, place.slot, head),
                slot_at(&cache.k_slots.scales, place.page, place.slot, head)};
    }

    /* `lane` is this one's place among the row's eight. */
    template <class Place, class Policy>
    DEVICE void copy(const cache_view &cache, int lane, Place place, Policy policy) const {
        const int at = lane * kChunkBytes;
#pragma unroll
        for (int line = 0; line < kCodeLines; line++)
            copy_chunk(place(line), codes + line * kLineBytes + at,
                       codes && (line + 1 < kCodeLines || line * kLineBytes + at < cache.k.dim),
                       policy);
#pragma unroll
        for (int line = kFirstTailLine; line < kKeyDim / kLineDim; line++) {
            const int in_tail = line * kLineBytes + at - 2 * cache.k.dim;
            copy_chunk(place(line), tail + in_tail, codes && in_tail < cache.k_tail.row_bytes,
                       policy, in_tail >= 0);
        }
        const slot_scales &slots = cache.k_slots;
        const int bytes = codes ? (cache.k.dim >> slots.group_shift) * scale_bytes(slots.dtype) : 0;
        copy_part_of_word(place(kScaleLine), scales + 4 * lane, max(0, min(bytes - 4 * lane, 4)));
    }
};

/* The whole warp calls this, for four rows. Lane i of a row first decodes the scale of line i. */
template <class Place>
DEVICE void dequantise_groups(const cache_view &cache, int lane, Place place) {
    const slot_scales &slots = cache.k_slots;
    const int byte = (lane * kLineDim >> slots.group_shift) * scale_bytes(slots.dtype);
    const uint32_t word = shared_at<uint32_t>(place(kScaleLine, byte / 4 * kChunkBytes));
    const float own = scale_decode(word >> byte % 4 * 8, slots.dtype);
    const auto codes_of = [&](int line, int half) {
        return shared_at<uint2>(place(line, half * kLineDim + lane * 8));
    };
    uint2 next[2] = {codes_of(kCodeLines - 1, 0), codes_of(kCodeLines - 1, 1)};
#pragma unroll
    for (int from = kCodeLines - 1; from >= 0; from--) {
        const uint2 codes[2] = {next[0], next[1]};
        float scales[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (from > 0)
                next[half] = codes_of(from - 1, half);
            scales[half] = __shfl_sync(kAllLanes, own, 2 * from + half, kRowLanes);
        }
        __syncwarp();
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int line = 2 * from + half;
            const uint4 values =
                scaled_codes<Codes<ATTN_E4M3>>({codes[half].x, codes[half].y}, scales[half], 0.0F);
            if (line < kFirstTailLine || line * kLineDim < cache.k.dim)
                shared_at<uint4>(place(line)) = values;
        }
    }
}

} // namespace mla
