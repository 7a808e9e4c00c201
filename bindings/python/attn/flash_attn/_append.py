"""The custom op that rotates new keys and queries, and stores keys and values in a cache."""

# torch infers the op's schema from the annotations here, so they cannot be postponed.
from typing import Any, Optional, Tuple

import torch
from torch import Tensor

from .._torch_tensors import context_of
from ..constants import Layout
from ..torch import _channels_last, _spare
from ._faults import Cause, spoiled
from ._tokens import Tokens


def cache_room(k_cache: Tensor, pages: Optional[Tensor]) -> int:
    """The most keys that one request can have."""
    return k_cache.shape[1] * (1 if pages is None else pages.shape[1])


def _rotation(cos: Tensor, sin: Tensor, positions: Tensor) -> Tuple[Tensor, Tensor]:
    """Positions and a table for the library, whose table has cosines and sines side by side.

    Only the rows in use are copied, so token i is at row i.
    """
    rows = positions.clamp(0, len(cos) - 1)
    table = torch.cat((cos.index_select(0, rows), sin.index_select(0, rows)), 1)
    return torch.arange(len(rows), device=rows.device), table


def _new_results(
    q: Tensor, starts: Tensor, cos: Optional[Tensor], *_: Any
) -> Tuple[Tensor, Tensor]:
    return q.new_empty(0 if cos is None else q.shape), starts.new_empty(starts.shape)


@torch.library.custom_op("libattn::flash_append", mutates_args=("k_cache", "v_cache"))
def append(
    q: Tensor,
    starts: Tensor,
    cos: Optional[Tensor],
    sin: Optional[Tensor],
    rotary_starts: Optional[Tensor],
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Optional[Tensor],
    pages: Optional[Tensor],
    q_offsets: Optional[Tensor],
    k_offsets: Optional[Tensor],
    interleaved: bool,
    queries_advance: bool,
) -> Tuple[Tensor, Tensor]:
    """Returns the rotated q, which is empty without `cos`, and each request's count of keys.

    Request r's new keys go to starts[r] and on. Unless `queries_advance`, all its queries turn as
    its first new key does. A request with a bad value stores nothing.
    """
    context, queries, keys = context_of(k_cache), Tokens(q, q_offsets), Tokens(k, k_offsets)
    counts = keys.lengths()
    kv_lens = (starts + counts).to(starts.dtype)
    no_room = (starts < 0) | (starts > cache_room(k_cache, pages) - counts)
    turns = starts if rotary_starts is None else rotary_starts
    if cos is not None:
        q_counts = queries.lengths() if queries_advance else 1
        beyond = (turns < 0) | (turns > len(cos) - counts) | (turns > len(cos) - q_counts)
        kv_lens = spoiled(kv_lens, beyond, Cause.ROTARY)
    kv_lens = spoiled(kv_lens, no_room, Cause.NO_ROOM)
    if k_offsets is not None:
        disordered = (k_offsets.diff() < 0).any() | (k_offsets[0] < 0) | (k_offsets[-1] > len(k))
        kv_lens = spoiled(kv_lens, disordered, Cause.NEW_OFFSETS)

    # A spoiled request's positions are negative, and so have no slots.
    requests, positions = keys.numbered(kv_lens - counts)
    slots = torch.empty_like(requests, dtype=torch.int64)
    layout = Layout.PADDED if pages is None else Layout.TABLE
    cache = _spare.cache.fill(layout=layout, k=k_cache, v=v_cache, pages=pages, rows=rows)
    context.cache_slots(cache, requests, positions, slots)
    k, v = (_channels_last(x.flatten(0, -3)) for x in (k, v))
    rotated = q.new_empty(0 if cos is None else q.shape)
    if cos is None or sin is None:
        context.kv_write(cache, k, v, slots)
    else:
        places, table = _rotation(cos, sin, keys.numbered(turns)[1])
        context.rope_write(cache, k, v, slots, places, table=table, interleaved=interleaved)
        if not queries.each == keys.each == 1:  # in decode, a query turns as its key does
            requests, positions = queries.numbered(turns)
            places, table = _rotation(cos, sin, positions if queries_advance else turns[requests])
        source, target = _channels_last(q.flatten(0, -3)), rotated.flatten(0, -3)
        context.rope(places, source, q_out=target, table=table, interleaved=interleaved)
    context.check()
    return rotated, kv_lens.contiguous()


append.register_fake(_new_results)
