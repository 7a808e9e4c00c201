/* Copies slots or pages of a cache: one thread for each piece of a row. */
#include "ops/kv_copy.h"
#include "ops/pieces.cuh"

DEVICE void copy_piece(const copy_params &params, const piece<copy_side> &at, int32_t pair,
                       int32_t slot) {
    kv_place source, target;
    if (!copy_places(&params, pair, &source, &target))
        return;
    const copy_side &side = *at.side;
    const char *from =
        pool_at(&side.from, source.page, source.slot + slot, at.head) + at.from_offset;
    char *to = pool_at(&side.to, target.page, target.slot + slot, at.head) + at.to_offset;
    payload data;
    data.load(side.pieces, from);
    if (side.pieces.vectors)
        data.store(side.pieces, to);
    else
        move_element(side.pieces, from, to);
}

OPERATOR_KERNEL attn_kv_copy_kernel(const __grid_constant__ copy_params params) {
    const piece<copy_side> at(params.k, params.v);
    const int64_t tokens = (int64_t)params.sources.ids.count * params.pair_slots;
    wait_for_prior_kernel();
    release_next_kernel();
    for (int64_t token = at.first_token; token < tokens; token += at.token_step)
        copy_piece(params, at, (int32_t)(token / params.pair_slots),
                   (int32_t)(token % params.pair_slots));
}
