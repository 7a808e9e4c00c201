#include "core/expansion.h"

#include <stdlib.h>

#include "core/config.h"
#include "core/work_shape.h"

enum {
    EXPANDED_BYTES = 2, /* of a channel */
    TMA_ALIGNMENT = 16
};

/* A run that may expand has two more launches, and its prefill no longer overlaps its decode. A
 * kernel that is less slow than this would lose too often. */
static const float least_slowdown = 1.3F;

/* Rows that TMA cannot load make a tile so much slower again. */
static const float unaligned_slowdown = 2.0F;

attn_config expanded_config(const attn_config *config, const struct variant *first) {
    attn_config expanded = *config;
    expanded.q_dtype = expanded.k_dtype = expanded.v_dtype = first->q_dtype;
    expanded.inputs &= ~(uint32_t)(ATTN_INPUT_TOKEN_SCALES | ATTN_INPUT_SPLIT_QK | ATTN_INPUT_ROPE);
    expanded.scale_group = 0;
    return expanded;
}

/* ---- Costs ---- */

/* Padded channels cost less than others would, since the softmax takes no longer for them. */
static float slowdown_of(const struct variant *first, const struct variant *reader) {
    const int32_t softmax_channels = 128;
    return first->slowdown * (float)(first->padded_channels + softmax_channels) /
           (float)(reader->padded_channels + softmax_channels);
}

/* A row is read as it is, and then written and read in 16 bits. */
static float row_ns(const struct work_shape *reading, const attn_config *config, int32_t bytes,
                    int32_t channels) {
    const int32_t key_bytes = EXPANDED_BYTES * (config->qk_dim + config->v_dim);
    return reading->memory_key_ns * (float)(bytes + 2 * EXPANDED_BYTES * channels) /
           (float)key_bytes;
}

static struct expansion_costs costs_of(const attn_config *config, const struct work_shape *reading,
                                       int32_t tile_rows, float slowdown) {
    const struct queue_shape *tiles = &reading->queues[QUEUE_PREFILL];
    const float tile_key_ns =
        tiles->worker_key_ns * (float)tile_rows / (float)(tiles->rows * reading->workers);
    const int32_t key_bytes = row_bytes_of(config->k_dtype, config->qk_dim) +
                              row_bytes_of(config->v_dtype, config->v_dim);
    return (struct expansion_costs){
        .saved_key_ns = tile_key_ns * (slowdown - 1.0F),
        .key_ns = row_ns(reading, config, key_bytes, config->qk_dim + config->v_dim)};
}

/* The best case is one request that has all the rows, each of which sees every key. */
static bool may_pay(const struct expansion_costs *costs, int64_t rows, int32_t tile_rows) {
    return (float)((rows + tile_rows - 1) / tile_rows) * costs->saved_key_ns > costs->key_ns;
}

/* A batch-invariant plan's bits must not depend on which requests had room. The expanding kernel
 * takes positions for RoPE from the lengths. Tests set the variable to reach the plan's own kernel. */
bool expansion_may_pay(const attn_target *target, const attn_config *config,
                       const struct variant *first, const struct variant *reader) {
    const bool is_possible = !(config->flags & ATTN_PLAN_BATCH_INVARIANT) && !config->page_budget &&
                             !(config->inputs & ATTN_INPUT_ROPE &&
                               config->inputs & ATTN_INPUT_POSITIONS) &&
                             first->qk_dim <= EXPAND_MOST_DIM &&
                             config_most_rows(config) > first->decode_request_rows;
    const float slowdown = slowdown_of(first, reader);
    if (!is_possible || slowdown < least_slowdown || getenv("ATTN_NO_EXPANSION"))
        return false;
    const attn_config expanded = expanded_config(config, first);
    const struct work_shape reading = shape_of(target, &expanded, reader, false);
    const float worst = slowdown * (first->decoder ? unaligned_slowdown : 1.0F);
    const struct expansion_costs costs = costs_of(config, &reading, first->tile_rows, worst);
    return may_pay(&costs, config_most_rows(config), first->tile_rows);
}

/* ---- State: an expansion_state, the entries of both lists, and the reader's first items ---- */

static size_t list_entries(const attn_config *config) {
    return (size_t)config->max_requests +
           (config->inputs & ATTN_INPUT_PREFIXES ? ATTN_MAX_PREFIXES : 0);
}

size_t expansion_state_bytes(const attn_config *config, const struct choice *choice) {
    return sizeof(struct expansion_state) +
           EXPANSION_LISTS * list_entries(config) * sizeof(struct work_entry) +
           first_item_words(&choice->expansion.shape) * sizeof(uint64_t);
}

static struct work_list list_of(const struct expansion_params *expanding,
                                enum expansion_list which) {
    struct work_list list = expanding->list;
    list.header = &expanding->state->headers[which];
    list.entries[QUEUE_PREFILL] = expanding->entries[which];
    return list;
}

/* ---- Tensors ---- */

/* `pool`'s copy at `base`: a ragged cache in which each head's `slots` rows lie together. Scales by
 * tensor or head are still the attention kernel's to apply. */
static struct pool_view copy_of(struct pool_view pool, const attn_config *config, char *base,
                                int32_t slots, int32_t dim) {
    pool.base = base;
    pool.dtype = config->q_dtype;
    pool.dim = dim;
    pool.slot_stride = pool.row_bytes = EXPANDED_BYTES * dim;
    pool.head_stride = slots * pool.slot_stride;
    pool.page_stride = config->kv_heads * pool.head_stride;
    return pool;
}

static struct cache_view expanded_cache(const attn_config *expanded, const struct cache_view *cache,
                                        char *scratch, int32_t slots) {
    const struct pool_view k = copy_of(cache->k, expanded, scratch, slots, expanded->qk_dim);
    return (struct cache_view){
        .k = k,
        .v = copy_of(cache->v, expanded, scratch + k.page_stride, slots, expanded->v_dim),
        .layout = ATTN_LAYOUT_RAGGED,
        .kv_heads = expanded->kv_heads,
        .page_count = 1,
        .page_size = slots,
        .by_page_size = divisor_of(slots)};
}

static struct token_view as_tokens(const struct pool_view *pool, int32_t slots) {
    return (struct token_view){pool->base, pool->slot_stride, pool->head_stride, slots,
                               pool->dtype};
}

static struct pool_view as_pool(const struct token_view *view, int32_t dim) {
    return (struct pool_view){.base = view->base,
                              .slot_stride = view->token_stride,
                              .head_stride = view->head_stride,
                              .dtype = view->dtype,
                              .dim = dim};
}

/* Expanded queries go to their own rows of the output, which a tile writes only once it has read
 * them. Returns false if the output cannot hold them. */
static bool expand_queries(const attn_config *expanded, const struct run_params *params,
                           struct expanded_run *run) {
    const struct token_view *out = &params->results.out;
    const int32_t dim = expanded->qk_dim;
    run->expanding.rows[EXPANDED_Q] =
        (struct expansion_rows){.front = as_pool(&params->q, params->q_dim),
                                .tail = as_pool(&params->q_tail, dim - params->q_dim),
                                .to = *out,
                                .heads = expanded->q_heads,
                                .pairs = params->rope.pairs};
    run->expanding.costs.row_ns =
        row_ns(&run->reading.shape, expanded, row_bytes_of(params->q.dtype, dim), dim);
    run->reading.q = *out;
    run->reading.q_tail = (struct token_view){0};
    run->reading.q_dim = dim;
    return out->dtype == expanded->q_dtype && expanded->v_dim >= dim;
}

static float run_slowdown(const struct choice *choice, const struct cache_view *cache) {
    const uint64_t bits = pool_address_bits(&cache->k) | pool_address_bits(&cache->v) |
                          (uint64_t)(cache->k.row_bytes | cache->v.row_bytes);
    const bool is_unaligned = choice->first->decoder && (cache->k_tail.dim || bits % TMA_ALIGNMENT);
    return slowdown_of(choice->first, choice->expansion.reader) *
           (is_unaligned ? unaligned_slowdown : 1.0F);
}

bool expansion_prepare(const attn_config *config, const struct choice *choice, char *memory,
                       const struct run_params *params, struct expanded_run *run) {
    const struct expansion *expansion = &choice->expansion;
    if (!expansion->reader || params->rope.pairs % EXPAND_CHUNK)
        return false;
    const struct cache_view *cache = &params->cache;
    const int32_t tile_rows = choice->first->tile_rows;
    const struct expansion_costs costs =
        costs_of(config, &expansion->shape, tile_rows, run_slowdown(choice, cache));
    if (!may_pay(&costs, (int64_t)params->results.tokens * params->shape.group, tile_rows))
        return false;

    const attn_config expanded = expanded_config(config, choice->first);
    const int32_t slots = expansion->slots;
    struct run_params *reading = &run->reading;
    *reading = *params;
    reading->shape = expansion->shape;
    reading->rope = (struct rope_view){0};
    reading->cache = expanded_cache(
        &expanded, cache, (char *)params->results.partial_states + expansion->scratch_offset, slots);

    struct expansion_state *state = (struct expansion_state *)(memory + choice->state.expansion);
    struct work_entry *entries = (struct work_entry *)(state + 1);
    run->expanding = (struct expansion_params){
        .shape = params->shape,
        .list = params->list,
        .cache = *cache,
        .rope = params->rope,
        .rows = {[EXPANDED_K] = {cache->k, cache->k_tail, cache->k_slots,
                                 as_tokens(&reading->cache.k, slots), config->kv_heads,
                                 params->rope.pairs},
                 [EXPANDED_V] = {cache->v, cache->v_tail, cache->v_slots,
                                 as_tokens(&reading->cache.v, slots), config->kv_heads, 0}},
        .costs = costs,
        .state = state,
        .entries = {entries, entries + list_entries(config)},
        .tokens = params->results.tokens,
        .tile_rows = expansion->shape.queues[QUEUE_PREFILL].rows,
        .workers = expansion->shape.workers};
    run->rest = *params;
    run->rest.list = list_of(&run->expanding, LIST_OF_REST);
    reading->list = list_of(&run->expanding, LIST_OF_EXPANDED);
    reading->list.first_items = (uint64_t *)(entries + EXPANSION_LISTS * list_entries(config));

    const bool reads_queries =
        params->q.dtype == expanded.q_dtype && !params->q_tail.dtype && !params->rope.pairs;
    return reads_queries || expand_queries(&expanded, params, run);
}
