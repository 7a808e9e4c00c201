/* What the operators' kernels and their launches agree on. Each operator's own parameters are in
 * kernels/ops/NAME.h, and each of its kernels takes them by value. */
#pragma once

#include "contract/views.h"

enum {
    OPERATOR_THREADS = 256,        /* in a block, unless the operator says otherwise */
    OPERATOR_MAX_BLOCKS = 1 << 20, /* more than the pieces of any one token need */
    VECTOR_BYTES = 16
};
