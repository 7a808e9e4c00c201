/* The life of a plan. */
#include <stdlib.h>

#include "api/context.h"
#include "core/config.h"
#include "core/error.h"
#include "core/fault.h"

attn_status attn_plan_create(attn_ctx *ctx, const attn_config *config, attn_plan **plan,
                             attn_error *error) {
    TRY(check_ctx(ctx, error));
    TRY(check_given("plan", plan, error));
    attn_plan value = {.ctx = ctx};
    TRY(config_read(config, &value.config, error));
    TRY(choice_make(&ctx->target, &value.config, &value.choice, ERROR_OR_SPARE(error)));
    choice_fit_memory(ctx->peak_memory, &value.config, &value.choice);
    attn_plan *made = malloc(sizeof *made);
    if (!made)
        return fail_no_memory(error, "plan");
    *made = value;
    const attn_status status = ctx->backend->plan_open(made, ERROR_OR_SPARE(error));
    if (status != ATTN_OK) {
        free(made);
        return status;
    }
    ctx_retain(ctx);
    *plan = made;
    return ATTN_OK;
}

void attn_plan_destroy(attn_plan *plan) {
    if (!plan)
        return;
    plan->ctx->backend->plan_close(plan);
    attn_ctx_destroy(plan->ctx);
    free(plan);
}

attn_status attn_plan_status(attn_plan *plan, attn_error *error) {
    TRY(check_plan(plan, error));
    return fault_take(plan->fault, error);
}
