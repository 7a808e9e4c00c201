"""Attention in one call, with plans made as they are needed."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

from ._arrays import Array, is_jax, is_torch, new_like, stream_source, view_of
from ._context import shared_context
from ._kept import capacity_for
from ._kept import kept_plan as kept_plan
from ._plan import RunOptions
from ._streams import StreamLike
from ._tensor import Tensor, named_view
from ._view import View
from .constants import MAX_TOKENS, DType, Input, Layout
from .errors import InvalidArgumentError

if TYPE_CHECKING:
    from typing_extensions import Unpack

_MAX_ROWS = 2**30


def most_tokens(q_heads: int) -> int:
    """The largest max_tokens for these heads, which costs no more memory than a small one."""
    return min(MAX_TOKENS, _MAX_ROWS // max(q_heads, 1))


def _announced(options: RunOptions) -> int:
    inputs, mask = 0, options.get("mask")
    if options.get("soft_cap"):
        inputs |= Input.SOFT_CAP
    if options.get("sinks") is not None:
        inputs |= Input.SINKS
    if options.get("alibi_slopes") is not None:
        inputs |= Input.ALIBI
    if mask is not None:
        inputs |= Input.MASK if named_view("mask", mask).dtype == DType.U8 else Input.BIAS
    return inputs


def attend(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    *,
    causal: bool,
    window: int,
    stream: StreamLike | None = None,
    pooled: bool = True,
    views: tuple[View, View, View] | None = None,
    **options: Unpack[RunOptions],
) -> None:
    """Schedule and run with a plan that is kept for the next such call.

    k and v hold one request, or with a fourth axis in front, several that have equal shares of q.
    `pooled` is as in `kept_plan`, and `views` are those of q, k and v, if the caller has them.
    """
    queries, keys, values = views or (named_view("q", q), named_view("k", k), named_view("v", v))
    tokens, heads, dim = queries.shape
    *batch, kv_len, kv_heads, _ = keys.shape
    requests = batch[0] if batch else 1
    capacity = capacity_for(requests)
    decode = tokens == requests
    context = shared_context(queries.device, queries.device_index)
    number = context._stream(stream)
    plan, cache = kept_plan(
        context,
        Layout.PADDED if batch else Layout.RAGGED,
        threading.get_ident(),
        int(number),
        pooled,
        q_heads=heads,
        kv_heads=kv_heads,
        qk_dim=dim,
        v_dim=values.shape[-1],
        q_dtype=queries.dtype,
        k_dtype=keys.dtype,
        v_dtype=values.dtype,
        max_requests=capacity,
        max_tokens=capacity if decode else most_tokens(heads),
        max_q_len=1 if decode else 0,
        causal=causal,
        window=window,
        inputs=_announced(options),
    )
    plan.schedule_evenly(requests, tokens // requests, kv_len, number)
    try:
        plan.run(cache.borrow(k, v), q, out, stream=number, **options)
    finally:
        cache.give_back()


def _sequence(name: str, array: Array) -> View:
    view = named_view(name, array)
    if len(view.shape) != 3 or 0 in view.shape[1:]:
        raise InvalidArgumentError(f"{name}: shape {view.shape} is not [tokens, heads, dim]")
    return view


def _writable(array: Array) -> Array:
    """JAX's arrays are immutable, but nobody has yet seen one that was just made."""
    return view_of(array)._replace(read_only=False) if is_jax(array) else array


def _is_traced(*arguments: object) -> bool:
    tracer = getattr(sys.modules.get("jax.core"), "Tracer", ())
    return any(isinstance(argument, tracer) for argument in arguments)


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

    k and v may have fewer heads than q. `scale` defaults to 1 / sqrt(dim). A `window` counts the
    query itself, and 0 is no limit. `sinks` are floats [heads], and `alibi_slopes` float32 [heads].

    Returns an array of q's library, device and type; with `return_lse`, a pair of that and the
    natural log-sum-exp, float32 [tokens, heads].

    It keeps plans and scratch for later calls, until `release_memory`. Under JAX's
    transformations it is `attn.jax.attention`.
    """

    def traced() -> Any:
        from . import jax

        for name, given in ("out", out), ("stream", stream):
            if given is not None:
                raise InvalidArgumentError(f"{name}: must be None while JAX traces the call")
        return jax.attention(
            q,
            k,
            v,
            causal=causal,
            scale=scale,
            window=window,
            soft_cap=soft_cap,
            sinks=sinks,
            alibi_slopes=alibi_slopes,
            return_lse=return_lse,
        )

    if "jax" in sys.modules and _is_traced(q, k, v, scale, sinks, alibi_slopes):
        return traced()
    queries, _, values = views = _sequence("q", q), _sequence("k", k), _sequence("v", v)
    current_stream = q._current_stream if type(q) is Tensor else stream_source(q, queries)
    if stream is None and current_stream:
        stream = current_stream()

    shape = (*queries.shape[:2], values.shape[2])
    if out is not None and _sequence("out", out).shape != shape:
        raise InvalidArgumentError(f"out: its shape is not {shape}")
    result = new_like(q, shape) if out is None else out
    if is_jax(result) and _is_traced(result):  # the inputs are constants of a traced function
        return traced()
    lse = new_like(q, shape[:2], float32=True) if return_lse else None
    attend(
        q,
        k,
        v,
        _writable(result) if out is None else out,
        causal=causal,
        window=window,
        stream=stream,
        views=views,
        pooled=out is None and is_torch(q),
        lse=_writable(lse),
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
    )
    if is_jax(q):  # JAX would not wait for this stream before it used the result
        shared_context(queries.device, queries.device_index).synchronize(stream)
    return (result, lse) if return_lse else result
