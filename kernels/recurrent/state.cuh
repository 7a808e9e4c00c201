/* A thread's cells of a state, in registers, and their moves to and from the pool. */
#pragma once

#include "contract/ops/recur.h"
#include "ops/chunk.cuh"
#include "ptx/cp_async.cuh"
#include "ptx/opaque.cuh"
#include "recurrent/numbers.cuh"

/* Neighbours in the pool that move at once: kHigh x kWide cells, of which one is 1. */
template <int kHigh, int kWide>
struct cell_run {
    static constexpr int kCells = kHigh * kWide;

    int i, j; /* of its first cell */
    char *address;
    bool is_inside; /* the state */

    template <class Cells>
    DEVICE float &cell(Cells &cells, int n) const {
        return kHigh > 1 ? cells[i + n][j] : cells[i][j + n];
    }

    /* Where its nth word waits to be unpacked. A vector is loaded into neighbouring registers, so
     * these lie along a row in either order. Otherwise loads would go through spare registers, and
     * only as many could be in flight as there are of those. */
    template <class Cells>
    DEVICE float &word(Cells &cells, int n) const {
        return cells[i + j % kHigh][j / kHigh * kHigh + n];
    }
};

/* Layout places at[i][j] in row first_row + row(i) and column first_column + column(j). kRun of its
 * columns are neighbours in the state, and so are its rows if kRowsAreRun. Cells outside the state
 * hold 0. */
template <class Layout>
struct state_cells {
    static constexpr int kRows = Layout::kRows;
    static constexpr int kColumns = Layout::kColumns;

    float at[kRows][kColumns];
    int32_t head, first_row, first_column;

    /* NO_SLOT gives zeros. */
    DEVICE void load(const recur_params &params, int32_t slot) {
        const auto load_run = [&](auto run, auto chunk) {
            load_words(chunk.words, run.address, run.is_inside && slot != NO_SLOT);
#pragma unroll
            for (int n = 0; n < run.kCells; n++)
                run.cell(at, n) = chunk[n];
        };
        for_each_move(params, slot, load_run, [&](auto one) {
            one.cell(at, 0) = start_one(params, one, slot).as(params.state.dtype);
        });
    }

    /* The same in two steps, for a thread with other work meanwhile. Nothing waits for the loads
     * until finish_loading. */
    DEVICE void start_loading(const recur_params &params, int32_t slot) {
        const auto load_run = [&](auto run, auto chunk) {
            load_words(chunk.words, run.address, run.is_inside && slot != NO_SLOT);
#pragma unroll
            for (int n = 0; n < run.kCells; n++)
                run.word(at, n) =
                    n < chunk.kWords ? f32_from_bits(chunk.words[n % chunk.kWords]) : 0;
        };
        for_each_move(params, slot, load_run, [&](auto one) {
            one.cell(at, 0) = f32_from_bits(start_one(params, one, slot).bits);
        });
    }

    DEVICE void finish_loading(const recur_params &params) {
        state_cells loaded = *this;
        const auto unpack_run = [&](auto run, auto chunk) {
#pragma unroll
            for (int n = 0; n < chunk.kWords; n++)
                chunk.words[n] = f32_bits(run.word(loaded.at, n));
#pragma unroll
            for (int n = 0; n < run.kCells; n++)
                run.cell(at, n) = chunk[n];
        };
        for_each_move(params, 0, unpack_run, [&](auto one) {
            one.cell(at, 0) = pending_number{f32_bits(one.cell(at, 0))}.as(params.state.dtype);
        });
    }

    DEVICE void store(const recur_params &params, int32_t slot) {
        const attn_dtype dtype = params.state.dtype;
        const auto store_run = [&](auto run, auto chunk) {
            if (run.is_inside)
                chunk.of(dtype, [&](int n) { return run.cell(at, n); })
                    .store(run.address, dtype, 0);
        };
        for_each_move(params, slot, store_run, [&](auto one) {
            if (one.is_inside)
                float_store(one.address, dtype, 0, one.cell(at, 0));
        });
    }

  private:
    /* Zeros unless `wanted`. */
    template <int kWords>
    static DEVICE void load_words(uint32_t (&to)[kWords], const char *from, bool wanted) {
        if constexpr (kWords == 1) {
            to[0] = load_number_if(wanted, from, true);
        } else {
            uint4 loaded;
            load_or_zero<sizeof to>(loaded, from, wanted);
            memcpy(to, &loaded, sizeof to);
        }
    }

    static DEVICE pending_number start_one(const recur_params &params, cell_run<1, 1> one,
                                           int32_t slot) {
        return start_load(one.address, params.state.dtype, one.is_inside && slot != NO_SLOT);
    }

    /* The offsets are opaque, or those of the load would stay in registers for the store. */
    template <int kHigh, int kWide, class Use>
    DEVICE void for_each_run(const recur_params &params, int32_t slot, int cell_bytes, Use use) {
        char *first = state_cell(&params, slot, head, first_row, first_column);
        const int64_t row_stride = kHigh > 1 ? cell_bytes : opaque(params.state.strides[2]);
        const int64_t column_stride = kWide > 1 ? cell_bytes : opaque(params.state.strides[3]);
        const int32_t rows = opaque(params.v_dim - first_row);
        const int32_t columns = opaque(params.qk_dim - first_column);
#pragma unroll
        for (int i = 0; i < kRows; i += kHigh) {
#pragma unroll
            for (int j = 0; j < kColumns; j += kWide) {
                const int row = Layout::row(i);
                const int column = Layout::column(j);
                use(cell_run<kHigh, kWide>{i, j, first + row * row_stride + column * column_stride,
                                           row < rows && column < columns});
            }
        }
    }

    template <int kHigh, int kWide, class Move>
    DEVICE void for_each_typed_run(const recur_params &params, int32_t slot, Move move) {
        const auto with = [&](auto chunk) {
            for_each_run<kHigh, kWide>(params, slot, chunk.kBytes / chunk.kChannels,
                                       [&](auto run) { move(run, chunk); });
        };
        if (params.state.dtype == ATTN_F32)
            with(packed_chunk<ATTN_F32, kHigh * kWide>{});
        else if (params.state.dtype == ATTN_BF16)
            with(packed_chunk<ATTN_BF16, kHigh * kWide>{});
        else
            with(packed_chunk<ATTN_F16, kHigh * kWide>{});
    }

    /* Calls move_run(run, a chunk of its size in the pool's type) for each run, or if the pool has
     * none that suit the layout, move_one(a run of one) for each cell. */
    template <class MoveRun, class MoveOne>
    DEVICE void for_each_move(const recur_params &params, int32_t slot, MoveRun move_run,
                              MoveOne move_one) {
        if (params.state_order == STATE_RUNS_IN_ROWS)
            return for_each_typed_run<1, Layout::kRun>(params, slot, move_run);
        if constexpr (Layout::kRowsAreRun)
            if (params.state_order == STATE_RUNS_IN_COLUMNS)
                return for_each_typed_run<kRows, 1>(params, slot, move_run);
        for_each_run<1, 1>(params, slot, 0, move_one);
    }
};
