/* Conversions between number formats. All round to nearest even. */
#pragma once

#include "ptx/device.cuh"

#define PTX_HAS_BF16_CVT (PTX_ARCH >= 800)
#define PTX_HAS_FP8_CVT (PTX_ARCH >= 890)

DEVICE float cvt_from_f16(uint16_t code) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(code));
    return value;
}

DEVICE uint16_t cvt_to_f16(float value) {
    uint16_t code;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(code) : "f"(value));
    return code;
}

DEVICE uint16_t cvt_to_bf16(float value) {
    uint16_t code;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(code) : "f"(value));
    return code;
}

/* Conversions to 8 bits saturate. */
DEVICE uint8_t cvt_to_i8(float value) {
    int32_t code;
    asm("cvt.rni.sat.s8.f32 %0, %1;" : "=r"(code) : "f"(value));
    return static_cast<uint8_t>(code);
}

DEVICE uint8_t cvt_to_e4m3(float value) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0F), "f"(value));
    return static_cast<uint8_t>(pair);
}

DEVICE uint8_t cvt_to_e5m2(float value) {
    uint16_t pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0F), "f"(value));
    return static_cast<uint8_t>(pair);
}

/* Two values as e5m2 if `e5m2`, and otherwise as e4m3, the first in the low byte. */
DEVICE uint16_t cvt_to_fp8_pair(bool e5m2, float low, float high) {
    uint16_t pair;
    asm("{.reg .pred p; setp.ne.b32 p, %3, 0; cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;"
        "@p cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;}"
        : "=h"(pair)
        : "f"(high), "f"(low), "r"(int{e5m2}));
    return pair;
}

/* Two values as bf16 if `bf16`, and otherwise as f16, the first in the low half. */
DEVICE uint32_t cvt_to_16_bit_pair(bool bf16, float low, float high) {
    uint32_t pair;
    asm("{.reg .pred p; setp.ne.b32 p, %3, 0; cvt.rn.f16x2.f32 %0, %1, %2;"
        "@p cvt.rn.bf16x2.f32 %0, %1, %2;}"
        : "=r"(pair)
        : "f"(high), "f"(low), "r"(int{bf16}));
    return pair;
}

/* The two codes in one half of a word. Unlike a shift, unpacking the word costs no instruction. */
DEVICE uint32_t cvt_e4m3_half_to_f16(uint32_t codes, int half) {
    uint16_t halves[2];
    uint32_t pair;
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[half]));
    return pair;
}

/* Two values in a 16-bit type, the first in the low half. sm75 has f16 alone. */
template <attn_dtype kType>
DEVICE uint32_t pack_pair(float low, float high) {
    uint32_t pair;
#if PTX_ARCH >= 800
#define SPELL(type, to) asm("cvt.rn." type "x2.f32 %0, %1, %2;" : "=r"(to) : "f"(high), "f"(low))
    FOR_16_BIT_TYPE(kType, SPELL, pair);
#undef SPELL
#else
    asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %2; cvt.rn.f16.f32 h, %1; mov.b32 %0, {l, h};}"
        : "=r"(pair)
        : "f"(high), "f"(low));
#endif
    return pair;
}
