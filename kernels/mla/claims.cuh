/* Claiming items in an MLA kernel, which treats both queues alike: a whole thread block takes each
 * item. */
#pragma once

#include "common/first_item.cuh"
#include "common/job.cuh"

namespace mla {

static_assert(Traits::kDecodeWarps == 1 && Traits::kDecodeRows == Traits::kTileRows &&
                  Traits::kDecodeKeys == Traits::kTileKeys,
              "the queues are alike");

/* A thread block's progress through the queues: first the one that it starts on, then the other. */
class Claims {
  public:
    DEVICE explicit Claims(const Queues &queues) : queues_(queues) {}

    /* Comes before the first `next`, with the same job, and may save it the search for its item. */
    DEVICE void recall(const FirstItem &first, Job &job) {
        recalled_ = first.recall(job.item, queues_.header.serial);
    }

    /* Claims the next item and calls job.find, or returns false if both queues are empty. A whole
     * warp calls this. The first call may return without having called wait_for_prior_kernel. */
    DEVICE bool next(const run_params &params, Job &job) {
#pragma unroll 1
        for (; emptied_ < QUEUE_KINDS; emptied_++) {
            const queue_kind kind = decodes() ? QUEUE_DECODE : QUEUE_PREFILL;
            const work_queue &queue = decodes() ? queues_.decode : queues_.prefill;
            int ticket = decodes() ? queues_.decode_rank : queues_.prefill_rank;
            const bool is_dealt = !started_ && ticket >= 0;
            if (!is_dealt) {
                wait_for_prior_kernel();
                if (lane_index() == 0)
                    ticket = claim_ticket(params, kind, queue.tickets, queue.workers);
            }
            started_ = true;
            ticket = uniform(ticket);
            if (ticket < queue.tickets) {
                if (is_dealt && recalled_)
                    return true;
                job.find(params, kind, queue.entries, ticket);
                if (is_dealt)
                    FirstItem(params, 0).keep(job.item, queues_.header.serial);
                return true;
            }
        }
        return false;
    }

    /* Whether the last job came from the decode queue. */
    DEVICE bool decodes() const {
        return (queues_.decode_rank >= 0) == (emptied_ == 0);
    }

  private:
    const Queues &queues_;
    int emptied_ = 0; /* the number of queues found empty */
    bool started_ = false;
    bool recalled_ = false;
};

} // namespace mla
