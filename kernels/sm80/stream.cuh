/* The stream queue, on every architecture: decode, and appends of a few rows.
 *
 * Each warp is a pipeline of its own. It holds an item's queries in registers and streams blocks of
 * 16 keys and values through a private ring in shared memory, so nothing but the end of an item
 * synchronises warps, and while one warp waits for its next item the others keep memory busy. A
 * team of 1 to 8 warps divides an item's keys, and adds its results up through the same rings. */
#pragma once

#include <initializer_list>

#include "common/epilogue.cuh"
#include "common/job.cuh"
#include "common/parts.cuh"
#include "common/rows.cuh"
#include "sm80/loader.cuh"
#include "sm80/mma.cuh"

namespace stream {

constexpr int kKeys = Traits::kStreamKeys;
constexpr int kWarps = Traits::kStreamWarps;
constexpr int kFirstTeamBarrier = 8;
using Format = Codes<Traits::kKvDtype>;
using Tile = SharedTile<kKeys, Traits::kKvRowBytes>;

/* A slot holds one block of keys or of values. Deeper rings only lengthen the queues in
 * memory, which then serves SMs less fairly and starves tiles. */
constexpr int kRingBytes = Traits::kSharedBytes / kWarps > 16384 ? 16384 : 12288;
constexpr int kSlots = kRingBytes / Tile::kBytes < 8 ? kRingBytes / Tile::kBytes : 8;

/* What a warp leaves in its ring for its team. The pitch spreads the rows over the banks. */
struct alignas(16) Result {
    float values[Traits::kStreamRows][Traits::kDim + 8];
    softmax_state states[Traits::kStreamRows];
    int next_ticket;
    bool came_last; /* of the teams that share a split item */
};

/* At dim 256 half of the query operands wait here, for want of registers. */
constexpr int kSteps = Traits::kDim / 16;
constexpr int kParkedSteps = Traits::kDim == 256 ? 8 : 0;

union alignas(128) Ring {
    struct {
        char slots[kSlots][Tile::kBytes];
        uint4 parked[kParkedSteps ? kParkedSteps : 1][kWarp];
    };
    Result result;
};

struct Shared {
    Ring rings[kWarps];
    Job jobs[kWarps];
};

static_assert(kKeys == 16 && Traits::kStreamRows == 16, "a block is one MMA step of P.V");
static_assert(kSlots >= 2, "the ring must hold a block's keys and values");

/* Asks the L2 cache for an item's first 32 keys and values, which keeps memory busy between the end
 * of the prior kernel and this one's first loads. The table may still be changing, which can only
 * waste the hint, so nothing is reported. */
DEVICE void prefetch_keys(const run_params &params, const work_item &item) {
    const cache_view &cache = params.cache;
    const kv_source source =
        kv_source_of(&cache, item.request, item.lengths.kv_len, item.lengths.kv_start, nullptr);
    const int key = item.keys.begin + lane_index();
    if (key < min(item.keys.end, source.length) && !keys_are_renumbered(&params.shape)) {
        const kv_place place = kv_place_of(&cache, &source, key);
        if (kv_page_is_valid(&cache, place.page, item.request, nullptr)) {
            for (const pool_view *pool : {&cache.k, &cache.v})
                for (int at = 0; at < pool->row_bytes; at += 128)
                    asm volatile("prefetch.global.L2 [%0];" ::"l"(
                        pool_at(pool, place.page, place.slot, item.head) + at));
        }
    }
    __syncwarp();
}

template <int kPacked>
DEVICE void load_queries(uint32_t (&q)[kSteps][4], const run_params &params,
                         const work_item &item) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const char *row = query_address(params, item, lane_row(half));
        const int dim = row ? params.cache.k.dim : 0;
#pragma unroll
        for (int chunk = 0; chunk < Traits::kDim / 8 / kPacked; chunk++) {
            const auto *runs = reinterpret_cast<const QueryRun<kPacked> *>(row) + lane_index() % 4;
            const auto run = 8 * kPacked * chunk < dim ? runs[4 * chunk] : QueryRun<kPacked>{};
#pragma unroll
            for (int i = chunk * kPacked; i < (chunk + 1) * kPacked; i++)
                q[i / 2][half + i % 2 * 2] = run.pair(i % kPacked);
        }
    }
}

template <int kPacked>
DEVICE void leave_result(Result &result, const float (&values)[Traits::kDim / 2],
                         const Softmax &softmax, int rows) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const softmax_state state = softmax.row_state(half);
        if (lane_row(half) >= rows)
            continue;
        result.states[lane_row(half)] = state;
        struct alignas(8 * kPacked) Neighbours {
            float at[2 * kPacked];
        };
        Neighbours *row = reinterpret_cast<Neighbours *>(result.values[lane_row(half)]);
#pragma unroll
        for (int chunk = 0; chunk < Traits::kDim / 8 / kPacked; chunk++) {
            Neighbours own;
#pragma unroll
            for (int i = 0; i < 2 * kPacked; i++)
                own.at[i] = values[neighbour<kPacked>(chunk, half, i)];
            row[4 * chunk + lane_index() % 4] = own;
        }
    }
}

/* One warp's pass over item.keys. It leaves its result in the ring. */
DEVICE void attend(const run_params &params, const Job &job, Ring &ring) {
    const work_item &item = job.item;
    const uint32_t slots = shared_address(ring.slots);
    const int first_key = item.keys.begin & -kKeys;
    Loader<Tile, kKeys, kKeys, Reuse::kNever> loader(params, job, first_key, 0);
    uint32_t q[kSteps][4];
    load_queries<Format::kPacked>(q, params, item);
#pragma unroll 1
    for (int slot = 0; slot < kSlots; slot++)
        loader.load(slot, slots + slot * Tile::kBytes);
#pragma unroll
    for (int step = 0; step < kParkedSteps; step++)
        ring.parked[step][lane_index()] = {q[step][0], q[step][1], q[step][2], q[step][3]};

    Softmax softmax;
    float values[1][Traits::kDim / 2] = {};
    int slot = 0;
    const auto refill = [&](int index) {
        __syncwarp();
        loader.load(index + kSlots, slots + slot * Tile::kBytes);
        slot = slot + 1 < kSlots ? slot + 1 : 0;
    };
#pragma unroll 1
    for (int key = first_key; key < item.keys.end; key += kKeys) {
        float scores[1][kKeys / 2];
        warp_copies_wait<kSlots - 1>();
        multiply_keys<Tile, Format>(
            scores, slots + slot * Tile::kBytes, [&](uint32_t (&operand)[4], int, int step) {
                const uint4 from = step < kParkedSteps
                                       ? ring.parked[step][lane_index()]
                                       : uint4{q[step][0], q[step][1], q[step][2], q[step][3]};
                memcpy(operand, &from, sizeof operand);
            });
        refill(0);

        const float scale = job.prepare(scores, params, 0, key);
        softmax.step(scores[0], scale).apply(values[0]);
        uint32_t weights[1][1][4];
        pack_weights(weights[0], scores[0]);

        warp_copies_wait<kSlots - 1>();
        multiply_values<Tile, Format>(values, slots + slot * Tile::kBytes, weights);
        refill(1);
    }
    warp_copies_wait<0>();
    leave_result<Format::kPacked>(ring.result, values[0], softmax, item.rows);
}

/* The warps that share an item. It is cheap to make anew, which frees its registers in between. */
class Team {
  public:
    /* The block's last kWarps warps work on the stream queue. */
    DEVICE Team(const run_params &params, const Queues &queues, Shared &shared)
        : params_(params), shared_(shared), queue_(queues.stream),
          warp_(warp_index() - (Traits::kThreads / kWarp - kWarps)), size_(1 << queue_.team_shift),
          member_(warp_ & (size_ - 1)) {}

    /* start and next take a ticket, and say whether it is for work. start may come before
     * wait_for_prior_kernel. */
    DEVICE bool start(int rank) const {
        if (rank < 0 || !take((rank * kWarps + warp_) >> queue_.team_shift))
            return false;
        if constexpr (kMayStartEarly)
            prefetch_keys(params_, shared_.jobs[warp_].item);
        return true;
    }

    /* For a team that has worked on its job, this first stores the item. */
    DEVICE bool next(bool worked) const {
        const int ticket = claim();
        const work_item &item = shared_.jobs[warp_].item;
        for (int i = member_ * kWarp + lane_index(); worked && i < item.rows * kFours;
             i += size_ * kWarp)
            store_sum(item, i / kFours, i % kFours * 4);
        sync();
        if (Traits::kFoldsParts && worked && item.parts > 1 && queue_.folds)
            fold_if_last(item);
        return take(ticket);
    }

    DEVICE void work() const {
        shared_.jobs[warp_].open(params_);
        attend(params_, shared_.jobs[warp_], shared_.rings[warp_]);
    }

  private:
    static constexpr int kFours = Traits::kDim / 4;

    DEVICE bool take(int ticket) const {
        if (ticket >= queue_.tickets)
            return false;
        shared_.jobs[warp_].find(params_, QUEUE_STREAM, queue_.entries, ticket, member_, size_);
        return true;
    }

    DEVICE Result &result(int member) const {
        return shared_.rings[warp_ - member_ + member].result;
    }

    DEVICE void sync() const {
        barrier_sync(kFirstTeamBarrier + (warp_ >> queue_.team_shift), size_ * kWarp);
    }

    /* The first warp claims for all. Past the barrier, their results are there too. */
    DEVICE int claim() const {
        if (member_ == 0 && lane_index() == 0)
            result(0).next_ticket = claim_ticket(params_, QUEUE_STREAM, queue_.tickets,
                                                 queue_.workers * kWarps >> queue_.team_shift);
        sync();
        return uniform(result(0).next_ticket);
    }

    /* Adds up four channels of the members' results, in the order of their keys. */
    DEVICE void store_sum(const work_item &item, int row, int channel) const {
        softmax_state states[kWarps];
        softmax_state total = {-INFINITY, 0.0F};
#pragma unroll
        for (int member = 0; member < kWarps; member++) {
            states[member] = result(member & (size_ - 1)).states[row];
            total.max = fmaxf(total.max, states[member].max);
        }
        float4 sums = {};
#pragma unroll
        for (int member = 0; member < kWarps; member++) {
            if (member < size_) {
                const float shift = state_shift(states[member], total.max);
                const float4 part =
                    *reinterpret_cast<float4 *>(&result(member).values[row][channel]);
                total.sum += states[member].sum * shift;
                sums = {sums.x + part.x * shift, sums.y + part.y * shift, sums.z + part.z * shift,
                        sums.w + part.w * shift};
            }
        }
        const row_target target = finish_row(
            &params_, &item, work_row_of(&params_.shape, &item, row), total, channel == 0);
        if (channel < params_.cache.v.dim)
            store_four(target, channel, sums);
    }

    /* The last team to finish a part adds all the parts up, in their order. */
    DEVICE void fold_if_last(const work_item &item) const {
        const int q_heads = params_.shape.kv_heads * params_.shape.group;
        if (member_ == 0 && lane_index() == 0) {
            uint32_t *arrivals =
                params_.list.arrivals + item.first_partial - item.part * q_heads + item.head;
            uint32_t earlier; /* the count wraps to 0 for the next run */
            asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                         : "=r"(earlier)
                         : "l"(arrivals), "r"(item.parts - 1)
                         : "memory");
            result(0).came_last = earlier == item.parts - 1;
        }
        sync();
        const int fours = result(0).came_last ? item.rows * kFours : 0;
        for (int i = member_ * kWarp + lane_index(); i < fours; i += size_ * kWarp) {
            const work_row row = work_row_of(&params_.shape, &item, i / kFours);
            const int channel = i % kFours * 4;
            const work_merge merge = {row_token(&item, row),
                                      row_partial(&params_.shape, &item, {row.query, 0}) -
                                          item.part * q_heads,
                                      item.parts};
            Part<4> total;
            total.add_scratch<FOLD_PARTS>(params_, merge, row.head, channel, 0, FOLD_PARTS);
            const row_target target =
                finish_final(&params_, merge.token, row.head, total.state, channel == 0);
            const float *at = total.values.at;
            if (channel < params_.cache.v.dim)
                store_four(target, channel, {at[0], at[1], at[2], at[3]});
        }
        sync();
    }

    const run_params &params_;
    Shared &shared_;
    const work_queue queue_;
    const int warp_;
    const int size_;
    const int member_;
};

DEVICE bool start(const run_params &params, const Queues &queues, Shared &shared) {
    return Team(params, queues, shared).start(queues.stream_rank);
}

/* Works until the queue is empty. `started` is what `start` gave, or false for a latecomer. */
DEVICE void run(const run_params &params, const Queues &queues, Shared &shared, bool started) {
    if (!started && !Team(params, queues, shared).next(false))
        return;
    do
        Team(params, queues, shared).work();
    while (Team(params, queues, shared).next(true));
}

} // namespace stream
