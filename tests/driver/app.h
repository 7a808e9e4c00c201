/* A small application on the fake GPU, which uses every call that reaches the driver. */
#pragma once

#include <check.h>
#include <string.h>

#include "attn.h"
#include "fake/fake.h"

#undef fail /* an old macro of Check's, in the way of the header that has TRY */
#include "core/error.h"

enum {
    APP_STEP_CALLS = 23
};

enum app_tensor {
    APP_Q,
    APP_OUT,
    APP_LSE,
    APP_NEW_KV,
    APP_K_POOL,
    APP_V_POOL,
    APP_TABLE,
    APP_SLOTS,
    APP_TARGETS,
    APP_LENS,
    APP_BOUNDS,
    APP_SCORES,
    APP_SELECTED,
    APP_ROWS,
    APP_WEIGHT,
    APP_ADAPTERS,
    APP_PRODUCT,
    APP_CELLS,
    APP_BITS,
    APP_DRAFTS,
    APP_CHANCES,
    APP_TOKENS,
    APP_KEYS,
    APP_STATES,
    APP_TAPS,
    APP_HISTORY,
    APP_INDEX_KEYS,
    APP_INDEXED,
    APP_SCRATCH,
    APP_KEPT,
    APP_TENSORS
};

/* Zero it, and set the options that a test needs. */
struct app {
    attn_ctx_options options;
    attn_config config;
    attn_ctx *ctx;
    attn_stream stream;
    attn_plan *plan;
    attn_tensor *tensors[APP_TENSORS];
    attn_graph *graph;
    attn_error error;
};

/* Each stops at its first failure, and may then be called again. app_close frees what was made. */
attn_status app_open_context(struct app *app);
attn_status app_open(struct app *app);   /* the context and everything else but the graph */
attn_status app_attend(struct app *app); /* attn_plan_run alone */
attn_status app_step(struct app *app);   /* every capturable call */
attn_status app_run(struct app *app);    /* all of those, then a capture and a replay */
void app_close(struct app *app);

void app_close_tensors(struct app *app);
CUstream app_stream(const struct app *app);

/* Gives the fake GPU the newest architecture for which this build has a kernel of the best tier. */
void app_choose_gpu(void);

void forget_calls(void);

/* And that no rule of the driver's was broken. It ends every test. */
void expect_nothing_live(void);

/* Returns a program's exit status. The library opens the driver once in a process, so each test has
 * a process of its own. */
int run_cases(TCase *const cases[], size_t count);

#define EXPECT_OK(app, call) ck_assert_msg((call) == ATTN_OK, "%s", (app).error.message)
#define EXPECT_ERROR(error, call, wanted, text)                                                    \
    ck_assert_msg((call) == (wanted) && strstr((error).message, text), "got status %u: %s",        \
                  (error).status, (error).message)

TCase *device_tests(void);
TCase *call_tests(void);
TCase *launch_tests(void);
TCase *failure_tests(void);
TCase *fork_tests(void);
TCase *random_tests(void);
TCase *lifetime_tests(void);
