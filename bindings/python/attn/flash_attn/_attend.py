"""The custom op behind every call: attention on padded, ragged or paged keys, with a kept plan."""

# torch infers the op's schema from the annotations here, so they cannot be postponed.
import threading
from typing import Any, Dict, Iterator, Optional, Sequence, Tuple

import torch
from torch import Tensor

from .._attention import most_tokens
from .._autocast import Cast, register_autocast
from .._autograd import register_refusal
from .._kept import capacity_for, kept_plan
from .._torch_tensors import context_of
from ..constants import MAX_KV_LEN, Input, Layout
from ..errors import DeviceFaultError
from ..torch import State, _cast_attention, _channels_last
from ._append import cache_room
from ._faults import Cause, explain, spoiled
from ._tokens import Tokens

Fields = Dict[str, Any]


def _new_state(q: Tensor, _k: Tensor, v: Tensor, *_: Any) -> State:
    rows, dtype = q.shape[:-1], torch.bfloat16 if q.element_size() == 1 else q.dtype
    return q.new_empty((*rows, v.shape[-1]), dtype=dtype), q.new_empty(rows, dtype=torch.float32)


def _key_ranges(
    queries: Tokens,
    kv_lens: Tensor,
    used: Optional[Tensor],
    left_pads: Optional[Tensor],
    left: int,
    right: int,
    chunk: int,
) -> Tensor:
    """[tokens, 2]: the keys that each query sees, where a plan's own geometry cannot say it.

    Only a request's first `used` queries see any, and those are its last tokens. Its keys, and so
    its chunks, begin after its left padding.
    """
    requests, positions = queries.numbered(kv_lens - (queries.lengths() if used is None else used))
    positions, ends = positions.long(), kv_lens[requests].long()
    firsts = torch.zeros_like(ends) if left_pads is None else left_pads[requests].long()
    low, high = firsts, ends.masked_fill(positions >= ends, 0)
    if left >= 0:
        low = low.maximum(positions - left)
    if right >= 0:
        high = high.minimum(positions + right + 1)
    if chunk:
        chunk_starts = positions - (positions - firsts) % chunk
        low, high = low.maximum(chunk_starts), high.minimum(chunk_starts + chunk)
    return torch.stack((low, high), 1).clamp(0, MAX_KV_LEN)


def _key_counts(batch: Fields, k: Tensor, requests: int) -> Tensor:
    """Each request's count of keys as a tensor, in whichever way the batch gives it."""
    if "kv_len" in batch:
        return k.new_full((requests,), batch.pop("kv_len"), dtype=torch.int32)
    counts: Tensor = batch.pop("kv_lens") if "kv_lens" in batch else batch.pop("kv_offsets").diff()
    return counts


def _one_by_one(batch: Fields, kv_lens: Tensor) -> Iterator[Tuple[int, Fields]]:
    """For each request, a batch that ends with it, and in which it alone has keys.

    Rows cannot be skipped, since only the device knows where each request's begin. So the last
    request goes first, and each run writes zeros only to rows that a later run fills.
    """
    for request in reversed(range(len(kv_lens))):
        alone = torch.nn.functional.pad(kv_lens[request : request + 1], (request, 0))
        yield request, {**batch, "requests": request + 1, "kv_lens": alone}


def _row(values: Optional[Tensor], request: int) -> Optional[Tensor]:
    """A request's value for each head. The library refuses one number expanded to a row."""
    if values is None:
        return None
    return (values if values.dim() == 1 else values[request]).contiguous()


def _varies(values: Optional[Tensor]) -> bool:
    """Whether [heads] or [requests, heads] may differ from one request to the next."""
    return values is not None and values.dim() == 2 and len(values) > 1 and values.stride(0) != 0


@torch.library.custom_op("libattn::flash_attention", mutates_args=())
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    qv: Optional[Tensor],
    is_cache: bool,
    q_offsets: Optional[Tensor],
    k_offsets: Optional[Tensor],
    used_queries: Optional[Tensor],
    kv_lens: Optional[Tensor],
    left_pads: Optional[Tensor],
    rows: Optional[Tensor],
    pages: Optional[Tensor],
    alibi_slopes: Optional[Tensor],
    q_descale: Optional[Tensor],
    k_descale: Optional[Tensor],
    v_descale: Optional[Tensor],
    scale: Optional[float],
    left: int,
    right: int,
    chunk: int,
    soft_cap: float,
    one_query_each: bool,
    batch_invariant: bool,
) -> State:
    """Returns the output and the LSE, with q's axes. `left` and `right` are -1 for no limit."""
    out, lse = _new_state(q, k, v)
    if not out.numel():
        return out, lse
    context, queries = context_of(q), Tokens(q, q_offsets)
    if q.is_cuda:
        context.check()  # of an append

    batch: Fields = {"requests": queries.requests, "q_len": queries.each, "q_offsets": q_offsets}
    if kv_lens is not None:
        batch["kv_lens"] = kv_lens.contiguous()
    elif k_offsets is not None:
        batch["kv_offsets"] = k_offsets
    else:
        batch["kv_len"] = cache_room(k, pages)

    decode = one_query_each or queries.each == 1
    capacity = capacity_for(queries.requests)
    config: Fields = {"max_tokens": capacity if decode else most_tokens(q.shape[-2])}
    inputs = Input.SOFT_CAP if soft_cap else 0
    inputs |= 0 if alibi_slopes is None else Input.ALIBI
    if used_queries is None and left_pads is None:
        config.update(window=left + 1, window_right=right + 1 if right else 0, chunk=chunk)
        config["causal"] = right == 0
    else:
        counts = _key_counts(batch, k, queries.requests)
        if left_pads is not None:
            counts = spoiled(counts, left_pads < 0, Cause.LEFT_PAD)
        if used_queries is not None:
            bad = (used_queries < 0) | (used_queries > queries.lengths())
            counts = spoiled(counts, bad, Cause.USED_QUERIES)
        ranges = _key_ranges(queries, counts, used_queries, left_pads, left, right, chunk)
        batch.update(kv_lens=counts, key_ranges=ranges)
        inputs |= Input.KEY_RANGES
        config["max_tokens"] = min(config["max_tokens"], capacity_for(queries.total))

    q, k, v = map(_channels_last, (q.flatten(0, -3), k, v))
    layout = Layout.TABLE if pages is not None else Layout.PADDED if k.dim() == 4 else Layout.RAGGED
    fields: Fields = {"k": k, "v": v, "pages": pages, "rows": rows}
    if layout == Layout.RAGGED and k_offsets is not None:
        fields.update(starts=k_offsets, ends=k_offsets[1:])
    q_tail = None
    if qv is not None:  # latent attention: the values are the keys' first channels too
        q, q_tail = _channels_last(qv.flatten(0, -3)), q
        fields.update(k=v, k_tail=k)
        inputs |= Input.SPLIT_QK

    stream = context._stream(None)
    try:
        plan, cache = kept_plan(
            context,
            layout,
            threading.get_ident(),
            stream,
            q_heads=q.shape[1],
            kv_heads=k.shape[-2],
            qk_dim=k.shape[-1] + (0 if qv is None else v.shape[-1]),
            v_dim=v.shape[-1],
            q_dtype=q.dtype,
            k_dtype=k.dtype,
            v_dtype=v.dtype,
            page_size=0 if pages is None else k.shape[1],
            max_requests=capacity,
            max_q_len=int(decode),
            alibi_symmetric=alibi_slopes is not None and right != 0,
            batch_invariant=batch_invariant,
            inputs=inputs,
            **config,
        )
        # A run has one slope and one scale for each head, so those by request need a run each.
        by_head = alibi_slopes, q_descale, k_descale, v_descale
        runs = iter([(0, batch)])
        if any(map(_varies, by_head)):
            runs = _one_by_one(batch, _key_counts(batch, k, queries.requests))
        for request, lengths in runs:
            slopes, q_scales, k_scales, v_scales = (_row(x, request) for x in by_head)
            if q_scales is not None:  # it too has a value for each KV head
                k_scales = q_scales if k_scales is None else q_scales * k_scales
            if "kv_len" in lengths and q_offsets is None:
                plan.schedule_evenly(queries.requests, queries.each, lengths["kv_len"], stream)
            else:
                plan.schedule(**lengths, stream=stream)
            plan.run(
                cache.fill(**fields, k_scales=k_scales, v_scales=v_scales),
                q,
                out.flatten(0, -3),
                stream=stream,
                lse=lse.flatten(0, -2),
                q_tail=q_tail,
                scale=scale,
                soft_cap=soft_cap,
                alibi_slopes=slopes,
                zero_padding=q_offsets is not None and lengths["requests"] == queries.requests,
            )
        if not q.is_cuda:
            plan.check()
    except DeviceFaultError as error:
        explain(error)
        raise
    return out, lse


def _cast(cast: Cast, dtype: torch.dtype, *arguments: Any) -> Sequence[Any]:
    """A cast would copy the whole of a cache, so its queries are cast only to the cache's type."""
    q, k, v, qv, is_cache, *rest = arguments
    if q.element_size() == 1 or (is_cache and k.dtype != dtype and k.element_size() > 1):
        return arguments
    q, k, v = (cast(q), k, v) if is_cache else _cast_attention(cast, dtype, q, k, v)
    return q, k, v, None if qv is None else cast(qv), is_cache, *rest


attend.register_fake(_new_state)
register_refusal(attend)
register_autocast("flash_attention", _cast)
