/* Which grouped caches the kernels on tensor cores take. There are two kinds of them: for e2m1
 * codes (formats/group_scales.cuh), and for DeepSeek's rows (mla/groups.cuh). The fallback takes
 * the rest. */
#pragma once

#include "core/choice.h"

/* Both are for a variant that has FEATURE_GROUPS, and the second for one that suits the config. */
bool groups_suit_config(const struct variant *variant, const attn_config *config);
bool groups_suit_cache(const struct variant *variant, const struct cache_view *cache);
