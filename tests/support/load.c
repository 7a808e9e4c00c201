/* Filling a trial with one batch. Whatever the batch does not need stays poison. */
#include <math.h>
#include <string.h>

#include "support/trial.h"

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

static void put_if_given(int64_t value, const struct array *list, int index) {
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

/* ---- Places in the cache ---- */

/* Keys before the first query's window or chunk are poison, and their pages are not listed. */
static int first_key_kept(const struct problem *p, struct lengths lengths) {
    const int position = MAX(0, lengths.kv - lengths.q);
    const int by_window = p->window ? MAX(0, position - p->window + 1) : 0;
    const int by_chunk = p->chunk ? position - position % p->chunk : 0;
    return MAX(by_window, by_chunk);
}

/* A request's row, or its start in a CSR list or a ragged cache. */
static int64_t origin_of(const struct trial *trial, int request) {
    if (trial->rows.tensor || trial->starts.tensor)
        return (int64_t)GET(trial->rows.tensor ? &trial->rows : &trial->starts, request);
    if (trial->problem.layout != ATTN_LAYOUT_RAGGED)
        return request;
    int64_t start = 0;
    for (int r = 0; r < request; r++)
        start += lengths_of(trial, r).kv;
    return start;
}

static char *page_entry(const struct trial *trial, int64_t origin, int column) {
    return trial->problem.layout == ATTN_LAYOUT_TABLE ? AT(&trial->pages, origin, column)
                                                      : AT(&trial->pages, origin + column);
}

static int64_t slot_from(const struct trial *trial, int64_t origin, int key) {
    const int page_size = (int)trial->pool.k.shape.at[1];
    if (trial->problem.layout == ATTN_LAYOUT_RAGGED)
        return origin + key;
    if (trial->problem.layout == ATTN_LAYOUT_PADDED)
        return origin * page_size + key;
    const int64_t page = *(const int32_t *)page_entry(trial, origin, key / page_size);
    return page * page_size + key % page_size;
}

int64_t trial_slot(const struct trial *trial, int request, int key) {
    return slot_from(trial, origin_of(trial, request), key);
}

static void load_origins(struct trial *trial) {
    const int requests = trial->loaded->requests;
    const bool indirect = trial->problem.options & INDIRECT;
    if (trial->rows.tensor) {
        const struct array *rows = trial->pages.tensor ? &trial->pages : &trial->pool.k;
        const int *order = random_order(&trial->random, (int)rows->shape.at[0]);
        for (int r = 0; r < requests; r++)
            PUT(order[r], &trial->rows, r);
    }
    if (trial->starts.tensor) {
        const int *order = random_order(&trial->random, requests);
        int64_t start = 0;
        for (int i = 0; i < requests; i++) {
            const int r = indirect ? order[i] : i;
            start += indirect;
            PUT(start, &trial->starts, r);
            start += trial_pages_for(trial, lengths_of(trial, r).kv);
        }
    }
}

static void load_pages(struct trial *trial) {
    const int *next_page = random_order(&trial->random, (int)trial->pool.k.shape.at[0]);
    for (int r = 0; r < trial->loaded->requests; r++) {
        const struct lengths lengths = lengths_of(trial, r);
        const int first = first_key_kept(&trial->problem, lengths) / trial->problem.page_size;
        for (int column = first; column < trial_pages_for(trial, lengths.kv); column++)
            *(int32_t *)page_entry(trial, origin_of(trial, r), column) = *next_page++;
    }
}

/* ---- Data ---- */

/* Fills packed [count, heads, dim] in the type and dims of `like`, and returns its end. */
static char *fill_rows(struct trial *trial, char tensor, const struct array *like, char *rows,
                       int count) {
    const size_t size = number_size(like->dtype);
    const size_t width =
        like->shape.at[like->shape.rank - 2] * like->shape.at[like->shape.rank - 1];
    random_noise(&trial->random, like->dtype, rows, count * width);
    for (int index = 0; trial->problem.fill && index < count; index++) {
        char *row = rows + index * width * size;
        const double value = trial->problem.fill(tensor, index);
        if (isnan(value))
            continue;
        number_store(like->dtype, row, value);
        for (size_t done = 1; done < width; done *= 2)
            memcpy(row + done * size, row, MIN(done, width - done) * size);
    }
    return rows + count * width * size;
}

static void load_queries(const struct trial *trial) {
    const size_t bytes = array_row_bytes(&trial->q);
    const char *row = trial->packed_q;
    for (int token = 0; token < trial->loaded->tokens; token++)
        for (int head = 0; head < trial->problem.q_heads; head++, row += bytes)
            memcpy(AT(&trial->q, token, head), row, bytes);
}

/* Puts a request's packed keys or values in their slots. */
static void scatter(const struct trial *trial, int request, const struct array *pool,
                    const char *packed) {
    const struct lengths lengths = lengths_of(trial, request);
    const int heads = trial->problem.kv_heads;
    const int64_t page_size = pool->shape.at[1];
    const int64_t origin = origin_of(trial, request);
    const size_t bytes = array_row_bytes(pool);
    for (int key = first_key_kept(&trial->problem, lengths); key < lengths.kv; key++) {
        const int64_t slot = slot_from(trial, origin, key);
        for (int head = 0; head < heads; head++)
            memcpy(AT(pool, slot / page_size, slot % page_size, head),
                   packed + ((size_t)key * heads + head) * bytes, bytes);
    }
}

static void load_data(struct trial *trial) {
    const struct pool *pool = &trial->pool;
    char *q = trial->packed_q;
    char *k = trial->packed_k;
    char *v = trial->packed_v;
    for (int r = 0; r < trial->loaded->requests; r++) {
        const struct lengths lengths = lengths_of(trial, r);
        char *const keys = k;
        char *const values = v;
        trial->reference[r] = (struct reference_request){lengths.q, lengths.kv, q, k, v, NULL};
        q = fill_rows(trial, 'q', &trial->q, q, lengths.q);
        k = fill_rows(trial, 'k', &pool->k, k, lengths.kv);
        v = fill_rows(trial, 'v', &pool->v, v, lengths.kv);
        if (trial->problem.pool == POOL_V_IN_K)
            for (int row = 0; row < lengths.kv * trial->problem.kv_heads; row++)
                memcpy(values + row * array_row_bytes(&pool->v),
                       keys + row * array_row_bytes(&pool->k), array_row_bytes(&pool->v));
        scatter(trial, r, &pool->k, keys);
        scatter(trial, r, &pool->v, values);
    }
    load_queries(trial);
}

/* ---- Masks ---- */

/* A quarter of all keys are hidden. So are whole rows, and long runs at the start of others, which
 * leave a kernel blocks or parts that have no finite score. */
static bool is_hidden(uint64_t *random, int row, int column, int columns) {
    if (row % 7 == 5 || (row % 3 == 1 && column < columns * 2 / 3))
        return true;
    return random_below(random, 4) == 0;
}

static void fill_mask(struct trial *trial, char *mask, struct lengths lengths) {
    const attn_dtype dtype = trial->problem.mask;
    const size_t size = number_size(dtype);
    const int columns = trial->problem.options & MASK_TAIL ? lengths.q : lengths.kv;
    float hidden = 0; /* room for -inf in any type */
    number_store(dtype == ATTN_U8 ? ATTN_F32 : dtype, &hidden, -INFINITY);
    if (dtype != ATTN_U8)
        random_noise(&trial->random, dtype, mask, (size_t)lengths.q * columns);
    for (int row = 0; row < lengths.q; row++) {
        for (int column = 0; column < columns; column++) {
            const size_t at = (size_t)row * columns + column;
            if (!is_hidden(&trial->random, row, column, columns))
                continue;
            if (dtype == ATTN_U8)
                ((uint8_t *)mask)[at / 8] &= ~(1U << at % 8); /* poison is all ones */
            else
                memcpy(mask + at * size, &hidden, size);
        }
    }
}

/* The last request's mask comes first, so that only mask_offsets can find them. */
static void load_masks(struct trial *trial) {
    const int heads = trial->problem.options & MASK_BY_HEAD ? trial->problem.q_heads : 1;
    int64_t offset = 0;
    for (int r = trial->loaded->requests - 1; r >= 0; r--) {
        char *mask = AT(&trial->mask, 0) + offset * number_size(trial->mask.dtype);
        for (int head = 0; head < heads; head++)
            fill_mask(trial, mask + head * trial->layer.mask_head_bytes, lengths_of(trial, r));
        trial->reference[r].mask = mask;
        put_if_given(offset, &trial->mask_offsets, r);
        offset += trial_mask_length(trial, lengths_of(trial, r));
    }
}

/* ---- The whole batch ---- */

/* `factor`, where 0 is 1, times the array's value for each head if the trial has the array. */
static const double *read_by_head(const struct array *array, int heads, double factor) {
    double *values = scope_alloc(sizeof *values * heads);
    for (int head = 0; head < heads; head++)
        values[head] = (factor != 0 ? factor : 1) *
                       (array->tensor ? GET(array, head % array->shape.at[0]) : 1);
    return values;
}

static void read_heads(struct trial *trial) {
    const struct problem *p = &trial->problem;
    struct reference_layer *layer = &trial->layer;
    layer->k_scales = read_by_head(&trial->k_scales, p->kv_heads, trial->cache.k_scale);
    layer->v_scales = read_by_head(&trial->v_scales, p->kv_heads, trial->cache.v_scale);
    layer->sinks = trial->sinks.tensor ? read_by_head(&trial->sinks, p->q_heads, 1) : NULL;
    layer->slopes = trial->slopes.tensor ? read_by_head(&trial->slopes, p->q_heads, 1) : NULL;
}

static void poison_batch(const struct trial *trial) {
    const struct array *arrays[] = {&trial->q_offsets,     &trial->kv_lens, &trial->kv_offsets,
                                    &trial->last_page_len, &trial->pages,   &trial->starts,
                                    &trial->rows,          &trial->q,       &trial->mask,
                                    &trial->mask_offsets};
    for (int i = 0; i < COUNT(arrays); i++)
        if (arrays[i]->buffer)
            buffer_poison(arrays[i]->buffer);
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
    set_subject("%s batch %d \"%.*s\" %s", trial->support.kernel, batch, trial->loaded->text_length,
                trial->loaded->text, trial->description);
    read_heads(trial);
    load_lengths(trial);
    load_origins(trial);
    if (trial->pages.tensor)
        load_pages(trial);
    load_data(trial);
    if (trial->mask.tensor)
        load_masks(trial);
    trial_each_input(trial, upload);
    pool_each_buffer(&trial->pool, buffer_upload);
    trial_clear(trial);
}
