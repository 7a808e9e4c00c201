/* Loads of numbers whose type is known only at run time. */
#pragma once

#include "contract/ops/state_batch.h"
#include "ptx/global.cuh"

/* A number on its way from memory. float_load would branch on the type and wait to convert, so that
 * a thread's loads would follow one another. These are all in flight until their first use. */
struct pending_number {
    uint32_t bits;

    DEVICE float as(attn_dtype dtype) const {
        const float if_f16 = f16_decode(bits);
        return dtype == ATTN_F16 ? if_f16 : f32_from_bits(bits << (dtype == ATTN_BF16 ? 16 : 0));
    }
};

/* It is 0 unless `wanted`, and if the tensor was not given. */
DEVICE pending_number start_load(const char *from, attn_dtype dtype, bool wanted) {
    return {load_number_if(wanted && dtype, from, dtype == ATTN_F32)};
}

DEVICE pending_number start_load(const strided_view &view, int32_t i, int32_t j, int32_t k,
                                 bool wanted) {
    return start_load(strided_at(&view, i, j, k), view.dtype, wanted);
}

/* Of a row whose channels are packed. */
DEVICE pending_number start_load(const char *row, attn_dtype dtype, int32_t channel, bool wanted) {
    return {load_number_if(wanted, row + (uint32_t(channel) << (dtype == ATTN_F32 ? 2 : 1)),
                           dtype == ATTN_F32)};
}
