/* Norms, rotates, scales and quantises new keys and values. A few lanes of a warp share each row.
 */
#include "contract/ops/kv_groups.h"
#include "ops/reduce.cuh"
#include "ops/rope.cuh"

template <class Chunk, bool kNorms>
struct write_row {
    static constexpr int kChannels = Chunk::kChannels;

    const write_side &side;
    const rope_params &rope;
    int32_t token;
    int32_t head;
    token_angles angles; /* all zero for V, and in a write that does not rotate */
    float factor;        /* of the norm */
    float scale;

    DEVICE Chunk load(int32_t channel) const {
        const char *from = write_source(&side, token, head, &channel);
        Chunk chunk;
        chunk.load(from, side.from.dtype, channel);
        return chunk;
    }

    /* A chunk's channels after the norm and RoPE, divided by the scale of the tensor or head. */
    DEVICE void values_of(const Chunk &chunk, int32_t channel, float (&values)[kChannels]) const {
#pragma unroll
        for (int i = 0; i < kChannels; i++)
            values[i] = chunk[i];
        const bool rotates = angles.turns && rope_rotates(&rope, channel);
        if (kNorms ? angles.table != nullptr : rotates) {
            const bool within = kChannels > 1 && rope.view.interleaved;
            const Chunk other = rotates && !within ? load(rope_partner(&rope, channel)) : chunk;
            turn_chunk(rope.view, *angles.table, channel, rotates, chunk, other, values);
        }
        if constexpr (kNorms)
#pragma unroll
            for (float &value : values)
                value *= factor;
        if (scale != 1.0F)
#pragma unroll
            for (int i = 0; i < kChannels; i++)
                values[i] = write_unscale(values[i], scale);
    }

    /* The same after the token's scale and zero too, so that only rounding to codes is left. */
    DEVICE void codes_of(const Chunk &chunk, int32_t channel, row_scaling scaling,
                         float (&values)[kChannels]) const {
        values_of(chunk, channel, values);
        if (side.slots.dtype)
#pragma unroll
            for (int i = 0; i < kChannels; i++)
                values[i] = scaling_apply(scaling, values[i]);
    }

    template <attn_dtype kDtype>
    static DEVICE void encode(const float (&values)[kChannels], char *to, int32_t channel) {
        packed_chunk<kDtype, kChannels>::of(kDtype, [&](int i) {
            return values[i];
        }).store(to, kDtype, channel);
    }

    DEVICE void store_vector(const float (&values)[kChannels], kv_place place,
                             int32_t channel) const {
        char *to = write_target(&side, place, head, &channel);
#define CASE(format, ...)                                                                          \
    case format:                                                                                   \
        return encode<format>(values, to, channel);
        switch (side.to.dtype) {
            NARROW_FORMATS(CASE, )
        default:
            REQUIRE_FORMAT(side.to.dtype == ATTN_F32);
            return encode<ATTN_F32>(values, to, channel);
        }
#undef CASE
    }

    DEVICE void write(const Chunk &chunk, int32_t channel, row_scaling scaling, kv_place place,
                      uint64_t *fault) const {
        float values[kChannels];
        codes_of(chunk, channel, scaling, values);
        if (format_is_integer(side.to.dtype)) {
            bool has_nan = false;
#pragma unroll
            for (const float value : values)
                has_nan |= isnan(value);
            if (RARELY(has_nan))
                write_nan(&side, place, token, head, fault);
        }
        if constexpr (kChannels > 1) {
            store_vector(values, place, channel);
        } else if (!format_is_packed(side.to.dtype)) {
            write_element(&side, place, head, channel, values);
        } else if (channel % 2 == 0) {
            float next[1];
            codes_of(load(channel + 1), channel + 1, scaling, next);
            const float both[] = {values[0], next[0]};
            write_element(&side, place, head, channel, both);
        }
    }
};

/* A lane's chunks of a row. The first two are loaded early and stay in registers, so a row is
 * usually read once, though a norm and scales by token each add a pass over it. */
template <class Chunk>
struct lane_chunks {
    int32_t first, step, end;
    Chunk held[2];

    template <class Row>
    DEVICE void load(const Row &row) {
#pragma unroll
        for (int i = 0; i < 2; i++)
            if (first + i * step < end)
                held[i] = row.load(first + i * step);
    }

    template <class Row, class Visit>
    DEVICE void each(const Row &row, Visit visit) const {
        Chunk chunk = held[0];
        Chunk next = held[1];
#pragma unroll 1
        for (int32_t channel = first; channel < end; channel += step) {
            const Chunk current = chunk;
            chunk = next;
            if (channel + 2 * step < end)
                next = row.load(channel + 2 * step);
            visit(current, channel);
        }
    }
};

/* The factor of a row's norm. The whole warp must call it. */
template <class Row, class Chunk>
DEVICE float norm_row(const Row &row, const head_norm &norm, const lane_chunks<Chunk> &chunks,
                      int32_t lanes) {
    float squares = 0;
    chunks.each(row, [&](const Chunk &chunk, int32_t) { squares = add_squares(squares, chunk); });
    return head_norm_factor(&norm, group_sum(squares, lanes), row.side.dim);
}

/* Chooses a row's scale and zero from its least and greatest value. The whole warp must call it. */
template <class Row, class Chunk>
DEVICE row_scaling span_row(const Row &row, const lane_chunks<Chunk> &chunks, int32_t lanes) {
    float low = INFINITY;
    float high = -INFINITY;
    chunks.each(row, [&](const Chunk &chunk, int32_t channel) {
        float values[Chunk::kChannels];
        row.values_of(chunk, channel, values);
#pragma unroll
        for (int i = 0; i < Chunk::kChannels; i++) {
            low = fminf(low, values[i]);
            high = fmaxf(high, values[i]);
        }
    });
    return scaling_to_span(&row.side, -group_max(-low, lanes), group_max(high, lanes));
}

/* A grouped row passes through shared memory, from which each lane takes whole pieces. The whole
 * warp must call it. */
template <class Row>
DEVICE void write_groups(const Row &row, const lane_chunks<single_chunk> &chunks, int32_t lanes,
                         kv_place place, uint64_t *fault) {
    constexpr int kLaneChannels = ATTN_MAX_HEAD_DIM / WARP_THREADS;
    static_assert(kLaneChannels >= LEAST_GROUP, "a lane has a piece, or a warp has a row");
    __shared__ float rows[OPERATOR_THREADS * kLaneChannels];
    float *values = rows + (threadIdx.x - chunks.first) * kLaneChannels;
    const int32_t dim = row.side.is_grouped ? chunks.end : 0;
#pragma unroll 4
    for (int32_t channel = chunks.first; channel < dim; channel += lanes)
        row.values_of(row.load(channel), channel, reinterpret_cast<float (&)[1]>(values[channel]));
    __syncwarp();
#pragma unroll 1
    for (int32_t first = chunks.first * LEAST_GROUP; first < dim; first += lanes * LEAST_GROUP)
        write_piece(&row.side, place, row.token, row.head, values, first, fault);
}

template <class Chunk, bool kNorms, bool kGroups>
DEVICE void write_rows(const write_params &params, int32_t token, int32_t block) {
    const coordinates at = coordinates_of(block * blockDim.x + threadIdx.x, params.lanes);
    const bool is_key = at.outer < params.k.heads;
    const write_side &side = is_key ? params.k : params.v;
    write_row<Chunk, kNorms> row = {side, params.rope, token,
                                    at.outer - (is_key ? 0 : params.k.heads)};
    const bool present = row.head < side.heads;
    lane_chunks<Chunk> chunks = {at.inner * Chunk::kChannels,
                                 params.lanes.length * Chunk::kChannels, present ? side.dim : 0};
    wait_for_prior_kernel();
    release_next_kernel();

    const int64_t slot = index_load(&params.slots.ids, token);
    chunks.load(row);
    row.scale = present ? pool_scale(&side.to, row.head) : 1.0F;
    if (kNorms || params.rope.view.pairs) {
        const token_angles angles = block_angles<kNorms>(params.rope, params.rope.k.norm, token);
        row.angles = is_key ? angles : token_angles{};
    }
    kv_place place;
    if (!place_of(&params.slots, token, slot, params.fault, &place))
        return;
    if constexpr (kNorms)
        row.factor = norm_row(row, is_key ? params.rope.k.norm : params.rope.v_norm, chunks,
                              params.lanes.length);
    if constexpr (kGroups) {
        write_groups(row, chunks, params.lanes.length, place, params.fault);
        chunks.end = side.is_grouped ? 0 : chunks.end;
    }
    row_scaling scaling = {};
    if (params.k.slots.dtype || params.v.slots.dtype)
        scaling = span_row(row, chunks, params.lanes.length);
    if (chunks.end && side.slots.dtype && at.inner == 0)
        scaling_store(&side.slots, place, row.head, scaling);
    __syncwarp();
    chunks.each(row, [&](const Chunk &chunk, int32_t channel) {
        row.write(chunk, channel, scaling, place, params.fault);
    });
}

template <class Chunk, bool kNorms = false, bool kGroups = false>
DEVICE void write_token(const write_params &params) {
    const coordinates block = coordinates_of(blockIdx.x, params.token_blocks);
    const int32_t q_blocks = params.rope.token_blocks.length;
    if (block.inner >= q_blocks)
        write_rows<Chunk, kNorms, kGroups>(params, block.outer, block.inner - q_blocks);
    else if constexpr (kNorms)
        norm_and_rotate_heads<Chunk>(params.rope, block.outer, block.inner);
    else
        rotate_heads<Chunk>(params.rope, block.outer, block.inner);
}

template <class Chunk>
DEVICE void norm_and_write_token(const write_params &params) {
    write_token<Chunk, true>(params);
}

TYPED_KERNELS(OPERATOR_KERNEL, attn_kv_write, write_params, write_token)
TYPED_KERNELS(OPERATOR_KERNEL, attn_norm_kv_write, write_params, norm_and_write_token)

OPERATOR_KERNEL attn_kv_write_groups(const __grid_constant__ write_params params) {
    write_token<single_chunk, false, true>(params);
}

OPERATOR_KERNEL attn_norm_kv_write_groups(const __grid_constant__ write_params params) {
    write_token<single_chunk, true, true>(params);
}
