/* wgmma products of at most 64 columns, whose accumulator is the start of an array of 32 sums. */
#pragma once

#include "ptx/wgmma.cuh"

// clang-format off
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"

/* wgmma_narrow<columns, kAdd>(d, a, b): d = a.b^T in f16, plus d if kAdd. `a` is in registers. */
#define SPELL_NARROW(n, count, operands) \
    if constexpr (kColumns == n && kAdd) \
        SPELL_WGMMA("f16", n, count, operands ", 1, 1, 1, 0", "+f", A_IN_REGISTERS); \
    else if constexpr (kColumns == n) \
        SPELL_WGMMA("f16", n, count, operands ", 0, 1, 1, 0", "=f", A_IN_REGISTERS)

template <int kColumns, bool kAdd>
DEVICE void wgmma_narrow(float (&d)[32], const uint32_t (&a)[4], uint64_t b) {
    static_assert(kColumns == 16 || kColumns == 32 || kColumns == 64, "no such product here");
    SPELL_NARROW(16, 8, "{%8, %9, %10, %11}, %12");
    SPELL_NARROW(32, 16, "{%16, %17, %18, %19}, %20");
    SPELL_NARROW(64, 32, "{%32, %33, %34, %35}, %36");
}
// clang-format on

#undef SPELL_NARROW
