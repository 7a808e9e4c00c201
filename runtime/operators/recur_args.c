/* The checks of attn_recur's arguments, and of attn_recur_query's. */
#include "operators/chunks.h"
#include "operators/operator.h"
#include "operators/recur.h"
#include "operators/state_batch.h"

static attn_status check_dim(const char *name, int64_t dim, int32_t most, attn_error *error) {
    if (dim >= 1 && dim <= most)
        return ATTN_OK;
    return fail(error, dim < 1 ? ATTN_INVALID_ARGUMENT : ATTN_UNSUPPORTED,
                "%s: a head must have from 1 to %d channels, not %" PRId64, name, most, dim);
}

/* Refuses a field that is set although `reader`, the only choice that reads it, was not made. */
static attn_status check_is_read(const char *name, bool is_set, bool is_read, const char *reader,
                                 attn_error *error) {
    if (!is_set || is_read)
        return ATTN_OK;
    return fail(error, ATTN_INVALID_ARGUMENT, "%s: is only for %s", name, reader);
}

static attn_status check_choices(const attn_recur_args *given, attn_error *error) {
    TRY(check_flags("recurrence.flags", given->flags, 2 * ATTN_RECUR_BATCH_INVARIANT - 1, error));
    TRY(check_range("recurrence.rule", given->rule, 0, ATTN_RULE_MAMBA2, error));
    const bool delta = given->rule == ATTN_RULE_DELTA;
    TRY(check_range("recurrence.decay", given->decay, 0, delta ? ATTN_DECAY_FACTOR : 0, error));
    if (!delta && given->flags & (ATTN_RECUR_NO_SIGMOID | ATTN_RECUR_DOUBLE_BETA))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "recurrence.flags: NO_SIGMOID and DOUBLE_BETA are only for ATTN_RULE_DELTA");
    const bool computed = given->decay <= ATTN_DECAY_SIGMOID;
    const char *computing = "ATTN_DECAY_SOFTPLUS and ATTN_DECAY_SIGMOID";
    TRY(check_is_read("recurrence.b", given->b, delta, "ATTN_RULE_DELTA", error));
    TRY(check_is_read("recurrence.a_log", given->a_log, computed, computing, error));
    TRY(check_is_read("recurrence.dt_bias", given->dt_bias, computed, computing, error));
    TRY(check_is_read("recurrence.lower_bound", given->lower_bound != 0,
                      given->decay == ATTN_DECAY_SIGMOID, "ATTN_DECAY_SIGMOID", error));
    TRY(check_is_read("recurrence.dt_min", given->dt_min != 0, !delta, "ATTN_RULE_MAMBA2", error));
    return check_is_read("recurrence.dt_max", given->dt_max != 0, !delta, "ATTN_RULE_MAMBA2",
                         error);
}

static attn_status read_numbers(const attn_recur_args *given, struct recur_params *params,
                                attn_error *error) {
    const float scale = given->rule == ATTN_RULE_DELTA ? 1.0F / sqrtf((float)params->qk_dim) : 1.0F;
    TRY(resolve_scale("recurrence.scale", given->scale,
                      zero_means(scale, given->flags, ATTN_RECUR_LITERAL_SCALE), &params->scale,
                      error));
    TRY(resolve_scale("recurrence.lower_bound", given->lower_bound, -5.0F, &params->lower_bound,
                      error));
    if (params->lower_bound > 0)
        return fail(error, ATTN_INVALID_ARGUMENT, "recurrence.lower_bound: must be below 0, not %g",
                    (double)params->lower_bound);
    TRY(resolve_positive("recurrence.dt_min", given->dt_min, 0.0F, &params->dt_min, error));
    params->dt_max = given->dt_max == 0 ? INFINITY : given->dt_max;
    if (!(params->dt_max >= params->dt_min))
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "recurrence.dt_max: must be at least dt_min, %g, not %g",
                    (double)params->dt_min, (double)params->dt_max);
    return ATTN_OK;
}

static attn_status view_data(const attn_ctx *ctx, const attn_recur_args *given,
                             struct recur_params *params, attn_error *error) {
    struct tensor_rule rule = {
        TENSOR_CHANNELS, FLOAT_DTYPES, 3, {ANY_EXTENT, ANY_EXTENT, ANY_EXTENT}};
    TRY(view_tokens(ctx, "recurrence.q", given->q, &rule, &params->q, error));
    rule = rule_like(given->q, 0);
    const int32_t qk_heads = rule.shape[1];
    params->qk_dim = rule.shape[2];
    if (params->q.tokens > ATTN_MAX_TOKENS || qk_heads == 0)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "recurrence.q: must have some heads, and at most ATTN_MAX_TOKENS rows");
    TRY(check_dim("recurrence.q", params->qk_dim, RECUR_MAX_QK_DIM, error));
    TRY(view_tokens(ctx, "recurrence.k", given->k, &rule, &params->k, error));

    rule.shape[1] = rule.shape[2] = ANY_EXTENT;
    TRY(view_tokens(ctx, "recurrence.v", given->v, &rule, &params->v, error));
    rule = rule_like(given->v, TENSOR_OUTPUT);
    const int32_t heads = rule.shape[1];
    params->v_dim = rule.shape[2];
    if (heads == 0 || heads > ATTN_MAX_HEADS || heads % qk_heads)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "recurrence.v: its heads must be a multiple of q's %d, up to ATTN_MAX_HEADS, "
                    "not %d",
                    qk_heads, heads);
    TRY(check_dim("recurrence.v", params->v_dim, ATTN_MAX_HEAD_DIM, error));
    params->heads = radix_of(heads);
    params->group = radix_of(heads / qk_heads);
    TRY(view_tokens(ctx, "recurrence.out", given->out, &rule, &params->out, error));
    rule = (struct tensor_rule){
        TENSOR_OUTPUT, FLOAT_DTYPES, 4, {ANY_EXTENT, heads, params->v_dim, params->qk_dim}};
    return view_strided(ctx, "recurrence.state", given->state, &rule, &params->state, error);
}

static attn_status view_gates(const attn_ctx *ctx, const attn_recur_args *given,
                              struct recur_params *params, attn_error *error) {
    const bool delta = given->rule == ATTN_RULE_DELTA;
    const int32_t heads = params->heads.length;
    params->by_channel = delta && given->a && given->a->desc.rank >= 3;
    struct tensor_rule rule = {
        0, FLOAT_DTYPES, params->by_channel ? 3 : 2, {params->q.tokens, heads, params->qk_dim}};
    TRY(view_strided(ctx, "recurrence.a", given->a, &rule, &params->a, error));
    rule.flags = delta ? 0 : TENSOR_OPTIONAL;
    rule.rank = 2;
    TRY(view_strided(ctx, "recurrence.b", given->b, &rule, &params->b, error));
    rule = (struct tensor_rule){
        TENSOR_OPTIONAL, FLOAT_DTYPES, params->by_channel ? 2 : 1, {heads, params->qk_dim}};
    TRY(view_strided(ctx, "recurrence.dt_bias", given->dt_bias, &rule, &params->dt_bias, error));
    rule.rank = 1;
    TRY(view_strided(ctx, "recurrence.a_log", given->a_log, &rule, &params->a_log, error));
    return view_strided(ctx, "recurrence.skip", given->skip, &rule, &params->skip, error);
}

attn_status recur_read(const attn_ctx *ctx, const attn_state_batch *batch,
                       const attn_recur_args *recurrence, struct recur_params *params,
                       attn_error *error) {
    attn_recur_args given;
    TRY(STRUCT_READ("recurrence", recurrence, &given, error));
    TRY(check_choices(&given, error));
    *params = (struct recur_params){.rule = given.rule, .decay = given.decay, .flags = given.flags};
    TRY(view_data(ctx, &given, params, error));
    TRY(view_gates(ctx, &given, params, error));
    TRY(read_numbers(&given, params, error));
    const struct operand operands[] = {
        {"recurrence.out", given.out, OPERAND_WRITTEN},
        {"recurrence.state", given.state, OPERAND_WRITTEN},
        {"recurrence.q", given.q, 0},
        {"recurrence.k", given.k, 0},
        {"recurrence.v", given.v, 0},
        {"recurrence.a", given.a, 0},
        {"recurrence.b", given.b, 0},
        {"recurrence.a_log", given.a_log, 0},
        {"recurrence.dt_bias", given.dt_bias, 0},
        {"recurrence.skip", given.skip, 0},
    };
    TRY(check_overlaps(OPERANDS(operands), error));
    return state_batch_read(ctx, batch, params->q.tokens, (int32_t)given.state->desc.shape[0],
                            OPERANDS(operands), &params->batch, error);
}

attn_status recur_config_read(const attn_recur_config *given, attn_recur_config *config,
                              attn_error *error) {
    TRY(STRUCT_READ("config", given, config, error));
    TRY(check_flags("config.reserved", config->reserved, 0, error));
    TRY(check_range("config.rule", config->rule, 0, ATTN_RULE_MAMBA2, error));
    config->v_dim = config->v_dim ? config->v_dim : config->qk_dim;
    config->state_dtype = config->state_dtype ? config->state_dtype : ATTN_F32;
    TRY(check_dim("config.qk_dim", config->qk_dim, RECUR_MAX_QK_DIM, error));
    TRY(check_dim("config.v_dim", config->v_dim, ATTN_MAX_HEAD_DIM, error));
    TRY(check_dtype("config.dtype", config->dtype, FLOAT_DTYPES, error));
    TRY(check_dtype("config.state_dtype", config->state_dtype, FLOAT_DTYPES, error));
    if (!config->channel_a_dtype)
        return ATTN_OK;
    TRY(check_is_read("config.channel_a_dtype", true, config->rule == ATTN_RULE_DELTA,
                      "ATTN_RULE_DELTA", error));
    return check_dtype("config.channel_a_dtype", config->channel_a_dtype, FLOAT_DTYPES, error);
}
