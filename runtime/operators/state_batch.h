/* What the recurrent calls share on the host: reading an attn_state_batch, and void batches. */
#pragma once

#include "contract/ops/state_batch.h"
#include "core/overlap.h"
#include "core/tensor.h"

/* Checks a batch for tensors of `rows` tokens and a pool of `pool_slots`, and against the call's
 * other operands, which it must not overlap. */
attn_status state_batch_read(const attn_ctx *ctx, const attn_state_batch *batch, int32_t rows,
                             int32_t pool_slots, const struct operand *operands, size_t count,
                             struct state_batch *view, attn_error *error);

/* Checks a tensor of floats, and gives a view of all zeros for an optional one that is NULL. */
attn_status view_strided(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                         const struct tensor_rule *rule, struct strided_view *view,
                         attn_error *error);

/* On the CPU: checks the offsets, and if they are bad, fills `out` with NaN. */
bool offsets_are_good(const struct state_batch *batch, const struct token_view *out, int32_t heads,
                      int32_t channels);
