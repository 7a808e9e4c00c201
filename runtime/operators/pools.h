/* What the operators on a cache share. */
#pragma once

#include "contract/ops/kv_copy.h"
#include "core/operator.h"

/* view_cache, with the cache's k_min and k_max too. */
attn_status view_bounded_cache(const attn_ctx *ctx, const char *name, const attn_cache *given,
                               uint32_t flags, struct cache_view *view, struct key_bounds *bounds,
                               attn_error *error);

/* A list of `count` slots of the cache, or of ANY_EXTENT. */
attn_status view_places(const attn_ctx *ctx, const char *name, const attn_tensor *ids,
                        int32_t count, const struct cache_view *cache, struct place_list *list,
                        attn_error *error);

/* Refuses an output list whose type cannot hold every slot of the cache. */
attn_status check_slots_fit(const char *name, const struct index_view *slots,
                            const struct cache_view *cache, attn_error *error);

/* Whether each row of V lies within that of K, as in a latent cache. */
bool values_are_in_keys(const struct cache_view *cache);

/* A pool's rows, from `offset` bytes on. */
struct slot_view pool_rows(const struct pool_view *pool, int32_t offset);

/* The OR of the view's address and strides, whose low bits give its alignment. */
uint64_t slot_address_bits(struct slot_view view);

extern const struct op kv_copy_op;

/* Adds rows to those that kv_copy_op moves, unless they are empty. */
void copy_add_plane(struct copy_params *params, struct slot_view from, struct slot_view to,
                    int32_t row_bytes, int32_t slots);

/* Adds scales by group to them, of which each row has `groups`. */
void copy_add_groups(struct copy_params *params, const struct slot_scales *from,
                     const struct slot_scales *to, int32_t groups);

/* Computes k_min and k_max anew for the pages that `slots` have just been written to. */
attn_status update_bounds(attn_ctx *ctx, const struct cache_view *cache,
                          const struct key_bounds *bounds, const struct place_list *slots,
                          attn_stream stream, attn_error *error);
