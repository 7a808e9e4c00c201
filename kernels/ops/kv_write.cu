/* Stores new keys and values in a cache: one thread for each piece of a row. */
#include "ops/kv_write.h"
#include "ops/pieces.cuh"

static_assert(CONVERT_CHANNELS * sizeof(float) <= sizeof(payload), "a piece of any type fits");

template <attn_dtype DTYPE, typename Code>
DEVICE void decode(const payload &data, float (&values)[CONVERT_CHANNELS]) {
    Code codes[CONVERT_CHANNELS];
    memcpy(codes, data.vectors, sizeof codes);
#pragma unroll
    for (int i = 0; i < CONVERT_CHANNELS; i++)
        values[i] = element_load(codes, DTYPE, i);
}

template <attn_dtype DTYPE, typename Code>
DEVICE void encode(const float (&values)[CONVERT_CHANNELS], char *to) {
    Code codes[CONVERT_CHANNELS];
#pragma unroll
    for (int i = 0; i < CONVERT_CHANNELS; i++)
        element_store(codes, DTYPE, i, values[i]);
    uint4 vectors[sizeof codes / VECTOR_BYTES];
    memcpy(vectors, codes, sizeof codes);
#pragma unroll
    for (size_t i = 0; i < sizeof codes / VECTOR_BYTES; i++)
        ((uint4 *)to)[i] = vectors[i];
}

DEVICE void convert(const write_side &side, const payload &data, float scale, char *to) {
    float values[CONVERT_CHANNELS];
    if (side.from.dtype == ATTN_F16)
        decode<ATTN_F16, uint16_t>(data, values);
    else if (side.from.dtype == ATTN_BF16)
        decode<ATTN_BF16, uint16_t>(data, values);
    else
        decode<ATTN_F32, float>(data, values);
#pragma unroll
    for (float &value : values)
        value = write_unscale(value, scale);
    switch (side.to.dtype) {
    case ATTN_E4M3:
        return encode<ATTN_E4M3, uint8_t>(values, to);
    case ATTN_E5M2:
        return encode<ATTN_E5M2, uint8_t>(values, to);
    case ATTN_I8:
        return encode<ATTN_I8, uint8_t>(values, to);
    case ATTN_F16:
        return encode<ATTN_F16, uint16_t>(values, to);
    case ATTN_BF16:
        return encode<ATTN_BF16, uint16_t>(values, to);
    default:
        return encode<ATTN_F32, float>(values, to);
    }
}

DEVICE void write_piece(const write_params &params, const piece<write_side> &at, int32_t token) {
    const write_side &side = *at.side;
    const bool aligned = side.pieces.vectors > 0;
    const char *from = token_at(&side.from, token, at.head) + at.from_offset;

    /* The data, its scale and its slot are fetched together: a decode step's write is so small
     * that its time is its trips to memory. */
    payload data;
    data.load(side.pieces, from);
    const float scale = pool_scale(&side.to, at.head);
    kv_place place;
    if (!write_place(&params, token, &place))
        return;

    char *to = pool_at(&side.to, place.page, place.slot, at.head) + at.to_offset;
    if (aligned && side.as_is)
        data.store(side.pieces, to);
    else if (aligned)
        convert(side, data, scale, to);
    else if (side.as_is)
        move_element(side.pieces, from, to);
    else
        write_channel(&side, from, to, 0, scale);
}

OPERATOR_KERNEL attn_kv_write_kernel(const __grid_constant__ write_params params) {
    const piece<write_side> at(params.k, params.v);
    wait_for_prior_kernel();
    release_next_kernel();
    for (int64_t token = at.first_token; token < params.slots.ids.count; token += at.token_step)
        write_piece(params, at, (int32_t)token);
}
