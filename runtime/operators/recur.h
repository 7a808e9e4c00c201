/* The parts of attn_recur. recur.c chooses and launches its kernels. */
#pragma once

#include "contract/ops/recur.h"

/* recur_args.c: checks a call's arguments, and fills all of `params` but its part for the GPU. */
attn_status recur_read(const attn_ctx *ctx, const attn_state_batch *batch,
                       const attn_recur_args *recurrence, struct recur_params *params,
                       attn_error *error);

/* recur_args.c: checks a config, and resolves its defaults. */
attn_status recur_config_read(const attn_recur_config *given, attn_recur_config *config,
                              attn_error *error);

/* recur_cpu.c */
void recur_on_cpu(const attn_ctx *ctx, const void *data);
