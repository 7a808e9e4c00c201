/* A consumer warp: it holds 16 rows of a state as MMA accumulators, and takes chunks in turn. Every
 * matrix of stage.cuh is transposed here, so that the state's rows are the rows of each product. A
 * result in registers is then the next product's A operand, with no trip through shared memory. */
#pragma once

#include "ptx/mma.cuh"
#include "recurrent/ring.cuh"
#include "recurrent/state.cuh"

struct accumulator_layout {
    static constexpr int kRows = 2;
    static constexpr int kColumns = CHUNK_QK_DIM / 4;
    static constexpr int kRun = 2;
    static constexpr bool kRowsAreRun = false;

    static DEVICE int row(int i) {
        return 8 * i;
    }

    static DEVICE int column(int j) {
        return j / 2 * 8 + j % 2;
    }
};

/* 16 rows of the state by the chunk's 16 tokens, as two accumulators of eight tokens each. */
struct rows_by_tokens {
    float at[2][4] = {};

    /* Replaces each value with update(value, its index n in at[n / 4][n % 4]). */
    template <class Update>
    DEVICE void update(Update update) {
#pragma unroll
        for (int n = 0; n < 8; n++)
            at[n / 4][n % 4] = update(at[n / 4][n % 4], n);
    }

    /* Rounds it to an A operand. */
    template <attn_dtype kType>
    DEVICE void pack(uint32_t (&to)[4]) const {
#pragma unroll
        for (int word = 0; word < 4; word++)
            to[word] = pack_pair<kType>(at[word / 2][word % 2 * 2], at[word / 2][word % 2 * 2 + 1]);
    }
};

/* Of a lane's sixteen_numbers, that of the column of value n in two accumulators. */
DEVICE float of_value(const float4 &numbers, int n) {
    if (n < 4)
        return n % 2 ? numbers.y : numbers.x;
    return n % 2 ? numbers.w : numbers.z;
}

/* What mma_consumer and wgmma_consumer share: all but the two products with the whole state. */
template <class Kind>
struct chunk_consumer {
    static constexpr attn_dtype kType = Kind::kType;

    const recur_params &params;
    const chunk_item &item;
    int32_t warp;
    uint32_t lane = __shfl_sync(kAllLanes, lane_index(), lane_index()); /* or ptxas rereads it */
    float skip = strided_load(&params.skip, item.head, 0, 0);
    float state[CHUNK_QK_DIM / 2]; /* an accumulator for each eight columns */

    /* What `solve` reads of a stage. */
    struct solver_inputs {
        uint32_t v[4], solver[4];
        float4 recall_factors;

        DEVICE float v_at(int n) const {
            return half_of<kType>(v[n / 4 + (n & 2)], n % 2);
        }
    };

    DEVICE void load_state() {
        state_cells<accumulator_layout> cells = placed_cells();
        cells.load(params, item.request.read_slot);
#pragma unroll
        for (int n = 0; n < CHUNK_QK_DIM / 2; n++)
            state[n] = cells.at[n / 2 % 2][n / 4 * 2 + n % 2];
    }

    DEVICE void store_state(int32_t slot) const {
        state_cells<accumulator_layout> cells = placed_cells();
#pragma unroll
        for (int n = 0; n < CHUNK_QK_DIM / 2; n++)
            cells.at[n / 2 % 2][n / 4 * 2 + n % 2] = state[n];
        cells.store(params, slot);
    }

    template <bool kDelta>
    DEVICE solver_inputs load_inputs(const chunk_stage &stage) const {
        solver_inputs inputs;
        load_matrices_transposed(inputs.v, stage.v.square(warp, 0, lane));
        if constexpr (kDelta) {
            load_matrices_transposed(inputs.solver,
                                     shared_address(&stage.solver[lane % 16][lane / 16 * 8]));
            inputs.recall_factors = stage.recall_factors.of_lane(lane);
        }
        return inputs;
    }

    /* Turns S K^T into W. */
    template <bool kDelta>
    static DEVICE void solve(const solver_inputs &inputs, rows_by_tokens &w) {
        if constexpr (kDelta) {
            w.update([&](float recalled, int n) {
                return inputs.v_at(n) - recalled * of_value(inputs.recall_factors, n);
            });
            uint32_t operand[4];
            w.pack<kType>(operand);
            mma<kType>(w.at[0], operand, inputs.solver[0], inputs.solver[1]);
            mma<kType>(w.at[1], operand, inputs.solver[2], inputs.solver[3]);
        } else {
            w.update([&](float, int n) { return inputs.v_at(n); });
        }
    }

    /* U, the A operand by which the state grows. */
    static DEVICE void pack_update(const float4 &factors, rows_by_tokens w, uint32_t (&u)[4]) {
        w.update([&](float value, int n) { return value * of_value(factors, n); });
        w.pack<kType>(u);
    }

    /* Turns S Q^T into the chunk's output. */
    DEVICE void finish_output(const chunk_stage &stage, const solver_inputs &inputs,
                              const rows_by_tokens &w, rows_by_tokens &out) const {
        const float4 factors = stage.out_factors.of_lane(lane);
        const uint4 scores = stage.scores[lane];
        out.update(
            [&](float read, int n) { return read * of_value(factors, n) + skip * inputs.v_at(n); });
        uint32_t operand[4];
        w.pack<kType>(operand);
        mma<kType>(out.at[0], operand, scores.x, scores.y);
        mma<kType>(out.at[1], operand, scores.z, scores.w);
    }

    /* Of the 16 columns from 16 * step. */
    DEVICE void pack_state(int step, uint32_t (&cells)[4]) const {
#pragma unroll
        for (int word = 0; word < 4; word++)
            cells[word] =
                pack_pair<kType>(state[8 * step + 2 * word], state[8 * step + 2 * word + 1]);
    }

    /* Over the chunk, for the same columns. */
    DEVICE void decay_state(const chunk_stage &stage, int step) {
        float4 decays = {stage.decays[0], stage.decays[0], stage.decays[0], stage.decays[0]};
        if constexpr (Kind::kByChannel)
            decays = reinterpret_cast<const sixteen_numbers *>(stage.decays)[step].of_lane(lane);
#pragma unroll
        for (int n = 0; n < 8; n++)
            state[8 * step + n] *= of_value(decays, n);
    }

  private:
    DEVICE state_cells<accumulator_layout> placed_cells() const {
        const uint32_t own =
            read_lane_id(); /* so that these are not kept between loads and stores */
        state_cells<accumulator_layout> cells;
        cells.head = item.head;
        cells.first_row = item.first_row + warp * CHUNK_WARP_ROWS + fragment_row(own);
        cells.first_column = fragment_column(own);
        return cells;
    }
};
