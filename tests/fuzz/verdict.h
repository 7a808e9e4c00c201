/* What every call must do, beyond keeping the sanitizers quiet. A breach aborts. */
#pragma once

#include <stdbool.h>

#include "attn.h"

_Noreturn void condemn(const char *breach);

static inline void demand(bool holds, const char *breach) {
    if (!holds)
        condemn(breach);
}

/* The `error` argument of the call under judgement. */
attn_error *outcome(void);

/* A call may be refused only if that is excused, and then it must say why. */
bool accepted(attn_status status, const char *call);
#define ACCEPTED(call) accepted(call, #call)

/* The same for a call that runs a kernel, which the tally counts. */
#define RUN(call) (verdict.ran |= ACCEPTED(call))

/* A status call may report a fault only if one is expected. */
void judge_faults(attn_status status);
void expect_faults(void);

/* Of the current input. */
extern struct verdict {
    bool ran;
    bool faulted;
    bool may_fault;
} verdict;
