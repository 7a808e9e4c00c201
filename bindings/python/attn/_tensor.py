"""Tensor handles, and the structs that point at them."""

from __future__ import annotations

import functools
from typing import Any, Callable, Container

from ._arrays import Array, is_torch, stream_source, view_of
from ._library import NULL, Handle, assign, call, call_for, failure, ffi, lib, new_error, new_struct
from ._view import View, as_dtype
from .constants import MAX_RANK, Device, DType
from .errors import Error, InvalidArgumentError

_tensor_set = lib.attn_tensor_set


def _abi_strides(view: View) -> list[int]:
    """Strides as the ABI reads them: none is negative, and all 0 means packed."""
    if view.strides is None or 0 in view.shape:
        return []
    if len(view.strides) != len(view.shape):
        raise InvalidArgumentError(f"strides {view.strides} do not match shape {view.shape}")
    if any(stride < 0 and size > 1 for size, stride in zip(view.shape, view.strides)):
        raise InvalidArgumentError(f"strides {view.strides} are negative; pass a copy")
    strides = [max(stride, 0) for stride in view.strides]
    if strides and not any(strides):
        if 1 not in view.shape:
            raise InvalidArgumentError("the array is broadcast on every axis; pass a copy")
        strides[view.shape.index(1)] = 1  # never multiplied by anything but 0
    return strides


def new_desc(view: View) -> Any:
    if len(view.shape) > MAX_RANK:
        raise InvalidArgumentError(f"rank {len(view.shape)} is more than {MAX_RANK}")
    return new_struct(
        "attn_tensor_desc",
        dtype=as_dtype(view.dtype),
        device=view.device,
        device_index=view.device_index,
        rank=len(view.shape),
        address=view.address,
        shape=view.shape,
        strides=_abi_strides(view),
    )


def _destroy(_kept: list[Array], handle: Any) -> None:
    lib.attn_tensor_destroy(handle)


class Tensor(Handle):
    """A handle on an array's memory. Calls take arrays too, but a Tensor is described only once.

    With `dtype`, the array's bits are read as that type, whose elements must be of the same size.
    That serves types which the array's library lacks: `Tensor(uint8_pool, dtype="u4x2")`, and
    likewise "e4m3" or "bf16" in NumPy.
    """

    def __init__(
        self, array: Array | None = None, *, dtype: Any = None, name: str = "array"
    ) -> None:
        self._dtype = None if dtype is None else as_dtype(dtype)
        self.name = name  # for errors
        self.read_only = False
        self.current_stream: Callable[[], int] | None = None
        self._kept: list[Array] = [None]  # the handle holds this, and so the array
        self._error = new_error()
        # All that is needed to follow a torch tensor that differs from the last in address alone.
        self._torch_type: Any = None
        self._layout: tuple[Any, ...] = ()
        self._arrange: Callable[[View], View] | None = None
        self._desc: Any = None
        self._address = 0
        self._offset = 0
        if array is not None:
            self.set(array)

    def set(self, array: Array) -> None:
        """Point at another array, and keep it alive."""
        self.borrow(array)
        self._kept[0] = array

    def borrow(self, array: Array, arrange: Callable[[View], View] | None = None) -> None:
        """Point at another array, or the part that `arrange` picks. The caller keeps it alive."""
        if (
            type(array) is not self._torch_type
            or arrange is not self._arrange
            or self._layout != (array.shape, array.stride(), array.dtype, array.get_device())
        ):
            try:
                self._describe(array, arrange)
            except (Error, TypeError, BufferError) as error:
                raise type(error)(f"{self.name}: {error}") from None
        elif (address := array.data_ptr()) != self._address:
            self._move(address)

    def _borrow_too(self, array: Array, arrange: Callable[[View], View], first: Tensor) -> None:
        """`borrow`, for an array that `first` has just borrowed and so need not be read again."""
        known = self._torch_type and first._torch_type and arrange is self._arrange
        if not known or self._layout != first._layout:
            self.borrow(array, arrange)
        elif first._address != self._address:
            self._move(first._address)

    def _move(self, address: int) -> None:
        self._desc.address = address + self._offset
        if _tensor_set(self._handle, self._desc, self._error):
            raise failure(self._error)
        self._address = address

    def _describe(self, array: Array, arrange: Callable[[View], View] | None) -> None:
        whole = view_of(array, self._dtype)
        view = arrange(whole) if arrange else whole
        desc = new_desc(view)
        if self._handle == NULL:
            created = call_for("attn_tensor *", lib.attn_tensor_create, desc)
            self._own(created, functools.partial(_destroy, self._kept))
        else:
            call(_tensor_set, self._handle, desc)
        self.read_only = view.read_only
        self.current_stream = stream_source(array, view)
        self._torch_type = None
        if is_torch(array):
            self._torch_type = type(array)
            self._layout = (array.shape, array.stride(), array.dtype, array.get_device())
            self._arrange = arrange
            self._desc = desc
            self._address = whole.address
            self._offset = view.address - whole.address

    def describe(self) -> View:
        """The memory as the library sees it."""
        desc = new_struct("attn_tensor_desc")
        call(lib.attn_tensor_describe, self._handle, desc)
        return View(
            desc.address,
            DType(desc.dtype),
            tuple(desc.shape[0 : desc.rank]),
            tuple(desc.strides[0 : desc.rank]),
            Device(desc.device),
            desc.device_index,
            self.read_only,
        )

    def close(self) -> None:
        super().close()
        self._kept, self._torch_type = [None], None


def as_tensor(array: Array, spare: Tensor, *, written: bool = False) -> Tensor:
    """The array if it is a Tensor, or else `spare` borrowing it. Errors have the spare's name."""
    tensor = array if type(array) is Tensor else spare
    if tensor is spare:
        spare.borrow(array)
    elif tensor._handle is NULL:
        raise InvalidArgumentError(f"{spare.name}: the tensor is closed or was never set")
    if written and tensor.read_only:
        raise InvalidArgumentError(
            f"{spare.name}: the array is read-only, but the call writes to it"
        )
    return tensor


def named_view(name: str, array: Array) -> View:
    """The memory of an array or a Tensor. Errors have the name."""
    try:
        return array.describe() if type(array) is Tensor else view_of(array)
    except (Error, TypeError, BufferError) as error:
        raise type(error)(f"{name}: {error}") from None


class Operands:
    """A struct with tensor fields, kept from call to call so that little has to be set anew."""

    def __init__(self, ctype: str) -> None:
        self.struct = new_struct(ctype)
        self.tensors: dict[str, Tensor] = {}  # of the fields that are set
        self._handles: dict[str, Any] = {}  # likewise; they outlive a Tensor that is closed
        fields = ffi.typeof(ctype).fields
        self._spares = {
            name: Tensor(name=name) for name, field in fields if field.type.kind == "pointer"
        }
        self._numbers = [
            name for name, _ in fields if name not in (*self._spares, "struct_size", "reserved")
        ]

    def fill(self, fields: dict[str, Any], outputs: Container[str] = ()) -> Operands:
        """Set every field, to its default if `fields` lacks it. It takes `fields` apart."""
        assign(self.struct, **{name: fields.pop(name, 0) for name in self._numbers})
        self.bind(fields, outputs)
        return self

    def bind(self, arrays: dict[str, Array | None], outputs: Container[str] = ()) -> None:
        """Point these fields at these arrays, which the caller keeps alive. Clear the others."""
        handles, spares = self._handles, self._spares
        count = 0
        for name, array in arrays.items():
            if name not in spares:
                raise TypeError(f"unexpected keyword argument {name!r}")
            if array is not None:
                count += 1
                tensor = as_tensor(array, spares[name], written=name in outputs)
                if handles.get(name) is not tensor._handle:
                    self.tensors[name], handles[name] = tensor, tensor._handle
                    setattr(self.struct, name, tensor._handle)
        if count != len(handles):
            for name in [name for name in handles if arrays.get(name) is None]:
                del self.tensors[name], handles[name]
                setattr(self.struct, name, NULL)
