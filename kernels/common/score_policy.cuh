/* The score policy: all that happens to a block of scores between QK and the softmax. Every main
 * loop on tensor cores calls it for every block, and has no score code of its own.
 *
 *   begin_job           finds the scale, and job.unmasked: a block within those keys needs no mask
 *   apply_masked        is right for any block, and any feature of the variant
 *   visible             is the part of apply_masked that needs no scores, and so can run during QK
 *   with_unmasked_rows  begins a warp's rows for a run of unmasked blocks, and gives their `apply`
 *   apply               tests a block, and takes one of those two paths
 *   DecodeRows          is `apply` with unmasked forms for ALiBi and a bias
 *   apply_selected      is for a block of selected keys that its loader has already tested
 *
 * A feature with no unmasked form leaves job.unmasked empty, so it is never ignored, only slower.
 * Each `apply` returns the scale that the softmax must still multiply by. MAY_HAVE makes the policy
 * a compile-time one: a kernel holds no code for a feature that its variant does not list. */
#pragma once

#include <type_traits>

#include "common/bias_rows.cuh"
#include "common/rows.cuh"
#include "common/scores.cuh"
#include "ptx/cp_async.cuh"

/* `Job` is one of job.cuh's, or derives from one. Job::kPipelined marks the wgmma prefill loop,
 * which is too fast to take the masked path on every block, so there the soft cap, ALiBi and a
 * bias have unmasked forms. */
template <class Job>
class ScorePolicy {
  public:
    /* One thread calls this, once the item is open and job.scale holds its score_scale. */
    static DEVICE void begin_job(const run_params &params, Job &job) {
        job.unmasked = scale_suffices(params, job.scale) ? item_uniform_keys(&params, &job.item)
                                                         : key_range{0, 0};
    }

    /* Follows begin_job if Job::kPipelined. It extends job.unmasked for a soft cap that tanh.approx
     * can take, for ALiBi, for the keys that a mask leaves clear, and for a bias. */
    static DEVICE void begin_pipelined_job(const run_params &params, Job &job) {
        job.tanh_scale = 0.0F;
        if (run_has_soft_cap(&params) && params.soft_cap <= kTanhCaps && job.scale > 0.0F) {
            job.tanh_scale = __fdividef(job.scale, params.soft_cap * LOG2_E);
            job.scale = params.soft_cap * LOG2_E;
            job.unmasked = item_uniform_keys(&params, &job.item);
        }
        if (only_slopes_adjust(&params) && !params.shape.tree && !run_has_query_scales(&params) &&
            (!run_has_soft_cap(&params) || job.tanh_scale != 0.0F))
            job.unmasked = item_unmasked_keys(&params, &job.item);
        if constexpr (MAY_HAVE(ATTN_INPUT_MASK | ATTN_INPUT_BIAS)) {
            const bool has_quick_scale =
                job.tanh_scale != 0.0F || scale_suffices(params, job.scale);
            if (run_has_mask_spans(&params) && has_quick_scale)
                unmask(params, job, job.mask.clear);
            const bool may_add = MAY_HAVE(ATTN_INPUT_BIAS) && has_quick_scale &&
                                 job.unmasked.begin >= job.unmasked.end;
            job.mask.bias = may_add ? bias_form_of(params, job.inputs) : BiasForm::kNone;
            if (job.mask.bias != BiasForm::kNone)
                job.unmasked = keys_within(job.item.common, job.item.keys);
        }
    }

    /* Makes the keys that narrow_to_mask found `clear` the unmasked ones. */
    static DEVICE void unmask(const run_params &params, Job &job, key_range clear) {
        if (!scores_vary_by_row(&params))
            job.unmasked = clear;
    }

    /* The policy for the warp whose rows begin at row `first_row` of the item. */
    DEVICE ScorePolicy(const run_params &params, const Job &job, int first_row)
        : params_(params), job_(job), first_row_(first_row) {}

    /* A warp may own several blocks of 16 rows, and `block` says which one is meant. */
    template <int kCount>
    DEVICE ColumnMask visible(int first_key, int block = 0) const {
        return visible_columns<kCount>(params_, job_.item, job_.inputs, first_row_ + 16 * block,
                                       first_key);
    }

    template <int kCount>
    DEVICE float apply_masked(float (&scores)[kCount], int first_key, int block = 0) const {
        return mask(scores, first_key, block, [&] { return visible<kCount>(first_key, block); });
    }

    template <int kCount>
    DEVICE float apply_masked(float (&scores)[kCount], int first_key, ColumnMask seen) const {
        return mask(scores, first_key, 0, [&] { return seen; });
    }

    template <int kKeys>
    DEVICE bool is_masked(int first_key) const {
        return MAY_HAVE(FEATURE_SELECTED_PAGES) && pages_are_selected(&params_.shape)
                   ? RARELY(!selection_is_unmasked<kKeys>(first_key))
                   : RARELY(first_key < job_.unmasked.begin ||
                            first_key + kKeys > job_.unmasked.end);
    }

    /* Takes the masked or the unmasked path, for a loop that decides block by block. */
    template <int kBlocks, int kCount>
    DEVICE float apply(float (&scores)[kBlocks][kCount], int first_key) const {
        static_assert(!Job::kPipelined, "its unmasked blocks need with_unmasked_rows");
        float scale = job_.scale;
        if (RARELY(is_masked<2 * kCount>(first_key))) {
#pragma unroll
            for (int block = 0; block < kBlocks; block++)
                scale = apply_masked(scores[block], first_key, block);
        }
        return scale;
    }

    /* A warp's 16 rows over a run of blocks that rises from `first_key`. On a narrow cache the
     * masked path would take longer than a block's bytes do. */
    template <int kCount>
    class DecodeRows {
      public:
        DEVICE DecodeRows(const ScorePolicy &policy, int first_key) : policy_(policy) {
            if constexpr (kHasForms) {
                if (RARELY(scores_need_adjusting(&policy.params_)))
                    begin(first_key);
            }
        }

        DEVICE float apply(float (&scores)[kCount], int first_key) {
            const run_params &params = policy_.params_;
            if (!kHasForms || !RARELY(has(first_key))) {
                const float scale =
                    policy_.apply(reinterpret_cast<float (&)[1][kCount]>(scores), first_key);
                if (kHasBias && RARELY(first_key < keys_.begin))
                    prepare(first_key + 2 * kCount);
                return scale;
            }
            if (kHasBias && !scores_have_terms(&params)) {
                bias_.apply(scores, first_key);
                prepare(first_key + 2 * kCount);
            } else if (MAY_HAVE(ATTN_INPUT_ALIBI)) {
                alibi_.apply(scores, policy_.job_.scale, first_key, params.symmetric_slopes);
            }
            return 1.0F;
        }

      private:
        /* Longer rows leave no registers for these, and hide the masked path's time. */
        static constexpr bool kHasForms =
            MAY_HAVE(ATTN_INPUT_ALIBI | ATTN_INPUT_BIAS) && kHasCpAsync && Traits::kQkDim <= 128;
        static constexpr bool kHasBias = kHasForms && MAY_HAVE(ATTN_INPUT_BIAS);

        DEVICE void begin(int first_key) {
            const run_params &params = policy_.params_;
            const Job &job = policy_.job_;
            if (run_has_soft_cap(&params) || params.shape.tree || run_has_query_scales(&params))
                return;
            const BiasForm form = kHasBias ? bias_form_of(params, job.inputs) : BiasForm::kNone;
            if (only_slopes_adjust(&params))
                alibi_ = AlibiRows(params, job.item, policy_.first_row_);
            else if (form != BiasForm::kNone && !scores_have_terms(&params))
                bias_ = BiasRows<kCount, false>(params, job.item, job.inputs, policy_.first_row_,
                                                form, job.scale);
            else
                return;
            keys_ = keys_within(job.item.common, job.item.keys);
            prepare(first_key);
        }

        DEVICE bool has(int first_key) const {
            return first_key >= keys_.begin && first_key + 2 * kCount <= keys_.end;
        }

        DEVICE void prepare(int first_key) {
            if (kHasBias && !scores_have_terms(&policy_.params_) && has(first_key))
                bias_.prepare(first_key);
        }

        const ScorePolicy policy_;
        key_range keys_ = {}; /* that the form in use takes */
        AlibiRows alibi_ = {};
        BiasRows<kCount, false> bias_ = {};
    };

    /* That test for one key, by a loader that has found the item's key `number` to be the request's
     * `key`. A block whose keys all pass needs only job.scale. */
    static DEVICE bool is_unmasked(const run_params &params, const Job &job, int number, int key) {
        const int tested = pages_are_selected(&params.shape) ? key : number;
        return tested >= job.unmasked.begin && tested < job.unmasked.end;
    }

    /* Whether the variant has selected keys, and no feature that would need each key's number. */
    static constexpr bool kTakesSeenKeys =
        MAY_HAVE(FEATURE_SELECTED_PAGES) &&
        !MAY_HAVE(ATTN_INPUT_ALIBI | ATTN_INPUT_MASK | ATTN_INPUT_BIAS | ATTN_INPUT_POSITIONS |
                  ATTN_INPUT_Q_SCALES);

    /* Only if kTakesSeenKeys. Bit i of `seen` says whether the item's one query sees key i of a
     * block of 32. */
    DEVICE float apply_selected(float (&scores)[kWarp / 2], uint32_t seen) const {
        float scale = job_.scale;
        if (RARELY(!scale_suffices(params_, scale)))
            scale = cap_and_scale(scores);
        if (RARELY(seen != UINT32_MAX)) {
            const uint32_t own = seen >> lane_column();
#pragma unroll
            for (int i = 0; i < kWarp / 2; i++)
                scores[i] = own >> fragment_column(i) & 1 ? scores[i] : -INFINITY;
        }
        return scale;
    }

    /* Calls loop(begin_rows), where begin_rows() gives the unmasked rows that suit the job. The
     * loop is compiled once for each form, so it tests for no feature. For each block it calls the
     * rows' `prepare` before the scores are ready, and then their `apply`. */
    template <class Loop>
    DEVICE void with_unmasked_rows(Loop loop) const {
        if constexpr (kHasBias) {
            const auto form = static_cast<BiasForm>(uniform(static_cast<int>(job_.mask.bias)));
            if (form != BiasForm::kNone)
                return loop([&] { return BiasedRows(*this, form); });
        }
        if constexpr (kHasTanhCap) {
            if (uniform(job_.tanh_scale != 0.0F))
                return loop([&] { return UnmaskedRows<true, kHasAlibi>(*this); });
        }
        if constexpr (kHasBias) {
            if (!scores_have_terms(&params_))
                return loop([&] { return UnmaskedRows<false, false>(*this); });
        }
        loop([&] { return UnmaskedRows<false, kHasAlibi>(*this); });
    }

  private:
    static constexpr bool kHasTanhCap = Job::kPipelined && MAY_HAVE(ATTN_INPUT_SOFT_CAP);
    static constexpr bool kHasAlibi = Job::kPipelined && MAY_HAVE(ATTN_INPUT_ALIBI);
    static constexpr bool kHasBias = Job::kPipelined && MAY_HAVE(ATTN_INPUT_BIAS);

    /* The unmasked path, with what it needs of the job held in registers. */
    template <bool kTanhCap, bool kAlibi>
    class UnmaskedRows {
      public:
        DEVICE explicit UnmaskedRows(const ScorePolicy &policy)
            : params_(policy.params_), scale_(policy.job_.scale), tanh_scale_(policy.tanh_scale()),
              alibi_(policy.params_, policy.job_.item, policy.first_row_) {}

        DEVICE void prepare(int) const {}

        template <int kCount>
        DEVICE float apply(float (&scores)[kCount], int first_key) const {
            if constexpr (kTanhCap)
                apply_tanh_cap(scores, tanh_scale_);
            if constexpr (kAlibi)
                alibi_.apply(scores, scale_, first_key, params_.symmetric_slopes);
            return kAlibi ? 1.0F : scale_;
        }

      private:
        struct NoAlibi {
            DEVICE NoAlibi(const run_params &, const work_item &, int) {}
        };

        const run_params &params_;
        const float scale_;
        const float tanh_scale_;
        const std::conditional_t<kAlibi, AlibiRows, NoAlibi> alibi_;
    };

    /* The same with a bias. Tests for the soft cap and ALiBi cost less here than more loops would.
     */
    class BiasedRows {
      public:
        DEVICE BiasedRows(const ScorePolicy &policy, BiasForm form)
            : policy_(policy), bias_(policy.params_, policy.job_.item, policy.job_.inputs,
                                     policy.first_row_, form, policy.job_.scale),
              tanh_scale_(policy.tanh_scale()) {}

        DEVICE void prepare(int first_key) {
            bias_.prepare(first_key);
        }

        template <int kCount>
        DEVICE float apply(float (&scores)[kCount], int first_key) const {
            if (RARELY(tanh_scale_ != 0.0F))
                apply_tanh_cap(scores, tanh_scale_);
            const float scale = bias_.apply(scores, first_key);
            const run_params &params = policy_.params_;
            if (RARELY(scores_have_terms(&params)))
                AlibiRows(params, policy_.job_.item, policy_.first_row_)
                    .apply(scores, scale, first_key, params.symmetric_slopes);
            return scale;
        }

      private:
        const ScorePolicy policy_;
        BiasRows<Traits::kTileKeys / 2, true> bias_;
        const float tanh_scale_;
    };

    /* The masked path. find_seen() gives the block's visible columns. */
    template <int kCount, class FindSeen>
    DEVICE float mask(float (&scores)[kCount], int first_key, int block, FindSeen find_seen) const {
        const work_item &item = job_.item;
        const int first_row = first_row_ + 16 * block;
        /* A pipelined loop's warm-up job has no rows, so no scale or slope may be read for one. */
        const bool has_rows = !Job::kPipelined || item.rows > 0;
        if (run_has_query_scales(&params_) && has_rows) {
            const auto of = [&](int half) {
                return head_value(&params_.q_scales,
                                  row_of_lane(params_, item, first_row, half).head, 1);
            };
            Rescale{true, {of(0), of(1)}}.apply(scores);
        }
        const float scale = cap_and_scale(scores);
        const ColumnMask seen = find_seen();
        if (has_rows)
            adjust_scores(scores, params_, item, job_.inputs, seen, first_row, first_key,
                          Job::kPipelined ? -2 * kCount : 2 * kCount);
        seen.hide_others(scores);
        if (MAY_HAVE(ATTN_INPUT_POSITIONS) && scores_need_adjusting(&params_) &&
            RARELY(params_.shape.tree))
            place_in_tree(scores, params_, item, job_.inputs, first_row, first_key);
        return scale;
    }

    /* If not 0, a score is tanh(q.k * tanh_scale) * job.scale. */
    DEVICE float tanh_scale() const {
        if constexpr (kHasTanhCap)
            return job_.tanh_scale;
        else
            return 0.0F;
    }

    /* Applies the soft cap, and returns the scale that is left for the softmax. If ALiBi or a bias
     * is still to be added, the scale is applied here, and 1 is left. */
    template <int kCount>
    DEVICE float cap_and_scale(float (&scores)[kCount]) const {
        float scale = job_.scale;
        if (Job::kPipelined && RARELY(tanh_scale() != 0.0F)) {
            apply_tanh_cap(scores, tanh_scale());
            if (scores_need_adjusting(&params_)) {
                apply_scale(scores, scale);
                scale = 1.0F;
            }
        } else {
            scale = scale_scores(scores, params_, scale);
        }
        return scale;
    }

    /* With selected pages, job.unmasked is in the request's numbering, so each key is looked up. */
    template <int kKeys>
    DEVICE bool selection_is_unmasked(int first_key) const {
        bool all = true;
#pragma unroll
        for (int done = 0; done < kKeys; done += kWarp) {
            const int number = first_key + (done + lane_index()) % kKeys;
            const int key = key_of(params_, job_.item, job_.inputs.source, job_.item.keys, number);
            all &= is_unmasked(params_, job_, number, key);
        }
        return __all_sync(kAllLanes, all);
    }

    const run_params &params_;
    const Job &job_;
    const int first_row_;
};
