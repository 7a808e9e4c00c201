#include "operators/caches.h"

#include <string.h>

struct whole_cache whole_cache_new(struct call *call, uint32_t role, struct cache_shape shape) {
    static const char *const names[] = {"k",       "v",      "k_scales", "v_scales", "k_zeros",
                                        "v_zeros", "k_tail", "k_min",    "k_max"};
    const attn_dtype zeros = shape.zeros ? shape.scales : 0;
    const attn_dtype types[] = {shape.dtype,
                                shape.dtype,
                                shape.scales,
                                shape.scales,
                                zeros,
                                zeros,
                                shape.tail ? shape.dtype : 0,
                                shape.bounds,
                                shape.bounds};
    const int channels[PART_COUNT] = {shape.dim - shape.tail, shape.dim,
                                      [PART_K_TAIL] = shape.tail};
    struct whole_cache whole = {shape};
    const struct array **parts = whole.parts;
    for (int part = 0; part < PART_COUNT; part++) {
        struct axes axes = AXES(shape.pages, shape.page_size, shape.heads,
                                row_elements(shape.dtype, channels[part]));
        axes.rank = channels[part] ? 4 : 3;
        if (part >= PART_K_MIN)
            axes = AXES(shape.pages, shape.heads, shape.dim);
        const bool by_token = part < PART_K_MIN && !channels[part];
        if (types[part])
            parts[part] =
                operand(call, names[part], role | (by_token ? ANY_STRIDES : 0), types[part], axes);
    }
    whole.cache = (attn_cache){sizeof(attn_cache),
                               .k = parts[PART_K]->tensor,
                               .v = parts[PART_V]->tensor,
                               .k_scale = shape.scale,
                               .v_scale = shape.scale,
                               .k_scales = tensor_of(parts[PART_K_SCALES]),
                               .v_scales = tensor_of(parts[PART_V_SCALES]),
                               .k_zeros = tensor_of(parts[PART_K_ZEROS]),
                               .v_zeros = tensor_of(parts[PART_V_ZEROS]),
                               .k_tail = tensor_of(parts[PART_K_TAIL]),
                               .k_min = tensor_of(parts[PART_K_MIN]),
                               .k_max = tensor_of(parts[PART_K_MAX])};
    return whole;
}

bool same_slot(enum part part, const struct array *a, int64_t a_slot, const struct array *b,
               int64_t b_slot, int page_size) {
    const bool by_page = part >= PART_K_MIN;
    const size_t bytes = by_page || a->shape.rank == 4 ? array_row_bytes(a) : number_size(a->dtype);
    bool same = true;
    for (int head = 0; head < a->shape.at[by_page ? 1 : 2]; head++) {
        const char *x = by_page ? AT(a, a_slot / page_size, head)
                                : AT(a, a_slot / page_size, a_slot % page_size, head);
        const char *y = by_page ? AT(b, b_slot / page_size, head)
                                : AT(b, b_slot / page_size, b_slot % page_size, head);
        same &= memcmp(x, y, bytes) == 0;
    }
    return same;
}
