/* From an attn_cache and attn_args to the parameters of the attention kernel. */
#include <inttypes.h>
#include <math.h>

#include "api/context.h"
#include "api/new_keys.h"
#include "api/query.h"
#include "core/cache.h"
#include "core/choice_memory.h"
#include "core/config.h"
#include "core/error.h"
#include "core/structs.h"
#include "core/views.h"

enum {
    SCRATCH_ALIGNMENT = 16,
    KNOWN_FLAGS = 2 * ATTN_RUN_MASK_ONE_COLUMN - 1
};

/* Larger soft caps are lowered to this one. They would change no score that matters in fp32, and
 * dividing the scale by them would underflow. */
static const float largest_cap = 0x1p60F;

/* Lowers the run's limit on tokens to the length of `view`, a tensor with a row for each token. */
static void limit_tokens(struct run_results *results, const struct token_view *view,
                         enum fault_cause cause) {
    if (view->dtype && view->tokens < results->tokens) {
        results->tokens = view->tokens;
        results->shortest = cause;
    }
}

static attn_status check_announced_fields(const attn_config *config, const attn_args *args,
                                          attn_error *error) {
    TRY(check_announced(config, ATTN_INPUT_SOFT_CAP, "args.soft_cap", args->soft_cap != 0, error));
    TRY(check_announced(config, ATTN_INPUT_SINKS, "args.sinks", args->sinks, error));
    TRY(check_announced(config, ATTN_INPUT_ALIBI, "args.alibi_slopes", args->alibi_slopes, error));
    const bool bits = args->mask && args->mask->desc.dtype == ATTN_U8;
    TRY(check_announced(config, bits ? ATTN_INPUT_MASK : ATTN_INPUT_BIAS, "args.mask", args->mask,
                        error));
    TRY(check_announced(config, ATTN_INPUT_SPLIT_QK, "args.q_tail", args->q_tail, error));
    TRY(check_announced(config, ATTN_INPUT_Q_SCALES, "args.q_scales", args->q_scales, error));
    TRY(check_announced(config, ATTN_INPUT_ROPE, "args.rope_frequencies", args->rope_frequencies,
                        error));
    TRY(check_announced(config, ATTN_INPUT_NEW_KV, "args.new_k", args->new_k, error));
    if (args->selected_pages && !config->page_budget)
        return fail(error, ATTN_INVALID_ARGUMENT, "args.selected_pages: needs config.page_budget");
    return ATTN_OK;
}

/* A run that selects slots looks no request up. */
static uint32_t lookup_of(const attn_config *config) {
    return config->flags & ATTN_PLAN_SELECTED_SLOTS ? 0 : CACHE_LOOKUP;
}

static attn_status check_pool(const char *name, const struct pool_view *pool, attn_dtype dtype,
                              int32_t tail_dim, int32_t dim, attn_error *error) {
    if (!pool->dtype)
        return check_given(name, NULL, error);
    TRY(check_dtype(name, pool->dtype, DTYPE_BIT(dtype), error));
    if (pool->dim + tail_dim != dim)
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: has %d channels%s, and the config has %d",
                    name, pool->dim + tail_dim, tail_dim ? " with its tail" : "", dim);
    return ATTN_OK;
}

/* The tail and the scales of K or V, which `name` is, must be of the kind that the config says. */
static attn_status check_grouping(const attn_config *config, const char *name,
                                  const struct pool_view *pool, const struct pool_view *tail,
                                  const struct slot_scales *slots, attn_error *error) {
    const attn_dtype tail_dtype = config->tail_dtype ? config->tail_dtype : pool->dtype;
    const int32_t group = slots->group_shift ? 1 << slots->group_shift : 0;
    if (tail->dim && tail->dtype != tail_dtype)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s_tail: must be %s, not %s, unless config.tail_dtype says so", name,
                    attn_dtype_name(tail_dtype), attn_dtype_name(tail->dtype));
    if (group && group != config->scale_group && !format_is_ggml(pool->dtype))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s_scales: has groups of %d channels, and config.scale_group is %d", name,
                    group, config->scale_group);
    return ATTN_OK;
}

static attn_status set_cache(const attn_plan *plan, const attn_cache *cache,
                             struct run_params *params, attn_error *error) {
    const attn_config *config = &plan->config;
    struct cache_view *view = &params->cache;
    TRY(view_plan_cache(plan, cache, lookup_of(config), view, error));
    TRY(check_pool("cache.k", &view->k, config->k_dtype, view->k_tail.dim, config->qk_dim, error));
    TRY(check_pool("cache.v", &view->v, config->v_dtype, view->v_tail.dim, config->v_dim, error));
    TRY(check_grouping(config, "cache.k", &view->k, &view->k_tail, &view->k_slots, error));
    return check_grouping(config, "cache.v", &view->v, &view->v_tail, &view->v_slots, error);
}

static attn_status set_queries(const attn_plan *plan, const attn_args *args,
                               struct run_params *params, attn_error *error) {
    const attn_config *config = &plan->config;
    struct tensor_rule rule = {TENSOR_OPTIONAL | TENSOR_CHANNELS,
                               DTYPE_BIT(config->q_dtype),
                               3,
                               {ANY_EXTENT, config->q_heads, ANY_EXTENT}};
    TRY(view_tokens(plan->ctx, "args.q_tail", args->q_tail, &rule, &params->q_tail, error));
    params->q_dim = config->qk_dim;
    if (args->q_tail) {
        const int64_t tail_dim = args->q_tail->desc.shape[2];
        if (tail_dim < 1 || tail_dim >= config->qk_dim)
            return fail(error, ATTN_INVALID_ARGUMENT,
                        "args.q_tail: must have some but not all of the %d channels, not %" PRId64,
                        config->qk_dim, tail_dim);
        params->q_dim -= (int32_t)tail_dim;
    }
    rule.flags = TENSOR_CHANNELS;
    rule.shape[2] = params->q_dim;
    TRY(view_tokens(plan->ctx, "args.q", args->q, &rule, &params->q, error));
    params->results.tokens = params->q.tokens;
    params->results.shortest = CAUSE_SHORT_Q;
    limit_tokens(&params->results, &params->q_tail, CAUSE_SHORT_Q_TAIL);
    const int32_t scales = args->q_scales && args->q_scales->elements == 1 ? 1 : config->q_heads;
    return view_heads(plan->ctx, "args.q_scales", args->q_scales, scales, &params->q_scales, error);
}

static attn_status set_outputs(const attn_plan *plan, const attn_args *args,
                               struct run_params *params, attn_error *error) {
    const attn_config *config = &plan->config;
    struct run_results *results = &params->results;
    const struct tensor_rule out = {TENSOR_CHANNELS | TENSOR_OUTPUT,
                                    DTYPE_BIT(config->out_dtype),
                                    3,
                                    {ANY_EXTENT, config->q_heads, config->v_dim}};
    const struct tensor_rule lse = {
        TENSOR_OPTIONAL | TENSOR_OUTPUT, DTYPE_BIT(ATTN_F32), 2, {ANY_EXTENT, config->q_heads}};
    TRY(view_tokens(plan->ctx, "args.out", args->out, &out, &results->out, error));
    TRY(view_tokens(plan->ctx, "args.lse", args->lse, &lse, &results->lse, error));
    limit_tokens(results, &results->out, CAUSE_SHORT_OUT);
    limit_tokens(results, &results->lse, CAUSE_SHORT_LSE);
    return ATTN_OK;
}

static attn_status set_rope(const attn_plan *plan, const attn_tensor *frequencies,
                            struct rope_view *view, attn_error *error) {
    if (!frequencies)
        return ATTN_OK;
    const struct tensor_rule rule = {TENSOR_CHANNELS, DTYPE_BIT(ATTN_F32), 1, {ANY_EXTENT}};
    TRY(tensor_check(plan->ctx, "args.rope_frequencies", frequencies, &rule, error));
    if (frequencies->elements > plan->config.qk_dim / 2)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "args.rope_frequencies: has %" PRId64
                    " entries, and %d channels make fewer pairs",
                    frequencies->elements, plan->config.qk_dim);
    *view =
        (struct rope_view){(const float *)tensor_base(frequencies), (int32_t)frequencies->elements,
                           (plan->config.flags & ATTN_PLAN_ROPE_INTERLEAVED) != 0};
    return ATTN_OK;
}

static attn_status set_selection(const attn_plan *plan, const attn_tensor *pages,
                                 struct run_params *params, attn_error *error) {
    const attn_config *config = &plan->config;
    if (!config->page_budget)
        return ATTN_OK;
    const struct tensor_rule rule = {
        0, DTYPE_BIT(ATTN_I32), 3, {ANY_EXTENT, config->kv_heads, config->page_budget}};
    TRY(view_tokens(plan->ctx, "args.selected_pages", pages, &rule, &params->selected, error));
    if (pages->steps[2] > INT32_MAX)
        return fail(error, ATTN_UNSUPPORTED,
                    "args.selected_pages: the stride of its last axis passes 2 GiB");
    struct cache_view *cache = &params->cache;
    cache->selects_slots = config->flags & ATTN_PLAN_SELECTED_SLOTS;
    if (cache->selects_slots && (int64_t)cache->page_count * cache->page_size > ATTN_MAX_KV_LEN)
        return fail(error, ATTN_UNSUPPORTED,
                    "cache.k: has more than ATTN_MAX_KV_LEN slots, too many to select from");
    cache->selection_size = config->selection_size;
    cache->by_selection_size = divisor_of(config->selection_size);
    params->selected_stride = (int32_t)pages->steps[2];
    limit_tokens(&params->results, &params->selected, CAUSE_SHORT_SELECTED_PAGES);
    return ATTN_OK;
}

static attn_status set_sinks(const attn_plan *plan, const attn_tensor *sinks,
                             struct run_results *results, attn_error *error) {
    if (!sinks)
        return ATTN_OK;
    const struct tensor_rule rule = {0, FLOAT_DTYPES, 1, {plan->config.q_heads}};
    TRY(tensor_check(plan->ctx, "args.sinks", sinks, &rule, error));
    results->sinks = tensor_base(sinks);
    results->sink_stride = sinks->steps[0];
    results->sink_dtype = sinks->desc.dtype;
    return ATTN_OK;
}

static attn_status set_scores(const attn_plan *plan, const attn_args *args,
                              struct run_params *params, attn_error *error) {
    const attn_config *config = &plan->config;
    const float usual = (float)(1 / sqrt(config->qk_dim));
    TRY(resolve_scale("args.scale", args->scale,
                      zero_means(usual, args->flags, ATTN_RUN_LITERAL_SCALE), &params->scale,
                      error));
    TRY(resolve_scale("args.out_scale", args->out_scale,
                      zero_means(1.0F, args->flags, ATTN_RUN_LITERAL_OUT_SCALE), &params->out_scale,
                      error));
    TRY(resolve_positive("args.soft_cap", args->soft_cap, 0.0F, &params->soft_cap, error));
    params->soft_cap = fminf(params->soft_cap, largest_cap);
    params->symmetric_slopes = (config->flags & ATTN_PLAN_ALIBI_SYMMETRIC) != 0;
    TRY(set_sinks(plan, args->sinks, &params->results, error));
    return view_heads(plan->ctx, "args.alibi_slopes", args->alibi_slopes, config->q_heads,
                      &params->slopes, error);
}

static attn_status set_mask(const attn_plan *plan, const attn_args *args, struct mask_view *view,
                            attn_error *error) {
    const attn_tensor *mask = args->mask;
    if (!mask && args->mask_offsets)
        return fail(error, ATTN_INVALID_ARGUMENT, "args.mask_offsets: needs args.mask");
    if (!mask)
        return ATTN_OK;
    if (args->flags & ATTN_RUN_MASK_ONE_COLUMN && mask->desc.dtype == ATTN_U8)
        return fail(error, ATTN_UNSUPPORTED,
                    "args.mask: must be a bias, not bits, with ATTN_RUN_MASK_ONE_COLUMN");
    const bool by_head = mask->desc.dtype != ATTN_U8 && mask->desc.rank > 1;
    const struct tensor_rule rule = {
        TENSOR_CHANNELS,
        FLOAT_DTYPES | DTYPE_BIT(ATTN_U8),
        by_head ? 2 : 1,
        {by_head ? plan->config.q_heads : ANY_LONG_EXTENT, ANY_LONG_EXTENT}};
    TRY(tensor_check(plan->ctx, "args.mask", mask, &rule, error));
    *view = (struct mask_view){.base = tensor_base(mask),
                               .length = mask->desc.shape[rule.rank - 1],
                               .head_stride = by_head ? mask->steps[0] : 0,
                               .dtype = mask->desc.dtype,
                               .tail = plan->config.flags & ATTN_PLAN_MASK_TAIL,
                               .one_row = args->flags & ATTN_RUN_MASK_ONE_ROW,
                               .one_column = args->flags & ATTN_RUN_MASK_ONE_COLUMN};
    return view_indices(plan->ctx, "args.mask_offsets", args->mask_offsets, ANY_EXTENT,
                        TENSOR_OPTIONAL, &view->offsets, error);
}

static attn_status set_scratch(const attn_plan *plan, const attn_tensor *scratch,
                               struct run_params *params, attn_error *error) {
    if (!scratch && (plan->config.flags & ATTN_PLAN_CALLER_SCRATCH))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "args.scratch: must be given with ATTN_PLAN_CALLER_SCRATCH");
    const struct tensor_rule rule = {
        TENSOR_OPTIONAL | TENSOR_CHANNELS, DTYPE_BIT(ATTN_U8), 1, {ANY_LONG_EXTENT}};
    TRY(tensor_check(plan->ctx, "args.scratch", scratch, &rule, error));
    if (scratch && (uint64_t)scratch->elements < plan->choice.scratch_bytes)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "args.scratch: has %" PRId64 " bytes, and the plan needs %" PRIu64,
                    scratch->elements, plan->choice.scratch_bytes);
    if (scratch && scratch->desc.address % SCRATCH_ALIGNMENT)
        return fail(error, ATTN_INVALID_ARGUMENT, "args.scratch: must start on a %d-byte boundary",
                    SCRATCH_ALIGNMENT);
    choice_place_partials(params, scratch ? tensor_base(scratch) : plan->scratch);
    return ATTN_OK;
}

static attn_status check_apart(const attn_cache *cache, const attn_args *args, attn_error *error) {
    const struct operand operands[] = {
        {"args.out", args->out, OPERAND_WRITTEN},
        {"args.lse", args->lse, OPERAND_WRITTEN},
        {"args.scratch", args->scratch, OPERAND_WRITTEN},
        {"args.q", args->q, 0},
        {"args.q_tail", args->q_tail, 0},
        {"args.q_scales", args->q_scales, 0},
        {"args.sinks", args->sinks, 0},
        {"args.alibi_slopes", args->alibi_slopes, 0},
        {"args.mask", args->mask, 0},
        {"args.mask_offsets", args->mask_offsets, 0},
        {"args.rope_frequencies", args->rope_frequencies, 0},
        {"args.selected_pages", args->selected_pages, 0},
        {"args.new_k", args->new_k, 0},
        {"args.new_v", args->new_v, 0},
    };
    return check_overlaps_with_cache(OPERANDS(operands), cache,
                                     CACHE_LOOKUP | (args->new_k ? CACHE_OUTPUT : 0), error);
}

static attn_status make_params(const attn_plan *plan, const attn_cache *cache,
                               const attn_args *args, struct run_params *params,
                               attn_error *error) {
    TRY(check_flags("args.flags", args->flags, KNOWN_FLAGS, error));
    TRY(check_flags("args.reserved", args->reserved, 0, error));
    TRY(check_announced_fields(&plan->config, args, error));
    *params = (struct run_params){
        .shape = plan->choice.shape,
        .list = choice_work_list(&plan->choice, plan->memory, 0),
        .fault = plan->device_fault,
        .results = {.heads = plan->config.q_heads, .dim = plan->config.v_dim, .flags = args->flags},
    };
    TRY(set_cache(plan, cache, params, error));
    TRY(set_queries(plan, args, params, error));
    TRY(set_outputs(plan, args, params, error));
    TRY(set_rope(plan, args->rope_frequencies, &params->rope, error));
    TRY(set_selection(plan, args->selected_pages, params, error));
    TRY(set_scores(plan, args, params, error));
    TRY(set_mask(plan, args, &params->mask, error));
    return set_scratch(plan, args->scratch, params, error);
}

struct run {
    struct run_params params;
    const struct variant *variant;
    struct new_keys new_keys;
};

static attn_status prepare(const attn_plan *plan, const attn_cache *cache, const attn_args *given,
                           struct run *run, attn_error *error) {
    TRY(check_plan(plan, error));
    attn_args args;
    TRY(STRUCT_READ("args", given, &args, error));
    TRY(make_params(plan, cache, &args, &run->params, error));
    run->variant = choice_for_run(&plan->choice, &run->params);
    TRY(new_keys_prepare(plan, cache, &args, run->variant, &run->params, &run->new_keys, error));
    TRY(check_apart(cache, &args, error));
    if (run->variant->tier < plan->config.min_tier)
        return fail(error, ATTN_UNSUPPORTED,
                    "config.min_tier: these views would get the slower kernel %s; every row of "
                    "args.q, args.out, cache.k and cache.v must start on a 16-byte boundary%s",
                    run->variant->kernel,
                    run->params.cache.is_grouped ? ", and scales lie as docs/formats.md says" : "");
    run->params.mask_spans =
        choice_mask_spans(&plan->choice, run->variant, &run->params, plan->memory);
    return ATTN_OK;
}

attn_status attn_plan_run(attn_plan *plan, const attn_cache *cache, const attn_args *args,
                          attn_stream stream, attn_error *error) {
    struct run run;
    TRY(prepare(plan, cache, args, &run, error));
    TRY(check_stream(plan->ctx, stream, error));
    if (run.new_keys.go_first)
        TRY(new_keys_write(plan, &run.params, &run.new_keys, stream, error));
    const int32_t rounds = choice_rounds(&plan->choice, run.params.results.tokens);
    for (int32_t round = 0;;) {
        TRY(plan->ctx->backend->run(plan, run.variant, &run.params, stream, ERROR_OR_SPARE(error)));
        if (++round == rounds)
            return ATTN_OK;
        run.params.list = choice_work_list(&plan->choice, plan->memory, round);
        /* The first round has zeroed the padding. */
        run.params.results.flags &= ~(uint32_t)ATTN_RUN_ZERO_PADDING;
    }
}

attn_status attn_plan_inspect(const attn_plan *plan, const attn_cache *cache, const attn_args *args,
                              attn_support *support, attn_error *error) {
    struct run run;
    TRY(prepare(plan, cache, args, &run, error));
    return support_write(support, &plan->choice, run.variant, error);
}
