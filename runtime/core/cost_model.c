#include "core/cost_model.h"

#include <stdlib.h>

#include "contract/formats/table.h"
#include "core/architecture.h"
#include "core/choice.h"
#include "core/config.h"

/* Every figure below was set by hand. `./dev bench refit` measures a row. The rates of the mma.sync
 * kernels and of the CPU are in architecture.c. */

/* The tuned sm90 kernels for a 16-bit cache. Checked against timings on an H100 SXM. */
const struct rates rates_wgmma = {3150, 70, 14, 5700, 4500, 1000, 1000, 16};

/* Those for a cache of 8 or 4 bits. Estimates, except that worker_memory was tuned on mixed
 * batches: at 45, prefill took nearly every SM and the decodes ran after it. */
const struct rates rates_wgmma_codes = {3150, 32, 8, 4700, 4500, 1000, 1000, 16};

/* The kernels for any format: the first row, with slower tiles. Estimates. */
const struct rates rates_wgmma_converting = {3150, 70, 14, 3800, 4500, 2000, 1000, 16};

/* The MLA kernel on wgmma. memory and worker_flops are the first row's; the rest are estimates. */
const struct rates rates_mla_wgmma = {3150, 45, 45, 5700, 2000, 2000, 2000, 16};

/* The same on an 8-bit cache. Estimates. */
const struct rates rates_mla_wgmma_codes = {3150, 30, 30, 6500, 2000, 2000, 2000, 16};

/* The same on a grouped cache, whose dequantising sets a worker's pace. Estimates. */
const struct rates rates_mla_wgmma_grouped = {3150, 15, 15, 3700, 2000, 2000, 2000, 16};

/* The MLA kernel for any format, on sm90. Checked against timings on an H100 SXM. */
const struct rates rates_mla_general = {3150, 5, 5, 500, 3000, 3000, 1000, 16};

/* The fp32 kernel. One estimate serves every GPU. */
const struct rates rates_fallback = {3000, 14, 14, 110, 5000, 8000, 2000, 16};

/* How often a split's fp32 row crosses memory. It is written and read back; the rest is a margin
 * that was chosen by hand. A tile's rows are stored in shorter pieces. */
static const float partial_row_passes = 2.5F;
static const float partial_tile_factor = 1.2F;

/* The part of its peak bandwidth that a GPU reaches in decode, as timed on an H100 and an H200. */
static const float reached_share = 0.94F;

/* The bytes that one key of one KV head brings from memory. Only a run shows whether V lies within
 * K, so this assumes it wherever the config looks like MLA's. */
static int32_t key_bytes_of(const attn_config *config, const struct variant *variant) {
    const bool v_in_k = variant->reads_v_in_k && config->v_dim < config->qk_dim;
    return row_bytes_of(config->k_dtype, config->qk_dim) +
           (v_in_k ? 0 : row_bytes_of(config->v_dtype, config->v_dim));
}

/* Of both products, for one key and a whole tile: idle rows and padded channels take time too. */
static int32_t key_flops_of(const attn_config *config, const struct variant *variant) {
    const int32_t channels =
        variant->padded_channels ? variant->padded_channels : config->qk_dim + config->v_dim;
    return 2 * variant->tile_rows * channels;
}

/* See queue_of. A batch-invariant plan may not choose a queue by the batch, and the decode loop is
 * slow where every block needs the score policy's masked path. Tests, whose batches are mostly
 * short, set the variable to reach the prefill loop. */
static bool may_decode_short_batches(const attn_config *config) {
    const uint32_t masks =
        config->flags & ATTN_PLAN_MASK_TAIL ? 0 : ATTN_INPUT_MASK | ATTN_INPUT_BIAS;
    return !(config->flags & ATTN_PLAN_BATCH_INVARIANT) &&
           !(config->inputs & (masks | ATTN_INPUT_ALIBI)) && !getenv("ATTN_NO_SHORT_BATCHES");
}

/* A batch-invariant plan's bits must not depend on the loop, and the brief loop has no code for f32
 * output. Its blocks are short, which slows dequantising most. */
static float brief_slowdown_of(const attn_config *config, const struct variant *variant) {
    if (!variant->has_brief_loop || config->flags & ATTN_PLAN_BATCH_INVARIANT ||
        config->out_dtype != variant->out_dtype)
        return 0.0F;
    return format_is_quantised(variant->kv_dtype) ? 1.45F : 1.3F;
}

void cost_model_apply(const attn_target *target, const attn_config *config,
                      const struct variant *variant, struct work_shape *shape) {
    const struct rates *rates =
        variant->rates ? variant->rates : &architecture_of(target->arch)->rates;
    const int32_t key_bytes = key_bytes_of(config, variant);
    shape->memory_key_ns = (float)key_bytes / rates->memory;
    shape->combine_ns = rates->combine_ns;
    shape->cache_keys = (rates->cache_mib << 20) / key_bytes;

    struct queue_shape *decode = &shape->queues[QUEUE_DECODE];
    decode->worker_key_ns = (float)key_bytes / rates->worker_memory;
    decode->warp_key_ns =
        decode->warps == 1 ? decode->worker_key_ns : (float)key_bytes / rates->warp_memory;
    decode->item_ns = rates->decode_item_ns;
    decode->partial_ns = partial_row_passes * sizeof(float) * (float)config->v_dim / rates->memory;

    struct queue_shape *prefill = &shape->queues[QUEUE_PREFILL];
    if (prefill->rows == 0)
        return;
    prefill->worker_key_ns = (float)key_flops_of(config, variant) / rates->worker_flops;
    prefill->warp_key_ns = prefill->worker_key_ns;
    prefill->item_ns = rates->prefill_item_ns;
    prefill->partial_ns = partial_tile_factor * decode->partial_ns;
    shape->brief_slowdown = brief_slowdown_of(config, variant);
    if (may_decode_short_batches(config))
        shape->short_batch_keys =
            1024.0F * (float)(variant->short_batch_kib * shape->workers) / (float)key_bytes;
}

void cost_model_fit_memory(float peak, const attn_config *config, const struct variant *variant,
                           struct work_shape *shape) {
    if (peak > 0.0F)
        shape->memory_key_ns = (float)key_bytes_of(config, variant) / (reached_share * peak);
}
