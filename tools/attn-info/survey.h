/* What attn-info asks the library. */
#pragma once

#include <stdbool.h>

#include "attn.h"

enum {
    MAX_TARGETS = 16,
    MAX_DEVICES = 65,
    MAX_PROBES = 128,
    HEAD_DIMS = 7,
    RECURRENT_PROBES = 8,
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

struct head_dim {
    int32_t qk;
    int32_t v;
};

extern const struct head_dim head_dims[HEAD_DIMS];

/* One config to query: a pair of types, or a feature. */
struct probe {
    const char *feature; /* NULL for a pair of types */
    attn_config config;  /* its dims are 0 unless they are the feature */
};

struct recurrent_probe {
    const char *layer;
    attn_recur_config config;
};

extern const struct recurrent_probe recurrent_probes[RECURRENT_PROBES];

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

/* Fills in a mainstream f16 layer wherever the probe leaves a zero, apart from the dims. */
struct probe complete_probe(struct probe probe);

/* A probe's config at a head dim, unless the probe has its own. */
attn_config probe_config(const struct probe *probe, struct head_dim dim);

struct answer ask(const struct target *target, const attn_config *config);

struct answer ask_recurrent(const struct target *target, attn_recur_config config);

/* Describes a target's kernel, or returns false past the last. */
bool kernel_at(const struct target *target, int32_t index, attn_variant *kernel);

/* "cpu", or such as "sm90". */
void name_arch(attn_arch arch, char name[NAME_BYTES]);

const char *tier_name(attn_tier tier);

/* "any" for the 0 of an attn_variant. */
const char *kernel_dtype_name(attn_dtype dtype);
