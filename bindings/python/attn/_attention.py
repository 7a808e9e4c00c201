"""Attention over one sequence, in one call."""

from __future__ import annotations

import functools
import threading
from typing import Any

from ._arrays import Array, is_jax, new_like, view_of
from ._cache import Cache
from ._context import Context, shared_context
from ._plan import Plan
from ._streams import StreamLike
from ._support import Config
from ._tensor import Tensor, as_tensor
from .constants import MAX_TOKENS, Input, Layout
from .errors import InvalidArgumentError

_MAX_ROWS = 2**30


def most_tokens(q_heads: int, kv_heads: int) -> int:
    """The largest max_tokens for these heads, which costs no more memory than a small one."""
    return min(MAX_TOKENS, _MAX_ROWS * max(kv_heads, 1) // max(q_heads, 1))


@functools.lru_cache(maxsize=16)
def _plan_for(context: Context, config: Config, _thread: int, _stream: int) -> Plan:
    return Plan(context, config)


def _sequence(name: str, array: Array) -> Tensor:
    tensor = as_tensor(array, Tensor(name=name))
    shape = tensor.describe().shape
    if len(shape) != 3 or 0 in shape[1:]:
        raise InvalidArgumentError(f"{name}: shape {shape} is not [tokens, heads, dim]")
    return tensor


def _writable(array: Array) -> Array:
    """JAX's arrays are immutable, but nobody has yet seen one that was just made."""
    return view_of(array)._replace(read_only=False) if is_jax(array) else array


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Array | None = None,
    alibi_slopes: Array | None = None,
    out: Array | None = None,
    return_lse: bool = False,
    stream: StreamLike | None = None,
) -> Any:
    """Attend from q to k and v, each [tokens, heads, dim]. The queries are the last tokens.

    Returns an array of q's library, device and type; with `return_lse`, a pair of that and the
    natural log-sum-exp, float32 [tokens, heads].
    """
    if scale == 0:
        raise InvalidArgumentError("scale: it must not be 0; None is 1 / sqrt(dim)")
    tensors = _sequence("q", q), _sequence("k", k), _sequence("v", v)
    queries, keys, values = (tensor.describe() for tensor in tensors)
    tokens, heads, dim = queries.shape
    config = Config(
        q_heads=heads,
        kv_heads=keys.shape[1],
        qk_dim=dim,
        v_dim=values.shape[2],
        q_dtype=queries.dtype,
        k_dtype=keys.dtype,
        v_dtype=values.dtype,
        max_requests=1,
        max_tokens=1 if tokens == 1 else most_tokens(heads, keys.shape[1]),
        causal=causal,
        window=window,
        inputs=(Input.SOFT_CAP if soft_cap else 0)
        | (0 if sinks is None else Input.SINKS)
        | (0 if alibi_slopes is None else Input.ALIBI),
    )
    context = shared_context(queries.device, queries.device_index)
    number = context._stream(stream, tensors)
    plan = _plan_for(context, config, threading.get_ident(), number)

    shape = (tokens, heads, config.v_dim)
    if out is not None and _sequence("out", out).describe().shape != shape:
        raise InvalidArgumentError(f"out: its shape is not {shape}")
    result = new_like(q, shape) if out is None else out
    lse = new_like(q, (tokens, heads), float32=True) if return_lse else None
    plan.schedule(requests=1, q_len=tokens, kv_len=keys.shape[0], stream=number)
    plan.run(
        Cache(tensors[1], tensors[2], layout=Layout.RAGGED),
        tensors[0],
        _writable(result) if out is None else out,
        lse=_writable(lse),
        scale=scale or 0.0,
        soft_cap=soft_cap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        stream=number,
    )
    if is_jax(q):  # JAX would not wait for this stream before it used the result
        context.synchronize(number)
    plan.check()
    return (result, lse) if return_lse else result
