/* Ending a run in its attention kernel, which saves the host the launch of the combine kernel. The
 * blocks take the remaining rows and reset the counters, with the same code and the same bits.
 *
 * Splits can be combined only once every block has stored its own. But under an SM budget or in a
 * green context, some blocks may not start until others have left. So a block that has finished
 * stays to combine only if it sees that all have started, and then waits for none but blocks that
 * are running. The last block to start always sees that. Those that stay share the rows. */
#pragma once

#include "common/remaining_rows.cuh"
#include "common/tickets.cuh"
#include "common/traits.cuh"

/* It lies in shared memory that the block's work has left. */
struct RunEndShared {
    RemainingRows::Sums<4> sums;
    uint32_t rank;   /* of this block, among those that stay */
    uint32_t blocks; /* that stay, or 0 if this one does not */
};

/* The block's last kWarps warps call `begin` before they work, and `end` afterwards. They must be
 * the last to claim a ticket or store a split. */
template <int kWarps>
class RunEnd {
  public:
    static DEVICE void begin(const run_params &params, const Queues &queues) {
        const bool counts = params.ends_run & has_merges(queues) & is_leader();
        if (counts)
            wait_for_prior_kernel();
        add_relaxed_if(counts, &params.list.header->counters.started, 1);
        __syncwarp();
    }

    /* `barrier` and the next are named barriers for those warps. */
    static DEVICE void end(const run_params &params, const Queues &queues, RunEndShared &shared,
                           int barrier) {
        if (!params.ends_run)
            return;
        wait_for_prior_kernel();
        work_counters &counters = params.list.header->counters;
        const bool merges = has_merges(queues);
        if (merges || claims_tickets(params, queues))
            barrier_sync(barrier, kWarps * kWarp);
        const int warp = warp_index() - (Traits::kThreads / kWarp - RemainingRows::kWarps);
        if (warp < 0)
            return;
        const RemainingRows rows(params.results, queues.header, warp);
        if (merges) {
            if (is_leader())
                finish(counters, shared);
            __syncwarp();
            barrier_sync(barrier + 1, COMBINE_THREADS);
            if (shared.blocks > 0)
                rows.combine<4>(params.list.merges, queues.header.merges, shared.rank,
                                shared.blocks, shared.sums, barrier + 1);
            if (is_leader() && shared.blocks && atomicAdd(&counters.left, 1) == shared.blocks - 1)
                counters = {};
        } else if (is_leader() && claims_tickets(params, queues) &&
                   atomicAdd(&counters.finished, kOneFinished) == gridDim.x - 1) {
            counters = {};
        }
        __syncwarp();
        rows.fill(params.fault);
    }

  private:
    static_assert(kWarps >= RemainingRows::kWarps, "too few warps to combine in the same order");

    /* work_counters.finished holds two counts. */
    static constexpr uint32_t kOneFinished = 1;
    static constexpr uint32_t kOneStays = 1 << 16;

    static DEVICE bool is_leader() {
        return read_thread_id() == Traits::kThreads - kWarp;
    }

    static DEVICE bool has_merges(const Queues &queues) {
        return queues.is_ready & (queues.header.merges > 0);
    }

    static DEVICE bool claims_tickets(const run_params &params, const Queues &queues) {
        const int warps = queues.decode.workers * params.shape.queues[QUEUE_DECODE].warps;
        return queues.decode.tickets > warps >> queues.decode.team_shift ||
               queues.prefill.tickets > queues.prefill.workers;
    }

    /* Publishes this block's splits, and if the block stays, waits for all the others'. */
    static DEVICE void finish(work_counters &counters, RunEndShared &shared) {
        const uint32_t started = load_relaxed(&counters.started);
        fence_release();
        const bool stays = started == gridDim.x;
        const uint32_t own = kOneFinished + (stays ? kOneStays : 0);
        const uint32_t before = add_acquire(&counters.finished, own);
        uint32_t counts = before + own;
        while (stays && counts % kOneStays != gridDim.x)
            counts = load_acquire(&counters.finished);
        shared.rank = before / kOneStays;
        shared.blocks = stays ? counts / kOneStays : 0;
    }
};
