/* Decoding a row of a grouped cache to fp32, a vector at a time. No vector spans two groups. */
#pragma once

#include "contract/dequantise.h"
#include "cpu/kernel/convert.h"

static_assert(LEAST_GROUP % LANES == 0, "see above");

INLINE vec q4_0_load(const char *codes, int32_t index) {
    const int32_t half = GGML_CHANNELS / 2;
    const vec_ints bytes = halves_widen(halves_of_bytes(codes + index % half));
    return __builtin_convertvector((bytes >> index / half * 4 & 0xF) - Q4_0_OFFSET, vec);
}

INLINE vec e2m1x2_load(const uint8_t *bytes) {
    uint32_t pairs[LANES / 2];
    for (int i = 0; i < LANES / 2; i++)
        pairs[i] = (bytes[i] & 0xFU) | (bytes[i] & 0xF0U) << 12;
    vec_halves codes;
    memcpy(&codes, pairs, sizeof codes);
    return vec_from_f16((codes & 8) << 12 | (codes & 7) << 9) * 0x1p14F;
}

INLINE vec codes_load(attn_dtype dtype, const char *row, int32_t channel) {
    if (dtype == ATTN_E2M1X2)
        return e2m1x2_load((const uint8_t *)row + channel / 2);
    if (!format_is_ggml(dtype))
        return channels_load(dtype, row, channel);
    const char *codes = row + ggml_codes_at(dtype, channel);
    return dtype == ATTN_Q8_0 ? channels_load(ATTN_I8, codes, channel % GGML_CHANNELS)
                              : q4_0_load(codes, channel % GGML_CHANNELS);
}

INLINE void groups_decode_as(attn_dtype dtype, const char *row, int32_t dim,
                             const struct slot_scales *slots, char *scales, float *to) {
    const attn_dtype scale_dtype = format_is_ggml(dtype) ? ATTN_F16 : slots->dtype;
    const int32_t by_scales = slots->group_shift ? 1 << slots->group_shift : dim;
    const int32_t group = format_is_ggml(dtype) ? GGML_CHANNELS : by_scales;
    for (int32_t first = 0; first < dim; first += group) {
        const float scale =
            scale_dtype ? scale_load(group_scale_at(slots, scales, first), scale_dtype) : 1.0F;
        int32_t channel = first;
        for (; channel + LANES <= first + group; channel += LANES)
            vec_store(to + channel, codes_load(dtype, row, channel) * scale);
        for (; channel < first + group; channel++)
            to[channel] = code_load(row, dtype, channel) * scale;
    }
}

/* A row's codes with their scales. The tail is left to the caller. */
static void groups_decode(const struct pool_view *pool, const struct slot_scales *slots,
                          struct kv_place place, int32_t head, float *to) {
    const char *row = pool_at(pool, place.page, place.slot, head);
    char *scales = slots->dtype ? slot_at(&slots->scales, place.page, place.slot, head) : NULL;
#define CASE(format, ...)                                                                          \
    case format:                                                                                   \
        groups_decode_as(format, row, pool->dim, slots, scales, to);                               \
        break;
    switch (pool->dtype) {
        QUANTISED_FORMATS(CASE, )
        GROUPED_FORMATS(CASE, )
    default:
        REQUIRE_FORMAT(false);
    }
#undef CASE
}
