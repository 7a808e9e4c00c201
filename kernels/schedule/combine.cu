/* The combine kernel, which ends every run. It combines the splits of split-KV rows, fills padding
 * rows with zeros or a void batch with NaN, and resets the ticket counters.
 *
 * It is a kernel of its own so that all SMs share the work however few rows there are, and so that
 * no block of the attention kernel ever waits for another. Plans without fp8 output get a copy that
 * lacks that code. */
#include "common/splits.cuh"
#include "common/tickets.cuh"
#include "contract/formats/element.h"
#include "contract/launch.h"

constexpr int kWarps = COMBINE_THREADS / kWarp;
constexpr int kInFlight = 8; /* splits that a warp loads at once */

/* The output need not be aligned, so this stores single elements. */
template <int kWidth>
static DEVICE void store(const row_target &target, int channel, const float (&out)[kWidth]) {
    const auto store_as = [&](attn_dtype dtype) {
#pragma unroll
        for (int i = 0; i < kWidth; i++)
            element_store(target.out, dtype, channel + i, out[i] * target.factor);
    };
    if (target.dtype == ATTN_BF16)
        store_as(ATTN_BF16);
    else if (target.dtype == ATTN_F16)
        store_as(ATTN_F16);
    else if (is_fp8_output(target.dtype))
        store_as(target.dtype);
    else
        store_as(ATTN_F32);
}

/* Combines the merges after the first `combined`, which the attention kernel has done. A task is 32
 * * kWidth channels of one row. 1 << shift warps share its splits, enough that each warp has about
 * one round of loads. */
template <int kWidth>
static DEVICE void combine(const combine_params &params, const work_header &header, int combined) {
    __shared__ Partial<kWidth> by_warp[kWarps][kWarp];
    const run_results &results = params.results;
    const uint32_t q_heads = results.heads;
    const int dim = results.dim;
    const uint32_t slices = ceil_div(dim, kWarp * kWidth);
    const uint32_t tasks = (header.merges - combined) * q_heads * slices;
    int shift = 0;
    while (1 << shift < kWarps && kInFlight << shift < header.most_splits)
        shift++;
    const int warp = warp_index();
    const int member = warp & ((1 << shift) - 1);

    for (uint32_t first = blockIdx.x * (kWarps >> shift); first < tasks;
         first += gridDim.x * (kWarps >> shift)) {
        const uint32_t task = min(first + (warp >> shift), tasks - 1);
        const work_merge merge = params.merges[combined + task / slices / q_heads];
        const int head = task / slices % q_heads;
        const int channel = (task % slices * kWarp + lane_index()) * kWidth;
        wait_for_prior_kernel();

        Partial<kWidth> total;
        total.template add_scratch<kInFlight>(results, merge, head, channel, member * kInFlight,
                                              kInFlight << shift);
        if (shift > 0) {
            by_warp[warp][lane_index()] = total;
            __syncthreads();
            if (member == 0)
                total.template add<kWarps - 1>(
                    (1 << shift) - 1, [&](int i) { return by_warp[warp + 1 + i][lane_index()]; });
            __syncthreads();
        }
        if (member == 0 && channel < dim && first + (warp >> shift) < tasks) {
            const row_target target =
                finish_final(&results, merge.token, head, total.state, channel == 0);
            store<kWidth>(target, channel, total.out.at);
        }
    }
}

/* Fills the output and LSE of every token from `first` on with constants. */
static DEVICE void fill_rows(const run_results &results, int first, float out, float lse) {
    for (int token = first + blockIdx.x; token < max(results.out.tokens, results.lse.tokens);
         token += gridDim.x) {
        for (int head = threadIdx.x / kWarp; head < results.heads; head += kWarps) {
            if (token < results.lse.tokens && lane_index() == 0)
                *reinterpret_cast<float *>(token_at(&results.lse, token, head)) = lse;
            for (int channel = lane_index(); token < results.out.tokens && channel < results.dim;
                 channel += kWarp)
                element_store(token_at(&results.out, token, head), results.out.dtype, channel, out);
        }
    }
}

extern "C" __global__ void __launch_bounds__(COMBINE_THREADS, COMBINE_BLOCKS_PER_SM)
    attn_combine(const __grid_constant__ combine_params params) {
    release_next_kernel();
    __shared__ work_header header;
    if (threadIdx.x == 0)
        header = acquire_header(params.header);
    __syncthreads();
    const bool ready = run_is_ready(&params.results, &header, nullptr);
    const int combined = params.after_combining_kernel ? header.queues[QUEUE_DECODE].combines : 0;
    if (ready && header.merges > combined) {
        if (RARELY(params.results.dim % 4 != 0))
            combine<1>(params, header, combined);
        else
            combine<4>(params, header, combined);
    }
    if (RARELY(!ready || params.results.flags & ATTN_RUN_ZERO_PADDING)) {
        wait_for_prior_kernel();
        fill_rows(params.results, ready ? header.tokens : 0, ready ? 0.0F : NAN,
                  ready ? -INFINITY : NAN);
    }
    /* Only block 0 must wait, to report a fault and reset the counters. Other blocks with nothing
     * to do leave at once, and make room for the next kernel. */
    if (blockIdx.x == 0 && threadIdx.x < QUEUE_KINDS) {
        wait_for_prior_kernel();
        run_is_ready(&params.results, &header, params.fault);
        params.header->claimed[threadIdx.x] = 0;
    }
}
