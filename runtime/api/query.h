/* Telling the caller which kernel it gets. */
#pragma once

#include "core/choice.h"

/* Fills `support`, if there is one, for one of a choice's variants. */
attn_status support_write(attn_support *support, const struct choice *choice,
                          const struct variant *variant, attn_error *error);
