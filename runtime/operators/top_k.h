/* The selection that attn_top_k and attn_index share. */
#pragma once

#include "contract/ops/top_k.h"
#include "core/operator.h"

#define SELECT_SCORE_NS 6.0 /* a rough time on one thread */

/* Writes a candidate, or padding for -1, at `place` of a list. */
typedef void list_store(const void *list, int32_t place, int32_t candidate);

/* Stores the k best candidates in ascending order, and then padding. */
void select_on_cpu(const struct candidates *candidates, int32_t k, list_store *store,
                   const void *list);

/* The launch of a kernel that selects `lists` lists, each from at most `columns` candidates. The
 * next kernel after `kernel` is for lists that registers cannot hold. */
struct op_launch select_launch(const attn_target *target, bool has_clusters, int32_t kernel,
                               int64_t lists, int32_t columns);
