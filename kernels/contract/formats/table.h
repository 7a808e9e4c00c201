/* The one table of formats: the element types that may hold a row's channels. Type names and sizes,
 * the sets that arguments are checked against, the decode kernels of variants.py, and the switches
 * that load, store or dispatch on a format are all made from it.
 *
 * FORMATS(X, ...) calls X(dtype, name, bits, code, largest, ...) for each row:
 *
 *   name     what attn_dtype_name says. But for f32, NAME.h has NAME_decode and NAME_encode, and
 *            element.h includes it.
 *   bits     of one channel. Narrower channels than a byte share it, the first in the low bits.
 *   code     how the bits stand for a number. In every format, all zero bits stand for 0.
 *   largest  the largest finite code, to which a write with scales by token stretches a row. It is
 *            0 in a format that needs no scale.
 *
 * A channel's value is code * scale - zero. How many channels share a scale, and the scale's type,
 * are not columns, since any format takes any of them: see pool_view and slot_scales. */
#pragma once

#include "contract/features.h"
#include "contract/portable.h"

enum code_kind {
    CODE_FLOAT,
    CODE_SIGNED,
    CODE_UNSIGNED
};

/* clang-format off */

#define HALF_FORMATS(X, ...)                                       \
    X(ATTN_F16,  f16,  16, CODE_FLOAT,    0,     __VA_ARGS__)      \
    X(ATTN_BF16, bf16, 16, CODE_FLOAT,    0,     __VA_ARGS__)

/* The types of outputs, scales and operators' data. */
#define FLOAT_FORMATS(X, ...)                                      \
    X(ATTN_F32,  f32,  32, CODE_FLOAT,    0,     __VA_ARGS__)      \
    HALF_FORMATS(X, __VA_ARGS__)

/* Each needs a Codes in formats/codes.cuh. Those with CODE_FLOAT may hold queries too. */
#define QUANTISED_FORMATS(X, ...)                                  \
    X(ATTN_E4M3, e4m3, 8,  CODE_FLOAT,    448,   __VA_ARGS__)      \
    X(ATTN_E5M2, e5m2, 8,  CODE_FLOAT,    57344, __VA_ARGS__)      \
    X(ATTN_I8,   i8,   8,  CODE_SIGNED,   127,   __VA_ARGS__)      \
    X(ATTN_U4X2, u4x2, 4,  CODE_UNSIGNED, 15,    __VA_ARGS__)

/* These are made for scales by group, and only code with FEATURE_GROUPS knows them: see groups.h. */
#define GROUPED_FORMATS(X, ...)                                    \
    X(ATTN_E2M1X2, e2m1x2, 4, CODE_FLOAT,  6,    __VA_ARGS__)      \
    X(ATTN_Q8_0,   q8_0,   8, CODE_SIGNED, 127,  __VA_ARGS__)      \
    X(ATTN_Q4_0,   q4_0,   4, CODE_SIGNED, 7,    __VA_ARGS__)

/* clang-format on */

enum {
    GGML_CHANNELS = 32 /* in a block of q8_0 or q4_0 */
};

#define FORMATS(X, ...) FLOAT_FORMATS(X, __VA_ARGS__) QUANTISED_FORMATS(X, __VA_ARGS__)

/* All but f32, which needs no decoding. */
#define NARROW_FORMATS(X, ...) HALF_FORMATS(X, __VA_ARGS__) QUANTISED_FORMATS(X, __VA_ARGS__)

/* Says which formats may reach some code. Entry points refuse every other type, so one that arrives
 * is a bug in the library, and the CPU back end stops there. Kernels are given the same parameters,
 * and do not check again: a trap would cost the caller its CUDA context. */
#ifdef __CUDACC__
#define REQUIRE_FORMAT(condition) (void)0
#define FORMAT_FACT HOST_DEVICE constexpr
#else
#define REQUIRE_FORMAT(condition) ((condition) ? (void)0 : __builtin_trap())
#define FORMAT_FACT HOST_DEVICE
#endif

/* ---- The columns ---- */

FORMAT_FACT bool format_has_bits(attn_dtype dtype, int32_t wanted) {
#define OR(format, name, bits, ...) || ((bits) == wanted && dtype == (format))
    return false FORMATS(OR, ) || (MAY_HAVE(FEATURE_GROUPS) && (false GROUPED_FORMATS(OR, )));
#undef OR
}

/* Unlike the others here, this takes no type but a format. */
FORMAT_FACT int32_t format_bits(attn_dtype dtype) {
    const int32_t narrow = format_has_bits(dtype, 4) ? 4 : 8;
    const int32_t other = format_has_bits(dtype, 32) ? 32 : narrow;
    const int32_t bits = format_has_bits(dtype, 16) ? 16 : other;
    REQUIRE_FORMAT(format_has_bits(dtype, bits));
    return bits;
}

FORMAT_FACT float format_largest(attn_dtype dtype) {
#define CASE(format, name, bits, code, largest, ...)                                               \
    case format:                                                                                   \
        return largest;
    switch (dtype) {
        QUANTISED_FORMATS(CASE, )
        GROUPED_FORMATS(CASE, )
    default:
        return 0;
    }
#undef CASE
}

#define OR(format, ...) || dtype == (format)
FORMAT_FACT bool format_is_grouped(attn_dtype dtype) {
    return MAY_HAVE(FEATURE_GROUPS) && (false GROUPED_FORMATS(OR, ));
}

FORMAT_FACT bool format_is_quantised(attn_dtype dtype) {
    return format_is_grouped(dtype) QUANTISED_FORMATS(OR, );
}
#undef OR

FORMAT_FACT bool format_is_ggml(attn_dtype dtype) {
    return dtype == ATTN_Q8_0 || dtype == ATTN_Q4_0;
}

FORMAT_FACT int32_t ggml_block_bytes(attn_dtype dtype) {
    return 2 + (dtype == ATTN_Q8_0 ? GGML_CHANNELS : GGML_CHANNELS / 2);
}

/* An integer code cannot be NaN. */
FORMAT_FACT bool format_is_integer(attn_dtype dtype) {
#define OR(format, name, bits, code, ...) || ((code) != CODE_FLOAT && dtype == (format))
    return false FORMATS(OR, );
#undef OR
}

FORMAT_FACT bool format_has_nan(attn_dtype dtype) {
    return !format_is_integer(dtype) && !format_is_grouped(dtype);
}

FORMAT_FACT bool format_is_unsigned(attn_dtype dtype) {
#define OR(format, name, bits, code, ...) || ((code) == CODE_UNSIGNED && dtype == (format))
    return false FORMATS(OR, );
#undef OR
}

/* Whether two channels share each byte, and so each element of a tensor. */
FORMAT_FACT bool format_is_packed(attn_dtype dtype) {
    return format_has_bits(dtype, 4);
}

/* Not for ggml's formats. */
HOST_DEVICE int32_t channels_per_element(attn_dtype dtype) {
    return format_is_packed(dtype) ? 2 : 1;
}

#define CHECK(format, name, bits, ...)                                                             \
    static_assert((bits) == 4 || (bits) == 8, "loaders and writes take bytes and nibbles alone");
QUANTISED_FORMATS(CHECK, )
#undef CHECK
