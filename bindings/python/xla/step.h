/* The work of one call: schedule, store any new keys and values, and attend. */
#pragma once

#include "call.h"

/* On a GPU it queues the work, and a fault that it returns may be that of an earlier call. */
attn_status step_run(const struct call *call, attn_error *error);
