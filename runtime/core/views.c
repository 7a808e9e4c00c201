#include "core/views.h"

#include "core/error.h"

attn_status view_indices(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                         int32_t count, uint32_t flags, struct index_view *view,
                         attn_error *error) {
    const struct tensor_rule rule = {flags, INDEX_DTYPES, 1, {count}};
    TRY(tensor_check(ctx, name, tensor, &rule, error));
    *view = (struct index_view){0};
    if (tensor)
        *view = (struct index_view){.base = tensor_base(tensor),
                                    .stride = tensor->steps[0],
                                    .count = (int32_t)tensor->desc.shape[0],
                                    .dtype = tensor->desc.dtype};
    return ATTN_OK;
}

attn_status view_offsets(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                         int32_t requests, int32_t tokens, struct index_view *view, int32_t *q_len,
                         attn_error *error) {
    *q_len = requests ? tokens / requests : 0;
    if (!tensor && *q_len * requests != tokens)
        return fail(error, ATTN_INVALID_ARGUMENT,
                    "%s: must be given, since %d requests cannot share %d rows equally", name,
                    requests, tokens);
    return view_indices(ctx, name, tensor, requests + 1, TENSOR_OPTIONAL, view, error);
}

struct token_view token_view_of(const attn_tensor *tensor, int32_t axis) {
    return (struct token_view){.base = tensor_base(tensor),
                               .token_stride = tensor->steps[axis],
                               .head_stride = tensor->steps[axis + 1],
                               .tokens = (int32_t)tensor->desc.shape[axis],
                               .dtype = tensor->desc.dtype};
}

attn_status view_tokens(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                        const struct tensor_rule *rule, struct token_view *view,
                        attn_error *error) {
    TRY(tensor_check(ctx, name, tensor, rule, error));
    *view = tensor ? token_view_of(tensor, 0) : (struct token_view){0};
    return ATTN_OK;
}

attn_status view_heads(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                       int32_t heads, struct head_view *view, attn_error *error) {
    const struct tensor_rule rule = {TENSOR_OPTIONAL, DTYPE_BIT(ATTN_F32), 1, {heads}};
    TRY(tensor_check(ctx, name, tensor, &rule, error));
    *view = (struct head_view){0};
    if (tensor)
        *view = (struct head_view){.base = (const float *)tensor_base(tensor),
                                   .stride = tensor->steps[0] / (int64_t)sizeof(float)};
    return ATTN_OK;
}
