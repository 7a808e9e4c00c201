#include "core/config.h"

#include <inttypes.h>

#include "contract/portable.h"
#include "core/error.h"
#include "core/structs.h"
#include "core/tensor.h"

enum {
    KNOWN_FLAGS = 2 * ATTN_PLAN_ROPE_INTERLEAVED - 1,
    KNOWN_INPUTS = 2 * ATTN_INPUT_BIAS - 1,
    BUILT_INPUTS = ATTN_INPUT_SOFT_CAP | ATTN_INPUT_SINKS | ATTN_INPUT_ALIBI | ATTN_INPUT_MASK |
        ATTN_INPUT_BIAS,
    MAX_ROWS = 1 << 30 /* of one KV head in a batch */
};

/* The name of the lowest bit that is set. */
static const char *input_name(uint32_t inputs) {
    static const char *const names[] = {
        "ATTN_INPUT_SOFT_CAP", "ATTN_INPUT_SINKS",        "ATTN_INPUT_ALIBI",
        "ATTN_INPUT_MASK",     "ATTN_INPUT_POSITIONS",    "ATTN_INPUT_KEY_RANGES",
        "ATTN_INPUT_PREFIXES", "ATTN_INPUT_TOKEN_SCALES", "ATTN_INPUT_SPLIT_QK",
        "ATTN_INPUT_ROPE",     "ATTN_INPUT_BIAS"};
    return names[__builtin_ctz(inputs)];
}

attn_status check_announced(const attn_config *config, uint32_t input, const char *name, bool used,
                            attn_error *error) {
    if (!used || (config->inputs & input))
        return ATTN_OK;
    return fail(error, ATTN_INVALID_ARGUMENT, "%s: needs %s in config.inputs", name,
                input_name(input));
}

/* ---- Configs ---- */

static void resolve_defaults(attn_config *config) {
    config->kv_heads = config->kv_heads ? config->kv_heads : config->q_heads;
    config->v_dim = config->v_dim ? config->v_dim : config->qk_dim;
    config->k_dtype = config->k_dtype ? config->k_dtype : config->q_dtype;
    config->v_dtype = config->v_dtype ? config->v_dtype : config->k_dtype;
    config->out_dtype = config->out_dtype ? config->out_dtype : config->q_dtype;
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
    TRY(check_dtype("config.q_dtype", config->q_dtype, FLOAT_DTYPES, error));
    TRY(check_dtype("config.k_dtype", config->k_dtype, CACHE_DTYPES, error));
    TRY(check_dtype("config.v_dtype", config->v_dtype, CACHE_DTYPES, error));
    TRY(check_dtype("config.out_dtype", config->out_dtype, FLOAT_DTYPES, error));
    return check_range("config.page_size", config->page_size, 0, ATTN_MAX_KV_LEN, error);
}

static attn_status check_capacities(const attn_config *config, attn_error *error) {
    const int32_t group = config->q_heads / config->kv_heads;
    TRY(check_range("config.max_requests", config->max_requests, 1, ATTN_MAX_REQUESTS, error));
    TRY(check_range("config.max_tokens", config->max_tokens, 1,
                    min32(ATTN_MAX_TOKENS, MAX_ROWS / group), error));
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

static attn_status refuse_unbuilt_options(const attn_config *config, attn_error *error) {
    const uint32_t unbuilt = config->inputs & ~(uint32_t)BUILT_INPUTS;
    if (unbuilt)
        return fail_unbuilt(error, "config.inputs", input_name(unbuilt));
    if (config->flags & ATTN_PLAN_BATCH_INVARIANT)
        return fail_unbuilt(error, "config.flags", "ATTN_PLAN_BATCH_INVARIANT");
    if (config->flags & ATTN_PLAN_ROPE_INTERLEAVED)
        return fail_unbuilt(error, "config.flags", "ATTN_PLAN_ROPE_INTERLEAVED");
    if (config->k_dtype == ATTN_U4X2)
        return fail_unbuilt(error, "config.k_dtype", "u4x2");
    if (config->v_dtype == ATTN_U4X2)
        return fail_unbuilt(error, "config.v_dtype", "u4x2");
    TRY(refuse_unbuilt("config.page_budget", config->page_budget, error));
    return refuse_unbuilt("config.keep_first", config->keep_first, error);
}

/* Lowers limits that no batch can reach, so that sums of them fit int32_t. */
static void clamp_limits(attn_config *config) {
    config->max_q_len = min32(config->max_q_len, config->max_tokens);
    config->window = min32(config->window, ATTN_MAX_KV_LEN);
    config->window_right = min32(config->window_right, ATTN_MAX_KV_LEN);
    config->chunk = min32(config->chunk, ATTN_MAX_KV_LEN);
}

attn_status config_read(const attn_config *given, attn_config *config, attn_error *error) {
    TRY(STRUCT_READ("config", given, config, error));
    resolve_defaults(config);
    TRY(check_layer(config, error));
    TRY(check_capacities(config, error));
    TRY(check_options(config, error));
    TRY(refuse_unbuilt_options(config, error));
    clamp_limits(config);
    return ATTN_OK;
}

/* ---- Targets ---- */

attn_status check_arch(const char *name, attn_arch arch, attn_error *error) {
    if (arch == ATTN_ARCH_CPU || arch >= ATTN_ARCH_SM75)
        return ATTN_OK;
    return fail(error, ATTN_UNSUPPORTED, "%s: sm%" PRIu32 " is older than sm75", name, arch);
}

/* The SMs of a T4, an A100, an A40, an L40S and an H100 SXM. */
static int32_t default_workers(attn_arch arch) {
    if (arch == ATTN_ARCH_CPU)
        return 64;
    if (arch < ATTN_ARCH_SM80)
        return 40;
    if (arch < ATTN_ARCH_SM86)
        return 108;
    if (arch < ATTN_ARCH_SM89)
        return 84;
    return arch < ATTN_ARCH_SM90 ? 142 : 132;
}

attn_status target_read(const attn_target *given, attn_target *target, attn_error *error) {
    TRY(STRUCT_READ("target", given, target, error));
    TRY(check_range("target.workers", target->workers, 0, MAX_WORKERS, error));
    TRY(check_arch("target.arch", target->arch, error));
    if (!target->workers)
        target->workers = default_workers(target->arch);
    return ATTN_OK;
}
