"""The calls of flash-attn 2. Queries are a request's last tokens, and one with no key gives 0."""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ..errors import UnsupportedError
from ._call import attention, heads_first, unpacked


def _refuse_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise UnsupportedError("dropout_p: libattn is for inference, so it must be 0")


def _their_lse(lse: Tensor) -> Tensor:
    """In version 2, the LSE of a query that sees no key is +inf."""
    return heads_first(lse.masked_fill(lse == -torch.inf, torch.inf))


def _results(out: Tensor, lse: Tensor, return_attn_probs: bool) -> Any:
    """flash-attn fills the third result only under dropout."""
    return (out, _their_lse(lse), out.new_empty(0)) if return_attn_probs else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, tokens, heads, dim]. k and v may have fewer heads than q.

    `window_size` counts the keys on each side of a query's own, and -1 is no limit. `alibi_slopes`
    is float32, [heads] or [batch, heads]. Returns the output, or with `return_attn_probs` that, the
    LSE [batch, heads, tokens] and an empty tensor.
    """
    _refuse_dropout(dropout_p)
    out, lse = attention(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
    )
    return _results(out, lse, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with kv [batch, tokens, 2, kv_heads, dim]."""
    k, v = unpacked("kv", kv, 2, 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv [batch, tokens, 3, heads, dim]."""
    q, k, v = unpacked("qkv", qkv, 3, 5)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_func(q, k, v, *options, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """`flash_attn_func` on requests that lie end to end, as [tokens, heads, dim].

    Each `cu_seqlens` is [batch + 1]. With `block_table`, k and v are pools of pages,
    [pages, page_size, kv_heads, dim]. The LSE is [heads, tokens].
    """
    _refuse_dropout(dropout_p)
    out, lse = attention(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        table=block_table,
    )
    return _results(out, lse, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with kv [tokens, 2, kv_heads, dim]."""
    k, v = unpacked("kv", kv, 2, 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options, return_attn_probs
    )


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with qkv [tokens, 3, heads, dim]."""
    q, k, v = unpacked("qkv", qkv, 3, 4)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options, return_attn_probs
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Store any new k and v after each request's `cache_seqlens` keys, and attend to them all.

    The caches are [rows, tokens, kv_heads, dim], or with `block_table` pools of pages of any size.
    `cache_seqlens` includes `cache_leftpad`, and is not updated.

    The rotary tables, [positions, rotary_dim / 2], turn q and the new k from position
    `cache_seqlens` on. With neither `causal` nor a window, all queries are at that first position.
    """
    out, lse = attention(
        q,
        k_cache,
        v_cache,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        table=block_table,
        is_cache=True,
        seqused_k=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        new_k=k,
        new_v=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=rotary_interleaved,
        num_splits=num_splits,
    )
    return (out, _their_lse(lse)) if return_softmax_lse else out
