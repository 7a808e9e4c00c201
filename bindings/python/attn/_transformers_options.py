"""The keywords that transformers' models may pass to attention, beyond those that it uses."""

from __future__ import annotations

from typing import Any

from .errors import UnsupportedError

# Models hand attention every keyword that they were given. These cannot change its result.
_HARMLESS = frozenset(
    name
    for names in (
        # What the model returns or keeps.
        "labels shift_labels num_items_in_batch logits_to_keep use_cache return_dict",
        "output_hidden_states output_router_logits output_attention_mask return_shared_kv_states",
        # Already in the embeddings, the rotated queries and keys, or the mask.
        "input_ids inputs_embeds position_ids position_embeddings cache_position token_type_ids",
        "mm_token_type_ids block_sequence_ids special_tokens_mask",
        # For the layers that embed or merge images, video and audio.
        "image_sizes grid_thw image_grid_thw video_grid_thw second_per_grid_ts merge_sizes",
        "spatial_shapes target_sizes pixel_position_ids interpolate_pos_encoding",
        "input_features_mask",
        # For other layers, or hints for other kernels.
        "seq_idx max_length_q max_length_k max_seqlen deterministic",
    )
    for name in names.split()
)
# These are harmless when they are 0 or False.
_SWITCHES = frozenset(("dropout", "output_attentions"))


def refuse_unknown(options: dict[str, Any]) -> None:
    for name, value in options.items():
        off = name in _SWITCHES and not value
        if not (value is None or off or name in _HARMLESS):
            raise UnsupportedError(f"{name}: libattn does not support this option")
