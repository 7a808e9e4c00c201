#include "mask.h"

#include <stdlib.h>
#include <string.h>

enum {
    F16_SIGN = 0x8000,
    F16_MINUS_INFINITY = 0xFC00,
    MOST_BYTES_FOR_ONE_THREAD = 1 << 16
};

/* The request being built. Its cells are in the order of the queries that first see them. */
struct request {
    int32_t *cells;
    int32_t *first_query;  /* for each entry of `cells` */
    struct key_range seen; /* by its latest query; `end` is also the length of the list */
};

static bool is_visible(uint16_t value) {
    return value != F16_MINUS_INFINITY;
}

static size_t bytes_of(const struct mask_shape *shape) {
    return shape->matrices * shape->rows * shape->cells * sizeof(uint16_t);
}

static const uint16_t *row_of(const struct cell_lists *lists, int64_t stream, int64_t query) {
    const struct mask_shape *shape = &lists->shape;
    return lists->mask + (stream % shape->matrices * shape->rows + query) * shape->cells;
}

static bool has_bias(const uint16_t *row, int64_t cells) {
    int found = 0;
    for (int64_t cell = 0; cell < cells; cell++)
        found |= is_visible(row[cell]) & ((row[cell] & ~F16_SIGN) != 0);
    return found;
}

/* Moves the cells that `row` no longer sees out of the front of the range, as a sliding window
 * needs. Two cells may change places only if the same queries have seen both. Returns whether the
 * row can join the request: that worked, and some cell is still shared. */
static bool drop_hidden_cells(struct request *request, const uint16_t *row) {
    int32_t front = request->seen.begin;
    for (int32_t i = front; i < request->seen.end; i++) {
        const int32_t cell = request->cells[i];
        if (is_visible(row[cell]))
            continue;
        if (request->first_query[i] != request->first_query[front])
            return false;
        request->cells[i] = request->cells[front];
        request->cells[front++] = cell;
    }
    request->seen.begin = front;
    return front < request->seen.end;
}

/* `previous` is the row of the request's previous query, or NULL for its first. */
static void append_new_cells(struct request *request, int32_t query, const uint16_t *row,
                             const uint16_t *previous, int64_t cells) {
    for (int32_t cell = 0; cell < cells; cell++) {
        if (!is_visible(row[cell]) || (previous && is_visible(previous[cell])))
            continue;
        request->cells[request->seen.end] = cell;
        request->first_query[request->seen.end++] = query;
    }
}

/* Adds the request to the lists. `next_token` is the one after its last query. */
static bool close_request(struct cell_lists *lists, struct request *request, int32_t next_token) {
    const int32_t start = lists->starts[lists->requests];
    const int32_t end = start + request->seen.end;
    if (end >= lists->capacity) {
        lists->capacity = 2 * (int64_t)end + 1;
        int32_t *cells = realloc(lists->cells, lists->capacity * sizeof *cells);
        if (!cells)
            return false;
        lists->cells = cells;
    }
    memcpy(lists->cells + start, request->cells, request->seen.end * sizeof *request->cells);
    lists->requests++;
    lists->starts[lists->requests] = end;
    lists->q_offsets[lists->requests] = next_token;
    request->seen = (struct key_range){0, 0};
    return true;
}

/* Returns false if memory runs out. */
static bool list_stream(struct cell_lists *lists, struct request *request, int32_t stream) {
    const struct mask_shape *shape = &lists->shape;
    const uint16_t *previous = NULL;
    int32_t token = stream * shape->queries;
    for (int32_t query = 0; query < shape->queries; query++, token++) {
        const uint16_t *row = row_of(lists, stream, query);
        if (has_bias(row, shape->cells)) {
            lists->is_bias = true;
            return true;
        }
        /* A cell that comes back into view is listed again, so a list can outgrow the cache. */
        const bool has_room = request->seen.end <= shape->cells;
        if (previous && !(has_room && drop_hidden_cells(request, row))) {
            if (!close_request(lists, request, token))
                return false;
            previous = NULL;
        }
        append_new_cells(request, query, row, previous, shape->cells);
        lists->ranges[token] = request->seen;
        previous = row;
    }
    return close_request(lists, request, token);
}

bool cell_lists_match(const struct cell_lists *lists, const struct mask_shape *shape,
                      const uint16_t *mask, int threads) {
    if (memcmp(&lists->shape, shape, sizeof *shape) != 0)
        return false;
    if (bytes_of(shape) <= MOST_BYTES_FOR_ONE_THREAD)
        return memcmp(lists->mask, mask, bytes_of(shape)) == 0;
    bool same = true;
#pragma omp parallel for num_threads(threads) reduction(&& : same)
    for (int64_t row = 0; row < shape->matrices * shape->rows; row++) {
        const int64_t first = row * shape->cells;
        same = same && memcmp(lists->mask + first, mask + first, shape->cells * sizeof *mask) == 0;
    }
    return same;
}

bool cell_lists_build(struct cell_lists *lists, const struct mask_shape *shape,
                      const uint16_t *mask) {
    const size_t tokens = shape->streams * shape->queries;
    lists->shape = *shape;
    lists->mask = malloc(bytes_of(shape));
    lists->q_offsets = calloc(tokens + 1, sizeof *lists->q_offsets);
    lists->starts = calloc(tokens + 1, sizeof *lists->starts);
    lists->ranges = calloc(tokens, sizeof *lists->ranges);
    struct request request = {
        .cells = calloc(2 * shape->cells, sizeof *request.cells),
        .first_query = calloc(2 * shape->cells, sizeof *request.first_query),
    };
    bool has_memory = lists->mask && lists->q_offsets && lists->starts && lists->ranges &&
                      request.cells && request.first_query;
    if (has_memory)
        memcpy(lists->mask, mask, bytes_of(shape));
    for (int32_t stream = 0; has_memory && !lists->is_bias && stream < shape->streams; stream++)
        has_memory = list_stream(lists, &request, stream);
    free(request.cells);
    free(request.first_query);
    if (!has_memory)
        cell_lists_clear(lists);
    return has_memory;
}

void cell_lists_clear(struct cell_lists *lists) {
    free(lists->mask);
    free(lists->q_offsets);
    free(lists->starts);
    free(lists->ranges);
    free(lists->cells);
    *lists = (struct cell_lists){0};
}
