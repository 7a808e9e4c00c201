#include "core/expansion.h"

#include <math.h>
#include <stdlib.h>

#include "contract/pages.h"
#include "core/config.h"
#include "core/work_shape.h"

enum {
    EXPANDED_BYTES = 2, /* of a channel */
    TMA_ALIGNMENT = 16,
    FEWEST_BOX_KEYS = 8,
    MOST_LONG_PASSES = 8,
    FEW_WAVES = 2
};

/* A plan that may expand takes more scratch, and its runs two more launches. A kernel that is less
 * slow than this would seldom repay them. */
static const float least_slowdown = 1.24F;

/* Rows and pages that TMA cannot load, and RoPE on codes, make a tile so much slower again. */
static const float unaligned_slowdown = 2.0F;
static const float small_page_slowdown = 1.3F;
static const float rotated_codes_slowdown = 1.5F;

/* What expanding costs, as a multiple of moving its bytes once. A key is read back too, while a
 * query would have had to be converted anyway. */
static const float key_passes = 1.9F;
static const float query_passes = 0.8F;

attn_config expanded_config(const attn_config *config, const struct variant *first) {
    attn_config expanded = *config;
    expanded.q_dtype = expanded.k_dtype = expanded.v_dtype = first->q_dtype;
    expanded.inputs &= ~(uint32_t)(ATTN_INPUT_TOKEN_SCALES | ATTN_INPUT_SPLIT_QK | ATTN_INPUT_ROPE);
    expanded.scale_group = 0;
    return expanded;
}

/* ---- Costs, which were set by hand from timings on an H100 ---- */

/* A tile's time goes with its channels and so many more, which stand for the softmax. */
static float tile_work(int32_t channels) {
    const int32_t softmax_channels = 128;
    return (float)(channels + softmax_channels);
}

static float slowdown_of(const struct variant *first, const struct variant *reader) {
    return first->slowdown * tile_work(first->padded_channels) /
           (reader->slowdown * tile_work(reader->padded_channels));
}

/* Reading `bytes` and writing so many channels, at the rate of memory. */
static float expanding_ns(const struct work_shape *reading, const attn_config *config,
                          int32_t bytes, int32_t channels) {
    const int32_t key_bytes = EXPANDED_BYTES * (config->qk_dim + config->v_dim);
    return reading->memory_key_ns * (float)(bytes + EXPANDED_BYTES * channels) / (float)key_bytes;
}

/* A kernel's rate of arithmetic is the one that it has at head dim 128. */
static struct expansion_costs costs_of(const attn_config *config, const struct variant *first,
                                       const struct expansion *expansion) {
    const int32_t rated_channels = 2 * 128;
    const struct work_shape *reading = &expansion->shape;
    const struct queue_shape *tiles = &reading->queues[QUEUE_PREFILL];
    const int32_t channels = expansion->reader->padded_channels;
    const float narrowness =
        tile_work(channels) / (float)channels / (tile_work(rated_channels) / (float)rated_channels);
    const int32_t key_bytes = row_bytes_of(config->k_dtype, config->qk_dim) +
                              row_bytes_of(config->v_dtype, config->v_dim);
    return (struct expansion_costs){
        .tile_key_ns = tiles->worker_key_ns * narrowness * expansion->reader->slowdown *
                       (float)first->tile_rows / (float)expansion->reader->tile_rows,
        .tile_ns = tiles->item_ns,
        .slowdown = slowdown_of(first, expansion->reader),
        .key_ns =
            key_passes * expanding_ns(reading, config, key_bytes, config->qk_dim + config->v_dim)};
}

/* The best case is one request that has all the rows, each of which sees every key. */
static bool may_pay(const struct expansion_costs *costs, int64_t rows, int32_t tile_rows,
                    int32_t workers) {
    const int64_t tiles = (rows + tile_rows - 1) / tile_rows;
    return (float)tiles * costs->tile_key_ns * (costs->slowdown - 1.0F) >
           costs->key_ns * (float)workers;
}

/* A batch-invariant plan's bits must not depend on which requests had room. The expanding kernel
 * knows a request by its lengths alone, and so not its prefix, its key ranges or its positions for
 * RoPE. */
static bool is_possible(const attn_config *config, const struct variant *first) {
    const uint32_t both = ATTN_INPUT_ROPE | ATTN_INPUT_POSITIONS;
    return !(config->flags & ATTN_PLAN_BATCH_INVARIANT) && !config->page_budget &&
           !(config->inputs & (ATTN_INPUT_PREFIXES | ATTN_INPUT_KEY_RANGES)) &&
           (config->inputs & both) != both && first->qk_dim <= EXPAND_MOST_DIM &&
           config_most_rows(config) > first->decode_request_rows;
}

/* Tests set the variable to reach the plan's own kernel. */
struct expansion expansion_of(const attn_target *target, const attn_config *config,
                              const struct variant *first, const struct variant *reader) {
    if (!is_possible(config, first) || slowdown_of(first, reader) < least_slowdown ||
        getenv("ATTN_NO_EXPANSION"))
        return (struct expansion){0};
    const attn_config expanded = expanded_config(config, first);
    const struct expansion expansion = {reader, shape_of(target, &expanded, reader, false), 0, 0};
    struct expansion_costs costs = costs_of(config, first, &expansion);
    costs.slowdown *= first->decoder ? unaligned_slowdown : 1.0F;
    return may_pay(&costs, config_most_rows(config), first->tile_rows, expansion.shape.workers)
               ? expansion
               : (struct expansion){0};
}

static bool expands_queries(const struct variant *first, const struct run_params *params) {
    return params->q.dtype != first->q_dtype || params->q_tail.dtype || params->rope.pairs;
}

static struct expansion_costs run_costs(const attn_config *config, const struct choice *choice,
                                        const struct run_params *params) {
    const struct cache_view *cache = &params->cache;
    const struct variant *first = choice->first;
    struct expansion_costs costs = costs_of(config, first, &choice->expansion);
    const uint64_t bits = pool_address_bits(&cache->k) | pool_address_bits(&cache->v) |
                          (uint64_t)(cache->k.row_bytes | cache->v.row_bytes);
    if (first->decoder && (cache->k_tail.dim || bits % TMA_ALIGNMENT))
        costs.slowdown *= unaligned_slowdown;
    else if (first->tensor_maps && cache_is_paged(cache) && cache->page_size % FEWEST_BOX_KEYS)
        costs.slowdown *= small_page_slowdown;
    if (params->rope.pairs && format_is_quantised(cache->k.dtype))
        costs.slowdown *= rotated_codes_slowdown;
    if (expands_queries(first, params))
        costs.row_ns = query_passes * expanding_ns(&choice->expansion.shape, config,
                                                   row_bytes_of(params->q.dtype, config->qk_dim),
                                                   config->qk_dim);
    return costs;
}

/* ---- Passes ---- */

/* The tiles that the run's tensors have rows for, for each worker. */
static float waves_of(const struct work_shape *shape, const struct run_params *params) {
    return (float)params->results.tokens * (float)params->results.heads /
           (float)(shape->queues[QUEUE_PREFILL].rows * shape->workers);
}

/* Only the cache's shape bounds a request's length. Passes that find no long request still cost
 * their launches, so a run makes no more than it has waves of tiles. */
static int32_t long_passes_of(const struct choice *choice, const struct run_params *params) {
    const struct cache_view *cache = &params->cache;
    const struct work_shape *reading = &choice->expansion.shape;
    if (reading->rule.window || reading->rule.chunk)
        return 0;
    const int64_t longest =
        (int64_t)cache->page_size * (cache_is_paged(cache) ? cache->table_columns : 1);
    const int32_t most = (int32_t)fminf(waves_of(reading, params) + 0.25F, MOST_LONG_PASSES);
    int32_t passes = 1;
    for (int32_t more = 2; more <= most && (int64_t)passes * choice->expansion.slots < longest;
         more++)
        passes = reading->kv_heads % more ? passes : more;
    return passes > 1 ? passes : 0;
}

/* Expanded queries go to their own rows of the output, which a tile writes only once it has read
 * them. */
int32_t expansion_passes(const attn_config *config, const struct choice *choice,
                         const struct run_params *params) {
    if (!choice->expansion.reader || params->rope.pairs % EXPAND_CHUNK)
        return 0;
    const bool output_holds_queries =
        config->out_dtype == choice->first->q_dtype && config->v_dim >= config->qk_dim;
    if (expands_queries(choice->first, params) && !output_holds_queries)
        return 0;
    const struct expansion_costs costs = run_costs(config, choice, params);
    const int64_t rows = (int64_t)params->results.tokens * params->shape.group;
    /* A tuned kernel gains little, and only in a large prefill, while a pass that finds nothing to
     * do costs a step of mostly decode some microseconds. */
    const float excess = costs.slowdown - 1.0F;
    if (choice->first->tier == ATTN_TIER_TUNED &&
        waves_of(&choice->shape, params) * excess * excess < 0.25F)
        return 0;
    return may_pay(&costs, rows, choice->first->tile_rows, choice->expansion.shape.workers)
               ? long_passes_of(choice, params) + 1
               : 0;
}

/* ---- State: an expansion_state, the entries of both lists, and the reader's first items ---- */

size_t expansion_state_bytes(const attn_config *config, const struct choice *choice) {
    return sizeof(struct expansion_state) +
           EXPANSION_LISTS * (size_t)config->max_requests * sizeof(struct work_entry) +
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

/* The KV heads of a pass, and the keys of each that the copy then holds. */
struct share {
    int32_t first_head;
    int32_t heads;
    int32_t slots;
};

static char *moved(char *base, int64_t bytes) {
    return (char *)((uintptr_t)base + (uintptr_t)bytes);
}

/* `pool`'s copy at `start`: a ragged cache in which each head's rows lie together. Only the share's
 * heads lie in scratch. Scales by tensor or head are still the attention kernel's to apply. */
static struct pool_view copy_of(struct pool_view pool, const attn_config *expanded, int32_t dim,
                                char *start, struct share share) {
    pool.dtype = expanded->q_dtype;
    pool.dim = dim;
    pool.slot_stride = pool.row_bytes = EXPANDED_BYTES * dim;
    pool.head_stride = share.slots * pool.slot_stride;
    pool.page_stride = expanded->kv_heads * pool.head_stride;
    pool.base = moved(start, -share.first_head * pool.head_stride);
    return pool;
}

static struct cache_view expanded_cache(const attn_config *expanded, const struct cache_view *cache,
                                        char *start, struct share share) {
    const struct pool_view k = copy_of(cache->k, expanded, expanded->qk_dim, start, share);
    char *values = start + share.heads * k.head_stride;
    return (struct cache_view){.k = k,
                               .v = copy_of(cache->v, expanded, expanded->v_dim, values, share),
                               .layout = ATTN_LAYOUT_RAGGED,
                               .kv_heads = expanded->kv_heads,
                               .page_count = 1,
                               .page_size = share.slots,
                               .by_page_size = divisor_of(share.slots)};
}

static struct token_view as_tokens(const struct pool_view *pool) {
    return (struct token_view){pool->base, pool->slot_stride, pool->head_stride, 0, pool->dtype};
}

static struct pool_view as_pool(const struct token_view *view, int32_t dim) {
    return (struct pool_view){.base = view->base,
                              .slot_stride = view->token_stride,
                              .head_stride = view->head_stride,
                              .dtype = view->dtype,
                              .dim = dim,
                              .row_bytes = dim ? row_bytes_of(view->dtype, dim) : 0};
}

static struct expansion_rows rows_of(struct pool_view front, struct pool_view tail,
                                     struct token_view to, struct share share, int32_t group) {
    return (struct expansion_rows){.front = front,
                                   .tail = tail,
                                   .to = to,
                                   .first_head = share.first_head * group,
                                   .heads = radix_of(share.heads * group),
                                   .parts =
                                       radix_of(ceil_div(front.dim + tail.dim, 2 * EXPAND_CHUNK))};
}

static void expand_cache(const struct run_params *params, struct share share,
                         struct expansion_pass *pass) {
    const struct cache_view *cache = &params->cache;
    const struct cache_view *copy = &pass->reading.cache;
    struct expansion_rows *rows = pass->expanding.rows;
    rows[EXPANDED_K] = rows_of(cache->k, cache->k_tail, as_tokens(&copy->k), share, 1);
    rows[EXPANDED_K].slots = cache->k_slots;
    rows[EXPANDED_K].pairs = params->rope.pairs;
    rows[EXPANDED_V] = rows_of(cache->v, cache->v_tail, as_tokens(&copy->v), share, 1);
    rows[EXPANDED_V].slots = cache->v_slots;
}

static void expand_queries(const struct run_params *params, struct share share,
                           struct expansion_pass *pass) {
    const int32_t dim = key_dim(&params->cache);
    struct expansion_rows *rows = &pass->expanding.rows[EXPANDED_Q];
    *rows =
        rows_of(as_pool(&params->q, params->q_dim), as_pool(&params->q_tail, dim - params->q_dim),
                params->results.out, share, params->shape.group);
    rows->pairs = params->rope.pairs;
    pass->reading.q = params->results.out;
    pass->reading.q_tail = (struct token_view){0};
    pass->reading.q_dim = dim;
}

/* The schedule has chosen splits for the plan's own tiles. Taller ones would leave workers idle in
 * a run of few waves. */
static struct work_shape reading_shape(const struct choice *choice,
                                       const struct run_params *params) {
    struct work_shape shape = choice->expansion.shape;
    struct queue_shape *tiles = &shape.queues[QUEUE_PREFILL];
    const struct queue_shape *own = &choice->shape.queues[QUEUE_PREFILL];
    if (own->rows < tiles->rows && waves_of(&shape, params) < FEW_WAVES) {
        tiles->rows = own->rows;
        tiles->by_rows = own->by_rows;
    }
    return shape;
}

/* A plan's runs have a few slowdowns, far apart, and expand their queries or not. */
static uint32_t circumstances_of(const struct expansion_costs *costs, int32_t passes) {
    return (uint32_t)(100.0F * costs->slowdown) << 8 | (uint32_t)passes << 1 | (costs->row_ns > 0);
}

void expansion_prepare(const attn_config *config, const struct choice *choice, char *memory,
                       const struct run_params *params, int32_t number, int32_t passes,
                       struct expansion_pass *pass) {
    const struct expansion *expansion = &choice->expansion;
    const struct work_shape shape = reading_shape(choice, params);
    const int32_t parts = number < passes - 1 ? passes - 1 : 1;
    const int32_t heads = config->kv_heads / parts;
    const struct share share = {parts > 1 ? number * heads : 0, heads, expansion->slots * parts};
    struct expansion_state *state = (struct expansion_state *)(memory + choice->state.expansion);
    struct work_entry *entries = (struct work_entry *)(state + 1);
    pass->expanding =
        (struct expansion_params){.shape = params->shape,
                                  .list = params->list,
                                  .cache = params->cache,
                                  .rope = params->rope,
                                  .costs = run_costs(config, choice, params),
                                  .state = state,
                                  .entries = {entries, entries + config->max_requests},
                                  .tokens = params->results.tokens,
                                  .slots = expansion->slots,
                                  .long_passes = passes - 1,
                                  .pass = number,
                                  .tile_rows = shape.queues[QUEUE_PREFILL].rows,
                                  .workers = expansion->shape.workers};
    pass->expanding.circumstances = circumstances_of(&pass->expanding.costs, passes);
    pass->rest = list_of(&pass->expanding, LIST_OF_REST);

    const attn_config expanded = expanded_config(config, choice->first);
    char *copy = (char *)params->results.partial_states + expansion->scratch_offset;
    struct run_params *reading = &pass->reading;
    *reading = *params;
    reading->shape = shape;
    if (parts > 1) /* so that tickets go head by head: see prefill_item_place */
        reading->shape.cache_keys = 0;
    reading->list = list_of(&pass->expanding, LIST_OF_EXPANDED);
    reading->list.first_items =
        (uint64_t *)(entries + (ptrdiff_t)EXPANSION_LISTS * config->max_requests);
    reading->cache = expanded_cache(&expanded, &params->cache, copy, share);
    reading->rope = (struct rope_view){0};
    expand_cache(params, share, pass);
    if (expands_queries(choice->first, params))
        expand_queries(params, share, pass);
}
