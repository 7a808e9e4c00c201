"""A batch's index tensors, at addresses that a captured graph can rely on."""

from __future__ import annotations

from typing import Any, Dict, Optional

import torch

from .._tensor import Tensor
from ..errors import InvalidArgumentError
from ._tensors import packed_masks

# Some of qo_indptr, kv_indptr, last_page_len, kv_len_arr and indices.
Indices = Dict[str, torch.Tensor]
IndexBuffers = Dict[str, Optional[torch.Tensor]]

# How many more values than requests each has.
_EXTRA = {"qo_indptr": 1, "kv_indptr": 1, "last_page_len": 0, "kv_len_arr": 0}
# Their names in Plan.schedule.
_FIELDS = dict(zip(_EXTRA, ("q_offsets", "kv_offsets", "last_page_len", "kv_lens")))

# The least that a wrapper's own buffers hold.
_REQUESTS = 1024
_PAGES = 2**18
_MASK_BYTES = 2**16


class _Buffer:
    """The caller's buffer in CUDA-graph mode, or else one that grows until a run is captured."""

    def __init__(
        self,
        name: str,
        given: torch.Tensor | None,
        device: torch.device,
        *,
        least: int,
        dtype: torch.dtype = torch.int32,
    ) -> None:
        if given is not None and (given.device != device or given.dim() != 1):
            raise InvalidArgumentError(f"{name}: its buffer must have one axis and be on {device}")
        self._name, self._least, self._own = name, least, given is None
        self._used = 0
        self.array = torch.empty(0, dtype=dtype, device=device) if given is None else given
        self.tensor = Tensor(self.array)

    def reserve(self, count: int, *, captured: bool) -> None:
        """Make room for `count` values. What the buffer held may be lost."""
        room = len(self.array)
        if self._own and not captured and (count > room or not room):
            # Ordinary even in inference mode, since later steps may write it outside that mode.
            with torch.inference_mode(mode=False):
                self.array = self.array.new_full((max(self._least, 2 * count),), -1)
            self.tensor.set(self.array)
            self._used = 0
        elif count > room:
            owner = "a captured run reads" if self._own else "it was given"
            raise InvalidArgumentError(
                f"{self._name}: {count} values do not fit in the buffer of {room} that {owner}"
            )

    def fill(self, values: torch.Tensor, *, non_blocking: bool) -> None:
        count = values.numel()
        if values.data_ptr() != self.array.data_ptr() or values.stride() != self.array.stride():
            self.array[:count].copy_(values, non_blocking=non_blocking)
        if self._own and count < self._used:  # so that an offset past the values finds a fault
            self.array[count : self._used] = -1
        self._used = count


def _check(indices: Indices) -> None:
    for name, values in indices.items():
        if values.dim() != 1 or values.dtype != torch.int32:
            raise InvalidArgumentError(f"{name}: it must be int32, with one axis")
    requests = max(len(indices["kv_indptr"]) - 1, 0)
    for name, extra in _EXTRA.items():
        if name in indices and len(indices[name]) != requests + extra:
            raise InvalidArgumentError(
                f"{name}: it has {len(indices[name])} values, "
                f"but {requests} requests need {requests + extra}"
            )


class Batch:
    """The device's copy of the last batch. Its buffers stay put once `captured` is set."""

    def __init__(
        self, device: torch.device, buffers: IndexBuffers, mask_buffer: torch.Tensor | None
    ) -> None:
        self.captured = False
        self._device = device
        self.buffers = {
            name: _Buffer(name, given, device, least=_PAGES if name == "indices" else _REQUESTS)
            for name, given in buffers.items()
        }
        with torch.inference_mode(mode=False):
            self._live_requests = torch.zeros(1, dtype=torch.int32, device=device)
        # Packing needs a spare byte for each request, so the caller's buffer gives only the size.
        least = _MASK_BYTES + (0 if mask_buffer is None else len(mask_buffer) + self.capacity)
        self.mask = _Buffer("custom_mask", None, device, least=least, dtype=torch.uint8)
        self.mask_offsets = _Buffer("mask_indptr", None, device, least=_REQUESTS, dtype=torch.int64)

    @property
    def capacity(self) -> int:
        """The most requests that the buffers hold."""
        return min(len(b.array) - _EXTRA[n] for n, b in self.buffers.items() if n in _EXTRA)

    def store(
        self,
        indices: Indices,
        mask: torch.Tensor | None,
        *,
        packed: bool,
        page_size: int,
        non_blocking: bool,
    ) -> None:
        """Copy a batch in. One that does not fit is refused before anything is copied."""
        _check(indices)
        copies = [(self.buffers[name], values) for name, values in indices.items()]
        if mask is not None:
            parts = packed_masks(mask, self._mask_cells(indices, page_size), packed=packed)
            copies += zip((self.mask, self.mask_offsets), parts)
        for buffer, values in copies:
            buffer.reserve(len(values), captured=self.captured)
        for buffer, values in copies:
            buffer.fill(values, non_blocking=non_blocking)
        self._live_requests.fill_(len(indices["kv_indptr"]) - 1)

    def _mask_cells(self, indices: Indices, page_size: int) -> torch.Tensor:
        x = {n: indices[n].to(self._device, non_blocking=True) for n in _EXTRA if n in indices}
        kv_lens = x["kv_indptr"].diff().long()
        if "last_page_len" in x:
            kv_lens = ((kv_lens - 1) * page_size + x["last_page_len"]) * (kv_lens > 0)
        return x["qo_indptr"].diff() * kv_lens

    def schedule_arguments(self) -> dict[str, Any]:
        """For Plan.schedule. They cover whole buffers, so that they suit a captured one too."""
        capacity = self.capacity
        arrays = {
            _FIELDS[name]: self.buffers[name].array[: capacity + extra]
            for name, extra in _EXTRA.items()
            if name in self.buffers
        }
        if "kv_lens" in arrays:  # then kv_indptr only says where each list of pages starts
            del arrays["kv_offsets"]
        return {**arrays, "live_requests": self._live_requests}
