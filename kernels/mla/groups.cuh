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

/* Copies the codes and the tail of a key_row. `lane` is this one's place among the row's eight. */
template <class Place, class Policy>
DEVICE void copy_codes_and_tail(const Row &row, int lane, Place place, Policy policy) {
    const int at = lane * kChunkBytes;
    const bool exists = row.front != nullptr;
#pragma unroll
    for (int line = 0; line < kCodeLines; line++)
        copy_chunk(place(line), row.front + at + line * kLineBytes,
                   exists && (line + 1 < kCodeLines || line * kLineBytes + at < row.front_bytes),
                   policy);
#pragma unroll
    for (int line = kFirstTailLine; line < kKeyDim / kLineDim; line++) {
        const int in_row = line * kLineBytes + at - row.front_bytes;
        copy_chunk(place(line), row.tail + in_row, exists && in_row < row.bytes, policy,
                   in_row >= row.front_bytes);
    }
}

/* Copies every `step`th word of a key's scales, from `first` on, each to a chunk of its own. A key
 * that does not exist gets zeros. */
template <class Place>
DEVICE void copy_scales(const cache_view &cache, kv_place key, int head, bool exists, int first,
                        int step, Place place) {
    const slot_scales &slots = cache.k_slots;
    const char *scales = slot_at(&slots.scales, key.page, key.slot, head);
    const int bytes = (cache.k.dim >> slots.group_shift) * scale_bytes(slots.dtype);
#pragma unroll 1
    for (int word = first; 4 * word < bytes; word += step)
        copy_part_of_word(place(kScaleLine, word * kChunkBytes), scales + 4 * word,
                          exists ? min(bytes - 4 * word, 4) : 0);
}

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
