/* Dequantising a cache's codes to the MMA's 16-bit operand type: exactly, in registers, and two at
 * a time.
 *
 * Codes<format>::kPacked codes fill 16 bits, so a 32-bit word has 2 * kPacked. pair(word, i) gives
 * codes i and i + kPacked as one MMA register, each as (code - kOffset) / kDivisor. ScaleCorrection
 * undoes the offset and the divisor.
 *
 * No code moves between the halves of a word, since that would cost a shuffle of bytes, so channels
 * come out permuted. Q is permuted to match (QueryChannels), and the output is put back in order
 * when it is stored (accumulator_index). */
#pragma once

#include "common/traits.cuh"
#include "contract/formats/element.h"

/* What codes are dequantised to. */
constexpr attn_dtype kOperandType = Traits::kMmaType;

constexpr bool kBf16 = kOperandType == ATTN_BF16;
template <attn_dtype kType>
constexpr int kMantissa = kType == ATTN_BF16 ? 7 : 10;
template <attn_dtype kType>
constexpr int kBias = kType == ATTN_BF16 ? 127 : 15;
constexpr int kMmaMantissa = kMantissa<kOperandType>;
constexpr int kMmaBias = kBias<kOperandType>;
constexpr uint32_t kBothHalves = 0x00010001;
constexpr uint32_t kBothSigns = 0x8000 * kBothHalves;

template <attn_dtype kType = kOperandType>
DEVICE constexpr uint32_t power_of_two_pair(int exponent) {
    return ((kBias<kType> + exponent) << kMantissa<kType>)*kBothHalves;
}

template <attn_dtype kType = kOperandType>
DEVICE uint32_t subtract_pair(uint32_t a, uint32_t b) {
    return fma_pair<kType>(b, power_of_two_pair<kType>(0) | kBothSigns, a);
}

/* A cache that already has the operand type. Each quantised format has a specialisation. Those
 * of 8 bits also have dequantised(word, low, high): the codes in bytes 2i and 2i + 1 of a word, or
 * in bytes i and i + 2, as a pair of kType, which may be either 16-bit type. */
template <attn_dtype kDtype = kOperandType, attn_dtype kType = kOperandType>
struct Codes {
    static_assert(kDtype == kType, "this format needs a specialisation of Codes");
    static constexpr int kPacked = 1;
    static constexpr int kOffset = 0;
    static constexpr int kDivisor = 1;

    static DEVICE uint32_t pair(uint32_t word, int) {
        return word;
    }
};

/* Converts two fp8 values from f16 to bf16. They have so few mantissa bits that the upper halves of
 * their f32s are exact. */
DEVICE uint32_t bf16_pair_of(uint16_t low_f16, uint16_t high_f16) {
    return __byte_perm(__float_as_uint(f16_decode(low_f16)), __float_as_uint(f16_decode(high_f16)),
                       0x7632);
}

/* The base of an fp8 format. NaNs and infinities are kept. */
template <class Format>
struct Fp8Codes {
    static constexpr int kPacked = 2;
    static constexpr int kOffset = 0;
    static constexpr int kDivisor = 1;

    static DEVICE uint32_t pair(uint32_t word, int i) {
        return Format::dequantised(word, i, i + kPacked);
    }
};

template <attn_dtype kType>
struct Codes<ATTN_E4M3, kType> : Fp8Codes<Codes<ATTN_E4M3, kType>> {
#if PTX_HAS_FP8_CVT
    static DEVICE uint32_t dequantised(uint32_t word, int low, int high) {
        if constexpr (kType == ATTN_BF16)
            return bf16_pair_of(cvt_e4m3_half_to_f16(word, low / 2) >> 16 * (low % 2),
                                cvt_e4m3_half_to_f16(word, high / 2) >> 16 * (high % 2));
        /* Codes that lie two apart are first brought together, by one permutation for both pairs.
         */
        return high == low + 1 ? cvt_e4m3_half_to_f16(word, low / 2)
                               : cvt_e4m3_half_to_f16(__byte_perm(word, 0, 0x3120), low);
    }
#else
    /* Shifts the exponent and mantissa to the low end of the operand type's wider exponent, which
     * is right for subnormals too, and multiplies by a power of two to correct the bias. That alone
     * would read the NaN code as 480, so for that code the addend is all ones, a NaN. The
     * comparison that finds it is in f16 even for bf16, whose bit patterns have the same order. */
    static DEVICE uint32_t dequantised(uint32_t word, int low, int high) {
        constexpr int kShift = kMantissa<kType> - 3;
        const uint32_t moved = sign_extended_bytes(word, low, high) << kShift &
                               (kBothSigns | 0x7F * kBothHalves << kShift);
        const uint32_t nan = magnitudes_above(moved, E4M3_LARGEST * kBothHalves << kShift);
        return fma_pair<kType>(moved, power_of_two_pair<kType>(kBias<kType> - 7), nan);
    }
#endif
};

/* A code is the upper byte of an f16. */
template <attn_dtype kType>
struct Codes<ATTN_E5M2, kType> : Fp8Codes<Codes<ATTN_E5M2, kType>> {
    static DEVICE uint32_t dequantised(uint32_t word, int low, int high) {
        const uint32_t halves = __byte_perm(word, 0, 0x0404 + 0x10 * low + 0x1000 * high);
        return kType == ATTN_BF16 ? bf16_pair_of(halves, halves >> 16) : halves;
    }
};

/* The usual trick for integers: put the byte in the mantissa of a power of two, kBase, whose last
 * place is 1, and then subtract kBase. */
template <attn_dtype kType>
struct Codes<ATTN_I8, kType> {
    static constexpr int kPacked = 2;
    static constexpr int kOffset = 0;
    static constexpr int kDivisor = 1;

    /* bf16's mantissa holds only seven bits. So there the sign bit goes into the exponent of the
     * number that is subtracted, and doubles it. */
    static DEVICE uint32_t pair(uint32_t word, int i) {
        constexpr uint32_t kBase = power_of_two_pair<kType>(kMantissa<kType>);
        constexpr uint32_t kEighth = 0x80 * kBothHalves;
        word >>= 8 * i;
        if constexpr (kType == ATTN_BF16)
            return subtract_pair<kType>(mask_and_flip(word, 0x7F * kBothHalves, kBase),
                                        mask_and_flip(word, kEighth, kBase));
        else
            return subtract_pair<kType>(mask_and_flip(word, 0xFF * kBothHalves, kBase | kEighth),
                                        kBase | kEighth);
    }

    static DEVICE uint32_t dequantised(uint32_t word, int low, int high) {
        return pair(__byte_perm(word, 0, low + 0x100 * high), 0);
    }
};

/* Either nibble of a 16-bit half's low byte can be read in place, as a subnormal number. (In bf16
 * the upper nibble reaches the exponent's lowest bit, where values have the same spacing.) So only
 * the high bytes need a shift. Codes are centred on 0: otherwise the error from rounding a
 * probability would be in proportion to the code, and not to the value that it stands for. */
template <>
struct Codes<ATTN_U4X2> {
    static constexpr int kPacked = 4;
    static constexpr int kOffset = 8;
    static constexpr int kDivisor = 1 << (kMmaMantissa - 1);

    static DEVICE uint32_t pair(uint32_t word, int i) {
        const int shift = i % 2 * 4;
        return fma_pair<kOperandType>(word >> i / 2 * 8 & 0xF * kBothHalves << shift,
                                      power_of_two_pair(kMmaBias - shift),
                                      power_of_two_pair(3 - (kMmaMantissa - 1)) | kBothSigns);
    }
};

/* As for e4m3 before sm89, a code's exponent and mantissa go to the low end of the operand type's
 * exponent, and group_scales.cuh corrects the bias. That takes them further from their sign, so two
 * codes of each half are spread at once: those kApart bits apart, whose fields then do not meet. */
template <>
struct Codes<ATTN_E2M1X2> {
    static constexpr int kPacked = 4;
    static constexpr int kOffset = 0;
    static constexpr int kDivisor = 1;

    static constexpr int kLostExponent = kMmaBias - 1;

    /* The codes times 2^-kLostExponent. */
    static DEVICE uint32_t tiny_pair(uint32_t word, int i) {
        constexpr int kApart = kBf16 ? 4 : 8;
        constexpr uint32_t kMagnitudes = 7 * kBothHalves << (kMmaMantissa - 1);
        const int rise = 12 - 4 * i; /* that takes code i to the top nibble */
        const int sign_rise = rise & ~kApart;
        const int magnitude_rise = sign_rise + (kMmaMantissa - 1) - 12;
        const uint32_t spread =
            select_bits(kMagnitudes | kMagnitudes >> kApart,
                        magnitude_rise < 0 ? word >> -magnitude_rise : word << magnitude_rise,
                        word << sign_rise);
        return spread << (rise & kApart) & (kBothSigns | kMagnitudes);
    }
};

/* The 2 * kPacked consecutive channels of a query that multiply one word of a key's codes. pair(i)
 * gives the same two channels as Codes::pair. */
template <int kPacked>
struct alignas(4 * kPacked) QueryChannels {
    uint32_t words[kPacked];

    /* The run of that `index` in a query that is stored as kStored. Only fp8 is converted. */
    template <attn_dtype kStored>
    static DEVICE QueryChannels load(const char *query, int index) {
        if constexpr (kBytesOf<kStored> == 2) {
            return reinterpret_cast<const QueryChannels *>(query)[index];
        } else {
            static_assert(kPacked == Codes<kStored>::kPacked, "a run is one word of codes");
            const uint32_t codes = reinterpret_cast<const uint32_t *>(query)[index];
            return {{Codes<kStored>::dequantised(codes, 0, 1),
                     Codes<kStored>::dequantised(codes, 2, 3)}};
        }
    }

    DEVICE uint32_t pair(int i) const {
        if constexpr (kPacked == 1)
            return words[0];
        else
            return __byte_perm(words[i / 2], words[(i + kPacked) / 2], i % 2 ? 0x7632 : 0x5410);
    }
};

/* Undoes the permutation of V's channels. A 16-byte chunk of V has 8 * kPacked channels, of which a
 * lane's output accumulator holds 2 * kPacked consecutive ones, from kPacked * lane_column() on.
 * Returns the accumulator index of the i-th of those, in the lane's row `half`. */
template <int kPacked>
DEVICE constexpr int accumulator_index(int chunk, int half, int i) {
    return 4 * (chunk * kPacked + i % kPacked) + 2 * half + i / kPacked;
}
