"""The highest scores of each row, as values, indices or slots. Results are always deterministic."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch import Tensor

from .._cache import Cache
from ..errors import InvalidArgumentError
from ._tensors import context_of, find_slots


class TopKTieBreak(enum.IntEnum):
    """Which of equal scores is taken. NONE takes the earlier, as SMALL does."""

    NONE = 0
    SMALL = 1
    LARGE = 2

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, format_spec: str) -> str:
        return format(str(self), format_spec)


def can_implement_filtered_topk() -> bool:
    """Callers ask this before they use a tie-break or a graph, and both work on every device."""
    return True


def _rank(scores: Tensor, indices: Tensor, **options: Any) -> None:
    context = context_of(scores)
    context.top_k(scores, indices, **options)
    if not scores.is_cuda:
        context.check()


def _select(
    scores: Tensor,
    indices: Tensor,
    tie_break: int,
    starts: Tensor | None = None,
    lengths: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Fill `indices` with column - start + offset, and then -1."""
    if tie_break not in tuple(TopKTieBreak):
        raise InvalidArgumentError(f"tie_break: {tie_break!r} is not a TopKTieBreak")
    if tie_break != TopKTieBreak.LARGE:
        _rank(scores, indices, starts=starts, lengths=lengths, offsets=offsets)
        return indices
    # The later of equals is the earlier in a mirror image of the row.
    columns = scores.shape[-1]
    counts = scores.new_full((len(scores),), columns, dtype=torch.int64)
    counts = counts if lengths is None else lengths.long()
    ends = counts if starts is None else starts + counts
    _rank(scores.flip(-1), indices, starts=columns - ends, lengths=counts)
    lasts = counts - 1 if offsets is None else counts - 1 + offsets
    return indices.copy_(torch.where(indices < 0, -1, lasts[:, None] - indices))


def _new_indices(scores: Tensor, k: int, dtype: torch.dtype = torch.int32) -> Tensor:
    if scores.dim() != 2:
        raise InvalidArgumentError(f"input: its shape {tuple(scores.shape)} is not [rows, columns]")
    if k < 0:
        raise InvalidArgumentError(f"k: it is {k}, which is negative")
    return scores.new_empty((len(scores), k), dtype=dtype)


def top_k(
    input: Tensor,
    k: int,
    sorted: bool = False,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
) -> tuple[Tensor, Tensor]:
    """The k highest values of each row, and their int64 columns. `sorted` puts the best first."""
    indices = _new_indices(input, k, torch.int64)
    if k > input.shape[1]:
        raise InvalidArgumentError(f"k: it is {k}, but a row has {input.shape[1]} columns")
    if tie_break in (TopKTieBreak.NONE, TopKTieBreak.SMALL):
        values = input.new_empty(indices.shape)
        _rank(input, indices, values=values)
    else:
        values = input.gather(1, _select(input, indices, tie_break))
    if not sorted:
        return values, indices
    order = (-values).argsort(dim=1, stable=True)  # which leaves NaN last
    return values.gather(1, order), indices.gather(1, order)


topk = top_k


def top_k_ragged_transform(
    input: Tensor,
    offsets: Tensor,
    lengths: Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
) -> Tensor:
    """int32 [rows, k]: the best of `lengths` columns from `row_starts` on, counted from `offsets`.

    A row with fewer than k ends in -1.
    """
    return _select(input, _new_indices(input, k), tie_break, row_starts, lengths, offsets)


def _given(name: str, buffer: Tensor | None, scores: Tensor, k: int) -> Tensor:
    if buffer is None:
        return _new_indices(scores, k)
    if buffer.shape != (len(scores), k) or buffer.dtype != torch.int32:
        raise InvalidArgumentError(f"{name}: it is not int32 [{len(scores)}, {k}]")
    return buffer


def top_k_page_table_transform(
    input: Tensor,
    src_page_table: Tensor,
    lengths: Tensor,
    k: int,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = TopKTieBreak.NONE,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    page_table_row_starts: Tensor | None = None,
    *,
    page_size: int = 1,
    out: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
) -> Tensor:
    """int32 [rows, k]: the slots of the best of `lengths` columns from `row_starts` on, then -1.

    A row's pages start at entry `page_table_row_starts`, which with pages of 1 defaults to
    `row_starts`. `out_raw_indices` receives the same choices, counted from `row_starts`.
    """
    if page_size < 1:
        raise InvalidArgumentError(f"page_size: it is {page_size}, which is not positive")
    if page_table_row_starts is None and row_starts is not None and page_size > 1:
        raise InvalidArgumentError("page_table_row_starts: row_starts needs it, with pages above 1")
    entries = row_starts if page_table_row_starts is None else page_table_row_starts
    offsets = entries if entries is None or page_size == 1 else entries * page_size
    out = _given("out", out, input, k)
    if out_raw_indices is None and tie_break in (TopKTieBreak.NONE, TopKTieBreak.SMALL):
        table = {"pages": src_page_table, "page_rows": row_to_batch, "page_size": page_size}
        _rank(input, out, starts=row_starts, lengths=lengths, offsets=offsets, **table)
        return out

    raw = _given("out_raw_indices", out_raw_indices, input, k)
    _select(input, raw, tie_break, row_starts, lengths)
    places = raw if offsets is None else torch.where(raw < 0, -1, raw + offsets[:, None])
    rows = torch.arange(len(raw), device=raw.device) if row_to_batch is None else row_to_batch
    return out.copy_(_slots(src_page_table, page_size, rows, places))


def _slots(table: Tensor, page_size: int, rows: Tensor, places: Tensor) -> Tensor:
    """The library looks them up, and so checks them, in a pool whose pages all share one row."""
    pool = table.new_empty(1, dtype=torch.float16).expand(2**31 // page_size - 1, page_size, 1, 1)
    requests = rows[:, None].expand(places.shape).flatten()
    slots = find_slots(Cache(pool, None, pages=table), requests, places.flatten())
    if not table.is_cuda:
        context_of(table).check()
    return slots.view(places.shape)
