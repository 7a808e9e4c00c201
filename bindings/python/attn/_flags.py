"""The keywords that set the flags of the library's structs."""

from __future__ import annotations

from . import constants as c

# By struct: the boolean keywords, and the flag that each sets.
SWITCHES: dict[str, dict[str, int]] = {
    "attn_args": {
        "lse_base2": c.RUN_LSE_BASE2,
        "zero_padding": c.RUN_ZERO_PADDING,
        "mask_one_row": c.RUN_MASK_ONE_ROW,
        "mask_one_column": c.RUN_MASK_ONE_COLUMN,
    },
    "attn_kv_copy_args": {"pages": c.KV_COPY_PAGES},
    "attn_merge_args": {"lse_base2": c.MERGE_LSE_BASE2},
    "attn_mask_pack_args": {"high_first": c.MASK_PACK_HIGH_FIRST},
    "attn_index_args": {"slots": c.INDEX_SLOTS, "same_batch": c.INDEX_SAME_BATCH},
    "attn_compress_args": {"overlap": c.COMPRESS_OVERLAP},
    "attn_rope_args": {
        "interleaved": c.ROPE_INTERLEAVED,
        "trailing": c.ROPE_TRAILING,
        "sections_interleaved": c.ROPE_SECTIONS_INTERLEAVED,
        "norm_q": c.ROPE_NORM_Q,
        "norm_k": c.ROPE_NORM_K,
        "norm_v": c.ROPE_NORM_V,
        "one_plus_weight": c.ROPE_ONE_PLUS_WEIGHT,
    },
    "attn_rms_norm_args": {
        "one_plus_weight": c.RMS_NORM_ONE_PLUS_WEIGHT,
        "f32_sum": c.RMS_NORM_F32_SUM,
        "gate_first": c.RMS_NORM_GATE_FIRST,
        "gate_sigmoid": c.RMS_NORM_GATE_SIGMOID,
    },
    "attn_state_batch": {"slot_0_is_padding": c.STATE_BATCH_SLOT_0_IS_PADDING},
    "attn_causal_conv_args": {"silu": c.CAUSAL_CONV_SILU},
    "attn_recur_args": {
        "norm_qk": c.RECUR_NORM_QK,
        "no_sigmoid": c.RECUR_NO_SIGMOID,
        "double_beta": c.RECUR_DOUBLE_BETA,
        "batch_invariant": c.RECUR_BATCH_INVARIANT,
    },
    "attn_segment_matmul_args": {"overwrite": c.SEGMENT_MATMUL_OVERWRITE},
    "attn_sample_args": {
        "given_probabilities": c.SAMPLE_PROBABILITIES,
        "joint": c.SAMPLE_JOINT,
        "literal_top_ps": c.SAMPLE_LITERAL_TOP_P,
    },
}

# By struct: the numbers for which 0 is a value, and the flag that stops C from reading it as the
# default.
LITERALS: dict[str, dict[str, int]] = {
    "attn_batch": {"requests": c.BATCH_LITERAL_REQUESTS},
    "attn_args": {"scale": c.RUN_LITERAL_SCALE, "out_scale": c.RUN_LITERAL_OUT_SCALE},
    "attn_batch_advance_args": {"q_len": c.BATCH_ADVANCE_LITERAL_Q_LEN},
    "attn_rope_args": {
        "width": c.ROPE_LITERAL_WIDTH,
        "low_turns": c.ROPE_LITERAL_LOW_TURNS,
        "epsilon": c.ROPE_LITERAL_EPSILON,
    },
    "attn_rms_norm_args": {"epsilon": c.RMS_NORM_LITERAL_EPSILON},
    "attn_segment_matmul_args": {"scale": c.SEGMENT_MATMUL_LITERAL_SCALE},
    "attn_recur_args": {"scale": c.RECUR_LITERAL_SCALE},
    "attn_sample_args": {"top_p": c.SAMPLE_LITERAL_TOP_P},
}
