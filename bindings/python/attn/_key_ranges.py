"""Masks in which each query sees one run of keys, as int32 [batch, 1, queries, 2].

A range is [first, end). As in a mask, an axis of size 1 is shared by all requests or queries.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.utils.import_utils import is_tracing

_CELLS_AT_ONCE = 2**22  # of a mask, which bounds the memory that reading it takes


def as_visible(ranges: Tensor, keys: int) -> Tensor:
    """Bool [batch, 1, queries, keys]."""
    places = torch.arange(keys, dtype=torch.int32, device=ranges.device)
    return (places >= ranges[..., :1]) & (places < ranges[..., 1:])


def find_ranges(visible: Tensor) -> Tensor | None:
    """The ranges that give exactly this bool mask, or None. It waits for the GPU.

    Traced code cannot branch on values, so it always gets None.
    """
    if is_tracing(visible) or visible.is_meta or not visible.numel():
        return None
    if visible.stride(0) == 0:
        visible = visible[:1]
    requests, _, _, keys = visible.shape
    found, exact = [], []
    for rows in torch.split(visible, max(_CELLS_AT_ONCE // (requests * keys), 1), dim=2):
        first = rows.to(torch.uint8).argmax(-1).int()
        found.append(torch.stack((first, first + rows.sum(-1, dtype=torch.int32)), dim=-1))
        exact.append((as_visible(found[-1], keys) == rows).all())
    return torch.cat(found, dim=2) if torch.stack(exact).all() else None


def causal_ranges(queries: int, keys: int, window: int, device: Any) -> Tensor:
    """For queries that are the last tokens. A window of 0 is no limit."""
    end = torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32, device=device)
    first = (end - min(window, keys)).clamp(min=0) if window else torch.zeros_like(end)
    return torch.stack((first, end), dim=-1)[None, None]


def intersect(ranges: Tensor, others: Tensor) -> Tensor:
    first = torch.maximum(ranges[..., 0], others[..., 0])
    end = torch.minimum(ranges[..., 1], others[..., 1])
    return torch.stack((first, torch.maximum(first, end)), dim=-1)
