/* The score stage: from q.k to a base-2 exponent, by way of the scale, soft cap, ALiBi and mask. */
#pragma once

#include <math.h>

#include "contract/items.h"
#include "contract/pages.h"
#include "formats/element.h"

/* The key where a request's mask begins. */
SHARED int32_t mask_first_key(const struct mask_view *mask, const struct work_request *lengths) {
    return mask->tail ? lengths->kv_len - lengths->q_len : 0;
}

/* Where a request's mask begins, in elements of args.mask, or -1 if it does not fit there. */
SHARED int64_t mask_start(const struct run_params *params, const struct work_item *item) {
    const struct mask_view *mask = &params->mask;
    const int64_t start = request_entry(&mask->offsets, item->request, 0);
    const int64_t cells = (int64_t)item->lengths.q_len *
                          (item->lengths.kv_len - mask_first_key(mask, &item->lengths));
    const int64_t need = mask->dtype == ATTN_U8 ? (cells + 7) / 8 : cells;
    if (need == 0)
        return 0;
    if (start >= 0 && start <= mask->length - need)
        return start;
    fault_report(params->fault, ATTN_FAULT_MASK, item->request,
                 max64(0, min64(start, INT64_MAX - need)) + need);
    return -1;
}

/* What an item reads. */
struct item_inputs {
    struct kv_source source;
    int64_t mask_start;
};

/* Finds an item's keys and mask. If either is not all there, it reports that and empties
 * item->keys, so that the item reads nothing and its rows see no key. */
SHARED struct item_inputs item_open(const struct run_params *params, struct work_item *item) {
    const struct item_inputs inputs = {kv_source_of(&params->cache, item->request,
                                                    item->lengths.kv_len, item->lengths.kv_start,
                                                    params->fault),
                                       params->mask.dtype ? mask_start(params, item) : 0};
    if (inputs.source.length == 0 || inputs.mask_start < 0)
        item->keys.begin = item->keys.end = 0;
    return inputs;
}

/* Turns q.k, with k in the cache's codes, into a base-2 exponent. */
SHARED float score_scale(const struct run_params *params, int32_t kv_head) {
    return params->scale * pool_scale(&params->cache.k, kv_head) * LOG2_E;
}

/* The base-2 exponent of q.k under a soft cap, for a scale from score_scale. */
SHARED float score_capped(float dot, float scale, float soft_cap) {
    const float cap = soft_cap * LOG2_E;
#ifdef __CUDACC__
    /* Unlike tanh.approx, whose error is 2^-11 of the score, this is good to 2^-22 of the cap. */
    dot *= __fdividef(2.0F * scale, soft_cap);
    asm("ex2.approx.ftz.f32 %0, %0; add.f32 %0, %0, 1.0; rcp.approx.ftz.f32 %0, %0;" : "+f"(dot));
    return fmaf(dot, -2.0F * cap, cap);
#else
    return cap * tanhf(dot * scale / cap);
#endif
}

/* Whether score_adjusted would change anything. */
SHARED bool scores_need_adjusting(const struct run_params *params) {
    return params->slopes.base || params->mask.dtype;
}

/* What score_adjusted needs to know of a row. */
struct score_row {
    const char *mask;
    int64_t key0_cell; /* the cell of the mask that key 0 would have */
    int32_t first_key; /* the mask covers no key before this */
    int32_t position;
    float slope; /* in base 2 */
};

SHARED struct score_row score_row_of(const struct run_params *params, const struct work_item *item,
                                     int64_t mask_start, struct work_row row) {
    const struct mask_view *mask = &params->mask;
    struct score_row found = {NULL, 0, INT32_MAX, row_position(item, row),
                              head_value(&params->slopes, row.head, 0.0F) * LOG2_E};
    if (mask->dtype) {
        const int32_t bias_size = mask->dtype == ATTN_F32 ? 4 : 2;
        found.mask = mask->base + row.head * mask->head_stride +
                     mask_start * (mask->dtype == ATTN_U8 ? 1 : bias_size);
        found.first_key = mask_first_key(mask, &item->lengths);
        found.key0_cell =
            (int64_t)row.query * (item->lengths.kv_len - found.first_key) - found.first_key;
    }
    return found;
}

/* Adds ALiBi and the bias to the scaled and capped score of a key in the row's row_keys. Gives
 * -inf if the mask hides the key. */
SHARED float score_adjusted(const struct run_params *params, const struct score_row *row,
                            int32_t key, float score) {
    const float distance = (float)(key - row->position);
    score += row->slope * (params->symmetric_slopes ? -fabsf(distance) : distance);
    if (key < row->first_key)
        return score;
    const int64_t cell = row->key0_cell + key;
    if (params->mask.dtype == ATTN_U8)
        return (((const uint8_t *)row->mask)[cell >> 3] >> (cell & 7)) & 1 ? score : -INFINITY;
    const float bias = params->mask.dtype == ATTN_F32
                           ? ((const float *)row->mask)[cell]
                           : element_load(row->mask + cell * 2,
                                          params->mask.dtype == ATTN_F16 ? ATTN_F16 : ATTN_BF16, 0);
    /* The lowest finite bias, with which frameworks hide keys, must not overflow in base 2. */
    return bias == -INFINITY ? bias : score + fmaxf(bias, -2e38F) * LOG2_E;
}
