/* The fallback kernel: attention in fp32 without tensor cores, for every type, head dim and
 * alignment. It follows the work list that was made for the plan's preferred kernel, whatever that
 * kernel's grid and tiles. A thread block takes an item's rows in passes of as many as it has room
 * for. */
#include "fallback/pass.cuh"
#include "ptx/shared.cuh"

static_assert(sizeof(Shared) + sizeof(Quad) * (ATTN_MAX_HEAD_DIM + 1) <= 64 * 1024,
              "sm75 must have room for one group of the longest queries");

/* A queue of fewer items than this for each block deals out their passes one by one. */
constexpr int kFewItems = 8;

/* Takes a queue's tickets until it is empty. `starters` blocks get their first ticket without the
 * counter; `rank` is this block's place among them, or -1. */
static DEVICE void drain(const run_params &params, Shared &shared, queue_kind kind,
                         const work_queue &queue, int starters, int rank) {
    const int room = static_cast<int>(dynamic_shared_bytes() - sizeof(Shared)) / sizeof(Quad);
    const Tiling largest = Tiling::largest(params.cache, room);
    const int shares = queue.tickets < kFewItems * gridDim.x
                           ? ceil_div(params.shape.queues[kind].rows, largest.rows())
                           : 1;
    const int tickets = queue.tickets * shares;
    for (;; rank = -1) {
        if (warp_index() == 0) {
            int ticket = rank;
            if (rank < 0 && lane_index() == 0)
                ticket = claim_ticket(params, kind, tickets, starters);
            ticket = uniform(ticket);
            if (ticket < tickets) {
                work_item item = find_item(params, kind, queue.entries, ticket / shares);
                if (lane_index() == 0) {
                    shared.inputs = item_open(&params, &item);
                    shared.item = item;
                }
            }
            if (lane_index() == 0)
                shared.ticket = ticket;
        }
        __syncthreads();
        const int ticket = shared.ticket;
        const int rows = ticket < tickets ? shared.item.rows : 0;
        for (int row = ticket < tickets ? ticket % shares * largest.rows() : 0; row < rows;
             row += shares * largest.rows())
            Pass(params, shared, largest, row).run();
        __syncthreads();
        if (ticket >= tickets)
            return;
    }
}

extern "C" __global__ void __launch_bounds__(FALLBACK_THREADS, FALLBACK_BLOCKS_PER_SM)
    attn_fallback(const __grid_constant__ run_params params) {
    extern __shared__ Quad memory[];
    Shared &shared = *reinterpret_cast<Shared *>(memory);
    Queues &queues = shared.queues;
    release_next_kernel();
    if (threadIdx.x < kWarp)
        queues.load(params);
    if (threadIdx.x == kWarp) {
        shared.operands[kQ] = Operand::queries(params);
        shared.operands[kK] = Operand::keys(params);
        shared.operands[kV] = Operand::values(params);
    }
    __syncthreads();
    wait_for_prior_kernel();

    /* The same part of this grid starts on prefill as the schedule chose for its own. */
    const int blocks = static_cast<int>(gridDim.x), block = static_cast<int>(blockIdx.x);
    const int prefillers = queues.prefill.workers * blocks / params.shape.workers;
    NO_UNROLL
    for (int turn = 0; turn < QUEUE_KINDS; turn++) {
        const bool prefill = (block < prefillers) == (turn == 0);
        const work_queue &queue = prefill ? queues.prefill : queues.decode;
        const int rank = prefill ? block : block - prefillers;
        if (queue.tickets > 0)
            drain(params, shared, prefill ? QUEUE_PREFILL : QUEUE_DECODE, queue,
                  prefill ? prefillers : blocks - prefillers, turn == 0 ? rank : -1);
    }
}
