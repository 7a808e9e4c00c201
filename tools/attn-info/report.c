/* A survey as tables, with a column for each target. */
#include "report.h"

#include <stdio.h>
#include <string.h>

#include "table.h"

struct report {
    const struct survey *survey;
    bool markdown;
    struct table reasons; /* numbered, so that a refusal fits a narrow cell */
};

static void print_heading(const struct report *report, const char *title, const char *text) {
    printf(report->markdown ? "\n## %s\n\n" : "\n%s\n\n", title);
    if (text)
        printf("%s\n\n", text);
}

/* Starts a table with the headings given, up to a NULL, and optionally one for each target. */
static struct table start_table(const struct survey *targets, const char *const *headings) {
    struct table table = {0};
    for (; *headings; headings++)
        table_add(&table, "%s", *headings);
    for (int i = 0; targets && i < targets->target_count; i++)
        table_add(&table, "%s", targets->targets[i].name);
    table.columns = table.count;
    return table;
}

#define HEADINGS(...) ((const char *const[]){__VA_ARGS__, NULL})

static void print_devices(const struct report *report) {
    const struct survey *survey = report->survey;
    struct table table =
        start_table(NULL, HEADINGS("device", "name", "target", "workers", "memory", "driver"));
    for (int i = 0; i < survey->device_count; i++) {
        const attn_device_info *info = &survey->devices[i].info;
        char arch[NAME_BYTES];
        name_arch(info->arch, arch);
        table_add(&table, "%s", survey->devices[i].id);
        table_add(&table, "%s", info->name);
        table_add(&table, "%s", arch);
        table_add(&table, "%d", info->workers);
        table_add(&table, "%.1f GiB", (double)info->memory_bytes / (1 << 30));
        if (info->driver_version)
            table_add(&table, "CUDA %d.%d", info->driver_version / 1000,
                      info->driver_version % 1000 / 10);
        else
            table_add(&table, "-");
    }
    print_heading(report, "Devices", NULL);
    table_finish(&table, report->markdown);
    if (survey->no_cuda.status != ATTN_OK)
        printf("\nNo GPU: %s\n", survey->no_cuda.message);
}

static int number_reason(struct table *reasons, const char *reason) {
    int number = 1;
    for (; 2 * number < reasons->count; number++)
        if (strcmp(reasons->cells[2 * number + 1], reason) == 0)
            return number;
    table_add(reasons, "%d", number);
    table_add(reasons, "%s", reason);
    return number;
}

static void add_answers(struct report *report, struct table *table, const struct probe *probe) {
    for (int i = 0; i < report->survey->target_count; i++) {
        const struct answer answer = ask(&report->survey->targets[i], probe);
        if (answer.status == ATTN_OK)
            table_add(table, "%s", tier_name(answer.support.tier));
        else
            table_add(table, "no (%d)", number_reason(&report->reasons, answer.error.message));
    }
}

static void print_answers(struct report *report) {
    const struct survey *survey = report->survey;
    struct table types = start_table(survey, HEADINGS("queries", "cache", "head dim"));
    struct table features = start_table(survey, HEADINGS("feature"));
    for (int i = 0; i < survey->probe_count; i++) {
        const struct probe *probe = &survey->probes[i];
        if (probe->feature) {
            table_add(&features, "%s", probe->feature);
        } else {
            table_add(&types, "%s", attn_dtype_name(probe->config.q_dtype));
            table_add(&types, "%s", attn_dtype_name(probe->config.k_dtype));
            table_add(&types, "%d", probe->config.qk_dim);
        }
        add_answers(report, probe->feature ? &features : &types, probe);
    }
    print_heading(report, "Types and head dims",
                  "The tier that attn_query gives a causal layer of 32 query and 8 KV heads, with "
                  "pages of 16 tokens.\nTuned and general kernels use tensor cores; plain ones, "
                  "and the CPU, compute in fp32.");
    table_finish(&types, report->markdown);
    print_heading(report, "Features", "The same layer in f16 at head dim 128, with one change.");
    table_finish(&features, report->markdown);
    print_heading(report, "Reasons for a no", NULL);
    table_finish(&report->reasons, report->markdown);
}

static bool has_kernel(const struct target *target, const attn_variant *wanted) {
    attn_variant kernel;
    for (int32_t i = 0; kernel_at(target, i, &kernel); i++)
        if (strcmp(kernel.kernel, wanted->kernel) == 0)
            return true;
    return false;
}

/* Adds a row for a kernel of one target, unless an earlier target has it too. */
static void add_kernel(const struct survey *survey, int target, const attn_variant *kernel,
                       struct table *table) {
    for (int i = 0; i < target; i++)
        if (has_kernel(&survey->targets[i], kernel))
            return;
    table_add(table, "%s", kernel->kernel);
    table_add(table, "%s", tier_name(kernel->tier));
    table_add(table, "%s", kernel_dtype_name(kernel->q_dtype));
    table_add(table, "%s", kernel_dtype_name(kernel->kv_dtype));
    table_add(table, "%d", kernel->head_dim);
    if (kernel->max_rows)
        table_add(table, "%d", kernel->max_rows);
    else
        table_add(table, "any");
    for (int i = 0; i < survey->target_count; i++)
        table_add(table, "%s", has_kernel(&survey->targets[i], kernel) ? "yes" : "-");
}

static void print_kernels(const struct report *report) {
    const struct survey *survey = report->survey;
    struct table table =
        start_table(survey, HEADINGS("kernel", "tier", "queries", "cache", "head dim", "rows"));
    attn_variant kernel;
    for (int target = 0; target < survey->target_count; target++)
        for (int32_t i = 0; kernel_at(&survey->targets[target], i, &kernel); i++)
            add_kernel(survey, target, &kernel, &table);
    print_heading(report, "Kernels",
                  "Head dim and rows are the most that a kernel takes. A request's rows are its "
                  "queries times\nthe query heads of one KV head.");
    table_finish(&table, report->markdown);
}

void report_tables(const struct survey *survey, bool markdown) {
    struct report report = {survey, markdown, start_table(NULL, HEADINGS("no", "reason"))};
    const uint32_t version = attn_version();
    printf("%sWhat libattn %u.%u.%u supports\n", markdown ? "# " : "", version / 10000,
           version / 100 % 100, version % 100);
    if (markdown)
        puts("\nGenerated by `attn-info --markdown` from the library's own answers.");
    if (survey->device_count)
        print_devices(&report);
    print_answers(&report);
    print_kernels(&report);
}
