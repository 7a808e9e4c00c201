/* What the indexer and top-k do to each score: arithmetic that treats NaN in a fixed way, and
 * accesses that have no branch. */
#pragma once

#include "ptx/device.cuh"

/* max(0, x), or NaN if x is. */
DEVICE float max_with_zero_or_nan(float x) {
#if PTX_ARCH >= 800
    asm("max.NaN.f32 %0, %0, 0f00000000;" : "+f"(x));
    return x;
#else
    return x < 0 ? 0.0F : x;
#endif
}

/* The bits of x + 0. So -0 becomes 0, and every NaN becomes 0x7FFFFFFF. */
DEVICE uint32_t canonical_bits(float x) {
    asm("add.rn.f32 %0, %0, 0f00000000;" : "+f"(x));
    return __float_as_uint(x);
}

/* Loads from[index], past the L1 cache, if index < count, and otherwise gives all ones. It has no
 * branch, so a run of these loads is in flight together. */
template <class Word>
DEVICE uint32_t load_or_ones(const Word *from, int index, int count) {
    uint32_t bits = UINT32_MAX;
    if constexpr (sizeof(Word) == 4)
        asm volatile("{.reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.cg.b32 %0, [%1];}"
                     : "+r"(bits)
                     : "l"(from + index), "r"(index), "r"(count));
    else
        asm volatile("{.reg .pred p; setp.lt.s32 p, %2, %3; @p ld.global.cg.u16 %0, [%1];}"
                     : "+r"(bits)
                     : "l"(from + index), "r"(index), "r"(count));
    return bits;
}

/* Stores 16 aligned bytes, by a predicate and not a branch. */
DEVICE void store_if(bool wanted, float *to, const float (&values)[4]) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.v4.f32 [%0], {%1, %2, %3, %4};}" ::"l"(
            to),
        "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(int{wanted}));
}
