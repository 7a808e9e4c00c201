"""Attention without a cache, in the forms of jax.nn and of attn.attention."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp

from ..constants import MAX_KV_LEN, RUN_MASK_ONE_ROW
from . import _checks as checks
from ._call import Settings, attend, checked_settings
from ._checks import FLOATS, FP8, Array
from ._visibility import broadcastable, key_ranges, mask_cells


def _check_batch(query: Array, key: Array, value: Array, **lengths: Array | None) -> None:
    if query.ndim not in (3, 4):
        raise ValueError(
            "query must have shape [batch, queries, heads, dim], or that without the batch, "
            f"not {list(query.shape)}"
        )
    *batch, _, _, dim = query.shape
    checks.expect("query", query, query.shape, FLOATS)
    checks.expect("key", key, [*batch, "keys", "kv_heads", dim], [query.dtype.name])
    checks.expect("value", value, [*key.shape[:-1], "v_dim"], [query.dtype.name])
    checks.heads(query=query, key=key, value=value)
    for name, array in lengths.items():
        if array is not None:
            checks.expect(name, array, batch or [1], ["int32"])


def _batched(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None,
    mask: Array | None,
    query_seq_lengths: Array | None,
    key_value_seq_lengths: Array | None,
    sinks: Array | None,
    scale: Array | None,
    settings: Settings,
) -> Any:
    q_lens, kv_lens = query_seq_lengths, key_value_seq_lengths
    _check_batch(query, key, value, query_seq_lengths=q_lens, key_value_seq_lengths=kv_lens)
    if query.ndim == 3:
        key, value = key[None], value[None]
    batch, keys = key.shape[:2]
    queries, heads, dim = query.shape[-3:]
    if mask is not None:
        checks.expect("mask", mask, mask.shape, ["bool"])
        mask = broadcastable("mask", mask, (batch, heads, queries, keys))
    if bias is not None:
        if jnp.iscomplexobj(bias):
            raise ValueError(f"bias must be real, not {bias.dtype.name}")
        bias = broadcastable("bias", bias, (batch, heads, queries, keys))

    operands = {}
    masked = (bias is not None or mask is not None) and batch * queries * keys > 0
    if masked:
        operands["mask"], operands["mask_offsets"], one_row = mask_cells(
            bias, mask, keys, query.dtype
        )
        settings = settings._replace(run_flags=RUN_MASK_ONE_ROW if one_row else 0)
    elif kv_lens is not None:  # a mask's rows have the padded length, so its requests keep that
        operands["kv_lens"] = jnp.clip(kv_lens, 0, keys)

    # JAX aligns the first query with the first key, and libattn the last with the last.
    positional = settings.causal or settings.window or settings.window_right
    misaligned = positional and (queries != keys or kv_lens is not None)
    if misaligned or q_lens is not None or (masked and kv_lens is not None):
        operands["key_ranges"] = key_ranges(settings, (batch, queries, keys), q_lens, kv_lens)
        settings = settings._replace(causal=False, window=0, window_right=0)

    q = query.reshape(batch * queries, heads, dim)
    results = attend(settings, q=q, k=key, v=value, sinks=sinks, q_scales=scale, **operands)
    out = results["out"].reshape(*query.shape[:-1], value.shape[-1])
    return (out, results["lse"].reshape(query.shape[:-1])) if settings.return_lse else out


def _single(
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    alibi_slopes: Array | None,
    scale: Array | None,
    settings: Settings,
) -> Any:
    checks.expect("q", q, ["tokens", "heads", "dim"], FLOATS)
    checks.expect("k", k, ["keys", "kv_heads", q.shape[2]], (*FLOATS, *FP8, "int8"))
    checks.expect("v", v, [*k.shape[:2], "v_dim"], (*FLOATS, *FP8, "int8"))
    checks.heads(q=q, k=k, v=v)
    results = attend(
        settings, q=q, k=k[None], v=v[None], sinks=sinks, alibi_slopes=alibi_slopes, q_scales=scale
    )
    return (results["out"], results["lse"]) if settings.return_lse else results["out"]


# Their parameters have the callers' names, which JAX's errors about devices then use.
_jitted_batched = jax.jit(_batched, static_argnames="settings")
_jitted_single = jax.jit(_single, static_argnames="settings")


def _window(size: Any) -> tuple[int, int]:
    """libattn's two windows, which count the query itself, and in which 0 is no limit."""
    if size is None:
        return 0, 0
    sides = size if isinstance(size, (tuple, list)) else (size, size)
    if len(sides) != 2:
        raise ValueError(f"local_window_size must be one integer or two, not {size}")
    left, right = (min(checks.count("local_window_size", x) + 1, MAX_KV_LEN) for x in sides)
    return left, right


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    scale: float | Array | None = None,
    is_causal: bool = False,
    query_seq_lengths: Array | None = None,
    key_value_seq_lengths: Array | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    soft_cap: float = 0.0,
    sinks: Array | None = None,
) -> Any:
    """`jax.nn.dot_product_attention`, on arrays [batch, tokens, heads, dim] or without a batch.

    Query i is at position i, for `is_causal` and the window. Unlike JAX's function, this gives 0 to
    a query that sees no key, returns the residual in float32, and lets values have another dim.

    A `soft_cap` above 0 turns each score s into soft_cap * tanh(s / soft_cap), before the bias.
    `sinks` are floats [heads], whose exponentials join each softmax's denominator.
    """
    checks.arrays(query=query, key=key, value=value)
    checks.optional_arrays(bias=bias, mask=mask, sinks=sinks)
    q_lens, kv_lens = (
        jnp.asarray(x) if isinstance(x, (list, tuple)) else x
        for x in (query_seq_lengths, key_value_seq_lengths)
    )
    checks.optional_arrays(query_seq_lengths=q_lens, key_value_seq_lengths=kv_lens)
    fixed_scale, traced_scale = checks.split_scale(scale)
    left, right = _window(local_window_size)
    causal = checks.flag("is_causal", is_causal)
    settings = Settings(
        fixed_scale,
        checks.number("soft_cap", soft_cap, least=0),
        checks.flag("return_residual", return_residual),
        causal=causal,
        window=left,
        window_right=0 if causal else right,
    )
    return _jitted_batched(
        query, key, value, bias, mask, q_lens, kv_lens, sinks, traced_scale, settings
    )


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    scale: float | Array | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Array | None = None,
    alibi_slopes: Array | None = None,
    return_lse: bool = False,
) -> Any:
    """`attn.attention`, on arrays [tokens, heads, dim]. The queries are the last tokens."""
    checks.arrays(q=q, k=k, v=v)
    checks.optional_arrays(sinks=sinks, alibi_slopes=alibi_slopes)
    fixed_scale, traced_scale = checks.split_scale(scale)
    settings = checked_settings(fixed_scale, soft_cap, return_lse, causal, window)
    return _jitted_single(q, k, v, sinks, alibi_slopes, traced_scale, settings)
