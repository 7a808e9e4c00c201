/* A ring of buffers in shared memory that producer warps fill and consumer warps release. Each
 * stage has a `full` and an `empty` mbarrier. */
#pragma once

#include "ptx/mbarrier.cuh"

/* A position in a ring of kStages buffers: the stage and the mbarrier phase, in one register. */
template <int kStages>
struct Cursor {
    uint32_t word = 0; /* the stage in bits 0 to 2, and in bit 3 the phase, which flips each lap */

    DEVICE uint32_t stage() const {
        return word % 8;
    }

    DEVICE uint32_t parity() const {
        return word / 8;
    }

    DEVICE Cursor next() const {
        return {stage() + 1 < kStages ? word + 1 : ~word & 8};
    }

    DEVICE Cursor previous() const {
        return {stage() > 0 ? word - 1 : (~word & 8) + kStages - 1};
    }
};

template <int kStages>
struct Pipe {
    Barrier full[kStages];
    Barrier empty[kStages];

    DEVICE void init(int producer_warps, int consumer_warps) {
        for (int stage = 0; stage < kStages; stage++) {
            full[stage].init(producer_warps);
            empty[stage].init(consumer_warps);
        }
    }

    /* On the first lap this returns at once: a new mbarrier counts its previous phase as
     * complete. */
    DEVICE void wait_empty(Cursor<kStages> at) {
        empty[at.stage()].wait(at.parity() ^ 1);
    }

    DEVICE void wait_full(Cursor<kStages> at) {
        full[at.stage()].wait(at.parity());
    }

    /* Frees a buffer that only wgmma has read. Lanes that have read a buffer themselves must each
     * arrive on `empty` instead. */
    DEVICE void release(Cursor<kStages> at) {
        empty[at.stage()].arrive_for_warp();
    }
};
