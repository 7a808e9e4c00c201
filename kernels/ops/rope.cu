/* Rotates queries and keys: a few blocks for each token. */
#include "ops/rope.cuh"

template <class Chunk>
DEVICE void rotate(const rope_params &params) {
    const coordinates block = coordinates_of(blockIdx.x, params.token_blocks);
    rotate_heads<Chunk>(params, block.outer, block.inner);
}

TYPED_KERNELS(OPERATOR_KERNEL, attn_rope, rope_params, rotate)
