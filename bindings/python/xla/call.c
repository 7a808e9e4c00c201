#include "call.h"

#include <string.h>

#include "status.h"

static attn_status malformed(const char *name, attn_error *error) {
    return refuse(error, ATTN_INVALID_ARGUMENT, name,
                  "is not as this libattn_jax.so expects; is attn.jax of another version?");
}

/* ---- Attributes ---- */

static const void *find_attribute(const struct xla_attributes *all, const char *name, int kind) {
    const size_t length = strlen(name);
    for (int64_t i = 0; i < all->count; i++)
        if (all->kinds[i] == kind && all->names[i]->length == length &&
            memcmp(all->names[i]->chars, name, length) == 0)
            return all->values[i];
    return NULL;
}

/* `type` is XLA_I32 or XLA_F32. */
static attn_status read_number(const struct xla_attributes *all, const char *name, int type,
                               void *number, attn_error *error) {
    const struct xla_scalar *scalar = find_attribute(all, name, XLA_SCALAR);
    if (!scalar || scalar->type != type)
        return malformed(name, error);
    memcpy(number, scalar->value, sizeof(int32_t));
    return ATTN_OK;
}

static attn_status read_config(const struct xla_attributes *all, attn_config *config,
                               attn_error *error) {
    const struct xla_array *words = find_attribute(all, "config", XLA_ARRAY);
    if (!words || words->type != XLA_I32 || words->count != sizeof *config / sizeof(int32_t))
        return malformed("config", error);
    memcpy(config, words->values, sizeof *config);
    return config->struct_size == sizeof *config ? ATTN_OK : malformed("config", error);
}

static attn_status read_attributes(const struct xla_attributes *all, struct call *call,
                                   uint32_t *roles, attn_error *error) {
    TRY(read_config(all, &call->config, error));
    TRY(read_number(all, "roles", XLA_I32, roles, error));
    TRY(read_number(all, "q_len", XLA_I32, &call->q_len, error));
    TRY(read_number(all, "kv_len", XLA_I32, &call->kv_len, error));
    TRY(read_number(all, "run_flags", XLA_I32, &call->run_flags, error));
    TRY(read_number(all, "scale", XLA_F32, &call->scale, error));
    TRY(read_number(all, "soft_cap", XLA_F32, &call->soft_cap, error));
    TRY(read_number(all, "k_scale", XLA_F32, &call->k_scale, error));
    return read_number(all, "v_scale", XLA_F32, &call->v_scale, error);
}

/* ---- Buffers ---- */

static attn_dtype dtype_of(int type) {
    switch (type) {
    case XLA_F32:
        return ATTN_F32;
    case XLA_F16:
        return ATTN_F16;
    case XLA_BF16:
        return ATTN_BF16;
    case XLA_E4M3:
        return ATTN_E4M3;
    case XLA_E5M2:
        return ATTN_E5M2;
    case XLA_I8:
        return ATTN_I8;
    case XLA_U8:
        return ATTN_U8;
    case XLA_I32:
        return ATTN_I32;
    default:
        return ATTN_DTYPE_DEFAULT; /* which attn_tensor_create refuses */
    }
}

/* Turns [requests, heads, cells] into args.mask without a copy. Each head's row starts at its cells
 * of the first request and runs through all later requests, whose starts args.mask_offsets has. */
static void view_as_mask(attn_tensor_desc *desc) {
    const int64_t heads = desc->shape[1];
    const int64_t cells = desc->shape[2];
    const int64_t length = (desc->shape[0] * heads - (heads - 1)) * cells;
    memset(desc->shape, 0, sizeof desc->shape);
    desc->rank = heads == 1 ? 1 : 2;
    desc->shape[0] = heads;
    desc->strides[0] = cells;
    desc->shape[desc->rank - 1] = length;
    desc->strides[desc->rank - 1] = 1;
}

static attn_status read_buffer(const struct xla_buffer *buffer, enum role role, struct call *call,
                               attn_error *error) {
    if (buffer->rank < 1 || buffer->rank > ATTN_MAX_RANK ||
        (role == ROLE_MASK && buffer->rank != 3))
        return malformed("a buffer's rank", error);
    attn_tensor_desc desc = {.struct_size = sizeof desc,
                             .dtype = dtype_of(buffer->type),
                             .device = call->place.device,
                             .device_index = call->place.index,
                             .rank = (int32_t)buffer->rank,
                             .address = (uintptr_t)buffer->data};
    memcpy(desc.shape, buffer->shape, desc.rank * sizeof *desc.shape);
    if (role == ROLE_MASK)
        view_as_mask(&desc);
    if (role == ROLE_SCRATCH)
        call->scratch_bytes = desc.shape[0];
    return attn_tensor_create(&desc, &call->tensors[role], error);
}

/* Deals a list's buffers to those roles in [first, end) that have a bit in `roles`. */
static attn_status read_buffers(const struct xla_buffers *list, uint32_t roles, enum role first,
                                enum role end, struct call *call, attn_error *error) {
    int64_t next = 0;
    for (enum role role = first; role < end; role++) {
        if (!(roles >> role & 1))
            continue;
        if (next == list->count || list->kinds[next] != XLA_BUFFER)
            return malformed("roles", error);
        TRY(read_buffer(list->buffers[next++], role, call, error));
    }
    return next == list->count ? ATTN_OK : malformed("roles", error);
}

attn_status call_read(const struct xla_frame *frame, struct call *call, attn_error *error) {
    uint32_t roles = 0;
    TRY(read_attributes(&frame->attributes, call, &roles, error));
    TRY(read_buffers(&frame->operands, roles, ROLE_Q, ROLE_OUT, call, error));
    return read_buffers(&frame->results, roles, ROLE_OUT, ROLE_COUNT, call, error);
}

void call_close(struct call *call) {
    for (int role = 0; role < ROLE_COUNT; role++)
        attn_tensor_destroy(call->tensors[role]);
}
