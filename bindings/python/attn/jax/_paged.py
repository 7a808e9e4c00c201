"""One layer of a serving step, on a paged cache."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from ..constants import RUN_ZERO_PADDING
from . import _checks as checks
from ._call import Settings, attend, checked_settings
from ._checks import FLOATS, FP8, Array

_SMALLEST_SCALE = float(np.finfo(np.float32).tiny)


def _check_pools(q: Array, k_pool: Array, v_pool: Array) -> None:
    checks.expect("q", q, ["tokens", "heads", "dim"], FLOATS)
    checks.expect("k_pool", k_pool, ["pages", "page_size", "kv_heads", q.shape[2]], FLOATS + FP8)
    checks.expect("v_pool", v_pool, [*k_pool.shape[:3], "v_dim"], FLOATS + FP8)
    checks.heads(q=q, k_pool=k_pool, v_pool=v_pool)
    if not 0 < k_pool.shape[0] * k_pool.shape[1] < 2**31:
        raise ValueError(f"k_pool must have 1 to 2**31 - 1 slots, not shape {list(k_pool.shape)}")


def _step(
    q: Array,
    k: Array,
    v: Array,
    k_pool: Array,
    v_pool: Array,
    pages: Array,
    q_offsets: Array,
    kv_lens: Array,
    sinks: Array | None,
    alibi_slopes: Array | None,
    scale: Array | None,
    settings: Settings,
) -> tuple[Array, ...]:
    _check_pools(q, k_pool, v_pool)
    checks.expect("k", k, [q.shape[0], *k_pool.shape[2:]], FLOATS)
    checks.expect("v", v, [q.shape[0], *v_pool.shape[2:]], [k.dtype.name])
    checks.expect("pages", pages, ["requests", "most_pages"], ["int32"])
    requests = pages.shape[0]
    if not requests:
        raise ValueError("pages must have a row for at least one request")
    checks.expect("q_offsets", q_offsets, [requests + 1], ["int32"])
    checks.expect("kv_lens", kv_lens, [requests], ["int32"])
    results = attend(
        settings,
        q=q,
        k=k_pool,
        v=v_pool,
        new_k=k,
        new_v=v,
        pages=pages,
        q_offsets=q_offsets,
        kv_lens=kv_lens,
        sinks=sinks,
        alibi_slopes=alibi_slopes,
        q_scales=scale,
    )
    step = results["out"], results.get("k_after", k_pool), results.get("v_after", v_pool)
    return (*step, results["lse"]) if settings.return_lse else step


_jitted_step = jax.jit(_step, static_argnames="settings")


def paged_attention(
    q: Array,
    k: Array,
    v: Array,
    k_pool: Array,
    v_pool: Array,
    pages: Array,
    q_offsets: Array,
    kv_lens: Array,
    *,
    causal: bool = True,
    scale: float | Array | None = None,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Array | None = None,
    alibi_slopes: Array | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    max_q_len: int = 0,
    return_lse: bool = False,
) -> Any:
    """Store the new tokens' k and v in the pools, and attend from q to each request's keys.

    q, k and v are [tokens, heads, dim], and the pools [pages, page_size, kv_heads, dim]. Request r
    has the rows from q_offsets[r] to q_offsets[r + 1], and with them kv_lens[r] keys, in the pages
    that row r of `pages` lists. Those three are int32, and are read on the device, so one trace
    serves every batch that fits their shapes. Rows past the last request are not stored, and get 0.

    Returns the output and both pools, and with `return_lse` also float32 [tokens, heads]. The pools
    change in place if the caller's `jax.jit` donates them, and are copied otherwise.

    A pool holds values divided by `k_scale` or `v_scale`. `max_q_len`, if not 0, promises that no
    request has more queries, and 1 chooses the kernels for decode alone. The rest is as in
    `attn.attention`.
    """
    checks.arrays(q=q, k=k, v=v, k_pool=k_pool, v_pool=v_pool)
    checks.arrays(pages=pages, q_offsets=q_offsets, kv_lens=kv_lens)
    checks.optional_arrays(sinks=sinks, alibi_slopes=alibi_slopes)
    fixed_scale, traced_scale = checks.split_scale(scale)
    settings = checked_settings(fixed_scale, soft_cap, return_lse, causal, window)._replace(
        max_q_len=checks.count("max_q_len", max_q_len),
        k_scale=checks.number("k_scale", k_scale, least=_SMALLEST_SCALE),
        v_scale=checks.number("v_scale", v_scale, least=_SMALLEST_SCALE),
        run_flags=RUN_ZERO_PADDING,
    )
    batch = pages, q_offsets, kv_lens
    return _jitted_step(
        q, k, v, k_pool, v_pool, *batch, sinks, alibi_slopes, traced_scale, settings
    )
