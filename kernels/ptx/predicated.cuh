/* Small loads with no branch, for which nothing waits until their result is used. */
#pragma once

#include "ptx/device.cuh"

/* A word, or unless `wide` its low half, or 0 unless `wanted`. Both predicates are set before the
 * result is written, since an input that is known to be 0 may share the result's register. */
DEVICE uint32_t load_word_or_half_if(bool wanted, const char *from, bool wide) {
    uint32_t bits = 0;
    asm volatile("{.reg .pred word, half; setp.ne.b32 word, %2, 0; setp.ne.b32 half, %3, 0;"
                 "@word ld.global.u32 %0, [%1]; @half ld.global.u16 %0, [%1];}"
                 : "+r"(bits)
                 : "l"(from), "r"(wanted & wide), "r"(wanted & !wide));
    return bits;
}
