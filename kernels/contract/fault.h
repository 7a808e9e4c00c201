/* How a kernel tells the host about bad metadata: one word in host-mapped memory, so that a single
 * store publishes a whole record and the host can read and clear it with one exchange. */
#pragma once

#include "contract/portable.h"

enum {
    FAULT_KIND_BITS = 4,
    FAULT_INDEX_BITS = 26,
    FAULT_VALUE_SHIFT = FAULT_KIND_BITS + FAULT_INDEX_BITS /* the value is signed */
};

/* Keeps an earlier fault. Of faults found at the same moment, any one may stay. A NULL word
 * asks for silence. */
SHARED void fault_report(uint64_t *word, attn_fault kind, int64_t index, int64_t value) {
    if (!word)
        return;
    const int64_t limit = (int64_t)1 << (63 - FAULT_VALUE_SHIFT);
    const uint64_t record = kind |
                            (uint64_t)min64(index, (1 << FAULT_INDEX_BITS) - 1) << FAULT_KIND_BITS |
                            (uint64_t)max64(-limit, min64(value, limit - 1)) << FAULT_VALUE_SHIFT;
#ifdef __CUDACC__
    if (*(volatile uint64_t *)word == 0)
        *(volatile uint64_t *)word = record;
#else
    uint64_t none = 0;
    __atomic_compare_exchange_n(word, &none, record, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED);
#endif
}
