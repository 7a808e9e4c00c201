/* Random positions, trees, key ranges, selected pages, masks and prefixes: all that decides which
 * keys a query sees. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "support/load.h"

/* ---- Positions ---- */

/* Each node's parent, which is an earlier node or -1. */
static const int *draw_tree(uint64_t *random, int nodes) {
    int *parents = scope_alloc(sizeof *parents * nodes);
    for (int node = 0; node < nodes; node++)
        parents[node] = node - 1 - random_below(random, MIN(node + 1, 5));
    return parents;
}

static int64_t draw_position(uint64_t *random, enum placing placing, int keys, int token) {
    /* Positions that bf16, f16 and f32 cannot hold exactly, and the largest that is allowed. */
    static const int64_t far[] = {15962, 131071, (1 << 24) + 1001, ATTN_MAX_KV_LEN};
    if (placing == FAR)
        return RANDOM_ITEM(random, far) - token % 1000;
    const int least = keys % 3 ? keys / 2 : -5; /* so that windows leave some requests dead keys */
    return least + random_below(random, keys + 8 - least);
}

static void load_positions(struct trial *trial, int r, struct draft *draft, const int *parents) {
    struct reference_request *request = &trial->reference[r];
    int64_t *positions = scope_alloc(sizeof *positions * request->q_len);
    for (int i = 0; i < request->q_len; i++) {
        if (!parents)
            positions[i] =
                draw_position(&draft->random, trial->problem.positions, request->kv_len, i);
        else if (parents[i] < 0)
            positions[i] = request->kv_len - request->q_len;
        else
            positions[i] = positions[parents[i]] + 1;
        PUT(positions[i], &trial->positions, draft->first_token + i);
    }
    request->positions = positions;
}

/* ---- Key ranges ---- */

/* A query's key range. The request's length picks one of three patterns: text with images of 24
 * tokens; arbitrary ranges, some of them empty, backwards or as wide as `limit`; or arbitrary
 * ranges that never include the first keys. */
static struct reference_range draw_range(uint64_t *random, int keys, int place, int64_t limit) {
    if (keys % 3 == 0)
        return (struct reference_range){0, place / 24 % 2 ? place / 24 * 24 + 24 : place + 1};
    const int least = keys % 3 == 1 ? -9 : keys / 3;
    struct reference_range range = {.lo = least + random_below(random, keys - least)};
    range.hi = range.lo - keys / 8 + random_below(random, keys);
    if (random_below(random, 8) == 0)
        range.hi = limit;
    if (least < 0 && random_below(random, 8) == 0)
        range.lo = -limit - 1;
    return range;
}

static void load_ranges(struct trial *trial, int r, struct draft *draft) {
    struct reference_request *request = &trial->reference[r];
    const int64_t limit = trial->key_ranges.dtype == ATTN_I64 ? 1L << 40 : INT32_MAX;
    struct reference_range *ranges = scope_alloc(sizeof *ranges * request->q_len);
    for (int i = 0; i < request->q_len; i++) {
        ranges[i] = draw_range(&draft->random, request->kv_len,
                               request->kv_len - request->q_len + i, limit);
        PUT(ranges[i].lo, &trial->key_ranges, draft->first_token + i, 0);
        PUT(ranges[i].hi, &trial->key_ranges, draft->first_token + i, 1);
    }
    request->ranges = ranges;
}

/* ---- Selected pages ---- */

/* Pages in any order, with -1 anywhere. No query takes every fourth page, so that even a prefill
 * leaves some dead. */
static void draw_selection(uint64_t *random, int pages, int32_t *list, int budget) {
    const int mark = scope_mark();
    const int *order = random_order(random, MAX(pages, budget));
    for (int i = 0; i < budget; i++)
        list[i] = order[i] < pages && order[i] % 4 != 2 ? order[i] : -1;
    scope_release(mark);
}

static void load_selection(struct trial *trial, int r, struct draft *draft) {
    struct reference_request *request = &trial->reference[r];
    const int heads = trial->problem.kv_heads;
    const int budget = trial->problem.page_budget;
    const int size = problem_selection_size(&trial->problem);
    int32_t *list = scope_alloc(sizeof *list * request->q_len * heads * budget);
    request->selected = list;
    for (int row = 0; row < request->q_len * heads; row++, list += budget) {
        draw_selection(&draft->random, (request->kv_len + size - 1) / size, list, budget);
        for (int i = 0; i < budget; i++)
            PUT(list[i], &trial->selected, draft->first_token + row / heads, row % heads, i);
    }
}

/* ---- Masks ---- */

/* A quarter of all keys are hidden. So are whole rows, and long runs at the start of others, which
 * leave a kernel blocks or parts that have no finite score. */
static bool is_hidden(uint64_t *random, int row, int column, int columns) {
    if (row % 7 == 5 || (row % 3 == 1 && column < columns * 2 / 3))
        return true;
    return random_below(random, 4) == 0;
}

/* Whether a key is outside its row's band. The number of columns picks the bands: causal, padding
 * at both ends, a window, or a window that leaves the last rows nothing. */
static bool is_outside_band(struct lengths lengths, int row, int column) {
    const int own = lengths.kv - lengths.q + row;
    if (row % 97 == 90 && column == own / 2)
        return true;
    switch (lengths.kv % 4) {
    case 0:
        return column > MAX(own, 0);
    case 1:
        return column < lengths.kv / 4 || column > lengths.kv * 2 / 3;
    case 2:
        return column > MAX(own, 0) || column < own - 400;
    default:
        return abs(column - own) > 300 || row > lengths.q / 2;
    }
}

static bool descends(const int *parents, int node, int ancestor) {
    while (node > ancestor)
        node = parents[node];
    return node == ancestor;
}

static void fill_mask(const struct trial *trial, uint64_t *random, char *mask,
                      struct lengths lengths, const int *parents) {
    const attn_dtype dtype = trial->problem.mask;
    const size_t size = number_size(dtype);
    lengths = trial_mask_shape(trial, lengths);
    const int columns = lengths.kv;
    const enum mask_pattern pattern = trial->problem.mask_pattern;
    const double lowest = dtype == ATTN_F16 ? -65504 : -0x1.FEp127;
    float hidden = 0; /* room for any type */
    number_store(dtype == ATTN_U8 ? ATTN_F32 : dtype, &hidden,
                 pattern == MASK_FINITE_BANDS ? lowest : -INFINITY);
    if (dtype != ATTN_U8 && (pattern == MASK_NOISE || pattern == MASK_OPEN_NOISE))
        random_noise(random, dtype, mask, (size_t)lengths.q * columns);
    else if (dtype != ATTN_U8)
        memset(mask, 0, size * lengths.q * columns);
    for (int row = 0; row < lengths.q; row++) {
        for (int column = 0; column < columns; column++) {
            const size_t at = (size_t)row * columns + column;
            bool hides;
            if (parents)
                hides = !descends(parents, row, column);
            else if (pattern == MASK_NOISE)
                hides = is_hidden(random, row, column, columns);
            else if (pattern == MASK_OPEN_NOISE)
                hides = random_below(random, 3000) == 0;
            else
                hides = is_outside_band(lengths, row, column);
            if (!hides)
                continue;
            if (dtype == ATTN_U8)
                ((uint8_t *)mask)[at / 8] &= ~(1U << at % 8); /* poison is all ones */
            else
                memcpy(mask + at * size, &hidden, size);
        }
    }
}

/* Returns the elements that it took from `offset` on. */
static int64_t load_mask(struct trial *trial, int r, struct draft *draft, int64_t offset,
                         const int *parents) {
    const int heads = trial->problem.options & MASK_BY_HEAD ? trial->problem.q_heads : 1;
    const struct lengths lengths = trial->loaded->lengths[r];
    char *mask = AT(&trial->mask, 0) + offset * number_size(trial->mask.dtype);
    for (int head = 0; head < heads; head++)
        fill_mask(trial, &draft->random, mask + head * trial->layer.mask_head_bytes, lengths,
                  parents);
    trial->reference[r].mask = mask;
    put_if_given(offset, &trial->mask_offsets, r);
    return trial_mask_length(trial, lengths);
}

/* ---- Live keys ---- */

static void find_live_keys(const struct trial *trial, int r, bool *live) {
    const struct problem *p = &trial->problem;
    const struct reference_request *request = &trial->reference[r];
    int64_t first = request->kv_len;
    for (int i = 0; i < request->q_len; i++) {
        const struct reference_range range = reference_range(&trial->layer.config, request, i);
        first = range.lo < range.hi ? MIN(first, range.lo) : first;
    }
    if (p->positions == TREE) /* every node is a new token */
        first = MIN(first, MAX(0, request->kv_len - request->q_len));
    memset(live, !request->selected, request->kv_len);
    for (int i = 0; request->selected && i < request->q_len * p->kv_heads * p->page_budget; i++) {
        const int key = request->selected[i] * problem_selection_size(p);
        if (key >= 0)
            memset(live + key, true, MIN(problem_selection_size(p), request->kv_len - key));
    }
    if (first > p->keep_first)
        memset(live + p->keep_first, false, first - p->keep_first);
}

/* A key of a shared prefix is live for every request of the group if it is live for one. */
static void share_live_keys(const struct prefix *prefix, const struct draft *drafts) {
    const struct draft *members = drafts + prefix->first;
    for (int m = 1; m < prefix->count; m++)
        for (int key = 0; key < prefix->keys; key++)
            members[0].live[key] |= members[m].live[key];
    for (int m = 1; m < prefix->count; m++)
        memcpy(members[m].live, members[0].live, prefix->keys);
}

/* Spare rows are padding, with poison beside their count. */
static void load_prefixes(const struct trial *trial, const struct draft *drafts) {
    for (int g = 0; g < trial->prefixes.shape.at[0]; g++) {
        const struct prefix prefix =
            g < trial->loaded->groups ? trial->loaded->prefixes[g] : (struct prefix){-1, 0, -1};
        PUT(prefix.first, &trial->prefixes, g, 0);
        PUT(prefix.count, &trial->prefixes, g, 1);
        PUT(prefix.keys, &trial->prefixes, g, 2);
        if (prefix.count)
            share_live_keys(&prefix, drafts);
    }
}

/* The last request's mask comes first, so that only mask_offsets can find them. */
void load_masks(struct trial *trial, struct draft *drafts) {
    const struct problem *p = &trial->problem;
    int64_t mask_offset = 0;
    for (int r = trial->loaded->requests - 1; r >= 0; r--) {
        struct draft *draft = &drafts[r];
        const int *parents =
            p->positions == TREE ? draw_tree(&draft->random, trial->reference[r].q_len) : NULL;
        if (p->positions)
            load_positions(trial, r, draft, parents);
        if (p->options & KEY_RANGES)
            load_ranges(trial, r, draft);
        if (p->page_budget)
            load_selection(trial, r, draft);
        if (p->mask)
            mask_offset += load_mask(trial, r, draft, mask_offset, parents);
        find_live_keys(trial, r, draft->live);
    }
    load_prefixes(trial, drafts);
}
