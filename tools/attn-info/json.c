/* A survey as JSON, with one device, kernel or query on each line. */
#include <inttypes.h>
#include <stdio.h>

#include "report.h"

/* Prints `"key": "text"`, or `"key": null`. */
static void print_text(const char *key, const char *text) {
    printf("\"%s\": %s", key, text ? "\"" : "null");
    if (!text)
        return;
    for (; *text; text++) {
        if (*text == '"' || *text == '\\' || (unsigned char)*text < ' ')
            printf("\\u%04x", (unsigned)*text);
        else
            putchar(*text);
    }
    putchar('"');
}

static void start_item(int index, int indent) {
    printf("%s\n%*s{", index ? "," : "", indent, "");
}

static void print_device(const struct device *device) {
    char arch[NAME_BYTES];
    name_arch(device->info.arch, arch);
    printf("\"device\": \"%s\", ", device->id);
    print_text("name", device->info.name);
    printf(", \"target\": \"%s\", \"workers\": %d, \"memory_bytes\": %" PRIu64
           ", \"driver_version\": %d}",
           arch, device->info.workers, device->info.memory_bytes, device->info.driver_version);
}

static void print_kernel(const attn_variant *kernel) {
    printf("\"kernel\": \"%s\", \"tier\": \"%s\", \"q_dtype\": \"%s\", \"kv_dtype\": \"%s\", "
           "\"head_dim\": %d, \"v_dim\": %d, \"max_rows\": %d}",
           kernel->kernel, tier_name(kernel->tier), kernel_dtype_name(kernel->q_dtype),
           kernel_dtype_name(kernel->kv_dtype), kernel->head_dim, kernel->v_dim, kernel->max_rows);
}

/* It ends the item. */
static void print_answer(const struct answer *answer) {
    const attn_support *support = &answer->support;
    printf("\"supported\": %s, ", answer->status == ATTN_OK ? "true" : "false");
    if (answer->status == ATTN_OK)
        printf("\"tier\": \"%s\", \"kernel\": \"%s\", \"state_bytes\": %" PRIu64
               ", \"scratch_bytes\": %" PRIu64,
               tier_name(support->tier), support->kernel, support->state_bytes,
               support->scratch_bytes);
    else
        print_text("reason", answer->error.message);
    putchar('}');
}

static void print_query(const struct target *target, const struct probe *probe,
                        struct head_dim dim) {
    const attn_config config = probe_config(probe, dim);
    const struct answer answer = ask(target, &config);
    print_text("feature", probe->feature);
    printf(", \"q_dtype\": \"%s\", \"kv_dtype\": \"%s\", \"head_dim\": %d, \"v_dim\": %d, ",
           attn_dtype_name(config.q_dtype), attn_dtype_name(config.k_dtype), config.qk_dim,
           config.v_dim);
    print_answer(&answer);
}

static void print_recurrent_query(const struct target *target,
                                  const struct recurrent_probe *probe) {
    const struct answer answer = ask_recurrent(target, probe->config);
    printf("\"layer\": \"%s\", \"dtype\": \"%s\", \"qk_dim\": %d, \"v_dim\": %d, ", probe->layer,
           attn_dtype_name(probe->config.dtype), probe->config.qk_dim, probe->config.v_dim);
    print_answer(&answer);
}

/* Each pair of types at every head dim, and each feature once, so that its name is a key. */
static void print_queries(const struct survey *survey, const struct target *target) {
    const struct head_dim usual = {128, 128};
    int printed = 0;
    for (int i = 0; i < survey->probe_count; i++) {
        const struct probe *probe = &survey->probes[i];
        for (int dim = 0; dim < (probe->feature ? 1 : HEAD_DIMS); dim++) {
            start_item(printed++, 7);
            print_query(target, probe, probe->feature ? usual : head_dims[dim]);
        }
    }
}

static void print_target(const struct survey *survey, const struct target *target) {
    printf("\"target\": \"%s\",\n     \"kernels\": [", target->name);
    attn_variant kernel;
    for (int32_t i = 0; kernel_at(target, i, &kernel); i++) {
        start_item(i, 7);
        print_kernel(&kernel);
    }
    printf("],\n     \"queries\": [");
    print_queries(survey, target);
    printf("],\n     \"recurrent_queries\": [");
    for (int i = 0; i < RECURRENT_PROBES; i++) {
        start_item(i, 7);
        print_recurrent_query(target, &recurrent_probes[i]);
    }
    printf("]}");
}

void report_json(const struct survey *survey) {
    printf("{\n  \"version\": %u,\n  \"devices\": [", attn_version());
    for (int i = 0; i < survey->device_count; i++) {
        start_item(i, 4);
        print_device(&survey->devices[i]);
    }
    printf("],\n  ");
    print_text("no_gpu_reason", survey->no_cuda.status ? survey->no_cuda.message : NULL);
    printf(",\n  \"targets\": [");
    for (int i = 0; i < survey->target_count; i++) {
        start_item(i, 4);
        print_target(survey, &survey->targets[i]);
    }
    printf("]\n}\n");
}
