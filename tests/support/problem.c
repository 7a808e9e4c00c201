#include "support/problem.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

double probe(char tensor, int index) {
    if (tensor == 'k')
        return NAN;
    return tensor == 'q' ? 0 : index + 1;
}

bool layout_is_paged(attn_layout layout) {
    return layout == ATTN_LAYOUT_TABLE || layout == ATTN_LAYOUT_CSR;
}

/* ---- Batches ---- */

/* Reads the number that follows `mark`, if `mark` comes next. */
static int read_after(const char **at, char mark, int absent) {
    if (**at != mark)
        return absent;
    char *end = NULL;
    const long value = strtol(*at + 1, &end, 10);
    *at = end;
    return (int)value;
}

static void read_prefix(struct batch *batch, const char **at) {
    struct prefix prefix;
    prefix.first = read_after(at, '@', 0);
    prefix.count = read_after(at, ',', 0);
    prefix.keys = read_after(at, ',', 0);
    if (batch->prefixes)
        batch->prefixes[batch->groups] = prefix;
    batch->groups++;
}

/* Counts the requests and groups, and stores them if the batch has room for them. */
static void read_batch(struct batch *batch, int max_q_len) {
    batch->requests = batch->tokens = batch->groups = 0;
    const char *at = batch->text + strspn(batch->text, " ");
    for (; *at && *at != '|'; at += strspn(at, " ")) {
        if (*at == '@') {
            read_prefix(batch, &at);
            continue;
        }
        char *end = NULL;
        const int asked = (int)strtol(at, &end, 10);
        const int q = max_q_len ? MIN(asked, max_q_len) : asked;
        at = end;
        const int kv = read_after(&at, ':', -1);
        const int repeats = read_after(&at, '*', 1);
        const int step = read_after(&at, '+', 0);
        if (kv < 0)
            give_up("cannot read the batch \"%s\"", batch->text);
        for (int i = 0; batch->lengths && i < repeats; i++)
            batch->lengths[batch->requests + i] = (struct lengths){q, kv + i * step};
        batch->requests += repeats;
        batch->tokens += repeats * q;
        batch->longest_q = MAX(batch->longest_q, q);
    }
}

struct batches problem_batches(const struct problem *problem) {
    struct batches all = {0};
    for (const char *at = problem->batches;; at++) {
        if (all.count == COUNT(all.each))
            give_up("too many batches in \"%s\"", problem->batches);
        struct batch *batch = &all.each[all.count++];
        *batch = (struct batch){.text = at, .text_length = (int)strcspn(at, "|")};
        read_batch(batch, problem->max_q_len);
        batch->lengths = scope_alloc(sizeof *batch->lengths * batch->requests);
        batch->prefixes = scope_alloc(sizeof *batch->prefixes * batch->groups);
        read_batch(batch, problem->max_q_len);
        all.requests = MAX(all.requests, batch->requests);
        all.tokens = MAX(all.tokens, batch->tokens);
        all.longest_q = MAX(all.longest_q, batch->longest_q);
        all.groups = MAX(all.groups, batch->groups);
        at += batch->text_length;
        if (!*at)
            return all;
    }
}

/* ---- Configs ---- */

#define DEFAULT(field, value) ((field) = (field) ? (field) : (value))

struct problem problem_resolve(const struct problem *problem) {
    struct problem p = *problem;
    DEFAULT(p.kv_heads, p.q_heads ? 1 : 2);
    DEFAULT(p.q_heads, 8);
    DEFAULT(p.dim, 128);
    DEFAULT(p.v_dim, p.dim);
    DEFAULT(p.dtype, ATTN_F16);
    DEFAULT(p.k_dtype, p.dtype);
    DEFAULT(p.v_dtype, p.k_dtype);
    DEFAULT(p.out_dtype, number_size(p.dtype) == 1 ? ATTN_BF16 : p.dtype);
    DEFAULT(p.page_size, 16);
    DEFAULT(p.seed, harness.seed);
    if (p.positions == TREE) {
        DEFAULT(p.mask, ATTN_U8);
        p.options |= MASK_TAIL;
    }
    if (!layout_is_paged(p.layout))
        p.page_size = 0;
    return p;
}

static uint32_t flag_if(bool condition, uint32_t flag) {
    return condition ? flag : 0;
}

static uint32_t inputs_of(const struct problem *p, const struct batches *batches) {
    return flag_if(p->soft_cap != 0, ATTN_INPUT_SOFT_CAP) |
           flag_if(p->options & SINKS, ATTN_INPUT_SINKS) |
           flag_if(p->options & ALIBI, ATTN_INPUT_ALIBI) |
           flag_if(p->mask, p->mask == ATTN_U8 ? ATTN_INPUT_MASK : ATTN_INPUT_BIAS) |
           flag_if(p->options & ANNOUNCE_MASK, ATTN_INPUT_MASK | ATTN_INPUT_BIAS) |
           flag_if(p->positions, ATTN_INPUT_POSITIONS) |
           flag_if(p->options & KEY_RANGES, ATTN_INPUT_KEY_RANGES) |
           flag_if(batches->groups, ATTN_INPUT_PREFIXES) |
           flag_if(p->token_scales, ATTN_INPUT_TOKEN_SCALES) |
           flag_if(p->q_tail || p->k_tail, ATTN_INPUT_SPLIT_QK) | flag_if(p->rope, ATTN_INPUT_ROPE);
}

attn_config problem_config(const struct problem *problem) {
    const struct problem p = problem_resolve(problem);
    const struct batches batches = problem_batches(&p);
    const bool spare = !(p.options & NO_SPARE);
    const int requests = MAX(1, batches.requests + (spare ? 5 : 0));
    /* A length by value counts for the requests that are not live too. */
    const bool all_count = p.options & Q_BY_VALUE && p.options & LIVE_REQUESTS;
    const int tokens = all_count ? requests * batches.longest_q : batches.tokens;
    /* Prefixes go with no other kind of mask. */
    const bool tail = p.options & MASK_TAIL || (p.options & ANNOUNCE_MASK && batches.groups);
    return (attn_config){.struct_size = sizeof(attn_config),
                         .flags =
                             flag_if(p.options & CAUSAL, ATTN_PLAN_CAUSAL) |
                             flag_if(tail, ATTN_PLAN_MASK_TAIL) |
                             flag_if(p.options & INVARIANT, ATTN_PLAN_BATCH_INVARIANT) |
                             flag_if(p.options & ROPE_INTERLEAVED, ATTN_PLAN_ROPE_INTERLEAVED) |
                             flag_if(p.options & SYMMETRIC, ATTN_PLAN_ALIBI_SYMMETRIC) |
                             flag_if(p.options & CALLER_SCRATCH, ATTN_PLAN_CALLER_SCRATCH),
                         .inputs = inputs_of(&p, &batches),
                         .q_heads = p.q_heads,
                         .kv_heads = p.kv_heads,
                         .qk_dim = p.dim,
                         .v_dim = p.v_dim,
                         .q_dtype = p.dtype,
                         .k_dtype = p.k_dtype,
                         .v_dtype = p.v_dtype,
                         .out_dtype = p.out_dtype,
                         .page_size = p.page_size,
                         .max_requests = requests,
                         .max_tokens = MAX(MAX(1, p.max_q_len), tokens + (spare ? 300 : 0)),
                         .max_q_len = p.max_q_len,
                         .window = p.window,
                         .window_right = p.window_right,
                         .chunk = p.chunk,
                         .keep_first = p.keep_first,
                         .page_budget = p.page_budget};
}

/* ---- Descriptions ---- */

enum {
    LINE = 700
};

PRINTF_LIKE(2) static void append(char *line, const char *format, ...) {
    const size_t length = strlen(line);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line + length, LINE - length, format, arguments);
    va_end(arguments);
}

static void append_options(char *line, uint32_t options) {
    static const char *const names[] = {"causal",          "sinks",
                                        "alibi",           "symmetric",
                                        "mask-tail",       "mask-by-head",
                                        "scale-tensors",   "head-scales",
                                        "base2",           "no-lse",
                                        "zero-padding",    "fused-qkv",
                                        "head-major",      "gaps",
                                        "shift-q",         "shift-kv",
                                        "shift-out",       "no-spare",
                                        "q-by-value",      "live-requests",
                                        "i64-lists",       "strided-lists",
                                        "indirect",        "announce-mask",
                                        "caller-scratch",  "no-dependent-launch",
                                        "invariant",       "key-ranges",
                                        "rope-interleaved"};
    _Static_assert(1 << (COUNT(names) - 1) == ROPE_INTERLEAVED, "each option has a name");
    for (int bit = 0; bit < COUNT(names); bit++)
        if (options >> bit & 1)
            append(line, " %s", names[bit]);
}

static void append_numbers(char *line, const struct problem *p) {
    const struct {
        const char *name;
        double value;
    } numbers[] = {{"page", p->page_size},
                   {"window", p->window},
                   {"window_right", p->window_right},
                   {"chunk", p->chunk},
                   {"scale", p->scale},
                   {"out_scale", p->out_scale},
                   {"soft_cap", p->soft_cap},
                   {"k_scale", p->k_scale},
                   {"v_scale", p->v_scale},
                   {"max_q_len", p->max_q_len},
                   {"workers", p->workers},
                   {"keep_first", p->keep_first},
                   {"page_budget", p->page_budget},
                   {"rope", p->rope},
                   {"q_tail", p->q_tail},
                   {"k_tail", p->k_tail}};
    for (int i = 0; i < COUNT(numbers); i++)
        if (numbers[i].value != 0)
            append(line, " %s=%g", numbers[i].name, numbers[i].value);
}

const char *problem_describe(const struct problem *problem) {
    static const char *const layouts[] = {"table", "csr", "padded", "ragged"};
    static const char *const forms[] = {"", " kv-offsets", " last-page", " kv-by-value"};
    static const char *const placings[] = {"", " scattered", " far", " tree"};
    static const char *const zeros[] = {"", " zeros", " interleaved-zeros"};
    const struct problem p = problem_resolve(problem);
    char *line = scope_alloc(LINE);
    *line = '\0';
    append(line, "heads=%d/%d dims=%d/%d q,k,v,out=%s,%s,%s,%s %s %s%s", p.q_heads, p.kv_heads,
           p.dim, p.v_dim, attn_dtype_name(p.dtype), attn_dtype_name(p.k_dtype),
           attn_dtype_name(p.v_dtype), attn_dtype_name(p.out_dtype), layouts[p.layout],
           arrangement_names[p.pool], forms[p.kv_form]);
    append_numbers(line, &p);
    if (p.mask)
        append(line, " mask=%s", attn_dtype_name(p.mask));
    if (p.token_scales)
        append(line, " token_scales=%s%s", attn_dtype_name(p.token_scales), zeros[p.zeros]);
    append(line, "%s", placings[p.positions]);
    append_options(line, p.options);
    if (p.fill)
        append(line, " fill=%s", p.fill == probe ? "probe" : "custom");
    append(line, " seed=%llu", (unsigned long long)p.seed);
    return line;
}
