/* attn_recur and attn_recur_query. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "operators/recurrence.h"
#include "support/suites.h"

START_TEST(mixed_steps) {
    /* Each size of the token kernel, heads that fill no block or warp, and several blocks a head.
     */
    static const int dims[][2] = {{128, 128}, {96, 136}, {24, 8}, {7, 5}, {256, 36}};
    if (!form_is_possible(_i))
        return;
    uint64_t random = harness.seed;
    for (int i = 0; i < MODELS * FLOAT_TYPES * 2; i++) {
        const int *dim = dims[i < MODELS * FLOAT_TYPES ? i / 3 % 2 * (_i % 2) : (i + _i) % 4 + 1];
        const struct state_step step = STEP(&random, (i + _i) % SLOT_USES, 1, 41, 17, -2, 5);
        check_layer(_i,
                    &(struct layer_setup){i % MODELS, float_types[i / MODELS % FLOAT_TYPES],
                                          RANDOM_ITEM(&random, float_types), 1, 2, dim[0], dim[1],
                                          random_below(&random, POOL_ORDERS)},
                    &step);
    }
}

/* In FORM_FAR, these have few enough rows to lie far apart too. */
START_TEST(steps_without_offsets) {
    if (!form_is_possible(_i))
        return;
    uint64_t random = harness.seed;
    for (int i = 0; i < MODELS * SLOT_USES; i++) {
        const struct state_step steps[] = {STEP(&random, i % SLOT_USES, 1, 1, 1, -1),
                                           STEP(&random, i % SLOT_USES, 3, -3, 3),
                                           STEP(&random, i % SLOT_USES, 17)};
        check_layer(_i,
                    &(struct layer_setup){i / SLOT_USES, i % 2 ? ATTN_BF16 : ATTN_F16, ATTN_F32, 2,
                                          4, 32, 16},
                    &steps[i % COUNT(steps)]);
    }
}

START_TEST(every_pool) {
    static const int qk_dims[] = {40, 128, 200};
    uint64_t random = harness.seed;
    for (int i = 0; i < FLOAT_TYPES * POOL_ORDERS; i++) {
        const struct state_step step = STEP(&random, i % SLOT_USES, 2, 20);
        check_layer(FORM_GAPS,
                    &(struct layer_setup){MODEL_GDN, ATTN_F16, float_types[i % FLOAT_TYPES], 1, 1,
                                          qk_dims[_i], 72, i / FLOAT_TYPES},
                    &step);
    }
}

START_TEST(options) {
    static const struct layer_setup setups[] = {
        {MODEL_GDN, .decay = ATTN_DECAY_SIGMOID},
        {MODEL_KDA, .decay = ATTN_DECAY_SIGMOID, .lower_bound = -2},
        {MODEL_GDN, .decay = ATTN_DECAY_LOG, .gate_dtype = ATTN_F32},
        {MODEL_KDA, .decay = ATTN_DECAY_LOG},
        {MODEL_KDA, .decay = ATTN_DECAY_LOG, .gate_dtype = ATTN_F32},
        {MODEL_GDN, .decay = ATTN_DECAY_FACTOR, .flags = ATTN_RECUR_NO_SIGMOID},
        {MODEL_KDA, .decay = ATTN_DECAY_FACTOR, .flags = ATTN_RECUR_NORM_QK},
        {MODEL_GDN, .flags = ATTN_RECUR_DOUBLE_BETA, .scale = -0.5F},
        {MODEL_GDN, .flags = ATTN_RECUR_NORM_QK, .bare = true},
        {MODEL_GDN, .similar_keys = true},
        {MODEL_KDA, .similar_keys = true, .bare = true},
        {MODEL_MAMBA2, .dt_min = 0.05F, .dt_max = 0.3F},
        {MODEL_MAMBA2, .flags = ATTN_RECUR_NORM_QK, .bare = true, .scale = 3},
        {MODEL_MAMBA2, .flags = ATTN_RECUR_LITERAL_SCALE},
        {MODEL_GDN, .strength = DECAY_STRONG},
        {MODEL_KDA, .strength = DECAY_STRONG},
        {MODEL_MAMBA2, .strength = DECAY_STRONG},
        {MODEL_KDA, .decay = ATTN_DECAY_SIGMOID, .strength = DECAY_STRONG, .lower_bound = -50},
        {MODEL_GDN, .decay = ATTN_DECAY_LOG, .strength = DECAY_STRONG},
        {MODEL_KDA, .decay = ATTN_DECAY_LOG, .strength = DECAY_STRONG},
        {MODEL_GDN, .decay = ATTN_DECAY_FACTOR, .strength = DECAY_STRONG},
        {MODEL_KDA, .decay = ATTN_DECAY_FACTOR, .strength = DECAY_STRONG},
    };
    uint64_t random = harness.seed;
    for (int i = 0; i < COUNT(setups); i++) {
        struct layer_setup setup = setups[i];
        setup.dtype = float_types[_i];
        setup.state_dtype = ATTN_F32;
        setup.qk_heads = setup.v_heads = 2;
        setup.qk_dim = 64;
        setup.v_dim = 32;
        const struct state_step step = STEP(&random, SLOTS_IN_PLACE, 150, 0, 7);
        check_layer(FORM_PACKED, &setup, &step);
    }
}

/* More long heads than a GPU has blocks, so that a block's ring runs on from one to the next. */
START_TEST(many_requests) {
    uint64_t random = harness.seed;
    int lengths[STEP_REQUESTS];
    for (int r = 0; r < STEP_REQUESTS; r++)
        lengths[r] = (r % 8 == 3 ? r % 5 : 17 + random_below(&random, 24)) * (r % 11 == 5 ? -1 : 1);
    const struct state_step step = step_of(&random, SLOTS_BOUNDARIES, STEP_REQUESTS, lengths);
    check_layer(FORM_PACKED, &(struct layer_setup){_i, ATTN_F16, ATTN_F32, 4, 16, 8, 72}, &step);
}

/* Prompts of more chunks than a ring has stages: with so few heads that a GPU spreads their rows,
 * and with so many that it does not. KDA's decay grows by channel, until a chunk's is far below
 * 2^-100.
 */
START_TEST(laps_of_the_ring) {
    uint64_t random = harness.seed;
    const bool many = _i >= MODELS;
    const struct layer_setup setup = {_i % MODELS,   ATTN_BF16,       ATTN_F32,       1,
                                      many ? 68 : 2, many ? 24 : 128, many ? 72 : 128};
    const struct state_step step = STEP(&random, SLOTS_BOUNDARIES, many ? 150 : 420);
    const struct layer *layer = layer_new(FORM_PACKED, &setup, &step);
    for (int c = 0; setup.model == MODEL_KDA && c < setup.qk_dim; c++)
        PUT(16.0 * c / setup.qk_dim - 4, layer->dt_bias, 0, c);
    PUT(0, layer->a_log, 0);
    RUN(layer->call, attn_recur, &layer->batch, &layer->args);
    expect_layer(layer);
}

/* Runs a step of one request as many steps, of at most `longest` tokens. */
static void run_in_pieces(const struct layer *layer, uint64_t *random, int longest) {
    for (int first = 0, count = 0; first < layer->step->rows; first += count) {
        count = 1 + random_below(random, MIN(longest, layer->step->rows - first));
        const attn_recur_args args = layer_rows(layer, first, count);
        RUN(layer->call, attn_recur, &layer->batch, &args);
    }
}

START_TEST(cut_at_random) {
    uint64_t random = harness.seed;
    const struct state_step step = STEP(&random, SLOTS_IN_PLACE, 500);
    for (int type = 0; type < FLOAT_TYPES; type++) {
        const struct layer *layer =
            layer_new(FORM_PACKED,
                      &(struct layer_setup){_i, float_types[type], ATTN_F32, 1, 1, 128, 64}, &step);
        run_in_pieces(layer, &random, 70);
        expect_layer(layer);
    }
}

/* The reference keeps its state in the pool's type, and so rounds it after every token. */
static void expect_no_more_loss_than_by_rounding(const struct layer *layer) {
    const struct layer_setup *setup = &layer->setup;
    const struct course course = course_of(layer->step, 0);
    const struct outcome got = actual_outcome(layer, &course);
    const struct outcome exact = expected_outcome(layer, &course, false);
    const struct outcome rounding = expected_outcome(layer, &course, true);
    const int outputs = course.tokens * setup->v_heads * setup->v_dim;
    const int cells = setup->v_heads * setup->v_dim * setup->qk_dim;
    for (int i = 0; i < outputs; i++) {
        uint16_t element = 0;
        number_store(ATTN_BF16, &element, rounding.out[i]);
        rounding.out[i] = number_load(ATTN_BF16, &element);
    }
    const double of_out = relative_error(got.out, exact.out, outputs) /
                          relative_error(rounding.out, exact.out, outputs);
    const double of_state = relative_error(got.states[0], exact.states[0], cells) /
                            relative_error(rounding.states[0], exact.states[0], cells);
    if (harness.trace)
        printf("out and state: %.2f and %.2f times the reference's error\n", of_out, of_state);
    EXPECT(of_out <= 1.2 && of_state <= 1.2, "the errors are %.2f and %.2f times the reference's",
           of_out, of_state);
}

START_TEST(a_bf16_state_loses_only_what_its_rounding_does) {
    uint64_t random = harness.seed;
    const struct state_step step = STEP(&random, SLOTS_IN_PLACE, 100);
    const struct layer *layer = layer_new(
        FORM_PACKED, &(struct layer_setup){_i, ATTN_BF16, ATTN_BF16, 1, 2, 64, 32}, &step);
    run_in_pieces(layer, &random, 1);
    expect_no_more_loss_than_by_rounding(layer);
}

/* In one call, and in chunks of a prompt, between which the state is stored. */
START_TEST(a_bf16_state_loses_no_more_in_prefill) {
    uint64_t random = harness.seed;
    const struct state_step step = STEP(&random, SLOTS_IN_PLACE, 300);
    const struct layer *layer = layer_new(
        FORM_PACKED, &(struct layer_setup){_i / 2, ATTN_BF16, ATTN_BF16, 2, 8, 128, 32}, &step);
    const int piece = _i % 2 ? 60 : step.rows;
    for (int first = 0; first < step.rows; first += piece) {
        const attn_recur_args args = layer_rows(layer, first, piece);
        RUN(layer->call, attn_recur, &layer->batch, &args);
    }
    expect_no_more_loss_than_by_rounding(layer);
}

/* Each token decays the state by about its last bit. */
static const struct layer *long_layer(enum model model, attn_dtype dtype) {
    static struct state_step step;
    uint64_t random = harness.seed;
    step = STEP(&random, SLOTS_IN_PLACE, 128 * 1024);
    const struct layer *layer = layer_new(
        FORM_PACKED,
        &(struct layer_setup){model, dtype, ATTN_F32, 1, 1, 32, 16, .strength = DECAY_WEAK}, &step);
    for (int c = 0; c < (model == MODEL_KDA ? 32 : 1); c++)
        PUT(0, layer->dt_bias, 0, c);
    PUT(0, layer->a_log, 0);
    return layer;
}

/* Mamba-2 then forgets almost nothing, so each token's error stays. On a GPU, f32 goes by tokens.
 */
START_TEST(no_drift) {
    const struct layer *layer =
        long_layer(MIN(_i, MODEL_MAMBA2), _i < MODELS ? ATTN_BF16 : ATTN_F32);
    if (layer->setup.model == MODEL_MAMBA2) { /* a usual dt, with as weak a decay */
        PUT(13.75, layer->dt_bias, 0);
        PUT(-13.75, layer->a_log, 0);
    }
    RUN(layer->call, attn_recur, &layer->batch, &layer->args);
    expect_layer(layer);
}

/* The worst case for fp32: what a token adds is also as small as the last bit, so no rounding is
 * random. The bound for bf16 still holds. */
START_TEST(little_drift_where_tokens_add_almost_nothing) {
    const struct layer *layer = long_layer(MODEL_MAMBA2, ATTN_BF16);
    RUN(layer->call, attn_recur, &layer->batch, &layer->args);
    const struct course course = course_of(layer->step, 0);
    const struct outcome got = actual_outcome(layer, &course);
    const struct outcome want = expected_outcome(layer, &course, false);
    const double of_out = relative_error(got.out, want.out, course.tokens * 16);
    const double of_state = relative_error(got.states[0], want.states[0], 16 * 32);
    EXPECT(of_out <= 0.006 && of_state <= 0.006, "the errors are %.3g and %.3g", of_out, of_state);
}

/* On a GPU, the whole batch has enough heads that each gets one block, and one request has not. */
START_TEST(a_request_does_not_depend_on_the_others) {
    uint64_t random = harness.seed;
    int lengths[20];
    for (int r = 0; r < COUNT(lengths); r++)
        lengths[r] = r == 1 ? 3 : 20 + r;
    const struct state_step step = step_of(&random, SLOTS_IN_PLACE, COUNT(lengths), lengths);
    const attn_dtype dtype = _i < MODELS ? ATTN_F16 : ATTN_BF16;
    const struct layer *layer =
        layer_new(FORM_PACKED,
                  &(struct layer_setup){_i % MODELS, dtype, ATTN_F32, 2, 8, 96, 128,
                                        .flags = ATTN_RECUR_BATCH_INVARIANT},
                  &step);
    RUN(layer->call, attn_recur, &layer->batch, &layer->args);
    const struct course courses[] = {course_of(&step, 1), course_of(&step, 19)};
    const struct outcome together[] = {actual_outcome(layer, &courses[0]),
                                       actual_outcome(layer, &courses[1])};
    memcpy(layer->pool->buffer->host, layer->first_state.buffer->host, layer->pool->buffer->bytes);
    buffer_poison(layer->out->buffer);
    for (int i = 0; i < COUNT(courses); i++) {
        const struct course *course = &courses[i];
        const attn_state_batch batch = {sizeof batch,
                                        .read_slots = LIST(ATTN_I32, course->read_slot).tensor};
        const attn_recur_args args = layer_rows(layer, course->first_row, course->tokens);
        RUN(layer->call, attn_recur, &batch, &args);
        const struct outcome alone = actual_outcome(layer, course);
        EXPECT(relative_error(alone.out, together[i].out, course->tokens * 8 * 128) == 0 &&
                   relative_error(alone.states[0], together[i].states[0], 8 * 128 * 96) == 0,
               "the bits of %d tokens differ", course->tokens);
    }
}

/* No request may touch another's numbers, even to multiply them by 0. */
START_TEST(a_nan_stays_in_its_request) {
    uint64_t random = harness.seed;
    const struct state_step step = STEP(&random, SLOTS_IN_PLACE, 19, -20, 3, -1);
    const struct layer *layer =
        layer_new(FORM_PACKED, &(struct layer_setup){_i, ATTN_F16, ATTN_F32, 1, 1, 16, 16}, &step);
    const struct array *inputs[] = {layer->q, layer->k, layer->v, layer->a};
    for (int i = 0; i < COUNT(inputs); i++) {
        PUT(NAN, inputs[i], 19);
        PUT(NAN, inputs[i], 38);
        PUT(NAN, inputs[i], 42);
    }
    RUN(layer->call, attn_recur, &layer->batch, &layer->args);
    expect_layer(layer);
}

START_TEST(corrupted_steps) {
    uint64_t random = harness.seed + _i;
    for (int round = 0; round < 16; round++) {
        struct state_step step = STEP(&random, _i, 2, 19, 1, 18);
        const struct step_fault want = corrupt_step(&random, &step);
        check_layer(FORM_PACKED,
                    &(struct layer_setup){round % MODELS, ATTN_F16, ATTN_F32, 1, 2, 16, 24}, &step);
        expect_fault(NULL, want.fault, want.index, want.value, want.argument);
    }
}

START_TEST(nothing_to_recur) {
    uint64_t random = harness.seed;
    const struct layer_setup setup = {MODEL_GDN, ATTN_F16, ATTN_F32, 1, 1, 8, 8};
    struct state_step step = STEP(&random, SLOTS_DRAFTS, 0, 0);
    check_layer(FORM_PACKED, &setup, &step);
    step = (struct state_step){.rows = 20, .pool_slots = 1};
    check_layer(FORM_PACKED, &setup, &step);
}

static attn_recur_args valid_arguments(void) {
    return (attn_recur_args){sizeof(attn_recur_args),
                             .q = TENSOR(ATTN_F16, 4, 2, 8),
                             .k = TENSOR(ATTN_F16, 4, 2, 8),
                             .v = TENSOR(ATTN_F16, 4, 4, 6),
                             .a = TENSOR(ATTN_F32, 4, 4),
                             .b = TENSOR(ATTN_F16, 4, 4),
                             .state = TENSOR(ATTN_F32, 3, 4, 6, 8),
                             .out = TENSOR(ATTN_F16, 4, 4, 6)};
}

START_TEST(bad_batches) {
    const attn_recur_args recurrence = valid_arguments();
    const attn_state_batch good = {sizeof good, .read_slots = LIST(ATTN_I32, -1, -1).tensor};
#define EXPECT_BATCH_REFUSED(argument, ...)                                                        \
    do {                                                                                           \
        attn_state_batch batch = good;                                                             \
        __VA_ARGS__;                                                                               \
        EXPECT_REFUSED(argument, attn_recur, &batch, &recurrence);                                 \
    } while (0)
    CALL(attn_recur, harness.ctx, &good, &recurrence, harness.stream);
    EXPECT_REFUSED("batch", attn_recur, NULL, &recurrence);
    EXPECT_BATCH_REFUSED("batch.flags", batch.flags = 2);
    EXPECT_BATCH_REFUSED("batch.read_slots", batch.read_slots = NULL);
    EXPECT_BATCH_REFUSED("batch.read_slots", batch.read_slots = TENSOR(ATTN_I32, 2, 2));
    EXPECT_BATCH_REFUSED("batch.read_slots", batch.accepted = TENSOR(ATTN_I32, 2));
    EXPECT_BATCH_REFUSED("batch.q_offsets", batch.read_slots = TENSOR(ATTN_I32, 3));
    EXPECT_BATCH_REFUSED("batch.q_offsets", batch.q_offsets = TENSOR(ATTN_I32, 2));
    EXPECT_BATCH_REFUSED("batch.has_state", batch.has_state = TENSOR(ATTN_F32, 2));
    EXPECT_BATCH_REFUSED("batch.write_slots", batch.write_slots = TENSOR(ATTN_I32, 3, 2));
    EXPECT_BATCH_REFUSED("batch.write_after", batch.write_after = TENSOR(ATTN_I32, 2, 2));
    harness_sync();
}

#define EXPECT_RECURRENCE_REFUSED(field, value)                                                    \
    EXPECT_FIELD_REFUSED(recurrence, field, value, attn_recur, &batch)

START_TEST(bad_recurrences) {
    const attn_state_batch batch = {sizeof batch, .read_slots = TENSOR(ATTN_I32, 2)};
    attn_recur_args recurrence = valid_arguments();
    EXPECT_REFUSED("recurrence", attn_recur, &batch, NULL);
    EXPECT_RECURRENCE_REFUSED(flags, 1U << 31);
    EXPECT_RECURRENCE_REFUSED(rule, 2);
    EXPECT_RECURRENCE_REFUSED(decay, 4);
    EXPECT_RECURRENCE_REFUSED(q, TENSOR(ATTN_E4M3, 4, 2, 8));
    EXPECT_RECURRENCE_REFUSED(q, TENSOR(ATTN_F16, 4, 0, 8));
    EXPECT_RECURRENCE_REFUSED(k, TENSOR(ATTN_F16, 4, 1, 8));
    EXPECT_RECURRENCE_REFUSED(v, TENSOR(ATTN_F16, 4, 3, 6));
    EXPECT_RECURRENCE_REFUSED(v, TENSOR(ATTN_BF16, 4, 4, 6));
    EXPECT_RECURRENCE_REFUSED(a, NULL);
    EXPECT_RECURRENCE_REFUSED(a, TENSOR(ATTN_F32, 4, 4, 6));
    EXPECT_RECURRENCE_REFUSED(b, NULL);
    EXPECT_RECURRENCE_REFUSED(a_log, TENSOR(ATTN_F32, 2));
    EXPECT_RECURRENCE_REFUSED(dt_bias, TENSOR(ATTN_F32, 4, 8));
    EXPECT_RECURRENCE_REFUSED(skip, TENSOR(ATTN_I32, 4));
    EXPECT_RECURRENCE_REFUSED(state, TENSOR(ATTN_F32, 3, 4, 8, 6));
    EXPECT_RECURRENCE_REFUSED(state, STRIDED(ATTN_F32, AXES(3, 4, 6, 8), AXES(0, 48, 8, 1)));
    EXPECT_RECURRENCE_REFUSED(out, recurrence.v);
    EXPECT_RECURRENCE_REFUSED(scale, NAN);

    /* Fields that the rule or the decay would not read. */
    EXPECT_RECURRENCE_REFUSED(lower_bound, -5);
    EXPECT_RECURRENCE_REFUSED(dt_min, 1);
    EXPECT_RECURRENCE_REFUSED(dt_max, 1);
    recurrence.decay = ATTN_DECAY_LOG;
    EXPECT_RECURRENCE_REFUSED(a_log, TENSOR(ATTN_F32, 4));
    EXPECT_RECURRENCE_REFUSED(dt_bias, TENSOR(ATTN_F32, 4));
    recurrence.decay = ATTN_DECAY_SIGMOID;
    EXPECT_RECURRENCE_REFUSED(lower_bound, 1);
    recurrence = valid_arguments();
    recurrence.rule = ATTN_RULE_MAMBA2;
    recurrence.b = NULL;
    recurrence.dt_min = 2;
    EXPECT_RECURRENCE_REFUSED(b, TENSOR(ATTN_F16, 4, 4));
    EXPECT_RECURRENCE_REFUSED(a, TENSOR(ATTN_F32, 4, 4, 8));
    EXPECT_RECURRENCE_REFUSED(decay, ATTN_DECAY_LOG);
    EXPECT_RECURRENCE_REFUSED(flags, ATTN_RECUR_DOUBLE_BETA);
    EXPECT_RECURRENCE_REFUSED(dt_min, -1);
    EXPECT_RECURRENCE_REFUSED(dt_max, 1);
}

static attn_tier tier_of(attn_recur_config config) {
    config.struct_size = sizeof config;
    attn_support support = {.struct_size = sizeof support};
    const attn_status status = attn_recur_query(&harness.target, &config, &support, &call_error);
    return status == ATTN_OK ? support.tier : ATTN_TIER_ANY;
}

START_TEST(recurrent_queries) {
    const attn_arch arch = harness.target.arch;
    const attn_tier of_f16 = arch == ATTN_ARCH_CPU ? ATTN_TIER_PLAIN : ATTN_TIER_TUNED;
    const attn_tier of_bf16 = arch >= ATTN_ARCH_SM80 ? ATTN_TIER_TUNED : ATTN_TIER_PLAIN;
    const struct {
        attn_recur_config config;
        attn_tier tier;
    } cases[] = {
        {{.qk_dim = 128, .dtype = ATTN_F16}, of_f16},
        {{.qk_dim = 96, .v_dim = 192, .dtype = ATTN_BF16, .channel_a_dtype = ATTN_BF16}, of_bf16},
        {{.qk_dim = 128, .dtype = ATTN_F16, .channel_a_dtype = ATTN_F32}, ATTN_TIER_PLAIN},
        {{.qk_dim = 128, .dtype = ATTN_F32}, ATTN_TIER_PLAIN},
        {{.qk_dim = 256, .dtype = ATTN_F16}, ATTN_TIER_PLAIN},
        {{.qk_dim = 128, .v_dim = 12, .dtype = ATTN_F16}, ATTN_TIER_PLAIN},
        {{.qk_dim = 257, .dtype = ATTN_F16}, ATTN_TIER_ANY},
        {{.qk_dim = 128, .dtype = ATTN_F16, .state_dtype = ATTN_I8}, ATTN_TIER_ANY},
        {{.rule = ATTN_RULE_MAMBA2, .qk_dim = 8, .dtype = ATTN_F16, .channel_a_dtype = ATTN_F16},
         ATTN_TIER_ANY},
    };
    for (int i = 0; i < COUNT(cases); i++)
        EXPECT(tier_of(cases[i].config) == cases[i].tier, "case %d has another tier", i);
}

Suite *recur_suite(void) {
    Suite *suite = suite_create("recur");
    suite_add_forms(suite, mixed_steps);
    suite_add_forms(suite, steps_without_offsets);
    suite_add_sanitized(suite, every_pool, 3);
    suite_add(suite, options, FLOAT_TYPES);
    suite_add_range(suite, many_requests, 0, MODELS, SANITIZED_BUT_FOR_RACES);
    suite_add_sanitized(suite, laps_of_the_ring, 2 * MODELS);
    suite_add(suite, cut_at_random, MODELS);
    suite_add(suite, a_bf16_state_loses_only_what_its_rounding_does, MODELS);
    suite_add(suite, a_bf16_state_loses_no_more_in_prefill, 2 * MODELS);
    suite_add(suite, no_drift, MODELS + 1);
    suite_add(suite, little_drift_where_tokens_add_almost_nothing, 1);
    suite_add(suite, a_request_does_not_depend_on_the_others, 2 * MODELS);
    suite_add(suite, a_nan_stays_in_its_request, MODELS);
    suite_add_sanitized(suite, corrupted_steps, SLOT_USES);
    suite_add(suite, nothing_to_recur, 1);
    suite_add(suite, bad_batches, 1);
    suite_add(suite, bad_recurrences, 1);
    suite_add(suite, recurrent_queries, 1);
    return suite;
}
