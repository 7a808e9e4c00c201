/* Copies of which the compiler knows nothing. What is computed from one is computed where it is
 * used, and is not hoisted out of a loop or shared with other code to be kept in registers. */
#pragma once

#include "ptx/device.cuh"

DEVICE int32_t opaque(int32_t value) {
    asm volatile("" : "+r"(value));
    return value;
}

DEVICE uint32_t opaque(uint32_t value) {
    return opaque(static_cast<int32_t>(value));
}

DEVICE int64_t opaque(int64_t value) {
    asm volatile("" : "+l"(value));
    return value;
}
