/* Fused RoPE on rows of a 16-bit tile in shared memory, for the dequantisers of the wgmma kernel.
 *
 * A lane turns two neighbouring pairs in each row, which lie in two 32-bit words for either way of
 * pairing channels. That is half the loads and stores of rotate_rows, which takes what this does
 * not: an odd number of pairs. */
#pragma once

#include "formats/convert.cuh"
#include "prefill/wgmma/block_scales.cuh"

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
            rotate_rows<Tile, kCount>(tile, first_row, rope_, position);
        else
            rotate_scaled<Tile, kCount>(tile, first_row, position, Unscaled{});
    }

    /* Whether rotate_scaled reaches every channel of rows of `dim`. */
    DEVICE bool scales(int dim) const {
        return 2 * rope_.pairs == dim;
    }

    /* The same for an even number of pairs, whose channels are first scaled. */
    template <class Tile, int kCount, class Scaling>
    DEVICE void rotate_scaled(uint32_t tile, int first_row, int position, Scaling scaling) {
        const bool consecutive =
            __all_sync(kAllLanes, position - uniform(position) == lane_index() % kCount);
#pragma unroll 1
        for (int first_pair = 0; first_pair < rope_.pairs; first_pair += 2 * kLanes) {
            if constexpr (Traits::kQkDim > 4 * kLanes)
                find_rates(first_pair);
#pragma unroll 1
            for (int row = fresh_lane() / kLanes * kRun; row < kCount; row += kRun * kWarp / kLanes)
                rotate_run<Tile>(
                    tile + (first_row + row) * Tile::kLineBytes, first_pair + own_pair(),
                    consecutive, [&](int i) { return __shfl_sync(kAllLanes, position, row + i); },
                    [&](int i) { return scaling.of(first_row + row + i); });
        }
    }

  private:
    static constexpr int kRun = 8; /* rows, which is one pattern of the swizzle */
    static constexpr int kLanes = Traits::kQkDim < 128 ? 16 : kWarp; /* to a row */

    static DEVICE int own_pair() {
        return fresh_lane() % kLanes * 2;
    }

    DEVICE void find_rates(int first_pair) {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const int pair = first_pair + own_pair() + i;
            rates_[i] = pair < rope_.pairs ? rotation_rate(rope_.frequencies[pair]) : 0;
            steps_[i] = fast_rotation(rotation_phase(rates_[i], 1));
        }
    }

    /* `top` is the address of the run's first row. position_of(i) and scaling_of(i) are for its row
     * i. At consecutive positions, rotations follow from the first by a recurrence. */
    template <class Tile, class PositionOf, class ScalingOf>
    DEVICE void rotate_run(uint32_t top, int own, bool consecutive, PositionOf position_of,
                           ScalingOf scaling_of) const {
        const int pair = min(own, rope_.pairs - 2); /* spare lanes store nothing */
        const bool woven = rope_.interleaved;
        const uint32_t places[2] = {
            top + Tile::byte_offset(0, woven ? 4 * pair : 2 * pair),
            top + Tile::byte_offset(0, woven ? 4 * pair + 4 : 2 * (pair + rope_.pairs))};
        const auto word = [&](int row, int i) -> uint32_t & {
            return shared_at<uint32_t>(Tile::moved(places[i], row, row));
        };
        /* Selectors that take the two words to the two pairs, and back again. */
        const uint32_t to_pair[2] = {woven ? 0x3210U : 0x5410U, woven ? 0x7654U : 0x7632U};
        uint32_t words[kRun][2];
#pragma unroll
        for (int at = 0; at < 2 * kRun; at++)
            words[at / 2][at % 2] = word(at / 2, at % 2);
        const auto turn_rows = [&](auto turn_of) {
#pragma unroll
            for (int row = 0; row < kRun; row++) {
                const row_scaling by = scaling_of(row);
                uint32_t turned[2];
#pragma unroll
                for (int i = 0; i < 2; i++) {
                    const uint32_t both = __byte_perm(words[row][0], words[row][1], to_pair[i]);
                    turned[i] =
                        rotated_pair(row_scaled(by, mma_type_decode(both)),
                                     row_scaled(by, mma_type_decode(both >> 16)), turn_of(row, i));
                }
#pragma unroll
                for (int i = 0; i < 2; i++)
                    words[row][i] = __byte_perm(turned[0], turned[1], to_pair[i]);
            }
        };
        const auto turn_at = [&](int row, int i) {
            return fast_rotation(rotation_phase(rates_[i], position_of(row)));
        };
        if (consecutive) {
            rotation runs[2][kRun];
#pragma unroll
            for (int i = 0; i < 2; i++)
                step_rotations(runs[i], turn_at(0, i), steps_[i]);
            turn_rows([&](int row, int i) { return runs[i][row]; });
        } else {
            turn_rows(turn_at);
        }
        __syncwarp();
#pragma unroll
        for (int at = 0; own == pair && at < 2 * kRun; at++)
            word(at / 2, at % 2) = words[at / 2][at % 2];
    }

    const rope_view &rope_;
    uint64_t rates_[2];
    rotation steps_[2]; /* from one position to the next */
};

} // namespace prefill
