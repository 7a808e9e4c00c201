/* A consumer warpgroup: 64 rows of each tile, on wgmma.
 *
 * Each step issues QK for a block together with PV for the block before, and does its softmax while
 * PV runs. The two warpgroups take turns to issue, so one's softmax also falls behind the other's
 * products. The chain runs on from job to job: a job's first QK goes out with the last PV of the
 * job before, so the tensor cores stay busy through the epilogue. */
#pragma once

#include "common/epilogue.cuh"
#include "sm90/pipeline.cuh"
#include "sm90/wgmma.cuh"

namespace tiles {

constexpr int kFirstTurnBarrier = 2;

class Consumer {
  public:
    DEVICE Consumer(const run_params &params, Buffers &buffers, Signals &signals, int warp)
        : params_(params), buffers_(buffers), signals_(signals), group_(warp / 4),
          first_row_(16 * warp) {
        /* PV never reads these zeros, but ptxas would keep undefined registers from the start. */
#pragma unroll
        for (int i = 0; i < kDim / 2; i++)
            values_[i] = 0.0F;
    }

    DEVICE void run() {
        if (group_ == kConsumers - 1)
            pass_turn();
        while (uniform(signals_.job(jobs_).blocks)) {
            first_step();
            inner_steps();
            last_step();
            jobs_++;
        }
        if (group_ == 0)
            await_turn(); /* the last one passed */
    }

  private:
    DEVICE void await_turn() {
        barrier_sync(kFirstTurnBarrier + group_, 2 * kGroupThreads);
    }

    DEVICE void pass_turn() {
        barrier_arrive(kFirstTurnBarrier + (group_ + 1) % kConsumers, 2 * kGroupThreads);
    }

    DEVICE const Job &job(uint32_t count) const {
        return signals_.jobs[count % kJobs];
    }

    DEVICE void open_job() {
        blocks_left_ = uniform(job(jobs_).blocks);
        softmax_ = {};
        signals_.queries.full[0].wait(jobs_ % 2);
        if constexpr (kQueriesInRegisters) {
#pragma unroll
            for (int step = 0; step < kDim / 16; step++)
                load_operand<QueryTile>(queries_[step], shared_address(buffers_.queries),
                                        first_row_, step);
        }
    }

    template <int kStep = 0>
    DEVICE void multiply_keys(Descriptor keys) {
        constexpr auto at = [](int slab_bytes) { return kStep / 4 * slab_bytes + kStep % 4 * 32; };
#if VARIANT_HEAD_DIM <= 128
        wgmma_scores<(kStep > 0)>(scores_, queries_[kStep], keys.at(at(KvTile::kSlabBytes)));
#else
        const Descriptor queries = Descriptor::of(
            shared_address(buffers_.queries) + group_ * 64 * QueryTile::kLineBytes, 0);
        wgmma_scores<(kStep > 0)>(scores_, queries.at(at(QueryTile::kSlabBytes)),
                                  keys.at(at(KvTile::kSlabBytes)));
#endif
        if constexpr (kStep + 1 < kDim / 16)
            multiply_keys<kStep + 1>(keys);
    }

    DEVICE void issue_scores(Cursor<kStages> at) {
        wgmma_fence();
        multiply_keys(Descriptor::of(shared_address(buffers_.keys[at.stage()]), 0));
        wgmma_commit();
    }

    DEVICE void issue_values() {
        const Descriptor values =
            Descriptor::of(shared_address(buffers_.values[at_.stage()]), KvTile::kSlabBytes);
        signals_.values.wait_full(at_);
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < kKeys / 16; step++)
            wgmma_values(values_, weights_[step], values.at(16 * step * KvTile::kLineBytes),
                         step > 0 || !weights_open_job_);
        wgmma_commit();
    }

    /* Issues QK, and PV if kWithValues, and waits for QK. */
    template <bool kWithValues>
    DEVICE void multiply() {
        const Cursor<kStages> keys = kWithValues ? at_.next() : at_;
        signals_.keys.wait_full(keys);
        if constexpr (kWithValues) {
            pin(values_);
            pin(weights_);
        }
        await_turn();
        issue_scores(keys);
        if constexpr (kWithValues)
            issue_values();
        pass_turn();
        wgmma_wait<kWithValues>();
        pin(scores_);
        signals_.keys.release(keys);
    }

    DEVICE void await_values() {
        wgmma_wait<0>();
        pin(values_);
        pin(weights_);
        signals_.values.release(at_);
        at_ = at_.next();
    }

    /* The softmax of the block whose QK has just ended. */
    DEVICE Rescale weigh(bool opens_job) {
        if (!kQueriesInRegisters && blocks_left_ == 1)
            release_queries();
        blocks_left_--;
        const float scale = job(jobs_).prepare(scores_, params_, first_row_,
                                               job(jobs_).first_key + blocks_left_ * kKeys);
        weights_open_job_ = opens_job;
        return softmax_.step(scores_, scale);
    }

    /* The next job's softmax begins before this one's values are complete. */
    DEVICE void park_states() {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const softmax_state state = softmax_.row_state(half);
            if (lane_column() == 0)
                signals_.parked[first_row_ + lane_row(half)] = state;
        }
        __syncwarp();
    }

    DEVICE void release_queries() {
        signals_.queries.empty[0].arrive();
    }

    /* Puts this warp's rows where its queries were. */
    DEVICE void stage_rows(const work_item &item) {
        float factors[2];
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const int row = first_row_ + lane_row(half);
            factors[half] = finish_row(&params_, &item,
                                       work_row_of(&params_.shape, &item, min(row, item.rows - 1)),
                                       signals_.parked[row], row < item.rows && lane_column() == 0)
                                .factor;
        }
        __syncwarp();
#pragma unroll
        for (int step = 0; step < kDim / 16; step++) {
            uint32_t pairs[4];
#pragma unroll
            for (int i = 0; i < 4; i++)
                pairs[i] = pack_pair(values_[8 * step + 2 * i] * factors[i % 2],
                                     values_[8 * step + 2 * i + 1] * factors[i % 2]);
            store_operand<QueryTile>(pairs, shared_address(buffers_.queries), first_row_, step);
        }
        fence_async_proxy();
        __syncwarp();
    }

    /* The next job's queries have left their buffer, so this one's output may take it. */
    DEVICE void close_job(uint32_t count) {
        if (kQueriesInRegisters && uniform(job(count).staged))
            stage_rows(job(count).item);
        else
            store_rows(values_, params_, job(count).item, first_row_,
                       [&](int half) { return signals_.parked[first_row_ + lane_row(half)]; });
        if (kQueriesInRegisters)
            release_queries();
    }

    DEVICE void first_step() {
        open_job();
        multiply<false>();
        if (kQueriesInRegisters)
            release_queries();
        weigh(true);
        pack_weights(weights_, scores_);
    }

    /* Queries in shared memory cannot load until the last QK is done, so there the next job would
     * only hold up this one's end, and the chain stops. */
    DEVICE void inner_steps() {
#pragma unroll 1
        for (;;) {
            const bool joins = blocks_left_ == 0;
            if (RARELY(joins)) {
                park_states();
                if (!kQueriesInRegisters || !uniform(signals_.job(jobs_ + 1).blocks))
                    return;
                jobs_++;
                open_job();
            }
            multiply<true>();
            const Rescale rescale = weigh(joins);
            await_values();
            pack_weights(weights_, scores_);
            if (RARELY(joins))
                close_job(jobs_ - 1);
            else
                rescale.apply(values_);
        }
    }

    DEVICE void last_step() {
        pin(values_);
        pin(weights_);
        issue_values();
        await_values();
        if (kQueriesInRegisters)
            signals_.queries.full[0].wait((jobs_ + 1) % 2);
        close_job(jobs_);
    }

    const run_params &params_;
    Buffers &buffers_;
    Signals &signals_;
    const int group_;
    const int first_row_; /* of this warp */
    uint32_t jobs_ = 0;
    int blocks_left_;
    bool weights_open_job_; /* so their PV overwrites the values */
    Cursor<kStages> at_;    /* the first block whose PV is not done */
    Softmax softmax_;
    uint32_t queries_[kQueriesInRegisters ? kDim / 16 : 1][4];
    float scores_[kKeys / 2];
    uint32_t weights_[kKeys / 16][4];
    float values_[kDim / 2];
};

} // namespace tiles
