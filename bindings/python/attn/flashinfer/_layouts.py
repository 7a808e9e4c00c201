"""FlashInfer's cache layouts as libattn's views. A torch view would cost microseconds a run."""

from __future__ import annotations

import functools
from typing import Callable, NamedTuple

from .._library import dtype_size
from .._view import View
from ..errors import InvalidArgumentError

Arrange = Callable[[View], View]


def _arrange(view: View, *, rank: int, heads_first: bool, half: int | None) -> View:
    """Make [..., tokens, heads, dim] of `rank` axes, from K or V, or from one half of both."""
    axes, address = list(zip(view.shape, view.strides or ())), view.address
    if half is not None:
        if len(axes) < 2 or axes[1][0] != 2:
            raise InvalidArgumentError(f"shape {view.shape} is not [pages, 2, ...]")
        address += half * axes.pop(1)[1] * dtype_size(view.dtype)
    if rank == 4 and len(axes) == 3:  # pages of one token may lack that axis
        axes.insert(1, (1, axes[0][1]))
    elif len(axes) != rank:
        raise InvalidArgumentError(f"shape {view.shape} has the wrong number of axes")
    elif heads_first:
        axes[-3], axes[-2] = axes[-2], axes[-3]
    shape, strides = zip(*axes)
    return view._replace(address=address, shape=shape, strides=strides)


class Arrangements(NamedTuple):
    """For K or V in a tensor of its own, and for each half of a tensor that holds both."""

    alone: Arrange
    k_half: Arrange
    v_half: Arrange


def arrangements(kv_layout: str, *, paged: bool) -> Arrangements:
    if kv_layout not in ("NHD", "HND"):
        raise InvalidArgumentError(f"kv_layout: {kv_layout!r} is neither 'NHD' nor 'HND'")
    arrange = functools.partial(_arrange, rank=4 if paged else 3, heads_first=kv_layout == "HND")
    return Arrangements(*(functools.partial(arrange, half=half) for half in (None, 0, 1)))
