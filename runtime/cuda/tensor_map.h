/* Describing a run's tensors to TMA. */
#pragma once

#include "contract/launch.h"

/* It needs a current context. */
attn_status tile_maps_encode(const struct run_params *params, struct tile_maps *maps,
                             attn_error *error);
attn_status wide_maps_encode(const struct run_params *params, struct wide_maps *maps,
                             attn_error *error);
