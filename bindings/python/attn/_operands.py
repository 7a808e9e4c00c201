"""Fills the library's structs from arrays, at little cost to the host."""

from __future__ import annotations

import functools
from typing import Any, Callable, Container, Mapping, NamedTuple

from ._arrays import Array, is_torch, stream_source, torch_strides, view_of
from ._flags import LITERALS, SWITCHES
from ._library import NULL, assign, failure, ffi, lib, new_error, new_struct
from ._tensor import ARRAY_ERRORS, Tensor, named, new_desc, new_handle
from ._view import View
from .errors import InvalidArgumentError

Arrange = Callable[[View], View]

READ_ONLY = "the array is read-only, but the call writes to it"

_MOST_ADDRESSES = 256  # more than a model has layers
_tensor_set = lib.attn_tensor_set


class Operand:
    """A struct's tensor field. It borrows arrays, or the part of each that `arrange` picks.

    From layer to layer, torch tensors keep their form and return to the same few addresses. So it
    keeps a handle for each address at which it has seen the current form.
    """

    def __init__(
        self,
        struct: Any,
        field: str,
        held: dict[str, tuple[Tensor, Any]] | None = None,
        *,
        name: str = "",
        arrange: Arrange | None = None,
    ) -> None:
        self._struct, self._field, self._name, self._arrange = struct, field, name or field, arrange
        self._error: Any = None  # needed only to reuse a spare handle
        self.handles: dict[int, Any] = {}
        self._spare_handles: list[Any] = []
        self._held = {} if held is None else held

        # Of the last array.
        self.shape: tuple[int, ...] = ()
        self.read_only = False
        self.current_stream: Callable[[], int] | None = None
        self._desc: Any = None
        self._offset = 0  # of the part that is picked, in bytes
        self._torch_type: Any = None  # None for an array of another library
        self._strides: tuple[int, ...] | None = None
        self._dtype = self._device = None

    def bind(self, array: Array, written: bool = False) -> None:
        """Point the field at an array, which the caller keeps alive, or at None."""
        if (
            type(array) is self._torch_type
            and array.shape == self.shape
            and (array.stride() == self._strides if self._strides else array.is_contiguous())
            and array.dtype is self._dtype
            and array.get_device() == self._device
        ):
            address = array.data_ptr()
            handle = self.handles.get(address) or self.add_handle(address)
        elif array is None:
            handle = NULL
        else:
            try:
                handle = self._describe(array, written)
            except ARRAY_ERRORS as error:
                raise named(self._name, error) from None
        setattr(self._struct, self._field, handle)

    def _describe(self, array: Array, written: bool) -> Any:
        self._torch_type = None
        self._forget_addresses()
        if type(array) is Tensor and not self._arrange:
            shape, read_only = array._shape, array._read_only
            self.current_stream = array._current_stream
            handle = array._open_handle()
            self._held[self._field] = array, handle
        else:
            view = view_of(array)
            shape, read_only = view.shape, view.read_only
            self.current_stream = stream_source(array, view)
            desc, self._offset = _arranged_desc(view[1:6], self._arrange)
            self._desc = ffi.new("attn_tensor_desc *", desc[0])
            handle = self.add_handle(view.address)
        if written and read_only:
            raise InvalidArgumentError(READ_ONLY)
        self.shape, self.read_only = shape, read_only
        if is_torch(array):
            self._torch_type, self._strides = type(array), torch_strides(array)
            self._dtype, self._device = array.dtype, array.get_device()
        return handle

    def add_handle(self, address: int) -> Any:
        """For an array of the last one's form, at an address that `handles` lacks."""
        if len(self.handles) == _MOST_ADDRESSES:
            self._forget_addresses()
        self._desc.address = address + self._offset
        if self._spare_handles:
            handle = self._spare_handles.pop()
            if _tensor_set(handle, self._desc, self._error):
                raise failure(self._error)
        else:
            handle = new_handle(self._desc)
        self.handles[address] = handle
        return handle

    def _forget_addresses(self) -> None:
        if self.handles:
            self._error = self._error or new_error()
            self._spare_handles += self.handles.values()
            self.handles.clear()


@functools.lru_cache(maxsize=4096)
def _arranged_desc(form: tuple[Any, ...], arrange: Arrange | None) -> tuple[Any, int]:
    """For a View at address 0: the description of the part that is picked, and its offset."""
    view = arrange(View(0, *form)) if arrange else View(0, *form)
    return new_desc(view), view.address


class _Fields(NamedTuple):
    """What a type of struct has."""

    tensors: tuple[str, ...]
    numbers: Mapping[str, int]  # each with the flag that makes 0 a value, if it has one
    switches: Mapping[str, int]
    blank: bytes  # a struct of defaults


@functools.lru_cache(maxsize=None)
def _fields_of(ctype: str) -> _Fields:
    fields, literals = dict(ffi.typeof(ctype).fields), LITERALS.get(ctype, {})
    tensors = tuple(name for name, field in fields.items() if field.type.kind == "pointer")
    numbers = fields.keys() - {*tensors, "struct_size", "flags", "reserved"}
    return _Fields(
        tensors,
        {name: literals.get(name, 0) for name in numbers},
        SWITCHES.get(ctype, {}),
        bytes(ffi.buffer(new_struct(ctype))),
    )


class Operands:
    """A struct that is kept from call to call, with an Operand for each tensor field."""

    def __init__(self, ctype: str) -> None:
        self.struct = new_struct(ctype)
        self.current_stream: Callable[[], int] | None = None  # of the first array that has one
        # Tensors and their handles, since they may be closed meanwhile. A call ends by clearing it.
        self.held: dict[str, tuple[Tensor, Any]] = {}
        tensors, self._numbers, self._switches, self._blank = _fields_of(ctype)
        self.by_name = {name: Operand(self.struct, name, self.held) for name in tensors}
        self._memory = memoryview(ffi.buffer(self.struct))

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor, _ in self.held.values()]

    def fill(self, fields: Mapping[str, Any], outputs: Container[str] = ()) -> Operands:
        """Set these fields and flags, and give the others, and those that are None, defaults."""
        struct, operands, current_stream, flags = self.struct, self.by_name, None, 0
        self._memory[:] = self._blank
        for name, value in fields.items():
            if name in operands:
                if value is not None:
                    operand = operands[name]
                    operand.bind(value, name in outputs)
                    current_stream = current_stream or operand.current_stream
            elif name in self._numbers:
                if value is not None:
                    assign(struct, name, value)
                    if self._numbers[name] and not getattr(struct, name):  # 0, once rounded
                        flags |= self._numbers[name]
            elif name not in self._switches:
                raise TypeError(f"unexpected keyword argument {name!r}")
            elif value:
                flags |= self._switches[name]
        if flags:
            struct.flags = flags
        self.current_stream = current_stream
        return self
