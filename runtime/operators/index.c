/* attn_index and attn_index_query: scratch, rounds, the choice of kernels, and their launches. */
#include "operators/index.h"

#include <stdio.h>

#include "core/architecture.h"
#include "core/choice.h"
#include "core/config.h"
#include "operators/operator.h"
#include "operators/top_k.h"

enum {
    TILE_DIMS = 3, /* each family of tensor-core kernels has one for 64, 128 and 256 channels */
    FEWEST_TILE_DIM = 64,
    MOST_TILE_DIM = 256
};

enum index_kernel {
    KERNEL_PLAN = 0,
    KERNEL_SELECT = 1,
    KERNEL_SELECT_LONG = 2,
    KERNEL_SHORTLISTS = 3,
    KERNEL_PLAIN = 4,
    KERNELS_MMA_F16 = 5,
    KERNELS_MMA_BF16 = KERNELS_MMA_F16 + TILE_DIMS,
    KERNELS_WGMMA_F16 = KERNELS_MMA_BF16 + TILE_DIMS,
    KERNELS_WGMMA_BF16 = KERNELS_WGMMA_F16 + TILE_DIMS,
    KERNELS_WGMMA_E4M3 = KERNELS_WGMMA_BF16 + TILE_DIMS
};

/* ---- Scratch ----
 *
 * It holds the totals, then for each query of a round a tile and a record, and then their scores,
 * unless the caller has a tensor for those. What is left may hold shortlists. */

enum {
    MOST_SCRATCH_BYTES = 192 << 20,
    MOST_ROUND_TOKENS = 16384, /* since one block plans a round */
    RECORD_BYTES = 80,         /* for each query */
    SHORTLISTED_BYTES = sizeof(float) + sizeof(int32_t),
    SHORTLISTS_BYTES = 2 << 20, /* that attn_index_query adds: 2,048 entries for each of 128 SMs */
    MOST_HELD_COLUMNS = SELECT_MOST_THREADS * SELECT_LANE_SCORES,
    LEAST_PART = 8192
};

static_assert(sizeof(struct index_tile) + sizeof(struct index_query) <= RECORD_BYTES &&
                  RECORD_BYTES % VECTOR_BYTES == 0,
              "scores must start on a vector");

static int64_t list_bytes(int32_t columns) {
    return (int64_t)ceil_div(columns, VECTOR_BYTES / sizeof(float)) * VECTOR_BYTES;
}

static int64_t query_bytes(int32_t lists, int32_t columns) {
    return RECORD_BYTES + lists * list_bytes(columns);
}

/* The queries in each of the fewest equal rounds that `bytes` allows, or 0 if it holds none. */
static int32_t round_tokens(int32_t tokens, int64_t each, int64_t bytes) {
    const int64_t room = bytes - (int64_t)sizeof(struct index_totals);
    const int32_t most = (int32_t)min64(room / each, MOST_ROUND_TOKENS);
    return most > 0 && tokens > 0 ? ceil_div(tokens, ceil_div(tokens, most)) : 0;
}

static bool wants_shortlists(const attn_target *target, int32_t columns) {
    const attn_arch kernels = architecture_of(target->arch)->kernels;
    return kernels != ATTN_ARCH_CPU && kernels != ATTN_ARCH_SM90 && columns > MOST_HELD_COLUMNS;
}

/* A list is cut until a part is no longer than the shortlist, as far as SMs and `bytes` allow. */
static void place_shortlists(struct index_params *params, char *room, int64_t bytes) {
    const int64_t k = params->selected.columns;
    const int64_t lists = (int64_t)params->tokens * params->lists.length;
    const int64_t most = min64(params->workers / lists, bytes / (lists * k * SHORTLISTED_BYTES));
    int32_t parts = 1;
    while (parts < most && k * parts * parts < params->most_columns)
        parts++;
    if (parts > 1)
        params->shortlists =
            (struct index_shortlists){(float *)room, (int32_t *)room + lists * parts * k, parts,
                                      (int32_t)max64(LEAST_PART, 2 * k)};
}

static attn_status divide_scratch(const attn_target *target, const attn_tensor *scratch,
                                  struct index_params *params, attn_error *error) {
    const int32_t lists = params->lists.length;
    const int32_t columns = params->scores.rows.dtype ? 0 : params->most_columns;
    const int64_t each = query_bytes(lists, columns);
    params->tokens = round_tokens(params->q.tokens, each, scratch->elements);
    if (params->tokens == 0)
        return fail(
            error, ATTN_INVALID_ARGUMENT,
            "indexing.scratch: has %" PRId64 " bytes, and one query on %d keys needs %" PRId64,
            scratch->elements, params->max_kv_len, each + (int64_t)sizeof(struct index_totals));
    params->totals = (struct index_totals *)tensor_base(scratch);
    params->tiles = (struct index_tile *)(params->totals + 1);
    params->queries = (struct index_query *)(params->tiles + params->tokens);
    if (!params->scores.rows.dtype)
        params->scores.rows = (struct token_view){.base = (char *)params->tiles +
                                                          (int64_t)params->tokens * RECORD_BYTES,
                                                  .token_stride = lists * list_bytes(columns),
                                                  .head_stride = list_bytes(columns)};
    const int64_t used = (int64_t)sizeof(struct index_totals) + params->tokens * each;
    if (params->selected.columns && wants_shortlists(target, params->most_columns))
        place_shortlists(params, tensor_base(scratch) + used, scratch->elements - used);
    return ATTN_OK;
}

/* ---- Tiles ---- */

enum {
    MOST_TILE_GROUPS = 16,
    MOST_TILE_BLOCK_SIZE = 4096, /* since one warp takes a whole block of keys */
    LINE_BYTES = 128,
    TEAM_THREADS = INDEX_TEAM_WARPS * WARP_THREADS,
    GROUP_STRIPS = INDEX_GROUP_HEADS / INDEX_STRIP_HEADS,
    MOST_SHARED_BYTES = 227 << 10
};

/* Which of a family's kernels takes a dim. */
static int32_t dim_class(int32_t dim) {
    return (dim > FEWEST_TILE_DIM) + (dim > 2 * FEWEST_TILE_DIM);
}

static int32_t kernel_dim(int32_t dim) {
    return FEWEST_TILE_DIM << dim_class(dim);
}

static int32_t stages_bytes(const struct index_tiling *tiling, int32_t threads) {
    return threads / WARP_THREADS * tiling->stage_bytes;
}

/* Only sm90 multiplies e4m3 as it is. */
static int32_t operand_row_bytes(const attn_index_config *layer, bool is_sm90) {
    return kernel_dim(layer->dim) * (is_sm90 && layer->q_dtype == ATTN_E4M3 ? 1 : 2);
}

/* A group's rows, and its weights or running maxima. */
static int32_t group_bytes(const attn_index_config *layer, int32_t threads, bool is_sm90) {
    const int32_t row = operand_row_bytes(layer, is_sm90);
    const int32_t floats = layer->block_size ? 2 * threads : INDEX_GROUP_HEADS;
    return INDEX_GROUP_HEADS * max32(row, LINE_BYTES) + floats * (int32_t)sizeof(float);
}

static bool suits_tiles(attn_arch arch, const attn_index_config *layer) {
    const attn_dtype q = layer->q_dtype;
    const attn_dtype k = layer->k_dtype;
    return arch != ATTN_ARCH_CPU && q != ATTN_F32 && (k == q || k == ATTN_E4M3) &&
           (q != ATTN_BF16 || architecture_of(arch)->bf16_mma) && layer->dim <= MOST_TILE_DIM &&
           layer->dim * attn_dtype_size(k) % VECTOR_BYTES == 0 &&
           layer->block_size % INDEX_WARP_KEYS == 0 && layer->block_size <= MOST_TILE_BLOCK_SIZE;
}

/* A sum takes one, two or four strips of a group, or several whole groups. */
static int32_t padded_heads(const attn_index_config *layer) {
    if (layer->block_size)
        return layer->heads;
    const int32_t step =
        layer->heads > INDEX_GROUP_HEADS / 2 ? INDEX_GROUP_HEADS : INDEX_STRIP_HEADS;
    return ceil_div(layer->heads, step) * step;
}

/* Keys get at most three fifths of shared memory, unless that is too little for one team, and
 * queries get the rest. Wide tiles take queries by fours. */
static struct index_block block_of(attn_arch arch, const attn_index_config *layer,
                                   const struct index_tiling *tiling, bool is_sm90) {
    const int32_t bytes = block_shared_bytes(arch);
    int32_t threads = INDEX_MOST_THREADS(operand_row_bytes(layer, is_sm90));
    while (threads > TEAM_THREADS && 5 * stages_bytes(tiling, threads) > 3 * bytes)
        threads -= TEAM_THREADS;
    const int32_t room = max32(0, bytes - stages_bytes(tiling, threads));
    const int32_t groups = min32(room / group_bytes(layer, threads, is_sm90), MOST_TILE_GROUPS);
    int32_t queries = groups * INDEX_GROUP_HEADS / tiling->query_heads.length;
    if (!layer->block_size && queries >= GROUP_STRIPS)
        queries -= queries % GROUP_STRIPS;
    return (struct index_block){radix_of(queries), threads};
}

/* All zeros if tensor cores cannot take the layer. */
static struct index_tiling tiling_of(attn_arch arch, const attn_index_config *layer) {
    if (!suits_tiles(arch, layer))
        return (struct index_tiling){0};
    struct index_tiling tiling = {
        .unit_keys = radix_of(INDEX_TEAM_WARPS * max32(layer->block_size, INDEX_WARP_KEYS)),
        .query_heads = radix_of(padded_heads(layer)),

        .stage_bytes =
            INDEX_WARP_KEYS * kernel_dim(layer->dim) * (int32_t)attn_dtype_size(layer->k_dtype)};
    const bool may_be_sm90 = architecture_of(arch)->kernels == ATTN_ARCH_SM90;
    tiling.block = block_of(arch, layer, &tiling, false);
    tiling.sm90_block = block_of(arch, layer, &tiling, may_be_sm90);
    const int32_t fewest = min32(tiling.block.queries.length, tiling.sm90_block.queries.length);
    tiling.may_be_wide = !layer->block_size && fewest >= GROUP_STRIPS;
    return fewest ? tiling : (struct index_tiling){0};
}

static attn_index_config layer_of(const struct index_params *params) {
    return (attn_index_config){.heads = params->heads,
                               .dim = params->cache.k.dim,
                               .q_dtype = params->q.dtype,
                               .k_dtype = params->cache.k.dtype,
                               .block_size = params->by_blocks ? params->column_keys.length : 0};
}

static void choose_tiling(const attn_target *target, struct index_params *params) {
    const attn_index_config layer = layer_of(params);
    if ((row_address_bits(&params->q) | pool_address_bits(&params->cache.k)) % VECTOR_BYTES == 0)
        params->tiling = tiling_of(target->arch, &layer);
    params->tiling.scores_are_aligned = row_address_bits(&params->scores.rows) % VECTOR_BYTES == 0;
}

static int32_t tile_kernel(attn_dtype q_dtype, int32_t dim, bool is_sm90) {
    int32_t family = is_sm90 ? KERNELS_WGMMA_F16 : KERNELS_MMA_F16;
    if (q_dtype == ATTN_BF16)
        family = is_sm90 ? KERNELS_WGMMA_BF16 : KERNELS_MMA_BF16;
    if (q_dtype == ATTN_E4M3 && is_sm90)
        family = KERNELS_WGMMA_E4M3;
    return family + dim_class(dim);
}

/* ---- Launches ---- */

static struct op_launch tile_launch(const struct index_params *params, bool is_sm90) {
    const struct index_tiling *tiling = &params->tiling;
    const attn_index_config layer = layer_of(params);
    const struct index_block *block = is_sm90 ? &tiling->sm90_block : &tiling->block;
    const int32_t groups = index_groups(tiling, block->queries.length, false);
    struct op_launch launch = launch_blocks(tile_kernel(layer.q_dtype, layer.dim, is_sm90),
                                            params->workers, block->threads);
    launch.shared_bytes = (uint32_t)(stages_bytes(tiling, block->threads) +
                                     groups * group_bytes(&layer, block->threads, is_sm90));
    return launch;
}

static void plan_round(const attn_target *target, bool is_sm90, const struct index_params *params,
                       struct op_launch *launches) {
    const int64_t lists = (int64_t)params->tokens * params->lists.length;
    launches[0] = launch_blocks(KERNEL_PLAN, !params->keeps_plan, INDEX_PLAN_THREADS);
    launches[1] = params->tiling.block.threads
                      ? tile_launch(params, is_sm90)
                      : launch_over(KERNEL_PLAIN, max64(1, lists * params->most_columns));
    launches[2] =
        launch_blocks(KERNEL_SHORTLISTS, lists * params->shortlists.parts, SELECT_MOST_THREADS);
    if (params->selected.columns)
        launches[3] = select_launch(target, is_sm90, KERNEL_SELECT, lists, params->most_columns);
}

static void plan_launches(const attn_target *target, const void *data, struct op_launch *launches) {
    plan_round(target, false, data, launches);
}

static void plan_sm90_launches(const attn_target *target, const void *data,
                               struct op_launch *launches) {
    plan_round(target, true, data, launches);
}

#define TILE_KERNEL(name, sm90) {"attn_index_" name, MOST_SHARED_BYTES, sm90}
#define TILE_KERNELS(family, sm90)                                                                 \
    TILE_KERNEL(family "_d64", sm90), TILE_KERNEL(family "_d128", sm90),                           \
        TILE_KERNEL(family "_d256", sm90)

const struct op index_op = {
    .run_on_cpu = index_on_cpu,
    .plan_launches = plan_launches,
    .plan_sm90_launches = plan_sm90_launches,
    .kernels =
        {
            [KERNEL_PLAN] = {.name = "attn_index_plan"},
            [KERNEL_SELECT] = {.name = "attn_index_select"},
            [KERNEL_SELECT_LONG] = {.name = "attn_index_select_long"},
            [KERNEL_SHORTLISTS] = {.name = "attn_index_shortlists"},
            [KERNEL_PLAIN] = {.name = "attn_index_plain"},
            [KERNELS_MMA_F16] = TILE_KERNELS("mma_f16", false),
            [KERNELS_MMA_BF16] = TILE_KERNELS("mma_bf16", false),
            [KERNELS_WGMMA_F16] = TILE_KERNELS("wgmma_f16", true),
            [KERNELS_WGMMA_BF16] = TILE_KERNELS("wgmma_bf16", true),
            [KERNELS_WGMMA_E4M3] = TILE_KERNELS("wgmma_e4m3", true),
        },
};

/* ---- The calls ---- */

attn_status attn_index(attn_ctx *ctx, const attn_cache *cache, const attn_index_args *indexing,
                       attn_stream stream, attn_error *error) {
    TRY(check_stream(ctx, stream, error));
    struct index_params params;
    const attn_tensor *scratch;
    TRY(index_read(ctx, cache, indexing, &params, &scratch, error));
    if (params.q.tokens == 0)
        return ATTN_OK;
    TRY(divide_scratch(&ctx->target, scratch, &params, error));
    choose_tiling(&ctx->target, &params);
    /* Scratch holds one round's plan, and only tensor cores are fast enough to gain from it. */
    params.keeps_plan &= params.tokens == params.q.tokens && params.tiling.block.threads;
    const struct token_view scores = params.scores.rows;
    for (; params.first_token < params.q.tokens; params.first_token += params.tokens) {
        params.tokens = min32(params.tokens, params.q.tokens - params.first_token);
        if (scores.dtype)
            params.scores.rows.base = token_at(&scores, params.first_token, 0);
        TRY(operate(ctx, &index_op, &params, stream, error));
    }
    return ATTN_OK;
}

static uint64_t scratch_bytes(const attn_index_config *config) {
    const int32_t columns = ceil_div(config->max_kv_len, max32(1, config->block_size));
    const int64_t each = query_bytes(config->block_size ? config->heads : 1, columns);
    const int32_t tokens = round_tokens(config->max_tokens, each, MOST_SCRATCH_BYTES);
    return sizeof(struct index_totals) + (uint64_t)(max32(1, tokens) * each) +
           (columns > MOST_HELD_COLUMNS ? SHORTLISTS_BYTES : 0);
}

attn_status attn_index_query(const attn_target *target, const attn_index_config *config,
                             attn_support *support, attn_error *error) {
    attn_target device;
    attn_index_config layer;
    TRY(target_read(target, &device, error));
    TRY(index_config_read(config, &layer, error));
    TRY(check_target_is_built(&device, error));
    if (!support)
        return ATTN_OK;
    const bool by_tiles = tiling_of(device.arch, &layer).block.threads > 0;
    const bool is_sm90 = architecture_of(device.arch)->kernels == ATTN_ARCH_SM90;
    const int32_t kernel = by_tiles ? tile_kernel(layer.q_dtype, layer.dim, is_sm90) : KERNEL_PLAIN;
    attn_support found = {.tier = by_tiles ? ATTN_TIER_TUNED : ATTN_TIER_PLAIN,
                          .scratch_bytes = scratch_bytes(&layer)};
    snprintf(found.kernel, sizeof found.kernel, "%s",
             device.arch == ATTN_ARCH_CPU ? "attn_index_cpu" : index_op.kernels[kernel].name);
    return STRUCT_WRITE("support", support, &found, error);
}
