/* A consumer on wgmma. A chunk is a chain of three products: the state is read, W is solved for,
 * and the state is updated. A warp issues in order, so each instruction here lengthens that chain.
 * The output is therefore left in the stage, in v's place, and the producer stores it. */
#pragma once

#include "ptx/transposed_store.cuh"
#include "ptx/wgmma.cuh"
#include "recurrent/consumer.cuh"

template <class Kind>
struct wgmma_consumer : chunk_consumer<Kind> {
    static constexpr attn_dtype kType = Kind::kType;
    using chunk_consumer<Kind>::state;
    using chunk_consumer<Kind>::lane;
    using typename chunk_consumer<Kind>::solver_inputs;

    /* Takes so many tokens into the state. */
    template <bool kDelta>
    DEVICE void consume_span(chunk_ring<Kind> &ring, int32_t, int32_t tokens) {
        uint32_t cells[kChannelSteps][4];
        float read[16];
        ring.wait_full();
        wgmma_wait<0>(); /* none is pending, but ptxas would otherwise add a wait to the loop */
        pin(state);
        /* The loop ends on the decay, or ptxas would put that after the wait for the reading. */
        solver_inputs inputs = this->template load_inputs<kDelta>(ring.stage());
        start_reading(ring.stage(), cells, read);
        decay(ring.stage());
#pragma unroll 1
        while (true) {
            finish_chunk<kDelta>(ring, tokens, inputs, cells, read);
            tokens -= CHUNK_TOKENS;
            if (tokens <= 0)
                break;
            inputs = this->template load_inputs<kDelta>(ring.stage());
            start_reading(ring.stage(), cells, read);
            decay(ring.stage());
        }
    }

  private:
    /* In a cluster, an address also says which block it is of. */
    template <class Tile>
    static DEVICE Descriptor descriptor_of(const Tile &tile) {
        return Descriptor::of(shared_address(&tile) % (1 << 18), Tile::Layout::kSlabBytes);
    }

    DEVICE void pack(uint32_t (&cells)[kChannelSteps][4]) const {
#pragma unroll
        for (int step = 0; step < kChannelSteps; step++)
            this->pack_state(step, cells[step]);
    }

    DEVICE void decay(const chunk_stage &stage) {
#pragma unroll
        for (int step = 0; step < kChannelSteps; step++)
            this->decay_state(stage, step);
    }

    /* read = S [K; Q]^T. The product takes a rounded copy, so the state may decay meanwhile. */
    DEVICE void start_reading(const chunk_stage &stage, uint32_t (&cells)[kChannelSteps][4],
                              float (&read)[16]) const {
        using Layout = typename decltype(stage.kq)::Layout;
        const Descriptor tokens = descriptor_of(stage.kq);
        pack(cells);
        pin(cells);
        wgmma_fence();
        wgmma_qk<kType, false>(read, cells[0], tokens.at(0));
#pragma unroll
        for (int step = 1; step < kChannelSteps; step++)
            wgmma_qk<kType, true>(read, cells[step], tokens.at(step_offset<Layout>(step)));
        wgmma_commit();
    }

    /* state += U^T K. */
    DEVICE void start_updating(const chunk_stage &stage, uint32_t (&u)[1][4]) {
        const Descriptor keys =
            Kind::kByChannel ? descriptor_of(stage.late_k) : descriptor_of(stage.kq);
        pin(u);
        wgmma_fence();
        wgmma_pv<kType>(state, u[0], keys.at(0), 1);
        wgmma_commit();
    }

    /* All from the end of the reading on. It leaves the ring at the next stage, which is full if
     * the span has more than this chunk. */
    template <bool kDelta>
    DEVICE void finish_chunk(chunk_ring<Kind> &ring, int32_t tokens, const solver_inputs &inputs,
                             uint32_t (&cells)[kChannelSteps][4], float (&read)[16]) {
        const chunk_stage &stage = ring.stage();
        const float4 update_factors = stage.update_factors.of_lane(lane);
        wgmma_wait<0>();
        pin(read);
        pin(cells);
        rows_by_tokens w, out;
        w.update([&](float, int n) { return read[n]; });
        out.update([&](float, int n) { return read[8 + n]; });
        this->template solve<kDelta>(inputs, w);
        uint32_t u[1][4], words[4];
        this->pack_update(update_factors, w, u[0]);
        /* An mma.sync that came after the update would wait for it. */
        this->finish_output(stage, inputs, w, out);
        out.pack<kType>(words);
        store_matrices_transposed(words, stage.v.square_by_tokens(this->warp, 0, lane));
        start_updating(stage, u);
        const chunk_ring<Kind> next = ring.next();
        if (tokens > CHUNK_TOKENS)
            next.wait_full();
        wgmma_wait<0>();
        pin(state);
        pin(u);
        ring.release();
        ring = next;
    }
};
