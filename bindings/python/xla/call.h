/* One call from XLA, with its buffers as tensors. attn/jax/_call.py makes these calls. */
#pragma once

#include <attn.h>

#include "xla.h"

/* A call's operands and then its results, in the order of _INPUTS and _OUTPUTS in _call.py. The
 * attribute `roles` has a bit for each one that the call brings. */
enum role {
    ROLE_Q,
    ROLE_K,
    ROLE_V,
    ROLE_NEW_K,
    ROLE_NEW_V,
    ROLE_PAGES,
    ROLE_Q_OFFSETS,
    ROLE_KV_LENS,
    ROLE_KEY_RANGES,
    ROLE_MASK, /* [requests or 1, q_heads or 1, cells] */
    ROLE_MASK_OFFSETS,
    ROLE_SINKS,
    ROLE_ALIBI_SLOPES,
    ROLE_Q_SCALES,
    ROLE_OUT,
    ROLE_LSE,
    ROLE_SCRATCH,
    ROLE_SLOTS,
    ROLE_K_AFTER, /* the memory of ROLE_K, which XLA lets a handler write only as a result */
    ROLE_V_AFTER,
    ROLE_COUNT
};

/* Where a call runs. */
struct place {
    attn_device device;
    int32_t index;
    attn_stream stream;
};

struct call {
    struct place place;
    attn_config config;
    int32_t q_len;  /* of every request; 0 beside ROLE_Q_OFFSETS */
    int32_t kv_len; /* of every request; 0 beside ROLE_KV_LENS */
    uint32_t run_flags;
    float scale;
    float soft_cap;
    float k_scale;
    float v_scale;
    uint64_t scratch_bytes;
    attn_tensor *tensors[ROLE_COUNT]; /* NULL for a role that is absent */
};

/* Fills a call that is zero but for its place. Close it even if this fails. */
attn_status call_read(const struct xla_frame *frame, struct call *call, attn_error *error);

void call_close(struct call *call);
