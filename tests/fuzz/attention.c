/* A plan with any features, and a few steps of it. */
#include "programs.h"

enum {
    MOST_PLAN_BYTES = 16 << 20,
    /* A query walks page_budget * selection_size keys, however few its request has. */
    MOST_SELECTED_KEYS = 1 << 14
};

/* The lengths that a step means to have. */
struct step {
    const attn_config *config;
    int32_t requests;
    int32_t tokens;
    int32_t most_keys;
    bool v_in_k;
    int64_t pool_slots;
    int64_t q_offsets[MOST_VALUES];
    int64_t kv_lens[MOST_VALUES];
};

/* Whether this call brings an optional input. A twist brings one that was not announced. */
static bool brings(const attn_config *config, uint32_t input) {
    return config->inputs & input ? !one_in(8) : twist();
}

static int32_t smaller(int64_t a, int64_t b) {
    return (int32_t)(a < b ? a : b);
}

static int64_t q_len_of(const struct step *step, int32_t request) {
    return step->q_offsets[request + 1] - step->q_offsets[request];
}

static int64_t pages_of(const struct step *step, int64_t keys) {
    const int32_t page = step->config->page_size;
    return page ? (keys + page - 1) / page : 0;
}

/* ---- The batch ---- */

static void choose_queries(struct step *step, attn_batch *batch) {
    const int32_t most = smaller(step->config->max_q_len ? step->config->max_q_len : 1, 40);
    const int32_t uniform = one_in(4) ? between(1, most) : 0;
    for (int32_t r = 0; r < step->requests; r++)
        step->q_offsets[r + 1] = step->q_offsets[r] + (uniform ? uniform : between(0, most));
    step->tokens = (int32_t)step->q_offsets[step->requests];
    batch->q_len = number(uniform);
    batch->q_offsets = uniform ? NULL : LIST(step->q_offsets, step->requests + 1);
}

static void choose_keys(struct step *step, attn_batch *batch) {
    static int64_t offsets[MOST_VALUES];
    static int64_t last_lens[MOST_VALUES];
    enum {
        UNIFORM,
        LENGTHS,
        TOKEN_OFFSETS,
        PAGE_OFFSETS
    };
    const int32_t page = step->config->page_size;
    const int32_t form = between(UNIFORM, page ? PAGE_OFFSETS : TOKEN_OFFSETS);
    const bool is_long = step->tokens < 8 && page && one_in(8);
    step->most_keys = is_long ? 5000 : (int32_t)PICK(4, 40, 40, 150);
    for (int32_t r = 0; r < step->requests; r++) {
        const int64_t keys = form == UNIFORM && r ? step->kv_lens[0] : between(0, step->most_keys);
        step->kv_lens[r] = keys;
        offsets[r + 1] = offsets[r] + (form == PAGE_OFFSETS ? pages_of(step, keys) : keys);
        last_lens[r] = page ? (keys - 1) % page + 1 : 0;
    }
    batch->kv_len = number(form == UNIFORM ? step->kv_lens[0] : 0);
    batch->kv_lens = form == LENGTHS ? LIST(step->kv_lens, step->requests) : NULL;
    batch->kv_offsets = form >= TOKEN_OFFSETS ? LIST(offsets, step->requests + 1) : NULL;
    batch->last_page_len = form == PAGE_OFFSETS ? LIST(last_lens, step->requests) : NULL;
}

/* Groups, each within the one before. */
static attn_tensor *prefixes_of(const struct step *step) {
    static int64_t rows[MOST_VALUES];
    const int32_t groups = between(0, 3);
    int32_t first = 0;
    int32_t end = step->requests;
    int32_t shared = 0;
    for (int64_t *row = rows; row < rows + 3 * groups; row += 3) {
        first += first < end && one_in(3);
        end -= first < end && one_in(3);
        int32_t fewest = step->most_keys;
        for (int32_t r = first; r < end; r++)
            fewest = smaller(fewest, step->kv_lens[r]);
        shared = one_in(2) ? fewest : between(shared, fewest);
        row[0] = first;
        row[1] = end - first;
        row[2] = shared;
    }
    return LIST(rows, groups, 3);
}

static attn_batch choose_batch(struct step *step) {
    const attn_config *config = step->config;
    step->requests = one_in(32) ? 0 : between(1, smaller(config->max_requests, MOST_REQUESTS));
    attn_batch batch = {0};
    choose_queries(step, &batch);
    choose_keys(step, &batch);
    batch.requests = number(batch.q_offsets && one_in(2) ? 0 : step->requests);
    if (brings(config, ATTN_INPUT_POSITIONS))
        batch.positions = LIST(scattered(-2, step->most_keys), step->tokens);
    if (brings(config, ATTN_INPUT_KEY_RANGES))
        batch.key_ranges = LIST(scattered(-2, step->most_keys + 2), step->tokens, 2);
    if (brings(config, ATTN_INPUT_PREFIXES))
        batch.prefixes = prefixes_of(step);
    if (one_in(8))
        batch.live_requests =
            LIST(scattered(batch.prefixes ? step->requests : 0, step->requests), 1);
    return batch;
}

/* ---- The cache ---- */

static struct pool choose_pool(const struct step *step) {
    const attn_config *config = step->config;
    struct pool pool = {.layout = (config->page_size ? ATTN_LAYOUT_TABLE : ATTN_LAYOUT_PADDED) +
                                  one_in(2),
                        .pages = config->page_size ? between(1, 5) : step->requests,
                        .page_size = config->page_size ? config->page_size : step->most_keys,
                        .heads = config->kv_heads,
                        .k_dim = config->qk_dim,
                        .v_dim = config->v_dim,
                        .k_dtype = config->k_dtype,
                        .v_dtype = config->v_dtype,
                        .tail_dtype = config->tail_dtype,
                        .scale_group = config->scale_group};
    if (pool.layout == ATTN_LAYOUT_RAGGED)
        pool.page_size *= step->requests;
    if (brings(config, ATTN_INPUT_SPLIT_QK))
        pool.tail_dim = 2 * between(0, (pool.k_dim - 1) / 2);
    if (brings(config, ATTN_INPUT_TOKEN_SCALES))
        pool.scale_dtype = float_dtype();
    pool.has_zeros = one_in(2);
    pool.v_in_k =
        pool.k_dtype == pool.v_dtype && pool.v_dim <= pool.k_dim - pool.tail_dim && one_in(4);
    if (is_grouped(&pool))
        lay_out_groups(&pool);
    return pool;
}

static attn_cache choose_cache(struct step *step) {
    const struct pool pool = choose_pool(step);
    step->v_in_k = pool.v_in_k;
    step->pool_slots = pages_in(&pool) * pool.page_size;
    const int64_t n = step->requests;
    attn_cache cache = cache_of(&pool);
    if (pool.layout <= ATTN_LAYOUT_CSR) {
        const int64_t columns = pages_of(step, step->most_keys);
        const int64_t *ids = scattered(0, pool.pages - 1);
        cache.pages = pool.layout == ATTN_LAYOUT_TABLE
                          ? integers(ids, ATTN_I32, SHAPE(n, columns))
                          : integers(ids, ATTN_I32, SHAPE(columns + 3));
    }
    if (pool.layout == ATTN_LAYOUT_CSR)
        cache.starts = LIST(scattered(0, 3), n);
    else if (pool.layout == ATTN_LAYOUT_RAGGED && one_in(2))
        cache.starts = LIST(scattered(0, pool.page_size - step->most_keys), n);
    else if (pool.layout != ATTN_LAYOUT_RAGGED && one_in(3))
        cache.rows = LIST(scattered(0, n - 1), n);
    if (cache.starts && one_in(2)) {
        const int64_t end =
            pool.layout == ATTN_LAYOUT_CSR ? pages_of(step, step->most_keys) + 3 : pool.page_size;
        cache.ends = LIST(scattered(end, end + 2), n);
    }
    return cache;
}

/* ---- The arguments ---- */

static void choose_mask(const struct step *step, attn_args *args) {
    static int64_t offsets[MOST_VALUES];
    const attn_config *config = step->config;
    const bool bias = brings(config, ATTN_INPUT_BIAS);
    if (!bias && !brings(config, ATTN_INPUT_MASK))
        return;
    for (int32_t r = 0; r < step->requests; r++) {
        const int64_t q_len = q_len_of(step, r);
        const int64_t cells =
            q_len * (config->flags & ATTN_PLAN_MASK_TAIL ? q_len : step->kv_lens[r]);
        offsets[r + 1] = offsets[r] + (bias ? cells : (cells + 7) / 8);
    }
    const int64_t length = offsets[step->requests];
    args->mask = bias && one_in(3) ? ROWS(float_dtype(), config->q_heads, length)
                                   : ROWS(bias ? float_dtype() : ATTN_U8, length);
    args->flags |= bias && one_in(4) ? ATTN_RUN_MASK_ONE_COLUMN : 0;
    args->mask_offsets = one_in(8) ? NULL : LIST(offsets, step->requests);
}

/* The pages, blocks, tokens or slots that a request's queries may select. */
static int64_t entries_of(const struct step *step, int32_t request) {
    const attn_config *config = step->config;
    const int64_t size = config->selection_size ? config->selection_size : config->page_size;
    return config->flags & ATTN_PLAN_SELECTED_SLOTS ? step->pool_slots
                                                    : (step->kv_lens[request] + size - 1) / size;
}

/* Every other entry, from each request's last. */
static attn_tensor *selection_of(const struct step *step) {
    static int64_t places[MOST_VALUES];
    const attn_config *config = step->config;
    const int64_t token_places = (int64_t)config->kv_heads * config->page_budget;
    int64_t at = 0;
    for (int32_t r = 0; r < step->requests; r++) {
        for (; at < smaller(step->q_offsets[r + 1] * token_places, MOST_VALUES); at++) {
            const int64_t place = entries_of(step, r) - 1 - at % config->page_budget * 2;
            places[at] = place < 0 ? -1 : place;
        }
    }
    return integers(places, ATTN_I32, SHAPE(step->tokens, config->kv_heads, config->page_budget));
}

static attn_args choose_args(const struct step *step, uint64_t scratch_bytes) {
    const attn_config *config = step->config;
    const int64_t rows = step->tokens + at_times(3);
    const int32_t heads = config->q_heads;
    const int32_t tail = brings(config, ATTN_INPUT_SPLIT_QK) ? between(0, config->qk_dim - 1) : 0;
    attn_args args = {.flags = number(some_bits(ATTN_RUN_MASK_ONE_ROW, 2)), .reserved = number(0)};
    args.q = ROWS(config->q_dtype, rows, heads, config->qk_dim - tail);
    args.q_tail = tail ? ROWS(config->q_dtype, rows, heads, tail) : NULL;
    args.scale = real(0);
    args.out_scale = real((float)at_times(3));
    args.soft_cap = real(brings(config, ATTN_INPUT_SOFT_CAP) ? 2 : 0);
    args.sinks = brings(config, ATTN_INPUT_SINKS) ? GRID(PICK(ATTN_F32, ATTN_BF16), heads) : NULL;
    args.q_scales = brings(config, ATTN_INPUT_Q_SCALES) ? GRID(ATTN_F32, PICK(1, heads)) : NULL;
    args.alibi_slopes = brings(config, ATTN_INPUT_ALIBI) ? GRID(ATTN_F32, heads) : NULL;
    if (brings(config, ATTN_INPUT_ROPE))
        args.rope_frequencies = ROWS(ATTN_F32, between(0, config->qk_dim / 2));
    if (brings(config, ATTN_INPUT_NEW_KV)) {
        args.new_k = ROWS(float_dtype(), rows, config->kv_heads, config->qk_dim);
        if (!step->v_in_k)
            args.new_v = ROWS(float_dtype(), rows, config->kv_heads, config->v_dim);
    }
    choose_mask(step, &args);
    args.selected_pages = config->page_budget ? selection_of(step) : NULL;
    args.lse = one_in(2) ? GRID(ATTN_F32, rows, heads) : NULL;
    args.out = ROWS(config->out_dtype, rows, heads, config->v_dim);
    if (config->flags & ATTN_PLAN_CALLER_SCRATCH)
        args.scratch = scratch(scratch_bytes);
    return args;
}

/* ---- The calls ---- */

static void find_slots(attn_plan *plan, const struct step *step, const attn_cache *cache) {
    const int64_t rows = step->tokens + at_times(3);
    if (step->config->inputs & ATTN_INPUT_POSITIONS)
        expect_faults(); /* a position may have no slot */
    ACCEPTED(attn_plan_slots(plan, cache,
                             SIZED(attn_plan_slots_args, .reserved = number(0),
                                   .slots = one_in(4) ? NULL : GRID(index_dtype(), rows),
                                   .positions = one_in(2) ? NULL : GRID(index_dtype(), rows),
                                   .requests = one_in(2) ? NULL : GRID(index_dtype(), rows)),
                             some_stream(), outcome()));
}

static void find_any_slots(attn_ctx *ctx, const struct step *step, const attn_cache *cache) {
    const int32_t tokens = extent(9);
    attn_cache_slots_args places = {.reserved = number(0)};
    places.requests = LIST(scattered(-1, step->requests - 1), tokens);
    places.positions = LIST(scattered(-1, step->most_keys - 1), tokens);
    places.slots = GRID(index_dtype(), tokens);
    ACCEPTED(attn_cache_slots(ctx, cache, COPY(places), some_stream(), outcome()));
}

static void take_step(attn_ctx *ctx, attn_plan *plan, const attn_config *config,
                      uint64_t scratch_bytes) {
    struct step step = {.config = config};
    const attn_batch batch = choose_batch(&step);
    ACCEPTED(attn_plan_schedule(plan, COPY(batch), some_stream(), outcome()));
    const attn_cache chosen_cache = choose_cache(&step);
    const attn_args chosen_args = choose_args(&step, scratch_bytes);
    const attn_cache *cache = COPY(chosen_cache);
    const attn_args *args = COPY(chosen_args);
    if (one_in(3))
        find_slots(plan, &step, cache);
    if (one_in(4) && (chosen_cache.layout != ATTN_LAYOUT_RAGGED || chosen_cache.starts || twist()))
        find_any_slots(ctx, &step, cache);
    const bool fit = ACCEPTED(attn_plan_inspect(plan, cache, args, NULL, outcome()));
    const bool ran = ACCEPTED(attn_plan_run(plan, cache, args, 0, outcome()));
    demand(fit == ran, "attn_plan_inspect and attn_plan_run disagree");
    verdict.ran |= ran;
    judge_faults(attn_plan_status(plan, outcome()));
}

void attend(attn_ctx *ctx) {
    const attn_config config = some_config();
    const attn_config *given = COPY(config);
    attn_target target = {.struct_size = sizeof target};
    attn_support support = {.struct_size = sizeof support};
    attn_plan *plan = NULL;
    ACCEPTED(attn_ctx_target(ctx, &target, outcome()));
    if (target.arch != ATTN_ARCH_CPU && attn_query(&target, given, NULL, NULL) == ATTN_UNSUPPORTED)
        excuse(); /* a build need not have every kernel */
    const bool supported = ACCEPTED(attn_query(&target, given, &support, outcome()));
    if (target.arch == ATTN_ARCH_CPU && support.scratch_bytes > MOST_PLAN_BYTES)
        return;
    if (target.arch == ATTN_ARCH_CPU && supported &&
        (int64_t)config.page_budget * config.selection_size > MOST_SELECTED_KEYS)
        return;
    if (support.state_bytes > MOST_PLAN_BYTES)
        return;
    demand(ACCEPTED(attn_plan_create(ctx, given, &plan, outcome())) == supported,
           "attn_query and attn_plan_create disagree");
    for (int32_t steps = plan ? 1 + one_in(4) : 0; steps > 0; steps--)
        take_step(ctx, plan, &config, support.scratch_bytes);
    attn_plan_destroy(plan);
}
