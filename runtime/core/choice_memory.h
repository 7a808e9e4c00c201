/* Where the parts of a plan's state and scratch lie. */
#pragma once

#include "core/choice.h"

/* Sets the layout and the sizes of a choice that has its kernels and its shape. */
void choice_lay_out(const attn_config *config, struct choice *choice);

/* The work list of one round, within a plan's state_bytes of `memory`. */
struct work_list choice_work_list(const struct choice *choice, char *memory, int32_t round);

/* The same list for the decoder of choice->first, which remembers its first items apart. */
struct work_list choice_decoder_list(const struct choice *choice, struct work_list list);

/* The rounds that a batch of at most so many requests, or tokens, takes: see round_requests. */
int32_t choice_rounds(const struct choice *choice, int32_t requests);

/* Where a run of `variant` keeps its mask's spans in the plan's `memory`, or NULL if finding them
 * would not pay. */
struct key_span *choice_mask_spans(const struct choice *choice, const struct variant *variant,
                                   const struct run_params *params, char *memory);

/* Sets the partial_out and partial_states of `params`, whose shape and cache are already set. */
void choice_place_partials(struct run_params *params, char *scratch);
