/* attn_kv_copy. */
#include "contract/ops/kv_copy.h"

#include <string.h>

#include "core/cache.h"
#include "operators/operator.h"
#include "operators/pools.h"

static void copy_row(const struct copy_plane *plane, const char *from, char *to) {
    const bool packed = plane->from_step == plane->unit && plane->to_step == plane->unit;
    const int32_t bytes = packed ? plane->row_bytes : plane->unit;
    for (int64_t i = 0; i * bytes < plane->row_bytes; i++)
        memmove(to + i * plane->to_step, from + i * plane->from_step, (size_t)bytes);
}

static void copy_pair(const void *data, int64_t number) {
    const struct copy_params *params = data;
    const int32_t pair = (int32_t)number;
    const int64_t id = index_load(&params->targets.ids, pair);
    struct kv_place from;
    struct kv_place to;
    if (!copy_source(params, pair, id, &from) ||
        !place_of(&params->targets, pair, id, params->fault, &to))
        return;
    const struct copy_plane *end = params->planes + params->plane_count;
    for (const struct copy_plane *plane = params->planes; plane < end; plane++)
        for (int32_t slot = 0; slot < plane->slots; slot++)
            for (int32_t head = 0; head < params->kv_heads; head++)
                copy_row(plane, slot_at(&plane->from, from.page, from.slot + slot, head),
                         slot_at(&plane->to, to.page, to.slot + slot, head));
}

static void run_on_cpu(const attn_ctx *ctx, const void *data) {
    const struct copy_params *params = data;
    double head_bytes = 0;
    for (int32_t i = 0; i < params->plane_count; i++)
        head_bytes += (double)params->planes[i].row_bytes * params->planes[i].slots;
    for_each_item(ctx, copy_pair, params, params->targets.ids.count,
                  COPY_BYTE_NS * head_bytes * params->kv_heads);
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    (void)target;
    const struct copy_params *params = data;
    const int64_t slots = (int64_t)params->targets.ids.count * params->pair_slots.length;
    launches[0] = launch_over(0, min64(slots, INT32_MAX) * params->slot_pieces);
}

const struct op kv_copy_op = {
    .run_on_cpu = run_on_cpu,
    .plan_launches = plan_launches,
    .kernels = {{.name = "attn_kv_copy_kernel"}},
};

/* ---- Arguments ---- */

struct copied_cache {
    struct cache_view view;
    struct key_bounds bounds;
};

/* A type of 0 stands for a field that is not given. */
static attn_status check_same_type(const char *field, attn_dtype from, attn_dtype to,
                                   attn_error *error) {
    if (!from != !to)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "to.%s: must be given if, and only if, from.%s is, and in the same form", field,
                    field);
    if (from != to)
        return fail(error, ATTN_INVALID_ARGUMENT, "to.%s: is %s, and from.%s is %s", field,
                    attn_dtype_name(to), field, attn_dtype_name(from));
    return ATTN_OK;
}

static attn_status add_pool(const char *field, const struct pool_view *from,
                            const struct pool_view *to, bool wanted, struct copy_params *params,
                            attn_error *error) {
    TRY(check_same_type(field, from->dtype, to->dtype, error));
    if (from->dim != to->dim)
        return fail(error, ATTN_INVALID_ARGUMENT, "to.%s: has %d channels, and from.%s has %d",
                    field, to->dim, field, from->dim);
    if (wanted)
        copy_add_plane(params, pool_rows(from, 0), pool_rows(to, 0), to->row_bytes,
                       params->pair_slots.length);
    return ATTN_OK;
}

static attn_status add_scales(const char *scales_field, const char *zeros_field,
                              const struct slot_scales *from, const struct slot_scales *to,
                              const struct pool_view *pool, struct copy_params *params,
                              attn_error *error) {
    const int32_t bytes = (int32_t)attn_dtype_size(from->dtype);
    TRY(check_same_type(scales_field, from->dtype, to->dtype, error));
    TRY(check_same_type(zeros_field, from->has_zeros ? from->dtype : 0,
                        to->has_zeros ? to->dtype : 0, error));
    if (from->group_shift != to->group_shift)
        return fail(error, ATTN_INVALID_ARGUMENT, "to.%s: must have the groups of from.%s",
                    scales_field, scales_field);
    if (format_is_ggml(pool->dtype)) /* whose scales lie within its rows */
        return ATTN_OK;
    if (from->group_shift)
        copy_add_groups(params, from, to, pool->dim >> from->group_shift);
    else
        copy_add_plane(params, from->scales, to->scales, bytes, params->pair_slots.length);
    if (from->has_zeros)
        copy_add_plane(params, from->zeros, to->zeros, bytes, params->pair_slots.length);
    return ATTN_OK;
}

static void add_bound(const struct token_view *from, const struct token_view *to, int32_t dim,
                      struct copy_params *params) {
    copy_add_plane(params, (struct slot_view){from->base, from->token_stride, 0, from->head_stride},
                   (struct slot_view){to->base, to->token_stride, 0, to->head_stride},
                   dim * (int32_t)attn_dtype_size(to->dtype), 1);
}

static bool keys_carry_values(const struct cache_view *from, const struct cache_view *to) {
    return values_are_in_keys(from) && values_are_in_keys(to) &&
           from->v.base - from->k.base == to->v.base - to->k.base;
}

static attn_status add_planes(const struct copied_cache *source, const struct copied_cache *target,
                              struct copy_params *params, attn_error *error) {
    const struct cache_view *from = &source->view;
    const struct cache_view *to = &target->view;
    TRY(add_pool("k", &from->k, &to->k, true, params, error));
    TRY(add_pool("k_tail", &from->k_tail, &to->k_tail, true, params, error));
    TRY(add_pool("v", &from->v, &to->v, !keys_carry_values(from, to), params, error));
    TRY(add_pool("v_tail", &from->v_tail, &to->v_tail, true, params, error));
    TRY(add_scales("k_scales", "k_zeros", &from->k_slots, &to->k_slots, &to->k, params, error));
    TRY(add_scales("v_scales", "v_zeros", &from->v_slots, &to->v_slots, &to->v, params, error));
    TRY(check_same_type("k_min", source->bounds.min.dtype, target->bounds.min.dtype, error));
    add_bound(&source->bounds.min, &target->bounds.min, key_dim(to), params);
    add_bound(&source->bounds.max, &target->bounds.max, key_dim(to), params);
    return ATTN_OK;
}

static attn_status check_shapes(const struct cache_view *from, const struct copied_cache *to,
                                bool whole_pages, attn_error *error) {
    if (from->kv_heads != to->view.kv_heads)
        return fail(error, ATTN_INVALID_ARGUMENT, "to.k: has %d heads, and from.k has %d",
                    to->view.kv_heads, from->kv_heads);
    if (whole_pages && from->page_size != to->view.page_size)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "to.k: has pages of %d tokens, and ATTN_KV_COPY_PAGES needs the %d of from.k",
                    to->view.page_size, from->page_size);
    if (!whole_pages && to->bounds.min.dtype)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "copy.flags: must have ATTN_KV_COPY_PAGES, since to.k_min bounds whole pages");
    return ATTN_OK;
}

attn_status attn_kv_copy(attn_ctx *ctx, const attn_cache *from, const attn_cache *to,
                         const attn_kv_copy_args *copy, attn_stream stream, attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    struct copied_cache source;
    struct copied_cache target;
    TRY(view_bounded_cache(ctx, "from", from, CACHE_GROUPS, &source.view, &source.bounds, error));
    TRY(view_bounded_cache(ctx, "to", to, CACHE_OUTPUT | CACHE_GROUPS, &target.view, &target.bounds,
                           error));
    attn_kv_copy_args given;
    TRY(STRUCT_READ("copy", copy, &given, error));
    TRY(check_flags("copy.flags", given.flags, ATTN_KV_COPY_PAGES, error));
    const bool whole_pages = given.flags & ATTN_KV_COPY_PAGES;
    TRY(check_shapes(&source.view, &target, whole_pages, error));

    struct copy_params params = {.fault = ctx->device_fault,
                                 .kv_heads = source.view.kv_heads,
                                 .pair_slots = radix_of(whole_pages ? source.view.page_size : 1)};
    TRY(add_planes(&source, &target, &params, error));
    TRY(view_places(ctx, "copy.sources", given.sources, ANY_EXTENT, &source.view, &params.sources,
                    error));
    TRY(view_places(ctx, "copy.targets", given.targets, params.sources.ids.count, &target.view,
                    &params.targets, error));
    params.sources.cause = CAUSE_COPY_SOURCES;
    params.targets.cause = CAUSE_COPY_TARGETS;
    const struct operand operands[] = {
        {"copy.sources", given.sources, 0},
        {"copy.targets", given.targets, 0},
    };
    TRY(check_overlaps_with_cache(OPERANDS(operands), to, CACHE_OUTPUT, error));
    if (whole_pages)
        params.sources.id_places = params.targets.id_places = radix_of(1);
    return operate(ctx, &kv_copy_op, &params, stream, error);
}
