/* The causal convolution, in two launches that need not find the request of any row.
 *
 * The first convolves all the rows as if they were one request's, which is right for each token
 * but a request's first three. The second has a thread for each request and chunk of channels. It
 * redoes those tokens from the state, and stores the new states. So a state is read and written by
 * one thread, and a request may write the slot that it reads. */
#include "contract/ops/causal_conv.h"
#include "ops/chunk.cuh"
#include "recurrent/batch.cuh"

/* kTaps values for each channel of a chunk, in memory of either order. For single_chunk they may
 * have any strides, and the taps before `first_tap` are absent. */
template <class Chunk, int kTaps>
struct panel {
    static constexpr int kChannels = Chunk::kChannels;

    char *base; /* of the chunk's first channel */
    int64_t channel_stride, tap_stride;
    int32_t first_tap;
    attn_dtype dtype;

    DEVICE bool has_taps_innermost() const {
        return kChannels > 1 && channel_stride != VECTOR_BYTES / kChannels;
    }

    /* The nth access: a tap of all the channels, or with taps innermost the nth vector. */
    DEVICE char *access(int n) const {
        return base + (n - first_tap) * (has_taps_innermost() ? VECTOR_BYTES : tap_stride);
    }

    DEVICE void load(Chunk (&taps)[kTaps]) const {
        Chunk stored[kTaps] = {};
#pragma unroll
        for (int n = 0; n < kTaps; n++)
            if (n >= first_tap)
                stored[n].load(access(n), dtype, 0);
#pragma unroll
        for (int tap = 0; tap < kTaps; tap++) {
            const auto gathered = [&](int i) {
                const int place = i * kTaps + tap;
                return stored[place / kChannels][place % kChannels];
            };
            taps[tap] = has_taps_innermost() ? Chunk::of(dtype, gathered) : stored[tap];
        }
    }

    DEVICE void store(const Chunk (&taps)[kTaps]) const {
#pragma unroll
        for (int n = 0; n < kTaps; n++) {
            const auto gathered = [&](int i) {
                const int place = n * kChannels + i;
                return taps[place % kTaps][place / kTaps];
            };
            if (n >= first_tap)
                (has_taps_innermost() ? Chunk::of(dtype, gathered) : taps[n])
                    .store(access(n), dtype, 0);
        }
    }
};

/* A thread's chunk of channels, with their weights. */
template <class Chunk>
struct conv_channels {
    const conv_params &params;
    int32_t channel;
    int32_t first_tap = Chunk::kChannels > 1 ? 0 : params.first_tap;
    attn_dtype dtype = params.x.dtype;
    Chunk bias = {};
    Chunk weights[CONV_TAPS];

    DEVICE void load_weights() {
        const strided_view &weight = params.weight;
        panel<Chunk, CONV_TAPS>{strided_at(&weight, channel, 0, 0), weight.strides[0],
                                weight.strides[1], first_tap, dtype}
            .load(weights);
        if (params.bias.dtype)
            bias.load(params.bias.base, dtype, channel);
    }

    DEVICE panel<Chunk, CONV_HISTORY> state(int32_t slot) const {
        const strided_view &pool = params.state;
        return {strided_at(&pool, slot, 0, channel), pool.strides[2], pool.strides[1], first_tap,
                dtype};
    }

    DEVICE Chunk input(int32_t row) const {
        Chunk chunk;
        chunk.load(token_at(&params.x, row, 0), dtype, channel);
        return chunk;
    }

    /* `inputs` are CONV_TAPS, and end with the row's own. */
    DEVICE void convolve(int32_t row, const Chunk *inputs) const {
        Chunk::of(dtype, [&](int i) {
            float taps[CONV_TAPS], values[CONV_TAPS];
#pragma unroll
            for (int tap = 0; tap < CONV_TAPS; tap++) {
                taps[tap] = weights[tap][i];
                values[tap] = inputs[tap][i];
            }
            return conv_result(&params, first_tap, bias[i], taps, values);
        }).store(token_at(&params.out, row, 0), dtype, channel);
    }
};

template <class Chunk>
DEVICE void convolve_rows(const conv_params &params) {
    const state_batch &batch = params.batch;
    for_each_in_grid(conv_tiles(&params), params.chunks, [&](coordinates at) {
        /* The offsets are not checked yet. If they are bad, the second launch overwrites all. */
        const int32_t end = min(request_start(&batch, batch.requests), batch.rows);
        const int32_t first = at.outer * CONV_TILE_TOKENS; /* input */
        conv_channels<Chunk> channels = {params, at.inner * Chunk::kChannels};
        Chunk inputs[CONV_HISTORY + CONV_TILE_TOKENS];
#pragma unroll
        for (int i = 0; i < CONV_HISTORY + CONV_TILE_TOKENS; i++)
            inputs[i] = channels.input(min(first + i, batch.rows - 1));
        channels.load_weights();
#pragma unroll
        for (int i = 0; i < CONV_TILE_TOKENS; i++)
            if (first + CONV_HISTORY + i < end)
                channels.convolve(first + CONV_HISTORY + i, inputs + i);
    });
}

template <class Chunk>
DEVICE void convolve_request(const conv_params &params, const state_request &request,
                             int32_t channel) {
    conv_channels<Chunk> channels = {params, channel};
    Chunk history[CONV_HISTORY] = {};
    if (request.read_slot != NO_SLOT)
        channels.state(request.read_slot).load(history);
    channels.load_weights();

    Chunk window[CONV_TAPS] = {history[0], history[1], history[2]};
#pragma unroll 1
    for (int32_t t = 0; t < min(request.tokens, params.leading_tokens); t++) {
        window[CONV_HISTORY] = channels.input(request.first_row + t);
        channels.convolve(request.first_row + t, window);
#pragma unroll
        for (int i = 0; i < CONV_HISTORY; i++)
            window[i] = window[i + 1];
    }

#pragma unroll 1
    for (state_write write = write_from(&params.batch, &request, 0); write.after != NEVER;
         write = write_from(&params.batch, &request, write.column + 1)) {
        Chunk latest[CONV_HISTORY];
#pragma unroll
        for (int i = 0; i < CONV_HISTORY; i++) {
            const int32_t t = write.after - CONV_HISTORY + i; /* from -2 */
            latest[i] = t == -1 ? history[2] : history[1];
            if (t >= 0)
                latest[i] = channels.input(request.first_row + t);
        }
        channels.state(write.slot).store(latest);
    }
}

template <class Chunk>
DEVICE void convolve_requests(const conv_params &params) {
    wait_for_prior_kernel();
    release_next_kernel();
    if (!check_offsets_or_void(params.batch, params.out, 1, params.channels))
        return;
    const int64_t items = int64_t{params.batch.requests} * params.chunks.length;
#pragma unroll 1
    for (int64_t item = grid_thread(); item < items; item += grid_threads()) {
        const coordinates at = long_coordinates_of(item, params.chunks);
        const int32_t channel = at.inner * Chunk::kChannels;
        const state_request request = state_request_of(&params.batch, at.outer);
        if (request.is_live) {
            convolve_request<Chunk>(params, request, channel);
            continue;
        }
        const attn_dtype dtype = params.out.dtype;
        const Chunk filler = Chunk::of(dtype, [&](int) { return filler_of(request.is_spoiled); });
#pragma unroll 1
        for (int32_t t = 0; t < request.tokens; t++)
            filler.store(token_at(&params.out, request.first_row + t, 0), dtype, channel);
    }
}

#define CONV_KERNEL extern "C" __global__ __launch_bounds__(OPERATOR_THREADS, 2) void

TYPED_KERNELS(CONV_KERNEL, attn_conv_rows, conv_params, convolve_rows)
TYPED_KERNELS(CONV_KERNEL, attn_conv_requests, conv_params, convolve_requests)
