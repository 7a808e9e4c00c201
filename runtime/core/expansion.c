#include "core/expansion.h"

#include <math.h>
#include <stdlib.h>

#include "contract/launch.h"
#include "contract/pages.h"
#include "core/config.h"
#include "core/map_geometry.h"
#include "core/work_shape.h"

enum {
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

/* The converting kernel has few registers for a bias, and converts each tile's queries, so it
 * starts a tile so much more slowly again. */
static const float biased_slowdown = 1.25F;
static const float starting_slowdown = 2.5F;

/* What expanding costs, as a multiple of moving its bytes once. A key is read back too, while a
 * query would have had to be converted anyway. */
static const float key_passes = 1.9F;
static const float query_passes = 0.8F;

/* Keys of 8 bits or more times their scales by token lose so much in bf16 that a bf16 output would
 * err by more than 0.004. The f16 kernels can write that output too. */
static bool needs_f16(const attn_config *config) {
    return config->out_dtype == ATTN_BF16 && config->inputs & ATTN_INPUT_TOKEN_SCALES &&
           !format_is_packed(config->k_dtype);
}

attn_config expanded_config(const attn_config *config, const struct variant *first) {
    attn_config expanded = *config;
    expanded.q_dtype = first->q_dtype;
    if (needs_f16(config))
        expanded.q_dtype = expanded.out_dtype = ATTN_F16;
    expanded.k_dtype = expanded.v_dtype = expanded.q_dtype;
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
    const bool converts_with_bias = first->decoder && reader->features & ATTN_INPUT_BIAS;
    return first->slowdown * (converts_with_bias ? biased_slowdown : 1.0F) *
           tile_work(first->padded_channels) /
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
        .tile_ns = tiles->item_ns * (first->decoder ? starting_slowdown : 1.0F),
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

static enum query_pass query_pass_of(const struct variant *reader,
                                     const struct run_params *params) {
    if (params->q_tail.dtype || params->rope.pairs)
        return QUERIES_EXPANDED;
    if (params->q.dtype == reader->q_dtype)
        return QUERIES_UNTOUCHED;
    const bool holds_queries = reader->tensor_maps == MAPS_PREFILL &&
                               reader->qk_dim + reader->v_dim <= HELD_QUERIES_MOST_CHANNELS;
    return params->q.dtype == ATTN_BF16 && holds_queries ? QUERIES_CHECKED : QUERIES_EXPANDED;
}

static struct expansion_costs run_costs(const attn_config *config, const struct choice *choice,
                                        const struct run_params *params, enum query_pass queries) {
    const struct cache_view *cache = &params->cache;
    const struct variant *first = choice->first;
    struct expansion_costs costs = costs_of(config, first, &choice->expansion);
    if (first->decoder && rows_load_in_pieces(cache))
        costs.slowdown *= unaligned_slowdown;
    else if (first->tensor_maps && cache_is_paged(cache) && cache->page_size % FEWEST_BOX_KEYS)
        costs.slowdown *= small_page_slowdown;
    if (params->rope.pairs && format_is_quantised(cache->k.dtype))
        costs.slowdown *= rotated_codes_slowdown;
    if (queries != QUERIES_UNTOUCHED)
        costs.row_ns =
            query_passes * expanding_ns(&choice->expansion.shape, config,
                                        row_bytes_of(params->q.dtype, config->qk_dim),
                                        queries == QUERIES_EXPANDED ? config->qk_dim : 0);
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

/* A plan's runs have a few slowdowns, far apart, and a few ways to treat their queries. */
static uint32_t circumstances_of(const struct expansion_costs *costs, int32_t passes,
                                 enum query_pass queries) {
    return (uint32_t)(100.0F * costs->slowdown) << 8 | (uint32_t)passes << 2 | queries;
}

/* Expanded queries go to their own rows of the output, which a tile writes only once it has read
 * them. */
bool expansion_for_run(const attn_config *config, const struct choice *choice,
                       const struct run_params *params, struct expanding_run *run) {
    if (!choice->expansion.reader || params->rope.pairs % EXPAND_CHUNK)
        return false;
    const bool output_holds_queries =
        config->out_dtype == choice->first->q_dtype && config->v_dim >= config->qk_dim;
    const enum query_pass queries = query_pass_of(choice->expansion.reader, params);
    if (queries == QUERIES_EXPANDED && !output_holds_queries)
        return false;
    const struct expansion_costs costs = run_costs(config, choice, params, queries);
    const int64_t rows = (int64_t)params->results.tokens * params->shape.group;
    /* A tuned kernel gains little, and only in a large prefill, while a pass that finds nothing to
     * do costs a step of mostly decode some microseconds. */
    const float excess = costs.slowdown - 1.0F;
    if (choice->first->tier == ATTN_TIER_TUNED &&
        waves_of(&choice->shape, params) * excess * excess < 0.25F)
        return false;
    if (!may_pay(&costs, rows, choice->first->tile_rows, choice->expansion.shape.workers))
        return false;
    const int32_t passes = long_passes_of(choice, params) + 1;
    *run = (struct expanding_run){.passes = passes,
                                  .queries = queries,
                                  .circumstances = circumstances_of(&costs, passes, queries),
                                  .costs = costs,
                                  .reading = reading_shape(choice, params)};
    return true;
}
