#include "support/problem.h"

#include <math.h>

double probe(char tensor, int index) {
    if (tensor == 'k')
        return NAN;
    return tensor == 'q' ? 0 : index + 1;
}

bool layout_is_paged(attn_layout layout) {
    return layout == ATTN_LAYOUT_TABLE || layout == ATTN_LAYOUT_CSR;
}

bool problem_is_grouped(const struct problem *problem) {
    static const attn_dtype types[] = {GROUPED_TYPE_LIST};
    bool grouped = problem->scale_group || problem->tail_dtype;
    for (int i = 0; i < COUNT(types); i++)
        grouped |= problem->k_dtype == types[i] || problem->v_dtype == types[i];
    return grouped;
}

int problem_selection_size(const struct problem *problem) {
    if (problem->selection_size)
        return problem->selection_size;
    return problem->selects_slots ? 1 : problem->page_size;
}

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
    DEFAULT(p.token_scale, 1);
    DEFAULT(p.seed, harness.seed);
    if (p.scale_group)
        DEFAULT(p.token_scales, p.k_dtype == ATTN_E2M1X2 ? ATTN_E4M3 : ATTN_F32);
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
           flag_if(p->options & Q_SCALES, ATTN_INPUT_Q_SCALES) |
           flag_if(p->options & ALIBI, ATTN_INPUT_ALIBI) |
           flag_if(p->mask, p->mask == ATTN_U8 ? ATTN_INPUT_MASK : ATTN_INPUT_BIAS) |
           flag_if(p->options & ANNOUNCE_MASK, ATTN_INPUT_MASK | ATTN_INPUT_BIAS) |
           flag_if(p->new_keys, ATTN_INPUT_NEW_KV) | flag_if(p->positions, ATTN_INPUT_POSITIONS) |
           flag_if(p->options & KEY_RANGES, ATTN_INPUT_KEY_RANGES) |
           flag_if(batches->groups, ATTN_INPUT_PREFIXES) |
           flag_if(p->token_scales && !p->scale_group, ATTN_INPUT_TOKEN_SCALES) |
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
    return (attn_config){
        .struct_size = sizeof(attn_config),
        .flags = flag_if(p.options & CAUSAL, ATTN_PLAN_CAUSAL) |
                 flag_if(tail, ATTN_PLAN_MASK_TAIL) |
                 flag_if(p.positions == TREE && !(p.options & NODES_BY_ROW), ATTN_PLAN_TREE) |
                 flag_if(p.options & INVARIANT, ATTN_PLAN_BATCH_INVARIANT) |
                 flag_if(p.options & ROPE_INTERLEAVED, ATTN_PLAN_ROPE_INTERLEAVED) |
                 flag_if(p.options & SYMMETRIC, ATTN_PLAN_ALIBI_SYMMETRIC) |
                 flag_if(p.selects_slots, ATTN_PLAN_SELECTED_SLOTS) |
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
        .page_budget = p.page_budget,
        .tail_dtype = p.tail_dtype,
        .scale_group = p.scale_group,
        .selection_size = p.selection_size};
}
