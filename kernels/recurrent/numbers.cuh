/* Loads of numbers whose type is known only at run time. */
#pragma once

#include "contract/ops/state_batch.h"
#include "ptx/predicated.cuh"

/* A number on its way from memory. float_load would branch on the type and wait to convert, so that
 * a thread's loads would follow one another. These are all in flight until their first use. */
struct pending_number {
    uint32_t bits;

    DEVICE float as(attn_dtype dtype) const {
        return dtype == ATTN_F32 ? f32_from_bits(bits) : half_decode(dtype, bits);
    }
};

/* It is 0 unless `wanted`, and if the tensor was not given. */
DEVICE pending_number start_load(const char *from, attn_dtype dtype, bool wanted) {
    return {load_word_or_half_if(wanted && dtype, from, dtype == ATTN_F32)};
}

DEVICE pending_number start_load(const strided_view &view, int32_t i, int32_t j, int32_t k,
                                 bool wanted) {
    return start_load(strided_at(&view, i, j, k), view.dtype, wanted);
}

DEVICE pending_number start_load(const token_view &view, int32_t token, int32_t head,
                                 int32_t channel, bool wanted) {
    const int32_t size = view.dtype == ATTN_F32 ? 4 : 2;
    return start_load(token_at(&view, token, head) + channel * size, view.dtype, wanted);
}
