/* Adding up a few splits of a row, in one lane. common/splits.cuh is quicker for many. */
#pragma once

#include "common/splits.cuh"

/* A partial result: a lane's kWidth channels of one row's unnormalised output, and the row's
 * softmax state. They lie in runs of four, kPitch channels apart. */
template <int kWidth, int kPitch>
struct Partial {
    static constexpr int kRun = 4;
    struct alignas(4 * kRun) Run {
        float at[kRun];
    };
    struct alignas(Run) Channels {
        float at[kWidth];
    };
    Channels out = {};
    softmax_state state = {-INFINITY, 0.0F};

    /* Merges load(0) to load(count - 1) into this one, but at most kAtOnce of them, so that all
     * their loads are in flight together. */
    template <int kAtOnce, class Load>
    DEVICE void add(int count, Load load) {
        Partial splits[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; i++)
            if (i < count)
                splits[i] = load(i);
        const Partial before = *this;
        *this = {{}, {state.max, 0.0F}};
#pragma unroll
        for (int i = 0; i < kAtOnce; i++)
            state.max = fmaxf(state.max, splits[i].state.max);
        add_shifted(before);
#pragma unroll
        for (int i = 0; i < kAtOnce; i++)
            add_shifted(splits[i]);
    }

    /* Merges splits from scratch, in batches of kAtOnce. */
    template <int kAtOnce>
    DEVICE void add_scratch(const run_results &results, const work_merge &merge, int head,
                            int channel) {
        const int dim = results.dim;
        for (int split = 0; split < merge.splits; split += kAtOnce)
            add<kAtOnce>(merge.splits - split, [&](int i) {
                const int row = merge.first_partial + (split + i) * results.heads + head;
                Channels loaded;
#pragma unroll
                for (int run = 0; run < kWidth / kRun; run++) {
                    const int at = row * dim + min(channel + run * kPitch, dim - kRun);
                    reinterpret_cast<Run *>(loaded.at)[run] =
                        *reinterpret_cast<const Run *>(results.partial_out + at);
                }
                return Partial{loaded, results.partial_states[row]};
            });
    }

    /* Follows add_scratch in the whole warp, which has then read all of the row. */
    static DEVICE void discard(const run_results &results, const work_merge &merge, int head) {
        constexpr int kLines = kWidth * sizeof(float) * kWarp / kCacheLineBytes; /* to a row */
        const int channel = lane_index() % kLines * kCacheLineBytes / sizeof(float);
        const bool discards = may_discard_partials(results) && channel < results.dim;
        __syncwarp();
#pragma unroll 1
        for (int first = 0; first < merge.splits; first += kWarp / kLines) {
            const int split = first + lane_index() / kLines;
            const int row = merge.first_partial + split * results.heads + head;
            discard_line_if(discards && split < merge.splits,
                            results.partial_out + row * results.dim + channel);
        }
    }

  private:
    DEVICE void add_shifted(const Partial &split) {
        const float shift = state_shift(split.state, state.max);
        state.sum += split.state.sum * shift;
#pragma unroll
        for (int i = 0; i < kWidth; i++)
            out.at[i] += split.out.at[i] * shift;
    }
};
