/* OCP fp4: a sign and the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Two codes share a byte, with
 * the even channel in the low nibble. There is no NaN. */
#pragma once

#include "contract/formats/f16.h"

HOST_DEVICE float e2m1x2_decode(int32_t code) {
    /* Shifted into an f16, whose exponent bias is 14 more, a code has 2^-14 of its value. */
    return f16_decode((uint16_t)((code & 8) << 12 | (code & 7) << 9)) * 0x1p14F;
}

/* Saturates at 6. */
HOST_DEVICE uint8_t e2m1x2_encode(float value) {
    return (uint8_t)narrow_encode(value, 4, 1, 7);
}
