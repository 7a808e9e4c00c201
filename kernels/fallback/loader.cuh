/* Bringing queries, keys and values of any format and alignment into shared memory as fp32.
 *
 * Where RoPE pairs channel i with channel i + pairs, the two are staged side by side, so that one
 * thread can rotate them. Q and K get the same order, which leaves their products unchanged. */
#pragma once

#include "common/rows.cuh"
#include "contract/dequantise.h"
#include "fallback/tiling.cuh"

/* The tensors that a RowTable points into. A tail follows its head. */
enum Part {
    kHead, /* of a query or key */
    kTail,
    kValue,
    kValueTail,
    kParts
};

DEVICE bool keys_are_grouped(const cache_view &cache) {
    return cache.is_grouped && rows_are_grouped(&cache.k, &cache.k_tail, &cache.k_slots);
}

DEVICE bool values_are_grouped(const cache_view &cache) {
    return cache.is_grouped && rows_are_grouped(&cache.v, &cache.v_tail, &cache.v_slots);
}

/* Where a block's keys and values are, or a pass's queries. */
struct RowTable {
    alignas(16) const char *starts[kParts][kLines]; /* NULL for a row of zeros */
    /* Of keys, and of values. A grouped row has the address of its scales instead. */
    union Scaling {
        row_scaling row;
        char *groups;
    } scalings[2][kLines];
    int positions[kLines];

    /* Thread `row` of the first 64 calls each of these. */
    DEVICE void list_query(const run_params &params, const work_item &item, int row, bool exists,
                           work_row query) {
        const int token = row_token(&item, query);
        starts[kHead][row] = exists ? token_at(&params.q, token, query.head) : nullptr;
        starts[kTail][row] = exists ? token_at(&params.q_tail, token, query.head) : nullptr;
        positions[row] = row_position(&item, query);
    }

    DEVICE void list_key(const run_params &params, const work_item &item, const kv_source &source,
                         key_range keys, int first_key, int row) {
        const cache_view &cache = params.cache;
        const int key = key_of(params, item, source, keys, first_key + row);
        const kv_place place = key < 0 ? kv_place{} : kv_place_of(&cache, &source, key);
        const bool exists = key >= 0 && page_is_valid(params, item, place.page);
        const auto start = [&](const pool_view &pool) {
            return exists ? pool_at(&pool, place.page, place.slot, item.head) : nullptr;
        };
        starts[kHead][row] = start(cache.k);
        starts[kTail][row] = start(cache.k_tail);
        starts[kValue][row] = start(cache.v);
        starts[kValueTail][row] = start(cache.v_tail);
        const auto scaling_of = [&](const slot_scales &slots, bool is_grouped) {
            Scaling scaling = {};
            if (is_grouped)
                scaling.groups = slot_at(&slots.scales, place.page, place.slot, item.head);
            else if (exists)
                scaling.row = row_scaling_of(&slots, place, item.head);
            return scaling;
        };
        scalings[0][row] = scaling_of(cache.k_slots, keys_are_grouped(cache));
        scalings[1][row] = scaling_of(cache.v_slots, values_are_grouped(cache));
        if (params.rope.pairs)
            positions[row] = key_position(&params.shape, &item, key);
    }

    /* The whole thread block asks the L2 cache for the first `bytes` of each row. */
    DEVICE void prefetch(Part part, int bytes) const {
        constexpr int kRowThreads = FALLBACK_THREADS / kLines;
        const uint32_t thread = read_thread_id();
        const char *start = starts[part][thread / kRowThreads];
        const int at = static_cast<int>(thread % kRowThreads) * kCacheLineBytes;
        if (start && at < bytes)
            prefetch_line(start + at);
    }
};

/* How the rows of Q, K or V are stored. */
struct alignas(16) Operand {
    int bits;
    int dim;
    int head_dim; /* the later channels are in the tail */
    Part part;
    attn_dtype dtype;
    int pairs;       /* that RoPE rotates */
    bool has_scales; /* by token */
    bool in_quads;   /* whether one aligned load can bring each staged quad */
    bool is_grouped;

    static DEVICE Operand queries(const run_params &params) {
        return of(params.q.dtype, key_dim(&params.cache), params.q_dim, kHead, params.rope, false,
                  false, row_address_bits(&params.q) | row_address_bits(&params.q_tail));
    }

    static DEVICE Operand keys(const run_params &params) {
        const cache_view &cache = params.cache;
        return of(cache.k.dtype, key_dim(&cache), cache.k.dim, kHead, params.rope,
                  cache.k_slots.dtype, keys_are_grouped(cache),
                  pool_address_bits(&cache.k) | pool_address_bits(&cache.k_tail));
    }

    static DEVICE Operand values(const run_params &params) {
        const pool_view &v = params.cache.v;
        return of(v.dtype, value_dim(&params.cache), v.dim, kValue, {}, params.cache.v_slots.dtype,
                  values_are_grouped(params.cache), pool_address_bits(&v));
    }

  private:
    static DEVICE Operand of(attn_dtype dtype, int dim, int head_dim, Part part,
                             const rope_view &rope, bool has_scales, bool is_grouped,
                             uint64_t address_bits) {
        const int bits = format_bits(dtype);
        const bool in_quads = (address_bits & (kQuad * bits / 8 - 1)) == 0 &&
                              (dim | head_dim) % kQuad == 0 && (!rope.pairs || rope.interleaved);
        return {bits, dim, head_dim, part, dtype, rope.pairs, has_scales, in_quads, is_grouped};
    }
};

/* One thread's share of a load: the same quad of 4 successive rows of a table. */
struct Share {
    int operand;
    int row;
    int channel; /* as staged */
    int to;      /* where the first row's quad is staged, counted in quads */
    int pitch;   /* from there to the next row's */
};

/* Loads a Share. `fetch` starts the loads and uses none of them, so that they are in flight until
 * `stage`. Both skip a quad that lies past the operand's last channel. */
class Loader {
  public:
    DEVICE Loader(const Operand *operands, const RowTable &table, const Share &share)
        : operand_(operands[share.operand]), table_(table), row_(share.row),
          channel_(share.channel), to_(share.to), pitch_(share.pitch) {}

    DEVICE void fetch(const rope_view &rope) {
        if (channel_ >= operand_.dim || operand_.is_grouped)
            return;
        if (operand_.bits == 32)
            fetch_as<32>(rope);
        else if (operand_.bits == 16)
            fetch_as<16>(rope);
        else if (operand_.bits == 8)
            fetch_as<8>(rope);
        else
            fetch_as<4>(rope);
    }

    /* The rest of a row's last quad is staged as if its codes were 0. */
    DEVICE void stage(const run_params &params, Quad *memory) {
        if (channel_ >= operand_.dim)
            return;
        Quad *to = memory + to_;
        if (RARELY(operand_.is_grouped))
            stage_groups(params, to);
        else
            stage_words(to);
        if (channel_ < 2 * operand_.pairs)
            rotate(params.rope, to);
    }

  private:
    DEVICE void stage_words(Quad *to) {
        if (operand_.bits < 32)
            decode();
        if (operand_.has_scales)
            scale();
#pragma unroll
        for (int i = 0; i < kQuad; i++)
            to[i * pitch_] = {{f32_from_bits(words_[i][0]), f32_from_bits(words_[i][1]),
                               f32_from_bits(words_[i][2]), f32_from_bits(words_[i][3])}};
    }

    /* A grouped cache is not fetched ahead, and goes one number at a time. */
    DEVICE void stage_groups(const run_params &params, Quad *to) const {
        const bool values = operand_.part == kValue;
        const cache_view &cache = params.cache;
        NO_UNROLL
        for (int j = 0; j < kQuad; j++) {
            const int channel = stored_channel(params.rope, j);
            const Source source = source_of(channel);
            NO_UNROLL
            for (int i = 0; i < kQuad; i++) {
                const char *start = source.starts[i];
                float &value = to[i * pitch_].at[j];
                if (!start || channel >= operand_.dim)
                    value = 0.0F;
                else if (channel >= operand_.head_dim)
                    value = float_load(start, (values ? cache.v_tail : cache.k_tail).dtype,
                                       source.channel);
                else
                    value = grouped_channel(start, operand_.dtype,
                                            values ? &cache.v_slots : &cache.k_slots,
                                            table_.scalings[values][row_ + i].groups, channel);
            }
        }
    }

    /* The channel that is staged at place `j` of the quad. */
    DEVICE int stored_channel(const rope_view &rope, int j) const {
        const int pair = channel_ / 2 + j / 2;
        const int paired = j % 2 ? rope_second(&rope, pair) : rope_first(&rope, pair);
        return pair < operand_.pairs ? paired : channel_ + j;
    }

    /* A channel of the 4 rows, within the tensor that holds it. */
    struct Source {
        const char *const *starts;
        uint32_t channel;
    };

    DEVICE Source source_of(int channel) const {
        const bool in_tail = channel >= operand_.head_dim;
        const void *starts = &table_.starts[operand_.part + in_tail][row_];
        return {static_cast<const char *const *>(__builtin_assume_aligned(starts, 16)),
                static_cast<uint32_t>(channel - (in_tail ? operand_.head_dim : 0))};
    }

    template <int kBits>
    DEVICE void fetch_as(const rope_view &rope) {
        if (operand_.in_quads) {
            const Source source = source_of(channel_);
#pragma unroll
            for (int i = 0; i < kQuad; i++)
                if (const char *start = source.starts[i])
                    load_quad<kBits>(words_[i], start + source.channel * kBits / 8);
            return;
        }
#pragma unroll
        for (int j = 0; j < kQuad; j++) {
            const int staged = channel_ + j;
            const Source source = source_of(stored_channel(rope, j));
#pragma unroll
            for (int i = 0; i < kQuad; i++)
                if (const char *start = source.starts[i]; start && staged < operand_.dim)
                    words_[i][j] = load_code<kBits>(start, source.channel);
        }
    }

    /* Narrow codes stay packed in the first words. */
    template <int kBits>
    static DEVICE void load_quad(uint32_t (&words)[kQuad], const char *from) {
        ASSUME_GLOBAL(from);
        if constexpr (kBits == 32) {
            const uint4 codes = *reinterpret_cast<const uint4 *>(from);
            memcpy(words, &codes, sizeof codes);
        } else if constexpr (kBits == 16) {
            const uint2 codes = *reinterpret_cast<const uint2 *>(from);
            memcpy(words, &codes, sizeof codes);
        } else {
            words[0] = load_code<kQuad * kBits>(from, 0);
        }
    }

    template <int kBits>
    static DEVICE uint32_t load_code(const char *row, int channel) {
        ASSUME_GLOBAL(row);
        __builtin_assume(channel >= 0);
        if constexpr (kBits == 32)
            return reinterpret_cast<const uint32_t *>(row)[channel];
        else if constexpr (kBits == 16)
            return code16_load(row, channel);
        else
            return kBits == 8 ? code8_load(row, channel) : code4_load(row, channel);
    }

    /* Sets each word to change(word, its row). */
    template <class Change>
    DEVICE void change_words(Change change) {
#pragma unroll
        for (int i = 0; i < kQuad; i++)
#pragma unroll
            for (uint32_t &word : words_[i])
                word = f32_bits(change(word, i));
    }

    /* From narrow codes to the bits of their values. */
    DEVICE void decode() {
        if (operand_.in_quads) {
#pragma unroll
            for (auto &words : words_) {
                const uint64_t codes = uint64_t{words[1]} << 32 | words[0];
#pragma unroll
                for (int j = 1; j < kQuad; j++)
                    words[j] = static_cast<uint32_t>(codes >> j * operand_.bits);
            }
        }
#define CASE(format, name, bits, ...)                                                              \
    case format:                                                                                   \
        change_words([](uint32_t code, int) { return name##_decode(code % (1U << (bits))); });     \
        break;
        switch (operand_.dtype) {
            NARROW_FORMATS(CASE, )
        default:
            break;
        }
#undef CASE
    }

    DEVICE void scale() {
        const RowTable::Scaling *scalings = &table_.scalings[operand_.part == kValue][row_];
        change_words(
            [&](uint32_t word, int i) { return row_scaled(scalings[i].row, f32_from_bits(word)); });
    }

    /* This works in shared memory, where its loops need not be unrolled. */
    DEVICE void rotate(const rope_view &rope, Quad *quads) const {
        NO_UNROLL
        for (int j = 0; j < min(kQuad, 2 * rope.pairs - channel_); j += 2) {
            const uint64_t rate = rotation_rate(rope.frequencies[(channel_ + j) / 2]);
            NO_UNROLL
            for (int i = 0; i < kQuad; i++) {
                const rotation turn = rotation_of(rotation_phase(rate, table_.positions[row_ + i]));
                float *pair = &quads[i * pitch_].at[j];
                const float first = pair[0], second = pair[1];
                pair[0] = first * turn.cos - second * turn.sin;
                pair[1] = second * turn.cos + first * turn.sin;
            }
        }
    }

    const Operand &operand_;
    const RowTable &table_;
    const int row_;
    const int channel_;
    const int to_;
    const int pitch_;
    uint32_t words_[kQuad][kQuad] = {};
};
