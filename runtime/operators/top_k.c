/* attn_top_k. */
#include "operators/top_k.h"

#include <math.h>

#include "operators/operator.h"

/* ---- On the CPU ---- */

static uint32_t candidate_rank(const struct candidates *candidates, int32_t i) {
    if (candidates->forces_last && i == candidates->count - 1)
        return UINT32_MAX;
    const float score = float_load(candidates->scores, candidates->dtype, i);
    return rank_of_bits(isnan(score) ? CANONICAL_NAN : f32_bits(score + 0.0F));
}

/* The k-th highest rank, and how many candidates of just that rank are among the best k. */
struct threshold {
    uint32_t rank;
    int32_t ties;
};

/* For 0 < k <= candidates->count. */
static struct threshold threshold_of(const struct candidates *candidates, int32_t k) {
    struct threshold found = {0, k};
    uint32_t decided = 0; /* a mask of the bits of found.rank that are known */
    for (int32_t pass = 0; pass < RADIX_PASSES; pass++) {
        const int32_t shift = digit_shift(pass);
        int32_t counts[RADIX_BINS] = {0};
        for (int32_t i = 0; i < candidates->count; i++) {
            const uint32_t rank = candidate_rank(candidates, i);
            if ((rank & decided) == found.rank)
                counts[(rank >> shift) % RADIX_BINS]++;
        }
        uint32_t digit = RADIX_BINS - 1;
        for (; digit > 0 && counts[digit] < found.ties; digit--)
            found.ties -= counts[digit];
        found.rank |= digit << shift;
        decided = UINT32_MAX << shift;
    }
    return found;
}

void select_on_cpu(const struct candidates *candidates, int32_t k, list_store *store,
                   const void *list) {
    struct threshold least = {0, k};
    if (k > 0 && k < candidates->count)
        least = threshold_of(candidates, k);
    int32_t place = 0;
    for (int32_t i = 0; i < candidates->count && place < k; i++) {
        const uint32_t rank = candidate_rank(candidates, i);
        if (rank > least.rank || (rank == least.rank && least.ties-- > 0))
            store(list, place++, i);
    }
    for (; place < k; place++)
        store(list, place, -1);
}

struct row_job {
    const struct top_k_params *params;
    struct top_k_row row;
};

static void store_in_row(const void *data, int32_t place, int32_t candidate) {
    const struct row_job *job = data;
    top_k_store(job->params, &job->row, place, candidate);
}

static void select_row(const void *data, int64_t number) {
    const struct row_job job = {data, top_k_row_of(data, (int32_t)number)};
    select_on_cpu(&job.row.candidates, job.params->indices.columns, store_in_row, &job);
}

static void run_on_cpu(const attn_ctx *ctx, const void *data) {
    const struct top_k_params *params = data;
    for_each_item(ctx, select_row, params, params->scores.rows,
                  SELECT_SCORE_NS * params->scores.columns);
}

/* ---- On a GPU ---- */

enum {
    FEWEST_THREADS = 128,        /* of a block */
    FEWEST_SHARED_COLUMNS = 8192 /* for each block of a cluster, to repay its barriers */
};

struct op_launch select_launch(const attn_target *target, bool has_clusters, int32_t kernel,
                               int64_t lists, int32_t columns) {
    if (columns <= SELECT_WARP_SCORES) {
        const int32_t warps = FEWEST_THREADS / WARP_THREADS;
        return launch_blocks(kernel, (lists + warps - 1) / warps, FEWEST_THREADS);
    }
    /* A cluster shares a row while SMs would otherwise be idle. */
    int32_t blocks = 1;
    while (has_clusters && blocks < SELECT_MOST_BLOCKS && 2 * blocks * lists <= target->workers &&
           columns >= 2 * blocks * FEWEST_SHARED_COLUMNS)
        blocks *= 2;
    /* Few lists are done sooner by more warps, which then hold fewer scores each. */
    const int32_t lane_scores = SELECT_LANE_SCORES / (lists <= target->workers ? 4 : 1);
    int32_t threads = FEWEST_THREADS;
    while (threads < SELECT_MOST_THREADS && threads * lane_scores < columns)
        threads *= 2;
    const bool is_long = columns > blocks * threads * SELECT_LANE_SCORES;
    struct op_launch launch = launch_blocks(kernel + is_long, lists * blocks, threads);
    launch.cluster_blocks = blocks > 1 ? (uint32_t)blocks : 0;
    return launch;
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    const struct matrix_view *scores = &((const struct top_k_params *)data)->scores;
    launches[0] = select_launch(target, false, 0, scores->rows, scores->columns);
}

static void plan_sm90_launches(const attn_target *target, const void *data,
                               struct op_launch *launches) {
    const struct matrix_view *scores = &((const struct top_k_params *)data)->scores;
    launches[0] = select_launch(target, true, 0, scores->rows, scores->columns);
}

const struct op top_k_op = {
    .run_on_cpu = run_on_cpu,
    .plan_launches = plan_launches,
    .plan_sm90_launches = plan_sm90_launches,
    .kernels = {{.name = "attn_top_k_kernel"}, {.name = "attn_top_k_long"}},
};

/* ---- Arguments ---- */

static attn_status view_matrix(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                               struct tensor_rule rule, struct matrix_view *view,
                               attn_error *error) {
    TRY(tensor_check(ctx, name, tensor, &rule, error));
    if (tensor)
        *view = (struct matrix_view){.base = tensor_base(tensor),
                                     .row_stride = tensor->steps[0],
                                     .column_stride = tensor->steps[1],
                                     .rows = (int32_t)tensor->desc.shape[0],
                                     .columns = (int32_t)tensor->desc.shape[1],
                                     .dtype = tensor->desc.dtype};
    return ATTN_OK;
}

static attn_status view_candidates(const attn_ctx *ctx, const attn_top_k_args *given,
                                   struct top_k_params *params, attn_error *error) {
    const struct tensor_rule rule = {TENSOR_CHANNELS, FLOAT_DTYPES, 2, {ANY_EXTENT, ANY_EXTENT}};
    TRY(view_matrix(ctx, "ranking.scores", given->scores, rule, &params->scores, error));
    TRY(check_range("ranking.scores: shape[1]", params->scores.columns, 0, ATTN_MAX_KV_LEN, error));
    if (given->ends && given->lengths)
        return fail(error, ATTN_INVALID_ARGUMENT, "ranking.lengths: must be NULL beside ends");
    const int32_t rows = params->scores.rows;
    TRY(view_indices(ctx, "ranking.starts", given->starts, rows, TENSOR_OPTIONAL, &params->starts,
                     error));
    TRY(view_indices(ctx, "ranking.ends", given->ends, rows, TENSOR_OPTIONAL, &params->ends,
                     error));
    return view_indices(ctx, "ranking.lengths", given->lengths, rows, TENSOR_OPTIONAL,
                        &params->lengths, error);
}

static attn_status view_numbering(const attn_ctx *ctx, const attn_top_k_args *given,
                                  struct top_k_params *params, attn_error *error) {
    const int32_t rows = params->scores.rows;
    TRY(view_indices(ctx, "ranking.offsets", given->offsets, rows, TENSOR_OPTIONAL,
                     &params->offsets, error));
    TRY(check_range("ranking.page_size", given->page_size, 0, ATTN_MAX_KV_LEN, error));
    if (!given->pages && (given->page_rows || given->page_size))
        return fail(error, ATTN_INVALID_ARGUMENT, "ranking.%s: needs pages",
                    given->page_rows ? "page_rows" : "page_size");
    params->page_size = radix_of(max32(1, given->page_size));
    const struct tensor_rule rule = {
        TENSOR_OPTIONAL, DTYPE_BIT(ATTN_I32), 2, {ANY_EXTENT, ANY_EXTENT}};
    TRY(view_matrix(ctx, "ranking.pages", given->pages, rule, &params->pages, error));
    return view_indices(ctx, "ranking.page_rows", given->page_rows, rows, TENSOR_OPTIONAL,
                        &params->page_rows, error);
}

static attn_status view_results(const attn_ctx *ctx, const attn_top_k_args *given,
                                struct top_k_params *params, attn_error *error) {
    struct tensor_rule rule = {TENSOR_OUTPUT, INDEX_DTYPES, 2, {params->scores.rows, ANY_EXTENT}};
    TRY(view_matrix(ctx, "ranking.indices", given->indices, rule, &params->indices, error));
    TRY(check_range("ranking.indices: shape[1]", params->indices.columns, 0, ATTN_MAX_KV_LEN,
                    error));
    rule.flags |= TENSOR_OPTIONAL;
    rule.dtypes = DTYPE_BIT(params->scores.dtype);
    rule.shape[1] = params->indices.columns;
    return view_matrix(ctx, "ranking.values", given->values, rule, &params->values, error);
}

attn_status attn_top_k(attn_ctx *ctx, const attn_top_k_args *ranking, attn_stream stream,
                       attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    attn_top_k_args given;
    TRY(STRUCT_READ("ranking", ranking, &given, error));
    struct top_k_params params = {.workers = ctx->target.workers, .fault = ctx->device_fault};
    TRY(view_candidates(ctx, &given, &params, error));
    TRY(view_numbering(ctx, &given, &params, error));
    TRY(view_results(ctx, &given, &params, error));
    const struct operand operands[] = {
        {"ranking.indices", given.indices, OPERAND_WRITTEN},
        {"ranking.values", given.values, OPERAND_WRITTEN},
        {"ranking.scores", given.scores, 0},
        {"ranking.starts", given.starts, 0},
        {"ranking.ends", given.ends, 0},
        {"ranking.lengths", given.lengths, 0},
        {"ranking.offsets", given.offsets, 0},
        {"ranking.pages", given.pages, 0},
        {"ranking.page_rows", given.page_rows, 0},
    };
    TRY(check_overlaps(OPERANDS(operands), error));
    if (params.indices.columns == 0)
        return ATTN_OK;
    return operate(ctx, &top_k_op, &params, stream, error);
}
