"""One layer's keys and values."""

from __future__ import annotations

from ._arrays import Array
from ._library import assign
from ._tensor import Operands
from .constants import Layout
from .errors import InvalidArgumentError

_NUMBER = (int, float)


class Cache:
    """An attn_cache: keys and values as they lie, and how a request finds them.

    It keeps its arrays alive and sees changes to their contents, so make one for each layer and
    keep it. By default `k` and `v` are [pool pages, page_size, kv_heads, dim], with any strides on
    the first three axes, and row r of `pages` lists request r's pages.
    """

    def __init__(
        self,
        k: Array,
        v: Array | None,
        *,
        layout: Layout = Layout.TABLE,
        pages: Array | None = None,
        starts: Array | None = None,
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
    ) -> None:
        self._operands = Operands("attn_cache")
        self._struct = self._operands.struct
        self._arrays = {
            "k": k,
            "v": v,
            "pages": pages,
            "starts": starts,
            "rows": rows,
            "k_scales": k_scales,
            "v_scales": v_scales,
            "k_zeros": k_zeros,
            "v_zeros": v_zeros,
            "k_tail": k_tail,
            "k_min": k_min,
            "k_max": k_max,
        }
        assign(self._struct, layout=layout, k_scale=k_scale, v_scale=v_scale)
        self._operands.bind(self._arrays)

    def rescale(self, k_scale: float | Array, v_scale: float | Array) -> None:
        """Replace the scales, each with a number or with an array as for `k_scales`."""
        arrays = self._arrays
        k_scales, v_scales = self._set_numbers(k_scale, v_scale)
        if k_scales is not arrays["k_scales"] or v_scales is not arrays["v_scales"]:
            arrays.update(k_scales=k_scales, v_scales=v_scales)
            self._operands.bind(arrays)

    def _set_numbers(self, k_scale: float | Array, v_scale: float | Array) -> tuple[Array, Array]:
        """Set the scales that are numbers, and return those that are arrays."""
        struct = self._struct
        struct.k_scale, k_scales = (k_scale, None) if isinstance(k_scale, _NUMBER) else (0, k_scale)
        struct.v_scale, v_scales = (v_scale, None) if isinstance(v_scale, _NUMBER) else (0, v_scale)
        return k_scales, v_scales

    def _borrow(
        self, k_scale: float | Array = 0.0, v_scale: float | Array = 0.0, **arrays: Array
    ) -> Cache:
        """Point at other arrays, which the caller keeps alive. It costs less than a new Cache."""
        arrays["k_scales"], arrays["v_scales"] = self._set_numbers(k_scale, v_scale)
        self._operands.bind(arrays)
        return self

    def _require_writable(self, argument: str) -> None:
        """Writes and copies leave alone the page lists, and scales that are not by token."""
        for name, tensor in self._operands.tensors.items():
            if tensor.read_only and name != "pages" and len(tensor.describe().shape) > 1:
                raise InvalidArgumentError(
                    f"{argument}.{name}: the array is read-only, but the call writes to it"
                )
