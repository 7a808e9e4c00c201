"""Loads libattn and calls it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Callable, TypeVar

import cffi

from ._declarations import DECLARATIONS
from .constants import VERSION_MAJOR, VERSION_MINOR, DType, Status
from .errors import Error, exception_for

ffi: Any = cffi.FFI()
ffi.cdef(DECLARATIONS)
NULL = ffi.NULL

_SONAME = "libattn.so.1"


def _version_of(library: Any) -> tuple[int, int, int]:
    number = library.attn_version()
    return number // 10000, number // 100 % 100, number % 100


def _site_folders() -> list[Path]:
    """Where an installer may have put the wheel's libraries, given where it put this package.

    Some Pythons keep packages in lib/pythonX.Y/site-packages, and compiled files under lib64.
    """
    site = Path(__file__).absolute().parents[1]
    if site.parts[-3:-2] != ("lib",):
        return [site]
    return [site, Path(*site.parts[:-3], "lib64", *site.parts[-2:])]


def locate(name: str, variable: str) -> str:
    """The library that a variable names, or else the wheel's, or else a name for the loader."""
    bundled = (site / ".libattn.mesonpy.libs" / name for site in _site_folders())
    return os.environ.get(variable) or next((str(path) for path in bundled if path.exists()), name)


def _load() -> Any:
    path = locate(_SONAME, "ATTN_LIBRARY")
    try:
        # Never unloaded, because handles may be collected after this module.
        library = ffi.dlopen(path, os.RTLD_NOW | os.RTLD_NODELETE)
    except OSError as error:
        raise ImportError(f"cannot load {path}; set ATTN_LIBRARY to libattn's path") from error
    major, minor, patch = _version_of(library)
    if major != VERSION_MAJOR or minor < VERSION_MINOR:
        raise ImportError(
            f"{path} is libattn {major}.{minor}.{patch}, "
            f"but this package needs {VERSION_MAJOR}.{VERSION_MINOR} or a later {VERSION_MAJOR}.x"
        )
    # A first look-up takes cffi's lock, which the thread may hold when a handle is collected.
    for name in dir(library):
        getattr(library, name)
    return library


lib = _load()


def version() -> tuple[int, int, int]:
    """The loaded library's major, minor and patch version."""
    return _version_of(lib)


def text(chars: Any) -> str:
    return str(ffi.string(chars), "utf-8", "replace")


def status_name(status: Status) -> str:
    """A status in words, such as "invalid argument"."""
    return text(lib.attn_status_name(status))


def dtype_name(dtype: DType) -> str:
    """A type's short name, such as "bf16"."""
    return text(lib.attn_dtype_name(dtype))


def dtype_size(dtype: DType) -> int:
    """The bytes in one element."""
    return int(lib.attn_dtype_size(dtype))


def new_error() -> Any:
    return ffi.new("attn_error *")


def failure(error: Any) -> Error:
    return exception_for(error, text(error.message))


def call(function: Callable[..., int], *args: Any) -> None:
    """Call a function whose last parameter is an attn_error, and raise if it fails."""
    error = new_error()
    if function(*args, error):
        raise failure(error)


def call_for(ctype: str, function: Callable[..., int], *args: Any) -> Any:
    """Likewise for a function whose result, a `ctype`, comes just before the error."""
    result = ffi.new(f"{ctype} *")
    call(function, *args, result)
    return result[0]


def new_struct(ctype: str, **fields: Any) -> Any:
    struct = ffi.new(f"{ctype} *")
    struct.struct_size = ffi.sizeof(ctype)
    for name, value in fields.items():
        assign(struct, name, value)
    return struct


def assign(struct: Any, name: str, value: Any) -> None:
    try:
        setattr(struct, name, value)
    except (TypeError, OverflowError, IndexError) as error:
        raise type(error)(f"{name}: {error}") from None


Self = TypeVar("Self", bound="Handle")


class Handle:
    """Owns one of the library's objects, until it is closed or collected."""

    _handle: Any = NULL

    def _own(self, handle: Any, destroy: Callable[[Any], None]) -> None:
        self._handle = ffi.gc(handle, destroy)

    def close(self) -> None:
        """Give the object up. Calls under way and objects that need it keep it until they end."""
        self._handle = NULL

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
