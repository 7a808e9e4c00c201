/* Products with the cache as their A operand: S^T = K Q^T and O^T = V^T P^T.
 *
 * wgmma takes A from registers, so codes are dequantised on their way from shared memory, each by
 * one lane, and never stored again. An item's rows become the columns of the product, and there can
 * be as few as 16 of those, so idle rows cost no time.
 *
 * Element i of such an accumulator belongs to the item's row lane_column() + fragment_column(i). */
#pragma once

#include <type_traits>

#include "mla/wgmma/pipeline.cuh"
#include "ptx/wgmma_narrow.cuh"

namespace mla {

static_assert(kKeys == 64 && kOperandType == ATTN_F16, "a block is one wgmma of keys, in f16");

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

/* Calls multiply(Constant<columns>()) for the narrowest product that holds so many rows. */
template <class Multiply>
DEVICE void with_columns(int rows, Multiply multiply) {
    if (rows <= 16)
        multiply(Constant<16>());
    else if (rows <= 32)
        multiply(Constant<32>());
    else
        multiply(Constant<kRows>());
}

/* The two codes in one half of a word, as a register of an A operand. */
DEVICE uint32_t dequantised_half(uint32_t codes, int half) {
    return Codes<Traits::kKvDtype>::dequantised(codes, 2 * half, 2 * half + 1);
}

} // namespace mla
