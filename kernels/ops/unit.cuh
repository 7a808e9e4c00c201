/* Moving bits in units of 1, 2, 4, 8 or 16 bytes: the most that both sides are aligned to. */
#pragma once

#include "ops/grid.cuh"

DEVICE uint4 unit_load(const char *from, int32_t bytes) {
    uint4 unit = {};
    if (bytes == VECTOR_BYTES)
        unit = *(const uint4 *)from;
    else if (bytes == 8)
        unit = {((const uint2 *)from)->x, ((const uint2 *)from)->y, 0, 0};
    else if (bytes == 4)
        unit.x = *(const uint32_t *)from;
    else
        unit.x = bytes == 2 ? *(const uint16_t *)from : *(const uint8_t *)from;
    return unit;
}

DEVICE void unit_store(char *to, int32_t bytes, uint4 unit) {
    if (bytes == VECTOR_BYTES)
        *(uint4 *)to = unit;
    else if (bytes == 8)
        *(uint2 *)to = {unit.x, unit.y};
    else if (bytes == 4)
        *(uint32_t *)to = unit.x;
    else if (bytes == 2)
        *(uint16_t *)to = unit.x;
    else
        *(uint8_t *)to = unit.x;
}
