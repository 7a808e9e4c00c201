/* Where in the cache a batch's keys go. Pages that hold no live key are not listed. */
#include <string.h>

#include "support/load.h"

/* A request's row, or its start in a CSR list or a ragged cache. */
static int64_t origin_of(const struct trial *trial, int request) {
    if (trial->rows.tensor || trial->starts.tensor)
        return (int64_t)GET(trial->rows.tensor ? &trial->rows : &trial->starts, request);
    if (trial->problem.layout != ATTN_LAYOUT_RAGGED)
        return request;
    int64_t start = 0;
    for (int r = 0; r < request; r++)
        start += trial->reference[r].kv_len;
    return start;
}

static char *page_entry(const struct trial *trial, int64_t origin, int column) {
    return trial->problem.layout == ATTN_LAYOUT_TABLE ? AT(&trial->pages, origin, column)
                                                      : AT(&trial->pages, origin + column);
}

int64_t trial_slot(const struct trial *trial, int request, int key) {
    const int64_t origin = origin_of(trial, request);
    const int page_size = (int)trial->pool.k.shape.at[1];
    if (trial->problem.layout == ATTN_LAYOUT_RAGGED)
        return origin + key;
    if (trial->problem.layout == ATTN_LAYOUT_PADDED)
        return origin * page_size + key;
    const int64_t page = *(const int32_t *)page_entry(trial, origin, key / page_size);
    return page * page_size + key % page_size;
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
            start += trial_pages_for(trial, trial->reference[r].kv_len);
            put_if_given(start, &trial->ends, r);
        }
    }
}

/* The request whose copy of a page this one shares, or else this request itself. A page that a
 * prefix fills only in part is never shared. */
static int lender_of(const struct trial *trial, int request, int column) {
    for (int g = 0; g < trial->loaded->groups; g++) {
        const struct prefix *prefix = &trial->loaded->prefixes[g];
        if (follows_in(prefix, request) && column < prefix->keys / trial->problem.page_size)
            return prefix->first;
    }
    return request;
}

static void load_pages(struct trial *trial, const struct draft *drafts) {
    const int page_size = trial->problem.page_size;
    const int *next_page = random_order(&trial->random, (int)trial->pool.k.shape.at[0]);
    for (int r = 0; r < trial->loaded->requests; r++) {
        const int keys = trial->reference[r].kv_len;
        for (int column = 0, key = 0; key < keys; column++, key += page_size) {
            int32_t *entry = (int32_t *)page_entry(trial, origin_of(trial, r), column);
            const int lender = lender_of(trial, r, column);
            if (lender != r)
                *entry = *(int32_t *)page_entry(trial, origin_of(trial, lender), column);
            else if (memchr(drafts[r].live + key, true, MIN(page_size, keys - key)))
                *entry = *next_page++;
        }
    }
}

static void turn_selection_to_slots(const struct trial *trial, const struct draft *drafts) {
    const int64_t *shape = trial->selected.shape.at;
    for (int r = 0; r < trial->loaded->requests; r++) {
        const struct reference_request *request = &trial->reference[r];
        for (int64_t i = 0; i < request->q_len * shape[1] * shape[2]; i++)
            if (request->selected[i] >= 0)
                PUT(trial_slot(trial, r, request->selected[i]), &trial->selected,
                    drafts[r].first_token + i / shape[2] / shape[1], i / shape[2] % shape[1],
                    i % shape[2]);
    }
}

void load_places(struct trial *trial, const struct draft *drafts) {
    load_origins(trial);
    if (trial->pages.tensor)
        load_pages(trial, drafts);
    if (trial->problem.selects_slots)
        turn_selection_to_slots(trial, drafts);
}
