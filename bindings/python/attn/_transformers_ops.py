"""The custom ops that attn.transformers needs beyond `attn.torch.attention`."""

# torch infers schemas from the annotations here, so they cannot be postponed.
import threading
from typing import Any, Dict, Optional

import torch
from torch import Tensor

from ._attention import _announced, most_tokens
from ._autocast import register_autocast
from ._autograd import register_refusal
from ._kept import capacity_for, kept_plan
from ._masks import mask_options
from .constants import Input, Layout
from .torch import (
    State,
    _cast_attention,
    _channels_last,
    _check_shapes,
    _context,
    _new_state,
    _refuse_gradients,
)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Optional[Tensor],
    scale: Optional[float],
    soft_cap: float,
    batch: Dict[str, Any],
    options: Any,
    **config: Any,
) -> State:
    """Schedule `batch` and run it. The keys are padded if they have a batch axis, else ragged."""
    _check_shapes(q, k, v)
    out, lse = _new_state(q, k, v)
    if not out.numel():
        return out, lse
    context = _context("q", q)
    stream = context._stream(None)
    q, k, v = map(_channels_last, (q.flatten(0, -3), k, v))
    starts = batch.get("kv_offsets")
    bounds = {} if starts is None else {"starts": starts, "ends": starts[1:]}
    options = {"scale": scale, "soft_cap": soft_cap, "sinks": sinks, **options}
    inputs = _announced(options) | (Input.KEY_RANGES if "key_ranges" in batch else 0)
    plan, cache = kept_plan(
        context,
        Layout.PADDED if k.dim() == 4 else Layout.RAGGED,
        threading.get_ident(),
        stream,
        q_heads=q.shape[1],
        kv_heads=k.shape[-2],
        qk_dim=q.shape[2],
        v_dim=v.shape[-1],
        q_dtype=q.dtype,
        k_dtype=k.dtype,
        v_dtype=v.dtype,
        max_requests=capacity_for(batch["requests"]),
        inputs=inputs,
        **config,
    )
    plan.schedule(**batch, stream=stream)
    plan.run(
        cache.fill(k=k, v=v, **bounds),
        q,
        out.flatten(0, -3),
        stream=stream,
        lse=lse.flatten(0, -2),
        zero_padding="q_offsets" in batch,
        **options,
    )
    if not q.is_cuda:
        plan.check()
    return out, lse


@torch.library.custom_op("libattn::ranged_attention", mutates_args=())
def _ranged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ranges: Tensor,
    sinks: Optional[Tensor],
    scale: Optional[float],
    soft_cap: float,
) -> State:
    requests, queries, heads, _ = q.shape
    ranges = ranges.expand(requests, 1, queries, 2).contiguous().view(-1, 2)
    batch = {"requests": requests, "q_len": queries, "kv_len": k.shape[1], "key_ranges": ranges}
    tokens = min(capacity_for(requests * queries), most_tokens(heads))  # a plan stores each range
    return _attend(
        q, k, v, sinks, scale, soft_cap, batch, {}, max_tokens=tokens, max_q_len=int(queries == 1)
    )


@torch.library.custom_op("libattn::ragged_attention", mutates_args=())
def _ragged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    window: int,
    sinks: Optional[Tensor],
    scale: Optional[float],
    soft_cap: float,
) -> State:
    batch = {"requests": len(q_offsets) - 1, "q_offsets": q_offsets, "kv_offsets": kv_offsets}
    tokens = most_tokens(q.shape[1])
    return _attend(
        q, k, v, sinks, scale, soft_cap, batch, {}, max_tokens=tokens, causal=True, window=window
    )


@torch.library.custom_op("libattn::selected_attention", mutates_args=())
def _selected(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    indices: Tensor,
    mask: Optional[Tensor],
    sinks: Optional[Tensor],
    scale: Optional[float],
    soft_cap: float,
) -> State:
    requests, queries, heads, _ = q.shape
    budget = capacity_for(indices.shape[2])  # lists grow with the keys, and each width is a plan
    lists = torch.nn.functional.pad(indices.int(), (0, budget - indices.shape[2]), value=-1)
    options = {"selected_pages": lists.reshape(-1, 1, budget).expand(-1, k.shape[2], -1)}
    if mask is not None:
        options.update(mask_options(_context("q", q), mask, q, k))
    batch = {"requests": requests, "q_len": queries, "kv_len": k.shape[1]}
    tokens = min(capacity_for(requests * queries), most_tokens(heads))
    config = {"max_tokens": tokens, "page_budget": budget, "selection_size": 1}
    return _attend(q, k, v, sinks, scale, soft_cap, batch, options, **config)


_OPS = {"ranged_attention": _ranged, "ragged_attention": _ragged, "selected_attention": _selected}
for _name, _op in _OPS.items():
    _op.register_fake(_new_state)
    register_refusal(_op)
    register_autocast(_name, _cast_attention)


def ranged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    ranges: Tensor,
    scale: Optional[float],
    soft_cap: float,
    sinks: Optional[Tensor],
) -> State:
    """On [batch, tokens, heads, dim], where each query sees its keys [first, end).

    `ranges` broadcasts to [batch, 1, queries, 2].
    """
    state: State = _ranged(q, k, v, ranges, sinks, scale, soft_cap)
    _refuse_gradients(state, (q, k, v, sinks, scale, soft_cap))
    return state


def ragged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_offsets: Tensor,
    kv_offsets: Tensor,
    window: int,
    scale: Optional[float],
    soft_cap: float,
    sinks: Optional[Tensor],
) -> State:
    """Causal, on [tokens, heads, dim] of requests laid end to end. Spare rows of q give zeros."""
    state: State = _ragged(q, k, v, q_offsets, kv_offsets, window, sinks, scale, soft_cap)
    _refuse_gradients(state, (q, k, v, sinks, scale, soft_cap))
    return state


def selected_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    indices: Tensor,
    mask: Optional[Tensor],
    scale: Optional[float],
    soft_cap: float,
    sinks: Optional[Tensor],
) -> State:
    """On [batch, tokens, heads, dim], where each query sees the keys that it lists.

    `indices` is [batch, queries, count], and -1 is padding. `mask` applies on top of it.
    """
    state: State = _selected(q, k, v, indices, mask, sinks, scale, soft_cap)
    _refuse_gradients(state, (q, k, v, mask, sinks, scale, soft_cap))
    return state
