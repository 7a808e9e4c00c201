/* The pages of other engines, byte for byte. Each layout is written, copied and attended to as it
 * lies, and is read here by nothing but its offsets. */
#include <math.h>
#include <string.h>

#include "support/suites.h"
#include "support/trial.h"

enum {
    PAGE = 64,
    HEADS = 2
};

/* One tensor of a page: bytes from the page's start, and to the next slot and the next head. */
struct part {
    int at, slot, head;
};

struct layout {
    const char *name;
    struct problem problem;
    int page_bytes;
    bool on_tensor_cores;
    struct part k, k_scales, k_tail, v, v_scales; /* V's are K's if it lies within K */
};

#define LATENT                                                                                     \
    .dtype = ATTN_BF16, .q_heads = 16, .pool = POOL_V_IN_K, .k_dtype = ATTN_E4M3, .k_tail = 64,    \
    .v_dim = 512, .tail_dtype = ATTN_BF16
#define GQA .dtype = ATTN_BF16, .q_heads = 4 * HEADS, .kv_heads = HEADS

/* clang-format off */
static const struct layout layouts[] = {
    {"DeepSeek V3.2", {LATENT, .dim = 576, .scale_group = 128}, 656 * PAGE, true,
     .k = {0, 656}, .k_scales = {512, 656}, .k_tail = {528, 656}},
    {"DeepSeek V4", {LATENT, .dim = 512, .scale_group = 64, .token_scales = ATTN_E8M0}, 37440, true,
     .k = {0, 576}, .k_scales = {576 * PAGE, 8}, .k_tail = {448, 576}},
    {"NVFP4, head by head", {GQA, .k_dtype = ATTN_E2M1X2, .scale_group = 16, .k_scale = 0.25F,
                             .v_scale = 0.5F}, 18432, true,
     .k = {0, 64, 4096}, .k_scales = {8192, 8, 512},
     .v = {9216, 64, 4096}, .v_scales = {17408, 8, 512}},
    {"NVFP4, slot by slot", {GQA, .k_dtype = ATTN_E2M1X2, .scale_group = 16}, 18432, true,
     .k = {0, 128, 64}, .k_scales = {8192, 16, 8}, .v = {9216, 128, 64}, .v_scales = {17408, 16, 8}},
    {"MXFP4, scales apart", {GQA, .k_dtype = ATTN_E2M1X2, .scale_group = 32,
                             .token_scales = ATTN_E8M0}, 17408, true,
     .k = {0, 128, 64}, .k_scales = {16384, 8, 4}, .v = {8192, 128, 64}, .v_scales = {16896, 8, 4}},
    {"MXFP4, scales in the row", {GQA, .k_dtype = ATTN_E2M1X2, .scale_group = 32,
                                  .token_scales = ATTN_E8M0}, 17408, false,
     .k = {0, 272, 136}, .k_scales = {64, 272, 136}, .v = {68, 272, 136}, .v_scales = {132, 272, 136}},
    {"vLLM's fp8 by token and head", {GQA, .k_dtype = ATTN_E4M3, .token_scales = ATTN_F32}, 33792, true,
     .k = {0, 528, 264}, .k_scales = {128, 528, 264}, .v = {132, 528, 264}, .v_scales = {260, 528, 264}},
    {"vLLM's int8 by token and head", {GQA, .k_dtype = ATTN_I8, .token_scales = ATTN_F32}, 33792, true,
     .k = {0, 264, 16896}, .k_scales = {128, 264, 16896},
     .v = {132, 264, 16896}, .v_scales = {260, 264, 16896}},
    {"ggml's q8_0", {GQA, .k_dtype = ATTN_Q8_0}, 34816, false,
     .k = {0, 272, 136}, .v = {17408, 272, 136}},
    {"ggml's q4_0", {GQA, .k_dtype = ATTN_Q4_0}, 18432, false,
     .k = {0, 144, 72}, .v = {9216, 144, 72}},
};
/* clang-format on */

/* K or V, in a layout's pages. */
struct side {
    struct array codes, scales, tail;
    double scale;
};

struct pages {
    struct buffer *buffer;
    struct side k, v;
    attn_cache cache;
};

/* A view with the type and shape of one of the trial's, or none if the trial lacks it. */
static struct array place(const struct layout *layout, struct buffer *buffer, struct part part,
                          const struct array *like) {
    if (!like->tensor)
        return (struct array){0};
    const int64_t size = (int64_t)number_size(like->dtype);
    struct axes strides = AXES(layout->page_bytes / size, part.slot / size, part.head / size, 1);
    strides.rank = like->shape.rank;
    strides.at[3] = strides.rank == 4;
    return array_view(buffer, part.at, like->dtype, like->shape, strides);
}

static struct pages pages_new(const struct layout *layout, const struct trial *trial) {
    struct buffer *buffer = buffer_new((size_t)layout->page_bytes * trial->pool.k.shape.at[0]);
    const bool shared = trial->problem.pool == POOL_V_IN_K;
    const attn_cache *given = &trial->cache;
    struct pages pages = {
        buffer,
        {place(layout, buffer, layout->k, &trial->pool.k),
         place(layout, buffer, layout->k_scales, &trial->k_scales),
         place(layout, buffer, layout->k_tail, &trial->k_tail), given->k_scale},
        {place(layout, buffer, shared ? layout->k : layout->v, &trial->pool.v),
         place(layout, buffer, shared ? layout->k_scales : layout->v_scales, &trial->v_scales),
         place(layout, buffer, layout->k_tail, &trial->v_tail), given->v_scale},
        *given};
    pages.cache.k = pages.k.codes.tensor;
    pages.cache.k_scales = pages.k.scales.tensor;
    pages.cache.k_tail = pages.k.tail.tensor;
    pages.cache.v = pages.v.codes.tensor;
    pages.cache.v_scales = pages.v.scales.tensor;
    pages.cache.v_tail = pages.v.tail.tensor;
    buffer_upload(buffer);
    return pages;
}

static struct trial *trial_of(const struct layout *layout, const char *batches, int max_q_len) {
    struct problem problem = layout->problem;
    problem.batches = batches;
    problem.options = CAUSAL | NO_SPARE;
    problem.page_size = PAGE;
    problem.max_q_len = max_q_len;
    return trial_open(&problem);
}

static struct array counting_list(int64_t count, int64_t step) {
    int64_t *values = scope_alloc(sizeof *values * count);
    for (int64_t i = 0; i < count; i++)
        values[i] = i * step;
    return list_new(ATTN_I32, 1, (int)count, values);
}

/* ---- Copying and attending ---- */

static void expect_rows(const struct array *got, const struct array *want, const char *name) {
    const size_t bytes = want->shape.rank == 4 ? array_row_bytes(want) : number_size(want->dtype);
    const int64_t *shape = want->shape.at;
    for (int64_t row = 0; want->tensor && row < shape[0] * shape[1] * shape[2]; row++) {
        const int64_t index[4] = {row / shape[2] / shape[1], row / shape[2] % shape[1],
                                  row % shape[2]};
        if (memcmp(array_at(got, index), array_at(want, index), bytes) != 0)
            give_up("row %lld of %s was not copied", (long long)row, name);
    }
}

START_TEST(copied_and_attended_to) {
    const struct layout *layout = &layouts[_i / 2];
    struct trial *trial = trial_of(layout, "1:130 20:70 1:0 1:300", _i % 2);
    trial_load(trial, 0);
    const struct pages pages = pages_new(layout, trial);
    const attn_tensor *ids = counting_list(trial->pool.k.shape.at[0], 1).tensor;
    const attn_kv_copy_args copy = {sizeof copy, ATTN_KV_COPY_PAGES, ids, ids};
    CALL(attn_kv_copy, trial->ctx, &trial->cache, &pages.cache, &copy, harness.stream);
    buffer_download(pages.buffer);
    expect_rows(&pages.k.codes, &trial->pool.k, "k");
    expect_rows(&pages.k.scales, &trial->k_scales, "k_scales");
    expect_rows(&pages.k.tail, &trial->k_tail, "k_tail");
    expect_rows(&pages.v.codes, &trial->pool.v, "v");
    expect_rows(&pages.v.scales, &trial->v_scales, "v_scales");

    const attn_tier tier = trial->support.tier;
    trial->cache = pages.cache;
    CALL(attn_plan_inspect, trial->plan, &trial->cache, &trial->args, &trial->support);
    EXPECT(!layout->on_tensor_cores || trial->support.tier == tier, "%s got %s", layout->name,
           trial->support.kernel);
    trial_launch(trial, harness.stream);
    trial_verify(trial);
}

/* ---- Writing ---- */

/* The most that rounding to the format moves a number of that size, in units of the scale. */
static double half_step(attn_dtype format, double size) {
    if (format == ATTN_E4M3)
        return fmax(size, 0x1p-6) * 0x1p-4;
    if (format == ATTN_E2M1X2)
        return size > 2 ? 0.5 * (1 + (size > 4)) : 0.25;
    return format == ATTN_Q4_0 && size > 7 ? 1 : 0.5; /* q4_0 reaches -8, but only 7 */
}

static double largest_code(attn_dtype format) {
    if (format == ATTN_E4M3 || format == ATTN_E2M1X2)
        return format == ATTN_E4M3 ? 448 : 6;
    return format == ATTN_Q4_0 ? 8 : 127;
}

/* The greatest ratio of two neighbouring scales. */
static double coarseness_of(attn_dtype scales) {
    if (scales == ATTN_E8M0)
        return 2;
    return scales == ATTN_E4M3 ? 1.125 : 1.001;
}

/* Each group must have the least scale of its type that spans it, and each channel its nearest
 * code. `want` is the row that was written. */
static void expect_quantised(const struct side *side, const int64_t index[4], const double *want) {
    const attn_dtype format = side->codes.dtype;
    const int front = row_channels(format, (int)side->codes.shape.at[3]);
    const bool ggml = is_ggml_type(format);
    const int groups = ggml ? front / GGML_BLOCK : (int)MAX(1, side->scales.shape.at[3]);
    const int channels = front / groups;
    if (front < 1 || channels < 1)
        give_up("%d channels cannot make %d groups", front, groups);
    const double whole = side->scale != 0 ? side->scale : 1;
    const double coarseness = coarseness_of(side->scales.dtype);
    double got[ATTN_MAX_HEAD_DIM];
    const char *codes = array_at(&side->codes, index);
    numbers_load(format, codes, front, got);
    for (int group = 0, first = 0; group < groups; group++, first += channels) {
        const double scale =
            whole * (ggml ? fabs(number_load(ATTN_F16, codes + row_size(format, first)))
                          : GET(&side->scales, index[0], index[1], index[2], group));
        double least = 0;
        for (int i = first; i < first + channels; i++) {
            const double error = fabs(got[i] * (ggml ? whole : scale) - want[i]);
            const double slack = (ggml ? 0x1p-10 : 0x1p-20) * fabs(want[i]);
            if (!(error <= scale * half_step(format, fabs(want[i]) / scale) * 1.001 + slack))
                give_up("channel %d is off by %g from %g, with scale %g", i, error, want[i], scale);
            least = fmax(least, fabs(want[i]) / largest_code(format));
        }
        EXPECT(scale >= least * 0.999 && scale <= least * coarseness, "scale %g where %g is needed",
               scale, least);
    }
    for (int i = 0; i < side->tail.shape.at[3]; i++)
        EXPECT(fabs(GET(&side->tail, index[0], index[1], index[2], i) - want[front + i]) <=
                   0x1p-8 * fabs(want[front + i]),
               "channel %d of the tail is not %g", i, want[front + i]);
}

/* Rows whose size changes every 16 channels. */
static struct array rows_new(uint64_t *random, int64_t tokens, int heads, int dim) {
    const struct array rows = array_new(ATTN_F32, AXES(tokens, heads, dim));
    array_fill_noise(&rows, random);
    float *values = (float *)AT(&rows, 0);
    for (int64_t i = 0; i < tokens * heads * dim; i++)
        values[i] *= (float)(1 + i / 16 % 7);
    buffer_upload(rows.buffer);
    return rows;
}

enum {
    TOKENS = 19,
    SLOT_STEP = 6
};

static void expect_written(const struct side *side, const struct array *rows) {
    double want[ATTN_MAX_HEAD_DIM];
    for (int token = 0, slot = 0; token < TOKENS; token++, slot += SLOT_STEP) {
        for (int head = 0; head < rows->shape.at[1]; head++) {
            numbers_load(ATTN_F32, AT(rows, token, head), (int)rows->shape.at[2], want);
            expect_quantised(side, (int64_t[4]){slot / PAGE, slot % PAGE, head}, want);
        }
    }
}

/* Wipes a side's written rows on the host, after which only poison may be left. */
static void wipe_written(const struct side *side) {
    const struct array *parts[] = {&side->codes, &side->scales, &side->tail};
    for (int i = 0; i < COUNT(parts); i++) {
        const struct array *part = parts[i];
        for (int64_t row = 0; part->tensor && row < TOKENS * part->shape.at[2]; row++) {
            const int64_t slot = row / part->shape.at[2] * SLOT_STEP;
            memset(AT(part, slot / PAGE, slot % PAGE, row % part->shape.at[2]), POISON,
                   MAX(1, part->shape.at[3]) * number_size(part->dtype));
        }
    }
}

/* The second time, keys are normed and rotated on their way, as attn_rope would do beforehand. */
START_TEST(written) {
    const struct layout *layout = &layouts[_i / 2];
    struct trial *trial = trial_of(layout, "1:128", 0);
    const struct problem *p = &trial->problem;
    const struct pages pages = pages_new(layout, trial);
    const bool shared = p->pool == POOL_V_IN_K;
    const struct array k = rows_new(&trial->random, TOKENS, p->kv_heads, p->dim);
    const struct array v = rows_new(&trial->random, TOKENS, p->kv_heads, p->v_dim);
    const attn_tensor *slots = counting_list(TOKENS, SLOT_STEP).tensor;
    const attn_kv_write_args write = {sizeof write, .k = k.tensor, .v = shared ? NULL : v.tensor,
                                      .slots = slots};
    if (_i % 2) {
        attn_rope_args rotation = {sizeof rotation, ATTN_ROPE_TRAILING | ATTN_ROPE_NORM_K,
                                   .positions = slots, .width = 64};
        CALL(attn_rope_write, trial->ctx, &pages.cache, &rotation, &write, harness.stream);
        rotation.k = k.tensor;
        CALL(attn_rope, trial->ctx, &rotation, harness.stream);
        buffer_download(k.buffer);
    } else {
        CALL(attn_kv_write, trial->ctx, &pages.cache, &write, harness.stream);
    }
    buffer_download(pages.buffer);
    expect_written(&pages.k, &k);
    if (!shared)
        expect_written(&pages.v, &v);
    wipe_written(&pages.k);
    wipe_written(&pages.v);
    buffer_expect_host_poison(pages.buffer, "bytes that were not to be written");
}

/* A NaN must come back as one, and zeros as zeros, whatever the codes can hold. */
START_TEST(nan_and_zeros_written) {
    const struct layout *layout = &layouts[_i];
    struct trial *trial = trial_of(layout, "1:1 1:1", 0);
    const struct problem *p = &trial->problem;
    trial_load(trial, 0);
    const struct array rows = array_new(ATTN_F16, AXES(2, p->kv_heads, p->dim));
    memset(rows.buffer->host, 0, rows.buffer->bytes);
    PUT(NAN, &rows, 1, 0, 37);
    buffer_upload(rows.buffer);
    trial->cache = pages_new(layout, trial).cache;
    const attn_kv_write_args write = {
        sizeof write, .k = rows.tensor, .v = p->pool == POOL_V_IN_K ? NULL : rows.tensor,
        .slots = LIST(ATTN_I32, trial_slot(trial, 0, 0), trial_slot(trial, 1, 0)).tensor};
    CALL(attn_kv_write, trial->ctx, &trial->cache, &write, harness.stream);
    trial_launch(trial, harness.stream);
    trial_fetch(trial);
    trial_expect_value(trial, 0, 0);
    EXPECT(isnan(GET(&trial->out, 1, 0, 37)), "%s lost a NaN", layout->name);
}

Suite *layouts_suite(void) {
    Suite *suite = suite_create("layouts");
    suite_add_range(suite, copied_and_attended_to, 0, 2 * COUNT(layouts), SANITIZED_BUT_FOR_RACES);
    suite_add_sanitized(suite, written, 2 * COUNT(layouts));
    suite_add(suite, nan_and_zeros_written, COUNT(layouts));
    return suite;
}
