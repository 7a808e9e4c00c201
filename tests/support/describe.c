/* A problem in words, for the message of a failure. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "support/problem.h"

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
    static const char *const names[] = {"causal",
                                        "sinks",
                                        "alibi",
                                        "symmetric",
                                        "mask-tail",
                                        "mask-by-head",
                                        "scale-tensors",
                                        "head-scales",
                                        "base2",
                                        "no-lse",
                                        "zero-padding",
                                        "fused-qkv",
                                        "head-major",
                                        "gaps",
                                        "shift-q",
                                        "shift-kv",
                                        "shift-out",
                                        "no-spare",
                                        "q-by-value",
                                        "live-requests",
                                        "i64-lists",
                                        "strided-lists",
                                        "indirect",
                                        "announce-mask",
                                        "caller-scratch",
                                        "no-dependent-launch",
                                        "invariant",
                                        "key-ranges",
                                        "rope-interleaved",
                                        "q-scales",
                                        "nodes-by-row"};
    _Static_assert(1 << (COUNT(names) - 1) == NODES_BY_ROW, "each option has a name");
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
                   {"short_batches", p->short_batches},
                   {"expands", p->expands},
                   {"keep_first", p->keep_first},
                   {"page_budget", p->page_budget},
                   {"selection_size", p->selection_size},
                   {"selects_slots", p->selects_slots},
                   {"scale_group", p->scale_group},
                   {"new_keys", p->new_keys},
                   {"rope", p->rope},
                   {"q_tail", p->q_tail},
                   {"k_tail", p->k_tail},
                   {"token_scale", p->token_scale == 1 ? 0 : p->token_scale},
                   {"scale_octaves", p->scale_octaves},
                   {"mask_pattern", p->mask_pattern},
                   {"run_flags", p->run_flags}};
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
    if (p.tail_dtype)
        append(line, " tail_dtype=%s", attn_dtype_name(p.tail_dtype));
    if (p.sink_dtype)
        append(line, " sink_dtype=%s", attn_dtype_name(p.sink_dtype));
    if (p.token_scales)
        append(line, " token_scales=%s%s", attn_dtype_name(p.token_scales), zeros[p.zeros]);
    append(line, "%s", placings[p.positions]);
    append_options(line, p.options);
    if (p.fill)
        append(line, " fill=%s", p.fill == probe ? "probe" : "custom");
    append(line, " seed=%llu", (unsigned long long)p.seed);
    return line;
}
