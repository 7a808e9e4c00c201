/* One score, from q.k to the softmax's base-2 exponent: the scale, soft cap, ALiBi, mask and bias.
 * Kernels on tensor cores apply these to whole fragments, through common/score_policy.cuh. */
#pragma once

#include <math.h>

#include "contract/formats/element.h"
#include "contract/items.h"
#include "contract/pages.h"

/* The first key that the explicit mask covers. A prefix group shares no key that a mask covers. */
HOST_DEVICE int32_t mask_first_key(const struct mask_view *mask, const struct work_item *item) {
    if (MAY_HAVE(ATTN_INPUT_PREFIXES) && item->is_group)
        return item->lengths.kv_len;
    return mask->tail ? item->lengths.kv_len - item->lengths.q_len : 0;
}

HOST_DEVICE bool mask_has_one_column(const struct mask_view *mask) {
    return MAY_HAVE(ATTN_INPUT_BIAS) && mask->one_column;
}

HOST_DEVICE int32_t mask_columns(const struct mask_view *mask, const struct work_item *item) {
    const int32_t keys = item->lengths.kv_len - mask_first_key(mask, item);
    return mask_has_one_column(mask) ? min32(keys, 1) : keys;
}

HOST_DEVICE bool run_has_mask(const struct run_params *params) {
    return MAY_HAVE(ATTN_INPUT_MASK | ATTN_INPUT_BIAS) && RARELY(params->mask.dtype != 0);
}

HOST_DEVICE bool run_has_bias(const struct run_params *params) {
    return MAY_HAVE(ATTN_INPUT_BIAS) && params->mask.dtype && params->mask.dtype != ATTN_U8;
}

HOST_DEVICE bool run_has_mask_spans(const struct run_params *params) {
    return MAY_HAVE(ATTN_INPUT_MASK | ATTN_INPUT_BIAS) && RARELY(params->mask_spans != NULL);
}

/* Where a request's mask begins, in elements of args.mask, or -1 if it does not fit there. */
HOST_DEVICE int64_t mask_start(const struct run_params *params, const struct work_item *item) {
    const struct mask_view *mask = &params->mask;
    const int64_t start = request_entry(&mask->offsets, item->request, 0);
    const int64_t cells =
        (int64_t)(mask->one_row ? 1 : item->lengths.q_len) * mask_columns(mask, item);
    const int64_t need = mask->dtype == ATTN_U8 ? (cells + 7) / 8 : cells;
    if (need == 0)
        return 0;
    if (start >= 0 && start <= mask->length - need)
        return start;
    fault_report(params->fault, CAUSE_MASK, item->request,
                 max64(0, min64(start, INT64_MAX - need)) + need);
    return -1;
}

/* Whether the keys of a draft tree must be tested one by one, by their positions, against the
 * causal, window and chunk masks. */
HOST_DEVICE bool run_tests_nodes(const struct run_params *params) {
    return MAY_HAVE(ATTN_INPUT_POSITIONS) && RARELY(params->shape.tree) &&
           rule_hides_keys(&params->shape.rule) && !params->list.header->has_key_ranges;
}

/* The range of positions in which a query at `position` sees a tree's nodes. */
HOST_DEVICE struct key_range nodes_of_query(const struct key_rule *rule, int32_t position) {
    return keys_of_query(rule, position, INT32_MAX);
}

/* Where an item's keys, values and mask are in the caller's tensors. */
struct item_inputs {
    struct kv_source source;
    int64_t mask_start;
    int32_t mask_pitch; /* mask cells from one query's row to the next */
    bool tests_nodes;   /* the result of run_tests_nodes */
};

HOST_DEVICE struct key_order key_order_of(const struct run_params *params,
                                          const struct work_item *item) {
    struct key_order order = {
        NULL,         params->selected_stride, params->shape.rule.keep_first, item->gap, {0, 0},
        item->request};
    if (pages_are_selected(&params->shape)) {
        const struct work_row row = work_row_of(&params->shape, item, 0);
        order.selected = token_at(&params->selected, row_token(item, row), item->head);
        order.seen = row_interval(&params->shape, item, row);
    }
    return order;
}

/* Where an item's keys are. One that selects slots has the whole pool for its request's keys. */
HOST_DEVICE struct kv_source item_source(const struct run_params *params, struct work_item *item) {
    const struct cache_view *cache = &params->cache;
    if (!slots_are_selected(cache))
        return kv_source_of(cache, item->request, item->lengths.kv_len, item->lengths.kv_start,
                            params->fault);
    const struct kv_source pool = {
        NULL, 0, 0, cache->page_count * cache->page_size, {NULL, 0, 0, 0, {0, 0}, 0}};
    item->lengths.kv_len = item->common.end = pool.length;
    return pool;
}

/* Opens an item: finds its keys and its mask. If either does not fit its tensor, this reports a
 * fault and spoils the item. A spoiled item's range of keys is emptied, so that it reads
 * nothing. */
HOST_DEVICE struct item_inputs item_open(const struct run_params *params, struct work_item *item) {
    struct item_inputs inputs = {item_source(params, item),
                                 run_has_mask(params) ? mask_start(params, item) : 0, 0,
                                 run_tests_nodes(params)};
    if (run_has_mask(params) && !params->mask.one_row)
        inputs.mask_pitch = mask_columns(&params->mask, item);
    if (keys_are_renumbered(&params->shape))
        inputs.source.order = key_order_of(params, item);
    item->spoiled |= inputs.source.length < item->lengths.kv_len || inputs.mask_start < 0;
    if (inputs.source.length == 0 || item->spoiled)
        item->keys.begin = item->keys.end = 0;
    return inputs;
}

HOST_DEVICE bool run_has_soft_cap(const struct run_params *params) {
    return MAY_HAVE(ATTN_INPUT_SOFT_CAP) && params->soft_cap != 0.0F;
}

/* The factor from q.k, with k as stored, to a base-2 exponent. */
HOST_DEVICE float score_scale(const struct run_params *params, int32_t kv_head) {
    return params->scale * pool_scale(&params->cache.k, kv_head) * LOG2_E;
}

/* Whether each head has a query scale of its own. */
HOST_DEVICE bool run_has_query_scales(const struct run_params *params) {
    return MAY_HAVE(ATTN_INPUT_Q_SCALES) && params->q_scales.base && params->q_scales.stride;
}

/* The query scale that all heads share, or 1. */
HOST_DEVICE float common_query_scale(const struct run_params *params) {
    const bool common = MAY_HAVE(ATTN_INPUT_Q_SCALES) && !params->q_scales.stride;
    return common ? head_value(&params->q_scales, 0, 1.0F) : 1.0F;
}

#ifdef __CUDACC__
/* score_capped for small caps, with tanh(x) as 1 - 2 / (1 + e^2x). Its error is 2^-22 of the cap,
 * however small the score, so it does not suit large caps. It avoids tanh.approx, whose error may
 * be 2^-11 of the score. */
HOST_DEVICE float score_under_small_cap(float dot, float scale, float soft_cap) {
    const float cap = soft_cap * LOG2_E;
    dot *= __fdividef(2.0F * scale, soft_cap);
    return fmaf(approx_inverse_of_one_plus_exp2(dot), -2.0F * cap, cap);
}
#endif

/* The base-2 exponent of q.k under a soft cap, for a scale from score_scale. */
HOST_DEVICE float score_capped(float dot, float scale, float soft_cap) {
    const float cap = soft_cap * LOG2_E;
#ifdef __CUDACC__
    /* Near 0 that formula cancels, so a Taylor series keeps the error to 2^-19 of the score. */
    const float x = dot * __fdividef(scale, cap);
    const float series = cap * x * fmaf(x * x, fmaf(x * x, 2.0F / 15, -1.0F / 3), 1.0F);
    return fabsf(x) < 0.125F ? series : score_under_small_cap(dot, scale, soft_cap);
#else
    return cap * tanhf(dot * scale / cap);
#endif
}

/* Whether score_adjusted adds a term of its own to scores, beside the mask or bias: ALiBi's. */
HOST_DEVICE bool scores_have_terms(const struct run_params *params) {
    return MAY_HAVE(ATTN_INPUT_ALIBI) && params->slopes.base;
}

/* Whether scores differ by row in more than their masks: by such terms, or by query scales. */
HOST_DEVICE bool scores_vary_by_row(const struct run_params *params) {
    return scores_have_terms(params) || run_has_query_scales(params);
}

/* Whether each score must go through score_adjusted: for ALiBi, a bias or renumbered keys. A mask
 * of bits alone does not need that, since mask_bits applies it 32 keys at a time. */
HOST_DEVICE bool scores_need_adjusting(const struct run_params *params) {
    return scores_have_terms(params) || run_has_bias(params) || keys_are_renumbered(&params->shape);
}

/* Whether all that it adds has a form for a whole block of keys, with no branch for each score. */
HOST_DEVICE bool terms_go_by_blocks(const struct run_params *params) {
    return !keys_are_renumbered(&params->shape) &&
           !(run_has_bias(params) && params->mask.one_column);
}

/* Whether it would only add alibi_term, in that form. */
HOST_DEVICE bool only_slopes_adjust(const struct run_params *params) {
    return MAY_HAVE(ATTN_INPUT_ALIBI) && params->slopes.base && !run_has_mask(params) &&
           terms_go_by_blocks(params);
}

/* Whether it would only hide the keys between the kept leading keys and each row's window. */
HOST_DEVICE bool only_kept_keys_adjust(const struct run_params *params) {
    return MAY_HAVE(FEATURE_KEPT_KEYS) && params->shape.rule.keep_first &&
           !pages_are_selected(&params->shape) && !scores_have_terms(params) && !params->mask.dtype;
}

/* The keys of an open item that need no mask, since every row sees them all. They are numbered as
 * item->common is. */
HOST_DEVICE struct key_range item_unmasked_keys(const struct run_params *params,
                                                const struct work_item *item) {
    struct key_range keys = item->common;
    if (!pages_are_selected(&params->shape))
        keys = keys_within(keys, item->keys);
    if (run_has_mask(params))
        keys.end = min32(keys.end, mask_first_key(&params->mask, item) - item->gap);
    if (run_tests_nodes(params))
        keys.end = min32(keys.end, first_node(&params->shape, item) - item->gap);
    return keys;
}

/* The unmasked keys whose scores need only score_scale and the soft cap, which are the same for
 * every row. Where scores vary by row there are none. */
HOST_DEVICE struct key_range item_uniform_keys(const struct run_params *params,
                                               const struct work_item *item) {
    struct key_range keys = item_unmasked_keys(params, item);
    if (scores_vary_by_row(params))
        keys.end = 0;
    return keys;
}

/* One query's row of the explicit mask or bias. */
struct mask_row {
    const char *base;
    int64_t key0_cell; /* the cell that key 0 would have */
    int32_t first_key; /* the mask covers no key before this one */
};

HOST_DEVICE struct mask_row mask_row_of(const struct run_params *params,
                                        const struct work_item *item,
                                        const struct item_inputs *inputs, struct work_row row) {
    const struct mask_view *mask = &params->mask;
    struct mask_row found = {NULL, 0, INT32_MAX};
    if (run_has_mask(params)) {
        const int32_t bias_size = mask->dtype == ATTN_F32 ? 4 : 2;
        found.base = mask->base + (run_has_bias(params) ? row.head * mask->head_stride +
                                                              inputs->mask_start * bias_size
                                                        : inputs->mask_start);
        found.first_key = mask_first_key(mask, item);
        found.key0_cell = (int64_t)row.query * inputs->mask_pitch -
                          (mask_has_one_column(mask) ? 0 : found.first_key);
    }
    return found;
}

/* The mask's bits for 32 keys: bit i is 0 if key + i is hidden. Bits for keys from `end` on are
 * unspecified, and no byte is read for them. */
HOST_DEVICE uint32_t mask_bits(const struct mask_row *row, int32_t key, int32_t end) {
    const int32_t first = max32(key, row->first_key);
    const int32_t count = min32(end, key + 32) - first;
    if (count <= 0)
        return UINT32_MAX;
    const int64_t cell = row->key0_cell + first;
    const uint8_t *bytes = (const uint8_t *)row->base + (cell >> 3);
    const int32_t skipped = (int32_t)(cell & 7);
    uint64_t hidden = 0;
    for (int32_t i = 0; i < 5; i++)
        if (8 * i < skipped + count)
            hidden |= (uint64_t)(uint8_t)~bytes[i] << 8 * i;
    return ~((uint32_t)(hidden >> skipped) << (first - key));
}

/* What score_adjusted needs to know of a row. */
struct score_row {
    struct mask_row mask;
    const struct kv_source *source;
    struct key_range interval; /* the row's row_interval; set only if keys are renumbered */
    int32_t position;
    float slope; /* ALiBi's slope, times log2(e) */
};

HOST_DEVICE struct score_row score_row_of(const struct run_params *params,
                                          const struct work_item *item,
                                          const struct item_inputs *inputs, struct work_row row) {
    struct score_row found = {mask_row_of(params, item, inputs, row),
                              &inputs->source,
                              {0, 0},
                              row_position(item, row),
                              head_value(&params->slopes, row.head, 0.0F) * LOG2_E};
    if (keys_are_renumbered(&params->shape))
        found.interval = row_interval(&params->shape, item, row);
    return found;
}

HOST_DEVICE float alibi_term(const struct run_params *params, const struct score_row *row,
                             int32_t position) {
    const float distance = (float)(position - row->position);
    return row->slope * (params->symmetric_slopes ? -fabsf(distance) : distance);
}

HOST_DEVICE float score_biased(float score, float bias) {
    /* Frameworks hide keys with the lowest finite bias, which times log2(e) would overflow. */
    return bias == -INFINITY ? bias : score + fmaxf(bias, -2e38F) * LOG2_E;
}

/* Adds ALiBi and the bias to a scaled and capped score, for a key among the row's row_keys. Returns
 * -inf if the mask hides the key, or if a renumbered key is outside the row's range. */
HOST_DEVICE float score_adjusted(const struct run_params *params, const struct score_row *row,
                                 int32_t key, float score) {
    if (keys_are_renumbered(&params->shape)) {
        key = kv_key_of(&params->cache, row->source, key, NULL);
        if (!key_is_seen(row->interval, params->shape.rule.keep_first, key))
            return -INFINITY;
    }
    score += alibi_term(params, row, key);
    if (key < row->mask.first_key)
        return score;
    const int64_t cell = row->mask.key0_cell + (mask_has_one_column(&params->mask) ? 0 : key);
    if (params->mask.dtype == ATTN_U8)
        return (((const uint8_t *)row->mask.base)[cell >> 3] >> (cell & 7)) & 1 ? score : -INFINITY;
    const float bias = params->mask.dtype == ATTN_F32
                           ? ((const float *)row->mask.base)[cell]
                           : element_load(row->mask.base + cell * 2,
                                          params->mask.dtype == ATTN_F16 ? ATTN_F16 : ATTN_BF16, 0);
    return score_biased(score, bias);
}

/* Corrects the result of score_adjusted, which takes a key's index for its position, where the key
 * is a node of a draft tree: ALiBi and the mask geometry go by the node's own position. */
HOST_DEVICE float score_in_tree(const struct run_params *params, const struct work_item *item,
                                const struct score_row *row, int32_t key, float score) {
    const struct key_rule *rule = &params->shape.rule;
    if (keys_are_renumbered(&params->shape))
        key = kv_key_of(&params->cache, row->source, key, NULL);
    if (key < max32(0, first_node(&params->shape, item)))
        return score;
    const int32_t position = key_position(&params->shape, item, key);
    if (run_tests_nodes(params) &&
        !key_is_seen(nodes_of_query(rule, row->position), rule->keep_first, position))
        return -INFINITY;
    return score + (alibi_term(params, row, position) - alibi_term(params, row, key));
}
