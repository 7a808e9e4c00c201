/* Selects pages in two launches. The first streams the bounds: a few lanes score a few pages for
 * one KV head. The second has a block for each token and KV head, which finds the lowest score that
 * is kept, a digit at a time, and lists the pages that reach it. */
#include "ops/chunk.cuh"
#include "ops/select_pages.h"

/* ---- Scores ---- */

/* The same channels of the bounds of SCORE_PAGES pages. */
template <class Chunk>
struct page_bounds {
    Chunk low[SCORE_PAGES], high[SCORE_PAGES];

    /* A page of -1 is left out. */
    DEVICE void load(const key_bounds &bounds, const int32_t (&pages)[SCORE_PAGES], int32_t head,
                     int32_t channel) {
#pragma unroll
        for (int p = 0; p < SCORE_PAGES; p++) {
            if (pages[p] >= 0) {
                low[p].load(token_at(&bounds.min, pages[p], head), bounds.min.dtype, channel);
                high[p].load(token_at(&bounds.max, pages[p], head), bounds.min.dtype, channel);
            }
        }
    }

    DEVICE void add_scores(const Chunk &q, float (&sums)[SCORE_PAGES]) const {
#pragma unroll
        for (int p = 0; p < SCORE_PAGES; p++)
#pragma unroll
            for (int i = 0; i < Chunk::kChannels; i++)
                sums[p] += channel_score(q[i], low[p][i], high[p][i]);
    }
};

/* The whole warp calls it, and all lanes of a group get the same scores. */
template <class Chunk>
DEVICE void score_group(const select_params &params, const int32_t (&pages)[SCORE_PAGES],
                        int32_t token, int32_t head, int32_t lane, float (&best)[SCORE_PAGES]) {
    const int32_t first = lane * Chunk::kChannels;
    const int32_t step = params.lanes.length * Chunk::kChannels;
    page_bounds<Chunk> bounds = {};
#pragma unroll 1
    for (int32_t member = 0; member < params.group; member++) {
        const char *q_row = token_at(&params.q, token, head * params.group + member);
        float sums[SCORE_PAGES] = {};
#pragma unroll 1
        for (int32_t channel = first; channel < params.dim; channel += step) {
            Chunk q;
            q.load(q_row, params.q.dtype, channel);
            if (member == 0 || step < params.dim) /* a lane's only chunk serves every member */
                bounds.load(params.bounds, pages, head, channel);
            bounds.add_scores(q, sums);
        }
#pragma unroll
        for (int p = 0; p < SCORE_PAGES; p++)
            best[p] = fmaxf(member ? best[p] : -INFINITY, group_sum(sums[p], params.lanes.length));
    }
}

template <class Chunk>
DEVICE void score_pages(const select_params &params) {
    const coordinates block = coordinates_of(blockIdx.x, params.token_blocks);
    const coordinates thread = coordinates_of(threadIdx.x, params.lanes);
    const int32_t first_group = block.inner * divide(OPERATOR_THREADS, params.lanes.by);
    const coordinates group = coordinates_of(first_group + thread.outer, params.kv_heads);
    const int32_t token = block.outer;
    const int32_t head = group.inner;
    const int32_t first_column = group.outer * SCORE_PAGES;
    wait_for_prior_kernel();
    release_next_kernel();

    const page_list list = page_list_of(&params, token);
    if (divide(first_group, params.kv_heads.by) * SCORE_PAGES >= list.count)
        return;
    int32_t pages[SCORE_PAGES];
#pragma unroll
    for (int p = 0; p < SCORE_PAGES; p++)
        pages[p] = listed_page(&params, &list, min(first_column + p, list.count - 1));
#pragma unroll
    for (int p = 0; p < SCORE_PAGES; p++)
        if (!kv_page_is_valid(&params.cache, pages[p], list.request, params.fault))
            pages[p] = -1;
    float best[SCORE_PAGES];
    score_group<Chunk>(params, pages, token, head, thread.inner, best);
#pragma unroll
    for (int p = 0; p < SCORE_PAGES; p++)
        if (thread.inner == 0 && first_column + p < list.count)
            *(float *)column_at(&params.scores, token, head, first_column + p) =
                pages[p] < 0 ? -INFINITY : best[p];
}

TYPED_KERNELS(OPERATOR_KERNEL, attn_select_pages_score, select_params, score_pages)

/* ---- The best of them ---- */

constexpr int kRun = 4; /* neighbouring columns that a thread has in each round */
constexpr int kRound = kRun * PICK_THREADS;
constexpr int kDigitBits = 8;
constexpr int kDigits = 32 / kDigitBits;
constexpr int kBins = 1 << kDigitBits;
constexpr int kLaneBins = kBins / kWarp;

/* The ranks of one row's scores. The first round's stay in registers. */
struct ranked_row {
    const column_view &scores;
    int32_t token, head;
    int32_t candidates; /* every page but the newest */
    float held[kRun];

    DEVICE void load(int32_t first, float (&values)[kRun]) const {
#pragma unroll
        for (int i = 0; i < kRun; i++)
            values[i] =
                *(const float *)column_at(&scores, token, head, min(first + i, scores.columns - 1));
    }

    /* The whole block visits each round's columns, with a rank of 0 past the candidates. */
    template <class Visit>
    DEVICE void each_round(Visit visit) const {
#pragma unroll 1
        for (int32_t start = 0; start < candidates; start += kRound) {
            const int32_t first = start + threadIdx.x * kRun;
            float values[kRun] = {held[0], held[1], held[2], held[3]};
            if (start > 0)
                load(first, values);
            uint32_t ranks[kRun];
#pragma unroll
            for (int i = 0; i < kRun; i++)
                ranks[i] = first + i < candidates ? score_rank(values[i]) : 0;
            visit(first, ranks);
        }
    }
};

/* Of the ranks whose bits in `mask` are `prefix`, `ties` are kept, as are all above them. */
struct threshold {
    uint32_t prefix;
    uint32_t mask;
    int32_t ties;
};

/* Adds the digit of the bin in which the wanted ranks run out. Returns whether that whole bin is
 * kept. Every warp works it out for itself, which saves a barrier. */
DEVICE bool narrow(threshold &cut, const int32_t (&bins)[kBins], int shift) {
    const int first = kBins - kLaneBins * (lane_index() + 1);
    int32_t counts[kLaneBins];
    int32_t total = 0;
#pragma unroll
    for (int i = 0; i < kLaneBins; i++)
        total += counts[i] = bins[first + i];
    const int32_t through = lanes_scan(total);
    int32_t wanted = cut.ties - (through - total);
    int digit = kLaneBins - 1;
    int32_t count = counts[digit];
#pragma unroll
    for (int i = kLaneBins - 2; i >= 0; i--) {
        if (wanted > count) {
            wanted -= count;
            count = counts[i];
            digit = i;
        }
    }
    const int owner = __ffs(__ballot_sync(kAllLanes, through >= cut.ties)) - 1;
    cut.prefix |= (uint32_t)__shfl_sync(kAllLanes, first + digit, owner) << shift;
    cut.mask |= (kBins - 1U) << shift;
    cut.ties = __shfl_sync(kAllLanes, wanted, owner);
    return cut.ties == __shfl_sync(kAllLanes, count, owner);
}

/* `bins` start as zeros. */
DEVICE threshold find_threshold(const ranked_row &row, int32_t kept,
                                int32_t (&bins)[kDigits][kBins]) {
    threshold cut = {0, 0, kept};
    bool found = kept == 0 || kept == row.candidates;
#pragma unroll 1
    for (int digit = kDigits - 1; digit >= 0 && !found; digit--) {
        const int shift = digit * kDigitBits;
        row.each_round([&](int32_t, const uint32_t (&ranks)[kRun]) {
#pragma unroll
            for (int i = 0; i < kRun; i++)
                if (ranks[i] && (ranks[i] & cut.mask) == cut.prefix)
                    atomicAdd(&bins[digit][ranks[i] >> shift & (kBins - 1)], 1);
        });
        __syncthreads();
        found = narrow(cut, bins[digit], shift);
    }
    return cut;
}

DEVICE void list_kept(const ranked_row &row, threshold cut, const column_view &pages) {
    constexpr int32_t kTie =
        1 << 16; /* a round's counts of ties and of higher ranks share a word */
    int32_t higher = 0;
    int32_t ties = 0;
    row.each_round([&](int32_t first, const uint32_t (&ranks)[kRun]) {
        int32_t marks[kRun];
        int32_t own = 0;
#pragma unroll
        for (int i = 0; i < kRun; i++) {
            const uint32_t known = ranks[i] & cut.mask;
            own += marks[i] = ranks[i] && known == cut.prefix ? kTie : known > cut.prefix;
        }
        int32_t total = 0;
        int32_t earlier = running_sum<PICK_THREADS>(own, total) - own;
#pragma unroll
        for (int i = 0; i < kRun; earlier += marks[i++]) {
            const int32_t earlier_ties = ties + earlier / kTie;
            const int32_t place = higher + earlier % kTie + min(earlier_ties, cut.ties);
            if (marks[i] == 1 || (marks[i] == kTie && earlier_ties < cut.ties))
                *(int32_t *)column_at(&pages, row.token, row.head, place) = first + i;
        }
        higher += total % kTie;
        ties += total / kTie;
    });
}

extern "C" __global__
__launch_bounds__(PICK_THREADS,
                  2) void attn_select_pages_pick(const __grid_constant__ select_params params) {
    __shared__ alignas(VECTOR_BYTES) int32_t bins[kDigits][kBins];
    for (int i = threadIdx.x; i < kDigits * kBins; i += PICK_THREADS)
        bins[i / kBins][i % kBins] = 0;
    __syncthreads();
    const coordinates at = coordinates_of(blockIdx.x, params.kv_heads);
    ranked_row row = {params.scores, at.outer, at.inner};
    wait_for_prior_kernel();
    release_next_kernel();

    /* The scores do not wait for the count that says how many of them mean anything. */
    if (params.scores.columns)
        row.load(threadIdx.x * kRun, row.held);
    const int32_t count = page_list_of(&params, row.token).count;
    row.candidates = max(count - 1, 0);
    const int32_t kept = min(row.candidates, params.pages.columns - 1);
    list_kept(row, find_threshold(row, kept, bins), params.pages);
#pragma unroll 1
    for (int64_t place = kept + threadIdx.x; place < params.pages.columns; place += PICK_THREADS)
        *(int32_t *)column_at(&params.pages, row.token, row.head, (int32_t)place) =
            place == kept ? count - 1 : -1;
}
