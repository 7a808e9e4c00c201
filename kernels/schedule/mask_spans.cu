/* The kernel that goes before a masked prefill: see common/mask_spans.cuh. A warp takes a query,
 * and reads its row of the mask from the last key back. The mask is the same for every head. */
#include "common/tickets.cuh"
#include "contract/launch.h"
#include "contract/score.h"

constexpr int kLaneKeys = 32; /* that a lane reads at once */

/* Beside a key that is not hidden, a key with a bias this low has a weight of exactly 0. */
constexpr float kHidingBias = -1e30F;

/* What a lane has found among some keys. */
struct Finds {
    key_range shown = {INT32_MAX, 0}; /* from the first key that is not hidden to the last */
    int clear = 0;                    /* how many keys keep their scores */
    bool biased = false;              /* whether any is neither hidden nor clear */

    /* Bit i of each word stands for key first + i * step. */
    DEVICE void add(uint32_t shown_bits, uint32_t clear_bits, int first, int step) {
        if (shown_bits)
            shown = {min(shown.begin, first + (__ffs(shown_bits) - 1) * step),
                     max(shown.end, first + (31 - __clz(shown_bits)) * step + 1)};
        clear += __popc(clear_bits);
        biased |= shown_bits != clear_bits;
    }
};

/* Each of these reads the keys from `first` on that the warp takes at once, but none from `end`
 * on. */
static DEVICE void read_bits(Finds &finds, const mask_row &row, int first, int end) {
    const int own = first + lane_index() * kLaneKeys;
    const uint32_t bits =
        mask_bits(&row, own, end) & __funnelshift_lc(UINT32_MAX, 0, max(end - own, 0));
    finds.add(bits, bits, own, 1);
}

template <attn_dtype kType>
static DEVICE void read_bias(Finds &finds, const mask_row &row, int first, int end) {
    const int own = first + lane_index();
    const char *cells = row.base + (row.key0_cell + own) * (format_bits(kType) / 8);
    uint32_t shown = 0;
    uint32_t clear = 0;
#pragma unroll
    for (int i = 0; i < kLaneKeys; i++) {
        const float bias = own + i * kWarp < end ? float_load(cells, kType, i * kWarp) : -INFINITY;
        shown |= uint32_t{!(bias <= kHidingBias)} << i;
        clear |= uint32_t{bias == 0.0F} << i;
    }
    finds.add(shown, clear, own, kWarp);
}

/* The span of a row of the mask, within the keys that the query's geometry lets it see. */
static DEVICE key_span span_of_row(attn_dtype dtype, const mask_row &row, key_range keys) {
    Finds finds;
    for (int end = keys.end; end > keys.begin; end -= kWarp * kLaneKeys) {
        const int first = max(keys.begin, end - kWarp * kLaneKeys);
        if (dtype == ATTN_U8)
            read_bits(finds, row, first, end);
        else if (dtype == ATTN_F32)
            read_bias<ATTN_F32>(finds, row, first, end);
        else if (dtype == ATTN_F16)
            read_bias<ATTN_F16>(finds, row, first, end);
        else
            read_bias<ATTN_BF16>(finds, row, first, end);
        /* A true bias seldom hides early keys, so the rest is not worth reading. */
        if (__any_sync(kAllLanes, finds.biased))
            return {{keys.begin, warp_max(finds.shown.end)}, {0, 0}};
    }
    const key_range shown = {-warp_max(-finds.shown.begin), warp_max(finds.shown.end)};
    /* Where every key has a hiding bias that is finite, they share the weight after all. */
    if (shown.begin >= shown.end)
        return {dtype == ATTN_U8 ? key_range{0, 0} : keys, {0, 0}};
    return {shown, warp_sum(finds.clear) == shown.end - shown.begin ? shown : key_range{0, 0}};
}

extern "C" __global__ void __launch_bounds__(MASK_SPAN_THREADS)
    attn_mask_spans(const __grid_constant__ run_params params) {
    constexpr int kWarps = MASK_SPAN_THREADS / kWarp;
    const work_shape &shape = params.shape;
    release_next_kernel();
    __shared__ work_header header;
    if (threadIdx.x < kWarp)
        acquire_header(header, params.list.header);
    __syncthreads();
    const int tokens = list_is_ready(&header, params.results.tokens) ? header.tokens : 0;
    wait_for_prior_kernel();
    for (int token = blockIdx.x * kWarps + warp_index(); token < tokens;
         token += gridDim.x * kWarps) {
        work_item item = {};
        item.request = request_of_token(params.list.requests, header.requests, token);
        item.lengths = params.list.requests[item.request];
        if (item.lengths.q_len * shape.group <= shape.queues[QUEUE_DECODE].rows)
            continue;
        if (params.list.tokens)
            item.tokens = params.list.tokens + item.lengths.q_start;
        item_inputs inputs = {};
        inputs.mask_start = mask_start(&params, &item);
        inputs.mask_pitch = params.mask.one_row ? 0 : mask_columns(&params.mask, &item);
        const work_row row = {token - item.lengths.q_start, 0};
        const key_range keys = row_interval(&shape, &item, row);
        key_span span = {keys, {0, 0}};
        if (inputs.mask_start >= 0)
            span = span_of_row(params.mask.dtype, mask_row_of(&params, &item, &inputs, row), keys);
        if (lane_index() == 0)
            params.mask_spans[token] = span;
    }
}
