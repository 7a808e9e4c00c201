/* The rates of a kernel on a device, and the costs that a plan derives from them. The schedule uses
 * those costs to divide a batch: see contract/balance.h. A wrong rate costs speed, never a result.
 */
#pragma once

#include "attn.h"
#include "contract/work.h"

/* A worker is a thread block, or a CPU thread. bench/refit.py fits all of these but the last. */
struct rates {
    float memory;          /* bytes a nanosecond that the whole device reads */
    float worker_memory;   /* the most of those that one worker's decode warps can take */
    float warp_memory;     /* and that one warp can take, where each may have an item of its own */
    float worker_flops;    /* FLOPs a nanosecond, of one worker on prefill tiles */
    float decode_item_ns;  /* starting and finishing a decode item */
    float prefill_item_ns; /* starting and finishing a prefill tile */
    float combine_ns;      /* what a run loses if every item has two splits to combine */
    int32_t cache_mib;     /* the part of the last-level cache that keys can count on */
};

/* For the variants whose row in kernels/variants.py names them. */
extern const struct rates rates_wgmma;
extern const struct rates rates_wgmma_codes;
extern const struct rates rates_wgmma_converting;
extern const struct rates rates_mla_wgmma;
extern const struct rates rates_mla_wgmma_codes;
extern const struct rates rates_mla_wgmma_grouped;
extern const struct rates rates_mla_general;
extern const struct rates rates_fallback;

struct variant;

/* Sets the costs and cache_keys of a shape whose queues are otherwise complete. */
void cost_model_apply(const attn_target *target, const attn_config *config,
                      const struct variant *variant, struct work_shape *shape);

/* Makes the cost of reading a key follow the device's `peak` bandwidth, unless that is 0. Partial
 * rows keep their cost, which is mostly latency. */
void cost_model_fit_memory(float peak, const attn_config *config, const struct variant *variant,
                           struct work_shape *shape);
