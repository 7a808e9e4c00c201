#include "operators/index_problem.h"

#include <string.h>

attn_dtype index_k_dtype(const struct index_case *spec) {
    return spec->k_dtype ? spec->k_dtype : spec->q_dtype;
}

static int pages_for(int keys, int page_size) {
    return (keys + page_size - 1) / page_size;
}

/* ---- The cache ---- */

int index_slot(const struct index_problem *problem, int request, int key) {
    const int size = problem->page_size;
    const attn_layout layout = problem->spec.layout;
    if (layout == ATTN_LAYOUT_RAGGED)
        return problem->first_ids[request] + key;
    if (layout == ATTN_LAYOUT_PADDED)
        return (int)GET(problem->rows, request) * size + key;
    const int page = layout == ATTN_LAYOUT_TABLE
                         ? (int)GET(problem->pages, request, key / size)
                         : (int)GET(problem->pages, problem->first_ids[request] + key / size);
    return page >= 0 && page < problem->pool_pages ? page * size + key % size : -1;
}

char *index_slot_at(const struct index_problem *problem, const struct array *pool, int slot) {
    if (problem->spec.layout == ATTN_LAYOUT_RAGGED)
        return AT(pool, slot);
    return AT(pool, slot / problem->page_size, slot % problem->page_size);
}

static void add_pools(struct index_problem *problem) {
    const struct index_case *spec = &problem->spec;
    struct axes shape = spec->layout == ATTN_LAYOUT_RAGGED
                            ? AXES(problem->page_size, 1, spec->dim)
                            : AXES(problem->pool_pages, problem->page_size, 1, spec->dim);
    problem->k = operand(problem->call, "k", INPUT, index_k_dtype(spec), shape);
    buffer_poison(problem->k->buffer);
    shape.at[--shape.rank] = 0;
    if (spec->scales) {
        problem->k_scales = operand(problem->call, "k_scales", ANY_STRIDES, spec->scales, shape);
        buffer_poison(problem->k_scales->buffer);
    }
    problem->k_scale = 0.5;
}

static void add_page_lists(struct index_problem *problem, uint64_t *random) {
    const struct index_case *spec = &problem->spec;
    const int *first_ids = problem->first_ids;
    const bool is_table = spec->layout == ATTN_LAYOUT_TABLE;
    const int columns = pages_for(problem->longest, spec->page_size);
    problem->pages = operand(problem->call, "pages", ANY_STRIDES, ATTN_I32,
                             is_table ? AXES(spec->count, columns) : AXES(first_ids[spec->count]));
    const int *order = random_order(random, problem->pool_pages);
    int64_t *starts = scope_alloc(spec->count * sizeof *starts);
    for (int request = 0; request < spec->count; request++) {
        starts[request] = first_ids[request];
        for (int id = first_ids[request]; id < first_ids[request + 1]; id++) {
            if (is_table)
                PUT(order[id], problem->pages, request, id - first_ids[request]);
            else
                PUT(order[id], problem->pages, id);
        }
    }
    if (!is_table)
        problem->starts = operand_list(problem->call, "starts", spec->count, starts);
}

static void add_cache(struct index_problem *problem) {
    const struct index_case *spec = &problem->spec;
    const int ids = problem->first_ids[spec->count];
    uint64_t random = harness.seed;
    if (spec->layout == ATTN_LAYOUT_RAGGED) {
        problem->pool_pages = 1;
        problem->page_size = ids + 1;
    } else if (spec->layout == ATTN_LAYOUT_PADDED) {
        problem->pool_pages = spec->count + 1;
        problem->page_size = problem->longest + 1;
        const int *order = random_order(&random, problem->pool_pages);
        problem->rows = operand(problem->call, "rows", ANY_STRIDES, ATTN_I32, AXES(spec->count));
        for (int request = 0; request < spec->count; request++)
            PUT(order[request], problem->rows, request);
    } else {
        problem->pool_pages = ids + 1;
        problem->page_size = spec->page_size;
        add_page_lists(problem, &random);
    }
    add_pools(problem);
    problem->cache = (attn_cache){.struct_size = sizeof(attn_cache),
                                  .layout = spec->layout,
                                  .k = problem->k->tensor,
                                  .pages = tensor_of(problem->pages),
                                  .starts = tensor_of(problem->starts),
                                  .rows = tensor_of(problem->rows),
                                  .k_scale = (float)problem->k_scale,
                                  .k_scales = tensor_of(problem->k_scales)};
}

/* ---- Data ---- */

static void fill(const struct index_case *spec, uint64_t *random, attn_dtype dtype, char *at,
                 int count) {
    if (!spec->integers)
        random_noise(random, dtype, at, count);
    for (int i = 0; spec->integers && i < count; i++)
        number_store(dtype, at + i * number_size(dtype), random_below(random, 3) - 1);
}

/* Some ends lie outside the request's keys, and some ranges are empty. */
static void fill_limits(const struct index_problem *problem, uint64_t *random, int row, int keys) {
    const int end = random_below(random, keys + keys / 4 + 8) - 4;
    if (problem->spec.visibility == SEEN_BY_COUNTS) {
        PUT(end, problem->limits, row);
    } else if (problem->spec.visibility == SEEN_BY_RANGES) {
        PUT(random_below(random, keys / 2 + 8) - 4, problem->limits, row, 0);
        PUT(end, problem->limits, row, 1);
    }
}

static void fill_request(const struct index_problem *problem, int request) {
    const struct index_case *spec = &problem->spec;
    const struct index_lengths lengths = spec->requests[request];
    uint64_t random = harness.seed + ((uint64_t)lengths.q_len << 32) + lengths.kv_len;
    for (int key = 0; key < lengths.kv_len; key++) {
        const int slot = index_slot(problem, request, key);
        fill(spec, &random, problem->k->dtype, index_slot_at(problem, problem->k, slot), spec->dim);
        if (spec->scales)
            fill(spec, &random, spec->scales, index_slot_at(problem, problem->k_scales, slot), 1);
    }
    for (int row = problem->first_rows[request]; row < problem->first_rows[request + 1]; row++) {
        for (int head = 0; head < spec->heads; head++) {
            fill(spec, &random, spec->q_dtype, AT(problem->q, row, head), spec->dim);
            if (spec->weights)
                fill(spec, &random, spec->weights, AT(problem->weights, row, head), 1);
        }
        fill_limits(problem, &random, row, lengths.kv_len);
    }
}

struct index_range index_seen(const struct index_problem *problem, int request, int row) {
    const int keys = problem->spec.requests[request].kv_len;
    struct index_range seen = {0, keys - (problem->first_rows[request + 1] - row) + 1};
    if (problem->spec.visibility == SEEN_BY_COUNTS)
        seen.hi = (int)GET(problem->limits, row);
    if (problem->spec.visibility == SEEN_BY_RANGES)
        seen = (struct index_range){(int)GET(problem->limits, row, 0),
                                    (int)GET(problem->limits, row, 1)};
    seen = (struct index_range){MAX(seen.lo, 0), MIN(seen.hi, keys)};
    return seen.lo < seen.hi ? seen : (struct index_range){0, 0};
}

/* ---- The call ---- */

static void add_lengths(struct index_problem *problem) {
    const struct index_case *spec = &problem->spec;
    const int count = spec->count;
    const int id_keys = spec->layout == ATTN_LAYOUT_RAGGED ? 1 : MAX(1, spec->page_size);
    int64_t *offsets = scope_alloc((count + 1) * sizeof *offsets);
    int64_t *lengths = scope_alloc((count + 1) * sizeof *lengths);
    problem->first_rows = scope_alloc((count + 1) * sizeof(int));
    problem->first_ids = scope_alloc((count + 1) * sizeof(int));
    offsets[0] = problem->first_rows[0] = problem->first_ids[0] = 0;
    for (int i = 0; i < count; i++) {
        const struct index_lengths request = spec->requests[i];
        lengths[i] = request.kv_len;
        offsets[i + 1] = problem->first_rows[i + 1] = problem->first_rows[i] + request.q_len;
        problem->first_ids[i + 1] = problem->first_ids[i] + pages_for(request.kv_len, id_keys);
        problem->longest = MAX(problem->longest, request.kv_len);
    }
    problem->tokens = problem->first_rows[count] + spec->spare_rows;
    problem->kv_lens = operand_list(problem->call, "kv_lens", count, lengths);
    if (!spec->no_offsets)
        problem->q_offsets = operand_list(problem->call, "q_offsets", count + 1, offsets);
}

static void add_rows(struct index_problem *problem) {
    const struct index_case *spec = &problem->spec;
    struct call *call = problem->call;
    const int tokens = problem->tokens;
    problem->q = operand(call, "q", INPUT, spec->q_dtype, AXES(tokens, spec->heads, spec->dim));
    if (spec->weights)
        problem->weights =
            operand(call, "weights", ANY_STRIDES, spec->weights, AXES(tokens, spec->heads));
    if (spec->visibility != SEEN_CAUSALLY)
        problem->limits =
            operand(call, "limits", ANY_STRIDES, ATTN_I32,
                    spec->visibility == SEEN_BY_COUNTS ? AXES(tokens) : AXES(tokens, 2));
    problem->lists = spec->block_size ? spec->heads : 1;
    const int columns = pages_for(problem->longest, MAX(1, spec->block_size));
    problem->selected = operand(call, "selected", OUTPUT | ANY_STRIDES, ATTN_I32,
                                AXES(tokens, problem->lists, spec->k));
    problem->scores =
        operand(call, "scores", OUTPUT, ATTN_F32, AXES(tokens, problem->lists, columns));
}

struct index_problem *index_problem_new(enum form form, const struct index_case *spec) {
    set_subject("%s on %s, %d heads of %d, blocks of %d, layout %u, pages of %d, visibility %d",
                attn_dtype_name(spec->q_dtype), attn_dtype_name(index_k_dtype(spec)), spec->heads,
                spec->dim, spec->block_size, spec->layout, spec->page_size, (int)spec->visibility);
    struct call *call = call_new(form);
    struct index_problem *problem = scope_alloc(sizeof *problem);
    *problem = (struct index_problem){.spec = *spec, .call = call};
    add_lengths(problem);
    add_cache(problem);
    add_rows(problem);
    for (int request = 0; request < spec->count; request++)
        fill_request(problem, request);
    const attn_tensor *limits = tensor_of(problem->limits);
    problem->args =
        (attn_index_args){.struct_size = sizeof(attn_index_args),
                          .flags = spec->flags,
                          .q_offsets = tensor_of(problem->q_offsets),
                          .kv_lens = problem->kv_lens->tensor,
                          .q = problem->q->tensor,
                          .weights = tensor_of(problem->weights),
                          .key_counts = spec->visibility == SEEN_BY_COUNTS ? limits : NULL,
                          .key_ranges = spec->visibility == SEEN_BY_RANGES ? limits : NULL,
                          .selected = problem->selected->tensor,
                          .block_size = spec->block_size,
                          .max_kv_len = problem->longest};
    return problem;
}

static void fill_lists(const struct array *lists, double value) {
    for (int row = 0; row < lists->shape.at[0]; row++)
        for (int list = 0; list < lists->shape.at[1]; list++)
            for (int column = 0; column < lists->shape.at[2]; column++)
                PUT(value, lists, row, list, column);
}

void index_run_again(struct index_problem *problem) {
    fill_lists(problem->selected, -2);
    if (problem->args.scores)
        fill_lists(problem->scores, UNWRITTEN_SCORE);
    RUN(problem->call, attn_index, &problem->cache, &problem->args);
    buffer_expect_guards(problem->scratch.buffer, "scratch");
}

void index_run(struct index_problem *problem, bool with_scores, int round_tokens) {
    const struct index_case *spec = &problem->spec;
    const attn_index_config config = {.struct_size = sizeof config,
                                      .heads = spec->heads,
                                      .dim = spec->dim,
                                      .q_dtype = spec->q_dtype,
                                      .k_dtype = spec->k_dtype,
                                      .block_size = spec->block_size,
                                      .max_tokens = round_tokens,
                                      .max_kv_len = with_scores ? 0 : problem->longest};
    attn_support support = {sizeof support};
    CALL(attn_index_query, &harness.target, &config, &support);
    problem->scratch = array_new(ATTN_U8, AXES((int64_t)support.scratch_bytes));
    buffer_upload(problem->scratch.buffer);
    problem->args.scores = with_scores ? problem->scores->tensor : NULL;
    problem->args.scratch = problem->scratch.tensor;
    index_run_again(problem);
}
