#include "cuda/tensor_map.h"

#include "contract/pages.h"
#include "core/error.h"
#include "cuda/driver.h"

enum {
    BOX_CHANNELS = 64,   /* the 128 bytes that TMA swizzles */
    FEWEST_BOX_KEYS = 8, /* the rows of one swizzle pattern */
    STRIDE_BITS = 40
};

static_assert(sizeof(struct tensor_map) == sizeof(CUtensorMap), "tensor_map");

static bool strides_fit(const struct pool_view *pool) {
    return (pool->page_stride | pool->slot_stride | pool->head_stride) >> STRIDE_BITS == 0;
}

static int32_t greatest_common_divisor(int32_t a, int32_t b) {
    while (b) {
        const int32_t rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* The most keys that never straddle a page or a block, or 0 if TMA is of no use. */
static int32_t box_keys_of(const struct cache_view *cache, int32_t block_keys) {
    if (cache->page_count == 0 || !strides_fit(&cache->k) || !strides_fit(&cache->v))
        return 0;
    if (!cache_is_paged(cache))
        return cache->page_size >= block_keys ? block_keys : 0;
    const int32_t keys = greatest_common_divisor(cache->page_size, block_keys);
    return keys % FEWEST_BOX_KEYS == 0 ? keys : 0;
}

/* Channels past the pool's dim, and pages past its end, read as zeros. */
static attn_status encode(const struct cache_view *cache, const struct pool_view *pool,
                          int32_t box_keys, struct tensor_map *map, attn_error *error) {
    const cuuint64_t sizes[] = {pool->dim, cache->page_size, cache->kv_heads, cache->page_count};
    const cuuint64_t strides[] = {pool->slot_stride, pool->head_stride, pool->page_stride};
    const cuuint32_t box[] = {BOX_CHANNELS, box_keys, 1, 1};
    const cuuint32_t steps[] = {1, 1, 1, 1};
    return DRIVER(error, cuTensorMapEncodeTiled, (CUtensorMap *)map, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                  4, pool->base, sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

attn_status cache_maps_encode(const struct cache_view *cache, int32_t block_keys,
                              struct cache_maps *maps, attn_error *error) {
    *maps = (struct cache_maps){.box_keys = box_keys_of(cache, block_keys)};
    if (maps->box_keys == 0)
        return ATTN_OK;
    TRY(encode(cache, &cache->k, maps->box_keys, &maps->k, error));
    return encode(cache, &cache->v, maps->box_keys, &maps->v, error);
}
