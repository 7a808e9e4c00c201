/* Code generated from abi/attn.h and the released headers by ./dev abi. DO NOT EDIT. */
#pragma once

/* Each struct with a struct_size, and the field that ended its first version. */
// clang-format off
#define EACH_FIRST_END(ROW) \
    ROW(attn_args, selected_pages) \
    ROW(attn_batch, prefixes) \
    ROW(attn_batch_advance_args, rejected) \
    ROW(attn_cache, k_max) \
    ROW(attn_cache_slots_args, slots) \
    ROW(attn_causal_conv_args, out) \
    ROW(attn_chain_verify_args, passed) \
    ROW(attn_compress_args, reserved) \
    ROW(attn_config, tail_dtype) \
    ROW(attn_ctx_options, arch_cap) \
    ROW(attn_device_info, name) \
    ROW(attn_gate_args, out) \
    ROW(attn_gather_args, out) \
    ROW(attn_index_args, max_kv_len) \
    ROW(attn_index_config, max_kv_len) \
    ROW(attn_kv_copy_args, targets) \
    ROW(attn_kv_write_args, k_tail) \
    ROW(attn_mask_pack_args, out_offsets) \
    ROW(attn_merge_args, lse) \
    ROW(attn_pages_select_args, pages) \
    ROW(attn_plan_slots_args, requests) \
    ROW(attn_recur_args, dt_max) \
    ROW(attn_recur_config, reserved) \
    ROW(attn_rms_norm_args, reserved) \
    ROW(attn_rope_args, high_turns) \
    ROW(attn_sample_args, probabilities) \
    ROW(attn_segment_matmul_args, reserved) \
    ROW(attn_state_batch, write_after) \
    ROW(attn_support, kernel) \
    ROW(attn_target, workers) \
    ROW(attn_tensor_desc, strides) \
    ROW(attn_top_k_args, values) \
    ROW(attn_variant, kernel)
// clang-format on
