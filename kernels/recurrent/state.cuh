/* A thread's cells of a state, in registers, and their moves to and from the pool. */
#pragma once

#include "contract/ops/recur.h"
#include "ops/chunk.cuh"
#include "recurrent/numbers.cuh"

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
        const attn_dtype dtype = params.state.dtype;
        const auto load_run = [&](auto run, const char *from, bool inside, auto cell) {
            if (inside && slot != NO_SLOT)
                run.load(from, dtype, 0);
#pragma unroll
            for (int i = 0; i < run.kChannels; i++)
                cell(i) = run[i];
        };
        if (move_by_runs(params, slot, load_run))
            return;
        for_each_run<1, 1>(params, slot, [&](const char *from, bool inside, auto cell) {
            cell(0) = f32_from_bits(start_load(from, dtype, inside && slot != NO_SLOT).bits);
        });
        for_each_run<1, 1>(params, slot, [&](const char *, bool, auto cell) {
            cell(0) = pending_number{f32_bits(cell(0))}.as(dtype);
        });
    }

    DEVICE void store(const recur_params &params, int32_t slot) {
        const attn_dtype dtype = params.state.dtype;
        const auto store_run = [&](auto run, char *to, bool inside, auto cell) {
            if (inside)
                run.of(dtype, cell).store(to, dtype, 0);
        };
        if (move_by_runs(params, slot, store_run))
            return;
        for_each_run<1, 1>(params, slot, [&](char *to, bool inside, auto cell) {
            if (inside)
                float_store(to, dtype, 0, cell(0));
        });
    }

  private:
    /* Calls move(address, is inside the state, cell) for each run of kHigh x kWide cells, of which
     * one is 1. cell(n) is the register of the run's nth. */
    template <int kHigh, int kWide, class Move>
    DEVICE void for_each_run(const recur_params &params, int32_t slot, Move move) {
        char *first = state_cell(&params, slot, head, first_row, first_column);
        const int64_t *strides = params.state.strides;
#pragma unroll
        for (int i = 0; i < kRows; i += kHigh) {
#pragma unroll
            for (int j = 0; j < kColumns; j += kWide) {
                const int row = Layout::row(i);
                const int column = Layout::column(j);
                move(first + row * strides[2] + column * strides[3],
                     row < params.v_dim - first_row && column < params.qk_dim - first_column,
                     [&](int n) -> float & { return kHigh > 1 ? at[i + n][j] : at[i][j + n]; });
            }
        }
    }

    /* The same with a chunk of zeros as the first argument, in the pool's type. */
    template <int kHigh, int kWide, class Move>
    DEVICE void for_each_typed_run(const recur_params &params, int32_t slot, Move move) {
        const auto with = [&](auto run) {
            for_each_run<kHigh, kWide>(params, slot, [&](char *address, bool inside, auto cell) {
                move(run, address, inside, cell);
            });
        };
        if (params.state.dtype == ATTN_F32)
            with(packed_chunk<ATTN_F32, kHigh * kWide>{});
        else if (params.state.dtype == ATTN_BF16)
            with(packed_chunk<ATTN_BF16, kHigh * kWide>{});
        else
            with(packed_chunk<ATTN_F16, kHigh * kWide>{});
    }

    /* False if the pool's order has no runs that suit the layout. */
    template <class Move>
    DEVICE bool move_by_runs(const recur_params &params, int32_t slot, Move move) {
        if (params.state_order == STATE_RUNS_IN_ROWS) {
            for_each_typed_run<1, Layout::kRun>(params, slot, move);
            return true;
        }
        if constexpr (Layout::kRowsAreRun) {
            if (params.state_order == STATE_RUNS_IN_COLUMNS) {
                for_each_typed_run<kRows, 1>(params, slot, move);
                return true;
            }
        }
        return false;
    }
};
