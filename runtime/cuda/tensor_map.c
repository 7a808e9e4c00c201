#include "cuda/tensor_map.h"

#include <string.h>

#include "contract/pages.h"
#include "core/error.h"

enum {
    LINE_BYTES = 128, /* the width of a box, which TMA's swizzle fixes */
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

/* The keys in one TMA box: the most for which no box straddles a page or a block of keys. 0 if TMA
 * cannot read this cache. */
static int32_t box_keys_of(const struct cache_view *cache, int32_t block_keys) {
    if (cache->page_count == 0 || !strides_fit(&cache->k) || !strides_fit(&cache->v) ||
        !strides_fit(&cache->k_tail))
        return 0;
    if (!cache_is_paged(cache))
        return cache->page_size >= block_keys ? block_keys : 0;
    const int32_t keys = greatest_common_divisor(cache->page_size, block_keys);
    return keys % FEWEST_BOX_KEYS == 0 ? keys : 0;
}

attn_status tensor_map_encode(struct tensor_map *map, void *base,
                              const struct map_geometry *geometry, attn_error *error) {
    const cuuint32_t steps[] = {1, 1, 1, 1};
    const CUtensorMapDataType type = geometry->element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                                                                  : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    /* On an H100, fetching whole lines saves up to 2%, but costs rows of 64 bytes up to 17%. */
    const CUtensorMapL2promotion promotion =
        geometry->sizes[0] * geometry->element_bytes <= LINE_BYTES / 2
            ? CU_TENSOR_MAP_L2_PROMOTION_NONE
            : CU_TENSOR_MAP_L2_PROMOTION_L2_128B;
    return DRIVER(error, cuTensorMapEncodeTiled, (CUtensorMap *)map, type, geometry->rank, base,
                  geometry->sizes, geometry->strides, geometry->box, steps,
                  CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, promotion,
                  CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

/* Makes a map, from the last one if only the address differs. */
static attn_status encode(struct tensor_map *map, struct known_map *known, void *base,
                          const struct map_geometry *geometry, attn_error *error) {
    if (memcmp(geometry, &known->geometry, sizeof *geometry) == 0) {
        memcpy(map, known->bytes, sizeof *map);
        return DRIVER(error, cuTensorMapReplaceAddress, (CUtensorMap *)map, base);
    }
    TRY(tensor_map_encode(map, base, geometry, error));
    known->geometry = *geometry;
    memcpy(known->bytes, map, sizeof *map);
    return ATTN_OK;
}

static attn_status encode_pool(struct tensor_map *map, struct known_map *known,
                               const struct cache_view *cache, const struct pool_view *pool,
                               int32_t box_keys, attn_error *error) {
    const uint32_t element_bytes = attn_dtype_size(pool->dtype);
    const struct map_geometry geometry = {
        .sizes = {pool->row_bytes / element_bytes, cache->page_size, cache->kv_heads,
                  cache->page_count},
        .strides = {pool->slot_stride, pool->head_stride, pool->page_stride},
        .box = {LINE_BYTES / element_bytes, box_keys, 1, 1},
        .rank = 4,
        .element_bytes = element_bytes,
    };
    return encode(map, known, pool->base, &geometry, error);
}

/* Whether TMA can move a tile's rows of Q or of the output. They form a box only if the tile holds
 * whole tokens. */
static bool rows_fit(const struct work_shape *shape, const struct token_view *view) {
    return view->tokens > 0 && row_address_bits(view) % TMA_ALIGNMENT == 0 &&
           shape->queues[QUEUE_PREFILL].rows % shape->group == 0 &&
           (view->token_stride | view->head_stride) >> STRIDE_BITS == 0;
}

static attn_status encode_rows(struct tensor_map *map, struct known_map *known,
                               const struct work_shape *shape, const struct token_view *view,
                               int32_t dim, attn_error *error) {
    const uint32_t element_bytes = attn_dtype_size(view->dtype);
    const struct map_geometry geometry = {
        .sizes = {dim, (cuuint64_t)shape->kv_heads * shape->group, view->tokens},
        .strides = {view->head_stride, view->token_stride},
        .box = {LINE_BYTES / element_bytes, shape->group,
                shape->queues[QUEUE_PREFILL].rows / shape->group},
        .rank = 3,
        .element_bytes = element_bytes,
    };
    return encode(map, known, view->base, &geometry, error);
}

attn_status prefill_maps_encode(const struct run_params *params, struct known_maps *known,
                                struct prefill_maps *maps, attn_error *error) {
    const struct work_shape *shape = &params->shape;
    const struct cache_view *cache = &params->cache;
    *maps = (struct prefill_maps){0};
    if (shape->queues[QUEUE_PREFILL].rows == 0)
        return ATTN_OK;
    maps->in_pieces = rows_load_in_pieces(cache);
    if (!maps->in_pieces)
        maps->box_keys = box_keys_of(cache, shape->queues[QUEUE_PREFILL].block_keys);
    maps->has_q = !params->q_tail.dtype && rows_fit(shape, &params->q);
    maps->has_out =
        attn_dtype_size(params->results.out.dtype) == 2 && rows_fit(shape, &params->results.out);
    if (maps->box_keys) {
        TRY(encode_pool(&maps->k, &known->k, cache, &cache->k, maps->box_keys, error));
        TRY(encode_pool(&maps->v, &known->v, cache, &cache->v, maps->box_keys, error));
    }
    if (maps->has_q)
        TRY(encode_rows(&maps->q, &known->q, shape, &params->q, params->q_dim, error));
    if (maps->has_out)
        TRY(encode_rows(&maps->out, &known->out, shape, &params->results.out, cache->v.dim, error));
    return ATTN_OK;
}

attn_status mla_maps_encode(const struct run_params *params, struct known_maps *known,
                            struct mla_maps *maps, attn_error *error) {
    const struct cache_view *cache = &params->cache;
    const bool tail_within_box = cache->k_tail.dim && cache->k.row_bytes % LINE_BYTES;
    *maps = (struct mla_maps){.box_keys = tail_within_box ? 0 : box_keys_of(cache, MLA_LOAD_KEYS)};
    if (maps->box_keys == 0)
        return ATTN_OK;
    if (cache->k_tail.dim)
        TRY(encode_pool(&maps->k_tail, &known->k_tail, cache, &cache->k_tail, maps->box_keys,
                        error));
    TRY(encode_pool(&maps->k, &known->k, cache, &cache->k, maps->box_keys, error));
    return encode_pool(&maps->v, &known->v, cache, &cache->v, maps->box_keys, error);
}
