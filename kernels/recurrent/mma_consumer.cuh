/* A consumer on mma.sync, for the GPUs without wgmma. */
#pragma once

#include "ptx/transpose.cuh"
#include "recurrent/consumer.cuh"

template <class Kind>
struct mma_consumer : chunk_consumer<Kind> {
    static constexpr attn_dtype kType = Kind::kType;
    using chunk_consumer<Kind>::params;
    using chunk_consumer<Kind>::item;
    using chunk_consumer<Kind>::warp;
    using chunk_consumer<Kind>::lane;
    using chunk_consumer<Kind>::state;

    char *output; /* this lane's first place in the next rows of `out` to be stored */
    /* That place's token in a chunk, or past them all if it is outside v_dim. */
    int32_t output_rank;

    /* Takes so many tokens from `first` into the state, and stores their output. */
    template <bool kDelta>
    DEVICE void consume_span(chunk_ring<Kind> &ring, int32_t first, int32_t tokens) {
        start_output(first);
#pragma unroll 1
        for (; tokens > 0; tokens -= CHUNK_TOKENS, ring = ring.next()) {
            ring.wait_full();
            consume<kDelta>(ring.stage(), min(tokens, CHUNK_TOKENS));
            ring.release();
        }
    }

  private:
    /* `first` is among the request's tokens. */
    DEVICE void start_output(int32_t first) {
        const int32_t channel =
            item.first_row + warp * CHUNK_WARP_ROWS + lane % 2 * 6 + fragment_column(lane);
        output_rank = opaque(channel < params.v_dim ? fragment_row(lane) : int32_t{CHUNK_TOKENS});
        output =
            token_at(&params.out, item.request.first_row + first + fragment_row(lane), item.head) +
            2 * channel;
    }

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

    template <bool kDelta>
    DEVICE void consume(const chunk_stage &stage, int32_t tokens) {
        rows_by_tokens w, out;
        read_state<kDelta>(stage, w, out);
        const auto inputs = this->template load_inputs<kDelta>(stage);
        this->template solve<kDelta>(inputs, w);
        this->finish_output(stage, inputs, w, out);
        uint32_t u[4];
        this->pack_update(stage.update_factors.of_lane(lane), w, u);
        update_state<0, 2>(stage, u);
        store_output(out, tokens); /* its latency passes behind the products on either side */
        update_state<2, kChannelSteps>(stage, u);
    }

    /* S K^T and S Q^T. */
    template <bool kDelta>
    DEVICE void read_state(const chunk_stage &stage, rows_by_tokens &by_keys,
                           rows_by_tokens &by_queries) const {
#pragma unroll
        for (int step = 0; step < kChannelSteps; step++) {
            uint32_t cells[4];
            this->pack_state(step, cells);
            const auto multiply = [&](rows_by_tokens &sums, int first_row) {
                uint32_t tokens[4];
                load_matrices(tokens, stage.kq.square_by_tokens(step, first_row, lane));
                mma<kType>(sums.at[0], cells, tokens[0], tokens[1]);
                mma<kType>(sums.at[1], cells, tokens[2], tokens[3]);
            };
            if constexpr (kDelta)
                multiply(by_keys, kKeyRow);
            multiply(by_queries, kQueryRow);
        }
    }

    /* S = S * decay + U^T K, for some steps' columns. */
    template <int kFirstStep, int kEndStep>
    DEVICE void update_state(const chunk_stage &stage, const uint32_t (&u)[4]) {
#pragma unroll
        for (int step = kFirstStep; step < kEndStep; step++) {
            uint32_t k[4];
            load_matrices_transposed(k, Kind::kByChannel ? stage.late_k.square(step, 0, lane)
                                                         : stage.kq.square(step, kKeyRow, lane));
            this->decay_state(stage, step);
            mma<kType>(state + 8 * step, u, k[0], k[1]);
            mma<kType>(state + 8 * step + 4, u, k[2], k[3]);
        }
    }
};
