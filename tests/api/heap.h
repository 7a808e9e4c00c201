/* Counts and fails the static library's allocations, among which a new thread counts too. Check's
 * own are counted as well, so assert only after counting. */
#pragma once

struct heap {
    _Atomic long calls;
    _Atomic long live;
    long failing_call; /* counted from 1; 0 is none */
};
extern struct heap heap;
