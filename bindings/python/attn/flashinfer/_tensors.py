"""Small steps on torch tensors. None reads the device back, or follows a bad index."""

from __future__ import annotations

import torch
from torch import Tensor

from .._cache import Cache
from .._torch_tensors import context_of as context_of
from .._torch_tensors import number_segments as number_segments
from .._torch_tensors import offsets_of as offsets_of
from ..errors import InvalidArgumentError

_PAST_ANY_MASK = 2**40


def as_flags(tensor: Tensor) -> Tensor:
    """A flat tensor of one byte for each element, which is 0 where the element is."""
    return (tensor if tensor.dtype == torch.uint8 else tensor.bool()).contiguous().view(-1)


def packed_masks(mask: Tensor, cells: Tensor, *, packed: bool) -> tuple[Tensor, Tensor]:
    """The bytes of masks of so many cells each, and their offsets, from flags or from bytes.

    A request that the mask is too short for gets an offset that the kernels report as a fault.
    """
    if packed and mask.dtype != torch.uint8:
        raise InvalidArgumentError(f"packed_custom_mask: it is {mask.dtype}, not uint8")
    mask, cells = as_flags(mask), cells.clamp(min=0)
    if packed:
        bits, ends = mask, offsets_of((cells + 7) >> 3)
        starts = ends
    else:
        bits = mask.new_empty(len(mask) // 8 + len(cells), dtype=torch.uint8)
        ends = offsets_of(cells)
        starts = torch.empty_like(ends)
        context_of(mask).mask_pack(mask, bits, offsets=ends.clamp(0, len(mask)), out_offsets=starts)
    return bits, starts[:-1].masked_fill(ends[1:] > len(mask), _PAST_ANY_MASK)


def find_slots(cache: Cache, requests: Tensor, positions: Tensor) -> Tensor:
    slots = torch.empty_like(requests, dtype=torch.int64)
    context_of(slots).cache_slots(cache, requests, positions, slots)
    return slots


def check(device: str | torch.device = "cuda") -> None:
    """Raise the first fault that functions have found so far. Wrappers have their own `check`."""
    context_of(torch.empty(0, device=device)).check()
