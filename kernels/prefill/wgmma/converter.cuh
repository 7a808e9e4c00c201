/* The dequantiser warps of a kernel for any format, in place of dequantiser.cuh's. They turn
 * each tile into 16 bits in place, with its scales by token and fused RoPE applied. A warp takes a
 * quarter of a tile's rows, and a lane 8 channels of a row at a time.
 *
 * Codes land packed, at the start of their row. Where rows are copied in pieces instead (see
 * prefill_maps.in_pieces), those of each 8 channels land at the start of the channels' own chunk.
 */
#pragma once

#include "contract/launch.h"
#include "prefill/wgmma/block_scales.cuh"
#include "prefill/wgmma/rotator.cuh"

namespace prefill {

class Converter {
  public:
    DEVICE Converter(const run_params &params, const prefill_maps &maps, Buffers &buffers,
                     Signals &signals, int warp)
        : params_(params), maps_(maps), buffers_(buffers), signals_(signals), warp_(warp) {}

    DEVICE void run() {
        wait_for_prior_kernel();
        Rotator rotator(params_.rope);
        Cursor<kStages> at;
        for (uint32_t count = 0;; count++) {
            const Job &job = signals_.jobs.await(count);
            const int blocks = uniform(job.blocks);
            /* The end of the queue counts as one more job: see move_rows. */
            if (blocks > 0 || (kQueriesInRegisters && count > 0))
                pass_on(signals_.queries, Cursor<1>{count % 2 * 8}, [&] {
                    if (blocks > 0)
                        convert_queries(job, rotator);
                });
            if (blocks == 0)
                return;
#pragma unroll 1
            for (int side = 2 * blocks - 1; side >= 0; side--) {
                const bool keys = side % 2;
                ScaledPipe &pipe = keys ? signals_.keys : signals_.values;
                pass_on(pipe, at, [&] { convert_block(job, side / 2, keys, pipe, at, rotator); });
                at = keys ? at : at.next();
            }
        }
    }

  private:
    static constexpr int kLanes = Traits::kQkDim / 8; /* to a row */
    static constexpr int kPasses = 4;                 /* that are under way together */
    static constexpr int kBatchRows = kPasses * kWarp / kLanes;

    template <class Pipe, class At, class Convert>
    static DEVICE void pass_on(Pipe &pipe, At at, Convert convert) {
        pipe.landed(at).wait(at.parity());
        convert();
        fence_async_proxy();
        __syncwarp();
        pipe.full[at.stage()].arrive();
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
            convert_rows<QueryTile, kRows, decltype(format)>(tile, first_row, !maps_.has_q,
                                                             Unscaled{});
        });
        if (params_.rope.pairs) {
            const work_row row = work_row_of(&params_.shape, &job.item,
                                             min(first_row + lane_index(), job.item.rows - 1));
            __syncwarp();
            rotator.rotate<QueryTile, kRows>(tile, first_row, row_position(&job.item, row));
        }
    }

    DEVICE void convert_block(const Job &job, int block, bool keys, ScaledPipe &pipe,
                              Cursor<kStages> at, Rotator &rotator) const {
        constexpr int kRows = kKeys / kDequantisers;
        const cache_view &cache = params_.cache;
        const uint32_t tile = buffers_.landing(keys, at.stage());
        const int first_row = warp_ * kRows;
        const attn_dtype dtype = (keys ? cache.k : cache.v).dtype;
        const auto convert = [&](auto format, auto scaling) {
            convert_rows<KeyTile, kRows, decltype(format)>(tile, first_row, maps_.in_pieces,
                                                           scaling);
        };
        if (has_token_scales(keys ? cache.k_slots : cache.v_slots)) {
            const Scaled scaling = {shared_address(pipe.scales[at.stage()].rows)};
            if (dtype == kOperandType)
                convert(Codes<>{}, scaling);
            else
                with_codes(dtype, [&](auto format) { convert(format, scaling); });
        } else {
            with_codes(dtype, [&](auto format) { convert(format, Unscaled{}); });
        }
        if (keys && params_.rope.pairs) {
            const int number = job.key_of_block(block) + first_row + lane_index() % kRows;
            const int key = kv_key_of(&cache, &job.inputs.source, number, nullptr);
            __syncwarp();
            rotator.rotate<KeyTile, kRows>(tile, first_row,
                                           key_position(&params_.shape, &job.item, key));
        }
    }

    /* Each of these converts a lane's 8 codes of a row. */
    struct Unscaled {
        template <class Format>
        DEVICE uint4 convert(uint4 codes, int) const {
            if constexpr (Format::kOffset == 0)
                return dequantised<Format>(codes);
            else
                return scaled_codes<Format>(codes, 1.0F, 0.0F);
        }
    };

    struct Scaled {
        uint32_t rows; /* the shared address of BlockScales::rows */

        template <class Format>
        DEVICE uint4 convert(uint4 codes, int row) const {
            const float2 by = shared_at<float2>(rows + row * sizeof(float2));
            return scaled_codes<Format>(codes, by.x, by.y);
        }
    };

    /* The results overwrite the codes of the same rows, so the warp reads those first. */
    template <class Tile, int kRows, class Format, class Scaling>
    static DEVICE void convert_rows(uint32_t tile, int first_row, bool in_pieces, Scaling scaling) {
        constexpr int kBytes = kChunkBytes / Format::kPacked;
        constexpr int kPassRows = kWarp / kLanes;
        static_assert(kRows % kBatchRows == 0, "whole batches");
        const int chunk = lane_index() % kLanes;
#pragma unroll 1
        for (int done = 0; done < kRows; done += kBatchRows) {
            const int row = first_row + done + lane_index() / kLanes;
            const uint32_t from =
                tile + Tile::byte_offset(row, chunk * (in_pieces ? kChunkBytes : kBytes));
            const uint32_t to = tile + Tile::byte_offset(row, chunk * kChunkBytes);
            const auto in_pass = [](uint32_t place, int pass) {
                return Tile::moved(place, pass * kPassRows, pass * kPassRows % 8);
            };
            uint4 codes[kPasses] = {};
#pragma unroll
            for (int pass = 0; pass < kPasses; pass++) {
                using Piece = std::conditional_t<kBytes == 4, uint32_t,
                                                 std::conditional_t<kBytes == 8, uint2, uint4>>;
                const Piece piece = shared_at<Piece>(in_pass(from, pass));
                memcpy(&codes[pass], &piece, kBytes);
            }
            __syncwarp();
#pragma unroll
            for (int pass = 0; pass < kPasses; pass++)
                shared_at<uint4>(in_pass(to, pass)) =
                    scaling.template convert<Format>(codes[pass], row + pass * kPassRows);
        }
    }

    const run_params &params_;
    const prefill_maps &maps_;
    Buffers &buffers_;
    Signals &signals_;
    const int warp_;
};

} // namespace prefill
