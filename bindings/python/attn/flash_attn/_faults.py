"""Faults in the values that the kernels never see, such as cache_leftpad.

The host cannot read those without waiting. So a request with a bad one gets a negative count of
keys: the kernels give it NaN and report that count, which tells the cause.
"""

from __future__ import annotations

import enum

import torch
from torch import Tensor

from .._kept import check_kept_plans
from .._torch_tensors import context_of
from ..constants import MAX_KV_LEN, Fault
from ..errors import DeviceFaultError


class Cause(enum.IntEnum):
    """So far below 0 that no count of tokens brings one back up."""

    NO_ROOM = -MAX_KV_LEN
    NEW_OFFSETS = enum.auto()
    ROTARY = enum.auto()
    LEFT_PAD = enum.auto()
    USED_QUERIES = enum.auto()


_MESSAGES: dict[int, str] = {
    Cause.NO_ROOM: "cache_seqlens: it is negative, or leaves no room for the new keys",
    Cause.NEW_OFFSETS: "cu_seqlens_k_new: it does not ascend within the rows of k",
    Cause.ROTARY: "rotary_cos: it has no row for a position",
    Cause.LEFT_PAD: "cache_leftpad: it is negative",
    Cause.USED_QUERIES: "seqused_q: it is negative, or more than cu_seqlens_q gives",
}


def spoiled(kv_lens: Tensor, bad: Tensor, cause: Cause) -> Tensor:
    """The lengths, with those of the bad requests replaced."""
    return kv_lens.masked_fill(bad, cause.value)


def explain(error: DeviceFaultError) -> None:
    """If the fault is a length from `spoiled`, make its message name the argument."""
    if error.fault == Fault.KV_LEN and error.value in _MESSAGES:
        error.args = (f"{_MESSAGES[error.value]}, at request {error.index}",)


def check(device: str | torch.device = "cuda") -> None:
    """Raise the first fault that the kernels have found so far. It does not wait for the GPU."""
    context_of(torch.empty(0, device=device)).check()
    try:
        check_kept_plans()
    except DeviceFaultError as error:
        explain(error)
        raise
