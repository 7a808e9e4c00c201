/* Attention on Hopper, for any batch: prefill on wgmma and TMA (see pipeline.cuh), and decode on
 * the consumer warps. A thread block works on one queue at a time, so both use the same shared
 * memory. */
#include "common/own_code.cuh"
#include "common/run_end.cuh"
#include "decode/team.cuh"
#include "prefill/wgmma/brief.cuh"
#include "prefill/wgmma/consumer.cuh"
#include "prefill/wgmma/dequantiser.cuh"
#include "prefill/wgmma/producer.cuh"

struct Shared {
    union {
        decode::Shared decode;
        prefill::Buffers buffers;
        prefill::brief::Buffers brief;
    };
    prefill::Signals signals;
    prefill::brief::Signals brief_signals;
    Queues queues;
};

constexpr int kDequantiserRegisters = kScalesByGroup ? 40 : 24;
using Registers = prefill::Registers<prefill::kConsumers == 3 ? 56 : 40,
                                     prefill::kDequantises ? kDequantiserRegisters : 0>;
using End = RunEnd<prefill::kConsumerWarps>;
constexpr int kProducerWarps = 4 * prefill::kProducers;
/* The brief loop and decode about fill the code that comes with the launch (see own_code.cuh). So
 * the code that finds a first item, which only a step's first layer runs, must lie after them. */
constexpr bool kFindsEarly = !Traits::kHasBriefLoop;
/* Three consumers have so few registers that with a soft cap, an exit within decode would spill. */
constexpr bool kLeavesEarly = !MAY_HAVE(ATTN_INPUT_SOFT_CAP) || prefill::kConsumers == 2;

/* The brief loop's idle consumers follow its dequantisers only by way of the other consumers, and
 * racecheck cannot see that order. So where there are dequantisers, the run's end has memory of its
 * own. */
constexpr bool kEndLiesApart = Traits::kHasBriefLoop && prefill::kDequantises;

static_assert(sizeof(Shared) + kEndLiesApart * sizeof(RunEndShared) <= Traits::kSharedBytes,
              "the variant's shared memory is too small");
static_assert(decode::kWarps <= prefill::kConsumerWarps, "the last consumers run the decode queue");

/* The whole block calls this when it changes queue, so that the new loop writes no shared memory
 * that the old one still reads. */
static DEVICE void hand_over() {
    fence_async_proxy();
    barrier_sync(prefill::kHandoverBarrier, Traits::kThreads);
}

static DEVICE bool is_decode_warp() {
    return decode::kWarps == prefill::kConsumerWarps || decode::has_this_warp();
}

/* A block does not move to a queue whose tickets were all dealt at the start. Finding it empty
 * would take microseconds of cold code, at the very end of the run. */
static DEVICE bool prefills(const Queues &queues) {
    return queues.prefill.tickets > (queues.prefill_rank < 0 ? queues.prefill.workers : 0);
}

static DEVICE bool decodes_later(const Queues &queues) {
    return queues.prefill_rank >= 0 &&
           queues.decode.tickets > decode::starting_teams(queues.decode);
}

/* Runs a producer's `role` for as long as the block is on the prefill queue. */
template <class Role>
static DEVICE void serve_prefill(const Queues &queues, Role role) {
    if (!prefills(queues))
        return;
    if (queues.prefill_rank < 0)
        hand_over();
    role();
    if (decodes_later(queues))
        hand_over();
}

/* What a consumer warp does on the prefill queue, and on the decode queue after it. */
static DEVICE void consume(const run_params &params, Shared &shared, Carry &carry) {
    const Queues &queues = shared.queues;
    if (queues.prefill_rank < 0) {
        hand_over();
        /* Most blocks find the queue empty by now, and need not warm up. */
        if (uniform(shared.signals.jobs.await(0).blocks) == 0)
            return;
    }
    prefill::Consumer(params, shared.buffers, shared.signals, warp_index() - kProducerWarps)
        .run(carry);
    if (decodes_later(queues)) {
        hand_over();
        if (is_decode_warp())
            decode::run(params, queues, shared.decode, carry, decode::Entry::kLate);
    }
}

/* Returns only in consumer warps, and only if they must end the run. */
static DEVICE void run_brief(const run_params &params, Shared &shared, const FirstKeys &keys,
                             int warp) {
    prefill::brief::Signals &signals = shared.brief_signals;
    const bool has_job = uniform(signals.has_job);
    wait_for_prior_kernel();
    if (warp_index() >= kProducerWarps) { /* so that ptxas lays the loaders out first */
        grow_registers<Registers::kConsumer>();
        prefill::brief::Consumer consumer(params, shared.brief, signals,
                                          warp_index() - kProducerWarps);
        if (has_job)
            consumer.copy_queries();
        End::begin(params, shared.queues);
        if (has_job)
            consumer.run();
        if (!signals.leaves_rows)
            end_thread();
        return;
    }
    if (prefill::kDequantises && warp_index() >= 4) {
        if constexpr (prefill::kDequantises)
            shrink_registers<Registers::kDequantiser>();
        if (has_job)
            prefill::brief::dequantise_blocks(shared.brief, signals, warp - 4);
    } else {
        shrink_registers<Registers::kProducer>();
        if (has_job)
            prefill::brief::load_blocks(params, shared.brief, signals, keys,
                                        shared.queues.header.serial, warp);
    }
    end_thread();
}

DEFINE_PREFETCH_CODE(const __grid_constant__ run_params params,
                     const __grid_constant__ prefill_maps maps)

extern "C" __global__ void __launch_bounds__(Traits::kThreads, 1)
    VARIANT_KERNEL(const __grid_constant__ run_params params,
                   const __grid_constant__ prefill_maps maps) {
    extern __shared__ __align__(1024) Shared shared[];
    const Queues &queues = shared->queues;
    const int warp = warp_index();
    Carry carry;
    release_next_kernel();
    /* A decode warp has the same place as in a decode-only kernel, which may take the next run. */
    const int place = warp < decode::kFirstWarp ? warp : warp - decode::kFirstWarp;
    const FirstItem first(params, place);
    const FirstKeys keys(params, place);
    if (warp == 2)
        prefetch_code();
    if (warp == 0) {
        shared->queues.load(params);
        if constexpr (Traits::kHasBriefLoop)
            shared->brief_signals.recall(params, queues, first);
    }
    if (threadIdx.x == kWarp) {
        shared->signals.init();
        if constexpr (Traits::kHasBriefLoop)
            shared->brief_signals.init();
        fence_async_proxy();
    }
    __syncthreads();

    /* Producers with nothing to do give up their registers here, and not in their far-off code. */
    if (warp < kProducerWarps && uniform(queues.prefill.tickets) == 0) {
        if (warp < 4)
            shrink_registers<Registers::kProducer>();
        else if constexpr (prefill::kDequantises)
            shrink_registers<Registers::kDequantiser>();
        end_thread();
    }
    /* The brief loop must lie next. After decode, it starts almost a microsecond later. */
    if (Traits::kHasBriefLoop && uniform(shared->brief_signals.takes_run)) {
        run_brief(params, *shared, keys, warp);
    } else if (warp < 4) {
        shrink_registers<Registers::kProducer>();
        serve_prefill(queues, [&] {
            prefill::produce(params, maps, queues, first, shared->buffers, shared->signals, warp);
        });
        return;
    } else if (warp < kProducerWarps) {
        if constexpr (prefill::kDequantises) {
            shrink_registers<Registers::kDequantiser>();
            serve_prefill(queues, [&] {
                prefill::Dequantiser(params, shared->buffers, shared->signals, warp - 4).run();
            });
        }
        return;
    } else {
        const decode::Entry entry =
            is_decode_warp()
                ? decode::start<kFindsEarly>(params, queues, shared->decode, first, keys)
                : decode::Entry::kNone;
        /* This waits for the producers to give up theirs. */
        grow_registers<Registers::kConsumer>();
        if (queues.prefill_rank < 0)
            wait_for_prior_kernel();
        End::begin(params, queues);
        if (entry != decode::Entry::kNone)
            decode::run(params, queues, shared->decode, carry, entry,
                        [&] { return kLeavesEarly && !params.ends_run && !prefills(queues); });
        if (prefills(queues))
            consume(params, *shared, carry);
    }
    /* The last output may still be leaving the queries' buffer. */
    void *spare = kEndLiesApart ? static_cast<void *>(shared + 1) : shared->buffers.keys;
    End::end(params, queues, *static_cast<RunEndShared *>(spare), prefill::kFirstEndBarrier);
}
