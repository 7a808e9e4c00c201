/* What attn-info asks the library. */
#pragma once

#include <stdbool.h>

#include "attn.h"

enum {
    MAX_TARGETS = 16,
    MAX_DEVICES = 65,
    MAX_PROBES = 128,
    NAME_BYTES = 16
};

struct target {
    char name[NAME_BYTES];
    attn_target target;
};

struct device {
    char id[NAME_BYTES]; /* such as "cuda:0" */
    attn_device_info info;
};

/* One config to query. */
struct probe {
    const char *feature; /* NULL in the grid of types and head dims */
    attn_config config;
};

struct answer {
    attn_status status;
    attn_support support;
    attn_error error;
};

struct survey {
    struct device devices[MAX_DEVICES];
    int device_count;   /* 0 if devices were not looked for */
    attn_error no_cuda; /* why there is no GPU; its status is ATTN_OK if there is one */
    struct target targets[MAX_TARGETS];
    int target_count;
    struct probe probes[MAX_PROBES];
    int probe_count;
};

void survey_find_devices(struct survey *survey);

/* Adds a target, unless it is there already. Exits if the library refuses it. */
void survey_add_target(struct survey *survey, attn_arch arch, int32_t workers);

void survey_add_probes(struct survey *survey);

struct answer ask(const struct target *target, const struct probe *probe);

/* Describes a target's kernel, or returns false past the last. */
bool kernel_at(const struct target *target, int32_t index, attn_variant *kernel);

/* "cpu", or such as "sm90". */
void name_arch(attn_arch arch, char name[NAME_BYTES]);

const char *tier_name(attn_tier tier);

/* "any" for the 0 of an attn_variant. */
const char *kernel_dtype_name(attn_dtype dtype);
