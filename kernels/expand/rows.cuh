/* Expanding the rows of one tensor. A task is two chunks of a token's rows, in a few heads. Both
 * channels of each of RoPE's pairs lie in one task, and its heads share the rotations. */
#pragma once

#include "contract/dequantise.h"
#include "expand/choice.cuh"
#include "ops/chunk.cuh"

constexpr int kTaskHeads = 4;
constexpr int kTaskChannels = 2 * EXPAND_CHUNK;

/* Where a token's rows are, and where they go. */
struct Token {
    kv_place place;
    int32_t to;
    int32_t position;
};

/* The token that is `number` among the chosen requests' keys, or their queries. */
DEVICE Token token_of(const cache_view &cache, const Chosen &chosen, bool is_query,
                      int32_t number) {
    const int32_t *before = is_query ? chosen.queries_before : chosen.keys_before;
    const int32_t index = chosen.last_up_to(before, number);
    const Request &request = chosen.requests[index];
    number -= before[index];
    if (is_query)
        return {{0, request.first_token + number},
                request.first_token + number,
                request.first_position + number};
    const int32_t key = number < request.kept ? number : number + request.gap;
    const kv_source source = {request.pages, request.start.page, request.start.slot};
    return {kv_place_of(&cache, &source, key), request.first_slot + key, key};
}

template <attn_dtype kFormat>
class RowTask {
  public:
    /* `part` is below half the row's chunks, rounded up. The first parts are RoPE's. */
    DEVICE RowTask(const expansion_rows &rows, const Token &token, int32_t part)
        : rows_(rows), token_(token), turns_(part * EXPAND_CHUNK < rows.pairs) {
        const int32_t chunks = (rows.front.dim + rows.tail.dim) / EXPAND_CHUNK;
        const int32_t turned = rows.pairs / EXPAND_CHUNK;
        const int32_t first = turns_ ? part : part + turned;
        const int32_t second = turns_ ? part + turned : part + (chunks + 1) / 2;
        channels_[0] = first * EXPAND_CHUNK;
        channels_[1] = (second < chunks ? second : first) * EXPAND_CHUNK;
    }

    /* Returns whether every value fits the copy's type. `rates` has one for each pair. */
    DEVICE bool run(int32_t first_head, const uint64_t *rates, bool is_interleaved) const {
        constexpr int kAtOnce = kWords == 4 ? 2 : kTaskHeads;
        const int32_t end = rows_.first_head + rows_.heads;
        bool fits = true;
        rotation turns[EXPAND_CHUNK];
#pragma unroll 1
        for (int first = 0; first < kTaskHeads && first_head + first < end; first += kAtOnce) {
            Codes codes[kAtOnce];
#pragma unroll
            for (int i = 0; i < kAtOnce; i++)
                codes[i] = load(min(first_head + first + i, end - 1));
            if (turns_ && first == 0)
                find_turns(turns, rates, is_interleaved);
#pragma unroll
            for (int i = 0; i < kAtOnce; i++) {
                if (first_head + first + i >= end)
                    break;
                float values[kTaskChannels];
                fits &= decode(codes[i], values);
                if (turns_ && is_interleaved)
                    turn<2, 1>(values, turns);
                else if (turns_)
                    turn<1, EXPAND_CHUNK>(values, turns);
                store(values, first_head + first + i);
            }
        }
        return fits;
    }

  private:
    static constexpr int kWords = EXPAND_CHUNK * format_bits(kFormat) / 32; /* of a chunk */
    static constexpr bool kByGroup = format_is_grouped(kFormat);

    /* `scaling` holds the bits of a row's scale and zero, or of the scale of each chunk's group. */
    struct Codes {
        alignas(16) uint32_t words[2][kWords];
        uint32_t scaling[2];
    };

    static DEVICE uint32_t scale_bits(const char *at, attn_dtype dtype) {
        if (kByGroup && scale_bytes(dtype) == 1)
            return code8_load(at, 0);
        return dtype == ATTN_F32 ? *reinterpret_cast<const uint32_t *>(at) : code16_load(at, 0);
    }

    /* Rows of 8-bit codes may start on only 4 bytes: see cache_view.by_words. */
    DEVICE Codes load(int32_t head) const {
        const kv_place place = token_.place;
        const slot_scales &slots = rows_.slots;
        char *scales = slot_at(&slots.scales, place.page, place.slot, head);
        Codes codes = {};
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const bool in_tail = channels_[i] >= rows_.front.dim;
            const int32_t channel = channels_[i] - (in_tail ? rows_.front.dim : 0);
            const char *from =
                pool_at(in_tail ? &rows_.tail : &rows_.front, place.page, place.slot, head) +
                channel / EXPAND_CHUNK * sizeof codes.words[i];
            if constexpr (kWords == 4) {
                *reinterpret_cast<uint4 *>(codes.words[i]) =
                    __ldcg(reinterpret_cast<const uint4 *>(from));
            } else {
#pragma unroll
                for (int word = 0; word < kWords; word++)
                    codes.words[i][word] = __ldcg(reinterpret_cast<const uint32_t *>(from) + word);
            }
            if (kByGroup && slots.dtype)
                codes.scaling[i] = scale_bits(group_scale_at(&slots, scales, channel), slots.dtype);
        }
        if (!kByGroup && slots.dtype)
            codes.scaling[0] = scale_bits(scales, slots.dtype);
        if (!kByGroup && slots.has_zeros)
            codes.scaling[1] =
                scale_bits(slot_at(&slots.zeros, place.page, place.slot, head), slots.dtype);
        return codes;
    }

    /* Scaled values may pass f16's range, or be among its subnormals, which have few bits. A row
     * with a zero point and a larger scale has values near 0 that need no more. The upper limit
     * leaves room for a rotation. */
    DEVICE bool decode(const Codes &codes, float (&values)[kTaskChannels]) const {
        constexpr float kLeastNormal = 0x1p-14F, kMost = 0x1p15F;
#pragma unroll
        for (int i = 0; i < kTaskChannels; i++)
            values[i] = code_load(codes.words[i / EXPAND_CHUNK], kFormat, i % EXPAND_CHUNK);
        const attn_dtype dtype = rows_.slots.dtype;
        if (!dtype)
            return true;
        const float first = scale_decode(codes.scaling[0], dtype);
        const float second = scale_decode(codes.scaling[1], dtype);
#pragma unroll
        for (int i = 0; i < kTaskChannels; i++)
            values[i] = kByGroup ? values[i] * (i < EXPAND_CHUNK ? first : second)
                                 : row_scaled({first, second}, values[i]);
        if (rows_.to.dtype != ATTN_F16)
            return true;
        float largest = 0.0F;
#pragma unroll
        for (const float value : values)
            largest = fmaxf(largest, fabsf(value));
        const bool is_coarse = rows_.slots.has_zeros && fabsf(first) >= kLeastNormal;
        return largest <= kMost && (largest >= kLeastNormal || largest == 0.0F || is_coarse);
    }

    /* By the fast sine, whose error on a reduced phase is far below that of rounding to 16 bits. */
    DEVICE void find_turns(rotation (&turns)[EXPAND_CHUNK], const uint64_t *rates,
                           bool is_interleaved) const {
        constexpr int kChunkPairs = EXPAND_CHUNK / 2;
#pragma unroll
        for (int i = 0; i < EXPAND_CHUNK; i++) {
            const int32_t pair = is_interleaved ? channels_[i / kChunkPairs] / 2 + i % kChunkPairs
                                                : channels_[0] + i;
            const int32_t phase = rotation_phase(rates[pair], token_.position);
            __sincosf(phase * static_cast<float>(TWO_PI * 0x1p-32), &turns[i].sin, &turns[i].cos);
        }
    }

    /* Pair i is the values kStep * i and kApart after it. */
    template <int kStep, int kApart>
    static DEVICE void turn(float (&values)[kTaskChannels], const rotation (&turns)[EXPAND_CHUNK]) {
#pragma unroll
        for (int i = 0; i < EXPAND_CHUNK; i++) {
            const float first = values[kStep * i], second = values[kStep * i + kApart];
            values[kStep * i] = first * turns[i].cos - second * turns[i].sin;
            values[kStep * i + kApart] = second * turns[i].cos + first * turns[i].sin;
        }
    }

    DEVICE void store(const float (&values)[kTaskChannels], int32_t head) const {
        const auto store_as = [&](auto chunk) {
#pragma unroll
            for (int i = 0; i < 2; i++)
                chunk.of(0, [&](int j) { return values[i * EXPAND_CHUNK + j]; })
                    .store(token_at(&rows_.to, token_.to, head), 0, channels_[i]);
        };
        if (kFormat == ATTN_F16 || (kFormat != ATTN_BF16 && rows_.to.dtype == ATTN_F16))
            store_as(packed_chunk<ATTN_F16>{});
        else
            store_as(packed_chunk<ATTN_BF16>{});
    }

    const expansion_rows &rows_;
    const Token &token_;
    const bool turns_;
    int32_t channels_[2]; /* the first of each chunk. An odd chunk out is both. */
};

/* The whole grid calls this. Returns false if this thread has failed: see has_failed. */
template <attn_dtype kFormat>
DEVICE bool expand_rows(const expansion_params &params, const Chosen &chosen, int tensor,
                        const uint64_t *rates) {
    const expansion_rows &rows = params.rows[tensor];
    const bool is_query = tensor == EXPANDED_Q;
    const uint32_t parts = ceil_div(rows.front.dim + rows.tail.dim, kTaskChannels);
    const uint32_t token_tasks = parts * ceil_div(rows.heads, kTaskHeads);
    const uint32_t tokens = (is_query ? chosen.queries_before : chosen.keys_before)[chosen.count];
    const uint32_t threads = gridDim.x * EXPAND_THREADS;
    const uint32_t thread = blockIdx.x * EXPAND_THREADS + threadIdx.x;
    bool fits = true;
#pragma unroll 1
    for (uint32_t number = thread / token_tasks, task = thread % token_tasks; number < tokens;) {
        const Token token = token_of(params.cache, chosen, is_query, number);
        if (!is_query && !kv_page_is_valid(&params.cache, token.place.page, 0, nullptr))
            return false;
        fits &=
            RowTask<kFormat>(rows, token, task % parts)
                .run(rows.first_head + task / parts * kTaskHeads, rates, params.rope.interleaved);
        number += (task + threads) / token_tasks;
        task = (task + threads) % token_tasks;
    }
    return fits;
}
