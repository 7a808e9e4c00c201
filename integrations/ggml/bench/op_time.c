/* Times FLASH_ATTN_EXT alone, on ggml's CPU back end and on this one, and prints a Markdown table.
 * It takes the least CPU time of one thread over many turns, which a busy machine disturbs little.
 */
#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum {
    DIM = 128,
    CELL_PADDING = 256, /* llama.cpp rounds its cache up to this */
    TURNS = 15
};

static const struct shape {
    const char *title;
    int queries, keys, heads, kv_heads;
} shapes[] = {
    {"Decode on 16 keys, 32/8 heads", 1, 16, 32, 8},
    {"Decode on 256 keys, 32/8 heads", 1, 256, 32, 8},
    {"Decode on 4,096 keys, 32/8 heads", 1, 4096, 32, 8},
    {"Decode on 16 keys, 32/32 heads", 1, 16, 32, 32},
    {"Decode on 4,096 keys, 32/32 heads", 1, 4096, 32, 32},
    {"Prefill of 256 tokens, 32/8 heads", 256, 256, 32, 8},
};

static const enum ggml_type types[] = {GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0};

static void use_one_thread(ggml_backend_t backend) {
    ggml_backend_reg_t entry = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
    const void *function = ggml_backend_reg_get_proc_address(entry, "ggml_backend_set_n_threads");
    ((ggml_backend_set_n_threads_t)(uintptr_t)function)(backend, 1);
}

/* Views [tokens, heads, DIM] as [heads, tokens, DIM], as llama.cpp does. */
static struct ggml_tensor *operand(struct ggml_context *context, enum ggml_type type, int tokens,
                                   int heads) {
    return ggml_permute(context, ggml_new_tensor_3d(context, type, DIM, heads, tokens), 0, 2, 1, 3);
}

static void fill(const struct ggml_tensor *node, const struct shape *shape) {
    uint32_t state = 1;
    float row[DIM];
    for (struct ggml_tensor *const *t = node->src; t < node->src + 3; t++) {
        for (int64_t i = 0; i < ggml_nrows(*t); i++) {
            for (int c = 0; c < DIM; c++) {
                state = state * 1664525 + 1013904223;
                row[c] = (float)(state >> 8) / (1 << 23) - 1;
            }
            char *to = (char *)(*t)->data + i * ggml_row_size((*t)->type, DIM);
            ggml_quantize_chunk((*t)->type, row, to, 0, 1, DIM, NULL);
        }
    }
    const struct ggml_tensor *mask = node->src[3];
    for (int64_t i = 0; i < ggml_nelements(mask); i++) {
        const bool is_seen = i % mask->ne[0] <= shape->keys - shape->queries + i / mask->ne[0];
        ((ggml_fp16_t *)mask->data)[i] = ggml_fp32_to_fp16(is_seen ? 0 : -INFINITY);
    }
}

static double cpu_microseconds(void) {
    return (double)clock() * 1e6 / CLOCKS_PER_SEC;
}

/* Prints one cell of the table: the times of the two back ends. */
static void compare(ggml_backend_t backends[2], const struct shape *shape, enum ggml_type type) {
    struct ggml_context *context =
        ggml_init((struct ggml_init_params){.mem_size = 1 << 20, .no_alloc = true});
    const int cells = GGML_PAD(shape->keys, CELL_PADDING);
    struct ggml_tensor *node = ggml_flash_attn_ext(
        context, operand(context, GGML_TYPE_F32, shape->queries, shape->heads),
        operand(context, type, cells, shape->kv_heads),
        operand(context, type, cells, shape->kv_heads),
        ggml_new_tensor_2d(context, GGML_TYPE_F16, cells, shape->queries), 1 / sqrtf(DIM), 0, 0);
    struct ggml_cgraph *graph = ggml_new_graph_custom(context, 32, false);
    ggml_build_forward_expand(graph, node);
    ggml_backend_buffer_t buffer = ggml_backend_alloc_ctx_tensors(context, backends[0]);
    fill(node, shape);
    double least[2] = {INFINITY, INFINITY};
    for (int turn = 0; turn < 2 * TURNS; turn++) {
        const double start = cpu_microseconds();
        if (ggml_backend_graph_compute(backends[turn % 2], graph) != GGML_STATUS_SUCCESS)
            exit(1);
        least[turn % 2] = fmin(least[turn % 2], cpu_microseconds() - start);
    }
    printf(" %.0f / %.0f |", least[0], least[1]);
    ggml_backend_buffer_free(buffer);
    ggml_free(context);
}

int main(int count, char **arguments) {
    if (count != 2 || !ggml_backend_load(arguments[1])) {
        fprintf(stderr, "usage: op-time PATH/libggml-attn.so\n");
        return 2;
    }
    ggml_backend_t backends[] = {ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL),
                                 ggml_backend_init_by_name("ATTN", NULL)};
    use_one_thread(backends[0]);
    use_one_thread(backends[1]);
    puts("| Microseconds: stock / libattn | f16 | q8_0 | q4_0 |\n|---|--:|--:|--:|");
    for (size_t i = 0; i < sizeof shapes / sizeof *shapes; i++) {
        printf("| %s |", shapes[i].title);
        for (size_t type = 0; type < sizeof types / sizeof *types; type++)
            compare(backends, &shapes[i], types[type]);
        puts("");
    }
    ggml_backend_free(backends[0]);
    ggml_backend_free(backends[1]);
    return 0;
}
