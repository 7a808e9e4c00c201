/* attn_kv_write must make the blocks that ggml's own quantiser does, so that either may fill a
 * cache that the other reads. */
#include <attn.h>
#include <check.h>
#include <ggml.h>
#include <math.h>

enum {
    ROWS = 512,
    DIM = 96,
    BLOCK = 32
};

static const struct {
    enum ggml_type theirs;
    attn_dtype ours;
} types[] = {{GGML_TYPE_Q8_0, ATTN_Q8_0}, {GGML_TYPE_Q4_0, ATTN_Q4_0}};

static float values[ROWS][DIM];
static attn_error error;

/* In [-1, 1). */
static float random_value(void) {
    static uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return (float)(state >> 8) / (1 << 23) - 1;
}

/* Noise from 2^-20, where scales are subnormal, to 2^11, after some rows that test the rounding. */
static void fill_values(void) {
    for (int row = 0; row < ROWS; row++)
        for (int c = 0; c < DIM; c++)
            values[row][c] = ldexpf(random_value(), row % 32 - 20);
    for (int c = 0; c < DIM; c++) {
        const float halves = (float)(c % BLOCK - 16) / 2;
        values[0][c] = 0;
        values[1][c] = c % 2 ? 3 : -3;               /* the first of the extremes gives the sign */
        values[2][c] = c % BLOCK ? halves : 127;     /* ties in q8_0 */
        values[3][c] = c < BLOCK ? halves : -halves; /* ties in q4_0 */
    }
}

static attn_tensor *tensor_of(void *data, attn_dtype dtype, int32_t rank, int64_t width) {
    const attn_tensor_desc desc = {.struct_size = sizeof desc,
                                   .dtype = dtype,
                                   .rank = rank,
                                   .address = (uintptr_t)data,
                                   .shape = {ROWS, 1, width}};
    attn_tensor *tensor = NULL;
    ck_assert_msg(attn_tensor_create(&desc, &tensor, &error) == ATTN_OK, "%s", error.message);
    return tensor;
}

static void write_blocks(attn_dtype dtype, void *blocks, int64_t row_bytes) {
    int32_t slots[ROWS];
    for (int row = 0; row < ROWS; row++)
        slots[row] = row;
    attn_tensor *tensors[] = {tensor_of(blocks, dtype, 3, row_bytes),
                              tensor_of(values, ATTN_F32, 3, DIM),
                              tensor_of(slots, ATTN_I32, 1, 1)};
    const attn_cache cache = {
        .struct_size = sizeof cache, .layout = ATTN_LAYOUT_RAGGED, .k = tensors[0]};
    const attn_kv_write_args write = {
        .struct_size = sizeof write, .k = tensors[1], .slots = tensors[2]};
    attn_ctx *ctx = NULL;
    ck_assert_msg(attn_ctx_create(NULL, &ctx, &error) == ATTN_OK &&
                      attn_kv_write(ctx, &cache, &write, 0, &error) == ATTN_OK &&
                      attn_ctx_status(ctx, &error) == ATTN_OK,
                  "%s", error.message);
    attn_ctx_destroy(ctx);
    for (size_t i = 0; i < sizeof tensors / sizeof(attn_tensor *); i++)
        attn_tensor_destroy(tensors[i]);
}

START_TEST(blocks_dequantise_as_ggmls_own) {
    static uint16_t our_blocks[ROWS * DIM];
    static uint16_t their_blocks[ROWS * DIM];
    static float ours[ROWS * DIM];
    static float theirs[ROWS * DIM];
    const enum ggml_type type = types[_i].theirs;
    fill_values();
    write_blocks(types[_i].ours, our_blocks, (int64_t)ggml_row_size(type, DIM));
    ggml_quantize_chunk(type, values[0], their_blocks, 0, ROWS, DIM, NULL);
    ggml_get_type_traits(type)->to_float(our_blocks, ours, (int64_t)ROWS * DIM);
    ggml_get_type_traits(type)->to_float(their_blocks, theirs, (int64_t)ROWS * DIM);
    ck_assert_float_eq(theirs[2 * DIM], 127);
    for (int i = 0; i < ROWS * DIM; i++)
        if (ours[i] != theirs[i])
            ck_abort_msg("row %d, channel %d: %g became %g, not %g", i / DIM, i % DIM,
                         values[i / DIM][i % DIM], ours[i], theirs[i]);
}
END_TEST

int main(void) {
    TCase *tests = tcase_create("blocks");
    tcase_set_timeout(tests, 120);
    tcase_add_loop_test(tests, blocks_dequantise_as_ggmls_own, 0, sizeof types / sizeof *types);
    Suite *suite = suite_create("ggml");
    suite_add_tcase(suite, tests);
    SRunner *runner = srunner_create(suite);
    srunner_run_all(runner, CK_ENV);
    const int failed = srunner_ntests_failed(runner);
    srunner_free(runner);
    return failed != 0;
}
