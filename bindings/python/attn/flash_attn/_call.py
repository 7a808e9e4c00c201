"""What the calls of both versions share: checks of their arguments, and then the ops.

torch.compile traces this file. Every check comes before the cache is written.
"""

from __future__ import annotations

from typing import Sequence

import torch
from torch import Tensor

from ..constants import MAX_KV_LEN
from ..errors import InvalidArgumentError, UnsupportedError
from ..torch import State, _refuse_gradients
from ._append import append
from ._attend import attend

_INTEGERS = torch.int32, torch.int64
_FLOATS = torch.float16, torch.bfloat16, torch.float32
_DATA = (*_FLOATS, torch.float8_e4m3fn, torch.float8_e5m2)


def _expect(
    name: str,
    tensor: Tensor | None,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device,
) -> None:
    """Check an optional argument. A word in `shape` stands for any size."""
    if tensor is None:
        return
    if not isinstance(tensor, Tensor):
        raise InvalidArgumentError(f"{name}: it is no tensor")
    if tensor.dim() != len(shape) or any(
        not isinstance(wanted, str) and size != wanted for size, wanted in zip(tensor.shape, shape)
    ):
        wanted = ", ".join(map(str, shape))
        raise InvalidArgumentError(f"{name}: its shape is {list(tensor.shape)}, not [{wanted}]")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise InvalidArgumentError(f"{name}: it is {tensor.dtype}, not {wanted}")
    if tensor.device != device:
        raise InvalidArgumentError(f"{name}: it is on {tensor.device}, but q is on {device}")


def unpacked(name: str, packed: Tensor, parts: int, rank: int) -> Sequence[Tensor]:
    """The views of [..., parts, heads, dim], which has `rank` axes."""
    if packed.dim() != rank or packed.shape[-3] != parts:
        tokens = "batch, tokens" if rank == 5 else "tokens"
        raise InvalidArgumentError(
            f"{name}: its shape is {list(packed.shape)}, not [{tokens}, {parts}, heads, dim]"
        )
    return packed.unbind(-3)


def heads_first(lse: Tensor) -> Tensor:
    """An LSE as FlashAttention lays it out: [batch, heads, tokens], or [heads, tokens]."""
    return lse.transpose(-1, -2).contiguous()


def _window(window_size: Sequence[int], causal: bool) -> tuple[int, int]:
    """The keys that a query sees on each side of its own, where -1 is all."""
    if len(window_size) != 2:
        raise InvalidArgumentError("window_size: it is not a pair (left, right)")
    left, right = (side if 0 <= side < MAX_KV_LEN else -1 for side in window_size)
    return left, 0 if causal else right


def _check_new_keys(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, batch: int, offsets: Tensor | None
) -> None:
    _expect("cu_seqlens_k_new", offsets, (batch + 1,), _INTEGERS, k_cache.device)
    tokens: Sequence[int | str] = (batch, "tokens") if offsets is None else ("tokens",)
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        # An fp8 cache takes codes, since only the caller knows how to scale them.
        dtypes = _FLOATS if cache.dtype in _FLOATS else (cache.dtype,)
        _expect(name, new, (*tokens, *cache.shape[2:]), dtypes, cache.device)
        tokens = new.shape[:-2]


def _check_rotary(q: Tensor, k: Tensor, cos: Tensor | None, sin: Tensor | None) -> None:
    if cos is None or sin is None:
        raise InvalidArgumentError("rotary_cos, rotary_sin: rotation needs both")
    _expect("rotary_cos", cos, ("positions", "rotary_dim / 2"), _FLOATS, q.device)
    _expect("rotary_sin", sin, cos.shape, (cos.dtype,), q.device)
    if not cos.numel() or 2 * cos.shape[1] > q.shape[-1]:
        raise InvalidArgumentError("rotary_cos: it is empty, or turns more channels than q has")
    if q.dtype not in _FLOATS or k.dtype not in _FLOATS:
        raise UnsupportedError("rotary_cos: libattn does not rotate fp8 queries or keys")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    attention_chunk: int = 0,
    alibi_slopes: Tensor | None = None,
    qv: Tensor | None = None,
    descales: Sequence[Tensor | None] = (None, None, None),
    num_splits: int = 0,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: int | Tensor | None = None,
    is_cache: bool = False,
    table: Tensor | None = None,
    table_name: str = "block_table",
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    rotary_interleaved: bool = True,
) -> State:
    """Any call's output, and its LSE with the heads last.

    With `is_cache`, k and v are the caches, and `seqused_k` is cache_seqlens.
    """
    device, suffix = q.device, "_cache" if is_cache else ""
    _expect("cu_seqlens_q", cu_seqlens_q, ("batch + 1",), _INTEGERS, device)
    q_tokens = ("batch", "tokens") if cu_seqlens_q is None else ("tokens",)
    _expect("q", q, (*q_tokens, "heads", "dim"), _DATA, device)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if batch < 1 and q.numel():
        raise InvalidArgumentError("cu_seqlens_q: it has no request, but q has rows")
    _expect("cu_seqlens_k", cu_seqlens_k, (batch + 1,), _INTEGERS, device)

    k_tokens: Sequence[int | str] = ("batch" if is_cache else batch, "tokens")
    if table is not None:
        k_tokens = "pages", "page_size"
    elif cu_seqlens_k is not None:
        k_tokens = ("tokens",)
    _expect(f"k{suffix}", k, (*k_tokens, "kv_heads", q.shape[-1]), _DATA, device)
    _expect(f"v{suffix}", v, (*k.shape[:-1], "dim"), _DATA, device)
    heads, kv_heads = q.shape[-2], k.shape[-2]
    if not kv_heads or heads % kv_heads:
        raise InvalidArgumentError(f"k{suffix}: its {kv_heads} heads do not divide q's {heads}")
    if is_cache and (k.stride(-1) != 1 or v.stride(-1) != 1):
        raise InvalidArgumentError("k_cache, v_cache: their last axis must have stride 1")
    if is_cache and table is None and cache_batch_idx is None and k.shape[0] < batch:
        raise InvalidArgumentError(f"k_cache: it has {k.shape[0]} rows for {batch} requests")
    table_rows = batch if cache_batch_idx is None else "rows"
    _expect(table_name, table, (table_rows, "pages"), (torch.int32,), device)

    if isinstance(seqused_k, int):
        if not 0 <= seqused_k <= MAX_KV_LEN:
            raise InvalidArgumentError(f"cache_seqlens: {seqused_k} is out of range")
        seqused_k = q.new_full((batch,), seqused_k, dtype=torch.int32)
    for name, values in (
        ("cache_seqlens" if is_cache else "seqused_k", seqused_k),
        ("seqused_q", seqused_q),
        ("cache_batch_idx", cache_batch_idx),
        ("cache_leftpad", cache_leftpad),
        ("rotary_seqlens", rotary_seqlens),
    ):
        _expect(name, values, (batch,), _INTEGERS, device)

    if alibi_slopes is not None:
        shape = (heads,) if alibi_slopes.dim() == 1 else (batch, heads)
        _expect("alibi_slopes", alibi_slopes, shape, (torch.float32,), device)
    for name, values in zip(("q_descale", "k_descale", "v_descale"), descales):
        _expect(name, values, (batch, kv_heads), (torch.float32,), device)
        if values is not None and qv is not None:
            raise UnsupportedError(f"{name}: libattn does not support it together with qv")
    _expect("qv", qv, (*q.shape[:-1], v.shape[-1]), (q.dtype,), device)
    if not 0 <= attention_chunk <= MAX_KV_LEN:
        raise InvalidArgumentError(f"attention_chunk: {attention_chunk} is out of range")
    left, right = _window(window_size, causal)

    rows = None if cache_batch_idx is None else cache_batch_idx.contiguous()
    sources = q, k, v, qv, new_k, new_v, rotary_cos, rotary_sin, alibi_slopes, *descales
    rotates = rotary_cos is not None or rotary_sin is not None or rotary_seqlens is not None
    if new_k is not None and new_v is not None:
        if seqused_k is None:
            raise InvalidArgumentError("cache_seqlens: it must say where k and v go")
        _check_new_keys(new_k, new_v, k, v, batch, cu_seqlens_k_new)
        if rotates:
            _check_rotary(q, new_k, rotary_cos, rotary_sin)
        _refuse_gradients((k, v), (new_k, new_v, rotary_cos, rotary_sin))
        with torch.no_grad():
            rotated, seqused_k = append(
                *(q, seqused_k, rotary_cos, rotary_sin, rotary_seqlens),
                *(k, v, new_k, new_v, rows, table, cu_seqlens_q, cu_seqlens_k_new),
                rotary_interleaved,
                bool(causal) or window_size[0] >= 0 or window_size[1] >= 0 or attention_chunk > 0,
            )
        q = rotated if rotates else q
    elif new_k is not None or new_v is not None:
        raise InvalidArgumentError("k, v: appending needs both")
    elif rotates or cu_seqlens_k_new is not None:
        name = "rotary_cos" if rotates else "cu_seqlens_k_new"
        raise InvalidArgumentError(f"{name}: it applies only when k and v are appended")

    out, lse = attend(
        *(q, k, v, qv, is_cache or table is not None),
        *(cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, cache_leftpad, rows, table),
        *(alibi_slopes, *descales, softmax_scale, left, right, attention_chunk, max(softcap, 0.0)),
        isinstance(max_seqlen_q, int) and max_seqlen_q == 1,
        num_splits == 1,  # callers forbid splits so that a request's bits ignore its batch
    )
    _refuse_gradients((out, lse), (*sources, softmax_scale, softcap))
    return out, lse
