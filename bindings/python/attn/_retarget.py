"""Rewrites a tensor's description for an array that is like the last one, at little cost.

Arrays are alike if they have the same library, type, device and rank. They then differ only in
address, shape and strides.
"""

from __future__ import annotations

import functools
import struct
from typing import Any, Callable, Optional, Tuple

from ._arrays import Array, held, is_numpy, is_torch
from ._library import ffi
from .constants import MAX_RANK

# An array's shape, whether it is read-only, and what keeps its memory alive.
Found = Tuple[Tuple[int, ...], bool, Array]
# It gives None, and writes nothing, for an array that is unlike or has strides that need checks.
Retarget = Callable[[Array], Optional[Found]]

_ADDRESS_OFFSET = ffi.offsetof("attn_tensor_desc", "address")  # the shape and strides follow it


@functools.lru_cache(maxsize=None)
def _writer(sizes: int, strides: int) -> Callable[..., None]:
    """It writes an address, so many sizes and strides, and zeros for the rest. cffi is slower."""
    lists = (f"{count}q {8 * (MAX_RANK - count)}x" for count in (sizes, strides))
    return struct.Struct("Q" + "".join(lists)).pack_into


def _for_torch(first: Array, desc: Any) -> Retarget:
    kind, dtype, device, layout = type(first), first.dtype, first.device, first.layout
    rank, memory = desc.rank, memoryview(ffi.buffer(desc))
    write_packed, write_strided = _writer(rank, 0), _writer(rank, rank)
    hold = getattr(kind, "untyped_storage", held)  # the quicker way needs torch 2

    def retarget(x: Array) -> Found | None:
        if type(x) is kind and x.dtype is dtype and x.device == device and x.layout is layout:
            shape = x.shape
            if len(shape) != rank:
                return None
            if x.is_contiguous():
                write_packed(memory, _ADDRESS_OFFSET, x.data_ptr(), *shape)
            elif 0 in (strides := x.stride()):
                return None
            else:
                write_strided(memory, _ADDRESS_OFFSET, x.data_ptr(), *shape, *strides)
            return shape, False, hold(x)
        return None

    return retarget


def _for_numpy(first: Array, desc: Any) -> Retarget:
    kind, dtype, rank = type(first), first.dtype, desc.rank
    desc.strides = (0,) * rank  # packed
    # The buffer protocol gives an address in half the time that __array_interface__ takes.
    byte_array, integer = ffi.typeof("char[]"), ffi.typeof("uintptr_t")
    cast, from_buffer = ffi.cast, ffi.from_buffer

    def retarget(x: Array) -> Found | None:
        if type(x) is kind and x.dtype is dtype:
            shape, flags = x.shape, x.flags
            if len(shape) == rank and flags.c_contiguous:
                desc.address, desc.shape = cast(integer, from_buffer(byte_array, x)), shape
                return shape, not flags.writeable, x
        return None

    return retarget


def no_retarget(_: Array) -> None:
    return None


def retarget_like(array: Array, desc: Any) -> Retarget:
    """For arrays like this one, which `desc` describes. It takes `desc` over."""
    if is_torch(array):
        return _for_torch(array, desc)
    return _for_numpy(array, desc) if is_numpy(array) else no_retarget
