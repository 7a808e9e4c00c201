/* Two blocks that hold halves of one head's rows, and share the preparing of its chunks.
 *
 * With decays by channel, producers are what a single prompt waits for. So in a cluster of two,
 * each block's producer of a stage takes one slab of the channels. It sends the other its slab of
 * the tiles and its part of the products, and both finish the chunk for their own consumers. */
#pragma once

#include "ptx/cluster.cuh"
#include "ptx/remote.cuh"
#include "recurrent/products.cuh"

struct stage_partner {
    static constexpr int kKqBytes = sizeof(chunk_stage::kq) / kSlabs;
    static constexpr int kLateBytes = sizeof(chunk_stage::late_k) / kSlabs;
    static constexpr int kDecayBytes = sizeof(chunk_stage::decays) / kSlabs;
    static constexpr int kSlabBytes = kKqBytes + kLateBytes + kDecayBytes;

    chunk_stage &stage;
    uint32_t lap_parity;
    int own_slab = cluster_rank();
    RemoteBlock other = {1 - own_slab};

    /* Afterwards the stage has the other slab's products. Its tiles count towards `full`. */
    template <attn_dtype kType>
    DEVICE void exchange(const chunk_products<kType> &products) const {
        products.set_aside(stage, [&](float4 *place, float4 sums) {
            other.store(place, sums, stage.products_sent);
        });
        fence_async_proxy();
        __syncwarp();
        if (elect_one()) {
            send(&stage.kq, kKqBytes);
            send(&stage.late_k, kLateBytes);
            send(stage.decays, kDecayBytes);
        }
        stage.products_sent.arrive_expecting(sizeof stage.other_products);
        stage.products_sent.wait(lap_parity);
    }

    /* Once both stages are empty, this block's copies have been read, and it may send the next. */
    DEVICE void say_empty() const {
        other.arrive(stage.partner_empty);
    }

    DEVICE void wait_empty() const {
        stage.partner_empty.wait(lap_parity);
    }

  private:
    DEVICE void send(const void *slabs, int bytes) const {
        other.copy(static_cast<const char *>(slabs) + own_slab * bytes, bytes, stage.full);
    }
};
