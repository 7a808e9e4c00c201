/* Which requests a run expands, and the two work lists that follow from that. Every block makes the
 * same choice, with a thread for each prefill entry. */
#pragma once

#include "common/tickets.cuh"
#include "contract/expansion.h"
#include "contract/loads.h"
#include "contract/pages.h"
#include "schedule/block.cuh"

/* An expanded request. Key i goes to the slot first_slot + i of the copy. Only the keys that some
 * query sees are expanded: the first `kept`, and those from `gap` keys later on. */
struct Request {
    kv_source source;
    int32_t first_slot;
    int32_t kept;
    int32_t gap;
    int32_t first_token;
    int32_t first_position;
};

struct Chosen {
    Request requests[EXPAND_THREADS];
    /* The keys and the queries of all earlier requests. The last entries are the totals. */
    int32_t keys_before[EXPAND_THREADS + 1];
    int32_t queries_before[EXPAND_THREADS + 1];
    int32_t count;
};

class EntryChoice {
  public:
    /* The whole block calls this, which fills `chosen`. It waits for the prior kernel. */
    DEVICE EntryChoice(const expansion_params &params, const work_header &header, Chosen &chosen)
        : params_(params), header_(header) {
        const bool is_ready = header.state == LIST_READY && header.tokens <= params.tokens;
        entries_ = is_ready ? header.queues[QUEUE_PREFILL].entries : 0;
        const work_entry entry = threadIdx.x < entries_ ? entry_at(threadIdx.x) : work_entry{};
        const work_request &lengths = entry.lengths;
        Request request = {};
        const int32_t keys = threadIdx.x < entries_ ? keys_if_it_pays(entry, request) : 0;
        wait_for_prior_kernel();
        if (keys)
            request.source = kv_source_of(&params.cache, entry.request, lengths.kv_len,
                                          lengths.kv_start, nullptr);

        const int32_t room = params.rows[EXPANDED_K].to.tokens;
        const int32_t slots = request.source.length <= room ? request.source.length : 0;
        int32_t before[1] = {slots}, all[1] = {};
        block_scan(before, all);
        request.first_slot = first_slot_ = before[0];
        is_chosen_ = slots && first_slot_ + slots <= room;

        int32_t places[3] = {is_chosen_, is_chosen_ * keys, is_chosen_ * lengths.q_len};
        int32_t totals[3] = {};
        block_scan(places, totals);
        if (is_chosen_) {
            chosen.requests[places[0]] = request;
            chosen.keys_before[places[0]] = places[1];
            chosen.queries_before[places[0]] = places[2];
        }
        if (threadIdx.x == 0) {
            chosen.count = totals[0];
            chosen.keys_before[totals[0]] = totals[1];
            chosen.queries_before[totals[0]] = totals[2];
        }
        __syncthreads();
    }

    /* One whole block calls this. Both lists have every entry, each with tickets in only one. */
    DEVICE void publish_lists(bool has_failed) const {
        int32_t tickets[EXPANSION_LISTS] = {};
#pragma unroll 1
        for (int32_t first = 0; first < entries_; first += EXPAND_THREADS) {
            const int32_t index = first + threadIdx.x;
            work_entry entry = index < entries_ ? entry_at(index) : work_entry{};
            int32_t own[EXPANSION_LISTS] = {};
            if (first == 0 && is_chosen_ && !has_failed)
                own[LIST_OF_EXPANDED] =
                    ceil_div(entry.lengths.q_len * params_.shape.group, params_.tile_rows) *
                    params_.shape.kv_heads * entry.splits;
            else if (index < entries_)
                own[LIST_OF_REST] = end_ticket(index) - entry.first_ticket;
            block_scan(own, tickets);
            if (index >= entries_)
                continue;
            entry.first_ticket = own[LIST_OF_REST];
            params_.entries[LIST_OF_REST][index] = entry;
            entry.first_ticket = own[LIST_OF_EXPANDED];
            entry.lengths.kv_start = first_slot_;
            params_.entries[LIST_OF_EXPANDED][index] = entry;
        }
        if (threadIdx.x == 0)
            publish_headers(tickets[LIST_OF_EXPANDED], tickets[LIST_OF_REST]);
        __threadfence();
    }

  private:
    DEVICE const work_entry &entry_at(int32_t index) const {
        return params_.list.entries[QUEUE_PREFILL][index];
    }

    DEVICE int32_t end_ticket(int32_t index) const {
        return index + 1 < entries_ ? entry_at(index + 1).first_ticket
                                    : header_.queues[QUEUE_PREFILL].tickets;
    }

    /* The keys to expand, or 0. Queries with ranges or positions of their own may see any key. */
    DEVICE int32_t keys_if_it_pays(const work_entry &entry, Request &request) const {
        const work_shape &shape = params_.shape;
        const work_request &lengths = entry.lengths;
        key_range seen = {entry.first_key, lengths.kv_len};
        if (!params_.list.tokens)
            seen = keys_of_rows(&shape, &lengths, 0, lengths.q_len * shape.group).any;
        request.kept = min(shape.rule.keep_first, seen.begin);
        request.gap = seen.begin - request.kept;
        request.first_token = lengths.q_start;
        request.first_position = lengths.kv_len - lengths.q_len;
        const int32_t keys = seen.end - request.gap;

        const request_load load = load_of(&shape, &entry, header_.tokens);
        const expansion_costs &costs = params_.costs;
        const bool pays = load.keys * costs.saved_key_ns >
                          costs.key_ns * keys * shape.kv_heads + costs.row_ns * load.out_rows;
        return pays && !entry.is_group && !lengths.spoiled ? keys : 0;
    }

    /* Lists that depend on a run's tensors have no serial number, so kernels recall nothing of
     * them. With no tiles left, every worker may start on the decode queue. */
    DEVICE void publish_headers(int32_t expanded, int32_t rest) const {
        work_header header = header_;
        header.claimed[QUEUE_DECODE] = header.claimed[QUEUE_PREFILL] = 0;
        work_queue &decode = header.queues[QUEUE_DECODE], &prefill = header.queues[QUEUE_PREFILL];
        if (expanded) {
            header.serial = LAST_SERIAL;
            prefill.tickets = rest;
        }
        if (expanded && !rest) {
            const int32_t teams = params_.shape.queues[QUEUE_DECODE].warps >> decode.team_shift;
            decode.workers = min(params_.shape.workers, ceil_div(decode.tickets, teams));
            prefill.workers = params_.shape.workers - decode.workers;
        }
        params_.state->headers[LIST_OF_REST] = header;
        decode = {};
        prefill.tickets = expanded;
        prefill.workers = params_.workers;
        params_.state->headers[LIST_OF_EXPANDED] = header;
    }

    const expansion_params &params_;
    const work_header &header_;
    int32_t entries_;
    int32_t first_slot_; /* of this thread's entry */
    bool is_chosen_;
};
