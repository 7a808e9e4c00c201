/* Attention at head dims above 256 on mma.sync, within 64 KiB of shared memory.
 *
 * Neither Q nor the output of 16 such rows fits a warp's registers, so a team of four warps divides
 * the channels. Each member computes QK over its channels, which is its share of the scores. The
 * members add the shares up through shared memory, and all run the same softmax. Each then does PV
 * for its own channels of V. A thread block has two teams, and four more warps that load K and V
 * into a ring. */
#include "common/epilogue.cuh"
#include "common/mma_products.cuh"
#include "mla/claims.cuh"
#include "mla/groups.cuh"
#include "ptx/opaque.cuh"

using namespace mla;

/* What the slots hold. The loaders dequantise a grouped cache. */
using Format = Codes<kGrouped ? kOperandType : Traits::kKvDtype>;

constexpr int kKeys = Traits::kTileKeys;
constexpr int kTeamWarps = 4;
constexpr int kTeams = Traits::kTileRows / 16;
constexpr int kLoaderThreads = 128;
constexpr int kHandoverBarrier = 1;
constexpr int kFirstTeamBarrier = 2;
constexpr int kCodeBytes = 2 / Format::kPacked;

/* The 16-byte chunks of a key that one member reads. QK takes two chunks at a time, so 8-bit keys
 * are padded with zeros. */
constexpr int kKeyChunks = (kKeyDim * kCodeBytes / kTeamWarps + 31) / 32 * 2;
constexpr int kValueChunks = kValueDim * kCodeBytes / kTeamWarps / kChunkBytes;
constexpr int kRowChunks = kTeamWarps * kKeyChunks;
constexpr int kSteps = kKeyChunks / kCodeBytes; /* MMA steps of 16 channels in a member's QK */

/* kCount chunks of each row of a slot, with the interface of a SharedTile. One chunk of padding
 * after each row frees ldmatrix of bank conflicts wherever the slice begins, which SharedTile's
 * swizzle would not. */
template <int kCount>
struct Slice {
    static constexpr int kChunks = kCount;
    static constexpr int kPitch = (kRowChunks + 1) * kChunkBytes;

    static DEVICE uint32_t offset(int row, int chunk) {
        return row * kPitch + chunk * kChunkBytes;
    }

    static DEVICE uint32_t moved(uint32_t place, int rows, int chunks) {
        return place + offset(rows, chunks);
    }
};

using Slot = Slice<kRowChunks>;

struct Exchange {
    float4 shares[kTeams][kTeamWarps][kKeys / 8][kWarp];
    StretchedJob job;
    Queues queues;
    bool has_job;
};

constexpr int kSlotBytes = kKeys * Slot::kPitch;
constexpr int kSlots = (Traits::kSharedBytes - sizeof(Exchange)) / kSlotBytes;

struct Shared : Exchange {
    alignas(kChunkBytes) char slots[kSlots][kSlotBytes];
};

static_assert(sizeof(Shared) <= Traits::kSharedBytes && kSlots >= 2, "too little shared memory");
static_assert(Traits::kThreads == kTeams * kTeamWarps * kWarp + kLoaderThreads, "see above");

/* The barrier at which the loaders give the teams a full slot, and take back the one before. */
static DEVICE void hand_over() {
    barrier_sync(kHandoverBarrier, Traits::kThreads);
}

static DEVICE int next_slot(int slot) {
    return slot + 1 < kSlots ? slot + 1 : 0;
}

static DEVICE int first_key_of(const Job &job) {
    return job.item.keys.begin & -kKeys;
}

/* A loader thread's part in a job. It loads each block of K, followed by the block of V unless V
 * lies within K. Eight threads share a row. Every turn commits one cp.async group, even past the
 * last key, so that a wait for a fixed number of groups always means the same load. */
class Loader {
  public:
    DEVICE Loader(const run_params &params, Shared &shared)
        : params_(params), job_(shared.job), slots_(shared_address(shared.slots)),
          separate_values_(!values_in_keys(params.cache)), first_key_(first_key_of(shared.job)) {
        find_places();
    }

    DEVICE void run() {
        const int loads = ceil_div(job_.item.keys.end - first_key_, kKeys) << separate_values_;
#pragma unroll 1
        for (int index = 0, slot = 0; index < loads + kSlots - 1; index++, slot = next_slot(slot)) {
            if (index >= kSlots - 1) {
                copies_wait<kSlots - 2>();
                if constexpr (kGrouped)
                    dequantise(next_slot(slot));
                hand_over();
            }
            if (index < loads)
                load(slot, !separate_values_ || index % 2 == 0);
            copies_commit();
        }
    }

  private:
    static constexpr int kRowsAtOnce = kLoaderThreads / kRowLanes;
    static constexpr int kOwnRows = kKeys / kRowsAtOnce;

    static DEVICE int row_number(int own) {
        return own * kRowsAtOnce + threadIdx.x % kLoaderThreads / kRowLanes;
    }

    DEVICE void find_places() {
#pragma unroll
        for (int own = 0; own < kOwnRows; own++)
            places_[own] = key_place(params_, job_.item, job_.inputs.source, job_.item.keys,
                                     first_key_ + row_number(own));
    }

    /* A thread's addresses in its row of a slot, as groups.cuh wants them. */
    struct Place {
        uint32_t row;

        DEVICE uint32_t operator()(int line,
                                   int byte = threadIdx.x % kRowLanes * kChunkBytes) const {
            return row + line * kLineBytes + byte;
        }
    };

    DEVICE Place place_in(int slot, int own) const {
        return {opaque(slots_ + slot * kSlotBytes +
                       Slot::offset(row_number(own), 0))}; /* see copy_chunk */
    }

    DEVICE void dequantise(int slot) const {
        __syncwarp();
#pragma unroll 1
        for (int own = 0; own < kOwnRows; own++)
            dequantise_groups(params_.cache, threadIdx.x % kRowLanes, place_in(slot, own));
    }

    DEVICE void load(int slot, bool keys) {
        const int lane = threadIdx.x % kRowLanes;
#pragma unroll
        for (int own = 0; own < kOwnRows; own++) {
            const Place place = place_in(slot, own);
            const Row row = keys ? key_row(params_, job_.item, places_[own])
                                 : value_row(params_, job_.item, places_[own]);
            if constexpr (kGrouped) {
                copy_codes_and_tail(row, lane, place, policy_);
                copy_scales(params_.cache, places_[own], job_.item.head, row.front, lane, kRowLanes,
                            place);
            } else {
#pragma unroll
                for (int line = 0; line < kRowChunks / kRowLanes; line++)
                    row.copy(place(line), line * kLineBytes + lane * kChunkBytes, policy_);
            }
        }
        if (!keys || !separate_values_) {
            first_key_ += kKeys;
            prefetch_selection(params_, job_, first_key_ + 4 * kKeys);
            find_places();
        }
    }

    const run_params &params_;
    const Job &job_;
    /* Other queries select the same keys. */
    const L2Policy policy_ = pages_are_selected(&params_.shape) ? evict_normal() : evict_first();
    const uint32_t slots_;
    const bool separate_values_;
    int first_key_;             /* the first key of the next load */
    kv_place places_[kOwnRows]; /* the pages and slots of this thread's rows in that load */
};

/* The lane's two registers of a row's operand for one MMA step. An 8-bit cache leaves the step's
 * channels permuted: see codes.cuh. */
template <bool kFp8>
static DEVICE uint2 read_query(const run_params &params, const Row &row, int step) {
    constexpr int kSize = kFp8 ? 1 : 2;
    const int at = kSize * (16 * step + Format::kPacked * lane_column());
    if constexpr (kFp8 && Format::kPacked == 2) {
        const uint32_t codes = row.read<uint32_t>(at);
        return {dequantised_queries(params, codes, 0, 2), dequantised_queries(params, codes, 1, 3)};
    } else if constexpr (kFp8) {
        return {dequantised_queries(params, row.read<uint16_t>(at), 0, 1),
                dequantised_queries(params, row.read<uint16_t>(at + 8), 0, 1)};
    } else if constexpr (Format::kPacked == 2) {
        const auto run = row.read<QueryChannels<2>>(at);
        return {run.pair(0), run.pair(1)};
    } else {
        return {row.read<uint32_t>(at), row.read<uint32_t>(at + 16)};
    }
}

template <bool kFp8>
static DEVICE void load_queries(uint32_t (&q)[kSteps][4], const run_params &params,
                                const work_item &item, int first_row, int member) {
#pragma unroll
    for (int half = 0; half < 2; half++) {
        const Row row = query_row(params, item, first_row + lane_row(half));
#pragma unroll
        for (int step = 0; step < kSteps; step++) {
            const uint2 pairs = read_query<kFp8>(params, row, member * kSteps + step);
            q[step][half] = pairs.x;
            q[step][half + 2] = pairs.y;
        }
    }
}

using Shares = float4[kTeamWarps][kKeys / 8][kWarp];

static DEVICE void store_share(Shares &shares, int member, const float (&scores)[kKeys / 2]) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 4)
        shares[member][i / 4][lane_index()] = {scores[i], scores[i + 1], scores[i + 2],
                                               scores[i + 3]};
}

/* Every member adds the shares in the same order, so that their scores agree to the bit. */
static DEVICE void add_shares(float (&scores)[kKeys / 2], const Shares &shares) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 4) {
        float4 sum = shares[0][i / 4][lane_index()];
#pragma unroll
        for (int member = 1; member < kTeamWarps; member++) {
            const float4 share = shares[member][i / 4][lane_index()];
            sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
        }
        memcpy(&scores[i], &sum, sizeof sum);
    }
}

/* The main loop of one member of a team. A team with no rows only takes part in the handovers. */
static DEVICE void mainloop(const run_params &params, Shared &shared, Carry &carry, int team,
                            int member) {
    const work_item &item = shared.job.item;
    const int first_row = 16 * team;
    const bool has_rows = uniform(first_row < item.rows);
    const bool separate_values = uniform(!values_in_keys(params.cache));
    const int end_key = item.keys.end;
    uint32_t q[kSteps][4];
    if (queries_are_fp8(params))
        load_queries<true>(q, params, item, first_row, member);
    else
        load_queries<false>(q, params, item, first_row, member);

    int at = kSlots - 1;
    const auto take_slot = [&] {
        hand_over();
        at = next_slot(at);
        return shared_address(shared.slots[at]);
    };
    Softmax softmax;
    float out[1][kValueDim / kTeamWarps / 2] = {};
#pragma unroll 1
    for (int key = first_key_of(shared.job); key < end_key; key += kKeys) {
        uint32_t slot = take_slot();
        float scores[1][kKeys / 2];
        if (has_rows) {
            mma_qk<Slice<kKeyChunks>, Format>(scores, slot + member * kKeyChunks * kChunkBytes,
                                              [&](uint32_t (&operand)[4], int, int step) {
                                                  memcpy(operand, q[step], sizeof operand);
                                              });
            store_share(shared.shares[team], member, scores[0]);
        }
        if (separate_values)
            slot = take_slot();
        else if (has_rows)
            barrier_sync(kFirstTeamBarrier + team, kTeamWarps * kWarp);
        if (has_rows) {
            add_shares(scores[0], shared.shares[team]);
            const float scale = ScorePolicy(params, shared.job, first_row).apply(scores, key);
            softmax.step(scores[0], scale).apply(out[0]);
            uint32_t probs[1][kKeys / 16][4];
            pack_probs(probs[0], scores[0]);
            mma_pv<Slice<kValueChunks>, Format>(out, slot + member * kValueChunks * kChunkBytes,
                                                probs);
        }
    }
    shared.job.merge_stretches(carry, out[0], softmax);
    if (has_rows)
        store_rows<Format>(
            out[0], params, item, first_row, [&](int half) { return softmax.row_state(half); },
            member * kValueDim / kTeamWarps);
}

extern "C" __global__ void __launch_bounds__(Traits::kThreads, 1)
    VARIANT_KERNEL(const __grid_constant__ run_params params) {
    extern __shared__ __align__(1024) Shared shared[];
    const int warp = warp_index();
    release_next_kernel();
    if (threadIdx.x == 0)
        shared->queues.load(params);
    Claims claims(shared->queues);
    Carry carry;
    for (bool first = true;; first = false) {
        __syncthreads();
        if (warp == kTeams * kTeamWarps && (first || !shared->job.next_stretch())) {
            __syncwarp(); /* every lane has read the last job */
            if (first)
                claims.recall(FirstItem(params, 0), shared->job);
            const bool found = claims.next(params, shared->job);
            wait_for_prior_kernel();
            if (found)
                shared->job.open(params);
            if (lane_index() == 0)
                shared->has_job = found;
        }
        wait_for_prior_kernel();
        __syncthreads();
        if (!shared->has_job)
            return;
        if (warp < kTeams * kTeamWarps)
            mainloop(params, *shared, carry, warp / kTeamWarps, warp % kTeamWarps);
        else
            Loader(params, *shared).run();
    }
}
