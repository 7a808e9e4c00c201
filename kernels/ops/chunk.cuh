/* Neighbouring channels that one thread loads or stores at once. An operator is written once for
 * any chunk, and TYPED_KERNELS makes a kernel of it for each. */
#pragma once

#include "contract/formats/element.h"
#include "ops/grid.cuh"
#include "ptx/cvt.cuh"

/* Channels of a type that is known when compiling, aligned to their size or to a vector. */
template <attn_dtype kDtype, int kCount = VECTOR_BYTES * 8 / format_bits(kDtype)>
struct packed_chunk {
    static constexpr int kChannels = kCount;
    static constexpr int kBytes = kCount * format_bits(kDtype) / 8;
    static constexpr int kWords = (kBytes + 3) / 4;

    uint32_t words[kWords];

    DEVICE void load(const char *row, attn_dtype, int32_t channel) {
        static_assert(kBytes == VECTOR_BYTES, "only whole vectors are loaded");
        const uint4 vector = *(const uint4 *)(row + (size_t)channel * (kBytes / kCount));
        memcpy(words, &vector, kBytes);
    }

    DEVICE void store(char *row, attn_dtype, int32_t channel) const {
        char *to = row + (size_t)channel * kBytes / kCount;
        if constexpr (kBytes == 2)
            *(uint16_t *)to = words[0];
        else if constexpr (kBytes == 4)
            *(uint32_t *)to = words[0];
        else if constexpr (kBytes == 8)
            *(uint2 *)to = {words[0], words[1]};
#pragma unroll
        for (int i = 0; i + 4 <= kWords; i += 4)
            ((uint4 *)to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
    }

    DEVICE float operator[](int i) const {
        if constexpr (kDtype == ATTN_F32)
            return f32_from_bits(words[i]);
        const uint32_t word = words[i / 2];
        if constexpr (kDtype == ATTN_BF16)
            return f32_from_bits(i % 2 ? word & 0xFFFF0000 : word << 16);
        return f16_decode(i % 2 ? word >> 16 : word);
    }

    /* Rounds value(0), value(1), ... to the type. */
    template <class Value>
    static DEVICE packed_chunk of(attn_dtype, Value value) {
        constexpr int kPerWord = 32 / format_bits(kDtype);
        packed_chunk chunk = {};
        if constexpr (kDtype == ATTN_F16 || (kDtype == ATTN_BF16 && PTX_HAS_BF16_CVT)) {
#pragma unroll
            for (int i = 0; i < kWords; i++)
                chunk.words[i] = pack_pair<kDtype>(value(2 * i), value(2 * i + 1));
        } else {
#pragma unroll
            for (int i = 0; i < kCount; i++)
                chunk.words[i / kPerWord] |= element_encode(kDtype, value(i))
                                             << i % kPerWord * format_bits(kDtype);
        }
        return chunk;
    }
};

/* One channel of any type, for views that are not aligned. */
struct single_chunk {
    static constexpr int kChannels = 1;

    float channel_value;

    DEVICE void load(const char *row, attn_dtype dtype, int32_t channel) {
        channel_value = float_load(row, dtype, channel);
    }

    DEVICE void store(char *row, attn_dtype dtype, int32_t channel) const {
        float_store(row, dtype, channel, channel_value);
    }

    DEVICE float operator[](int) const {
        return channel_value;
    }

    template <class Value>
    static DEVICE single_chunk of(attn_dtype dtype, Value value) {
        return {float_round(dtype, value(0))};
    }
};

/* `sum` plus the squares of a chunk's channels. */
template <class Chunk>
DEVICE float add_squares(float sum, const Chunk &chunk) {
#pragma unroll
    for (int i = 0; i < Chunk::kChannels; i++)
        sum += chunk[i] * chunk[i];
    return sum;
}

/* The kernels NAME_any, NAME_f32, NAME_f16 and NAME_bf16, which each run body<Chunk>(params). */
#define TYPED_KERNELS(declaration, name, Params, body)                                             \
    declaration name##_any(const __grid_constant__ Params params) {                                \
        body<single_chunk>(params);                                                                \
    }                                                                                              \
    declaration name##_f32(const __grid_constant__ Params params) {                                \
        body<packed_chunk<ATTN_F32>>(params);                                                      \
    }                                                                                              \
    declaration name##_f16(const __grid_constant__ Params params) {                                \
        body<packed_chunk<ATTN_F16>>(params);                                                      \
    }                                                                                              \
    declaration name##_bf16(const __grid_constant__ Params params) {                               \
        body<packed_chunk<ATTN_BF16>>(params);                                                     \
    }
