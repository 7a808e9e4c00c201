/* Global memory: cache hints, and loads and atomics with a memory order or a predicate. */
#pragma once

#include "ptx/device.cuh"

constexpr int kCacheLineBytes = 128;

/* Whether copied data will be read again. kNever asks the L2 cache to evict it first. */
enum class Reuse {
    kLikely,
    kNever
};

/* When the L2 cache should evict what a copy reads. sm75 has no policies, and ignores these. */
struct NoPolicy {};

/* In place of a policy, for a copy of what other warps of the block copy too. */
struct ThroughL1 {};

struct L2Policy {
    uint64_t word;
};

/* For data that passes through once. */
DEVICE L2Policy evict_first() {
    L2Policy policy = {};
#if PTX_ARCH >= 800
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy.word));
#endif
    return policy;
}

DEVICE L2Policy evict_normal() {
    L2Policy policy = {};
#if PTX_ARCH >= 800
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy.word));
#endif
    return policy;
}

/* If `wanted`, gives up the contents of the line that holds `at`. Like a store, this needs ordering
 * after the loads of other threads. */
DEVICE void discard_line_if(bool wanted, const void *at) {
#if PTX_ARCH >= 800
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p discard.global.L2 [%0], 128;}" ::"l"(
                     reinterpret_cast<int64_t>(at) & -kCacheLineBytes),
                 "r"(int{wanted})
                 : "memory");
#endif
}

/* Prefetches into the L2 cache. That cache is coherent, so a later load never sees stale data. */
DEVICE void prefetch_line(const char *at) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(at)));
}

DEVICE void prefetch_line_if(bool wanted, const void *at) {
    asm volatile("{.reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0];}" ::"l"(at),
                 "r"(int{wanted}));
}

/* Prefetches into the L1 cache. The first takes a global address, and the second a generic one. */
DEVICE void prefetch_global_to_l1(const void *at) {
    asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
}

DEVICE void prefetch_to_l1(const void *at) {
    asm volatile("prefetch.L1 [%0];" ::"l"(at));
}

/* The relaxed, acquiring and releasing accesses below have the memory scope of the whole GPU. */
DEVICE uint64_t load_relaxed(const uint64_t *from) {
    uint64_t word;
    asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
    return word;
}

DEVICE void store_relaxed(uint64_t *to, uint64_t word) {
    asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}

DEVICE uint32_t load_relaxed(const uint32_t *from) {
    uint32_t word;
    asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
    return word;
}

DEVICE uint32_t load_acquire(const uint32_t *from) {
    uint32_t value;
    asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(value) : "l"(from) : "memory");
    return value;
}

/* Releases the thread's earlier writes, and those that it has seen, to its next atomic. */
DEVICE void fence_release() {
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

DEVICE void add_relaxed_if(bool wanted, uint32_t *sum, uint32_t term) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %2, 0; @p red.relaxed.gpu.global.add.u32 [%0], %1;}" ::"l"(
            sum),
        "r"(term), "r"(int{wanted})
        : "memory");
}

/* Returns the old sum. */
DEVICE uint32_t add_acquire(uint32_t *sum, uint32_t term) {
    uint32_t old;
    asm volatile("atom.acquire.gpu.global.add.u32 %0, [%1], %2;"
                 : "=r"(old)
                 : "l"(sum), "r"(term)
                 : "memory");
    return old;
}

/* An atomic increment that returns the old count. A count of `last` wraps to 0. */
DEVICE uint32_t increment_acquire_release(uint32_t *count, int32_t last) {
    uint32_t old;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(old)
                 : "l"(count), "r"(last)
                 : "memory");
    return old;
}

/* Stores 16 bytes that are to leave the L2 cache early. */
DEVICE void store_streaming_if(bool wanted, const char *to, uint4 chunk) {
    asm volatile(
        "{.reg .pred p; setp.ne.b32 p, %5, 0; @p st.global.cs.v4.u32 [%0], {%1, %2, %3, %4};}" ::
            "l"(to),
        "r"(chunk.x), "r"(chunk.y), "r"(chunk.z), "r"(chunk.w), "r"(int{wanted}));
}

/* Loads if index < count, and otherwise leaves `to` undefined. The compiler cannot sink this load
 * past a later branch. */
DEVICE void load_if_below(uint4 &to, const char *from, int index, int count) {
    asm volatile("{.reg .pred p; setp.lt.s32 p, %5, %6;"
                 "@p ld.global.v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "=r"(to.x), "=r"(to.y), "=r"(to.z), "=r"(to.w)
                 : "l"(__cvta_generic_to_global(from)), "r"(index), "r"(count));
}

/* If `wanted`, loads a word, or unless `wide` its low half. Otherwise it gives 0. It has no branch,
 * and nothing waits for the load until its result is used. Both predicates are set first, since an
 * input that is known to be 0 may share the result's register. */
DEVICE uint32_t load_number_if(bool wanted, const char *from, bool wide) {
    uint32_t bits = 0;
    asm volatile("{.reg .pred word, half; setp.ne.b32 word, %2, 0; setp.ne.b32 half, %3, 0;"
                 "@word ld.global.u32 %0, [%1]; @half ld.global.u16 %0, [%1];}"
                 : "+r"(bits)
                 : "l"(from), "r"(wanted & wide), "r"(wanted & !wide));
    return bits;
}

/* Loads 16 bytes if `wanted`, and prefetches the bytes around them into the L2 cache. */
DEVICE void load_and_prefetch_if(bool wanted, uint32_t (&to)[4], const char *from) {
#if PTX_ARCH >= 800
#define WIDE_FETCH ".L2::256B"
#else
#define WIDE_FETCH ".L2::128B"
#endif
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0;"
                 "@p ld.global" WIDE_FETCH ".v4.u32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
                 : "l"(from), "r"(int{wanted}));
#undef WIDE_FETCH
}
