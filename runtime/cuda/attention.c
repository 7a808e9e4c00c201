/* Loading and launching a plan's kernels. Launch shapes depend on capacities alone. */
#include "contract/schedule_steps.h"
#include "core/choice_memory.h"
#include "core/config.h"
#include "core/error.h"
#include "core/expansion_pass.h"
#include "cuda/device.h"

extern const struct image image_attn_schedule;
extern const struct image image_attn_schedule_basic;
extern const struct image image_attn_mask_spans;
extern const struct image image_attn_expand;
extern const struct image image_attn_combine;
extern const struct image image_attn_combine_basic;

enum {
    COMBINE_TASK_CHANNELS = 32,
    MOST_RUN_LAUNCHES = 4 /* mask spans, a decoder, attention and combine */
};

static attn_status load_variant(attn_ctx *ctx, const struct variant *variant,
                                struct cuda_kernel *kernel, attn_error *error) {
    return cuda_kernel_load(ctx, variant->image, variant->kernel, variant->shared_bytes, kernel,
                            error);
}

attn_status cuda_attention_load(attn_plan *plan, attn_error *error) {
    struct cuda_plan *cuda = plan->state;
    const feature_set features = config_features(&plan->config);
    const struct image *schedule =
        features & FEATURES_SCHEDULED ? &image_attn_schedule : &image_attn_schedule_basic;
    const struct image *combine = features & FEATURE_FP8_OUTPUT || plan->config.v_dim % 4
                                      ? &image_attn_combine
                                      : &image_attn_combine_basic;
    TRY(cuda_kernel_load(plan->ctx, schedule, "attn_schedule", 0, &cuda->schedule, error));
    if (plan->config.max_requests > ONE_BLOCK_REQUESTS)
        TRY(cuda_kernel_load(plan->ctx, schedule, "attn_schedule_step", 0, &cuda->schedule_step,
                             error));
    if (features & (ATTN_INPUT_MASK | ATTN_INPUT_BIAS))
        TRY(cuda_kernel_load(plan->ctx, &image_attn_mask_spans, "attn_mask_spans", 0,
                             &cuda->mask_spans, error));
    TRY(cuda_kernel_load(plan->ctx, combine, "attn_combine", 0, &cuda->combine, error));
    if (plan->choice.expansion.reader) {
        TRY(cuda_kernel_load(plan->ctx, &image_attn_expand, "attn_expand", 0, &cuda->expand,
                             error));
        TRY(load_variant(plan->ctx, plan->choice.expansion.reader, &cuda->reader, error));
    }
    if (plan->choice.decoder)
        TRY(load_variant(plan->ctx, plan->choice.decoder, &cuda->decoder, error));
    if (plan->choice.first->decoder && plan->choice.first->decoder != plan->choice.decoder)
        TRY(load_variant(plan->ctx, plan->choice.first->decoder, &cuda->any_decoder, error));
    TRY(load_variant(plan->ctx, plan->choice.first, &cuda->first, error));
    return load_variant(plan->ctx, plan->choice.fallback, &cuda->fallback, error);
}

static struct cuda_kernel kernel_of(const attn_plan *plan, const struct variant *variant) {
    const struct cuda_plan *cuda = plan->state;
    const struct choice *choice = &plan->choice;
    if (variant == choice->first)
        return cuda->first;
    if (variant == choice->decoder)
        return cuda->decoder;
    if (variant == choice->expansion.reader)
        return cuda->reader;
    return variant == choice->fallback ? cuda->fallback : cuda->any_decoder;
}

static attn_status schedule_in_steps(attn_plan *plan, const struct schedule_params *params,
                                     attn_stream stream, attn_error *error) {
    const struct cuda_plan *cuda = plan->state;
    char *tallies = plan->memory + plan->choice.state.tallies;
    for (enum schedule_step step = 0; step < SCHEDULE_STEPS; step++) {
        void *arguments[] = {(void *)params, (void *)&tallies, &step};
        const struct cuda_launch launch = {.kernel = cuda->schedule_step,
                                           .blocks = SCHEDULE_BLOCKS,
                                           .threads = SCHEDULE_THREADS,
                                           .arguments = arguments};
        TRY(cuda_submit(plan->ctx, plan, &launch, 1, stream, error));
    }
    return ATTN_OK;
}

attn_status cuda_schedule(attn_plan *plan, const struct schedule_params *params, attn_stream stream,
                          attn_error *error) {
    if (params->requests > ONE_BLOCK_REQUESTS)
        return schedule_in_steps(plan, params, stream, error);
    const struct cuda_plan *cuda = plan->state;
    void *arguments[] = {(void *)params};
    const int32_t warps = max32(QUEUE_KINDS, ceil_div(params->requests, 32));
    const struct cuda_launch launch = {.kernel = cuda->schedule,
                                       .blocks = 1,
                                       .threads = min32(32 * warps, SCHEDULE_THREADS),
                                       .arguments = arguments};
    return cuda_submit(plan->ctx, plan, &launch, 1, stream, error);
}

static int64_t rows_of(const struct run_params *params) {
    return (int64_t)params->results.tokens * params->results.heads;
}

/* Whether the run could fill half a prefill tile for each worker. If such tiles are split, a block
 * on each SM takes tens of microseconds longer to combine them than all the blocks that fit. */
static bool may_combine_much(const struct run_params *params) {
    const int64_t tile_rows = params->shape.queues[QUEUE_PREFILL].rows;
    return tile_rows && 2 * rows_of(params) >= tile_rows * params->shape.workers;
}

/* No run gets more blocks than its rows have tasks: see RemainingRows::combine. */
static uint32_t combine_blocks(const attn_target *target, const struct variant *variant,
                               const struct run_params *params) {
    const int32_t each = may_combine_much(params) ? COMBINE_BLOCKS_PER_SM : variant->combine_blocks;
    const int64_t tasks = rows_of(params) * ceil_div(params->results.dim, COMBINE_TASK_CHANNELS);
    return (uint32_t)max64(1, min64(tasks, (int64_t)target->workers * each));
}

static struct cuda_launch launch_of(const attn_plan *plan, const struct variant *variant,
                                    void **arguments) {
    return (struct cuda_launch){.kernel = kernel_of(plan, variant),
                                .blocks = variant_workers(variant, &plan->ctx->target),
                                .threads = variant->threads,
                                .shared_bytes = variant->shared_bytes,
                                .arguments = arguments};
}

static struct cuda_launch mask_spans_launch(const attn_plan *plan, const struct run_params *params,
                                            void **arguments) {
    const struct cuda_plan *cuda = plan->state;
    return (struct cuda_launch){.kernel = cuda->mask_spans,
                                .blocks =
                                    min32(ceil_div(params->results.tokens, MASK_SPAN_THREADS / 32),
                                          plan->ctx->target.workers * MASK_SPAN_BLOCKS_PER_SM),
                                .threads = MASK_SPAN_THREADS,
                                .arguments = arguments};
}

/* Launches the passes that expand the cache, and gives the work list that they leave. */
static attn_status launch_expansion(attn_plan *plan, const struct run_params *params,
                                    const struct expanding_run *run, struct work_list *rest,
                                    const struct cuda_queue *queue, attn_error *error) {
    struct cuda_plan *cuda = plan->state;
    const attn_target *target = &plan->ctx->target;
    const struct variant *reader = plan->choice.expansion.reader;
    struct expansion_pass pass;
    struct prefill_maps maps;
    void *span_arguments[] = {(void *)params};
    void *expand_arguments[] = {&pass.expanding};
    void *reader_arguments[] = {&pass.reading, &maps};
    const struct cuda_launch launches[] = {mask_spans_launch(plan, params, span_arguments),
                                           {.kernel = cuda->expand,
                                            .blocks = target->workers * EXPAND_BLOCKS_PER_SM,
                                            .threads = EXPAND_THREADS,
                                            .arguments = expand_arguments},
                                           launch_of(plan, reader, reader_arguments)};
    const int count = sizeof launches / sizeof *launches;
    for (int32_t number = 0; number < run->passes; number++) {
        expansion_prepare(&plan->config, &plan->choice, plan->memory, params, run, number, &pass);
        if (reader->tensor_maps == MAPS_PREFILL)
            TRY(prefill_maps_encode(&pass.reading, &cuda->reader_maps, &maps, error));
        const int skipped = number > 0 || !params->mask_spans;
        TRY(cuda_launch(queue, launches + skipped, count - skipped, error));
        *rest = pass.rest;
    }
    return ATTN_OK;
}

/* Expansion has found the mask's spans, if it has left this work list. In a graph the host's time
 * is no matter, and the combine kernel ends a run about a microsecond sooner. */
static attn_status launch_attention(attn_plan *plan, const struct variant *variant,
                                    struct run_params *params, bool follows_expansion,
                                    const struct cuda_queue *queue, attn_error *error) {
    struct cuda_plan *cuda = plan->state;
    const attn_target *target = &plan->ctx->target;
    const struct work_list *list = &params->list;
    union {
        struct prefill_maps prefill;
        struct mla_maps mla;
    } maps;
    if (variant->tensor_maps == MAPS_PREFILL)
        TRY(prefill_maps_encode(params, &cuda->maps, &maps.prefill, error));
    if (variant->tensor_maps == MAPS_MLA)
        TRY(mla_maps_encode(params, &cuda->maps, &maps.mla, error));
    params->ends_run = variant->may_end_run && !queue->is_captured && !may_combine_much(params);
    void *arguments[] = {params, &maps}; /* the driver ignores a second one if unused */
    struct cuda_launch launches[MOST_RUN_LAUNCHES];
    int count = 0;

    if (params->mask_spans && !follows_expansion)
        launches[count++] = mask_spans_launch(plan, params, arguments);

    struct run_params decoding;
    void *decoder_arguments[] = {&decoding};
    if (variant->decoder) {
        decoding = *params;
        decoding.list = choice_decoder_list(&plan->choice, *list);
        launches[count++] =
            launch_of(plan, choice_decoder_for_run(&plan->choice, params), decoder_arguments);
    }
    launches[count] = launch_of(plan, variant, arguments);
    launches[count++].tickets = variant->decoder ? list->header->counters.claimed : NULL;

    struct combine_params combine = {params->results, list->header, list->merges, params->fault,
                                     variant->combine_loads > 0};
    void *combine_arguments[] = {&combine};
    if (!params->ends_run)
        launches[count++] = (struct cuda_launch){.kernel = cuda->combine,
                                                 .blocks = combine_blocks(target, variant, params),
                                                 .threads = COMBINE_THREADS,
                                                 .arguments = combine_arguments,
                                                 .tickets = list->header->counters.claimed};
    return cuda_launch(queue, launches, count, error);
}

static attn_status launch_run(attn_plan *plan, const struct variant *variant,
                              const struct run_params *params, attn_stream stream,
                              attn_error *error) {
    struct cuda_queue queue;
    TRY(cuda_queue_open(plan->ctx, plan, stream, &queue, error));
    struct run_params rest = *params;
    struct expanding_run run;
    const bool expands = variant == plan->choice.first &&
                         expansion_for_run(&plan->config, &plan->choice, params, &run);
    if (expands)
        TRY(launch_expansion(plan, params, &run, &rest.list, &queue, error));
    return launch_attention(plan, variant, &rest, expands, &queue, error);
}

attn_status cuda_run(attn_plan *plan, const struct variant *variant,
                     const struct run_params *params, attn_stream stream, attn_error *error) {
    struct cuda_scope scope;
    TRY(cuda_enter_stream(plan->ctx->state, stream, &scope, error));
    const attn_status status = launch_run(plan, variant, params, stream, error);
    return cuda_leave_stream(plan->ctx->state, &scope, status, error);
}
