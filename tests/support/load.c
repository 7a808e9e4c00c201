/* Filling a trial with one batch. Whatever the batch does not need stays poison. */
#include <math.h>
#include <string.h>

#include "support/load.h"

/* Requests past the batch's own are empty, unless live_requests lets them be poison. */
static int described_requests(const struct trial *trial) {
    const bool by_value =
        trial->problem.options & Q_BY_VALUE || trial->problem.kv_form == KV_BY_VALUE;
    return by_value || trial->live_requests.tensor ? trial->loaded->requests : trial->requests;
}

static struct lengths lengths_of(const struct trial *trial, int request) {
    return request < trial->loaded->requests ? trial->loaded->lengths[request]
                                             : (struct lengths){0, 0};
}

void put_if_given(int64_t value, const struct array *list, int index) {
    if (list->tensor)
        PUT(value, list, index);
}

static void load_lengths(struct trial *trial) {
    const struct problem *p = &trial->problem;
    const int requests = described_requests(trial);
    int64_t tokens = 0;
    int64_t offset = p->options & INDIRECT ? 5 : 0; /* kv_offsets need not start at 0 */
    for (int r = 0; r < requests; r++) {
        const struct lengths lengths = lengths_of(trial, r);
        put_if_given(tokens, &trial->q_offsets, r);
        put_if_given(offset, &trial->kv_offsets, r);
        put_if_given(lengths.kv, &trial->kv_lens, r);
        if (p->kv_form == KV_LAST_PAGE && lengths.kv)
            PUT((lengths.kv - 1) % p->page_size + 1, &trial->last_page_len, r);
        tokens += lengths.q;
        offset += p->kv_form == KV_LAST_PAGE ? trial_pages_for(trial, lengths.kv) : lengths.kv;
    }
    put_if_given(tokens, &trial->q_offsets, requests);
    put_if_given(offset, &trial->kv_offsets, requests);
    put_if_given(requests, &trial->live_requests, 0);

    const bool lists_count = trial->q_offsets.tensor || p->kv_form != KV_BY_VALUE;
    const int given = trial->live_requests.tensor ? trial->requests : requests;
    trial->batch.requests = lists_count && given == trial->requests ? 0 : given;
    trial->batch.q_len = p->options & Q_BY_VALUE ? lengths_of(trial, 0).q : 0;
    trial->batch.kv_len = p->kv_form == KV_BY_VALUE ? lengths_of(trial, 0).kv : 0;
}

/* ---- Data ---- */

/* Fills packed [count, heads, dim], and returns its end. */
static char *fill_rows(const struct trial *trial, uint64_t *random, char tensor, attn_dtype dtype,
                       int channels, char *rows, int count) {
    const size_t size = number_size(dtype);
    const size_t width = row_elements(dtype, channels);
    random_noise(random, dtype, rows, count * width);
    for (int index = 0; trial->problem.fill && index < count; index++) {
        char *row = rows + index * width * size;
        const double value = trial->problem.fill(tensor, index);
        if (isnan(value))
            continue;
        number_store(dtype, row, dtype == ATTN_U4X2 ? value * 0x11 : value);
        for (size_t done = 1; done < width; done *= 2)
            memcpy(row + done * size, row, MIN(done, width - done) * size);
    }
    return rows + count * width * size;
}

/* Copies a packed row to `index` in an array and in its tail, if it has one. Returns its end. */
static const char *put_row(const char *row, const struct array *array, const struct array *tail,
                           const int64_t index[4]) {
    const size_t bytes = array_row_bytes(array);
    memcpy(array_at(array, index), row, bytes);
    if (!tail->tensor)
        return row + bytes;
    memcpy(array_at(tail, index), row + bytes, array_row_bytes(tail));
    return row + bytes + array_row_bytes(tail);
}

static void load_queries(struct trial *trial, struct draft *drafts) {
    const struct problem *p = &trial->problem;
    char *end = trial->packed_q;
    for (int r = 0; r < trial->loaded->requests; r++) {
        trial->reference[r].q = end;
        end = fill_rows(trial, &drafts[r].random, 'q', p->dtype, p->q_heads * p->dim, end,
                        trial->reference[r].q_len);
    }
    const char *row = trial->packed_q;
    for (int token = 0; token < trial->loaded->tokens; token++)
        for (int head = 0; head < p->q_heads; head++)
            row = put_row(row, &trial->q, &trial->q_tail, (int64_t[4]){token, head});
}

/* The keys or the values of a batch. */
struct side {
    char tensor;
    int dim;
    const struct array *pool, *tail, *scales, *zeros;
    char *rows;                        /* packed [keys, kv_heads, dim] */
    struct reference_scaling *scaling; /* [keys, kv_heads], or NULL */
};

static double rounded(attn_dtype dtype, double value) {
    float room = 0;
    number_store(dtype, &room, value);
    return number_load(dtype, &room);
}

/* A random scale and zero for one row. For 4-bit codes, which are unsigned, the zero also centres
 * the values on 0. */
static struct reference_scaling draw_scaling(const struct side *side, double factor,
                                             uint64_t *random) {
    const attn_dtype format = side->pool->dtype;
    const double scale = noise_scale(format) * random_between(random, 0.5, 1.5);
    const double zero = (format == ATTN_U4X2 ? 7.5 * scale : 0) + random_between(random, -0.5, 0.5);
    return (struct reference_scaling){
        rounded(side->scales->dtype, scale * factor),
        side->zeros->tensor ? rounded(side->zeros->dtype, zero * factor) : 0};
}

/* Where a request's rows begin among the batch's. */
static size_t first_row(const struct trial *trial, const struct draft *drafts, int request) {
    return (drafts[request].live - drafts[0].live) * (size_t)trial->problem.kv_heads;
}

static void draw_side(const struct trial *trial, const struct side *side, struct draft *drafts,
                      int r) {
    const int heads = trial->problem.kv_heads;
    const int keys = trial->reference[r].kv_len;
    const size_t bytes = row_size(side->pool->dtype, side->dim);
    const size_t first = first_row(trial, drafts, r);
    fill_rows(trial, &drafts[r].random, side->tensor, side->pool->dtype, heads * side->dim,
              side->rows + first * bytes, keys);
    for (int row = 0; side->scaling && row < keys * heads; row++) {
        const double from_middle = fabs(2.0 * row / (keys * heads) - 1);
        const double dip = exp2(-trial->problem.scale_octaves * from_middle);
        side->scaling[first + row] =
            draw_scaling(side, trial->problem.token_scale * dip, &drafts[r].random);
    }
    for (int g = 0; g < trial->loaded->groups; g++) {
        const struct prefix *prefix = &trial->loaded->prefixes[g];
        if (!follows_in(prefix, r))
            continue;
        const size_t shared = first_row(trial, drafts, prefix->first);
        const size_t rows = (size_t)prefix->keys * heads;
        memcpy(side->rows + first * bytes, side->rows + shared * bytes, rows * bytes);
        if (side->scaling)
            memcpy(side->scaling + first, side->scaling + shared, rows * sizeof *side->scaling);
    }
}

static void put_scaling(const struct side *side, size_t row, const int64_t index[4]) {
    number_store(side->scales->dtype, array_at(side->scales, index), side->scaling[row].scale);
    if (side->zeros->tensor)
        number_store(side->zeros->dtype, array_at(side->zeros, index), side->scaling[row].zero);
}

/* Puts a request's live rows in their slots. */
static void scatter(const struct trial *trial, const struct side *side, const struct draft *drafts,
                    int r) {
    const int heads = trial->problem.kv_heads;
    const int64_t page_size = side->pool->shape.at[1];
    const size_t bytes = row_size(side->pool->dtype, side->dim);
    for (int key = 0; key < trial->reference[r].kv_len; key++) {
        if (!drafts[r].live[key])
            continue;
        const int64_t slot = trial_slot(trial, r, key);
        for (int head = 0; head < heads; head++) {
            const size_t row = first_row(trial, drafts, r) + (size_t)key * heads + head;
            const int64_t index[4] = {slot / page_size, slot % page_size, head};
            put_row(side->rows + row * bytes, side->pool, side->tail, index);
            if (side->scaling)
                put_scaling(side, row, index);
        }
    }
}

static void load_side(const struct trial *trial, struct side *side, struct draft *drafts) {
    const size_t rows = first_row(trial, drafts, trial->loaded->requests);
    if (side->scales->shape.rank > 1)
        side->scaling = scope_alloc(sizeof *side->scaling * rows);
    for (int r = 0; r < trial->loaded->requests; r++) {
        draw_side(trial, side, drafts, r);
        scatter(trial, side, drafts, r);
    }
}

static void load_cache(struct trial *trial, struct draft *drafts) {
    const struct problem *p = &trial->problem;
    const size_t k_bytes = row_size(p->k_dtype, p->dim);
    const size_t v_bytes = row_size(p->v_dtype, p->v_dim);
    const struct array no_tail = {0};
    struct side k = {'k',
                     p->dim,
                     &trial->pool.k,
                     &trial->k_tail,
                     &trial->k_scales,
                     &trial->k_zeros,
                     trial->packed_k};
    struct side v = {'v',
                     p->v_dim,
                     &trial->pool.v,
                     &no_tail,
                     &trial->v_scales,
                     &trial->v_zeros,
                     trial->packed_v};
    load_side(trial, &k, drafts);
    if (p->pool == POOL_V_IN_K) {
        for (size_t row = 0; row < first_row(trial, drafts, trial->loaded->requests); row++)
            memcpy(v.rows + row * v_bytes, k.rows + row * k_bytes, v_bytes);
        v.scaling = k.scaling;
    } else {
        load_side(trial, &v, drafts);
    }
    for (int r = 0; r < trial->loaded->requests; r++) {
        struct reference_request *request = &trial->reference[r];
        const size_t first = first_row(trial, drafts, r);
        request->k = k.rows + first * k_bytes;
        request->v = v.rows + first * v_bytes;
        request->k_scaling = k.scaling ? k.scaling + first : NULL;
        request->v_scaling = v.scaling ? v.scaling + first : NULL;
    }
}

/* ---- The whole batch ---- */

/* For each head, `factor` (1 if it is 0) times the array's value, if there is an array. */
static const double *read_by_head(const struct array *array, int heads, double factor) {
    double *values = scope_alloc(sizeof *values * heads);
    for (int head = 0; head < heads; head++)
        values[head] = (factor != 0 ? factor : 1) *
                       (array->shape.rank == 1 ? GET(array, head % array->shape.at[0]) : 1);
    return values;
}

static void read_heads(struct trial *trial) {
    const struct problem *p = &trial->problem;
    struct reference_layer *layer = &trial->layer;
    layer->k_scales = read_by_head(&trial->k_scales, p->kv_heads, trial->cache.k_scale);
    layer->v_scales = read_by_head(&trial->v_scales, p->kv_heads, trial->cache.v_scale);
    layer->q_scales = read_by_head(&trial->q_scales, p->q_heads, 1);
    layer->sinks = trial->sinks.tensor ? read_by_head(&trial->sinks, p->q_heads, 1) : NULL;
    layer->slopes = trial->slopes.tensor ? read_by_head(&trial->slopes, p->q_heads, 1) : NULL;
    layer->frequencies = read_by_head(&trial->frequencies, p->rope / 2, 1);
}

/* One for each request, and one that marks their end. */
static struct draft *start_drafts(struct trial *trial) {
    const int requests = trial->loaded->requests;
    size_t keys = 0;
    for (int r = 0; r < requests; r++)
        keys += lengths_of(trial, r).kv;
    struct draft *drafts = scope_alloc(sizeof *drafts * (requests + 1));
    drafts[0] = (struct draft){.live = scope_alloc(keys)};
    for (int r = 0; r < requests; r++) {
        const struct lengths lengths = lengths_of(trial, r);
        uint64_t own = trial->problem.seed + ((uint64_t)lengths.q << 32) + lengths.kv;
        drafts[r].random = random_bits(trial->problem.options & INVARIANT ? &own : &trial->random);
        drafts[r + 1] = (struct draft){.first_token = drafts[r].first_token + lengths.q,
                                       .live = drafts[r].live + lengths.kv};
        trial->reference[r] = (struct reference_request){lengths.q, lengths.kv};
    }
    return drafts;
}

static void poison_batch(const struct trial *trial) {
    const struct array *arrays[] = {&trial->q_offsets,     &trial->kv_lens,   &trial->kv_offsets,
                                    &trial->last_page_len, &trial->pages,     &trial->starts,
                                    &trial->rows,          &trial->q,         &trial->mask,
                                    &trial->mask_offsets,  &trial->positions, &trial->key_ranges,
                                    &trial->k_tail,        &trial->k_zeros,   &trial->v_zeros,
                                    &trial->q_tail,        &trial->selected,  &trial->ends};
    for (int i = 0; i < COUNT(arrays); i++)
        if (arrays[i]->buffer)
            buffer_poison(arrays[i]->buffer);
    if (trial->k_scales.shape.rank > 1)
        buffer_poison(trial->k_scales.buffer);
    if (trial->v_scales.shape.rank > 1)
        buffer_poison(trial->v_scales.buffer);
    pool_each_buffer(&trial->pool, buffer_poison);
}

static void upload(const struct buffer *buffer, const char *name) {
    (void)name;
    buffer_upload(buffer);
}

void trial_load(struct trial *trial, int batch) {
    if (trial->loaded)
        poison_batch(trial);
    trial->loaded = &trial->batches.each[batch];
    set_subject("%s batch %d \"%.*s\" %s", trial->support.kernel, batch,
                MIN(200, trial->loaded->text_length), trial->loaded->text, trial->description);
    read_heads(trial);
    load_lengths(trial);
    struct draft *drafts = start_drafts(trial);
    load_masks(trial, drafts);
    load_places(trial, drafts);
    load_queries(trial, drafts);
    if (problem_is_grouped(&trial->problem))
        load_grouped_cache(trial, drafts);
    else
        load_cache(trial, drafts);
    trial_each_input(trial, upload);
    if (trial->new_k.tensor)
        upload_without_new_keys(trial);
    else
        pool_each_buffer(&trial->pool, buffer_upload);
    trial_clear(trial);
}
