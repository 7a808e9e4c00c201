/* Describing a cache to TMA. */
#pragma once

#include "contract/launch.h"

/* Fills `maps` for a kernel whose blocks have `block_keys` keys. It needs a current context. */
attn_status cache_maps_encode(const struct cache_view *cache, int32_t block_keys,
                              struct cache_maps *maps, attn_error *error);
