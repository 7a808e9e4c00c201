/* A bias on unmasked blocks of the wgmma prefill loop. A block's cells are loaded straight into the
 * accumulator's layout while its QK runs, so that their latency is hidden. */
#pragma once

#include "common/masks.cuh"
#include "ptx/global.cuh"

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
    if (!only_bias_adjusts(&params) || mask.tail || params.shape.tree ||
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

/* A lane's two rows, which have kCount scores in a block. */
template <int kCount>
class BiasRows {
  public:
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
            add(scores, [&](int i) { return decode(cells_[i & ~1] >> i % 2 * 16); });
        else if (form_ == BiasForm::kHalves)
            add(scores, [&](int i) { return decode(cells_[i]); });
        else
            add(scores, [&](int i) { return __uint_as_float(cells_[i]); });
        return 1.0F;
    }

  private:
    static DEVICE float decode(uint16_t code) {
        return half_decode(Traits::kOutDtype, code);
    }

    /* Loads kAtOnce cells of kBytes each as one Word. It also asks the L2 cache for the block
     * before, which comes next. */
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
            if (back <= first_key)
                prefetch_line(cells - back * kBytes);
        }
    }

    template <class BiasOf>
    DEVICE void add(float (&scores)[kCount], BiasOf bias_of) const {
#pragma unroll
        for (int i = 0; i < kCount; i++)
            scores[i] = score_biased(__fmul_rn(scores[i], scale_), bias_of(i));
    }

    const BiasForm form_;
    const float scale_;
    const char *rows_[2]; /* where key 0 would have the lane's first column */
    uint32_t cells_[kCount];
};
