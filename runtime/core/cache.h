/* From the caller's attn_cache to a cache_view. */
#pragma once

#include "contract/views.h"
#include "core/overlap.h"

enum {
    CACHE_LOOKUP = 1, /* requests will be looked up, through pages, starts, ends and rows */
    CACHE_OUTPUT = 2, /* it will be written to */
    CACHE_GROUPS = 4  /* it may be grouped: see FEATURE_GROUPS */
};

#define GROUPED_CACHES "scales by group, a tail of its own type, e2m1x2, q8_0 or q4_0"

/* Reads and checks a cache that the call names `name`. If it has no `v`, view->v is all zero. */
attn_status view_cache(const attn_ctx *ctx, const char *name, const attn_cache *given,
                       uint32_t flags, struct cache_view *view, attn_error *error);

/* The same for a cache whose heads and pages must be as the plan's config says. It does not compare
 * types or head dims, which only attention depends on. */
attn_status view_plan_cache(const attn_plan *plan, const attn_cache *given, uint32_t flags,
                            struct cache_view *view, attn_error *error);

/* check_overlaps, for a call's own operands and those of a cache that has been viewed with `flags`.
 * A cache's tensors may overlap each other. */
attn_status check_overlaps_with_cache(const struct operand *operands, size_t count,
                                      const attn_cache *given, uint32_t flags, attn_error *error);
