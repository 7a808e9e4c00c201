/* Which kernels a config gets on a target, and the shape and size of their work lists. */
#pragma once

#include "attn.h"
#include "contract/attention.h"
#include "core/cost_model.h"

/* A fatbin that the library embeds. */
struct image {
    const unsigned char *bytes;
};

/* An attention kernel's second parameter: see contract/launch.h. */
enum tensor_maps {
    MAPS_NONE,
    MAPS_PREFILL,
    MAPS_MLA
};

/* One attention kernel: a row of the table that kernels/variants.py generates. */
struct variant {
    const char *kernel;
    const struct image *image;
    attn_tier tier;
    attn_arch arch; /* that it is built for: see architecture.kernels */
    /* Among those GPUs, it is for the ones whose SMs have so much shared memory. 0 is any. */
    int32_t least_sm_kib;
    int32_t most_sm_kib;

    /* The configs that it takes. */
    attn_dtype q_dtype;   /* 0 if it takes any */
    attn_dtype kv_dtype;  /* 0 if it takes any */
    attn_dtype out_dtype; /* besides f32, and fp8 if it has that feature */
    int32_t qk_dim;       /* the largest that it takes */
    int32_t v_dim;
    int32_t least_dim; /* qk_dim or v_dim must reach this, or padding would take most of its time */
    int32_t max_rows;  /* packed rows of a request; 0 is any */
    feature_set features;
    feature_set needs;   /* that a config must have, since the kernel is no use without them */
    bool is_for_windows; /* that just fill a few of its blocks of keys */

    attn_dtype mma_type; /* the operands of its decode loop */

    /* Its launch, and that of the combine kernel after it. */
    int32_t threads;
    int32_t shared_bytes;
    int32_t blocks_per_sm; /* at most: an SM's shared memory may hold fewer */
    enum tensor_maps tensor_maps;
    const struct variant *decoder; /* that takes the decode queue first, if this kernel cannot */
    int32_t combine_blocks;        /* for each SM */
    bool may_end_run;              /* in place of that kernel: see kernels/common/run_end.cuh */

    /* Its items: see queue_shape. */
    int32_t decode_rows;
    int32_t decode_request_rows; /* see work_shape */
    int32_t decode_keys;
    int32_t decode_warps;
    int32_t tile_rows;
    int32_t tile_keys;
    int32_t most_idle_rows; /* that a tile gives up so as to hold whole tokens, which TMA needs */
    bool has_brief_loop;    /* see work_header.is_brief */
    bool reads_mask_spans;  /* see kernels/common/mask_spans.cuh */
    int32_t combine_loads;

    /* What the cost model knows of it. */
    const struct rates *rates; /* NULL for those of the target's architecture */
    int32_t short_batch_kib;   /* a worker's share of work_shape.short_batch_keys */
    int32_t padded_channels;   /* that QK and PV together are charged for; 0 for the config's */
    float slowdown;            /* of a tile, over that of the fastest 16-bit kernel of its dims */
    bool reads_v_in_k;         /* one load brings both, if V is K's first channels */
};

/* For each architecture fastest first, with its fallback last. A row with no kernel ends it. */
extern const struct variant variant_table[];

/* Byte offsets of the parts of a plan's state. */
struct state_layout {
    size_t entries[QUEUE_KINDS];
    size_t requests;
    size_t merges;
    size_t tallies;
    size_t tokens;
    size_t mask_spans;
    size_t first_items;
    size_t prefixes;
    size_t slots; /* of args.new_k */
    size_t expansion;
    size_t arrivals;
    size_t end;
    size_t round_merges; /* not an offset: the merges that each round has room for */
};

/* See core/expansion.h. It is all zero in a plan that never expands its cache. */
struct expansion {
    const struct variant *reader; /* of the 16-bit copy */
    struct work_shape shape;      /* of that kernel */
    size_t scratch_offset;        /* of the copy */
    int32_t slots;                /* the keys that the copy has room for */
};

struct choice {
    const struct variant *first;    /* the fastest that takes the config */
    const struct variant *fallback; /* for tensors too unaligned for `first`; may be `first` */
    /* The fastest decode-only kernel that can take the decode queue of `first`, or NULL. */
    const struct variant *decoder;
    struct work_shape shape;
    struct expansion expansion;
    struct state_layout state;
    uint64_t state_bytes;
    uint64_t scratch_bytes;
};

/* The variants that a target can run, fastest first, then NULL. */
const struct variant *variant_at(attn_arch arch, int32_t index);

/* Refuses a target that has none. The operators are not built for it either. */
attn_status check_target_is_built(const attn_target *target, attn_error *error);

/* The thread blocks that a variant is launched with, all of which fit the target at once. On the
 * CPU, its threads. */
int32_t variant_workers(const struct variant *variant, const attn_target *target);

/* The target and the config are valid, with their defaults resolved. */
attn_status choice_make(const attn_target *target, const attn_config *config, struct choice *choice,
                        attn_error *error);

/* Gives the schedule the device's own bandwidth: see attn_ctx.peak_memory. Kernels and sizes stay
 * as they are, since attn_query knows no device. */
void choice_fit_memory(float peak, const attn_config *config, struct choice *choice);

/* The first choice if a run's tensors are aligned for it, and otherwise the fallback. Tensors with
 * too few rows for any prefill get a decode-only kernel. It sets params->cache.by_words. */
const struct variant *choice_for_run(const struct choice *choice, struct run_params *params);

/* The kernel that takes the decode queue before choice->first, if that one leaves it. */
const struct variant *choice_decoder_for_run(const struct choice *choice,
                                             const struct run_params *params);
