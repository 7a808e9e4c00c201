/* attn_kv_write and attn_rope_write. Rows whose bits stay as they are go through kv_copy_op, and
 * the others through kv_write_op. */
#include "operators/kv_write.h"

#include "core/cache.h"
#include "core/config.h"
#include "operators/chunks.h"
#include "operators/operator.h"
#include "operators/pools.h"
#include "operators/rotation.h"
#include "operators/rotation_args.h"

/* ---- On the CPU ---- */

static void scale_to_span(const struct write_side *side, struct kv_place place, int32_t head,
                          float *values) {
    float low = INFINITY;
    float high = -INFINITY;
    for (int32_t i = 0; i < side->dim; i++) {
        low = fminf(low, values[i]);
        high = fmaxf(high, values[i]);
    }
    const struct row_scaling scaling = scaling_to_span(side, low, high);
    scaling_store(&side->slots, place, head, scaling);
    for (int32_t i = 0; i < side->dim; i++)
        values[i] = scaling_apply(scaling, values[i]);
}

static void write_plain_row(const struct write_side *side, struct kv_place place, int32_t token,
                            int32_t head, float *values, uint64_t *fault) {
    if (side->slots.dtype)
        scale_to_span(side, place, head, values);
    for (int32_t i = 0; format_is_integer(side->to.dtype) && i < side->dim; i++)
        if (isnan(values[i]))
            write_nan(side, place, token, head, fault);
    for (int32_t i = 0; i < side->dim; i += channels_per_element(side->to.dtype))
        write_element(side, place, head, i, values + i);
}

static void write_rows(const struct write_params *params, const struct write_side *side,
                       const struct head_norm *norm, const struct channel_angles *angles,
                       int32_t token, struct kv_place place) {
    float values[ATTN_MAX_HEAD_DIM + 1] = {0};
    for (int32_t head = 0; head < side->heads; head++) {
        for (int32_t i = 0; i < side->dim; i++) {
            int32_t channel = i;
            const char *from = write_source(side, token, head, &channel);
            values[i] = float_load(from, side->from.dtype, channel);
        }
        norm_values(norm, side->dim, values);
        if (angles)
            rotate_values(&params->rope, angles, values);
        const float scale = pool_scale(&side->to, head);
        for (int32_t i = 0; i < side->dim; i++)
            values[i] = write_unscale(values[i], scale);
        if (!side->is_grouped)
            write_plain_row(side, place, token, head, values, params->fault);
        for (int32_t i = 0; side->is_grouped && i < side->dim; i += LEAST_GROUP)
            write_piece(side, place, token, head, values, i, params->fault);
    }
}

static void write_token(const void *data, int64_t number) {
    const struct write_params *params = data;
    const int32_t token = (int32_t)number;
    const struct rope_params *rope = &params->rope;
    struct channel_angles room;
    const struct channel_angles *angles =
        rope->positions.dtype ? rotate_token(rope, token, &room) : NULL;
    struct kv_place place;
    if (!place_of(&params->slots, token, index_load(&params->slots.ids, token), params->fault,
                  &place))
        return;
    write_rows(params, &params->k, &rope->k.norm, angles, token, place);
    write_rows(params, &params->v, &rope->v_norm, NULL, token, place);
}

static void run_on_cpu(const attn_ctx *ctx, const void *data) {
    const struct write_params *params = data;
    const int32_t channels =
        (params->rope.q.heads + params->k.heads) * params->k.dim + params->v.heads * params->v.dim;
    for_each_item(ctx, write_token, params, params->slots.ids.count, CONVERT_CHANNEL_NS * channels);
}

/* ---- On a GPU ---- */

enum {
    KERNEL_GROUPS = 2 * TYPED_KERNEL_COUNT
};

static bool is_grouped(const struct write_params *params) {
    return params->k.is_grouped || params->v.is_grouped;
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    (void)target;
    const struct write_params *params = data;
    const int32_t kernel = is_grouped(params) ? KERNEL_GROUPS + (params->rope.norms != 0)
                                              : rotation_kernel_index(&params->rope);
    launches[0] =
        launch_blocks(kernel, (int64_t)params->slots.ids.count * params->token_blocks.length,
                      params->rope.threads);
}

const struct op kv_write_op = {
    .run_on_cpu = run_on_cpu,
    .plan_launches = plan_launches,
    .kernels = {TYPED_KERNEL_NAMES("attn_kv_write"),
                TYPED_KERNEL_NAMES("attn_norm_kv_write"),
                {.name = "attn_kv_write_groups"},
                {.name = "attn_norm_kv_write_groups"}},
};

static bool side_fits_kernel(const struct write_side *side, int32_t kernel) {
    if (!side->heads)
        return true;
    const uint64_t from_bits = row_address_bits(&side->from) | row_address_bits(&side->from_tail);
    const uint64_t to_bits = slot_address_bits(pool_rows(&side->to, 0)) |
                             slot_address_bits(pool_rows(&side->to_tail, 0));
    const int32_t cuts = side->from_dim | side->to.dim | side->dim;
    const int32_t stored = row_bytes_of(side->to.dtype, chunk_channels(kernel));
    return typed_kernel(side->from.dtype, from_bits, cuts) == kernel &&
           common_unit(to_bits) >= min32(stored, VECTOR_BYTES);
}

static void choose_kernel(struct write_params *params) {
    const struct write_side *k = &params->k;
    const struct write_side *v = &params->v;
    int32_t kernel = rotation_kernel(&params->rope, k->heads ? k->from.dtype : v->from.dtype);
    if (is_grouped(params) || !side_fits_kernel(k, kernel) || !side_fits_kernel(v, kernel))
        kernel = KERNEL_ANY;
    const int32_t each = is_grouped(params) ? LEAST_GROUP : 2 * chunk_channels(kernel);
    const int32_t lanes = lanes_for(ceil_div(max32(k->dim, v->dim), each));
    const int32_t row_threads = (k->heads + v->heads) * lanes;
    params->lanes = radix_of(lanes);
    rotation_set_blocks(&params->rope, kernel, threads_for(row_threads));
    params->token_blocks =
        radix_of(params->rope.token_blocks.length + ceil_div(row_threads, params->rope.threads));
}

/* ---- Rows that are only copied ---- */

static bool side_is_copied(const struct write_side *side, bool rotating) {
    if (!side->heads || side->from.dtype != side->to.dtype)
        return false;
    if (format_is_quantised(side->from.dtype))
        return true;
    /* If keys are rotated, kv_write_op runs anyway, and taking the values too saves a launch. */
    return !rotating && side->to.scale == 1.0F && !side->to.scales.base && !side->slots.dtype;
}

/* Channels [first, end) must not cross the start of a tail, in the new rows or in the pool. */
static void copy_channels(const struct write_side *side, int32_t first, int32_t end,
                          struct copy_params *copy) {
    const attn_dtype dtype = side->to.dtype;
    const bool from_tail = first >= side->from_dim;
    const bool to_tail = first >= side->to.dim;
    const struct token_view *from = from_tail ? &side->from_tail : &side->from;
    const int32_t skipped = row_bytes_of(dtype, first - (from_tail ? side->from_dim : 0));
    copy_add_plane(copy,
                   (struct slot_view){from->base ? from->base + skipped : NULL, 0,
                                      from->token_stride, from->head_stride},
                   pool_rows(to_tail ? &side->to_tail : &side->to,
                             row_bytes_of(dtype, first - (to_tail ? side->to.dim : 0))),
                   row_bytes_of(dtype, end - first), 1);
}

static void hand_to_copy(struct write_side *side, struct copy_params *copy) {
    const int32_t first_cut = min32(side->from_dim, side->to.dim);
    const int32_t second_cut = max32(side->from_dim, side->to.dim);
    copy_channels(side, 0, first_cut, copy);
    copy_channels(side, first_cut, second_cut, copy);
    copy_channels(side, second_cut, side->dim, copy);
    *side = (struct write_side){0};
}

/* ---- Arguments ---- */

static int32_t channels_of(const attn_tensor *rows) {
    return (int32_t)min64(channels_in(rows->desc.dtype, rows->desc.shape[2]), INT32_MAX);
}

/* side->to, dim and heads must be set. With `has_tail`, the rows may have fewer channels than the
 * pool. */
static attn_status view_new_rows(const attn_ctx *ctx, const char *name, const attn_tensor *rows,
                                 int32_t tokens, bool has_tail, struct write_side *side,
                                 attn_error *error) {
    const bool takes_codes =
        !tail_is_own(&side->to, &side->to_tail) && !(has_tail && side->is_grouped);
    const struct tensor_rule rule = {TENSOR_CHANNELS,
                                     FLOAT_DTYPES | (takes_codes ? DTYPE_BIT(side->to.dtype) : 0),
                                     3,
                                     {tokens, side->heads, ANY_EXTENT}};
    TRY(view_tokens(ctx, name, rows, &rule, &side->from, error));
    side->from_dim = channels_of(rows);
    if (has_tail ? side->from_dim > side->dim : side->from_dim != side->dim)
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: has %d channels, and the cache has %d", name,
                    side->from_dim, side->dim);
    return ATTN_OK;
}

static attn_status view_keys(const attn_ctx *ctx, const char *name, const struct cache_view *cache,
                             const attn_kv_write_args *given, int32_t tokens,
                             struct write_side *side, attn_error *error) {
    *side = (struct write_side){.to = cache->k,
                                .to_tail = cache->k_tail,
                                .slots = cache->k_slots,
                                .dim = key_dim(cache),
                                .heads = cache->kv_heads,
                                .is_grouped =
                                    rows_are_grouped(&cache->k, &cache->k_tail, &cache->k_slots),
                                .cause = CAUSE_WRITE_K};
    TRY(view_new_rows(ctx, name, given->k, tokens, given->k_tail, side, error));
    struct tensor_rule rule = rule_like(given->k, TENSOR_OPTIONAL);
    rule.shape[2] = (side->dim - side->from_dim) / channels_per_element(side->from.dtype);
    return view_tokens(ctx, "write.k_tail", given->k_tail, &rule, &side->from_tail, error);
}

/* When V is the first channels of K, as in MLA, only K is written. So V's scales and zeros by token
 * must be the same tensors as K's. */
static attn_status check_shared_scales(const struct cache_view *cache, attn_error *error) {
    const struct slot_scales *k = &cache->k_slots;
    const struct slot_scales *v = &cache->v_slots;
    if (format_is_ggml(cache->k.dtype) ||
        (k->scales.base == v->scales.base && k->zeros.base == v->zeros.base))
        return ATTN_OK;
    return fail(error, ATTN_INVALID_ARGUMENT,
                "cache.v_scales: by token, it and cache.v_zeros must be those of the keys, since "
                "cache.v is part of cache.k");
}

static attn_status view_values(const attn_ctx *ctx, const char *name,
                               const struct cache_view *cache, const attn_tensor *v, int32_t tokens,
                               struct write_side *side, attn_error *error) {
    if (!cache->v.dtype)
        return v ? fail(error, ATTN_INVALID_ARGUMENT, "%s: is given, and cache.v is NULL", name)
                 : ATTN_OK;
    const bool in_keys = values_are_in_keys(cache);
    if (!v && in_keys)
        return check_shared_scales(cache, error);
    if (!v)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: must not be NULL, since cache.v is not part of cache.k", name);
    /* An empty pool has no addresses to compare. */
    if (in_keys && cache->page_count && cache->page_size)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: must be NULL, since cache.v is part of cache.k", name);
    *side = (struct write_side){.to = cache->v,
                                .to_tail = cache->v_tail,
                                .slots = cache->v_slots,
                                .dim = value_dim(cache),
                                .heads = cache->kv_heads,
                                .is_grouped =
                                    rows_are_grouped(&cache->v, &cache->v_tail, &cache->v_slots),
                                .cause = CAUSE_WRITE_V};
    return view_new_rows(ctx, name, v, tokens, false, side, error);
}

static attn_status view_fused_rotation(const attn_ctx *ctx, const attn_rope_args *given,
                                       struct write_params *params, attn_error *error) {
    const struct write_side *k = &params->k;
    if (given->k)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "rotation.k: must be NULL, since the keys are write.k");
    TRY(check_dtype("write.k", k->from.dtype, FLOAT_DTYPES, error));
    if (given->flags & ATTN_ROPE_NORM_V && params->v.heads)
        TRY(check_dtype("write.v", params->v.from.dtype, FLOAT_DTYPES, error));
    const struct rotated_shape shape = {.dtypes = DTYPE_BIT(k->from.dtype),
                                        .tokens = k->from.tokens,
                                        .dim = k->dim,
                                        .writes_k = true,
                                        .writes_v = params->v.heads};
    return view_rotation(ctx, given, shape, &params->rope, error);
}

static attn_status write_sides(attn_ctx *ctx, struct write_params *params, int32_t kv_heads,
                               attn_stream stream, attn_error *error) {
    struct copy_params copy = {.targets = params->slots,
                               .fault = params->fault,
                               .kv_heads = kv_heads,
                               .pair_slots = radix_of(1)};
    const bool rotating = params->rope.positions.dtype;
    if (side_is_copied(&params->k, rotating))
        hand_to_copy(&params->k, &copy);
    if (side_is_copied(&params->v, rotating))
        hand_to_copy(&params->v, &copy);
    if (copy.plane_count)
        TRY(operate(ctx, &kv_copy_op, &copy, stream, error));
    if (!params->k.heads && !params->v.heads)
        return ATTN_OK;
    choose_kernel(params);
    return operate(ctx, &kv_write_op, params, stream, error);
}

attn_status launch_write(attn_ctx *ctx, struct cache_write *write, attn_stream stream,
                         attn_error *error) {
    TRY(write_sides(ctx, &write->params, write->cache.kv_heads, stream, error));
    if (!write->bounds.min.dtype)
        return ATTN_OK;
    return update_bounds(ctx, &write->cache, &write->bounds, &write->params.slots, stream, error);
}

bool write_only_copies(const struct cache_write *write) {
    return side_is_copied(&write->params.k, false) && side_is_copied(&write->params.v, false) &&
           !write->bounds.min.dtype;
}

static attn_status view_target(const attn_ctx *ctx, const attn_cache *cache,
                               struct cache_write *write, attn_error *error) {
    write->params =
        (struct write_params){.fault = ctx->device_fault, .slots.cause = CAUSE_WRITE_SLOTS};
    return view_bounded_cache(ctx, "cache", cache, CACHE_OUTPUT | CACHE_GROUPS, &write->cache,
                              &write->bounds, error);
}

attn_status view_run_write(const attn_ctx *ctx, const attn_cache *cache, const attn_args *args,
                           int32_t tokens, struct cache_write *write, attn_error *error) {
    const attn_kv_write_args given = {.k = args->new_k};
    const struct cache_view *view = &write->cache;
    struct write_params *params = &write->params;
    TRY(view_target(ctx, cache, write, error));
    params->slots.page_count = view->page_count;
    params->slots.id_places = (struct radix){view->page_size, view->by_page_size};
    TRY(view_keys(ctx, "args.new_k", view, &given, tokens, &params->k, error));
    return view_values(ctx, "args.new_v", view, args->new_v, tokens, &params->v, error);
}

/* `rotation` may be NULL. */
static attn_status write_cache(attn_ctx *ctx, const attn_cache *cache,
                               const attn_rope_args *rotation, const attn_kv_write_args *write,
                               attn_stream stream, attn_error *error) {
    struct cache_write checked;
    TRY(view_target(ctx, cache, &checked, error));
    attn_kv_write_args given;
    TRY(STRUCT_READ("write", write, &given, error));
    TRY(check_flags("write.reserved", given.reserved, 0, error));

    const struct cache_view *view = &checked.cache;
    struct write_params *params = &checked.params;
    TRY(view_keys(ctx, "write.k", view, &given, ANY_EXTENT, &params->k, error));
    const int32_t tokens = params->k.from.tokens;
    TRY(view_values(ctx, "write.v", view, given.v, tokens, &params->v, error));
    TRY(view_places(ctx, "write.slots", given.slots, tokens, view, &params->slots, error));
    const struct operand operands[] = {
        {"write.k", given.k, 0},
        {"write.v", given.v, 0},
        {"write.k_tail", given.k_tail, 0},
        {"write.slots", given.slots, 0},
    };
    TRY(check_overlaps_with_cache(OPERANDS(operands), cache, CACHE_OUTPUT, error));
    if (rotation) {
        TRY(view_fused_rotation(ctx, rotation, params, error));
        const struct rotation_operands turned = rotation_operands_of(rotation);
        TRY(check_overlaps_between(OPERANDS(turned.each), OPERANDS(operands), error));
        TRY(check_overlaps_with_cache(OPERANDS(turned.each), cache, CACHE_OUTPUT, error));
    }
    return launch_write(ctx, &checked, stream, error);
}

attn_status attn_kv_write(attn_ctx *ctx, const attn_cache *cache, const attn_kv_write_args *write,
                          attn_stream stream, attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    return write_cache(ctx, cache, NULL, write, stream, error);
}

attn_status attn_rope_write(attn_ctx *ctx, const attn_cache *cache, const attn_rope_args *rotation,
                            const attn_kv_write_args *write, attn_stream stream,
                            attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    attn_rope_args given;
    TRY(STRUCT_READ("rotation", rotation, &given, error));
    return write_cache(ctx, cache, &given, write, stream, error);
}
