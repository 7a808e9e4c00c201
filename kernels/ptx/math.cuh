/* Approximate functions, arithmetic on pairs of 16-bit numbers, and masking a score. */
#pragma once

#include "ptx/device.cuh"

DEVICE float approx_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

/* 1 / (1 + 2^x). */
DEVICE float approx_inverse_of_one_plus_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

DEVICE float approx_tanh(float x) {
    float result;
    asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

/* a * b + c, in each 16-bit half of the words. */
template <attn_dtype kType>
DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
#define SPELL(type, sum) asm("fma.rn." type "x2 %0, %0, %1, %2;" : "+r"(sum) : "r"(b), "r"(c))
    FOR_16_BIT_TYPE(kType, SPELL, a);
#undef SPELL
    return a;
}

/* 0xFFFF in each half of `pair` whose magnitude, read as f16, is above that half of `limits`. */
DEVICE uint32_t magnitudes_above(uint32_t pair, uint32_t limits) {
    uint32_t above;
    asm("{.reg .b32 size; abs.f16x2 size, %1; set.gt.u32.f16x2 %0, size, %2;}"
        : "=r"(above)
        : "r"(pair), "r"(limits));
    return above;
}

/* (word & mask) ^ bits as one instruction. For two constants, the compiler would emit two. */
DEVICE uint32_t mask_and_flip(uint32_t word, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
}

/* The bits of `ones` where the mask has ones, and elsewhere those of `zeros`. The compiler would
 * merge this with a later mask, and then not share it among that mask's uses. */
DEVICE uint32_t select_bits(uint32_t mask, uint32_t ones, uint32_t zeros) {
    asm("lop3.b32 %0, %0, %1, %2, 0xE4;" : "+r"(ones) : "r"(zeros), "r"(mask));
    return ones;
}

/* prmt itself. Unlike __byte_perm, it fills a byte with its source's sign if the top bit of its
 * nibble of `selector` is set. */
DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
    uint32_t bytes;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(bytes) : "r"(low), "r"(high), "r"(selector));
    return bytes;
}

/* Bytes `low` and `high` of a word, each sign-extended to 16 bits. */
DEVICE uint32_t sign_extended_bytes(uint32_t word, int low, int high) {
    return permute_bytes(word, 0, 0x8080 + 0x11 * low + 0x1100 * high);
}

/* base + index * stride as one instruction. Written in C++, the compiler would add up the terms of
 * `base` anew at each use. */
DEVICE const char *strided_address(const char *base, uint32_t index, uint32_t stride) {
    const char *address;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(index), "r"(stride), "l"(base));
    return address;
}

/* Makes a score -inf unless `word` has `bit`. From C, nvcc tests bits 0 and 15 in other ways than
 * the rest, and ptxas then cannot turn a whole byte into predicates at once. */
DEVICE void hide_unless(float &score, uint32_t word, uint32_t bit) {
    asm volatile("{\n"
                 ".reg .pred shown;\n"
                 ".reg .b32 own;\n"
                 "and.b32 own, %1, %2;\n"
                 "setp.ne.b32 shown, own, 0;\n"
                 "selp.f32 %0, %0, 0fFF800000, shown;\n"
                 "}"
                 : "+f"(score)
                 : "r"(word), "r"(bit));
}
