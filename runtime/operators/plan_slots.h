/* For attn_plan_run, which finds the slots of args.new_k. */
#pragma once

#include "contract/ops/plan_slots.h"
#include "core/operator.h"

extern const struct op plan_slots_op;
