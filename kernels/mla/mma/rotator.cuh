/* Fused RoPE on the rows of a slot that a warp has converted, in a kernel of the general tier. */
#pragma once

#include "mla/mma/block.cuh"

namespace mla {

/* A whole warp calls this. Each thread passes the shared address and the position of its own row,
 * and then rotates one pair of channels at a time in all of the warp's rows. */
DEVICE void rotate_slot_rows(const rope_view &rope, uint32_t own_row, int own_position) {
    constexpr int kRows = kWarp / kRowLanes;
    const uint32_t first_row = uniform(own_row);
    const auto frequency_of = [&](int pair) { return rope.frequencies[min(pair, rope.pairs - 1)]; };
    float frequency = frequency_of(lane_index());
    __syncwarp();
#pragma unroll 1
    for (int first = 0; first < rope.pairs; first += kWarp) {
        const int pair = first + lane_index();
        const bool exists = pair < rope.pairs;
        const uint64_t rate = rotation_rate(frequency);
        frequency = frequency_of(pair + kWarp);
        const auto at = [&](int row, int channel) -> uint16_t & {
            return shared_at<uint16_t>(first_row + Slot::offset(row, 0) + 2 * channel);
        };
        const int channels[2] = {rope_first(&rope, pair), rope_second(&rope, pair)};
        uint32_t turned[kRows];
#pragma unroll
        for (int row = 0; row < kRows; row++) {
            const int position = __shfl_sync(kAllLanes, own_position, row * kRowLanes);
            turned[row] = rotated_pair(mma_type_decode(exists ? at(row, channels[0]) : 0),
                                       mma_type_decode(exists ? at(row, channels[1]) : 0),
                                       fast_rotation(rotation_phase(rate, position)));
        }
#pragma unroll
        for (int row = 0; exists && row < kRows; row++) {
            at(row, channels[0]) = turned[row];
            at(row, channels[1]) = turned[row] >> 16;
        }
    }
}

} // namespace mla
