"""Reads an array's description through DLPack."""

from __future__ import annotations

import ctypes
from typing import Any

from ._view import View, same_size
from .constants import Device, DType
from .errors import InvalidArgumentError

# By DLPack's device type. Pinned host memory is 3, and managed memory 13.
_DEVICES = {1: Device.CPU, 2: Device.CUDA, 3: Device.CPU, 13: Device.CUDA}

# By DLPack's type code, bits and lanes.
_DTYPES = {
    (0, 8, 1): DType.I8,
    (0, 32, 1): DType.I32,
    (0, 64, 1): DType.I64,
    (1, 8, 1): DType.U8,
    (2, 16, 1): DType.F16,
    (2, 32, 1): DType.F32,
    (4, 16, 1): DType.BF16,
    (10, 8, 1): DType.E4M3,
    (12, 8, 1): DType.E5M2,
    (14, 8, 1): DType.E8M0,
    (17, 4, 2): DType.E2M1X2,
}

_READ_ONLY = 1
_NO_SYNCHRONISATION = -1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _export(array: Any, stream: int | None) -> Any:
    try:
        return array.__dlpack__(stream=stream, max_version=(1, 0), copy=False)
    except TypeError:  # how an exporter from before DLPack 1.0 answers
        return array.__dlpack__(stream=stream)


def _dtype_of(tensor: _Tensor) -> DType:
    if (tensor.code, tensor.bits, tensor.lanes) not in _DTYPES:
        raise InvalidArgumentError(
            f"DLPack type {tensor.code} of {tensor.lanes} x {tensor.bits} bits "
            "is not one of libattn's element types"
        )
    return _DTYPES[tensor.code, tensor.bits, tensor.lanes]


def dlpack_view(array: Any, dtype: DType | None, *, wait: bool = False) -> View:
    """Describe an array, which stays the owner of its memory.

    Unless `wait` is set, the exporter is asked not to order any streams. Doing so would touch the
    default stream, and so break a capture under way.
    """
    kind, index = array.__dlpack_device__()
    if kind not in _DEVICES:
        raise InvalidArgumentError(f"DLPack device type {int(kind)} is neither the CPU nor CUDA")
    device = _DEVICES[kind]
    on_cpu = device == Device.CPU

    # The capsule is not consumed, so it runs the exporter's deleter when this function returns.
    capsule = _export(array, None if wait or on_cpu else _NO_SYNCHRONISATION)
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(pointer)
        tensor, read_only = versioned.tensor, bool(versioned.flags & _READ_ONLY)
    else:
        tensor, read_only = _Tensor.from_address(pointer), False

    return View(
        address=tensor.data + tensor.byte_offset,
        dtype=same_size(dtype, tensor.bits * tensor.lanes // 8) if dtype else _dtype_of(tensor),
        shape=tuple(tensor.shape[: tensor.rank]),
        strides=tuple(tensor.strides[: tensor.rank]) if tensor.strides else None,
        device=device,
        device_index=0 if on_cpu else index,
        read_only=read_only,
    )
