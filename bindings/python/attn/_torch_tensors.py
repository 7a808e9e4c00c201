"""Small steps on torch tensors, none of which reads the device back. It imports torch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from ._context import Context, shared_context
from .constants import Device
from .errors import InvalidArgumentError


def context_of(tensor: Tensor) -> Context:
    if tensor.is_cuda:
        return shared_context(Device.CUDA, tensor.get_device())
    return shared_context(Device.CPU, 0)


def offsets_of(sizes: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """[n + 1]: where each of n consecutive segments begins, and where the last ends."""
    return pad(sizes.cumsum(0, dtype=dtype), (1, 0))


def number_segments(indptr: Tensor, firsts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For each of `count` items, its segment, and its number if segment i counts from firsts[i].

    Both are int32, and -1 for an item in no segment.
    """
    if firsts.shape != (len(indptr) - 1,):
        raise InvalidArgumentError(
            f"indptr: it has {len(indptr)} values for {len(firsts)} requests"
        )
    items = torch.arange(count, dtype=torch.int32, device=indptr.device)
    segments = torch.searchsorted(indptr.contiguous(), items, right=True, out_int32=True) - 1
    segments.masked_fill_(segments == len(firsts), -1)
    numbers = items + pad(firsts - indptr[:-1], (0, 1))[segments]
    return segments, numbers.int().masked_fill_(segments < 0, -1)
