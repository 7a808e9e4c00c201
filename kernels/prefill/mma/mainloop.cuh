/* The prefill main loop on mma.sync, as in FlashAttention-2. Each warp owns 16 or 32 rows of the
 * tile. Blocks of K and V pass in turn through a ring of two or three slots in shared memory, and a
 * second thread block on the SM hides the waits that remain. */
#pragma once

#include <type_traits>

#include "common/epilogue.cuh"
#include "common/job.cuh"
#include "common/kv_loader.cuh"
#include "common/mask_spans.cuh"
#include "common/mma_products.cuh"

namespace prefill {

constexpr int kWarps = Traits::kThreads / kWarp;
constexpr int kKeys = Traits::kTileKeys;
constexpr int kWarpRows = Traits::kTileRows / kWarps;
constexpr int kBlocks = kWarpRows / 16;
constexpr int kWarpKeys = kKeys / kWarps; /* the rows of each block of K or V that a warp loads */
using QueryTile = SharedTile<Traits::kTileRows, 2 * Traits::kQkDim>;
using KvTile = SharedTile<kKeys, 2 * kSlotDim>;
using Correction = ScaleCorrection<Codes<>>;

/* Every loader leaves tiles of the operand type. */
using Stored = Codes<Traits::kConverts ? kOperandType : Traits::kKvDtype>;
constexpr bool kStaged = !Traits::kConverts && (!kHasCpAsync || Stored::kPacked > 1);
using AsyncLoader =
    std::conditional_t<Traits::kConverts, CodeLoader<KvTile, kKeys, kWarpKeys, Codes<>>,
                       RunLoader<KvTile, kKeys, kWarpKeys, Reuse::kLikely>>;
using KvLoader =
    std::conditional_t<kStaged, StagedLoader<KvTile, kKeys, kWarpKeys, Reuse::kLikely, Stored>,
                       AsyncLoader>;

constexpr int kSlotBytes = KvLoader::kSlotBytes;
constexpr int kRestBytes = 512; /* shared memory for the job and the queues */
constexpr int kSlots =
    !kStaged && QueryTile::kBytes + 3 * kSlotBytes + kRestBytes <= Traits::kSharedBytes ? 3 : 2;
/* With two slots the next product waits for these copies, so they go ahead of the MMAs. */
constexpr bool kLoadsFirst = kSlots == 2 && !kStaged;

struct Shared {
    char queries[QueryTile::kBytes];
    char slots[kSlots][kSlotBytes];
    StretchedJob job;
    bool done;
};

static_assert(kWarpRows % 16 == 0 && kWarpRows <= kWarp && kWarpKeys % 4 == 0, "see copy_rows");
static_assert(!Traits::kConverts || kWarpKeys % 8 == 0, "see rotate_rows");
static_assert(Traits::kConverts || !MAY_HAVE(ATTN_INPUT_TOKEN_SCALES),
              "prefill applies per-token scales only to converted rows");

DEVICE void mainloop(const run_params &params, Shared &shared, Carry &carry) {
    const int warp = warp_index();
    const work_item &item = shared.job.item;
    const uint32_t queries = shared_address(shared.queries);
    const int first_row = warp * kWarpRows;
    const int first_key = item.keys.begin & -kKeys;
    KvLoader loader(params, shared.job, first_key, warp * kWarpKeys);
    const QueryConverter<QueryTile, kWarpRows> converter(params, item, queries, first_row);
    if constexpr (Traits::kConverts)
        converter.copy();
    else
        copy_rows<QueryTile, kWarpRows>(queries, first_row,
                                        query_address(params, item, first_row + lane_index()), 0,
                                        2 * params.cache.k.dim);
#pragma unroll
    for (int slot = 0; slot < kSlots - 1; slot++)
        loader.load(slot, shared_address(shared.slots[slot]));
    if constexpr (Traits::kConverts) {
        copies_wait<kSlots - 2>();
        converter.convert();
    } else if constexpr (kStaged) {
        copies_commit(); /* of the queries */
    }

    /* Waits for the ring's next slot, which holds K if `index` is 0 and V if it is 1, and calls
     * use(tile). Around that call it starts a later load into the slot before, which all warps have
     * finished reading. */
    int slot = 0;
    const auto consume_slot = [&](int index, int key, auto use) {
        const uint32_t free = shared_address(shared.slots[slot ? slot - 1 : kSlots - 1]);
        copies_wait<kSlots - 2>();
        loader.finish(index, shared_address(shared.slots[slot]), key);
        __syncthreads();
        if constexpr (kLoadsFirst)
            loader.load(index + kSlots - 1, free);
        else
            loader.begin(index + kSlots - 1, free);
        use(shared_address(shared.slots[slot]));
        if constexpr (!kLoadsFirst)
            loader.end(index + kSlots - 1, free);
        slot = slot + 1 < kSlots ? slot + 1 : 0;
    };

    Softmax softmax[kBlocks];
    float out[kBlocks][Traits::kVDim / 2] = {};
    Correction corrections[kBlocks];
#pragma unroll 1
    for (int key = first_key; key < item.keys.end; key += kKeys) {
        float scores[kBlocks][kKeys / 2];
        consume_slot(0, key, [&](uint32_t keys) {
            mma_qk<LeadingChannels<KvTile, Codes<>, Traits::kQkDim>>(
                scores, keys, [&](uint32_t (&operand)[4], int block, int step) {
                    load_operand<QueryTile>(operand, queries, first_row + 16 * block, step);
                });
            if (Correction::applies(params.cache.k_slots)) {
#pragma unroll
                for (int block = 0; block < kBlocks; block++)
                    corrections[block].apply_to_scores(scores[block], keys + KvTile::kBytes);
            }
        });
        const float scale = ScorePolicy(params, shared.job, first_row).apply(scores, key);
        Rescale rescales[kBlocks];
        bool may_rise = false;
#pragma unroll
        for (int block = 0; block < kBlocks; block++) {
            may_rise |= softmax[block].max_may_rise(scores[block], scale);
            rescales[block] = softmax[block].unchanged();
        }
        if (RARELY(__any_sync(kAllLanes, may_rise))) {
#pragma unroll
            for (int block = 0; block < kBlocks; block++) {
                rescales[block] = softmax[block].update_max(scores[block], scale);
                rescales[block].apply(out[block]);
            }
        }
        /* The exponentials are here, with no branch before PV, so that they fill the gaps between
         * its MMAs. */
        consume_slot(1, key, [&](uint32_t tile) {
            uint32_t probs[kBlocks][kKeys / 16][4];
#pragma unroll
            for (int block = 0; block < kBlocks; block++) {
                softmax[block].exponentiate(scores[block], scale, rescales[block]);
                if (Correction::applies(params.cache.v_slots))
                    corrections[block].apply_to_probs(scores[block], out[block], rescales[block],
                                                      tile + KvTile::kBytes);
                pack_probs(probs[block], scores[block]);
            }
            mma_pv<LeadingChannels<KvTile, Codes<>, Traits::kVDim>>(out, tile, probs);
        });
    }
    copies_wait<0>();
    loader.close();
    if constexpr (Traits::kConverts)
        __syncthreads(); /* any warp's close() may have spoiled the item */
#pragma unroll
    for (int block = 0; block < kBlocks; block++) {
        if (Correction::applies(params.cache.v_slots))
            corrections[block].finish(out[block]);
        shared.job.merge_stretches(carry, out[block], softmax[block], block);
    }
#pragma unroll
    for (int block = 0; block < kBlocks; block++)
        store_rows(out[block], params, item, first_row + 16 * block,
                   [&](int half) { return softmax[block].row_state(half); });
}

DEVICE void open_job(const run_params &params, StretchedJob &job) {
    key_range clear = {};
    if (run_has_mask_spans(&params))
        narrow_to_mask(params, job.item, clear);
    job.open(params);
    if (run_has_mask_spans(&params) && lane_index() == 0 && scale_suffices(params, job.scale))
        ScorePolicy<StretchedJob>::unmask(params, job, clear);
}

/* Works until the prefill queue is empty. The whole thread block calls it. */
DEVICE void run(const run_params &params, const Queues &queues, Shared &shared, Carry &carry) {
    for (bool first = true;; first = false) {
        __syncthreads();
        if (warp_index() == 0 && (first || !shared.job.next_stretch())) {
            __syncwarp(); /* every lane has read the last job */
            const int ticket = next_prefill_ticket(params, queues, first);
            if (lane_index() == 0)
                shared.done = ticket >= queues.prefill.tickets;
            if (ticket < queues.prefill.tickets) {
                shared.job.find(params, QUEUE_PREFILL, queues.prefill.entries, ticket);
                open_job(params, shared.job);
            }
        }
        __syncthreads();
        if (shared.done)
            break;
        mainloop(params, shared, carry);
    }
    __syncthreads();
}

} // namespace prefill
