"""A description of memory, and the names of element types."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from ._library import dtype_name, dtype_size
from .constants import Device, DType
from .errors import InvalidArgumentError


class View(NamedTuple):
    """Memory as attn_tensor_desc describes it. It serves wherever an array does."""

    address: int
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None is packed row-major
    device: Device = Device.CPU
    device_index: int = 0
    read_only: bool = False


_DTYPES = {
    "float32": DType.F32,
    "float16": DType.F16,
    "half": DType.F16,
    "bfloat16": DType.BF16,
    "float8_e4m3fn": DType.E4M3,
    "float8_e5m2": DType.E5M2,
    "float4_e2m1fn_x2": DType.E2M1X2,
    "float8_e8m0fnu": DType.E8M0,
    "int8": DType.I8,
    "uint8": DType.U8,
    "int32": DType.I32,
    "int64": DType.I64,
    **{dtype.name.lower(): dtype for dtype in DType},
}


@functools.lru_cache(maxsize=64, typed=True)
def as_dtype(dtype: Any) -> DType:
    """The DType for a name, or for a type of NumPy, torch, CuPy or JAX."""
    if isinstance(dtype, DType):
        return dtype
    name = getattr(dtype, "__name__", None) or str(dtype).rpartition(".")[2]
    if name not in _DTYPES:
        raise InvalidArgumentError(f"{name} is not one of libattn's element types")
    return _DTYPES[name]


def same_size(dtype: DType, element_bytes: int) -> DType:
    """`dtype`, if elements of this size can be read as it."""
    if dtype_size(dtype) != element_bytes:
        raise InvalidArgumentError(
            f"elements of {element_bytes} bytes cannot be read as {dtype_name(dtype)}"
        )
    return dtype
