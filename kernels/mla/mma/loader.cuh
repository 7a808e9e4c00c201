/* A PV thread's part in loading the ring of kernel.cu. The teams take the loads in turn, so each
 * has one under way, and eight of its threads share a row. A slot ends up with 16-bit values: the
 * thread that copied fp8 codes dequantises them in place. */
#pragma once

#include "mla/mma/converter.cuh"
#include "mla/mma/rotator.cuh"
#include "ptx/opaque.cuh"

namespace mla {

class Loader {
  public:
    DEVICE Loader(const run_params &params, Shared &shared, const Loads &loads, int team)
        : params_(params), shared_(shared), loads_(loads), team_(team) {
        look_up(team);
        prepare(team);
    }

    DEVICE bool owns(int load) const {
        return uint32_t(load) % kTeams == team_ && uint32_t(load) < loads_.count;
    }

    DEVICE void start(int load) {
        const Place to = place_in(load);
        if constexpr (Traits::kConverts)
            copy_any(load, to);
        else if (load < loads_.of_queries)
            copy_queries(query_row(params_, item(), 16 * load + own_row()), to);
        else
            copy_keys(row_, to);
        copies_commit();
        prepare(load + kTeams);
    }

    DEVICE void finish(int load) {
        copies_wait<0>();
        const Place place = place_in(load);
        if constexpr (Traits::kConverts) {
            convert_any(load, place);
        } else if (load < loads_.of_queries) {
            if (queries_are_fp8(params_))
                dequantise_queries(place);
        } else if constexpr (kGrouped) {
            __syncwarp();
            dequantise_groups(params_.cache, own_lane(), place);
        } else {
            finish_keys(place);
        }
    }

    /* Follows `finish`, in a run with fused RoPE. */
    DEVICE void rotate(int load) const {
        if (owns(load) && !is_of_values(load))
            rotate_slot_rows(params_.rope, place_in(load).row, position_in(load));
    }

  private:
    static constexpr bool kFp8Cache = Traits::kKvDtype == ATTN_E4M3;
    static constexpr int kLines = kKeyDim / kLineDim;
    static constexpr int kKeyLines = kFp8Cache ? (kLines + 1) / 2 : kLines;

    static DEVICE int own_lane() {
        return threadIdx.x % kRowLanes;
    }

    static DEVICE int own_row() {
        return (threadIdx.x - kQkWarps * kWarp) / kRowLanes % kKeys;
    }

    /* A thread's addresses in its row of a slot, as groups.cuh wants them. */
    struct Place {
        uint32_t row;
        int own_byte;

        DEVICE uint32_t operator()(int line, int byte) const {
            return row + line * kLineBytes + byte;
        }

        DEVICE uint32_t operator()(int line) const {
            return (*this)(line, own_byte);
        }

        /* For the thread's chunk of a line of codes, which will become this chunk and the next. */
        DEVICE uint32_t of_codes(int line) const {
            return (*this)(2 * line, 2 * own_byte);
        }

        DEVICE bool has_codes(int line) const {
            return line * kLineBytes + own_byte < kKeyDim;
        }
    };

    DEVICE const work_item &item() const {
        return shared_.job.item;
    }

    DEVICE Place place_in(int load) const {
        const uint32_t row = shared_.slot_of(load) + Slot::offset(own_row(), 0);
        return {opaque(row), own_lane() * kChunkBytes}; /* see copy_chunk */
    }

    /* The item's number for the thread's key in a load, and that key's index in its request. */
    DEVICE int number_in(int load) const {
        return Loads::first_key(shared_.job) + loads_.block_of(load) * kKeys + own_row();
    }

    DEVICE int key_at(int number) const {
        return key_of(params_, item(), shared_.job.inputs.source, item().keys, number);
    }

    /* A row's eight lanes each find its key in one of the team's next eight loads. */
    DEVICE void look_up(int first_load) {
        const Job &job = shared_.job;
        const int load = first_load + own_lane() * kTeams;
        const int number = number_in(load);
        const int key = key_at(number);
        found_ = place_of_key(params_, job.inputs.source, key);
        shared_.is_unmasked[load % kListedLoads][own_row()] =
            ScorePolicy<Job>::is_unmasked(params_, job, number, key);
        prefetch_selection(params_, job, number + kRowLanes * kTeams * kKeys);
    }

    /* Takes the key of the team's next load. Without cp.async, registers hold one load, which is
     * too few bytes to keep memory busy. So L2 is asked for the next. */
    DEVICE void prepare(int load) {
        if (load < loads_.of_queries)
            return;
        const int lane = load / uint32_t{kTeams} % kRowLanes;
        next_ = {__shfl_sync(kAllLanes, found_.page, lane, kRowLanes),
                 __shfl_sync(kAllLanes, found_.slot, lane, kRowLanes)};
        row_ = is_of_values(load) ? value_row(params_, item(), next_)
                                  : key_row(params_, item(), next_);
        if (!kHasCpAsync && row_.front) {
            prefetch_line(row_.address(min(own_lane() * kLineBytes, row_.bytes - 1)));
            prefetch_line(row_.address(row_.bytes - 1));
        }
        if (lane == kRowLanes - 1)
            look_up(load + kTeams);
    }

    DEVICE bool is_of_values(int load) const {
        return loads_.shift && loads_.has_values(load);
    }

    DEVICE void copy_any(int load, Place to) {
        const cache_view &cache = params_.cache;
        const bool is_query = load < loads_.of_queries;
        const attn_dtype stored = (is_of_values(load) ? cache.v : cache.k).dtype;
        RowConverter::copy(is_query ? query_row(params_, item(), 16 * load + own_row()) : row_,
                           is_query ? params_.q.dtype : stored, !is_query && cache.by_words, to(0),
                           own_lane());
        if (!is_query)
            converter_.fetch_scales(cache, next_, item().head, row_.front);
    }

    DEVICE void convert_any(int load, Place place) {
        if (load < loads_.of_queries)
            RowConverter::convert(params_.q.dtype, false, {1.0F, 0.0F}, place(0));
        else
            converter_.convert_key(params_.cache, is_of_values(load), place(0),
                                   shared_.factors[load & 1], own_row());
    }

    /* Of the thread's query or key. */
    DEVICE int position_in(int load) const {
        const work_shape &shape = params_.shape;
        if (load >= loads_.of_queries)
            return key_position(&shape, &item(), key_at(number_in(load)));
        const int row = min(16 * load + own_row(), item().rows - 1);
        return row_position(&item(), work_row_of(&shape, &item(), row));
    }

    template <class Policy>
    static DEVICE void copy_line(const Row &row, Place to, int line, bool is_fp8, Policy policy) {
        if (!is_fp8 || to.has_codes(line))
            row.copy(is_fp8 ? to.of_codes(line) : to(line), line * kLineBytes + to.own_byte,
                     policy);
    }

    DEVICE void copy_queries(const Row &row, Place to) const {
#pragma unroll 3
        for (int line = 0; line < kLines; line++)
            copy_line(row, to, line, queries_are_fp8(params_), NoPolicy{});
    }

    DEVICE void dequantise_queries(Place place) const {
#pragma unroll 1
        for (int line = 0; place.has_codes(line); line++)
            store_widened(place, line, shared_at<uint4>(place.of_codes(line)),
                          [&](uint32_t codes, int low) {
                              return dequantised_queries(params_, codes, low, low + 1);
                          });
    }

    DEVICE void copy_keys(const Row &row, Place to) {
        constexpr int kLast = kKeyLines - 1;
        /* Other queries select the same keys. */
        const L2Policy policy = pages_are_selected(&params_.shape) ? evict_normal() : evict_first();
        if constexpr (kGrouped) {
            copy_codes_and_tail(row, own_lane(), to, policy);
            copy_scales(params_.cache, next_, item().head, row.front, own_lane(), kRowLanes, to);
        } else if constexpr (!kHasCpAsync) {
#pragma unroll
            for (int line = 0; line < kKeyLines; line++) {
                const int at = line * kLineBytes + to.own_byte;
                load_or_zero<kChunkBytes>(held_[line], row.address(at),
                                          row.front && at < row.bytes);
            }
        } else if (row.front_bytes >= kLast * kLineBytes) { /* as usual, so most need no test */
#pragma unroll
            for (int line = 0; line < kLast; line++)
                copy_chunk(kFp8Cache ? to.of_codes(line) : to(line),
                           row.front + to.own_byte + line * kLineBytes, row.front, policy);
            copy_line(row, to, kLast, kFp8Cache, policy);
        } else {
#pragma unroll 3
            for (int line = 0; line < kKeyLines; line++)
                copy_line(row, to, line, kFp8Cache, NoPolicy{}); /* see copy_chunk */
        }
    }

    DEVICE void finish_keys(Place place) {
        const auto has_line = [&](int line) {
            return line + 1 < kKeyLines || place.has_codes(line);
        };
#pragma unroll
        for (int line = 0; kHasCpAsync && kFp8Cache && line < kKeyLines; line++)
            held_[line] = has_line(line) ? shared_at<uint4>(place.of_codes(line)) : uint4{};
#pragma unroll
        for (int line = 0; line < kKeyLines; line++) {
            if (kFp8Cache && has_line(line))
                store_widened(place, line, held_[line], [](uint32_t codes, int low) {
                    return Codes<ATTN_E4M3>::dequantised(codes, low, low + 1);
                });
            else if (!kFp8Cache && !kHasCpAsync)
                shared_at<uint4>(place(line)) = held_[line];
        }
    }

    /* pair(word, i) must give bytes i and i + 1 of a word of codes as an MMA register. */
    template <class Pair>
    static DEVICE void store_widened(Place place, int line, uint4 codes, Pair pair) {
        uint4 *chunks = &shared_at<uint4>(place.of_codes(line));
        chunks[0] = {pair(codes.x, 0), pair(codes.x, 2), pair(codes.y, 0), pair(codes.y, 2)};
        chunks[1] = {pair(codes.z, 0), pair(codes.z, 2), pair(codes.w, 0), pair(codes.w, 2)};
    }

    const run_params &params_;
    Shared &shared_;
    const Loads &loads_;
    const int team_;
    kv_place found_; /* by look_up */
    kv_place next_;  /* by prepare */
    Row row_;
    RowConverter converter_;
    uint4 held_[kKeyLines]; /* without cp.async, the load under way */
};

} // namespace mla
