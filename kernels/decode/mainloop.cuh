/* The decode main loop: one warp's pass over its share of a decode item's keys, on mma.sync.
 *
 * The warp has one or two blocks of 16 rows. Blocks of 16 or 32 keys come by cp.async, K and V in
 * turn, through a ring in shared memory that is the warp's own, so it waits for no other warp. On
 * sm75 the blocks under way are in registers instead. */
#pragma once

#include <algorithm>
#include <type_traits>

#include "common/job.cuh"
#include "common/kv_loader.cuh"
#include "common/mma_products.cuh"
#include "decode/queries.cuh"
#include "decode/rope.cuh"

namespace decode {

/* The block's last kWarps warps work on the decode queue. */
constexpr int kWarps = Traits::kDecodeWarps;
constexpr int kFirstWarp = Traits::kThreads / kWarp - kWarps;
constexpr bool kHasCodes = kBytesOf<Traits::kKvDtype> == 1;

DEVICE bool has_this_warp() {
    return kFirstWarp == 0 || warp_index() >= kFirstWarp;
}

/* The size of a warp's ring. A deeper one would only lengthen the memory system's queues, which
 * then serves SMs less fairly and starves prefill. The spare bytes hold per-token scales and
 * queries. No ring exceeds its warp's share of shared memory, less 256 bytes for the job. */
constexpr int kTileBytes = Traits::kSharedBytes / kWarps > 16384 ? 16384 : 12288;
constexpr int kScaleBytes = MAY_HAVE(ATTN_INPUT_TOKEN_SCALES) ? 3072 : 2048;
constexpr int kStagedBytes = kStagesQueries ? kMostBlocks * QueryTile::kBytes : 0;
constexpr int kSpareBytes = kStagesQueries         ? kHasCodes * kScaleBytes + kStagedBytes
                            : Traits::kQkDim < 256 ? kScaleBytes
                                                   : 8704;
constexpr int kRingBytes = std::min(kTileBytes + kSpareBytes, Traits::kSharedBytes / kWarps - 256);
constexpr int kMostSlots = 8;

/* The ring's layout when the products read K and V as `Format`, and if kRotates, rotate K. */
template <class Format, bool kRotates>
struct Pipeline {
    static constexpr int kKeys = Format::kPacked > 1 ? Traits::kDecodeKeys : 16;
    using Tile = SharedTile<kKeys, 2 * kSlotDim / Format::kPacked>;
    static constexpr bool kStaged = !kHasCpAsync && !Traits::kConverts && !kScalesByGroup;
    /* A staged load need not wait for its slot, so it starts before the product that reads the
     * slot. At dim 256 registers hold only one load, and only between products. */
    static constexpr bool kLoadsFirst = kStaged && Traits::kQkDim < 256;
    using AsyncLoader = std::conditional_t<Format::kPacked == 1 && (kRotates || !Traits::kConverts),
                                           RunLoader<Tile, kKeys, kKeys, Reuse::kNever>,
                                           CodeLoader<Tile, kKeys, kKeys, Format>>;
    using KvLoader =
        std::conditional_t<kStaged, StagedLoader<Tile, kKeys, kKeys, Reuse::kNever>, AsyncLoader>;

    /* A slot holds one block of keys or of values, and a load is under way for each slot. Rotating
     * codes is bound by arithmetic, and needs only half the ring. */
    static constexpr int kSlotBytes = KvLoader::kSlotBytes;
    static constexpr int kLoadBytes = kTileBytes / (kRotates && Format::kPacked > 1 ? 2 : 1);
    static constexpr int kSlots =
        kStaged ? 1 + kLoadsFirst
                : std::min({kLoadBytes / Tile::kBytes, (kRingBytes - kStagedBytes) / kSlotBytes,
                            kMostSlots});
    /* A slot's scales by group are decoded among the products of the slot before, which hide that
     * chain of dependent steps. */
    static constexpr bool kFinishesAhead = kScalesByGroup && kSlots >= 4;
    /* After the slots come a KeyRotator's table, and room for queries. */
    static constexpr int kTableAt = kSlots * kSlotBytes;
    static constexpr int kQueriesAt = (kTableAt + (kRotates ? kRateTableBytes : 0) + 127) & -128;
    static constexpr int kQueryRoom = kRingBytes - kQueriesAt;

    static_assert(kStaged || kSlots >= 2, "the ring must hold a block's keys and values");
    static_assert(kQueryRoom >= 0, "the spare bytes must hold the table");
};

/* A warp's unnormalised output and softmax states, which it leaves in its ring for the team to
 * merge. The padding of each row spreads the rows over the banks. */
struct alignas(16) Result {
    float out[Traits::kDecodeRows][Traits::kVDim + 8];
    softmax_state states[Traits::kDecodeRows];
    int next_ticket;
};

union alignas(128) Ring {
    char bytes[kRingBytes];
    Result result;
};

/* In some kernels, whatever ptxas derives from lane_index() before the main loop would spill. */
DEVICE int lane_after_loop() {
    return kScalesByGroup || kMostBlocks > 1 ? fresh_lane() : lane_index();
}

template <int kPacked>
DEVICE void store_result(Result &result, const float (&out)[Traits::kVDim / 2],
                         const Softmax &softmax, const work_item &item, int first_row) {
    const int lane = lane_after_loop();
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const softmax_state state = item_state(&item, softmax.row_state(half));
        const int own_row = first_row + lane / 4 + 8 * half;
        if (own_row >= item.rows)
            continue;
        result.states[own_row] = state;
        struct alignas(8 * kPacked) Neighbours {
            float at[2 * kPacked];
        };
        Neighbours *row = reinterpret_cast<Neighbours *>(result.out[own_row]);
#pragma unroll
        for (int chunk = 0; chunk < Traits::kVDim / 8 / kPacked; chunk++) {
            Neighbours own;
#pragma unroll
            for (int i = 0; i < 2 * kPacked; i++)
                own.at[i] = out[accumulator_index<kPacked>(chunk, half, i)];
            row[4 * chunk + lane % 4] = own;
        }
    }
}

/* The lowering that the job's e8m0 scales need, if its output has a NaN: see GroupScales. */
template <int kKeys, int kBlocks, int kCount>
DEVICE int needed_lowering(const run_params &params, const Job &job,
                           const float (&out)[kBlocks][kCount]) {
    float total = 0;
#pragma unroll
    for (int i = 0; i < kBlocks * kCount; i++)
        total += out[i / kCount][i % kCount];
    if (!RARELY(__any_sync(kAllLanes, isnan(total))))
        return 0;
    const cache_view &cache = params.cache;
    const work_item &item = job.item;
    int most = 0;
#pragma unroll 1
    for (int key = item.keys.begin + read_lane_id(); key < item.keys.end; key += kWarp) {
        const kv_place place = key_place(params, item, job.inputs.source, item.keys, key);
        if (place.slot >= 0 && kv_page_is_valid(&cache, place.page, item.request, nullptr))
            most = max(most, max(GroupScales<kKeys>::lowering_for(cache.k_slots, cache.k.dim, place,
                                                                  item.head),
                                 GroupScales<kKeys>::lowering_for(cache.v_slots, cache.v.dim, place,
                                                                  item.head)));
    }
    return uniform(warp_max(most));
}

/* A value for each of a warp's blocks of rows. */
template <int kBlocks, class Make>
DEVICE auto for_blocks(Make make) {
    struct Values {
        decltype(make(0)) of[kBlocks];
    };
    if constexpr (kBlocks == 1)
        return Values{{make(0)}};
    else
        return Values{{make(0), make(1)}};
}

/* One warp's pass over job.item.keys. It leaves a Result in the ring and gives 0, unless it must be
 * run again with the `lowering` that it gives. */
template <class Format, bool kRotates = false, int kBlocks = 1>
DEVICE int mainloop(const run_params &params, const StretchedJob &job, Ring &ring, Carry &carry,
                    int lowering = 0) {
    using Pipe = Pipeline<Format, kRotates>;
    using Tile = typename Pipe::Tile;
    using Correction = ScaleCorrection<Format>;
    constexpr int kKeys = Pipe::kKeys;
    constexpr int kSlots = Pipe::kSlots;
    const work_item &item = job.item;
    const uint32_t slots = shared_address(ring.bytes);
    const KeyRotator<Tile, Format> rotator(params.rope, slots + Pipe::kTableAt);
    const int first_key = item.keys.begin & -kKeys;
    typename Pipe::KvLoader loader(params, job, first_key, 0);
    if constexpr (kScalesByGroup)
        loader.lowering = lowering;
    Queries<Format::kPacked, kBlocks, Pipe::kQueryRoom> queries(slots + Pipe::kQueriesAt);
    if constexpr (kRotates)
        rotator.template begin<QueryTile>(queries.held[0], slots);
    else
        queries.begin(params, item, slots);
    constexpr int kUnrolled = Pipe::kStaged ? kSlots : 1; /* registers need constant indices */
#pragma unroll kUnrolled
    for (int slot = 0; slot < kSlots; slot++) {
        /* Slots past the last key stay unfilled: a short item would spend longer on filling a deep
         * ring with zeros than on its keys. */
        if (Format::kPacked > 1 && !Pipe::kStaged && first_key + slot / 2 * kKeys >= item.keys.end)
            copies_commit();
        else
            loader.load(slot, slots + slot * Pipe::kSlotBytes);
    }
    queries.template finish<kSlots - 1>();
    const auto unscale = for_blocks<kBlocks>([&](int block) { return queries.convert(block); });
    auto correction =
        for_blocks<kBlocks>([&](int block) { return Correction(queries.held[block]); });
    queries.park();
    const auto query = [&](uint32_t (&to)[4], int block, int step) {
        queries.get(to, block, step);
    };

    /* Waits for the ring's next slot, which holds K if `index` is 0 and V if it is 1. Calls
     * use(tile), and starts a later load for the same slot as soon as it can. */
    int slot = 0;
    const auto consume_slot = [&](int index, int key, auto use) {
        const uint32_t tile = slots + slot * Pipe::kSlotBytes;
        slot = slot + 1 < kSlots ? slot + 1 : 0;
        copies_wait<kSlots - 1 - Pipe::kFinishesAhead>();
        if constexpr (!Pipe::kFinishesAhead) {
            loader.finish(index, tile, key);
            __syncwarp();
        }
        if constexpr (Pipe::kLoadsFirst)
            loader.load(index + kSlots, tile);
        use(tile);
        if constexpr (Pipe::kFinishesAhead)
            loader.finish(index + 1, slots + slot * Pipe::kSlotBytes, key + index * kKeys);
        __syncwarp();
        if constexpr (!Pipe::kLoadsFirst)
            loader.load(index + kSlots, tile);
    };
    if constexpr (Pipe::kFinishesAhead) {
        copies_wait<kSlots - 1>();
        loader.finish(0, slots, first_key);
        __syncwarp();
    }

    auto rows = for_blocks<kBlocks>([&](int block) {
        return ScorePolicy<Job>::DecodeRows<kKeys / 2>({params, job, 16 * block}, first_key);
    });
    Softmax softmax[kBlocks];
    float out[kBlocks][Traits::kVDim / 2] = {};
#pragma unroll 1
    for (int key = first_key; key < item.keys.end; key += kKeys) {
        float scores[kBlocks][kKeys / 2];
        consume_slot(0, key, [&](uint32_t tile) {
            if constexpr (kRotates) {
                rotator.qk(scores[0], tile, key, query);
            } else {
                mma_qk<LeadingChannels<Tile, Format, Traits::kQkDim>, Format>(
                    scores, tile, query, BlockScales<kKeys>(tile + Tile::kBytes));
                if (Correction::applies(params.cache.k_slots)) {
#pragma unroll
                    for (int block = 0; block < kBlocks; block++)
                        correction.of[block].apply_to_scores(scores[block], tile + Tile::kBytes);
                }
            }
        });
        Rescale rescale[kBlocks];
#pragma unroll
        for (int block = 0; block < kBlocks; block++) {
            unscale.of[block].apply(scores[block]);
            BlockScales<kKeys>::restore(scores[block], lowering);
            const float scale = rows.of[block].apply(scores[block], key);
            rescale[block] = softmax[block].step(scores[block], scale);
            rescale[block].apply(out[block]);
        }
        consume_slot(1, key, [&](uint32_t tile) {
            uint32_t probs[kBlocks][kKeys / 16][4];
#pragma unroll
            for (int block = 0; block < kBlocks; block++) {
                if (Correction::applies(params.cache.v_slots))
                    correction.of[block].apply_to_probs(scores[block], out[block], rescale[block],
                                                        tile + Tile::kBytes);
                pack_probs(probs[block], scores[block]);
            }
            mma_pv<LeadingChannels<Tile, Format, Traits::kVDim>, Format>(
                out, tile, probs, BlockScales<kKeys>(tile + Tile::kBytes));
        });
    }
    warp_copies_wait<0>();
    loader.close();
    if (Correction::applies(params.cache.v_slots)) {
#pragma unroll
        for (int block = 0; block < kBlocks; block++)
            correction.of[block].finish(out[block]);
    }
    if constexpr (kScalesByGroup && kBf16) {
        if (const int needed = needed_lowering<kKeys>(params, job, out); needed > lowering)
            return needed;
    }
#pragma unroll
    for (int block = 0; block < kBlocks; block++) {
        BlockScales<kKeys>::restore(out[block], lowering);
        job.merge_stretches(carry, out[block], softmax[block], block);
        store_result<Format::kPacked>(ring.result, out[block], softmax[block], item, 16 * block);
    }
    return 0;
}

/* Whether K and V have the same format, no split keys, and rows that are aligned or can be shifted.
 * The products can then read them as they are stored, with no conversion in shared memory. */
DEVICE bool has_bare_rows(const cache_view &cache) {
    return cache.k.dtype == cache.v.dtype && !cache.k_tail.dim &&
           (rows_are_chunks(cache) || format_has_bits(cache.k.dtype, 8));
}

/* Whether an item takes two blocks of rows. On a 16-bit cache memory hides an idle block, and a
 * second loop would push the kernel's end past the code that comes with its launch. */
DEVICE bool is_tall(const work_item &item) {
    return kMostBlocks > 1 && (!kHasCodes || uniform(item.rows) > 16);
}

/* Runs the main loop for the cache's format. A converting kernel holds one loop for each quantised
 * format, two that rotate 16-bit and 4-bit keys in registers, and one that converts in shared
 * memory for every other case. */
template <attn_dtype kKvDtype>
DEVICE void dispatch_mainloop(const run_params &params, const StretchedJob &job, Ring &ring,
                              Carry &carry) {
    if constexpr (kKvDtype != ATTN_DTYPE_DEFAULT) {
        using Format = Codes<kKvDtype>;
        int lowering = 0;
        do
            lowering = is_tall(job.item) ? mainloop<Format, false, kMostBlocks>(params, job, ring,
                                                                                carry, lowering)
                                         : mainloop<Format>(params, job, ring, carry, lowering);
        while (RARELY(lowering));
    } else {
        const QueryConverter<QueryTile> queries(params, job.item, shared_address(ring.bytes), 0);
        queries.copy();
        copies_commit();
        copies_wait<0>();
        queries.convert();
        const cache_view &cache = params.cache;
        const attn_dtype bare = has_bare_rows(cache) ? cache.k.dtype : ATTN_DTYPE_DEFAULT;
        const bool has_scales = has_token_scales(cache.k_slots) || has_token_scales(cache.v_slots);
        if (bare == kOperandType && !has_scales && can_rotate_in_registers<Codes<>>(params))
            mainloop<Codes<>, true>(params, job, ring, carry);
        else if (bare == ATTN_U4X2 && can_rotate_in_registers<Codes<ATTN_U4X2>>(params))
            mainloop<Codes<ATTN_U4X2>, true>(params, job, ring, carry);
        else if (bare && bare != kOperandType && !params.rope.pairs)
            with_codes(bare,
                       [&](auto format) { mainloop<decltype(format)>(params, job, ring, carry); });
        else
            mainloop<Codes<>>(params, job, ring, carry);
    }
}

} // namespace decode
