/* The optional features that a plan may need and a kernel may have. A set of them has 64 bits: the
 * low half is attn_config.inputs, and the high half holds those below, which other fields of a
 * config imply. A variant's row in variants.py lists the features that its kernel has. */
#pragma once

#include "attn.h"

typedef uint64_t feature_set;

/* These are macros because a C enum has only an int's bits. */
#define INTERNAL_FEATURE(index) ((feature_set)1 << (32 + (index)))
#define FEATURE_KEPT_KEYS INTERNAL_FEATURE(0)      /* keep_first */
#define FEATURE_SELECTED_PAGES INTERNAL_FEATURE(1) /* page_budget */
#define FEATURE_FP8_QUERIES INTERNAL_FEATURE(2)    /* a q_dtype of one byte */
#define FEATURE_INVARIANCE INTERNAL_FEATURE(3)     /* ATTN_PLAN_BATCH_INVARIANT */
#define FEATURE_FP8_OUTPUT INTERNAL_FEATURE(4)     /* an out_dtype of one byte */
/* A grouped cache: scales by group, a tail of its own type, or a format of GROUPED_FORMATS. */
#define FEATURE_GROUPS INTERNAL_FEATURE(5)

/* These give each query a work_token. */
#define FEATURES_BY_TOKEN (ATTN_INPUT_POSITIONS | ATTN_INPUT_KEY_RANGES | ATTN_INPUT_PREFIXES)
/* These leave holes among an item's keys: see key_order. */
#define FEATURES_RENUMBERING (FEATURE_KEPT_KEYS | FEATURE_SELECTED_PAGES)
/* These change the work list. */
#define FEATURES_SCHEDULED (FEATURES_BY_TOKEN | FEATURE_SELECTED_PAGES | FEATURE_INVARIANCE)

/* A constant, so that a variant holds no code for the features that it lacks. */
#ifdef VARIANT_FEATURES
#define MAY_HAVE(features) (((VARIANT_FEATURES) & (features)) != 0)
#else
#define MAY_HAVE(features) true
#endif
