/* A warp's index keys, from the cache to the A operands of two tiles of 16 rows.
 *
 * Each warp copies its own keys, through a stage of its own in shared memory, so warps never wait
 * for each other, and any page size or layout costs the same. While it multiplies one step of keys
 * from registers, the next is on its way to the stage. Quad g gets the keys 4g to 4g + 3. */
#pragma once

#include "common/shared_tile.cuh"
#include "contract/ops/index.h"
#include "ptx/cp_async.cuh"
#include "ptx/cvt.cuh"

constexpr int kQuad = 4;     /* lanes that share a row of an MMA fragment */
constexpr int kLaneKeys = 4; /* two rows of each tile */

/* The e4m3 codes in one half of a word, exactly, as a pair of a 16-bit type. */
template <attn_dtype kType>
DEVICE uint32_t widened_pair(uint32_t codes, int half) {
    if constexpr (kType == ATTN_F16 && PTX_HAS_FP8_CVT)
        return cvt_e4m3_half_to_f16(codes, half);
    /* The code's bits go to the low end of the wider exponent, and a power of two corrects the
     * bias. The addend is all ones, a NaN, just for the NaN code. */
    constexpr uint32_t kHalves = 0x00010001;
    constexpr int kShift = kType == ATTN_F16 ? 7 : 4;
    constexpr uint32_t kCorrection = (kType == ATTN_F16 ? 0x5C00 : 0x7B80) * kHalves;
    const uint32_t moved = sign_extended_bytes(codes, 2 * half, 2 * half + 1) << kShift &
                           (0x8000 | 0x7F << kShift) * kHalves;
    return fma_pair<kType>(moved, kCorrection,
                           magnitudes_above(moved, E4M3_LARGEST * kHalves << kShift));
}

/* The first keys of a warp's steps. It has `span` keys of every `stride`. */
struct StepCursor {
    int32_t first;
    int32_t within; /* its span */

    DEVICE void advance(int32_t span, int32_t stride) {
        const bool ends = within + INDEX_WARP_KEYS == span;
        first += ends ? stride - within : INDEX_WARP_KEYS;
        within = ends ? 0 : within + INDEX_WARP_KEYS;
    }
};

/* Each lane finds one key of a step: its page id two steps ahead, and its row and scale one step
 * ahead. */
template <attn_dtype kType, int kDim>
struct KeyStream {
    static constexpr int kRowBytes = kDim * (kType == ATTN_E4M3 ? 1 : 2);

    const index_params &params;
    uint32_t stage;
    L2Policy policy;
    kv_source source;
    int32_t request;
    int32_t lo, hi; /* keys outside these are not read */
    int32_t span, stride;
    StepCursor ahead;
    int32_t key;  /* of the step that locate will take next, or -1 if it is not read */
    int32_t page; /* of that key */
    bool has_key; /* in the step that it took last */
    uint32_t scale_code;

    DEVICE bool is_widened() const {
        return kType != ATTN_E4M3 && params.cache.k.dtype == ATTN_E4M3;
    }

    DEVICE void find_page() {
        key = ahead.first + lane_index();
        ahead.advance(span, stride);
        if (key >= lo && key < hi)
            page = kv_place_of(&params.cache, &source, key).page;
        else
            key = -1;
    }

    /* Neighbouring lanes copy a whole line of a row. Missing keys and channels become zeros. */
    template <int kBytes>
    DEVICE void copy_rows(const char *own_row) const {
        using Tile = SharedTile<INDEX_WARP_KEYS, kBytes>;
        constexpr int kRowsAtOnce = kWarp / Tile::kLineChunks;
        const int chunk = lane_index() % Tile::kLineChunks;
#pragma unroll
        for (int first = 0; first < INDEX_WARP_KEYS; first += kRowsAtOnce) {
            const int row = first + lane_index() / Tile::kLineChunks;
            const auto *from = reinterpret_cast<const char *>(__shfl_sync(
                kAllLanes, reinterpret_cast<uintptr_t>(own_row), row % 8 * kLaneKeys + row / 8));
#pragma unroll
            for (int slab = 0; slab < Tile::kSlabs; slab++) {
                const int32_t byte = slab * Tile::kLineBytes + chunk * kChunkBytes;
                copy_chunk(stage + Tile::offset(row, chunk) + slab * Tile::kSlabBytes, from + byte,
                           from && byte < params.cache.k.row_bytes, policy);
            }
        }
    }

    /* Moves on to the next step, and gives this lane's row of it, or NULL. Nothing here uses what
     * it loads, so none of that is waited for. */
    DEVICE const char *locate() {
        const cache_view &cache = params.cache;
        const kv_place place = {page, kv_place_of(&cache, &source, max(key, 0)).slot};
        has_key = key >= 0 && kv_page_is_valid(&cache, place.page, request, params.fault);
        const char *row = has_key ? pool_at(&cache.k, place.page, place.slot, 0) : nullptr;
        const char *scale = slot_at(&cache.k_slots.scales, place.page, place.slot, 0);
        find_page();
        if (has_key && cache.k_slots.dtype == ATTN_F32)
            scale_code = __ldcg(reinterpret_cast<const uint32_t *>(scale));
        else if (has_key && cache.k_slots.dtype)
            scale_code = __ldcg(reinterpret_cast<const uint16_t *>(scale));
        return row;
    }

    DEVICE void start_copies(const char *own_row) const {
        if (is_widened())
            copy_rows<kDim>(own_row);
        else
            copy_rows<kRowBytes>(own_row);
        copies_commit();
    }

    /* Of this lane's key, or NaN if it has none. */
    DEVICE float scale() const {
        const attn_dtype dtype = params.cache.k_slots.dtype;
        const float own = dtype == ATTN_F32 ? f32_from_bits(scale_code)
                          : dtype           ? half_decode(dtype, scale_code)
                                            : 1.0F;
        return has_key ? own : NAN;
    }
};

template <attn_dtype kType, int kDim>
struct KeyOperands {
    using Stream = KeyStream<kType, kDim>;
    static constexpr int kSteps = Stream::kRowBytes / 32; /* of an MMA */

    uint32_t tiles[2][kSteps][4];
    float scales[kLaneKeys]; /* never negative */

    /* Each word of codes is widened where it lies, which permutes every 16 channels. The queries
     * are permuted to match. */
    DEVICE void read_widened(uint32_t stage) {
#pragma unroll
        for (int i = 0; i < kSteps; i++) {
            const int tile = i % 2, step = i / 2;
            uint32_t codes[4];
            load_operand<SharedTile<INDEX_WARP_KEYS, kDim>>(codes, stage, 16 * tile, step);
#pragma unroll
            for (int word = 0; word < 8; word++)
                tiles[tile][2 * step + word / 4][word % 4] =
                    widened_pair<kType>(codes[word / 4 * 2 + word % 2], word / 2 % 2);
        }
    }

    DEVICE void read(const Stream &stream) {
        if constexpr (kType != ATTN_E4M3) {
            if (stream.is_widened())
                return read_widened(stream.stage);
        }
#pragma unroll
        for (int i = 0; i < 2 * kSteps; i++)
            load_operand<SharedTile<INDEX_WARP_KEYS, Stream::kRowBytes>>(
                tiles[i % 2][i / 2], stream.stage, 16 * (i % 2), i / 2);
    }

    /* A rectified product can be scaled afterwards only by a number that is not negative. */
    DEVICE void move_signs_to_keys() {
        constexpr uint32_t kSigns = kType == ATTN_E4M3 ? 0x80808080 : 0x80008000;
#pragma unroll
        for (int key = 0; key < kLaneKeys; key++) {
#pragma unroll
            for (int i = 0; i < 2 * kSteps; i++)
                tiles[key / 2][i / 2][i % 2 * 2 + key % 2] ^= scales[key] < 0 ? kSigns : 0;
            scales[key] = fabsf(scales[key]);
        }
    }

    /* Takes the stream's step, and moves it on. */
    DEVICE void load(Stream &stream, float pool_scale) {
        const float scale = stream.scale() * pool_scale;
#pragma unroll
        for (int key = 0; key < kLaneKeys; key++)
            scales[key] = __shfl_sync(kAllLanes, scale, key, kQuad);
        const char *next = stream.locate();
        warp_copies_wait<0>();
        read(stream);
        __syncwarp();
        stream.start_copies(next);
        if (RARELY(__any_sync(kAllLanes, scale < 0)))
            move_signs_to_keys();
    }
};
