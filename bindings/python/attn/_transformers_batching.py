"""Attention for a step of transformers' continuous batching, whose requests share one row.

Under a name of its own, as `paged|libattn`, it gets offsets and no mask. In place of `paged|eager`
it gets a mask too. In 5.17 it must update the cache, which in 5.27 the model has done.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from transformers.utils.import_utils import is_tracing

from ._key_ranges import find_ranges
from ._transformers_ops import ragged_attention, ranged_attention
from ._transformers_options import refuse_unknown
from .errors import UnsupportedError
from .torch import attention

# transformers batches these, but their results are wrong with any attention.
_UNBATCHABLE = frozenset(
    (
        "diffllama",  # attends twice with one layer's cache
        "hrm_text",  # likewise
        "moshi",  # sees keys beyond the window that the cache keeps
        "recurrent_gemma",  # has recurrent layers
    )
)

# The version and ranges of each live mask, so that only the first layer of a step reads it.
_read_masks: Any = WeakIdKeyDictionary()


def _ranges_of(mask: Tensor) -> Tensor | None:
    """The ranges of an additive mask, if all it does is to hide the keys outside them."""
    if is_tracing(mask):
        return None
    version = None if mask.is_inference() else mask._version
    known: tuple[int | None, Tensor | None] = _read_masks.get(mask, (None, None))
    if version is None or version != known[0]:
        visible = mask == 0
        only_hides = mask.shape[1] == 1 and (visible | (mask <= torch.finfo(mask.dtype).min)).all()
        known = _read_masks[mask] = version, find_ranges(visible) if only_hides else None
    return known[1]


def _refuse_other_geometry(
    module: torch.nn.Module, causal: bool | None, window: int | None, cache_window: int
) -> None:
    """Offsets stand for a causal mask with the cache's window, and for no other."""
    config = getattr(module, "config", None)
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if not (causal and getattr(config, "is_causal", True)):
        raise UnsupportedError("is_causal: continuous batching needs causal layers")
    if getattr(config, "attention_chunk_size", None):
        raise UnsupportedError("attention_chunk_size: continuous batching has no chunks")
    if window and window != cache_window:
        raise UnsupportedError(f"sliding_window: the paged cache does not keep {window} keys")


def paged_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    cache: Any = None,
    read_index: list[Tensor] | None = None,
    write_index: list[Tensor] | None = None,
    cu_seq_lens_q: Any = None,
    cu_seq_lens_k: Any = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, dim] to [1, tokens, heads, dim], and no weights."""
    if read_index is None or (cache is None and attention_mask is None):
        raise UnsupportedError(
            "attn_implementation: a name with 'paged|' serves only continuous batching, "
            "in models that pass its keywords on to attention"
        )
    config: Any = getattr(module, "config", None)
    model_type = getattr(config, "model_type", None)
    if model_type in _UNBATCHABLE:
        raise UnsupportedError(f"{model_type} models have state that the paged cache does not keep")
    for hint in ("max_seqlen_q", "max_seqlen_k", "logits_indices", "logits_processor_args"):
        options.pop(hint, None)
    refuse_unknown(options)

    window = 0
    if cache is None:
        k, v = key[0].transpose(0, 1), value[0].transpose(0, 1)
    else:
        k, v = cache.update(key, value, module.layer_idx, read_index, write_index)
        window = cache.sliding_windows[module.layer_idx]
        window = 0 if window == 1 else window  # the cache's way to say that there is none
        kind = "sliding_attention" if window else "full_attention"
        attention_mask, cu_seq_lens_k = (
            each[kind] if isinstance(each, dict) else each
            for each in (attention_mask, cu_seq_lens_k)
        )
        if attention_mask is not None and config._attn_implementation != "paged|eager":
            raise UnsupportedError("attention_mask: the model's own does not cover the paged cache")

    q = query.transpose(1, 2)
    sinks = None if s_aux is None else s_aux.float()
    scores: dict[str, Any] = {"scale": scaling, "soft_cap": softcap or 0.0, "sinks": sinks}
    if attention_mask is None:
        _refuse_other_geometry(module, is_causal, sliding_window, window)
        out, _ = ragged_attention(
            q[0], k, v, q_offsets=cu_seq_lens_q, kv_offsets=cu_seq_lens_k, window=window, **scores
        )
        return out[None], None
    whole = attention_mask.shape[2:] == (q.shape[1], len(k))
    ranges = _ranges_of(attention_mask) if whole else None
    if ranges is None:
        return attention(q, k[None], v[None], mask=attention_mask, **scores), None
    return ranged_attention(q, k[None], v[None], ranges=ranges, **scores)[0], None
