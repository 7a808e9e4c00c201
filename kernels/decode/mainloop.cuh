/* The decode main loop: one warp's pass over its share of a decode item's keys, on mma.sync.
 *
 * The warp holds Q in registers. Blocks of 16 or 32 keys come by cp.async, K and V in turn, through
 * a ring in shared memory that is the warp's own, so it waits for no other warp. On sm75
 * the blocks under way are in registers instead. */
#pragma once

#include <algorithm>
#include <type_traits>

#include "common/job.cuh"
#include "common/kv_loader.cuh"
#include "common/mma_products.cuh"
#include "decode/rope.cuh"
#include "formats/query_range.cuh"

namespace decode {

constexpr int kWarps = Traits::kDecodeWarps;
constexpr int kSteps = Traits::kQkDim / 16;

static_assert(Traits::kDecodeRows == 16, "an item has the rows of one MMA");

/* The block's last kWarps warps work on the decode queue. */
DEVICE bool has_this_warp() {
    constexpr int kOthers = Traits::kThreads / kWarp - kWarps;
    return kOthers == 0 || warp_index() >= kOthers;
}

/* The size of a warp's ring. A deeper one would only lengthen the memory system's queues, which
 * then serves SMs less fairly and starves prefill. The spare bytes hold per-token scales and the
 * query operands that do not fit in registers. No ring exceeds its warp's share of shared memory,
 * less 256 bytes for the job. */
constexpr int kTileBytes = Traits::kSharedBytes / kWarps > 16384 ? 16384 : 12288;
constexpr int kScaleBytes = MAY_HAVE(ATTN_INPUT_TOKEN_SCALES) ? 3072 : 2048;
constexpr int kSpareBytes = Traits::kQkDim < 256 ? kScaleBytes : 8704;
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
                : std::min({kLoadBytes / Tile::kBytes, kRingBytes / kSlotBytes, kMostSlots});
    /* A slot's scales by group are decoded among the products of the slot before, which hide that
     * chain of dependent steps. */
    static constexpr bool kFinishesAhead = kScalesByGroup && kSlots >= 4;
    /* After the slots come a KeyRotator's table, and at dim 256, where registers are short, as many
     * of Q's operands as fit. */
    static constexpr int kTableAt = kSlots * kSlotBytes;
    static constexpr int kParkedAt = kTableAt + (kRotates ? kRateTableBytes : 0);
    static constexpr int kParkedSteps =
        Traits::kQkDim == 256
            ? std::min<int>(kSteps, (kRingBytes - kParkedAt) / (kWarp * sizeof(uint4)))
            : 0;

    static_assert(kStaged || kSlots >= 2, "the ring must hold a block's keys and values");
    static_assert(kParkedAt <= kRingBytes, "the spare bytes must hold the table");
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

using QueryTile = SharedTile<Traits::kDecodeRows, 2 * Traits::kQkDim>;

/* Loads Q as MMA operands, in the channel order that suits the keys' format. A converting kernel
 * has put Q in a QueryTile at `ring`. Other kernels read it from global memory. */
template <int kPacked>
DEVICE void load_queries(uint32_t (&q)[kSteps][4], const run_params &params, const work_item &item,
                         uint32_t ring) {
    using Run = QueryChannels<kPacked>;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const char *row = query_address(params, item, lane_row(half));
        const int dim = row ? params.cache.k.dim : 0;
#pragma unroll
        for (int chunk = 0; chunk < Traits::kQkDim / 8 / kPacked; chunk++) {
            const int at = (4 * chunk + lane_index() % 4) * sizeof(Run);
            Run run = {};
            if constexpr (Traits::kConverts)
                run = shared_at<Run>(ring + QueryTile::byte_offset(lane_row(half), at));
            else if (8 * kPacked * chunk < dim)
                run = Run::template load<Traits::kQDtype>(row, 4 * chunk + lane_index() % 4);
#pragma unroll
            for (int i = chunk * kPacked; i < (chunk + 1) * kPacked; i++)
                q[i / 2][half + i % 2 * 2] = run.pair(i % kPacked);
        }
    }
    if constexpr (Traits::kConverts)
        __syncwarp();
}

/* If kScalesQueries, converts Q to f16. The result is to be applied to every block of scores. */
DEVICE Rescale convert_queries(uint32_t (&q)[kSteps][4]) {
    Rescale unscale = {kScalesQueries};
#pragma unroll
    for (int half = 0; kScalesQueries && half < 2; half++)
        unscale.factor[half] = scale_to_f16<4, 2 * kSteps>(
            [&](int i) -> uint32_t & { return q[i / 2][i % 2 * 2 + half]; });
    return unscale;
}

template <int kPacked>
DEVICE void store_result(Result &result, const float (&out)[Traits::kVDim / 2],
                         const Softmax &softmax, const work_item &item) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const softmax_state state = item_state(&item, softmax.row_state(half));
        if (lane_row(half) >= item.rows)
            continue;
        /* With scales by group at dim 256, an address made before the loop would spill. */
        result.states[kScalesByGroup ? read_lane_id() / 4 + 8 * half : lane_row(half)] = state;
        struct alignas(8 * kPacked) Neighbours {
            float at[2 * kPacked];
        };
        Neighbours *row = reinterpret_cast<Neighbours *>(result.out[lane_row(half)]);
#pragma unroll
        for (int chunk = 0; chunk < Traits::kVDim / 8 / kPacked; chunk++) {
            Neighbours own;
#pragma unroll
            for (int i = 0; i < 2 * kPacked; i++)
                own.at[i] = out[accumulator_index<kPacked>(chunk, half, i)];
            row[4 * chunk + lane_index() % 4] = own;
        }
    }
}

/* The lowering that the job's e8m0 scales need, if its output has a NaN: see GroupScales. */
template <int kKeys>
DEVICE int needed_lowering(const run_params &params, const Job &job,
                           const float (&out)[Traits::kVDim / 2]) {
    float total = 0;
#pragma unroll
    for (const float sum : out)
        total += sum;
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

/* One warp's pass over job.item.keys. It leaves a Result in the ring and gives 0, unless it must be
 * run again with the `lowering` that it gives. */
template <class Format, bool kRotates = false>
DEVICE int mainloop(const run_params &params, const StretchedJob &job, Ring &ring, Carry &carry,
                    int lowering = 0) {
    using Pipe = Pipeline<Format, kRotates>;
    using Tile = typename Pipe::Tile;
    using Correction = ScaleCorrection<Format>;
    constexpr int kKeys = Pipe::kKeys;
    constexpr int kSlots = Pipe::kSlots;
    const work_item &item = job.item;
    const uint32_t slots = shared_address(ring.bytes);
    uint4 *parked = reinterpret_cast<uint4 *>(ring.bytes + Pipe::kParkedAt) + lane_index();
    const KeyRotator<Tile, Format> rotator(params.rope, slots + Pipe::kTableAt);
    const int first_key = item.keys.begin & -kKeys;
    typename Pipe::KvLoader loader(params, job, first_key, 0);
    if constexpr (kScalesByGroup)
        loader.lowering = lowering;
    uint32_t q[kSteps][4];
    if constexpr (kRotates)
        rotator.template begin<QueryTile>(q, slots);
    else
        load_queries<Format::kPacked>(q, params, item, slots);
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
    const Rescale unscale = convert_queries(q);
    Correction correction(q);
#pragma unroll
    for (int step = 0; step < Pipe::kParkedSteps; step++)
        parked[step * kWarp] = {q[step][0], q[step][1], q[step][2], q[step][3]};
    const auto query = [&](uint32_t (&operand)[4], int, int step) {
        const uint4 from = step < Pipe::kParkedSteps
                               ? parked[step * kWarp]
                               : uint4{q[step][0], q[step][1], q[step][2], q[step][3]};
        memcpy(operand, &from, sizeof operand);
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

    typename ScorePolicy<Job>::template DecodeRows<kKeys / 2> rows({params, job, 0}, first_key);
    Softmax softmax;
    float out[1][Traits::kVDim / 2] = {};
#pragma unroll 1
    for (int key = first_key; key < item.keys.end; key += kKeys) {
        float scores[1][kKeys / 2];
        consume_slot(0, key, [&](uint32_t tile) {
            if constexpr (kRotates) {
                rotator.qk(scores[0], tile, key, query);
            } else {
                mma_qk<LeadingChannels<Tile, Format, Traits::kQkDim>, Format>(
                    scores, tile, query, BlockScales<kKeys>(tile + Tile::kBytes));
                if (Correction::applies(params.cache.k_slots))
                    correction.apply_to_scores(scores[0], tile + Tile::kBytes);
            }
        });
        unscale.apply(scores[0]);
        BlockScales<kKeys>::restore(scores[0], lowering);
        const float scale = rows.apply(scores, key);
        const Rescale rescale = softmax.step(scores[0], scale);
        rescale.apply(out[0]);
        consume_slot(1, key, [&](uint32_t tile) {
            if (Correction::applies(params.cache.v_slots))
                correction.apply_to_probs(scores[0], out[0], rescale, tile + Tile::kBytes);
            uint32_t probs[1][kKeys / 16][4];
            pack_probs(probs[0], scores[0]);
            mma_pv<LeadingChannels<Tile, Format, Traits::kVDim>, Format>(
                out, tile, probs, BlockScales<kKeys>(tile + Tile::kBytes));
        });
    }
    warp_copies_wait<0>();
    loader.close();
    if (Correction::applies(params.cache.v_slots))
        correction.finish(out[0]);
    if constexpr (kScalesByGroup && kBf16) {
        if (const int needed = needed_lowering<kKeys>(params, job, out[0]); needed > lowering)
            return needed;
    }
    BlockScales<kKeys>::restore(out[0], lowering);
    job.merge_stretches(carry, out[0], softmax);
    store_result<Format::kPacked>(ring.result, out[0], softmax, item);
    return 0;
}

/* Whether K and V have the same format, no split keys, and rows that are aligned or can be shifted.
 * The products can then read them as they are stored, with no conversion in shared memory. */
DEVICE bool has_bare_rows(const cache_view &cache) {
    return cache.k.dtype == cache.v.dtype && !cache.k_tail.dim &&
           (rows_are_chunks(cache) || format_has_bits(cache.k.dtype, 8));
}

/* Runs the main loop for the cache's format. A converting kernel holds one loop for each quantised
 * format, two that rotate 16-bit and 4-bit keys in registers, and one that converts in shared
 * memory for every other case. */
template <attn_dtype kKvDtype>
DEVICE void dispatch_mainloop(const run_params &params, const StretchedJob &job, Ring &ring,
                              Carry &carry) {
    if constexpr (kKvDtype != ATTN_DTYPE_DEFAULT) {
        int lowering = 0;
        do
            lowering = mainloop<Codes<kKvDtype>>(params, job, ring, carry, lowering);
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
