/* Caches with scales by group, tails of their own type, or the formats that imply groups. */
#include "../support/dtypes.h"
#include "programs.h"

static bool implies_groups(attn_dtype dtype) {
    return dtype == ATTN_E2M1X2 || is_ggml(dtype);
}

bool is_grouped(const struct pool *pool) {
    return pool->scale_group || pool->tail_dtype || implies_groups(pool->k_dtype) ||
           implies_groups(pool->v_dtype);
}

bool takes_groups(attn_dtype dtype) {
    return dtype > ATTN_BF16 && !is_ggml(dtype);
}

/* The channels before a tail are a multiple of this. */
static int32_t unit_of(const struct pool *pool, attn_dtype dtype) {
    if (is_ggml(dtype))
        return 32;
    return pool->scale_group ? pool->scale_group : 16;
}

static int32_t some_dim(const struct pool *pool, attn_dtype dtype) {
    const bool is_uneven = pool->tail_dtype && takes_groups(dtype) && one_in(2);
    return unit_of(pool, dtype) * between(1, 4) + (is_uneven ? 2 * between(1, 7) : 0);
}

/* The rows of DeepSeek V3.2 or V4, which have kernels of their own. */
static void choose_latent_rows(struct pool *pool) {
    const bool is_v4 = one_in(2);
    pool->k_dtype = pool->v_dtype = ATTN_E4M3;
    pool->tail_dtype = ATTN_BF16;
    pool->scale_group = is_v4 ? 64 : 128;
    pool->k_dim = is_v4 ? 512 : 576;
    pool->v_dim = 512;
}

void choose_grouping(struct pool *pool) {
    if (one_in(6)) {
        choose_latent_rows(pool);
        return;
    }
    pool->k_dtype = (attn_dtype)PICK(BYTE_TYPE_LIST, GROUPED_TYPE_LIST);
    pool->v_dtype = one_in(4) ? (attn_dtype)PICK(FLOAT_TYPE_LIST, BYTE_TYPE_LIST, GROUPED_TYPE_LIST)
                              : pool->k_dtype;
    pool->tail_dtype = one_in(3) ? float_dtype() : 0;
    pool->scale_group = 0;
    if (!is_grouped(pool) || one_in(2))
        pool->scale_group = (int32_t)PICK(16, 16, 32, 64, 128);
    pool->k_dim = some_dim(pool, pool->k_dtype);
    pool->v_dim =
        pool->v_dtype == pool->k_dtype && one_in(2) ? pool->k_dim : some_dim(pool, pool->v_dtype);
}

static int32_t some_tail(const struct pool *pool, attn_dtype dtype, int32_t dim) {
    const int32_t unit = unit_of(pool, dtype);
    if (!pool->tail_dtype || dtype <= ATTN_BF16)
        return 0;
    if (dim % unit)
        return dim % unit;
    return dim > unit && one_in(2) ? unit : 0;
}

void lay_out_groups(struct pool *pool) {
    pool->tail_dim = some_tail(pool, pool->k_dtype, pool->k_dim);
    pool->v_tail_dim = some_tail(pool, pool->v_dtype, pool->v_dim);
    if (pool->scale_group && !one_in(8))
        pool->group_dtype = (attn_dtype)PICK(FLOAT_TYPE_LIST, ATTN_E4M3, ATTN_E8M0);
    pool->bound_dtype = 0;
    pool->has_zeros = false;
    pool->v_in_k = pool->k_dtype == pool->v_dtype && pool->v_tail_dim <= pool->tail_dim &&
                   pool->v_dim - pool->v_tail_dim <= pool->k_dim - pool->tail_dim && one_in(2);
}
