/* Fused RoPE on rows of a 16-bit tile in shared memory, for the dequantisers of the wgmma kernel.
 *
 * A lane turns two neighbouring pairs in each row, which lie in two 32-bit words for either way of
 * pairing channels. That is half the loads and stores of rotate_rows, which takes what this does
 * not: an odd number of pairs. */
#pragma once

#include "formats/convert.cuh"

namespace prefill {

class Rotator {
  public:
    DEVICE explicit Rotator(const rope_view &rope) : rope_(rope) {
        find_rates(0);
    }

    /* Rotates kCount rows from `first_row` on. Lane i passes the position of row i. */
    template <class Tile, int kCount>
    DEVICE void rotate(uint32_t tile, int first_row, int position) {
        if (RARELY(rope_.pairs % 2))
            return rotate_rows<Tile, kCount>(tile, first_row, rope_, position);
        const bool consecutive =
            __all_sync(kAllLanes, position - uniform(position) == lane_index() % kCount);
#pragma unroll 1
        for (int first_pair = 0; first_pair < rope_.pairs; first_pair += 2 * kLanes) {
            if constexpr (Traits::kQkDim > 4 * kLanes)
                find_rates(first_pair);
            const int pair = first_pair + own_pair();
#pragma unroll 1
            for (int row = lane_index() / kLanes * kRun; row < kCount; row += kRun * kWarp / kLanes)
                rotate_run<Tile>(tile + (first_row + row) * Tile::kLineBytes, pair, consecutive,
                                 [&](int i) { return __shfl_sync(kAllLanes, position, row + i); });
        }
    }

  private:
    static constexpr int kRun = 8; /* rows, which is one pattern of the swizzle */
    static constexpr int kLanes = Traits::kQkDim < 128 ? 16 : kWarp; /* to a row */

    static DEVICE int own_pair() {
        return lane_index() % kLanes * 2;
    }

    DEVICE void find_rates(int first_pair) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int pair = first_pair + own_pair() + i;
            rates_[i] = pair < rope_.pairs ? rotation_rate(rope_.frequencies[pair]) : 0;
            steps_[i] = fast_rotation(rotation_phase(rates_[i], 1));
        }
    }

    /* `top` is the address of the run's first row, and position_of(i) the position of its row i. At
     * consecutive positions, rotations follow from the first by the recurrence of
     * step_rotations. */
    template <class Tile, class PositionOf>
    DEVICE void rotate_run(uint32_t top, int pair, bool consecutive, PositionOf position_of) const {
        const bool turns = pair < rope_.pairs;
        const bool woven = rope_.interleaved;
        const uint32_t places[2] = {
            top + Tile::byte_offset(0, woven ? 4 * pair : 2 * pair),
            top + Tile::byte_offset(0, woven ? 4 * pair + 4 : 2 * (pair + rope_.pairs))};
        const auto word = [&](int row, int i) -> uint32_t & {
            return (
                &shared_at<uint32_t>(places[i] ^ row * kChunkBytes))[row * Tile::kLineBytes / 4];
        };
        /* Selectors that take the two words to the two pairs, and back again. */
        const uint32_t to_pair[2] = {woven ? 0x3210U : 0x5410U, woven ? 0x7654U : 0x7632U};
        const auto turn_at = [&](int i, int position) {
            return fast_rotation(rotation_phase(rates_[i], position));
        };
        const auto for_rows = [&](auto turn_of) {
            uint32_t words[kRun][2] = {};
#pragma unroll
            for (int at = 0; turns && at < 2 * kRun; at++)
                words[at / 2][at % 2] = word(at / 2, at % 2);
#pragma unroll
            for (int row = 0; row < kRun; row++) {
                uint32_t turned[2];
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const uint32_t both = __byte_perm(words[row][0], words[row][1], to_pair[i]);
                    turned[i] = rotated_pair(mma_type_decode(both), mma_type_decode(both >> 16),
                                             turn_of(row, i));
                }
#pragma unroll
                for (int i = 0; turns && i < 2; i++)
                    word(row, i) = __byte_perm(turned[0], turned[1], to_pair[i]);
            }
        };
        if (consecutive) {
            rotation runs[2][kRun];
#pragma unroll
            for (int i = 0; i < 2; i++)
                step_rotations(runs[i], turn_at(i, position_of(0)), steps_[i]);
            for_rows([&](int row, int i) { return runs[i][row]; });
        } else {
            for_rows([&](int row, int i) { return turn_at(i, position_of(row)); });
        }
    }

    const rope_view &rope_;
    uint64_t rates_[2];
    rotation steps_[2]; /* from one position to the next */
};

} // namespace prefill
