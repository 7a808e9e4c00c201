/* The requests of a recurrent call and their slots, checked alike on either back end. */
#pragma once

#include "contract/fault.h"
#include "contract/formats/element.h"
#include "contract/operators.h"

/* An f32, f16 or bf16 tensor of rank 4 or less, with any strides. Missing axes have stride 0. */
struct strided_view {
    char *base;
    int64_t strides[4];
    attn_dtype dtype;
};

HOST_DEVICE char *strided_at(const struct strided_view *view, int32_t i, int32_t j, int32_t k) {
    return view->base + i * view->strides[0] + j * view->strides[1] + k * view->strides[2];
}

/* 0 if the tensor was not given. */
HOST_DEVICE float strided_load(const struct strided_view *view, int32_t i, int32_t j, int32_t k) {
    return view->dtype ? float_load(strided_at(view, i, j, k), view->dtype, 0) : 0.0F;
}

/* i32 or i64 [requests, columns]. */
struct index_table {
    struct index_view first_column;
    int64_t column_stride;
    int32_t columns;
};

HOST_DEVICE int64_t table_load(const struct index_table *table, int32_t row, int32_t column) {
    struct index_view view = table->first_column;
    view.base += column * table->column_stride;
    return index_load(&view, row);
}

struct state_batch {
    struct index_view offsets, accepted;
    struct index_view has_state; /* which may also be u8 */
    struct index_table read_slots, write_slots, write_after;
    uint64_t *fault;
    int32_t requests;
    int32_t rows;  /* of the tensors by token */
    int32_t q_len; /* of every request, if there are no offsets */
    int32_t pool_slots;
    int32_t lowest_slot; /* 1 if slot 0 is padding, and otherwise 0 */
    /* Names read_slots if those stand in for write_slots. */
    enum fault_cause write_slots_cause;
};

/* Checks entry i of the offsets, against the one before it. */
HOST_DEVICE bool state_offset_is_good(const struct state_batch *batch, int32_t i) {
    const int64_t offset = index_load(&batch->offsets, i);
    const int64_t previous = index_load(&batch->offsets, max32(i - 1, 0));
    return i ? offset >= previous && offset <= batch->rows : offset == 0;
}

/* Reports the first bad offset, and says whether there is one. */
HOST_DEVICE bool report_bad_offset(const struct state_batch *batch) {
    NO_UNROLL
    for (int32_t i = 0; i < batch->offsets.count; i++) {
        if (!state_offset_is_good(batch, i)) {
            fault_report(batch->fault, CAUSE_STATE_Q_OFFSETS, i, index_load(&batch->offsets, i));
            return true;
        }
    }
    return false;
}

/* A request's first row, or for `requests` the end of the last. The offsets must be good. */
HOST_DEVICE int32_t request_start(const struct state_batch *batch, int32_t request) {
    return batch->offsets.dtype ? (int32_t)index_load(&batch->offsets, request)
                                : request * batch->q_len;
}

enum {
    NO_SLOT = -1
};

struct state_request {
    int32_t number;
    int32_t first_row;
    int32_t tokens;
    int32_t read_slot; /* or NO_SLOT, to start from zeros */
    bool is_live;      /* it has tokens, and is neither padding nor spoiled */
    bool is_spoiled;
};

HOST_DEVICE bool slot_is_padding(const struct state_batch *batch, int64_t slot) {
    return slot >= NO_SLOT && slot < batch->lowest_slot;
}

HOST_DEVICE bool is_within(const struct state_batch *batch, enum fault_cause cause, int32_t request,
                           int64_t value, int64_t least, int64_t most) {
    if (value >= least && value <= most)
        return true;
    fault_report(batch->fault, cause, request, value);
    return false;
}

/* The columns of write_slots that a request of so many tokens uses. */
HOST_DEVICE int32_t write_columns(const struct state_batch *batch, int32_t tokens) {
    const int32_t columns = batch->write_slots.columns;
    return batch->write_after.first_column.dtype ? columns : min32(columns, tokens);
}

HOST_DEVICE bool writes_are_good(const struct state_batch *batch, int32_t request, int32_t tokens) {
    int64_t earliest = 1;
    NO_UNROLL
    for (int32_t column = 0; column < write_columns(batch, tokens); column++) {
        const int64_t slot = table_load(&batch->write_slots, request, column);
        if (slot_is_padding(batch, slot))
            continue;
        if (!is_within(batch, batch->write_slots_cause, request, slot, 0, batch->pool_slots - 1))
            return false;
        if (!batch->write_after.first_column.dtype)
            continue;
        const int64_t after = table_load(&batch->write_after, request, column);
        if (!is_within(batch, CAUSE_STATE_WRITE_AFTER, request, after, earliest, tokens))
            return false;
        earliest = after;
    }
    return true;
}

HOST_DEVICE bool request_has_state(const struct state_batch *batch, int32_t request) {
    const struct index_view *view = &batch->has_state;
    if (view->dtype == ATTN_U8)
        return view->base[request * view->stride] != 0;
    return !view->dtype || index_load(view, request) != 0;
}

/* Checks all of a request's entries before any is followed. The offsets must be good. */
HOST_DEVICE struct state_request state_request_of(const struct state_batch *batch, int32_t number) {
    const int32_t first_row = request_start(batch, number);
    const int32_t tokens = request_start(batch, number + 1) - first_row;
    const int64_t accepted = batch->accepted.dtype ? index_load(&batch->accepted, number) : 1;
    const bool has_state = request_has_state(batch, number);
    struct state_request request = {number, first_row, tokens, NO_SLOT, false, false};
    if (tokens == 0)
        return request;
    request.is_spoiled =
        !is_within(batch, CAUSE_STATE_ACCEPTED, number, accepted, 1, batch->read_slots.columns);
    if (request.is_spoiled)
        return request;
    const int64_t slot = table_load(&batch->read_slots, number, (int32_t)accepted - 1);
    if (slot_is_padding(batch, slot))
        return request;
    request.is_live =
        is_within(batch, CAUSE_STATE_READ_SLOTS, number, slot, 0, batch->pool_slots - 1) &&
        writes_are_good(batch, number, tokens);
    request.is_spoiled = !request.is_live;
    request.read_slot = has_state ? (int32_t)slot : NO_SLOT;
    return request;
}

/* What fills the rows of a request that is not live. */
HOST_DEVICE float filler_of(bool is_spoiled) {
    return is_spoiled ? f32_from_bits(0x7FC00000) : 0.0F;
}

enum {
    NEVER = INT32_MAX
};

/* One store of a live request's state. */
struct state_write {
    int32_t column;
    int32_t slot;
    int32_t after; /* so many of the request's tokens, or NEVER if no store is left */
};

/* The first store from `column` on. */
HOST_DEVICE struct state_write write_from(const struct state_batch *batch,
                                          const struct state_request *request, int32_t column) {
    const int32_t columns = write_columns(batch, request->tokens);
    struct state_write write = {column, NO_SLOT, NEVER};
    NO_UNROLL
    for (; write.column < columns; write.column++) {
        write.slot = (int32_t)table_load(&batch->write_slots, request->number, write.column);
        if (slot_is_padding(batch, write.slot))
            continue;
        write.after = batch->write_after.first_column.dtype
                          ? (int32_t)table_load(&batch->write_after, request->number, write.column)
                          : request->tokens - columns + write.column + 1;
        break;
    }
    return write;
}
