"""libattn as an attention implementation of Hugging Face transformers 5.

attn.transformers.register()
model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="libattn")
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from .errors import UnsupportedError
from .torch import attention

__all__ = ["register"]

# Keywords that models pass, which would change what attention returns.
_REFUSED = ("dropout", "output_attentions", "head_mask", "indices", "block_indices")


def register(name: str = "libattn") -> None:
    """Let models take `attn_implementation=name`.

    Padding, windows, soft caps, sinks and position biases are honoured. Dropout, attention weights
    as outputs, and gradients are refused.
    """
    AttentionInterface.register(name, _forward)
    AttentionMaskInterface.register(name, _mask)


def _mask(*, config: Any = None, **arguments: Any) -> Tensor | None:
    """Bool [batch, 1, queries, keys], or None where causality says it all."""
    # Transformers lets any model take any implementation, but one that has its own attention code
    # would misread this mask without a word.
    modeling = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if ".modeling_" in getattr(modeling, "__name__", "") and not hasattr(
        modeling, "ALL_ATTENTION_FUNCTIONS"
    ):
        raise UnsupportedError(f"{config.model_type} models do not use the attention interface")
    mask: Tensor | None = sdpa_mask(config=config, **arguments)
    return mask


def _refuse_options(options: dict[str, Any], *, masked: bool) -> None:
    for name in _REFUSED if masked else (*_REFUSED, "cu_seq_lens_q"):
        value = options.get(name)
        if isinstance(value, Tensor) or value:
            raise UnsupportedError(f"{name}: libattn does not support this option")


def _with_bias(mask: Tensor | None, bias: Tensor | None) -> Tensor | None:
    if mask is None or bias is None:
        return bias if mask is None else mask
    return torch.where(mask, bias, -torch.inf) if mask.dtype == torch.bool else mask + bias


def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, tokens, dim] to [batch, tokens, heads, dim], and no weights."""
    masked, queries = attention_mask is not None, query.shape[2]
    _refuse_options(options, masked=masked)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask holds all the geometry, since the keys of a static cache go on past the queries.
    causal = is_causal and not masked
    if causal and queries > 1:  # with no mask, these are the first tokens, and later keys are spare
        key, value = key[:, :, :queries], value[:, :, :queries]
        position_bias = None if position_bias is None else position_bias[..., :queries]
    if sliding_window and not (masked or causal) and key.shape[2] > sliding_window:
        raise UnsupportedError("sliding_window: without causality, it needs a mask")
    out = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        causal=causal,
        window=sliding_window if sliding_window and causal else 0,
        scale=scaling,
        soft_cap=softcap or 0.0,
        mask=_with_bias(attention_mask, position_bias),
        sinks=None if s_aux is None else s_aux.float(),
    )
    return out, None
