/* A config with any features. */
#include "programs.h"

uint32_t some_bits(uint32_t highest, int32_t odds) {
    uint32_t bits = 0;
    for (uint32_t bit = 1; bit <= highest; bit *= 2)
        bits |= one_in(odds) ? bit : 0;
    return bits;
}

static int32_t some_dim(attn_dtype dtype) {
    const int32_t dim = one_in(2) ? (int32_t)PICK(16, 32, 64, 64, 128, 192, 576) : between(1, 40);
    return dtype == ATTN_U4X2 ? dim + dim % 2 : dim;
}

int32_t at_times(int32_t most) {
    return one_in(4) ? between(1, most) : 0;
}

static void choose_layer(attn_config *config) {
    const bool uniform = one_in(2);
    config->kv_heads = between(1, 3);
    config->q_heads = config->kv_heads * (int32_t)PICK(1, 1, 2, 4, 7);
    config->q_dtype = one_in(8) ? (attn_dtype)between(ATTN_E4M3, ATTN_E5M2) : float_dtype();
    config->k_dtype = uniform ? config->q_dtype : cache_dtype();
    config->v_dtype = one_in(4) ? cache_dtype() : config->k_dtype;
    config->out_dtype = uniform && config->q_dtype <= ATTN_BF16 ? config->q_dtype : float_dtype();
    if (one_in(8))
        config->out_dtype = (attn_dtype)between(ATTN_E4M3, ATTN_E5M2);
    config->qk_dim = some_dim(config->k_dtype);
    config->v_dim = config->v_dtype == config->k_dtype && !one_in(4) ? config->qk_dim
                                                                     : some_dim(config->v_dtype);
    config->page_size = (int32_t)PICK(0, 0, 1, 3, 8, 16, 40);
}

static void group_layer(attn_config *config) {
    struct pool pool = {0};
    choose_grouping(&pool);
    config->k_dtype = pool.k_dtype;
    config->v_dtype = pool.v_dtype;
    config->qk_dim = pool.k_dim;
    config->v_dim = pool.v_dim;
    config->tail_dtype = pool.tail_dtype;
    config->scale_group = pool.scale_group;
}

/* Of pages, of tokens or blocks of any size, or of slots. */
static void choose_selection(attn_config *config) {
    config->page_budget = one_in(4) ? between(1, 70) : between(1, 5);
    config->selection_size =
        config->page_size && one_in(3) ? 0 : (int32_t)PICK(1, 1, 3, 4, 16, 128);
    if (!one_in(3))
        return;
    config->flags = (config->flags & ~ATTN_PLAN_CAUSAL) | ATTN_PLAN_SELECTED_SLOTS;
    config->inputs &= ~(ATTN_INPUT_ALIBI | ATTN_INPUT_MASK | ATTN_INPUT_BIAS | ATTN_INPUT_ROPE |
                        ATTN_INPUT_POSITIONS | ATTN_INPUT_KEY_RANGES | ATTN_INPUT_NEW_KV);
    config->window = config->window_right = config->chunk = 0;
    config->selection_size = one_in(2);
}

static void twist_config(attn_config *config) {
    uint32_t *const words = (uint32_t *)config;
    for (size_t i = 1; i < sizeof *config / sizeof *words; i++)
        words[i] = (uint32_t)number(words[i]);
}

attn_config some_config(void) {
    attn_config config = {.flags = some_bits(ATTN_PLAN_TREE, 3),
                          .inputs = some_bits(ATTN_INPUT_NEW_KV, (int32_t)PICK(2, 4, 32))};
    choose_layer(&config);
    if (one_in(3))
        group_layer(&config);
    config.max_requests = between(1, MOST_REQUESTS);
    config.max_q_len = (int32_t)PICK(1, 2, 5, 9, 40);
    config.max_tokens = config.max_q_len * config.max_requests;
    config.window = at_times(70);
    config.window_right = at_times(9);
    config.chunk = at_times(70);
    config.keep_first = at_times(20);
    if (config.inputs & ATTN_INPUT_PREFIXES) {
        config.flags = (config.flags & ~ATTN_PLAN_BATCH_INVARIANT) | ATTN_PLAN_MASK_TAIL;
        config.keep_first = 0;
    } else if (one_in(3)) {
        choose_selection(&config);
    }
    twist_config(&config);
    return config;
}
