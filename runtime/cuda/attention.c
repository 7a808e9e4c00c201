/* Loading and launching a plan's kernels. Launch shapes depend on capacities alone. */
#include "contract/schedule_steps.h"
#include "core/config.h"
#include "core/error.h"
#include "core/expansion.h"
#include "cuda/device.h"

extern const struct image image_attn_schedule;
extern const struct image image_attn_schedule_basic;
extern const struct image image_attn_mask_spans;
extern const struct image image_attn_expand;
extern const struct image image_attn_combine;
extern const struct image image_attn_combine_basic;

enum {
    MOST_RUN_LAUNCHES = 6 /* mask spans, expansion and its reader, a decoder, attention, combine */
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
    const struct image *combine =
        features & FEATURE_FP8_OUTPUT ? &image_attn_combine : &image_attn_combine_basic;
    TRY(cuda_kernel_load(plan->ctx, schedule, "attn_schedule", 0, &cuda->schedule, error));
    if (plan->config.max_requests > ONE_BLOCK_REQUESTS)
        TRY(cuda_kernel_load(plan->ctx, schedule, "attn_schedule_step", 0, &cuda->schedule_step,
                             error));
    if (features & (ATTN_INPUT_MASK | ATTN_INPUT_BIAS))
        TRY(cuda_kernel_load(plan->ctx, &image_attn_mask_spans, "attn_mask_spans", 0,
                             &cuda->mask_spans, error));
    TRY(cuda_kernel_load(plan->ctx, combine, "attn_combine", 0, &cuda->combine, error));
    if (plan->choice.expansion.reader) {
        TRY(cuda_kernel_load(plan->ctx, &image_attn_expand, "attn_expand", 0, &cuda->expand, error));
        TRY(load_variant(plan->ctx, plan->choice.expansion.reader, &cuda->reader, error));
    }
    if (plan->choice.first->decoder)
        TRY(load_variant(plan->ctx, plan->choice.first->decoder, &cuda->decoder, error));
    TRY(load_variant(plan->ctx, plan->choice.first, &cuda->first, error));
    return load_variant(plan->ctx, plan->choice.fallback, &cuda->fallback, error);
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

/* More blocks combine many rows sooner, but each costs a little in a run that splits nothing. So a
 * run gets the larger number only if it has a row for each warp of the combine kernel, yet too few
 * to fill half a prefill tile for each worker, so that its tiles are likely to be split. */
static uint32_t combine_blocks_per_sm(const struct variant *variant,
                                      const struct run_params *params) {
    const struct work_shape *shape = &params->shape;
    const int64_t rows = (int64_t)params->results.tokens * params->results.heads;
    const int64_t rows_per_worker = rows / shape->workers;
    const bool splits_tiles = rows_per_worker >= COMBINE_THREADS / 32 &&
                              2 * rows_per_worker < shape->queues[QUEUE_PREFILL].rows;
    return splits_tiles ? variant->combine_blocks_prefill : variant->combine_blocks;
}

static struct cuda_launch launch_of(const struct variant *variant, struct cuda_kernel kernel,
                                    const attn_target *target, void **arguments) {
    return (struct cuda_launch){.kernel = kernel,
                                .blocks = variant_workers(variant, target),
                                .threads = variant->threads,
                                .shared_bytes = variant->shared_bytes,
                                .arguments = arguments};
}

static attn_status launch_run(attn_plan *plan, const struct variant *variant,
                              const struct run_params *params, attn_stream stream,
                              attn_error *error) {
    struct cuda_plan *cuda = plan->state;
    const attn_target *target = &plan->ctx->target;
    union {
        struct prefill_maps prefill;
        struct mla_maps mla;
    } maps;
    if (variant->tensor_maps == MAPS_PREFILL)
        TRY(prefill_maps_encode(params, &cuda->maps, &maps.prefill, error));
    if (variant->tensor_maps == MAPS_MLA)
        TRY(mla_maps_encode(params, &cuda->maps, &maps.mla, error));
    void *arguments[] = {(void *)params, &maps}; /* the driver ignores a second one if unused */
    struct cuda_launch launches[MOST_RUN_LAUNCHES];
    int count = 0;

    if (params->mask_spans)
        launches[count++] = (struct cuda_launch){
            .kernel = cuda->mask_spans,
            .blocks = min32(ceil_div(params->results.tokens, MASK_SPAN_THREADS / 32),
                            target->workers * MASK_SPAN_BLOCKS_PER_SM),
            .threads = MASK_SPAN_THREADS,
            .arguments = arguments};

    struct combine_params combine = {params->results, params->list.header, params->list.merges,
                                     params->fault, variant->combines_splits};

    struct expanded_run expanded;
    struct prefill_maps reader_maps;
    void *expand_arguments[] = {&expanded.expanding};
    void *reader_arguments[] = {&expanded.reading, &reader_maps};
    void *rest_arguments[] = {&expanded.rest, &maps};
    const bool expands =
        variant == plan->choice.first &&
        expansion_prepare(&plan->config, &plan->choice, plan->memory, params, &expanded);
    if (expands) {
        const struct variant *reader = plan->choice.expansion.reader;
        if (reader->tensor_maps == MAPS_PREFILL)
            TRY(prefill_maps_encode(&expanded.reading, &cuda->reader_maps, &reader_maps, error));
        launches[count++] = (struct cuda_launch){.kernel = cuda->expand,
                                                 .blocks = target->workers * EXPAND_BLOCKS_PER_SM,
                                                 .threads = EXPAND_THREADS,
                                                 .arguments = expand_arguments};
        launches[count++] = launch_of(reader, cuda->reader, target, reader_arguments);
        params = &expanded.rest;
    }

    struct run_params decoding;
    void *decoder_arguments[] = {&decoding};
    if (variant->decoder) {
        decoding = *params;
        decoding.list = choice_decoder_list(&plan->choice, params->list);
        launches[count++] = launch_of(variant->decoder, cuda->decoder, target, decoder_arguments);
    }
    launches[count] = launch_of(variant, variant == plan->choice.first ? cuda->first : cuda->fallback,
                                target, expands ? rest_arguments : arguments);
    launches[count++].tickets = variant->decoder ? params->list.header->claimed : NULL;

    void *combine_arguments[] = {&combine};
    launches[count++] =
        (struct cuda_launch){.kernel = cuda->combine,
                             .blocks = target->workers * combine_blocks_per_sm(variant, params),
                             .threads = COMBINE_THREADS,
                             .arguments = combine_arguments,
                             .tickets = params->list.header->claimed};
    return cuda_launch(plan->ctx, plan, launches, count, stream, error);
}

attn_status cuda_run(attn_plan *plan, const struct variant *variant,
                     const struct run_params *params, attn_stream stream, attn_error *error) {
    struct cuda_scope scope;
    TRY(cuda_enter_stream(plan->ctx->state, stream, &scope, error));
    const attn_status status = launch_run(plan, variant, params, stream, error);
    return cuda_leave_stream(plan->ctx->state, &scope, status, error);
}
