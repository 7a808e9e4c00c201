/* Which requests a pass expands. Every block of every pass makes the same choice. It goes through
 * the requests in their own order, since that of the work list's entries varies from run to run. */
#pragma once

#include "common/tickets.cuh"
#include "contract/expansion.h"
#include "contract/loads.h"
#include "contract/pages.h"
#include "schedule/block.cuh"

/* An expanded request. Key i goes to the slot first_slot + i of the copy. Only the keys that some
 * query sees are expanded: the first `kept`, and those from `gap` keys later on. */
struct Request {
    const int32_t *pages; /* these two are as in kv_source */
    kv_place start;
    int32_t first_slot;
    int32_t kept;
    int32_t gap;
    int32_t first_token;
    int32_t first_position;
};

struct Chosen {
    int32_t count;
    int32_t long_request; /* that the passes before the last take, or -1 */
    int32_t numbers[EXPAND_MOST_REQUESTS];
    Request requests[EXPAND_MOST_REQUESTS];
    /* The keys and the queries of all earlier requests. Entry `count` has the totals. */
    int32_t keys_before[EXPAND_MOST_REQUESTS + 1];
    int32_t queries_before[EXPAND_MOST_REQUESTS + 1];

    /* The last index at which one of these rising lists is at most `value`, or else 0. */
    DEVICE int32_t last_up_to(const int32_t *list, int32_t value) const {
        int32_t index = 0;
#pragma unroll 1
        for (int32_t left = count; left > 1; left -= left / 2)
            index += list[index + left / 2] <= value ? left / 2 : 0;
        return index;
    }
};

DEVICE int32_t prefill_entries(const expansion_params &params, const work_header &header) {
    return list_is_ready(&header, params.tokens) ? header.queues[QUEUE_PREFILL].entries : 0;
}

/* One request, and its times in nanoseconds. Those of tiles are the 16-bit kernel's. */
struct Candidate {
    Request request = {};
    int32_t queries = 0;
    int32_t keys = 0;  /* to expand */
    int32_t slots = 0; /* that it takes in the copy, or 0 if it cannot be expanded */
    int32_t tiles = 0;
    float tiles_ns = 0.0F; /* these three are over the whole device */
    float expanding_ns = 0.0F;
    float decode_ns = 0.0F;
    float longest_ns = 0.0F; /* of one tile, unsplit */

    DEVICE Candidate(const expansion_params &params, const work_header &header, int32_t number) {
        const work_shape &shape = params.shape;
        work_entry entry = {};
        if (number < header.requests)
            entry.lengths = params.list.requests[number];
        if (entry.lengths.q_len == 0)
            return;
        const request_load load = load_of(&shape, &entry, header.tokens);
        if (load.kind == QUEUE_DECODE) {
            decode_ns = load.read_keys * shape.memory_key_ns;
            return;
        }
        /* Only their positions would say which keys lie before all windows, and must not be read.
         */
        if (!params.list.tokens || !(shape.rule.window | shape.rule.chunk))
            find_keys(params, entry.lengths);
        const expansion_costs &costs = params.costs;
        tiles = load.items;
        tiles_ns = (load.keys * costs.tile_key_ns + tiles * costs.tile_ns) / params.workers;
        expanding_ns = costs.key_ns * keys * shape.kv_heads + costs.row_ns * load.out_rows;
        longest_ns = costs.tile_key_ns * load.blocks * shape.queues[QUEUE_PREFILL].block_keys;
    }

    DEVICE bool pays(const expansion_params &params) const {
        return slots && slots <= params.slots &&
               tiles_ns + expanding_ns < tiles_ns * params.costs.slowdown;
    }

    /* Each pass runs in whole waves of tiles. */
    DEVICE bool pays_in_passes(const expansion_params &params) const {
        if (slots <= params.slots || slots > params.slots * params.long_passes)
            return false;
        const float waves = static_cast<float>(tiles) * params.shape.queues[QUEUE_PREFILL].rows /
                            (params.tile_rows * params.long_passes * params.workers);
        return tiles_ns * ceilf(waves) / waves + expanding_ns < tiles_ns * params.costs.slowdown;
    }

  private:
    DEVICE void find_keys(const expansion_params &params, const work_request &lengths) {
        const work_shape &shape = params.shape;
        key_range seen = {0, lengths.kv_len};
        if (!params.list.tokens)
            seen = keys_of_rows(&shape, &lengths, 0, lengths.q_len * shape.group).any;
        request.kept = min(shape.rule.keep_first, seen.begin);
        request.gap = seen.begin - request.kept;
        request.first_token = lengths.q_start;
        request.first_position = lengths.kv_len - lengths.q_len;
        queries = lengths.q_len;
        keys = seen.end - request.gap;
        slots = lengths.spoiled ? 0 : lengths.kv_len;
    }
};

/* Requests that each gain may still lose together: two kernels in turn leave more workers idle than
 * one, and the 16-bit kernel's tiles overlap no decode. The whole block makes one of these. */
class BatchModel {
  public:
    DEVICE BatchModel() {
        if (threadIdx.x < EXPANSION_LISTS)
            longest()[threadIdx.x] = 0;
    }

    /* Each thread adds a request. */
    DEVICE void add(const Candidate &own, bool is_chosen) {
        float parts[kSums] = {is_chosen ? own.tiles_ns : 0.0F, is_chosen ? 0.0F : own.tiles_ns,
                              is_chosen ? own.expanding_ns : 0.0F, own.decode_ns,
                              static_cast<float>(own.tiles)};
        block_scan(parts, sums_);
        if (own.tiles)
            atomicMax(&longest()[is_chosen ? LIST_OF_EXPANDED : LIST_OF_REST],
                      __float_as_int(own.longest_ns));
    }

    DEVICE bool pays(const expansion_params &params, const work_header &header) const {
        __syncthreads();
        const float slowdown = params.costs.slowdown;
        const float all_ns = sums_[LIST_OF_EXPANDED] + sums_[LIST_OF_REST];
        const float tickets = header.queues[QUEUE_PREFILL].tickets;
        const float split_ns =
            tickets > sums_[kTiles] ? all_ns * params.workers / tickets : INFINITY;
        const auto ns = [&](int list, float total) {
            return fmaxf(total, fminf(__int_as_float(longest()[list]), split_ns));
        };
        const float own_ns =
            slowdown * fmaxf(ns(LIST_OF_EXPANDED, all_ns), ns(LIST_OF_REST, all_ns));
        const float rest_ns = slowdown * ns(LIST_OF_REST, sums_[LIST_OF_REST]);
        const float expanded_ns = ns(LIST_OF_EXPANDED, sums_[LIST_OF_EXPANDED]) +
                                  sums_[kExpanding] + kStartNs * (rest_ns > 0 ? 2 : 1);
        const float overlap = params.shape.queues_in_turn ? 0.0F : kOverlap;
        return expanded_ns + rest_ns - overlap * fminf(rest_ns, sums_[kDecode]) <
               kMargin * own_ns - overlap * fminf(own_ns, sums_[kDecode]);
    }

  private:
    enum {
        kExpanding = EXPANSION_LISTS,
        kDecode,
        kTiles,
        kSums
    };
    /* The part of its shorter queue that a mixed batch hides behind the longer. */
    static constexpr float kOverlap = 0.6F;
    static constexpr float kMargin = 0.95F;
    static constexpr float kStartNs = 8000; /* of one more kernel that has work */

    /* The bits of each list's longest_ns. */
    static DEVICE int32_t *longest() {
        __shared__ int32_t bits[EXPANSION_LISTS];
        return bits;
    }

    float sums_[kSums] = {};
};

/* The whole block calls this. It reads only the work list, so it may precede
 * wait_for_prior_kernel. */
DEVICE void choose_requests(const expansion_params &params, const work_header &header,
                            Chosen &chosen) {
    const bool is_last = params.pass == params.long_passes;
    const int32_t requests = prefill_entries(params, header) ? header.requests : 0;
    if (threadIdx.x == 0)
        chosen.long_request = -1;
    BatchModel model;
    int32_t wanted[3] = {}; /* the requests that pay, their slots, and those that pay in passes */
    int32_t taken[3] = {};  /* the chosen requests, their keys and their queries */
    __syncthreads();
#pragma unroll 1
    for (int32_t first = 0; first < requests; first += EXPAND_THREADS) {
        const int32_t number = first + threadIdx.x;
        Candidate own(params, header, number);
        const bool pays = own.pays(params), pays_in_passes = own.pays_in_passes(params);
        int32_t before[3] = {pays, pays * own.slots, pays_in_passes};
        block_scan(before, wanted);
        wanted[1] = min(wanted[1], params.slots);
        const bool is_long = pays_in_passes && before[2] == 0;
        const bool fits =
            pays && before[0] < EXPAND_MOST_REQUESTS && before[1] + own.slots <= params.slots;
        const bool is_chosen = is_last ? fits : is_long;
        int32_t places[3] = {is_chosen, is_chosen * own.keys, is_chosen * own.queries};
        block_scan(places, taken);
        if (is_chosen) {
            own.request.first_slot = is_last ? before[1] : 0;
            chosen.numbers[places[0]] = number;
            chosen.requests[places[0]] = own.request;
            chosen.keys_before[places[0]] = places[1];
            chosen.queries_before[places[0]] = places[2];
        }
        if (is_long) {
            chosen.long_request = number;
            own.tiles_ns = own.longest_ns = 0.0F;
        }
        if (is_last)
            model.add(own, fits);
    }
    const bool pays = !is_last || model.pays(params, header);
    if (threadIdx.x == 0) {
        chosen.count = pays ? taken[0] : 0;
        chosen.keys_before[taken[0]] = taken[1];
        chosen.queries_before[taken[0]] = taken[2];
    }
    __syncthreads();
}

/* The whole block calls this, after the prior kernel. A request that does not fit the cache gets a
 * bad page. */
DEVICE void find_sources(const expansion_params &params, Chosen &chosen) {
#pragma unroll 1
    for (int32_t i = threadIdx.x; i < chosen.count; i += EXPAND_THREADS) {
        const work_request lengths = params.list.requests[chosen.numbers[i]];
        const kv_source source = kv_source_of(&params.cache, chosen.numbers[i], lengths.kv_len,
                                              lengths.kv_start, nullptr);
        chosen.requests[i].pages = source.pages;
        chosen.requests[i].start = {source.length ? source.page : -1, source.first_slot};
    }
}
