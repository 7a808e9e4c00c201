/* A survey as tables. */
#include "report.h"

#include <stdio.h>
#include <string.h>

#include "table.h"

enum {
    LINE_COLUMNS = 100
};

struct report {
    const struct survey *survey;
    bool markdown;
    struct table reasons; /* numbered, so that a refusal fits a narrow cell */
};

static const char *heading_start(const struct report *report) {
    return report->markdown ? "\n## " : "\n";
}

static void print_heading(const struct report *report, const char *title, const char *text) {
    printf("%s%s\n\n", heading_start(report), title);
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

/* What one target gives to one probe, as a cell for each head dim. */
struct row {
    char cells[HEAD_DIMS][NAME_BYTES];
};

static bool is_tuned_for_decode(const struct target *target, attn_config config) {
    config.max_q_len = 1;
    config.min_tier = ATTN_TIER_TUNED;
    return ask(target, &config).status == ATTN_OK;
}

static struct row find_row(struct report *report, const struct target *target,
                           const struct probe *probe) {
    struct row row = {0};
    for (int i = 0; i < HEAD_DIMS; i++) {
        const attn_config config = probe_config(probe, head_dims[i]);
        const struct answer answer = ask(target, &config);
        const attn_tier tier = answer.support.tier;
        if (answer.status == ATTN_OK)
            snprintf(row.cells[i], NAME_BYTES, "%s%s", tier_name(tier),
                     tier != ATTN_TIER_TUNED && is_tuned_for_decode(target, config) ? "*" : "");
        else
            snprintf(row.cells[i], NAME_BYTES, "no (%d)",
                     number_reason(&report->reasons, answer.error.message));
    }
    return row;
}

static bool rows_equal(struct row a, struct row b) {
    return memcmp(&a, &b, sizeof a) == 0;
}

static bool targets_agree(struct report *report, const struct target *a, const struct target *b) {
    for (int i = 0; i < report->survey->probe_count; i++) {
        const struct probe *probe = &report->survey->probes[i];
        if (!rows_equal(find_row(report, a, probe), find_row(report, b, probe)))
            return false;
    }
    return true;
}

/* Starts a table with the headings given, up to a NULL, and one for each head dim. */
static struct table start_tier_table(const char *const *headings) {
    struct table table = start_table(NULL, headings);
    for (int i = 0; i < HEAD_DIMS; i++) {
        if (head_dims[i].v == head_dims[i].qk)
            table_add(&table, "%d", head_dims[i].qk);
        else
            table_add(&table, "%d/%d", head_dims[i].qk, head_dims[i].v);
    }
    table.columns = table.count;
    return table;
}

static void add_row(struct table *table, struct row row) {
    for (int i = 0; i < HEAD_DIMS; i++)
        table_add(table, "%s", row.cells[i]);
}

static void print_types(struct report *report, const struct target *target) {
    struct table table = start_tier_table(HEADINGS("queries", "cache"));
    for (int i = 0; i < report->survey->probe_count; i++) {
        const struct probe *probe = &report->survey->probes[i];
        if (probe->feature)
            continue;
        table_add(&table, "%s", attn_dtype_name(probe->config.q_dtype));
        table_add(&table, "%s", attn_dtype_name(probe->config.k_dtype));
        add_row(&table, find_row(report, target, probe));
    }
    table_finish(&table, report->markdown);
}

/* Lists the features that leave the tier of f16 as it is, and gives each of the others a row. */
static void print_features(struct report *report, const struct target *target) {
    const struct probe f16 = complete_probe((struct probe){0});
    const struct row featureless = find_row(report, target, &f16);
    struct table table = start_tier_table(HEADINGS("feature"));
    char separator = ':';
    putchar('\n');
    int column = printf("The same tier as f16 alone");
    for (int i = 0; i < report->survey->probe_count; i++) {
        const struct probe *probe = &report->survey->probes[i];
        if (!probe->feature || probe->config.qk_dim) /* a head dim is a column, not a row */
            continue;
        const struct row row = find_row(report, target, probe);
        if (rows_equal(row, featureless)) {
            const int width = 2 + (int)strlen(probe->feature);
            const bool fits = column + width < LINE_COLUMNS;
            printf("%c%c%s", separator, fits ? ' ' : '\n', probe->feature);
            column = fits ? column + width : width;
            separator = ';';
        } else {
            table_add(&table, "%s", probe->feature);
            add_row(&table, row);
        }
    }
    printf(".\n\n");
    table_finish(&table, report->markdown);
}

/* A section for each target. Neighbours in the list whose answers are the same share one. */
static void print_targets(struct report *report) {
    const struct target *target = report->survey->targets;
    const struct target *end = target + report->survey->target_count;
    for (; target < end; target++) {
        printf("%s%s", heading_start(report), target->name);
        while (target + 1 < end && targets_agree(report, target, target + 1))
            printf(", %s", (++target)->name);
        printf("\n\n");
        print_types(report, target);
        print_features(report, target);
    }
}

static void print_recurrent_layers(struct report *report) {
    const struct survey *survey = report->survey;
    struct table table = start_table(survey, HEADINGS("layer", "data", "qk dim", "v dim"));
    for (int i = 0; i < RECURRENT_PROBES; i++) {
        const attn_recur_config config = recurrent_probes[i].config;
        table_add(&table, "%s", recurrent_probes[i].layer);
        table_add(&table, "%s", attn_dtype_name(config.dtype));
        table_add(&table, "%d", config.qk_dim);
        table_add(&table, "%d", config.v_dim);
        for (int target = 0; target < survey->target_count; target++) {
            const struct answer answer = ask_recurrent(&survey->targets[target], config);
            if (answer.status == ATTN_OK)
                table_add(&table, "%s", tier_name(answer.support.tier));
            else
                table_add(&table, "no (%d)", number_reason(&report->reasons, answer.error.message));
        }
    }
    print_heading(report, "Recurrent layers",
                  "The tier that attn_recur_query gives a prompt. Plain goes token by token.");
    table_finish(&table, report->markdown);
}

static const char legend[] =
    "Tuned kernels are the fastest. General ones also use tensor cores, but choose rare features\n"
    "at run time. Plain ones, and the CPU, compute in fp32.\n"
    "\n"
    "- A T4 is sm75, an A100 sm80, an A40 sm86, an L40S sm89, and an H100 or H200 sm90. Later\n"
    "  GPUs run the kernels of sm80.\n"
    "- A cell is the tier that attn_query gives a causal layer of 32 query and 8 KV heads, with\n"
    "  pages of 16 tokens. A feature is a change to that layer in f16.\n"
    "- Columns are head dims. 192/128 (keys/values) is MLA's prefill, and 576/512 its decode.\n"
    "- A star means that a plan for decodes alone (max_q_len = 1) is tuned, with up to 16 query\n"
    "  heads for each KV head.\n"
    "- Features that are each tuned may be general together. attn_query answers for any config.";

static void print_answers(struct report *report) {
    printf("%sTiers\n\n%s\n", heading_start(report), legend);
    print_targets(report);
    print_recurrent_layers(report);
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
    table_add(table, "%d", kernel->v_dim);
    if (kernel->max_rows)
        table_add(table, "%d", kernel->max_rows);
    else
        table_add(table, "any");
    for (int i = 0; i < survey->target_count; i++)
        table_add(table, "%s", has_kernel(&survey->targets[i], kernel) ? "yes" : "-");
}

static void print_kernels(const struct report *report) {
    const struct survey *survey = report->survey;
    struct table table = start_table(
        survey, HEADINGS("kernel", "tier", "queries", "cache", "qk dim", "v dim", "rows"));
    attn_variant kernel;
    for (int target = 0; target < survey->target_count; target++)
        for (int32_t i = 0; kernel_at(&survey->targets[target], i, &kernel); i++)
            add_kernel(survey, target, &kernel, &table);
    print_heading(report, "Kernels",
                  "Dims and rows are the most that a kernel takes. A request's rows are its "
                  "queries times\nthe query heads of one KV head.");
    table_finish(&table, report->markdown);
}

void report_tables(const struct survey *survey, bool markdown) {
    struct report report = {survey, markdown, start_table(NULL, HEADINGS("no", "reason"))};
    const uint32_t version = attn_version();
    printf("%sWhat libattn %u.%u.%u supports\n", markdown ? "# " : "", version / 10000,
           version / 100 % 100, version % 100);
    if (markdown)
        puts("\nGenerated by `attn-info --markdown` from the library's own answers. Without that "
             "option it\nalso lists the kernels of your build, and `--json` is for programs.");
    if (survey->device_count)
        print_devices(&report);
    print_answers(&report);
    if (!markdown)
        print_kernels(&report);
}
