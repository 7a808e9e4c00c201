/* The converting loader of the general tier: it turns rows of any format into a shared-memory tile
 * of the MMA's operand type.
 *
 * The codes of each 8 channels are copied to the start of the 16-byte chunk where those channels
 * belong, and the lane that copied them dequantises them in place. So converting needs no other
 * buffer, and no barrier. */
#pragma once

#include <type_traits>

#include "common/rows.cuh"
#include "formats/token_scales.cuh"

/* Calls use(Codes<dtype>{}) for a quantised format. The only other type that a converting kernel is
 * given is kOperandType, which needs no call. */
template <class Use>
DEVICE void with_codes(attn_dtype dtype, Use use) {
#define CASE(format, ...)                                                                          \
    if (dtype == format)                                                                           \
        return use(Codes<format>{});
    QUANTISED_FORMATS(CASE, )
#undef CASE
}

/* The bytes of 8 channels, which are copied to the start of their chunk. */
DEVICE int piece_bytes(attn_dtype dtype) {
    return dtype == kOperandType ? kChunkBytes : format_is_packed(dtype) ? 4 : 8;
}

/* A row whose last channels may lie apart, in a k_tail or q_tail. A null `front` is a row of
 * zeros. */
struct SplitRow {
    const char *front;
    const char *tail;
};

/* A warp starts the copies of kCount rows of `dim` channels, of which the first `front_dim` are at
 * `front`. Lane i passes row i as `own`. If `by_words`, 8-bit codes go 4 bytes at a time. */
template <class Tile, int kCount>
DEVICE void copy_codes(uint32_t tile, int first_row, SplitRow own, attn_dtype dtype, int front_dim,
                       int dim, bool by_words = false) {
    const int bytes = piece_bytes(dtype);
    const char *tail = own.tail - front_dim / 8 * bytes;
    for_lane_chunks<Tile, kCount>(
        tile, first_row,
        [&](int row) { return SplitRow{lane_address(own.front, row), lane_address(tail, row)}; },
        [&](uint32_t to, SplitRow row, int at) {
            const char *from = at < 2 * front_dim ? row.front : row.tail;
            from += at / kChunkBytes * bytes;
            const bool read = row.front && at < 2 * dim;
            copy_piece(to, from, by_words ? 4 : bytes, read);
            copy_word(to + 4, from + 4, false, read, by_words);
        });
}

/* Dequantises the 8 codes at the start of a chunk, and keeps their channels in order. */
template <class Format>
DEVICE uint4 dequantised(uint4 chunk) {
    constexpr int kPacked = Format::kPacked;
    static_assert(kPacked == 4 || (Format::kOffset == 0 && Format::kDivisor == 1),
                  "CodeLoader undoes an offset and a divisor only for 4-bit codes");
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint32_t word = i < kPacked ? chunk.x : chunk.y;
        const int channel = 2 * i % (2 * kPacked); /* within the word */
        if constexpr (std::is_base_of_v<Fp8Codes<Format>, Format>)
            pairs[i] = Format::dequantised(word, channel, channel + 1);
        else
            pairs[i] = __byte_perm(Format::pair(word, channel % kPacked),
                                   Format::pair(word, channel % kPacked + 1),
                                   channel < kPacked ? 0x5410 : 0x7632);
    }
    return {pairs[0], pairs[1], pairs[2], pairs[3]};
}

/* The same 8-bit format, dequantised to f16, which takes the fewest instructions. */
template <class Format>
struct InF16;

template <attn_dtype kDtype, attn_dtype kType>
struct InF16<Codes<kDtype, kType>> : Codes<kDtype, ATTN_F16> {};

DEVICE float mma_type_decode(uint16_t code) {
    return kBf16 ? bf16_decode(code) : f16_decode(code);
}

DEVICE uint4 scaled(uint4 chunk, float scale, float zero) {
    const auto pair = [&](uint32_t codes) {
        return pack_pair<kOperandType>(mma_type_decode(codes) * scale - zero,
                                       mma_type_decode(codes >> 16) * scale - zero);
    };
    return {pair(chunk.x), pair(chunk.y), pair(chunk.z), pair(chunk.w)};
}

/* Makes 8 codes code * scale - zero, in f32 and with one rounding. A 4-bit code goes into the third
 * byte of a float whose last place there is 1. */
template <class Format>
DEVICE uint4 scaled_codes(uint4 chunk, float scale, float zero) {
    if constexpr (Format::kPacked == 4) {
        constexpr float kBase = 128.0F;
        const uint32_t bytes[2] = {chunk.x & 0x0F0F0F0F, chunk.x >> 4 & 0x0F0F0F0F};
        const float offset = -fmaf(kBase, scale, zero);
        const auto pair = [&](int i) {
            const auto value = [&](uint32_t nibbles) {
                const uint32_t sum =
                    __byte_perm(nibbles, __float_as_uint(kBase), 0x7044 + 0x100 * i);
                return fmaf(__uint_as_float(sum), scale, offset);
            };
            return pack_pair<kOperandType>(value(bytes[0]), value(bytes[1]));
        };
        return {pair(0), pair(1), pair(2), pair(3)};
    } else if constexpr (Format::kPacked == 2) {
        const auto pair = [&](uint32_t codes, int i) {
            const uint32_t exact = InF16<Format>::dequantised(codes, 2 * i, 2 * i + 1);
            return pack_pair<kOperandType>(f16_decode(exact) * scale - zero,
                                           f16_decode(exact >> 16) * scale - zero);
        };
        return {pair(chunk.x, 0), pair(chunk.x, 1), pair(chunk.y, 0), pair(chunk.y, 1)};
    } else {
        return scaled(chunk, scale, zero);
    }
}

/* Dequantises in place the chunks that this lane copied, which must have arrived. If `has_scales`,
 * `scales` is the shared address of the rows' row_scalings, from first_row on. */
template <class Tile, int kCount>
DEVICE void dequantise_rows(uint32_t tile, int first_row, attn_dtype dtype, bool has_scales,
                            uint32_t scales) {
    constexpr int kRowsAPass = kWarp / Tile::kLineChunks;
    constexpr int kAtOnce = 4; /* chunks */
    if (dtype == kOperandType && !has_scales)
        return;
#pragma unroll 1
    for (int rows = 0; rows < kCount; rows += kAtOnce / Tile::kSlabs * kRowsAPass) {
        const auto row = [&](int i) {
            return rows + i / Tile::kSlabs * kRowsAPass + lane_index() / Tile::kLineChunks;
        };
        const auto chunk = [&](int i) -> uint4 & {
            return shared_at<uint4>(tile + i % Tile::kSlabs * Tile::kSlabBytes +
                                    Tile::offset(first_row + row(i), lane_index() % 8));
        };
        uint4 chunks[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; i++)
            chunks[i] = chunk(i);
        with_codes(dtype, [&](auto format) {
#pragma unroll
            for (int i = 0; i < kAtOnce; i++)
                chunks[i] = dequantised<decltype(format)>(chunks[i]);
        });
        if (has_scales) {
#pragma unroll
            for (int first = 0; first < kAtOnce; first += Tile::kSlabs) {
                const float2 by = shared_at<float2>(scales + row(first) * sizeof(row_scaling));
#pragma unroll
                for (int i = first; i < first + Tile::kSlabs; i++)
                    chunks[i] = scaled(chunks[i], by.x, by.y);
            }
        }
#pragma unroll
        for (int i = 0; i < kAtOnce; i++)
            chunk(i) = chunks[i];
    }
}

/* What `rotated` gives, rounded to one MMA register. */
DEVICE uint32_t rotated_pair(float first, float second, rotation turn) {
    const rotation pair = rotated(first, second, turn);
    return pack_pair<kOperandType>(pair.cos, pair.sin);
}

/* A pair's rotations at evenly spaced positions, from the first and that of one `step`. From the
 * third on, each takes two FMAs: cos(a + b) = 2 cos(b) cos(a) - cos(a - b), and likewise for the
 * sine. The error grows with the square of kCount. */
template <int kCount>
DEVICE void step_rotations(rotation (&turns)[kCount], rotation first, rotation step) {
    static_assert(kCount >= 2 && kCount <= 8, "a longer run would not be accurate enough for f16");
    turns[0] = first;
    turns[1] = rotated(first.cos, first.sin, step);
#pragma unroll
    for (int i = 2; i < kCount; i++)
        turns[i] = {fmaf(2.0F * step.cos, turns[i - 1].cos, -turns[i - 2].cos),
                    fmaf(2.0F * step.cos, turns[i - 1].sin, -turns[i - 2].sin)};
}

/* Fused RoPE on a warp's rows. Lane i passes the position of row i, and rotates one pair of
 * channels in every row. Rows at consecutive positions, as keys mostly are, share a sine. */
template <class Tile, int kCount>
DEVICE void rotate_rows(uint32_t tile, int first_row, const rope_view &rope, int position) {
    const bool consecutive =
        __all_sync(kAllLanes, position - uniform(position) == lane_index() % kCount);
    __syncwarp();
#pragma unroll 1
    for (int pairs = 0; pairs < rope.pairs; pairs += kWarp) {
        const int pair = min(pairs + lane_index(), rope.pairs - 1);
        const uint64_t rate = rotation_rate(rope.frequencies[pair]);
#pragma unroll 1
        for (int rows = 0; rows < kCount; rows += 8) {
            const uint32_t top = tile + (first_row + rows) * Tile::kLineBytes;
            const uint32_t places[2] = {top + Tile::byte_offset(0, 2 * rope_first(&rope, pair)),
                                        top + Tile::byte_offset(0, 2 * rope_second(&rope, pair))};
            const auto at = [&](int row, int i) -> uint16_t & {
                return (&shared_at<uint16_t>(places[i] ^
                                             row * kChunkBytes))[row * Tile::kLineBytes / 2];
            };
            const auto turn_of = [&](int row) {
                return fast_rotation(
                    rotation_phase(rate, __shfl_sync(kAllLanes, position, rows + row)));
            };
            rotation turns[8];
            if (consecutive) {
                step_rotations(turns, turn_of(0), fast_rotation(rotation_phase(rate, 1)));
            } else {
#pragma unroll
                for (int row = 0; row < 8; row++)
                    turns[row] = turn_of(row);
            }
            uint32_t turned[8];
#pragma unroll
            for (int row = 0; row < 8; row++)
                turned[row] = rotated_pair(mma_type_decode(at(row, 0)), mma_type_decode(at(row, 1)),
                                           turns[row]);
            __syncwarp(); /* spare lanes repeat the last pair */
#pragma unroll
            for (int row = 0; row < 8; row++) {
                at(row, 0) = turned[row];
                at(row, 1) = turned[row] >> 16;
            }
        }
    }
}

/* A warp's kRows rows of an item's queries. They are converted once their copies have arrived. */
template <class Tile, int kRows = 16>
class QueryConverter {
  public:
    DEVICE QueryConverter(const run_params &params, const work_item &item, uint32_t tile,
                          int first_row)
        : params_(params), item_(item), tile_(tile), first_row_(first_row),
          row_(work_row_of(&params.shape, &item, min(first_row + lane_index(), item.rows - 1))) {}

    DEVICE void copy() const {
        const SplitRow own = {query_address(params_, item_, first_row_ + lane_index()),
                              token_at(&params_.q_tail, row_token(&item_, row_), row_.head)};
        copy_codes<Tile, kRows>(tile_, first_row_, own, params_.q.dtype, params_.q_dim,
                                key_dim(&params_.cache));
    }

    DEVICE void convert() const {
        const attn_dtype dtype = params_.q.dtype;
        const bool is_integer = format_is_integer(dtype);
        __builtin_assume(!is_integer);
        dequantise_rows<Tile, kRows>(tile_, first_row_, dtype, false, 0);
        if (params_.rope.pairs)
            rotate_rows<Tile, kRows>(tile_, first_row_, params_.rope, row_position(&item_, row_));
        __syncwarp();
    }

  private:
    const run_params &params_;
    const work_item &item_;
    const uint32_t tile_;
    const int first_row_;
    const work_row row_; /* this lane's */
};
