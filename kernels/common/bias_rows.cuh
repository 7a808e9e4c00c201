/* A bias on unmasked blocks of the wgmma prefill loop and the decode loop. A block's cells are
 * loaded straight into the accumulator's layout before its QK ends, so that their latency is
 * hidden. */
#pragma once

#include "common/masks.cuh"
#include "ptx/global.cuh"
#include "ptx/math.cuh"

/* How cells are loaded: two of 16 bits in a word, one of 16 bits, or one f32. */
enum class BiasForm : uint8_t {
    kNone, /* they are left to the masked path, or there is no bias */
    kPairs,
    kHalves,
    kFloats
};

/* At dim 256 the output leaves registers for pairs alone. */
constexpr bool kLoadsSingleCells = Traits::kVDim < 256;

/* The form for an open item. Its blocks must begin at even keys. */
DEVICE BiasForm bias_form_of(const run_params &params, const item_inputs &inputs) {
    const mask_view &mask = params.mask;
    if (!run_has_bias(&params) || !terms_go_by_blocks(&params) || mask.tail || params.shape.tree ||
        run_has_query_scales(&params))
        return BiasForm::kNone;
    const uint32_t low_bits = reinterpret_cast<uintptr_t>(mask.base + 2 * inputs.mask_start) |
                              mask.head_stride | 2 * inputs.mask_pitch;
    if (mask.dtype == Traits::kOutDtype && low_bits % 4 == 0)
        return BiasForm::kPairs;
    if (kLoadsSingleCells && mask.dtype == Traits::kOutDtype)
        return BiasForm::kHalves;
    return kLoadsSingleCells && mask.dtype == ATTN_F32 ? BiasForm::kFloats : BiasForm::kNone;
}

/* A lane's two rows, which have kCount scores in a block. Blocks go last first if kFalls. */
template <int kCount, bool kFalls>
class BiasRows {
  public:
    BiasRows() = default;

    DEVICE BiasRows(const run_params &params, const work_item &item, const item_inputs &inputs,
                    int first_row, BiasForm form, float scale)
        : form_(kLoadsSingleCells ? form : BiasForm::kPairs), scale_(scale) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const mask_row row =
                mask_row_of(&params, &item, &inputs, row_of_lane(params, item, first_row, half));
            rows_[half] = row.base + (row.key0_cell + fresh_lane() % 4 * 2) *
                                         (form_ == BiasForm::kFloats ? 4 : 2);
        }
    }

    DEVICE void prepare(int first_key) {
        if (form_ == BiasForm::kPairs)
            load<uint32_t, 2, 2>(first_key);
        else if (form_ == BiasForm::kHalves)
            load<uint16_t, 2, 1>(first_key);
        else
            load<uint32_t, 4, 1>(first_key);
    }

    DEVICE float apply(float (&scores)[kCount], int) const {
        if (form_ == BiasForm::kPairs)
            add(scores, halves_are_moderate<2>(),
                [&](int i) { return decode(cells_[i & ~1] >> i % 2 * 16); });
        else if (form_ == BiasForm::kHalves)
            add(scores, halves_are_moderate<1>(), [&](int i) { return decode(cells_[i]); });
        else
            add(scores, floats_are_moderate(), [&](int i) { return __uint_as_float(cells_[i]); });
        return 1.0F;
    }

  private:
    static DEVICE float decode(uint16_t code) {
        return half_decode(Traits::kOutDtype, code);
    }

    /* Loads kAtOnce cells of kBytes each as one Word. If kFalls, it also asks the L2 cache for
     * the block before. */
    template <class Word, int kBytes, int kAtOnce>
    DEVICE void load(int first_key) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const char *cells = rows_[half] + static_cast<int64_t>(first_key) * kBytes;
#pragma unroll
            for (int i = 0; i < kCount; i += kAtOnce)
                if (fragment_half(i) == half)
                    cells_[i] =
                        __ldg(reinterpret_cast<const Word *>(cells + fragment_column(i) * kBytes));
            const int back = (fresh_lane() % 4 + 1) * (kCount / 2);
            if (kFalls && back <= first_key)
                prefetch_line(cells - back * kBytes);
        }
    }

    /* A moderate bias is a number, and so far from overflow that score_biased would only add it.
     * One FMA tests a word: the sum of squares stays finite, or in f16 that of products with 0. */
    template <int kAtOnce>
    DEVICE bool halves_are_moderate() const {
        constexpr attn_dtype kType = Traits::kOutDtype;
        uint32_t sums[2] = {};
#pragma unroll
        for (int i = 0; i < kCount; i += kAtOnce)
            sums[fragment_half(i)] = fma_pair<kType>(cells_[i], kType == ATTN_F16 ? 0 : cells_[i],
                                                     sums[fragment_half(i)]);
        const uint32_t both = fma_pair<kType>(sums[0], 0, fma_pair<kType>(sums[1], 0, 0));
        return both == 0;
    }

    DEVICE bool floats_are_moderate() const {
        float sums[2] = {};
#pragma unroll
        for (int i = 0; i < kCount; i++) {
            const float bias = __uint_as_float(cells_[i]);
            sums[fragment_half(i)] = fmaf(bias, bias, sums[fragment_half(i)]);
        }
        return sums[0] + sums[1] < INFINITY;
    }

    template <class BiasOf>
    DEVICE void add(float (&scores)[kCount], bool is_moderate, BiasOf bias_of) const {
        if (__all_sync(kAllLanes, is_moderate)) {
#pragma unroll
            for (int i = 0; i < kCount; i++)
                scores[i] = fmaf(bias_of(i), LOG2_E, __fmul_rn(scores[i], scale_));
        } else {
#pragma unroll
            for (int i = 0; i < kCount; i++)
                scores[i] = score_biased(__fmul_rn(scores[i], scale_), bias_of(i));
        }
    }

    BiasForm form_;
    float scale_;
    const char *rows_[2]; /* where key 0 would have the lane's first column */
    uint32_t cells_[kCount];
};
