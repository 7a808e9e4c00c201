/* Working through the decode queue, on every architecture: decode, and appends of a few rows.
 *
 * Each warp is a pipeline of its own, so while one waits for its next item the others keep memory
 * busy. A team of 1, 2, 4 or 8 warps shares an item. Each member takes an equal share of the keys,
 * and they then merge their results through shared memory. */
#pragma once

#include "common/epilogue.cuh"
#include "decode/mainloop.cuh"
#include "decode/new_keys.cuh"
#include "decode/prefetch.cuh"

namespace decode {

constexpr int kFirstTeamBarrier = 8;

struct Shared {
    Ring rings[kWarps];
    StretchedJob jobs[kWarps];
};

DEVICE int starting_teams(const work_queue &queue) {
    return queue.workers * kWarps >> queue.team_shift;
}

/* How a warp comes to the queue. */
enum class Entry {
    kNone,    /* it has no first item */
    kFound,   /* with its first item */
    kUnfound, /* with a first ticket, whose item it must still find */
    kLate     /* from the prefill queue */
};

/* One warp's view of its team. Callers make a new Team for each step, which is cheap, so that its
 * fields hold no registers during the main loop. */
class Team {
  public:
    DEVICE Team(const run_params &params, const Queues &queues, Shared &shared)
        : params_(params), shared_(shared), queue_(queues.decode), warp_(warp_index() - kFirstWarp),
          size_(1 << queue_.team_shift), member_(warp_ & (size_ - 1)) {}

    /* Takes the team's first ticket. Unless kFinds, it finds the item only if an earlier run has
     * kept it. This may precede wait_for_prior_kernel. */
    template <bool kFinds>
    DEVICE Entry start(const Queues &queues, const FirstItem &first, const FirstKeys &keys) const {
        if (queues.decode_rank < 0 || first_ticket(queues) >= queue_.tickets)
            return Entry::kNone;
        work_item &item = shared_.jobs[warp_].item;
        if (RARELY(!first.recall(item, queues.header.serial))) {
            if constexpr (!kFinds)
                return Entry::kUnfound;
            take(first_ticket(queues));
            keep_first(queues);
        }
        if constexpr (kHasPdl)
            prefetch_item(params_, item, keys, queues.header.serial);
        return Entry::kFound;
    }

    /* Claims the team's next ticket. If the team has `worked` on an item, this first merges the
     * members' results and stores them. */
    DEVICE int next_ticket(bool worked) const {
        const int ticket = claim();
        if (worked)
            merge_and_store(shared_.jobs[warp_].item);
        sync(); /* past here, the results and the item may be overwritten */
        return ticket;
    }

    DEVICE int first_ticket(const Queues &queues) const {
        return (queues.decode_rank * kWarps + warp_) >> queue_.team_shift;
    }

    /* Returns whether there is an item for the ticket. */
    DEVICE bool take(int ticket) const {
        if (ticket >= queue_.tickets)
            return false;
        shared_.jobs[warp_].find(params_, QUEUE_DECODE, queue_.entries, ticket, member_, size_);
        return true;
    }

    DEVICE void keep_first(const Queues &queues) const {
        FirstItem::keep(params_, warp_, shared_.jobs[warp_].item, queues.header.serial);
    }

    DEVICE void work(Carry &carry) const {
        shared_.jobs[warp_].open(params_);
        if constexpr (MAY_HAVE(ATTN_INPUT_NEW_KV))
            write_new_keys(params_, shared_.jobs[warp_]);
#pragma unroll 1
        do
            dispatch_mainloop<Traits::kKvDtype>(params_, shared_.jobs[warp_], shared_.rings[warp_],
                                                carry);
        while (shared_.jobs[warp_].next_stretch());
    }

  private:
    DEVICE Result &result(int member) const {
        return shared_.rings[warp_ - member_ + member].result;
    }

    DEVICE void sync() const {
        barrier_sync(kFirstTeamBarrier + (warp_ >> queue_.team_shift), size_ * kWarp);
    }

    /* The first member claims a ticket for the team. The barrier that shares the ticket also makes
     * every member's Result visible. */
    DEVICE int claim() const {
        if (member_ == 0 && lane_index() == 0)
            result(0).next_ticket =
                claim_ticket(params_, QUEUE_DECODE, queue_.tickets, starting_teams(queue_));
        sync();
        return uniform(result(0).next_ticket);
    }

    /* Finishing a row is a long chain of dependent instructions, so the team takes as many rows at
     * once as it can. Four threads to a row still store whole sectors. */
    DEVICE void merge_and_store(const work_item &item) const {
        const int row_shift = max(5 + queue_.team_shift - (32 - __clz(item.rows - 1)), 2);
        const int thread = member_ * kWarp + lane_after_loop();
#pragma unroll 1
        for (int row = thread >> row_shift; row < item.rows; row += size_ * kWarp >> row_shift)
            merge_row(item, row, 4 * (thread & ((1 << row_shift) - 1)), 4 << row_shift);
    }

    /* Merges a row over the members' results, in key order, and stores it. The thread takes four
     * channels from `first` on, and so every `step` channels. */
    DEVICE void merge_row(const work_item &item, int row, int first, int step) const {
        softmax_state states[kWarps];
        softmax_state total = {-INFINITY, 0.0F};
#pragma unroll
        for (int member = 0; member < kWarps; member++) {
            states[member] = result(member & (size_ - 1)).states[row];
            total.max = fmaxf(total.max, states[member].max);
        }
        float shifts[kWarps];
#pragma unroll
        for (int member = 0; member < kWarps; member++) {
            shifts[member] = state_shift(states[member], total.max);
            if (member < size_)
                total.sum += states[member].sum * shifts[member];
        }
        const row_target target =
            finish_row(&params_, &item, work_row_of(&params_.shape, &item, row), total, first == 0);
#pragma unroll 1
        for (int channel = first; channel < value_dim(&params_.cache); channel += step) {
            float4 sums = {};
#pragma unroll
            for (int member = 0; member < kWarps; member++) {
                if (member < size_) {
                    const float4 share =
                        *reinterpret_cast<float4 *>(&result(member).out[row][channel]);
                    const float shift = shifts[member];
                    sums = {sums.x + share.x * shift, sums.y + share.y * shift,
                            sums.z + share.z * shift, sums.w + share.w * shift};
                }
            }
            store_four(target, channel, sums);
        }
    }

    const run_params &params_;
    Shared &shared_;
    const work_queue queue_;
    const int warp_;
    const int size_;
    const int member_;
};

template <bool kFinds = true>
DEVICE Entry start(const run_params &params, const Queues &queues, Shared &shared,
                   const FirstItem &first, const FirstKeys &keys) {
    return Team(params, queues, shared).start<kFinds>(queues, first, keys);
}

struct Stays {
    DEVICE bool operator()() const {
        return false;
    }
};

/* Works until the decode queue is empty. If may_leave() then, the warp ends there, since the rest
 * of a large kernel lies far off. */
template <class MayLeave = Stays>
DEVICE void run(const run_params &params, const Queues &queues, Shared &shared, Carry &carry,
                Entry entry, MayLeave may_leave = {}) {
    const auto team = [&] { return Team(params, queues, shared); };
    if (entry == Entry::kLate) {
        const Team late = team();
        if (!late.take(late.next_ticket(false)))
            return;
    }
#pragma unroll 1
    for (bool is_found = entry != Entry::kUnfound;; is_found = true) {
        if (is_found)
            team().work(carry);
        const Team now = team();
        const int ticket = is_found ? now.next_ticket(true) : now.first_ticket(queues);
        if (ticket >= queues.decode.tickets && may_leave())
            end_thread();
        if (!now.take(ticket))
            return;
        if (!is_found)
            now.keep_first(queues);
    }
}

} // namespace decode
