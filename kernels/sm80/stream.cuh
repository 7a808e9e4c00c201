/* The stream queue, on every architecture: decode, and appends of a few rows.
 *
 * Each warp is a pipeline of its own. It holds an item's queries in registers and streams blocks of
 * 16 or 32 keys and values through a private ring in shared memory, so nothing but the end of an
 * item synchronises warps, and while one warp waits for its next item the others keep memory busy.
 * A team of 1 to 8 warps divides an item's keys, and adds its results up through the same rings. */
#pragma once

#include <initializer_list>
#include <type_traits>

#include "common/epilogue.cuh"
#include "common/fold.cuh"
#include "common/job.cuh"
#include "common/rows.cuh"
#include "sm80/loader.cuh"
#include "sm80/mma.cuh"

namespace stream {

constexpr int kWarps = Traits::kStreamWarps;
constexpr int kFirstTeamBarrier = 8;
constexpr int kSteps = Traits::kDim / 16;

/* Deeper rings only lengthen the queues in memory, which then serves SMs less fairly and starves
 * tiles. The spare bytes are for scales and parked queries. */
constexpr int kTileBytes = Traits::kSharedBytes / kWarps > 16384 ? 16384 : 12288;
constexpr int kRingBytes = kTileBytes + (Traits::kDim == 256 ? 4096 : 2048);
constexpr int kMostSlots = 8;

/* A ring's layout for keys and values that the products read as `Format`. */
template <class Format>
struct Pipeline {
    static constexpr int kKeys = Format::kPacked > 1 ? Traits::kStreamKeys : 16;
    using Tile = SharedTile<kKeys, Traits::kQRowBytes / Format::kPacked>;
    using KvLoader = std::conditional_t<Traits::kKvDtype == Traits::kQDtype,
                                        RunLoader<Tile, kKeys, kKeys, Reuse::kNever>,
                                        CodeLoader<Tile, kKeys, kKeys, Format>>;

    /* A slot holds one block of keys or of values. */
    static constexpr int kSlotBytes = KvLoader::kSlotBytes;
    static constexpr int kSlots =
        kTileBytes / Tile::kBytes < kMostSlots ? kTileBytes / Tile::kBytes : kMostSlots;
    /* At dim 256 up to half of the query operands wait behind the slots, for want of registers. */
    static constexpr int kParkedSteps =
        Traits::kDim == 256 ? (kRingBytes - kSlots * kSlotBytes) / (kWarp * sizeof(uint4)) : 0;

    static_assert(kSlots >= 2, "the ring must hold a block's keys and values");
    static_assert(kSlots * kSlotBytes <= kRingBytes, "the spare bytes must hold the scales");
};

/* What a warp leaves in its ring for its team. The pitch spreads the rows over the banks. */
struct alignas(16) Result {
    float values[Traits::kStreamRows][Traits::kDim + 8];
    softmax_state states[Traits::kStreamRows];
    int next_ticket;
    bool came_last; /* of the teams that share a split item */
};

union alignas(128) Ring {
    char bytes[kRingBytes];
    Result result;
};

struct Shared {
    Ring rings[kWarps];
    Job jobs[kWarps];
};

static_assert(Traits::kStreamRows == 16, "an item has the rows of one MMA");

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

using QueryTile = SharedTile<Traits::kStreamRows, Traits::kQRowBytes>;

/* A converting kernel has them in a tile at `ring`. Others read the caller's. */
template <int kPacked>
DEVICE void load_queries(uint32_t (&q)[kSteps][4], const run_params &params, const work_item &item,
                         uint32_t ring) {
    using Run = QueryRun<kPacked>;
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const char *row = query_address(params, item, lane_row(half));
        const int dim = row ? params.cache.k.dim : 0;
#pragma unroll
        for (int chunk = 0; chunk < Traits::kDim / 8 / kPacked; chunk++) {
            const int at = (4 * chunk + lane_index() % 4) * sizeof(Run);
            Run run = {};
            if constexpr (Traits::kConverts)
                run = shared_at<Run>(ring + QueryTile::byte_offset(lane_row(half), at));
            else if (8 * kPacked * chunk < dim)
                run = *reinterpret_cast<const Run *>(row + at);
#pragma unroll
            for (int i = chunk * kPacked; i < (chunk + 1) * kPacked; i++)
                q[i / 2][half + i % 2 * 2] = run.pair(i % kPacked);
        }
    }
    if constexpr (Traits::kConverts)
        __syncwarp();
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
template <class Format>
DEVICE void attend(const run_params &params, const Job &job, Ring &ring) {
    using Pipe = Pipeline<Format>;
    using Tile = typename Pipe::Tile;
    using Fold = ScaleFold<Format>;
    constexpr int kKeys = Pipe::kKeys;
    constexpr int kSlots = Pipe::kSlots;
    const work_item &item = job.item;
    const uint32_t slots = shared_address(ring.bytes);
    uint4 *parked =
        reinterpret_cast<uint4 *>(ring.bytes + kSlots * Pipe::kSlotBytes) + lane_index();
    const int first_key = item.keys.begin & -kKeys;
    typename Pipe::KvLoader loader(params, job, first_key, 0);
    uint32_t q[kSteps][4];
    load_queries<Format::kPacked>(q, params, item, slots);
#pragma unroll 1
    for (int slot = 0; slot < kSlots; slot++) {
        /* A short item would spend longer on filling a deep ring with zeros than on its keys. */
        if (Format::kPacked > 1 && first_key + slot / 2 * kKeys >= item.keys.end)
            copies_commit();
        else
            loader.load(slot, slots + slot * Pipe::kSlotBytes);
    }
    Fold fold(q);
#pragma unroll
    for (int step = 0; step < Pipe::kParkedSteps; step++)
        parked[step * kWarp] = {q[step][0], q[step][1], q[step][2], q[step][3]};
    const auto query = [&](uint32_t (&operand)[4], int, int step) {
        const uint4 from = step < Pipe::kParkedSteps
                               ? parked[step * kWarp]
                               : uint4{q[step][0], q[step][1], q[step][2], q[step][3]};
        memcpy(operand, &from, sizeof operand);
    };

    /* Waits for load `index` and uses it, and then starts a later one in its slot. */
    int slot = 0;
    const auto with_slot = [&](int index, int key, auto use) {
        const uint32_t tile = slots + slot * Pipe::kSlotBytes;
        copies_wait<kSlots - 1>();
        loader.finish(index, tile, key);
        __syncwarp();
        use(tile);
        __syncwarp();
        loader.load(index + kSlots, tile);
        slot = slot + 1 < kSlots ? slot + 1 : 0;
    };

    Softmax softmax;
    float values[1][Traits::kDim / 2] = {};
#pragma unroll 1
    for (int key = first_key; key < item.keys.end; key += kKeys) {
        float scores[1][kKeys / 2];
        with_slot(0, key, [&](uint32_t tile) {
            multiply_keys<Tile, Format>(scores, tile, query);
            if (Fold::applies(params.cache.k_slots))
                fold.into_scores(scores[0], tile + Tile::kBytes);
        });
        const float scale = job.prepare(scores, params, 0, key);
        const Rescale rescale = softmax.step(scores[0], scale);
        rescale.apply(values[0]);
        with_slot(1, key, [&](uint32_t tile) {
            if (Fold::applies(params.cache.v_slots))
                fold.into_weights(scores[0], values[0], rescale, tile + Tile::kBytes);
            uint32_t weights[1][kKeys / 16][4];
            pack_weights(weights[0], scores[0]);
            multiply_values<Tile, Format>(values, tile, weights);
        });
    }
    warp_copies_wait<0>();
    loader.close();
    if (Fold::applies(params.cache.v_slots))
        fold.finish(values[0]);
    leave_result<Format::kPacked>(ring.result, values[0], softmax, item.rows);
}

/* Whether keys and values are codes of one format that the products can take as they lie. */
DEVICE bool has_bare_codes(const run_params &params) {
    const cache_view &cache = params.cache;
    const uint32_t bits = pool_address_bits(&cache.k) | pool_address_bits(&cache.v) |
                          cache.k.row_bytes | cache.v.row_bytes;
    return cache.k.dtype == cache.v.dtype && cache.k.dtype != Traits::kQDtype &&
           bits % kChunkBytes == 0 && !cache.k_tail.dim && !params.rope.pairs;
}

/* A converting kernel holds a pass for each format, and one that converts for all else. */
template <attn_dtype kKvDtype>
DEVICE void attend_job(const run_params &params, const Job &job, Ring &ring) {
    if constexpr (kKvDtype != ATTN_DTYPE_DEFAULT) {
        attend<Codes<kKvDtype>>(params, job, ring);
    } else {
        const QueryConverter<QueryTile> queries(params, job.item, shared_address(ring.bytes), 0);
        queries.copy();
        copies_commit();
        copies_wait<0>();
        queries.convert();
        if (has_bare_codes(params))
            with_codes(params.cache.k.dtype,
                       [&](auto format) { attend<decltype(format)>(params, job, ring); });
        else
            attend<Codes<>>(params, job, ring);
    }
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
        attend_job<Traits::kKvDtype>(params_, shared_.jobs[warp_], shared_.rings[warp_]);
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
        if (member_ == 0 && lane_index() == 0)
            result(0).came_last = part_came_last(params_, item);
        sync();
        const int fours = result(0).came_last ? item.rows * kFours : 0;
        for (int i = member_ * kWarp + lane_index(); i < fours; i += size_ * kWarp)
            fold_channels<4, FOLD_PARTS>(params_, item, i / kFours, i % kFours * 4);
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
