"""One layer's keys and values."""

from __future__ import annotations

from typing import Any

from ._arrays import Array, is_torch, torch_strides
from ._guards import guard_like, no_guard
from ._library import ffi
from ._operands import READ_ONLY, Operands
from ._tensor import Tensor
from .constants import Layout
from .errors import InvalidArgumentError


class Cache:
    """An attn_cache: keys and values as they lie, and how a request finds them.

    It keeps its arrays alive and sees changes to them, so make one for each layer and keep it.
    Threads may share one. By default `k` and `v` are [pool pages, page_size, kv_heads, dim], with
    any strides on the first three axes, and row r of `pages` lists request r's pages.

    If each step has a new page table, give `pages` as a Tensor and call its `set`, which costs far
    less than a new Cache. All layers can share that Tensor. The same goes for the other arrays.

    In a CSR or ragged cache, request r has the entries from `starts[r]` up to `ends[r]`. Of an
    indptr, give `starts=indptr[:-1], ends=indptr[1:]`.
    """

    def __init__(
        self,
        k: Array,
        v: Array | None,
        *,
        layout: Layout = Layout.TABLE,
        pages: Array | None = None,
        starts: Array | None = None,
        ends: Array | None = None,
        rows: Array | None = None,
        k_scale: float = 0.0,
        v_scale: float = 0.0,
        k_scales: Array | None = None,
        v_scales: Array | None = None,
        k_zeros: Array | None = None,
        v_zeros: Array | None = None,
        k_tail: Array | None = None,
        k_min: Array | None = None,
        k_max: Array | None = None,
        v_tail: Array | None = None,
    ) -> None:
        arrays = {
            "k": k,
            "v": v,
            "pages": pages,
            "starts": starts,
            "ends": ends,
            "rows": rows,
            "k_scales": k_scales,
            "v_scales": v_scales,
            "k_zeros": k_zeros,
            "v_zeros": v_zeros,
            "k_tail": k_tail,
            "v_tail": v_tail,
            "k_min": k_min,
            "k_max": k_max,
        }
        self._arrays = {name: x for name, x in arrays.items() if x is not None}
        self._numbers = {"layout": layout, "k_scale": k_scale, "v_scale": v_scale}
        given: list[Array] = [*self._arrays.values(), k_scale, v_scale]
        self._tensors = [x for x in given if type(x) is Tensor]
        # Each is listed once, since a guard fails if one is repeated.
        self._torch_tensors = tuple({id(x): x for x in given if is_torch(x)}.values())
        # What autograd may track.
        self._inputs = (*self._tensors, *(x for x in self._torch_tensors if x.is_floating_point()))
        self._unguarded_inputs: tuple[Array, ...] = tuple(self._tensors)
        self._guarded: tuple[Any, ...] = None, no_guard, (), ()
        self._describe()

    def _describe(self) -> Any:
        """It makes a new struct, since another thread's call may be reading the last one."""
        # Only torch's tensors can be moved or reshaped in place.
        tensors = filter(is_torch, self._arrays.values())
        seen = [(x, x.data_ptr(), x.shape, torch_strides(x)) for x in tensors]
        operands = Operands("attn_cache").fill({**self._numbers, **self._arrays})
        # Writes and copies leave alone the page lists, and scales that are not by token.
        bound = operands.by_name
        written = [name for name in self._arrays if name != "pages" and len(bound[name].shape) > 1]
        self._outputs = [self._arrays[name] for name in written]
        self._read_only = [name for name in written if bound[name].read_only]
        struct = ffi.gc(operands.struct, lambda _: operands)  # keeps its handles alive
        self._operands, self._description = operands, (struct, seen)
        return struct

    def _struct(self) -> Any:
        struct, seen = self._description
        for x, address, shape, strides in seen:
            if not (
                x.data_ptr() == address
                and x.shape == shape
                and (x.stride() == strides if strides else x.is_contiguous())
            ):
                return self._describe()
        return struct

    def _guarded_struct(self) -> Any:
        """A quicker `_struct`. It is None if a torch tensor may have changed or require grad."""
        struct, guard, tensors, addresses = self._guarded
        if not guard(*tensors):
            return None
        for data_ptr, address in addresses:
            if data_ptr() != address:
                return None
        return struct

    def _renew_guard(self) -> Any:
        """Returns `_struct`, which `_guarded_struct` then gives while nothing changes."""
        struct, tensors = self._struct(), self._torch_tensors
        guard = guard_like(*tensors)
        if guard is not no_guard:
            self._guarded = struct, guard, tensors, [(x.data_ptr, x.data_ptr()) for x in tensors]
        return struct

    def _require_writable(self, argument: str) -> None:
        for name in self._read_only:
            raise InvalidArgumentError(f"{argument}.{name}: {READ_ONLY}")


class BorrowedCache(Cache):
    """A cache that each call fills anew, which costs less than making one."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(None, None, layout=layout)
        self.struct = self._operands.struct

    def fill(self, **fields: Any) -> BorrowedCache:
        """Set these fields and clear the others. The caller keeps the arrays alive."""
        self._operands.fill({**self._numbers, **fields})
        return self

    def borrow(self, k: Array, v: Array) -> BorrowedCache:
        """Fill it with `k` and `v`, which calls see as they do a Cache's, until `give_back`."""
        self._operands.fill({**self._numbers, "k": k, "v": v})
        self._inputs = self._unguarded_inputs = k, v
        if self._operands.held:
            self._tensors = self._operands.tensors()
        return self

    def give_back(self) -> None:
        self._inputs, self._unguarded_inputs, self._tensors = (), (), []
        self._operands.held.clear()

    def rescale(self, k_scale: float | Array, v_scale: float | Array) -> None:
        """Replace the scales, each with a number or with an array that the caller keeps alive."""
        struct, operands = self.struct, self._operands.by_name
        struct.k_scale, k_scales = (k_scale, None) if type(k_scale) is float else (0, k_scale)
        struct.v_scale, v_scales = (v_scale, None) if type(v_scale) is float else (0, v_scale)
        operands["k_scales"].bind(k_scales)
        operands["v_scales"].bind(v_scales)
