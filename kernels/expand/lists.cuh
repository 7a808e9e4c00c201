/* The work lists that a pass leaves. The last pass writes two, which both have every prefill entry,
 * each with tickets in at most one. An earlier pass lists its heads of the long request. */
#pragma once

#include "expand/choice.cuh"

class ListWriter {
  public:
    DEVICE ListWriter(const expansion_params &params, const work_header &header,
                      const Chosen &chosen, bool has_failed)
        : params_(params), header_(header), chosen_(chosen), has_failed_(has_failed),
          entries_(prefill_entries(params, header)) {}

    /* One whole block calls this. */
    DEVICE void publish() const {
        if (params_.pass < params_.long_passes)
            list_long_request();
        else
            list_all();
        __threadfence();
    }

  private:
    DEVICE const work_entry &entry_at(int32_t index) const {
        return params_.list.entries[QUEUE_PREFILL][index];
    }

    DEVICE int32_t own_tickets(int32_t index) const {
        const int32_t end = index + 1 < entries_ ? entry_at(index + 1).first_ticket
                                                 : header_.queues[QUEUE_PREFILL].tickets;
        return end - entry_at(index).first_ticket;
    }

    DEVICE int32_t expanded_tickets(const work_entry &entry) const {
        return ceil_div(entry.lengths.q_len * params_.shape.group, params_.tile_rows) *
               params_.shape.kv_heads * entry.splits;
    }

    /* The tickets of the entry's earlier heads lie before 0. */
    DEVICE void list_long_request() const {
        const bool is_listed = chosen_.count && !has_failed_;
        if (threadIdx.x == 0)
            write_expanded_header(0, 0);
        __syncthreads();
#pragma unroll 1
        for (int32_t index = threadIdx.x; is_listed && index < entries_; index += EXPAND_THREADS) {
            work_entry entry = entry_at(index);
            if (entry.request != chosen_.long_request)
                continue;
            const int32_t tickets = expanded_tickets(entry) / params_.long_passes;
            entry.first_ticket = -params_.pass * tickets;
            entry.lengths.kv_start = 0;
            params_.entries[LIST_OF_EXPANDED][0] = entry;
            write_expanded_header(1, tickets);
        }
    }

    DEVICE void list_all() const {
        int32_t tickets[EXPANSION_LISTS] = {};
#pragma unroll 1
        for (int32_t first = 0; first < entries_; first += EXPAND_THREADS) {
            const int32_t index = first + threadIdx.x;
            const bool exists = index < entries_;
            work_entry entry = exists ? entry_at(index) : work_entry{};
            const int32_t place = chosen_.last_up_to(chosen_.numbers, entry.request);
            const bool is_chosen =
                exists && !has_failed_ && chosen_.count && chosen_.numbers[place] == entry.request;
            int32_t own[EXPANSION_LISTS] = {};
            if (is_chosen)
                own[LIST_OF_EXPANDED] = expanded_tickets(entry);
            else if (exists && (has_failed_ || entry.request != chosen_.long_request))
                own[LIST_OF_REST] = own_tickets(index);
            block_scan(own, tickets);
            if (!exists)
                continue;
            entry.first_ticket = own[LIST_OF_REST];
            params_.entries[LIST_OF_REST][index] = entry;
            entry.first_ticket = own[LIST_OF_EXPANDED];
            entry.lengths.kv_start = is_chosen ? chosen_.requests[place].first_slot : 0;
            params_.entries[LIST_OF_EXPANDED][index] = entry;
        }
        if (threadIdx.x == 0) {
            write_expanded_header(entries_, tickets[LIST_OF_EXPANDED]);
            write_rest_header(tickets[LIST_OF_REST]);
        }
    }

    /* A list that depends on a run's tensors has no serial number, so kernels recall nothing of it.
     */
    DEVICE void write_expanded_header(int32_t entries, int32_t tickets) const {
        work_header header = header_;
        header.serial = LAST_SERIAL;
        header.is_brief = false;
        header.queues[QUEUE_DECODE] = {};
        header.queues[QUEUE_PREFILL] = {entries, tickets, params_.workers};
        write(LIST_OF_EXPANDED, header);
    }

    /* With no tiles left, every worker may start on the decode queue. */
    DEVICE void write_rest_header(int32_t tickets) const {
        work_header header = header_;
        work_queue &decode = header.queues[QUEUE_DECODE], &prefill = header.queues[QUEUE_PREFILL];
        if (entries_ && tickets != prefill.tickets) {
            header.serial = LAST_SERIAL;
            prefill.tickets = tickets;
        }
        if (entries_ && tickets == 0) {
            const int32_t teams = params_.shape.queues[QUEUE_DECODE].warps >> decode.team_shift;
            decode.workers = min(params_.shape.workers, ceil_div(decode.tickets, teams));
            prefill.workers = params_.shape.workers - decode.workers;
        }
        write(LIST_OF_REST, header);
    }

    DEVICE void write(expansion_list list, work_header header) const {
        header.counters = {};
        params_.state->headers[list] = header;
    }

    const expansion_params &params_;
    const work_header &header_;
    const Chosen &chosen_;
    const bool has_failed_;
    const int32_t entries_;
};
