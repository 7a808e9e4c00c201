/* libattn as a back end of ggml: one accelerator that works in the CPU's buffers, and to which
 * ggml's scheduler therefore moves each op that it supports. */
#include <ggml-backend-impl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "runner.h"

static const char name[] = "ATTN";
static const char description[] = "libattn: attention on the CPU";
static ggml_guid guid = {0x6c, 0x1b, 0xa7, 0x74, 0x3e, 0x52, 0x4d, 0x09,
                         0x9f, 0xc8, 0x21, 0xe6, 0x85, 0x0d, 0xb3, 0x47};

struct backend {
    struct ggml_backend base;
    struct runner runner;
};

/* Writes a line to the program's log. */
__attribute__((format(printf, 2, 3))) static void report(enum ggml_log_level level,
                                                         const char *format, ...) {
    char line[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    ggml_log_callback write_line = NULL;
    void *log = NULL;
    ggml_log_get(&write_line, &log);
    write_line(level, line, log);
}

static bool is_view(const struct ggml_tensor *node) {
    return node->op == GGML_OP_NONE || node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE ||
           node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

static bool can_compute(const struct ggml_tensor *node, attn_error *error) {
    if (node->op == GGML_OP_FLASH_ATTN_EXT)
        return op_is_supported(node, error);
    snprintf(error->message, sizeof error->message, "the op is not FLASH_ATTN_EXT");
    return false;
}

/* ---- A back end, of which each llama.cpp context has one ---- */

static struct runner *runner_of(ggml_backend_t backend) {
    return &((struct backend *)backend)->runner;
}

static const char *backend_name(ggml_backend_t backend) {
    (void)backend;
    return name;
}

static void backend_free(ggml_backend_t backend) {
    struct runner *runner = runner_of(backend);
    report(GGML_LOG_LEVEL_INFO, "libattn: %" PRId64 " runs, %" PRId64 " on lists of cells\n",
           runner->runs, runner->listed_runs);
    runner_clear(runner);
    free(backend);
}

static enum ggml_status backend_compute(ggml_backend_t backend, struct ggml_cgraph *graph) {
    for (int i = 0; i < ggml_graph_n_nodes(graph); i++) {
        const struct ggml_tensor *node = ggml_graph_node(graph, i);
        if (is_view(node) || !(node->flags & GGML_TENSOR_FLAG_COMPUTE))
            continue;
        attn_error error;
        const attn_status status = can_compute(node, &error)
                                       ? runner_compute(runner_of(backend), node, &error)
                                       : ATTN_UNSUPPORTED;
        if (status != ATTN_OK) {
            report(GGML_LOG_LEVEL_ERROR, "libattn: node '%s': %s\n", node->name, error.message);
            return status == ATTN_OUT_OF_MEMORY ? GGML_STATUS_ALLOC_FAILED : GGML_STATUS_FAILED;
        }
    }
    return GGML_STATUS_SUCCESS;
}

static void backend_set_threads(ggml_backend_t backend, int threads) {
    runner_of(backend)->threads = threads;
}

/* ---- The device ---- */

static const char *device_name(ggml_backend_dev_t device) {
    (void)device;
    return name;
}

static const char *device_description(ggml_backend_dev_t device) {
    (void)device;
    return description;
}

static void device_memory(ggml_backend_dev_t device, size_t *available, size_t *total) {
    (void)device;
    *available = *total = 0;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t device) {
    (void)device;
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

static void device_properties(ggml_backend_dev_t device, struct ggml_backend_dev_props *found) {
    *found = (struct ggml_backend_dev_props){
        .name = name, .description = description, .type = device_type(device)};
}

static ggml_backend_t device_create_backend(ggml_backend_dev_t device, const char *options) {
    (void)options;
    struct backend *backend = calloc(1, sizeof *backend);
    if (!backend)
        return NULL;
    backend->base = (struct ggml_backend){
        .guid = &guid,
        .iface = {.get_name = backend_name, .free = backend_free, .graph_compute = backend_compute},
        .device = device,
    };
    return &backend->base;
}

static ggml_backend_buffer_type_t device_buffer_type(ggml_backend_dev_t device) {
    (void)device;
    return ggml_backend_cpu_buffer_type();
}

static bool device_supports_op(ggml_backend_dev_t device, const struct ggml_tensor *node) {
    (void)device;
    attn_error error;
    if (is_view(node) || can_compute(node, &error))
        return true;
    if (node->op == GGML_OP_FLASH_ATTN_EXT)
        report(GGML_LOG_LEVEL_DEBUG, "libattn: declines '%s': %s\n", node->name, error.message);
    return false;
}

static bool device_supports_buffer(ggml_backend_dev_t device, ggml_backend_buffer_type_t type) {
    (void)device;
    return ggml_backend_buft_is_host(type);
}

/* ---- The entry in ggml's registry ---- */

static const char *registry_name(ggml_backend_reg_t entry) {
    (void)entry;
    return name;
}

static size_t registry_device_count(ggml_backend_reg_t entry) {
    (void)entry;
    return 1;
}

static ggml_backend_dev_t registry_device(ggml_backend_reg_t entry, size_t index) {
    (void)index;
    return entry->context;
}

static void *registry_function(ggml_backend_reg_t entry, const char *wanted) {
    (void)entry;
    const ggml_backend_set_n_threads_t set_threads = backend_set_threads;
    return strcmp(wanted, "ggml_backend_set_n_threads") == 0 ? (void *)(uintptr_t)set_threads
                                                             : NULL;
}

static struct ggml_backend_device the_device;

static struct ggml_backend_reg the_entry = {
    .api_version = GGML_BACKEND_API_VERSION,
    .iface =
        {
            .get_name = registry_name,
            .get_device_count = registry_device_count,
            .get_device = registry_device,
            .get_proc_address = registry_function,
        },
    .context = &the_device,
};

static struct ggml_backend_device the_device = {
    .iface =
        {
            .get_name = device_name,
            .get_description = device_description,
            .get_memory = device_memory,
            .get_type = device_type,
            .get_props = device_properties,
            .init_backend = device_create_backend,
            .get_buffer_type = device_buffer_type,
            .supports_op = device_supports_op,
            .supports_buft = device_supports_buffer,
        },
    .reg = &the_entry,
};

__attribute__((visibility("default"))) ggml_backend_reg_t ggml_backend_init(void);

/* ggml changes its structs and the numbers of its ops without a new GGML_BACKEND_API_VERSION, so
 * only the ggml that this was built for will do. The refusal goes to stderr, since a program may
 * have silenced its log and would then run without the back end unnoticed. */
ggml_backend_reg_t ggml_backend_init(void) {
    if (strcmp(ggml_version(), BUILT_FOR_VERSION) == 0 &&
        strcmp(ggml_commit(), BUILT_FOR_COMMIT) == 0)
        return &the_entry;
    fprintf(stderr,
            "libattn: this back end was built for ggml %s (commit %s), but the program has "
            "ggml %s (commit %s); build it again for that ggml\n",
            BUILT_FOR_VERSION, BUILT_FOR_COMMIT, ggml_version(), ggml_commit());
    return NULL;
}
