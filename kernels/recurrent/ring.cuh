/* The ring of stages between a block's producers and consumers. It runs on from item to item.
 *
 * A stage is "empty" at a named barrier, which its producer shares with all the consumers. It is
 * "full" at a second one, or in the wgmma kernels at an mbarrier: their stages are too many for two
 * named barriers each, and their warpgroups should not wait for each other. */
#pragma once

#include "recurrent/partners.cuh"

template <class Kind>
struct chunk_ring {
    static constexpr int kStageBytes =
        Kind::kByChannel ? CHUNK_CHANNEL_STAGE_BYTES : CHUNK_STAGE_BYTES;

    int32_t consumers; /* warps */
    int32_t stages;
    bool has_partner;
    uint32_t memory = uniform(memory_address()); /* or ptxas would work it out for each chunk */
    int32_t current = 0;
    uint32_t lap_parity = 0;

    static DEVICE uint32_t memory_address() {
        extern __shared__ __align__(1024) uint4 ring_memory[];
        return shared_address(ring_memory);
    }

    /* By the whole block, before any other use of the wgmma kernels' ring. */
    static DEVICE void prepare(int32_t most_stages) {
        if (threadIdx.x == 0) {
#pragma unroll 1
            for (int32_t i = 0; i < most_stages; i++) {
                chunk_stage &each = shared_at<chunk_stage>(memory_address() + i * kStageBytes);
                each.full.init(1);
                if constexpr (Kind::kMayHavePartner) {
                    each.products_sent.init(1);
                    each.partner_empty.init(1);
                }
            }
            if constexpr (Kind::kMayHavePartner)
                fence_barrier_init();
        }
        if constexpr (Kind::kMayHavePartner)
            cluster_sync();
        else
            __syncthreads();
    }

    DEVICE stage_partner partner() const {
        return {stage(), lap_parity};
    }

    DEVICE chunk_stage &stage() const {
        return shared_at<chunk_stage>(memory + current * kStageBytes);
    }

    /* ---- A producer's side ---- */

    DEVICE void publish() const {
        __syncwarp();
        if constexpr (Kind::kWgmma) {
            fence_async_proxy();
            if (Kind::kMayHavePartner && has_partner)
                stage().full.arrive_expecting(stage_partner::kSlabBytes);
            else
                stage().full.arrive();
        } else {
            barrier_arrive(1 + CHUNK_MOST_STAGES + current, threads());
        }
    }

    /* Calls drain() once this block's consumers are done with the stage. */
    template <class Drain>
    DEVICE void wait_empty(Drain drain) {
        __syncwarp();
        barrier_sync(1 + current, threads());
        if constexpr (Kind::kMayHavePartner)
            if (has_partner)
                partner().say_empty();
        drain();
        if constexpr (Kind::kMayHavePartner)
            if (has_partner)
                partner().wait_empty();
        lap_parity ^= 1;
    }

    /* ---- A consumer's ---- */

    DEVICE void wait_full() const {
        if constexpr (Kind::kWgmma)
            stage().full.wait(lap_parity);
        else
            barrier_sync(1 + CHUNK_MOST_STAGES + current, threads());
    }

    DEVICE void release() const {
        barrier_arrive(1 + current, threads());
    }

    DEVICE chunk_ring next() const {
        const bool wraps = current + 1 == stages;
        return {consumers,         stages, has_partner, memory, wraps ? 0 : current + 1,
                lap_parity ^ wraps};
    }

  private:
    DEVICE int threads() const {
        return (consumers + 1) * kWarp;
    }
};
