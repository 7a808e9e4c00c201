/* Leaving each query's own key and value for the run to write. */
#include "support/load.h"

static void swap_rows(char *a, char *b, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) {
        const char byte = a[i];
        a[i] = b[i];
        b[i] = byte;
    }
}

/* Exchanges, on the host, the rows of `fresh` with those of their slots in `pool`. */
static void swap_side(const struct trial *trial, const struct array *fresh,
                      const struct array *pool) {
    const int64_t page_size = pool->shape.at[1];
    for (int r = 0, token = 0; r < trial->loaded->requests; r++) {
        const struct lengths lengths = trial->loaded->lengths[r];
        for (int key = lengths.kv - lengths.q; key < lengths.kv; key++, token++) {
            if (key < 0)
                continue;
            const int64_t slot = trial_slot(trial, r, key);
            for (int head = 0; head < trial->problem.kv_heads; head++)
                swap_rows(AT(fresh, token, head),
                          AT(pool, slot / page_size, slot % page_size, head),
                          array_row_bytes(pool));
        }
    }
}

static void swap_sides(const struct trial *trial) {
    swap_side(trial, &trial->new_k, &trial->pool.k);
    if (trial->new_v.tensor)
        swap_side(trial, &trial->new_v, &trial->pool.v);
}

void upload_without_new_keys(const struct trial *trial) {
    swap_sides(trial);
    buffer_upload(trial->new_k.buffer);
    if (trial->new_v.tensor)
        buffer_upload(trial->new_v.buffer);
    pool_each_buffer(&trial->pool, buffer_upload);
    swap_sides(trial);
}
