/* A consumer warp: it holds 16 rows of a state as MMA accumulators, and takes chunks in turn. Every
 * matrix of stage.cuh is transposed here, so that the state's rows are the rows of each product. A
 * result in registers is then the next product's A operand, with no trip through shared memory. */
#pragma once

#include "ptx/mma.cuh"
#include "ptx/transpose.cuh"
#include "recurrent/stage.cuh"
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

template <attn_dtype kType, bool kByChannel>
struct chunk_consumer {
    const recur_params &params;
    const chunk_item &item;
    int32_t tile_row;                /* this warp's first, among the item's rows */
    int lane = opaque(lane_index()); /* or it would be read anew for each chunk */
    float skip = strided_load(&params.skip, item.head, 0, 0);
    state_cells<accumulator_layout> state;
    char *output; /* this lane's first place in the current chunk's rows of `out` */
    int32_t
        output_rank; /* that place's token in a chunk, or past them all if it is outside v_dim */

    DEVICE void load_state() {
        state.head = item.head;
        state.first_row = item.first_row + tile_row + fragment_row();
        state.first_column = fragment_column();
        state.load(params, item.request.read_slot);
    }

    /* `first` is among the request's tokens. */
    DEVICE void start_span(int32_t first) {
        const int32_t channel = item.first_row + tile_row + lane % 2 * 6 + fragment_column();
        output_rank = opaque(channel < params.v_dim ? fragment_row() : int32_t{CHUNK_TOKENS});
        output = token_at(&params.out, item.request.first_row + first + fragment_row(), item.head) +
                 2 * channel;
    }

    /* Takes a span's next chunk into the state, and stores its output. */
    template <bool kDelta>
    DEVICE void consume(const chunk_stage &stage, int32_t tokens) {
        rows_by_tokens w, out;
        read_state<kDelta>(stage, w, out);

        uint32_t v[4], operand[4];
        load_matrices_transposed(v, stage.v.square(tile_row, lane));
        const auto v_at = [&](int n) { return half_of<kType>(v[n / 4 + (n & 2)], n % 2); };
        const auto token_of = [&](int n) { return n / 4 * 8 + fragment_column(lane) + n % 2; };
        w.update([&](float recalled, int n) {
            return kDelta ? v_at(n) - recalled * stage.recall_factors[token_of(n)] : v_at(n);
        });
        if constexpr (kDelta) {
            uint32_t solver[4];
            load_matrices_transposed(solver, stage.solver.square(0, lane));
            w.pack<kType>(operand);
            mma<kType>(w.at[0], operand, solver[0], solver[1]);
            mma<kType>(w.at[1], operand, solver[2], solver[3]);
        }

        out.update([&](float read, int n) {
            return read * stage.out_factors[token_of(n)] + skip * v_at(n);
        });
        const uint4 scores = stage.scores[lane];
        w.pack<kType>(operand);
        mma<kType>(out.at[0], operand, scores.x, scores.y);
        mma<kType>(out.at[1], operand, scores.z, scores.w);

        w.update([&](float value, int n) { return value * stage.update_factors[token_of(n)]; });
        w.pack<kType>(operand);
        update_state<0>(stage, operand);
        store_output(out, tokens); /* its latency passes behind the products on either side */
        update_state<1>(stage, operand);
    }

  private:
    /* After the transposes a lane has two channels of a token from each half of the warp's rows.
     * Neighbours swap one pair, so that four lanes store a token's 32 bytes at once. */
    DEVICE void store_output(const rows_by_tokens &out, int32_t tokens) {
        uint32_t words[4];
        out.pack<kType>(words);
#pragma unroll
        for (int word = 0; word < 4; word++)
            words[word] = transposed_matrix(words[word]);
        const bool odd = lane & 1;
#pragma unroll
        for (int half = 0; half < 2; half++, output += 8 * params.out.token_stride) {
            const uint32_t low = words[2 * half];
            const uint32_t high = words[2 * half + 1];
            const uint32_t swapped = __shfl_xor_sync(kAllLanes, odd ? low : high, 1);
            const uint2 channels = {odd ? swapped : low, odd ? high : swapped};
            if (output_rank + 8 * half < tokens)
                *reinterpret_cast<uint2 *>(output) = channels;
        }
    }

    /* S K^T and S Q^T. */
    template <bool kDelta>
    DEVICE void read_state(const chunk_stage &stage, rows_by_tokens &by_keys,
                           rows_by_tokens &by_queries) const {
#pragma unroll
        for (int step = 0; step < CHUNK_QK_DIM / 16; step++) {
            uint32_t cells[4];
#pragma unroll
            for (int word = 0; word < 4; word++) {
                const float *pair = &state.at[word % 2][4 * step + word / 2 * 2];
                cells[word] = pack_pair<kType>(pair[0], pair[1]);
            }
            const auto multiply = [&](rows_by_tokens &sums, const token_tile<CHUNK_QK_DIM> &tile) {
                uint32_t tokens[4];
                load_matrices(tokens, tile.square_by_tokens(16 * step, lane));
                mma<kType>(sums.at[0], cells, tokens[0], tokens[1]);
                mma<kType>(sums.at[1], cells, tokens[2], tokens[3]);
            };
            if constexpr (kDelta)
                multiply(by_keys, stage.k);
            multiply(by_queries, stage.q);
        }
    }

    /* S = S * decay + U^T K, for the first quarter of the columns or for the rest. */
    template <int kPart>
    DEVICE void update_state(const chunk_stage &stage, const uint32_t (&u)[4]) {
        float2 decay = {stage.decays[0], stage.decays[0]};
#pragma unroll
        for (int step = kPart ? 2 : 0; step < (kPart ? CHUNK_QK_DIM / 16 : 2); step++) {
            uint32_t k[4];
            load_matrices_transposed(k,
                                     (kByChannel ? stage.late_k : stage.k).square(16 * step, lane));
#pragma unroll
            for (int half = 0; half < 2; half++) {
                if constexpr (kByChannel)
                    decay = reinterpret_cast<const float2 &>(
                        stage.decays[16 * step + 8 * half + fragment_column(lane)]);
                float *upper = &state.at[0][4 * step + 2 * half];
                float *lower = &state.at[1][4 * step + 2 * half];
                float sums[4] = {upper[0] * decay.x, upper[1] * decay.y, lower[0] * decay.x,
                                 lower[1] * decay.y};
                mma<kType>(sums, u, k[2 * half], k[2 * half + 1]);
                upper[0] = sums[0], upper[1] = sums[1];
                lower[0] = sums[2], lower[1] = sums[3];
            }
        }
    }
};
