/* attn_compress. */
#include <math.h>
#include <string.h>

#include "operators/compression.h"
#include "support/suites.h"

#define PARTS(...) .requests = COUNT(((struct part[]){__VA_ARGS__})), .parts = {__VA_ARGS__}
#define CHECK_STEP(compressor, form, ...)                                                          \
    compressor_check(compressor, form, &(struct compressor_step){__VA_ARGS__})

/* The first two are DeepSeek V4's, with fewer channels. */
static const struct compressor_setup setups[] = {
    {ATTN_BF16, 128, 4, true, 0, true, ATTN_F32, 0, 60},
    {ATTN_F32, 64, 128, false, 0, true, ATTN_F32, ATTN_BF16, 600},
    {ATTN_F16, 33, 3, true, 2, false, ATTN_F16, ATTN_F32, 50},
    {ATTN_BF16, 1, 1, false, 0, false, 0, 0, 20},
    {ATTN_F32, 7, 1, true, 1, true, ATTN_BF16, 0, 20},
    {ATTN_F16, 300, 16, false, 5, true, 0, 0, 90},
};

START_TEST(prompts_and_then_a_mixed_step) {
    if (!form_is_possible(_i))
        return;
    struct compressor *compressors[COUNT(setups)];
    for (int i = 0; i < COUNT(setups); i++)
        compressors[i] = compressor_new(&setups[i]);
    for (int i = 0; i < COUNT(setups); i++) {
        const int r = setups[i].ratio;
        CHECK_STEP(compressors[i], _i,
                   PARTS({2, 2 * r - 1, 2 * r - 1}, {-1, 9, 2}, {0, 0, 0}, {3, r + 1, r + 1}),
                   .rows_after = i % 2);
        /* The second request overwrites the rows of the state that its first entry reads. */
        CHECK_STEP(compressors[i], _i, PARTS({2, 2 * r, 1}, {3, 4 * r + 2, 3 * r + 1}, {0, 1, 1}),
                   .without_lists = i == 2);
    }
    CALL(attn_ctx_status, harness.ctx);
}

START_TEST(decodes_without_offsets) {
    struct compressor *c = compressor_new(&setups[0]);
    const int tokens = 1 + _i;
    CHECK_STEP(c, FORM_PACKED, PARTS({1, 2, 2}));
    for (int length = tokens; length <= 12; length += tokens)
        CHECK_STEP(c, FORM_PACKED,
                   PARTS({3, length, tokens}, {-1, -5, tokens}, {1, 2 + length, tokens}),
                   .without_offsets = true);
    CALL(attn_ctx_status, harness.ctx);
}

/* Every slot's next tokens, in a random order. Up to `drafts` of them are then taken back. */
static void take_random_step(struct compressor *c, uint64_t *random, int *lengths, int drafts) {
    struct compressor_step step = {COMPRESSOR_SLOTS};
    const int first = random_below(random, COMPRESSOR_SLOTS);
    for (int r = 0; r < COMPRESSOR_SLOTS; r++) {
        const int slot = (first + r) % COMPRESSOR_SLOTS;
        const int most = random_below(random, 2) ? 2 + drafts : 3 * c->setup.ratio;
        const int tokens =
            random_below(random, 1 + MIN(most, c->setup.most_tokens - lengths[slot]));
        lengths[slot] += tokens;
        step.parts[r] = (struct part){slot, lengths[slot], tokens};
    }
    compressor_check(c, FORM_PACKED, &step);
    for (const struct part *part = step.parts; drafts && part < step.parts + step.requests;
         part++) {
        lengths[part->slot] -= random_below(random, 1 + MIN(drafts, part->tokens));
        compressor_redraw(c, (int)part->slot, lengths[part->slot]);
    }
}

START_TEST(cuts_do_not_change_the_bits) {
    const int n = setups[_i].most_tokens;
    struct compressor *whole = compressor_new(&setups[_i]);
    struct compressor *cut = compressor_new(&setups[_i]);
    CHECK_STEP(whole, FORM_PACKED, PARTS({0, n, n}, {1, n, n}, {2, n, n}, {3, n, n}));
    uint64_t random = harness.seed;
    int lengths[COMPRESSOR_SLOTS] = {0};
    while (lengths[0] + lengths[1] + lengths[2] + lengths[3] < COMPRESSOR_SLOTS * n)
        take_random_step(cut, &random, lengths, 0);
    EXPECT(memcmp(AT(&whole->made, 0), AT(&cut->made, 0), cut->made.buffer->bytes) == 0,
           "the bits differ");
}

START_TEST(drafts_are_taken_back) {
    struct compressor_setup setup = setups[_i];
    setup.spare_rows = 3;
    struct compressor *c = compressor_new(&setup);
    uint64_t random = harness.seed;
    int lengths[COMPRESSOR_SLOTS] = {0};
    for (int step = 0; step < 16; step++)
        take_random_step(c, &random, lengths, setup.spare_rows);
    CALL(attn_ctx_status, harness.ctx);
}

/* On a GPU, this is more than one item for each thread, and more offsets than a block's threads. */
START_TEST(a_large_step) {
    struct compressor *c =
        compressor_new(&(struct compressor_setup){ATTN_BF16, 512, 4, true, .most_tokens = 1100});
    struct compressor_step step = {MOST_PARTS};
    for (int r = 0; r < MOST_PARTS; r++)
        step.parts[r] = (struct part){-1, 0, r % 2};
    step.parts[7] = (struct part){1, 1100, 1100};
    step.parts[300] = (struct part){0, 1001, 1001};
    compressor_check(c, FORM_PACKED, &step);
    CALL(attn_ctx_status, harness.ctx);
}

/* exp overflows and underflows fp32 at these gates, but not the reference's fp64. */
START_TEST(extreme_gates) {
    static const double gates[][4] = {{300, 301, 299, 0},
                                      {-300, -301, -299, -400},
                                      {-INFINITY, 1, -INFINITY, 2},
                                      {0, NAN, 1, 2},
                                      {-INFINITY, -INFINITY, -INFINITY, -INFINITY}};
    struct compressor *c =
        compressor_new(&(struct compressor_setup){ATTN_F32, COUNT(gates), 4, .most_tokens = 4});
    for (int channel = 0; channel < COUNT(gates); channel++)
        for (int p = 0; p < 4; p++)
            PUT(gates[channel][p], &c->history, 0, p, 1, channel);
    CHECK_STEP(c, FORM_PACKED, PARTS({0, 4, 4}));
}

START_TEST(corrupted_requests) {
    static const struct part bad_slots[] = {
        {COMPRESSOR_SLOTS, 8, 5}, {-2, 8, 5}, {(1L << 32) + 1, 8, 5}};
    static const struct part bad_lengths[] = {
        {1, 4, 5}, {1, -1, 5}, {1, ATTN_MAX_KV_LEN + 1L, 5}, {1, (1L << 32) + 8, 5}};
    struct compressor *c = compressor_new(&setups[0]);
    for (int i = 0; i < COUNT(bad_slots); i++) {
        CHECK_STEP(c, FORM_PACKED, PARTS({0, 9, 9}, bad_slots[i], {2, 4, 4}));
        expect_fault(NULL, ATTN_FAULT_SLOT, 1, bad_slots[i].slot, "compression.slots");
    }
    for (int i = 0; i < COUNT(bad_lengths); i++) {
        CHECK_STEP(c, FORM_PACKED, PARTS({0, 9, 9}, bad_lengths[i], {2, 4, 4}));
        expect_fault(NULL, ATTN_FAULT_KV_LEN, 1, bad_lengths[i].kv_len, "compression.kv_lens");
    }
}

START_TEST(corrupted_offsets) {
    static const int64_t bad[][2] = {{0, 1}, {1, -1}, {2, 8}, {3, 20}, {2, (1L << 32) + 14}};
    struct compressor *c = compressor_new(&setups[0]);
    for (int i = 0; i < COUNT(bad); i++) {
        CHECK_STEP(c, FORM_PACKED, PARTS({0, 9, 9}, {1, 5, 5}, {2, 4, 4}), .rows_after = 1,
                   .has_bad_offset = true, (int)bad[i][0], bad[i][1]);
        expect_fault(NULL, ATTN_FAULT_Q_OFFSETS, bad[i][0], bad[i][1], "compression.q_offsets");
    }
    CHECK_STEP(c, FORM_PACKED, PARTS({0, 0, 0}), .has_bad_offset = true, 1, 1);
    expect_fault(NULL, ATTN_FAULT_Q_OFFSETS, 1, 1, "compression.q_offsets");
}

START_TEST(nothing_to_compress) {
    struct compressor *c = compressor_new(&setups[0]);
    CHECK_STEP(c, FORM_PACKED, PARTS({0, 0, 0}, {1, 0, 0}));
    CHECK_STEP(c, FORM_PACKED, .rows_after = 5);
    CHECK_STEP(c, FORM_PACKED, .without_offsets = true);
    CALL(attn_ctx_status, harness.ctx);
}

#define EXPECT_COMPRESSION_REFUSED(field, value)                                                   \
    EXPECT_FIELD_REFUSED(compression, field, value, attn_compress)

START_TEST(bad_compressions) {
    attn_compress_args compression = {sizeof compression,
                                      ATTN_COMPRESS_OVERLAP,
                                      .kv_lens = LIST(ATTN_I32, 3, 3).tensor,
                                      .slots = LIST(ATTN_I32, 0, 1).tensor,
                                      .x = TENSOR(ATTN_F16, 6, 16),
                                      .gate = TENSOR(ATTN_F16, 6, 16),
                                      .state = TENSOR(ATTN_F32, 2, 8, 2, 16),
                                      .out = TENSOR(ATTN_F16, 6, 8),
                                      .ratio = 4};
    CALL(attn_compress, harness.ctx, &compression, harness.stream);
    harness_sync();
    EXPECT_REFUSED("compression", attn_compress, NULL);
    EXPECT_COMPRESSION_REFUSED(flags, 2);
    EXPECT_COMPRESSION_REFUSED(reserved, 1);
    EXPECT_COMPRESSION_REFUSED(ratio, 0);
    EXPECT_COMPRESSION_REFUSED(ratio, INT32_MAX);
    EXPECT_COMPRESSION_REFUSED(x, TENSOR(ATTN_F16, 6, 0));
    EXPECT_COMPRESSION_REFUSED(x, TENSOR(ATTN_F16, 6, 15));
    EXPECT_COMPRESSION_REFUSED(x, TENSOR(ATTN_E4M3, 6, 16));
    EXPECT_COMPRESSION_REFUSED(gate, NULL);
    EXPECT_COMPRESSION_REFUSED(gate, TENSOR(ATTN_F32, 6, 16));
    EXPECT_COMPRESSION_REFUSED(bias, TENSOR(ATTN_F16, 8, 16));
    EXPECT_COMPRESSION_REFUSED(state, TENSOR(ATTN_F32, 2, 7, 2, 16));
    EXPECT_COMPRESSION_REFUSED(state, TENSOR(ATTN_BF16, 2, 8, 2, 16));
    EXPECT_COMPRESSION_REFUSED(state, TENSOR(ATTN_F32, 2, 8, 2, 8));
    EXPECT_COMPRESSION_REFUSED(state, STRIDED(ATTN_F32, AXES(2, 8, 2, 16), AXES(0, 32, 16, 1)));
    EXPECT_COMPRESSION_REFUSED(kv_lens, NULL);
    EXPECT_COMPRESSION_REFUSED(slots, TENSOR(ATTN_I32, 3));
    EXPECT_COMPRESSION_REFUSED(q_offsets, TENSOR(ATTN_I32, 2));
    EXPECT_COMPRESSION_REFUSED(out, TENSOR(ATTN_F16, 6, 16));
    EXPECT_COMPRESSION_REFUSED(entries, TENSOR(ATTN_F32, 6));
    EXPECT_COMPRESSION_REFUSED(positions, TENSOR(ATTN_I32, 5));
    compression.positions = TENSOR(ATTN_I32, 6);
    EXPECT_COMPRESSION_REFUSED(entries, compression.positions);
    compression.kv_lens = compression.slots = TENSOR(ATTN_I32, 4);
    EXPECT_REFUSED("compression.q_offsets", attn_compress, &compression);
}

Suite *compress_suite(void) {
    Suite *suite = suite_create("compress");
    suite_add_forms(suite, prompts_and_then_a_mixed_step);
    suite_add_sanitized(suite, decodes_without_offsets, 2);
    suite_add(suite, cuts_do_not_change_the_bits, COUNT(setups));
    suite_add(suite, drafts_are_taken_back, COUNT(setups));
    suite_add(suite, a_large_step, 1);
    suite_add(suite, extreme_gates, 1);
    suite_add_sanitized(suite, corrupted_requests, 1);
    suite_add_sanitized(suite, corrupted_offsets, 1);
    suite_add(suite, nothing_to_compress, 1);
    suite_add(suite, bad_compressions, 1);
    return suite;
}
