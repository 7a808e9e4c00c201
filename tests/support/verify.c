/* Comparing a trial's outputs with the reference.
 *
 * Tolerances. Rounding to bf16 moves a number by at most 2^-8 of itself, and by 0.0017 in the root
 * mean square. Tensor-core kernels round twice: each probability to the query's type before it
 * multiplies V, and then the output. That makes a relative L2 error of about 0.0024, so a whole
 * output may have 0.004. f16 has three more bits. In f32 the error is that of long fp32 sums.
 *
 * One row has too few numbers to average over, and may have ROW_SLACK times as much. Its error is
 * relative to the terms that were summed if those are larger than their sum. A score is an fp32
 * number too, so large ones add their own rounding to both bounds.
 *
 * Tensor cores may also round keys and values that have scales by token, and rotated keys and
 * queries, once to 16 bits. A third rounding, of values, makes 0.0029. That of keys moves each
 * score by 0.0017 of a typical score's size, or by 0.0024 with that of queries, and each
 * probability by as much of itself. Queries of 8 bits are dequantised exactly, to a type no coarser
 * than bf16. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "support/trial.h"

#define SCORE_ROUNDING 0x1p-21 /* a few fp32 operations */

enum {
    ROW_SLACK = 4,
    WHOLE_MINIMUM = 512,      /* numbers that it takes for errors to average out */
    SAMPLE_BUDGET = 12000000, /* multiply-adds that the reference may spend on one batch */
    POOL_READ_BACK = 1 << 20  /* larger pools take too long to compare */
};

double tolerance_of(attn_dtype dtype) {
    if (dtype == ATTN_F32)
        return 2e-5;
    if (number_size(dtype) == 1) /* half a step */
        return dtype == ATTN_E4M3 ? 0x1p-4 : 0x1p-3;
    return dtype == ATTN_BF16 ? 0.004 : 0.004 / 8;
}

double subnormal_step(attn_dtype dtype) {
    if (number_size(dtype) == 1)
        return dtype == ATTN_E4M3 ? 0x1p-9 : 0x1p-16;
    return dtype == ATTN_F16 ? 0x1p-24 : 0;
}

static double probability_tolerance(const struct trial *trial) {
    const attn_dtype dtype = trial->problem.dtype;
    if (trial->support.tier == ATTN_TIER_PLAIN)
        return tolerance_of(ATTN_F32);
    return tolerance_of(number_size(dtype) == 1 ? ATTN_BF16 : dtype);
}

/* The share of a score that fp8 tensor cores may lose, since they truncate each sum to 14 bits. A
 * trial with a tolerance of its own must meet it in spite of that. */
static double fp8_truncation(const struct trial *trial) {
    const struct problem *p = &trial->problem;
    const bool may_use_them =
        p->dtype == ATTN_E4M3 && p->k_dtype == ATTN_E4M3 && trial->support.tier == ATTN_TIER_TUNED;
    return may_use_them && trial->tolerance == 0 ? 0x1p-9 : 0;
}

/* The error allowed in a row's scores because its keys, or the sums of QK, were rounded. */
static double score_tolerance(const struct trial *trial, const struct reference_row *row) {
    if (trial->has_fine_keys)
        return fmin(probability_tolerance(trial), tolerance_of(ATTN_F16)) * row->score_spread;
    const bool rounded = trial->problem.rope || trial->k_scales.shape.rank > 1;
    return (rounded ? probability_tolerance(trial) : fp8_truncation(trial) / 2) * row->score_spread;
}

static double output_tolerance(const struct trial *trial) {
    return fmax(trial->tolerance,
                fmax(probability_tolerance(trial), tolerance_of(trial->problem.out_dtype)));
}

struct place {
    int request;
    int token; /* of the request */
    int head;
    int row; /* of out */
};

struct tally {
    int compared;
    int nan; /* rows of spoiled requests */
    int bad;
    struct place first;
    struct place last;
    char first_detail[160];
    double error_square;
    double allowed_square;
    int64_t numbers;
};

static bool is_before(struct place a, struct place b) {
    return a.row != b.row ? a.row < b.row : a.head < b.head;
}

static void count_bad(struct tally *tally, struct place place, const char *what, int channel,
                      double got, double want) {
    if (!tally->bad || is_before(place, tally->first)) {
        tally->first = place;
        snprintf(tally->first_detail, sizeof tally->first_detail, "%s[%d] is %.7g, want %.7g", what,
                 channel, got, want);
    }
    if (!tally->bad || is_before(tally->last, place))
        tally->last = place;
    tally->bad++;
}

/* An LSE as a natural logarithm. */
static double lse_at(const struct trial *trial, int row, int head) {
    return GET(&trial->lse, row, head) * (trial->problem.options & BASE2 ? log(2) : 1);
}

static bool lse_is_close(const struct trial *trial, double got, const struct reference_row *want) {
    if (want->lse == -INFINITY)
        return got == -INFINITY;
    /* The errors of keys average out, but that of a rotated query is in every score. */
    const double by_scores =
        ROW_SLACK * score_tolerance(trial, want) * (trial->problem.rope ? 1 : want->lse_spread);
    const double relative = tolerance_of(ATTN_F32) + fp8_truncation(trial);
    return fabs(got - want->lse) <= by_scores + relative * (1 + fabs(want->lse)) +
                                        2 * probability_tolerance(trial) * want->lse_spread;
}

static void compare_row(const struct trial *trial, struct place place,
                        const struct reference_row *want, struct tally *tally) {
    const int dim = trial->problem.v_dim;
    double got[ATTN_MAX_HEAD_DIM];
    numbers_load(trial->out.dtype, AT(&trial->out, place.row, place.head), dim, got);
    double error_square = 0;
    double want_square = 0;
    double worst_error = 0;
    int worst = 0;
    for (int c = 0; c < dim; c++) {
        const double error = fabs(got[c] - want->out[c]);
        error_square += error * error;
        want_square += want->out[c] * want->out[c];
        if (!isnan(worst_error) && !(error <= worst_error)) {
            worst_error = error;
            worst = c;
        }
    }
    const bool empty = want->lse_spread == 0;
    const double relative =
        output_tolerance(trial) + (empty ? 0 : SCORE_ROUNDING * fabs(want->lse));
    const double least = empty ? 0 : subnormal_step(trial->out.dtype) * sqrt(dim);
    const double size = fmax(sqrt(want_square), want->out_spread);
    const double by_scores = score_tolerance(trial, want) * want->out_spread;
    tally->compared++;
    if (!(sqrt(error_square) <= ROW_SLACK * hypot(relative * size, by_scores) + least)) {
        count_bad(tally, place, "out", worst, got[worst], want->out[worst]);
        return;
    }
    if (trial->lse.tensor && !lse_is_close(trial, lse_at(trial, place.row, place.head), want))
        count_bad(tally, place, "lse", 0, lse_at(trial, place.row, place.head), want->lse);
    tally->error_square += error_square;
    tally->allowed_square +=
        relative * relative * want_square + by_scores * by_scores + least * least;
    tally->numbers += empty ? 0 : dim;
}

/* Poison is a NaN too, but not one that a run writes. */
static bool is_written_nan(const struct array *array, const char *at) {
    return isnan(number_load(array->dtype, at)) &&
           memcmp(at, "\xFF\xFF\xFF\xFF", number_size(array->dtype)) != 0;
}

bool trial_row_is_nan(const struct trial *trial, int token, int head) {
    bool all = !trial->lse.tensor || is_written_nan(&trial->lse, AT(&trial->lse, token, head));
    for (int c = 0; c < trial->problem.v_dim; c++)
        all &= is_written_nan(&trial->out, AT(&trial->out, token, head, c));
    return all;
}

static bool row_is_finite(const struct trial *trial, int row, int head) {
    double got[ATTN_MAX_HEAD_DIM];
    numbers_load(trial->out.dtype, AT(&trial->out, row, head), trial->problem.v_dim, got);
    bool finite = !trial->lse.tensor || GET(&trial->lse, row, head) < INFINITY;
    for (int c = 0; c < trial->problem.v_dim; c++)
        finite &= fabs(got[c]) < INFINITY;
    return finite;
}

/* The fraction of rows to compare, besides each request's first and last. */
static double sample_rate(const struct trial *trial) {
    const struct problem *p = &trial->problem;
    double work = 1;
    for (int r = 0; r < trial->loaded->requests; r++)
        work += (double)trial->reference[r].q_len * trial->reference[r].kv_len;
    work *= (double)p->q_heads * (p->dim + p->v_dim + 64); /* 64 stands for the exponential */
    return harness.every_row ? 1 : SAMPLE_BUDGET / work;
}

/* Compares a sample of a request's rows on one KV head, and any row that is not finite. */
static void compare_unit(const struct trial *trial, struct place first, bool spoiled, double rate,
                         uint64_t *random, struct tally *tally) {
    static struct reference_row rows[64];
    const struct reference_request *request = &trial->reference[first.request];
    const int group = trial->problem.q_heads / trial->problem.kv_heads;
    int count = 0;
    for (int i = 0; i < request->q_len * group; i++) {
        const int token = i / group;
        const int head = first.head + i % group;
        if (spoiled && trial_row_is_nan(trial, first.row + token, head)) {
            tally->nan++;
        } else if (token == 0 || token == request->q_len - 1 ||
                   random_between(random, 0, 1) < rate ||
                   !row_is_finite(trial, first.row + token, head)) {
            rows[count].token = token;
            rows[count++].head = head;
        }
        if (count == COUNT(rows) || (count && i == request->q_len * group - 1)) {
            reference_attend(&trial->layer, request, rows, count);
            for (const struct reference_row *row = rows; row < rows + count; row++) {
                const struct place place = {first.request, row->token, row->head,
                                            first.row + row->token};
                compare_row(trial, place, row, tally);
            }
            count = 0;
        }
    }
}

static void compare_requests(const struct trial *trial, int spoiled) {
    const struct problem *p = &trial->problem;
    const double rate = sample_rate(trial);
    uint64_t random = trial->random;
    struct tally tally = {0};
    for (int r = 0, row = 0; r < trial->loaded->requests; row += trial->reference[r++].q_len)
        for (int head = 0; head < p->q_heads; head += p->q_heads / p->kv_heads)
            compare_unit(trial, (struct place){r, 0, head, row},
                         r == spoiled || spoiled == SPOILED_SOME, rate, &random, &tally);

    EXPECT(tally.nan || spoiled == SPOILED_NONE, "no row of the spoiled request is NaN");
    if (tally.bad)
        report("%d bad rows of %d compared, (request, token, head) from (%d, %d, %d) to "
               "(%d, %d, %d); in the first, %s",
               tally.bad, tally.compared, tally.first.request, tally.first.token, tally.first.head,
               tally.last.request, tally.last.token, tally.last.head, tally.first_detail);
    else if (tally.numbers >= WHOLE_MINIMUM && tally.error_square > tally.allowed_square)
        report("each of %d rows is close, but their L2 error is %.3g times the %g allowed",
               tally.compared, sqrt(tally.error_square / tally.allowed_square),
               output_tolerance(trial));
}

/* ---- Values known without the reference ---- */

void trial_expect_value(const struct trial *trial, int token, double value) {
    for (int head = 0; head < trial->problem.q_heads; head++) {
        for (int c = 0; c < trial->problem.v_dim; c++) {
            const double got = GET(&trial->out, token, head, c);
            if (!(fabs(got - value) <= 2 * output_tolerance(trial) * fabs(value))) {
                report("out[%d, %d, %d] is %.7g, want %.7g", token, head, c, got, value);
                return;
            }
        }
    }
}

void trial_expect_empty(const struct trial *trial, int token) {
    trial_expect_value(trial, token, 0);
    for (int head = 0; trial->lse.tensor && head < trial->problem.q_heads; head++) {
        if (lse_at(trial, token, head) != -INFINITY) {
            report("lse[%d, %d] is %.7g, want -inf", token, head, lse_at(trial, token, head));
            return;
        }
    }
}

/* ---- All other memory ---- */

/* Expects poison in all of an output but its first `tokens` tokens. */
static void expect_rest_unwritten(const struct array *output, int tokens, const char *name) {
    const int mark = scope_mark();
    const struct buffer *buffer = output->buffer;
    const size_t span = buffer->bytes + 2 * buffer->guard;
    struct buffer copy = *buffer;
    copy.host = (char *)memcpy(scope_alloc(span), buffer->host - buffer->guard, span) + copy.guard;
    struct array rest = *output;
    rest.buffer = &copy;
    const size_t bytes = output->shape.rank == 3 ? array_row_bytes(output) : sizeof(float);
    for (int token = 0; token < tokens; token++)
        for (int head = 0; head < output->shape.at[1]; head++)
            memset(AT(&rest, token, head), POISON, bytes);
    buffer_expect_host_poison(&copy, name);
    scope_release(mark);
}

/* Of a void batch, all rows that the call was given are NaN, and nothing else is written. */
static void expect_void(const struct array *output, const attn_tensor *given, const char *name) {
    attn_tensor_desc desc = {.struct_size = sizeof desc};
    CALL(attn_tensor_describe, given, &desc);
    int64_t others = 0;
    for (int64_t row = 0; row < desc.shape[0] * desc.shape[1]; row++)
        for (int c = 0; c < (desc.rank == 3 ? desc.shape[2] : 1); c++)
            others +=
                !is_written_nan(output, AT(output, row / desc.shape[1], row % desc.shape[1], c));
    EXPECT(!others, "%lld numbers of a void batch's %s are not NaN", (long long)others, name);
    expect_rest_unwritten(output, (int)desc.shape[0], name);
}

static void expect_inputs_unchanged(const struct trial *trial) {
    if (trial->scratch.tensor)
        buffer_expect_guards(trial->scratch.buffer, "around scratch");
    trial_each_input(trial, buffer_expect_host_copy);
    if (trial->pool.k.buffer->bytes <= POOL_READ_BACK)
        pool_expect_host_copy(&trial->pool);
}

/* ---- Bits ---- */

static uint64_t hash_bytes(const char *bytes, size_t count, uint64_t hash) {
    for (size_t at = 0; at < count; at += sizeof hash) {
        uint64_t word = 0;
        memcpy(&word, bytes + at, MIN(sizeof word, count - at));
        word ^= hash;
        hash = random_bits(&word);
    }
    return hash;
}

static uint64_t fetch_and_hash(const struct buffer *buffer, uint64_t hash) {
    buffer_download(buffer);
    return hash_bytes(buffer->host, buffer->bytes, hash);
}

static uint64_t hash_tokens(const struct trial *trial, int first, int count) {
    uint64_t hash = 0;
    for (int token = first; token < first + count; token++) {
        for (int head = 0; head < trial->problem.q_heads; head++) {
            hash = hash_bytes(AT(&trial->out, token, head), array_row_bytes(&trial->out), hash);
            if (trial->lse.tensor)
                hash = hash_bytes(AT(&trial->lse, token, head), sizeof(float), hash);
        }
    }
    return hash;
}

static void expect_invariance(const struct trial *trial) {
    struct history *history = trial->history;
    for (int r = 0, token = 0; r < trial->loaded->requests; token += trial->reference[r++].q_len) {
        const struct lengths lengths = trial->loaded->lengths[r];
        const uint64_t bits = hash_tokens(trial, token, lengths.q);
        int i = 0;
        while (i < history->count &&
               memcmp(&history->each[i].lengths, &lengths, sizeof lengths) != 0)
            i++;
        if (i == history->count) {
            assert(i < COUNT(history->each));
            history->each[i].lengths = lengths;
            history->each[history->count++].bits = bits;
        }
        EXPECT(history->each[i].bits == bits, "request %d, %d:%d, had other bits before", r,
               lengths.q, lengths.kv);
    }
}

uint64_t trial_fetch(const struct trial *trial) {
    harness_sync();
    const uint64_t hash = fetch_and_hash(trial->out.buffer, 0);
    return trial->lse.tensor ? fetch_and_hash(trial->lse.buffer, hash) : hash;
}

uint64_t trial_verify_except(const struct trial *trial, int spoiled) {
    const uint64_t hash = trial_fetch(trial);
    attn_error error;
    if (attn_plan_status(trial->plan, &error) != ATTN_OK)
        report("unexpected fault: %s", error.message);
    expect_inputs_unchanged(trial);
    if (spoiled == SPOILED_ALL) {
        expect_void(&trial->out, trial->args.out, "out");
        if (trial->lse.tensor)
            expect_void(&trial->lse, trial->args.lse, "lse");
        return hash;
    }
    const bool zeroed = trial->problem.options & ZERO_PADDING;
    const int tokens = trial->loaded->tokens;
    const int written = zeroed ? (int)trial->out.shape.at[0] : tokens;
    compare_requests(trial, spoiled);
    if (trial->history && spoiled == SPOILED_NONE)
        expect_invariance(trial);
    for (int token = tokens; token < written; token++)
        trial_expect_empty(trial, token);
    expect_rest_unwritten(&trial->out, written, "around out");
    if (trial->lse.tensor)
        expect_rest_unwritten(&trial->lse, written, "around lse");
    return hash;
}

uint64_t trial_verify(const struct trial *trial) {
    return trial_verify_except(trial, SPOILED_NONE);
}
