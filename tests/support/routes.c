/* Taking a problem to each kernel that can run it. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>

#include "support/trial.h"

static void set_unless(bool allowed, const char *variable) {
    if (allowed)
        unsetenv(variable);
    else
        setenv(variable, "1", 1);
}

void problem_set_environment(const struct problem *problem) {
    set_unless(problem->short_batches, "ATTN_NO_SHORT_BATCHES");
    set_unless(problem->expands, "ATTN_NO_EXPANSION");
}

static uint64_t scratch_bytes(const struct problem *problem) {
    attn_target target = harness.target;
    target.workers = MIN(target.workers, problem->workers);
    const attn_config config = problem_config(problem);
    attn_support support = {.struct_size = sizeof support};
    problem_set_environment(problem);
    CALL(attn_query, &target, &config, &support);
    return support.scratch_bytes;
}

/* On few workers tiles are so slow that even a short request is worth expanding. */
static void add_expanding_route(const struct problem *problem, struct routes *routes) {
    struct problem own = *problem;
    own.workers = own.workers ? own.workers : 2;
    struct problem expanding = own;
    expanding.expands = true;
    if (scratch_bytes(&expanding) != scratch_bytes(&own))
        routes->each[routes->count++] = expanding;
}

static struct routes find_routes(const struct problem *problem, int most_queries) {
    struct problem ways[] = {*problem, *problem, *problem};
    ways[1].max_q_len = MAX(1, MIN(most_queries, problem_batches(problem).longest_q));
    ways[2].options |= problem->selects_slots ? 0 : ANNOUNCE_MASK;

    struct routes routes = {0};
    attn_support reached[COUNT(ways)];
    bool plain = false;
    for (int i = 0; i < COUNT(ways); i++) {
        const attn_config config = problem_config(&ways[i]);
        attn_support *support = &reached[routes.count];
        *support = (attn_support){.struct_size = sizeof *support};
        CALL(attn_query, &harness.target, &config, support);
        plain |= support->tier == ATTN_TIER_PLAIN;
        int same = 0;
        while (strcmp(reached[same].kernel, support->kernel) != 0)
            same++;
        if (same == routes.count)
            routes.each[routes.count++] = ways[i];
    }
    if (!plain) {
        routes.each[routes.count] = *problem;
        routes.each[routes.count++].options |= SHIFT_Q;
    }
    if (harness.target.arch == ATTN_ARCH_SM90 && problem_batches(problem).longest_q > 1) {
        routes.each[routes.count] = *problem;
        routes.each[routes.count++].short_batches = true;
    }
    add_expanding_route(problem, &routes);
    return routes;
}

struct routes problem_routes(const struct problem *problem) {
    return find_routes(problem, ATTN_MAX_TOKENS);
}

/* The most queries of a request that every decode kernel takes. */
static int decode_queries(const struct problem *problem) {
    const struct problem p = problem_resolve(problem);
    int32_t count = 0;
    int rows = ATTN_MAX_TOKENS;
    CALL(attn_variant_count, &harness.target, &count);
    for (int i = 0; i < count; i++) {
        attn_variant variant = {.struct_size = sizeof variant};
        CALL(attn_variant_describe, &harness.target, i, &variant);
        rows = variant.max_rows ? MIN(rows, variant.max_rows) : rows;
    }
    return rows / (p.q_heads / p.kv_heads);
}

static attn_graph *capture(const struct trial *trial) {
    const attn_stream stream = graph_begin(trial->ctx);
    trial_launch(trial, stream);
    return graph_end(trial->ctx, stream);
}

/* Whether two batches agree in the fields that are passed by value, which a captured graph
 * freezes. */
static bool same_values(const attn_batch *a, const attn_batch *b) {
    return a->requests == b->requests && a->q_len == b->q_len && a->kv_len == b->kv_len;
}

void problem_check(const struct problem *problem) {
    const int mark = scope_mark();
    struct trial *trial = trial_open(problem);
    attn_graph *graph = NULL;
    attn_batch captured = {0};
    for (int batch = 0; batch < trial->batches.count; batch++) {
        const uint64_t bits = trial_check(trial, batch);
        if (harness.options.device == ATTN_DEVICE_CPU)
            continue;
        if (!graph || !same_values(&captured, &trial->batch))
            graph = capture(trial);
        captured = trial->batch;
        trial_clear(trial);
        CALL(attn_graph_launch, graph, harness.stream);
        EXPECT(trial_fetch(trial) == bits, "the replay's bits differ from the eager run's");
    }
    scope_release(mark);
}

void problem_each_route(const struct problem *problem, void (*check)(const struct problem *)) {
    const struct routes routes = find_routes(problem, decode_queries(problem));
    const int mark = scope_mark();
    for (int i = 0; i < routes.count; i++) {
        check(&routes.each[i]);
        scope_release(mark);
    }
}

void problem_check_routes(const struct problem *problem) {
    problem_each_route(problem, problem_check);
}

/* Check gives a test nothing but an index, so all tables' problems are numbered here. */
static const struct problem *listed[1024];

START_TEST(listed_problem) {
    problem_check_routes(listed[_i]);
}

void suite_add_problems(Suite *suite, const char *name, const struct problem *table, int count,
                        bool sanitize) {
    static TTest tests[COUNT(listed)];
    static int next;
    assert(next + count <= COUNT(listed));
    tests[next] = *listed_problem;
    tests[next].name = name;
    suite_add_range(suite, &tests[next], next, next + count, sanitize ? SANITIZED : UNSANITIZED);
    for (int i = 0; i < count; i++)
        listed[next++] = &table[i];
}
