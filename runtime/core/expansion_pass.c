#include "core/expansion_pass.h"

#include "contract/pages.h"
#include "core/config.h"
#include "core/work_shape.h"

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
                           enum query_pass queries, struct expansion_pass *pass) {
    const int32_t dim = key_dim(&params->cache);
    struct token_view copy =
        queries == QUERIES_EXPANDED ? params->results.out : (struct token_view){0};
    copy.dtype = pass->reading.cache.k.dtype;
    struct expansion_rows *rows = &pass->expanding.rows[EXPANDED_Q];
    *rows =
        rows_of(as_pool(&params->q, params->q_dim), as_pool(&params->q_tail, dim - params->q_dim),
                copy, share, params->shape.group);
    rows->pairs = params->rope.pairs;
    if (queries == QUERIES_CHECKED)
        return;
    pass->reading.q = copy;
    pass->reading.q_tail = (struct token_view){0};
    pass->reading.q_dim = dim;
}

void expansion_prepare(const attn_config *config, const struct choice *choice, char *memory,
                       const struct run_params *params, const struct expanding_run *run,
                       int32_t number, struct expansion_pass *pass) {
    const struct expansion *expansion = &choice->expansion;
    const int32_t long_passes = run->passes - 1;
    const int32_t parts = number < long_passes ? long_passes : 1;
    const int32_t heads = config->kv_heads / parts;
    const struct share share = {parts > 1 ? number * heads : 0, heads, expansion->slots * parts};
    struct expansion_state *state = (struct expansion_state *)(memory + choice->state.expansion);
    struct work_entry *entries = (struct work_entry *)(state + 1);
    pass->expanding =
        (struct expansion_params){.shape = params->shape,
                                  .list = params->list,
                                  .cache = params->cache,
                                  .rope = params->rope,
                                  .costs = run->costs,
                                  .state = state,
                                  .entries = {entries, entries + config->max_requests},
                                  .tokens = params->results.tokens,
                                  .slots = expansion->slots,
                                  .long_passes = long_passes,
                                  .pass = number,
                                  .circumstances = run->circumstances,
                                  .tile_rows = run->reading.queues[QUEUE_PREFILL].rows,
                                  .workers = expansion->shape.workers};
    pass->rest = list_of(&pass->expanding, LIST_OF_REST);

    const attn_config expanded = expanded_config(config, choice->first);
    char *copy = (char *)params->results.partial_states + expansion->scratch_offset;
    struct run_params *reading = &pass->reading;
    *reading = *params;
    reading->shape = run->reading;
    if (parts > 1) /* so that tickets go head by head: see prefill_item_place */
        reading->shape.cache_keys = 0;
    reading->list = list_of(&pass->expanding, LIST_OF_EXPANDED);
    reading->list.first_items =
        (uint64_t *)(entries + (ptrdiff_t)EXPANSION_LISTS * config->max_requests);
    reading->cache = expanded_cache(&expanded, &params->cache, copy, share);
    reading->rope = (struct rope_view){0};
    expand_cache(params, share, pass);
    if (run->queries != QUERIES_UNTOUCHED)
        expand_queries(params, share, run->queries, pass);
}
