/* A consumer warpgroup: FlashAttention's main loop for 64 rows of each tile, on wgmma.
 *
 * A step issues QK for one block together with PV for the block before, and runs the new block's
 * softmax while PV is in flight:
 *
 *     S = Q K(j)^T  and  O += P V(j - 1);    P = softmax(policy(S));    O *= rescale
 *
 * The warpgroups issue in ping-pong order, so one's softmax also hides behind the others' products.
 * The pipeline runs on from job to job: a job's first QK goes out with the last PV of the job
 * before, which keeps the tensor cores busy through the epilogue. */
#pragma once

#include <type_traits>

#include "common/carry.cuh"
#include "prefill/wgmma/block_scales.cuh"
#include "prefill/wgmma/consumers.cuh"
#include "ptx/wgmma.cuh"

namespace prefill {

class Consumer {
  public:
    DEVICE Consumer(const run_params &params, Buffers &buffers, Signals &signals, uint32_t warp)
        : params_(params), buffers_(buffers), signals_(signals), group_(warp / 4),
          first_row_(16 * warp) {
        /* The compiler would treat uninitialised registers as live from the kernel's start. */
        clear(out_);
        clear(probs_);
        clear(queries_);
    }

    /* Each turn of this loop is one general step, and then a run of unmasked steps. All kinds of
     * general step share one body, because code that runs once a launch costs more in instruction
     * fetches than a specialised copy would save.
     *
     *   kind of step     between_jobs  has_keys  has_probs  QK is for       PV is for
     *   warm-up          no            no        no         nothing         nothing
     *   fill             yes           yes       no         a first block   nothing
     *   masked block     no            yes       yes        the next block  the block before
     *   next job         yes           yes       yes        a first block   the last job's last
     *   drain            yes           no        yes        nothing         the last job's last
     *   (leave the loop) yes           no        no
     *
     * The warm-up comes once, and brings the body into the instruction cache while the first job
     * loads. With queries in shared memory there is no "next job": each job fills and drains. */
    DEVICE void run(Carry &carry) {
        Turns{group_}.begin();
        bool has_probs = false;
#pragma unroll 1
        for (;;) {
            const bool between_jobs = blocks_left_ == 0;
            bool has_keys = opened_ > 0;
            if (RARELY(between_jobs)) {
                has_keys = open_job(has_probs);
                if (!has_keys && !has_probs)
                    break;
            }
            const bool has_scores = has_keys || !between_jobs;
            Outlook outlook = {};
            issue_qk_and_pv(has_keys, has_probs, !kConvertsKeys, [&] {
                if (has_scores)
                    outlook = look_ahead();
            });
            softmax_state ended = {};
            if (RARELY(between_jobs) && (kQueriesInRegisters || has_keys))
                ended = take_states();
            Rescale rescale = {false};
            if (has_scores)
                rescale = masked_softmax(outlook, between_jobs);
            await_pv(has_probs);
            pack_probs<Traits::kPvType>(probs_, scores_);
            /* A job that drains keeps its softmax until here, so `ended` holds no registers. */
            if (RARELY(between_jobs) && !kQueriesInRegisters)
                ended = has_keys ? softmax_state{} : take_states();
            if (RARELY(between_jobs))
                close_job(ended, has_keys, has_probs);
            else
                rescale.apply(out_);
            if (has_keys)
                follow_value_reference(signals_.values);
            if (has_keys && blocks_left_ % kStretch == 0 &&
                RARELY(uniform(current_job().blocks) > kStretch))
                end_stretch(carry);
            has_probs = has_keys;
            if (blocks_left_ > outlook.stop)
                policy().with_unmasked_rows(
                    [&](auto begin_rows) { unmasked_steps(outlook.stop, begin_rows); });
        }
        Turns::end();
    }

  private:
    /* ---- The steps ---- */

    /* What a general step needs of its job after QK. Finding it is a long chain of dependent
     * instructions, so that runs while the tensor cores work. */
    struct Outlook {
        ColumnMask seen;
        int stop; /* the blocks that are left after the unmasked steps that follow */
    };

    /* Takes the job's next block. The steps after it are unmasked for as long as their blocks are,
     * and lie in the same stretch. */
    DEVICE Outlook look_ahead() {
        const Job &job = current_job();
        blocks_left_--;
        const key_range unmasked = job.unmasked_blocks;
        const int stretch_stop = job.blocks > kStretch ? ((blocks_left_ - 1) & -kStretch) + 1 : 0;
        const int stop =
            blocks_left_ <= unmasked.end ? max(unmasked.begin, stretch_stop) : blocks_left_;
        return {policy().visible<kKeys / 2>(job.key_of_block(blocks_left_)), uniform(stop)};
    }

    /* The steady state. */
    template <class BeginRows>
    DEVICE void unmasked_steps(int stop, BeginRows begin_rows) {
        const Job &job = current_job();
        auto rows = begin_rows();
        const bool fences = !kConvertsKeys && uniform(!job.all_boxes);
        /* With only two consumers and no dequantisers, this test would cost more than it saves. */
        if ((kConsumers > 2 || kDequantises) && RARELY(uniform(64 * group_ >= job.item.rows)))
            idle_steps(stop);
#pragma unroll 1
        for (; blocks_left_ > stop; blocks_left_--) {
            issue_qk_and_pv(true, true, fences,
                            [&] { rows.prepare(job.key_of_block(blocks_left_ - 1)); });
            probs_open_job_ = false;
            const float scale = rows.apply(scores_, job.key_of_block(blocks_left_ - 1));
            const Rescale rescale = softmax_.step(scores_, scale);
            await_pv(true);
            pack_probs<Traits::kPvType>(probs_, scores_);
            rescale.apply(out_);
            follow_value_reference(signals_.values);
        }
    }

    /* A warpgroup whose 64 rows lie past the item's end only passes its turn and frees blocks. */
    DEVICE void idle_steps(int stop) {
#pragma unroll 1
        for (; blocks_left_ > stop; blocks_left_--, at_ = at_.next()) {
            Turns{group_}.await();
            Turns{group_}.pass();
            signals_.await_keys(at_.next());
            signals_.keys.release(at_.next());
            signals_.values.wait_full(at_);
            signals_.values.release(at_);
        }
    }

    /* The score policy and softmax of a general step. Most blocks that come here are a job's first
     * and raise every row's maximum, so this skips the test of Softmax::max_may_rise. */
    DEVICE Rescale masked_softmax(const Outlook &outlook, bool opens_job) {
        const float scale =
            policy().apply_masked(scores_, current_job().key_of_block(blocks_left_), outlook.seen);
        pin(scores_); /* or ptxas would keep the scores from before and after the mask */
        __syncwarp();
        probs_open_job_ = opens_job;
        const Rescale rescale = softmax_.update_max(scores_, scale);
        softmax_.exponentiate(scores_, scale, rescale);
        return rescale;
    }

    /* Stretches (see carry.cuh) end where blocks_left_ is a multiple of this. */
    static constexpr int kStretch = 256;
    static_assert(kStretch * kKeys <= kStretchKeys, "a stretch is too long");

    /* Moves the accumulator into the carry where a stretch ends. The block just scored is not in
     * the accumulator yet, and joins the next stretch. At a job's first block the accumulator is
     * still the previous job's, so no stretch ends there. */
    DEVICE void end_stretch(Carry &carry) {
        const int before = uniform(current_job().blocks) - 1 - blocks_left_;
        if (before > 0) {
            set_value_reference(1.0F);
            carry.end_stretch(out_, softmax_, before <= kStretch, blocks_left_ == 0);
            follow_value_reference(signals_.values);
        }
    }

    /* ---- Blocks that were divided by factors or a reference: see block_scales.cuh ---- */

    template <class Pipe>
    DEVICE void apply_key_factors(Pipe &keys, Cursor<kStages> at) {
        if constexpr (Traits::kConverts) {
            if (has_token_scales(params_.cache.k_slots))
                apply_factors(scores_, keys.scales[at.stage()]);
        }
    }

    /* Brings the accumulator to the reference of the block whose PV comes next. */
    template <class Pipe>
    DEVICE void follow_value_reference(Pipe &values) {
        if constexpr (Traits::kConverts) {
            if (has_reference(params_.cache.v_slots)) {
                values.landed(at_).wait(at_.parity());
                set_value_reference(values.scales[at_.stage()].reference);
            }
        }
    }

    DEVICE void set_value_reference(float reference) {
        if (Traits::kConverts && !kBf16 && RARELY(uniform(reference != value_reference_))) {
            apply_scale(out_, value_reference_ * power_of_two_reciprocal(reference));
            value_reference_ = reference;
        }
    }

    /* ---- The products ---- */

    /* Issues QK for the next block and PV for the one before, and waits for QK. A product that the
     * step does not need runs on whatever its buffer holds, and nothing reads its result. `fences`
     * must be true for blocks that came by cp.async: wgmma needs a proxy fence after those copies,
     * and the loading warp does not wait for them to land. meanwhile() runs while QK does. */
    template <class Meanwhile>
    DEVICE void issue_qk_and_pv(bool has_keys, bool has_probs, bool fences, Meanwhile meanwhile) {
        const Cursor<kStages> keys = has_probs ? at_.next() : at_;
        if (has_keys)
            signals_.await_keys(keys);
        if (fences) {
            if (has_probs)
                signals_.values.wait_full(at_);
            fence_async_proxy();
        }
        pin(out_);
        pin(probs_);
        Turns{group_}.await();
        wgmma_fence();
        issue_qk(Descriptor::of(shared_address(buffers_.keys[keys.stage()]), 0));
        wgmma_commit();

        const Descriptor values =
            Descriptor::of(shared_address(buffers_.values[at_.stage()]), ValueTile::kSlabBytes);
        if (has_probs && !fences)
            signals_.values.wait_full(at_);
        wgmma_fence();
        issue_pv<ValueTile>(out_, probs_, values, !probs_open_job_);
        wgmma_commit();
        Turns{group_}.pass();
        meanwhile();
        wgmma_wait<1>();
        pin(scores_);
        if (has_keys) {
            apply_key_factors(signals_.keys, keys);
            signals_.keys.release(keys);
        }
    }

    /* One wgmma for each kStep. */
    template <int kStep = 0>
    DEVICE void issue_qk(Descriptor keys) {
        const auto multiply = [&](const auto &queries) {
            const uint64_t step = keys.at(step_offset<KeyTile>(kStep));
            if constexpr (Traits::kQkType == ATTN_E4M3)
                wgmma_qk_e4m3<(kStep > 0)>(scores_, queries, step);
            else
                wgmma_qk<Traits::kQkType, (kStep > 0)>(scores_, queries, step);
        };
        if constexpr (kQueriesInRegisters) {
            multiply(queries_[kStep]);
        } else {
            const int group = group_ + unknown_zero();
            const Descriptor queries = Descriptor::of(
                shared_address(buffers_.queries) + group * 64 * QueryTile::kLineBytes, 0);
            multiply(queries.at(step_offset<QueryTile>(kStep)));
        }
        if constexpr (kStep + 1 < kQkSteps)
            issue_qk<kStep + 1>(keys);
    }

    DEVICE void await_pv(bool has_probs) {
        wgmma_wait<0>();
        pin(out_);
        pin(probs_);
        if (has_probs) {
            signals_.values.release(at_);
            at_ = at_.next();
        }
    }

    /* ---- From job to job ---- */

    DEVICE const Job &current_job() const {
        return signals_.jobs[opened_ - 1];
    }

    DEVICE ScorePolicy<Job> policy() const {
        return {params_, current_job(), first_row_};
    }

    /* Takes the next job, and returns whether there is one. Where QK reads Q from shared memory,
     * the next Q cannot load until the last QK is done. Waiting for it would only delay the last
     * PV, so there this first returns false, and the finished job drains. */
    DEVICE bool open_job(bool has_probs) {
        if (!kQueriesInRegisters && has_probs) {
            release_queries();
            return false;
        }
        wait_for_prior_kernel();
        blocks_left_ = uniform(signals_.jobs.await(opened_).blocks);
        if (blocks_left_ == 0)
            return false;
        signals_.queries.full[0].wait(opened_++ % 2);
        if constexpr (kQueriesInRegisters) {
#pragma unroll
            for (int step = 0; step < kQkSteps; step++)
                load_operand<QueryTile>(queries_[step], shared_address(buffers_.queries),
                                        fresh_row(), step);
            queries_to_f16(queries_, params_);
        }
        return true;
    }

    /* Returns the finished job's lane_state and resets the softmax, since the next job begins
     * before this one's last PV is done. */
    DEVICE softmax_state take_states() {
        const softmax_state state = lane_state(softmax_);
        softmax_ = {};
        return state;
    }

    /* The epilogue. The next job's queries are in registers by now, so the finished job's output
     * may take their buffer. */
    DEVICE void close_job(softmax_state ended, bool opened_next, bool has_output) {
        if (has_output) {
            const Job &done = signals_.jobs[opened_ - 1 - opened_next];
            set_value_reference(1.0F);
            if (kQueriesInRegisters && !opened_next)
                signals_.queries.full[0].wait(opened_ % 2);
            if (kQueriesInRegisters && uniform(done.staged)) {
                stage_rows(out_, params_, done.item, fresh_row(), done.value_scale, ended,
                           shared_address(buffers_.queries));
                fence_async_proxy();
                __syncwarp();
            } else {
                store_rows(out_, params_, done.item, first_row_, [&](int half) {
                    return softmax_state{shuffle_half(ended.max, half),
                                         shuffle_half(ended.sum, half)};
                });
            }
        }
        if (kQueriesInRegisters)
            release_queries();
    }

    /* blocks_left_ is never negative. Without this false dependence, ptxas would hold the address
     * of every step of Q in registers from job to job. */
    DEVICE uint32_t unknown_zero() const {
        return static_cast<uint32_t>(blocks_left_) >> 31;
    }

    /* first_row_, for the same reason. Three consumers with a mask have no registers for those
     * addresses. */
    DEVICE int fresh_row() const {
        return first_row_ + (kConsumers == 3 && kMayHaveMask ? unknown_zero() : 0);
    }

    DEVICE void release_queries() {
        signals_.queries.empty[0].arrive();
    }

    template <class T, int kCount>
    static DEVICE void clear(T (&registers)[kCount]) {
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            if constexpr (std::is_array_v<T>)
                clear(registers[i]);
            else
                registers[i] = 0;
        }
    }

    const run_params &params_;
    Buffers &buffers_;
    Signals &signals_;
    const int group_;
    const int first_row_;        /* this warp's first row of the tile */
    uint32_t opened_ = 0;        /* the number of jobs opened so far */
    int blocks_left_ = 1;        /* in the current job; at first, the warm-up's one */
    bool probs_open_job_ = true; /* probs_ are a job's first, so their PV overwrites out_ */
    Cursor<kStages> at_;         /* the first block whose PV is not done */
    Softmax softmax_;
    float value_reference_ = 1.0F; /* the output is out_ times this */
    uint32_t queries_[kQueriesInRegisters ? kQkSteps : 1][4];
    float scores_[kKeys / 2];       /* S, and then P in f32 */
    uint32_t probs_[kKeys / 16][4]; /* P as the A operand of PV */
    float out_[Traits::kVDim / 2];  /* O, the output accumulator */
};

} // namespace prefill
