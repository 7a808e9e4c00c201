/* From the word that kernels report in to the caller's attn_error. */
#pragma once

#include "attn.h"

/* Clears the word, and returns ATTN_DEVICE_FAULT if it held a fault. */
attn_status fault_take(uint64_t *word, attn_error *error);
