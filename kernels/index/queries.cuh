/* A tile's queries in shared memory, as the B operands of its groups of 64 heads.
 *
 * A group's rows are ordered so that lane c of each quad gets the products of its places 16c to
 * 16c + 15, which are called a strip. In a narrow tile the places go through each query's heads in
 * turn, padded with zeros to tiling.query_heads, so several lanes may share a query. In a wide tile
 * a lane has a query to itself for as many groups as that has strips, and needs no shuffle. */
#pragma once

#include "index/keys.cuh"

template <attn_dtype kType, int kDim>
struct QueryGroups {
    static constexpr int kRowBytes = KeyStream<kType, kDim>::kRowBytes;
    using Tile = SharedTile<INDEX_GROUP_HEADS, (kRowBytes < 128 ? 128 : kRowBytes)>;

    const index_params &params;
    uint32_t base; /* the groups' tiles, and after them their weights or running maxima */
    int32_t count;
    bool is_wide;

    DEVICE uint32_t tile(int group) const {
        return base + group * Tile::kBytes;
    }

    /* Four weights of a strip. The strips alternate, so that a quad's loads meet no bank twice. */
    DEVICE float4 &weights(int group, int strip, int quarter) const {
        return shared_at<float4>(tile(count) + ((group * 4 + quarter) * kQuad + strip) * 16);
    }

    /* This thread's own two. */
    DEVICE float2 &maxima(int group) const {
        return shared_at<float2>(tile(count) + (group * blockDim.x + threadIdx.x) * 8);
    }

    /* The query and the head of a place, counted from the first group's first. */
    DEVICE coordinates head_at(uint32_t place) const {
        const uint32_t in_lane =
            place / INDEX_GROUP_HEADS * INDEX_STRIP_HEADS + place % INDEX_STRIP_HEADS;
        coordinates at = coordinates_of(is_wide ? in_lane : place, params.tiling.query_heads);
        at.outer = is_wide ? at.outer * kQuad + place / INDEX_STRIP_HEADS % kQuad : at.outer;
        return at;
    }

    DEVICE uint32_t chunk_at(uint32_t place, uint32_t chunk) const {
        const uint32_t row =
            place % INDEX_STRIP_HEADS / 2 * 8 + place / INDEX_STRIP_HEADS % kQuad * 2 + place % 2;
        return tile(place / INDEX_GROUP_HEADS) + Tile::byte_offset(row, chunk * kChunkBytes);
    }

    /* NULL for padding. */
    DEVICE const char *row_at(const index_tile &queries, uint32_t place) const {
        const coordinates at = head_at(place);
        const int32_t token = params.first_token + queries.first_query + at.outer;
        const bool exists = at.outer < queries.queries && at.inner < params.heads;
        return exists ? token_at(&params.q, token, at.inner) : nullptr;
    }

    /* Copies the rows as they are. Rows that will be widened leave a chunk free after each.
     */
    DEVICE void copy_rows(const index_tile &queries) const {
        constexpr int kLanes = 4; /* that copy a row */
        const int32_t bytes = params.cache.k.dim * (params.q.dtype == ATTN_E4M3 ? 1 : 2);
        const int spread = kType != ATTN_E4M3 && params.q.dtype == ATTN_E4M3;
#pragma unroll 1
        for (uint32_t place = threadIdx.x / kLanes; place < count * INDEX_GROUP_HEADS;
             place += blockDim.x / kLanes) {
            const char *row = row_at(queries, place);
#pragma unroll 2
            for (uint32_t chunk = threadIdx.x % kLanes; chunk < kRowBytes / kChunkBytes >> spread;
                 chunk += kLanes)
                copy_chunk(chunk_at(place, chunk << spread), row + chunk * kChunkBytes,
                           row && chunk * kChunkBytes < bytes);
        }
    }

    /* Orders each 16 channels as KeyOperands::read_widened does, and widens them if they are e4m3.
     */
    DEVICE void permute_rows() const {
        constexpr int kPieces = kDim / 16;
#pragma unroll 1
        for (uint32_t i = threadIdx.x; i < count * INDEX_GROUP_HEADS * kPieces; i += blockDim.x) {
            uint4 &first = shared_at<uint4>(chunk_at(i / kPieces, i % kPieces * 2));
            uint4 &second = shared_at<uint4>(chunk_at(i / kPieces, i % kPieces * 2 + 1));
            const uint4 a = first;
            if (kType == ATTN_F16 && params.q.dtype == ATTN_E4M3) {
                const auto halves = [&](int half) -> uint4 {
                    return {widened_pair<kType>(a.x, half), widened_pair<kType>(a.y, half),
                            widened_pair<kType>(a.z, half), widened_pair<kType>(a.w, half)};
                };
                first = halves(0);
                second = halves(1);
            } else {
                const uint4 b = second;
                first = {a.x, a.z, b.x, b.z};
                second = {a.y, a.w, b.y, b.w};
            }
        }
    }

    DEVICE void store_weights(const index_tile &queries) const {
#pragma unroll 1
        for (uint32_t place = threadIdx.x; place < count * INDEX_GROUP_HEADS; place += blockDim.x) {
            const coordinates at = head_at(place);
            const int32_t token = params.first_token + queries.first_query + at.outer;
            const bool exists = at.outer < queries.queries && at.inner < params.heads;
            float4 &four = weights(place / INDEX_GROUP_HEADS, place / INDEX_STRIP_HEADS % kQuad,
                                   place / 4 % 4);
            (&four.x)[place % 4] = exists ? index_weight(&params, token, at.inner) : 0.0F;
        }
    }
};
