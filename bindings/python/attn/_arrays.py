"""What differs between NumPy, torch, CuPy and JAX. None of them is ever imported from here."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

from ._dlpack import dlpack_view
from ._library import dtype_size
from ._view import View, as_dtype, same_size
from .constants import Device, DType
from .errors import InvalidArgumentError, UnsupportedError

# An array of one of those libraries or any other with DLPack, a View, or a Tensor.
Array = Any


def _is_instance(array: Array, module: str, name: str) -> bool:
    return isinstance(array, getattr(sys.modules.get(module), name, ()))


def is_torch(array: Array) -> bool:
    return _is_instance(array, "torch", "Tensor")


def is_jax(array: Array) -> bool:
    return _is_instance(array, "jax", "Array")


def _is_cupy(array: Array) -> bool:
    return _is_instance(array, "cupy", "ndarray")


def is_numpy(array: Array) -> bool:
    return _is_instance(array, "numpy", "ndarray")


def is_boolean(array: Array) -> bool:
    return str(getattr(array, "dtype", "")) in ("bool", "torch.bool")


def _torch_view(tensor: Array, dtype: DType | None) -> View:
    if not (tensor.is_cuda or tensor.is_cpu):
        raise InvalidArgumentError(f"device {tensor.device} is neither the CPU nor CUDA")
    if tensor.layout is not sys.modules["torch"].strided:
        raise InvalidArgumentError(f"layout {tensor.layout} has no strides")
    device = (Device.CUDA, tensor.get_device()) if tensor.is_cuda else (Device.CPU, 0)
    dtype = same_size(dtype, tensor.element_size()) if dtype else as_dtype(tensor.dtype)
    return View(tensor.data_ptr(), dtype, tuple(tensor.shape), tensor.stride(), *device)


def torch_strides(tensor: Array) -> tuple[int, ...] | None:
    """None for a packed tensor, since `is_contiguous` can confirm that in half the time.

    Packed tensors of one shape differ only in strides that the library never uses.
    """
    return None if tensor.is_contiguous() else tensor.stride()


def _numpy_view(array: Array, dtype: DType | None) -> View:
    """NumPy's DLPack export lacks bf16 and fp8, and before NumPy 2.1 read-only arrays too."""
    size = array.itemsize
    dtype = same_size(dtype, size) if dtype else as_dtype(array.dtype)
    if any(stride % size for stride in array.strides):
        raise InvalidArgumentError(f"strides of {array.strides} bytes are not whole elements")
    address, read_only = array.__array_interface__["data"]
    strides = tuple(stride // size for stride in array.strides)
    return View(address, dtype, array.shape, strides, read_only=read_only)


def _own_view(view: View, dtype: DType | None) -> View:
    """A caller's View may have lists for tuples, and any name of a type."""
    own = as_dtype(view.dtype)
    return view._replace(
        dtype=same_size(dtype, dtype_size(own)) if dtype else own,
        shape=tuple(view.shape),
        strides=None if view.strides is None else tuple(view.strides),
    )


def view_of(array: Array, dtype: DType | None = None) -> View:
    """An array's memory, with elements of its own type or read as `dtype`."""
    if is_torch(array):
        return _torch_view(array, dtype)
    if isinstance(array, View):
        return _own_view(array, dtype)
    if is_numpy(array):
        return _numpy_view(array, dtype)
    if _is_instance(array, "jax.core", "Tracer"):
        raise UnsupportedError(
            "JAX cannot trace this call, which computes no gradients; use attn.jax"
        )
    if is_jax(array):
        # JAX computes on streams of its own, and its export does not say that it is immutable.
        return dlpack_view(array, dtype, wait=True)._replace(read_only=True)
    if hasattr(array, "__dlpack__"):
        return dlpack_view(array, dtype)
    raise TypeError(f"expected an array, got {type(array).__name__}")


def held(array: Array) -> Array:
    """What keeps an array's memory alive. `set_` can part a torch tensor from it."""
    return array.detach() if is_torch(array) else array


@functools.lru_cache(maxsize=None)
def _torch_stream(device_index: int) -> Callable[[], int]:
    # torch.cuda.current_stream() takes longer than all the rest of a run.
    return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, device_index)


def _cupy_stream(device_index: int) -> Callable[[], int]:
    return lambda: int(sys.modules["cupy"].cuda.get_current_stream(device_index).ptr)


def stream_source(array: Array, view: View) -> Callable[[], int] | None:
    """A function that gives the current stream of the array's library, if it has one."""
    if view.device == Device.CUDA and is_torch(array):
        return _torch_stream(view.device_index)
    if _is_cupy(array):
        return _cupy_stream(view.device_index)
    return None


def _torch_uses_cuda() -> bool:
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


def torch_uses_stream(device_index: int, stream: int) -> bool:
    return _torch_uses_cuda() and _torch_stream(device_index)() == stream


def _ambient_stream(device_index: int) -> int:
    if _torch_uses_cuda():
        return _torch_stream(device_index)()
    return _cupy_stream(device_index)() if "cupy" in sys.modules else 0


def ambient_source(device: Device, device_index: int) -> Callable[[], int]:
    """Gives the stream for a call whose arrays have none: torch's if it uses CUDA, else CuPy's."""
    return functools.partial(_ambient_stream, device_index) if device == Device.CUDA else lambda: 0


def new_like(array: Array, shape: tuple[int, ...], *, float32: bool = False) -> Array:
    """An uninitialised array of the same library and device, and of the same type or float32."""
    if is_torch(array):
        return array.new_empty(shape, dtype=sys.modules["torch"].float32 if float32 else None)
    dtype = "float32" if float32 else array.dtype
    if is_numpy(array):
        return sys.modules["numpy"].empty(shape, dtype)
    if _is_cupy(array):
        with array.device:
            return sys.modules["cupy"].empty(shape, dtype)
    if is_jax(array):
        return array.__array_namespace__().zeros(shape, dtype, device=array.device)
    raise TypeError(f"cannot make an output like a {type(array).__name__}; pass one")
