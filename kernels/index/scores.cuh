/* From the products of a warp's step of keys to scores: weighted sums, or the maxima of blocks. */
#pragma once

#include "index/products.cuh"
#include "ptx/scores.cuh"

template <class Unit>
struct StepScorer {
    const index_params &params;
    const index_tile &tile;
    const QueryGroups<Unit::kType, Unit::kDim> &groups;
    typename Unit::Keys &keys;
    int32_t first_key; /* of the warp's step */

    DEVICE int32_t own_key() const {
        return first_key + lane_index() / kQuad * kLaneKeys;
    }

    DEVICE bool all_see_step() const {
        return first_key >= tile.common_lo && first_key + INDEX_WARP_KEYS <= tile.common_hi;
    }

    /* The query and the head of a place in this lane's strip. */
    DEVICE coordinates head_at(int group, int place) const {
        return groups.head_at(group * INDEX_GROUP_HEADS + lane_index() % kQuad * INDEX_STRIP_HEADS +
                              place);
    }

    /* ---- Sums ---- */

    DEVICE void add_group(float (&sums)[kLaneKeys], int group) const {
        float4 weights[INDEX_STRIP_HEADS / 4];
#pragma unroll
        for (int quarter = 0; quarter < INDEX_STRIP_HEADS / 4; quarter++)
            weights[quarter] = groups.weights(group, lane_index() % kQuad, quarter);
        Unit::multiply(keys, groups.tile(group), [&](const Products &products, int first) {
#pragma unroll
            for (int head = 0; head < INDEX_STRIP_HEADS; head++) {
#pragma unroll
                for (int key = first; key < first + 2; key++)
                    sums[key] = fmaf((&weights[head / 4].x)[head % 4],
                                     max_with_zero_or_nan(products.of(key, head)), sums[key]);
            }
        });
    }

    DEVICE void store_seen(float *to, const float (&scores)[kLaneKeys], int32_t query) const {
        const index_query &seen = params.queries[tile.first_query + min(query, tile.queries - 1)];
        const int32_t lo = seen.lo, hi = query < tile.queries ? min(seen.hi, tile.hi) : 0;
#pragma unroll
        for (int key = 0; key < kLaneKeys; key++)
            if (own_key() + key >= lo && own_key() + key < hi)
                to[key] = scores[key];
    }

    /* A set of groups holds all the heads of one, two or four queries. */
    DEVICE void score_sums() const {
        const bool is_whole = uniform(params.tiling.scores_are_aligned && all_see_step());
        const int strips = params.tiling.query_heads.length / INDEX_STRIP_HEADS;
        const int shift = groups.is_wide ? 0 : min(strips / 2, 2); /* 2^shift lanes share a query */
        const int32_t set_queries = kQuad >> shift;
        const int64_t set_stride = set_queries * (params.scores.rows.token_stride / 4);
        int32_t query = lane_index() % kQuad >> shift;
        float *to = index_scores(&params, tile.first_query + query, 0) + own_key();
        query = lane_index() & (1 << shift) - 1 ? tile.queries : query; /* one of them stores */
        int group = 0;
#pragma unroll 1
        do {
            float sums[kLaneKeys] = {};
            const int end = group + (strips >> shift);
#pragma unroll 1
            do
                add_group(sums, group);
            while (++group < end);
            if (RARELY(shift > 0)) {
#pragma unroll
                for (float &sum : sums) {
                    sum += __shfl_xor_sync(kAllLanes, sum, 1);
                    const float others = __shfl_xor_sync(kAllLanes, sum, 2);
                    sum += shift > 1 ? others : 0.0F;
                }
            }
#pragma unroll
            for (int key = 0; key < kLaneKeys; key++)
                sums[key] *= keys.scales[key];
            ASSUME_GLOBAL(to);
            store_if(is_whole && query < tile.queries, to, sums);
            if (RARELY(!is_whole))
                store_seen(to, sums, query);
            to += set_stride;
            query += set_queries;
        } while (group < groups.count);
    }

    /* ---- Maxima. NaN stands for no key, since fmaxf leaves it out. ---- */

    /* Bit 4 * place + key says whether the query of that place in the strip sees that key. */
    DEVICE uint64_t seen_mask(int group) const {
        uint64_t mask = 0;
#pragma unroll 4
        for (int place = 0; place < INDEX_STRIP_HEADS; place++) {
            const index_query &query =
                params
                    .queries[tile.first_query + min(head_at(group, place).outer, tile.queries - 1)];
            const int lo = max(0, min(query.lo - own_key(), kLaneKeys));
            const int hi = max(0, min(query.hi - own_key(), kLaneKeys));
            mask |= uint64_t{(1U << hi) - (1U << lo)} << kLaneKeys * place;
        }
        return mask;
    }

    /* Reduces over the warp's quads. Each step halves the heads that a lane keeps, so that quad g
     * ends with places 2g and 2g + 1. */
    template <int kHeads>
    static DEVICE float2 warp_maxima(const float (&best)[kHeads]) {
        if constexpr (kHeads == 2) {
            return {best[0], best[1]};
        } else {
            const bool upper = lane_index() & kHeads;
            float kept[kHeads / 2];
#pragma unroll
            for (int i = 0; i < kHeads / 2; i++) {
                const float low = best[i], high = best[i + kHeads / 2];
                kept[i] = fmaxf(upper ? high : low,
                                __shfl_xor_sync(kAllLanes, upper ? low : high, kHeads));
            }
            return warp_maxima(kept);
        }
    }

    DEVICE void store_maximum(float maximum, int group, int place) const {
        const coordinates at = head_at(group, place);
        if (at.outer >= tile.queries)
            return;
        const int32_t query = tile.first_query + at.outer;
        const int32_t block = divide(first_key, params.column_keys.by);
        const key_range seen = index_columns(&params, &params.queries[query]);
        if (block >= seen.begin && block < min(seen.end, params.most_columns))
            index_scores(&params, query, at.inner)[block] = maximum;
    }

    /* `within` is the place of the step's first key in its block. */
    DEVICE void score_maxima(int32_t within) const {
        const bool is_masked = uniform(!all_see_step());
#pragma unroll 1
        for (int group = 0; group < groups.count; group++) {
            const uint64_t seen = is_masked ? seen_mask(group) : UINT64_MAX;
            float best[INDEX_STRIP_HEADS];
            Unit::multiply(keys, groups.tile(group), [&](const Products &products, int first) {
#pragma unroll
                for (int head = 0; head < INDEX_STRIP_HEADS; head++) {
#pragma unroll
                    for (int key = first; key < first + 2; key++) {
                        best[head] = key ? best[head] : NAN;
                        if (seen >> (kLaneKeys * head + key) & 1)
                            best[head] =
                                fmaxf(best[head], products.of(key, head) * keys.scales[key]);
                    }
                }
            });
            float2 maxima = warp_maxima(best);
            float2 &running = groups.maxima(group);
            if (within)
                maxima = {fmaxf(maxima.x, running.x), fmaxf(maxima.y, running.y)};
            running = maxima;
            if (within + INDEX_WARP_KEYS == params.column_keys.length) {
                store_maximum(maxima.x, group, lane_index() / kQuad * 2);
                store_maximum(maxima.y, group, lane_index() / kQuad * 2 + 1);
            }
        }
    }
};
