/* A row's scale and its rotations, for any kernel: nothing here depends on a variant's Traits. */
#pragma once

#include "contract/formats/element.h"
#include "contract/rotation.h"

/* A scale or zero from its bits, which for a 16-bit type are the low half of the word. */
DEVICE float scale_number(attn_dtype dtype, uint32_t bits) {
    const float half = f16_decode(bits);
    return dtype == ATTN_F16 ? half : __uint_as_float(bits << (dtype == ATTN_BF16 ? 16 : 0));
}

/* rotation_of by the fast sine. A phase is already reduced, so the error is far below that of
 * rounding to 16 bits. */
DEVICE rotation fast_rotation(int32_t phase) {
    rotation turn;
    __sincosf(phase * static_cast<float>(TWO_PI * 0x1p-32), &turn.sin, &turn.cos);
    return turn;
}

/* The complex product of first + i second and `turn`. */
DEVICE rotation rotated(float first, float second, rotation turn) {
    return {first * turn.cos - second * turn.sin, second * turn.cos + first * turn.sin};
}
