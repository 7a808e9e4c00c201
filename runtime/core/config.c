#include "core/config.h"

#include <inttypes.h>

#include "contract/formats/groups.h"
#include "core/architecture.h"
#include "core/error.h"
#include "core/structs.h"
#include "core/tensor.h"

enum {
    KNOWN_FLAGS = 2 * ATTN_PLAN_SELECTED_SLOTS - 1,
    KNOWN_INPUTS = 2 * ATTN_INPUT_NEW_KV - 1,
    MAX_ROWS = 1 << 30 /* over all heads of a batch */
};

const char *feature_name(feature_set features) {
    static const char *const internal_names[] = {
        "keep_first",       "page_budget",
        "an fp8 q_dtype",   "ATTN_PLAN_BATCH_INVARIANT",
        "an fp8 out_dtype", "this scale_group, tail_dtype or format"};
    static const char *const input_names[] = {
        "ATTN_INPUT_SOFT_CAP", "ATTN_INPUT_SINKS",        "ATTN_INPUT_ALIBI",
        "ATTN_INPUT_MASK",     "ATTN_INPUT_POSITIONS",    "ATTN_INPUT_KEY_RANGES",
        "ATTN_INPUT_PREFIXES", "ATTN_INPUT_TOKEN_SCALES", "ATTN_INPUT_SPLIT_QK",
        "ATTN_INPUT_ROPE",     "ATTN_INPUT_BIAS",         "ATTN_INPUT_Q_SCALES",
        "ATTN_INPUT_NEW_KV"};
    const feature_set internal = features / INTERNAL_FEATURE(0);
    return internal ? internal_names[__builtin_ctzll(internal)]
                    : input_names[__builtin_ctzll(features)];
}

attn_status check_announced(const attn_config *config, uint32_t input, const char *name, bool used,
                            attn_error *error) {
    if (!used || (config->inputs & input))
        return ATTN_OK;
    return fail(error, ATTN_INVALID_ARGUMENT, "%s: needs %s in config.inputs", name,
                feature_name(input));
}

/* ---- Configs ---- */

static void resolve_defaults(attn_config *config) {
    config->kv_heads = config->kv_heads ? config->kv_heads : config->q_heads;
    config->v_dim = config->v_dim ? config->v_dim : config->qk_dim;
    config->k_dtype = config->k_dtype ? config->k_dtype : config->q_dtype;
    config->v_dtype = config->v_dtype ? config->v_dtype : config->k_dtype;
    if (!config->out_dtype)
        config->out_dtype = format_is_quantised(config->q_dtype) ? ATTN_BF16 : config->q_dtype;
    if (config->tail_dtype == config->k_dtype && config->tail_dtype == config->v_dtype)
        config->tail_dtype = 0;
    if (config->tail_dtype)
        config->inputs |= ATTN_INPUT_SPLIT_QK;
    if (config->page_budget && !config->selection_size)
        config->selection_size = config->flags & ATTN_PLAN_SELECTED_SLOTS ? 1 : config->page_size;
    config->max_q_len = config->max_q_len ? config->max_q_len : config->max_tokens;
}

static attn_status check_layer(const attn_config *config, attn_error *error) {
    TRY(check_range("config.q_heads", config->q_heads, 1, ATTN_MAX_HEADS, error));
    TRY(check_range("config.kv_heads", config->kv_heads, 1, config->q_heads, error));
    if (config->q_heads % config->kv_heads)
        return fail(error, ATTN_INVALID_ARGUMENT, "config.kv_heads: %d does not divide q_heads, %d",
                    config->kv_heads, config->q_heads);
    TRY(check_range("config.qk_dim", config->qk_dim, 1, ATTN_MAX_HEAD_DIM, error));
    TRY(check_range("config.v_dim", config->v_dim, 1, ATTN_MAX_HEAD_DIM, error));
    TRY(check_dtype("config.q_dtype", config->q_dtype, QUERY_DTYPES, error));
    TRY(check_dtype("config.k_dtype", config->k_dtype, CACHE_DTYPES, error));
    TRY(check_dtype("config.v_dtype", config->v_dtype, CACHE_DTYPES, error));
    TRY(check_dtype("config.out_dtype", config->out_dtype, QUERY_DTYPES, error));
    return check_range("config.page_size", config->page_size, 0, ATTN_MAX_KV_LEN, error);
}

static attn_status check_capacities(const attn_config *config, attn_error *error) {
    TRY(check_range("config.max_requests", config->max_requests, 1, ATTN_MAX_REQUESTS, error));
    TRY(check_range("config.max_tokens", config->max_tokens, 1,
                    min32(ATTN_MAX_TOKENS, MAX_ROWS / config->q_heads), error));
    return check_range("config.max_q_len", config->max_q_len, 1, ATTN_MAX_TOKENS, error);
}

static attn_status check_options(const attn_config *config, attn_error *error) {
    TRY(check_flags("config.flags", config->flags, KNOWN_FLAGS, error));
    TRY(check_flags("config.inputs", config->inputs, KNOWN_INPUTS, error));
    TRY(check_range("config.min_tier", config->min_tier, ATTN_TIER_ANY, ATTN_TIER_TUNED, error));
    TRY(check_range("config.window", config->window, 0, INT32_MAX, error));
    TRY(check_range("config.window_right", config->window_right, 0, INT32_MAX, error));
    TRY(check_range("config.chunk", config->chunk, 0, INT32_MAX, error));
    return check_range("config.keep_first", config->keep_first, 0, INT32_MAX, error);
}

/* The option that depends on a key's position, which a slot does not tell, or NULL. */
static const char *obstacle_to_slots(const attn_config *config) {
    const uint32_t inputs =
        config->inputs & (ATTN_INPUT_ALIBI | ATTN_INPUT_MASK | ATTN_INPUT_BIAS | ATTN_INPUT_ROPE |
                          ATTN_INPUT_NEW_KV | FEATURES_BY_TOKEN);
    if (config->selection_size != 1)
        return "a selection_size above 1";
    if (config->flags & ATTN_PLAN_CAUSAL)
        return "ATTN_PLAN_CAUSAL";
    if (config->window || config->window_right || config->chunk)
        return "a window or chunk";
    return inputs ? feature_name(inputs) : NULL;
}

static attn_status check_selection(const attn_config *config, attn_error *error) {
    const bool by_slot = config->flags & ATTN_PLAN_SELECTED_SLOTS;
    TRY(check_range("config.selection_size", config->selection_size, 0, ATTN_MAX_KV_LEN, error));
    if (config->page_budget && !config->selection_size)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "config.page_budget: needs page_size or selection_size above 0");
    if (!config->page_budget && (by_slot || config->selection_size))
        return fail(error, ATTN_INVALID_ARGUMENT, "%s needs page_budget above 0",
                    by_slot ? "config.flags: ATTN_PLAN_SELECTED_SLOTS" : "config.selection_size:");
    if (by_slot && obstacle_to_slots(config))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "config.flags: ATTN_PLAN_SELECTED_SLOTS does not go with %s",
                    obstacle_to_slots(config));
    return check_range("config.page_budget", config->page_budget, 0,
                       ATTN_MAX_KV_LEN / max32(1, config->selection_size), error);
}

static attn_status check_groups(const attn_config *config, attn_error *error) {
    const bool quantised =
        format_is_quantised(config->k_dtype) || format_is_quantised(config->v_dtype);
    if (config->tail_dtype)
        TRY(check_dtype("config.tail_dtype", config->tail_dtype, FLOAT_DTYPES, error));
    if (!quantised && (config->tail_dtype || config->scale_group))
        return fail(error, ATTN_INVALID_ARGUMENT, "config.%s: needs a quantised k_dtype or v_dtype",
                    config->tail_dtype ? "tail_dtype" : "scale_group");
    if (config->scale_group && !is_group_size(config->scale_group))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "config.scale_group: must be a power of two from %d up, not %d", LEAST_GROUP,
                    config->scale_group);
    return ATTN_OK;
}

/* The option that keeps requests from attending to a shared prefix together, or NULL. */
static const char *obstacle_to_sharing(const attn_config *config) {
    if (config->flags & ATTN_PLAN_BATCH_INVARIANT)
        return "ATTN_PLAN_BATCH_INVARIANT, since a group orders its members' sums";
    if (config->page_budget)
        return "page_budget, since each query then has its own keys";
    if (config->keep_first)
        return "keep_first";
    if (config->inputs & (ATTN_INPUT_MASK | ATTN_INPUT_BIAS) &&
        !(config->flags & ATTN_PLAN_MASK_TAIL))
        return "a mask or bias over the shared keys; ATTN_PLAN_MASK_TAIL leaves them out";
    return NULL;
}

static attn_status check_sharing(const attn_config *config, attn_error *error) {
    if (!(config->inputs & ATTN_INPUT_PREFIXES) || !obstacle_to_sharing(config))
        return ATTN_OK;
    return fail(error, ATTN_UNSUPPORTED, "config.inputs: ATTN_INPUT_PREFIXES does not go with %s",
                obstacle_to_sharing(config));
}

static attn_status check_whole_bytes(const char *name, int32_t dim, attn_dtype dtype,
                                     attn_error *error) {
    if (format_is_ggml(dtype) && dim % GGML_CHANNELS)
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: must be a multiple of %d for %s, not %d",
                    name, GGML_CHANNELS, attn_dtype_name(dtype), dim);
    if (!format_is_packed(dtype) || dim % 2 == 0)
        return ATTN_OK;
    return fail(error, ATTN_INVALID_ARGUMENT, "%s: must be even for %s, not %d", name,
                attn_dtype_name(dtype), dim);
}

/* Lowers limits that no batch can reach, so that sums of them fit int32_t. */
static void clamp_limits(attn_config *config) {
    config->max_q_len = min32(config->max_q_len, config->max_tokens);
    config->window = min32(config->window, ATTN_MAX_KV_LEN);
    config->window_right = min32(config->window_right, ATTN_MAX_KV_LEN);
    config->chunk = min32(config->chunk, ATTN_MAX_KV_LEN);
    const bool hides_first =
        config->window || config->chunk || config->inputs & ATTN_INPUT_KEY_RANGES;
    config->keep_first = hides_first ? min32(config->keep_first, ATTN_MAX_KV_LEN) : 0;
}

attn_status config_read(const attn_config *given, attn_config *config, attn_error *error) {
    TRY(STRUCT_READ("config", given, config, error));
    resolve_defaults(config);
    TRY(check_layer(config, error));
    TRY(check_capacities(config, error));
    TRY(check_options(config, error));
    TRY(check_whole_bytes("config.qk_dim", config->qk_dim, config->k_dtype, error));
    TRY(check_whole_bytes("config.v_dim", config->v_dim, config->v_dtype, error));
    TRY(check_selection(config, error));
    TRY(check_groups(config, error));
    TRY(check_sharing(config, error));
    clamp_limits(config);
    return ATTN_OK;
}

feature_set config_features(const attn_config *config) {
    const bool grouped = config->scale_group || config->tail_dtype ||
                         format_is_grouped(config->k_dtype) || format_is_grouped(config->v_dtype);
    return config->inputs | (grouped ? FEATURE_GROUPS : 0) |
           (config->keep_first ? FEATURE_KEPT_KEYS : 0) |
           (config->page_budget ? FEATURE_SELECTED_PAGES : 0) |
           (config->flags & ATTN_PLAN_BATCH_INVARIANT ? FEATURE_INVARIANCE : 0) |
           (format_is_quantised(config->q_dtype) ? FEATURE_FP8_QUERIES : 0) |
           (format_is_quantised(config->out_dtype) ? FEATURE_FP8_OUTPUT : 0);
}

int32_t config_most_rows(const attn_config *config) {
    const int32_t queries =
        config->inputs & ATTN_INPUT_PREFIXES ? config->max_tokens : config->max_q_len;
    return (config->page_budget ? 1 : queries) * (config->q_heads / config->kv_heads);
}

int32_t row_bytes_of(attn_dtype dtype, int32_t dim) {
    if (format_is_ggml(dtype))
        return dim / GGML_CHANNELS * ggml_block_bytes(dtype);
    return dim * format_bits(dtype) / 8;
}

int64_t channels_in(attn_dtype dtype, int64_t elements) {
    if (format_is_ggml(dtype))
        return elements / ggml_block_bytes(dtype) * GGML_CHANNELS;
    return elements * channels_per_element(dtype);
}

bool is_group_size(int64_t channels) {
    return channels >= LEAST_GROUP && (channels & (channels - 1)) == 0;
}

/* ---- Targets ---- */

attn_status check_arch(const char *name, attn_arch arch, attn_error *error) {
    if (arch == ATTN_ARCH_CPU || arch >= OLDEST_GPU)
        return ATTN_OK;
    return fail(error, ATTN_UNSUPPORTED, "%s: sm%" PRIu32 " is older than sm%d", name, arch,
                OLDEST_GPU);
}

attn_status target_read(const attn_target *given, attn_target *target, attn_error *error) {
    TRY(STRUCT_READ("target", given, target, error));
    TRY(check_range("target.workers", target->workers, 0, MAX_WORKERS, error));
    TRY(check_arch("target.arch", target->arch, error));
    if (!target->workers)
        target->workers = architecture_of(target->arch)->workers;
    return ATTN_OK;
}
