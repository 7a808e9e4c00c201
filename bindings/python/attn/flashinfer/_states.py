"""What the recurrent calls share: lists of slots, and tokens as rows."""

from __future__ import annotations

import torch
from torch import Tensor

from ..errors import InvalidArgumentError


def own_slots(count: int, like: Tensor) -> Tensor:
    """0, 1, ...: for states that lie in the order of their requests."""
    return torch.arange(count, dtype=torch.int32, device=like.device)


def no_slots(slots: Tensor) -> Tensor:
    """[n], all -1: nothing is stored."""
    return slots.new_full(slots.shape[:1], -1)


def rows_of(name: str, tensor: Tensor, rank: int) -> Tensor:
    """[batch, tokens, ...] of that rank, as [rows, ...]."""
    if tensor.dim() != rank:
        raise InvalidArgumentError(f"{name}: it has {tensor.dim()} axes, not {rank}")
    return tensor.flatten(0, 1)


def output_rows(name: str, out: Tensor, like: Tensor) -> Tensor:
    """The same for an output, which must not be copied."""
    if out.shape != like.shape:
        raise InvalidArgumentError(f"{name}: its shape must be {tuple(like.shape)}")
    if min(out.shape[:2]) > 1 and out.stride(0) != out.shape[1] * out.stride(1):
        raise InvalidArgumentError(f"{name}: its first two axes must merge without a copy")
    return out.flatten(0, 1)


def accepted_of(slots: Tensor, accepted: Tensor | None) -> Tensor | None:
    """A table of slots is read at its first column, unless `accepted` says otherwise."""
    return slots.new_ones(len(slots)) if accepted is None and slots.dim() == 2 else accepted
