#include "operators/draws.h"

#include <string.h>

attn_status view_vocabulary(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                            const struct tensor_rule *rule, struct vocabulary_view *view,
                            attn_error *error) {
    TRY(tensor_check(ctx, name, tensor, rule, error));
    *view = (struct vocabulary_view){0};
    if (!tensor)
        return ATTN_OK;
    const int32_t last = rule->rank - 1;
    if (tensor->desc.shape[last] == 0)
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: the vocabulary must not be empty", name);
    *view = (struct vocabulary_view){.base = tensor_base(tensor),
                                     .request_stride = tensor->steps[0],
                                     .step_stride = last == 2 ? tensor->steps[1] : 0,
                                     .token_stride = tensor->steps[last]};
    return ATTN_OK;
}

attn_status view_counters(const attn_ctx *ctx, const char *name, const attn_tensor *tensor,
                          int32_t requests, uint32_t flags, struct index_view *view,
                          attn_error *error) {
    TRY(view_indices(ctx, name, tensor, ANY_EXTENT, flags, view, error));
    if (tensor && view->count != 1 && view->count != requests)
        return fail(error, ATTN_INVALID_ARGUMENT, "%s: shape[0] must be 1 or %d, not %d", name,
                    requests, view->count);
    return ATTN_OK;
}

uint64_t masses_sum(struct masses *masses) {
    memset(masses->columns, 0, sizeof masses->columns);
    masses->total = 0;
    for (uint32_t token = 0; token < masses->vocabulary; token++) {
        const uint64_t mass = masses->of(masses->context, token);
        masses->columns[column_of(token)] += mass;
        masses->total += mass;
    }
    return masses->total;
}

int32_t find_in_sums(const uint64_t *sums, uint64_t *target) {
    int32_t place = 0;
    for (; sums[place] < *target; place++)
        *target -= sums[place];
    return place;
}

int32_t masses_draw(const struct masses *masses, double uniform) {
    uint64_t target = mass_portion(masses->total, uniform);
    const int32_t column = find_in_sums(masses->columns, &target);
    for (uint32_t place = 0; column_token(column, place) < masses->vocabulary; place++) {
        const uint64_t mass = masses->of(masses->context, column_token(column, place));
        if (target <= mass)
            return (int32_t)column_token(column, place);
        target -= mass;
    }
    return -1; /* only if the row changed during the call */
}
