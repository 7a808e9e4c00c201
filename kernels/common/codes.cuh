/* Widening a cache's codes to the MMA's type: exactly, in registers, and two at a time.
 *
 * Codes<format>::kPacked codes fill 16 bits. pair(word, i) gives a word's codes i and i + kPacked,
 * each as (code - kCentre) / kUnit. Nothing moves between the halves of a word, so channels come
 * out of order, and the queries and the output follow that order instead: see QueryRun and
 * neighbour. */
#pragma once

#include "common/traits.cuh"

constexpr bool kBf16 = Traits::kQDtype == ATTN_BF16;
constexpr int kMmaMantissa = kBf16 ? 7 : 10;
constexpr int kMmaBias = kBf16 ? 127 : 15;
constexpr uint32_t kBothHalves = 0x00010001;
constexpr uint32_t kBothSigns = 0x8000 * kBothHalves;

DEVICE constexpr uint32_t power_of_two_pair(int exponent) {
    return ((kMmaBias + exponent) << kMmaMantissa) * kBothHalves;
}

/* a * b + c in each half. */
DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
    asm("fma.rn." MMA_TYPE "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

DEVICE uint32_t subtract_pair(uint32_t a, uint32_t b) {
    return fma_pair(b, power_of_two_pair(0) | kBothSigns, a);
}

/* (word & mask) ^ bits. With two constants, the compiler would take two instructions. */
DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}

/* The MMA's own type. */
template <attn_dtype kDtype = Traits::kQDtype>
struct Codes {
    static_assert(kDtype == Traits::kQDtype, "no widening for this format");
    static constexpr int kPacked = 1;
    static constexpr int kCentre = 0;
    static constexpr int kUnit = 1;

    static DEVICE uint32_t pair(uint32_t word, int) {
        return word;
    }
};

/* An fp8's exponent and mantissa move to the low end of the wider exponent, which suits subnormals
 * too, and a product makes up for the bias. Where the exponent does widen, the codes of NaN and
 * infinity read as the next finite numbers would: 480 in e4m3, and 65,536 to 114,688 in e5m2. */
template <int kMantissa, int kBias>
struct Fp8Codes {
    static constexpr int kPacked = 2;
    static constexpr int kCentre = 0;
    static constexpr int kUnit = 1;

    static DEVICE uint32_t pair(uint32_t word, int i) {
        return widened(word, i, i + kPacked);
    }

    /* Any two of a word's codes. */
    static DEVICE uint32_t widened(uint32_t word, int low, int high) {
        if constexpr (kBias == kMmaBias) {
            return __byte_perm(word, 0, 0x0404 + 0x10 * low + 0x1000 * high);
        } else {
            constexpr int kShift = kMmaMantissa - kMantissa;
            uint32_t extended; /* each byte by its sign */
            asm("prmt.b32 %0, %1, 0, %2;"
                : "=r"(extended)
                : "r"(word), "r"(0x8080 + 0x11 * low + 0x1100 * high));
            return fma_pair(extended << kShift & (kBothSigns | 0x7F * kBothHalves << kShift),
                            power_of_two_pair(kMmaBias - kBias), kBothSigns);
        }
    }
};

template <>
struct Codes<ATTN_E4M3> : Fp8Codes<3, 7> {};

template <>
struct Codes<ATTN_E5M2> : Fp8Codes<2, 15> {};

/* A byte goes into the mantissa of a base whose last place is 1, and the base is then taken off. */
template <>
struct Codes<ATTN_I8> {
    static constexpr int kPacked = 2;
    static constexpr int kCentre = 0;
    static constexpr int kUnit = 1;

    /* bf16 has room for seven bits. There the eighth doubles what is taken off. */
    static DEVICE uint32_t pair(uint32_t word, int i) {
        constexpr uint32_t kBase = power_of_two_pair(kMmaMantissa);
        constexpr uint32_t kEighth = 0x80 * kBothHalves;
        word >>= 8 * i;
        if constexpr (kBf16)
            return subtract_pair(mask_and_flip(word, 0x7F * kBothHalves, kBase),
                                 mask_and_flip(word, kEighth, kBase));
        else
            return subtract_pair(mask_and_flip(word, 0xFF * kBothHalves, kBase | kEighth),
                                 kBase | kEighth);
    }
};

/* A nibble in either half of a low byte is a subnormal number, or as good as one, so only every
 * other byte needs a shift. Codes are centred, or else the rounding of a weight would count in
 * proportion to the code, not to the value. */
template <>
struct Codes<ATTN_U4X2> {
    static constexpr int kPacked = 4;
    static constexpr int kCentre = 8;
    static constexpr int kUnit = 1 << (kMmaMantissa - 1);

    static DEVICE uint32_t pair(uint32_t word, int i) {
        const int shift = i % 2 * 4;
        return fma_pair(word >> i / 2 * 8 & 0xF * kBothHalves << shift,
                        power_of_two_pair(kMmaBias - shift),
                        power_of_two_pair(3 - (kMmaMantissa - 1)) | kBothSigns);
    }
};

/* The channels of a query that meet one word of a key's codes. */
template <int kPacked>
struct alignas(4 * kPacked) QueryRun {
    uint32_t words[kPacked];

    DEVICE uint32_t pair(int i) const {
        if constexpr (kPacked == 1)
            return words[0];
        else
            return __byte_perm(words[i / 2], words[(i + kPacked) / 2], i % 2 ? 0x7632 : 0x5410);
    }
};

/* Of the 8 * kPacked channels in each 16 bytes of values, a lane's accumulators hold 2 * kPacked
 * neighbours, from kPacked * lane_column() on. This is the index of its neighbour i. */
template <int kPacked>
DEVICE constexpr int neighbour(int chunk, int half, int i) {
    return 4 * (chunk * kPacked + i % kPacked) + 2 * half + i / kPacked;
}
