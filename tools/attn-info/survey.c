#include "survey.h"

#include <err.h>
#include <stdio.h>

#include "contract/formats/table.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

void name_arch(attn_arch arch, char name[NAME_BYTES]) {
    if (arch == ATTN_ARCH_CPU)
        snprintf(name, NAME_BYTES, "cpu");
    else
        snprintf(name, NAME_BYTES, "sm%u", arch);
}

const char *tier_name(attn_tier tier) {
    static const char *const names[] = {"any", "plain", "general", "tuned"};
    return tier < COUNT(names) ? names[tier] : "unknown";
}

const char *kernel_dtype_name(attn_dtype dtype) {
    return dtype ? attn_dtype_name(dtype) : "any";
}

static void add_device(struct survey *survey, attn_device kind, int32_t index) {
    struct device *device = &survey->devices[survey->device_count++];
    attn_error error;
    snprintf(device->id, sizeof device->id, kind == ATTN_DEVICE_CPU ? "cpu:%d" : "cuda:%d", index);
    device->info = (attn_device_info){.struct_size = sizeof device->info};
    if (attn_device_describe(kind, index, &device->info, &error) != ATTN_OK)
        errx(1, "%s: %s", device->id, error.message);
}

void survey_find_devices(struct survey *survey) {
    int32_t gpus = 0;
    add_device(survey, ATTN_DEVICE_CPU, 0);
    attn_device_count(ATTN_DEVICE_CUDA, &gpus, &survey->no_cuda);
    for (int32_t i = 0; i < gpus && survey->device_count < MAX_DEVICES; i++)
        add_device(survey, ATTN_DEVICE_CUDA, i);
}

void survey_add_target(struct survey *survey, attn_arch arch, int32_t workers) {
    for (int i = 0; i < survey->target_count; i++)
        if (survey->targets[i].target.arch == arch)
            return;
    if (survey->target_count == MAX_TARGETS)
        errx(2, "--target: at most %d may be given", MAX_TARGETS);
    struct target *added = &survey->targets[survey->target_count++];
    name_arch(arch, added->name);
    added->target = (attn_target){sizeof added->target, arch, workers};
    int32_t kernels = 0;
    attn_error error;
    if (attn_variant_count(&added->target, &kernels, &error) != ATTN_OK)
        errx(2, "%s", error.message);
}

struct probe complete_probe(struct probe probe) {
    attn_config *config = &probe.config;
    config->struct_size = sizeof *config;
    config->flags |= config->flags & ATTN_PLAN_SELECTED_SLOTS ? 0 : ATTN_PLAN_CAUSAL;
    config->q_heads = 32;
    config->kv_heads = 8;
    config->q_dtype = config->q_dtype ? config->q_dtype : ATTN_F16;
    config->k_dtype = config->k_dtype ? config->k_dtype : config->q_dtype;
    config->page_size = config->page_size ? config->page_size : 16;
    config->max_requests = 256;
    config->max_tokens = 2048;
    return probe;
}

static void add_probe(struct survey *survey, struct probe probe) {
    survey->probes[survey->probe_count++] = complete_probe(probe);
}

#define ITEM(format, ...) format,
static const attn_dtype query_types[] = {HALF_FORMATS(ITEM, )};
static const attn_dtype quantised_types[] = {QUANTISED_FORMATS(ITEM, )};

const struct head_dim head_dims[HEAD_DIMS] = {{64, 64},   {96, 96},   {128, 128}, {192, 128},
                                              {256, 256}, {512, 512}, {576, 512}};

static const struct probe features[] = {
    {"decode only", {.max_q_len = 1}},
    {"page size 1", {.page_size = 1}},
    {"page size 24", {.page_size = 24}},
    {"qk_dim 192, v_dim 128", {.qk_dim = 192, .v_dim = 128}},
    {"f32 output", {.out_dtype = ATTN_F32}},
    {"e4m3 output", {.out_dtype = ATTN_E4M3}},
    {"f16 keys, e4m3 values", {.v_dtype = ATTN_E4M3}},
    {"window", {.window = 4096}},
    {"chunk", {.chunk = 8192}},
    {"soft cap", {.inputs = ATTN_INPUT_SOFT_CAP}},
    {"sinks", {.inputs = ATTN_INPUT_SINKS}},
    {"ALiBi", {.inputs = ATTN_INPUT_ALIBI}},
    {"ALiBi and a mask", {.inputs = ATTN_INPUT_ALIBI | ATTN_INPUT_MASK}},
    {"ALiBi and positions", {.inputs = ATTN_INPUT_ALIBI | ATTN_INPUT_POSITIONS}},
    {"ALiBi, e4m3 cache", {.inputs = ATTN_INPUT_ALIBI, .k_dtype = ATTN_E4M3}},
    {"mask", {.inputs = ATTN_INPUT_MASK}},
    {"bias", {.inputs = ATTN_INPUT_BIAS}},
    {"tree mask", {.flags = ATTN_PLAN_MASK_TAIL, .inputs = ATTN_INPUT_MASK}},
    {"keep_first", {.window = 4096, .keep_first = 4}},
    {"batch invariance", {.flags = ATTN_PLAN_BATCH_INVARIANT}},
    {"4-bit cache", {.k_dtype = ATTN_U4X2}},
    {"positions", {.inputs = ATTN_INPUT_POSITIONS}},
    {"key ranges", {.inputs = ATTN_INPUT_KEY_RANGES}},
    {"shared prefixes", {.inputs = ATTN_INPUT_PREFIXES}},
    {"invariant prefixes", {.flags = ATTN_PLAN_BATCH_INVARIANT, .inputs = ATTN_INPUT_PREFIXES}},
    {"scales by token", {.inputs = ATTN_INPUT_TOKEN_SCALES}},
    {"scales by token, i8 cache", {.inputs = ATTN_INPUT_TOKEN_SCALES, .k_dtype = ATTN_I8}},
    {"split q and k", {.inputs = ATTN_INPUT_SPLIT_QK}},
    {"fused RoPE", {.inputs = ATTN_INPUT_ROPE}},
    {"selected pages", {.page_budget = 128}},
    {"selected slots", {.flags = ATTN_PLAN_SELECTED_SLOTS, .page_budget = 2048}},
    {"NVFP4 cache", {.k_dtype = ATTN_E2M1X2, .scale_group = 16}},
    {"q8_0 cache", {.k_dtype = ATTN_Q8_0}},
    {"DeepSeek's fp8 rows",
     {.qk_dim = 576,
      .v_dim = 512,
      .k_dtype = ATTN_E4M3,
      .tail_dtype = ATTN_F16,
      .scale_group = 128}},
    {"fp8 queries", {.q_dtype = ATTN_E4M3, .out_dtype = ATTN_F16}},
    {"MLA, 576/512", {.qk_dim = 576, .v_dim = 512}},
};

_Static_assert(COUNT(query_types) * (1 + COUNT(quantised_types)) + 1 + COUNT(features) <=
                   MAX_PROBES,
               "a survey holds every probe");

static void add_types(struct survey *survey, attn_dtype q_dtype, attn_dtype k_dtype) {
    add_probe(survey, (struct probe){.config = {.q_dtype = q_dtype, .k_dtype = k_dtype}});
}

void survey_add_probes(struct survey *survey) {
    for (size_t q = 0; q < COUNT(query_types); q++) {
        add_types(survey, query_types[q], query_types[q]);
        for (size_t k = 0; k < COUNT(quantised_types); k++)
            if (!format_is_packed(quantised_types[k])) /* a 4-bit cache is among the features */
                add_types(survey, query_types[q], quantised_types[k]);
    }
    add_types(survey, ATTN_F32, ATTN_F32);
    for (size_t i = 0; i < COUNT(features); i++)
        add_probe(survey, features[i]);
}

attn_config probe_config(const struct probe *probe, struct head_dim dim) {
    attn_config config = probe->config;
    if (!config.qk_dim) {
        config.qk_dim = dim.qk;
        config.v_dim = dim.v;
    }
    return config;
}

struct answer ask(const struct target *target, const attn_config *config) {
    struct answer answer = {.support.struct_size = sizeof answer.support};
    answer.status = attn_query(&target->target, config, &answer.support, &answer.error);
    return answer;
}

const struct recurrent_probe recurrent_probes[RECURRENT_PROBES] = {
    {"gated delta rule", {.qk_dim = 128, .v_dim = 128, .dtype = ATTN_BF16}},
    {"gated delta rule", {.qk_dim = 128, .v_dim = 128, .dtype = ATTN_F16}},
    {"gated delta rule", {.qk_dim = 128, .v_dim = 128, .dtype = ATTN_F32}},
    {"gated delta rule", {.qk_dim = 96, .v_dim = 192, .dtype = ATTN_BF16}},
    {"KDA", {.qk_dim = 128, .v_dim = 128, .dtype = ATTN_BF16, .channel_a_dtype = ATTN_BF16}},
    {"KDA, f32 a", {.qk_dim = 128, .v_dim = 128, .dtype = ATTN_BF16, .channel_a_dtype = ATTN_F32}},
    {"Mamba-2", {.rule = ATTN_RULE_MAMBA2, .qk_dim = 128, .v_dim = 64, .dtype = ATTN_BF16}},
    {"Mamba-2", {.rule = ATTN_RULE_MAMBA2, .qk_dim = 256, .v_dim = 128, .dtype = ATTN_BF16}},
};

struct answer ask_recurrent(const struct target *target, attn_recur_config config) {
    struct answer answer = {.support.struct_size = sizeof answer.support};
    config.struct_size = sizeof config;
    answer.status = attn_recur_query(&target->target, &config, &answer.support, &answer.error);
    return answer;
}

bool kernel_at(const struct target *target, int32_t index, attn_variant *kernel) {
    *kernel = (attn_variant){.struct_size = sizeof *kernel};
    return attn_variant_describe(&target->target, index, kernel, NULL) == ATTN_OK;
}
