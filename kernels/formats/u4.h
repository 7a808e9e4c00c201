/* Unsigned 4-bit codes, two to a byte, with the even channel in the low nibble. */
#pragma once

#include "formats/bits.h"

SHARED float u4_decode(const uint8_t *row, int32_t channel) {
    return (float)(row[channel / 2] >> (channel % 2 * 4) & 0xF);
}
