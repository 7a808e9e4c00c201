/* The fallback's main loop: one pass, by a whole thread block. tiling.cuh has the shapes. */
#pragma once

#include "common/tickets.cuh"
#include "fallback/loader.cuh"
#include "fallback/softmax.cuh"

enum {
    kQ,
    kK,
    kV,
    kOperands
};

/* A thread block's shared memory. A pass's queries follow it, and take all the rest. */
struct Shared {
    /* The panel being multiplied, and the block's scores. At the end, the strips of output. */
    Panel panels[kStrips];
    union {
        RowTable tables[2]; /* of even and odd blocks */
        row_target targets[kLines];
    };
    SoftmaxRow rows[kLines];
    Operand operands[kOperands];
    Queues queues;
    int ticket;
    work_item item;
    item_inputs inputs;

    DEVICE Panel &panel() {
        return panels[0];
    }

    DEVICE Panel &scores() {
        return panels[1];
    }

    DEVICE Quad *queries() {
        return reinterpret_cast<Quad *>(this + 1);
    }
};

class Pass {
  public:
    /* For the rows of shared.item from `first_row` on, as many as `largest` has room for. */
    DEVICE Pass(const run_params &params, Shared &shared, const Tiling &largest, int first_row)
        : params_(params), shared_(shared), first_row_(first_row),
          rows_(min(largest.rows(), shared.item.rows - first_row)),
          tiling_(largest.shrunk_to(rows_)), keys_(shared.item.keys) {
        if (!keys_are_renumbered(&params.shape))
            keys_ =
                keys_within(keys_, item_span(&params.shape, &shared.item, first_row, rows_).any);
    }

    /* Each turn of the loop multiplies one panel while the next is in flight to registers. The
     * queries are loaded as if they were block -1, so that the loader's code is here only once. */
    DEVICE void run() {
        list_rows();
        __syncthreads();
        Patch out[kStrips] = {};
        Patch sums = {};
        for (Step step = {-1, -1}, next = {-1, 0};; step = next, next = after(next)) {
            const bool more = first_key(next.block) < keys_.end;
            Loader loader(shared_.operands, shared_.tables[next.block & 1], share_of(next));
            if (more) {
                loader.fetch(params_.rope);
                prefetch_after(next);
            }
            if (step.block >= 0 && step.panel == tiling_.key_panels) {
                softmax_block(params_, shared_.item, tiling_, shared_.rows, shared_.scores(),
                              first_key(step.block));
                clear(sums);
            }
            __syncthreads();
            if (more && next.panel == 0)
                list_block(next.block + 1);
            if (step.block >= 0 && step.panel < tiling_.key_panels)
                add_keys(sums, step.panel);
            else if (step.block >= 0)
                add_values(out, sums, step.panel - tiling_.key_panels);
            __syncthreads();
            if (!more)
                break;
            loader.stage(params_, shared_.panel()[0]);
        }
        finish(out);
    }

  private:
    struct Step {
        int block;
        int panel;
    };

    DEVICE Step after(Step step) const {
        const int panels = step.block < 0
                               ? ceil_div(tiling_.quads << tiling_.group_shift, FALLBACK_THREADS)
                               : tiling_.panels;
        return step.panel + 1 < panels ? Step{step.block, step.panel + 1} : Step{step.block + 1, 0};
    }

    DEVICE int first_key(int block) const {
        return keys_.begin + block * kLines;
    }

    DEVICE work_row row_at(int row) const {
        return work_row_of(&params_.shape, &shared_.item, first_row_ + row);
    }

    DEVICE void list_block(int block) {
        if (const int row = static_cast<int>(read_thread_id()); row < kLines)
            shared_.tables[block & 1].list_key(params_, shared_.item, shared_.inputs.source, keys_,
                                               first_key(block), row);
    }

    DEVICE void list_rows() {
        if (const int row = static_cast<int>(read_thread_id()); row < tiling_.rows()) {
            const work_row query = row_at(min(row, rows_ - 1));
            shared_.tables[1].list_query(params_, shared_.item, row, row < rows_, query);
            shared_.rows[row].begin(params_, shared_.item, shared_.inputs, row < rows_, query);
        }
    }

    /* The first of the block's keys in panel number `index` of V. */
    DEVICE int first_value(int index) const {
        return index * tiling_.fold_keys() & (kLines - 1);
    }

    /* Each 16 neighbouring threads load 4 lines of a panel. Queries have a layout of their own, and
     * a thread that has none to load gets a channel past the last. */
    DEVICE Share share_of(Step step) const {
        const uint32_t thread = read_thread_id();
        if (step.block < 0) {
            const uint32_t index = step.panel * FALLBACK_THREADS + thread;
            const int group = static_cast<int>(index / tiling_.quads);
            const int quad = group < tiling_.groups() ? index % tiling_.quads : tiling_.quads;
            constexpr int kFirst = sizeof(Shared) / sizeof(Quad);
            return {kQ, group * kQuad, quad * kQuad,
                    kFirst + group * tiling_.query_pitch() + quad * kQuad, 1};
        }
        const int line = static_cast<int>(thread / kBandThreads) * kQuad;
        const int column = static_cast<int>(thread % kBandThreads);
        const int to = line * kLinePitch + column;
        const int index = step.panel - tiling_.key_panels;
        if (index < 0)
            return {kK, line, step.panel * kLineChannels + column * kQuad, to, kLinePitch};
        const int strip = index >> tiling_.fold_shift;
        const int fold = static_cast<uint32_t>(line << tiling_.fold_shift) / kLines;
        return {kV, first_value(index) + (line & (tiling_.fold_keys() - 1)),
                strip * tiling_.strip_channels() + fold * kLineChannels + column * kQuad, to,
                kLinePitch};
    }

    /* With few rows, a panel is multiplied long before the next can come from DRAM. So a block's V
     * is prefetched as its K begins, and the next block's K as its V begins. */
    DEVICE void prefetch_after(Step step) const {
        if (step.block < 0)
            return;
        if (step.panel == 0)
            shared_.tables[step.block & 1].prefetch(kValue, params_.cache.v.row_bytes);
        else if (step.panel == tiling_.key_panels)
            shared_.tables[~step.block & 1].prefetch(kHead, params_.cache.k.row_bytes);
    }

    DEVICE void add_keys(Patch &dots, int index) {
        multiply_keys(dots, tiling_, shared_.queries(), shared_.panel(), index);
        if (index == tiling_.key_panels - 1)
            store_dots(shared_.scores(), tiling_, dots);
    }

    /* A strip's PV is summed over the block before it joins the output, so that rounding errors
     * grow with the number of blocks and not of keys. */
    DEVICE void add_values(Patch (&out)[kStrips], Patch &sums, int index) {
        multiply_values(sums, tiling_, shared_.scores(), shared_.panel(), first_value(index));
        if (first_value(index + 1) != 0)
            return;
        const SoftmaxRow *rows = &shared_.rows[Seat(tiling_).group * kQuad];
#pragma unroll
        for (int strip = 0; strip < kStrips; strip++) {
            /* A branch here would let the compiler index `out`, which puts it on the stack. */
            const bool own = strip == index >> tiling_.fold_shift;
#pragma unroll
            for (int row = 0; row < kQuad; row++) {
                const float shift = rows[row].shift;
#pragma unroll
                for (int i = 0; i < kQuad; i++) {
                    float &total = out[strip][row].at[i];
                    total = own ? total * shift + sums[row].at[i] : total;
                }
            }
        }
        clear(sums);
    }

    /* The output goes through shared memory, where its slices are added. It need not be aligned, so
     * it is stored as single elements. */
    DEVICE void finish(const Patch (&out)[kStrips]) {
        const Seat seat(tiling_);
#pragma unroll
        for (int strip = 0; strip < kStrips; strip++)
#pragma unroll
            for (int row = 0; row < kQuad; row++)
                shared_.panels[strip][seat.band * kQuad + row][seat.column] = out[strip][row];
        const int thread = static_cast<int>(read_thread_id());
        if (thread < rows_)
            shared_.targets[thread] = finish_row(&params_, &shared_.item, row_at(thread),
                                                 shared_.rows[thread].state, true);
        __syncthreads();

        const int dim = value_dim(&params_.cache);
        NO_UNROLL
        for (int row = thread / kBandThreads; row < rows_; row += kBands) {
            const row_target target = shared_.targets[row];
            const int column = thread % kBandThreads;
            /* The folds of both strips, in the order of their channels. */
            NO_UNROLL
            for (int fold = 0, channel = column * kQuad; channel < dim;
                 fold++, channel += kLineChannels) {
                const Panel &strip = shared_.panels[fold >> tiling_.fold_shift];
                const Quad sum = sum_slices(tiling_, &strip[first_value(fold) + row][column],
                                            tiling_.slices() >> tiling_.fold_shift);
#pragma unroll
                for (int i = 0; i < kQuad; i++)
                    if (channel + i < dim)
                        element_store(target.out, target.dtype, channel + i,
                                      sum.at[i] * target.factor);
            }
        }
        __syncthreads();
    }

    const run_params &params_;
    Shared &shared_;
    const int first_row_;
    const int rows_;
    const Tiling tiling_;
    key_range keys_;
};
