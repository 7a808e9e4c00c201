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
from transformers.utils.import_utils import is_tracing

from ._eager_mask import EagerMask, Pattern, eager_mask
from ._transformers_batching import paged_forward
from ._transformers_ops import ranged_attention, selected_attention
from ._transformers_options import refuse_unknown
from ._transformers_selection import fold_mask
from .errors import InvalidArgumentError, UnsupportedError
from .torch import attention

__all__ = ["register"]


def register(name: str = "libattn") -> None:
    """Let models take `attn_implementation=name`.

    They give the results of `eager`, and keep packed sequences apart. An option that libattn does
    not know raises UnsupportedError, as do dropout, attention weights as outputs, and gradients.

    Continuous batching in transformers 5.27 takes only names of its own. There, the name
    "paged|eager" puts libattn in place of that implementation, for the whole process.
    """
    AttentionMaskInterface.register(name, _mask)
    if name == "paged|eager":
        AttentionInterface.register(name, _paged_or_plain_forward)
    else:
        AttentionInterface.register(name, _forward)
        AttentionInterface.register(f"paged|{name}", paged_forward)


def _has_own_attention(config_module: str) -> bool:
    """Transformers lets any model take any implementation, even one that would never call it."""
    modeling = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    is_model = ".modeling_" in getattr(modeling, "__name__", "")
    return is_model and not hasattr(modeling, "ALL_ATTENTION_FUNCTIONS")


# torch.compile's trace of sys.modules fails if it imports a module meanwhile.
torch.compiler.assume_constant_result(_has_own_attention)  # type: ignore[no-untyped-call]


def _mask(*, config: Any = None, **arguments: Any) -> Tensor | None:
    # Where the text config is another one, another module has the layers.
    if _has_own_attention(type(config).__module__) and config.get_text_config() is config:
        raise UnsupportedError(f"{config.model_type} models do not use the attention interface")
    return eager_mask(config=config, **arguments)


def _refuse_unmasked(queries: int, keys: int, causal: bool, window: int | None) -> None:
    """With no mask, eager shows every key, but other back ends would hide some."""
    if causal and queries > 1:
        raise UnsupportedError("is_causal: it needs a mask, which says where the queries lie")
    if window and keys > window:
        raise UnsupportedError("sliding_window: it needs a mask, which says where the queries lie")


def _read_mask(mask: Tensor | None, queries: int, keys: int) -> tuple[Pattern, Tensor | None]:
    """The pattern of visible keys, and what is added to their scores."""
    if isinstance(mask, EagerMask):
        pattern = mask.pattern()
        if pattern is not None and mask.shape[2] == queries and mask.shape[3] == keys:
            return pattern, None
        return Pattern(), mask.additive()
    if mask is not None and mask.dtype == torch.bool:
        return Pattern(mask), None
    return Pattern(), mask


def _sequence_ranges(
    module: torch.nn.Module, query: Tensor, keys: int, offsets: Tensor, key_offsets: Tensor | None
) -> Tensor:
    """The keys of each query's own sequence, from offsets into the batch's rows laid end to end."""
    batch, _, tokens, _ = query.shape
    chunk = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    if chunk and tokens > chunk:
        raise UnsupportedError("cu_seq_lens_q: the mask's chunks do not restart with each sequence")
    if keys != tokens:
        raise UnsupportedError(f"cu_seq_lens_q: there are {keys} keys for {tokens} packed queries")
    if not is_tracing(offsets):
        bounds = offsets.tolist()
        if offsets.dim() != 1 or bounds[:1] != [0] or bounds != sorted(bounds):
            raise InvalidArgumentError("cu_seq_lens_q: it is not a list that rises from 0")
        if bounds[-1] != batch * tokens:
            raise InvalidArgumentError(f"cu_seq_lens_q: it does not end at {batch * tokens} tokens")
        if key_offsets is not None and key_offsets.tolist() != bounds:
            raise UnsupportedError("cu_seq_lens_k: it differs from cu_seq_lens_q")
    places = torch.arange(batch * tokens, device=query.device).view(batch, 1, tokens)
    offsets = offsets.to(places)
    following = torch.bucketize(places, offsets, right=True).clamp(max=len(offsets) - 1)
    ranges = torch.stack((offsets[following - 1], offsets[following]), dim=-1)
    return (ranges - places[..., :1, None]).clamp(0, tokens).int()


def _one_mask(visible: Tensor | None, keys: int, *biases: Tensor | None) -> Tensor | None:
    """Bool if there is no bias, since a bias needs a slower kernel."""
    total = None
    for bias in biases:
        if bias is not None:
            total = bias[..., :keys] if total is None else total + bias[..., :keys]
    if visible is None or total is None:
        return total if visible is None else visible
    return torch.where(visible, total, -torch.inf)


def _fill_blind_rows(out: Tensor, lse: Tensor, value: Tensor) -> Tensor:
    """Eager gives the mean of all values to a query that sees no key, such as left padding.

    Convolutions and recurrent layers carry those rows into real tokens.
    """
    mean = value.mean(2).repeat_interleave(out.shape[2] // value.shape[1], dim=1)
    return torch.where(lse.isneginf()[..., None], mean[:, None].to(out.dtype), out)


def _add_sinks(out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """For sinks that broadcast to [batch, heads, queries, 1]: the kernels take one a head."""
    share = torch.sigmoid(lse.transpose(1, 2)[..., None] - sinks)
    return (out * share.transpose(1, 2)).to(out.dtype)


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
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    indices: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [batch, heads, tokens, dim] to [batch, tokens, heads, dim], and no weights.

    As in eager, the mask alone says which keys a query sees. A model with an indexer narrows those
    to its `indices`.
    """
    refuse_unknown(options)
    if s_aux is not None and sinks is not None:
        raise UnsupportedError("sinks: s_aux gives them too")
    if cu_seq_lens_q is None and cu_seq_lens_k is not None:
        raise InvalidArgumentError("cu_seq_lens_k: it needs cu_seq_lens_q")
    sinks = s_aux if sinks is None else sinks
    queries, keys = query.shape[2], key.shape[2]
    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        _refuse_unmasked(queries, keys, causal, sliding_window)

    if indices is not None and isinstance(attention_mask, EagerMask):
        attention_mask = attention_mask.additive()  # whose values the indexer has read anyway
    pattern, bias = _read_mask(attention_mask, queries, keys)
    keys -= pattern.spare
    if cu_seq_lens_q is not None:
        sequences = _sequence_ranges(module, query, keys, cu_seq_lens_q, cu_seq_lens_k)
        pattern = pattern.within(sequences, queries, keys)

    q, k, v = (each.transpose(1, 2) for each in (query, key[:, :, :keys], value[:, :, :keys]))
    by_head = sinks.float() if sinks is not None and sinks.dim() == 1 else None
    scores: dict[str, Any] = {"scale": scaling, "soft_cap": softcap or 0.0, "sinks": by_head}
    needs_mask = not (pattern.visible is None and bias is None and position_bias is None)
    if indices is not None:
        mask = _one_mask(pattern.bits(keys), keys, bias, position_bias)
        indices, mask = fold_mask(indices, mask, len(q), queries, keys)
        out, lse = selected_attention(q, k, v, indices=indices, mask=mask, **scores)
    elif pattern.ranges is not None and not needs_mask:
        out, lse = ranged_attention(q, k, v, ranges=pattern.ranges, **scores)
    else:
        mask = _one_mask(pattern.bits(keys), keys, bias, position_bias)
        out, lse = attention(
            q,
            k,
            v,
            causal=pattern.causal,
            window=pattern.window,
            mask=mask,
            return_lse=True,
            **scores,
        )
    if sinks is not None and sinks.dim() != 1:
        out = _add_sinks(out, lse, sinks)
    # A decode step sees its own key, and must not pay for a second pass over the cache.
    if sinks is None and (needs_mask or pattern.ranges is not None) and queries > 1:
        out = _fill_blind_rows(out, lse, value)
    return out, None


def _paged_or_plain_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, None]:
    """Before it batches, transformers 5.27 makes a plain call to learn the cache's shapes."""
    plain = isinstance(attention_mask, EagerMask) and "read_index" not in options
    forward = _forward if plain else paged_forward
    return forward(module, query, key, value, attention_mask, **options)
