#include "core/choice_memory.h"

#include "contract/schedule_steps.h"
#include "core/config.h"
#include "core/expansion_pass.h"
#include "core/work_shape.h"

enum {
    MOST_SCRATCH_BYTES = 128 << 20
};

/* Spans are of masks over all keys in their own order. Skipping by them changes the order of a
 * row's sums with the other rows of its tile, which a batch-invariant plan must not. */
static bool may_have_mask_spans(const struct work_shape *shape, const attn_config *config,
                                const struct variant *variant) {
    return variant->reads_mask_spans && config->inputs & (ATTN_INPUT_MASK | ATTN_INPUT_BIAS) &&
           !(config->flags & (ATTN_PLAN_MASK_TAIL | ATTN_PLAN_BATCH_INVARIANT)) && !shape->tree &&
           !config->keep_first && shape->queues[QUEUE_PREFILL].rows;
}

/* The state's arrays lie in falling order of alignment. Each round has its own header, entries and
 * merges. */
static struct state_layout layout_of(const struct choice *choice, const attn_config *config) {
    const struct work_shape *shape = &choice->shape;
    const struct variant *variant = choice->first;
    const size_t requests = config->max_requests;
    const size_t groups = config->inputs & ATTN_INPUT_PREFIXES ? ATTN_MAX_PREFIXES : 0;
    const size_t tokens = config->inputs & FEATURES_BY_TOKEN ? config->max_tokens : 0;
    const size_t spans = may_have_mask_spans(shape, config, variant) ? config->max_tokens : 0;
    const size_t slots = config->inputs & ATTN_INPUT_NEW_KV ? config->max_tokens : 0;
    const size_t tallies = requests > ONE_BLOCK_REQUESTS ? SCHEDULE_BLOCKS : 0;
    const size_t rounds = shape->rounds;
    const size_t kernels = variant->decoder ? 2 : 1;
    const size_t header_bytes = (rounds * sizeof(struct work_header) + 127) / 128 * 128;
    const size_t entry_bytes = (rounds > 1 ? rounds * shape->round_requests : requests + groups) *
                               sizeof(struct work_entry);
    /* A split token takes at least two rows of scratch for each of its heads. */
    struct state_layout layout = {.entries = {header_bytes, header_bytes + entry_bytes},
                                  .round_merges = work_partial_rows(shape) / 2 / config->q_heads};
    layout.requests = layout.entries[QUEUE_PREFILL] + entry_bytes;
    layout.merges = layout.requests + requests * sizeof(struct work_request);
    layout.tallies = layout.merges + rounds * layout.round_merges * sizeof(struct work_merge);
    layout.tokens = layout.tallies + tallies * TALLY_BYTES;
    layout.mask_spans = layout.tokens + tokens * sizeof(struct work_token);
    layout.first_items = layout.mask_spans + spans * sizeof(struct key_span);
    layout.expansion = layout.first_items + kernels * first_item_words(shape) * sizeof(uint64_t);
    layout.slots =
        layout.expansion + (choice->expansion.reader ? expansion_state_bytes(config, choice) : 0);
    layout.prefixes = layout.slots + slots * sizeof(int64_t);
    layout.arrivals = layout.prefixes + groups * sizeof(struct work_prefix);
    layout.end = layout.arrivals + shape->queues[QUEUE_DECODE].partial_rows * sizeof(uint32_t);
    return layout;
}

/* Scratch holds the splits' softmax states, and then, aligned, their rows of output. */
static size_t partial_state_bytes(const struct work_shape *shape) {
    return ((size_t)work_partial_rows(shape) * sizeof(struct softmax_state) + 127) / 128 * 128;
}

/* The copy gets the scratch that splits leave. */
static void place_expansion(const attn_config *config, struct choice *choice) {
    struct expansion *expansion = &choice->expansion;
    const size_t slot_bytes =
        (size_t)config->kv_heads *
        row_bytes_of(expansion->reader->kv_dtype, config->qk_dim + config->v_dim);
    expansion->scratch_offset = (choice->scratch_bytes + 127) / 128 * 128;
    expansion->slots = (int32_t)((MOST_SCRATCH_BYTES - expansion->scratch_offset) / slot_bytes);
    choice->scratch_bytes = expansion->scratch_offset + expansion->slots * slot_bytes;
}

void choice_lay_out(const attn_config *config, struct choice *choice) {
    choice->scratch_bytes =
        partial_state_bytes(&choice->shape) +
        (size_t)work_partial_rows(&choice->shape) * config->v_dim * sizeof(float);
    if (choice->expansion.reader)
        place_expansion(config, choice);
    choice->state = layout_of(choice, config);
    choice->state_bytes = choice->state.end;
}

struct work_list choice_work_list(const struct choice *choice, char *memory, int32_t round) {
    const struct state_layout layout = choice->state;
    const ptrdiff_t earlier = (ptrdiff_t)round * choice->shape.round_requests;
    return (struct work_list){
        .header = (struct work_header *)memory + round,
        .requests = (struct work_request *)(memory + layout.requests),
        .entries = {(struct work_entry *)(memory + layout.entries[QUEUE_DECODE]) + earlier,
                    (struct work_entry *)(memory + layout.entries[QUEUE_PREFILL]) + earlier},
        .merges = (struct work_merge *)(memory + layout.merges) + round * layout.round_merges,
        .arrivals = (uint32_t *)(memory + layout.arrivals),
        .tokens = layout.mask_spans > layout.tokens ? (struct work_token *)(memory + layout.tokens)
                                                    : NULL,
        .prefixes = (struct work_prefix *)(memory + layout.prefixes),
        .first_items = (uint64_t *)(memory + layout.first_items),
    };
}

struct work_list choice_decoder_list(const struct choice *choice, struct work_list list) {
    list.first_items += first_item_words(&choice->shape);
    return list;
}

int32_t choice_rounds(const struct choice *choice, int32_t requests) {
    const struct work_shape *shape = &choice->shape;
    if (shape->rounds == 1 || requests == 0)
        return 1;
    return min32(shape->rounds, ceil_div(requests, shape->round_requests));
}

/* A mask for each head would have to be read whole a second time, and is seldom more than a
 * bias. */
struct key_span *choice_mask_spans(const struct choice *choice, const struct variant *variant,
                                   const struct run_params *params, char *memory) {
    const struct state_layout *layout = &choice->state;
    const struct mask_view *mask = &params->mask;
    const int64_t rows = (int64_t)params->results.tokens * params->shape.group;
    const bool pays = variant == choice->first && layout->first_items > layout->mask_spans &&
                      mask->dtype && !mask->head_stride && !mask->one_column &&
                      rows >= params->shape.queues[QUEUE_PREFILL].rows;
    return pays ? (struct key_span *)(memory + layout->mask_spans) : NULL;
}

void choice_place_partials(struct run_params *params, char *scratch) {
    params->results.partial_states = (struct softmax_state *)scratch;
    params->results.partial_out = (float *)(scratch + partial_state_bytes(&params->shape));
}
