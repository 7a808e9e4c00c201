/* RoPE fused into attention, over a cache of unrotated keys. */
#include "support/suites.h"
#include "support/trial.h"

#define SMALL .q_heads = 4, .kv_heads = 2, .dim = 64

static const struct problem pairings_and_widths[] = {
    {EACH_KIND "|" SPLIT, CAUSAL, .rope = 64, SMALL},
    {EACH_KIND "|" SPLIT, CAUSAL | ROPE_INTERLEAVED, .rope = 64, .dtype = ATTN_BF16, SMALL},
    {WHOLE, CAUSAL, .rope = 128, .dtype = ATTN_BF16},
    {WHOLE, ROPE_INTERLEAVED, .rope = 128},
    {WHOLE, CAUSAL, .rope = 64},
    {WHOLE, CAUSAL, .rope = 20, .q_heads = 2, .dim = 80},
    {WHOLE, CAUSAL, .rope = 96, .q_heads = 2, .dim = 96, .page_size = 1},
    {WHOLE, CAUSAL | ROPE_INTERLEAVED, .rope = 64, .q_heads = 2, .dim = 256},
    {WHOLE, CAUSAL, .rope = 256, .q_heads = 2, .dim = 256},
    {WHOLE, CAUSAL, .rope = 2, SMALL},
    {WHOLE, CAUSAL, .rope = 64, .dtype = ATTN_F32, SMALL},
};

static const struct problem far_positions[] = {
    {WHOLE, CAUSAL, .rope = 64, .positions = FAR, SMALL},
    {WHOLE, ROPE_INTERLEAVED | I64_LISTS, .rope = 128, .positions = FAR, .dtype = ATTN_BF16},
    {WHOLE, 0, .rope = 64, .positions = FAR, .dtype = ATTN_F32, SMALL},
    {"1:140000 20:15963", CAUSAL, .rope = 16, .window = 200, .q_heads = 2, .dim = 16},
};

static const struct problem rotation_with_others[] = {
    {WHOLE "|" SPLIT, CAUSAL, .rope = 128, .k_dtype = ATTN_U4X2, .token_scales = ATTN_F16,
     .zeros = ZEROS_INTERLEAVED, .q_heads = 2, .kv_heads = 2, .pool = POOL_PAGE_2_HND},
    {WHOLE, CAUSAL | HEAD_SCALES, .rope = 64, .k_dtype = ATTN_E4M3, .dtype = ATTN_BF16},
    {WHOLE, CAUSAL | ROPE_INTERLEAVED, .rope = 32, .dtype = ATTN_E4M3, SMALL},
    {WHOLE, CAUSAL | SINKS, .rope = 64, .window = 40, .keep_first = 4, .soft_cap = 2, SMALL},
    {WHOLE, 0, .rope = 64, .positions = TREE, SMALL},
    {WHOLE, CAUSAL, .rope = 64, .positions = SCATTERED, .layout = ATTN_LAYOUT_RAGGED, SMALL},
    {WHOLE, CAUSAL, .rope = 64, .page_budget = 5, SMALL},
    {"1:700*5+9 3:650 @0,6,600", CAUSAL, .rope = 64, SMALL},
    /* V must stay unrotated even where it lies within K. A pair of channels may have one in the
     * tail tensor. */
    {WHOLE, CAUSAL, .rope = 64, .q_heads = 2, .v_dim = 64, .pool = POOL_V_IN_K},
    {WHOLE, CAUSAL, .rope = 64, .q_tail = 16, .k_tail = 16, SMALL},
};

/* Decode rotates 16-bit and 4-bit keys in registers, if the two channels of a pair have the same
 * place in their 16-byte chunks. The last two widths miss that. */
static const struct problem rotation_in_decode[] = {
    {DECODE "|" SPLIT, CAUSAL, .rope = 128, .dtype = ATTN_BF16, ATOM},
    {DECODE "|4:700", CAUSAL | ROPE_INTERLEAVED, .rope = 128, .dtype = ATTN_BF16, ATOM},
    {DECODE "|4:700", CAUSAL | ROPE_INTERLEAVED, .rope = 22, ATOM},
    {DECODE, CAUSAL, .rope = 64, .page_size = 1, ATOM},
    {DECODE, CAUSAL, .rope = 64, SMALL, ATOM},
    {DECODE, CAUSAL, .rope = 64, .q_heads = 2, .dim = 96, .dtype = ATTN_BF16, ATOM},
    {DECODE, CAUSAL, .rope = 192, .q_heads = 2, .dim = 256, ATOM},
    {DECODE, CAUSAL, .rope = 48, .dtype = ATTN_BF16},
    {"1:140000", CAUSAL, .rope = 128, .window = 300, .q_heads = 2, ATOM},
    {"1:40000", CAUSAL, .rope = 128, .q_heads = 1, .workers = 1},
    {DECODE, CAUSAL, .rope = 96, ATOM},
    {DECODE, CAUSAL, .rope = 40},
};

/* Heads above 256 channels have a main loop of their own. */
static const struct problem rotation_of_wide_heads[] = {
    {WHOLE "|1:2500", CAUSAL, .rope = 512, .q_heads = 4, .kv_heads = 2, .dim = 512},
    {WHOLE, ROPE_INTERLEAVED, .rope = 74, .q_heads = 3, .dim = 320, .dtype = ATTN_BF16, ATOM},
    {WHOLE, CAUSAL, .rope = 128, .q_heads = 2, .dim = 576, .v_dim = 512, .pool = POOL_V_IN_K},
    {WHOLE, CAUSAL, .rope = 128, .q_heads = 2, .dim = 512, .dtype = ATTN_E4M3, .positions = FAR},
    {WHOLE, CAUSAL, .rope = 64, .q_heads = 2, .dim = 384, .window = 40, .keep_first = 4},
    {WHOLE, 0, .rope = 64, .q_heads = 2, .dim = 384, .positions = TREE},
    {WHOLE, CAUSAL, .rope = 64, .q_heads = 2, .dim = 384, .page_budget = 5},
};

static const struct problem brief_rotation[] = {
    {SLIGHT, CAUSAL | NO_SPARE, .rope = 128},
    {SLIGHT, CAUSAL | NO_SPARE, .rope = 128, ATOM},
    {SLIGHT, CAUSAL | NO_SPARE, .rope = 24, SMALL},
    {SLIGHT, NO_SPARE | ROPE_INTERLEAVED, .rope = 128, .k_dtype = ATTN_I8, .positions = FAR},
    {"1:33 20:70", CAUSAL | NO_SPARE, .rope = 74, .q_heads = 2, .dim = 320},
};

Suite *rotation_suite(void) {
    Suite *suite = suite_create("rotation");
    SUITE_ADD_PROBLEMS(suite, pairings_and_widths);
    SUITE_ADD_PROBLEMS(suite, far_positions);
    SUITE_ADD_PROBLEMS(suite, rotation_with_others);
    SUITE_ADD_PROBLEMS(suite, rotation_in_decode);
    SUITE_ADD_PROBLEMS(suite, rotation_of_wide_heads);
    SUITE_ADD_SANITIZED_PROBLEMS(suite, brief_rotation);
    return suite;
}
