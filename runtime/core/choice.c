#include "core/choice.h"

#include "contract/formats/table.h"
#include "core/architecture.h"
#include "core/choice_memory.h"
#include "core/config.h"
#include "core/error.h"
#include "core/expansion.h"
#include "core/grouping.h"
#include "core/views.h"
#include "core/work_shape.h"

static bool is_made_for(const struct variant *variant, const struct architecture *gpu) {
    return variant->arch == gpu->kernels && gpu->shared_kib >= variant->least_sm_kib &&
           (!variant->most_sm_kib || gpu->shared_kib <= variant->most_sm_kib);
}

const struct variant *variant_at(attn_arch arch, int32_t index) {
    const struct architecture *gpu = architecture_of(arch);
    for (const struct variant *variant = variant_table; variant->kernel; variant++)
        if (is_made_for(variant, gpu) && index-- == 0)
            return variant;
    return NULL;
}

int32_t variant_workers(const struct variant *variant, const attn_target *target) {
    const int32_t sm_bytes = architecture_of(target->arch)->shared_kib * 1024;
    const int32_t fitting = max32(1, sm_bytes / (variant->shared_bytes + DRIVER_SHARED_BYTES));
    return target->workers * min32(variant->blocks_per_sm, fitting);
}

/* Why a tensor-core kernel does not take a config, in the order of the tests. */
enum obstacle {
    OBSTACLE_Q_DTYPE,
    OBSTACLE_KV_DTYPE,
    OBSTACLE_OUT_DTYPE,
    OBSTACLE_HEAD_DIM,
    OBSTACLE_GROUPS,
    OBSTACLE_ROW_BYTES,
    OBSTACLE_ROWS,
    OBSTACLE_FEATURES,
    OBSTACLE_NONE
};

static const char *const obstacle_reasons[] = {
    [OBSTACLE_Q_DTYPE] = "no faster kernel takes this q_dtype",
    [OBSTACLE_KV_DTYPE] = "no faster kernel takes this k_dtype and v_dtype",
    [OBSTACLE_OUT_DTYPE] = "faster kernels need out_dtype to be q_dtype, f32 or fp8",
    [OBSTACLE_HEAD_DIM] = "no faster kernel takes so large a qk_dim or v_dim",
    [OBSTACLE_GROUPS] = "no faster kernel takes this scale_group and tail_dtype",
    [OBSTACLE_ROW_BYTES] = "faster kernels need dims in multiples of 8 (tuned: of 16 bytes)",
    [OBSTACLE_ROWS] = "the faster kernel is for decode, and max_q_len is too large for it",
    [OBSTACLE_FEATURES] = "no faster kernel for these types and lengths takes ",
};

/* A kernel without a kv_dtype dequantises the cache to its queries' type. It takes that type and
 * the quantised formats, but no other type of 16 bits or more, which would lose precision. */
static bool takes_format(const struct variant *variant, attn_dtype dtype) {
    if (variant->kv_dtype)
        return dtype == variant->kv_dtype;
    return dtype == variant->q_dtype || (format_is_quantised(dtype) && !format_is_grouped(dtype));
}

/* What a kernel loads at a time: 16 bytes, or 8 channels if it takes any format. */
static int32_t piece_bytes(const struct variant *variant, attn_dtype dtype) {
    return variant->kv_dtype ? 16 : row_bytes_of(dtype, 8);
}

static bool takes_dims(const struct variant *variant, const attn_config *config) {
    return config->qk_dim <= variant->qk_dim && config->v_dim <= variant->v_dim &&
           max32(config->qk_dim, config->v_dim) >= variant->least_dim;
}

/* Whether the keys that a tile's tokens see just fill a few blocks. */
static bool suits_window(const struct variant *variant, const attn_config *config) {
    const int32_t most_blocks = 4;
    const int32_t most_unused = 16;
    const int32_t keys = config->window + variant->tile_rows / (config->q_heads / config->kv_heads);
    const int32_t blocks = ceil_div(keys, variant->tile_keys);
    return config->window && blocks <= most_blocks &&
           blocks * variant->tile_keys - keys <= most_unused;
}

/* Any kernel takes new keys, since the run can write them before it: see api/new_keys.h. */
static feature_set missing_features(const struct variant *variant, const attn_config *config) {
    return config_features(config) & ~(variant->features | ATTN_INPUT_NEW_KV);
}

/* For requests of at most so many rows. */
static enum obstacle obstacle_for_rows(const struct variant *variant, const attn_config *config,
                                       int32_t rows) {
    if (variant->tier == ATTN_TIER_PLAIN)
        return OBSTACLE_NONE;
    const feature_set features = config_features(config);
    const bool converts_queries = !format_is_quantised(variant->q_dtype) &&
                                  features & variant->features & FEATURE_FP8_QUERIES;
    if (variant->needs & ~features || (variant->is_for_windows && !suits_window(variant, config)))
        return OBSTACLE_Q_DTYPE; /* the least, since no message should speak of this kernel */
    if (config->q_dtype != variant->q_dtype && !converts_queries)
        return OBSTACLE_Q_DTYPE;
    if (!takes_format(variant, config->k_dtype) || !takes_format(variant, config->v_dtype))
        return OBSTACLE_KV_DTYPE;
    if (config->out_dtype != variant->out_dtype && format_bits(config->out_dtype) == 16)
        return OBSTACLE_OUT_DTYPE;
    if (!takes_dims(variant, config))
        return OBSTACLE_HEAD_DIM;
    if (variant->features & FEATURE_GROUPS && !groups_suit_config(variant, config))
        return OBSTACLE_GROUPS;
    if ((config->qk_dim | config->v_dim) % 8 ||
        row_bytes_of(config->k_dtype, config->qk_dim) % piece_bytes(variant, config->k_dtype) ||
        row_bytes_of(config->v_dtype, config->v_dim) % piece_bytes(variant, config->v_dtype))
        return OBSTACLE_ROW_BYTES;
    if (variant->max_rows && !config->page_budget && rows > variant->max_rows)
        return OBSTACLE_ROWS;
    return missing_features(variant, config) ? OBSTACLE_FEATURES : OBSTACLE_NONE;
}

static enum obstacle obstacle_of(const struct variant *variant, const attn_config *config) {
    return obstacle_for_rows(variant, config, config_most_rows(config));
}

/* The reason is the obstacle of the kernel that came nearest to fitting. */
static attn_status refuse_tier(attn_arch arch, const attn_config *config, attn_error *error) {
    const char *reason = "this target has no faster kernel";
    const char *feature = "";
    enum obstacle furthest = OBSTACLE_Q_DTYPE;
    for (int32_t i = 0; variant_at(arch, i); i++) {
        const struct variant *variant = variant_at(arch, i);
        const enum obstacle obstacle = obstacle_of(variant, config);
        if (variant->tier < config->min_tier || obstacle == OBSTACLE_NONE || obstacle < furthest)
            continue;
        furthest = obstacle;
        reason = obstacle_reasons[obstacle];
        if (obstacle == OBSTACLE_FEATURES)
            feature = feature_name(missing_features(variant, config));
    }
    return fail(error, ATTN_UNSUPPORTED, "config.min_tier: only a slower tier fits: %s%s", reason,
                feature);
}

/* The reader of an expanded cache is the fastest kernel that has tiles and converts nothing. */
static struct expansion expansion_for(const attn_target *target, const attn_config *config,
                                      const struct variant *first) {
    if (first->tier == ATTN_TIER_PLAIN || format_is_quantised(first->q_dtype))
        return (struct expansion){0};
    const attn_config expanded = expanded_config(config, first);
    const struct variant *reader = NULL;
    for (int32_t i = 0; (reader = variant_at(target->arch, i)); i++)
        if (reader->kv_dtype && reader->tile_rows &&
            obstacle_of(reader, &expanded) == OBSTACLE_NONE)
            return expansion_of(target, config, first, reader);
    return (struct expansion){0};
}

/* A decoder reads the work list that is made for `first`. In a batch-invariant plan it must also
 * give the same bits, if `first` decodes in other runs. */
static const struct variant *decoder_for(const attn_target *target, const attn_config *config,
                                         const struct variant *first) {
    const bool needs_same_bits = config->flags & ATTN_PLAN_BATCH_INVARIANT && !first->decoder;
    const struct variant *variant = NULL;
    for (int32_t i = 0; (variant = variant_at(target->arch, i)); i++)
        if (!variant->tile_rows && variant->tier >= first->tier &&
            variant->decode_keys == first->decode_keys &&
            variant->decode_warps == first->decode_warps &&
            (!needs_same_bits || variant->mma_type == first->mma_type) &&
            obstacle_for_rows(variant, config, 1) == OBSTACLE_NONE)
            return variant;
    return NULL;
}

attn_status check_target_is_built(const attn_target *target, attn_error *error) {
    if (variant_at(target->arch, 0))
        return ATTN_OK;
    return fail(error, ATTN_UNSUPPORTED, "target.arch: this build has no kernels for sm%u",
                target->arch);
}

attn_status choice_make(const attn_target *target, const attn_config *config, struct choice *choice,
                        attn_error *error) {
    *choice = (struct choice){0};
    const struct variant *variant = NULL;
    const struct variant *for_any_batch = NULL;
    for (int32_t i = 0; (variant = variant_at(target->arch, i)); i++) {
        const bool fits = obstacle_of(variant, config) == OBSTACLE_NONE;
        if (fits && !choice->first)
            choice->first = variant;
        if (fits && !for_any_batch && !variant->max_rows)
            for_any_batch = variant;
        choice->fallback = variant;
    }
    if (!choice->first) /* the fallback takes every config */
        return check_target_is_built(target, error);
    /* A batch-invariant plan's bits must not depend on whether its capacities allow prefill. */
    if (config->flags & ATTN_PLAN_BATCH_INVARIANT && for_any_batch &&
        for_any_batch->tier == ATTN_TIER_TUNED &&
        (for_any_batch->mma_type != choice->first->mma_type ||
         for_any_batch->decode_request_rows < config_most_rows(config)))
        choice->first = for_any_batch;
    if (choice->first->tier < config->min_tier)
        return refuse_tier(target->arch, config, error);
    if (choice->first->tile_rows)
        choice->decoder = decoder_for(target, config, choice->first);
    choice->expansion = expansion_for(target, config, choice->first);
    choice->shape = shape_of(target, config, choice->first, choice->expansion.reader);
    choice_lay_out(config, choice);
    return ATTN_OK;
}

void choice_fit_memory(float peak, const attn_config *config, struct choice *choice) {
    struct expansion *expansion = &choice->expansion;
    cost_model_fit_memory(peak, config, choice->first, &choice->shape);
    if (expansion->reader) {
        const attn_config expanded = expanded_config(config, choice->first);
        cost_model_fit_memory(peak, &expanded, expansion->reader, &expansion->shape);
    }
}

/* Kernels that take scales by token can load 8-bit rows a word at a time, since a row may have its
 * scale beside it. */
static bool may_go_by_words(const struct variant *variant, const struct cache_view *cache) {
    const uint64_t bits = pool_address_bits(&cache->k) | pool_address_bits(&cache->v);
    return cache->k_slots.dtype && !cache->is_grouped && !cache->k_tail.dim &&
           format_bits(cache->k.dtype) == 8 && format_bits(cache->v.dtype) == 8 && bits % 4 == 0 &&
           bits % piece_bytes(variant, cache->k.dtype) != 0 &&
           cache->k.row_bytes % piece_bytes(variant, cache->k.dtype) == 0;
}

/* Every row must be aligned for the kernel's loads. Where Q or K comes as two tensors, so must the
 * rows of the tail, and the first tensor must end where a load does. */
static bool is_aligned_for(const struct variant *variant, const struct run_params *params) {
    const struct cache_view *cache = &params->cache;
    const uint64_t q = row_address_bits(&params->q) | row_address_bits(&params->q_tail) |
                       (uint64_t)row_bytes_of(params->q.dtype, params->q_dim) |
                       (uint64_t)row_bytes_of(params->q.dtype, key_dim(cache));
    const uint64_t k = pool_address_bits(&cache->k) | pool_address_bits(&cache->k_tail) |
                       (uint64_t)cache->k.row_bytes;
    const struct token_view *out = &params->results.out;
    const bool pools_aligned =
        k % piece_bytes(variant, cache->k.dtype) == 0 &&
        pool_address_bits(&cache->v) % piece_bytes(variant, cache->v.dtype) == 0;
    return q % piece_bytes(variant, params->q.dtype) == 0 && (pools_aligned || cache->by_words) &&
           row_address_bits(out) % min32(16, row_bytes_of(out->dtype, 8)) == 0 &&
           (params->q_dim | cache->k.dim) % 8 == 0;
}

const struct variant *choice_decoder_for_run(const struct choice *choice,
                                             const struct run_params *params) {
    const bool suits = choice->decoder && is_aligned_for(choice->decoder, params);
    return suits ? choice->decoder : choice->first->decoder;
}

const struct variant *choice_for_run(const struct choice *choice, struct run_params *params) {
    struct cache_view *cache = &params->cache;
    const struct variant *first = choice->first;
    if (first == choice->fallback ||
        (first->features & FEATURE_GROUPS && !groups_suit_cache(first, cache)))
        return choice->fallback;
    cache->by_words = may_go_by_words(first, cache);
    if (!is_aligned_for(first, params))
        return choice->fallback;
    const int64_t rows = (int64_t)params->results.tokens * choice->shape.group;
    const struct variant *decoder =
        rows <= choice->shape.decode_request_rows ? choice_decoder_for_run(choice, params) : NULL;
    return decoder ? decoder : first;
}
