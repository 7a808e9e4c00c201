/* The keys and values of a grouped cache. Each row is drawn as it will lie, and the reference gets
 * its values as f32. */
#include <string.h>

#include "support/load.h"

/* K or V. */
struct side {
    const struct array *codes, *tail, *scales;
    int dim;
    float *values; /* [keys, kv_heads, dim] */
    double gain;   /* of its scales */
};

static int channels_of(const struct array *rows) {
    return rows->tensor ? row_channels(rows->dtype, (int)rows->shape.at[3]) : 0;
}

/* About 1 over the size of the format's noise, and for e8m0 one of three powers of two. */
static double draw_scale(uint64_t *random, attn_dtype format, attn_dtype dtype) {
    const double usual = noise_scale(format);
    return usual * (dtype == ATTN_E8M0 ? (1 << random_below(random, 3)) / 2.0
                                       : random_between(random, 0.5, 1.5));
}

static void draw_codes(uint64_t *random, attn_dtype dtype, int channels, char *codes) {
    const size_t bytes = row_size(dtype, channels);
    const size_t block = row_size(dtype, GGML_BLOCK);
    random_noise(random, dtype, codes, row_elements(dtype, channels));
    for (size_t at = 0; is_ggml_type(dtype) && at < bytes; at += block)
        number_store(ATTN_F16, codes + at,
                     random_between(random, 0.5, 1.5) / (dtype == ATTN_Q8_0 ? I8_NOISE : -4));
}

/* Draws a row into its slot, and gives its values. */
static void draw_row(uint64_t *random, const struct side *side, const int64_t index[4],
                     float *values) {
    const int front = channels_of(side->codes);
    double row[ATTN_MAX_HEAD_DIM];
    draw_codes(random, side->codes->dtype, front, array_at(side->codes, index));
    numbers_load(side->codes->dtype, array_at(side->codes, index), front, row);
    const int rank = side->scales->shape.rank;
    const int groups = rank == 4 ? (int)side->scales->shape.at[3] : rank == 3;
    for (int group = 0; group < groups; group++) {
        char *at = AT(side->scales, index[0], index[1], index[2], group);
        number_store(side->scales->dtype, at,
                     side->gain * draw_scale(random, side->codes->dtype, side->scales->dtype));
        const double scale = number_load(side->scales->dtype, at);
        for (int i = group * front / groups; i < (group + 1) * front / groups; i++)
            row[i] *= scale;
    }
    if (side->tail->tensor) {
        draw_codes(random, side->tail->dtype, side->dim - front, array_at(side->tail, index));
        numbers_load(side->tail->dtype, array_at(side->tail, index), side->dim - front,
                     row + front);
    }
    for (int i = 0; i < side->dim; i++)
        values[i] = (float)row[i];
}

static void draw_side(const struct trial *trial, const struct side *side, struct draft *drafts) {
    const int64_t page_size = side->codes->shape.at[1];
    float *values = side->values;
    for (int r = 0; r < trial->loaded->requests; r++) {
        for (int key = 0; key < trial->reference[r].kv_len; key++) {
            const int64_t slot = drafts[r].live[key] ? trial_slot(trial, r, key) : -1;
            for (int head = 0; head < trial->problem.kv_heads; head++, values += side->dim) {
                const int64_t index[4] = {slot / page_size, slot % page_size, head};
                if (slot >= 0)
                    draw_row(&drafts[r].random, side, index, values);
                else
                    memset(values, POISON, sizeof *values * side->dim);
            }
        }
    }
}

/* Under a tiny scale for the whole pool, the groups' scales are as huge. */
static double gain_of(float pool_scale) {
    return pool_scale > 0 && pool_scale < 0x1p-32F ? 1.0 / pool_scale : 1;
}

void load_grouped_cache(struct trial *trial, struct draft *drafts) {
    const struct problem *p = &trial->problem;
    if (trial->loaded->groups || p->fill)
        give_up("the tests give a grouped cache no shared prefixes and no fill");
    const struct side k = {&trial->pool.k, &trial->k_tail,           &trial->k_scales,
                           p->dim,         (float *)trial->packed_k, gain_of(p->k_scale)};
    const struct side v = {&trial->pool.v, &trial->v_tail,           &trial->v_scales,
                           p->v_dim,       (float *)trial->packed_v, gain_of(p->v_scale)};
    draw_side(trial, &k, drafts);
    if (p->pool != POOL_V_IN_K)
        draw_side(trial, &v, drafts);
    size_t row = 0;
    for (int r = 0; r < trial->loaded->requests; r++) {
        trial->reference[r].k = (const char *)(k.values + row * k.dim);
        trial->reference[r].v = (const char *)(v.values + row * v.dim);
        for (int i = 0; i < trial->reference[r].kv_len * p->kv_heads; i++, row++)
            if (p->pool == POOL_V_IN_K)
                memcpy(v.values + row * v.dim, k.values + row * k.dim, sizeof(float) * v.dim);
    }
}
