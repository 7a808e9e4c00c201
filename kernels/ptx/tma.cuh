/* TMA: asynchronous copies of a box of a tensor to or from a SharedTile's slab. One lane issues
 * each. K and V have maps of four axes, and Q and the output of three. */
#pragma once

#include "contract/launch.h"
#include "ptx/global.cuh"
#include "ptx/mbarrier.cuh"

DEVICE void prefetch_map(const tensor_map &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

template <Reuse kReuse>
DEVICE void load_box(uint32_t to, const tensor_map &map, Barrier &full, int channel, int slot,
                     int head, int page) {
    if constexpr (kReuse == Reuse::kNever)
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
                     "l"(&map), "r"(shared_address(&full)), "r"(channel), "r"(slot), "r"(head),
                     "r"(page), "l"(evict_first().word)
                     : "memory");
    else
        asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(to),
                     "l"(&map), "r"(shared_address(&full)), "r"(channel), "r"(slot), "r"(head),
                     "r"(page)
                     : "memory");
}

DEVICE void load_box(uint32_t to, const tensor_map &map, Barrier &full, int channel, int head,
                     int token) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
                 "l"(&map), "r"(shared_address(&full)), "r"(channel), "r"(head), "r"(token)
                 : "memory");
}

/* Brings a box into the L2 cache. */
DEVICE void prefetch_box(const tensor_map &map, int channel, int head, int token) {
    asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
                 "r"(channel), "r"(head), "r"(token));
}

DEVICE void store_box(uint32_t from, const tensor_map &map, int channel, int head, int token) {
    asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint "
                 "[%1, {%2, %3, %4}], [%0], %5;" ::"r"(from),
                 "l"(&map), "r"(channel), "r"(head), "r"(token), "l"(evict_first().word)
                 : "memory");
}

/* Commits this lane's TMA stores, and waits until they have read their shared memory. */
DEVICE void stores_wait() {
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}
