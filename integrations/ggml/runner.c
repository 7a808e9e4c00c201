#include "runner.h"

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

static bool reserve_workers(struct runner *runner, int count) {
    if (count <= runner->worker_count)
        return true;
    struct worker *workers = realloc(runner->workers, count * sizeof *workers);
    if (!workers)
        return false;
    runner->workers = workers;
    while (runner->worker_count < count)
        workers[runner->worker_count++] = (struct worker){0};
    return true;
}

/* Returns NULL if memory runs out. Masks are told apart by their contents, because ggml refills a
 * mask in place, and does not tell a back end where a step begins. */
static const struct cell_lists *lists_for(struct runner *runner, const struct op *op, int threads) {
    const struct mask_shape shape = {
        .matrices = op->mask->ne[STREAMS],
        .rows = op->mask->ne[TOKENS],
        .cells = op->mask->ne[CHANNELS],
        .streams = op->q->ne[STREAMS],
        .queries = op->q->ne[TOKENS],
    };
    for (int i = 0; i < KEPT_MASKS; i++)
        if (cell_lists_match(&runner->masks[i], &shape, op->mask->data, threads))
            return &runner->masks[i];

    struct cell_lists *lists = &runner->masks[runner->oldest_mask];
    runner->oldest_mask = (runner->oldest_mask + 1) % KEPT_MASKS;
    cell_lists_clear(lists);
    return cell_lists_build(lists, &shape, op->mask->data) ? lists : NULL;
}

/* The team always has all the threads, as ggml's has: OpenMP may end those that a smaller team
 * leaves out, and would then start them again for ggml's next op. */
static void compute_pieces(struct runner *runner, const struct op *op,
                           const struct cell_lists *lists, int threads) {
    const struct split *split = &runner->split;
#pragma omp parallel num_threads(threads) if (split -> count > 1)
    {
        struct worker *worker = &runner->workers[omp_get_thread_num()];
        if (split->count <= omp_get_num_threads()) {
            /* A thread gets the same keys at each step, and may still have them in its cache. */
            if (omp_get_thread_num() < split->count)
                worker_compute(worker, op, lists, split, &split->pieces[omp_get_thread_num()]);
        } else {
#pragma omp for schedule(dynamic) nowait
            for (int64_t i = 0; i < split->count; i++)
                worker_compute(worker, op, lists, split, &split->pieces[i]);
        }
        if (split->partial_floats > 0) {
#pragma omp barrier
#pragma omp for schedule(static, 1) nowait
            for (int64_t i = 0; i < split->count; i++)
                split_merge(split, op, &split->pieces[i]);
        }
    }
}

/* Returns and clears a failure of the workers. */
static attn_status take_failure(struct runner *runner, attn_error *error) {
    attn_status status = ATTN_OK;
    for (int i = 0; i < runner->worker_count; i++) {
        struct worker *worker = &runner->workers[i];
        if (worker->status != ATTN_OK) {
            status = worker->status;
            *error = worker->error;
            worker->status = ATTN_OK;
        }
    }
    return status;
}

static attn_status out_of_memory(attn_error *error, const char *purpose) {
    snprintf(error->message, sizeof error->message, "no memory to %s", purpose);
    return ATTN_OUT_OF_MEMORY;
}

attn_status runner_compute(struct runner *runner, const struct ggml_tensor *node,
                           attn_error *error) {
    const struct op op = op_of(node);
    const int threads = runner->threads > 0 ? runner->threads : omp_get_max_threads();
    const struct cell_lists *lists = NULL;
    if (op.mask && op.mask->ne[HEADS] == 1) {
        lists = lists_for(runner, &op, threads);
        if (!lists)
            return out_of_memory(error, "read the mask");
        if (lists->is_bias)
            lists = NULL;
    }
    if (!reserve_workers(runner, threads) || !split_op(&runner->split, &op, lists, threads))
        return out_of_memory(error, "share the op among threads");

    compute_pieces(runner, &op, lists, threads);
    const attn_status status = take_failure(runner, error);
    if (status == ATTN_OK) {
        runner->runs++;
        runner->listed_runs += lists != NULL;
    }
    return status;
}

void runner_clear(struct runner *runner) {
    for (int i = 0; i < runner->worker_count; i++)
        worker_clear(&runner->workers[i]);
    free(runner->workers);
    split_clear(&runner->split);
    for (int i = 0; i < KEPT_MASKS; i++)
        cell_lists_clear(&runner->masks[i]);
    *runner = (struct runner){0};
}
