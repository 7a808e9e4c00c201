/* The schedule's first steps, which check a batch and copy it into the work list. */
#pragma once

#include "contract/lengths.h"
#include "contract/prefixes.h"
#include "schedule/block.cuh"
#include "schedule/steps.cuh"

/* A request or prefix group before it is split and sorted, with its load. One that is not work for
 * this round has a q_len of 0. */
struct Candidate {
    work_entry entry;
    request_load load;
};

template <class Blocks>
class Batch {
  public:
    /* Runs the steps that read the batch. A void batch is left with no requests. */
    DEVICE Batch(const schedule_params &params, const Blocks &blocks)
        : params_(params), blocks_(blocks) {
        const Tally &tally = blocks.tally;
        work_entry own = {};
        if constexpr (!Blocks::kAlone)
            blocks.run(STEP_MEASURE_KEYS, &Tally::keys, [&] { measure_keys(); });
        blocks.run(STEP_READ_LENGTHS, &Tally::read, [&] { own = read_lengths(); });
        is_void_ = tally.read.refusals || !batch_holds_tokens(&params, tally.read.tokens);
        count_ = is_void_ ? 0 : tally.read.requests;
        if (MAY_HAVE(FEATURES_BY_TOKEN) && params.list.tokens && count_ > 0) {
            blocks.run(STEP_READ_TOKENS, &Tally::groups, [&] { read_tokens(); });
            groups_ = tally.groups;
            if (Blocks::kAlone && threadIdx.x < count_ + groups_)
                own = entry_unscheduled(&params.list, count_, groups_, threadIdx.x);
        }
        own_ = candidate_of(count_ ? own : work_entry{});
    }

    DEVICE bool is_void() const {
        return is_void_;
    }

    DEVICE int count() const {
        return count_;
    }

    DEVICE int groups() const {
        return groups_;
    }

    /* Calls visit(index, entry, load) for each of this thread's candidates that is work. With
     * OneBlock, a thread's first candidate stays in registers, so a usual batch is read only
     * once. */
    template <class Visit>
    DEVICE void for_each(Visit visit) const {
        const Slice slice = Blocks::slice(count_ + groups_);
        int index = slice.begin + threadIdx.x - (Blocks::kAlone ? 0 : blockDim.x);
        for (Candidate candidate = Blocks::kAlone ? own_ : Candidate{};;) {
            if (candidate.entry.lengths.q_len > 0)
                visit(index, candidate.entry, candidate.load);
            index += blockDim.x;
            if (!RARELY(index < slice.end))
                break;
            candidate = candidate_of(entry_unscheduled(&params_.list, count_, groups_, index));
        }
    }

  private:
    DEVICE Candidate candidate_of(work_entry entry) const {
        entry.lengths.q_len = entry_has_work(&params_, &entry) ? entry.lengths.q_len : 0;
        if (entry.lengths.q_len == 0)
            return {entry, {}};
        const int tokens = fits_brief_loop() ? MANY_TOKENS : blocks_.tally.read.tokens;
        return {entry, load_of(&params_.shape, &entry, tokens)};
    }

    DEVICE bool counts_brief_tiles() const {
        return Blocks::kAlone && params_.shape.brief_slowdown > 0.0F;
    }

    /* Whether the batch can be one wave of tiles. Those are faster than decode items would be. */
    DEVICE bool fits_brief_loop() const {
        const work_shape &shape = params_.shape;
        return counts_brief_tiles() &&
               blocks_.tally.read.brief_tiles <= divide(shape.workers, shape.by_kv_heads);
    }

    /* Sums the KV lengths of this block's requests, so that in the next launch each block knows
     * where its first request starts in a ragged cache. */
    DEVICE void measure_keys() const {
        const Slice slice = Blocks::slice(max(batch_requests(&params_), 0));
        int64_t keys[1] = {0};
        for (int request = slice.begin + threadIdx.x; request < slice.end; request += blockDim.x)
            keys[0] += keys_passed(batch_request(&params_, request));
        block_sum(keys, &blocks_.tally.keys);
    }

    /* Checks the lengths and copies them into the list. Returns this thread's first request. */
    DEVICE work_entry read_lengths() const {
        LengthsRead &read = blocks_.tally.read;
        const int count = batch_requests(&params_);
        const Slice slice = Blocks::slice(max(count, 0));
        if (RARELY(count < 0))
            atomicOr(&read.refusals, 1);
        work_entry own = {};
        int64_t keys_before[1] = {0};
        if constexpr (!Blocks::kAlone)
            keys_before[0] = blocks_.earlier.keys;
        for (int first = slice.begin; first < slice.end; first += blockDim.x) {
            const int request = first + threadIdx.x;
            work_request lengths =
                request < slice.end ? batch_request(&params_, request) : work_request{};
            if (params_.page_size == 0) {
                int64_t start[1] = {keys_passed(lengths)};
                block_scan(start, keys_before);
                lengths.kv_start = static_cast<int32_t>(min64(start[0], INT32_MAX));
            }
            if (request >= slice.end)
                continue;
            params_.list.requests[request] = lengths;
            if (request == count - 1) {
                read.requests = count;
                read.tokens = lengths.q_start + lengths.q_len;
            }
            if (RARELY(lengths.q_len < 0))
                atomicOr(&read.refusals, 1);
            if (counts_brief_tiles())
                atomicAdd(&read.brief_tiles, brief_tiles_of(&params_.shape, lengths.q_len));
            if (first == slice.begin)
                own = {lengths, request};
        }
        __syncthreads();
        return own;
    }

    DEVICE void read_tokens() const {
        const Slice slice = Blocks::slice(blocks_.tally.read.tokens);
        for (int token = slice.begin + threadIdx.x; token < slice.end; token += blockDim.x)
            params_.list.tokens[token] = batch_token(&params_, count_, token);
        if (blockIdx.x == 0 && params_.prefixes[0].count && read_prefixes() && threadIdx.x == 0)
            blocks_.tally.groups = params_.prefixes[0].count;
        __syncthreads();
    }

    /* Copies the prefix groups into the list. Returns whether to use them: all are valid, some save
     * work, and their partial rows fit in scratch. */
    DEVICE bool read_prefixes() const {
        __shared__ uint32_t rows; /* the partial rows that the groups need */
        const auto holds_for_all = [&](auto step) {
            bool good = true;
            for (int group = threadIdx.x; group < params_.prefixes[0].count; group += blockDim.x)
                good &= step(group);
            return __syncthreads_and(good);
        };
        const auto fits = [&](int group) {
            const uint32_t own = prefix_partial_rows(&params_, group);
            return atomicAdd(&rows, own) + own <= params_.shape.reserved_rows;
        };
        if (threadIdx.x == 0)
            rows = 0;
        return holds_for_all([&](int group) { return prefix_read(&params_, count_, group); }) &&
               holds_for_all([&](int group) { return prefix_nest(&params_, group); }) &&
               holds_for_all(fits) && rows > 0;
    }

    const schedule_params &params_;
    const Blocks &blocks_;
    bool is_void_;
    int count_;
    int groups_ = 0;
    Candidate own_;
};
