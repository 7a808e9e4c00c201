/* The dequantiser warps of a kernel for any format, in place of dequantiser.cuh's. They turn
 * each tile into 16 bits in place, with its scales by token and fused RoPE applied. A warp takes a
 * quarter of a tile's rows, and a lane 8 channels of a row at a time.
 *
 * Codes land packed, at the start of their row. Where rows are copied in pieces instead (see
 * prefill_maps.in_pieces), those of each 8 channels land at the start of their own chunk. */
#pragma once

#include "contract/launch.h"
#include "prefill/wgmma/rotator.cuh"

namespace prefill {

class Converter {
  public:
    DEVICE Converter(const run_params &params, const prefill_maps &maps, Buffers &buffers,
                     Signals &signals, uint32_t warp)
        : params_(params), maps_(maps), buffers_(buffers), signals_(signals), warp_(warp) {}

    DEVICE void run() {
        wait_for_prior_kernel();
        Rotator rotator(params_.rope);
        Cursor<kStages> at;
        for (uint32_t count = 0;; count++) {
            const Job &job = signals_.jobs.await(count);
            const int blocks = uniform(job.blocks);
            /* The end of the queue counts as one more job: see move_rows. */
            if (blocks > 0 || (kQueriesInRegisters && count > 0)) {
                signals_.queries.landed().wait(count % 2);
                if (blocks > 0)
                    convert_queries(job, rotator);
                finish_writes();
                signals_.queries.full[0].arrive();
            }
            if (blocks == 0)
                return;
#pragma unroll 1
            for (int block = blocks - 1; block >= 0; block--, at = at.next())
                convert_block(job, block, at, rotator);
        }
    }

  private:
    static constexpr int kBlockRows = kKeys / kDequantisers; /* of this warp */
    /* A fence takes long, so K and V share one where the ring is deep enough for K to wait. */
    static constexpr bool kSharesFence = kStages > 2;

    static DEVICE void finish_writes() {
        fence_async_proxy();
        __syncwarp();
    }

    DEVICE void convert_queries(const Job &job, Rotator &rotator) const {
        constexpr int kRows = Traits::kTileRows / kDequantisers;
        const uint32_t tile = shared_address(buffers_.queries);
        const int first_row = warp_ * kRows;
        const attn_dtype dtype = params_.q.dtype;
        if (first_row >= uniform(job.item.rows))
            return;
        const bool is_integer = format_is_integer(dtype);
        __builtin_assume(!is_integer);
        with_codes(dtype, [&](auto format) {
            convert_rows<QueryTile, kRows, decltype(format)>(tile, !maps_.has_q, Unscaled{});
        });
        if (params_.rope.pairs) {
            const work_row row = work_row_of(&params_.shape, &job.item,
                                             min(first_row + lane_index(), job.item.rows - 1));
            __syncwarp();
            rotator.rotate<QueryTile, kRows>(tile, first_row, row_position(&job.item, row));
        }
    }

    DEVICE void convert_block(const Job &job, int block, Cursor<kStages> at,
                              Rotator &rotator) const {
        const cache_view &cache = params_.cache;
        /* Scaling keys as they turn saves rounding them twice. */
        const bool scales_later =
            has_token_scales(cache.k_slots) && rotator.scales(key_dim(&cache));
        signals_.keys.landed(at).wait(at.parity());
        convert_tile(buffers_.keys[at.stage()], cache.k.dtype,
                     has_token_scales(cache.k_slots) && !scales_later, signals_.keys, at);
        if (params_.rope.pairs) {
            const uint32_t tile = shared_address(buffers_.keys[at.stage()]);
            const int first_row = warp_ * kBlockRows;
            const int number = job.key_of_block(block) + first_row + lane_index() % kBlockRows;
            const int position = key_position(
                &params_.shape, &job.item, kv_key_of(&cache, &job.inputs.source, number, nullptr));
            __syncwarp();
            if (scales_later)
                rotator.rotate_scaled<KeyTile, kBlockRows>(tile, first_row, position,
                                                           scaled_by(signals_.keys, at));
            else
                rotator.rotate<KeyTile, kBlockRows>(tile, first_row, position);
        }
        if constexpr (!kSharesFence) {
            finish_writes();
            signals_.keys.full[at.stage()].arrive();
        }
        signals_.values.landed(at).wait(at.parity());
        convert_tile(buffers_.values[at.stage()], cache.v.dtype, has_token_scales(cache.v_slots),
                     signals_.values, at);
        finish_writes();
        if constexpr (kSharesFence)
            signals_.keys.full[at.stage()].arrive();
        signals_.values.full[at.stage()].arrive();
    }

    static DEVICE Scaled scaled_by(const ScaledPipe &pipe, Cursor<kStages> at) {
        return {shared_address(pipe.scales[at.stage()].rows)};
    }

    DEVICE void convert_tile(char *tile, attn_dtype dtype, bool has_scales, const ScaledPipe &pipe,
                             Cursor<kStages> at) const {
        const auto convert = [&](auto format, auto scaling) {
            convert_rows<KeyTile, kBlockRows, decltype(format)>(shared_address(tile),
                                                                maps_.in_pieces, scaling);
        };
        if (dtype == kOperandType && has_scales)
            convert(Codes<>{}, scaled_by(pipe, at));
        else if (has_scales)
            with_codes(dtype, [&](auto format) { convert(format, scaled_by(pipe, at)); });
        else if (dtype != kOperandType)
            with_codes(dtype, [&](auto format) { convert(format, Unscaled{}); });
    }

    /* Converts this warp's kRows rows of a tile, in batches of a few passes. The results overwrite
     * the codes of the same rows, so the warp reads all of a batch first. */
    template <class Tile, int kRows, class Format, class Scaling>
    DEVICE void convert_rows(uint32_t tile, bool in_pieces, Scaling scaling) const {
        constexpr int kLanes = Traits::kQkDim / 8; /* to a row */
        constexpr int kPassRows = kWarp / kLanes;
        constexpr int kBytes = kChunkBytes / Format::kPacked;
        constexpr int kPasses = kBytes == 4 && kRows % (8 * kPassRows) == 0 ? 8 : 4;
        static_assert(kRows % (kPasses * kPassRows) == 0, "whole batches");
        using Piece = std::conditional_t<kBytes == 4, uint32_t,
                                         std::conditional_t<kBytes == 8, uint2, uint4>>;
        const uint32_t lane = fresh_lane();
#pragma unroll 1
        for (uint32_t done = 0; done < kRows; done += kPasses * kPassRows) {
            const uint32_t row = warp_ * kRows + done + lane / kLanes;
            const auto place = [&](uint32_t bytes, int pass) {
                const uint32_t first = tile + Tile::byte_offset(row % 8, lane % kLanes * bytes) +
                                       row / 8 * 8 * Tile::kLineBytes;
                return Tile::moved(first, pass * kPassRows, pass * kPassRows % 8);
            };
            uint4 codes[kPasses] = {};
            row_scaling scales[kPasses];
#pragma unroll
            for (int pass = 0; pass < kPasses; pass++) {
                const Piece piece = shared_at<Piece>(place(in_pieces ? kChunkBytes : kBytes, pass));
                memcpy(&codes[pass], &piece, kBytes);
                scales[pass] = scaling.of(row + pass * kPassRows);
            }
            __syncwarp();
#pragma unroll
            for (int pass = 0; pass < kPasses; pass++) {
                uint4 &to = shared_at<uint4>(place(kChunkBytes, pass));
                if constexpr (std::is_same_v<Scaling, Unscaled> && Format::kOffset == 0)
                    to = dequantised<Format>(codes[pass]);
                else
                    to = scaled_codes<Format>(codes[pass], scales[pass].scale, scales[pass].zero);
            }
        }
    }

    const run_params &params_;
    const prefill_maps &maps_;
    Buffers &buffers_;
    Signals &signals_;
    const uint32_t warp_;
};

} // namespace prefill
