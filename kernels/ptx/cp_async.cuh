/* cp.async: copies from global to shared memory that a lane waits for in groups. sm75 lacks the
 * instruction, so there each copy is an ordinary load and store, and the loops that must overlap
 * their loads hold them in registers instead. */
#pragma once

#include <type_traits>

#include "ptx/global.cuh"
#include "ptx/shared.cuh"

constexpr bool kHasCpAsync = PTX_ARCH >= 800;

/* Loads 1, 4, 8 or 16 bytes into registers, past the L1 cache, or gives zeros if `read` is false.
 * It has no branch, so a run of these loads is in flight together. */
template <int kBytes>
DEVICE void load_or_zero(uint4 &to, const char *from, bool read) {
    static_assert(kBytes == 1 || kBytes == 4 || kBytes == 8 || kBytes == 16, "no such instruction");
    to = {};
    if constexpr (kBytes == 1)
        asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cg.u8 %0, [%1];}"
                     : "+r"(to.x)
                     : "l"(from), "r"(int{read}));
    else if constexpr (kBytes == 4)
        asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.cg.b32 %0, [%1];}"
                     : "+r"(to.x)
                     : "l"(from), "r"(int{read}));
    else if constexpr (kBytes == 8)
        asm volatile("{.reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.cg.v2.b32 {%0, %1}, [%2];}"
                     : "+r"(to.x), "+r"(to.y)
                     : "l"(from), "r"(int{read}));
    else
        asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0;"
                     "@p ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];}"
                     : "+r"(to.x), "+r"(to.y), "+r"(to.z), "+r"(to.w)
                     : "l"(from), "r"(int{read}));
}

/* If `wanted`, copies 16 bytes, or if `read` is false writes zeros and reads nothing.
 *
 * If there is a policy and ptxas 13.0 takes part of `to` from a uniform register, it emits an
 * instruction that sm90 refuses. ./dev test looks for that in the attention kernels. */
template <class Policy = NoPolicy>
DEVICE void copy_chunk(uint32_t to, const char *from, bool read, Policy policy = {},
                       bool wanted = true) {
#if PTX_ARCH >= 800
    if constexpr (std::is_same_v<Policy, L2Policy>)
        asm volatile(
            "{.reg .pred p, zeros; setp.ne.b32 p, %2, 0; setp.eq.b32 zeros, %3, 0;"
            "@p cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, zeros, %4;}" ::"r"(to),
            "l"(from), "r"(int{wanted}), "r"(int{read}), "l"(policy.word));
    else if constexpr (std::is_same_v<Policy, ThroughL1>)
        asm volatile("{.reg .pred p, zeros; setp.ne.b32 p, %2, 0; setp.eq.b32 zeros, %3, 0;"
                     "@p cp.async.ca.shared.global [%0], [%1], 16, zeros;}" ::"r"(to),
                     "l"(from), "r"(int{wanted}), "r"(int{read}));
    else
        asm volatile("{.reg .pred p, zeros; setp.ne.b32 p, %2, 0; setp.eq.b32 zeros, %3, 0;"
                     "@p cp.async.cg.shared.global [%0], [%1], 16, zeros;}" ::"r"(to),
                     "l"(from), "r"(int{wanted}), "r"(int{read}));
#else
    if (wanted)
        shared_at<uint4>(to) = read ? __ldcg(reinterpret_cast<const uint4 *>(from)) : uint4{};
#endif
}

/* The same for the first 4, 8 or 16 `bytes` of a chunk. The rest of the chunk may be
 * overwritten. */
DEVICE void copy_piece(uint32_t to, const char *from, int bytes, bool read) {
#if PTX_ARCH >= 800
    asm volatile(
        "{.reg .pred p, zeros; setp.eq.b32 zeros, %3, 0;"
        "setp.eq.b32 p, %2, 4; @p cp.async.ca.shared.global [%0], [%1], 4, zeros;"
        "setp.eq.b32 p, %2, 8; @p cp.async.ca.shared.global [%0], [%1], 8, zeros;"
        "setp.eq.b32 p, %2, 16; @p cp.async.cg.shared.global [%0], [%1], 16, zeros;}" ::"r"(to),
        "l"(from), "r"(bytes), "r"(int{read}));
#else
    uint4 chunk = {};
    asm volatile("{.reg .pred p;"
                 "setp.eq.b32 p, %5, 4; @p ld.global.b32 %0, [%4];"
                 "setp.eq.b32 p, %5, 8; @p ld.global.v2.b32 {%0, %1}, [%4];"
                 "setp.eq.b32 p, %5, 16; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4];}"
                 : "+r"(chunk.x), "+r"(chunk.y), "+r"(chunk.z), "+r"(chunk.w)
                 : "l"(from), "r"(read ? bytes : 0));
    shared_at<uint4>(to) = chunk;
#endif
}

/* If `wanted`, copies an aligned 32-bit word, or only its first two bytes if `half`. If `read` is
 * false it writes zeros instead. */
DEVICE void copy_word(uint32_t to, const char *from, bool half, bool read, bool wanted) {
#if PTX_ARCH >= 800
    asm volatile(
        "{.reg .pred p, zeros; setp.eq.b32 zeros, %4, 0;"
        "setp.ne.b32 p, %2, 0; @p cp.async.ca.shared.global [%0], [%1], 4, 2;"
        "setp.ne.b32 p, %3, 0; @p cp.async.ca.shared.global [%0], [%1], 4, zeros;}" ::"r"(to),
        "l"(from), "r"(wanted & read & half), "r"(wanted & !(read & half)), "r"(int{read}));
#else
    if (wanted)
        shared_at<uint32_t>(to) = !read  ? 0
                                  : half ? __ldca(reinterpret_cast<const uint16_t *>(from))
                                         : __ldca(reinterpret_cast<const uint32_t *>(from));
#endif
}

/* Copies the first 0 to 4 words of a chunk, which are `bytes`, and fills the rest with zeros. */
DEVICE void copy_part_of_chunk(uint32_t to, const char *from, int bytes) {
#if PTX_ARCH >= 800
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
#else
    const auto word = [&](int at) {
        return at < bytes ? __ldca(reinterpret_cast<const uint32_t *>(from + at)) : 0;
    };
    shared_at<uint4>(to) = {word(0), word(4), word(8), word(12)};
#endif
}

/* Copies the first 0 to 4 `bytes` of an aligned word, and fills the rest with zeros. */
DEVICE void copy_part_of_word(uint32_t to, const char *from, int bytes) {
#if PTX_ARCH >= 800
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(to), "l"(from), "r"(bytes));
#else
    uint32_t word = bytes == 4 ? __ldca(reinterpret_cast<const uint32_t *>(from)) : 0;
#pragma unroll 1
    for (int i = 0; i < bytes % 4; i++)
        word |= uint32_t{static_cast<uint8_t>(from[i])} << 8 * i;
    shared_at<uint32_t>(to) = word;
#endif
}

/* Ends a group of copies, which may be empty. */
DEVICE void copies_commit() {
#if PTX_ARCH >= 800
    asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

/* Waits until at most kPending of this lane's groups are still under way. */
template <int kPending>
DEVICE void copies_wait() {
#if PTX_ARCH >= 800
    asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

/* The same for the groups of every lane in the warp. */
template <int kPending>
DEVICE void warp_copies_wait() {
    copies_wait<kPending>();
    __syncwarp();
}
