/* The shape of a plan's work lists: its workers, its items' sizes, its scratch and its costs. */
#pragma once

#include "core/choice.h"

/* A plan that `expands` its cache leaves more of its scratch for that. */
struct work_shape shape_of(const attn_target *target, const attn_config *config,
                           const struct variant *variant, bool expands);

/* The length of work_list.first_items. */
size_t first_item_words(const struct work_shape *shape);
