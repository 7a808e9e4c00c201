/* A warp of a PV warpgroup (see ../pipeline.cuh), for an 8-bit cache. It holds 64 channels of every
 * row of the output, transposed: see transposed.cuh. */
#pragma once

#include "mla/wgmma/codes/transposed.cuh"
#include "mla/wgmma/roles.cuh"

namespace mla {

class PvWarp : PvRole {
  public:
    /* It needs 168, but ptxas more surely finds room for its operands in what QK can spare. */
    static constexpr int kRegisters = kFp8Qk ? 168 : 176;

    DEVICE PvWarp(const run_params &params, Shared &shared, int warp)
        : PvRole(params, shared), warp_(warp) {}

    DEVICE void run() {
        Carry carry;
        for (uint32_t count = 0;; count++) {
            const BlockedJob &job = shared_.jobs.await(count);
            const int blocks = uniform(job.blocks);
            if (blocks < 0)
                return;
            wait_for_prior_kernel();
            const int rows = uniform(job.item.rows);
            Accumulator out = {};
#pragma unroll 1
            for (int left = blocks; left > 0;) {
                add_block(out, carry, job, rows);
                end_stretch(out, carry, job, --left);
            }
            store_output(out, job.item, rows);
            end_job(job);
        }
    }

  private:
    /* A lane has eight neighbouring channels, two in each of four products. Element i of a product
     * is of the second of its two if fragment_half(i). */
    static constexpr int kLaneChannels = 8;
    static constexpr int kProducts = kLaneChannels / 2;
    static constexpr int kSums = 32;
    static_assert(kValueDim == kPvWarps * kWarp / 4 * kLaneChannels, "four lanes share a channel");

    using Product = float[kSums];
    using Accumulator = float[kProducts * kSums];

    DEVICE int first_channel() const {
        return (warp_ * kWarp + fresh_lane()) / 4 * kLaneChannels;
    }

    DEVICE void add_block(Accumulator &out, Carry &carry, const BlockedJob &job, int rows) {
        if (separate_values_)
            at_ = at_.next();
        rescale(out, carry, job, await_probs(), rows);
        shared_.loaded.wait_full(
            at_); /* returns at once, and makes V visible to this warp's loads */
        with_columns(rows, [&](auto columns) { multiply_pv<columns>(out); });
        shared_.loaded.empty[at_.stage()].arrive();
        at_ = at_.next();
        release_probs();
    }

    /* The factors for elements 4 * quad to 4 * quad + 3 of a product. */
    static DEVICE float4 factors_of(const RowStats &stats, int quad) {
        const float *first = &stats.factors[quad / 2 * 8 + fresh_lane() % 4 * 2].x + quad % 2;
        return {first[0], first[2], first[0], first[2]};
    }

    /* A QK warp with no rows sends no factors. */
    DEVICE void rescale(Accumulator &out, Carry &carry, const BlockedJob &job,
                        const RowStats &stats, int rows) const {
        const float2 own = stats.factors[lane_index()];
        const bool moved = (lane_index() / 8 * 16 < rows) & ((own.x != 1.0F) | (own.y != 1.0F));
        if (!RARELY(__any_sync(kAllLanes, moved)))
            return;
#pragma unroll
        for (int quad = 0; quad < kRows / 8; quad++) {
            const float4 factors = factors_of(stats, quad);
#pragma unroll
            for (int i = 0; i < 4 * kProducts; i++)
                out[i / 4 * kSums + 4 * quad + i % 4] *= i % 2 ? factors.y : factors.x;
        }
        if (job.blocks > kStretch)
            carry.rescale<kProducts * kSums>(
                [&](int quad) { return factors_of(stats, quad % (kRows / 8)); });
    }

    /* The lane's channels of the four keys that it has in a step's A operand. */
    DEVICE void load_codes(uint2 (&codes)[4], uint32_t first, int step) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const int row = 16 * step + fragment_column(i / 2 * 4 + i % 2);
            codes[i] =
                shared_at<uint2>((first ^ i % 2 * kChunkBytes) + row * StageTile::kLineBytes);
        }
    }

    /* Each product's operand is dequantised while the product before it runs. */
    template <int kColumns>
    DEVICE void multiply_pv(Accumulator &out) const {
        const Descriptor probs = Descriptor::of(
            shared_address(shared_.probs) + probs_at_.stage() * ProbTile::kSlabBytes, 0);
        const uint32_t first = shared_address(shared_.ring[at_.stage()]) + own_codes_;
        uint2 next[4];
        load_codes(next, first, 0);
        pin(out);
#pragma unroll
        for (int step = 0; step < kKeys / 16; step++) {
            const uint2 codes[4] = {next[0], next[1], next[2], next[3]};
#pragma unroll
            for (int i = 0; i < kProducts; i++) {
                uint32_t operand[1][4];
#pragma unroll
                for (int at = 0; at < 4; at++)
                    operand[0][at] =
                        dequantised_half(paired(codes[at & 2], codes[at | 1], i), at % 2);
                if (i == kProducts - 1 && step + 1 < kKeys / 16)
                    load_codes(next, first, step + 1);
                pin(operand);
                wgmma_fence();
                wgmma_narrow<kColumns, true>(reinterpret_cast<Product &>(out[i * kSums]),
                                             operand[0], probs.at(step_offset<ProbTile>(step)));
                wgmma_commit();
                wgmma_wait<1>();
            }
        }
        wgmma_wait<0>();
        pin(out);
    }

    /* A product's two channels of two keys, with the codes of each channel side by side. */
    static DEVICE uint32_t paired(uint2 even, uint2 odd, int product) {
        return __byte_perm(product / 2 ? even.y : even.x, product / 2 ? odd.y : odd.x,
                           product % 2 ? 0x7362 : 0x5140);
    }

    /* Each lane finds the target of one row in 32, and hands it to the lanes that hold the row. */
    DEVICE void store_output(const Accumulator &out, const work_item &item, int rows) const {
        const softmax_state *states = await_probs().states;
        const int channel = first_channel();
        row_target own = {};
#pragma unroll
        for (int quad = 0; quad < kRows / 8; quad++) {
            if (8 * quad >= rows)
                break;
            if (8 * quad % kWarp == 0) {
                const int row = min(8 * quad + fresh_lane(), rows - 1);
                own = finish_row(&params_, &item, work_row_of(&params_.shape, &item, row),
                                 states[row], warp_ == 0 && 8 * quad + fresh_lane() < rows);
            }
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const int row = 8 * quad + fresh_lane() % 4 * 2 + i;
                const row_target target = {const_cast<char *>(lane_address(own.out, row)),
                                           own.dtype, __shfl_sync(kAllLanes, own.factor, row)};
                float values[kLaneChannels];
#pragma unroll
                for (int at = 0; at < kLaneChannels; at++)
                    values[at] = out[at / 2 * kSums + 4 * quad + at % 2 * 2 + i] * target.factor;
                if (row < rows && channel < value_dim(&params_.cache))
                    store_eight(target, channel, values);
            }
        }
        __syncwarp();
    }

    static DEVICE void store_eight(const row_target &target, int channel, const float (&at)[8]) {
        if (target.dtype == ATTN_F32) {
            float4 *to = reinterpret_cast<float4 *>(target.out + 4 * channel);
            __stwb(to, {at[0], at[1], at[2], at[3]});
            __stwb(to + 1, {at[4], at[5], at[6], at[7]});
        } else if (is_fp8_output(target.dtype)) {
            __stcs(reinterpret_cast<uint2 *>(target.out + channel),
                   {pack_fp8(target.dtype, {at[0], at[1], at[2], at[3]}),
                    pack_fp8(target.dtype, {at[4], at[5], at[6], at[7]})});
        } else {
            const auto pair = [&](int i) { return pack_pair<Traits::kOutDtype>(at[i], at[i + 1]); };
            __stcs(reinterpret_cast<uint4 *>(target.out + 2 * channel),
                   {pair(0), pair(2), pair(4), pair(6)});
        }
    }

    const int warp_;
    /* Where the lane's channels of its first key lie in a stage. */
    const uint32_t own_codes_ = StageTile::byte_offset(lane_column(), first_channel());
};

} // namespace mla
