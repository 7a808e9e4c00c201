#include "operators/state_batch.h"

#include "operators/operator.h"

attn_status view_strided(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                         const struct tensor_rule *rule, struct strided_view *view,
                         attn_error *error) {
    TRY(tensor_check(ctx, name, tensor, rule, error));
    *view = (struct strided_view){0};
    if (!tensor)
        return ATTN_OK;
    view->base = tensor_base(tensor);
    view->dtype = tensor->desc.dtype;
    for (int32_t axis = 0; axis < rule->rank; axis++)
        view->strides[axis] = tensor->steps[axis];
    return ATTN_OK;
}

/* A list counts as a table of one column. */
static attn_status view_table(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                              const struct tensor_rule *rule, struct index_table *table,
                              attn_error *error) {
    TRY(tensor_check(ctx, name, tensor, rule, error));
    const bool is_list = rule->rank == 1;
    *table = (struct index_table){.first_column = {.base = tensor_base(tensor),
                                                   .stride = tensor->steps[0],
                                                   .count = (int32_t)tensor->desc.shape[0],
                                                   .dtype = tensor->desc.dtype},
                                  .column_stride = is_list ? 0 : tensor->steps[1],
                                  .columns = is_list ? 1 : (int32_t)tensor->desc.shape[1]};
    if (table->first_column.count > ATTN_MAX_REQUESTS || table->columns > ATTN_MAX_TOKENS)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: has more than ATTN_MAX_REQUESTS rows or ATTN_MAX_TOKENS columns", name);
    return ATTN_OK;
}

static attn_status view_reads(const attn_ctx *ctx, const attn_state_batch *given,
                              struct state_batch *view, attn_error *error) {
    struct tensor_rule rule = {0, INDEX_DTYPES, given->accepted ? 2 : 1, {ANY_EXTENT, ANY_EXTENT}};
    TRY(view_table(ctx, "batch.read_slots", given->read_slots, &rule, &view->read_slots, error));
    view->requests = view->read_slots.first_column.count;
    TRY(view_indices(ctx, "batch.accepted", given->accepted, view->requests, TENSOR_OPTIONAL,
                     &view->accepted, error));
    if (!given->has_state)
        return ATTN_OK;
    struct index_table has_state;
    rule = (struct tensor_rule){0, INDEX_DTYPES | DTYPE_BIT(ATTN_U8), 1, {view->requests}};
    TRY(view_table(ctx, "batch.has_state", given->has_state, &rule, &has_state, error));
    view->has_state = has_state.first_column;
    return ATTN_OK;
}

static attn_status view_writes(const attn_ctx *ctx, const attn_state_batch *given,
                               struct state_batch *view, attn_error *error) {
    const attn_tensor *slots = given->write_slots ? given->write_slots : given->read_slots;
    struct tensor_rule rule = {
        0, INDEX_DTYPES, slots->desc.rank > 1 ? 2 : 1, {view->requests, ANY_EXTENT}};
    TRY(view_table(ctx, "batch.write_slots", slots, &rule, &view->write_slots, error));
    view->write_slots_cause = given->write_slots ? CAUSE_STATE_WRITE_SLOTS : CAUSE_STATE_READ_SLOTS;
    if (!given->write_after)
        return ATTN_OK;
    rule.shape[1] = view->write_slots.columns;
    return view_table(ctx, "batch.write_after", given->write_after, &rule, &view->write_after,
                      error);
}

attn_status state_batch_read(const attn_ctx *ctx, const attn_state_batch *batch, int32_t rows,
                             int32_t pool_slots, const struct operand *operands, size_t count,
                             struct state_batch *view, attn_error *error) {
    attn_state_batch given;
    TRY(STRUCT_READ("batch", batch, &given, error));
    TRY(check_flags("batch.flags", given.flags, ATTN_STATE_BATCH_SLOT_0_IS_PADDING, error));
    *view = (struct state_batch){
        .fault = ctx->device_fault,
        .rows = rows,
        .pool_slots = pool_slots,
        .lowest_slot = given.flags & ATTN_STATE_BATCH_SLOT_0_IS_PADDING ? 1 : 0,
    };
    TRY(view_reads(ctx, &given, view, error));
    TRY(view_writes(ctx, &given, view, error));
    TRY(view_offsets(ctx, "batch.q_offsets", given.q_offsets, view->requests, rows, &view->offsets,
                     &view->q_len, error));
    const struct operand lists[] = {
        {"batch.q_offsets", given.q_offsets, 0},     {"batch.read_slots", given.read_slots, 0},
        {"batch.accepted", given.accepted, 0},       {"batch.has_state", given.has_state, 0},
        {"batch.write_slots", given.write_slots, 0}, {"batch.write_after", given.write_after, 0},
    };
    return check_overlaps_between(operands, count, OPERANDS(lists), error);
}

bool offsets_are_good(const struct state_batch *batch, const struct token_view *out, int32_t heads,
                      int32_t channels) {
    if (!report_bad_offset(batch))
        return true;
    for (int32_t row = 0; row < batch->rows; row++)
        for (int32_t head = 0; head < heads; head++)
            for (int32_t channel = 0; channel < channels; channel++)
                float_store(token_at(out, row, head), out->dtype, channel, filler_of(true));
    return false;
}
