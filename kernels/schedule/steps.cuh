/* Running the schedule's steps, in one block or in several. */
#pragma once

#include <type_traits>

#include "common/warp.cuh"
#include "contract/balance.h"
#include "contract/entries.h"
#include "contract/schedule_steps.h"

struct LengthsRead {
    int32_t requests;
    int32_t tokens;
    int32_t refusals;    /* not 0 if any request or count voids the batch */
    int32_t brief_tiles; /* the sum of brief_tiles_of, if the kernel has a brief loop */
};

/* Maxima over the entries that have splits to combine. */
struct Peaks {
    int32_t combine_loads; /* rounds of loads to combine a decode item: see queue_shape */
    int32_t splits;
};

/* The totals that the steps compute, one field for each step in the steps' order. Each block
 * tallies its own slice of the batch, and the operators below add up the tallies of two blocks. */
struct Tally {
    int64_t keys;
    LengthsRead read;
    int32_t groups; /* the number of rows of batch.prefixes, or 0 if none is used */
    queue_load loads[QUEUE_KINDS];
    /* A trial for each way to split, and a last one for the requests that all ways treat alike. The
     * others leave those requests out. */
    split_trial trials[QUEUE_KINDS][SPLIT_WAYS + 1];
    int32_t classes[QUEUE_KINDS][LENGTH_CLASSES];
    Peaks peaks;
    entry_extent extents[QUEUE_KINDS];
};

static_assert(sizeof(Tally) <= TALLY_BYTES);

DEVICE LengthsRead operator+(LengthsRead a, LengthsRead b) {
    return {a.requests + b.requests, a.tokens + b.tokens, a.refusals + b.refusals,
            a.brief_tiles + b.brief_tiles};
}

DEVICE queue_load operator+(queue_load a, queue_load b) {
    return {a.items + b.items, a.keys + b.keys, a.read_keys + b.read_keys};
}

DEVICE split_trial operator+(split_trial a, split_trial b) {
    return {a.extra_items + b.extra_items, a.partial_rows + b.partial_rows,
            max(a.longest, b.longest)};
}

DEVICE Peaks operator+(Peaks a, Peaks b) {
    return {max(a.combine_loads, b.combine_loads), max(a.splits, b.splits)};
}

DEVICE entry_extent operator+(entry_extent a, entry_extent b) {
    return {a.tickets + b.tickets, a.partial_rows + b.partial_rows, a.merges + b.merges};
}

/* A block's share [begin, end) of the requests, tokens or entries. */
struct Slice {
    int begin;
    int end;
};

/* One block runs every step in one launch. Its tally is in shared memory, and starts as zeros. */
struct OneBlock {
    static constexpr bool kAlone = true;
    Tally &tally;

    static DEVICE Slice slice(int count) {
        return {0, count};
    }

    static DEVICE bool is_last() {
        return true;
    }

    static DEVICE void begin(work_header *) {}

    template <class Field, class Step>
    DEVICE void run(schedule_step, Field Tally::*, Step step) const {
        step();
    }
};

/* SCHEDULE_BLOCKS blocks run one step in each launch. */
struct ManyBlocks {
    static constexpr bool kAlone = false;
    Tally &tally;
    Tally &earlier;  /* the sum of the tallies of the blocks before this one */
    Tally *by_block; /* every block's tally, in global memory */
    schedule_step current;

    static DEVICE Slice slice(int count) {
        const int each = ceil_div(count, SCHEDULE_BLOCKS);
        const int begin = blockIdx.x * each;
        return {begin, min(begin + each, count)};
    }

    DEVICE bool is_last() const {
        return current == SCHEDULE_STEPS - 1;
    }

    /* Releases the next step's launch at once, which is safe because that waits before it reads.
     * The first step marks the list as unscheduled, so that if a later launch fails, a run finds no
     * list rather than half of one. */
    DEVICE void begin(work_header *header) const {
        if (threadIdx.x != 0 || is_last())
            return;
        if (current == 0 && blockIdx.x == 0) {
            header->state = LIST_UNSCHEDULED;
            __threadfence();
        }
        release_next_kernel();
    }

    /* In the launch for step `which`, runs the step and stores this block's `field` of the tally.
     * In later launches, loads that field's sum over the blocks instead. The sum is in block order,
     * so that its bits never vary. */
    template <class Field, class Step>
    DEVICE void run(schedule_step which, Field Tally::*field, Step step) const {
        using Element = std::remove_all_extents_t<Field>;
        const bool has_element = threadIdx.x * sizeof(Element) < sizeof(Field);
        const auto element = [&](Tally &of) -> Element & {
            return reinterpret_cast<Element *>(&(of.*field))[threadIdx.x];
        };
        if (which == current) {
            step();
            __syncthreads();
            if (has_element)
                element(by_block[blockIdx.x]) = element(tally);
        } else if (which < current && has_element) {
            Element before = {};
            Element sum = {};
#pragma unroll
            for (int block = 0; block < SCHEDULE_BLOCKS; block++) {
                before = block == blockIdx.x ? sum : before;
                sum = sum + element(by_block[block]);
            }
            element(earlier) = before;
            element(tally) = sum;
        }
        __syncthreads();
    }
};
