/* wgmma: a warpgroup's asynchronous product of 64 x 16 by 16 x N, into registers. */
#pragma once

#include "ptx/device.cuh"

/* An operator is compiled for every architecture, so its sm90 code stands under this test. */
constexpr bool kHasWgmma = PTX_ARCH == 900;

/* The matrix descriptor of a SharedTile, as a wgmma operand. Only its low word varies. */
struct Descriptor {
    uint32_t low;

    /* The high word says that groups of 8 rows are 1,024 bytes apart, with the 128-byte swizzle.
     * `slab_bytes` matters only where one wgmma's operand spans several slabs, as V does. */
    static constexpr uint32_t kHigh = 1024 / 16 | 1U << 30;

    static DEVICE Descriptor of(uint32_t tile, uint32_t slab_bytes) {
        return {tile / 16 + (slab_bytes / 16 << 16)};
    }

    DEVICE uint64_t at(uint32_t bytes) const {
        return static_cast<uint64_t>(kHigh) << 32 | (low + bytes / 16);
    }
};

/* Where step `step` of a product begins in a tile. A step takes 32 bytes of each row, so four span
 * a slab. */
template <class Tile>
DEVICE constexpr uint32_t step_offset(int step) {
    return step / 4 * Tile::kSlabBytes + step % 4 * 32;
}

/* Comes before a group of products, and after any other access to their registers. */
DEVICE void wgmma_fence() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void wgmma_commit() {
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
DEVICE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

/* Keeps the compiler from moving accesses to these registers across a fence or a wait. */
template <int kCount>
DEVICE void pin(float (&registers)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i++)
        asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
DEVICE void pin(uint32_t (&operands)[kCount][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; i++)
        asm volatile("" : "+r"(operands[i / 4][i % 4])::"memory");
}

// clang-format off
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 \
    ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_40 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_48 NAMES_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_96 NAMES_64 \
    ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
    ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_128 NAMES_96 \
    ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
    ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define SUMS_4(as, i) as(d[i]), as(d[i + 1]), as(d[i + 2]), as(d[i + 3])
#define SUMS_8(as, i) SUMS_4(as, i), SUMS_4(as, i + 4)
#define SUMS_16(as, i) SUMS_8(as, i), SUMS_8(as, i + 8)
#define SUMS_32(as, i) SUMS_16(as, i), SUMS_16(as, i + 16)
#define SUMS_40(as, i) SUMS_32(as, i), SUMS_8(as, i + 32)
#define SUMS_48(as, i) SUMS_40(as, i), SUMS_8(as, i + 40)
#define SUMS_64(as, i) SUMS_32(as, i), SUMS_32(as, i + 32)
#define SUMS_96(as, i) SUMS_64(as, i), SUMS_32(as, i + 64)
#define SUMS_128(as, i) SUMS_64(as, i), SUMS_64(as, i + 64)

#define WGMMA(type, n, count) \
    "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_##count "}, "
#define A_IN_REGISTERS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3])

/* wgmma_qk<type, kAdd>(d, a, b): d = a.b^T, plus d if kAdd. `a` is in registers, or a descriptor.
 * Without kAdd, d is only an output of the asm: as an input, its old contents would stay live. */
#define SPELL_WGMMA(type, n, count, operands, d_as, ...) \
    asm volatile(WGMMA(type, n, count) operands ";" : SUMS_##count(d_as, 0) : __VA_ARGS__, "l"(b))
#define DEFINE_QK(n, count, A, operands, transposes, ...) \
    template <attn_dtype kType, bool kAdd> \
    DEVICE void wgmma_qk(float (&d)[count], A, uint64_t b) { \
        if constexpr (kAdd) { \
            FOR_16_BIT_TYPE(kType, SPELL_WGMMA, n, count, operands ", 1, 1, 1, " transposes, "+f", __VA_ARGS__); \
        } else { \
            FOR_16_BIT_TYPE(kType, SPELL_WGMMA, n, count, operands ", 0, 1, 1, " transposes, "=f", __VA_ARGS__); \
        } \
    }

DEFINE_QK(32, 16, uint64_t a, "%16, %17", "0, 0", "l"(a))
DEFINE_QK(64, 32, uint64_t a, "%32, %33", "0, 0", "l"(a))
DEFINE_QK(80, 40, uint64_t a, "%40, %41", "0, 0", "l"(a))
DEFINE_QK(96, 48, uint64_t a, "%48, %49", "0, 0", "l"(a))
DEFINE_QK(32, 16, const uint32_t (&a)[4], "{%16, %17, %18, %19}, %20", "0", A_IN_REGISTERS)
DEFINE_QK(64, 32, const uint32_t (&a)[4], "{%32, %33, %34, %35}, %36", "0", A_IN_REGISTERS)
DEFINE_QK(80, 40, const uint32_t (&a)[4], "{%40, %41, %42, %43}, %44", "0", A_IN_REGISTERS)
DEFINE_QK(96, 48, const uint32_t (&a)[4], "{%48, %49, %50, %51}, %52", "0", A_IN_REGISTERS)
DEFINE_QK(128, 64, const uint32_t (&a)[4], "{%64, %65, %66, %67}, %68", "0", A_IN_REGISTERS)

/* The same for e4m3, which takes 32 channels at once and accumulates with fewer bits than f32. */
#define SPELL_E4M3(n, count, operands, d_as, ...) \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 {" NAMES_##count "}, " \
                 operands ", 1, 1;" : SUMS_##count(d_as, 0) : __VA_ARGS__, "l"(b))
#define DEFINE_QK_E4M3(n, count, A, operands, ...) \
    template <bool kAdd> \
    DEVICE void wgmma_qk_e4m3(float (&d)[count], A, uint64_t b) { \
        if constexpr (kAdd) \
            SPELL_E4M3(n, count, operands ", 1", "+f", __VA_ARGS__); \
        else \
            SPELL_E4M3(n, count, operands ", 0", "=f", __VA_ARGS__); \
    }

DEFINE_QK_E4M3(64, 32, uint64_t a, "%32, %33", "l"(a))
DEFINE_QK_E4M3(64, 32, const uint32_t (&a)[4], "{%32, %33, %34, %35}, %36", A_IN_REGISTERS)
DEFINE_QK_E4M3(128, 64, const uint32_t (&a)[4], "{%64, %65, %66, %67}, %68", A_IN_REGISTERS)

/* wgmma_pv<type>(d, a, b, add): d = a.b, plus d if `add`. `a` is in registers. */
#define SPELL_PV(type, n, count, operands, add_operand) \
    asm volatile("{.reg .pred add; setp.ne.b32 add, " add_operand ", 0;" \
                 WGMMA(type, n, count) operands ", add, 1, 1, 1;}" \
                 : SUMS_##count("+f", 0) : A_IN_REGISTERS, "l"(b), "r"(add))
#define DEFINE_PV(n, count, operands, add_operand) \
    template <attn_dtype kType> \
    DEVICE void wgmma_pv(float (&d)[count], const uint32_t (&a)[4], uint64_t b, int add) { \
        FOR_16_BIT_TYPE(kType, SPELL_PV, n, count, operands, add_operand); \
    }

DEFINE_PV(64, 32, "{%32, %33, %34, %35}, %36", "%37")
DEFINE_PV(80, 40, "{%40, %41, %42, %43}, %44", "%45")
DEFINE_PV(96, 48, "{%48, %49, %50, %51}, %52", "%53")
DEFINE_PV(128, 64, "{%64, %65, %66, %67}, %68", "%69")
DEFINE_PV(192, 96, "{%96, %97, %98, %99}, %100", "%101")
DEFINE_PV(256, 128, "{%128, %129, %130, %131}, %132", "%133")

/* d += a.b, where `a` is a descriptor too. */
template <attn_dtype kType>
DEVICE void wgmma_pv(float (&d)[64], uint64_t a, uint64_t b) {
    FOR_16_BIT_TYPE(kType, SPELL_WGMMA, 128, 64, "%64, %65, 1, 1, 1, 0, 1", "+f", "l"(a));
}
// clang-format on
