/* A job is a work item made ready for a main loop: the item, where its inputs are, and its score
 * scale. Tensor-core kernels keep it in shared memory, since a main loop needs little of it and has
 * no registers for the rest. */
#pragma once

#include "common/carry.cuh"
#include "common/score_policy.cuh"
#include "common/tickets.cuh"

struct Job {
    static constexpr bool kPipelined = false; /* see ScorePolicy */

    work_item item;
    item_inputs inputs;
    key_range unmasked; /* keys that can take the score policy's unmasked path */
    float scale;        /* the factor from q.k to a base-2 exponent */

    /* A whole warp calls `find` and then `open`, and may read the job after each. `find` reads only
     * the work list, so it may precede wait_for_prior_kernel. A member of a team takes share
     * `split` of `splits` of the item's keys. */
    DEVICE void find(const run_params &params, queue_kind kind, int entries, int ticket,
                     int split = 0, int splits = 1) {
        work_item found = find_item(params, kind, entries, ticket);
        if (splits > 1)
            found.keys = keys_of_split(&params.shape.queues[kind], found.keys, split, splits);
        if (lane_index() == 0)
            item = found;
        __syncwarp();
    }

    /* In one thread. */
    DEVICE void find_scale(const run_params &params) {
        scale = score_scale(&params, item.head) * common_query_scale(&params);
    }

    /* `open` reads the caller's tensors, so it must follow wait_for_prior_kernel. */
    DEVICE void open(const run_params &params) {
        if (lane_index() == 0) {
            find_scale(params);
            inputs = item_open(&params, &item);
            ScorePolicy<Job>::begin_job(params, *this);
        }
        __syncwarp();
    }
};

/* A job whose item.keys is one stretch of keys at a time (see carry.cuh). The main loop runs once
 * for each stretch, and so needs no test for the end of one. */
struct StretchedJob : Job {
    int end_key; /* the end of the whole item's keys */
    bool is_first;

    DEVICE void open(const run_params &params) {
        Job::open(params);
        if (lane_index() == 0) {
            end_key = item.keys.end;
            is_first = true;
            item.keys.end = min(end_key, (item.keys.begin & -kLongestBlock) + kStretchKeys);
        }
        __syncwarp();
    }

    /* Moves to the next stretch, and returns whether there was one. A whole warp calls it. */
    DEVICE bool next_stretch() {
        if (!RARELY(item.keys.end < end_key))
            return false;
        __syncwarp();
        if (lane_index() == 0) {
            is_first = false;
            item.keys = {item.keys.end, min(end_key, item.keys.end + kStretchKeys)};
        }
        __syncwarp();
        return true;
    }

    /* Merges the earlier stretches into this one's output and softmax, so that after the last
     * stretch they are the whole item's. */
    template <int kCount>
    DEVICE void merge_stretches(Carry &carry, float (&out)[kCount], Softmax &softmax,
                                int block = 0) const {
        if (RARELY(!is_first || item.keys.end < end_key))
            carry.merge(out, softmax, is_first, block);
    }

  private:
    /* The most keys in a block of any loop that uses this. */
    static constexpr int kLongestBlock = 64;
};
