/* Scales by group for a cache of e2m1 codes: a byte, e4m3 or e8m0, for every 16 or 32 channels. The
 * product of a code and such a scale is exact in the operand type, so scales are applied to K and V
 * as those are dequantised. The runtime sends other scales to the fallback. */
#pragma once

#include "common/copy.cuh"
#include "contract/dequantise.h"
#include "formats/codes.cuh"

constexpr bool kScalesByGroup = Traits::kKvDtype == ATTN_E2M1X2;

/* Bytes `low` and `high` of a word of scales, as a pair of the operand type. In bf16 the least e8m0
 * scale, 2^-127, becomes 0. */
DEVICE uint32_t scale_pair(attn_dtype dtype, uint32_t word, int low, int high) {
    if (!kBf16 || dtype == ATTN_E4M3)
        return Codes<ATTN_E4M3>::dequantised(word, low, high);
    const uint32_t bytes = __byte_perm(word, 0, 0x4040 + low + 0x100 * high);
    const uint32_t is_nan = (bytes + kBothHalves) >> 8 & kBothHalves;
    return bytes << 7 | is_nan;
}

DEVICE uint32_t multiply_pair(uint32_t a, uint32_t b) {
    return fma_pair<kOperandType>(a, b, kBothSigns);
}

/* A word's 8 codes in their order, times the scale in the low byte of `scale`. Each code's three
 * low bits select the bytes of its magnitude from a table. */
DEVICE uint4 scaled_e2m1(uint32_t codes, attn_dtype scale_dtype, uint32_t scale) {
    constexpr uint64_t kHighBytes = kBf16 ? 0x404040403F3F3F00 : 0x464442403E3C3800;
    constexpr uint64_t kLowBytes = kBf16 ? 0xC0804000C0800000 : 0;
    const uint32_t factor = scale_pair(scale_dtype, scale * 0x101, 0, 1);
    uint32_t pairs[4];
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const auto look_up = [&](uint64_t table) {
            return permute_bytes(static_cast<uint32_t>(table), table >> 32,
                                 (codes & 0x77777777) >> 16 * half);
        };
        const uint32_t signs = permute_bytes(codes << 4, codes, half ? 0xFBEA : 0xD9C8);
        const uint32_t high = look_up(kHighBytes) | (signs & 0x80808080);
        const uint32_t low = kBf16 ? look_up(kLowBytes) : 0;
        pairs[2 * half] = multiply_pair(__byte_perm(low, high, 0x5140), factor);
        pairs[2 * half + 1] = multiply_pair(__byte_perm(low, high, 0x7362), factor);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

/* Copies a row's bytes of scales to shared memory, of which there are at most kMost. The rest of
 * those become 0. */
template <int kMost>
DEVICE void copy_scale_bytes(uint32_t to, const char *from, int bytes) {
#pragma unroll
    for (int at = 0; at < kMost; at += 4)
        copy_part_of_word(to + at, from + at, max(0, min(bytes - at, 4)));
}

/* The scales of a decode block of kKeys keys, in shared memory. Once decoded, a key has one number
 * of the operand type for every 16 channels. A chunk of codes has 32 channels, and the scales of
 * every chunk's first half come before those of the second, so that one load serves a lane.
 *
 * One multiplication both corrects a code's exponent and scales it, so the scales are stored times
 * a large power of two. To leave them room, K and V come out 2^kHeadroom too small, which `restore`
 * undoes in fp32. An e8m0 scale above 2^64 would still overflow, and is read as NaN. A test in the
 * loop would cost a tenth of its speed. So the loop runs again if it has met one, with `lowering`
 * more bits of headroom. */
template <int kKeys>
class GroupScales {
  public:
    static constexpr int kChunks = Traits::kQkDim <= 128 ? 4 : 8; /* of a row */
    static constexpr int kRowBytes = 4 * kChunks;

    static constexpr int kHeadroom = kBf16 ? 63 : 7;

    /* Lane i passes the place of key i. A key that is not `live` gets scales of 0. */
    static DEVICE void fetch(const slot_scales &slots, int dim, kv_place place, int head, bool live,
                             uint32_t rows) {
        const char *from = slot_at(&slots.scales, place.page, place.slot, head);
        if (lane_index() < kKeys)
            copy_scale_bytes<2 * kChunks>(rows + lane_index() * kRowBytes, from,
                                          live ? dim >> slots.group_shift : 0);
    }

    /* Follows the wait for this lane's copies. */
    static DEVICE void decode(const slot_scales &slots, uint32_t rows, int lowering) {
        if (lane_index() >= kKeys)
            return;
        const uint32_t row = rows + lane_index() * kRowBytes;
        const Half bytes = shared_at<Half>(row);
        const bool by_32 = slots.group_shift == 5;
        Half halves[2];
#pragma unroll
        for (int i = 0; i < kChunks / 2; i++) {
            const uint32_t doubled = __byte_perm(bytes.words[i / 2], 0, i % 2 ? 0x3322 : 0x1100);
            const uint32_t word = by_32 ? doubled : bytes.words[i];
            halves[0].words[i] = raised(scale_pair(slots.dtype, word, 0, 2), lowering);
            halves[1].words[i] = raised(scale_pair(slots.dtype, word, 1, 3), lowering);
        }
        shared_at<Half>(row) = halves[0];
        shared_at<Half>(row + sizeof(Half)) = halves[1];
    }

    DEVICE explicit GroupScales(uint32_t rows) : rows_(rows) {}

    /* For QK, where a lane's word has 8 channels of one of the eight keys from `first` on. */
    DEVICE uint32_t of_keys(int first, int chunk) const {
        const uint32_t word =
            half_of(first + lane_index() / 4, lane_index() / 2 % 2).words[chunk / 2];
        return __byte_perm(word, 0, chunk % 2 ? 0x3232 : 0x1010);
    }

    /* For PV, where it has 4 channels of each of two neighbouring keys. */
    DEVICE uint32_t of_values(int first, int chunk) const {
        const auto word = [&](int i) {
            return half_of(first + lane_column() + i, lane_index() / 16).words[chunk / 2];
        };
        return __byte_perm(word(0), word(1), chunk % 2 ? 0x7632 : 0x5410);
    }

    /* Format::pair, with the scales applied. */
    template <class Format>
    static DEVICE uint32_t pair(uint32_t word, int i, uint32_t scales) {
        return multiply_pair(Format::tiny_pair(word, i), scales);
    }

    template <int kCount>
    static DEVICE void restore(float (&sums)[kCount], int lowering) {
#pragma unroll
        for (float &sum : sums)
            sum *= f32_from_bits((127 + kHeadroom + lowering) << 23);
    }

    /* The lowering that a key's scales need. */
    static DEVICE int lowering_for(const slot_scales &slots, int dim, kv_place place, int head) {
        constexpr int kLargestCode = 127 + 64;
        const char *codes = slot_at(&slots.scales, place.page, place.slot, head);
        int lowering = 0;
#pragma unroll 1
        for (int i = 0; slots.dtype == ATTN_E8M0 && i < dim >> slots.group_shift; i++) {
            const uint8_t code = codes[i];
            lowering = code == UINT8_MAX ? lowering : max(lowering, code - kLargestCode);
        }
        return lowering;
    }

  private:
    /* Zero times the product turns an infinity into NaN, and adds nothing to any other number. */
    static DEVICE uint32_t raised(uint32_t scales, int lowering) {
        constexpr int kExponent = Codes<ATTN_E2M1X2>::kLostExponent - kHeadroom;
        const uint32_t product = multiply_pair(scales, power_of_two_pair(kExponent - lowering));
        return kBf16 ? fma_pair<kOperandType>(product, 0, product) : product;
    }

    struct alignas(2 * kChunks) Half {
        uint32_t words[kChunks / 2];
    };

    DEVICE Half half_of(int key, int half) const {
        return shared_at<Half>(rows_ + key * kRowBytes + half * sizeof(Half));
    }

    const uint32_t rows_;
};

/* In place of GroupScales, for any other cache. */
struct NoGroupScales {
    static constexpr int kRowBytes = sizeof(row_scaling);

    DEVICE explicit NoGroupScales(uint32_t = 0) {}

    DEVICE uint32_t of_keys(int, int) const {
        return 0;
    }

    DEVICE uint32_t of_values(int, int) const {
        return 0;
    }

    template <class Format>
    static DEVICE uint32_t pair(uint32_t word, int i, uint32_t) {
        return Format::pair(word, i);
    }

    template <int kCount>
    static DEVICE void restore(float (&)[kCount], int) {}
};

template <int kKeys>
using BlockScales = std::conditional_t<kScalesByGroup, GroupScales<kKeys>, NoGroupScales>;
