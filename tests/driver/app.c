#include "app.h"

enum {
    REQUESTS = 2,
    Q_LEN = 100,
    TOKENS = REQUESTS * Q_LEN,
    Q_HEADS = 4,
    KV_HEADS = 2,
    PAGE = 16,
    PAGES = 16,
    WIDTH = 32,
    SCRATCH_BYTES = 1 << 20
};

/* The build may hold only some head dims. */
static int32_t head_dim;

void app_choose_gpu(void) {
    static const attn_arch newest_first[] = {ATTN_ARCH_SM90, ATTN_ARCH_SM80, ATTN_ARCH_SM75};
    attn_tier best = ATTN_TIER_ANY;
    for (size_t i = 0; i < sizeof newest_first / sizeof *newest_first; i++) {
        const attn_target target = {.struct_size = sizeof target, .arch = newest_first[i]};
        attn_variant fastest = {.struct_size = sizeof fastest};
        if (attn_variant_describe(&target, 0, &fastest, NULL) == ATTN_OK && fastest.tier > best) {
            best = fastest.tier;
            head_dim = fastest.head_dim;
            fake.arch = (int)target.arch;
        }
    }
    ck_assert_uint_ne(best, ATTN_TIER_ANY);
}

attn_status app_open_context(struct app *app) {
    app->options.struct_size = sizeof app->options;
    app->options.device = ATTN_DEVICE_CUDA;
    return app->ctx ? ATTN_OK : attn_ctx_create(&app->options, &app->ctx, &app->error);
}

static attn_status open_tensors(struct app *app) {
    attn_tensor_desc descs[APP_TENSORS] = {
        [APP_Q] = {.dtype = ATTN_F16, .rank = 3, .shape = {TOKENS, Q_HEADS, head_dim}},
        [APP_OUT] = {.dtype = ATTN_F16, .rank = 3, .shape = {TOKENS, Q_HEADS, head_dim}},
        [APP_LSE] = {.dtype = ATTN_F32, .rank = 2, .shape = {TOKENS, Q_HEADS}},
        [APP_NEW_KV] = {.dtype = ATTN_F16, .rank = 3, .shape = {TOKENS, KV_HEADS, head_dim}},
        [APP_K_POOL] = {.dtype = ATTN_F16, .rank = 4, .shape = {PAGES, PAGE, KV_HEADS, head_dim}},
        [APP_V_POOL] = {.dtype = ATTN_F16, .rank = 4, .shape = {PAGES, PAGE, KV_HEADS, head_dim}},
        [APP_TABLE] = {.dtype = ATTN_I32, .rank = 2, .shape = {REQUESTS, PAGES / REQUESTS}},
        [APP_SLOTS] = {.dtype = ATTN_I32, .rank = 1, .shape = {TOKENS}},
        [APP_TARGETS] = {.dtype = ATTN_I32, .rank = 1, .shape = {TOKENS}},
        [APP_LENS] = {.dtype = ATTN_I32, .rank = 1, .shape = {REQUESTS}},
        [APP_BOUNDS] = {.dtype = ATTN_F16, .rank = 3, .shape = {PAGES, KV_HEADS, head_dim}},
        [APP_SCORES] = {.dtype = ATTN_F32, .rank = 3, .shape = {TOKENS, KV_HEADS, PAGES}},
        [APP_SELECTED] = {.dtype = ATTN_I32, .rank = 3, .shape = {TOKENS, KV_HEADS, 2}},
        [APP_ROWS] = {.dtype = ATTN_F16, .rank = 2, .shape = {REQUESTS, WIDTH}},
        [APP_WEIGHT] = {.dtype = ATTN_F16, .rank = 1, .shape = {WIDTH}},
        [APP_ADAPTERS] = {.dtype = ATTN_F16, .rank = 3, .shape = {REQUESTS, WIDTH, WIDTH}},
        [APP_PRODUCT] = {.dtype = ATTN_F16, .rank = 2, .shape = {REQUESTS, WIDTH}},
        [APP_CELLS] = {.dtype = ATTN_U8, .rank = 1, .shape = {WIDTH}},
        [APP_BITS] = {.dtype = ATTN_U8, .rank = 1, .shape = {WIDTH}},
        [APP_DRAFTS] = {.dtype = ATTN_I32, .rank = 2, .shape = {REQUESTS, 1}},
        [APP_CHANCES] = {.dtype = ATTN_F32, .rank = 3, .shape = {REQUESTS, 2, WIDTH}},
        [APP_TOKENS] = {.dtype = ATTN_I32, .rank = 2, .shape = {REQUESTS, 2}},
        [APP_KEYS] = {.dtype = ATTN_F16, .rank = 3, .shape = {TOKENS, Q_HEADS, WIDTH}},
        [APP_STATES] = {.dtype = ATTN_F32, .rank = 4, .shape = {1, Q_HEADS, head_dim, WIDTH}},
        [APP_TAPS] = {.dtype = ATTN_F16, .rank = 2, .shape = {WIDTH, 4}},
        [APP_HISTORY] = {.dtype = ATTN_F16, .rank = 3, .shape = {1, 3, WIDTH}},
        [APP_INDEX_KEYS] = {.dtype = ATTN_F16, .rank = 4, .shape = {PAGES, PAGE, 1, head_dim}},
        [APP_INDEXED] = {.dtype = ATTN_I32, .rank = 3, .shape = {TOKENS, 1, 8}},
        [APP_SCRATCH] = {.dtype = ATTN_U8, .rank = 1, .shape = {SCRATCH_BYTES}},
        [APP_KEPT] = {.dtype = ATTN_F32, .rank = 4, .shape = {REQUESTS, 4, 2, WIDTH}},
    };
    for (int i = 0; i < APP_TENSORS; i++) {
        descs[i].struct_size = sizeof descs[i];
        if (!app->tensors[i])
            TRY(attn_tensor_alloc(app->ctx, &descs[i], &app->tensors[i], &app->error));
    }
    return attn_tensor_copy(app->ctx, app->tensors[APP_SLOTS], app->tensors[APP_TARGETS],
                            app->stream, &app->error);
}

attn_status app_open(struct app *app) {
    app->config = (attn_config){
        .struct_size = sizeof app->config,
        .flags = ATTN_PLAN_CAUSAL,
        .q_heads = Q_HEADS,
        .kv_heads = KV_HEADS,
        .qk_dim = head_dim,
        .q_dtype = ATTN_F16,
        .page_size = PAGE,
        .max_requests = REQUESTS,
        .max_tokens = TOKENS,
    };
    TRY(app_open_context(app));
    if (!app->stream)
        TRY(attn_stream_create(app->ctx, &app->stream, &app->error));
    TRY(open_tensors(app));
    return app->plan ? ATTN_OK : attn_plan_create(app->ctx, &app->config, &app->plan, &app->error);
}

static attn_cache cache_of(const struct app *app) {
    attn_tensor *const *t = app->tensors;
    return (attn_cache){sizeof(attn_cache), .k = t[APP_K_POOL], .v = t[APP_V_POOL],
                        .pages = t[APP_TABLE]};
}

attn_status app_attend(struct app *app) {
    attn_tensor *const *t = app->tensors;
    const attn_cache cache = cache_of(app);
    const attn_args args = {
        .struct_size = sizeof args, .q = t[APP_Q], .out = t[APP_OUT], .lse = t[APP_LSE]};
    return attn_plan_run(app->plan, &cache, &args, app->stream, &app->error);
}

static attn_status run_a_layer(struct app *app) {
    attn_tensor *const *t = app->tensors;
    const attn_batch batch = {.struct_size = sizeof batch, .q_len = Q_LEN, .kv_lens = t[APP_LENS]};
    const attn_cache cache = cache_of(app);
    const attn_plan_slots_args slots = {.struct_size = sizeof slots, .slots = t[APP_SLOTS]};
    const attn_cache_slots_args places = {.struct_size = sizeof places,
                                          .requests = t[APP_SLOTS],
                                          .positions = t[APP_SLOTS],
                                          .slots = t[APP_TARGETS]};
    const attn_kv_write_args write = {
        .struct_size = sizeof write, .k = t[APP_NEW_KV], .v = t[APP_NEW_KV], .slots = t[APP_SLOTS]};
    const attn_merge_args states = {
        .struct_size = sizeof states, .a = t[APP_OUT], .a_lse = t[APP_LSE], .out = t[APP_Q]};
    const attn_kv_copy_args copy = {
        .struct_size = sizeof copy, .sources = t[APP_SLOTS], .targets = t[APP_TARGETS]};
    const attn_batch_advance_args advance = {.struct_size = sizeof advance, .kv_lens = t[APP_LENS]};

    TRY(attn_plan_schedule(app->plan, &batch, app->stream, &app->error));
    TRY(attn_plan_slots(app->plan, &cache, &slots, app->stream, &app->error));
    TRY(attn_cache_slots(app->ctx, &cache, &places, app->stream, &app->error));
    TRY(attn_kv_write(app->ctx, &cache, &write, app->stream, &app->error));
    TRY(app_attend(app));
    TRY(attn_merge(app->ctx, &states, app->stream, &app->error));
    TRY(attn_kv_copy(app->ctx, &cache, &cache, &copy, app->stream, &app->error));
    return attn_batch_advance(app->ctx, &advance, app->stream, &app->error);
}

static attn_status rotate_and_select(struct app *app) {
    attn_tensor *const *t = app->tensors;
    const attn_cache cache = {.struct_size = sizeof cache,
                              .k = t[APP_K_POOL],
                              .pages = t[APP_TABLE],
                              .k_min = t[APP_BOUNDS],
                              .k_max = t[APP_BOUNDS]};
    const attn_rope_args rotation = {
        .struct_size = sizeof rotation, .positions = t[APP_SLOTS], .q = t[APP_Q]};
    const attn_kv_write_args write = {
        .struct_size = sizeof write, .k = t[APP_NEW_KV], .slots = t[APP_SLOTS]};
    const attn_pages_select_args selection = {.struct_size = sizeof selection,
                                              .q = t[APP_Q],
                                              .positions = t[APP_SLOTS],
                                              .scores = t[APP_SCORES],
                                              .pages = t[APP_SELECTED]};

    TRY(attn_rope(app->ctx, &rotation, app->stream, &app->error));
    TRY(attn_rope_write(app->ctx, &cache, &rotation, &write, app->stream, &app->error));
    return attn_pages_select(app->ctx, &cache, &selection, app->stream, &app->error);
}

static attn_status finish_the_model(struct app *app) {
    attn_tensor *const *t = app->tensors;
    const attn_tensor *rows = t[APP_ROWS];
    const attn_mask_pack_args packing = {
        .struct_size = sizeof packing, .cells = t[APP_CELLS], .out = t[APP_BITS]};
    const attn_gather_args gather = {
        .struct_size = sizeof gather, .table = t[APP_PRODUCT], .ids = t[APP_LENS], .out = rows};
    const attn_rms_norm_args norm = {
        .struct_size = sizeof norm, .x = rows, .weight = t[APP_WEIGHT], .out = rows};
    const attn_gate_args gating = {
        .struct_size = sizeof gating, .gate = rows, .up = rows, .out = rows};
    const attn_segment_matmul_args matmul = {
        .struct_size = sizeof matmul, .x = rows, .weights = t[APP_ADAPTERS], .out = t[APP_PRODUCT]};
    const attn_sample_args sampling = {
        .struct_size = sizeof sampling, .logits = rows, .tokens = t[APP_LENS]};
    const attn_chain_verify_args chain = {.struct_size = sizeof chain,
                                          .draft_tokens = t[APP_DRAFTS],
                                          .target_probabilities = t[APP_CHANCES],
                                          .seeds = t[APP_LENS],
                                          .tokens = t[APP_TOKENS]};

    TRY(attn_mask_pack(app->ctx, &packing, app->stream, &app->error));
    TRY(attn_gather(app->ctx, &gather, app->stream, &app->error));
    TRY(attn_rms_norm(app->ctx, &norm, app->stream, &app->error));
    TRY(attn_gate(app->ctx, &gating, app->stream, &app->error));
    TRY(attn_segment_matmul(app->ctx, &matmul, app->stream, &app->error));
    TRY(attn_sample(app->ctx, &sampling, app->stream, &app->error));
    return attn_chain_verify(app->ctx, &chain, app->stream, &app->error);
}

static attn_status run_a_recurrent_layer(struct app *app) {
    attn_tensor *const *t = app->tensors;
    const attn_state_batch batch = {.struct_size = sizeof batch, .read_slots = t[APP_LENS]};
    const attn_causal_conv_args convolution = {.struct_size = sizeof convolution,
                                               .x = t[APP_ROWS],
                                               .weight = t[APP_TAPS],
                                               .state = t[APP_HISTORY],
                                               .out = t[APP_PRODUCT]};
    const attn_recur_args recurrence = {.struct_size = sizeof recurrence,
                                        .q = t[APP_KEYS],
                                        .k = t[APP_KEYS],
                                        .v = t[APP_Q],
                                        .a = t[APP_KEYS],
                                        .b = t[APP_LSE],
                                        .state = t[APP_STATES],
                                        .out = t[APP_OUT]};

    TRY(attn_causal_conv(app->ctx, &batch, &convolution, app->stream, &app->error));
    return attn_recur(app->ctx, &batch, &recurrence, app->stream, &app->error);
}

static attn_status compress_and_index(struct app *app) {
    attn_tensor *const *t = app->tensors;
    const attn_compress_args compression = {.struct_size = sizeof compression,
                                            .kv_lens = t[APP_LENS],
                                            .slots = t[APP_LENS],
                                            .x = t[APP_ROWS],
                                            .gate = t[APP_ROWS],
                                            .state = t[APP_KEPT],
                                            .out = t[APP_PRODUCT],
                                            .ratio = 4};
    const attn_cache cache = {sizeof cache, .k = t[APP_INDEX_KEYS], .pages = t[APP_TABLE]};
    const attn_index_args indexing = {.struct_size = sizeof indexing,
                                      .kv_lens = t[APP_LENS],
                                      .q = t[APP_Q],
                                      .weights = t[APP_LSE],
                                      .selected = t[APP_INDEXED],
                                      .scratch = t[APP_SCRATCH]};
    const attn_top_k_args ranking = {
        .struct_size = sizeof ranking, .scores = t[APP_ROWS], .indices = t[APP_TOKENS]};

    TRY(attn_compress(app->ctx, &compression, app->stream, &app->error));
    TRY(attn_index(app->ctx, &cache, &indexing, app->stream, &app->error));
    return attn_top_k(app->ctx, &ranking, app->stream, &app->error);
}

attn_status app_step(struct app *app) {
    TRY(run_a_layer(app));
    TRY(run_a_recurrent_layer(app));
    TRY(rotate_and_select(app));
    TRY(compress_and_index(app));
    return finish_the_model(app);
}

static attn_status capture(struct app *app) {
    attn_graph_destroy(app->graph);
    app->graph = NULL;
    TRY(attn_graph_begin(app->ctx, app->stream, &app->error));
    attn_status status = app_step(app);
    if (status == ATTN_OK)
        status = attn_graph_end(app->ctx, app->stream, &app->graph, &app->error);
    if (status != ATTN_OK) /* the stream may still be recording */
        attn_graph_end(app->ctx, app->stream, &app->graph, NULL);
    return status;
}

attn_status app_run(struct app *app) {
    TRY(app_open(app));
    TRY(app_step(app));
    TRY(capture(app));
    TRY(attn_graph_launch(app->graph, app->stream, &app->error));
    return attn_stream_sync(app->ctx, app->stream, &app->error);
}

void app_close_tensors(struct app *app) {
    for (int i = 0; i < APP_TENSORS; i++) {
        attn_tensor_destroy(app->tensors[i]);
        app->tensors[i] = NULL;
    }
}

void app_close(struct app *app) {
    attn_graph_destroy(app->graph);
    attn_plan_destroy(app->plan);
    app_close_tensors(app);
    attn_stream_destroy(app->ctx, app->stream);
    attn_ctx_destroy(app->ctx);
}

CUstream app_stream(const struct app *app) {
    return (CUstream)(uintptr_t)app->stream;
}

void forget_calls(void) {
    for (int id = 0; id < FAKE_FUNCTIONS; id++)
        fake.calls[id] = 0;
}

void expect_nothing_live(void) {
    for (int kind = 0; kind < FAKE_RESOURCES; kind++)
        ck_assert_msg(fake.live[kind] == 0, "%d of fake_resource %d are left (failed: %s)",
                      fake.live[kind], kind, fake.failed ? fake.failed : "nothing");
    ck_assert_msg(!fake.breach, "%s %s", fake.breacher, fake.breach);
}

int run_cases(TCase *const cases[], size_t count) {
    Suite *suite = suite_create("driver");
    for (size_t i = 0; i < count; i++) {
        tcase_set_timeout(cases[i], 60);
        suite_add_tcase(suite, cases[i]);
    }
    SRunner *runner = srunner_create(suite);
    srunner_set_fork_status(runner, CK_FORK);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
