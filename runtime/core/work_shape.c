#include "core/work_shape.h"

#include "contract/loads.h"
#include "core/config.h"
#include "core/cost_model.h"

enum {
    /* Bytes of scratch for splits, and for shared prefixes, whatever a plan's capacities. */
    SCRATCH_LIMIT = 96 << 20,
    PREFIX_SCRATCH_LIMIT = 30 << 20,
    /* Scratch is sized for so many splits on each warp of each worker. More would gain nothing. */
    SPLITS_PER_WARP = 4,
    /* And for so many partial results of each query head, where prefixes are shared. */
    PREFIX_PARTIALS = 8
};

static struct key_rule rule_of(const attn_config *config) {
    return (struct key_rule){
        config->window, config->flags & ATTN_PLAN_CAUSAL ? 1 : config->window_right, config->chunk,
        config->keep_first, divisor_of(max32(1, config->chunk))};
}

/* `rows`, or as many partial rows as fit in `bytes`. */
static int32_t rows_within(const attn_config *config, int64_t rows, int64_t bytes) {
    return (int32_t)min64(
        rows, bytes / (int64_t)(config->v_dim * sizeof(float) + sizeof(struct softmax_state)));
}

/* A queue's share of scratch, if so many warps each take items of at most `item_rows` rows. */
static int32_t partial_rows_of(const attn_config *config, int32_t warps, int32_t item_rows) {
    if (config->flags & ATTN_PLAN_BATCH_INVARIANT)
        return 0;
    const int64_t rows = min32(item_rows, config_most_rows(config));
    return rows_within(config, rows * warps * SPLITS_PER_WARP, SCRATCH_LIMIT / QUEUE_KINDS);
}

/* Scratch for the splits that the schedule is not free to choose. A batch-invariant plan cannot
 * split less when scratch is short, so it runs in rounds of as many requests as have room. */
static void reserve_rows(const attn_config *config, struct work_shape *shape) {
    if (config->flags & ATTN_PLAN_BATCH_INVARIANT) {
        const int32_t requests = min32(config->max_requests, config->max_tokens);
        const int32_t each = invariant_splits(shape) * config->q_heads;
        shape->round_requests = rows_within(config, (int64_t)requests * each, SCRATCH_LIMIT) / each;
        shape->rounds = ceil_div(requests, shape->round_requests);
        shape->reserved_rows = shape->round_requests * each;
    } else if (config->inputs & ATTN_INPUT_PREFIXES) {
        const int64_t rows = (int64_t)config->max_tokens * config->q_heads;
        shape->reserved_rows = rows_within(config, PREFIX_PARTIALS * rows, PREFIX_SCRATCH_LIMIT);
    }
}

static struct queue_shape decode_queue_of(const attn_config *config, const struct variant *variant,
                                          int32_t workers) {
    return (struct queue_shape){
        .rows = variant->decode_rows,
        .block_keys = variant->decode_keys,
        .by_rows = divisor_of(variant->decode_rows),
        .by_block_keys = divisor_of(variant->decode_keys),
        .warps = variant->decode_warps,
        .partial_rows =
            partial_rows_of(config, workers * variant->decode_warps, variant->decode_rows),
        .combine_loads = variant->combine_loads,
    };
}

/* It has no rows if every request that the plan allows is decode work. */
static struct queue_shape prefill_queue_of(const attn_config *config, const struct variant *variant,
                                           int32_t workers) {
    if (config_most_rows(config) <= variant->decode_request_rows || config->page_budget)
        return (struct queue_shape){.warps = 1};
    const int32_t rest = variant->tile_rows % (config->q_heads / config->kv_heads);
    const int32_t rows = variant->tile_rows - (rest <= variant->most_idle_rows ? rest : 0);
    return (struct queue_shape){
        .rows = rows,
        .block_keys = variant->tile_keys,
        .by_rows = divisor_of(rows),
        .by_block_keys = divisor_of(variant->tile_keys),
        .warps = 1,
        .partial_rows = partial_rows_of(config, workers, variant->tile_rows),
    };
}

struct work_shape shape_of(const attn_target *target, const attn_config *config,
                           const struct variant *variant, bool expands) {
    const int32_t group = config->q_heads / config->kv_heads;
    const int32_t workers = variant_workers(variant, target);
    struct work_shape shape = {
        .rule = rule_of(config),
        .kv_heads = config->kv_heads,
        .group = group,
        .by_kv_heads = divisor_of(config->kv_heads),
        .by_group = divisor_of(group),
        .workers = workers,
        .by_workers = divisor_of(workers),
        .queues = {[QUEUE_DECODE] = decode_queue_of(config, variant, workers),
                   [QUEUE_PREFILL] = prefill_queue_of(config, variant, workers)},
        .selected_keys = config->page_budget * config->selection_size,
        .tree = config->flags & ATTN_PLAN_TREE && config->inputs & ATTN_INPUT_POSITIONS,
        .rounds = 1,
        .queues_in_turn = variant->decoder != NULL,
        .decode_request_rows = variant->decode_request_rows,
    };
    for (int kind = 0; expands && kind < QUEUE_KINDS; kind++)
        shape.queues[kind].partial_rows /= 2;
    reserve_rows(config, &shape);
    cost_model_apply(target, config, variant, &shape);
    if (expands) /* its other work lists would overwrite the items that a brief batch keeps */
        shape.brief_slowdown = 0.0F;
    return shape;
}

size_t first_item_words(const struct work_shape *shape) {
    return (size_t)shape->workers * shape->queues[QUEUE_DECODE].warps * FIRST_ITEM_WORDS;
}
