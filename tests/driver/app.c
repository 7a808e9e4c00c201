#include "app.h"

enum {
    REQUESTS = 2,
    Q_LEN = 100,
    TOKENS = REQUESTS * Q_LEN,
    Q_HEADS = 4,
    KV_HEADS = 2,
    PAGE = 16,
    PAGES = 16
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
    return attn_ctx_create(&app->options, &app->ctx, &app->error);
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
    };
    for (int i = 0; i < APP_TENSORS; i++) {
        descs[i].struct_size = sizeof descs[i];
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
    TRY(attn_stream_create(app->ctx, &app->stream, &app->error));
    TRY(open_tensors(app));
    return attn_plan_create(app->ctx, &app->config, &app->plan, &app->error);
}

attn_status app_step(struct app *app) {
    attn_tensor *const *t = app->tensors;
    const attn_batch batch = {.struct_size = sizeof batch, .q_len = Q_LEN, .kv_lens = t[APP_LENS]};
    const attn_cache cache = {
        .struct_size = sizeof cache, .k = t[APP_K_POOL], .v = t[APP_V_POOL], .pages = t[APP_TABLE]};
    const attn_slots slots = {.struct_size = sizeof slots, .slots = t[APP_SLOTS]};
    const attn_write write = {
        .struct_size = sizeof write, .k = t[APP_NEW_KV], .v = t[APP_NEW_KV], .slots = t[APP_SLOTS]};
    const attn_args args = {
        .struct_size = sizeof args, .q = t[APP_Q], .out = t[APP_OUT], .lse = t[APP_LSE]};
    const attn_states states = {
        .struct_size = sizeof states, .a = t[APP_OUT], .a_lse = t[APP_LSE], .out = t[APP_Q]};
    const attn_copy copy = {
        .struct_size = sizeof copy, .sources = t[APP_SLOTS], .targets = t[APP_TARGETS]};
    const attn_advance advance = {.struct_size = sizeof advance, .kv_lens = t[APP_LENS]};

    TRY(attn_plan_schedule(app->plan, &batch, app->stream, &app->error));
    TRY(attn_plan_slots(app->plan, &cache, &slots, app->stream, &app->error));
    TRY(attn_kv_write(app->ctx, &cache, &write, app->stream, &app->error));
    TRY(attn_plan_run(app->plan, &cache, &args, app->stream, &app->error));
    TRY(attn_merge(app->ctx, &states, app->stream, &app->error));
    TRY(attn_kv_copy(app->ctx, &cache, &cache, &copy, app->stream, &app->error));
    return attn_batch_advance(app->ctx, &advance, app->stream, &app->error);
}

attn_status app_capture(struct app *app) {
    TRY(attn_graph_begin(app->ctx, app->stream, &app->error));
    attn_status status = app_step(app);
    if (status == ATTN_OK)
        status = attn_graph_end(app->ctx, app->stream, &app->graph, &app->error);
    if (status != ATTN_OK) /* the stream may still be recording */
        attn_graph_end(app->ctx, app->stream, &app->graph, NULL);
    return status;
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
