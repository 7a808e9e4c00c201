/* Expanding the rows of one tensor. A warp's task is 32 tokens of one head. Each lane first finds
 * one row. The lanes then share the rows' parts, each of two chunks, so that both channels of each
 * of RoPE's pairs lie in one part. */
#pragma once

#include "contract/dequantise.h"
#include "contract/operators.h"
#include "expand/choice.cuh"
#include "expand/words.cuh"
#include "formats/row_numbers.cuh"
#include "ops/chunk.cuh"

constexpr int kPartChannels = 2 * EXPAND_CHUNK;

struct alignas(16) Row {
    const char *front;
    char *to; /* NULL if there is no such row */
    union {
        row_scaling scaling;
        char *group_scales;
    };
    const char *tail; /* less the bytes of the front, so that one offset serves both */
    int32_t position;
};

/* The row of the token that is `number` among the chosen requests' keys, or their queries. Returns
 * false if its page is bad. It asks the L2 cache for narrow codes, of which a warp has too few in
 * flight. */
DEVICE bool find_row(Row &row, const expansion_params &params, const Chosen &chosen, int tensor,
                     int32_t number, int32_t head) {
    const expansion_rows &rows = params.rows[tensor];
    const int32_t *before = tensor == EXPANDED_Q ? chosen.queries_before : chosen.keys_before;
    row.to = nullptr;
    if (number >= before[chosen.count])
        return true;
    const int32_t index = chosen.last_up_to(before, number);
    const Request &request = chosen.requests[index];
    number -= before[index];
    kv_place place = {0, request.first_token + number};
    int32_t to = place.slot;
    row.position = request.first_position + number;
    if (tensor != EXPANDED_Q) {
        const int32_t key = number < request.kept ? number : number + request.gap;
        const kv_source source = {request.pages, request.start.page, request.start.slot};
        place = kv_place_of(&params.cache, &source, key);
        to = request.first_slot + key;
        row.position = key;
        if (!kv_page_is_valid(&params.cache, place.page, 0, nullptr))
            return false;
    }
    const char *front = pool_at(&rows.front, place.page, place.slot, head);
    const int32_t prefetched = format_bits(rows.front.dtype) < 16 ? rows.front.row_bytes : 0;
#pragma unroll 1
    for (int32_t at = 0; at < prefetched; at += kCacheLineBytes / 2)
        prefetch_line(front + at);
    row.front = front;
    row.tail = pool_at(&rows.tail, place.page, place.slot, head) - rows.front.row_bytes;
    row.to = rows.to.base ? token_at(&rows.to, to, head) : const_cast<char *>(front);

    const slot_scales &slots = rows.slots;
    char *scales = slot_at(&slots.scales, place.page, place.slot, head);
    if (format_is_grouped(rows.front.dtype)) {
        row.group_scales = scales;
    } else {
        const bool is_wide = slots.dtype == ATTN_F32;
        const uint32_t scale = load_number_if(slots.dtype, scales, is_wide);
        const uint32_t zero = load_number_if(
            slots.has_zeros, slot_at(&slots.zeros, place.page, place.slot, head), is_wide);
        row.scaling = {slots.dtype ? scale_number(slots.dtype, scale) : 1.0F,
                       scale_number(slots.dtype, zero)};
    }
    return true;
}

DEVICE bool may_pass_f16(const expansion_rows &rows) {
    const attn_dtype dtype = rows.front.dtype;
    return rows.slots.dtype || dtype == ATTN_BF16 || (dtype == ATTN_E5M2 && rows.pairs);
}

/* One lane's part of several of a task's rows. The first parts of a row are those that RoPE turns.
 */
class Part {
  public:
    /* `rates` has one for each of RoPE's pairs. */
    DEVICE Part(const expansion_rows &of, const uint64_t *rates, bool is_interleaved)
        : of_(of), rates_(rates), is_interleaved_(is_interleaved), is_f16_(of.to.dtype == ATTN_F16),
          may_not_fit_(is_f16_ && may_pass_f16(of)), rows_at_once_(divide(kWarp, of.parts.by)) {
        const coordinates at = coordinates_of(lane_index(), of.parts);
        const uint32_t turned = of.pairs / EXPAND_CHUNK;
        first_row_ = at.outer < rows_at_once_ ? at.outer : kWarp;
        turns_ = at.inner < turned;
        chunks_[0] = turns_ ? at.inner : at.inner + turned;
        chunks_[1] = at.inner + (turns_ ? turned : of.parts.length);
        if (chunks_[1] * EXPAND_CHUNK >= of.front.dim + of.tail.dim)
            chunks_[1] = chunks_[0];
    }

    /* Returns whether every value fits the copy's type. A row is loaded while the last is expanded.
     */
    template <attn_dtype kFormat>
    DEVICE bool expand(const Row *rows) const {
        bool fits = true;
        Codes<kFormat> next = load<kFormat>(rows, first_row_);
#pragma unroll 1
        for (int row = first_row_; row < kWarp; row += rows_at_once_) {
            const Codes<kFormat> codes = next;
            next = load<kFormat>(rows, row + rows_at_once_);
            if (rows[row].to)
                fits &= expand_row(codes, rows[row]);
        }
        return fits;
    }

  private:
    template <attn_dtype kFormat>
    struct Codes {
        uint32_t words[2][kChunkWords<kFormat>];
        uint32_t group_scales[2]; /* of one byte */
    };

    /* Rows of 8-bit codes may start on only 4 bytes: see cache_view.by_words. */
    template <attn_dtype kFormat>
    DEVICE Codes<kFormat> load(const Row *rows, int row) const {
        Codes<kFormat> codes = {};
        if (row >= kWarp || !rows[row].to)
            return codes;
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t channel = chunks_[i] * EXPAND_CHUNK;
            const char *from = (channel < of_.front.dim ? rows[row].front : rows[row].tail) +
                               chunks_[i] * uint32_t{sizeof codes.words[i]};
            if constexpr (kChunkWords<kFormat> == 4) {
                const uint4 chunk = __ldcg(reinterpret_cast<const uint4 *>(from));
                memcpy(codes.words[i], &chunk, sizeof chunk);
            } else {
#pragma unroll
                for (int word = 0; word < kChunkWords<kFormat>; word++)
                    codes.words[i][word] = __ldca(reinterpret_cast<const uint32_t *>(from) + word);
            }
            if constexpr (format_is_grouped(kFormat))
                codes.group_scales[i] = __ldca(reinterpret_cast<const uint8_t *>(
                    group_scale_at(&of_.slots, rows[row].group_scales, channel)));
        }
        return codes;
    }

    template <attn_dtype kFormat>
    DEVICE bool expand_row(const Codes<kFormat> &codes, const Row &row) const {
        constexpr bool kByGroup = format_is_grouped(kFormat);
        float values[kPartChannels];
#pragma unroll
        for (int i = 0; i < 2; i++) {
            row_scaling scaling = row.scaling;
            if constexpr (kByGroup)
                scaling = {of_.slots.dtype == ATTN_E8M0 ? e8m0_decode(codes.group_scales[i])
                                                        : e4m3_decode(codes.group_scales[i])};
#pragma unroll
            for (int j = 0; j < EXPAND_CHUNK; j++)
                values[i * EXPAND_CHUNK + j] =
                    row_scaled(scaling, channel_value<kFormat>(codes.words[i], j));
        }
        const bool fits = kByGroup || !may_not_fit_ || fits_f16(values, row);
        if (kFormat == ATTN_BF16 && !of_.to.base)
            return fits;
        if (turns_ && is_interleaved_)
            turn<true>(values, row);
        else if (turns_)
            turn<false>(values, row);
        if (kFormat == ATTN_F16 || is_f16_)
            store<ATTN_F16>(values, row.to);
        else
            store<ATTN_BF16>(values, row.to);
        return fits;
    }

    /* Values may pass f16's range, or be among its subnormals, which have few bits. A row with a
     * zero point and a larger scale has values near 0 that need no more. The upper limit leaves
     * room for a rotation. */
    DEVICE bool fits_f16(const float (&values)[kPartChannels], const Row &row) const {
        constexpr float kLeastNormal = 0x1p-14F, kMost = 0x1p15F;
        float largest = 0.0F;
#pragma unroll
        for (const float value : values)
            largest = fmaxf(largest, fabsf(value));
        const bool is_coarse = of_.slots.has_zeros && fabsf(row.scaling.scale) >= kLeastNormal;
        return largest <= kMost && (largest >= kLeastNormal || largest == 0.0F || is_coarse);
    }

    template <bool kInterleaved>
    DEVICE void turn(float (&values)[kPartChannels], const Row &row) const {
        constexpr int kChunkPairs = EXPAND_CHUNK / 2;
#pragma unroll
        for (int i = 0; i < EXPAND_CHUNK; i++) {
            const int32_t pair = kInterleaved
                                     ? chunks_[i / kChunkPairs] * kChunkPairs + i % kChunkPairs
                                     : chunks_[0] * EXPAND_CHUNK + i;
            const int32_t phase = rotation_phase(rates_[pair], row.position);
            float &first = values[kInterleaved ? 2 * i : i];
            float &second = values[kInterleaved ? 2 * i + 1 : i + EXPAND_CHUNK];
            const rotation turned = rotated(first, second, fast_rotation(phase));
            first = turned.cos;
            second = turned.sin;
        }
    }

    template <attn_dtype kType>
    DEVICE void store(const float (&values)[kPartChannels], char *to) const {
        ASSUME_GLOBAL(to);
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const auto value = [&](int j) { return values[i * EXPAND_CHUNK + j]; };
            packed_chunk<kType>::of(kType, value).store(to + chunks_[i] * VECTOR_BYTES, kType, 0);
        }
    }

    const expansion_rows &of_;
    const uint64_t *const rates_;
    const bool is_interleaved_;
    const bool is_f16_;
    const bool may_not_fit_;
    const int rows_at_once_; /* that the warp takes */
    int first_row_;
    bool turns_;
    uint32_t chunks_[2]; /* an odd chunk out is both */
};

DEVICE bool expand_task(const Part &part, attn_dtype dtype, const Row *rows) {
#define CASE(format, ...)                                                                          \
    if (dtype == format)                                                                           \
        return part.expand<format>(rows);
    NARROW_FORMATS(CASE, )
#undef CASE
    return part.expand<ATTN_E2M1X2>(rows);
}

/* The whole grid calls this. It returns false if the thread has failed: see has_failed. Keys go
 * last, so that they are the likeliest to stay in the L2 cache. */
DEVICE bool expand_rows(const expansion_params &params, const Chosen &chosen,
                        const uint64_t *rates) {
    constexpr int kWarps = EXPAND_THREADS / kWarp;
    __shared__ Row rows_of_warps[kWarps][kWarp];
    Row *rows = rows_of_warps[warp_index()];
    bool succeeds = true;
    int32_t task = blockIdx.x + gridDim.x * warp_index();
#pragma unroll 1
    for (int tensor = EXPANDED_TENSORS - 1; tensor >= 0; tensor--) {
        const expansion_rows &of = params.rows[tensor];
        const int32_t *before = tensor == EXPANDED_Q ? chosen.queries_before : chosen.keys_before;
        const int32_t tasks = ceil_div(before[chosen.count], kWarp) * of.heads.length;
#pragma unroll 1
        for (; task < tasks; task += gridDim.x * kWarps) {
            const coordinates at = coordinates_of(task, of.heads);
            succeeds &= find_row(rows[lane_index()], params, chosen, tensor,
                                 at.outer * kWarp + lane_index(), of.first_head + at.inner);
            __syncwarp();
            succeeds &= expand_task(Part(of, rates, params.rope.interleaved), of.front.dtype, rows);
            __syncwarp();
        }
        task -= tasks;
    }
    return succeeds;
}
