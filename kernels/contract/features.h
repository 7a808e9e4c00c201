/* The optional features that a plan may need and a kernel may have: the ATTN_INPUT_* bits, and
 * these. A variant's row in variants.py lists its own. */
#pragma once

#include "attn.h"

enum {
    FEATURE_KEPT_KEYS = 1 << 16,
    FEATURE_SELECTED_PAGES = 1 << 17,
    FEATURE_FP8_QUERIES = 1 << 18,
    FEATURE_INVARIANCE = 1 << 19,
    /* These give each query a work_token. */
    FEATURES_BY_TOKEN = ATTN_INPUT_POSITIONS | ATTN_INPUT_KEY_RANGES | ATTN_INPUT_PREFIXES,
    /* These leave holes among an item's keys: see key_order. */
    FEATURES_RENUMBERING = FEATURE_KEPT_KEYS | FEATURE_SELECTED_PAGES,
    /* These change the work list. */
    FEATURES_SCHEDULED = FEATURES_BY_TOKEN | FEATURE_SELECTED_PAGES | FEATURE_INVARIANCE
};

/* A constant, so that a variant holds no code for the features that it lacks. */
#ifdef VARIANT_FEATURES
#define MAY_HAVE(features) (((VARIANT_FEATURES) & (features)) != 0)
#else
#define MAY_HAVE(features) true
#endif
