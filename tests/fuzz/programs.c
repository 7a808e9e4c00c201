/* The choice of a program, and those that run no kernel. */
#include "programs.h"

static attn_device current_device;

attn_stream some_stream(void) {
    return current_device == ATTN_DEVICE_CPU ? (attn_stream)number(0) : 0;
}

static void ask_about_a_target(void) {
    const attn_target *target =
        SIZED(attn_target, .arch = number(PICK(0, 75, 80, 86, 89, 90, 100, 120)),
              .workers = number(between(0, 200)));
    const attn_config config = some_config();
    int32_t count = 0;
    ACCEPTED(attn_variant_count(target, &count, outcome()));
    excuse(); /* the build may have no kernel for the target */
    ACCEPTED(attn_variant_describe(target, number(between(0, count - 1)),
                                   SIZED(attn_variant, .tier = 0), outcome()));
    ACCEPTED(attn_query(target, COPY(config), SIZED(attn_support, .tier = 0), outcome()));
    const attn_recur_config *layer =
        SIZED(attn_recur_config, .rule = number(one_in(2)), .qk_dim = number(between(1, 256)),
              .v_dim = number(between(0, 200)), .dtype = number(float_dtype()),
              .state_dtype = number(0), .channel_a_dtype = number(0), .reserved = number(0));
    ACCEPTED(attn_recur_query(target, layer, SIZED(attn_support, .tier = 0), outcome()));
    const attn_index_config *indexer =
        SIZED(attn_index_config, .heads = number(between(1, 64)), .dim = number(between(1, 256)),
              .q_dtype = number(between(ATTN_F32, ATTN_E4M3)), .k_dtype = number(0),
              .block_size = number(at_times(128)), .max_tokens = extent(9000),
              .max_kv_len = extent(1 << 18));
    ACCEPTED(attn_index_query(target, indexer, SIZED(attn_support, .tier = 0), outcome()));
}

static void use_a_new_context(void) {
    attn_ctx *ctx = NULL;
    attn_stream stream = 0;
    attn_graph *graph = NULL;
    int32_t count = 0;
    demand(attn_status_name(number(0)) && attn_dtype_name(number(0)), "a name is NULL");
    ACCEPTED(attn_device_count(number(0), &count, outcome()));
    ACCEPTED(
        attn_device_describe(number(0), number(0), SIZED(attn_device_info, .arch = 0), outcome()));
    ACCEPTED(attn_ctx_create(SIZED(attn_ctx_options, .flags = number(one_in(2)),
                                   .device = number(0), .device_index = number(0),
                                   .workers = number(1), .arch_cap = number(0)),
                             &ctx, outcome()));
    ACCEPTED(attn_ctx_target(ctx, SIZED(attn_target, .arch = 0), outcome()));
    ACCEPTED(attn_stream_create(ctx, &stream, outcome()));
    ACCEPTED(attn_stream_sync(ctx, stream, outcome()));
    excuse(); /* the CPU has no graphs */
    ACCEPTED(attn_graph_begin(ctx, stream, outcome()));
    ACCEPTED(attn_graph_end(ctx, stream, &graph, outcome()));
    ACCEPTED(attn_graph_launch(graph, stream, outcome()));
    attn_graph_destroy(graph);
    attn_stream_destroy(ctx, stream);
    attn_ctx_destroy(ctx);
}

static void copy_through_owned_memory(attn_ctx *ctx) {
    const attn_dtype dtype = (attn_dtype)between(ATTN_F32, LAST_DTYPE);
    const int32_t rows = between(0, 9);
    const int32_t width = between(0, 40);
    attn_tensor *borrower = ROWS(dtype, rows, width);
    attn_tensor *owner = NULL;
    const attn_tensor_desc *desc = SIZED(
        attn_tensor_desc, .dtype = number(dtype), .rank = number(2), .reserved = number(0),
        .address = number(0), .shape = {twist() ? PICK(-1, 1LL << 61, INT64_MAX) : rows, width},
        .strides = {number(0)});
    ACCEPTED(attn_tensor_alloc(ctx, desc, &owner, outcome()));
    excuse(); /* the borrower need not be packed */
    ACCEPTED(attn_tensor_copy(ctx, borrower, owner, some_stream(), outcome()));
    ACCEPTED(attn_tensor_copy(ctx, owner, borrower, some_stream(), outcome()));
    attn_tensor_desc *found = SIZED(attn_tensor_desc, .rank = 0);
    ACCEPTED(attn_tensor_describe(owner, found, outcome()));
    ACCEPTED(attn_tensor_set(one_in(4) ? owner : borrower, found, outcome()));
    attn_tensor_destroy(owner);
}

static void use_handles(attn_ctx *ctx) {
    if (one_in(2))
        ask_about_a_target();
    else if (one_in(2))
        use_a_new_context();
    else if (current_device == ATTN_DEVICE_CPU)
        copy_through_owned_memory(ctx);
}

void run_program(attn_ctx *ctx, attn_device device) {
    static void (*const others[])(attn_ctx *ctx) = {
        write_cache,     write_cache,       copy_cache,    pages_select, rotate,
        merge_states,    advance_batch,     mask_pack,     norm_rows,    gate_rows,
        gather_rows,     multiply_segments, sample_tokens, chain_verify, convolve_causally,
        recur_on_states, rank_scores,       index_keys,    index_keys,   compress_tokens,
        use_handles};
    current_device = device;
    verdict = (struct verdict){0};
    memory_open(device);
    if (one_in(3))
        attend(ctx);
    else
        others[between(0, sizeof others / sizeof *others - 1)](ctx);
    judge_faults(attn_ctx_status(ctx, outcome()));
    memory_close();
}
