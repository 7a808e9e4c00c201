"""The calls of FlashAttention-3: `import attn.flash_attn.v3 as flash_attn_interface`.

They follow those of version 2, except that the LSE of a query that sees no key is -inf.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from ..errors import InvalidArgumentError
from ..torch import merge
from ._call import attention, heads_first, unpacked

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, tokens, heads, dim]. fp8 queries give a bfloat16 output.

    Each descale is float32 [batch, kv_heads]. `qv` adds its product with v to the scores, as in
    latent attention. A query sees only the keys in its own chunk of `attention_chunk` tokens.
    Returns the output, or with `return_attn_probs` that and the LSE [batch, heads, tokens].
    """
    out, lse = attention(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        attention_chunk=attention_chunk,
        descales=(q_descale, k_descale, v_descale),
        qv=qv,
        num_splits=num_splits,
    )
    return (out, heads_first(lse)) if return_attn_probs else out


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with qkv [batch, tokens, 3, heads, dim].

    With `num_heads_q`, it may instead be [batch, tokens, num_heads_q + 2 * kv_heads, dim].
    """
    if qkv.dim() == 4 and num_heads_q is not None:
        kv_heads, odd = divmod(qkv.shape[2] - num_heads_q, 2)
        if odd or kv_heads < 1 or num_heads_q < 1:
            raise InvalidArgumentError("num_heads_q: the other heads of qkv do not make k and v")
        q, k, v = torch.split(qkv, [num_heads_q, kv_heads, kv_heads], 2)
    else:
        q, k, v = unpacked("qkv", qkv, 3, 5)
        if num_heads_q not in (None, q.shape[2]):
            raise InvalidArgumentError(f"num_heads_q: qkv has {q.shape[2]} heads")
    out, lse = attention(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        attention_chunk=attention_chunk,
        descales=(q_descale, k_descale, v_descale),
        num_splits=1,
    )
    return (out, heads_first(lse)) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on requests that lie end to end, as [tokens, heads, dim].

    `seqused_q` and `seqused_k`, each [batch], count the leading rows that each request uses. Other
    rows of the output are 0. If a `cu_seqlens` is None, its tensors have a batch axis.
    """
    out, lse = attention(
        q,
        k,
        v,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        attention_chunk=attention_chunk,
        descales=(q_descale, k_descale, v_descale),
        qv=qv,
        num_splits=num_splits,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
    )
    return (out, heads_first(lse)) if return_attn_probs else out


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Version 2's call, where q and the new keys may also lie end to end, by their `cu_seqlens`.

    `rotary_seqlens` gives the first rotary position in place of `cache_seqlens`. With
    `return_softmax_lse`, two empty tensors follow the LSE, where FlashAttention has partial sums.
    """
    out, lse = attention(
        q,
        k_cache,
        v_cache,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        attention_chunk=attention_chunk,
        descales=(q_descale, k_descale, v_descale),
        qv=qv,
        table=page_table,
        table_name="page_table",
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k_new=cu_seqlens_k_new,
        max_seqlen_q=max_seqlen_q,
        rotary_seqlens=rotary_seqlens,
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
    if return_softmax_lse:
        return out, heads_first(lse), lse.new_empty(0), lse.new_empty(0)
    return out


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merge outputs [parts, batch, tokens, heads, dim] by their LSEs, which lack the last axis."""
    shape = out_partial.shape
    if len(shape) != 5 or lse_partial.shape != shape[:-1]:
        raise InvalidArgumentError(
            "out_partial, lse_partial: they are not [parts, batch, tokens, heads, dim] and the "
            "same without dim"
        )
    if out is not None and (out.shape != shape[1:] or out_dtype not in (None, out.dtype)):
        raise InvalidArgumentError(f"out: it must be {list(shape[1:])}, and of any out_dtype")
    merged, lse = merge(out_partial.flatten(1, 2), lse_partial.flatten(1, 2))
    merged = merged.view(shape[1:])
    out = merged.to(out_dtype or merged.dtype) if out is None else out.copy_(merged)
    return out, lse.view(shape[1:-1])


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor to pass as `scheduler_metadata`, since each call makes its own schedule."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
