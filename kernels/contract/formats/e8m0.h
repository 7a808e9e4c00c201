/* OCP's scale type: a byte that stands for 2^(byte - 127). 255 is NaN. */
#pragma once

#include "contract/formats/bits.h"

enum {
    E8M0_NAN = 255
};

HOST_DEVICE float e8m0_decode(uint8_t code) {
    /* The top bit of the mantissa makes the first code 2^-127, and the last one a NaN. */
    const uint32_t top = code == 0 || code == E8M0_NAN ? 1U << (F32_MANTISSA - 1) : 0;
    return f32_from_bits((uint32_t)code << F32_MANTISSA | top);
}

/* The least code that is not below a positive number, or the largest code. */
HOST_DEVICE uint8_t e8m0_encode_up(float value) {
    const uint32_t exponent = (f32_bits(value) + (1U << F32_MANTISSA) - 1) >> F32_MANTISSA;
    return (uint8_t)(f32_is_nan(value) ? E8M0_NAN : min32((int32_t)exponent, E8M0_NAN - 1));
}
