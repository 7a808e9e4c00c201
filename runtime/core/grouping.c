#include "core/grouping.h"

#include "contract/formats/groups.h"

enum {
    MLA_LEAST_GROUP = 64,
    MLA_CODES = 512 /* a row has so many, or one group of 64 fewer */
};

static bool is_fp4(const struct variant *variant) {
    return variant->kv_dtype == ATTN_E2M1X2;
}

/* Under f16 queries a row is dequantised to f16. A tail of that type shows that it fits there. */
bool groups_suit_config(const struct variant *variant, const attn_config *config) {
    if (is_fp4(variant))
        return !config->tail_dtype && (config->scale_group == 16 || config->scale_group == 32);
    return config->scale_group >= MLA_LEAST_GROUP &&
           (config->tail_dtype == variant->q_dtype ||
            (!config->tail_dtype && variant->q_dtype == ATTN_BF16));
}

/* Whether each row's scales are packed, and start on a word. */
static bool scales_are_in_words(const struct pool_view *pool, const struct slot_scales *slots) {
    const struct slot_view *view = &slots->scales;
    const uint64_t bits = (uintptr_t)view->base |
                          (uint64_t)(view->page_stride | view->slot_stride | view->head_stride);
    const bool one_group = pool->dim >> slots->group_shift == 1;
    return slots->group_shift && bits % 4 == 0 &&
           (one_group || slots->group_stride == scale_bytes(slots->dtype));
}

/* e8m0 has more range than f16. */
static bool fp4_scales_suit(const struct variant *variant, const struct pool_view *pool,
                            const struct slot_scales *slots) {
    return scales_are_in_words(pool, slots) &&
           (slots->dtype == ATTN_E4M3 ||
            (slots->dtype == ATTN_E8M0 && variant->q_dtype == ATTN_BF16));
}

static bool begins_rows_of(const struct pool_view *v, const struct pool_view *k) {
    return v->dim <= k->dim &&
           starts_alike(
               &(struct slot_view){v->base, v->page_stride, v->slot_stride, v->head_stride},
               &(struct slot_view){k->base, k->page_stride, k->slot_stride, k->head_stride});
}

/* Whether each value is the first channels of its key, scales and all. */
static bool values_begin_keys(const struct cache_view *cache) {
    const struct slot_scales *k = &cache->k_slots;
    const struct slot_scales *v = &cache->v_slots;
    const bool tails_agree = !cache->v_tail.dim || (cache->v.dim == cache->k.dim &&
                                                    begins_rows_of(&cache->v_tail, &cache->k_tail));
    return begins_rows_of(&cache->v, &cache->k) && tails_agree && v->dtype == k->dtype &&
           starts_alike(&v->scales, &k->scales) && scales_are_in_words(&cache->v, v);
}

bool groups_suit_cache(const struct variant *variant, const struct cache_view *cache) {
    if (is_fp4(variant))
        return fp4_scales_suit(variant, &cache->k, &cache->k_slots) &&
               fp4_scales_suit(variant, &cache->v, &cache->v_slots);
    return (cache->k.dim == MLA_CODES || cache->k.dim == MLA_CODES - MLA_LEAST_GROUP) &&
           (cache->k_tail.dim || variant->q_dtype == ATTN_BF16) &&
           scales_are_in_words(&cache->k, &cache->k_slots) && values_begin_keys(cache);
}
